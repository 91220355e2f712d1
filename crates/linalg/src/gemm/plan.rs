//! The planner: chooses a strategy and its sequential steps. A plan is a pure function of sizes and layouts.
//!
//! A *window* is the part of a rank's m, n or k that one step covers.

use allfold_core::{Result, ensure, error};

use super::Problem;
use super::grids::operand_blocks;
use super::strategy::{COPY, Partition, Strategy};
use crate::layout::{Axis, Layout};

/// A memory limit may shrink a window to this, and no further.
const MIN_WINDOW: usize = 8;
/// The fewest elements that are worth a step of their own.
const STEP: usize = 1 << 17;

/// How a product is computed.
pub struct Plan {
    pub(super) strategy: Strategy,
    pub(super) steps: [usize; 3],
    /// The matrix that is stationary in the caller's layout, if there is one.
    stationary: Option<usize>,
}

impl Strategy {
    /// The cheapest numbers of steps within the memory limit. The error is the smallest limit that would do.
    fn best_steps(&self) -> Result<[usize; 3], f64> {
        let (sides, limit) = (self.sides(), self.problem.limit.map_or(f64::INFINITY, |bytes| bytes as f64));
        // One dimension is stepped through while the operand that lacks it is stationary. That operand is
        // packed again for each step of m or n, but not of k, so windows of m and n are wider.
        let on_cpu = self.problem.is_on_cpu();
        let windows =
            [(2, 1), (1, 3), (0, 3)].into_iter().chain([(1, 6), (0, 6)].into_iter().filter(|_| on_cpu));
        let streams = windows.map(|(dimension, multiple)| {
            let (mut steps, others) = ([1; 3], sides.iter().sum::<usize>() - sides[dimension]);
            let window = (self.problem.kc * multiple).max(STEP / others.max(1));
            steps[dimension] = sides[dimension].div_ceil(window).max(1);
            steps
        });
        let (mut best, mut least) = (None::<(f64, [usize; 3])>, f64::INFINITY);
        for start in [[1; 3]].into_iter().chain(streams) {
            let mut path = std::iter::successors(Some(start), |&steps| self.with_less_memory(steps));
            let fits = |steps: &[usize; 3]| {
                least = least.min(self.bytes(*steps));
                self.bytes(*steps) <= limit
            };
            if let Some(steps) = path.find(fits) {
                let cost = self.cost(steps);
                if best.is_none_or(|(lowest, _)| cost < lowest) {
                    best = Some((cost, steps));
                }
            }
        }
        best.map(|(_, steps)| steps).ok_or(least)
    }

    /// The increase in steps that saves memory at the least cost for each byte saved.
    fn with_less_memory(&self, steps: [usize; 3]) -> Option<[usize; 3]> {
        let (bytes, cost) = (self.bytes(steps), self.cost(steps));
        // Two steps need two buffers of half the size, so it can take four steps to save anything.
        let options = (0..3).flat_map(|dimension| {
            [steps[dimension] + steps[dimension].div_ceil(2), 4 * steps[dimension]].map(|count| {
                let mut next = steps;
                next[dimension] =
                    count.min(self.sides()[dimension].div_ceil(MIN_WINDOW)).max(steps[dimension]);
                (next, bytes - self.bytes(next))
            })
        });
        let price = |&(next, saved): &([usize; 3], f64)| (self.cost(next) - cost) / saved;
        options
            .filter(|&(_, saved)| saved > bytes / 64.0)
            .min_by(|a, b| price(a).total_cmp(&price(b)))
            .map(|best| best.0)
    }
}

/// The best plan so far.
struct Search {
    best: Option<(f64, Plan)>,
    /// The fewest bytes that any strategy could do with.
    least: f64,
}

impl Search {
    fn consider(&mut self, strategy: Strategy, stationary: Option<usize>) {
        match strategy.best_steps().map(|steps| (strategy.cost(steps), steps)) {
            Ok((cost, steps)) if self.best.as_ref().is_none_or(|best| cost < best.0) => {
                self.best = Some((cost, Plan { strategy, steps, stationary }));
            }
            Ok(_) => {}
            Err(bytes) => self.least = self.least.min(bytes),
        }
    }

    fn try_grids(&mut self, problem: Problem, grids: Vec<[usize; 3]>, layouts: Option<[&Layout; 3]>) {
        for grid in grids {
            let partition = Partition::even(&problem, grid);
            if let Some(layouts) = layouts {
                self.try_partition(problem, &partition, layouts, None);
            } else {
                let own = [0, 1, 2].map(|matrix| partition.balanced(&problem, matrix));
                self.consider(Strategy::new(problem, &partition, own.each_ref(), [false; 3]), None);
            }
        }
    }

    fn try_partition(
        &mut self,
        problem: Problem,
        partition: &Partition,
        layouts: [&Layout; 3],
        stationary: Option<usize>,
    ) {
        self.consider(Strategy::new(problem, partition, layouts, [false; 3]), stationary);
        let rebalances = [0, 1, 2].map(|matrix| partition.is_unbalanced(&problem, matrix, layouts[matrix]));
        if rebalances.contains(&true) {
            self.consider(Strategy::new(problem, partition, layouts, rebalances), stationary);
        }
    }
}

impl Plan {
    /// Plans for A, B and C as they are stored, or with `None` for layouts of the planner's choice.
    pub fn new(problem: Problem, layouts: Option<[&Layout; 3]>) -> Result<Self> {
        let [m, n, k] = problem.shape;
        let countable = |words: f64| words * (problem.element as f64) < 2f64.powi(63);
        let valid = m.min(n).min(k) > 0
            && operand_blocks(problem.shape.map(|size| size as f64)).into_iter().all(countable);
        ensure!(
            valid,
            InvalidArgument,
            "cannot plan {m} x {n} x {k}: each matrix must have from 1 element to 2^63 bytes"
        );
        // If the matrices are in the layouts that the planner itself would choose, its own plan is used.
        if let Some(layouts) = layouts.filter(|layouts| matches!(layouts[0].axes[0], Axis::Cuts(_)))
            && let Ok(own) = Self::new(problem, None)
            && own.layouts().each_ref() == layouts
        {
            return Ok(own);
        }
        let mut search = Search { best: None, least: f64::INFINITY };
        if let Some(layouts) = layouts.filter(|_| problem.adapts) {
            for matrix in [2, 0, 1] {
                if let Some(partition) = Partition::with_stationary(&problem, matrix, layouts[matrix]) {
                    search.try_partition(problem, &partition, layouts, Some(matrix));
                }
            }
        }
        // Any other partition moves nearly all that a rank touches. Thin products stop here.
        let work =
            2.0 * problem.shape.iter().map(|&size| size as f64).product::<f64>() / problem.ranks as f64;
        let elsewhere = work + COPY * problem.least_touched() + problem.word_cost() * problem.least_moved();
        let least_if_stationary = search.least;
        if search.best.as_ref().is_none_or(|best| best.0 > elsewhere) {
            search.try_grids(problem, problem.candidate_grids(), layouts);
        }
        // The candidates depend on the limit, and those for no memory at all may fit where these do not. An error
        // quotes the need of a strategy that is tried at any limit, so that a caller who grants it succeeds.
        if search.best.is_none() {
            search.least = least_if_stationary;
            search.try_grids(problem, Problem { limit: Some(0), ..problem }.candidate_grids(), layouts);
        }
        search.best.map(|best| best.1).ok_or_else(|| {
            let (limit, least) = (problem.limit.unwrap_or(0), search.least.ceil());
            let need = format!("a product of {m} x {n} x {k} needs {least} bytes of buffers on each rank");
            error!(OutOfMemory, "{need}, but the limit is {limit}")
        })
    }

    /// What was planned.
    pub fn problem(&self) -> &Problem {
        &self.strategy.problem
    }

    /// The numbers of parts of m, n and k.
    pub fn grid(&self) -> [usize; 3] {
        self.strategy.grid
    }

    /// The ranks that multiply.
    pub fn ranks_used(&self) -> usize {
        self.grid().iter().product()
    }

    /// The sequential steps in which a rank goes through its parts of m, n and k.
    pub fn steps(&self) -> [usize; 3] {
        self.steps
    }

    /// The largest parts of m, n and k.
    pub fn sides(&self) -> [usize; 3] {
        self.strategy.sides()
    }

    /// The letter of the matrix that is stationary in the caller's layout, if there is one.
    pub fn stationary(&self) -> Option<char> {
        self.stationary.map(|matrix| ['A', 'B', 'C'][matrix])
    }

    /// The layouts in which the workers find A, B and C.
    pub fn layouts(&self) -> [Layout; 3] {
        self.strategy.operand_plans.each_ref().map(|operand| operand.holders.clone())
    }

    /// A bound on the bytes that a rank takes besides its matrices and its communicator.
    pub fn buffer_bytes(&self) -> u64 {
        self.strategy.bytes(self.steps).ceil() as u64
    }

    /// The most bytes that a rank has of the three matrices, in `layouts`.
    pub fn bytes_in(&self, layouts: &[Layout; 3]) -> u64 {
        let mut held = vec![0.0; self.problem().ranks];
        for layout in layouts {
            for (rank, block) in layout.holdings() {
                held[rank] += layout.block_len(block) as f64;
            }
        }
        (held.into_iter().fold(0.0, f64::max) * self.problem().element as f64) as u64
    }

    /// The elements that `rank` receives.
    pub fn words_received(&self, rank: usize) -> u64 {
        self.strategy.received(self.steps, rank)
    }

    /// The elements that the busiest rank receives.
    pub fn words_moved(&self) -> u64 {
        (0..self.problem().ranks).map(|rank| self.words_received(rank)).max().unwrap_or(0)
    }

    /// The elements of A, B and C that the busiest rank uses.
    pub fn words_touched(&self) -> f64 {
        operand_blocks(self.sides().map(|side| side as f64)).iter().sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::view::Op;

    fn plan(shape: [usize; 3], ranks: usize) -> Plan {
        Plan::new(Problem::new(shape, ranks), None).unwrap()
    }

    #[test]
    fn ranks_idle_when_that_pays() {
        assert_eq!(plan([16384; 3], 65).grid(), [4, 4, 4]);
        assert_eq!(plan([100_000; 3], 1009).ranks_used(), 1000);
        assert_eq!(plan([17408, 17408, 3_473_408], 127).grid(), [1, 1, 127]);
        assert_eq!(plan([20; 3], 64).ranks_used(), 1);
    }

    #[test]
    fn the_callers_layout_is_kept_where_leaving_costs_more() {
        let stationary = |shape @ [m, n, k]: [usize; 3], grid| {
            let layouts =
                [[m, k], [k, n], [m, n]].map(|shape| Layout::block_cyclic(shape, [64, 64], grid).unwrap());
            Plan::new(Problem::new(shape, 64), Some(layouts.each_ref())).unwrap().stationary()
        };
        assert_eq!(stationary([30_000, 30_000, 64], [8, 8]), Some('C'));
        assert_eq!(stationary([30_000, 64, 30_000], [8, 8]), Some('A'));
        assert_eq!(stationary([30_000; 3], [1, 64]), None);
    }

    #[test]
    fn a_deep_product_on_cpus_steps_through_k() {
        let layout = Layout::block_cyclic([6000; 2], [128; 2], [1, 2]).unwrap();
        let problem = Problem { networked: false, ..Problem::new([6000; 3], 2) };
        assert_eq!(Plan::new(problem, Some([&layout; 3])).unwrap().steps(), [1, 1, 16]);
    }

    #[test]
    fn a_result_on_two_ranks_is_reduced_on_all() {
        let ([m, k], grid) = ([17408, 3_473_408], [128, 1]);
        let tall = Layout::block_cyclic([k, m], [13568, 8704], grid).unwrap();
        let small = Layout::block_cyclic([m, m], [8704, 8704], grid).unwrap();
        let problem = Problem { ops: [Op::Transpose, Op::None], ..Problem::new([m, m, k], 128) };
        let plan = Plan::new(problem, Some([&tall, &tall, &small])).unwrap();
        assert_eq!(plan.grid(), [1, 1, 128]);
        assert!(plan.words_moved() < 2 * (m * m) as u64);
    }

    #[test]
    fn a_limit_too_small_names_one_that_does() {
        let problem = Problem { limit: Some(1000), ..Problem::new([5000, 7000, 9000], 24) };
        let error = Plan::new(problem, None).err().unwrap().to_string();
        let needed = error.split(" bytes").next().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
        assert!(
            Plan::new(Problem { limit: Some(needed), ..problem }, None).unwrap().buffer_bytes() <= needed
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(60))]

        #[test]
        fn large_problems_come_near_the_bound(powers in [17.0..23.0f64, 17.0..23.0, 17.0..23.0], ranks in 7.0..16.61f64) {
            let (shape, ranks) = (powers.map(|power| power.exp2() as usize), ranks.exp2() as usize);
            let plan = plan(shape, ranks);
            prop_assert!(plan.ranks_used() as f64 >= 0.95 * ranks as f64, "{:?} of {ranks}", plan.grid());
            prop_assert!(plan.words_touched() <= 1.1 * plan.problem().least_touched(), "{:?} of {ranks}", plan.grid());
            prop_assert!(plan.words_moved() as f64 >= 0.99 * plan.problem().least_moved());
        }
    }
}
