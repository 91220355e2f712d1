//! The event loop of the helper thread, of which a process has one. It sleeps in `epoll`, and runs a handler
//! when a peer dies, a failure is reported, or the network has work that no other thread is doing.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use allfold_core::sync::{PerProcess, WeakList, lock};
use allfold_core::{Context, Result};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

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
    register(descriptor.as_fd(), READY_ONCE, Arc::new(handler))
}

/// As [`watch`], but edge-triggered: `handler` runs each time that `descriptor` gets more input or more room
/// for output, whether or not anything reads it.
pub fn watch_edges(
    descriptor: impl AsFd,
    handler: impl Fn() + Send + Sync + 'static,
) -> Result<Registration> {
    let handler = move || {
        handler();
        // There is nothing to arm again.
        false
    };
    register(descriptor.as_fd(), EventFlags::IN | EventFlags::OUT | EventFlags::ET, Arc::new(handler))
}

fn register(descriptor: BorrowedFd<'_>, flags: EventFlags, handler: Handler) -> Result<Registration> {
    static KEYS: AtomicU64 = AtomicU64::new(0);
    let (event_loop, key) = (EventLoop::get()?, KEYS.fetch_add(1, Relaxed));
    let mut handlers = lock(&event_loop.handlers);
    epoll::add(&event_loop.epoll, descriptor, EventData::new_u64(key), flags).context("watch a peer")?;
    handlers.insert(key, (descriptor.as_raw_fd(), handler));
    drop(handlers);
    Ok(Registration { event_loop, key })
}

/// Receives a description of the panic, worded to follow "rank 3 on node7".
pub type PanicCallback = dyn Fn(&str) + Send + Sync;

static PANIC_CALLBACKS: PerProcess<WeakList<PanicCallback>> = PerProcess::new();

/// Calls `callback`, if it still exists, when any handler panics. That handler is not run again, so
/// whatever relies on the helper thread must fail. The thread itself goes on.
pub fn on_helper_panic(callback: &Arc<PanicCallback>) {
    PANIC_CALLBACKS.get().add(callback);
}

fn report_panic(payload: &(dyn std::any::Any + Send)) {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let what = &format!("had a panic in its helper thread: {text}");
    for callback in PANIC_CALLBACKS.get().live() {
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
        let entry = lock(&self.event_loop.handlers).remove(&self.key);
        if let Some((descriptor, _)) = &entry {
            // SAFETY: the owner of a registration keeps the descriptor open until it has dropped the
            // registration.
            let _ = epoll::delete(&self.event_loop.epoll, unsafe { BorrowedFd::borrow_raw(*descriptor) });
        }
    }
}

impl EventLoop {
    fn get() -> Result<Arc<Self>> {
        static EVENT_LOOP: PerProcess<Mutex<Option<Arc<EventLoop>>>> = PerProcess::new();
        let mut slot = lock(EVENT_LOOP.get());
        if let Some(event_loop) = &*slot {
            return Ok(event_loop.clone());
        }
        let epoll = epoll::create(CreateFlags::CLOEXEC).context("create the helper thread's epoll")?;
        let event_loop = Arc::new(Self { owner: std::process::id(), epoll, handlers: Mutex::default() });
        let served = event_loop.clone();
        spawn_without_signals("allfold-helper", move || served.serve())?;
        Ok(slot.insert(event_loop).clone())
    }

    fn arm(&self, key: u64) {
        if let Some((descriptor, _)) = lock(&self.handlers).get(&key) {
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
                let handler = lock(&self.handlers).get(&key).map(|(_, handler)| handler.clone());
                match catch_unwind(AssertUnwindSafe(|| handler.is_some_and(|handler| handler()))) {
                    Ok(true) => self.arm(key),
                    Ok(false) => {}
                    Err(payload) => report_panic(&*payload),
                }
            }
        }
    }
}

/// A one-shot timer, whose descriptor can be [watched](watch).
pub struct Timer(OwnedFd);

impl Timer {
    /// A timer that is not running.
    pub fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        timerfd_create(TimerfdClockId::Monotonic, flags).map(Self).context("create a timer")
    }

    /// Makes the descriptor readable after `delay`, which replaces any earlier one.
    pub fn set(&self, delay: Duration) {
        let once =
            Itimerspec { it_interval: Default::default(), it_value: delay.try_into().unwrap_or_default() };
        let _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once);
    }

    /// Acknowledges an expiry, so that the descriptor is no longer readable.
    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Starts a thread that none of the application's signals are delivered to.
pub fn spawn_without_signals(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = allfold_sys::without_signals(|| std::thread::Builder::new().name(name.into()).spawn(body));
    started.map(drop).context("start a thread")
}
