//! The engines of this process that have requests pending. A peer may be waiting on any of them,
//! so a thread that waits on one drives them all.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::Engine;

static ENGINES: Mutex<Vec<Weak<Engine>>> = Mutex::new(Vec::new());
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Adds an engine that is not on the list.
pub(crate) fn enlist(engine: &Arc<Engine>) {
    let mut engines = ENGINES.lock().unwrap_or_else(PoisonError::into_inner);
    engines.push(Arc::downgrade(engine));
    COUNT.store(engines.len(), Relaxed);
}

/// Whether an engine is listed beside the caller's own, which may be.
#[inline]
pub(crate) fn has_others(own_is_listed: bool) -> bool {
    COUNT.load(Relaxed) > usize::from(own_is_listed)
}

/// Gives every engine but `own` a turn, and says whether any moved.
pub(crate) fn drive(own: Option<&Engine>) -> bool {
    let Ok(mut engines) = ENGINES.try_lock() else { return false };
    let mut moved = false;
    engines.retain(|engine| {
        own.is_some_and(|own| std::ptr::eq(engine.as_ptr(), own))
            || engine.upgrade().is_some_and(|engine| engine.lend_a_hand(&mut moved))
    });
    COUNT.store(engines.len(), Relaxed);
    moved
}
