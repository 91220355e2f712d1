//! What every transport's messages have in common.

use bytemuck::{Pod, Zeroable};

/// Says which call a message belongs to. A receiver accepts data under one label only.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Label(pub [u64; 3]);

/// Two ranks have one channel on each lane in each direction. Lanes do not hold each other up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Lane {
    /// A collective's inputs and partial results.
    Up,
    /// A collective's results, which may overtake its later inputs.
    Down,
    /// Sends and receives.
    Pair,
}

pub(crate) const LANES: usize = 3;

/// Whether a transport may read a sender's bytes after the send has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lending {
    /// No: they are about to change.
    Never,
    /// If that is faster. The sender waits for them to go.
    IfFaster,
    /// Gladly: the sender has other work, and a receiver need not wait for it to come back.
    Gladly,
}

/// Where a receiver wants the rest of a stream, so that a transport can save a copy.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The next byte to fill.
    pub data: *mut u8,
    /// How many are still expected.
    pub len: usize,
}

impl Target {
    /// What is left after `len` bytes, if anything is.
    pub(crate) fn after(self, len: usize) -> Option<Self> {
        (len < self.len).then(|| Self { data: self.data.wrapping_add(len), len: self.len - len })
    }
}

/// What is at the head of a channel.
#[derive(Clone, Copy, Debug)]
pub enum Arrival {
    /// Nothing yet.
    Nothing,
    /// These bytes, which stay until they are consumed.
    Bytes(*const u8, usize),
    /// This many bytes, which are already in the [`Target`] and have been consumed.
    Placed(usize),
    /// A message under another label. It stays.
    Foreign(Label),
}
