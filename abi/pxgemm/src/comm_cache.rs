//! The communicator cache: one allfold communicator for each group of processes that calls, keyed by its
//! members.
//!
//! The application's handles are local to a process, and are reused for other groups, so they cannot be the
//! key. Each call therefore starts with one all-reduce through the application's library, which sums two
//! things:
//!
//! - a hash of each member and its rank. The sum is the group's key.
//! - each member's guess at that key, from its last call with this handle.
//!
//! If the guesses add up to the key times the number of members, every member has the communicator.

use std::cell::OnceCell;
use std::hash::{BuildHasher, RandomState};
use std::sync::{LazyLock, Mutex, MutexGuard, Once};

use allfold_bootstrap::exit;
use allfold_coll::{Communicator, agree, raw};
use allfold_core::sync::lock;
use allfold_core::{Error, Result, ensure};
use allfold_linalg::{Blas, Cpu, GpuLeaders, Session};

use crate::application;
use crate::messages::{say, stop};
use crate::settings::Settings;
use crate::size::Size;

/// How many communicators a process caches, and how many handles it remembers for each.
const KEPT: usize = 8;

/// The processes that make a call together.
pub(crate) trait Members {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    /// The application's handle for the group. It is valid only in this process, and may be reused.
    fn handle(&self) -> u64;
    /// Adds up `values` over all members. Collective.
    fn sum(&self, values: &mut [f64]);
}

pub(crate) struct CachedComm {
    pub session: Session,
    pub cpu: Cpu,
    /// Made by the first blocked routine that is large enough for a GPU. It holds `None` if there is none.
    leaders: OnceCell<Option<GpuLeaders>>,
}

/// The GPUs of some processes, and the host's side that their calls need.
type Gpus<'a> = (&'a mut GpuLeaders, (&'a Session, &'a Cpu));

impl CachedComm {
    /// The GPUs, if there are any and a call of this `size` is large enough for them. Collective.
    pub(crate) fn gpus_for(&mut self, size: Size) -> Result<Option<Gpus<'_>>> {
        let Self { session, cpu, leaders } = self;
        if !size.for_gpus.is_some_and(|shape| cpu.wants_gpu(shape, session.comm().size())) {
            return Ok(None);
        }
        if leaders.get().is_none() {
            *leaders = GpuLeaders::new(session.comm())?.into();
        }
        Ok(leaders.get_mut().and_then(Option::as_mut).map(|leaders| (leaders, (&*session, &*cpu))))
    }
}

/// Three numbers of 26 bits, so that sums of them are exact.
type Key = [f64; 3];
const KEY_RANGE: u64 = 1 << 26;

struct Entry {
    key: Key,
    handles: Vec<u64>,
    /// The error says why no communicator could be created for these processes.
    cached: Result<CachedComm>,
}

/// The cache, most recently used first. An entry is removed while it is in use.
fn entries() -> MutexGuard<'static, Vec<Entry>> {
    static ENTRIES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
    lock(&ENTRIES)
}

fn take(wanted: impl Fn(&Entry) -> bool) -> Option<Entry> {
    let mut entries = entries();
    entries.iter().position(wanted).map(|at| entries.remove(at))
}

/// A logical and over all members. Collective.
pub(crate) fn all_agree(members: &impl Members, vote: bool) -> bool {
    let mut against = [f64::from(!vote)];
    members.sum(&mut against);
    against == [0.0]
}

/// Takes the entry of `members` out of the cache, or creates it. Collective.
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
    for entry in entries().iter_mut() {
        entry.handles.retain(|&known| known != handle);
    }
    let known = take(|entry| entry.key == key);
    let all_know = all_agree(members, known.is_some());
    let new = || Entry { key, handles: Vec::new(), cached: connect(members, routine) };
    let mut entry = known.filter(|_| all_know).unwrap_or_else(new);
    entry.handles.insert(0, handle);
    entry.handles.truncate(KEPT);
    entry
}

/// Creates the communicator of `members`. Their all-reduce stands in for an all-gather. Collective.
fn connect(members: &impl Members, routine: &str) -> Result<CachedComm> {
    let all_gather = |mine: &[u8], all: &mut [u8]| {
        let mut words = vec![0.0; all.len() / 4];
        let own = words[members.rank() * mine.len() / 4..].iter_mut().zip(mine.as_chunks().0);
        for (word, &bytes) in own {
            *word = u32::from_le_bytes(bytes).into();
        }
        members.sum(&mut words);
        for (bytes, word) in all.as_chunks_mut().0.iter_mut().zip(words) {
            *bytes = (word as u32).to_le_bytes();
        }
        Ok(())
    };
    let cached = Communicator::from_all_gather(members.rank(), members.size(), all_gather).and_then(|comm| {
        let ready = || {
            let slow = raw::engine(&comm).net().is_some_and(|net| !net.is_rdma()) && raw::has_fast_network();
            ensure!(!slow, Unavailable, "allfold has only TCP, though this machine has a faster network");
            Blas::requested()?
                .or_else(|| application::blas().map(Blas::Vendor))
                .map_or_else(Blas::from_env, Ok)
        };
        let (cpu, settings) = (Cpu::for_rank(&comm, agree(&comm, ready())?)?, Settings::get(routine));
        let mut session = Session::new(comm, &cpu)?;
        session.set_limit(settings.limit);
        session.adapts = settings.adapts;
        Ok(CachedComm { session, cpu, leaders: OnceCell::new() })
    });
    let all_started = all_agree(members, cached.is_ok());
    let cached = cached?;
    ensure!(all_started, PeerLost, "another rank could not start");
    Ok(cached)
}

/// Runs `work` with the communicator of `members`, and ends the process if `work` fails. If no communicator
/// can be created, every rank gets the error. Collective.
pub(crate) fn with(
    members: &impl Members,
    routine: &'static str,
    work: impl FnOnce(&mut CachedComm) -> Result<()>,
) -> Result<()> {
    let _call = raw::ApiCallScope::uncounted(routine);
    let mut entry = identify(members, routine);
    let outcome = match &mut entry.cached {
        Ok(cached) => {
            let span = raw::engine(cached.session.comm()).trace_span(routine);
            let outcome = work(cached);
            drop(span);
            if let Err(cause) = outcome {
                fail(cached.session.comm(), routine, &cause);
            }
            Ok(())
        }
        Err(cause) => Err(cause.clone()),
    };
    let mut entries = entries();
    entries.insert(0, entry);
    entries.truncate(KEPT);
    outcome
}

/// Reports `cause` and ends the process. The first rank to exit ends the job, so each waits briefly for the
/// others to print their messages.
fn fail(comm: &Communicator, routine: &str, cause: &Error) -> ! {
    exit::begin(1, || ());
    say(format_args!("{routine} on rank {}: {cause}", comm.rank()));
    raw::health(comm).fail(cause);
    std::thread::sleep(5 * exit::EXIT_DELAY);
    exit::normally()
}

/// Falls back to ScaLAPACK's own routine, with one warning.
pub(crate) fn fall_back(
    members: &impl Members,
    routine: &str,
    cause: &Error,
    original: impl FnOnce() -> bool,
) {
    static SAID: Once = Once::new();
    if members.rank() == 0 {
        SAID.call_once(|| {
            say(format_args!("falling back to ScaLAPACK for {routine} and the other routines: {cause}"))
        });
    }
    if !original() {
        stop(routine, format_args!("{cause}; and ScaLAPACK's own routine is not in this program"));
    }
}
