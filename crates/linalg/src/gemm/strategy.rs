//! One way to share a product among ranks, and what it costs in any number of steps.
//!
//! Each of m, n and k is divided into parts, and a worker multiplies one part of each. It gets its faces
//! of A and B straight from their holders, and sends its face of C straight to those of C. Only a matrix
//! that is too unevenly held for that is first moved to, or last moved from, a balanced layout.
//!
//! Costs are in units of the time of one flop.

use super::Problem;
use super::grids::faces;
use crate::cpu::{DEPTH, scratch_bytes};
use crate::layout::{Axis, Block, Layout};
use crate::transfer::{Dimension, Edge, Load, Redistribution};

/// The cost of a message, of copying an element, and of an element's passage through the BLAS.
pub(super) const MESSAGE: f64 = 1e5;
pub(super) const COPY: f64 = 40.0;
const PASS: f64 = 8.0;

/// The place of C among the matrices A, B and C.
pub(super) const C: usize = 2;
/// For each matrix, the dimension that it lacks. That many workers share each of its faces.
const LACKS: [usize; 3] = [1, 0, 2];
/// For each dimension, the two matrices that have it.
const HAVE: [[usize; 2]; 3] = [[0, 2], [1, 2], [0, 1]];

/// Who multiplies what.
#[derive(Clone)]
pub(super) struct Division {
    parts: [Axis; 3],
    /// The rank of each worker, with k varying fastest.
    workers: Vec<usize>,
}

impl Division {
    /// Consecutive, nearly equal parts on the first ranks.
    pub(super) fn even(problem: &Problem, grid: [usize; 3]) -> Self {
        let parts = [0, 1, 2].map(|dimension| Axis::even(problem.shape[dimension], grid[dimension], 1));
        Self { parts, workers: (0..grid.iter().product()).collect() }
    }

    /// The division in which `matrix` stays where it is. There is none if a rank has two of its blocks.
    pub(super) fn following(problem: &Problem, matrix: usize, layout: &Layout) -> Option<Self> {
        let mut seen = vec![false; problem.ranks];
        layout.holdings().all(|(rank, _)| !std::mem::replace(&mut seen[rank], true)).then_some(())?;
        let stored = problem.stored(matrix);
        let parts = [0, 1, 2].map(|dimension| match stored.iter().position(|&other| other == dimension) {
            Some(side) => layout.axes[side].clone(),
            None => Axis::even(problem.shape[dimension], 1, 1),
        });
        let [pm, pn, pk] = parts.each_ref().map(Axis::classes);
        let place = |worker: usize| [worker / (pn * pk), worker / pk % pn, worker % pk];
        let workers =
            (0..pm * pn * pk).map(|worker| layout.holders(stored.map(|d| place(worker)[d]))[0] as usize);
        Some(Self { workers: workers.collect(), parts })
    }

    pub(super) fn grid(&self) -> [usize; 3] {
        self.parts.each_ref().map(Axis::classes)
    }

    /// The `sharer`th of the workers that have a face of `matrix`.
    fn worker(&self, problem: &Problem, matrix: usize, face: Block, sharer: usize) -> usize {
        let ([_, pn, pk], [rows, cols], mut place) = (self.grid(), problem.stored(matrix), [sharer; 3]);
        [place[rows], place[cols]] = face;
        self.workers[(place[0] * pn + place[1]) * pk + place[2]]
    }

    /// The faces of `matrix`, each held by all the workers that need it.
    fn faces(&self, problem: &Problem, matrix: usize) -> Layout {
        let axes = problem.stored(matrix).map(|dimension| self.parts[dimension].clone());
        Layout::new(axes, self.grid()[LACKS[matrix]], |face, sharer| {
            self.worker(problem, matrix, face, sharer)
        })
    }

    /// The planner's own layout: each face of an even division is cut up among its workers.
    pub(super) fn balanced(&self, problem: &Problem, matrix: usize) -> Layout {
        let (grid, stored) = (self.grid(), problem.stored(matrix));
        let (sharers, [rows, cols]) = (grid[LACKS[matrix]], stored.map(|d| problem.shape[d] / grid[d]));
        // Whole columns travel without being packed.
        let cuts = if cols >= rows.min(64 * sharers) { [1, sharers] } else { [sharers, 1] };
        let axes = [0, 1].map(|side| Axis::even(problem.shape[stored[side]], grid[stored[side]], cuts[side]));
        Layout::new(axes, 1, |[row, col], _| {
            self.worker(problem, matrix, [row / cuts[0], col / cuts[1]], row % cuts[0] + col % cuts[1])
        })
    }

    /// Whether the busiest holder of `matrix` does much better if the matrix is first balanced.
    pub(super) fn is_lopsided(&self, problem: &Problem, matrix: usize, layout: &Layout) -> bool {
        let mut held = vec![0.0; problem.ranks];
        layout.holdings().for_each(|(rank, block)| held[rank] += layout.block_len(block) as f64);
        let (most, grid) = (held.into_iter().fold(0.0, f64::max), self.grid());
        let face: f64 =
            problem.stored(matrix).map(|d| problem.shape[d].div_ceil(grid[d]) as f64).iter().product();
        most * (grid[LACKS[matrix]] as f64 - 1.0) > 1.25 * (most + face) * layout.copies as f64
    }
}

/// Elements that cross the network when a matrix passes once between its holders and a layout with at
/// most one block a rank.
struct Traffic {
    /// By rank.
    received: Vec<u64>,
    /// The most that a rank sends or receives.
    busiest: f64,
}

impl Traffic {
    /// The parts of `edges` are the classes of `single`. If `outward`, the holders receive.
    fn new(holders: &Layout, single: &Layout, edges: [Edge<'_>; 2], outward: bool, ranks: usize) -> Self {
        let mut faces = vec![None; ranks];
        single.holdings().for_each(|(rank, face)| faces[rank] = Some(face));
        let (mut held, mut kept) = (vec![0; ranks], vec![0; ranks]);
        for (rank, block) in holders.holdings() {
            let overlap =
                |face: Block, side: usize| edges[side].0.overlap(edges[side].1, block[side], face[side]);
            held[rank] += holders.block_len(block) as u64;
            kept[rank] += faces[rank].map_or(0, |face| overlap(face, 0) * overlap(face, 1)) as u64;
        }
        let mut busiest = 0;
        let received = (0..ranks).map(|rank| {
            let face = faces[rank].map_or(0, |face| single.block_len(face)) as u64;
            let (fanned, copies) = (held[rank].saturating_mul(single.copies as u64), holders.copies as u64);
            let flows = if outward { [fanned, face.saturating_mul(copies)] } else { [face, fanned / copies] };
            let [received, sent] = flows.map(|flow| flow.saturating_sub(kept[rank]));
            busiest = busiest.max(received).max(sent);
            received
        });
        Self { received: received.collect(), busiest: busiest as f64 }
    }
}

/// The move between a caller's layout and a balanced one.
pub(super) struct Detour {
    pub(super) plan: Redistribution,
    traffic: Traffic,
}

impl Detour {
    fn new(caller: &Layout, balanced: &Layout, outward: bool, ranks: usize) -> Self {
        let plan = match outward {
            true => Redistribution::new(balanced.clone(), caller.clone(), ranks),
            false => Redistribution::new(caller.clone(), balanced.clone(), ranks),
        };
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

/// How one matrix reaches or leaves the workers.
pub(super) struct Leg {
    /// Where the workers find the matrix: the caller's layout, unless there is a detour.
    pub(super) holders: Layout,
    pub(super) faces: Layout,
    pub(super) detour: Option<Detour>,
    load: Load,
    traffic: Traffic,
}

/// The elements that one matrix needs besides itself.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Buffers {
    /// Whether every worker uses the matrix where it lies.
    pub(super) in_place: bool,
    /// For the largest window, and how many of those: one is worked on while another travels.
    pub(super) window: f64,
    pub(super) slots: usize,
    pub(super) mailbox: f64,
    /// For the matrix in its balanced layout.
    pub(super) detour: f64,
}

pub(super) struct Strategy {
    pub(super) problem: Problem,
    pub(super) grid: [usize; 3],
    pub(super) dimensions: [Dimension; 3],
    pub(super) legs: [Leg; 3],
}

/// The dimensions of the stored rows and columns of `matrix`, each with the side that it is on.
pub(super) fn edges<'a>(problem: &Problem, dimensions: &'a [Dimension; 3], matrix: usize) -> [Edge<'a>; 2] {
    problem.stored(matrix).map(|d| (&dimensions[d], usize::from(HAVE[d][1] == matrix)))
}

impl Strategy {
    pub(super) fn new(
        problem: Problem,
        division: &Division,
        layouts: [&Layout; 3],
        detours: [bool; 3],
    ) -> Self {
        let holders =
            [0, 1, 2].map(|x| if detours[x] { division.balanced(&problem, x) } else { layouts[x].clone() });
        let dimensions = [0, 1, 2].map(|d| {
            let axis = |x: usize| holders[x].axes[usize::from(problem.stored(x)[1] == d)].clone();
            Dimension::new(division.parts[d].clone(), HAVE[d].map(axis))
        });
        let legs = [0, 1, 2].map(|x| {
            let (holders, faces, ranks) = (holders[x].clone(), division.faces(&problem, x), problem.ranks);
            Leg {
                detour: detours[x].then(|| Detour::new(layouts[x], &holders, x == C, ranks)),
                load: Load::new(&holders, edges(&problem, &dimensions, x), ranks),
                traffic: Traffic::new(&holders, &faces, edges(&problem, &dimensions, x), x == C, ranks),
                holders,
                faces,
            }
        });
        Self { problem, grid: division.grid(), dimensions, legs }
    }

    /// The largest m, n and k of a worker.
    pub(super) fn sides(&self) -> [usize; 3] {
        self.dimensions.each_ref().map(|dimension| dimension.longest)
    }

    /// How often each matrix is gone through. Steps of k vary fastest, then those of n, and a window
    /// that the next step needs again is kept.
    fn passes([sm, sn, sk]: [usize; 3]) -> [usize; 3] {
        [if sk == 1 { 1 } else { sn }, if sn * sk == 1 { 1 } else { sm }, 1]
    }

    pub(super) fn buffers(&self, matrix: usize, steps: [usize; 3]) -> Buffers {
        let (leg, edges) = (&self.legs[matrix], edges(&self.problem, &self.dimensions, matrix));
        let steps = self.problem.stored(matrix).map(|dimension| steps[dimension]);
        let detour = leg.detour.as_ref().map_or(0.0, |_| leg.load.whole());
        let in_order = [0, 1].iter().all(|&side| edges[side].0.is_in_order(edges[side].1, steps[side]));
        if in_order && leg.traffic.busiest == 0.0 {
            return Buffers { in_place: true, detour, ..Buffers::default() };
        }
        let window = [0, 1].map(|side| edges[side].0.longest.div_ceil(steps[side]) as f64).iter().product();
        let terms = if matrix == C { leg.faces.copies as f64 } else { 1.0 };
        let mailbox =
            if leg.traffic.busiest == 0.0 { 0.0 } else { window + terms * leg.load.per_step(steps) };
        Buffers { in_place: false, window, slots: if steps == [1, 1] { 1 } else { 2 }, mailbox, detour }
    }

    /// Whether some matrix that has `dimension` is used in place.
    pub(super) fn keeps_order(&self, dimension: usize, steps: [usize; 3]) -> bool {
        HAVE[dimension].iter().any(|&matrix| self.buffers(matrix, steps).in_place)
    }

    /// Elements of the back end's memory, and of mailboxes.
    pub(super) fn workspace(&self, steps: [usize; 3]) -> [f64; 2] {
        let buffers = [0, 1, 2].map(|matrix| self.buffers(matrix, steps));
        let detours = self.legs.iter().flat_map(|leg| &leg.detour).map(|detour| detour.plan.mailbox);
        [
            buffers.iter().map(|buffers| buffers.window * buffers.slots as f64 + buffers.detour).sum(),
            detours.fold(buffers.iter().map(|buffers| buffers.mailbox).sum(), f64::max),
        ]
    }

    /// All the bytes that a rank takes besides its matrices and its communicator.
    pub(super) fn bytes(&self, steps: [usize; 3]) -> f64 {
        let Problem { element, packing_threads, staging, .. } = self.problem;
        let tables = self.legs.iter().enumerate().map(|(matrix, leg)| {
            let listed = self.problem.stored(matrix).into_iter().zip(leg.load.cells).map(|(d, cells)| {
                self.dimensions[d].table_bytes(steps[d], cells + self.dimensions[d].most_cells)
            });
            listed.sum::<f64>() + leg.detour.as_ref().map_or(0.0, |detour| detour.plan.table_bytes)
        });
        let window = [0, 1, 2].map(|d| self.sides()[d].div_ceil(steps[d]));
        let packing = staging + packing_threads * scratch_bytes(window, element);
        self.workspace(steps).iter().sum::<f64>() * element as f64 + tables.sum::<f64>() + packing as f64
    }

    /// What the BLAS spends on each element of `matrix`, if that many calls are given it.
    fn passage(&self, matrix: usize, calls: usize) -> f64 {
        match matrix {
            _ if !self.problem.is_on_cpu() => PASS * calls as f64,
            // On a CPU it goes through C once for each block of k in any case, and it packs A and B.
            C => PASS * calls.max(self.sides()[2].div_ceil(DEPTH)) as f64,
            _ => COPY * calls as f64,
        }
    }

    /// An estimate of the busiest rank's time.
    pub(super) fn cost(&self, steps: [usize; 3]) -> f64 {
        let (sides, word) = (self.sides().map(|side| side as f64), self.problem.word_cost());
        let of_matrix = |(matrix, leg): (usize, &Leg)| {
            let (face, passes) = (faces(sides)[matrix], Self::passes(steps)[matrix] as f64);
            let [rows, cols] = self.problem.stored(matrix);
            let peers =
                (self.dimensions[rows].most_cells * self.dimensions[cols].most_cells).max(leg.faces.copies);
            let messages = (peers.min(self.problem.ranks) * steps[rows] * steps[cols]) as f64;
            let moving = word * leg.traffic.busiest + COPY * face + MESSAGE * messages;
            let detour =
                leg.detour.as_ref().map_or(0.0, |detour| (word + 2.0 * COPY) * detour.traffic.busiest);
            let multiplying = face * self.passage(matrix, steps[LACKS[matrix]]);
            multiplying + detour + if self.buffers(matrix, steps).in_place { 0.0 } else { passes * moving }
        };
        // A buffer that is large misses the cache, and its first window travels with nothing to hide it.
        let buffers = COPY * self.workspace(steps).iter().sum::<f64>();
        2.0 * sides.iter().product::<f64>()
            + self.legs.iter().enumerate().map(of_matrix).sum::<f64>()
            + buffers
    }

    /// The elements that `rank` receives.
    pub(super) fn received(&self, steps: [usize; 3], rank: usize) -> u64 {
        let of_leg = |(leg, passes): (&Leg, usize)| {
            let detour = leg.detour.as_ref().map_or(0, |detour| detour.traffic.received[rank]);
            leg.traffic.received[rank].saturating_mul(passes as u64).saturating_add(detour)
        };
        self.legs.iter().zip(Self::passes(steps)).map(of_leg).fold(0, u64::saturating_add)
    }
}
