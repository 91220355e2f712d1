//! What an `ncclComm_t` points to.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};

use allfold_coll::{Communicator, raw};
use allfold_core::{DataType, Result, ensure, error};
use allfold_gpu::Context;
use allfold_gpu_coll::{GpuComm, mark_failures_reported};

use super::premul_ops::PreMulOps;
use super::report::{IN_PROGRESS, record};
use super::task::AsyncJobs;
use super::types::{Config, data_type, output};
use super::windows::{self, Descriptors};

const MAGIC: u64 = u64::from_ne_bytes(*b"allfold!");

/// `ncclComm_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Comm(pub *const Handle);

impl Comm {
    pub(crate) const NULL: Self = Self(std::ptr::null());

    /// # Safety
    /// The pointer is null, or its first word can be read.
    #[inline]
    pub(crate) unsafe fn get(self) -> Result<&'static Handle> {
        ensure!(!self.0.is_null(), InvalidArgument, "the communicator is null");
        // SAFETY: the first word can be read. Only a handle begins with `MAGIC`, and no handle is ever freed.
        unsafe {
            ensure!(
                *self.0.cast::<u64>() == MAGIC,
                InvalidArgument,
                "this is not one of allfold's communicators"
            );
            Ok(&*self.0)
        }
    }
}

/// A communicator handle. It is never freed, because a watchdog thread may abort it while others call it, and
/// a stale handle must give an error. Everything large is in `live`, which is freed.
#[repr(C)]
pub(crate) struct Handle {
    magic: u64,
    pub rank: usize,
    pub size: usize,
    /// Each call holds this for reading, so that closing waits for them.
    live: RwLock<Option<Live>>,
    pub config: Config,
    /// `None` where buffers are host memory.
    pub gpu: Option<Context>,
    /// Whether `ncclFloat8e4m3` and `ncclFloat8e5m2` are FNUZ formats on that GPU.
    has_fnuz_fp8: bool,
    /// Set by destroy and abort. It also cancels a start-up.
    pub closing: AtomicBool,
    /// Set before `live` is, so that the GPU's part of start-up can be aborted.
    health: Mutex<Option<Arc<raw::Health>>>,
    pub jobs: AsyncJobs,
    pub premul_ops: PreMulOps,
    descriptors: Mutex<Descriptors>,
    /// Between `ncclCommSuspend` and `ncclCommResume`.
    pub suspended: AtomicBool,
}

/// A communicator that has started.
pub(crate) struct Live {
    /// Declared first, so that it is dropped first.
    pub device: Option<GpuComm>,
    pub comm: Communicator,
}

/// A guard that keeps a communicator from being closed.
pub(crate) struct InUse(RwLockReadGuard<'static, Option<Live>>);

impl std::ops::Deref for InUse {
    type Target = Live;

    #[inline]
    fn deref(&self) -> &Live {
        self.0.as_ref().expect("`Handle::live` has looked")
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Handle {
    pub(crate) fn new(rank: usize, size: usize, config: Config, gpu: Option<Context>) -> &'static Self {
        Box::leak(Box::new(Self {
            magic: MAGIC,
            rank,
            size,
            live: RwLock::new(None),
            config,
            gpu,
            // If the GPU cannot be asked, start-up fails with that error.
            has_fnuz_fp8: gpu.is_some_and(|gpu| gpu.properties().is_ok_and(|found| found.has_fnuz_fp8())),
            closing: AtomicBool::new(false),
            health: Mutex::new(None),
            jobs: AsyncJobs::default(),
            premul_ops: PreMulOps::default(),
            descriptors: Mutex::default(),
            suspended: AtomicBool::new(false),
        }))
    }

    /// The type that `code` names on this rank's GPU.
    #[inline]
    pub(crate) fn data_type(&self, code: c_int) -> Result<DataType> {
        data_type(code, self.has_fnuz_fp8)
    }

    #[inline]
    pub(crate) fn live(&'static self) -> Result<InUse> {
        let live = self.live.read().unwrap_or_else(PoisonError::into_inner);
        if live.is_some() { Ok(InUse(live)) } else { Err(self.why_not_live()) }
    }

    /// The device memory that the handles of its windows point to.
    pub(crate) fn descriptors(&self) -> MutexGuard<'_, Descriptors> {
        lock(&self.descriptors)
    }

    #[cold]
    fn why_not_live(&self) -> allfold_core::Error {
        match self.jobs.failure() {
            _ if self.closing.load(Relaxed) => error!(InvalidArgument, "the communicator has been destroyed"),
            Some(cause) => cause,
            None => {
                error!(InvalidUsage, "the communicator is still starting: wait for ncclCommGetAsyncError")
            }
        }
    }

    /// Sets up `comm` on this handle's GPU. Every rank calls this.
    pub(crate) fn start(&self, comm: Communicator) -> Result<()> {
        let _call = raw::ApiCallScope::uncounted("the communicator's start-up");
        *lock(&self.health) = Some(raw::health(&comm).clone());
        // The lock orders this with `interrupt`: either it sees the health, or we see its flag.
        if self.closing.load(Relaxed) {
            comm.abort();
        }
        let on_gpu: Vec<bool> =
            allfold_bootstrap::all_gather_result(&raw::oob(&comm), Ok(self.gpu.is_some()))?;
        if let Some(other) = on_gpu.iter().position(|&theirs| theirs != on_gpu[0]) {
            let [with, without] = if on_gpu[0] { [0, other] } else { [other, 0] };
            return Err(error!(
                Mismatch,
                "rank {with} uses a GPU, but rank {without} has none or has ALLFOLD_DEVICE=cpu"
            ));
        }
        let device = self.gpu.map(|gpu| GpuComm::new(&comm, gpu, self.config.max_blocks)).transpose()?;
        super::startup::announce(self, device.as_ref());
        *self.live.write().unwrap_or_else(PoisonError::into_inner) = Some(Live { device, comm });
        Ok(())
    }

    /// Ends every call and kernel of this rank. If there are any, the other ranks fail too. If there are
    /// none, the rank merely leaves: programs abort as they exit, while slower ranks are still finishing.
    pub(crate) fn interrupt(&self) {
        self.closing.store(true, Relaxed);
        self.mark_reported();
        let is_idle = |live: &Live| live.device.as_ref().is_none_or(GpuComm::is_idle);
        if !self.live.try_write().is_ok_and(|live| live.as_ref().is_some_and(is_idle)) || self.jobs.is_busy()
        {
            self.fail();
        } else if let Ok(live) = self.live.try_read() {
            live.iter().filter_map(|live| live.device.as_ref()).for_each(GpuComm::release_kernels);
        }
    }

    /// A program that aborts or shrinks a communicator knows that calls may have failed.
    pub(crate) fn mark_reported(&self) {
        lock(&self.health).iter().for_each(|health| health.mark_reported());
        mark_failures_reported();
    }

    pub(crate) fn fail(&self) {
        let cause = error!(Aborted, "rank {} aborted the communicator", self.rank).with_rank(self.rank);
        lock(&self.health).iter().for_each(|health| health.fail(&cause));
    }

    /// Fails if the ranks disagreed on the last call, in which this rank only sent and so could not notice.
    pub(crate) fn confirm_last_call(&'static self) -> Result<()> {
        self.live().map_or(Ok(()), |live| raw::engine(&live.comm).confirm_last_call())
    }

    /// Waits for this rank's work, and frees all that it can.
    pub(crate) fn close(&'static self) {
        self.jobs.wait();
        // The write lock would keep a watchdog's abort out, so wait for the kernels before taking it.
        self.live().iter().filter_map(|live| live.device.as_ref()).for_each(|device| drop(device.drain()));
        self.closing.store(true, Relaxed);
        let live = self.live.write().unwrap_or_else(PoisonError::into_inner).take();
        drop(live);
        lock(&self.health).take();
        self.premul_ops.clear();
        windows::forget_all(self);
        *self.descriptors() = Descriptors::default();
    }

    /// The result of `ncclCommGetAsyncError`. It makes no CUDA call that a graph capture forbids.
    fn status(&'static self) -> Result<c_int> {
        if self.jobs.is_busy() {
            return Ok(IN_PROGRESS);
        }
        let health = self.jobs.failure().map_or(Ok(()), Err).and_then(|()| {
            let live = self.live()?;
            live.device.as_ref().map_or_else(|| raw::health(&live.comm).check(), GpuComm::check)
        });
        match health {
            Err(cause) if self.closing.load(Relaxed) => Err(cause),
            health => Ok(health.map_or_else(|cause| record("ncclCommGetAsyncError", &cause), |()| 0)),
        }
    }

    pub(crate) fn open(&self) -> Result<&Self> {
        ensure!(!self.closing.load(Relaxed), InvalidArgument, "the communicator has been destroyed");
        Ok(self)
    }
}

/// # Safety
/// As for [`output`].
unsafe fn answer(out: *mut c_int, value: Result<c_int>) -> Result<()> {
    // SAFETY: `out` is null or points to an `int`.
    unsafe { output(out) }?.write(value?);
    Ok(())
}

exports! {
    fn ncclCommCount(comm: Comm, out: *mut c_int) { answer(out, Ok(comm.get()?.open()?.size as c_int)) }
    fn ncclCommUserRank(comm: Comm, out: *mut c_int) { answer(out, Ok(comm.get()?.open()?.rank as c_int)) }
    fn ncclCommGetAsyncError(comm: Comm, out: *mut c_int) { answer(out, comm.get()?.status()) }

    fn ncclCommCuDevice(comm: Comm, out: *mut c_int) {
        answer(out, Ok(comm.get()?.open()?.gpu.map_or(0, Context::index) as c_int))
    }
}
