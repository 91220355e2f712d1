//! Calls on raw pointers, and a communicator's inner parts, for the layers below this one.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use allfold_base::{Error, Result, Settings};
use allfold_boot::{Group, Job, Patience, Topology, UniqueId};
pub use allfold_engine::{ApiCallScope, Health, Request};
use allfold_engine::{Engine, Schedule};

pub use crate::call::Call;
use crate::{Communicator, plan};

fn schedule(communicator: &Communicator, call: &Call<'_>) -> Schedule {
    let (site, problem) = (&communicator.site, call.problem());
    plan::schedule(site, communicator.rank(), &problem, plan::choose(site, &problem))
}

/// Carries out `call`.
///
/// # Safety
/// Its buffers are as large as it says. Nothing else writes them, or reads the output, meanwhile.
#[inline]
pub unsafe fn run(communicator: &Communicator, call: Call<'_>) -> Result<()> {
    call.check(communicator.rank(), communicator.size())?;
    // SAFETY: the caller's contract.
    unsafe { communicator.engine.run(&call.order, || schedule(communicator, &call)) }
}

/// Starts `call`.
///
/// # Safety
/// As for [`run`], until the request has said that it is over, or has been dropped.
pub unsafe fn start(communicator: &Communicator, call: Call<'_>) -> Result<Request> {
    call.check(communicator.rank(), communicator.size())?;
    // SAFETY: the caller's contract.
    unsafe { communicator.engine.start(&call.order, || schedule(communicator, &call)) }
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

/// What runs its operations.
#[inline]
pub fn engine(communicator: &Communicator) -> &Arc<Engine> {
    &communicator.engine
}

/// As [`Communicator::join`], but another thread can end it by setting `cancel`.
pub fn join_cancellable(
    id: &UniqueId,
    rank: usize,
    size: usize,
    cancel: &AtomicBool,
) -> Result<Communicator> {
    let settings = Settings::for_startup();
    Communicator::new(
        Job::from_id(id, rank, size, &settings, &Patience::new(&settings, Some(cancel)))?,
        &settings,
    )
}

/// As [`Communicator::join`], but it gives up on a missing rank after `limit`.
pub fn join_within(id: &UniqueId, rank: usize, size: usize, limit: Duration) -> Result<Communicator> {
    let settings = Settings::for_startup();
    let patience = Patience::new(&Settings { timeout: Some(limit), ..settings.clone() }, None);
    Communicator::new(Job::from_id(id, rank, size, &settings, &patience)?, &settings)
}

/// Tells the other ranks that have `id` why this one will not join them.
pub fn refuse_to_join(id: &UniqueId, rank: usize, size: usize, cause: &Error) {
    let settings = Settings { timeout: Some(Duration::from_secs(10)), ..Settings::refusing(cause.clone()) };
    let _ = Job::from_id(id, rank, size, &settings, &Patience::new(&settings, None));
}

/// As [`Communicator::shrink`], but another thread can end it by setting `cancel`.
pub fn shrink_cancellable(
    communicator: &Communicator,
    excluded: &[usize],
    cancel: &AtomicBool,
) -> Result<Communicator> {
    communicator.without(excluded, cancel)
}

/// A [`Communicator::split`] for allfold's own use, whose errors number the ranks as the caller does.
pub fn split(communicator: &Communicator, colour: Option<u32>) -> Result<Option<Communicator>> {
    communicator.divide(colour, 0, true)
}

/// As [`split`], for `members`, in that order, and only they call it. Communicators of the same
/// members need different tags.
pub fn among(communicator: &Communicator, members: &[usize], tag: u64) -> Result<Communicator> {
    let (settings, health) = (Settings::for_startup(), health(communicator));
    // If a member finalises instead of coming, the one before it notices.
    let next = members.iter().position(|&member| member == communicator.rank()).map_or(0, |own| own + 1);
    let is_coming = communicator.engine.finalize_check(members[next % members.len()]);
    let failure = || health.check();
    let absence = || health.check_present(members.iter().copied()).and_then(|()| is_coming());
    let patience = Patience::in_mid_job(&settings).unless(&failure).unless_gone(&absence);
    let alias = |rank| topology(communicator).alias(rank);
    let job = communicator.regroup.among(members, alias, tag, &settings, &patience)?;
    Ok(Communicator::new(job, &settings)?.serving(communicator))
}

/// Its ranks, for agreeing on small things and for sharing descriptors. Using it is a collective call.
pub fn group(communicator: &Communicator) -> impl Group {
    Members(communicator)
}

struct Members<'a>(&'a Communicator);

impl Group for Members<'_> {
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
