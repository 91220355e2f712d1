//! Redistribution of a matrix from one layout to another, as ScaLAPACK's `p?gemr2d`.

mod dimension;
mod exchange;

use allfold_core::Result;

pub(crate) use self::dimension::{Dimension, Frame, Group};
pub(crate) use self::exchange::{Exchange, ExchangeBuffers, Mapping};
use crate::Scalar;
use crate::backend::{AlphaBeta, Backend};
use crate::layout::{Block, DistMatrix, Layout};
use crate::requests::RequestQueue;
use crate::view::{Op, Operand, View, ViewMut};

/// A dimension, and the side of it that a matrix is on.
pub(crate) type Edge<'a> = (&'a Dimension, usize);

/// A bound on what any rank's blocks contribute to one step, for any numbers of steps.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    /// `sums[i][j]` is the greatest sum, over a rank's blocks, of a row factor times a column factor. Index 0
    /// stands for the number of rows or columns, and index 1 for the number of their cells.
    sums: [[f64; 2]; 2],
    /// The most cells of rows, and of columns, that a rank takes part in.
    pub(crate) cells: [usize; 2],
}

impl Load {
    pub(crate) fn new(layout: &Layout, edges: [Edge<'_>; 2], ranks: usize) -> Self {
        let mut loads = vec![Self::default(); ranks];
        for (rank, block) in layout.holdings() {
            let cells = [0, 1].map(|side| edges[side].0.cells_of(edges[side].1, block[side]));
            let factors = [layout.block_shape(block), cells];
            let sums = [0, 1].map(|i| [0, 1].map(|j| factors[i][0] as f64 * factors[j][1] as f64));
            loads[rank] = loads[rank].combine(Self { sums, cells }, |a, b| a + b);
        }
        loads.into_iter().fold(Self::default(), |most, next| most.combine(next, f64::max))
    }

    fn combine(self, other: Self, with: fn(f64, f64) -> f64) -> Self {
        Self {
            sums: [0, 1].map(|i| [0, 1].map(|j| with(self.sums[i][j], other.sums[i][j]))),
            cells: [0, 1].map(|side| with(self.cells[side] as f64, other.cells[side] as f64) as usize),
        }
    }

    /// The most elements that a rank holds.
    pub(crate) fn whole(&self) -> f64 {
        self.sums[0][0]
    }

    /// The most of them in one step, when the rows and the columns are each taken in `steps`.
    pub(crate) fn per_step(&self, steps: [usize; 2]) -> f64 {
        let weights = steps.map(|steps| [1.0 / steps as f64, f64::from(steps > 1)]);
        let terms = [0, 1].map(|i| [0, 1].map(|j| self.sums[i][j] * weights[0][i] * weights[1][j]));
        terms.as_flattened().iter().sum::<f64>().min(self.whole()).ceil()
    }
}

/// For each step of rows and of columns, the groups that start in `ends[0]` or end in `ends[1]`. See
/// [`Dimension::groups`].
pub(crate) fn tables(
    dimensions: [&Dimension; 2],
    steps: [(usize, bool); 2],
    frames: [[Frame; 2]; 2],
    ends: [&Layout; 2],
    rank: usize,
) -> [Vec<Vec<Group>>; 2] {
    let blocks = ends.map(|layout| layout.blocks_of(rank).collect::<Vec<_>>());
    [0, 1].map(|side| {
        let mine = |end: usize, coord| blocks[end].iter().any(|block| block[side] == coord);
        dimensions[side].groups(steps[side], frames[side], |[from, to]| mine(0, from) || mine(1, to))
    })
}

/// The blocks of op(X).
pub(crate) fn operands<'v, T: Copy>(x: &DistMatrix<View<'v, T>>, op: Op) -> Vec<(Block, Operand<'v, T>)> {
    x.blocks.iter().map(|&(block, view)| (op.orient(block), view.with(op))).collect()
}

/// The plan for copying a matrix into another layout, in steps that stay in cache.
pub(crate) struct Redistribution {
    layouts: [Layout; 2],
    dimensions: [Dimension; 2],
    steps: [usize; 2],
    /// The elements of staging that it needs.
    pub(crate) staging: f64,
    /// Bytes for lists of indices.
    pub(crate) table_bytes: f64,
}

impl Redistribution {
    /// Elements that a rank moves in one step, or so many for each peer if that is more.
    const STEP: f64 = 131072.0;
    const MESSAGE: f64 = 8192.0;

    pub(crate) fn new(from: Layout, to: Layout, ranks: usize) -> Self {
        let dimensions = [0, 1].map(|side| {
            Dimension::new(to.axes[side].clone(), [from.axes[side].clone(), to.axes[side].clone()])
        });
        let layouts = [from, to];
        let loads =
            [0, 1].map(|end| Load::new(&layouts[end], dimensions.each_ref().map(|d| (d, end)), ranks));
        let peers = (dimensions[0].most_cells * dimensions[1].most_cells).min(ranks);
        let wanted =
            (loads[0].whole().max(loads[1].whole()) / Self::STEP.max(Self::MESSAGE * peers as f64)).ceil();
        // A single rank sends nothing, and so needs neither steps nor staging.
        let wanted = if ranks == 1 { 1.0 } else { wanted };
        // Windows of fewer than 64 columns would waste most of each cache line in a transposition.
        let across = (wanted as usize).min(dimensions[1].longest / 64).max(1);
        let steps = [(wanted as usize).div_ceil(across).min(dimensions[0].longest).max(1), across];
        let cells = |side: usize| loads[0].cells[side] + loads[1].cells[side];
        Self {
            staging: if ranks == 1 { 0.0 } else { loads[0].per_step(steps) + loads[1].per_step(steps) },
            table_bytes: [0, 1]
                .map(|side| dimensions[side].table_bytes(steps[side], cells(side)))
                .iter()
                .sum(),
            layouts,
            dimensions,
            steps,
        }
    }

    /// `to` = alpha op(`from`) + beta `to`. Collective.
    pub(crate) fn run<'v, T: Scalar>(
        &self,
        backend: &impl Backend,
        requests: &mut RequestQueue<'_>,
        (from, op): (&DistMatrix<View<'v, T>>, Op),
        (to, coeffs): (DistMatrix<ViewMut<'v, T>>, AlphaBeta<T>),
        mut staging: ViewMut<'_, T>,
    ) -> Result<()> {
        let (frames, ends) = ([[Frame::Side(0), Frame::Side(1)]; 2], self.layouts.each_ref());
        let [rows, cols] = tables(
            self.dimensions.each_ref(),
            self.steps.map(|steps| (steps, true)),
            frames,
            ends,
            requests.rank(),
        );
        let (sources, mut targets) = (&operands(from, op)[..], to.blocks);
        for groups in cols.iter().flat_map(|cols| rows.iter().map(move |rows| [&rows[..], cols])) {
            let mapping = Mapping { from: ends[0], to: ends[1], sums: false, groups };
            let ends = ExchangeBuffers { sources, targets: &mut targets, staging: staging.reborrow() };
            // SAFETY: the next statement finishes the exchange. After an error the caller drops `requests`
            // before the buffers.
            let exchange = unsafe { Exchange::start(backend, requests, mapping, coeffs, ends) }?;
            exchange.finish(
                backend,
                requests,
                ExchangeBuffers { sources, targets: &mut targets, staging: staging.reborrow() },
            )?;
        }
        backend.finish()
    }
}
