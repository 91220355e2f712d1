//! The engines of this process that have pending requests. A peer may be waiting for any of them, so a thread
//! that waits on one makes progress on all.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use allfold_core::sync::lock;

use crate::Engine;

static ENGINES: Mutex<Vec<Weak<Engine>>> = Mutex::new(Vec::new());
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Adds an engine that is not on the list.
pub(crate) fn register(engine: &Arc<Engine>) {
    let mut engines = lock(&ENGINES);
    engines.push(Arc::downgrade(engine));
    COUNT.store(engines.len(), Relaxed);
}

/// Whether any engine other than the caller's is on the list.
#[inline]
pub(crate) fn has_others(own_is_listed: bool) -> bool {
    COUNT.load(Relaxed) > usize::from(own_is_listed)
}

/// Polls every listed engine except `own`, and returns whether any made progress.
pub(crate) fn drive(own: Option<&Engine>) -> bool {
    let Ok(mut engines) = ENGINES.try_lock() else { return false };
    let mut moved = false;
    engines.retain(|engine| {
        own.is_some_and(|own| std::ptr::eq(engine.as_ptr(), own))
            || engine.upgrade().is_some_and(|engine| engine.try_progress(&mut moved))
    });
    COUNT.store(engines.len(), Relaxed);
    moved
}
