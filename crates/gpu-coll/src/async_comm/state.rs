//! The states of an [`AsyncComm`]: starting, started, and closed.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

use allfold_bootstrap::all_gather_result;
use allfold_coll::{Communicator, raw};
use allfold_core::sync::lock;
use allfold_core::{Error, Result, error};
use allfold_gpu::Context;

use super::jobs::{AsyncJobs, Progress};
use crate::{GpuComm, mark_failures_reported};

/// The options of an [`AsyncComm`].
#[derive(Clone, Copy, Debug)]
pub struct AsyncConfig {
    /// Whether start-up and the other calls that wait for peers return only when they are complete.
    pub blocking: bool,
    /// The most thread blocks in a launch.
    pub max_blocks: Option<usize>,
}

impl Default for AsyncConfig {
    fn default() -> Self {
        Self { blocking: true, max_blocks: None }
    }
}

/// A communicator that any thread may call, poll or abort, and that may still be starting.
///
/// ```
/// # use allfold_coll::UniqueId;
/// # use allfold_gpu_coll::{AsyncComm, AsyncConfig, Progress, group};
/// // One thread starts two ranks on host memory. Neither could finish alone, so they form a group.
/// let id = UniqueId::new()?;
/// let comms = [0, 1].map(|rank| AsyncComm::new(rank, 2, AsyncConfig::default(), None));
/// group::start();
/// for comm in &comms {
///     comm.join(vec![id.clone()], |_| Ok(()))?;
/// }
/// group::end()?;
///
/// for comm in &comms {
///     assert_eq!(comm.status()?, Progress::Done);
///     comm.destroy()?;
///     assert!(comm.status().is_err());
/// }
/// # Ok::<(), allfold_core::Error>(())
/// ```
pub struct AsyncComm {
    rank: usize,
    size: usize,
    config: AsyncConfig,
    gpu: Option<Context>,
    /// Each call holds this for reading, so that closing waits for them.
    started: RwLock<Option<Started>>,
    /// Set by destroy and abort. It also cancels a start-up.
    pub(super) is_closing: AtomicBool,
    /// Set by revoke. The failure that it causes is then no news to the program.
    pub(super) is_revoked: AtomicBool,
    /// Set before `started` is, so that the GPU's part of start-up can be aborted.
    health: Mutex<Option<Arc<raw::Health>>>,
    pub(super) jobs: Arc<AsyncJobs>,
    on_close: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

/// The parts of a communicator that has started.
pub struct Started {
    /// `None` where buffers are host memory. It is declared first, so that it is dropped first.
    pub device: Option<GpuComm>,
    /// The host's communicator.
    pub comm: Communicator,
}

/// A guard that keeps a communicator from being closed.
pub struct InUse<'a>(RwLockReadGuard<'a, Option<Started>>);

impl std::ops::Deref for InUse<'_> {
    type Target = Started;

    #[inline]
    fn deref(&self) -> &Started {
        self.0.as_ref().expect("`AsyncComm::started` has looked")
    }
}

impl AsyncComm {
    /// Rank `rank` of `size`, which has yet to [`join`](Self::join) or [`grow_from`](Self::grow_from). Without
    /// a `gpu`, buffers are host memory.
    pub fn new(rank: usize, size: usize, config: AsyncConfig, gpu: Option<Context>) -> Arc<Self> {
        Arc::new(Self {
            rank,
            size,
            config,
            gpu,
            started: RwLock::new(None),
            is_closing: AtomicBool::new(false),
            is_revoked: AtomicBool::new(false),
            health: Mutex::new(None),
            jobs: Arc::default(),
            on_close: Mutex::new(None),
        })
    }

    /// This rank's number.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The options that it was made with.
    pub fn config(&self) -> AsyncConfig {
        self.config
    }

    /// Its GPU, or `None` if buffers are host memory.
    pub fn gpu(&self) -> Option<Context> {
        self.gpu
    }

    /// Has `callback` run once the communicator is closed, in place of any earlier callback.
    pub fn on_close(&self, callback: impl FnOnce() + Send + 'static) {
        *lock(&self.on_close) = Some(Box::new(callback));
    }

    /// Its parts. Fails if it is still starting, could not start, or has been closed.
    #[inline]
    pub fn started(&self) -> Result<InUse<'_>> {
        let started = self.started.read().unwrap_or_else(PoisonError::into_inner);
        if started.is_some() { Ok(InUse(started)) } else { Err(self.why_not_started()) }
    }

    #[cold]
    fn why_not_started(&self) -> Error {
        if let Err(cause) = self.check_open() {
            return cause;
        }
        self.jobs.failure().unwrap_or_else(|| {
            error!(
                InvalidUsage,
                "the communicator is still starting: poll its asynchronous error until it has"
            )
        })
    }

    /// Fails if it has been aborted or destroyed.
    pub fn check_open(&self) -> Result<()> {
        if self.is_closing.load(Relaxed) {
            return Err(error!(InvalidArgument, "the communicator has been destroyed"));
        }
        Ok(())
    }

    /// Whether a call is still running in the background. Fails if that call, a kernel or the communicator
    /// has, unless this rank has revoked the communicator. It makes no call to the GPU's runtime that a graph
    /// capture forbids.
    pub fn status(&self) -> Result<Progress> {
        if self.jobs.is_busy() {
            return Ok(Progress::InProgress);
        }
        if let Some(cause) = self.jobs.failure() {
            return Err(cause);
        }
        let started = self.started()?;
        match &started.device {
            _ if self.is_revoked.load(Relaxed) => {}
            Some(device) => device.check()?,
            None => raw::health(&started.comm).check()?,
        }
        Ok(Progress::Done)
    }

    /// Starts on a communicator whose ranks have not met before, and so may differ in their use of a GPU.
    pub(super) fn start_checked(&self, comm: Communicator) -> Result<()> {
        let _call = raw::ApiCallScope::uncounted("the communicator's start-up");
        self.make_abortable(&comm);
        let on_gpu: Vec<bool> = all_gather_result(&raw::oob(&comm), Ok(self.gpu.is_some()))?;
        if let Some(other) = on_gpu.iter().position(|&theirs| theirs != on_gpu[0]) {
            let (with, without) = if on_gpu[0] { (0, other) } else { (other, 0) };
            return Err(error!(
                Mismatch,
                "rank {with} uses a GPU, but rank {without} has none or has ALLFOLD_DEVICE=cpu"
            ));
        }
        self.start(comm)
    }

    /// Sets up `comm` on this rank's GPU. Collective over `comm`.
    pub(super) fn start(&self, comm: Communicator) -> Result<()> {
        let _call = raw::ApiCallScope::uncounted("the communicator's start-up");
        self.make_abortable(&comm);
        let device = self.gpu.map(|gpu| GpuComm::new(&comm, gpu, self.config.max_blocks)).transpose()?;
        *self.started.write().unwrap_or_else(PoisonError::into_inner) = Some(Started { device, comm });
        Ok(())
    }

    fn make_abortable(&self, comm: &Communicator) {
        *lock(&self.health) = Some(raw::health(comm).clone());
        // The lock orders this with `interrupt`: either it sees the health, or we see its flag.
        if self.is_closing.load(Relaxed) {
            comm.abort();
        }
    }

    /// Ends every call and kernel of this rank. If there are any, the other ranks fail too. If there are
    /// none, the rank merely leaves: programs abort as they exit, while slower ranks are still finishing.
    pub(super) fn interrupt(&self) {
        self.is_closing.store(true, Relaxed);
        self.mark_reported();
        if !self.is_idle() {
            self.fail();
        } else if let Ok(started) = self.started.try_read()
            && let Some(Started { device: Some(device), .. }) = &*started
        {
            device.release_kernels();
        }
    }

    /// Whether it has started, and no call, job or kernel of it is under way.
    fn is_idle(&self) -> bool {
        let Ok(guard) = self.started.try_write() else { return false };
        let Some(started) = &*guard else { return false };
        started.device.as_ref().is_none_or(GpuComm::is_idle) && !self.jobs.is_busy()
    }

    /// A program that aborts, revokes or shrinks a communicator knows that calls may have failed.
    pub(super) fn mark_reported(&self) {
        if let Some(health) = &*lock(&self.health) {
            health.mark_reported();
        }
        mark_failures_reported();
    }

    /// Fails the communicator on every rank, which ends all calls and kernels.
    pub(super) fn fail(&self) {
        if let Some(health) = &*lock(&self.health) {
            health.fail(&error!(Aborted, "rank {} aborted the communicator", self.rank).with_rank(self.rank));
        }
    }

    /// Waits for this rank's work, and frees all that it holds.
    pub(super) fn close(&self) {
        self.jobs.wait();
        // The write lock would keep a watchdog's abort out, so wait for the kernels before taking it.
        if let Ok(started) = self.started()
            && let Some(device) = &started.device
        {
            let _ = device.drain();
        }
        self.is_closing.store(true, Relaxed);
        let started = self.started.write().unwrap_or_else(PoisonError::into_inner).take();
        drop(started);
        lock(&self.health).take();
        let callback = lock(&self.on_close).take();
        if let Some(callback) = callback {
            callback();
        }
    }
}

impl fmt::Debug for AsyncComm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("AsyncComm");
        fields.field("rank", &self.rank).field("size", &self.size).field("gpu", &self.gpu);
        fields.finish_non_exhaustive()
    }
}
