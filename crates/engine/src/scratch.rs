//! Scratch memory for collectives. Large buffers go back to a pool that the process's communicators share, so
//! an idle one holds none.

use std::sync::{Arc, Mutex, Weak};

use allfold_core::sync::{PerProcess, lock};

/// The most bytes that a communicator keeps for itself, which saves small calls the pool's lock.
const KEPT_BYTES: usize = 8 << 10;

/// The buffers that no collective is using. There are never more than have been in use at once.
#[derive(Default)]
pub(crate) struct ScratchPool(Mutex<Vec<Vec<u8>>>);

impl ScratchPool {
    /// The process's pool. It is freed when the last runtime ends.
    pub(crate) fn shared() -> Arc<Self> {
        static CURRENT: PerProcess<Mutex<Weak<ScratchPool>>> = PerProcess::new();
        let mut current = lock(CURRENT.get());
        let pool = current.upgrade().unwrap_or_default();
        *current = Arc::downgrade(&pool);
        pool
    }
}

/// One communicator's scratch memory. Only one of its collectives runs at a time.
pub(crate) struct Scratch {
    memory: Vec<u8>,
    pool: Arc<ScratchPool>,
}

impl Scratch {
    pub(crate) fn new(pool: Arc<ScratchPool>) -> Self {
        Self { memory: Vec::new(), pool }
    }

    /// The start of at least `bytes`, which stay valid until [`release`](Self::release). `None` if there is no
    /// memory for them.
    pub(crate) fn acquire(&mut self, bytes: usize) -> Option<*mut u8> {
        if bytes > KEPT_BYTES
            && let Some(memory) = lock(&self.pool.0).pop()
        {
            self.memory = memory;
        }
        self.memory.try_reserve_exact(bytes).ok()?;
        Some(self.memory.as_mut_ptr())
    }

    #[inline]
    pub(crate) fn release(&mut self) {
        if self.memory.capacity() > KEPT_BYTES {
            lock(&self.pool.0).push(std::mem::take(&mut self.memory));
        }
    }
}
