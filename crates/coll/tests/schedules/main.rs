//! The schedule verifier: it runs every rank's schedule on symbols, with no rank running.
//!
//! | It proves | How |
//! |---|---|
//! | The result | A reduction must join sibling subtrees of the fixed order, so each input counts once |
//! | No deadlock | A message is received in the round in which it is sent, and every step of a round can run |
//! | Synchronisation | A rank finishes only after the ranks that it depends on have entered the call, even with no data |
//! | No data race | Two steps of a round that touch the same memory are ordered, unless both only read it |

mod device;
mod domains;
mod exchange;
mod machine;
mod memory;
mod races;
mod rank_set;

use allfold_coll::plan::{self, Algorithm, Blocks, LinkModel, Problem, Radix, RankLayout};
use allfold_core::{DataType, ReduceOp};
use allfold_engine::{Action, Operation, Schedule, Signature, VirtualChannel};
use allfold_testkit::layouts::LAYOUTS;
use machine::Machine;
use memory::{Run, push};
use proptest::prelude::*;

const OPERATIONS: [Operation; 9] = {
    use Operation::*;
    [AllReduce, Reduce, Broadcast, Barrier, AllGather, ReduceScatter, Gather, Scatter, AllToAll]
};

fn problem(operation: Operation, count: usize, root: usize, in_place: bool) -> Problem<'static> {
    let count = if operation == Operation::Barrier { 0 } else { count };
    Problem::even(Signature { operation, count, data_type: DataType::F32, op: ReduceOp::Sum, root }, in_place)
}

fn schedules(layout: &RankLayout, problem: &Problem<'_>, algorithm: Algorithm) -> Vec<Schedule> {
    (0..layout.size()).map(|rank| plan::schedule(layout, rank, problem, algorithm)).collect()
}

fn verify(layout: &RankLayout, problem: &Problem<'_>, algorithm: Algorithm) {
    let schedules = schedules(layout, problem, algorithm);
    for (rank, schedule) in schedules.iter().enumerate() {
        for step in schedule.rounds.iter().flatten() {
            if let Action::Send { to, vchannel: VirtualChannel::Multicast, .. } = &step.action {
                let node = layout.ranks_on(layout.node_of(rank));
                let is_reached = |other: &usize| *other == rank || to.contains(other);
                assert!(
                    to.len() + 1 == node.len() && node.iter().all(is_reached),
                    "{rank} multicasts to {to:?}"
                );
            }
        }
    }
    exchange::check(&schedules, problem.signature.data_type.size());
    verify_schedules(problem, &schedules, algorithm);
}

fn verify_schedules(problem: &Problem<'_>, schedules: &[Schedule], algorithm: impl std::fmt::Debug) {
    use Operation::*;
    let (Signature { operation, count, root, .. }, size) = (problem.signature, schedules.len());
    let [sent, received] = problem.blocks;
    let input_len = |rank| match operation {
        ReduceScatter | ReduceScatterV | Scatter | AllToAll => sent.of(size - 1).end,
        AllGatherV => received.count(rank),
        _ => count,
    };
    let moved = |rank: usize, offset: usize, len| {
        let start = if operation == AllGatherV { received.of(rank).start } else { rank * input_len(rank) };
        Run { ranks: [0, 0], index: start + offset, len }
    };
    // A result with data shows by itself who has entered, and the sets of a large halving are too big to keep.
    let mut machine = Machine::new(size, problem.in_place, count == 0 || size <= 64);
    for rank in 0..size {
        let len = input_len(rank);
        let operand = Run { ranks: [rank, rank + 1], index: 0, len };
        machine.set_input(rank, if operation.reduces() { operand } else { moved(rank, 0, len) });
    }
    machine.run(schedules);
    for rank in 0..size {
        let (mut expected, own) = (Vec::new(), sent.of(rank));
        match operation {
            Reduce | Gather if rank != root => continue,
            AllReduce | Reduce => push(&mut expected, Run { ranks: [0, size], index: 0, len: count }),
            ReduceScatter | ReduceScatterV => {
                push(&mut expected, Run { ranks: [0, size], index: own.start, len: own.len() })
            }
            AllGather | AllGatherV | Gather => push(&mut expected, moved(0, 0, received.of(size - 1).end)),
            Scatter => push(&mut expected, moved(root, own.start, count)),
            AllToAll => (0..size).for_each(|from| push(&mut expected, moved(from, own.start, count))),
            _ => push(&mut expected, moved(root, 0, count)),
        }
        let context = || format!("{algorithm:?} for {} on rank {rank}", problem.signature);
        let got = machine.output(rank, expected.iter().map(|run| run.len).sum());
        assert_eq!(got, expected, "{}", context());

        let needed = match operation {
            Broadcast | Scatter => root..root + 1,
            // With uneven counts, only ranks that have data for this one hold it up.
            AllGatherV | ReduceScatterV => continue,
            _ => 0..size,
        };
        assert!(machine.entered_before_exit_of(rank).covers(&needed), "{} can finish too early", context());
    }
}

fn cluster(ranks: usize, each: usize) -> RankLayout {
    RankLayout::new(
        (0..ranks).map(|rank| (rank / each) as u32).collect(),
        LinkModel::MEMORY,
        LinkModel::RDMA,
        false,
    )
    .with_multicast()
}

/// Each rank's node, from runs of consecutive ranks on the node of some name.
fn placement(runs: Vec<(u32, usize)>) -> Vec<u32> {
    let (mut names, mut nodes) = (Vec::new(), Vec::new());
    for (name, ranks) in runs {
        if !names.contains(&name) {
            names.push(name);
        }
        nodes.extend(vec![names.iter().position(|&other| other == name).unwrap() as u32; ranks]);
    }
    nodes
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(400))]
    #[test]
    fn every_algorithm_is_right_on_any_placement(
        runs in prop::collection::vec((prop_oneof![Just(0), 0..5u32], prop_oneof![1..9usize, Just(4), Just(8)]), 1..7),
        operation in prop::sample::select(&OPERATIONS[..]),
        count in prop_oneof![0..70usize, 0..130_000usize, 0..3_000_000usize],
        (root, in_place) in (0..64usize, any::<bool>()),
    ) {
        let nodes = placement(runs);
        let in_place = in_place && matches!(operation, Operation::AllReduce | Operation::Reduce | Operation::Broadcast | Operation::AllToAll);
        let (problem, layout) = (problem(operation, count, root % nodes.len(), in_place), RankLayout::new(nodes, LinkModel::MEMORY, LinkModel::TCP, false).with_multicast());
        plan::candidates(&layout, &problem).into_iter().for_each(|algorithm| verify(&layout, &problem, algorithm));
    }
}

#[test]
fn every_algorithm_is_right_in_every_layout_with_no_data_and_with_uneven_counts() {
    for placement in LAYOUTS {
        let nodes = placement.nodes.iter().map(|&node| node as u32).collect();
        let (layout, size) = (
            RankLayout::new(nodes, LinkModel::MEMORY, LinkModel::TCP, false).with_multicast(),
            placement.size(),
        );
        let counts: Vec<usize> = (0..size).map(|rank| rank % 3 * 40).collect();
        let offsets: Vec<usize> = (0..size).map(|rank| counts[..rank].iter().sum()).collect();
        let listed = [Blocks::Listed { counts: &counts, offsets: &offsets }; 2];
        let uneven = [Operation::AllGatherV, Operation::ReduceScatterV]
            .map(|operation| Problem { blocks: listed, ..problem(operation, 0, 0, false) });
        let empty = OPERATIONS.map(|operation| problem(operation, 0, size - 1, false));
        for problem in empty.iter().chain(&uneven) {
            for algorithm in plan::candidates(&layout, problem) {
                verify(&layout, problem, algorithm);
            }
        }
    }
}

/// Verifies an all-reduce on two nodes of two ranks, with every dependency within a round removed.
fn verify_without_dependencies(problem: &Problem<'_>) {
    let (layout, algorithm) = (cluster(4, 2), Algorithm::Tree(Radix { intra: 4, inter: 2 }));
    let mut schedules = schedules(&layout, problem, algorithm);
    for step in schedules.iter_mut().flat_map(|schedule| schedule.rounds.iter_mut().flatten()) {
        step.depends_on = None;
    }
    verify_schedules(problem, &schedules, algorithm);
}

#[test]
#[should_panic(expected = "can finish too early")]
fn a_barrier_that_releases_early_is_rejected() {
    verify_without_dependencies(&problem(Operation::Barrier, 0, 0, false));
}

#[test]
#[should_panic(expected = "race")]
fn steps_that_race_are_rejected() {
    verify_without_dependencies(&problem(Operation::AllReduce, 8, 0, false));
}

/// The calls of the table in `docs/algorithms.md`, with the bytes in their largest buffer.
fn at_scale(layout: &RankLayout) -> impl Iterator<Item = (Problem<'static>, Algorithm)> {
    let calls = OPERATIONS[..8].iter().flat_map(|&operation| [(operation, 2), (operation, 16 << 20)]);
    calls.filter(|&call| call != (Operation::Barrier, 16 << 20)).map(|(operation, elements): (_, usize)| {
        let has_blocks = OPERATIONS[4..].contains(&operation);
        let problem = problem(
            operation,
            if has_blocks { elements.div_ceil(layout.size()) } else { elements },
            1001,
            false,
        );
        (problem, plan::choose(layout, &problem))
    })
}

#[test]
fn the_chosen_schedules_are_right_on_nodes_of_128_and_192_cores() {
    for (ranks, each) in [(128, 128), (192, 192), (256, 128), (384, 192)] {
        for (operation, bytes) in
            OPERATIONS.into_iter().flat_map(|op| [8, 512, 32 << 10, 2 << 20].map(|bytes| (op, bytes)))
        {
            let count =
                (bytes / 4usize).div_ceil(if OPERATIONS[4..].contains(&operation) { ranks } else { 1 });
            let (layout, problem) = (cluster(ranks, each), problem(operation, count, 101, false));
            verify(&layout, &problem, plan::choose(&layout, &problem));
        }
    }
}

#[test]
fn the_chosen_schedules_are_right_for_4096_ranks() {
    for layout in [cluster(4096, 128), cluster(4096, 6)] {
        at_scale(&layout).for_each(|(problem, algorithm)| verify(&layout, &problem, algorithm));
    }
}

#[test]
fn the_chosen_schedules_are_right_for_100_000_ranks() {
    let layout = cluster(100_000, 8);
    at_scale(&layout).for_each(|(problem, algorithm)| verify(&layout, &problem, algorithm));
}

#[test]
fn the_manual_gives_the_model_s_figures() {
    let manual = std::fs::read_to_string(allfold_testkit::workspace().join("docs/algorithms.md")).unwrap();
    let layouts = [cluster(4096, 128), cluster(100_000, 8)];
    let cell = |layout, (problem, algorithm)| {
        let name = format!("{algorithm:?}").split('(').next().unwrap().to_lowercase();
        format!("{name} | {:.0}", plan::seconds(layout, &problem, algorithm) * 1e6)
    };
    let row = |(small, large): ((Problem<'static>, _), _)| {
        let size = if small.0.signature.count <= 2 { "small" } else { "64 MiB" };
        format!(
            "| {} | {size} | {} | {} |\n",
            small.0.signature.operation.name(),
            cell(&layouts[0], small),
            cell(&layouts[1], large)
        )
    };
    let table: String = at_scale(&layouts[0]).zip(at_scale(&layouts[1])).map(row).collect();
    assert!(manual.contains(&table), "docs/algorithms.md should say:\n{table}");
}
