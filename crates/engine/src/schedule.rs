//! A schedule: one rank's part in an operation, as plain data. Offsets and counts are in elements, whatever
//! their type.

use crate::{Operation, Signature, VirtualChannel};

/// The memory that a schedule works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// What the caller sends.
    Input,
    /// What the caller receives.
    Output,
    /// Scratch memory for elements.
    Scratch,
    /// Scratch memory for partial results of a reduction. They may be wider than elements: f32 for bf16, say.
    Partials,
}

/// A position in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Which memory.
    pub buffer: Buffer,
    /// Elements from its start.
    pub offset: usize,
}

impl Buffer {
    /// The place `offset` elements in.
    pub fn at(self, offset: usize) -> Place {
        Place { buffer: self, offset }
    }
}

impl Place {
    /// The place `count` elements further on.
    pub fn plus(self, count: usize) -> Self {
        self.buffer.at(self.offset + count)
    }
}

/// One input of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// In this rank's memory.
    Local(Place),
    /// A peer's message, which is reduced without being copied first.
    Peer {
        /// The sender.
        rank: usize,
        /// Whether it sends from [`Buffer::Partials`].
        partial: bool,
        /// [`VirtualChannel::Inputs`] or [`VirtualChannel::Multicast`].
        vchannel: VirtualChannel,
    },
}

/// What a step does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are named for what they are")]
pub enum Action {
    /// Sends the same elements to each of some ranks.
    Send { from: Place, to: Vec<usize>, vchannel: VirtualChannel },
    /// Receives from one rank.
    Receive { from: usize, to: Place, vchannel: VirtualChannel },
    /// Copies within this rank. The two ranges are identical or disjoint.
    Copy { from: Place, to: Place },
    /// Reduces the operands in the fixed order. Unless `to` is in [`Buffer::Partials`], the result is also
    /// finalised: divided for an average, and rounded to the element type.
    Reduce { operands: Vec<Operand>, to: Place },
}

/// An action on a range of elements. It is carried out piece by piece, as data and buffer space become
/// available.
///
/// A send or receive of 0 elements still passes one message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// What it does.
    pub action: Action,
    /// To how many elements.
    pub count: usize,
    /// An earlier step of the same round, with the same count. This step handles each element only after that
    /// one has.
    pub depends_on: Option<usize>,
}

/// How far a step has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Elements that it has handled.
    pub done: usize,
    /// Whether it is complete. For a step of no elements, only this shows that its message has passed.
    pub finished: bool,
}

impl Progress {
    /// How many more of its `count` elements a step may handle, given the progress of the step that it
    /// [depends on](Step::depends_on). `None` means that it must wait.
    ///
    /// The executor and the schedule verifier both use this rule. A step of no elements waits until the other
    /// is complete, which is what makes a barrier's release follow every arrival.
    #[inline]
    pub fn allowance(self, count: usize, ahead: Option<Self>) -> Option<usize> {
        match ahead {
            Some(ahead) if !ahead.finished => Some(ahead.done - self.done).filter(|&elements| elements > 0),
            _ => Some(count - self.done),
        }
    }
}

/// Rounds of steps. The steps of a round run concurrently, and no two of them use the same channel.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// In order. A rank begins one when it has finished the last, whatever the others are doing.
    pub rounds: Vec<Vec<Step>>,
    /// Elements in [`Buffer::Scratch`].
    pub scratch: usize,
    /// Elements in [`Buffer::Partials`].
    pub partials: usize,
}

impl Schedule {
    /// The one step of a send or a receive.
    pub fn point_to_point(&Signature { operation, count, root: peer, .. }: &Signature) -> Self {
        let vchannel = VirtualChannel::P2p;
        let action = match operation {
            Operation::Send => Action::Send { from: Buffer::Input.at(0), to: vec![peer], vchannel },
            _ => Action::Receive { from: peer, to: Buffer::Output.at(0), vchannel },
        };
        Self { rounds: vec![vec![Step { action, count, depends_on: None }]], ..Self::default() }
    }
}
