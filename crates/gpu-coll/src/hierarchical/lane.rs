//! Executes one lane's program, round by round.
//!
//! A step waits for its incoming messages, has the GPU do its work, and then sends its outgoing messages. A
//! message within a node is a rendezvous, of which only the two notices pass through the host:
//!
//! ```text
//!   sender                         receiver
//!     | <- clear to send, offset --  |    as the receiver begins the round
//!     |   the GPU writes the inbox   |
//!     | ---------- written --------> |
//! ```
//!
//! A round's messages all fit their buffers, and both ends have each in the same round. So the ranks in the
//! earliest round can always go on. Receives from other nodes are posted a round ahead, so that the network can place
//! their data at once.

use std::rc::Rc;

use allfold_coll::raw;
use allfold_core::Result;
use allfold_gpu_runtime::{Direction, HostMessage, Poller};
use smallvec::SmallVec;

use super::commands::{Announcement, Commands, Ticket};
use super::program::{CallPlan, Location, Step, padded};
use super::resources::{CHANNELS, Channel, GDR_PART_BYTES, LANE_BYTES, Resources};
use crate::proxy::Counters;

enum Stage {
    Waiting,
    OnGpu(Ticket),
    Done,
}

struct ActiveStep {
    stage: Stage,
    /// First a clear-to-send for each target in a peer's inbox, and then the sources' messages.
    incoming: Vec<HostMessage>,
}

pub(super) struct Lane<'a> {
    resources: &'a Resources,
    channels: &'a [Channel],
    counters: &'a Counters,
    call: Announcement,
    plan: Rc<CallPlan>,
    index: usize,
    round: usize,
    /// Empty between rounds.
    steps: Vec<ActiveStep>,
    has_posted_receives: bool,
    /// For each step of the next round: its receives from other nodes. Empty until they have been posted.
    posted_ahead: Vec<Vec<HostMessage>>,
    outgoing: Vec<HostMessage>,
}

impl<'a> Lane<'a> {
    pub(super) fn new(
        resources: &'a Resources,
        counters: &'a Counters,
        call: Announcement,
        plan: Rc<CallPlan>,
        index: usize,
    ) -> Self {
        let channels = &resources.channels[index * CHANNELS..][..CHANNELS];
        Self {
            resources,
            channels,
            counters,
            call,
            plan,
            index,
            round: 0,
            steps: Vec::new(),
            has_posted_receives: false,
            posted_ahead: Vec::new(),
            outgoing: Vec::new(),
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.round == self.plan.lanes(self.call.is_in_place())[self.index].len()
    }

    /// Returns whether it has made progress. Until `is_agreed`, a peer's messages may be those of another call,
    /// so only steps that need none can run.
    pub(super) fn advance(
        &mut self,
        commands: &mut Commands<'_>,
        poller: &mut Poller,
        is_agreed: bool,
    ) -> Result<bool> {
        let plan = self.plan.clone();
        let [round, later @ ..] = &plan.lanes(self.call.is_in_place())[self.index][self.round..] else {
            return Ok(false);
        };
        let mut moved = self.steps.is_empty();
        self.steps.resize_with(round.len(), || ActiveStep { stage: Stage::Waiting, incoming: Vec::new() });
        if is_agreed && !self.has_posted_receives {
            self.post_receives(round)?;
            self.post_network_receives(later.first().map_or(&[], Vec::as_slice))?;
            (self.has_posted_receives, moved) = (true, true);
        }
        for (index, step) in round.iter().enumerate() {
            moved |= self.advance_step(index, step, commands, poller)?;
        }
        if poller.poll(&mut self.outgoing)? && self.steps.iter().all(|step| matches!(step.stage, Stage::Done))
        {
            self.steps.clear();
            self.outgoing.clear();
            self.has_posted_receives = false;
            self.round += 1;
            moved = true;
        }
        Ok(moved)
    }

    /// Posts every receive of the round. A peer's clear-to-send precedes its other notice, so the receives for
    /// those come first.
    fn post_receives(&mut self, round: &[Step]) -> Result<()> {
        for (step, active) in round.iter().zip(&mut self.steps) {
            for target in &step.targets {
                if let Location::PeerInbox { peer, channel } = target.location {
                    active
                        .incoming
                        .push(self.channels[channel].endpoint(Direction::Receive, peer).start_word(0)?);
                }
            }
        }
        for (step, active) in round.iter().zip(&mut self.steps) {
            for source in &step.sources {
                if let Location::Inbox { peer, channel, offset } = source.location {
                    let channel = &self.channels[channel];
                    self.outgoing.push(channel.endpoint(Direction::Send, peer).start_word(offset as u64)?);
                    active.incoming.push(channel.endpoint(Direction::Receive, peer).start_word(0)?);
                }
            }
        }
        if self.posted_ahead.is_empty() {
            self.post_network_receives(round)?;
        }
        for (active, receives) in self.steps.iter_mut().zip(self.posted_ahead.drain(..)) {
            active.incoming.extend(receives);
        }
        Ok(())
    }

    fn post_network_receives(&mut self, round: &[Step]) -> Result<()> {
        self.posted_ahead.resize_with(round.len(), Vec::new);
        for (step, receives) in round.iter().zip(&mut self.posted_ahead) {
            for staged in step.sources.iter().filter_map(|it| StagedMessage::at(it.location, self.channels)) {
                staged.start(Direction::Receive, receives, self.counters)?;
            }
        }
        Ok(())
    }

    fn advance_step(
        &mut self,
        index: usize,
        step: &Step,
        commands: &mut Commands<'_>,
        poller: &mut Poller,
    ) -> Result<bool> {
        self.steps[index].stage = match &self.steps[index].stage {
            Stage::Waiting => {
                let may_run =
                    step.depends_on.is_none_or(|ahead| matches!(self.steps[ahead].stage, Stage::Done));
                let lacks_receives = !self.has_posted_receives && step.awaits_a_peer();
                if !may_run || lacks_receives || !poller.poll(&mut self.steps[index].incoming)? {
                    return Ok(false);
                }
                Stage::OnGpu(commands.post(step, &self.addresses(step, &self.steps[index].incoming)))
            }
            Stage::OnGpu(ticket) if commands.has_completed(ticket) => {
                self.send_targets(step)?;
                Stage::Done
            }
            Stage::OnGpu(_) | Stage::Done => return Ok(false),
        };
        Ok(true)
    }

    fn send_targets(&mut self, step: &Step) -> Result<()> {
        for target in &step.targets {
            if let Location::PeerInbox { peer, channel } = target.location {
                self.outgoing.push(self.channels[channel].endpoint(Direction::Send, peer).start_word(0)?);
            } else if let Some(staged) = StagedMessage::at(target.location, self.channels) {
                staged.start(Direction::Send, &mut self.outgoing, self.counters)?;
            }
        }
        Ok(())
    }

    /// The step's operands, as the kernel addresses them. Its `incoming` messages are complete.
    fn addresses(&self, step: &Step, incoming: &[HostMessage]) -> SmallVec<[u64; 17]> {
        let topology = raw::topology(&self.channels[0].comm);
        let lane_of = |rank| {
            let peer = topology.local_index(rank).expect("only ranks of this node have inboxes");
            self.resources.arenas[peer] + (self.index * LANE_BYTES) as u64
        };
        let mut cts_messages = incoming.iter();
        let address = |location| match location {
            Location::Input(offset) => self.call.send + offset as u64,
            Location::Output(offset) => self.call.recv + offset as u64,
            Location::Scratch(offset) | Location::Inbox { offset, .. } => {
                lane_of(topology.rank()) + offset as u64
            }
            Location::PeerInbox { peer, .. } => {
                lane_of(peer) + cts_messages.next().expect("each has one").word()
            }
            Location::Staging { .. } => {
                StagedMessage::at(location, self.channels).expect("it is staged").address()
            }
        };
        step.operands().map(|operand| operand.location).map(address).collect()
    }
}

/// A message from or to another node.
struct StagedMessage<'a> {
    channel: &'a Channel,
    peer: usize,
    offset: usize,
    bytes: usize,
}

impl<'a> StagedMessage<'a> {
    fn at(location: Location, channels: &'a [Channel]) -> Option<Self> {
        let Location::Staging { peer, channel, offset, bytes } = location else { return None };
        Some(Self { channel: &channels[channel], peer, offset, bytes })
    }

    /// Its address in device memory, if it goes by GPUDirect RDMA. Both ends decide alike.
    fn gdr_address(&self) -> Option<u64> {
        let gdr_buffer = self.channel.gdr_buffer.as_ref()?;
        (self.bytes >= GDR_PART_BYTES && gdr_buffer.serves(self.peer))
            .then(|| gdr_buffer.address(self.offset))
    }

    /// Its address for the kernel.
    fn address(&self) -> u64 {
        self.gdr_address().unwrap_or_else(|| self.channel.host.address(self.offset))
    }

    /// Starts to send or to receive it, and adds the requests to `messages`.
    fn start(
        &self,
        direction: Direction,
        messages: &mut Vec<HostMessage>,
        counters: &Counters,
    ) -> Result<()> {
        let mut start = |data: *mut u8, bytes| {
            // SAFETY: the program gives each message of a round, and each receive of the next, its own part of the
            // staging buffer. A round ends only when all its messages are complete.
            unsafe { self.channel.endpoint(direction, self.peer).start_borrowed(data, bytes) }
                .map(|message| messages.push(message))
        };
        if let Some(address) = self.gdr_address() {
            let mut parts = (address..address + padded(self.bytes) as u64).step_by(GDR_PART_BYTES);
            return parts.try_for_each(|part| start(part as *mut u8, GDR_PART_BYTES));
        }
        match direction {
            Direction::Send => counters.count_traffic(self.bytes, 0),
            Direction::Receive => counters.count_traffic(0, self.bytes),
        }
        start(self.channel.host.at(self.offset), self.bytes)
    }
}
