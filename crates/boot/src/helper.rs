//! The process's one helper thread. It sleeps in `epoll` and runs a handler when a descriptor is
//! ready: a peer's death, news of a failure, or network work that no caller is driving.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use allfold_base::{Context, Result};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

type Handler = Arc<dyn Fn() -> bool + Send + Sync>;

struct Helper {
    /// The process that the thread runs in. A forked child starts its own.
    owner: u32,
    epoll: OwnedFd,
    handlers: Mutex<HashMap<u64, (RawFd, Handler)>>,
}

const READY_ONCE: EventFlags = EventFlags::IN.union(EventFlags::ONESHOT);

/// A descriptor that the helper thread is watching. Drop this before closing the descriptor.
pub struct Watch {
    helper: Arc<Helper>,
    key: u64,
}

/// Runs `handler` on the helper thread when `descriptor` is readable, and again for as long as it
/// returns true. A handler must not block, and may still be running after its `Watch` is dropped.
pub fn watch(descriptor: impl AsFd, handler: impl Fn() -> bool + Send + Sync + 'static) -> Result<Watch> {
    static KEYS: AtomicU64 = AtomicU64::new(0);
    let (helper, key) = (Helper::get()?, KEYS.fetch_add(1, Relaxed));
    let mut handlers = helper.handlers();
    epoll::add(&helper.epoll, &descriptor, EventData::new_u64(key), READY_ONCE).context("watch a peer")?;
    handlers.insert(key, (descriptor.as_fd().as_raw_fd(), Arc::new(handler)));
    drop(handlers);
    Ok(Watch { helper, key })
}

/// Is told what has happened, in words that follow the name of this rank.
pub type PanicCallback = dyn Fn(&str) + Send + Sync;

/// With the process that each belongs to.
static PANIC_CALLBACKS: Mutex<Vec<(u32, Weak<PanicCallback>)>> = Mutex::new(Vec::new());

/// Calls `callback`, if it still exists, when any handler panics. That handler is not run again, so
/// whatever relies on the helper thread must fail. The thread itself goes on.
pub fn on_helper_panic(callback: &Arc<PanicCallback>) {
    let mut callbacks = PANIC_CALLBACKS.lock().unwrap_or_else(PoisonError::into_inner);
    callbacks.retain(|(owner, callback)| *owner == std::process::id() && callback.strong_count() > 0);
    callbacks.push((std::process::id(), Arc::downgrade(callback)));
}

fn report_panic(payload: &(dyn std::any::Any + Send)) {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let what = &format!("had a panic in its helper thread: {text}");
    let callbacks = PANIC_CALLBACKS.lock().unwrap_or_else(PoisonError::into_inner).clone();
    for callback in callbacks.iter().filter_map(|(_, callback)| callback.upgrade()) {
        // A callback may run the very code that has just panicked.
        let _ = catch_unwind(AssertUnwindSafe(move || callback(what)));
    }
}

impl Watch {
    /// Watches again after the handler has returned false.
    pub fn resume(&self) {
        self.helper.arm(self.key);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // A forked child shares the parent's epoll instance, and must leave it alone.
        if self.helper.owner != std::process::id() {
            return;
        }
        let entry = self.helper.handlers().remove(&self.key);
        if let Some((descriptor, _)) = &entry {
            // SAFETY: the descriptor outlives its watch.
            let _ = epoll::delete(&self.helper.epoll, unsafe { BorrowedFd::borrow_raw(*descriptor) });
        }
    }
}

impl Helper {
    fn get() -> Result<Arc<Self>> {
        static HELPER: Mutex<Option<Arc<Helper>>> = Mutex::new(None);
        let mut slot = HELPER.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(helper) = slot.as_ref().filter(|helper| helper.owner == std::process::id()) {
            return Ok(helper.clone());
        }
        let epoll = epoll::create(CreateFlags::CLOEXEC).context("create the helper thread's epoll")?;
        let helper = Arc::new(Self { owner: std::process::id(), epoll, handlers: Mutex::default() });
        let served = helper.clone();
        spawn_without_signals("allfold-helper", move || served.serve())?;
        Ok(slot.insert(helper).clone())
    }

    fn handlers(&self) -> MutexGuard<'_, HashMap<u64, (RawFd, Handler)>> {
        self.handlers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn arm(&self, key: u64) {
        if let Some((descriptor, _)) = self.handlers().get(&key) {
            // SAFETY: the descriptor is open while it is in the table, which is locked.
            let descriptor = unsafe { BorrowedFd::borrow_raw(*descriptor) };
            let _ = epoll::modify(&self.epoll, descriptor, EventData::new_u64(key), READY_ONCE);
        }
    }

    fn serve(&self) {
        let mut events = [MaybeUninit::uninit(); 32];
        loop {
            let Ok((ready, _)) =
                epoll::wait(&self.epoll, &mut events, None).inspect_err(|_| std::thread::yield_now())
            else {
                continue;
            };
            for key in ready.iter().map(|event| event.data.u64()) {
                let handler = self.handlers().get(&key).map(|(_, handler)| handler.clone());
                match catch_unwind(AssertUnwindSafe(|| handler.is_some_and(|handler| handler()))) {
                    Ok(true) => self.arm(key),
                    Ok(false) => {}
                    Err(payload) => report_panic(&*payload),
                }
            }
        }
    }
}

/// Starts a thread that none of the application's signals are delivered to.
pub(crate) fn spawn_without_signals(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = allfold_host::without_signals(|| std::thread::Builder::new().name(name.into()).spawn(body));
    started.map(drop).context("start a thread")
}
