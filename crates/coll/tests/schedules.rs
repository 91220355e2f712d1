//! Runs every rank's schedule on symbols, with no rank running.
//!
//! A symbol says whose inputs an element holds, and which of their elements. A reduction must join
//! two neighbouring subtrees of the fixed order, so a right result has counted each input once.
//! A message must be received in the round in which it is sent, and a round's steps must have an
//! order in which each has what it needs, so no schedule that passes can deadlock.

use std::collections::{BTreeMap, HashMap, VecDeque};

use allfold_base::{DataType, ReduceOp};
use allfold_coll::plan::{self, Algorithm, Link, Problem, Site};
use allfold_engine::{Action, Buffer, Lane, Operand, Operation, Place, Schedule, Signature, Step};
use proptest::prelude::*;

/// Consecutive elements, from `index` on, of the reduction over `ranks`. Data that is only moved has
/// no ranks, and an index that counts through all ranks' inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Run {
    ranks: [usize; 2],
    index: usize,
    len: usize,
}

fn push(runs: &mut Vec<Run>, run: Run) {
    match runs.last_mut() {
        _ if run.len == 0 => {}
        Some(last) if last.ranks == run.ranks && last.index + last.len == run.index => last.len += run.len,
        _ => runs.push(run),
    }
}

#[derive(Default)]
struct Memory([BTreeMap<usize, Run>; 4]);

impl Memory {
    fn read(&self, Place { buffer, offset }: Place, count: usize) -> Vec<Run> {
        let (mut runs, mut at) = (Vec::new(), offset);
        while at < offset + count {
            let (&start, run) =
                self.0[buffer as usize].range(..=at).next_back().expect("it has been written");
            assert!(at < start + run.len, "{buffer:?} has not been written at {at}");
            let len = (start + run.len).min(offset + count) - at;
            push(&mut runs, Run { index: run.index + at - start, len, ..*run });
            at += len;
        }
        runs
    }

    fn write(&mut self, Place { buffer, mut offset }: Place, runs: &[Run]) {
        let (map, end) =
            (&mut self.0[buffer as usize], offset + runs.iter().map(|run| run.len).sum::<usize>());
        for cut in [offset, end] {
            if let Some((&start, run)) =
                map.range_mut(..cut).next_back().filter(|(start, run)| cut < **start + run.len)
            {
                let tail = Run { index: run.index + cut - start, len: start + run.len - cut, ..*run };
                run.len -= tail.len;
                map.insert(cut, tail);
            }
        }
        while let Some((&start, _)) = map.range(offset..end).next() {
            map.remove(&start);
        }
        for &run in runs {
            map.insert(offset, run);
            offset += run.len;
        }
    }
}

fn reduce(operands: &[Vec<Run>], size: usize) -> Vec<Run> {
    let [_, _, ..] = operands else { return operands[0].clone() };
    let (left, right) = operands.split_at(operands.len().next_power_of_two() / 2);
    let (left, right) = (reduce(left, size), reduce(right, size));
    assert_eq!(left.len(), right.len());
    let join = |(a, b): (Run, Run)| {
        let ([first, middle], [next, end]) = (a.ranks, b.ranks);
        let half = middle - first;
        let is_subtree = half.is_power_of_two() && first % (2 * half) == 0 && end == size.min(middle + half);
        assert!(is_subtree && middle == next && (a.index, a.len) == (b.index, b.len), "{a:?} with {b:?}");
        Run { ranks: [first, end], ..a }
    };
    left.into_iter().zip(right).map(join).collect()
}

struct Machine {
    memories: Vec<Memory>,
    /// By sender, receiver and lane: the elements, and whether they are partial results.
    messages: HashMap<(usize, usize, Lane), (Vec<Run>, bool)>,
    in_place: bool,
}

impl Machine {
    fn alias(&self, place: Place) -> Place {
        if self.in_place && place.buffer == Buffer::Input { Buffer::Output.at(place.offset) } else { place }
    }

    /// Carries out the step unless a message for it has yet to be sent.
    fn step(&mut self, rank: usize, schedule: &Schedule, &Step { ref action, count, .. }: &Step) -> bool {
        let read = |machine: &Self, place| machine.memories[rank].read(machine.alias(place), count);
        let take = |machine: &mut Self, from, lane, partial| {
            let (runs, was_partial) = machine.messages.remove(&(from, rank, lane)).unwrap();
            assert_eq!((runs.iter().map(|run| run.len).sum::<usize>(), was_partial), (count, partial));
            runs
        };
        let has_come = |from: usize, lane| self.messages.contains_key(&(from, rank, lane));
        let (to, runs) = match *action {
            Action::Send { from, ref to, lane } => {
                for &to in to {
                    let message = (read(self, from), from.buffer == Buffer::Partials);
                    assert!(
                        self.messages.insert((rank, to, lane), message).is_none(),
                        "a channel is used twice"
                    );
                }
                return true;
            }
            Action::Copy { from, to } => (to, read(self, from)),
            Action::Receive { from, lane, .. } if !has_come(from, lane) => return false,
            Action::Receive { from, to, lane } => (to, take(self, from, lane, to.buffer == Buffer::Partials)),
            Action::Reduce { ref operands, to } => {
                if operands.iter().any(
                    |operand| matches!(*operand, Operand::Peer { rank, .. } if !has_come(rank, Lane::Up)),
                ) {
                    return false;
                }
                let fetch = |&operand| match operand {
                    Operand::Local(place) => read(self, place),
                    Operand::Peer { rank, partial } => take(self, rank, Lane::Up, partial),
                };
                let (operands, size): (Vec<_>, _) =
                    (operands.iter().map(fetch).collect(), self.memories.len());
                let runs = reduce(&operands, size);
                assert!(
                    to.buffer == Buffer::Partials || runs.iter().all(|run| run.ranks == [0, size]),
                    "rounded early"
                );
                (to, runs)
            }
        };
        let room = [0, usize::MAX, schedule.scratch, schedule.partials][to.buffer as usize];
        assert!(count == 0 || to.offset + count <= room, "{to:?} has no room for {count}");
        self.memories[rank].write(to, &runs);
        true
    }

    fn run(&mut self, schedules: &[Schedule]) {
        for round in 0..schedules.iter().map(|schedule| schedule.rounds.len()).max().unwrap() {
            let steps = |rank: usize| schedules[rank].rounds.get(round).map_or(&[][..], |steps| steps);
            let mut done: Vec<Vec<bool>> =
                (0..schedules.len()).map(|rank| vec![false; steps(rank).len()]).collect();
            let mut due: VecDeque<usize> = (0..schedules.len()).collect();
            let mut is_due = vec![true; schedules.len()];
            while let Some(rank) = due.pop_front() {
                is_due[rank] = false;
                // Last first, so that a step that overwrites another's source too early shows.
                let mut moved = true;
                while std::mem::take(&mut moved) {
                    for (index, step) in steps(rank).iter().enumerate().rev() {
                        let is_free = !done[rank][index] && step.behind.is_none_or(|ahead| done[rank][ahead]);
                        if is_free && self.step(rank, &schedules[rank], step) {
                            (done[rank][index], moved) = (true, true);
                            if let Action::Send { to, .. } = &step.action {
                                due.extend(
                                    to.iter().filter(|&&to| !std::mem::replace(&mut is_due[to], true)),
                                );
                            }
                        }
                    }
                }
            }
            assert!(
                done.iter().flatten().all(|&done| done) && self.messages.is_empty(),
                "round {round} deadlocks"
            );
        }
    }
}

const OPERATIONS: [Operation; 9] = {
    use Operation::*;
    [AllReduce, Reduce, Broadcast, Barrier, AllGather, ReduceScatter, Gather, Scatter, AllToAll]
};

fn problem(operation: Operation, count: usize, root: usize, in_place: bool) -> Problem<'static> {
    let count = if operation == Operation::Barrier { 0 } else { count };
    Problem::even(Signature { operation, count, data_type: DataType::F32, op: ReduceOp::Sum, root }, in_place)
}

fn verify(site: &Site, problem: &Problem<'_>, algorithm: Algorithm) {
    use Operation::*;
    let (Signature { operation, count, root, .. }, size) = (problem.signature, site.size());
    let len = if matches!(operation, ReduceScatter | Scatter | AllToAll) { count * size } else { count };
    let moved =
        |rank: usize, offset: usize, count| Run { ranks: [0, 0], index: rank * len + offset, len: count };
    let memories = (0..size).map(|_| Memory::default()).collect();
    let mut machine = Machine { memories, messages: HashMap::new(), in_place: problem.in_place };
    for rank in 0..size {
        let run = if operation.reduces() {
            Run { ranks: [rank, rank + 1], index: 0, len }
        } else {
            moved(rank, 0, len)
        };
        let input = machine.alias(Buffer::Input.at(0));
        machine.memories[rank].write(input, &[run]);
    }
    machine.run(&(0..size).map(|rank| plan::schedule(site, rank, problem, algorithm)).collect::<Vec<_>>());
    for (rank, memory) in machine.memories.iter().enumerate() {
        let mut expected = Vec::new();
        match operation {
            Reduce | Gather if rank != root => {}
            AllReduce | Reduce => push(&mut expected, Run { ranks: [0, size], index: 0, len }),
            ReduceScatter => push(&mut expected, Run { ranks: [0, size], index: rank * count, len: count }),
            AllGather | Gather => push(&mut expected, moved(0, 0, count * size)),
            Scatter => push(&mut expected, moved(root, rank * count, count)),
            AllToAll => (0..size).for_each(|from| push(&mut expected, moved(from, rank * count, count))),
            _ => push(&mut expected, moved(root, 0, count)),
        }
        let got = memory.read(Buffer::Output.at(0), expected.iter().map(|run| run.len).sum());
        assert_eq!(got, expected, "{algorithm:?} for {} on rank {rank}", problem.signature);
    }
}

fn cluster(ranks: usize, each: usize) -> Site {
    Site::new((0..ranks).map(|rank| (rank / each) as u32).collect(), Link::MEMORY, Link::RDMA, false)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(400))]
    #[test]
    fn every_algorithm_is_right_on_any_placement(
        runs in prop::collection::vec((0..5u32, prop_oneof![1..9usize, Just(4), Just(8)]), 1..7),
        operation in prop::sample::select(&OPERATIONS[..]),
        count in prop_oneof![0..70usize, 0..3_000_000usize],
        (root, in_place) in (0..64usize, any::<bool>()),
    ) {
        let mut numbers = Vec::new();
        let mut number = |name| numbers.iter().position(|&other| other == name).unwrap_or_else(|| (numbers.push(name), numbers.len() - 1).1);
        let nodes: Vec<u32> = runs.into_iter().flat_map(|(name, ranks)| vec![number(name) as u32; ranks]).collect();
        let in_place = in_place && matches!(operation, Operation::AllReduce | Operation::Reduce | Operation::Broadcast | Operation::AllToAll);
        let (problem, site) = (problem(operation, count, root % nodes.len(), in_place), Site::new(nodes, Link::MEMORY, Link::TCP, false));
        plan::candidates(&site, &problem).into_iter().for_each(|algorithm| verify(&site, &problem, algorithm));
    }
}

/// The calls of the table in `docs/algorithms.md`, with the bytes in their largest buffer.
fn at_scale(site: &Site) -> impl Iterator<Item = (Problem<'static>, Algorithm)> {
    let calls = OPERATIONS[..8].iter().flat_map(|&operation| [(operation, 2), (operation, 16 << 20)]);
    calls.filter(|&call| call != (Operation::Barrier, 16 << 20)).map(|(operation, elements): (_, usize)| {
        let has_blocks = OPERATIONS[4..].contains(&operation);
        let problem = problem(
            operation,
            if has_blocks { elements.div_ceil(site.size()) } else { elements },
            1001,
            false,
        );
        (problem, plan::choose(site, &problem))
    })
}

#[test]
fn the_chosen_schedules_are_right_for_4096_ranks() {
    for site in [cluster(4096, 128), cluster(4096, 6)] {
        at_scale(&site).for_each(|(problem, algorithm)| verify(&site, &problem, algorithm));
    }
}

#[test]
fn the_chosen_schedules_are_right_for_100_000_ranks() {
    let site = cluster(100_000, 8);
    at_scale(&site).for_each(|(problem, algorithm)| verify(&site, &problem, algorithm));
}

#[test]
fn the_manual_gives_the_model_s_figures() {
    let manual = std::fs::read_to_string(allfold_testkit::workspace().join("docs/algorithms.md")).unwrap();
    let sites = [cluster(4096, 128), cluster(100_000, 8)];
    let cell = |site, (problem, algorithm)| {
        let name = format!("{algorithm:?}").split('(').next().unwrap().to_lowercase();
        format!("{name} | {:.0}", plan::seconds(site, &problem, algorithm) * 1e6)
    };
    let row = |(small, large): ((Problem<'static>, _), _)| {
        let size = if small.0.signature.count <= 2 { "small" } else { "64 MiB" };
        format!(
            "| {} | {size} | {} | {} |\n",
            small.0.signature.operation.name(),
            cell(&sites[0], small),
            cell(&sites[1], large)
        )
    };
    let table: String = at_scale(&sites[0]).zip(at_scale(&sites[1])).map(row).collect();
    assert!(manual.contains(&table), "docs/algorithms.md should say:\n{table}");
}
