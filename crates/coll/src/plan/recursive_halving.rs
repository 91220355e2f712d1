//! Rabenseifner's algorithm with radix k: a reduce-scatter by recursive halving, and then an all-gather by
//! recursive doubling. A rank sends less than twice the vector, however many ranks there are. With one level,
//! this is the two-shot algorithm.
//!
//! If the number of ranks is not a product of the radices, the ranks form *binary blocks* of decreasing size.
//! Each block reduces on its own, and passes its partial results to the previous block. They become the last
//! operand of that block's top level, which keeps the fixed order.
//!
//! ```text
//! 11 ranks, radix 2:   [0 1 2 3 4 5 6 7] <- [8 9] <- [10]
//! ```

use std::ops::Range;

use allfold_engine::Buffer::{Input, Output, Partials, Scratch};
use allfold_engine::{Operand, Place, VirtualChannel};

use super::blocks::{overlap, part};
use super::builder::{Pipeline, StepDep};
use super::{Blocks, Radix, RankLayout, ScheduleBuilder};

/// Consecutive ranks, as many as the product of the radices.
pub(super) struct BinaryBlock {
    first: usize,
    pub radices: Vec<usize>,
}

/// The ranks that exchange data at one level. They are `span` apart.
struct ExchangeGroup {
    first: usize,
    span: usize,
    radix: usize,
    /// This rank's index in the group, which is its digit at this level.
    digit: usize,
    /// The range of the vector that they divide.
    shared: Range<usize>,
}

impl ExchangeGroup {
    fn own(&self) -> Range<usize> {
        part(&self.shared, self.radix, self.digit)
    }

    fn ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.radix).map(|digit| self.first + digit * self.span)
    }

    /// The others with their parts, starting after this rank.
    fn others(&self) -> impl DoubleEndedIterator<Item = (usize, Range<usize>)> {
        let digits = (self.digit + 1..self.radix).chain(0..self.digit);
        digits.map(|digit| (self.first + digit * self.span, part(&self.shared, self.radix, digit)))
    }
}

impl BinaryBlock {
    pub(super) fn all(layout: &RankLayout, radix: Radix) -> Vec<Self> {
        let (mut binary_blocks, mut first) = (Vec::<Self>::new(), 0);
        while first < layout.size() {
            let block = Self { first, radices: layout.halving_levels(layout.size() - first, radix) };
            first += block.size();
            binary_blocks.push(block);
        }
        binary_blocks
    }

    pub(super) fn size(&self) -> usize {
        self.radices.iter().product()
    }

    /// The exchange groups of `rank` for the range `whole`, from the lowest level.
    fn groups(&self, rank: usize, whole: &Range<usize>) -> Vec<ExchangeGroup> {
        let (mut span, mut shared) = (1, whole.clone());
        let group = |&radix: &usize| {
            let digit = (rank - self.first) / span % radix;
            let group =
                ExchangeGroup { first: rank - digit * span, span, radix, digit, shared: shared.clone() };
            (span, shared) = (span * radix, group.own());
            group
        };
        self.radices.iter().map(group).collect()
    }

    /// The ranks that end up with elements of `wanted` when `whole` is divided, with those elements.
    fn owners(&self, whole: &Range<usize>, wanted: &Range<usize>) -> Vec<(usize, Range<usize>)> {
        let (mut owners, mut span) = (vec![(self.first, whole.clone())], 1);
        for &radix in &self.radices {
            let divide = |(rank, run): (usize, Range<usize>)| {
                (0..radix).map(move |digit| (rank + digit * span, part(&run, radix, digit)))
            };
            owners = owners
                .into_iter()
                .flat_map(divide)
                .filter(|(_, run)| !overlap(run, wanted).is_empty())
                .collect();
            span *= radix;
        }
        owners.into_iter().map(|(rank, run)| (rank, overlap(&run, wanted))).collect()
    }
}

/// All binary blocks, and the index of this rank's.
struct RecursiveHalving {
    binary_blocks: Vec<BinaryBlock>,
    own: usize,
    /// For each block, the round of its top level in the reduce-scatter. The next block's results arrive in
    /// the round before.
    tops: Vec<usize>,
}

impl RecursiveHalving {
    fn new(plan: &ScheduleBuilder<'_>, radix: Radix) -> Self {
        let binary_blocks = BinaryBlock::all(plan.layout, radix);
        let mut tops = vec![0; binary_blocks.len()];
        for (index, block) in binary_blocks.iter().enumerate().rev() {
            tops[index] = (block.radices.len() - 1).max(tops.get(index + 1).map_or(0, |later| later + 2));
        }
        Self { own: binary_blocks.partition_point(|block| block.first <= plan.rank) - 1, binary_blocks, tops }
    }

    /// The number of rounds in the all-gather phase.
    fn all_gather_rounds(&self) -> usize {
        self.binary_blocks
            .iter()
            .enumerate()
            .map(|(index, block)| 2 * index + block.radices.len())
            .max()
            .unwrap_or(0)
    }

    /// The part of `whole` whose final result this rank has after the reduce-scatter. Only the first block's
    /// ranks have one.
    fn share(&self, plan: &ScheduleBuilder<'_>, whole: &Range<usize>) -> Range<usize> {
        let groups = (self.own == 0).then(|| self.binary_blocks[0].groups(plan.rank, whole));
        groups.and_then(|groups| groups.last().map(ExchangeGroup::own)).unwrap_or(0..0)
    }

    /// The reduce-scatter phase. It leaves this rank's [`share`](Self::share) of `whole` at `result`.
    fn reduce_scatter_phase(
        &self,
        plan: &mut ScheduleBuilder<'_>,
        whole: &Range<usize>,
        result: Place,
    ) -> StepDep {
        let groups = self.binary_blocks[self.own].groups(plan.rank, whole);
        let (mut held, mut run, mut dependency) = (Input.at(whole.start), whole.clone(), None);
        for (level, group) in groups.iter().enumerate().filter(|(_, group)| group.radix > 1) {
            let top = level + 1 == groups.len();
            let round = if top { self.tops[self.own] } else { level };
            let within = |run: &Range<usize>| held.plus(run.start - group.shared.start);
            for (peer, theirs) in group.others().filter(|(_, theirs)| !theirs.is_empty()) {
                plan.at(round).send(within(&theirs), theirs.len(), peer, VirtualChannel::Inputs, None);
            }
            run = group.own();
            let operand = |digit| match digit == group.digit {
                true => Operand::Local(within(&run)),
                false => Operand::Peer {
                    rank: group.first + digit * group.span,
                    partial: level > 0,
                    vchannel: VirtualChannel::Inputs,
                },
            };
            let mut operands: Vec<Operand> = (0..group.radix).map(operand).collect();
            if let Some(later) = self.binary_blocks.get(self.own + 1).filter(|_| top) {
                let from_next_block =
                    plan.reserve(if later.size() == 1 { Scratch } else { Partials }, run.len());
                for (owner, theirs) in later.owners(whole, &run) {
                    plan.at(round - 1).receive(
                        owner,
                        from_next_block.plus(theirs.start - run.start),
                        theirs.len(),
                        VirtualChannel::Inputs,
                        None,
                    );
                }
                operands.push(Operand::Local(from_next_block));
            }
            held = match held.buffer {
                _ if top && self.own == 0 => result,
                Partials => within(&run),
                _ => plan.reserve_during(round..=self.tops[0], Partials, run.len()),
            };
            dependency =
                if run.is_empty() { None } else { plan.at(round).reduce(operands, held, run.len(), None) };
        }
        if let Some(earlier) = self.own.checked_sub(1) {
            for (owner, theirs) in self.binary_blocks[earlier].owners(whole, &run) {
                plan.at(self.tops[earlier] - 1).send(
                    held.plus(theirs.start - run.start),
                    theirs.len(),
                    owner,
                    VirtualChannel::Inputs,
                    None,
                );
            }
        }
        dependency
    }

    /// The all-gather phase, from round `start` on. In that round, the step `dependency` may still be
    /// computing this rank's share.
    fn all_gather_phase(
        &self,
        plan: &mut ScheduleBuilder<'_>,
        whole: &Range<usize>,
        start: usize,
        mut dependency: StepDep,
    ) {
        let groups = self.binary_blocks[self.own].groups(plan.rank, whole);
        let (start, own) = (start + 2 * self.own, groups.last().map_or(0..0, ExchangeGroup::own));
        if let Some(earlier) = self.own.checked_sub(1) {
            dependency = None;
            for (owner, run) in self.binary_blocks[earlier].owners(whole, &own) {
                plan.at(start - 1).receive(
                    owner,
                    Output.at(run.start),
                    run.len(),
                    VirtualChannel::Results,
                    None,
                );
            }
        }
        for (owner, run) in
            self.binary_blocks.get(self.own + 1).map_or(Vec::new(), |later| later.owners(whole, &own))
        {
            plan.at(start + 1).send(Output.at(run.start), run.len(), owner, VirtualChannel::Results, None);
        }
        for (step, group) in groups.iter().rev().enumerate() {
            let (own, dependency) = (group.own(), dependency.take());
            let fan_out = plan.fan_out(group.ranks(), VirtualChannel::Results);
            if !own.is_empty() {
                let others = group.others().map(|(peer, _)| peer);
                plan.at(start + step).multicast(Output.at(own.start), own.len(), others, fan_out, dependency);
            }
            for (peer, run) in group.others().rev().filter(|(_, run)| !run.is_empty()) {
                plan.at(start + step).receive(peer, Output.at(run.start), run.len(), fan_out, None);
            }
        }
    }
}

pub(super) fn all_reduce(plan: &mut ScheduleBuilder<'_>, count: usize, radix: Radix) {
    let halving = RecursiveHalving::new(plan, radix);
    let depth = halving.tops[0] + halving.all_gather_rounds();
    // With one level there are no partial results to store, so the vector needs no slices.
    let slice = if depth == 1 && !plan.limits_messages { usize::MAX } else { plan.slice };
    plan.in_slices(count, Pipeline::overlapped(slice, depth), |plan, whole| {
        let dependency =
            halving.reduce_scatter_phase(plan, &whole, Output.at(halving.share(plan, &whole).start));
        halving.all_gather_phase(plan, &whole, halving.tops[0], dependency);
    });
}

/// A reduce-scatter, followed by a k-nomial gather. The gather ends at the root, or at a rank of the first
/// block that forwards to it.
pub(super) fn reduce(plan: &mut ScheduleBuilder<'_>, count: usize, root: usize, radix: Radix) {
    let (halving, rank) = (RecursiveHalving::new(plan, radix), plan.rank);
    let (block, start) = (&halving.binary_blocks[0], halving.tops[0] + 1);
    let (collector, last) = (root % block.size(), start + block.radices.len());
    plan.in_slices(count, Pipeline::overlapped(plan.slice, last + 1), |plan, whole| {
        if halving.own > 0 {
            halving.reduce_scatter_phase(plan, &whole, Output.at(0));
            if rank == root {
                plan.at(last).receive(
                    collector,
                    Output.at(whole.start),
                    whole.len(),
                    VirtualChannel::Results,
                    None,
                );
            }
            return;
        }
        // The gather runs from the top level down. This rank receives at each level where its digit equals
        // the collector's. At the first level where they differ, it sends what it has, and is done.
        let (groups, collector_groups) = (block.groups(rank, &whole), block.groups(collector, &whole));
        let first_difference =
            groups.iter().zip(&collector_groups).rposition(|(own, theirs)| own.digit != theirs.digit);
        let run = first_difference.map_or(whole.clone(), |level| groups[level].own());
        let collecting = &groups[first_difference.map_or(0, |level| level + 1)..];
        let sending_round = start + collecting.len();
        let held = match rank == root {
            true => Output.at(run.start),
            false => plan.reserve_during(start - 1..=sending_round, Scratch, run.len()),
        };
        let within = |part: &Range<usize>| held.plus(part.start - run.start);
        halving.reduce_scatter_phase(plan, &whole, within(&halving.share(plan, &whole)));
        for (step, group) in collecting.iter().rev().enumerate() {
            for (peer, part) in group.others().filter(|(_, part)| !part.is_empty()) {
                plan.at(start + step).receive(peer, within(&part), part.len(), VirtualChannel::Results, None);
            }
        }
        let next = first_difference
            .map_or(root, |level| groups[level].first + collector_groups[level].digit * groups[level].span);
        if rank != root && !run.is_empty() {
            plan.at(sending_round).send(held, run.len(), next, VirtualChannel::Results, None);
        }
    });
}

/// After the reduce-scatter phase, each share is sent straight to the ranks whose output blocks it overlaps.
pub(super) fn reduce_scatter(plan: &mut ScheduleBuilder<'_>, blocks: Blocks<'_>, radix: Radix) {
    let (halving, rank, size) = (RecursiveHalving::new(plan, radix), plan.rank, plan.size);
    let (own, delivery) = (blocks.of(rank), halving.tops[0] + 1);
    let output = |run: &Range<usize>| Output.at(run.start - own.start);
    plan.in_slices(
        blocks.spanning(0..size).len(),
        Pipeline::overlapped(plan.slice, delivery + 1),
        |plan, whole| {
            let share = halving.share(plan, &whole);
            let result = plan.reserve(Scratch, share.len());
            halving.reduce_scatter_phase(plan, &whole, result);
            for (home, run) in blocks.covering(&share, size) {
                let from = result.plus(run.start - share.start);
                match home == rank {
                    true => plan.at(delivery).copy(from, output(&run), run.len(), None),
                    false => _ = plan.at(delivery).send(from, run.len(), home, VirtualChannel::Results, None),
                }
            }
            for (owner, run) in
                halving.binary_blocks[0].owners(&whole, &own).into_iter().filter(|(owner, _)| *owner != rank)
            {
                plan.at(delivery).receive(owner, output(&run), run.len(), VirtualChannel::Results, None);
            }
        },
    );
}

/// Sends each element to the rank whose share it would be in, and then runs the all-gather phase.
pub(super) fn all_gather(plan: &mut ScheduleBuilder<'_>, blocks: Blocks<'_>, radix: Radix) {
    let (halving, rank, size) = (RecursiveHalving::new(plan, radix), plan.rank, plan.size);
    let own = blocks.of(rank);
    plan.in_slices(
        blocks.spanning(0..size).len(),
        Pipeline::overlapped(plan.slice, 1 + halving.all_gather_rounds()),
        |plan, whole| {
            for (owner, run) in halving.binary_blocks[0].owners(&whole, &own) {
                let from = Input.at(run.start - own.start);
                match owner == rank {
                    true => plan.copy(from, Output.at(run.start), run.len(), None),
                    false => _ = plan.send(from, run.len(), owner, VirtualChannel::Inputs, None),
                }
            }
            for (home, run) in blocks.covering(&halving.share(plan, &whole), size) {
                if home != rank {
                    plan.receive(home, Output.at(run.start), run.len(), VirtualChannel::Inputs, None);
                }
            }
            halving.all_gather_phase(plan, &whole, 1, None);
        },
    );
}
