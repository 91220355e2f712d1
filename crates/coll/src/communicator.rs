//! Forming and ending communicators.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use allfold_base::ErrorKind::Aborted;
use allfold_base::{Context, ReduceOrder, Result, Settings, ensure, error};
use allfold_boot::{Applicant, Card, Job, Launcher, Patience, Regroup, UniqueId, agree, check_place};
use allfold_engine::Engine;

use crate::plan::{Link, Site};
use crate::raw;

/// One rank's membership of a group of ranks that call collectives together.
///
/// Every rank makes the same collective calls in the same order. Any thread may call. After an
/// error other than [`InvalidArgument`](allfold_base::ErrorKind::InvalidArgument), every rank's
/// calls fail with the same cause, and only [`shrink`](Self::shrink) still works. Dropping a
/// communicator needs no call from another rank. Between nodes it waits up to 10 s for one that is stopped.
pub struct Communicator {
    pub(crate) engine: Arc<Engine>,
    pub(crate) site: Site,
    rank: usize,
    pub(crate) regroup: Regroup,
}

impl Communicator {
    pub(crate) fn new(job: Job<'_>, settings: &Settings) -> Result<Self> {
        let (engine, regroup) = Engine::new(job, settings)?;
        let topology = engine.topology();
        // Other nodes may be crowded or not, and all ranks must plan alike.
        let near =
            if topology.node_count() == 1 && topology.is_crowded() { Link::CROWDED } else { Link::MEMORY };
        let far = if engine.has_rdma() { Link::RDMA } else { Link::TCP };
        let site = Site::new(topology.nodes().to_vec(), near, far, settings.reduce_order == ReduceOrder::Any);
        Ok(Self { rank: topology.rank(), engine, site, regroup })
    }

    /// Until it has formed, its errors are those of a call on its parent, with the parent's numbers.
    fn renumbered(self) -> Self {
        self.engine.topology().drop_aliases();
        self
    }

    /// Makes it one that allfold uses to carry out calls on `parent`.
    pub(crate) fn serving(self, parent: &Self) -> Self {
        self.engine.join_family_of(&parent.engine);
        self
    }

    /// All ranks that were started together, by `allfold run`, srun, mpirun or mpiexec. A process
    /// that was started alone is rank 0 of 1.
    pub fn world() -> Result<Self> {
        let settings = Settings::for_startup();
        Self::new(Launcher::detect()?.join(&settings, &Patience::new(&settings, None))?, &settings)
    }

    /// Joins as `rank` of the `size` processes or threads that have been given `id`.
    pub fn join(id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        raw::join_cancellable(id, rank, size, &AtomicBool::new(false))
    }

    /// Joins as `rank` of `size` through the caller's own all-gather, such as `MPI_Allgather`.
    ///
    /// `all_gather(mine, all)` is called once, and fills `all` with every rank's `mine` in order.
    pub fn from_all_gather(
        rank: usize,
        size: usize,
        all_gather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        check_place(rank, size)?;
        let settings = Settings::for_startup();
        let applicant = Applicant::new(&settings, true);
        // A rank that cannot listen still takes part, so that the others are not left waiting.
        let mine = applicant.as_ref().map_or([0; Card::BYTES], |applicant| applicant.card().to_bytes());
        let mut all = vec![0; size * Card::BYTES];
        all_gather(&mine, &mut all)?;
        let (applicant, (cards, _)) = (applicant?, all.as_chunks::<{ Card::BYTES }>());
        if let Some(other) = cards.iter().position(|card| *card == [0; Card::BYTES]) {
            return Err(error!(PeerLost, "rank {other} could not start, or the all-gather left it out")
                .with_rank(other));
        }
        let (card_of, patience) =
            (|other: usize| Card::from_bytes(&cards[other]), Patience::new(&settings, None));
        Self::new(applicant.join(rank, size, card_of, &settings, &patience)?, &settings)
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.site.size()
    }

    /// This rank's number among those of its node, for choosing a GPU.
    pub fn local_rank(&self) -> usize {
        self.engine.topology().local_rank()
    }

    /// Forms one communicator for each `colour`, ordered by `key` and then by rank. Every rank
    /// calls this; one with no colour gets `None`.
    pub fn split(&self, colour: Option<u32>, key: i64) -> Result<Option<Self>> {
        let _call = raw::api_call(self, "split");
        self.divide(colour, key, false)
    }

    /// With `inner`, messages keep to this communicator's numbers.
    pub(crate) fn divide(&self, colour: Option<u32>, key: i64, inner: bool) -> Result<Option<Self>> {
        let settings = Settings::for_startup();
        let applicant = colour.map(|_| Applicant::new(&settings, self.regroup.spans_machines())).transpose();
        let wish = applicant.as_ref().map_err(Clone::clone).map(|applicant| {
            colour.zip(applicant.as_ref()).map(|(colour, applicant)| (colour, key, applicant.card().clone()))
        });
        let wishes: Vec<Option<(u32, i64, Card)>> = agree(&raw::group(self), wish)?;
        let fellow = |(rank, wish): (usize, Option<(u32, i64, Card)>)| {
            wish.filter(|wish| Some(wish.0) == colour).map(|(_, key, card)| (key, rank, card))
        };
        let mut members: Vec<_> = wishes.into_iter().enumerate().filter_map(fellow).collect();
        members.sort_by_key(|&(key, rank, _)| (key, rank));
        let rank = members.partition_point(|member| (member.0, member.1) < (key, self.rank));
        // If this communicator fails meanwhile, a member may never come.
        let failure = || self.engine.health().check();
        let patience = Patience::in_mid_job(&settings).unless(&failure);
        let form = |applicant: Applicant| {
            let card_of = |other: usize| Ok(members[other].2.clone());
            let aliases = members.iter().map(|member| self.engine.topology().alias(member.1));
            let job =
                applicant.with_aliases(aliases).join(rank, members.len(), card_of, &settings, &patience)?;
            let part = Self::new(job, &settings)?;
            Ok(if inner { part.serving(self) } else { part.renumbered() })
        };
        let formed = applicant?.map(form).transpose();
        // Members give up for different reasons. This gives all the first.
        agree(&raw::group(self), formed.as_ref().map(drop).map_err(Clone::clone)).and(formed)
    }

    /// Forms a communicator of all ranks but `excluded`, in the same order. It needs nothing from
    /// those, and works after a failure. The others all call it with the same list. If one of
    /// them has gone too, that is an error, which has its number in this communicator.
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        self.without(excluded, &AtomicBool::new(false))
    }

    pub(crate) fn without(&self, excluded: &[usize], cancel: &AtomicBool) -> Result<Self> {
        self.engine.health().mark_reported();
        let settings = Settings::for_startup();
        // The doors of this node's ranks open only when those come, so a closed one shows nothing.
        let neighbours = || self.engine.topology().local_ranks().iter().copied();
        let absence =
            || self.engine.health().check_present(neighbours().filter(|rank| !excluded.contains(rank)));
        let patience = Patience::new(&settings, Some(cancel)).unless_gone(&absence);
        Self::new(self.regroup.without(excluded, &settings, &patience)?, &settings).map(Self::renumbered)
    }

    /// Drops the communicator, and fails if the ranks disagreed on a call that could not show it.
    ///
    /// The root of a broadcast only sends, so it returns without knowing whether the others named the same
    /// root. If that was the last call, this waits up to 2 s for them to make it. Dropping the
    /// communicator does not wait, and reports a disagreement that it can see as a warning.
    pub fn close(self) -> Result<()> {
        self.engine.confirm_last_call()
    }

    /// Makes the current and later calls of every rank fail, and returns at once.
    pub fn abort(&self) {
        self.engine.health().mark_reported();
        self.engine.health().fail(&self.engine.topology().accuse(
            self.rank,
            Aborted,
            "aborted the communicator",
        ));
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank)
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

/// Runs `body` on `ranks` new threads, each a rank of one communicator, and returns their results.
pub fn with_threads<T: Send>(ranks: usize, body: impl Fn(Communicator) -> T + Sync) -> Result<Vec<T>> {
    ensure!(ranks > 0, InvalidArgument, "a communicator needs at least one rank");
    let (id, cancel) = (UniqueId::new()?, AtomicBool::new(false));
    let as_rank = |rank| raw::join_cancellable(&id, rank, ranks, &cancel).map(&body);
    std::thread::scope(|scope| {
        let start = |rank| std::thread::Builder::new().spawn_scoped(scope, move || as_rank(rank));
        let threads: Result<Vec<_>> = (0..ranks).map(|rank| start(rank).context("start a thread")).collect();
        let threads = threads.inspect_err(|_| cancel.store(true, std::sync::atomic::Ordering::Relaxed))?;
        let results = threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        results.collect::<Vec<Result<T>>>().into_iter().collect()
    })
}
