//! A communicator's pending operations, their order, and the plans that it has used lately.

use std::sync::Arc;
use std::time::Duration;

use allfold_fabric::{Channels, Label, Lending, Node};

use crate::shortcut::Shortcut;
use crate::task::{Bases, Fault, Task};
use crate::trace::{self, Trace};
use crate::{Operation, Schedule, Signature, api_call};

/// An operation to carry out.
#[derive(Clone, Copy, Debug)]
pub struct Order {
    /// What the ranks must agree on.
    pub signature: Signature,
    /// The start of [`Buffer::Input`](crate::Buffer::Input).
    pub input: *const u8,
    /// The start of [`Buffer::Output`](crate::Buffer::Output).
    pub output: *mut u8,
}

impl Order {
    /// Whether the two buffers are one. Only this, beside the signature, may change a schedule.
    #[inline]
    pub fn is_in_place(&self) -> bool {
        self.input == self.output
    }

    /// What its schedule is cached under, or `None` if that depends on a list of counts.
    #[inline]
    fn key(&self) -> Option<Key> {
        let ([count, kinds], operation) = (self.signature.words(), self.signature.operation);
        let listed = operation.counts_each_message() || operation.digests_counts();
        (!listed).then_some(Key([count, kinds | u64::from(self.is_in_place()) << 24]))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Key([u64; 2]);

const CACHE_SETS: usize = 64;
type Way = Option<(Key, Box<Task>)>;

impl Key {
    #[inline]
    fn set(self) -> usize {
        ((self.0[0].rotate_left(44) ^ self.0[1]).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58) as usize
            % CACHE_SETS
    }
}

/// An operation's place among those that must run one after another: all collectives, the sends
/// to one peer, or the receives from one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    line: usize,
    number: u64,
}

/// The line of the collectives.
const COLLECTIVES: usize = 0;

pub(crate) struct Pending {
    pub ticket: Ticket,
    pub task: Box<Task>,
    key: Option<Key>,
    begun: bool,
    /// When it was started, if there is a trace.
    admitted: Duration,
}

/// How far a shortcut has got.
pub(crate) enum Attempt {
    NotBegun,
    Begun(Pending),
    Finished,
}

#[inline(always)]
fn shortcut_in(way: &Way) -> Option<&Shortcut> {
    way.as_ref()?.1.shortcut.as_ref()
}

pub(crate) struct Queue {
    pub channels: Channels,
    pub pending: Vec<Pending>,
    pub trace: Option<Trace>,
    node: Arc<Node>,
    ranks: usize,
    /// By line: how many tickets have been issued, and how many of them are finished.
    lines: Vec<[u64; 2]>,
    /// Of every collective signature so far.
    digest: u32,
    /// Two tasks for each set of keys, the more recently used first.
    cache: [[Way; 2]; CACHE_SETS],
    /// For the one collective that is running.
    scratch: Vec<u8>,
}

impl Queue {
    pub(crate) fn new(channels: Channels, node: Arc<Node>, ranks: usize, trace: Option<Trace>) -> Self {
        Self {
            channels,
            pending: Vec::new(),
            trace,
            node,
            ranks,
            lines: vec![[0; 2]; 1 + 2 * ranks],
            digest: 0,
            cache: [const { [None, None] }; CACHE_SETS],
            scratch: Vec::new(),
        }
    }

    /// The ticket and the label of the next operation with this signature.
    #[inline(always)]
    fn next(&self, signature: &Signature) -> (Ticket, Label) {
        let line = match signature.operation {
            Operation::Send => 1 + 2 * signature.root,
            Operation::Receive => 2 + 2 * signature.root,
            _ => COLLECTIVES,
        };
        let number = self.lines[line][0] + 1;
        let label =
            if line == COLLECTIVES { signature.label(number, self.digest) } else { signature.pair_label() };
        (Ticket { line, number }, label)
    }

    /// Takes what [`next`](Self::next) has offered.
    #[inline(always)]
    fn issue(&mut self, signature: &Signature, ticket: Ticket, label: Label) {
        self.lines[ticket.line][0] = ticket.number;
        if ticket.line == COLLECTIVES {
            self.digest = signature.digest(self.digest);
            self.node.own().begin(ticket.number, label, api_call::current());
        }
    }

    /// Numbers an operation and makes it ready to run.
    #[inline(never)]
    pub(crate) fn admit(
        &mut self,
        order: &Order,
        plan: impl FnOnce() -> Schedule,
        lending: Lending,
    ) -> Pending {
        let (signature, key) = (&order.signature, order.key());
        let cached = key.and_then(|key| {
            let mut ways = self.cache[key.set()].iter_mut();
            ways.find_map(|way| way.take_if(|(other, _)| *other == key))
        });
        let mut task = match cached {
            Some((_, task)) => task,
            None => Box::new(Task::new(*signature, plan(), &self.channels, self.ranks)),
        };
        let (ticket, label) = self.next(signature);
        self.issue(signature, ticket, label);
        task.prepare(label, order.input, order.output, lending);
        let admitted = if self.trace.is_some() { trace::now() } else { Duration::ZERO };
        Pending { ticket, task, key, begun: false, admitted }
    }

    /// Carries out `order` by its [shortcut](crate::shortcut), waiting for as long as `spin` is true.
    ///
    /// # Safety
    /// Its buffers are as its schedule takes them to be.
    #[inline(always)]
    pub(crate) unsafe fn cut_short(&mut self, order: &Order, spin: impl FnMut() -> bool) -> Attempt {
        let Some(key) = order.key().filter(|_| self.pending.is_empty() && self.trace.is_none()) else {
            return Attempt::NotBegun;
        };
        let Some(way) =
            self.cache[key.set()].iter().position(|way| way.as_ref().is_some_and(|(other, _)| *other == key))
        else {
            return Attempt::NotBegun;
        };
        let ((ticket, label), bases) = (self.next(&order.signature), Bases::new(order.input, order.output));
        if !shortcut_in(&self.cache[key.set()][way])
            // SAFETY: the caller's contract.
            .is_some_and(|shortcut| unsafe { shortcut.send(&label, &bases, &mut self.channels) })
        {
            return Attempt::NotBegun;
        }
        self.issue(&order.signature, ticket, label);
        self.channels.notify();
        let way = &mut self.cache[key.set()][way];
        if shortcut_in(way)
            // SAFETY: the caller's contract.
            .is_some_and(|shortcut| unsafe { shortcut.finish(&label, &bases, &mut self.channels, spin) })
        {
            self.close(ticket);
            self.channels.notify();
            return Attempt::Finished;
        }
        let (_, mut task) = way.take().expect("it has just been found");
        task.prepare(label, order.input, order.output, Lending::Never);
        task.skip_sends();
        Attempt::Begun(Pending { ticket, task, key: Some(key), begun: false, admitted: Duration::ZERO })
    }

    #[inline(always)]
    fn close(&mut self, ticket: Ticket) {
        self.lines[ticket.line][1] = ticket.number;
        if ticket.line == COLLECTIVES {
            self.node.own().finish(ticket.number);
        }
    }

    /// Gives an operation that is not in the queue one turn, and says whether it moved. Peers that
    /// sleep hear of it at the next [`Channels::notify`].
    ///
    /// # Safety
    /// Its buffers are as its schedule takes them to be.
    #[inline]
    pub(crate) unsafe fn advance(&mut self, pending: &mut Pending) -> Result<bool, Fault> {
        if !pending.begun {
            if !self.is_due(pending.ticket) {
                return Ok(false);
            }
            pending.task.provide(&mut self.scratch)?;
            pending.begun = true;
        }
        // SAFETY: the caller's contract.
        unsafe { pending.task.advance(&mut self.channels) }
    }

    /// Records that an operation has finished, and keeps its task for the next like it.
    #[inline]
    pub(crate) fn retire(&mut self, Pending { ticket, task, key, admitted, .. }: Pending) {
        self.close(ticket);
        if let Some(trace) = &mut self.trace {
            trace.record(task.signature, ticket.number, admitted);
        }
        if let Some(key) = key {
            let [first, second] = &mut self.cache[key.set()];
            if let Some(older) = first.replace((key, task)) {
                *second = Some(older);
            }
        }
    }

    /// Gives every pending operation one turn, and says whether any moved.
    pub(crate) fn pass(&mut self) -> Result<bool, Fault> {
        let (mut pending, mut outcome) = (std::mem::take(&mut self.pending), Ok(false));
        let mut index = 0;
        while let (Some(next), Ok(moved)) = (pending.get_mut(index), &outcome) {
            // SAFETY: whoever queued it has vouched for its buffers.
            outcome = unsafe { self.advance(next) }.map(|this| this || *moved);
            if next.begun && next.task.is_finished() {
                self.retire(pending.remove(index));
                outcome = Ok(true);
            } else {
                index += 1;
            }
        }
        self.pending = pending;
        self.channels.notify();
        outcome
    }

    /// Whether all before `ticket` in its line have finished, and it has not.
    #[inline]
    pub(crate) fn is_due(&self, ticket: Ticket) -> bool {
        self.lines[ticket.line][1] + 1 == ticket.number
    }

    #[inline]
    pub(crate) fn is_finished(&self, ticket: Ticket) -> bool {
        self.lines[ticket.line][1] >= ticket.number
    }

    /// Where the operation is that `ticket` waits behind, or its own, and that one's number.
    pub(crate) fn head_of(&self, ticket: Ticket) -> Option<(usize, u64)> {
        let index = self.pending.iter().position(|pending| pending.ticket.line == ticket.line)?;
        Some((index, self.pending[index].ticket.number))
    }
}
