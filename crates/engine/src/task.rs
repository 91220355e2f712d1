//! A schedule that is bound to channels and to a type, and how far it has got.

use allfold_base::reduce::{self, Reducer};
use allfold_base::{Error, Result, error};
use allfold_fabric::{Arrival, Audience, Channels, Label, Lending, Port, Target, copy_whole, past_cache};

use crate::shortcut::{MOST_AWAITED, Origin, Shortcut};
use crate::{Action, Buffer, Lane, Operand, Place, Progress, Schedule, Signature, Step};

/// Bytes that a step with no channel handles before the others get their turn.
const TURN: usize = 256 << 10;
/// An output of this many bytes will not stay in a rank's share of the cache, so it is written past it.
const UNCACHED: usize = 8 << 20;

/// Why a task cannot go on.
pub(crate) enum Fault {
    /// `rank` has sent a message under the label `seen`.
    Foreign(Box<Clash>),
    Failed(Error),
}

pub(crate) struct Clash {
    pub rank: usize,
    pub seen: Label,
    pub expected: Label,
}

impl From<Error> for Fault {
    fn from(cause: Error) -> Self {
        Self::Failed(cause)
    }
}

#[cold]
fn clash(rank: usize, seen: Label, expected: &Label) -> Fault {
    Fault::Foreign(Box::new(Clash { rank, seen, expected: *expected }))
}

/// A [`Place`] in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Spot {
    buffer: Buffer,
    offset: usize,
    /// The base-2 logarithm of an element's size.
    shift: u32,
}

/// The start of each [`Buffer`].
#[derive(Clone, Copy)]
pub(crate) struct Bases([*mut u8; 4]);

impl Bases {
    #[inline]
    pub(crate) fn new(input: *const u8, output: *mut u8) -> Self {
        Self([input.cast_mut(), output, std::ptr::null_mut(), std::ptr::null_mut()])
    }

    #[inline]
    pub(crate) fn at(&self, spot: &Spot, element: usize) -> *mut u8 {
        self.0[spot.buffer as usize].wrapping_add(spot.offset + (element << spot.shift))
    }
}

enum Source {
    Local(Spot),
    Peer { rank: usize, port: Port, shift: u32 },
}

struct Reduction {
    sources: Vec<Source>,
    /// The next piece of the first sources, of which `ready` elements are there.
    operands: Vec<reduce::Operand>,
    ready: usize,
    to: Spot,
    reducer: Reducer,
}

enum Work {
    Send { from: Spot, ranks: Vec<usize>, lane: Lane, audience: Audience, may_lend: bool, sent: bool },
    Receive { rank: usize, port: Port, to: Spot },
    Copy { from: Spot, to: Spot },
    Reduce(Reduction),
}

struct Cursor {
    work: Work,
    count: usize,
    progress: Progress,
    behind: Option<usize>,
    /// Whether it writes past the cache.
    streams: bool,
}

pub(crate) struct Task {
    pub signature: Signature,
    label: Label,
    lending: Lending,
    pub shortcut: Option<Shortcut>,
    steps: Vec<Cursor>,
    /// Where each round ends in `steps`.
    ends: Vec<usize>,
    round: usize,
    /// The first step of the round that is not finished.
    first: usize,
    bases: Bases,
    /// Bytes of the engine's memory for elements, and for partial results.
    scratch: [usize; 2],
}

// SAFETY: whoever starts a task lends it the buffers, for use on any thread.
unsafe impl Send for Task {}

impl Task {
    pub(crate) fn new(signature: Signature, schedule: Schedule, channels: &Channels, ranks: usize) -> Self {
        let data_type = signature.data_type;
        let shift = |partial| if partial { data_type.accumulator() } else { data_type }.size().ilog2();
        let spot = |Place { buffer, offset }| {
            let shift = shift(buffer == Buffer::Partials);
            Spot { buffer, offset: offset << shift, shift }
        };
        let source = |operand| match operand {
            Operand::Local(place) => Source::Local(spot(place)),
            Operand::Peer { rank, partial } => {
                Source::Peer { rank, port: channels.port(rank, Lane::Up), shift: shift(partial) }
            }
        };
        let work = |action| match action {
            Action::Send { from, to, lane } => {
                let audience = channels.audience(&to, lane);
                Work::Send { from: spot(from), ranks: to, lane, audience, may_lend: true, sent: false }
            }
            Action::Receive { from, to, lane } => {
                Work::Receive { rank: from, port: channels.port(from, lane), to: spot(to) }
            }
            Action::Copy { from, to } => Work::Copy { from: spot(from), to: spot(to) },
            Action::Reduce { operands, to } => Work::Reduce(Reduction {
                sources: operands.into_iter().map(source).collect(),
                operands: Vec::new(),
                ready: 0,
                to: spot(to),
                reducer: Reducer::new(data_type, signature.op, ranks).expect("the operator has been checked"),
            }),
        };
        let (mut steps, mut ends) = (Vec::<Cursor>::new(), Vec::new());
        for round in schedule.rounds.into_iter().filter(|round| !round.is_empty()) {
            let start = steps.len();
            for Step { action, count, behind } in round {
                let behind = behind.map(|step| start + step);
                // What follows a send overwrites what it sent.
                if let Some(Work::Send { may_lend, .. }) = behind.map(|step| &mut steps[step].work) {
                    *may_lend = false;
                }
                steps.push(Cursor {
                    work: work(action),
                    count,
                    progress: Progress::default(),
                    behind,
                    streams: false,
                });
            }
            ends.push(steps.len());
        }
        choose_streaming(&mut steps);
        let scratch =
            [(schedule.scratch << shift(false)).next_multiple_of(64), schedule.partials << shift(true)];
        let bases = Bases([std::ptr::null_mut(); 4]);
        let simple = ends.len() == 1 && scratch == [0; 2] && !signature.operation.counts_each_message();
        let shortcut = simple.then(|| shortcut(&steps, channels)).flatten();
        Self {
            signature,
            shortcut,
            label: Label::default(),
            lending: Lending::Never,
            steps,
            ends,
            round: 0,
            first: 0,
            bases,
            scratch,
        }
    }

    /// Makes a new or finished task ready to run.
    #[inline]
    pub(crate) fn prepare(&mut self, label: Label, input: *const u8, output: *mut u8, lending: Lending) {
        (self.label, self.lending, self.round, self.first) = (label, lending, 0, 0);
        self.bases = Bases::new(input, output);
        for step in &mut self.steps {
            step.progress = Progress::default();
        }
    }

    /// Records that the shortcut has done the sending.
    pub(crate) fn skip_sends(&mut self) {
        for step in self.steps.iter_mut().filter(|step| matches!(step.work, Work::Send { .. })) {
            step.progress = Progress { done: step.count, finished: true };
        }
    }

    /// Gives the task `memory`, which nothing else may use until it has finished.
    #[inline]
    pub(crate) fn provide(&mut self, memory: &mut Vec<u8>) -> Result<()> {
        let needed = self.scratch[0] + self.scratch[1];
        if needed > 0 {
            memory
                .try_reserve_exact(needed + 64)
                .map_err(|_| error!(OutOfMemory, "cannot allocate {needed} bytes for {}", self.signature))?;
            let start = memory.as_mut_ptr().wrapping_add(memory.as_ptr().align_offset(64));
            self.bases.0[Buffer::Scratch as usize] = start;
            self.bases.0[Buffer::Partials as usize] = start.wrapping_add(self.scratch[0]);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_finished(&self) -> bool {
        self.round == self.ends.len()
    }

    /// Gives each step of the current round one turn, and says whether any moved.
    ///
    /// # Safety
    /// The buffers are as large as the schedule takes them to be.
    #[inline]
    pub(crate) unsafe fn advance(&mut self, channels: &mut Channels) -> Result<bool, Fault> {
        let Some(&end) = self.ends.get(self.round) else { return Ok(false) };
        let (mut moved, mut label) = (false, self.label);
        for index in self.first..end {
            let step = &self.steps[index];
            let ahead = step.behind.map(|ahead| self.steps[ahead].progress);
            if !step.progress.finished
                && let Some(allowed) = step.progress.allowance(step.count, ahead)
            {
                if self.signature.operation.counts_each_message() {
                    label.0[0] = step.count as u64;
                }
                // SAFETY: the caller vouches for the buffers, and `allowed` stays within the step's count.
                moved |= unsafe {
                    self.steps[index].take_turn(allowed, &label, self.lending, &self.bases, channels)
                }?;
            }
            self.first += usize::from(index == self.first && self.steps[index].progress.finished);
        }
        self.round += usize::from(self.first == end);
        Ok(moved)
    }

    /// The ranks from which data has yet to come, and those that have yet to take some.
    pub(crate) fn awaited(&self, channels: &mut Channels) -> (Vec<usize>, Vec<usize>) {
        let (mut senders, mut receivers) = (Vec::new(), Vec::new());
        let end = self.ends.get(self.round).map_or(self.first, |&end| end);
        for step in self.steps[self.first..end].iter().filter(|step| !step.progress.finished) {
            match &step.work {
                Work::Send { audience, sent: true, .. } => receivers.extend(channels.debtors(audience)),
                Work::Send { ranks, .. } => receivers.extend(ranks),
                Work::Receive { rank, port, .. } => senders.extend(channels.is_empty(*port).then_some(rank)),
                Work::Copy { .. } => {}
                Work::Reduce(reduction) => senders.extend(reduction.sources.iter().filter_map(|source| {
                    let Source::Peer { rank, port, .. } = source else { return None };
                    channels.is_empty(*port).then_some(rank)
                })),
            }
        }
        (senders, receivers)
    }
}

/// Marks the copies into a long output, unless another step is about to read what they write.
fn choose_streaming(steps: &mut [Cursor]) {
    let written = |step: &Cursor| match step.work {
        Work::Receive { to, .. } | Work::Copy { to, .. } if to.buffer == Buffer::Output => {
            step.count << to.shift
        }
        _ => 0,
    };
    if steps.iter().map(written).sum::<usize>() >= UNCACHED {
        for index in 0..steps.len() {
            steps[index].streams = written(&steps[index]) > 0;
            steps[index].behind.into_iter().for_each(|ahead| steps[ahead].streams = false);
        }
    }
}

/// The shortcut through one round, if it only sends what it has, and then uses what it gets.
fn shortcut(steps: &[Cursor], channels: &Channels) -> Option<Shortcut> {
    let mut shortcut = Shortcut::default();
    for &Cursor { ref work, count, behind, .. } in steps {
        behind.is_none_or(|ahead| matches!(steps[ahead].work, Work::Send { .. })).then_some(())?;
        let mut expect = |port, shift: u32| {
            shortcut.awaited.push(channels.note(port, count << shift)?);
            Some(Origin::Message(shortcut.awaited.len() - 1))
        };
        match *work {
            Work::Send { from, ref ranks, lane, .. } => {
                for &rank in ranks {
                    shortcut
                        .sends
                        .push((from, channels.note(channels.port(rank, lane), count << from.shift)?));
                }
            }
            Work::Receive { port, to, .. } => {
                shortcut.copies.push((expect(port, to.shift)?, to, count << to.shift))
            }
            Work::Copy { from, to } if count << to.shift <= TURN => {
                shortcut.copies.push((Origin::Local(from), to, count << to.shift))
            }
            Work::Reduce(Reduction { ref sources, to, reducer, .. }) if shortcut.reduction.is_none() => {
                let origins = sources.iter().map(|source| match *source {
                    Source::Local(spot) => Some(Origin::Local(spot)),
                    Source::Peer { port, shift, .. } => expect(port, shift).filter(|_| shift == to.shift),
                });
                shortcut.reduction = Some((origins.collect::<Option<_>>()?, to, count, reducer));
            }
            _ => return None,
        }
    }
    (shortcut.awaited.len() <= MOST_AWAITED).then_some(shortcut)
}

impl Cursor {
    /// Handles one piece of the next `allowed` elements, if it can.
    #[inline]
    unsafe fn take_turn(
        &mut self,
        allowed: usize,
        label: &Label,
        lending: Lending,
        bases: &Bases,
        channels: &mut Channels,
    ) -> Result<bool, Fault> {
        let done = self.progress.done;
        // SAFETY: these elements of every spot lie in their buffers, by the contract of
        // `advance`, and a channel shows as many bytes as it says.
        let handled = unsafe {
            let streams = self.streams;
            let copy = |from, to: *mut u8, len| {
                if streams { past_cache(from, to, len) } else { copy_whole(from, to, len) }
            };
            match &mut self.work {
                Work::Send { from, audience, may_lend, sent, .. } => {
                    let mut moved = false;
                    if !*sent {
                        let (data, len) = (bases.at(from, done), allowed << from.shift);
                        let Some(len) = channels.send(
                            audience,
                            label,
                            data,
                            len,
                            if *may_lend { lending } else { Lending::Never },
                        ) else {
                            return Ok(false);
                        };
                        self.progress.done += len >> from.shift;
                        (*sent, moved) = (self.progress.done == self.count, true);
                    }
                    self.progress.finished = *sent && channels.is_repaid(audience);
                    *sent &= !self.progress.finished;
                    return Ok(moved || self.progress.finished);
                }
                Work::Receive { rank, port, to } => {
                    let target = Target { data: bases.at(to, done), len: allowed << to.shift };
                    // A transport may fill a target at any time, which a step that follows another cannot allow.
                    match channels.receive(*port, label, self.behind.is_none().then_some(target))? {
                        Arrival::Nothing => return Ok(false),
                        Arrival::Foreign(seen) => return Err(clash(*rank, seen, label)),
                        Arrival::Placed(len) => len >> to.shift,
                        Arrival::Bytes(data, len) => {
                            let len = len.min(target.len);
                            copy(data, target.data, len);
                            channels.consume(*port, len);
                            len >> to.shift
                        }
                    }
                }
                Work::Copy { from, to } => match (bases.at(from, done), bases.at(to, done)) {
                    (source, target) if source == target => allowed,
                    (source, target) => {
                        let len = (allowed << to.shift).min(if streams { TURN / 4 } else { TURN });
                        copy(source, target, len);
                        len >> to.shift
                    }
                },
                Work::Reduce(reduction) => {
                    match reduction.take_turn(done, allowed, label, bases, channels)? {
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
    /// Combines what every source has of the `allowed` elements after `done`, if each has a piece.
    #[inline]
    unsafe fn take_turn(
        &mut self,
        done: usize,
        allowed: usize,
        label: &Label,
        bases: &Bases,
        channels: &mut Channels,
    ) -> Result<Option<usize>, Fault> {
        if self.operands.is_empty() {
            self.ready = TURN >> self.to.shift;
        }
        while let Some(source) = self.sources.get(self.operands.len()) {
            self.operands.push(match source {
                Source::Local(spot) => {
                    reduce::Operand { data: bases.at(spot, done), partial: spot.buffer == Buffer::Partials }
                }
                &Source::Peer { rank, port, shift } => {
                    // SAFETY: there is no target.
                    match unsafe { channels.receive(port, label, None) }? {
                        Arrival::Bytes(data, len) => {
                            self.ready = self.ready.min(len >> shift);
                            reduce::Operand { data, partial: 1 << shift == self.reducer.width(true) }
                        }
                        Arrival::Foreign(seen) => return Err(clash(rank, seen, label)),
                        Arrival::Nothing | Arrival::Placed(_) => return Ok(None),
                    }
                }
            });
        }
        let (count, finish) = (self.ready.min(allowed), self.to.buffer != Buffer::Partials);
        // SAFETY: every operand has `count` elements, and a schedule's runs overlap only exactly.
        unsafe { self.reducer.combine(&self.operands, bases.at(&self.to, done), finish, count) };
        self.operands.clear();
        for source in &self.sources {
            if let Source::Peer { port, shift, .. } = source {
                channels.consume(*port, count << shift);
            }
        }
        Ok(Some(count))
    }
}
