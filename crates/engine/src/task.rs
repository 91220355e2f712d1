//! The executor. A task is a schedule that is bound to endpoints and to a data type, together with its
//! progress.

use allfold_core::reduce::{self, Reducer};
use allfold_core::{Error, Result, error};
use allfold_sys::WorkerPool;
use allfold_transport::{Channels, MatchTag, ZeroCopy};

use crate::exchange_round::ExchangeRound;
use crate::fast_path::{FastPath, Origin};
use crate::scratch::Scratch;
use crate::step::{PIECE_BYTES, Reduction, Source, StepState, Work};
use crate::{Action, Buffer, Operand, Operation, Place, Progress, Schedule, Signature, Step, VirtualChannel};

/// An output of this size does not fit a rank's share of the cache, so it is written with non-temporal
/// stores.
const NONTEMPORAL_THRESHOLD: usize = 8 << 20;

/// With fewer sends than this, an all-to-all is no faster by CMA.
const MIN_SINGLE_COPY_SENDS: usize = 7;
/// A task that sends, receives and writes this many bytes repays the time to wake worker threads.
const LONG_BYTES: usize = 1 << 20;

/// Why a task cannot go on.
pub(crate) enum Fault {
    /// A peer's message has an unexpected tag.
    TagMismatch(Box<Mismatch>),
    Failed(Error),
}

pub(crate) struct Mismatch {
    pub rank: usize,
    pub seen: MatchTag,
    pub expected: MatchTag,
}

impl From<Error> for Fault {
    fn from(cause: Error) -> Self {
        Self::Failed(cause)
    }
}

#[cold]
pub(crate) fn mismatch_with(rank: usize, seen: MatchTag, expected: &MatchTag) -> Fault {
    Fault::TagMismatch(Box::new(Mismatch { rank, seen, expected: *expected }))
}

/// A [`Place`] in bytes.
#[derive(Clone, Copy)]
pub(crate) struct ByteOffset {
    pub buffer: Buffer,
    offset: usize,
    /// The base-2 logarithm of an element's size.
    pub shift: u32,
}

/// The start of each [`Buffer`].
#[derive(Clone, Copy)]
pub(crate) struct BufferPtrs([*mut u8; 4]);

impl BufferPtrs {
    #[inline]
    pub(crate) fn new(input: *const u8, output: *mut u8) -> Self {
        Self([input.cast_mut(), output, std::ptr::null_mut(), std::ptr::null_mut()])
    }

    #[inline]
    pub(crate) fn at(&self, place: &ByteOffset, element: usize) -> *mut u8 {
        self.0[place.buffer as usize].wrapping_add(place.offset + (element << place.shift))
    }
}

enum Round {
    /// Steps that are polled in turn. They end at this index of the task's.
    Steps(usize),
    Exchange(Box<ExchangeRound>),
}

pub(crate) struct Task {
    pub signature: Signature,
    /// Whether worker threads would speed it up.
    pub is_long: bool,
    tag: MatchTag,
    zero_copy: ZeroCopy,
    pub fast_path: Option<FastPath>,
    steps: Vec<StepState>,
    rounds: Vec<Round>,
    round: usize,
    /// The first step of the round that is not finished.
    first: usize,
    /// Whether the round's cells have been prefetched.
    has_prefetched: bool,
    buffers: BufferPtrs,
    /// The bytes that it needs for [`Buffer::Scratch`], and for [`Buffer::Partials`].
    scratch: [usize; 2],
}

// SAFETY: the raw pointers are to buffers that the task's starter allows any thread to use until completion.
unsafe impl Send for Task {}

impl Task {
    pub(crate) fn new(
        signature: Signature,
        schedule: Schedule,
        channels: &mut Channels,
        ranks: usize,
    ) -> Self {
        let data_type = signature.data_type;
        let shift = |partial| if partial { data_type.accumulator() } else { data_type }.size().ilog2();
        let offset_of = |Place { buffer, offset }| {
            let shift = shift(buffer == Buffer::Partials);
            ByteOffset { buffer, offset: offset << shift, shift }
        };
        let reducer = || Reducer::new(data_type, signature.op, ranks).expect("the operator has been checked");
        let source = |operand, channels: &Channels| match operand {
            Operand::Local(place) => Source::Local(offset_of(place)),
            Operand::Peer { rank, partial, vchannel } => {
                Source::Peer { rank, endpoint: channels.endpoint(rank, vchannel), shift: shift(partial) }
            }
        };
        let work = |action, sends, channels: &Channels| match action {
            Action::Send { from, to, vchannel } => {
                let destinations = channels.destinations(&to, vchannel).among(sends);
                Work::Send {
                    from: offset_of(from),
                    ranks: to,
                    vchannel,
                    destinations,
                    may_zero_copy: true,
                    sent: false,
                }
            }
            Action::Receive { from, to, vchannel } => {
                Work::Receive { rank: from, endpoint: channels.endpoint(from, vchannel), to: offset_of(to) }
            }
            Action::Copy { from, to } => Work::Copy { from: offset_of(from), to: offset_of(to) },
            Action::Reduce { operands, to } => Work::Reduce(Reduction {
                operands: vec![reduce::Operand { data: std::ptr::null(), partial: false }; operands.len()],
                sources: operands.into_iter().map(|operand| source(operand, channels)).collect(),
                missing: Vec::new(),
                ready: 0,
                to: offset_of(to),
                reducer: reducer(),
            }),
        };
        let (mut steps, mut rounds) = (Vec::<StepState>::new(), Vec::new());
        for round in schedule.rounds.into_iter().filter(|round| !round.is_empty()) {
            if let Some(exchange) = ExchangeRound::new(&round, data_type.size(), reducer, offset_of, channels)
            {
                rounds.push(Round::Exchange(Box::new(exchange)));
                continue;
            }
            let start = steps.len();
            let sends = round.iter().filter(|step| matches!(step.action, Action::Send { .. })).count();
            for Step { action, count, depends_on } in round {
                let depends_on = depends_on.map(|step| start + step);
                // A step that depends on a send overwrites that send's buffer, so the send must copy.
                if let Some(Work::Send { may_zero_copy, .. }) = depends_on.map(|step| &mut steps[step].work) {
                    *may_zero_copy = false;
                }
                steps.push(StepState {
                    work: work(action, sends, channels),
                    count,
                    progress: Progress::default(),
                    depends_on,
                    is_nontemporal: false,
                });
            }
            rounds.push(Round::Steps(steps.len()));
        }
        choose_nontemporal(&mut steps);
        if matches!(signature.operation, Operation::AllToAll | Operation::AllToAllV) {
            choose_single_copies(&mut steps);
        }
        let scratch =
            [(schedule.scratch << shift(false)).next_multiple_of(64), schedule.partials << shift(true)];
        let buffers = BufferPtrs([std::ptr::null_mut(); 4]);
        let simple = matches!(rounds[..], [Round::Steps(_)])
            && scratch == [0; 2]
            && !signature.operation.counts_each_message();
        let fast_path = simple.then(|| fast_path(&steps, channels)).flatten();
        Self {
            signature,
            is_long: steps.iter().map(|step| step.count * data_type.size()).sum::<usize>() >= LONG_BYTES,
            fast_path,
            tag: MatchTag::default(),
            zero_copy: ZeroCopy::Never,
            steps,
            rounds,
            round: 0,
            first: 0,
            has_prefetched: false,
            buffers,
            scratch,
        }
    }

    /// Makes a new or finished task ready to run.
    #[inline]
    pub(crate) fn prepare(&mut self, tag: MatchTag, input: *const u8, output: *mut u8, zero_copy: ZeroCopy) {
        (self.tag, self.zero_copy, self.round, self.first) = (tag, zero_copy, 0, 0);
        self.buffers = BufferPtrs::new(input, output);
        for step in &mut self.steps {
            step.progress = Progress::default();
        }
    }

    /// Marks all sends as complete, after the fast path has made them.
    pub(crate) fn skip_sends(&mut self) {
        for step in self.steps.iter_mut().filter(|step| matches!(step.work, Work::Send { .. })) {
            step.progress = Progress { done: step.count, finished: true };
        }
    }

    /// Gives the task its scratch `memory`, which nothing else may use until the task has finished.
    #[inline]
    pub(crate) fn provide(&mut self, memory: &mut Scratch) -> Result<()> {
        let needed = self.scratch[0] + self.scratch[1];
        if needed > 0 {
            let start = memory.acquire(needed + 64).ok_or_else(|| {
                error!(OutOfMemory, "cannot allocate {needed} bytes for {}", self.signature)
            })?;
            let start = start.wrapping_add(start.align_offset(64));
            self.buffers.0[Buffer::Scratch as usize] = start;
            self.buffers.0[Buffer::Partials as usize] = start.wrapping_add(self.scratch[0]);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_finished(&self) -> bool {
        self.round == self.rounds.len()
    }

    /// Polls each step of the current round once, and returns whether any made progress.
    ///
    /// # Safety
    /// The buffers are as large as the schedule assumes.
    #[inline]
    pub(crate) unsafe fn advance(
        &mut self,
        channels: &mut Channels,
        workers: Option<&WorkerPool>,
    ) -> Result<bool, Fault> {
        let (mut moved, mut tag) = (false, self.tag);
        let end = loop {
            match self.rounds.get_mut(self.round) {
                Some(&mut Round::Steps(end)) => break end,
                Some(Round::Exchange(round)) => {
                    // SAFETY: the caller vouches for the buffers.
                    if !unsafe { round.advance(&tag, &self.buffers, channels) }? {
                        return Ok(moved);
                    }
                    (self.round, moved) = (self.round + 1, true);
                }
                None => return Ok(moved),
            }
        };
        if !std::mem::replace(&mut self.has_prefetched, true) && end - self.first > 3 {
            for step in self.steps[self.first..end].iter().filter(|step| step.depends_on.is_none()) {
                if let (Work::Send { from, destinations, .. }, false) = (&step.work, step.progress.finished) {
                    channels.prefetch_for_sending(destinations, step.count << from.shift);
                }
            }
        }
        for index in self.first..end {
            let step = &self.steps[index];
            let ahead = step.depends_on.map(|ahead| self.steps[ahead].progress);
            if !step.progress.finished
                && let Some(allowed) = step.progress.allowance(step.count, ahead)
            {
                if self.signature.operation.counts_each_message() {
                    tag.0[0] = step.count as u64;
                }
                // SAFETY: the caller vouches for the buffers, and `allowed` stays within the step's count.
                moved |= unsafe {
                    self.steps[index].advance_piece(
                        allowed,
                        &tag,
                        self.zero_copy,
                        &self.buffers,
                        channels,
                        workers,
                    )
                }?;
            }
            self.first += usize::from(index == self.first && self.steps[index].progress.finished);
        }
        if self.first == end {
            (self.round, self.has_prefetched) = (self.round + 1, false);
        }
        Ok(moved)
    }

    /// The ranks that the task waits to receive from, and those that it waits to send to.
    pub(crate) fn awaited(&self, channels: &mut Channels) -> (Vec<usize>, Vec<usize>) {
        let (mut senders, mut receivers) = (Vec::new(), Vec::new());
        let end = match self.rounds.get(self.round) {
            Some(&Round::Steps(end)) => end,
            Some(Round::Exchange(_)) => {
                let missing: Vec<usize> = channels.exchange().missing_ranks().collect();
                senders.extend(missing.into_iter().map(|local| channels.topology().local_ranks()[local]));
                self.first
            }
            None => self.first,
        };
        for step in self.steps[self.first..end].iter().filter(|step| !step.progress.finished) {
            match &step.work {
                Work::Send { destinations, sent: true, .. } => {
                    receivers.extend(channels.pending_receivers(destinations))
                }
                Work::Send { vchannel: VirtualChannel::Multicast, .. } => {
                    receivers.extend(channels.slowest_multicast_readers())
                }
                Work::Send { ranks, .. } => receivers.extend(ranks),
                Work::Receive { rank, endpoint, .. } => {
                    senders.extend(channels.is_empty(*endpoint).then_some(rank))
                }
                Work::Copy { .. } => {}
                Work::Reduce(reduction) => senders.extend(reduction.sources.iter().filter_map(|source| {
                    let Source::Peer { rank, endpoint, .. } = source else { return None };
                    channels.is_empty(*endpoint).then_some(rank)
                })),
            }
        }
        (senders, receivers)
    }
}

/// Chooses non-temporal stores for the writes to a long output, except where another step is about to read
/// the result.
fn choose_nontemporal(steps: &mut [StepState]) {
    let written = |step: &StepState| match step.work {
        Work::Receive { to, .. } | Work::Copy { to, .. } if to.buffer == Buffer::Output => {
            step.count << to.shift
        }
        _ => 0,
    };
    if steps.iter().map(written).sum::<usize>() >= NONTEMPORAL_THRESHOLD {
        for index in 0..steps.len() {
            steps[index].is_nontemporal = written(&steps[index]) > 0;
            if let Some(ahead) = steps[index].depends_on {
                steps[ahead].is_nontemporal = false;
            }
        }
    }
}

/// Lets an all-to-all of many ranks use CMA, unless its output is too long for the kernel's cached stores.
fn choose_single_copies(steps: &mut [StepState]) {
    let sends = steps.iter().filter(|step| matches!(step.work, Work::Send { .. })).count();
    if sends < MIN_SINGLE_COPY_SENDS || steps.iter().any(|step| step.is_nontemporal) {
        return;
    }
    for step in steps {
        if let Work::Send { destinations, .. } = &mut step.work {
            destinations.set_all_to_all();
        }
    }
}

/// The fast path for a schedule of one round, if that first sends its input and then receives, copies and
/// reduces.
fn fast_path(steps: &[StepState], channels: &Channels) -> Option<FastPath> {
    let mut fast_path = FastPath::default();
    for &StepState { ref work, count, depends_on, .. } in steps {
        depends_on.is_none_or(|ahead| matches!(steps[ahead].work, Work::Send { .. })).then_some(())?;
        let mut expect = |endpoint, shift: u32| {
            fast_path.awaited.push((channels.inline(endpoint, count << shift)?, std::ptr::null()));
            Some(Origin::Message(fast_path.awaited.len() - 1))
        };
        match *work {
            Work::Send { from, ref ranks, vchannel, .. } => {
                let copies = if vchannel == VirtualChannel::Multicast { 1 } else { ranks.len() };
                for &rank in &ranks[..copies] {
                    fast_path.sends.push((
                        from,
                        channels.inline(channels.endpoint(rank, vchannel), count << from.shift)?,
                    ));
                }
            }
            Work::Receive { endpoint, to, .. } => {
                fast_path.copies.push((expect(endpoint, to.shift)?, to, count << to.shift))
            }
            Work::Copy { from, to } if count << to.shift <= PIECE_BYTES => {
                fast_path.copies.push((Origin::Local(from), to, count << to.shift))
            }
            Work::Reduce(Reduction { ref sources, to, reducer, .. }) if fast_path.reduction.is_none() => {
                let origins = sources.iter().map(|source| match *source {
                    Source::Local(place) => Some(Origin::Local(place)),
                    Source::Peer { endpoint, shift, .. } => {
                        expect(endpoint, shift).filter(|_| shift == to.shift)
                    }
                });
                fast_path.reduction = Some((origins.collect::<Option<_>>()?, to, count, reducer));
            }
            _ => return None,
        }
    }
    Some(fast_path)
}
