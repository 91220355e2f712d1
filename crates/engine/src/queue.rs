//! A communicator's pending operations, the order in which they run, and the cache of recently used plans.

use std::sync::Arc;
use std::time::Duration;

use allfold_transport::{Channels, MatchTag, ShmSegment, ZeroCopy};

use crate::fast_path::FastPath;
use crate::task::{BufferPtrs, Fault, Task};
use crate::trace::{self, Trace};
use crate::{Operation, Schedule, Signature, api_call};

/// The arguments of one collective, send or receive.
#[derive(Clone, Copy, Debug)]
pub struct CollArgs {
    /// What the ranks must agree on.
    pub signature: Signature,
    /// The start of [`Buffer::Input`](crate::Buffer::Input).
    pub input: *const u8,
    /// The start of [`Buffer::Output`](crate::Buffer::Output).
    pub output: *mut u8,
}

impl CollArgs {
    /// Whether the input is the output. A schedule may depend on this and on the signature, but on nothing
    /// else here.
    #[inline]
    pub fn is_in_place(&self) -> bool {
        self.input == self.output
    }

    /// The key of its schedule in the cache, or `None` if the schedule depends on per-rank counts.
    #[inline]
    fn key(&self) -> Option<Key> {
        let ([count, kinds], operation) = (self.signature.words(), self.signature.operation);
        let is_active = operation.counts_each_message() || operation.digests_counts();
        (!is_active).then_some(Key([count, kinds | u64::from(self.is_in_place()) << 24]))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Key([u64; 2]);

const CACHE_SETS: usize = 64;
type CacheEntry = Option<(Key, Box<Task>)>;

impl Key {
    #[inline]
    fn set(self) -> usize {
        ((self.0[0].rotate_left(44) ^ self.0[1]).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58) as usize
            % CACHE_SETS
    }
}

/// An operation's position in its ordering domain. The operations of a domain run one after another. The
/// domains are: all collectives, the sends to one peer, and the receives from one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sequence {
    domain: usize,
    number: u64,
}

/// The ordering domain of the collectives.
const COLLECTIVES: usize = 0;

#[derive(Clone, Copy, Default)]
struct DomainCounts {
    issued: u64,
    finished: u64,
}

pub(crate) struct Pending {
    pub sequence: Sequence,
    pub task: Box<Task>,
    key: Option<Key>,
    begun: bool,
    /// When it was started, if there is a trace.
    submitted: Duration,
}

/// The outcome of trying the fast path.
pub(crate) enum Attempt {
    NotBegun,
    Begun(Pending),
    Finished,
}

#[inline(always)]
fn fast_path_in(entry: &CacheEntry) -> Option<&FastPath> {
    entry.as_ref()?.1.fast_path.as_ref()
}

pub(crate) struct Queue {
    pub channels: Channels,
    pub pending: Vec<Pending>,
    pub trace: Option<Trace>,
    node: Arc<ShmSegment>,
    ranks: usize,
    /// The counts of each ordering domain.
    domains: Vec<DomainCounts>,
    /// A running digest of the signatures of all collectives so far.
    digest: u32,
    /// A two-way set-associative cache of tasks. The more recently used one comes first.
    cache: [[CacheEntry; 2]; CACHE_SETS],
    /// The scratch memory of the collective that is running. Only one runs at a time.
    scratch: Vec<u8>,
}

impl Queue {
    pub(crate) fn new(channels: Channels, node: Arc<ShmSegment>, ranks: usize, trace: Option<Trace>) -> Self {
        Self {
            channels,
            pending: Vec::new(),
            trace,
            node,
            ranks,
            domains: vec![DomainCounts::default(); 1 + 2 * ranks],
            digest: 0,
            cache: [const { [None, None] }; CACHE_SETS],
            scratch: Vec::new(),
        }
    }

    /// The sequence number and the tag that the next operation with this signature will get.
    #[inline(always)]
    fn next(&self, signature: &Signature) -> (Sequence, MatchTag) {
        let domain = match signature.operation {
            Operation::Send => 1 + 2 * signature.root,
            Operation::Receive => 2 + 2 * signature.root,
            _ => COLLECTIVES,
        };
        let number = self.domains[domain].issued + 1;
        let tag =
            if domain == COLLECTIVES { signature.tag(number, self.digest) } else { signature.p2p_tag() };
        (Sequence { domain, number }, tag)
    }

    /// Commits the values that [`next`](Self::next) has returned.
    #[inline(always)]
    fn issue(&mut self, signature: &Signature, sequence: Sequence, tag: MatchTag) {
        self.domains[sequence.domain].issued = sequence.number;
        if sequence.domain == COLLECTIVES {
            self.digest = signature.digest(self.digest);
            self.node.own().begin(sequence.number, tag, api_call::current());
        }
    }

    /// Numbers an operation and makes it ready to run.
    #[inline(never)]
    pub(crate) fn submit(
        &mut self,
        args: &CollArgs,
        plan: impl FnOnce() -> Schedule,
        zero_copy: ZeroCopy,
    ) -> Pending {
        let (signature, key) = (&args.signature, args.key());
        let cached = key.and_then(|key| {
            let mut entries = self.cache[key.set()].iter_mut();
            entries.find_map(|entry| entry.take_if(|(other, _)| *other == key))
        });
        let mut task = match cached {
            Some((_, task)) => task,
            None => Box::new(Task::new(*signature, plan(), &self.channels, self.ranks)),
        };
        let (sequence, tag) = self.next(signature);
        self.issue(signature, sequence, tag);
        task.prepare(tag, args.input, args.output, zero_copy);
        let submitted = if self.trace.is_some() { trace::now() } else { Duration::ZERO };
        Pending { sequence, task, key, begun: false, submitted }
    }

    /// Tries to run the operation on the [fast path](crate::fast_path). It waits for as long as `spin`
    /// returns true.
    ///
    /// # Safety
    /// The buffers are as large as the schedule assumes.
    #[inline(always)]
    pub(crate) unsafe fn try_fast_path(&mut self, args: &CollArgs, spin: impl FnMut() -> bool) -> Attempt {
        let Some(key) = args.key().filter(|_| self.pending.is_empty() && self.trace.is_none()) else {
            return Attempt::NotBegun;
        };
        let Some(entry) = self.cache[key.set()]
            .iter()
            .position(|entry| entry.as_ref().is_some_and(|(other, _)| *other == key))
        else {
            return Attempt::NotBegun;
        };
        let ((sequence, tag), buffers) =
            (self.next(&args.signature), BufferPtrs::new(args.input, args.output));
        if !fast_path_in(&self.cache[key.set()][entry])
            // SAFETY: the caller guarantees that the buffers match the signature, which is this plan's key.
            .is_some_and(|fast_path| unsafe { fast_path.send(&tag, &buffers, &mut self.channels) })
        {
            return Attempt::NotBegun;
        }
        self.issue(&args.signature, sequence, tag);
        self.channels.notify();
        let entry = &mut self.cache[key.set()][entry];
        if fast_path_in(entry)
            // SAFETY: the caller guarantees that the buffers match the signature, which is this plan's key.
            .is_some_and(|fast_path| unsafe { fast_path.finish(&tag, &buffers, &mut self.channels, spin) })
        {
            self.close(sequence);
            self.channels.notify();
            return Attempt::Finished;
        }
        let (_, mut task) = entry.take().expect("it has just been found");
        task.prepare(tag, args.input, args.output, ZeroCopy::Never);
        task.skip_sends();
        Attempt::Begun(Pending { sequence, task, key: Some(key), begun: false, submitted: Duration::ZERO })
    }

    #[inline(always)]
    fn close(&mut self, sequence: Sequence) {
        self.domains[sequence.domain].finished = sequence.number;
        if sequence.domain == COLLECTIVES {
            self.node.own().finish(sequence.number);
        }
    }

    /// Polls one operation once, and returns whether it made progress. Sleeping peers are woken at the next
    /// [`Channels::notify`].
    ///
    /// # Safety
    /// Its buffers are as large as its schedule assumes.
    #[inline]
    pub(crate) unsafe fn advance(&mut self, pending: &mut Pending) -> Result<bool, Fault> {
        if !pending.begun {
            if !self.is_due(pending.sequence) {
                return Ok(false);
            }
            pending.task.provide(&mut self.scratch)?;
            pending.begun = true;
        }
        // SAFETY: the caller guarantees the buffers, and `provide` has given the task its scratch memory.
        unsafe { pending.task.advance(&mut self.channels) }
    }

    /// Records that an operation is complete, and puts its task in the cache.
    #[inline]
    pub(crate) fn retire(&mut self, Pending { sequence, task, key, submitted, .. }: Pending) {
        self.close(sequence);
        if let Some(trace) = &mut self.trace {
            trace.record(task.signature, sequence.number, submitted);
        }
        if let Some(key) = key {
            let [first, second] = &mut self.cache[key.set()];
            if let Some(older) = first.replace((key, task)) {
                *second = Some(older);
            }
        }
    }

    /// Polls every pending operation once, and returns whether any made progress.
    pub(crate) fn progress_all(&mut self) -> Result<bool, Fault> {
        let (mut pending, mut outcome) = (std::mem::take(&mut self.pending), Ok(false));
        let mut index = 0;
        while let (Some(next), Ok(moved)) = (pending.get_mut(index), &outcome) {
            // SAFETY: the thread that started the operation guarantees its buffers while it is pending.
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

    /// Whether `sequence` is the oldest incomplete operation of its domain.
    #[inline]
    pub(crate) fn is_due(&self, sequence: Sequence) -> bool {
        self.domains[sequence.domain].finished + 1 == sequence.number
    }

    #[inline]
    pub(crate) fn is_finished(&self, sequence: Sequence) -> bool {
        self.domains[sequence.domain].finished >= sequence.number
    }

    /// The index and the number of the oldest pending operation in the domain of `sequence`.
    pub(crate) fn head_of(&self, sequence: Sequence) -> Option<(usize, u64)> {
        let index = self.pending.iter().position(|pending| pending.sequence.domain == sequence.domain)?;
        Some((index, self.pending[index].sequence.number))
    }
}
