//! One rank's part in an operation, as data. Offsets and counts are in elements, of any type.

use crate::Lane;

/// The memory that a schedule works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// What the caller sends.
    Input,
    /// What the caller receives.
    Output,
    /// The engine's own, for elements.
    Scratch,
    /// The engine's own, for unfinished reductions, which may be wider than elements.
    Partials,
}

/// The start of a run of elements.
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
    /// Straight out of a channel on [`Lane::Up`].
    Peer {
        /// The sender.
        rank: usize,
        /// Whether it sends from [`Buffer::Partials`].
        partial: bool,
    },
}

/// What a step does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are named for what they are")]
pub enum Action {
    /// Sends the same elements to each of some ranks.
    Send { from: Place, to: Vec<usize>, lane: Lane },
    /// Receives from one rank.
    Receive { from: usize, to: Place, lane: Lane },
    /// Copies within this rank. The two runs are the same or disjoint.
    Copy { from: Place, to: Place },
    /// Combines in the fixed order. Unless `to` is in [`Buffer::Partials`], the result is finished.
    Reduce { operands: Vec<Operand>, to: Place },
}

/// An action on a run of elements, carried out piece by piece as data and room appear.
///
/// Even with a count of 0, one message passes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// What it does.
    pub action: Action,
    /// To how many elements.
    pub count: usize,
    /// An earlier step of the round, with the same count, that this one must not overtake.
    pub behind: Option<usize>,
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
    /// How many more of its `count` elements a step may handle, given the progress of the step that
    /// it stays [behind](Step::behind). `None` means that it must wait.
    ///
    /// The executor and the schedule verifier both use this rule. A step of no elements waits until
    /// the other is complete, which is what makes a barrier's release follow every arrival.
    #[inline]
    pub fn allowance(self, count: usize, ahead: Option<Self>) -> Option<usize> {
        match ahead {
            Some(ahead) if !ahead.finished => Some(ahead.done - self.done).filter(|&elements| elements > 0),
            _ => Some(count - self.done),
        }
    }
}

/// Rounds of steps. A round's steps run together, and no two of them use one channel.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// In order. A rank begins one when it has finished the last, whatever the others are doing.
    pub rounds: Vec<Vec<Step>>,
    /// Elements in [`Buffer::Scratch`].
    pub scratch: usize,
    /// Elements in [`Buffer::Partials`].
    pub partials: usize,
}
