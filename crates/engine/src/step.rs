//! The steps of a [task](crate::task), which send, receive, copy and reduce one piece at a time.

use allfold_core::prefetch;
use allfold_core::reduce::{self, Reducer};
use allfold_sys::{WorkerPool, in_parts};
use allfold_transport::{
    Channels, Destinations, Endpoint, MatchTag, Received, RecvBuffer, ZeroCopy, copy_nontemporal, copy_untorn,
};

use crate::task::{BufferPtrs, ByteOffset, Fault, mismatch_with};
use crate::{Buffer, Progress, VirtualChannel};

/// The most bytes that a local copy or reduction handles before the other steps are polled.
pub(crate) const PIECE_BYTES: usize = 256 << 10;
/// An operand of up to this size is prefetched as it arrives, while the others are awaited.
const PREFETCHED_BYTES: usize = 8 << 10;

pub(crate) enum Source {
    Local(ByteOffset),
    Peer { rank: usize, endpoint: Endpoint, shift: u32 },
}

pub(crate) struct Reduction {
    pub sources: Vec<Source>,
    /// By source: the operands of the next piece. Those that are not `missing` have at least `ready` elements.
    pub operands: Vec<reduce::Operand>,
    /// The sources whose next piece has not arrived. It is empty between pieces.
    pub missing: Vec<usize>,
    pub ready: usize,
    pub to: ByteOffset,
    pub reducer: Reducer,
}

pub(crate) enum Work {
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

pub(crate) struct StepState {
    pub work: Work,
    pub count: usize,
    pub progress: Progress,
    pub depends_on: Option<usize>,
    /// Whether it writes with non-temporal stores.
    pub is_nontemporal: bool,
}

impl StepState {
    /// Handles one piece of the next `allowed` elements, if it can.
    #[inline]
    pub(crate) unsafe fn advance_piece(
        &mut self,
        allowed: usize,
        tag: &MatchTag,
        zero_copy: ZeroCopy,
        buffers: &BufferPtrs,
        channels: &mut Channels,
        workers: Option<&WorkerPool>,
    ) -> Result<bool, Fault> {
        let done = self.progress.done;
        // SAFETY: the caller guarantees that the step's elements lie within their buffers, and a channel
        // returns only bytes that it holds.
        let handled = unsafe {
            let is_nontemporal = self.is_nontemporal;
            let copy = |from: *const u8, to: *mut u8, len| {
                in_parts(workers, len, 1, |part| {
                    let (from, to, len) = (from.add(part.start), to.add(part.start), part.len());
                    if is_nontemporal { copy_nontemporal(from, to, len) } else { copy_untorn(from, to, len) }
                })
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
                            workers,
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
                    match reduction.advance_piece(done, allowed, tag, buffers, channels, workers)? {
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
        workers: Option<&WorkerPool>,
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
        unsafe {
            let (out, width) = (buffers.at(&self.to, done), self.operands.len() << self.to.shift);
            in_parts(workers, count, width, |part| {
                self.reducer.combine_part(&self.operands, out, finish, part)
            });
        }
        for source in &self.sources {
            if let Source::Peer { endpoint, shift, .. } = source {
                channels.consume(*endpoint, count << shift);
            }
        }
        Ok(Some(count))
    }
}
