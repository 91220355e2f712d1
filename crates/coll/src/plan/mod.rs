//! Schedules, as pure functions of a call and of where the ranks are. Nothing here communicates.
//!
//! `docs/algorithms.md` gives each algorithm's steps and bytes.

mod blocks;
mod broadcast;
mod bruck;
mod cost;
mod direct;
mod draft;
mod halving;
mod ring;
mod site;
mod tree;

use allfold_engine::{Operation, Schedule, Signature};

pub use blocks::Blocks;
pub use cost::{Link, candidates, choose, seconds};
use draft::Draft;
pub use site::{Radix, Site};

/// A way to carry out an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// Every rank sends straight to those that need its data.
    Direct,
    /// Whole vectors go up a tree and come back down: few steps.
    Tree(Radix),
    /// The vector is divided further at each level of the tree: few bytes.
    Halving(Radix),
    /// Data streams from neighbour to neighbour.
    Ring,
    /// An all-to-all in log P exchanges.
    Bruck,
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

/// The part of `rank` in solving `problem` by one of its [`candidates`].
pub fn schedule(site: &Site, rank: usize, problem: &Problem<'_>, algorithm: Algorithm) -> Schedule {
    use Algorithm::{Bruck, Direct, Halving, Ring, Tree};
    use Operation as Op;
    let Problem { signature: Signature { operation, count, root, .. }, blocks: [sent, received], .. } =
        *problem;
    let mut draft = Draft::new(site, rank, problem);
    let plan = &mut draft;
    match (operation, algorithm) {
        (Op::Send, _) => direct::send(plan, count, root),
        (Op::Receive, _) => direct::receive(plan, count, root),
        (_, _) if site.size() == 1 => direct::alone(plan, problem),
        (Op::Barrier, Tree(radix)) => tree::all_reduce(plan, 0, radix),
        (Op::AllReduce, Tree(radix)) => tree::all_reduce(plan, count, radix),
        (Op::AllReduce, Halving(radix)) => halving::all_reduce(plan, count, radix),
        (Op::AllReduce, Ring) => ring::all_reduce(plan, count),
        (Op::Reduce, Tree(radix)) => tree::reduce(plan, count, root, radix),
        (Op::Reduce, Halving(radix)) => halving::reduce(plan, count, root, radix),
        (Op::Reduce, Ring) => ring::reduce(plan, count, root),
        (Op::Broadcast, Tree(radix)) => broadcast::broadcast(plan, count, root, radix),
        (Op::Broadcast, Ring) => broadcast::broadcast(plan, count, root, Radix { near: site.size(), far: 1 }),
        (Op::AllGather | Op::AllGatherV, Direct) => direct::all_gather(plan, received),
        (Op::AllGather | Op::AllGatherV, Tree(radix)) => tree::all_gather(plan, received, radix),
        (Op::AllGather | Op::AllGatherV, Halving(radix)) => halving::all_gather(plan, received, radix),
        (Op::ReduceScatter | Op::ReduceScatterV, Direct) => direct::reduce_scatter(plan, sent),
        (Op::ReduceScatter | Op::ReduceScatterV, Tree(radix)) => tree::reduce_scatter(plan, sent, radix),
        (Op::ReduceScatter | Op::ReduceScatterV, Halving(radix)) => {
            halving::reduce_scatter(plan, sent, radix)
        }
        (Op::AllToAll | Op::AllToAllV, Direct) => direct::all_to_all(plan, sent, received),
        (Op::AllToAll, Bruck) => bruck::all_to_all(plan, count),
        (Op::Gather | Op::GatherV, Direct) => direct::gather(plan, sent.count(rank), received, root),
        (Op::Gather, Tree(radix)) => tree::gather(plan, count, root, radix),
        (Op::Scatter | Op::ScatterV, Direct) => direct::scatter(plan, sent, received.count(rank), root),
        (Op::Scatter, Tree(radix)) => tree::scatter(plan, count, root, radix),
        _ => unreachable!("{algorithm:?} is no candidate for {}", operation.name()),
    }
    draft.finish()
}
