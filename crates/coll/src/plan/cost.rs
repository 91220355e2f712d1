//! The cost model, from which all ranks choose the same algorithm.
//!
//! It is a LogGP-style model: a step costs its link's latency, an overhead for each message, and a time for
//! each byte. The ranks of a node share its network link, and those of a socket, NUMA node or cache its link to
//! the others. The model ignores the gain from pipelining.

use allfold_engine::{Operation, Signature};

use super::builder::slice_length;
use super::recursive_halving::BinaryBlock;
use super::{Algorithm, Problem, Radix, RankLayout, direct, exchange, ring};

/// The costs of moving data between two ranks, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkModel {
    latency: f64,
    per_message: f64,
    per_byte: f64,
}

impl LinkModel {
    /// Shared memory, with a CPU for each rank.
    pub const MEMORY: Self = Self { latency: 0.15e-6, per_message: 0.04e-6, per_byte: 1.0 / 12e9 };
    /// Shared memory on an oversubscribed node, where a rank can reply only once it is scheduled.
    pub(crate) const OVERSUBSCRIBED: Self = Self { latency: 1.5e-6, ..Self::MEMORY };
    /// Between sockets, NUMA nodes and level 3 caches: what one core gets, and how many cores saturate the link
    /// that they share. These are estimates for a server with two sockets of several chiplets.
    pub(super) const BETWEEN_DOMAINS: [(Self, f64); 3] = [
        (Self { latency: 0.4e-6, per_message: 0.07e-6, per_byte: 1.0 / 6e9 }, 16.0),
        (Self { latency: 0.3e-6, per_message: 0.05e-6, per_byte: 1.0 / 8e9 }, 12.0),
        (Self { latency: 0.25e-6, per_message: 0.05e-6, per_byte: 1.0 / 8e9 }, 4.0),
    ];
    /// A network of 200 Gbit/s with RDMA.
    pub const RDMA: Self = Self { latency: 1.5e-6, per_message: 0.25e-6, per_byte: 1.0 / 24e9 };
    /// TCP, where the CPU does the work.
    pub const TCP: Self = Self { latency: 8e-6, per_message: 4e-6, per_byte: 1.0 / 2.5e9 };
}

/// Seconds for each byte of a reduction's operand, and for the overhead of a copy step.
const REDUCING: f64 = 1.0 / 100e9;
const COPY_STEP: f64 = 0.01e-6;
/// What a byte costs in the exchange buffers, relative to the rings. A message there costs a quarter, and a round
/// as much as so many more messages.
const EXCHANGE_SAVING: f64 = 0.75;
const EXCHANGE_MESSAGES: usize = 4;

/// The link that a level is limited by, and by how much the ranks that use it at once slow each other.
struct Level {
    link: LinkModel,
    sharers: f64,
    is_network: bool,
}

impl Level {
    /// The level whose groups have `joined` ranks, of which every `stride`-th communicates.
    fn new(layout: &RankLayout, joined: usize, stride: usize) -> Self {
        // Only the ranks whose groups span several nodes or domains use the link between them.
        let users = |most_ranks: usize| most_ranks.min(joined).div_ceil(stride) as f64;
        if joined > layout.aligned {
            return Self { link: layout.inter, sharers: users(layout.max_ppn), is_network: true };
        }
        let within = Self { link: layout.intra, sharers: 1.0, is_network: false };
        let crossed = layout.domain_levels.iter().filter(|level| joined > level.aligned);
        // A message to another socket also leaves its cache, and the slowest of the links sets the pace.
        crossed.rev().fold(within, |inner, level| {
            let sharers = f64::max(1.0, users(level.max_ranks) / level.saturating_cores);
            let inner_sharers = inner.sharers * inner.link.per_byte / level.link.per_byte;
            Self { link: level.link, sharers: sharers.max(inner_sharers), is_network: false }
        })
    }

    /// One step in which a rank moves `bytes` in all, in so many messages.
    fn step(&self, messages: usize, bytes: f64) -> f64 {
        self.link.latency
            + messages as f64 * self.link.per_message
            + self.sharers * bytes * self.link.per_byte
    }
}

/// Sums `cost(level, span, branches)` over the levels of a tree; the last is the top.
fn over_tree(layout: &RankLayout, radix: Radix, cost: impl Fn(&Level, usize, usize, bool) -> f64) -> f64 {
    let (mut span, mut total) = (1, 0.0);
    for radix in layout.tree_levels(radix) {
        // Only one leader in each subtree of the next level receives.
        total += cost(&Level::new(layout, span * radix, span * radix), span, radix - 1, false);
        span *= radix;
    }
    total + cost(&Level::new(layout, layout.size(), span), span, layout.size().div_ceil(span) - 1, true)
}

/// The time of one phase of recursive halving or doubling. The vector has `bytes` at the first level, and
/// `grown` bytes after it, since partial results may be wider.
fn halving(layout: &RankLayout, radix: Radix, bytes: f64, grown: f64, slices: f64) -> f64 {
    let (binary_blocks, mut later) = (BinaryBlock::all(layout, radix), 0.0);
    for (index, block) in binary_blocks.iter().enumerate().rev() {
        let (mut span, mut lower, mut top) = (1, 0.0, 0.0);
        for &radix in &block.radices {
            let moved = if span == 1 { bytes } else { grown } / (span * radix) as f64 * (radix - 1) as f64;
            lower += top;
            top = slices * Level::new(layout, span * radix, 1).step(radix - 1, moved / slices);
            span *= radix;
        }
        later = f64::max(lower, later) + top;
        if let Some(earlier) = index.checked_sub(1).map(|earlier| &binary_blocks[earlier]) {
            let level = Level {
                sharers: block.size().min(layout.max_ppn) as f64,
                ..Level::new(layout, layout.size(), 1)
            };
            let level = if layout.node_count() == 1 { Level { sharers: 1.0, ..level } } else { level };
            later += slices
                * level.step(earlier.size().div_ceil(block.size()), grown / block.size() as f64 / slices);
        }
    }
    later
}

fn broadcast(layout: &RankLayout, radix: Radix, bytes: f64) -> f64 {
    let hops = |count: usize, radix: usize, link: LinkModel| {
        let (mut reached, mut width, mut hops) = (1, 1, 0.0);
        while reached < count {
            (width, hops) = (width * radix, hops + 1.0);
            reached += width;
        }
        // Each hop delays the pipeline by one piece.
        hops * (link.latency
            + radix.min(count - 1) as f64 * link.per_message
            + bytes.min(65536.0) * link.per_byte)
    };
    let copies = radix.inter.min(layout.node_count() - 1) as f64;
    hops(layout.node_count(), radix.inter, layout.inter)
        + hops(layout.max_ppn, radix.intra, layout.intra)
        + bytes * f64::max(copies * layout.inter.per_byte, layout.intra.per_byte)
}

/// Elements in the longest vector that `problem` has on any rank.
fn length(layout: &RankLayout, problem: &Problem<'_>) -> usize {
    match problem.signature.operation {
        Operation::AllReduce | Operation::Reduce | Operation::Broadcast | Operation::Barrier => {
            problem.signature.count
        }
        Operation::AllGather | Operation::AllGatherV => problem.blocks[1].spanning(0..layout.size()).len(),
        Operation::ReduceScatterV => problem.blocks[0].spanning(0..layout.size()).len(),
        _ => problem.signature.count * layout.size(),
    }
}

/// The modelled time of solving `problem` by one of its [`candidates`].
pub fn seconds(layout: &RankLayout, problem: &Problem<'_>, algorithm: Algorithm) -> f64 {
    use Algorithm::{Bruck, Direct, Halving, OneShot, Ring, Tree, TwoShot};
    use Operation as Op;
    let (operation, data_type) = (problem.signature.operation, problem.signature.data_type);
    let (size, count, ranks) = (layout.size(), length(layout, problem), layout.size() as f64);
    let wide = if operation.reduces() { data_type.accumulator() } else { data_type }.size();
    let (bytes, grown) = ((count * data_type.size()) as f64, (count * wide) as f64);
    let slices = count.div_ceil(slice_length(size, wide)).max(1) as f64;
    let (everyone, one_each) = (Level::new(layout, size, 1), Level::new(layout, size, size));
    let up = |level: &Level, span, branches: usize| {
        let moved = branches as f64 * if span == 1 { bytes } else { grown };
        level.step(branches, moved) + moved * REDUCING
    };
    let down = |level: &Level, branches| {
        level.step(branches, if level.is_network { branches as f64 } else { 1.0 } * bytes)
    };
    let collect = |level: &Level, span, branches| {
        level.step(branches, bytes.min(bytes / ranks * (span * branches) as f64))
    };
    let halving_phase =
        |radix| halving(layout, radix, bytes, grown, slices) + bytes * (1.0 - 1.0 / ranks) * REDUCING;
    let doubling_phase = |radix| halving(layout, radix, bytes, bytes, slices);
    let exchanged = |moved: f64| everyone.step(size / 4 + EXCHANGE_MESSAGES, moved * EXCHANGE_SAVING);
    match (operation, algorithm) {
        (Op::AllReduce, OneShot) => exchanged(bytes * (ranks - 1.0)),
        (_, OneShot) => exchanged(bytes * (1.0 - 1.0 / ranks)),
        (_, TwoShot) => 2.0 * exchanged(bytes * (1.0 - 1.0 / ranks)),
        (Op::Broadcast, Tree(radix)) => broadcast(layout, radix, bytes),
        (Op::Broadcast, _) => broadcast(layout, Radix { intra: size, inter: 1 }, bytes),
        (Op::Reduce, Tree(radix)) => {
            over_tree(layout, radix, |level, span, branches, _| up(level, span, branches))
        }
        (Op::Gather | Op::Scatter, Tree(radix)) => {
            over_tree(layout, radix, |level, span, branches, _| collect(level, span, branches))
                + bytes * layout.intra.per_byte
        }
        (Op::AllGather | Op::AllGatherV, Tree(radix)) => {
            over_tree(layout, radix, |level, span, branches, top| {
                collect(level, span, branches) + if top { COPY_STEP } else { down(level, branches) }
            })
        }
        (_, Tree(radix)) => over_tree(layout, radix, |level, span, branches, top| {
            up(level, span, branches) + if top { COPY_STEP } else { down(level, branches) }
        }),
        (Op::AllReduce, Halving(radix)) => {
            let whole = BinaryBlock::all(layout, radix)[0].radices.len() == 1;
            let slices = if whole { 1.0 } else { slices };
            halving(layout, radix, bytes, grown, slices)
                + halving(layout, radix, bytes, bytes, slices)
                + bytes * (1.0 - 1.0 / ranks) * REDUCING
        }
        // The root gathers while the others reduce, which hides half of that.
        (Op::Reduce, Direct) => {
            everyone.step(size - 1, bytes) + one_each.step(size - 1, bytes / 2.0) + bytes * REDUCING
        }
        (Op::Reduce, Halving(radix)) => halving_phase(radix) + doubling_phase(radix),
        (Op::AllGather | Op::AllGatherV, Halving(radix)) => {
            everyone.step(2, bytes / ranks) + doubling_phase(radix)
        }
        (_, Halving(radix)) => halving_phase(radix) + everyone.step(2, bytes / ranks),
        (Op::AllReduce, Ring) => {
            let rounds = (2 * (size - 1) * count.div_ceil(ring::PIECE * size).max(1)) as f64;
            rounds * one_each.step(1, 0.0)
                + (bytes + grown) * (1.0 - 1.0 / ranks) * (one_each.link.per_byte + REDUCING / 2.0)
        }
        (_, Ring) => {
            ranks * one_each.step(1, grown.min(65536.0)) + grown * (one_each.link.per_byte + REDUCING)
        }
        (_, Bruck) => {
            let hops = f64::from(size.next_power_of_two().ilog2());
            hops * (everyone.step(1, bytes / 2.0) + bytes * layout.intra.per_byte) + 3.0 * ranks * COPY_STEP
        }
        (Op::Gather | Op::Scatter, Direct) => one_each.step(size - 1, bytes),
        (_, Direct) => everyone.step(size - 1, bytes * (1.0 - 1.0 / ranks)),
    }
}

/// The algorithms that can solve `problem`.
pub fn candidates(layout: &RankLayout, problem: &Problem<'_>) -> Vec<Algorithm> {
    use Algorithm::{Bruck, Direct, Halving, OneShot, Ring, Tree, TwoShot};
    use Operation as Op;
    // Once a radix covers all ranks in one level, any larger one gives the same schedule.
    let up_to = |limit: usize, radices: &'static [usize]| {
        &radices[..radices.len().min(1 + radices.partition_point(|&radix| radix < limit))]
    };
    let intra_radices = up_to(layout.aligned.min(layout.size()), &[4, 8, 16, 4096]);
    let inter_radices = up_to(if layout.node_count() > 1 { layout.size() } else { 0 }, &[2, 4, 8, 16]);
    let radices = || {
        intra_radices.iter().flat_map(|&intra| inter_radices.iter().map(move |&inter| Radix { intra, inter }))
    };
    // With no elements, recursive halving sends nothing. A tree still synchronises the ranks and compares
    // their calls.
    let halvings = || radices().filter(|_| length(layout, problem) > 0).map(Halving);
    let trees = radices().map(Tree);
    let Signature { operation, data_type, .. } = problem.signature;
    let mut candidates: Vec<Algorithm> = match operation {
        Op::Barrier => trees.collect(),
        Op::AllReduce | Op::Reduce => {
            let is_on_a_full_node = layout.node_count() == 1 && layout.size() >= direct::MIN_REDUCE_RANKS;
            let may_be_direct = operation == Op::Reduce && is_on_a_full_node && length(layout, problem) > 0;
            let others = [may_be_direct.then_some(Direct), layout.any_order.then_some(Ring)];
            trees.chain(halvings()).chain(others.into_iter().flatten()).collect()
        }
        Op::Broadcast => trees.chain([Ring]).collect(),
        Op::AllGather | Op::AllGatherV | Op::ReduceScatter | Op::ReduceScatterV => {
            [Direct].into_iter().chain(trees).chain(halvings()).collect()
        }
        Op::Gather | Op::Scatter => [Direct].into_iter().chain(trees).collect(),
        Op::AllToAll => vec![Direct, Bruck],
        Op::Send | Op::Receive | Op::AllToAllV | Op::GatherV | Op::ScatterV => vec![Direct],
    };
    if exchange::suits(layout, operation, length(layout, problem) * data_type.size()) {
        candidates.push(OneShot);
        candidates.extend((operation == Op::AllReduce).then_some(TwoShot));
    }
    candidates
}

/// The candidate that the model says is fastest.
pub fn choose(layout: &RankLayout, problem: &Problem<'_>) -> Algorithm {
    match &candidates(layout, problem)[..] {
        [only] => *only,
        several => {
            let costed = several.iter().map(|&algorithm| (seconds(layout, problem, algorithm), algorithm));
            costed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("every operation has a candidate").1
        }
    }
}
