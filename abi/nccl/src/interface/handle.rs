//! What an `ncclComm_t` stands for.
//!
//! It is a serial number that is never given out twice, and no address. So a stale or a foreign handle is
//! recognised without reading memory, and a destroyed communicator leaves nothing behind.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};

use allfold_core::sync::lock;
use allfold_core::{DataType, Result, ensure, error};
use allfold_gpu_coll::AsyncComm;

use super::premul_ops::PreMulOps;
use super::types::data_type;
use super::window_table::{self, Descriptors};

/// A communicator, and the state that only NCCL's interface has.
pub(crate) struct Handle {
    pub comm: Arc<AsyncComm>,
    /// Whether `ncclFloat8e4m3` and `ncclFloat8e5m2` are FNUZ formats on its GPU.
    has_fnuz_fp8: bool,
    pub premul_ops: PreMulOps,
    descriptors: Mutex<Descriptors>,
    /// Between `ncclCommSuspend` and `ncclCommResume`.
    pub suspended: AtomicBool,
}

impl Handle {
    /// The type that `code` names on this rank's GPU.
    #[inline]
    pub(crate) fn data_type(&self, code: c_int) -> Result<DataType> {
        data_type(code, self.has_fnuz_fp8)
    }

    /// The device memory that the handles of its windows point to.
    pub(crate) fn descriptors(&self) -> MutexGuard<'_, Descriptors> {
        lock(&self.descriptors)
    }
}

/// `ncclComm_t`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(crate) struct Comm(usize);

/// No address is this high. Bindings keep handles in signed integers, so the top bit is clear.
const FIRST: Comm = Comm(0x5a << 56);
/// Handles look aligned, for callers that keep flags in a pointer's low bits.
const STRIDE: usize = 16;

struct Table {
    open: BTreeMap<Comm, Arc<Handle>>,
    next: Comm,
}

fn table() -> MutexGuard<'static, Table> {
    static TABLE: Mutex<Table> = Mutex::new(Table { open: BTreeMap::new(), next: FIRST });
    lock(&TABLE)
}

// What this thread's latest call looked up. If that communicator has been closed since, it refuses calls.
thread_local!(static LATEST: Cell<Option<(Comm, Arc<Handle>)>> = const { Cell::new(None) });

impl Comm {
    pub(crate) const NULL: Self = Self(0);

    /// A handle for `comm`, which is valid until that is closed.
    pub(crate) fn new(comm: &Arc<AsyncComm>) -> Self {
        // If the GPU cannot be asked, start-up fails with that error.
        let has_fnuz_fp8 = comm.gpu().is_some_and(|gpu| gpu.properties().is_ok_and(|it| it.has_fnuz_fp8()));
        let handle = Arc::new(Handle {
            comm: comm.clone(),
            has_fnuz_fp8,
            premul_ops: PreMulOps::default(),
            descriptors: Mutex::default(),
            suspended: AtomicBool::new(false),
        });
        let mut table = table();
        let new = table.next;
        table.next.0 += STRIDE;
        table.open.insert(new, handle);
        comm.on_close(move || new.release());
        new
    }

    /// Makes the handle stale, and frees its windows.
    pub(crate) fn release(self) {
        let removed = table().open.remove(&self);
        if let Some(handle) = removed {
            window_table::forget_all(&handle.comm);
            *handle.descriptors() = Descriptors::default();
        }
    }

    /// Whether its communicator has been closed.
    pub(crate) fn is_stale(self) -> bool {
        let table = table();
        (FIRST..table.next).contains(&self) && !table.open.contains_key(&self)
    }

    /// Fails if the handle is null, stale or not ours.
    pub(crate) fn get(self) -> Result<Arc<Handle>> {
        ensure!(self != Self::NULL, InvalidArgument, "the communicator is null");
        if let Some(handle) = table().open.get(&self) {
            return Ok(handle.clone());
        }
        ensure!(self.is_stale(), InvalidArgument, "this is not one of allfold's communicators");
        Err(error!(InvalidArgument, "the communicator has been destroyed"))
    }

    /// As [`get`](Self::get), but also fails if the communicator is being closed.
    pub(crate) fn get_open(self) -> Result<Arc<Handle>> {
        let handle = self.get()?;
        handle.comm.check_open()?;
        Ok(handle)
    }

    /// As [`get`](Self::get), without a lock or an atomic operation if this thread's latest call had the same
    /// handle.
    #[inline(always)]
    pub(crate) fn get_cached(self) -> Result<CachedHandle> {
        // In an exit handler the thread's cache is gone.
        match LATEST.try_with(Cell::take) {
            Ok(Some((latest, handle))) if latest == self => Ok(CachedHandle(Some((self, handle)))),
            _ => Ok(CachedHandle(Some((self, self.get()?)))),
        }
    }
}

/// A handle that goes back into the thread's cache when it is dropped. Until then it is `Some`.
pub(crate) struct CachedHandle(Option<(Comm, Arc<Handle>)>);

impl std::ops::Deref for CachedHandle {
    type Target = Handle;

    #[inline(always)]
    fn deref(&self) -> &Handle {
        &self.0.as_ref().expect("only `drop` takes it").1
    }
}

impl Drop for CachedHandle {
    #[inline(always)]
    fn drop(&mut self) {
        let _ = LATEST.try_with(|latest| latest.set(self.0.take()));
    }
}
