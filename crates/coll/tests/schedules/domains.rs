//! Schedules on nodes that have several sockets, NUMA nodes and level 3 caches.

use allfold_coll::plan::{self, LinkModel, Locality, RankLayout};
use allfold_engine::{Action, Operation};
use proptest::prelude::*;

use crate::{OPERATIONS, cluster, placement, problem, schedules, verify};

/// The cores in a socket, in a NUMA node and in a cache.
type Shape = [usize; 3];

/// Two sockets of 64 and of 96 cores with chiplets, and two of 56 with one cache each.
const SERVERS: [Shape; 3] = [[64, 16, 8], [96, 24, 8], [56, 14, 56]];

fn bound_by_core(nodes: usize, shape: Shape) -> RankLayout {
    let each = 2 * shape[0];
    let locality = |rank: usize| Locality(shape.map(|cores| Some((rank % each / cores * cores) as u16)));
    cluster(nodes * each, each).with_localities(&(0..nodes * each).map(locality).collect::<Vec<_>>())
}

/// The elements that leave their groups of so many `cores`, in all. A send to several ranks is read by each.
fn traffic(layout: &RankLayout, operation: Operation, count: usize, cores: usize) -> usize {
    let problem = problem(operation, count, 5, false);
    let mut total = 0;
    for (rank, schedule) in schedules(layout, &problem, plan::choose(layout, &problem)).iter().enumerate() {
        for step in schedule.rounds.iter().flatten() {
            if let Action::Send { to, .. } = &step.action {
                total += step.count * to.iter().filter(|&&peer| peer / cores != rank / cores).count();
            }
        }
    }
    total
}

#[test]
fn the_chosen_schedules_are_right_on_nodes_of_112_128_and_192_cores() {
    for layout in SERVERS.into_iter().flat_map(|shape| [1, 2].map(|nodes| bound_by_core(nodes, shape))) {
        for operation in OPERATIONS {
            for bytes in [8usize, 32 << 10, 2 << 20] {
                let blocks = if OPERATIONS[4..].contains(&operation) { layout.size() } else { 1 };
                let problem = problem(operation, (bytes / 4).div_ceil(blocks), 101, false);
                verify(&layout, &problem, plan::choose(&layout, &problem));
            }
        }
    }
}

#[test]
fn a_long_broadcast_enters_each_domain_once() {
    let count = 1 << 20;
    for shape in SERVERS {
        for cores in shape {
            let others = 2 * shape[0] / cores - 1;
            assert_eq!(traffic(&bound_by_core(1, shape), Operation::Broadcast, count, cores), others * count);
        }
    }
}

#[test]
fn a_long_all_reduce_combines_within_caches_and_sockets_first() {
    let (count, shape) = (1 << 20, SERVERS[0]);
    let (bound, unbound) = (bound_by_core(1, shape), cluster(128, 128));
    for cores in [shape[2], shape[0]] {
        // No algorithm sends less than this out of each domain, on average.
        let domains = 128 / cores;
        assert_eq!(traffic(&bound, Operation::AllReduce, count, cores), 2 * count * (domains - 1));
    }
    assert!(
        traffic(&unbound, Operation::AllReduce, count, 8) > traffic(&bound, Operation::AllReduce, count, 8)
    );
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]
    #[test]
    fn every_algorithm_is_right_with_any_binding(
        runs in prop::collection::vec((0..2u32, prop_oneof![1..9usize, Just(8), Just(16)]), 1..4),
        (cores, is_cyclic, unbound) in (prop::array::uniform3(1..10usize), any::<bool>(), 0..6usize),
        (operation, count, root) in (prop::sample::select(&OPERATIONS[..4]), 0..100_000usize, 0..64usize),
    ) {
        let nodes = placement(runs);
        let domain = |rank: usize, level: usize| if is_cyclic { rank % cores[level] } else { rank / cores[level] };
        let locality = |rank| Locality([0, 1, 2].map(|level| (level != unbound).then_some(domain(rank, level) as u16)));
        let localities: Vec<Locality> = (0..nodes.len()).map(locality).collect();
        let problem = problem(operation, count, root % nodes.len(), false);
        let layout = RankLayout::new(nodes, LinkModel::MEMORY, LinkModel::RDMA, false).with_localities(&localities).with_multicast();
        plan::candidates(&layout, &problem).into_iter().for_each(|algorithm| verify(&layout, &problem, algorithm));
    }
}
