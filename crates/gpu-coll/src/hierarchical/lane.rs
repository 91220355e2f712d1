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

use allfold_coll::raw::{self, RecordedCall};
use allfold_core::Result;
use allfold_gpu_runtime::{Direction, HostMessage, Poller};
use smallvec::SmallVec;

use super::ActiveCall;
use super::binder::padded;
use super::commands::{Commands, Ticket};
use super::program::{Location, Operand, Program, Step};
use super::resources::{CHANNELS, Channel, GDR_PART_BYTES, LANE_BYTES, Resources};
use crate::layout::COMMAND_ADDRESSES;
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
    call: ActiveCall,
    program: Rc<Program>,
    index: usize,
    round: usize,
    /// Empty between rounds.
    steps: Vec<ActiveStep>,
    /// For each step of the next round: its receives from other nodes. Empty until they have been posted.
    posted_ahead: Vec<Vec<HostMessage>>,
    outgoing: Vec<HostMessage>,
}

impl<'a> Lane<'a> {
    pub(super) fn new(
        resources: &'a Resources,
        counters: &'a Counters,
        call: ActiveCall,
        program: Rc<Program>,
        index: usize,
    ) -> Self {
        let channels = &resources.channels[index * CHANNELS..][..CHANNELS];
        Self {
            resources,
            channels,
            counters,
            call,
            program,
            index,
            round: 0,
            steps: Vec::new(),
            posted_ahead: Vec::new(),
            outgoing: Vec::new(),
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.round == self.program.len()
    }

    /// Whether the GPU has been given all of the lane's work.
    pub(super) fn has_commanded_all(&self) -> bool {
        let [round, later @ ..] = &self.program[self.round..] else { return true };
        let is_commanded = |(index, step): (usize, &Step)| {
            !step.uses_gpu()
                || self.steps.get(index).is_some_and(|active| !matches!(active.stage, Stage::Waiting))
        };
        !later.iter().flatten().any(Step::uses_gpu) && round.iter().enumerate().all(is_commanded)
    }

    /// Begins a round if the last has ended, and queues commands for the steps that are ready. Returns whether it has
    /// made progress.
    pub(super) fn command_gpu(&mut self, commands: &mut Commands<'_>, poller: &mut Poller) -> Result<bool> {
        let program = self.program.clone();
        let [round, later @ ..] = &program[self.round..] else { return Ok(false) };
        let mut moved = self.steps.is_empty();
        if self.steps.is_empty() {
            self.steps
                .resize_with(round.len(), || ActiveStep { stage: Stage::Waiting, incoming: Vec::new() });
            self.post_receives(round)?;
            self.post_network_receives(later.first().map_or(&[], Vec::as_slice))?;
        }
        for (index, step) in round.iter().enumerate() {
            moved |= self.command_if_ready(index, step, commands, poller)?;
        }
        Ok(moved)
    }

    /// Sends the messages of the steps that the GPU has completed, and ends the round if that is all. It follows
    /// [`command_gpu`](Self::command_gpu). Returns whether it has made progress.
    pub(super) fn send_completed_steps(
        &mut self,
        commands: &Commands<'_>,
        poller: &mut Poller,
    ) -> Result<bool> {
        let program = self.program.clone();
        let Some(round) = program.get(self.round) else { return Ok(false) };
        let mut moved = false;
        for (index, step) in round.iter().enumerate() {
            if matches!(&self.steps[index].stage, Stage::OnGpu(ticket) if commands.has_completed(ticket)) {
                self.notify_peers(step)?;
            }
        }
        for (index, step) in round.iter().enumerate() {
            if matches!(&self.steps[index].stage, Stage::OnGpu(ticket) if commands.has_completed(ticket)) {
                self.send_to_other_nodes(step)?;
                (self.steps[index].stage, moved) = (Stage::Done, true);
            }
        }
        if poller.poll(&mut self.outgoing)? && self.steps.iter().all(|step| matches!(step.stage, Stage::Done))
        {
            self.steps.clear();
            self.outgoing.clear();
            self.round += 1;
            moved = true;
        }
        Ok(moved)
    }

    /// Posts every receive of the round. A peer's clear-to-send precedes its other notice, so the receives for
    /// those come first.
    fn post_receives(&mut self, round: &[Step]) -> Result<()> {
        let call = self.call.recorded;
        for (step, active) in round.iter().zip(&mut self.steps) {
            for target in &step.targets {
                if let Location::PeerInbox { peer, channel } = target.location {
                    active
                        .incoming
                        .push(self.channels[channel].endpoint(call, Direction::Receive, peer).start_word(0)?);
                }
            }
        }
        for (step, active) in round.iter().zip(&mut self.steps) {
            for source in &step.sources {
                if let Location::Inbox { peer, channel, offset } = source.location {
                    let channel = &self.channels[channel];
                    self.outgoing
                        .push(channel.endpoint(call, Direction::Send, peer).start_word(offset as u64)?);
                    active.incoming.push(channel.endpoint(call, Direction::Receive, peer).start_word(0)?);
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
                staged.start(self.call.recorded, Direction::Receive, receives)?;
            }
        }
        Ok(())
    }

    /// Hands the GPU a waiting step, once that has its messages and the step that it depends on is done.
    fn command_if_ready(
        &mut self,
        index: usize,
        step: &Step,
        commands: &mut Commands<'_>,
        poller: &mut Poller,
    ) -> Result<bool> {
        let is_done = |ahead: usize| matches!(self.steps[ahead].stage, Stage::Done);
        let may_run =
            matches!(self.steps[index].stage, Stage::Waiting) && step.depends_on.is_none_or(is_done);
        if !may_run || !poller.poll(&mut self.steps[index].incoming)? {
            return Ok(false);
        }
        self.counters.count_traffic(self.bytes_on_host(&step.targets), self.bytes_on_host(&step.sources));
        let ticket = commands.post(step, &self.addresses(step, &self.steps[index].incoming));
        self.steps[index].stage = Stage::OnGpu(ticket);
        Ok(true)
    }

    /// The bytes of those `operands` that are messages in host memory.
    fn bytes_on_host(&self, operands: &[Operand]) -> usize {
        let staged = operands.iter().filter_map(|operand| StagedMessage::at(operand.location, self.channels));
        staged.filter(|message| message.gdr_address().is_none()).map(|message| message.bytes).sum()
    }

    /// Tells the ranks of this node whose inboxes the step has written.
    fn notify_peers(&mut self, step: &Step) -> Result<()> {
        for target in &step.targets {
            if let Location::PeerInbox { peer, channel } = target.location {
                let endpoint = self.channels[channel].endpoint(self.call.recorded, Direction::Send, peer);
                self.outgoing.push(endpoint.start_word(0)?);
            }
        }
        Ok(())
    }

    fn send_to_other_nodes(&mut self, step: &Step) -> Result<()> {
        for staged in step.sends.iter().filter_map(|&location| StagedMessage::at(location, self.channels)) {
            staged.start(self.call.recorded, Direction::Send, &mut self.outgoing)?;
        }
        Ok(())
    }

    /// The step's operands, as the kernel addresses them. Its `incoming` messages are complete.
    fn addresses(&self, step: &Step, incoming: &[HostMessage]) -> SmallVec<[u64; COMMAND_ADDRESSES]> {
        let topology = raw::topology(&self.channels[0].comm);
        let lane_of = |rank| {
            let peer = topology.local_index(rank).expect("only ranks of this node have inboxes");
            self.resources.arenas[peer] + (self.index * LANE_BYTES) as u64
        };
        let mut cts_messages = incoming.iter();
        let address = |location| match location {
            Location::Input(offset) => self.call.announced.send + offset as u64,
            Location::Output(offset) => self.call.announced.recv + offset as u64,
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

    /// Its address in device memory, if it goes by GPUDirect RDMA. Both ends decide alike, and so do all
    /// the messages that share one copy of a multicast, since the buffer serves either every other node or none.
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
    fn start(&self, call: RecordedCall, direction: Direction, messages: &mut Vec<HostMessage>) -> Result<()> {
        let mut start = |data: *mut u8, bytes| {
            // SAFETY: the program gives each message of two successive rounds its own part of the staging buffer,
            // which only sends can share. A round ends only when all its messages are complete.
            unsafe { self.channel.endpoint(call, direction, self.peer).start_borrowed(data, bytes) }
                .map(|message| messages.push(message))
        };
        if let Some(address) = self.gdr_address() {
            let mut parts = (address..address + padded(self.bytes) as u64).step_by(GDR_PART_BYTES);
            return parts.try_for_each(|part| start(part as *mut u8, GDR_PART_BYTES));
        }
        start(self.channel.host.at(self.offset), self.bytes)
    }
}
