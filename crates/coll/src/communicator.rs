//! Forming and ending communicators.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use allfold_bootstrap::{Deadline, OobCollective, UniqueId, all_gather_result};
use allfold_core::ErrorKind::Aborted;
use allfold_core::{Context, ReduceOrder, Result, ensure, error};
use allfold_engine::{Engine, Reservation, Ticket};
use bytemuck::{Pod, Zeroable};

use crate::counts_cache::CountsCache;
use crate::plan::{LinkModel, RankLayout};
use crate::{Config, raw};

/// A group of ranks that make collective calls together, as one of those ranks holds it. It is like an
/// `MPI_Comm`.
///
/// Every rank must make the same collective calls in the same order. Any thread may call. A clone is
/// another handle to the same communicator, which the rank leaves when it drops the last. That needs no call
/// from the other ranks. The last communicator of a process waits up to 10 s for its messages to reach other
/// nodes.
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
#[derive(Clone)]
pub struct Communicator {
    pub(crate) engine: Arc<Engine>,
    pub(crate) shared: Arc<Shared>,
    rank: usize,
    size: usize,
}

/// What a communicator's handles share, apart from the engine.
pub(crate) struct Shared {
    pub layout: RankLayout,
    pub counts: Mutex<CountsCache>,
    /// Whether this rank has called [`Communicator::revoke`].
    is_revoked: AtomicBool,
}

/// What each rank tells all others in a split.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SplitEntry {
    key: i64,
    /// A [`Ticket`], if the state is [`Self::RESERVED`].
    ticket: u64,
    colour: u32,
    state: u32,
}

impl SplitEntry {
    const NO_COLOUR: u32 = 0;
    const RESERVED: u32 = 1;
    const FAILED: u32 = 2;

    fn new(colour: Option<u32>, key: i64, reservation: &Result<Option<Reservation>>) -> Self {
        let (state, ticket) = match reservation {
            Ok(None) => (Self::NO_COLOUR, 0),
            Ok(Some(reservation)) => (Self::RESERVED, reservation.ticket().to_word()),
            Err(_) => (Self::FAILED, 0),
        };
        Self { key, ticket, colour: colour.unwrap_or(0), state }
    }
}

impl Communicator {
    pub(crate) fn new(engine: Arc<Engine>) -> Self {
        let topology = engine.topology();
        // All ranks must choose the same algorithm. On several nodes, a rank does not know whether the others
        // are oversubscribed.
        let intra = if topology.node_count() == 1 && topology.is_oversubscribed() {
            LinkModel::OVERSUBSCRIBED
        } else {
            LinkModel::MEMORY
        };
        let inter = if engine.has_rdma() { LinkModel::RDMA } else { LinkModel::TCP };
        let any_order = engine.settings().reduce_order == ReduceOrder::Any;
        let layout = RankLayout::new(topology.nodes().to_vec(), intra, inter, any_order)
            .with_localities(topology.localities())
            .with_multicast();
        let shared =
            Arc::new(Shared { layout, counts: Mutex::default(), is_revoked: AtomicBool::new(false) });
        Self { rank: topology.rank(), size: topology.size(), engine, shared }
    }

    /// Joins all ranks that were started together by `allfold run`, srun, mpirun or mpiexec. A process that
    /// was started alone is rank 0 of 1.
    ///
    /// # Errors
    /// Fails if the launcher gives the ranks no way to find each other, a needed library is missing, any rank
    /// has an invalid setting, or a rank does not come within the start-up timeout.
    pub fn world() -> Result<Self> {
        Config::from_env().world()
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
        Config::from_env().join(std::slice::from_ref(id), rank, size)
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
        Config::from_env().join_by_all_gather(rank, size, all_gather)
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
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
    /// Fails as [any collective](Self#errors) does, and on all ranks if one runs out of memory. After that
    /// error, this communicator stays usable.
    pub fn split(&self, colour: Option<u32>, key: i64) -> Result<Option<Self>> {
        let _call = raw::api_call(self, "split");
        if self.shared.is_revoked.load(Relaxed) {
            return self.shrink(&[])?.split_with_numbering(colour, key, false);
        }
        self.split_with_numbering(colour, key, false)
    }

    /// With `is_internal`, the result is an internal communicator, whose error messages keep this one's rank
    /// numbers.
    pub(crate) fn split_with_numbering(
        &self,
        colour: Option<u32>,
        key: i64,
        is_internal: bool,
    ) -> Result<Option<Self>> {
        let reservation = colour.map(|colour| self.engine.reserve_part(colour)).transpose();
        let (own, mut entries) =
            (SplitEntry::new(colour, key, &reservation), vec![SplitEntry::zeroed(); self.size]);
        self.all_gather::<u64>(bytemuck::cast_slice(&[own]), bytemuck::cast_slice_mut(&mut entries))?;
        if entries.iter().any(|entry| entry.state == SplitEntry::FAILED) {
            all_gather_result(&raw::oob(self), reservation.as_ref().map(drop).map_err(Clone::clone))?;
        }
        let reserved = || entries.iter().enumerate().filter(|(_, entry)| entry.state == SplitEntry::RESERVED);
        let tickets: Vec<Ticket> = reserved().map(|(_, entry)| Ticket::from_word(entry.ticket)).collect();
        self.engine.runtime().map_slots(&raw::oob(self), &tickets)?;
        let Some(reservation) = reservation? else { return Ok(None) };

        let same_colour = reserved().filter(|(_, entry)| entry.colour == own.colour);
        let mut members: Vec<(usize, Ticket)> =
            same_colour.map(|(rank, entry)| (rank, Ticket::from_word(entry.ticket))).collect();
        members.sort_by_key(|&(rank, _)| entries[rank].key);
        let part = self.engine.open_part(reservation, &members, is_internal);
        Ok(Some(Self::new(part.map_err(|cause| raw::oob(self).give_up(cause))?)))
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
    /// Fails if this rank is excluded. It fails on every survivor if some survivor's list omits a rank that has
    /// gone, and [`Error::rank`](allfold_core::Error::rank) is then that rank. Lists that differ otherwise give
    /// [`Mismatch`](allfold_core::ErrorKind::Mismatch), which names no rank. In both cases the survivors can
    /// call again.
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        raw::shrink_cancellable(self, excluded, &AtomicBool::new(false))
    }

    /// Forms a communicator of `size` ranks: those of this one, with their present numbers, followed by new
    /// ones. Every rank of this one calls it, and at least one passes `id`. The new ranks
    /// [`join`](Self::join) with that id, with the ranks from [`size`](Self::size) on. This communicator stays
    /// usable.
    ///
    /// ```
    /// # use allfold_coll::{Communicator, UniqueId};
    /// let (world, id) = (Communicator::world()?, UniqueId::new()?);
    /// let size = world.size() + 1;
    /// std::thread::scope(|threads| {
    ///     if world.rank() == 0 {
    ///         threads.spawn(|| Communicator::join(&id, size - 1, size)?.barrier());
    ///     }
    ///     world.grow((world.rank() == 0).then_some(&id), size)?.barrier()
    /// })?;
    /// # Ok::<(), allfold_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// Fails as [any collective](Self#errors) does, so after a failure call [`shrink`](Self::shrink) first. It
    /// also fails as `join` does, if no rank passes an id, if two pass different ones, or if `size` is too small.
    pub fn grow(&self, id: Option<&UniqueId>, size: usize) -> Result<Self> {
        raw::grow_cancellable(self, id, size, &AtomicBool::new(false))
    }

    pub(crate) fn grow_with_cancel(
        &self,
        id: Option<&UniqueId>,
        size: usize,
        cancel: &AtomicBool,
    ) -> Result<Self> {
        let _call = raw::api_call(self, "grow");
        let own = (size >= self.size).then(|| id.map(|id| id.to_bytes().to_vec())).ok_or_else(|| {
            error!(InvalidArgument, "a communicator of {} ranks cannot grow to {size}", self.size)
        });
        let ids: Vec<Vec<u8>> = all_gather_result(&raw::oob(self), own)?.into_iter().flatten().collect();
        let bytes = ids.first().and_then(|bytes| bytes.first_chunk());
        let bytes = bytes.ok_or_else(|| error!(InvalidArgument, "no rank has passed a unique id to grow"))?;
        ensure!(
            ids.iter().all(|other| other == bytes),
            Mismatch,
            "ranks have passed different unique ids to grow"
        );

        let config = Config::of(self.engine.settings().clone());
        let failure = || self.engine.health().check();
        let deadline = Deadline::new(&config.settings, Some(cancel)).abandon_if(&failure);
        config.join_before(&[UniqueId::from_bytes(bytes)?], self.rank, size, &deadline)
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
        self.end_calls("aborted the communicator");
    }

    /// As [`abort`](Self::abort), but [`split`](Self::split) still works afterwards, if every rank has revoked.
    /// It is `ncclCommRevoke`.
    ///
    /// ```
    /// let world = allfold_coll::Communicator::world()?;
    /// world.revoke();
    /// assert!(world.barrier().is_err());
    /// world.split(Some(0), 0)?.expect("this rank has a colour").barrier()?;
    /// # Ok::<(), allfold_core::Error>(())
    /// ```
    pub fn revoke(&self) {
        self.shared.is_revoked.store(true, Relaxed);
        self.end_calls("revoked the communicator");
    }

    fn end_calls(&self, what: &str) {
        self.engine.health().mark_reported();
        self.engine.health().fail(&self.engine.topology().peer_error(self.rank, Aborted, what));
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
    let (ids, cancel) = ([UniqueId::new()?], AtomicBool::new(false));
    let as_rank = |rank| raw::join_cancellable(&ids, rank, ranks, None, &cancel).map(&body);
    std::thread::scope(|scope| {
        let start = |rank| std::thread::Builder::new().spawn_scoped(scope, move || as_rank(rank));
        let threads: Result<Vec<_>> = (0..ranks).map(|rank| start(rank).context("start a thread")).collect();
        let threads = threads.inspect_err(|_| cancel.store(true, Relaxed))?;
        let results = threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        results.collect::<Vec<Result<T>>>().into_iter().collect()
    })
}
