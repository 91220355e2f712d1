//! What planning needs to know about where the ranks are. It is the same on every rank.

use super::Link;

/// How many subtrees meet at each level of a tree. Reductions need powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Radix {
    /// Within a node.
    pub near: usize,
    /// Between nodes.
    pub far: usize,
}

/// The ranks of a communicator, by node, and the links between them.
#[derive(Clone, Debug)]
pub struct Site {
    /// By rank.
    nodes: Vec<u32>,
    /// The ranks, by node and then in order, and where each node's start.
    by_node: Vec<usize>,
    starts: Vec<usize>,
    /// The largest power of two such that no aligned run of that many ranks leaves a node.
    pub(super) aligned: usize,
    /// The most ranks on a node.
    pub(super) fullest: usize,
    pub(super) near: Link,
    pub(super) far: Link,
    pub(super) any_order: bool,
}

impl Site {
    /// `nodes` gives each rank's node, numbered from 0. With `any_order`, reductions may use rings.
    pub fn new(nodes: Vec<u32>, near: Link, far: Link, any_order: bool) -> Self {
        let mut by_node: Vec<usize> = (0..nodes.len()).collect();
        by_node.sort_by_key(|&rank| nodes[rank]);
        let sizes = || by_node.chunk_by(|&a, &b| nodes[a] == nodes[b]).map(<[usize]>::len);
        let ends = sizes().scan(0, |end, size| {
            *end += size;
            Some(*end)
        });
        let starts = [0].into_iter().chain(ends).collect();
        let edges = (1..nodes.len()).filter(|&rank| nodes[rank] != nodes[rank - 1]);
        let aligned = edges.map(|rank| 1 << rank.trailing_zeros()).min().unwrap_or(usize::MAX);
        let fullest = sizes().max().unwrap_or(0);
        Self { nodes, by_node, starts, aligned, fullest, near, far, any_order }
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

    pub(super) fn ranks_on(&self, node: usize) -> &[usize] {
        &self.by_node[self.starts[node]..self.starts[node + 1]]
    }

    /// All ranks in a circle that enters and leaves each node once.
    pub(super) fn circle(&self) -> &[usize] {
        &self.by_node
    }

    /// The radix for joining subtrees of `span` ranks, and whether that stays within nodes.
    fn radix_at(&self, span: usize, radix: Radix) -> (usize, bool) {
        match span < self.aligned {
            true => (radix.near.min(self.aligned / span), self.node_count() > 1),
            false => (radix.far, false),
        }
    }

    /// The radices of a tree's levels below the top one, which joins whatever subtrees are left.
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

    /// The radices with which as many as possible of `ranks` halve a vector. Only the last need
    /// not be a power of two, and fewer ranks are left over than one of its subtrees has.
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
