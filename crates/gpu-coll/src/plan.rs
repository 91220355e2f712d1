//! The choice of a protocol, and of blocks, rounds and chunks. It is a pure function, equal on every rank.

use crate::call::{Kind, Signature};
use crate::layout::{LL_BYTES, STAGED_BYTES, STEP_BYTES};

/// The protocols. Each has a file in `kernels/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    /// Low latency: one step, with the flag inside the data.
    LL,
    /// Pipelined through slots in the receivers' memory: one-shot, or two-shot if the call is split.
    Simple,
    /// Forwarded from neighbour to neighbour.
    Ring,
    /// Straight between registered buffers.
    Direct,
}

impl Protocol {
    pub(crate) const ALL: [Self; 4] = [Self::LL, Self::Simple, Self::Ring, Self::Direct];
}

/// Chunks begin at multiples of what a group of threads loads at once.
pub(crate) const ROW: usize = 512;

/// LL is used up to this many bytes from all ranks together.
const LL_MAX_BYTES: usize = 256 << 10;
/// An LL call gets a block for each this many of those bytes.
const LL_BYTES_PER_BLOCK: usize = 4 << 10;
/// Up to this many bytes from all ranks together, one shot is faster than two.
const ONE_SHOT_BYTES: usize = 1 << 20;
/// Between two ranks a second shot saves nothing on the link, so it pays later.
const ONE_SHOT_PAIR_BYTES: usize = 4 << 20;
/// With a root, only that one rank moves so many bytes.
const ONE_SHOT_ROOTED_BYTES: usize = 4 << 20;
/// Otherwise a call gets a block for each this many bytes.
const BYTES_PER_BLOCK: usize = 8 << 10;
/// The most that a block receives in a step, so that the slots stay in the cache. Two ranks, and one-shot calls
/// with a root, use few enough slots to fill them.
const CACHED_STEP: usize = 128 << 10;

/// The launch parameters on which the ranks that share device memory have agreed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LaunchConfig {
    pub size: usize,
    /// The most blocks in a launch.
    pub blocks: usize,
    /// Whether only neighbours share memory.
    pub ring: bool,
    /// Whether processes are time-sliced on a GPU, which makes each step cost a context switch.
    pub yields: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    pub protocol: Protocol,
    /// Whether the call is two-shot: each rank but a root reduces or receives one piece of the buffer, and then
    /// sends it to those that need it.
    pub split: bool,
    /// The rank of the first piece. In a split call with a root it is the rank after the root, whose own piece is then the
    /// last, and empty. The root's link already carries the whole buffer, and a piece would add to that.
    pub first_owner: usize,
    /// Bytes that go from one rank to one other.
    pub piece: usize,
    pub blocks: usize,
    pub rounds: usize,
    /// What one block moves of each piece in a round.
    pub chunk: usize,
}

impl LaunchConfig {
    /// Bytes in a slot. The kernels' steps say what each slot holds.
    pub(crate) fn slot(&self) -> usize {
        let slots = if self.ring { 2 * self.size + 1 } else { self.size + 1 };
        STEP_BYTES / slots / ROW * ROW
    }

    /// Whether a call is large enough to gain from registered buffers, and can use them.
    pub(crate) fn may_be_direct(&self, signature: &Signature) -> bool {
        !self.ring && !signature.kind.has_root() && signature.piece() * self.size > LL_MAX_BYTES
    }

    pub(crate) fn plan(&self, signature: &Signature, direct: bool) -> Plan {
        let (size, bytes) = (self.size, signature.piece());
        let most_ll = LL_BYTES / size / 16 * 16;
        if !self.ring && !self.yields && bytes * size <= LL_MAX_BYTES && bytes <= most_ll * self.blocks {
            let chunk =
                bytes.div_ceil(self.blocks).max(LL_BYTES_PER_BLOCK / size).next_multiple_of(16).min(most_ll);
            let blocks = bytes.div_ceil(chunk);
            let protocol = Protocol::LL;
            return Plan { protocol, split: false, first_owner: 0, piece: bytes, blocks, rounds: 1, chunk };
        }
        // A second shot saves traffic and costs a step.
        let one_shot = match size {
            _ if self.yields => self.blocks * self.slot(),
            2 => ONE_SHOT_PAIR_BYTES / size,
            _ if signature.kind.has_root() => ONE_SHOT_ROOTED_BYTES / size,
            _ => ONE_SHOT_BYTES / size,
        };
        let split = match signature.kind {
            Kind::AllReduce => direct || bytes > one_shot,
            Kind::Reduce | Kind::Broadcast => size > 2 && bytes > one_shot && !self.ring,
            _ => false,
        };
        let (first_owner, owners) = if split && signature.kind.has_root() {
            ((signature.root + 1) % size, size - 1)
        } else {
            (0, size)
        };
        let piece = if split { bytes.div_ceil(owners).next_multiple_of(ROW) } else { bytes };
        let (protocol, largest) = if direct {
            (Protocol::Direct, 1 << 20)
        } else if self.ring {
            (Protocol::Ring, self.slot())
        } else if self.yields || size == 2 || (signature.kind.has_root() && !split) {
            (Protocol::Simple, self.slot())
        } else {
            (Protocol::Simple, self.slot().min(CACHED_STEP / size / ROW * ROW))
        };
        let blocks = (piece * size).div_ceil(BYTES_PER_BLOCK).min(self.blocks);
        let rounds = piece.div_ceil(blocks * largest);
        let chunk = piece.div_ceil(blocks * rounds).next_multiple_of(ROW);
        Plan { protocol, split, first_owner, piece, blocks, rounds, chunk }
    }
}

impl Plan {
    /// How often a block waits for its peers.
    pub(crate) fn waits(&self, size: usize) -> usize {
        match self.protocol {
            Protocol::Ring => self.rounds * (size - 1) * (1 + usize::from(self.split)),
            Protocol::Direct => 2,
            Protocol::LL | Protocol::Simple => self.rounds + usize::from(self.split),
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
    use allfold_core::{DataType, ReduceOp};
    use proptest::prelude::*;

    use super::*;
    use crate::layout::MAX_RANKS;

    #[test]
    fn the_root_of_a_split_call_has_no_piece() {
        for size in 3..=MAX_RANKS {
            let config = LaunchConfig { size, blocks: 32, ring: false, yields: false };
            for (kind, root) in [(Kind::Reduce, 1), (Kind::Broadcast, size - 1)] {
                let count = 10_000_001;
                let signature = Signature { kind, count, data_type: DataType::U8, op: ReduceOp::Sum, root };
                let plan = config.plan(&signature, false);
                let roots_piece = (root + size - plan.first_owner) % size;
                assert!(plan.split && roots_piece * plan.piece >= count, "{plan:?}");
            }
        }
    }

    proptest! {
        #[test]
        fn a_plan_covers_the_data_and_fits_the_memory(
            kind in proptest::sample::select(&Kind::ALL[..]), size in 2..=MAX_RANKS, blocks in 1..=32usize,
            count in (0..36u32).prop_flat_map(|bits| 1..=2usize.pow(bits)), ring: bool, yields: bool, direct: bool,
        ) {
            let config = LaunchConfig { size, blocks, ring, yields };
            let signature = Signature { kind, count, data_type: DataType::U8, op: ReduceOp::Sum, root: 0 };
            let plan = config.plan(&signature, direct && config.may_be_direct(&signature));
            prop_assert!(plan.piece >= count || plan.split && plan.piece * size >= count);
            prop_assert!(plan.blocks * plan.rounds * plan.chunk >= plan.piece);
            prop_assert!((1..=blocks).contains(&plan.blocks) && plan.chunk.is_multiple_of(16));
            match plan.protocol {
                Protocol::LL => prop_assert!(plan.chunk * size <= LL_BYTES && !yields),
                Protocol::Simple | Protocol::Ring => prop_assert!(plan.chunk <= config.slot()),
                Protocol::Direct => prop_assert_eq!(plan.split, kind == Kind::AllReduce),
            }
        }
    }
}
