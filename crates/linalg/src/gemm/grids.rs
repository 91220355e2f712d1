//! Process grids for a product, and the communication lower bounds that they are compared with.

use super::Problem;
use super::strategy::MESSAGE;

/// A grid that leaves more than this share of the ranks idle must be faster, not just communicate less.
const MAX_IDLE_SHARE: f64 = 0.05;

/// What a product would communicate under SUMMA, the 2-D algorithm that plans are compared with.
#[derive(Clone, Copy, Debug)]
pub struct Summa {
    /// P and Q.
    pub grid: [usize; 2],
    /// The elements that a rank receives.
    pub words: f64,
}

/// The sizes of the blocks of A, B and C that an m x n x k sub-product touches.
pub(super) fn operand_blocks([m, n, k]: [f64; 3]) -> [f64; 3] {
    [m * k, k * n, m * n]
}

impl Problem {
    fn sides(&self, grid: [usize; 3]) -> [f64; 3] {
        [0, 1, 2].map(|dimension| self.shape[dimension].div_ceil(grid[dimension]) as f64)
    }

    /// An estimate of the elements that a rank touches, counting repeats, if it may buffer `capacity`
    /// elements.
    fn touched_within(&self, grid: [usize; 3], capacity: f64) -> f64 {
        let sides = self.sides(grid);
        let [a, b, c] = operand_blocks(sides);
        // One operand's block is stationary while the others stream past. It needs no buffer if no other rank
        // shares it.
        if grid.contains(&1) || 3.0 * a.min(b).min(c) <= capacity {
            return a + b + c;
        }
        let tile = (capacity / 6.0).sqrt().max(1.0);
        a * (sides[1] / tile).ceil() + b * (sides[0] / tile).ceil() + c
    }

    /// The grids that are worth costing in full.
    pub(super) fn candidate_grids(&self) -> Vec<[usize; 3]> {
        let ([m, n, k], ranks) = (self.shape, self.ranks);
        let capacity = self.limit.map_or(f64::INFINITY, |bytes| (bytes / self.element as u64) as f64);
        // Three candidates: the least communication without the limit, the least within it, and the fastest
        // grid that leaves ranks idle.
        let mut best = [(f64::INFINITY, None); 3];
        for (pm, pn) in (1..=ranks.min(m)).flat_map(|pm| (1..=(ranks / pm).min(n)).map(move |pn| (pm, pn))) {
            for grid in [[pm, pn, (ranks / (pm * pn)).min(k)], [pm, pn, 1]] {
                let used = (pm * pn * grid[2]) as f64;
                let mut consider = |candidate: usize, cost: f64| {
                    if cost < best[candidate].0 {
                        best[candidate] = (cost, Some(grid));
                    }
                };
                if used >= (1.0 - MAX_IDLE_SHARE) * ranks as f64 {
                    consider(0, self.touched_within(grid, f64::INFINITY) / used);
                    consider(1, self.touched_within(grid, capacity) / used);
                } else {
                    let (sides, peers) = (self.sides(grid), (pm + pn + grid[2]) as f64);
                    let shared = [pn, pm, grid[2]].map(|sharers| 1.0 - 1.0 / sharers as f64);
                    let moved: f64 = operand_blocks(sides)
                        .iter()
                        .zip(shared)
                        .map(|(operand_block, shared)| operand_block * shared)
                        .sum();
                    consider(
                        2,
                        2.0 * sides.iter().product::<f64>() + self.word_cost() * moved + MESSAGE * peers,
                    );
                }
            }
        }
        let mut grids: Vec<_> = best.into_iter().filter_map(|(_, grid)| grid).collect();
        grids.dedup();
        grids
    }

    /// The fewest elements that the busiest rank can touch (Al Daas et al., arXiv:2205.13407).
    pub fn least_touched(&self) -> f64 {
        let mut sizes = self.shape.map(|size| size as f64);
        sizes.sort_by(f64::total_cmp);
        let ([k, n, m], p) = (sizes, self.ranks as f64);
        if p <= m / n {
            (m * n + m * k) / p + n * k
        } else if p <= m * n / (k * k) {
            2.0 * (m * n * k * k / p).sqrt() + m * n / p
        } else {
            3.0 * (m * n * k / p).cbrt().powi(2)
        }
    }

    /// A rank's even share of the three matrices, in elements.
    pub fn share(&self) -> f64 {
        operand_blocks(self.shape.map(|size| size as f64)).iter().sum::<f64>() / self.ranks as f64
    }

    /// A lower bound on the elements that the busiest rank moves, given that it holds its share already. With
    /// a memory of S elements it must also move 2 m n k / (p √S) - 2 S.
    pub fn least_moved(&self) -> f64 {
        let work = self.shape.iter().map(|&size| size as f64).product::<f64>() / self.ranks as f64;
        let memory = self.limit.map(|bytes| self.share() + (bytes / self.element as u64) as f64);
        let memory_bound = memory.map_or(0.0, |memory| 2.0 * work / memory.sqrt() - 2.0 * memory);
        (self.least_touched() - self.share()).max(memory_bound).max(0.0)
    }

    /// SUMMA on its best 2-D grid of all ranks.
    pub fn summa(&self) -> Summa {
        let received = |p: usize| {
            let q = self.ranks / p;
            let [a, b, _] = operand_blocks(self.sides([p, q, 1]));
            Summa { grid: [p, q], words: a * (1.0 - 1.0 / q as f64) + b * (1.0 - 1.0 / p as f64) }
        };
        let grids = (1..=self.ranks).filter(|&p| self.ranks.is_multiple_of(p)).map(received);
        grids.min_by(|a, b| a.words.total_cmp(&b.words)).expect("one row of ranks is a grid")
    }
}
