//! Turns a lane's schedule into its program: it gives each operand a place in the lane's buffers.

use std::ops::Range;

use allfold_coll::plan::RankLayout;
use allfold_engine::{self as engine, Action, Buffer, Place, Schedule, VirtualChannel};
use allfold_gpu_runtime::Direction;
use smallvec::SmallVec;

use super::fusion::fuse_sends;
use super::program::{Location, Operand, Program, Step, UNIT_BYTES};
use super::resources::{CHANNELS, GDR_PART_BYTES, INBOX_BYTES, LANE_BYTES, NETWORK_BYTES};
use crate::call::Signature;

/// The bytes of each buffer that the messages of the current round have taken.
#[derive(Default)]
pub(super) struct RoundUsage {
    /// The round's number, modulo 2.
    parity: usize,
    inbox: usize,
    sent: [usize; CHANNELS],
    received: [usize; CHANNELS],
}

/// Takes `bytes` of a buffer, and returns their offset. `None` means that the buffer is full.
fn take(used: &mut usize, bytes: usize, capacity: usize) -> Option<usize> {
    *used += bytes;
    (*used <= capacity).then(|| *used - bytes)
}

/// The room that a message takes in a staging buffer.
pub(super) fn padded(bytes: usize) -> usize {
    if bytes < GDR_PART_BYTES { bytes } else { bytes.next_multiple_of(GDR_PART_BYTES) }
}

fn channel_of(vchannel: VirtualChannel) -> usize {
    usize::from(vchannel == VirtualChannel::Results)
}

pub(super) struct Binder<'a> {
    pub layout: &'a RankLayout,
    pub rank: usize,
    pub signature: Signature,
    /// Elements in a unit.
    pub unit: usize,
    /// The lane's part of each piece, and how many units that is.
    pub elements: Range<usize>,
    pub units: usize,
    pub partials_offset: usize,
    pub used: RoundUsage,
}

impl Binder<'_> {
    /// `None` if the schedule does not fit.
    pub(super) fn bind(mut self, schedule: Schedule) -> Option<Program> {
        if self.partials_offset + schedule.partials * self.unit * self.width(true) > LANE_BYTES {
            return None;
        }
        let mut program = Program::new();
        for round in schedule.rounds.iter().filter(|round| !round.is_empty()) {
            self.used = RoundUsage { parity: program.len() % 2, ..RoundUsage::default() };
            program.push(self.round(round)?);
        }
        fuse_sends(&mut program);
        Some(program)
    }

    /// The schedule has a step for each receiver of a multicast to other nodes. The first of those steps stages the
    /// data once, and sends it to all of them.
    fn round(&mut self, round: &[engine::Step]) -> Option<Vec<Step>> {
        let (mut steps, mut first) = (Vec::<Step>::new(), 0);
        for (index, step) in round.iter().enumerate() {
            let staged = steps.get(first).and_then(|first| first.sends.first());
            match (self.next_receiver(&round[first], step), staged) {
                (Some(peer), Some(&Location::Staging { channel, offset, bytes, .. })) => {
                    steps[first].sends.push(Location::Staging { peer, channel, offset, bytes });
                    // An empty step takes its place, so that the indices in `depends_on` stay valid.
                    steps.push(Step { depends_on: Some(first), ..Step::default() });
                }
                _ => {
                    steps.push(self.step(step)?);
                    first = index;
                }
            }
        }
        Some(steps)
    }

    /// If `step` sends the same data as `first` to a rank of another node, that rank.
    fn next_receiver(&self, first: &engine::Step, step: &engine::Step) -> Option<usize> {
        let Action::Send { from: first_from, vchannel: first_vchannel, .. } = first.action else {
            return None;
        };
        let Action::Send { from, ref to, vchannel } = step.action else { return None };
        let &[peer] = &to[..] else { return None };
        let is_same_multicast = from == first_from
            && vchannel == first_vchannel
            && step.count == first.count
            && step.depends_on == first.depends_on;
        (is_same_multicast && !self.is_on_this_node(peer)).then_some(peer)
    }

    fn step(&mut self, step: &engine::Step) -> Option<Step> {
        let (whole, mut count) = (step.count * self.unit, step.count * self.unit);
        let (mut sources, mut targets) = (SmallVec::new(), SmallVec::<[Operand; 1]>::new());
        match step.action {
            Action::Send { from, ref to, vchannel } => {
                sources.push(self.local(from, &mut count));
                for &peer in to {
                    targets.push(self.message(
                        Direction::Send,
                        peer,
                        vchannel,
                        from.buffer == Buffer::Partials,
                        whole,
                    )?);
                }
            }
            Action::Receive { from, to, vchannel } => {
                sources.push(self.message(
                    Direction::Receive,
                    from,
                    vchannel,
                    to.buffer == Buffer::Partials,
                    whole,
                )?);
                targets.push(self.local(to, &mut count));
            }
            Action::Copy { from, to } => {
                sources.push(self.local(from, &mut count));
                targets.push(self.local(to, &mut count));
            }
            Action::Reduce { ref operands, to } => {
                for operand in operands {
                    sources.push(match *operand {
                        engine::Operand::Local(place) => self.local(place, &mut count),
                        engine::Operand::Peer { rank, partial, vchannel } => {
                            self.message(Direction::Receive, rank, vchannel, partial, whole)?
                        }
                    });
                }
                targets.push(self.local(to, &mut count));
            }
        }
        let reduces = matches!(step.action, Action::Reduce { .. });
        let sends =
            targets.iter().filter(|target| target.is_staged()).map(|target| target.location).collect();
        Some(Step { sources, targets, sends, reduces, count, depends_on: step.depends_on })
    }

    fn width(&self, is_partial: bool) -> usize {
        let data_type = self.signature.data_type;
        if is_partial { data_type.accumulator() } else { data_type }.size()
    }

    fn operand(&self, location: Location, is_partial: bool) -> Operand {
        Operand { location, is_partial, width: self.width(is_partial) }
    }

    /// If `place` is in one of the caller's buffers, this cuts `count` off at the end of the lane's part.
    fn local(&self, Place { buffer, offset }: Place, count: &mut usize) -> Operand {
        let is_partial = buffer == Buffer::Partials;
        let location = match buffer {
            Buffer::Scratch => Location::Scratch(INBOX_BYTES + offset * UNIT_BYTES),
            Buffer::Partials => {
                Location::Scratch(self.partials_offset + offset * self.unit * self.width(true))
            }
            Buffer::Input | Buffer::Output => {
                let (piece, first) =
                    (offset / self.units, self.elements.start + offset % self.units * self.unit);
                *count = (*count).min(self.elements.end - first);
                let offset = (piece * self.signature.count + first) * self.width(false);
                if buffer == Buffer::Input { Location::Input(offset) } else { Location::Output(offset) }
            }
        };
        self.operand(location, is_partial)
    }

    fn is_on_this_node(&self, peer: usize) -> bool {
        self.layout.node_of(peer) == self.layout.node_of(self.rank)
    }

    /// Finds room for a message of `count` elements, to or from `peer`.
    fn message(
        &mut self,
        direction: Direction,
        peer: usize,
        vchannel: VirtualChannel,
        is_partial: bool,
        count: usize,
    ) -> Option<Operand> {
        let (channel, bytes) = (channel_of(vchannel), count * self.width(is_partial));
        let location = if self.is_on_this_node(peer) {
            match direction {
                Direction::Send => Location::PeerInbox { peer, channel },
                Direction::Receive => {
                    Location::Inbox { peer, channel, offset: take(&mut self.used.inbox, bytes, INBOX_BYTES)? }
                }
            }
        } else {
            // A channel has two buffers for sends, and then two for receives. Rounds alternate between the two.
            let (first_buffer, used) = match direction {
                Direction::Send => (0, &mut self.used.sent[channel]),
                Direction::Receive => (2, &mut self.used.received[channel]),
            };
            let start = (first_buffer + self.used.parity) * NETWORK_BYTES;
            let offset = start + take(used, padded(bytes), NETWORK_BYTES)?;
            Location::Staging { peer, channel, offset, bytes }
        };
        Some(self.operand(location, is_partial))
    }
}
