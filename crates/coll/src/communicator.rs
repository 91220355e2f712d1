//! Forming and ending communicators.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use allfold_bootstrap::{
    Bootstrap, BootstrapAddress, Deadline, Launcher, LocalEndpoint, SubgroupFactory, UniqueId,
    all_gather_result, check_place,
};
use allfold_core::ErrorKind::Aborted;
use allfold_core::{Context, ReduceOrder, Result, Settings, ensure, error};
use allfold_engine::Engine;

use crate::plan::{LinkModel, RankLayout};
use crate::raw;

/// A group of ranks that make collective calls together, as one of those ranks holds it. It is like an
/// `MPI_Comm`.
///
/// Every rank must make the same collective calls in the same order. Any thread may call. Dropping a
/// communicator needs no call from the other ranks, but it waits up to 10 s for a stopped rank on another
/// node.
///
/// ```
/// # use allfold_coll::Communicator;
/// # use allfold_core::ReduceOp;
/// let world = Communicator::world()?;
/// let mut total = [world.rank() as u64 + 1];
/// world.all_reduce_in_place(&mut total, ReduceOp::Sum)?;
/// assert_eq!(total[0], (1..=world.size() as u64).sum::<u64>());
/// assert!(world.local_rank() <= world.rank());
/// world.barrier()?;
/// world.close()?;
/// # Ok::<(), allfold_core::Error>(())
/// ```
///
/// # Errors
/// A call fails with [`InvalidArgument`](allfold_core::ErrorKind::InvalidArgument) if a buffer has the wrong
/// length, a rank does not exist, or the operator does not suit the type. The communicator then stays usable.
///
/// A call also fails if a rank has died, has left, disagrees on the call, has aborted, or is later than
/// `ALLFOLD_TIMEOUT`. From then on, every call on every rank returns the same error, and only
/// [`shrink`](Self::shrink) still works.
pub struct Communicator {
    pub(crate) engine: Arc<Engine>,
    pub(crate) layout: RankLayout,
    rank: usize,
    pub(crate) subgroups: SubgroupFactory,
}

impl Communicator {
    pub(crate) fn new(job: Bootstrap<'_>, settings: &Settings) -> Result<Self> {
        let (engine, subgroups) = Engine::new(job, settings)?;
        let topology = engine.topology();
        // All ranks must choose the same algorithm. On several nodes, a rank does not know whether the others
        // are oversubscribed.
        let intra = if topology.node_count() == 1 && topology.is_oversubscribed() {
            LinkModel::OVERSUBSCRIBED
        } else {
            LinkModel::MEMORY
        };
        let inter = if engine.has_rdma() { LinkModel::RDMA } else { LinkModel::TCP };
        let layout = RankLayout::new(
            topology.nodes().to_vec(),
            intra,
            inter,
            settings.reduce_order == ReduceOrder::Any,
        );
        Ok(Self { rank: topology.rank(), engine, layout, subgroups })
    }

    /// Switches error messages to this communicator's own rank numbers. While it forms, they use the
    /// parent's.
    fn with_own_ranks(self) -> Self {
        self.engine.topology().reset_user_ranks();
        self
    }

    /// Marks it as an internal communicator, which allfold uses to carry out calls on `parent`.
    pub(crate) fn internal_to(self, parent: &Self) -> Self {
        self.engine.add_to_related(&parent.engine);
        self
    }

    /// Joins all ranks that were started together by `allfold run`, srun, mpirun or mpiexec. A process that
    /// was started alone is rank 0 of 1.
    ///
    /// # Errors
    /// Fails if the launcher gives the ranks no way to find each other, a needed library is missing, any rank
    /// has an invalid setting, or a rank does not come within the start-up timeout.
    pub fn world() -> Result<Self> {
        let settings = Settings::for_startup();
        Self::new(Launcher::detect()?.join(&settings, &Deadline::new(&settings, None))?, &settings)
    }

    /// Joins as `rank` of the `size` processes or threads that have `id`, as `ncclCommInitRank` does.
    ///
    /// ```
    /// # use allfold_coll::{Communicator, UniqueId};
    /// let id = UniqueId::new()?;
    /// std::thread::scope(|threads| {
    ///     threads.spawn(|| Communicator::join(&id, 1, 2)?.barrier());
    ///     Communicator::join(&id, 0, 2)?.barrier()
    /// })?;
    /// # Ok::<(), allfold_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`world`](Self::world). It also fails if the id has been used, the ranks disagree on `size`, or
    /// two claim the same `rank`.
    pub fn join(id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        raw::join_cancellable(id, rank, size, &AtomicBool::new(false))
    }

    /// Joins as `rank` of `size` through the caller's own all-gather, such as `MPI_Allgather`.
    ///
    /// `all_gather(mine, all)` is called once. It must fill `all` with every rank's `mine`, in rank order.
    ///
    /// ```
    /// # use allfold_coll::Communicator;
    /// // With one rank, an all-gather is a copy.
    /// let comm = Communicator::from_all_gather(0, 1, |mine, all| Ok(all.copy_from_slice(mine)))?;
    /// assert_eq!(comm.size(), 1);
    /// # Ok::<(), allfold_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`world`](Self::world), and with the error of `all_gather`.
    pub fn from_all_gather(
        rank: usize,
        size: usize,
        all_gather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        check_place(rank, size)?;
        let settings = Settings::for_startup();
        let endpoint = LocalEndpoint::new(&settings, true);
        // A rank that cannot listen still takes part, so that the others are not left waiting.
        let mine =
            endpoint.as_ref().map_or([0; BootstrapAddress::BYTES], |endpoint| endpoint.address().to_bytes());
        let mut all = vec![0; size * BootstrapAddress::BYTES];
        all_gather(&mine, &mut all)?;
        let (endpoint, (addresses, _)) = (endpoint?, all.as_chunks::<{ BootstrapAddress::BYTES }>());
        if let Some(other) = addresses.iter().position(|address| *address == [0; BootstrapAddress::BYTES]) {
            return Err(error!(PeerLost, "rank {other} could not start, or the all-gather left it out")
                .with_rank(other));
        }
        let (address_of, deadline) =
            (|other: usize| BootstrapAddress::from_bytes(&addresses[other]), Deadline::new(&settings, None));
        Self::new(endpoint.join(rank, size, address_of, &settings, &deadline)?, &settings)
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.layout.size()
    }

    /// This rank's number among those of its node, for choosing a GPU.
    pub fn local_rank(&self) -> usize {
        self.engine.topology().local_rank()
    }

    /// Forms one communicator for each `colour`, as `MPI_Comm_split` does. Ranks are ordered by `key`, and
    /// then by their old rank. Every rank calls this, and one that passes no colour gets `None`.
    ///
    /// ```
    /// let sizes = allfold_coll::with_threads(5, |comm| {
    ///     comm.split(Some(comm.rank() as u32 % 2), 0).unwrap().unwrap().size()
    /// })?;
    /// assert_eq!(sizes, [3, 2, 3, 2, 3]);
    /// # Ok::<(), allfold_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// Fails as [any collective](Self#errors) does, and on all ranks if one runs out of memory or file
    /// descriptors.
    pub fn split(&self, colour: Option<u32>, key: i64) -> Result<Option<Self>> {
        let _call = raw::api_call(self, "split");
        self.split_with_numbering(colour, key, false)
    }

    /// With `inner`, the result is an internal communicator, whose error messages keep this one's rank
    /// numbers.
    pub(crate) fn split_with_numbering(
        &self,
        colour: Option<u32>,
        key: i64,
        inner: bool,
    ) -> Result<Option<Self>> {
        let settings = Settings::for_startup();
        let endpoint =
            colour.map(|_| LocalEndpoint::new(&settings, self.subgroups.spans_machines())).transpose();
        let request = endpoint.as_ref().map_err(Clone::clone).map(|endpoint| {
            colour.zip(endpoint.as_ref()).map(|(colour, endpoint)| (colour, key, endpoint.address().clone()))
        });
        let requests: Vec<Option<(u32, i64, BootstrapAddress)>> =
            all_gather_result(&raw::oob(self), request)?;
        let same_colour = |(rank, request): (usize, Option<(u32, i64, BootstrapAddress)>)| {
            request.filter(|request| Some(request.0) == colour).map(|(_, key, address)| (key, rank, address))
        };
        let mut members: Vec<_> = requests.into_iter().enumerate().filter_map(same_colour).collect();
        members.sort_by_key(|&(key, rank, _)| (key, rank));
        let rank = members.partition_point(|member| (member.0, member.1) < (key, self.rank));
        // If this communicator fails meanwhile, a member may never come.
        let failure = || self.engine.health().check();
        let deadline = Deadline::after_startup(&settings).abandon_if(&failure);
        let form = |endpoint: LocalEndpoint| {
            let address_of = |other: usize| Ok(members[other].2.clone());
            let user_ranks = members.iter().map(|member| self.engine.topology().user_rank(member.1));
            let job = endpoint.with_user_ranks(user_ranks).join(
                rank,
                members.len(),
                address_of,
                &settings,
                &deadline,
            )?;
            let part = Self::new(job, &settings)?;
            Ok(if inner { part.internal_to(self) } else { part.with_own_ranks() })
        };
        let formed = endpoint?.map(form).transpose();
        // The members may have failed with different errors. This gives all of them the same one.
        all_gather_result(&raw::oob(self), formed.as_ref().map(drop).map_err(Clone::clone)).and(formed)
    }

    /// Forms a communicator of all ranks except `excluded`, in the same order. It works after a failure, and
    /// needs nothing from the excluded ranks. All other ranks call it, with the same list.
    ///
    /// ```
    /// allfold_coll::with_threads(3, |comm| {
    ///     if comm.rank() != 1 {
    ///         assert!(comm.barrier().is_err(), "rank 1 has left");
    ///         assert_eq!(comm.shrink(&[1]).unwrap().size(), 2);
    ///     }
    /// })?;
    /// # Ok::<(), allfold_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// Fails if this rank is excluded, or if a rank that is not excluded has gone too. The error has that
    /// rank's number in this communicator.
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        self.shrink_with_cancel(excluded, &AtomicBool::new(false))
    }

    pub(crate) fn shrink_with_cancel(&self, excluded: &[usize], cancel: &AtomicBool) -> Result<Self> {
        self.engine.health().mark_reported();
        let settings = Settings::for_startup();
        // On one node, a rank starts to listen only when it calls `shrink`. A refused connection therefore
        // does not show that it has gone, and its process watch must.
        let neighbours = || self.engine.topology().local_ranks().iter().copied();
        let absence =
            || self.engine.health().check_present(neighbours().filter(|rank| !excluded.contains(rank)));
        let deadline = Deadline::new(&settings, Some(cancel)).abandon_before_connected_if(&absence);
        Self::new(self.subgroups.shrink(excluded, &settings, &deadline)?, &settings).map(Self::with_own_ranks)
    }

    /// Drops the communicator, and reports a disagreement that the last call could not.
    ///
    /// The root of a broadcast only sends, so it returns without knowing whether the others named the same
    /// root. If that was the last call, this waits up to 2 s for them to make it. Just dropping the
    /// communicator does not wait, and logs a warning about any disagreement that it can see.
    ///
    /// # Errors
    /// Fails with [`Mismatch`](allfold_core::ErrorKind::Mismatch) if there is such a disagreement.
    pub fn close(self) -> Result<()> {
        self.engine.confirm_last_call()
    }

    /// Makes the current and all later calls fail, on every rank. It returns at once.
    ///
    /// ```
    /// let world = allfold_coll::Communicator::world()?;
    /// world.abort();
    /// assert_eq!(world.barrier().unwrap_err().kind(), allfold_core::ErrorKind::Aborted);
    /// # Ok::<(), allfold_core::Error>(())
    /// ```
    pub fn abort(&self) {
        self.engine.health().mark_reported();
        self.engine.health().fail(&self.engine.topology().peer_error(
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

/// Runs `body` on `ranks` new threads, each of which is a rank of one communicator. Returns their results in
/// rank order.
///
/// ```
/// assert_eq!(allfold_coll::with_threads(3, |comm| comm.rank())?, [0, 1, 2]);
/// # Ok::<(), allfold_core::Error>(())
/// ```
///
/// # Errors
/// Fails if `ranks` is 0, a thread cannot be started, or the communicator cannot be formed. A panic in `body`
/// is passed on.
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
