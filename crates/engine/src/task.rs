//! The executor. A task is a schedule that is bound to endpoints and to a data type, together with its
//! progress.

use allfold_core::reduce::{self, Reducer};
use allfold_core::{Error, Result, error, prefetch};
use allfold_transport::{
    Channels, Destinations, Endpoint, MatchTag, Received, RecvBuffer, ZeroCopy, copy_nontemporal, copy_untorn,
};

use crate::fast_path::{FastPath, Origin};
use crate::scratch::Scratch;
use crate::{Action, Buffer, Operand, Place, Progress, Schedule, Signature, Step, VirtualChannel};

/// The most bytes that a local copy or reduction handles before the other steps are polled.
const PIECE_BYTES: usize = 256 << 10;
/// An operand of up to this size is prefetched as it arrives, while the others are awaited.
const PREFETCHED_BYTES: usize = 8 << 10;
/// An output of this size does not fit a rank's share of the cache, so it is written with non-temporal
/// stores.
const NONTEMPORAL_THRESHOLD: usize = 8 << 20;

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
fn mismatch_with(rank: usize, seen: MatchTag, expected: &MatchTag) -> Fault {
    Fault::TagMismatch(Box::new(Mismatch { rank, seen, expected: *expected }))
}

/// A [`Place`] in bytes.
#[derive(Clone, Copy)]
pub(crate) struct ByteOffset {
    buffer: Buffer,
    offset: usize,
    /// The base-2 logarithm of an element's size.
    shift: u32,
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

enum Source {
    Local(ByteOffset),
    Peer { rank: usize, endpoint: Endpoint, shift: u32 },
}

struct Reduction {
    sources: Vec<Source>,
    /// By source: the operands of the next piece. Those that are not `missing` have at least `ready` elements.
    operands: Vec<reduce::Operand>,
    /// The sources whose next piece has not arrived. It is empty between pieces.
    missing: Vec<usize>,
    ready: usize,
    to: ByteOffset,
    reducer: Reducer,
}

enum Work {
    Send {
        from: ByteOffset,
        ranks: Vec<usize>,
        vchannel: VirtualChannel,
        destinations: Destinations,
        may_zero_copy: bool,
        sent: bool,
    },
    Receive {
        rank: usize,
        endpoint: Endpoint,
        to: ByteOffset,
    },
    Copy {
        from: ByteOffset,
        to: ByteOffset,
    },
    Reduce(Reduction),
}

struct StepState {
    work: Work,
    count: usize,
    progress: Progress,
    depends_on: Option<usize>,
    /// Whether it writes with non-temporal stores.
    is_nontemporal: bool,
}

pub(crate) struct Task {
    pub signature: Signature,
    tag: MatchTag,
    zero_copy: ZeroCopy,
    pub fast_path: Option<FastPath>,
    steps: Vec<StepState>,
    /// Where each round ends in `steps`.
    ends: Vec<usize>,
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
    pub(crate) fn new(signature: Signature, schedule: Schedule, channels: &Channels, ranks: usize) -> Self {
        let data_type = signature.data_type;
        let shift = |partial| if partial { data_type.accumulator() } else { data_type }.size().ilog2();
        let offset_of = |Place { buffer, offset }| {
            let shift = shift(buffer == Buffer::Partials);
            ByteOffset { buffer, offset: offset << shift, shift }
        };
        let source = |operand| match operand {
            Operand::Local(place) => Source::Local(offset_of(place)),
            Operand::Peer { rank, partial, vchannel } => {
                Source::Peer { rank, endpoint: channels.endpoint(rank, vchannel), shift: shift(partial) }
            }
        };
        let work = |action, sends| match action {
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
                sources: operands.into_iter().map(source).collect(),
                missing: Vec::new(),
                ready: 0,
                to: offset_of(to),
                reducer: Reducer::new(data_type, signature.op, ranks).expect("the operator has been checked"),
            }),
        };
        let (mut steps, mut ends) = (Vec::<StepState>::new(), Vec::new());
        for round in schedule.rounds.into_iter().filter(|round| !round.is_empty()) {
            let start = steps.len();
            let sends = round.iter().filter(|step| matches!(step.action, Action::Send { .. })).count();
            for Step { action, count, depends_on } in round {
                let depends_on = depends_on.map(|step| start + step);
                // A step that depends on a send overwrites that send's buffer, so the send must copy.
                if let Some(Work::Send { may_zero_copy, .. }) = depends_on.map(|step| &mut steps[step].work) {
                    *may_zero_copy = false;
                }
                steps.push(StepState {
                    work: work(action, sends),
                    count,
                    progress: Progress::default(),
                    depends_on,
                    is_nontemporal: false,
                });
            }
            ends.push(steps.len());
        }
        choose_nontemporal(&mut steps);
        let scratch =
            [(schedule.scratch << shift(false)).next_multiple_of(64), schedule.partials << shift(true)];
        let buffers = BufferPtrs([std::ptr::null_mut(); 4]);
        let simple = ends.len() == 1 && scratch == [0; 2] && !signature.operation.counts_each_message();
        let fast_path = simple.then(|| fast_path(&steps, channels)).flatten();
        Self {
            signature,
            fast_path,
            tag: MatchTag::default(),
            zero_copy: ZeroCopy::Never,
            steps,
            ends,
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
        self.round == self.ends.len()
    }

    /// Polls each step of the current round once, and returns whether any made progress.
    ///
    /// # Safety
    /// The buffers are as large as the schedule assumes.
    #[inline]
    pub(crate) unsafe fn advance(&mut self, channels: &mut Channels) -> Result<bool, Fault> {
        let Some(&end) = self.ends.get(self.round) else { return Ok(false) };
        let (mut moved, mut tag) = (false, self.tag);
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
                    self.steps[index].advance_piece(allowed, &tag, self.zero_copy, &self.buffers, channels)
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
        let end = self.ends.get(self.round).map_or(self.first, |&end| end);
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

impl StepState {
    /// Handles one piece of the next `allowed` elements, if it can.
    #[inline]
    unsafe fn advance_piece(
        &mut self,
        allowed: usize,
        tag: &MatchTag,
        zero_copy: ZeroCopy,
        buffers: &BufferPtrs,
        channels: &mut Channels,
    ) -> Result<bool, Fault> {
        let done = self.progress.done;
        // SAFETY: the caller guarantees that the step's elements lie within their buffers, and a channel
        // returns only bytes that it holds.
        let handled = unsafe {
            let is_nontemporal = self.is_nontemporal;
            let copy = |from, to: *mut u8, len| {
                if is_nontemporal { copy_nontemporal(from, to, len) } else { copy_untorn(from, to, len) }
            };
            match &mut self.work {
                Work::Send { from, destinations, may_zero_copy, sent, .. } => {
                    let mut moved = false;
                    if !*sent {
                        let (data, len) = (buffers.at(from, done), allowed << from.shift);
                        let Some(len) = channels.send(
                            destinations,
                            tag,
                            data,
                            len,
                            if *may_zero_copy { zero_copy } else { ZeroCopy::Never },
                        ) else {
                            return Ok(false);
                        };
                        self.progress.done += len >> from.shift;
                        (*sent, moved) = (self.progress.done == self.count, true);
                    }
                    self.progress.finished = *sent && channels.send_complete(destinations);
                    *sent &= !self.progress.finished;
                    return Ok(moved || self.progress.finished);
                }
                Work::Receive { rank, endpoint, to } => {
                    let target = RecvBuffer { data: buffers.at(to, done), len: allowed << to.shift };
                    // A transport may write a posted buffer at any time, so a step with a dependency posts
                    // none.
                    match channels.receive(*endpoint, tag, self.depends_on.is_none().then_some(target))? {
                        Received::Nothing => return Ok(false),
                        Received::TagMismatch(seen) => return Err(mismatch_with(*rank, seen, tag)),
                        Received::Placed(len) => len >> to.shift,
                        Received::Bytes(data, len) => {
                            let len = len.min(target.len);
                            copy(data, target.data, len);
                            channels.consume(*endpoint, len);
                            len >> to.shift
                        }
                    }
                }
                Work::Copy { from, to } => match (buffers.at(from, done), buffers.at(to, done)) {
                    (source, target) if source == target => allowed,
                    (source, target) => {
                        let len = (allowed << to.shift).min(if is_nontemporal {
                            PIECE_BYTES / 4
                        } else {
                            PIECE_BYTES
                        });
                        copy(source, target, len);
                        len >> to.shift
                    }
                },
                Work::Reduce(reduction) => {
                    match reduction.advance_piece(done, allowed, tag, buffers, channels)? {
                        Some(count) => count,
                        None => return Ok(false),
                    }
                }
            }
        };
        self.progress.done += handled;
        self.progress.finished = self.progress.done == self.count;
        Ok(true)
    }
}

impl Reduction {
    /// Reduces the next piece, if every source has one. It is at most `allowed` elements, and starts at
    /// element `done`.
    #[inline]
    unsafe fn advance_piece(
        &mut self,
        done: usize,
        allowed: usize,
        tag: &MatchTag,
        buffers: &BufferPtrs,
        channels: &mut Channels,
    ) -> Result<Option<usize>, Fault> {
        if self.missing.is_empty() {
            self.ready = PIECE_BYTES >> self.to.shift;
            self.missing.extend((0..self.sources.len()).rev());
        }
        for position in (0..self.missing.len()).rev() {
            let index = self.missing[position];
            self.operands[index] = match &self.sources[index] {
                Source::Local(place) => reduce::Operand {
                    data: buffers.at(place, done),
                    partial: place.buffer == Buffer::Partials,
                },
                &Source::Peer { rank, endpoint, shift } => {
                    // SAFETY: no receive buffer is posted.
                    match unsafe { channels.receive(endpoint, tag, None) }? {
                        Received::Bytes(data, len) => {
                            self.ready = self.ready.min(len >> shift);
                            if len <= PREFETCHED_BYTES && self.sources.len() > 2 {
                                prefetch::range_to_l2(data, len);
                            }
                            reduce::Operand { data, partial: 1 << shift == self.reducer.width(true) }
                        }
                        Received::TagMismatch(seen) => return Err(mismatch_with(rank, seen, tag)),
                        Received::Nothing | Received::Placed(_) => continue,
                    }
                }
            };
            self.missing.swap_remove(position);
        }
        if !self.missing.is_empty() {
            return Ok(None);
        }
        let (count, finish) = (self.ready.min(allowed), self.to.buffer != Buffer::Partials);
        // SAFETY: every operand has `count` elements, and an operand that overlaps the result is exactly the
        // same range.
        unsafe { self.reducer.combine(&self.operands, buffers.at(&self.to, done), finish, count) };
        for source in &self.sources {
            if let Source::Peer { endpoint, shift, .. } = source {
                channels.consume(*endpoint, count << shift);
            }
        }
        Ok(Some(count))
    }
}
