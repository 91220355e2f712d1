//! LU factorisation of a block-cyclic matrix on a process grid.
//!
//! Each rank stores its part transposed, so that a row swap moves consecutive memory. A panel is transposed
//! back for its factorisation, and is broadcast in that form.

mod broadcast;
mod factor;
mod factors;
mod gpu_panel;
mod grid;
mod in_place;
mod pivot_search;
mod substitute;
mod swap;
mod unpivoted;

use std::ops::Range;
use std::time::{Duration, Instant};

use allfold_coll::agree;
use allfold_core::{ReduceOp, Result, error};

pub use self::broadcast::{BcastTopology, Broadcast};
use self::factor::{Factoring, message_len};
pub(crate) use self::factors::Factors;
pub use self::grid::Grid;
pub use self::in_place::Pivots;
use self::substitute::substitute;
use crate::Scalar;
use crate::backend::{AlphaBeta, Backend, Triangle};
use crate::dense::{Dense, padded};
use crate::layout::Cyclic;
use crate::pivoting::{Recursion, Variant};
use crate::view::{View, ViewMut};

/// The kind of factorisation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// With partial pivoting, in the precision of the matrix.
    Pivoted,
    /// As HPL-MxP allows: without pivoting, of an `f32` matrix, and on a GPU with products in bf16.
    MixedPrecision,
}

/// How to factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// The kind of factorisation.
    pub method: Method,
    /// How many panels are factored ahead of the update: HPL's DEPTH.
    pub depth: usize,
    /// How panels are broadcast.
    pub broadcast: Broadcast,
    /// How a panel is factored.
    pub recursion: Recursion,
    /// Whether L is wanted afterwards. It is not if the right-hand side is a column of the matrix.
    pub keeps_lower: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            method: Method::Pivoted,
            depth: 1,
            broadcast: Broadcast { topology: BcastTopology::Ring, is_modified: true },
            recursion: Recursion { rfact: Variant::Right, ndiv: 2, pfact: Variant::Crout, nbmin: 4 },
            keeps_lower: true,
        }
    }
}

/// The look-ahead that a factorisation uses.
struct LookAhead {
    depth: usize,
    /// How many panels need buffers: `depth` + 1, or `depth` if one is parked in the matrix.
    slots: usize,
}

impl Tuning {
    /// The look-ahead that is useful on this grid.
    ///
    /// Look-ahead gains nothing if one processor does all the work. Parking a panel saves a buffer, but then
    /// a rank cannot look ahead before its own first panel. That wait is too long if Q > 2.
    fn look_ahead(&self, panels: usize, [p, q]: [usize; 2], host: bool) -> LookAhead {
        let depth = if q == 1 && (host || p == 1) { 0 } else { self.depth.min(panels) };
        let parks = host && !self.keeps_lower && q == 2 && depth > 0;
        LookAhead { depth, slots: depth + usize::from(!parks) }
    }
}

/// The block size NB for a back end with this `kc`. It is reduced while the grid would get too few blocks to
/// balance the load.
pub fn default_block(n: usize, grid: [usize; 2], kc: usize) -> usize {
    let sizes = [kc, kc * 2 / 3, kc / 2, kc / 3, kc / 6];
    sizes.into_iter().find(|&nb| n >= 24 * nb * grid[0].max(grid[1])).unwrap_or(kc / 6)
}

/// Where one rank's time went.
#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    /// Factoring panels.
    pub panels: Duration,
    /// Waiting for panel broadcasts.
    pub waiting: Duration,
    /// Swapping rows and solving for U.
    pub swaps: Duration,
    /// The products that update the matrix.
    pub products: Duration,
    /// Back substitution.
    pub substitution: Duration,
}

impl Times {
    /// Each time with its name.
    pub fn named(&self) -> [(&'static str, Duration); 5] {
        let Self { panels, waiting, swaps, products, substitution } = *self;
        [
            ("products", products),
            ("panels", panels),
            ("swaps", swaps),
            ("waiting", waiting),
            ("substitution", substitution),
        ]
    }
}

/// The distribution of a matrix on its process grid, with this rank's coordinates.
#[derive(Clone, Copy)]
struct Distribution<'a> {
    grid: &'a Grid,
    rows: Cyclic,
    /// It has the same blocks as `rows`, but may be longer or shorter.
    cols: Cyclic,
    row: usize,
    col: usize,
}

impl Distribution<'_> {
    /// The number of pivots.
    fn order(&self) -> usize {
        self.rows.len.min(self.cols.len)
    }

    fn panels(&self) -> usize {
        self.order().div_ceil(self.rows.block)
    }

    /// The rows and columns of a panel's top square. Past the last panel it is empty.
    fn span(&self, panel: usize) -> Range<usize> {
        let edge = |panel: usize| (panel * self.rows.block).min(self.order());
        edge(panel)..edge(panel + 1)
    }

    /// The grid row and column that hold a panel's top square.
    fn owner(&self, panel: usize) -> [usize; 2] {
        [panel % self.rows.nprocs, panel % self.cols.nprocs]
    }

    /// The whole vector that [`substitute`] has left in `sums`. Collective.
    fn gather<T: Scalar>(&self, backend: &impl Backend, sums: View<'_, T>) -> Result<Vec<T>> {
        let mut x = vec![T::ZERO; self.rows.len];
        for (at, value) in self.rows.indices(self.row).zip(backend.read(sums)?) {
            x[at] = value;
        }
        self.grid.comm().all_reduce_in_place(&mut x, ReduceOp::Sum).map(|()| x)
    }

    /// The shape of a panel on this process row: the top square, and this row's part of what lies below.
    fn panel_shape(&self, panel: usize) -> [usize; 2] {
        let span = self.span(panel);
        [span.len() + self.rows.local_range(self.row, span.end..self.rows.len).len(), span.len()]
    }
}

/// Factors the matrix whose local part, transposed, is `store`. Collective.
fn factor<T: Scalar>(
    backend: &impl Backend,
    dist: Distribution<'_>,
    tuning: Tuning,
    store: ViewMut<'_, T>,
    progress: &mut dyn FnMut(usize),
) -> Result<(Pivots, Times)> {
    let grid = dist.grid;
    let mut factoring = agree(grid.comm(), Factoring::new(backend, dist, tuning, store))?;
    // The other ranks learn the cause, and not just that this one has stopped.
    factoring.run(progress).inspect_err(|cause| grid.fail(cause))?;
    let (times, rows) = (factoring.times, std::mem::take(&mut factoring.pivots));
    let mut singular = [factoring.singular.map_or(u64::MAX, |column| column as u64)];
    drop(factoring);
    grid.comm().all_reduce_in_place(&mut singular, ReduceOp::Min)?;
    Ok((Pivots { rows, singular: (singular != [u64::MAX]).then_some(singular[0] as usize) }, times))
}

/// The dimensions of a system of equations.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The number of equations.
    pub n: usize,
    /// NB: the order of the distribution blocks, and the width of a panel.
    pub block: usize,
    /// Whether the right-hand side is the matrix's last column.
    pub augmented: bool,
}

/// The memory that one rank needs for a system.
#[derive(Clone, Copy, Debug)]
pub struct RankBytes {
    /// In the back end's memory.
    pub backend: u64,
    /// In host staging.
    pub staging: u64,
}

impl Shape {
    /// The distributions of the rows and of the columns on a P x Q grid.
    pub fn axes(&self, [p, q]: [usize; 2]) -> [Cyclic; 2] {
        let rows = Cyclic::new(self.n, self.block, p);
        [rows, Cyclic { len: self.n + usize::from(self.augmented), nprocs: q, ..rows }]
    }

    /// The bytes that a system of `T` takes on the rank at `place`. The counts saturate.
    pub fn bytes<T>(&self, grid: [usize; 2], place: [usize; 2], tuning: &Tuning, host: bool) -> RankBytes {
        let [rows, cols] = self.axes(grid);
        let (height, width) = (rows.count_below(place[0], rows.len), cols.count_below(place[1], cols.len));
        let LookAhead { depth, slots } = tuning.look_ahead(self.n.div_ceil(rows.block), grid, host);
        let tallest = height + if place[0] == 0 { 0 } else { rows.block };
        let parked_top = if slots == depth { padded::<T>(rows.block) } else { 0 };
        let panels =
            (slots as f64 * message_len::<T>([tallest, 1]) as f64 + parked_top as f64) * rows.block as f64;
        let chunk = swap::chunk_width(grid[0], width, host) as f64 * rows.block as f64;
        let matrix = padded::<T>(width) as f64 * height as f64;
        // Pivots, the solution and its check are vectors of the whole order.
        let mut staging = panels + 4.0 * self.n as f64;
        // Each chunk of swapped rows in flight has two batches, and then there is U. A GPU has that twice, and a top square.
        let mut backend = matrix + (2 * swap::chunks_in_flight(host) + 1) as f64 * chunk;
        if !host {
            backend += panels + chunk + if grid[0] > 1 { (rows.block as f64).powi(2) } else { 0.0 };
        }
        if tuning.method == Method::MixedPrecision {
            // A panel's top square, the vectors of a few steps of GMRES, and a GPU's operands in bf16.
            staging += (rows.block as f64).powi(2) + 48.0 * self.n as f64;
            backend += if host { 0.0 } else { (tallest + width) as f64 * rows.block as f64 / 2.0 };
        }
        let [backend, staging] = [backend, staging].map(|elements| (size_of::<T>() as f64 * elements) as u64);
        RankBytes { backend, staging }
    }
}

/// One rank's part of a square matrix, before and after it is factored.
pub struct System<T: 'static> {
    shape: Shape,
    /// The local matrix, transposed, with a padded leading dimension.
    store: Dense<T>,
    /// For each row in turn, the row with which it was swapped.
    pivots: Vec<usize>,
}

impl<T: Scalar> System<T> {
    /// A matrix of zeros. Collective.
    pub fn new(backend: &impl Backend, grid: &Grid, shape: Shape) -> Result<Self> {
        let ([rows, cols], [row, col]) = (shape.axes(grid.shape()), grid.here());
        let store =
            backend.allocate(padded::<T>(cols.count_below(col, cols.len)), rows.count_below(row, rows.len));
        Ok(Self { shape, store: agree(grid.comm(), store)?, pivots: Vec::new() })
    }

    fn dist<'a>(&self, grid: &'a Grid) -> Distribution<'a> {
        let ([rows, cols], [row, col]) = (self.shape.axes(grid.shape()), grid.here());
        Distribution { grid, rows, cols, row, col }
    }

    fn extent(&self, grid: &Grid) -> [Range<usize>; 2] {
        let Distribution { cols, col, .. } = self.dist(grid);
        [cols.local_range(col, 0..cols.len), 0..self.store.view().cols()]
    }

    fn transposed(&self, grid: &Grid) -> View<'_, T> {
        let [cols, rows] = self.extent(grid);
        self.store.view().part(cols, rows)
    }

    /// This rank's part, with a column for each of its rows.
    pub fn transposed_mut(&mut self, grid: &Grid) -> ViewMut<'_, T> {
        let [cols, rows] = self.extent(grid);
        self.store.view_mut().into_part(cols, rows)
    }

    /// Factors the matrix in place, telling `progress` how many columns are done. A zero pivot is an
    /// error on every rank. Collective.
    pub fn factor(
        &mut self,
        backend: &impl Backend,
        grid: &Grid,
        tuning: Tuning,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Times> {
        let dist = self.dist(grid);
        let (pivots, times) = factor(backend, dist, tuning, self.transposed_mut(grid), progress)?;
        self.pivots = pivots.rows;
        match pivots.singular {
            Some(column) => Err(error!(Singular, "the matrix is singular: column {column} has no pivot")),
            None => Ok(times),
        }
    }

    /// The whole solution of a factored system whose last column is its right-hand side. Collective.
    pub fn solution(&self, backend: &impl Backend, grid: &Grid, times: &mut Times) -> Result<Vec<T>> {
        assert!(self.shape.augmented);
        let (start, dist, store) = (Instant::now(), self.dist(grid), self.transposed(grid));
        let mut buffer = agree(grid.comm(), backend.allocate(1, store.cols()))?;
        let mut sums = buffer.view_mut();
        if dist.cols.coord_of(self.shape.n) == dist.col {
            let rhs = store.part(store.rows() - 1..store.rows(), 0..store.cols());
            backend.assign(rhs.into(), sums.reborrow(), AlphaBeta::REPLACE);
        }
        substitute(backend, dist, Triangle::Upper, store, sums)?;
        let x = dist.gather(backend, buffer.view())?;
        times.substitution = start.elapsed();
        Ok(x)
    }

    /// Solves for a right-hand side that every rank has, with factors that needed no swaps. Collective.
    pub fn solve_unpivoted(&self, backend: &impl Backend, grid: &Grid, b: &[T]) -> Result<Vec<T>> {
        let (dist, store) = (self.dist(grid), self.transposed(grid));
        assert!(self.pivots.iter().copied().eq(0..b.len()));
        let own: Vec<T> =
            dist.rows.indices(dist.row).map(|row| if dist.col == 0 { b[row] } else { T::ZERO }).collect();
        let mut buffer = agree(grid.comm(), backend.allocate(own.len(), 1))?;
        backend.fill(buffer.view_mut(), |_, values| values.copy_from_slice(&own))?;
        for triangle in [Triangle::UnitLower, Triangle::Upper] {
            substitute(backend, dist, triangle, store, buffer.view_mut().take(1, own.len()))?;
        }
        dist.gather(backend, buffer.view())
    }
}
