//! How a collective is cut into blocks, rounds and chunks: a pure function, equal on every rank.

use crate::call::{Kind, Signature};
use crate::layout::{INBOX_BYTES, STAGED_BYTES, STEP_BYTES};

/// The ways in which `kernels/collective.cu` moves data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    /// One shot, with the flag in the data.
    Lines,
    /// Pipelined through slots in the receivers' memory: one shot, or two if the call is split.
    Slots,
    /// Forwarded from neighbour to neighbour.
    Ring,
    /// Straight between registered buffers.
    Direct,
}

impl Protocol {
    pub(crate) const ALL: [Self; 4] = [Self::Lines, Self::Slots, Self::Ring, Self::Direct];
}

/// Chunks begin at multiples of what a team of threads loads at once.
pub(crate) const ROW: usize = 512;

/// Up to this many bytes from all ranks together, the flag travels in the data.
const LINES_BYTES: usize = 256 << 10;
/// With the flag in the data, a call gets a block for each this many of those bytes.
const LINES_PER_BLOCK: usize = 4 << 10;
/// Up to this many bytes from all ranks together, one shot is faster than two.
const ONE_SHOT_BYTES: usize = 1 << 20;
/// Between two ranks a second shot saves nothing on the link, so it pays later.
const ONE_SHOT_PAIR_BYTES: usize = 4 << 20;
/// Otherwise a call gets a block for each this many bytes.
const BYTES_PER_BLOCK: usize = 8 << 10;
/// The most that a block takes in at a step, so that the slots stay in the cache.
const CACHED_STEP: usize = 128 << 10;

/// What the ranks that share device memory have agreed on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub size: usize,
    /// The most blocks in a launch.
    pub blocks: usize,
    /// Whether only neighbours share memory.
    pub ring: bool,
    /// Whether processes take turns on a GPU, which makes each step cost a context switch.
    pub gives_way: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    pub protocol: Protocol,
    /// Whether each rank takes a piece of the one buffer, and then passes its result on.
    pub split: bool,
    /// Bytes that go from one rank to one other.
    pub piece: usize,
    pub blocks: usize,
    pub rounds: usize,
    /// What one block moves of each piece in a round.
    pub chunk: usize,
}

impl Shape {
    /// Bytes in a slot. The kernels' steps say what each slot holds.
    pub(crate) fn slot(&self) -> usize {
        let slots = if self.ring { 2 * self.size + 1 } else { self.size + 1 };
        STEP_BYTES / slots / ROW * ROW
    }

    /// Whether a call is large enough to gain from registered buffers, and can use them.
    pub(crate) fn may_be_direct(&self, signature: &Signature) -> bool {
        !self.ring && !signature.kind.has_root() && signature.piece() * self.size > LINES_BYTES
    }

    pub(crate) fn plan(&self, signature: &Signature, direct: bool) -> Plan {
        let (size, bytes) = (self.size, signature.piece());
        let inbox = INBOX_BYTES / size / 16 * 16;
        if !self.ring && !self.gives_way && bytes * size <= LINES_BYTES && bytes <= inbox * self.blocks {
            let chunk =
                bytes.div_ceil(self.blocks).max(LINES_PER_BLOCK / size).next_multiple_of(16).min(inbox);
            let blocks = bytes.div_ceil(chunk);
            return Plan { protocol: Protocol::Lines, split: false, piece: bytes, blocks, rounds: 1, chunk };
        }
        // A second shot saves traffic and costs a step.
        let one_shot = match size {
            _ if self.gives_way => self.blocks * self.slot(),
            2 => ONE_SHOT_PAIR_BYTES / size,
            _ => ONE_SHOT_BYTES / size,
        };
        let split = match signature.kind {
            Kind::AllReduce => direct || bytes > one_shot,
            Kind::Reduce | Kind::Broadcast => size > 2 && bytes > one_shot && !self.ring,
            _ => false,
        };
        let piece = if split { bytes.div_ceil(size).next_multiple_of(ROW) } else { bytes };
        let (protocol, largest) = match () {
            () if direct => (Protocol::Direct, 1 << 20),
            () if self.ring => (Protocol::Ring, self.slot()),
            () if self.gives_way => (Protocol::Slots, self.slot()),
            () => (Protocol::Slots, self.slot().min(CACHED_STEP / size / ROW * ROW)),
        };
        let blocks = (piece * size).div_ceil(BYTES_PER_BLOCK).min(self.blocks);
        let rounds = piece.div_ceil(blocks * largest);
        let chunk = piece.div_ceil(blocks * rounds).next_multiple_of(ROW);
        Plan { protocol, split, piece, blocks, rounds, chunk }
    }
}

impl Plan {
    /// How often a block waits for its peers.
    pub(crate) fn waits(&self, size: usize) -> usize {
        match self.protocol {
            Protocol::Ring => self.rounds * (size - 1) * (1 + usize::from(self.split)),
            Protocol::Direct => 2,
            Protocol::Lines | Protocol::Slots => self.rounds + usize::from(self.split),
        }
    }
}

/// What a round through host memory moves of each piece.
pub(crate) fn staged_chunk(kind: Kind, size: usize) -> usize {
    let pieces = if kind.scatters() || kind.gathers() { size } else { 1 };
    STAGED_BYTES / pieces / 16 * 16
}

#[cfg(test)]
mod tests {
    use allfold_base::{DataType, ReduceOp};
    use proptest::prelude::*;

    use super::*;
    use crate::layout::MAX_RANKS;

    proptest! {
        #[test]
        fn a_plan_covers_the_data_and_fits_the_memory(
            kind in proptest::sample::select(&Kind::ALL[..]), size in 2..=MAX_RANKS, blocks in 1..=32usize,
            count in (0..36u32).prop_flat_map(|bits| 1..=2usize.pow(bits)), ring: bool, gives_way: bool, direct: bool,
        ) {
            let shape = Shape { size, blocks, ring, gives_way };
            let signature = Signature { kind, count, data_type: DataType::U8, op: ReduceOp::Sum, root: 0 };
            let plan = shape.plan(&signature, direct && shape.may_be_direct(&signature));
            prop_assert!(plan.piece >= count || plan.split && plan.piece * size >= count);
            prop_assert!(plan.blocks * plan.rounds * plan.chunk >= plan.piece);
            prop_assert!((1..=blocks).contains(&plan.blocks) && plan.chunk.is_multiple_of(16));
            match plan.protocol {
                Protocol::Lines => prop_assert!(plan.chunk * size <= INBOX_BYTES && !gives_way),
                Protocol::Slots | Protocol::Ring => prop_assert!(plan.chunk <= shape.slot()),
                Protocol::Direct => prop_assert_eq!(plan.split, kind == Kind::AllReduce),
            }
        }
    }
}
