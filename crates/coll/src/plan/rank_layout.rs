//! The placement of ranks on nodes, as the planner sees it. It is the same on every rank.

use allfold_sys::Locality;

use super::LinkModel;
use super::domains::{DomainLevel, aligned_run};

/// The radix of a tree: how many subtrees are joined at each level. Reductions need powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Radix {
    /// Within a node. Unless it covers the whole node, no level spans more domains than it must.
    pub intra: usize,
    /// Between nodes.
    pub inter: usize,
}

/// The ranks of a communicator, by node, and the links between them.
#[derive(Clone, Debug)]
pub struct RankLayout {
    /// By rank.
    nodes: Vec<u32>,
    /// The ranks, sorted by node and then by rank. `starts` has the index at which each node begins.
    by_node: Vec<usize>,
    starts: Vec<usize>,
    /// The largest power of two such that every aligned group of that many consecutive ranks is on one node.
    pub(super) aligned: usize,
    /// The most ranks on a node.
    pub(super) max_ppn: usize,
    /// How the nodes are divided, from the outermost level.
    pub(super) domain_levels: Vec<DomainLevel>,
    pub(super) intra: LinkModel,
    pub(super) inter: LinkModel,
    pub(super) any_order: bool,
    pub(super) has_multicast: bool,
}

impl RankLayout {
    /// `nodes` gives each rank's node, numbered from 0. With `any_order`, reductions may use rings.
    pub fn new(nodes: Vec<u32>, intra: LinkModel, inter: LinkModel, any_order: bool) -> Self {
        let mut by_node: Vec<usize> = (0..nodes.len()).collect();
        by_node.sort_by_key(|&rank| nodes[rank]);
        let sizes = || by_node.chunk_by(|&a, &b| nodes[a] == nodes[b]).map(<[usize]>::len);
        let ends = sizes().scan(0, |end, size| {
            *end += size;
            Some(*end)
        });
        let starts = [0].into_iter().chain(ends).collect();
        let aligned = aligned_run(&nodes);
        let max_ppn = sizes().max().unwrap_or(0);
        Self {
            nodes,
            by_node,
            starts,
            aligned,
            max_ppn,
            domain_levels: Vec::new(),
            intra,
            inter,
            any_order,
            has_multicast: false,
        }
    }

    /// Lets schedules follow the sockets, NUMA nodes and caches that the ranks are bound to.
    pub fn with_localities(self, by_rank: &[Locality]) -> Self {
        Self { domain_levels: DomainLevel::all(&self.nodes, self.node_count(), by_rank), ..self }
    }

    /// Lets schedules use [`Multicast`](allfold_engine::VirtualChannel::Multicast). The nodes must then be those
    /// that the ranks really share memory on.
    pub fn with_multicast(self) -> Self {
        Self { has_multicast: true, ..self }
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    /// The node that `rank` is on.
    pub fn node_of(&self, rank: usize) -> usize {
        self.nodes[rank] as usize
    }

    pub(super) fn node_count(&self) -> usize {
        self.starts.len() - 1
    }

    /// The ranks of `node`, in ascending order.
    pub fn ranks_on(&self, node: usize) -> &[usize] {
        &self.by_node[self.starts[node]..self.starts[node + 1]]
    }

    /// All ranks, in the order of a ring that enters and leaves each node once.
    pub(super) fn ring_order(&self) -> &[usize] {
        &self.by_node
    }

    /// The radix of the level that joins subtrees of `span` ranks, and whether that level saves traffic
    /// between nodes or domains.
    fn radix_at(&self, span: usize, radix: Radix) -> (usize, bool) {
        if span >= self.aligned {
            return (radix.inter, false);
        }
        let covers_node = radix.intra >= self.aligned.min(self.size());
        match self.domain_levels.iter().rfind(|level| span < level.aligned && !covers_node) {
            Some(level) => (radix.intra.min(level.aligned / span), true),
            None => (radix.intra.min(self.aligned / span), self.node_count() > 1),
        }
    }

    /// The radices of a tree's levels, from the bottom. The top level is left out: it joins all remaining
    /// subtrees.
    pub(super) fn tree_levels(&self, radix: Radix) -> Vec<usize> {
        let (mut levels, mut span) = (Vec::new(), 1);
        loop {
            let (next, _) = self.radix_at(span, radix);
            if span * next >= self.size() {
                return levels;
            }
            levels.push(next);
            span *= next;
        }
    }

    /// The radices of the largest binary block that `ranks` can form. All but the last are powers of two.
    pub(super) fn halving_levels(&self, ranks: usize, radix: Radix) -> Vec<usize> {
        let (mut levels, mut span) = (Vec::new(), 1);
        loop {
            let (mut next, saves_traffic) = self.radix_at(span, radix);
            while saves_traffic && next > 2 && ranks < 2 * span * next {
                next /= 2;
            }
            if ranks < 2 * span * next {
                levels.push(ranks / span);
                return levels;
            }
            levels.push(next);
            span *= next;
        }
    }
}
