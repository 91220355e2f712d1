//! A communicator's pending operations, the order in which they run, and the cache of recently used plans.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use allfold_transport::{Channels, MatchTag, ShmContext, ZeroCopy};
use rustc_hash::FxHashMap;

use crate::fast_path::FastPath;
use crate::scratch::Scratch;
use crate::task::{BufferPtrs, Fault, Task};
use crate::trace::{self, Trace};
use crate::workers::Workers;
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
    /// For an operation with per-rank counts: a number that stands for just those counts and offsets on this
    /// communicator. Without one, its schedule is not cached.
    pub counts_id: Option<NonZeroU64>,
}

impl CollArgs {
    /// Whether the input is the output. A schedule may depend on this, the signature and the counts, but on
    /// nothing else here.
    #[inline]
    pub fn is_in_place(&self) -> bool {
        self.input == self.output
    }

    /// The key of its schedule in the cache, if it has one.
    #[inline]
    fn key(&self) -> Option<Key> {
        let ([count, kinds], operation) = (self.signature.words(), self.signature.operation);
        let has_lists = operation.counts_each_message() || operation.digests_counts();
        let count = if has_lists { self.counts_id?.get() } else { count };
        Some(Key([count, kinds | u64::from(self.is_in_place()) << 24]))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Key([u64; 2]);

const CACHE_SETS: usize = 64;
type CacheEntry = Option<(Key, Box<Task>)>;

impl Key {
    /// Fibonacci hashing, which spreads consecutive roots evenly over the sets.
    #[inline]
    fn set(self) -> usize {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let [count, kinds] = self.0;
        let without_root = (count ^ kinds << 32).wrapping_mul(GOLDEN).rotate_left(32);
        (without_root.wrapping_add(kinds >> 32).wrapping_mul(GOLDEN) >> 58) as usize % CACHE_SETS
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

fn sends_to(peer: usize) -> usize {
    1 + 2 * peer
}

fn receives_from(peer: usize) -> usize {
    2 + 2 * peer
}

#[derive(Default)]
struct Domain {
    issued: u64,
    finished: u64,
    /// Oldest first. Only the first is polled.
    pending: VecDeque<Pending>,
}

pub(crate) struct Pending {
    pub sequence: Sequence,
    args: CollArgs,
    tag: MatchTag,
    zero_copy: ZeroCopy,
    /// A send or receive gets its task only when its turn comes, so a long queue of them needs just one.
    task: Option<Box<Task>>,
    begun: bool,
    /// When it was started, if there is a trace.
    submitted: Duration,
}

// SAFETY: whoever starts an operation allows any thread to use its buffers until it is complete.
unsafe impl Send for Pending {}

impl Pending {
    /// Makes a send or a receive that has not begun use `tag`.
    pub(crate) fn with_tag(self, tag: MatchTag) -> Self {
        assert!(self.task.is_none(), "a collective has its own tag");
        Self { tag, ..self }
    }

    #[inline]
    pub(crate) fn is_finished(&self) -> bool {
        self.begun && self.task.as_ref().is_some_and(|task| task.is_finished())
    }
}

/// An operation that makes no progress, and the ranks that it waits to receive from and to send to.
pub(crate) struct Blocked {
    pub signature: Signature,
    pub tag: MatchTag,
    pub number: u64,
    pub senders: Vec<usize>,
    pub receivers: Vec<usize>,
}

/// The outcome of trying the fast path.
pub(crate) enum Attempt {
    NotBegun,
    Begun(Pending),
    Finished,
}

#[inline(always)]
fn fast_path_in(entry: &mut CacheEntry) -> Option<&mut FastPath> {
    entry.as_mut()?.1.fast_path.as_mut()
}

pub(crate) struct Queue {
    pub channels: Channels,
    pub trace: Option<Trace>,
    shm: Arc<ShmContext>,
    ranks: usize,
    collectives: Domain,
    /// The other domains that have been used.
    point_to_point: FxHashMap<usize, Domain>,
    /// The domains that have pending operations.
    busy: Vec<usize>,
    /// A running digest of the signatures of all collectives so far.
    digest: u32,
    /// A two-way set-associative cache of tasks. The more recently used one comes first.
    cache: [[CacheEntry; 2]; CACHE_SETS],
    scratch: Scratch,
    workers: Arc<Workers>,
}

impl Queue {
    pub(crate) fn new(
        channels: Channels,
        shm: Arc<ShmContext>,
        ranks: usize,
        scratch: Scratch,
        workers: Arc<Workers>,
        trace: Option<Trace>,
    ) -> Self {
        Self {
            channels,
            trace,
            shm,
            ranks,
            collectives: Domain::default(),
            point_to_point: FxHashMap::default(),
            busy: Vec::new(),
            digest: 0,
            cache: [const { [None, None] }; CACHE_SETS],
            scratch,
            workers,
        }
    }

    #[inline(always)]
    fn domain(&mut self, domain: usize) -> &mut Domain {
        if domain == COLLECTIVES {
            &mut self.collectives
        } else {
            self.point_to_point.entry(domain).or_default()
        }
    }

    /// Whether no operation is pending.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.busy.is_empty()
    }

    /// The sequence number and the tag that the next operation with this signature will get.
    #[inline(always)]
    fn next(&mut self, signature: &Signature) -> (Sequence, MatchTag) {
        let domain = match signature.operation {
            Operation::Send => sends_to(signature.root),
            Operation::Receive => receives_from(signature.root),
            _ => COLLECTIVES,
        };
        let number = self.domain(domain).issued + 1;
        let tag =
            if domain == COLLECTIVES { signature.tag(number, self.digest) } else { signature.p2p_tag() };
        (Sequence { domain, number }, tag)
    }

    /// Commits the values that [`next`](Self::next) has returned.
    #[inline(always)]
    fn issue(&mut self, signature: &Signature, sequence: Sequence, tag: MatchTag) {
        self.domain(sequence.domain).issued = sequence.number;
        if sequence.domain == COLLECTIVES {
            self.digest = signature.digest(self.digest);
            self.shm.own().begin(sequence.number, tag, api_call::current());
        }
    }

    /// A task for `args` that is ready to run: from the cache, or else from `plan`.
    #[inline]
    fn task_for(
        &mut self,
        args: &CollArgs,
        tag: MatchTag,
        zero_copy: ZeroCopy,
        plan: impl FnOnce() -> Schedule,
    ) -> Box<Task> {
        let cached = args.key().and_then(|key| {
            let mut entries = self.cache[key.set()].iter_mut();
            entries.find_map(|entry| entry.take_if(|(other, _)| *other == key))
        });
        let mut task = match cached {
            Some((_, task)) => task,
            None => Box::new(Task::new(args.signature, plan(), &mut self.channels, self.ranks)),
        };
        task.prepare(tag, args.input, args.output, zero_copy);
        task
    }

    /// Numbers an operation, and plans it if it is a collective.
    #[inline(never)]
    pub(crate) fn submit(
        &mut self,
        args: &CollArgs,
        plan: impl FnOnce() -> Schedule,
        zero_copy: ZeroCopy,
    ) -> Pending {
        let (sequence, tag) = self.next(&args.signature);
        let task = (sequence.domain == COLLECTIVES).then(|| self.task_for(args, tag, zero_copy, plan));
        self.issue(&args.signature, sequence, tag);
        let submitted = if self.trace.is_some() { trace::now() } else { Duration::ZERO };
        Pending { sequence, args: *args, tag, zero_copy, task, begun: false, submitted }
    }

    /// Numbers a collective that needs no task, and returns its tag. No other may be pending.
    pub(crate) fn record(&mut self, signature: &Signature) -> MatchTag {
        assert!(self.collectives.pending.is_empty(), "collectives finish in order");
        let (sequence, tag) = self.next(signature);
        self.issue(signature, sequence, tag);
        self.close(sequence);
        tag
    }

    /// Leaves a submitted operation to [`progress_all`](Self::progress_all).
    pub(crate) fn enqueue(&mut self, pending: Pending) {
        let domain = pending.sequence.domain;
        let queue = &mut self.domain(domain).pending;
        queue.push_back(pending);
        if queue.len() == 1 {
            self.busy.push(domain);
        }
    }

    /// Tries to run the operation on the [fast path](crate::fast_path). It waits for as long as `spin`
    /// returns true.
    ///
    /// # Safety
    /// The buffers are as large as the schedule assumes.
    #[inline(always)]
    pub(crate) unsafe fn try_fast_path(&mut self, args: &CollArgs, spin: impl FnMut() -> bool) -> Attempt {
        let Some(key) = args.key().filter(|_| self.is_idle() && self.trace.is_none()) else {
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
        if !fast_path_in(&mut self.cache[key.set()][entry])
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
        let (zero_copy, submitted) = (ZeroCopy::Never, Duration::ZERO);
        Attempt::Begun(Pending {
            sequence,
            args: *args,
            tag,
            zero_copy,
            task: Some(task),
            begun: false,
            submitted,
        })
    }

    #[inline(always)]
    fn close(&mut self, sequence: Sequence) {
        self.domain(sequence.domain).finished = sequence.number;
        if sequence.domain == COLLECTIVES {
            self.shm.own().finish(sequence.number);
        }
    }

    /// Polls one operation once, and returns whether it made progress. Sleeping peers are woken at the next
    /// [`Channels::notify`].
    ///
    /// # Safety
    /// Its buffers are as large as its schedule assumes.
    #[inline]
    pub(crate) unsafe fn advance(&mut self, pending: &mut Pending) -> Result<bool, Fault> {
        if !pending.begun && self.domain(pending.sequence.domain).finished + 1 != pending.sequence.number {
            return Ok(false);
        }
        let Pending { args, tag, zero_copy, task, begun, .. } = pending;
        let task = task.get_or_insert_with(|| {
            self.task_for(args, *tag, *zero_copy, || Schedule::point_to_point(&args.signature))
        });
        if !*begun {
            task.provide(&mut self.scratch)?;
            *begun = true;
        }
        // During a non-blocking call, the program is using its cores.
        let is_blocking = *zero_copy != ZeroCopy::Prefer;
        let workers = if task.is_long && is_blocking { self.workers.pool() } else { None };
        // SAFETY: the caller guarantees the buffers, and `provide` has given the task its scratch memory.
        unsafe { task.advance(&mut self.channels, workers) }
    }

    /// Records that an operation is complete, and puts its task in the cache.
    #[inline]
    pub(crate) fn retire(&mut self, Pending { sequence, args, task, submitted, .. }: Pending) {
        self.close(sequence);
        if sequence.domain == COLLECTIVES {
            self.scratch.release();
        }
        if let Some(trace) = &mut self.trace {
            trace.record(args.signature, sequence.number, submitted);
        }
        if let Some((key, task)) = args.key().zip(task) {
            let [first, second] = &mut self.cache[key.set()];
            if let Some(older) = first.replace((key, task)) {
                *second = Some(older);
            }
        }
    }

    /// Polls the oldest pending operation of each domain, and the next whenever one completes. Returns whether
    /// any made progress.
    pub(crate) fn progress_all(&mut self) -> Result<bool, Fault> {
        let mut outcome = Ok(false);
        let mut index = 0;
        while let (Some(&domain), Ok(moved)) = (self.busy.get(index), &outcome) {
            let mut pending = std::mem::take(&mut self.domain(domain).pending);
            outcome = self.progress_domain(&mut pending).map(|this| this || *moved);
            if pending.is_empty() {
                self.busy.swap_remove(index);
            } else {
                index += 1;
            }
            // A long queue's memory is freed as soon as it is empty.
            if !pending.is_empty() || pending.capacity() <= 4 {
                self.domain(domain).pending = pending;
            }
        }
        self.channels.notify();
        outcome
    }

    fn progress_domain(&mut self, pending: &mut VecDeque<Pending>) -> Result<bool, Fault> {
        let mut moved = false;
        while let Some(head) = pending.front_mut() {
            // SAFETY: the thread that started the operation guarantees its buffers while it is pending.
            moved |= unsafe { self.advance(head) }?;
            if !head.is_finished() {
                break;
            }
            self.retire(pending.pop_front().expect("it is the head"));
            moved = true;
        }
        Ok(moved)
    }

    /// Forgets all pending operations, after a failure.
    pub(crate) fn cancel_all(&mut self) {
        while let Some(domain) = self.busy.pop() {
            self.domain(domain).pending = VecDeque::new();
        }
    }

    #[inline]
    pub(crate) fn is_finished(&mut self, sequence: Sequence) -> bool {
        self.domain(sequence.domain).finished >= sequence.number
    }

    /// What the oldest pending operation in the domain of `sequence` waits for.
    pub(crate) fn blocked(&mut self, sequence: Sequence) -> Option<Blocked> {
        let domain = match sequence.domain {
            COLLECTIVES => &self.collectives,
            other => self.point_to_point.get(&other)?,
        };
        let head = domain.pending.front()?;
        let (senders, receivers) = head.task.as_ref()?.awaited(&mut self.channels);
        Some(Blocked {
            signature: head.args.signature,
            tag: head.tag,
            number: head.sequence.number,
            senders,
            receivers,
        })
    }

    /// The sends that have arrived from ranks from which no receive is pending. The root is the sender.
    pub(crate) fn unexpected_sends(&mut self) -> Vec<Signature> {
        let arrived = self.channels.probe().into_iter();
        arrived
            .filter(|&(sender, _)| !self.busy.contains(&receives_from(sender)))
            .filter_map(|(sender, tag)| Some(Signature { root: sender, ..Signature::of(&tag)? }))
            .collect()
    }

    /// Whether both a send to `peer` and a receive from it are pending.
    pub(crate) fn has_both_halves_for(&self, peer: usize) -> bool {
        self.busy.contains(&sends_to(peer)) && self.busy.contains(&receives_from(peer))
    }
}

#[test]
fn the_plans_for_64_roots_are_cached_together() {
    for count in [2, 1024, 1 << 20, 12345] {
        let mut in_set = [0; CACHE_SETS];
        for root in 0..64 {
            in_set[Key([count, Operation::Reduce as u64 | root << 32]).set()] += 1;
        }
        assert!(in_set.iter().all(|&plans| plans <= 2), "{in_set:?}");
    }
}
