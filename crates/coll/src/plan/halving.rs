//! Collectives in which each level of the fixed tree divides the vector further, so that a rank
//! sends less than twice the vector however many there are. With one level this is the two-shot.
//!
//! Ranks that do not fill a subtree form a smaller *crew* of their own, and so on. A crew hands its
//! partial results to the crew before it, as the last operand of that one's top level.

use std::ops::Range;

use allfold_engine::Buffer::{Input, Output, Partials, Scratch};
use allfold_engine::{Lane, Operand, Place};

use super::blocks::{overlap, part};
use super::draft::Lead;
use super::{Blocks, Draft, Radix, Site};

/// Neighbouring ranks, as many as the product of the radices.
pub(super) struct Crew {
    first: usize,
    pub radices: Vec<usize>,
}

/// The ranks that one rank meets at a level, which are `span` apart.
struct Meeting {
    first: usize,
    span: usize,
    radix: usize,
    /// This rank's place among them.
    digit: usize,
    /// The run that they divide.
    shared: Range<usize>,
}

impl Meeting {
    fn own(&self) -> Range<usize> {
        part(&self.shared, self.radix, self.digit)
    }

    /// The others with their parts, starting after this rank.
    fn others(&self) -> impl DoubleEndedIterator<Item = (usize, Range<usize>)> {
        let digits = (self.digit + 1..self.radix).chain(0..self.digit);
        digits.map(|digit| (self.first + digit * self.span, part(&self.shared, self.radix, digit)))
    }
}

impl Crew {
    pub(super) fn all(site: &Site, radix: Radix) -> Vec<Self> {
        let (mut crews, mut first) = (Vec::<Self>::new(), 0);
        while first < site.size() {
            let crew = Self { first, radices: site.halving_levels(site.size() - first, radix) };
            first += crew.size();
            crews.push(crew);
        }
        crews
    }

    pub(super) fn size(&self) -> usize {
        self.radices.iter().product()
    }

    /// The meetings of `rank` over the run `whole`, from the lowest level.
    fn meetings(&self, rank: usize, whole: &Range<usize>) -> Vec<Meeting> {
        let (mut span, mut shared) = (1, whole.clone());
        let meeting = |&radix: &usize| {
            let digit = (rank - self.first) / span % radix;
            let meeting = Meeting { first: rank - digit * span, span, radix, digit, shared: shared.clone() };
            (span, shared) = (span * radix, meeting.own());
            meeting
        };
        self.radices.iter().map(meeting).collect()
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

/// All crews, and this rank's among them.
struct Halving {
    crews: Vec<Crew>,
    own: usize,
    /// By crew: the round of its top level on the way up. A handover takes the round before.
    tops: Vec<usize>,
}

impl Halving {
    fn new(plan: &Draft<'_>, radix: Radix) -> Self {
        let crews = Crew::all(plan.site, radix);
        let mut tops = vec![0; crews.len()];
        for (index, crew) in crews.iter().enumerate().rev() {
            tops[index] = (crew.radices.len() - 1).max(tops.get(index + 1).map_or(0, |later| later + 2));
        }
        Self { own: crews.partition_point(|crew| crew.first <= plan.rank) - 1, crews, tops }
    }

    /// Rounds on the way down.
    fn descent(&self) -> usize {
        self.crews.iter().enumerate().map(|(index, crew)| 2 * index + crew.radices.len()).max().unwrap_or(0)
    }

    /// The part of `whole` that this rank has finished after the way up. Later crews have none.
    fn share(&self, plan: &Draft<'_>, whole: &Range<usize>) -> Range<usize> {
        let meetings = (self.own == 0).then(|| self.crews[0].meetings(plan.rank, whole));
        meetings.and_then(|meetings| meetings.last().map(Meeting::own)).unwrap_or(0..0)
    }

    /// Reduces `whole`, and leaves this rank's [`share`](Self::share) at `result`.
    fn reduce_up(&self, plan: &mut Draft<'_>, whole: &Range<usize>, result: Place) -> Lead {
        let meetings = self.crews[self.own].meetings(plan.rank, whole);
        let (mut held, mut run, mut lead) = (Input.at(whole.start), whole.clone(), None);
        for (level, meeting) in meetings.iter().enumerate().filter(|(_, meeting)| meeting.radix > 1) {
            let top = level + 1 == meetings.len();
            let round = if top { self.tops[self.own] } else { level };
            let within = |run: &Range<usize>| held.plus(run.start - meeting.shared.start);
            for (peer, theirs) in meeting.others().filter(|(_, theirs)| !theirs.is_empty()) {
                plan.at(round).send(within(&theirs), theirs.len(), peer, Lane::Up, None);
            }
            run = meeting.own();
            let operand = |digit| match digit == meeting.digit {
                true => Operand::Local(within(&run)),
                false => Operand::Peer { rank: meeting.first + digit * meeting.span, partial: level > 0 },
            };
            let mut operands: Vec<Operand> = (0..meeting.radix).map(operand).collect();
            if let Some(later) = self.crews.get(self.own + 1).filter(|_| top) {
                let handed = plan.lease(if later.size() == 1 { Scratch } else { Partials }, run.len());
                for (owner, theirs) in later.owners(whole, &run) {
                    plan.at(round - 1).receive(
                        owner,
                        handed.plus(theirs.start - run.start),
                        theirs.len(),
                        Lane::Up,
                        None,
                    );
                }
                operands.push(Operand::Local(handed));
            }
            held = match held.buffer {
                _ if top && self.own == 0 => result,
                Partials => within(&run),
                _ => plan.lease(Partials, run.len()),
            };
            lead = if run.is_empty() { None } else { plan.at(round).reduce(operands, held, run.len(), None) };
        }
        if let Some(earlier) = self.own.checked_sub(1) {
            for (owner, theirs) in self.crews[earlier].owners(whole, &run) {
                plan.at(self.tops[earlier] - 1).send(
                    held.plus(theirs.start - run.start),
                    theirs.len(),
                    owner,
                    Lane::Up,
                    None,
                );
            }
        }
        lead
    }

    /// From round `start`, spreads the first crew's shares of `whole` over every rank's output.
    /// In that round, `lead` may still be making this rank's.
    fn spread_down(&self, plan: &mut Draft<'_>, whole: &Range<usize>, start: usize, mut lead: Lead) {
        let meetings = self.crews[self.own].meetings(plan.rank, whole);
        let (start, own) = (start + 2 * self.own, meetings.last().map_or(0..0, Meeting::own));
        if let Some(earlier) = self.own.checked_sub(1) {
            lead = None;
            for (owner, run) in self.crews[earlier].owners(whole, &own) {
                plan.at(start - 1).receive(owner, Output.at(run.start), run.len(), Lane::Down, None);
            }
        }
        for (owner, run) in self.crews.get(self.own + 1).map_or(Vec::new(), |later| later.owners(whole, &own))
        {
            plan.at(start + 1).send(Output.at(run.start), run.len(), owner, Lane::Down, None);
        }
        for (step, meeting) in meetings.iter().rev().enumerate() {
            let (own, lead) = (meeting.own(), lead.take());
            if !own.is_empty() {
                let others = meeting.others().map(|(peer, _)| peer);
                plan.at(start + step).multicast(Output.at(own.start), own.len(), others, Lane::Down, lead);
            }
            for (peer, run) in meeting.others().rev().filter(|(_, run)| !run.is_empty()) {
                plan.at(start + step).receive(peer, Output.at(run.start), run.len(), Lane::Down, None);
            }
        }
    }
}

pub(super) fn all_reduce(plan: &mut Draft<'_>, count: usize, radix: Radix) {
    let halving = Halving::new(plan, radix);
    let depth = halving.tops[0] + halving.descent();
    // One level streams from input to output, so it needs no slices.
    plan.in_slices(count, [if depth == 1 { usize::MAX } else { plan.slice }, depth, 1], |plan, whole| {
        let lead = halving.reduce_up(plan, &whole, Output.at(halving.share(plan, &whole).start));
        halving.spread_down(plan, &whole, halving.tops[0], lead);
    });
}

/// After the way up, the shares retrace its levels towards one rank of the first crew.
pub(super) fn reduce(plan: &mut Draft<'_>, count: usize, root: usize, radix: Radix) {
    let (halving, rank) = (Halving::new(plan, radix), plan.rank);
    let (crew, start) = (&halving.crews[0], halving.tops[0] + 1);
    let (collector, last) = (root % crew.size(), start + crew.radices.len());
    plan.in_slices(count, [plan.slice, last + 1, 1], |plan, whole| {
        if halving.own > 0 {
            halving.reduce_up(plan, &whole, Output.at(0));
            if rank == root {
                plan.at(last).receive(collector, Output.at(whole.start), whole.len(), Lane::Down, None);
            }
            return;
        }
        // From the top level on, this rank collects for as long as it has the collector's digit.
        let (meetings, aims) = (crew.meetings(rank, &whole), crew.meetings(collector, &whole));
        let parting = meetings.iter().zip(&aims).rposition(|(own, aim)| own.digit != aim.digit);
        let run = parting.map_or(whole.clone(), |level| meetings[level].own());
        let held = if rank == root { Output.at(run.start) } else { plan.lease(Scratch, run.len()) };
        let within = |part: &Range<usize>| held.plus(part.start - run.start);
        halving.reduce_up(plan, &whole, within(&halving.share(plan, &whole)));
        let collecting = &meetings[parting.map_or(0, |level| level + 1)..];
        for (step, meeting) in collecting.iter().rev().enumerate() {
            for (peer, part) in meeting.others().filter(|(_, part)| !part.is_empty()) {
                plan.at(start + step).receive(peer, within(&part), part.len(), Lane::Down, None);
            }
        }
        let next =
            parting.map_or(root, |level| meetings[level].first + aims[level].digit * meetings[level].span);
        if rank != root && !run.is_empty() {
            plan.at(start + collecting.len()).send(held, run.len(), next, Lane::Down, None);
        }
    });
}

/// After the way up, each share goes straight to the ranks whose blocks it overlaps.
pub(super) fn reduce_scatter(plan: &mut Draft<'_>, blocks: Blocks<'_>, radix: Radix) {
    let (halving, rank, size) = (Halving::new(plan, radix), plan.rank, plan.size);
    let (own, delivery) = (blocks.of(rank), halving.tops[0] + 1);
    let output = |run: &Range<usize>| Output.at(run.start - own.start);
    plan.in_slices(blocks.spanning(0..size).len(), [plan.slice, delivery + 1, 1], |plan, whole| {
        let share = halving.share(plan, &whole);
        let result = plan.lease(Scratch, share.len());
        halving.reduce_up(plan, &whole, result);
        for (home, run) in blocks.covering(&share, size) {
            let from = result.plus(run.start - share.start);
            match home == rank {
                true => plan.at(delivery).copy(from, output(&run), run.len(), None),
                false => _ = plan.at(delivery).send(from, run.len(), home, Lane::Down, None),
            }
        }
        for (owner, run) in
            halving.crews[0].owners(&whole, &own).into_iter().filter(|(owner, _)| *owner != rank)
        {
            plan.at(delivery).receive(owner, output(&run), run.len(), Lane::Down, None);
        }
    });
}

/// Moves each element to the rank that would have reduced it, then spreads as an all-reduce does.
pub(super) fn all_gather(plan: &mut Draft<'_>, blocks: Blocks<'_>, radix: Radix) {
    let (halving, rank, size) = (Halving::new(plan, radix), plan.rank, plan.size);
    let own = blocks.of(rank);
    plan.in_slices(blocks.spanning(0..size).len(), [plan.slice, 1 + halving.descent(), 1], |plan, whole| {
        for (owner, run) in halving.crews[0].owners(&whole, &own) {
            let from = Input.at(run.start - own.start);
            match owner == rank {
                true => plan.copy(from, Output.at(run.start), run.len(), None),
                false => _ = plan.send(from, run.len(), owner, Lane::Up, None),
            }
        }
        for (home, run) in blocks.covering(&halving.share(plan, &whole), size) {
            if home != rank {
                plan.receive(home, Output.at(run.start), run.len(), Lane::Up, None);
            }
        }
        halving.spread_down(plan, &whole, 1, None);
    });
}
