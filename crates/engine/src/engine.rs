//! One rank's engine for one communicator: starting operations, and the loop that waits for them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use allfold_base::{Error, Result, Settings};
use allfold_boot::{Job, Regroup, Topology, agree, at_exit};
use allfold_fabric::{Channels, Node};

use crate::backoff::Backoff;
use crate::queue::{Queue, Ticket};
use crate::stall::{Inquiry, explain};
use crate::task::Fault;
use crate::{Health, Order, Schedule, busy};

/// The longest sleep, and so the longest between two inquiries into a wait.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// The sleep of a thread that has other communicators to drive, whose doorbells it cannot hear.
const NAP: Duration = Duration::from_micros(200);

/// Runs a communicator's operations. Any thread may call it.
pub struct Engine {
    queue: Mutex<Queue>,
    health: Arc<Health>,
    topology: Arc<Topology>,
    pub(crate) node: Arc<Node>,
    pub(crate) timeout: Option<Duration>,
    /// Whether it is on the [`busy`] list. Changes only while `queue` is locked.
    listed: AtomicBool,
    /// The process that it belongs to. A forked child has a copy, but is not the rank.
    owner: u32,
}

/// An operation that has been started. Dropping it waits for it.
#[must_use = "dropping a request waits for it"]
pub struct Request(Option<(Arc<Engine>, Ticket)>);

impl Engine {
    /// Sets up the transports and the watch on the other ranks. Every rank of `job` calls this.
    pub fn new(job: Job<'_>, settings: &Settings) -> Result<(Arc<Self>, Regroup)> {
        let (topology, node) = (job.topology.clone(), Arc::new(Node::join(&job)?));
        let health = Health::new(node.clone(), topology.clone());
        agree(&job, health.as_ref().map(drop).map_err(Clone::clone))?;
        let (health, channels) = (health?, Channels::connect(&job, topology.clone(), node.clone())?);
        health.adopt(job.mesh)?;
        let engine = Arc::new(Self {
            queue: Mutex::new(Queue::new(channels, topology.size())),
            health,
            topology,
            node,
            timeout: settings.timeout,
            listed: AtomicBool::new(false),
            owner: std::process::id(),
        });
        depart_at_exit(&engine);
        Ok((engine, job.regroup))
    }

    /// Where the ranks are.
    #[inline]
    pub fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// Whether the communicator has failed.
    #[inline]
    pub fn health(&self) -> &Arc<Health> {
        &self.health
    }

    /// What carries the data, in words.
    pub fn transports(&self) -> String {
        self.queue().channels.describe()
    }

    #[inline]
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Carries out `order`. `plan` is asked for its schedule unless that is known.
    ///
    /// # Safety
    /// The buffers are as large as the schedule takes them to be, and nothing else writes them, or
    /// reads the output, until the operation is over.
    #[inline]
    pub unsafe fn run(&self, order: &Order, plan: impl FnOnce() -> Schedule) -> Result<()> {
        self.health.check()?;
        let mut queue = self.queue();
        let mut pending = queue.admit(order, plan, &self.node);
        let mut backoff = Backoff::new(self.topology.is_crowded());
        // With nothing else to drive, a short wait need not go through the queue.
        while queue.pending.is_empty() {
            // SAFETY: the caller's contract.
            match unsafe { queue.advance(&mut pending) } {
                Err(fault) => return Err(self.give_up(&mut queue, fault)),
                Ok(_) if pending.task.is_finished() => {
                    queue.retire(pending);
                    return Ok(());
                }
                Ok(true) => backoff.reset(),
                Ok(false) if backoff.spin() => {}
                Ok(false) => break,
            }
        }
        let ticket = pending.ticket;
        queue.pending.push(pending);
        drop(queue);
        self.wait(ticket, backoff)
    }

    /// Starts `order`, as [`run`](Self::run) does.
    ///
    /// # Safety
    /// As for `run`. The operation is over when the request has said so, or has been dropped.
    pub unsafe fn start(self: &Arc<Self>, order: &Order, plan: impl FnOnce() -> Schedule) -> Result<Request> {
        self.health.check()?;
        let mut queue = self.queue();
        let mut pending = queue.admit(order, plan, &self.node);
        let ticket = pending.ticket;
        // SAFETY: the caller's contract.
        unsafe { queue.advance(&mut pending) }.map_err(|fault| self.give_up(&mut queue, fault))?;
        if queue.is_due(ticket) && pending.task.is_finished() {
            queue.retire(pending);
            return Ok(Request(None));
        }
        queue.pending.push(pending);
        if !self.listed.swap(true, Relaxed) {
            busy::enlist(self);
        }
        Ok(Request(Some((self.clone(), ticket))))
    }

    /// Fails the communicator, lets go of every buffer, and returns the first cause.
    #[cold]
    fn give_up(&self, queue: &mut Queue, fault: Fault) -> Error {
        let cause = match fault {
            Fault::Failed(cause) => cause,
            Fault::Foreign(clash) => explain(self, queue, &clash),
        };
        self.health.fail(&cause);
        queue.pending.clear();
        self.health.failure().unwrap_or(cause)
    }

    /// Gives every pending operation a turn, and says whether any moved.
    fn pass(&self, queue: &mut Queue) -> Result<bool> {
        // What has arrived is still good after a failure, and may be all that is needed.
        let moved = queue.pass().and_then(|moved| Ok(moved || self.health.check().map(|()| false)?));
        let moved = moved.map_err(|fault| self.give_up(queue, fault))?;
        if moved {
            // The operation may be another thread's.
            self.node.own().wake();
        }
        Ok(moved)
    }

    /// A turn from a thread that waits elsewhere. Says whether more will be needed.
    pub(crate) fn lend_a_hand(&self, moved: &mut bool) -> bool {
        if self.owner != std::process::id() {
            return false;
        }
        let Ok(mut queue) = self.queue.try_lock() else { return true };
        *moved |= self.pass(&mut queue).unwrap_or(true);
        self.listed.store(!queue.pending.is_empty(), Relaxed);
        !queue.pending.is_empty()
    }

    /// Gives everything a turn. Says whether `ticket` is finished, and whether anything moved.
    fn poll(&self, ticket: Ticket) -> Result<(bool, bool)> {
        let mut queue = self.queue();
        let moved = if queue.is_finished(ticket) { Ok(false) } else { self.pass(&mut queue) };
        if queue.is_finished(ticket) {
            return Ok((true, true));
        }
        drop(queue);
        Ok((false, moved? | (self.has_company() && busy::drive_others(self))))
    }

    fn has_company(&self) -> bool {
        busy::has_others(self.listed.load(Relaxed))
    }

    fn wait(&self, ticket: Ticket, mut backoff: Backoff) -> Result<()> {
        let (mut inquiry, mut next_inquiry) = (Inquiry::default(), Duration::ZERO);
        // While set, the poll that follows is the last look before sleeping.
        let mut drowsy = backoff.pause().map(|waited| (waited, self.node.own().listen()));
        loop {
            match (self.poll(ticket)?, drowsy) {
                ((true, _), _) => return Ok(()),
                ((_, true), _) => {
                    backoff.reset();
                    (drowsy, next_inquiry) = (None, Duration::ZERO);
                    continue;
                }
                (_, Some((waited, token))) => {
                    if waited >= next_inquiry {
                        let mut queue = self.queue();
                        let verdict = inquiry.hold(self, &mut queue, ticket, waited);
                        verdict.map_err(|cause| self.give_up(&mut queue, cause.into()))?;
                        next_inquiry = waited + (4 * waited).min(LONGEST_SLEEP);
                    }
                    self.node
                        .own()
                        .sleep(token, if self.has_company() { NAP } else { next_inquiry - waited });
                }
                (_, None) => {}
            }
            drowsy = backoff.pause().map(|waited| (waited, self.node.own().listen()));
        }
    }

    /// Tells the others that this rank has finished with the communicator.
    fn depart(&self) {
        if self.owner == std::process::id() {
            self.health.depart();
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.depart();
    }
}

/// A rank that exits without destroying its communicators has left; it has not died.
fn depart_at_exit(engine: &Arc<Engine>) {
    /// With the process whose exit handler knows of them.
    static LIVE: Mutex<(u32, Vec<Weak<Engine>>)> = Mutex::new((0, Vec::new()));
    let mut live = LIVE.lock().unwrap_or_else(PoisonError::into_inner);
    if std::mem::replace(&mut live.0, std::process::id()) != std::process::id() {
        at_exit(|| {
            let live = LIVE.lock().unwrap_or_else(PoisonError::into_inner);
            live.1.iter().filter_map(Weak::upgrade).for_each(|engine| engine.depart());
        });
    }
    live.1.retain(|engine| engine.strong_count() > 0);
    live.1.push(Arc::downgrade(engine));
}

impl Request {
    /// Makes some progress, and says whether the operation is over.
    pub fn test(&mut self) -> Result<bool> {
        let Some((engine, ticket)) = &self.0 else { return Ok(true) };
        let (finished, _) = engine.poll(*ticket)?;
        self.0.take_if(|_| finished);
        Ok(finished)
    }

    /// Waits until the operation is over.
    pub fn wait(mut self) -> Result<()> {
        self.finish()
    }

    /// As [`wait`](Self::wait), for a request that stays where it is.
    pub fn finish(&mut self) -> Result<()> {
        match self.test() {
            Ok(false) => {}
            over => return over.map(drop),
        }
        if let Some((engine, ticket)) = &self.0 {
            engine.wait(*ticket, Backoff::new(engine.topology.is_crowded()))?;
        }
        self.0 = None;
        Ok(())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // A failure stays with the communicator, whose next call reports it.
        let _ = self.finish();
    }
}
