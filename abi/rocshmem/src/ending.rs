//! Errors. Most of rocSHMEM's calls cannot return one, so they end the job as OpenSHMEM's do.
//!
//! Kernels go on waiting after a failure, since one that ran on would hand wrong data to its program and
//! to other PEs. They end with the process.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use allfold_coll::Communicator;
use allfold_coll::raw::{self, Health};
use allfold_core::Result;
use allfold_core::sync::lock;
use allfold_gpu::Context;
use allfold_gpu_shmem::Release;
use allfold_shmem::ending::{self, EXIT_DELAY};

use crate::call_name;

/// Released kernels always get this long to end.
const LEAST_KERNEL_EXIT_TIME: Duration = Duration::from_millis(50);
/// Under MPS they get up to this long. `allfold run` sends SIGKILL 3 s after its SIGTERM.
const MOST_KERNEL_EXIT_TIME: Duration = Duration::from_secs(2);

/// The kernels of a job whose heap is on a GPU.
#[derive(Clone)]
pub(crate) struct Kernels {
    pub release: Release,
    /// Their context, if it may be under MPS. There, a process that ends in mid-kernel takes the GPU's other users
    /// with it.
    pub mps_context: Option<Context>,
}

/// The state that ending the job needs. It has a lock of its own, since a thread may hold the job's lock for
/// ever.
struct Watched {
    pe: usize,
    health: Weak<Health>,
    kernels: Option<Kernels>,
    is_live: bool,
    /// Fails if the job has, or if a kernel has found a fault that the watchdog has not seen yet.
    check: fn() -> Result<()>,
    blocked_call: &'static str,
}

static WATCHED: Mutex<Watched> = Mutex::new(Watched {
    pe: 0,
    health: Weak::new(),
    kernels: None,
    is_live: false,
    check: || Ok(()),
    blocked_call: "",
});

fn watched() -> MutexGuard<'static, Watched> {
    lock(&WATCHED)
}

struct RocShmem;

impl ending::Job for RocShmem {
    fn pe() -> Option<(usize, Arc<Health>)> {
        let watched = watched();
        Some((watched.pe, watched.health.upgrade()?))
    }

    fn is_live() -> bool {
        watched().is_live
    }

    fn at_exit() {
        let kernels = watched().kernels.clone();
        if !ending::has_begun() && Self::is_live() {
            call_name::set_fixed(c"exit");
            let check = watched().check;
            or_end(check());
        } else if let Some(kernels) = kernels {
            // The runtime's own exit handlers wait for them.
            let sync = kernels.mps_context.map(ContextSync::start);
            release_after_the_others(&kernels, sync);
        }
    }

    fn holds_kernels() -> bool {
        watched().kernels.is_some()
    }

    fn before_abrupt_exit() {
        let kernels = watched().kernels.clone();
        if let Some(kernels @ Kernels { mps_context: Some(context), .. }) = kernels {
            let sync = ContextSync::start(context);
            stop_other_threads();
            release_after_the_others(&kernels, Some(sync));
        }
    }

    fn blocked_call() -> &'static str {
        watched().blocked_call
    }
}

/// A `cuCtxSynchronize` with a timeout, which keeps an ending process alive until its kernels have ended. It runs on
/// a thread of its own, because it may block for ever, on a kernel or on a lock that a stopped thread holds.
struct ContextSync {
    /// It is leaked, since a stopped thread may hold the allocator's lock.
    is_idle: &'static AtomicBool,
}

impl ContextSync {
    /// From now on the process also ignores SIGTERM.
    fn start(context: Context) -> Self {
        // A launcher sends SIGTERM soon after another PE has failed.
        // SAFETY: the process is about to end by itself, so the program has no more use for the signal.
        unsafe { libc::signal(libc::SIGTERM, libc::SIG_IGN) };
        let is_idle = &*Box::leak(Box::new(AtomicBool::new(false)));
        let synchronize = move || {
            // After an error there is nothing more to learn.
            let _ = context.synchronize();
            is_idle.store(true, Relaxed);
        };
        // The thread blocks all signals, so `stop_other_threads` does not stop it.
        let _ = allfold_sys::without_signals(|| std::thread::Builder::new().spawn(synchronize));
        Self { is_idle }
    }

    /// It takes no lock.
    fn wait(self) {
        let start = Instant::now();
        while !self.is_idle.load(Relaxed) && start.elapsed() < MOST_KERNEL_EXIT_TIME {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Released kernels write wrong data, so the other PEs' programs first get the time to stop.
fn release_after_the_others(kernels: &Kernels, sync: Option<ContextSync>) {
    std::thread::sleep(3 * EXIT_DELAY);
    kernels.release.now();
    std::thread::sleep(LEAST_KERNEL_EXIT_TIME);
    if let Some(sync) = sync {
        sync.wait();
    }
}

/// Stops every other thread, so that the program never sees its kernels end. The threads may hold any lock,
/// so the caller must take none afterwards.
fn stop_other_threads() {
    extern "C" fn stop(_signal: c_int) {
        loop {
            // SAFETY: a signal handler may call it.
            unsafe { libc::pause() };
        }
    }
    let tasks = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let threads: Vec<libc::pid_t> =
        tasks.filter_map(|task| task.file_name().to_str()?.parse().ok()).collect();
    // SAFETY: the process is about to end, so the program has no more use for the signal or the threads.
    unsafe {
        let own = libc::syscall(libc::SYS_gettid) as libc::pid_t;
        libc::signal(libc::SIGRTMAX(), stop as *const () as libc::sighandler_t);
        for &thread in threads.iter().filter(|&&thread| thread != own) {
            libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGRTMAX());
        }
    }
    // Freeing would take the allocator's lock.
    std::mem::forget(threads);
}

/// From now on the job's failure ends this process, whatever it is doing. `check` runs if it exits before
/// it has finalised.
pub(crate) fn watch(world: &Communicator, kernels: Option<Kernels>, check: fn() -> Result<()>) {
    let health = raw::health(world);
    *watched() = Watched {
        pe: world.rank(),
        health: Arc::downgrade(health),
        kernels,
        is_live: true,
        check,
        blocked_call: "",
    };
    ending::watch::<RocShmem>(health);
}

/// For a PE whose kernels have ended, and that is about to enter the last barrier.
pub(crate) fn stop_watching() {
    let mut watched = watched();
    (watched.is_live, watched.kernels) = (false, None);
}

/// Runs `wait`, which waits for kernels and so does not return if the job fails. The message names this call.
pub(crate) fn on_kernels<T>(wait: impl FnOnce() -> T) -> T {
    watched().blocked_call = call_name::current();
    let result = wait();
    watched().blocked_call = "";
    result
}

/// `ROCSHMEM_SUCCESS`, or `ROCSHMEM_ERROR` with the cause printed.
pub(crate) fn status_of(outcome: Result<()>) -> c_int {
    let Err(cause) = outcome else { return 0 };
    ending::report::<RocShmem>(call_name::current(), &cause);
    1
}

#[inline]
pub(crate) fn or_end<T>(outcome: Result<T>) -> T {
    outcome.unwrap_or_else(|cause| ending::fail::<RocShmem>(call_name::current(), &cause))
}

/// Ends every PE with `status`.
pub(crate) fn end_job(status: c_int) -> ! {
    ending::end_job::<RocShmem>(status)
}
