//! Our own communicator for each group of processes that calls, found again by who is in it.
//!
//! The application's handles are local, and come back for other groups. So a call opens with one sum,
//! through the application's library, of two things: a hash of each member and its place, which adds up
//! to the group's key; and each member's guess at that key, from the last call with this handle. If the
//! guesses add up to as many keys as there are members, everyone has the team.

use std::hash::{BuildHasher, RandomState};
use std::sync::{LazyLock, Mutex, MutexGuard, Once, PoisonError};

use allfold_base::{Error, Result, ensure, error};
use allfold_coll::{Communicator, raw};
use allfold_linalg::{Blas, Cpu, Session, agree};

use crate::application;
use crate::messages::{say, stop};
use crate::settings::Settings;

/// How many teams a process keeps, and how many handles it remembers for each.
const KEPT: usize = 8;

/// The processes that make a call together.
pub(crate) trait Members {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    /// What the application calls them, for now and in this process.
    fn handle(&self) -> u64;
    /// Adds up `values` over all members. Collective.
    fn sum(&self, values: &mut [f64]);
}

pub(crate) struct Team {
    pub session: Session,
    pub cpu: Cpu,
}

/// Three numbers of 26 bits, so that sums of them are exact.
type Key = [f64; 3];
const KEY_RANGE: u64 = 1 << 26;

struct Entry {
    key: Key,
    handles: Vec<u64>,
    /// An error is why these processes cannot be a team.
    team: Result<Team>,
}

/// The latest first. An entry is taken out while it is in use.
fn entries() -> MutexGuard<'static, Vec<Entry>> {
    static ENTRIES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn take(wanted: impl Fn(&Entry) -> bool) -> Option<Entry> {
    let mut entries = entries();
    entries.iter().position(wanted).map(|at| entries.remove(at))
}

fn all(members: &impl Members, vote: bool) -> bool {
    let mut against = [f64::from(!vote)];
    members.sum(&mut against);
    against == [0.0]
}

fn identify(members: &impl Members, routine: &str) -> Entry {
    static IDENTITY: LazyLock<(RandomState, u32)> =
        LazyLock::new(|| (RandomState::new(), std::process::id()));
    let (handle, place) = (members.handle(), (IDENTITY.1, members.rank(), members.size()));
    let guess = take(|entry| entry.handles.contains(&handle));
    let mine = [0, 1, 2].map(|word| (IDENTITY.0.hash_one((place, word)) % KEY_RANGE) as f64);
    let mut sums = [mine, guess.as_ref().map_or([-1.0; 3], |guess| guess.key)];
    members.sum(sums.as_flattened_mut());
    let key = sums[0].map(|sum| (sum as u64 % KEY_RANGE) as f64);
    match guess {
        Some(entry) if sums[1] == key.map(|word| word * members.size() as f64) => return entry,
        Some(entry) => entries().insert(0, entry),
        None => {}
    }
    entries().iter_mut().for_each(|entry| entry.handles.retain(|&known| known != handle));
    let known = take(|entry| entry.key == key);
    let all_know = all(members, known.is_some());
    let new = || Entry { key, handles: Vec::new(), team: form(members, routine) };
    let mut entry = known.filter(|_| all_know).unwrap_or_else(new);
    entry.handles.insert(0, handle);
    entry.handles.truncate(KEPT);
    entry
}

/// Whether this machine has InfiniBand, RoCE, Omni-Path or Slingshot.
fn has_fast_network() -> bool {
    let has_devices = |class| std::fs::read_dir(class).is_ok_and(|mut devices| devices.next().is_some());
    ["/sys/class/infiniband", "/sys/class/cxi"].into_iter().any(has_devices)
}

fn form(members: &impl Members, routine: &str) -> Result<Team> {
    let all_gather = |mine: &[u8], all: &mut [u8]| {
        let mut words = vec![0.0; all.len() / 4];
        let own = words[members.rank() * mine.len() / 4..].iter_mut().zip(mine.as_chunks().0);
        own.for_each(|(word, &bytes)| *word = u32::from_le_bytes(bytes).into());
        members.sum(&mut words);
        all.as_chunks_mut()
            .0
            .iter_mut()
            .zip(words)
            .for_each(|(bytes, word)| *bytes = (word as u32).to_le_bytes());
        Ok(())
    };
    let team = Communicator::from_all_gather(members.rank(), members.size(), all_gather).and_then(|comm| {
        let ready = || {
            let slow = raw::engine(&comm).net().is_some_and(|net| !net.is_rdma()) && has_fast_network();
            ensure!(!slow, Unavailable, "UCX offers only TCP, beside a faster network");
            Blas::requested()?
                .or_else(|| application::blas().map(Blas::Vendor))
                .map_or_else(Blas::from_env, Ok)
        };
        let (cpu, settings) = (Cpu::for_rank(&comm, agree(&comm, ready())?)?, Settings::get(routine));
        let mut session = Session::new(comm, &cpu)?;
        session.set_limit(settings.limit);
        session.adapts = settings.adapts;
        Ok(Team { session, cpu })
    });
    match all(members, team.is_ok()) {
        true => team,
        false => team.and(Err(error!(PeerLost, "another rank could not start"))),
    }
}

/// Runs `work` on the team of `members`, and ends the process if that fails. The error is why there can
/// be no team, and comes on every rank. Collective.
pub(crate) fn with(
    members: &impl Members,
    routine: &'static str,
    work: impl FnOnce(&mut Team) -> Result<()>,
) -> Result<()> {
    let _call = raw::ApiCallScope::uncounted(routine);
    let mut entry = identify(members, routine);
    let outcome = entry.team.as_mut().map_err(|cause| cause.clone()).map(|team| {
        if let Err(cause) = work(team) {
            fail(team.session.comm(), routine, &cause);
        }
    });
    let mut entries = entries();
    entries.insert(0, entry);
    entries.truncate(KEPT);
    outcome
}

/// The first rank to end takes the job with it, so each waits a little for the others to have spoken.
fn fail(comm: &Communicator, routine: &str, cause: &Error) -> ! {
    say(format_args!("{routine} on rank {}: {cause}", comm.rank()));
    raw::health(comm).fail(cause);
    std::thread::sleep(std::time::Duration::from_millis(500));
    std::process::exit(1)
}

/// Has ScaLAPACK do what `members` cannot, and says so once.
pub(crate) fn hand_over(
    members: &impl Members,
    routine: &str,
    cause: &Error,
    original: impl FnOnce() -> bool,
) {
    static SAID: Once = Once::new();
    if members.rank() == 0 {
        SAID.call_once(|| say(format_args!("{routine} and its kin are left to ScaLAPACK: {cause}")));
    }
    if !original() {
        stop(routine, format_args!("{cause}; and ScaLAPACK's own routine is not in this program"));
    }
}
