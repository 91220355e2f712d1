//! The event loop of the helper thread, of which a process has one. It sleeps in `epoll`, and runs a handler
//! when a peer dies, a failure is reported, or the network has work that no other thread is doing.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use allfold_core::{Context, Result};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

type Handler = Arc<dyn Fn() -> bool + Send + Sync>;

struct EventLoop {
    /// The process that the thread runs in. A forked child starts its own.
    owner: u32,
    epoll: OwnedFd,
    handlers: Mutex<HashMap<u64, (RawFd, Handler)>>,
}

const READY_ONCE: EventFlags = EventFlags::IN.union(EventFlags::ONESHOT);

/// A descriptor's registration with the event loop. Drop it before closing the descriptor.
pub struct Registration {
    event_loop: Arc<EventLoop>,
    key: u64,
}

/// Runs `handler` on the helper thread when `descriptor` is readable, and again for as long as it
/// returns true. A handler must not block, and may still be running after its `Registration` is dropped.
pub fn watch(
    descriptor: impl AsFd,
    handler: impl Fn() -> bool + Send + Sync + 'static,
) -> Result<Registration> {
    static KEYS: AtomicU64 = AtomicU64::new(0);
    let (event_loop, key) = (EventLoop::get()?, KEYS.fetch_add(1, Relaxed));
    let mut handlers = event_loop.handlers();
    epoll::add(&event_loop.epoll, &descriptor, EventData::new_u64(key), READY_ONCE)
        .context("watch a peer")?;
    handlers.insert(key, (descriptor.as_fd().as_raw_fd(), Arc::new(handler)));
    drop(handlers);
    Ok(Registration { event_loop, key })
}

/// Receives a description of the panic, worded to follow "rank 3 on node7".
pub type PanicCallback = dyn Fn(&str) + Send + Sync;

/// Each callback, with the id of the process that registered it.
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

impl Registration {
    /// Watches again after the handler has returned false.
    pub fn resume(&self) {
        self.event_loop.arm(self.key);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // A forked child shares the parent's epoll instance, and must leave it alone.
        if self.event_loop.owner != std::process::id() {
            return;
        }
        let entry = self.event_loop.handlers().remove(&self.key);
        if let Some((descriptor, _)) = &entry {
            // SAFETY: the owner of a registration keeps the descriptor open until it has dropped the
            // registration.
            let _ = epoll::delete(&self.event_loop.epoll, unsafe { BorrowedFd::borrow_raw(*descriptor) });
        }
    }
}

impl EventLoop {
    fn get() -> Result<Arc<Self>> {
        static EVENT_LOOP: Mutex<Option<Arc<EventLoop>>> = Mutex::new(None);
        let mut slot = EVENT_LOOP.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(event_loop) = slot.as_ref().filter(|event_loop| event_loop.owner == std::process::id()) {
            return Ok(event_loop.clone());
        }
        let epoll = epoll::create(CreateFlags::CLOEXEC).context("create the helper thread's epoll")?;
        let event_loop = Arc::new(Self { owner: std::process::id(), epoll, handlers: Mutex::default() });
        let served = event_loop.clone();
        spawn_without_signals("allfold-helper", move || served.serve())?;
        Ok(slot.insert(event_loop).clone())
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
    let started = allfold_sys::without_signals(|| std::thread::Builder::new().name(name.into()).spawn(body));
    started.map(drop).context("start a thread")
}
