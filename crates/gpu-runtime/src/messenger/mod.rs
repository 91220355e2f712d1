//! Sends and receives of device buffers that the host starts and waits for, as in GPU-aware MPI.
//!
//! They suit long products and factorisations, which post a receive long before its message comes: no kernel
//! waits, so none keeps multiprocessors from the computation. A thread moves each message in chunks, with copies
//! on streams of its own. [`transfer`] has the protocol.

mod slots;
mod transfer;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use allfold_bootstrap::OobCollective;
use allfold_coll::{Communicator, raw};
use allfold_core::sync::lock;
use allfold_core::{Backoff, Context as _, Error, Result, error};
use allfold_gpu::Context;

use self::slots::{FreeSlots, Links};
use self::transfer::{Submission, Transfer};
use crate::{Direction, Poller, supervise};

/// One rank's sends and receives. Those with one peer and direction are matched in the order of their start.
pub struct DeviceMessenger {
    links: Arc<Links>,
    /// By rank in the job: the rank here.
    ranks: HashMap<usize, usize>,
    /// `None` once it has been stopped.
    thread: Mutex<Option<(Sender<Submission>, JoinHandle<()>)>>,
}

/// A send or a receive that has started.
pub struct DeviceRequest(Arc<AtomicBool>);

impl DeviceRequest {
    /// Whether its buffer is free again, and holds the message if it is a receive.
    pub fn is_complete(&self) -> bool {
        // Acquires `serve`.
        self.0.load(Acquire)
    }
}

impl DeviceMessenger {
    /// Collective over `comm`. Each rank passes its own GPU. A failure of `comm` fails the result too.
    pub fn new(comm: &Communicator, context: Context) -> Result<Self> {
        Self::connect(comm, context).map_err(|cause| raw::oob(comm).give_up(cause))
    }

    fn connect(comm: &Communicator, context: Context) -> Result<Self> {
        let (links, (sender, submissions)) = (Arc::new(Links::new(comm, context)?), mpsc::channel());
        let theirs = links.clone();
        let thread = std::thread::Builder::new().name("allfold-copy".into());
        let thread = thread.spawn(move || serve(&theirs, &submissions)).context("start a thread")?;
        let ranks = raw::health(comm).job_ranks().iter().copied().zip(0..).collect();
        Ok(Self { links, ranks, thread: Mutex::new(Some((sender, thread))) })
    }

    /// Starts to send or to receive `bytes` at `address`. `peer` is a rank of `comm`, whose ranks are among those
    /// that made this.
    ///
    /// # Safety
    /// The bytes are device memory that no pending work writes, or in a receive reads. They stay so until the
    /// request is complete, or [`abort`](Self::abort) has returned.
    pub unsafe fn start(
        &self,
        direction: Direction,
        (comm, peer): (&Communicator, usize),
        address: u64,
        bytes: usize,
    ) -> Result<DeviceRequest> {
        self.check()?;
        let (peer, is_complete) = (self.ranks[&raw::health(comm).job_ranks()[peer]], Arc::default());
        let request = DeviceRequest(Arc::clone(&is_complete));
        if let Some((sender, _)) = &*lock(&self.thread) {
            // The thread ends early only after a failure, which the wait for the request reports.
            let _ = sender.send(Submission { direction, peer, address, bytes, is_complete });
        }
        Ok(request)
    }

    /// Fails if a pending request may never complete.
    pub fn check(&self) -> Result<()> {
        self.links.healths().into_iter().find_map(|health| health.failure()).map_or(Ok(()), Err)
    }

    /// Fails all ranks' requests with `cause`, now and later. Afterwards no buffer of this rank is in use.
    pub fn abort(&self, cause: &Error) {
        for health in self.links.healths() {
            health.fail(cause);
        }
        self.stop();
    }

    fn stop(&self) {
        if let Some((sender, thread)) = lock(&self.thread).take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

impl Drop for DeviceMessenger {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The thread. It sleeps while there is no transfer.
fn serve(links: &Links, submissions: &Receiver<Submission>) {
    // By peer and direction, oldest first. Only the first of each is active.
    let mut queues = BTreeMap::<_, VecDeque<Transfer<'_>>>::new();
    let (mut free, mut poller, mut backoff) = (FreeSlots::new(), Poller::default(), Backoff::yielding());
    // The transfers are dropped afterwards, when a failure has already ended their waits.
    supervise("messenger", &links.healths(), || {
        loop {
            let next = if queues.is_empty() {
                submissions.recv().map_err(Into::into)
            } else {
                submissions.try_recv()
            };
            let mut moved = next.is_ok();
            match next {
                Ok(new) => {
                    queues.entry((new.peer, new.direction)).or_default().push_back(Transfer::new(links, new))
                }
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) if queues.is_empty() => return Ok(()),
                Err(TryRecvError::Disconnected) => {
                    return Err(error!(Aborted, "a rank left in the middle of a message"));
                }
            }
            for queue in queues.values_mut() {
                moved |= queue[0].advance(&mut free, &mut poller)?;
                if queue[0].is_finished() {
                    queue[0].submission.is_complete.store(true, Release);
                    queue.pop_front();
                }
            }
            queues.retain(|_, queue| !queue.is_empty());
            poller.end_pass();
            backoff.after_poll(moved);
        }
    });
    links.wait_for_copies();
}
