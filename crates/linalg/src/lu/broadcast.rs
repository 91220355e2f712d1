//! The panel broadcast along a process row, with HPL's topologies.
//!
//! A panel is pipelined in segments, which each rank forwards as they arrive. Ranks are numbered from the
//! panel's owner, so rank 1 is the one that factors the next panel.

/// HPL's BCAST. Each rank receives the panel once, and the variants differ in who sends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Broadcast {
    /// The topology.
    pub topology: BcastTopology,
    /// Whether rank 1 receives first and forwards nothing: the variants that HPL calls "modified".
    pub is_modified: bool,
}

/// The topology of a broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BcastTopology {
    /// Along one chain.
    Ring,
    /// Along two chains of half the length.
    TwoRings,
    /// Each segment enters the ring at another rank, so that all links are busy from the start.
    Long,
}

/// What one rank does with one segment.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Hop {
    pub(super) segment: usize,
    pub(super) from: Option<usize>,
    pub(super) to: Vec<usize>,
}

/// The sender of a segment.
struct Source {
    rank: usize,
    /// How many ranks have forwarded the segment since its owner.
    distance: usize,
}

impl Broadcast {
    /// How many segments a panel of `bytes` makes among `ranks`.
    pub(super) fn segments(self, bytes: usize, ranks: usize) -> usize {
        let wanted = if ranks <= 2 { 1 } else { bytes.div_ceil(1 << 20).clamp(1, 64) };
        if self.topology == BcastTopology::Long {
            wanted.next_multiple_of(self.ring(ranks).len().max(1))
        } else {
            wanted
        }
    }

    /// The ranks that forward segments.
    fn ring(self, ranks: usize) -> std::ops::Range<usize> {
        1 + usize::from(self.is_modified)..ranks
    }

    /// Where `rank` gets `segment` from.
    fn source(self, rank: usize, ranks: usize, segment: usize) -> Source {
        let ring = self.ring(ranks);
        let Some(place) = rank.checked_sub(ring.start) else { return Source { rank: 0, distance: 0 } };
        let distance = match self.topology {
            BcastTopology::Ring => place,
            BcastTopology::TwoRings => place % ring.len().div_ceil(2),
            BcastTopology::Long => (place + ring.len() - segment % ring.len()) % ring.len(),
        };
        let previous = ring.start + (place + ring.len() - 1) % ring.len();
        Source { rank: if distance == 0 { 0 } else { previous }, distance }
    }

    /// The work of `rank`, in an order on which each sender and its receiver agree.
    pub(super) fn hops(self, rank: usize, ranks: usize, segments: usize) -> Vec<Hop> {
        let hop = |segment| Hop {
            segment,
            from: (rank > 0).then(|| self.source(rank, ranks, segment).rank),
            to: (1..ranks).filter(|&other| self.source(other, ranks, segment).rank == rank).collect(),
        };
        let mut hops: Vec<Hop> = (0..segments).map(hop).collect();
        hops.sort_by_key(|hop| self.source(rank, ranks, hop.segment).distance);
        hops
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all() -> impl Iterator<Item = Broadcast> {
        let routes = [BcastTopology::Ring, BcastTopology::TwoRings, BcastTopology::Long].into_iter();
        routes.flat_map(|topology| [false, true].map(|is_modified| Broadcast { topology, is_modified }))
    }

    #[test]
    fn senders_and_receivers_agree_on_the_order() {
        for (broadcast, ranks) in all().flat_map(|broadcast| (1..12).map(move |ranks| (broadcast, ranks))) {
            let segments = broadcast.segments(13 << 20, ranks);
            let hops: Vec<_> = (0..ranks).map(|rank| broadcast.hops(rank, ranks, segments)).collect();
            for (from, to) in (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to))) {
                let sent = hops[from].iter().filter(|hop| hop.to.contains(&to)).map(|hop| hop.segment);
                let expected = hops[to].iter().filter(|hop| hop.from == Some(from)).map(|hop| hop.segment);
                assert!(sent.eq(expected), "{broadcast:?} among {ranks}, from {from} to {to}");
            }
        }
    }

    #[test]
    fn each_variant_has_its_own_route() {
        let served = |broadcast: Broadcast| broadcast.hops(0, 8, 3).swap_remove(2).to;
        let expected: [&[usize]; 6] = [&[1], &[1, 2], &[1, 5], &[1, 2, 5], &[3], &[1, 4]];
        assert_eq!(all().map(served).collect::<Vec<_>>(), expected);
    }
}
