//! How threads share a product: tiles of C, in one work queue for each NUMA node, with work stealing.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::ranges::pieces;

/// The columns of an allocation are interleaved over the NUMA nodes in stripes of this many.
pub(super) const STRIPE: usize = 1024;

/// Rows and columns of C.
type Tile = [Range<usize>; 2];

pub(super) struct Tiles {
    /// For each NUMA node, its tiles and the number taken.
    queues: Vec<(Vec<Tile>, AtomicUsize)>,
}

impl Tiles {
    /// Tiles an m x n matrix that starts at column `origin` of its allocation.
    pub(super) fn new([m, n]: [usize; 2], origin: usize, threads: usize, domains: usize) -> Self {
        // Extra tiles balance the load, but each tile packs its own operands, so tiles must be large.
        let count = threads * (m * n / (threads << 21)).clamp(1, 4);
        let mut queues: Vec<_> = (0..domains).map(|_| (Vec::new(), AtomicUsize::new(0))).collect();
        let cut =
            |len: usize, parts: usize, unit| pieces(0..len, len.div_ceil(parts).next_multiple_of(unit), unit);
        if domains > 1 && n >= domains * STRIPE {
            let stripes = origin / STRIPE..(origin + n).div_ceil(STRIPE);
            let down = (4 * threads).div_ceil(stripes.len());
            for stripe in stripes {
                let cols = (stripe * STRIPE).saturating_sub(origin)..n.min((stripe + 1) * STRIPE - origin);
                queues[stripe % domains].0.extend(cut(m, down, 24).map(|rows| [rows, cols.clone()]));
            }
        } else {
            let divisors = (1..=count).filter(|&down| count.is_multiple_of(down));
            let down = divisors.min_by_key(|down| m / down + n / (count / down)).unwrap_or(1);
            for cols in cut(n, count / down, 8) {
                queues[0].0.extend(cut(m, down, 24).map(|rows| [rows, cols.clone()]));
            }
        }
        Self { queues }
    }

    /// Takes the next tile from the queue of NUMA node `domain`, or else steals one from another node's.
    pub(super) fn next(&self, domain: usize) -> Option<Tile> {
        let mut queues = self.queues[domain..].iter().chain(&self.queues[..domain]);
        queues.find_map(|(tiles, taken)| tiles.get(taken.fetch_add(1, Ordering::Relaxed)).cloned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_cover_the_matrix_and_start_at_home() {
        for (m, n, origin, threads, domains) in
            [(100, 7, 0, 3, 1), (900, 5000, 700, 8, 2), (5, 9000, 0, 64, 4)]
        {
            let tiles = Tiles::new([m, n], origin, threads, domains);
            let all: Vec<_> = std::iter::from_fn(|| tiles.next(domains - 1)).collect();
            assert_eq!((origin + all[0][1].start) / STRIPE % domains, domains - 1);
            let mut covered = vec![0; m * n];
            for [rows, cols] in all {
                for col in cols {
                    for row in rows.clone() {
                        covered[row + col * m] += 1;
                    }
                }
            }
            assert!(covered.iter().all(|&times| times == 1));
        }
    }
}
