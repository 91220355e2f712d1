//! Small synchronisation helpers that all crates share.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// Locks `mutex`, even if a thread has panicked while holding it. Such a panic fails the communicator, and
/// the other threads still need the lock to find that out.
#[inline]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A global of which each process has its own. A forked child starts with a new one, so it neither uses its
/// parent's threads and connections, nor waits for a lock that one of those threads held.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync> PerProcess<T> {
    /// The value is made on first use.
    #[allow(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// The value of the calling process.
    pub fn get(&'static self) -> &'static T {
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: the pointer is null or from a box, and a box that has been published is never freed.
            if let Some((owner, value)) = unsafe { current.as_ref() }
                && *owner == std::process::id()
            {
                return value;
            }
            let new = Box::into_raw(Box::new((std::process::id(), T::default())));
            if self.0.compare_exchange(current, new, AcqRel, Acquire).is_err() {
                // SAFETY: another thread was first, so nothing else has this box.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

/// A list that does not keep its entries alive, such as a list of callbacks.
pub struct WeakList<T: ?Sized>(Mutex<Vec<Weak<T>>>);

impl<T: ?Sized> Default for WeakList<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: ?Sized> WeakList<T> {
    /// Adds `entry`. Dropped entries are removed whenever the list would otherwise have to grow.
    pub fn add(&self, entry: &Arc<T>) {
        let mut entries = lock(&self.0);
        if entries.len() == entries.capacity() {
            entries.retain(|entry| entry.strong_count() > 0);
            let live = entries.len();
            entries.shrink_to(2 * live);
            entries.reserve(live);
        }
        entries.push(Arc::downgrade(entry));
    }

    /// The entries that still exist, oldest first.
    pub fn live(&self) -> Vec<Arc<T>> {
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }
}

#[test]
fn a_weak_list_stays_as_short_as_its_live_entries() {
    let (list, kept) = (WeakList::default(), Arc::new(7));
    list.add(&kept);
    for number in 0..1000 {
        list.add(&Arc::new(number));
    }
    assert_eq!(list.live(), [kept]);
    assert!(lock(&list.0).len() <= 8);
}
