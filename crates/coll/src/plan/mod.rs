//! The planner. Schedules are pure functions of a call and of the placement of the ranks, and nothing here
//! communicates.
//!
//! `docs/algorithms.md` gives each algorithm's steps and bytes.

mod blocks;
mod broadcast;
mod bruck;
mod builder;
mod cost;
mod direct;
mod domains;
mod exchange;
mod pairwise;
mod rails;
mod rank_layout;
mod recursive_halving;
mod ring;
mod tree;

use allfold_engine::{Operation, Schedule, Signature};

pub use allfold_sys::Locality;
pub use blocks::Blocks;
use builder::ScheduleBuilder;
pub use cost::{LinkModel, candidates, choose, seconds};
pub use rank_layout::{Radix, RankLayout};

/// A way to carry out an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// Linear: every rank sends straight to those that need its data.
    Direct,
    /// A k-nomial tree. It takes the fewest steps.
    Tree(Radix),
    /// Recursive halving and doubling (Rabenseifner's algorithm). It moves the fewest bytes.
    Halving(Radix),
    /// A ring or a chain.
    Ring,
    /// Bruck's all-to-all, in log P steps.
    Bruck,
    /// One round through a node's exchange buffers.
    OneShot,
    /// An all-reduce in two such rounds, where each rank reduces a share.
    TwoShot,
}

/// A call, without its buffers.
#[derive(Clone, Copy, Debug)]
pub struct Problem<'a> {
    /// What the ranks agree on.
    pub signature: Signature,
    /// The ranks' blocks in the input, and in the output, of an operation that has blocks there.
    pub blocks: [Blocks<'a>; 2],
    /// Whether this rank's input is its output.
    pub in_place: bool,
}

impl Problem<'_> {
    /// The problem in which every block has the signature's count.
    pub fn even(signature: Signature, in_place: bool) -> Self {
        Self { signature, blocks: [Blocks::Even(signature.count); 2], in_place }
    }
}

/// The schedule of `rank` for `problem`. `algorithm` must be one of its [`candidates`].
pub fn schedule(layout: &RankLayout, rank: usize, problem: &Problem<'_>, algorithm: Algorithm) -> Schedule {
    use Algorithm::{Bruck, Direct, Halving, OneShot, Ring, Tree, TwoShot};
    use Operation as Op;
    let Problem { signature: Signature { operation, count, root, .. }, blocks: [sent, received], .. } =
        *problem;
    let mut builder = ScheduleBuilder::new(layout, rank, problem);
    let plan = &mut builder;
    match (operation, algorithm) {
        (Op::Send | Op::Receive, _) => return Schedule::point_to_point(&problem.signature),
        (_, _) if layout.size() == 1 => direct::alone(plan, problem),
        (_, OneShot) => exchange::one_shot(plan, problem),
        (Op::AllReduce, TwoShot) => exchange::two_shot(plan, problem),
        (Op::Barrier, Tree(radix)) => tree::all_reduce(plan, 0, radix),
        (Op::AllReduce, Tree(radix)) => tree::all_reduce(plan, count, radix),
        (Op::AllReduce, Halving(radix)) => recursive_halving::all_reduce(plan, count, radix),
        (Op::AllReduce, Ring) => ring::all_reduce(plan, count),
        (Op::Reduce, Tree(radix)) => tree::reduce(plan, count, root, radix),
        (Op::Reduce, Halving(radix)) => recursive_halving::reduce(plan, count, root, radix),
        (Op::Reduce, Direct) => direct::reduce(plan, count, root),
        (Op::Reduce, Ring) => ring::reduce(plan, count, root),
        (Op::Broadcast, Tree(radix)) => broadcast::broadcast(plan, count, root, radix),
        (Op::Broadcast, Ring) => {
            broadcast::broadcast(plan, count, root, Radix { intra: layout.size(), inter: 1 })
        }
        (Op::AllGather | Op::AllGatherV, Direct) => direct::all_gather(plan, received),
        (Op::AllGather | Op::AllGatherV, Tree(radix)) => tree::all_gather(plan, received, radix),
        (Op::AllGather | Op::AllGatherV, Halving(radix)) => {
            recursive_halving::all_gather(plan, received, radix)
        }
        (Op::ReduceScatter | Op::ReduceScatterV, Direct) => direct::reduce_scatter(plan, sent),
        (Op::ReduceScatter | Op::ReduceScatterV, Tree(radix)) => tree::reduce_scatter(plan, sent, radix),
        (Op::ReduceScatter | Op::ReduceScatterV, Halving(radix)) => {
            recursive_halving::reduce_scatter(plan, sent, radix)
        }
        (Op::AllToAll | Op::AllToAllV, Direct) => direct::all_to_all(plan, sent, received),
        (Op::AllToAll, Bruck) => bruck::all_to_all(plan, count),
        (Op::Gather | Op::GatherV, Direct) => direct::gather(plan, sent.count(rank), received, root),
        (Op::Gather, Tree(radix)) => tree::gather(plan, count, root, radix),
        (Op::Scatter | Op::ScatterV, Direct) => direct::scatter(plan, sent, received.count(rank), root),
        (Op::Scatter, Tree(radix)) => tree::scatter(plan, count, root, radix),
        _ => unreachable!("{algorithm:?} is no candidate for {}", operation.name()),
    }
    builder.finish()
}

/// The most operands of a reduction in a [`device_schedule`].
pub const MAX_DEVICE_OPERANDS: usize = 16;

/// The hierarchical schedule of `rank` for buffers on GPUs of several nodes. The blocks of `problem` are even
/// and not empty.
///
/// No step has more than `slice` elements, or spans two blocks. The scratch memory, and the messages of a
/// round, are in proportion to `slice`.
pub fn device_schedule(layout: &RankLayout, rank: usize, problem: &Problem<'_>, slice: usize) -> Schedule {
    // The top level of recursive halving has up to twice as many operands as its radix.
    const RADIX: Radix = Radix { intra: MAX_DEVICE_OPERANDS, inter: MAX_DEVICE_OPERANDS / 2 };
    let Signature { operation, count, root, data_type, .. } = problem.signature;
    let mut builder = ScheduleBuilder::new(layout, rank, problem);
    (builder.slice, builder.limits_messages) = (slice, true);
    let plan = &mut builder;
    match operation {
        Operation::AllReduce if pairwise::suits_all_reduce(plan, count, data_type) => {
            pairwise::all_reduce(plan, count)
        }
        Operation::AllReduce => recursive_halving::all_reduce(plan, count, RADIX),
        Operation::Reduce if pairwise::suits_reduce(plan, count) => pairwise::reduce(plan, count, root),
        Operation::Reduce => recursive_halving::reduce(plan, count, root, RADIX),
        Operation::ReduceScatter => pairwise::reduce_scatter(plan, count),
        Operation::AllToAll => pairwise::all_to_all(plan, count),
        Operation::AllGather => rails::all_gather(plan, count),
        Operation::Broadcast => rails::broadcast(plan, count, root),
        Operation::Gather => rails::gather(plan, count, root),
        Operation::Scatter => rails::scatter(plan, count, root),
        _ => unreachable!("GPUs have no {}", operation.name()),
    }
    builder.finish()
}
