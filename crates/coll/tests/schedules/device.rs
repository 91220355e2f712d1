//! The hierarchical schedules of GPUs on several nodes.

use allfold_coll::plan::{self, LinkModel, MAX_DEVICE_OPERANDS, Problem, RankLayout};
use allfold_engine::{Action, Buffer, Operand, Operation, Place, Schedule, Step};
use proptest::prelude::*;

use crate::{OPERATIONS, cluster, placement, problem, verify_schedules};

fn operations() -> Vec<Operation> {
    OPERATIONS.into_iter().filter(|&operation| operation != Operation::Barrier).collect()
}

fn places(step: &Step) -> Vec<Place> {
    match &step.action {
        Action::Send { from: place, .. } | Action::Receive { to: place, .. } => vec![*place],
        Action::Copy { from, to } => vec![*from, *to],
        Action::Reduce { operands, to } => {
            assert!(operands.len() <= MAX_DEVICE_OPERANDS);
            let local = operands.iter().filter_map(|operand| match operand {
                Operand::Local(place) => Some(*place),
                Operand::Peer { .. } => None,
            });
            local.chain([*to]).collect()
        }
    }
}

/// Verifies the schedules, and what their executor assumes. Returns them.
fn verify(layout: &RankLayout, problem: &Problem<'_>, slice: usize) -> Vec<Schedule> {
    let count = problem.signature.count;
    let schedules: Vec<Schedule> =
        (0..layout.size()).map(|rank| plan::device_schedule(layout, rank, problem, slice)).collect();
    for step in schedules.iter().flat_map(|schedule| schedule.rounds.iter().flatten()) {
        assert!((1..=slice).contains(&step.count), "{step:?}");
        for Place { buffer, offset } in places(step) {
            let has_blocks = matches!(buffer, Buffer::Input | Buffer::Output);
            assert!(!has_blocks || offset % count + step.count <= count, "{step:?} spans two blocks");
        }
    }
    verify_schedules(problem, &schedules, "the device schedule");
    schedules
}

/// The lengths of the messages that `rank` sends to other nodes.
fn network_messages(layout: &RankLayout, rank: usize, schedule: &Schedule) -> Vec<usize> {
    let leaves_node = |step: &&Step| match &step.action {
        Action::Send { to, .. } => layout.node_of(to[0]) != layout.node_of(rank),
        _ => false,
    };
    schedule.rounds.iter().flatten().filter(leaves_node).map(|step| step.count).collect()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(600))]
    #[test]
    fn they_are_right_on_any_placement(
        runs in prop::collection::vec((0..9u32, prop_oneof![1..9usize, Just(4), Just(8), Just(16)]), 1..9),
        (last, alike) in (1..9usize, prop::option::of(prop::sample::select(&[1usize, 2, 4, 8][..]))),
        operation in prop::sample::select(operations()),
        (count, slice) in (1..400usize, prop_oneof![Just(64usize), 50..500usize]),
        (root, in_place) in (0..200usize, any::<bool>()),
    ) {
        let runs = runs.into_iter().map(|(name, ranks)| (name, alike.unwrap_or(ranks)));
        let nodes = placement(runs.chain([(9, last)]).collect());
        let in_place = in_place && matches!(operation, Operation::AllReduce | Operation::Reduce | Operation::Broadcast | Operation::AllToAll);
        let problem = problem(operation, count, root % nodes.len(), in_place);
        verify(&RankLayout::new(nodes, LinkModel::MEMORY, LinkModel::RDMA, false), &problem, slice);
    }
}

/// Where every rank has a step for each other rank, 1,024 nodes take minutes and many gigabytes. Those
/// operations are verified for `ALLFOLD_TEST_NODES` nodes.
#[test]
fn they_are_right_for_1024_nodes_of_8() {
    let fewer = std::env::var("ALLFOLD_TEST_NODES").map_or(64, |nodes| nodes.parse().unwrap());
    for operation in operations() {
        let (nodes, count, slice) = match operation {
            Operation::AllGather | Operation::ReduceScatter | Operation::AllToAll => (fewer, 3, 4),
            Operation::Gather | Operation::Scatter => (1024, 3, 4),
            _ => (1024, 40_001, 16_384),
        };
        verify(&cluster(8 * nodes, 8), &problem(operation, count, 101, false), slice);
    }
}

#[test]
fn each_rank_sends_only_its_share_over_the_network_in_messages_that_do_not_shrink() {
    let (count, slice) = (4096, 2048);
    for nodes in [2, 5, 16] {
        let layout = cluster(8 * nodes, 8);
        for (operation, most) in [
            (Operation::AllReduce, 2 * count / 8),
            (Operation::Broadcast, 2 * count / 8),
            (Operation::AllGather, (nodes - 1) * count),
            (Operation::ReduceScatter, (nodes - 1) * count),
            (Operation::Scatter, (nodes - 1) * count),
        ] {
            let schedules = verify(&layout, &problem(operation, count, 3, false), slice);
            for (rank, schedule) in schedules.iter().enumerate() {
                let messages = network_messages(&layout, rank, schedule);
                assert!(
                    messages.iter().sum::<usize>() <= most,
                    "{operation:?} on rank {rank} of {nodes} nodes"
                );
                let has_blocks = !matches!(operation, Operation::AllReduce | Operation::Broadcast);
                assert!(
                    !has_blocks || messages.iter().all(|&len| len == slice),
                    "{operation:?}: {messages:?}"
                );
            }
        }
    }
}
