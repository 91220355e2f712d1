//! Calls on raw pointers, and access to a communicator's parts, for the crates that are built on this one.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use allfold_bootstrap::{Deadline, OobCollective, Topology, UniqueId};
use allfold_core::sync::lock;
use allfold_core::{Error, Result, Settings};
pub use allfold_engine::{ApiCallScope, Health, RecordedCall, Request, has_fast_network};
use allfold_engine::{Engine, Schedule};

pub use crate::call::Call;
use crate::{Communicator, Config, plan};

/// Checks `call`, and lets the engine recognise its per-rank counts.
#[inline]
fn prepare(communicator: &Communicator, call: &mut Call<'_>) -> Result<()> {
    call.check(communicator.rank(), communicator.size())?;
    if let Some(blocks) = call.blocks {
        call.args.counts_id = lock(&communicator.shared.counts).id_of(blocks);
    }
    Ok(())
}

fn schedule(communicator: &Communicator, call: &Call<'_>) -> Schedule {
    let (layout, problem) = (&communicator.shared.layout, call.problem());
    plan::schedule(layout, communicator.rank(), &problem, plan::choose(layout, &problem))
}

/// Carries out `call`.
///
/// # Safety
/// Its buffers are as large as it says. Nothing else writes them, or reads the output, meanwhile.
#[inline]
pub unsafe fn run(communicator: &Communicator, mut call: Call<'_>) -> Result<()> {
    prepare(communicator, &mut call)?;
    // SAFETY: the caller guarantees that the buffers match the call, from which the schedule is made.
    unsafe { communicator.engine.run(&call.args, || schedule(communicator, &call)) }
}

/// Starts `call`.
///
/// # Safety
/// As for [`run`], until the request has said that it is over, or has been dropped.
pub unsafe fn start(communicator: &Communicator, mut call: Call<'_>) -> Result<Request> {
    prepare(communicator, &mut call)?;
    // SAFETY: the caller guarantees that the buffers match the call, until the request is complete.
    unsafe { communicator.engine.start(&call.args, || schedule(communicator, &call)) }
}

/// Starts a send or a receive that is part of the collective `whole`.
///
/// # Safety
/// As for [`start`].
pub unsafe fn start_within(
    communicator: &Communicator,
    whole: RecordedCall,
    mut call: Call<'_>,
) -> Result<Request> {
    prepare(communicator, &mut call)?;
    // SAFETY: the caller guarantees that the buffer matches the call, until the request is complete.
    unsafe { communicator.engine.start_within(whole, &call.args) }
}

/// Names the program's collective call on `communicator`, for messages, until the result is dropped.
#[inline]
pub fn api_call(communicator: &Communicator, name: &'static str) -> ApiCallScope {
    ApiCallScope::counted(&communicator.engine, name, 1)
}

/// Whether the communicator has failed.
#[inline]
pub fn health(communicator: &Communicator) -> &Arc<Health> {
    communicator.engine.health()
}

/// Where its ranks are.
#[inline]
pub fn topology(communicator: &Communicator) -> &Arc<Topology> {
    communicator.engine.topology()
}

/// The same, as the planner takes it.
pub fn layout(communicator: &Communicator) -> &plan::RankLayout {
    &communicator.shared.layout
}

/// Its progress engine.
#[inline]
pub fn engine(communicator: &Communicator) -> &Arc<Engine> {
    &communicator.engine
}

/// As [`Config::join`], but another thread can end it by setting `cancel`.
pub fn join_cancellable(
    ids: &[UniqueId],
    rank: usize,
    size: usize,
    gpu_bus_id: Option<String>,
    cancel: &AtomicBool,
) -> Result<Communicator> {
    let config = Config::of(Settings { gpu_bus_id, ..Settings::for_startup() });
    config.join_before(ids, rank, size, &Deadline::new(&config.settings, Some(cancel)))
}

/// As [`Communicator::join`], but it gives up on a missing rank after `limit`.
pub fn join_within(id: &UniqueId, rank: usize, size: usize, limit: Duration) -> Result<Communicator> {
    let config = Config::from_env();
    let deadline = Deadline::new(&config.clone().timeout(Some(limit)).settings, None);
    config.join_before(std::slice::from_ref(id), rank, size, &deadline)
}

/// Tells the other ranks that have `ids` why this one will not join them.
pub fn refuse_to_join(ids: &[UniqueId], rank: usize, size: usize, cause: &Error) {
    let config = Config::of(Settings::refusing(cause.clone())).timeout(Some(Duration::from_secs(10)));
    let _ = config.join(ids, rank, size);
}

/// As [`Communicator::shrink`], but another thread can end it by setting `cancel`.
pub fn shrink_cancellable(
    communicator: &Communicator,
    excluded: &[usize],
    cancel: &AtomicBool,
) -> Result<Communicator> {
    communicator.engine.shrink(excluded, cancel).map(Communicator::new)
}

/// As [`Communicator::grow`], but another thread can end it by setting `cancel`.
pub fn grow_cancellable(
    communicator: &Communicator,
    id: Option<&UniqueId>,
    size: usize,
    cancel: &AtomicBool,
) -> Result<Communicator> {
    communicator.grow_with_cancel(id, size, cancel)
}

/// A [`Communicator::split`] that makes an internal communicator. Its error messages use the user's rank
/// numbers.
pub fn split(communicator: &Communicator, colour: Option<u32>) -> Result<Option<Communicator>> {
    split_with_key(communicator, colour, 0)
}

/// As [`split`], with the ranks ordered by `key`.
pub fn split_with_key(
    communicator: &Communicator,
    colour: Option<u32>,
    key: i64,
) -> Result<Option<Communicator>> {
    communicator.split_with_numbering(colour, key, true)
}

/// Makes an internal communicator of `members`, in that order, as `MPI_Comm_create_group` does. Only they
/// call it. Communicators of the same members need different tags.
pub fn create_group(communicator: &Communicator, members: &[usize], tag: u64) -> Result<Communicator> {
    // The other members could not be told in any other way.
    let group =
        communicator.engine.open_group(members, tag).map_err(|cause| oob(communicator).give_up(cause))?;
    Ok(Communicator::new(group))
}

/// Out-of-band collectives on its ranks, for small exchanges and for passing descriptors. Each is a
/// collective call.
pub fn oob(communicator: &Communicator) -> impl OobCollective {
    Members(communicator)
}

struct Members<'a>(&'a Communicator);

impl OobCollective for Members<'_> {
    fn topology(&self) -> &Topology {
        topology(self.0)
    }

    fn all_gather(&self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let mut lengths = vec![0u64; self.0.size()];
        self.0.all_gather(&[mine.len() as u64], &mut lengths)?;
        let counts: Vec<usize> = lengths.into_iter().map(|length| length as usize).collect();
        let mut all = vec![0u8; counts.iter().sum()];
        self.0.all_gather_v(&mine, &mut all, &counts)?;
        let mut bytes = all.into_iter();
        Ok(counts.into_iter().map(|count| bytes.by_ref().take(count).collect()).collect())
    }

    fn check(&self) -> Result<()> {
        health(self.0).check()
    }

    fn fail(&self, cause: &Error) {
        health(self.0).fail(cause);
    }
}
