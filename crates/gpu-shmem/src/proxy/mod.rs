//! The proxy thread, which carries kernels' requests to the heaps that they cannot address, or cannot update
//! atomically.
//!
//! Requests for one PE are sent together as a *batch*, in an active message. There a kernel applies them, so
//! that atomics are atomic against running kernels, and a *reply* returns what they read.
//!
//! ```text
//!  kernel -> request queue -> Outbox == batch ==> Inbox -> staging slot -> kernel `deliver`
//!  kernel <- request queue <- Outbox <== reply == Inbox <- staging slot <-'
//! ```
//!
//! Several batches can be in flight to a PE, which applies them in order. Every message says how many of the
//! receiver's batches have been applied, so an exchange of puts needs no replies.

mod batch;
mod direct;
mod inbox;
mod launcher;
mod outbox;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allfold_coll::raw::Health;
use allfold_coll::{Communicator, raw};
use allfold_core::{Backoff, Context as _, Result, error};
use allfold_gpu::Context;
use allfold_gpu_runtime::{ActiveMessages, Poller, supervise};

use crate::kernels::Kernels;
use crate::monitor::KernelMonitor;
use batch::BatchHeader;
pub(crate) use direct::DirectLinks;
use inbox::{Inbox, Source};
use outbox::Outbox;

/// How long a proxy that is stopping waits for the replies of a PE that is alive.
const DRAIN_TIME: Duration = Duration::from_secs(10);

pub(crate) struct Proxy {
    /// The request queue and the staging slots, as kernels address them.
    pub slots: u64,
    pub staging: u64,
    stops: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    /// Nothing else may call `proxy_comm`. `kernels` must outlive the proxy.
    pub(crate) fn new(
        proxy_comm: Arc<Communicator>,
        context: Context,
        monitor: Arc<KernelMonitor>,
        kernels: &Kernels,
        heap_bytes: usize,
        direct: Option<DirectLinks>,
    ) -> Result<Self> {
        let (outbox, inbox) =
            (Outbox::new(context)?, Inbox::new(context, monitor.clone(), kernels, heap_bytes)?);
        let (slots, staging, stops) = (outbox.address(), inbox.address(), Arc::new(AtomicBool::new(false)));
        let stopped = stops.clone();
        let serve = move || {
            let (messages, direct) = (ActiveMessages::new(&proxy_comm), direct.as_ref());
            let mut server =
                Server { messages, outbox, inbox, direct, poller: Poller::default(), monitor: &monitor };
            let own: Vec<&Health> = [&**raw::health(&proxy_comm)]
                .into_iter()
                .chain(direct.iter().flat_map(|it| it.healths()))
                .collect();
            supervise("proxy", &[&[&*monitor.health], &own[..]].concat(), || {
                let mut backoff = Backoff::yielding();
                while !stopped.load(Relaxed) {
                    backoff.after_poll(server.progress()?);
                }
                server.drain(&own)
            });
            // After a failure, kernels may still be using the slots.
            while !stopped.load(Relaxed) {
                std::thread::park();
            }
        };
        let thread = std::thread::Builder::new().name("allfold-proxy".into()).spawn(serve);
        Ok(Self { slots, staging, stops, thread: Some(thread.context("start a thread")?) })
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stops.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

/// The proxy thread's state.
struct Server<'a> {
    messages: ActiveMessages<'a>,
    outbox: Outbox,
    inbox: Inbox,
    direct: Option<&'a DirectLinks>,
    poller: Poller,
    monitor: &'a KernelMonitor,
}

impl Server<'_> {
    /// Makes all the progress that it can, and returns whether there was any.
    fn progress(&mut self) -> Result<bool> {
        self.monitor.check()?;
        let Self { messages, outbox, inbox, direct, poller, monitor } = self;
        let mut moved = outbox.collect(messages) | inbox.take_applied(messages)?;
        outbox.send(monitor.status(), inbox, messages, *direct)?;
        outbox.poll_transfers(poller)?;
        moved |= inbox.poll_transfers(poller, messages)?;
        poller.end_pass();
        for (rank, message) in messages.poll()? {
            moved = true;
            let header = BatchHeader::of(&message).expect("every message has a header");
            outbox.complete(rank, header.applied, &message[size_of::<BatchHeader>()..], inbox)?;
            if header.count > 0 {
                inbox.add(Source::Pe(rank), message);
            } else {
                messages.recycle(message);
            }
            if header.wants_reply != 0 {
                inbox.promise_reply(rank, messages)?;
            }
        }
        moved |= inbox.stage(messages, *direct)?;
        inbox.dispatch();
        outbox.publish(monitor.status(), inbox);
        Ok(moved)
    }

    /// Completes the requests of kernels that have ended. Other PEs may be waiting for them, as for the flags of
    /// a kernel's last barrier. They may be waiting for replies too.
    /// `own` are the proxy's communicators, with that of its batches first.
    fn drain(&mut self, own: &[&Health]) -> Result<()> {
        let (start, mut backoff) = (Instant::now(), Backoff::yielding());
        while start.elapsed() < DRAIN_TIME {
            let moved = self.progress()?;
            self.inbox.promise_all_replies(&mut self.messages)?;
            let is_idle = !moved && self.inbox.is_idle() && self.messages.is_idle();
            if is_idle && self.outbox.targets().all(|rank| own[0].has_departed(rank)) {
                return Ok(());
            }
            backoff.after_poll(moved);
        }
        if !self.messages.is_idle() || self.inbox.has_transfers() || self.outbox.has_transfers() {
            // Dropping the messages would otherwise wait for them.
            let cause = error!(Timeout, "rank {} gave up on its last requests", self.monitor.rank());
            own.iter().for_each(|health| health.fail(&cause));
        }
        Ok(())
    }
}
