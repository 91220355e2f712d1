//! Each node's bandwidth while all nodes send at once, in pairs that change from round to round.
//!
//! A node behind a weak uplink is slow with nearly every partner, and each of those partners only in that
//! round. So a node's figure is its median over the rounds.

use std::time::{Duration, Instant};

use allfold_coll::{Communicator, raw};
use allfold_core::Result;

use super::metric::{Contribution, Kind, Metric, Reading, upper_median};
use super::{count_wrong, fill, injected};
use crate::ranks;

const MAX_ROUNDS: usize = 8;
/// The most ranks of a node that send. More than one are needed to fill several adapters.
const MAX_STREAMS: usize = 8;
const MESSAGE_WORDS: usize = 1 << 19;
const BUDGET: Duration = Duration::from_millis(80);

/// Rounds of a round-robin tournament among `nodes`. If not all are played, those that are lie evenly apart, so
/// that each node's partners are spread over the cluster.
#[derive(Clone, Copy)]
struct Pairings {
    nodes: usize,
}

impl Pairings {
    /// The rounds of the whole tournament, which is an odd number.
    fn all_rounds(self) -> usize {
        (self.nodes - 1) | 1
    }

    fn rounds(self) -> usize {
        if self.nodes == 1 { 0 } else { self.all_rounds().min(MAX_ROUNDS) }
    }

    /// With an odd number of nodes, one has no partner. Rounds after [`Self::rounds`] have other pairs again.
    fn partner(self, round: usize, node: usize) -> Option<usize> {
        let (all, played) = (self.all_rounds(), self.rounds());
        let pivot = (round % played * all / played + round / played) % all;
        // The circle method: partners lie opposite each other about the pivot, which meets the last node.
        if node == all {
            Some(pivot)
        } else if node == pivot {
            (all < self.nodes).then_some(all)
        } else {
            Some((2 * pivot + all - node) % all)
        }
    }
}

/// One rank's part in loading the network.
pub(crate) struct Load {
    pairings: Pairings,
    ranks_by_node: Vec<Vec<usize>>,
    /// How many ranks of each node send. It is the same on all, so that uneven nodes can be compared.
    pub streams: usize,
}

impl Load {
    /// There is none on a single node.
    pub(crate) fn new(world: &Communicator) -> Option<Self> {
        let ranks_by_node = ranks::by_node(world);
        let streams = ranks_by_node.iter().map(Vec::len).fold(MAX_STREAMS, usize::min);
        let pairings = Pairings { nodes: ranks_by_node.len() };
        (pairings.rounds() > 0).then_some(Self { pairings, ranks_by_node, streams })
    }

    pub(crate) fn rounds(&self) -> usize {
        self.pairings.rounds()
    }

    /// Each node's median over all rounds, in GB/s each way. Collective.
    pub(crate) fn measure(&self, world: &Communicator) -> Result<Metric> {
        let rounds = (0..self.rounds()).map(|round| self.round(world, round, injected::budget(BUDGET)));
        Ok(medians(&rounds.collect::<Result<Vec<_>>>()?))
    }

    /// The ranks that send are spread over a node's ranks, and so over its sockets and adapters.
    fn rank_of(&self, node: usize, stream: usize) -> usize {
        let ranks = &self.ranks_by_node[node];
        ranks[stream * ranks.len() / self.streams]
    }

    /// Loads all links for about `budget`. Collective.
    pub(crate) fn round(&self, world: &Communicator, round: usize, budget: Duration) -> Result<Metric> {
        let topology = raw::topology(world);
        let node = topology.node_of(world.rank());
        let stream = (0..self.streams).find(|&stream| self.rank_of(node, stream) == world.rank());
        let peer = self.pairings.partner(round, node).zip(stream).map(|(other, it)| self.rank_of(other, it));
        let mut exchange = peer.map(|peer| Exchange::connect(world, peer)).transpose()?;
        world.barrier()?;
        let own = exchange.as_mut().map(|exchange| exchange.run(budget)).transpose()?;
        let mut metric = Metric::gather(world, Kind::LoadedBandwidth, own.into_iter().collect())?;
        for reading in &mut metric.readings {
            let pair = [Some(reading.node), self.pairings.partner(round, reading.node)];
            let hosts = pair.iter().flatten().map(|&node| topology.host_of(self.rank_of(node, 0)));
            reading.value = injected::rate(metric.kind, &hosts.collect::<Vec<_>>(), reading.value);
        }
        Ok(metric)
    }
}

fn medians(rounds: &[Metric]) -> Metric {
    let mut all: Vec<&Reading> = rounds.iter().flat_map(|round| &round.readings).collect();
    all.sort_by_key(|reading| reading.node);
    let median = |of_node: &[&Reading]| Reading {
        value: upper_median(of_node.iter().map(|reading| reading.value)),
        errors: of_node.iter().map(|reading| reading.errors).sum(),
        ..of_node[0].clone()
    };
    Metric {
        kind: Kind::LoadedBandwidth,
        readings: all.chunk_by(|a, b| a.node == b.node).map(median).collect(),
    }
}

/// Two ranks that swap messages. Each sends what it last received, so a wrong word stays wrong, and one
/// verification covers all messages.
struct Exchange<'a> {
    world: &'a Communicator,
    peer: usize,
    /// The first word of the lower rank's message says whether it is the last.
    held: Vec<u64>,
    spare: Vec<u64>,
    swaps: usize,
}

impl<'a> Exchange<'a> {
    /// The first swap makes the connection and registers the buffers, and so is not timed.
    fn connect(world: &'a Communicator, peer: usize) -> Result<Self> {
        let (mut held, spare) = (vec![0; MESSAGE_WORDS], vec![0; MESSAGE_WORDS]);
        fill(&mut held[1..], world.rank() * MESSAGE_WORDS);
        let mut exchange = Self { world, peer, held, spare, swaps: 0 };
        exchange.swap()?;
        exchange.swap()?;
        Ok(exchange)
    }

    fn swap(&mut self) -> Result<()> {
        let Self { world, peer, held, spare, .. } = self;
        world.scope(|scope| {
            scope.send(held, *peer)?;
            scope.recv(spare, *peer).map(drop)
        })?;
        std::mem::swap(held, spare);
        self.swaps += 1;
        Ok(())
    }

    fn run(&mut self, budget: Duration) -> Result<Contribution> {
        let (start, before, leads) = (Instant::now(), self.swaps, self.world.rank() < self.peer);
        let mut is_last = false;
        while !is_last {
            let is_due = start.elapsed() >= budget;
            self.held[0] = is_due.into();
            self.swap()?;
            is_last = if leads { is_due } else { self.held[0] != 0 };
        }
        let bytes = (self.swaps - before) * MESSAGE_WORDS * size_of::<u64>();
        let rate = bytes as f64 / start.elapsed().as_secs_f64() / 1e9;
        let origin = if self.swaps.is_multiple_of(2) { self.world.rank() } else { self.peer };
        // Either end may have spoiled a word, so both count it.
        let (own, mut theirs) = ([count_wrong(&self.held[1..], origin * MESSAGE_WORDS)], [0u64]);
        self.world.scope(|scope| {
            scope.send(&own, self.peer)?;
            scope.recv(&mut theirs, self.peer).map(drop)
        })?;
        Ok(Contribution { part: None, cores: None, rate, errors: own[0] + theirs[0] })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::survey::comparison::among_nodes;

    #[test]
    fn pairs_are_mutual_and_new_in_each_of_a_bounded_number_of_rounds() {
        for nodes in (2..20).chain([1000, 4097]) {
            let (pairings, mut met) = (Pairings { nodes }, BTreeSet::new());
            assert!(pairings.rounds() <= MAX_ROUNDS);
            for round in 0..pairings.rounds() {
                let pairs = (0..nodes).filter_map(|node| Some((node, pairings.partner(round, node)?)));
                assert_eq!(pairs.clone().count(), nodes / 2 * 2);
                for (node, partner) in pairs {
                    assert_eq!(pairings.partner(round, partner), Some(node));
                    assert!(node != partner && met.insert((node, partner)), "{nodes} {round} {node}");
                }
            }
            assert!(nodes > MAX_ROUNDS || met.len() == nodes * (nodes - 1));
        }
    }

    #[test]
    fn a_weak_uplink_names_the_nodes_of_its_switch_and_no_other() {
        for (nodes, per_switch, weak) in
            [(12, 4, 1), (64, 16, 0), (999, 32, 7), (1024, 32, 16), (4096, 24, 170)]
        {
            let (pairings, switch) = (Pairings { nodes }, |node: usize| node / per_switch);
            let round = |round| {
                let pairs = (0..nodes).filter_map(|node| Some((node, pairings.partner(round, node)?)));
                let crosses = |&(a, b): &(usize, usize)| (switch(a) == weak) != (switch(b) == weak);
                // The pairs that cross the uplink share it, and it carries a quarter of the switch's ports.
                let share = per_switch as f64 / 4.0 / (pairs.clone().filter(crosses).count() / 2) as f64;
                let reading = |pair: (usize, usize)| Reading {
                    node: pair.0,
                    value: if crosses(&pair) { share.min(1.0) } else { 1.0 },
                    ..Reading::default()
                };
                Metric { kind: Kind::LoadedBandwidth, readings: pairs.map(reading).collect() }
            };
            let compared = among_nodes(&medians(&(0..pairings.rounds()).map(round).collect::<Vec<_>>()));
            let named: Vec<usize> = compared.iter().filter(|it| it.is_outlier()).map(|it| it.node).collect();
            assert_eq!(named, Vec::from_iter((0..nodes).filter(|&node| switch(node) == weak)), "{nodes}");
        }
    }
}
