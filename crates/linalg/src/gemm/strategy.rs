//! One way to partition a product among ranks, and its cost for any number of steps.
//!
//! Each of m, n and k is divided into parts, and a *worker* multiplies one part of each. For that it needs
//! one *operand block* of each of A, B and C. It receives its blocks of A and B straight from the ranks that
//! hold them, and sends its block of C straight to the holders of C. A matrix that is too unevenly
//! distributed for that is redistributed to a balanced layout first, or for C afterwards.
//!
//! Costs are in units of the time of one flop.

use super::grids::operand_blocks;
use super::{Problem, WorkspaceSize};
use crate::cpu::{KC, scratch_bytes};
use crate::layout::{Axis, Block, Layout};
use crate::transfer::{Dimension, Edge, Load, Redistribution};

/// The cost of a message, of copying an element, and of one pass of the BLAS over an element.
pub(super) const MESSAGE: f64 = 1e5;
pub(super) const COPY: f64 = 40.0;
const PASS: f64 = 8.0;

/// The index of C among the matrices A, B and C.
pub(super) const C: usize = 2;
/// For each of A, B and C, the dimension that it lacks: n, m and k. All workers along that dimension share an
/// operand block.
const LACKS: [usize; 3] = [1, 0, 2];
/// For each dimension, the two matrices that have it.
const HAVE: [[usize; 2]; 3] = [[0, 2], [1, 2], [0, 1]];

/// The 3-D partition of a product: which rank multiplies which parts of m, n and k.
#[derive(Clone)]
pub(super) struct Partition {
    parts: [Axis; 3],
    /// The rank of each worker, with k varying fastest.
    workers: Vec<usize>,
}

impl Partition {
    /// Consecutive, nearly equal parts on the first ranks.
    pub(super) fn even(problem: &Problem, grid: [usize; 3]) -> Self {
        let parts = [0, 1, 2].map(|dimension| Axis::even(problem.shape[dimension], grid[dimension], 1));
        Self { parts, workers: (0..grid.iter().product()).collect() }
    }

    /// The partition in which `matrix` is stationary. There is none if a rank holds two of its blocks.
    pub(super) fn with_stationary(problem: &Problem, matrix: usize, layout: &Layout) -> Option<Self> {
        let mut seen = vec![false; problem.ranks];
        for (rank, _) in layout.holdings() {
            if seen[rank] {
                return None;
            }
            seen[rank] = true;
        }
        let stored = problem.stored(matrix);
        let parts = [0, 1, 2].map(|dimension| match stored.iter().position(|&other| other == dimension) {
            Some(side) => layout.axes[side].clone(),
            None => Axis::even(problem.shape[dimension], 1, 1),
        });
        let [pm, pn, pk] = parts.each_ref().map(Axis::nprocs);
        let place = |worker: usize| [worker / (pn * pk), worker / pk % pn, worker % pk];
        let workers =
            (0..pm * pn * pk).map(|worker| layout.holders(stored.map(|d| place(worker)[d]))[0] as usize);
        Some(Self { workers: workers.collect(), parts })
    }

    pub(super) fn grid(&self) -> [usize; 3] {
        self.parts.each_ref().map(Axis::nprocs)
    }

    /// The rank of the `sharer`th worker that uses an operand block of `matrix`.
    fn worker(&self, problem: &Problem, matrix: usize, operand_block: Block, sharer: usize) -> usize {
        let ([_, pn, pk], [rows, cols], mut place) = (self.grid(), problem.stored(matrix), [sharer; 3]);
        [place[rows], place[cols]] = operand_block;
        self.workers[(place[0] * pn + place[1]) * pk + place[2]]
    }

    /// The layout in which each operand block of `matrix` is replicated on all the workers that use it.
    fn operand_blocks(&self, problem: &Problem, matrix: usize) -> Layout {
        let axes = problem.stored(matrix).map(|dimension| self.parts[dimension].clone());
        Layout::new(axes, self.grid()[LACKS[matrix]], |operand_block, sharer| {
            self.worker(problem, matrix, operand_block, sharer)
        })
    }

    /// The planner's own layout: each operand block of an even partition is split among the workers that use
    /// it.
    pub(super) fn balanced(&self, problem: &Problem, matrix: usize) -> Layout {
        let (grid, stored) = (self.grid(), problem.stored(matrix));
        let (sharers, [rows, cols]) = (grid[LACKS[matrix]], stored.map(|d| problem.shape[d] / grid[d]));
        // Splitting by columns is preferred, since whole columns are sent without packing.
        let cuts = if cols >= rows.min(64 * sharers) { [1, sharers] } else { [sharers, 1] };
        let axes = [0, 1].map(|side| Axis::even(problem.shape[stored[side]], grid[stored[side]], cuts[side]));
        Layout::new(axes, 1, |[row, col], _| {
            self.worker(problem, matrix, [row / cuts[0], col / cuts[1]], row % cuts[0] + col % cuts[1])
        })
    }

    /// Whether the busiest holder of `matrix` would send much less if the matrix were balanced first.
    pub(super) fn is_unbalanced(&self, problem: &Problem, matrix: usize, layout: &Layout) -> bool {
        let mut held = vec![0.0; problem.ranks];
        for (rank, block) in layout.holdings() {
            held[rank] += layout.block_len(block) as f64;
        }
        let (most, grid) = (held.into_iter().fold(0.0, f64::max), self.grid());
        let operand_block: f64 =
            problem.stored(matrix).map(|d| problem.shape[d].div_ceil(grid[d]) as f64).iter().product();
        most * (grid[LACKS[matrix]] as f64 - 1.0) > 1.25 * (most + operand_block) * layout.copies as f64
    }
}

/// The elements that are communicated when a matrix moves once between its holders and a layout with at most
/// one block for each rank.
struct Traffic {
    /// The elements that each rank receives.
    received: Vec<u64>,
    /// The most that a rank sends or receives.
    busiest: f64,
}

impl Traffic {
    /// The parts of `edges` must be the coordinates of `single`. If `outward`, the holders receive.
    fn new(holders: &Layout, single: &Layout, edges: [Edge<'_>; 2], outward: bool, ranks: usize) -> Self {
        let mut operand_blocks = vec![None; ranks];
        for (rank, operand_block) in single.holdings() {
            operand_blocks[rank] = Some(operand_block);
        }
        let (mut held, mut kept) = (vec![0; ranks], vec![0; ranks]);
        for (rank, block) in holders.holdings() {
            let overlap = |operand_block: Block, side: usize| {
                edges[side].0.overlap(edges[side].1, block[side], operand_block[side])
            };
            held[rank] += holders.block_len(block) as u64;
            kept[rank] += operand_blocks[rank]
                .map_or(0, |operand_block| overlap(operand_block, 0) * overlap(operand_block, 1))
                as u64;
        }
        let mut busiest = 0;
        let received = (0..ranks).map(|rank| {
            let operand_block =
                operand_blocks[rank].map_or(0, |operand_block| single.block_len(operand_block)) as u64;
            let (fanned, copies) = (held[rank].saturating_mul(single.copies as u64), holders.copies as u64);
            let flows = if outward {
                [fanned, operand_block.saturating_mul(copies)]
            } else {
                [operand_block, fanned / copies]
            };
            let [received, sent] = flows.map(|flow| flow.saturating_sub(kept[rank]));
            busiest = busiest.max(received).max(sent);
            received
        });
        Self { received: received.collect(), busiest: busiest as f64 }
    }
}

/// The redistribution between a caller's layout and a balanced one.
pub(super) struct Rebalance {
    pub(super) plan: Redistribution,
    traffic: Traffic,
}

impl Rebalance {
    fn new(caller: &Layout, balanced: &Layout, outward: bool, ranks: usize) -> Self {
        let (from, to) = if outward { (balanced, caller) } else { (caller, balanced) };
        let plan = Redistribution::new(from.clone(), to.clone(), ranks);
        let dimension = |side: usize| {
            Dimension::new(
                balanced.axes[side].clone(),
                [caller.axes[side].clone(), balanced.axes[side].clone()],
            )
        };
        Self {
            traffic: Traffic::new(caller, balanced, [(&dimension(0), 0), (&dimension(1), 0)], outward, ranks),
            plan,
        }
    }
}

/// How one of A, B and C moves between its holders and the workers.
pub(super) struct OperandPlan {
    /// Where the workers find the matrix: the caller's layout, unless it is rebalanced.
    pub(super) holders: Layout,
    pub(super) operand_blocks: Layout,
    pub(super) rebalance: Option<Rebalance>,
    load: Load,
    traffic: Traffic,
}

/// The buffers that one matrix needs, in elements.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Buffers {
    /// Whether every worker uses the matrix in place.
    pub(super) in_place: bool,
    /// The size of the largest window, and how many such buffers there are: one is multiplied while another
    /// is communicated.
    pub(super) window: f64,
    pub(super) slots: usize,
    pub(super) staging: f64,
    /// The size of the matrix in its balanced layout.
    pub(super) rebalance: f64,
}

pub(super) struct Strategy {
    pub(super) problem: Problem,
    pub(super) grid: [usize; 3],
    pub(super) dimensions: [Dimension; 3],
    pub(super) operand_plans: [OperandPlan; 3],
}

/// The dimensions of the stored rows and columns of `matrix`, each with the side of the dimension that
/// `matrix` is on.
pub(super) fn edges<'a>(problem: &Problem, dimensions: &'a [Dimension; 3], matrix: usize) -> [Edge<'a>; 2] {
    problem.stored(matrix).map(|d| (&dimensions[d], usize::from(HAVE[d][1] == matrix)))
}

impl Strategy {
    pub(super) fn new(
        problem: Problem,
        partition: &Partition,
        layouts: [&Layout; 3],
        rebalances: [bool; 3],
    ) -> Self {
        let holders = [0, 1, 2]
            .map(|x| if rebalances[x] { partition.balanced(&problem, x) } else { layouts[x].clone() });
        let dimensions = [0, 1, 2].map(|d| {
            let axis = |x: usize| holders[x].axes[usize::from(problem.stored(x)[1] == d)].clone();
            Dimension::new(partition.parts[d].clone(), HAVE[d].map(axis))
        });
        let operand_plans = [0, 1, 2].map(|x| {
            let (holders, operand_blocks, ranks) =
                (holders[x].clone(), partition.operand_blocks(&problem, x), problem.ranks);
            OperandPlan {
                rebalance: rebalances[x].then(|| Rebalance::new(layouts[x], &holders, x == C, ranks)),
                load: Load::new(&holders, edges(&problem, &dimensions, x), ranks),
                traffic: Traffic::new(
                    &holders,
                    &operand_blocks,
                    edges(&problem, &dimensions, x),
                    x == C,
                    ranks,
                ),
                holders,
                operand_blocks,
            }
        });
        Self { problem, grid: partition.grid(), dimensions, operand_plans }
    }

    /// The largest m, n and k of a worker.
    pub(super) fn sides(&self) -> [usize; 3] {
        self.dimensions.each_ref().map(|dimension| dimension.longest)
    }

    /// How many times each matrix is communicated. Steps of k vary fastest, then those of n, and a window
    /// that the next step needs again is kept.
    fn passes([sm, sn, sk]: [usize; 3]) -> [usize; 3] {
        [if sk == 1 { 1 } else { sn }, if sn * sk == 1 { 1 } else { sm }, 1]
    }

    pub(super) fn buffers(&self, matrix: usize, steps: [usize; 3]) -> Buffers {
        let (operand, edges) = (&self.operand_plans[matrix], edges(&self.problem, &self.dimensions, matrix));
        let steps = self.problem.stored(matrix).map(|dimension| steps[dimension]);
        let rebalance = operand.rebalance.as_ref().map_or(0.0, |_| operand.load.whole());
        let in_order = [0, 1].iter().all(|&side| edges[side].0.is_in_order(edges[side].1, steps[side]));
        if in_order && operand.traffic.busiest == 0.0 {
            return Buffers { in_place: true, rebalance, ..Buffers::default() };
        }
        let window = [0, 1].map(|side| edges[side].0.longest.div_ceil(steps[side]) as f64).iter().product();
        let terms = if matrix == C { operand.operand_blocks.copies as f64 } else { 1.0 };
        let staging =
            if operand.traffic.busiest == 0.0 { 0.0 } else { window + terms * operand.load.per_step(steps) };
        Buffers { in_place: false, window, slots: if steps == [1, 1] { 1 } else { 2 }, staging, rebalance }
    }

    /// Whether some matrix that has `dimension` is used in place.
    pub(super) fn keeps_order(&self, dimension: usize, steps: [usize; 3]) -> bool {
        HAVE[dimension].iter().any(|&matrix| self.buffers(matrix, steps).in_place)
    }

    /// The buffers that a rank needs, in elements.
    pub(super) fn workspace(&self, steps: [usize; 3]) -> WorkspaceSize<f64> {
        let buffers = [0, 1, 2].map(|matrix| self.buffers(matrix, steps));
        let rebalances = self
            .operand_plans
            .iter()
            .flat_map(|operand| &operand.rebalance)
            .map(|rebalance| rebalance.plan.staging);
        WorkspaceSize {
            backend: buffers
                .iter()
                .map(|buffers| buffers.window * buffers.slots as f64 + buffers.rebalance)
                .sum(),
            staging: rebalances.fold(buffers.iter().map(|buffers| buffers.staging).sum(), f64::max),
        }
    }

    /// All the bytes that a rank takes besides its matrices and its communicator.
    pub(super) fn bytes(&self, steps: [usize; 3]) -> f64 {
        let Problem { element, packing_threads, offload_bytes, .. } = self.problem;
        let tables = self.operand_plans.iter().enumerate().map(|(matrix, operand)| {
            let listed = self.problem.stored(matrix).into_iter().zip(operand.load.cells).map(|(d, cells)| {
                self.dimensions[d].table_bytes(steps[d], cells + self.dimensions[d].most_cells)
            });
            listed.sum::<f64>()
                + operand.rebalance.as_ref().map_or(0.0, |rebalance| rebalance.plan.table_bytes)
        });
        let window = [0, 1, 2].map(|d| self.sides()[d].div_ceil(steps[d]));
        let packing = offload_bytes + packing_threads * scratch_bytes(window, element);
        self.workspace(steps).total() * element as f64 + tables.sum::<f64>() + packing as f64
    }

    /// The BLAS's cost for each element of `matrix`, if `calls` calls use that element.
    fn blas_cost(&self, matrix: usize, calls: usize) -> f64 {
        match matrix {
            _ if !self.problem.is_on_cpu() => PASS * calls as f64,
            // A CPU's BLAS passes over C once for each cache block of k in any case, and it packs A and B.
            C => PASS * calls.max(self.sides()[2].div_ceil(KC)) as f64,
            _ => COPY * calls as f64,
        }
    }

    /// An estimate of the busiest rank's time.
    pub(super) fn cost(&self, steps: [usize; 3]) -> f64 {
        let (sides, word) = (self.sides().map(|side| side as f64), self.problem.word_cost());
        let of_matrix = |(matrix, operand): (usize, &OperandPlan)| {
            let (operand_block, passes) = (operand_blocks(sides)[matrix], Self::passes(steps)[matrix] as f64);
            let [rows, cols] = self.problem.stored(matrix);
            let peers = (self.dimensions[rows].most_cells * self.dimensions[cols].most_cells)
                .max(operand.operand_blocks.copies);
            let messages = (peers.min(self.problem.ranks) * steps[rows] * steps[cols]) as f64;
            let communicating = word * operand.traffic.busiest + COPY * operand_block + MESSAGE * messages;
            let rebalance = operand
                .rebalance
                .as_ref()
                .map_or(0.0, |rebalance| (word + 2.0 * COPY) * rebalance.traffic.busiest);
            let multiplying = operand_block * self.blas_cost(matrix, steps[LACKS[matrix]]);
            multiplying
                + rebalance
                + if self.buffers(matrix, steps).in_place { 0.0 } else { passes * communicating }
        };
        // Large buffers cost time: they miss the cache, and no computation overlaps the first window's
        // transfer.
        let buffers = COPY * self.workspace(steps).total();
        2.0 * sides.iter().product::<f64>()
            + self.operand_plans.iter().enumerate().map(of_matrix).sum::<f64>()
            + buffers
    }

    /// The elements that `rank` receives.
    pub(super) fn received(&self, steps: [usize; 3], rank: usize) -> u64 {
        let of_operand = |(operand, passes): (&OperandPlan, usize)| {
            let rebalance =
                operand.rebalance.as_ref().map_or(0, |rebalance| rebalance.traffic.received[rank]);
            operand.traffic.received[rank].saturating_mul(passes as u64).saturating_add(rebalance)
        };
        self.operand_plans.iter().zip(Self::passes(steps)).map(of_operand).fold(0, u64::saturating_add)
    }
}
