//! The back end for host memory: a team of threads over one BLAS.
//!
//! The BLAS does the large products. Triangular solves and the narrow products inside a panel always
//! use the embedded kernels, because libraries run those at a fraction of their usual rate.

mod builtin;
mod copy;
mod memory;
mod offload;
mod panel;
mod seats;
mod simd;
mod team;
#[cfg(test)]
mod tests;
mod tiles;
mod triangle;
mod vendor;

use std::ops::Range;

use allfold_base::{BlasChoice, Result, Settings};
use allfold_coll::Communicator;

pub(crate) use self::builtin::{DEPTH, scratch_bytes};
pub(crate) use self::memory::Pages;
use self::offload::Offload;
pub(crate) use self::seats::requested_threads;
use self::simd::Isa;
use self::team::{Seat, Team};
use self::tiles::{STRIPE, Tiles};
pub use self::vendor::{FortranGemm, Vendor};
use crate::Scalar;
use crate::backend::{Backend, Blend, Product, Progress, Span, Triangle};
use crate::dense::Dense;
use crate::pivoting::{Election, Recursion, Unopposed};
use crate::ranges::{pieces, share};
use crate::view::{Operand, View, ViewMut};

/// Elements to copy, and multiplications to do, that repay waking a thread.
const COPY_GRAIN: usize = 1 << 15;
const PRODUCT_GRAIN: usize = 1 << 20;

/// What does the large local products.
#[derive(Clone, Debug, Default)]
pub enum Blas {
    /// The embedded kernels.
    #[default]
    Builtin,
    /// A library.
    Vendor(Vendor),
}

impl Blas {
    /// What `ALLFOLD_BLAS` asks for, or `None` if it leaves the choice open.
    pub fn requested() -> Result<Option<Self>> {
        Ok(match Settings::from_env()?.blas {
            BlasChoice::Auto => None,
            BlasChoice::Builtin => Some(Self::Builtin),
            BlasChoice::Library(path) => Some(Self::Vendor(Vendor::load(&path)?)),
        })
    }

    /// What `ALLFOLD_BLAS` asks for; otherwise the processor maker's library; otherwise the embedded
    /// kernels if they are tuned for this processor; otherwise any library.
    pub fn from_env() -> Result<Self> {
        let tuned = cfg!(target_arch = "x86_64") && Isa::best() != Isa::Portable;
        Ok(Self::requested()?.or_else(|| Vendor::find(!tuned).map(Self::Vendor)).unwrap_or(Self::Builtin))
    }
}

/// One rank's cores and BLAS.
pub struct Cpu {
    isa: Isa,
    blas: Blas,
    team: Team,
    /// Where the calling thread belongs.
    seat: Seat,
    offload: Offload,
}

impl Cpu {
    /// Fills this rank's share of its CPU mask with threads, or starts as many as `OMP_NUM_THREADS`
    /// says. Collective.
    pub fn for_rank(comm: &Communicator, blas: Blas) -> Result<Self> {
        crate::agree(comm, Self::seated(blas, seats::of_rank(comm)?))
    }

    /// So many threads, for a rank that has its CPU mask to itself.
    pub fn alone(blas: Blas, threads: usize) -> Result<Self> {
        Self::seated(blas, seats::deal(&allfold_host::cores(), 0, 1, Some(threads)))
    }

    fn seated(blas: Blas, mut seats: Vec<Seat>) -> Result<Self> {
        let (team, offload) = (Team::new(&seats)?, Offload::new(Settings::from_env()?.device));
        Ok(Self { isa: Isa::best(), blas, team, seat: seats.swap_remove(0), offload })
    }

    /// How many threads share the work.
    pub fn threads(&self) -> usize {
        self.team.len()
    }

    /// How many threads pack operands into buffers that allfold, and not the application, answers for.
    pub(crate) fn packing_threads(&self) -> usize {
        if matches!(&self.blas, Blas::Vendor(vendor) if vendor.threads_itself) { 0 } else { self.threads() }
    }

    /// Factors a tall panel in place, with the pivots that `election` chooses.
    pub(crate) fn factor_with<T: Scalar>(
        &self,
        panel: ViewMut<'_, T>,
        how: Recursion,
        election: &mut dyn Election<T>,
    ) {
        panel::factor(self.isa, &self.team, panel, how, election);
    }

    /// Runs `work` with the calling thread bound to its own core, as the other threads are.
    pub fn bound<R>(&self, work: impl FnOnce() -> R) -> R {
        if self.packing_threads() == 0 {
            return work();
        }
        let before = allfold_host::allowed_cpus();
        bind(&self.seat.cpus);
        let result = work();
        bind(&before);
        result
    }

    /// Calls `fill` with each column of `matrix` and its index, on all threads.
    pub fn for_each_column<T: Scalar>(&self, matrix: ViewMut<'_, T>, fill: impl Fn(usize, &mut [T]) + Sync) {
        self.in_parts(matrix.cols(), matrix.cols() / 16, &|cols| {
            // SAFETY: each thread has its own columns.
            let mut mine = unsafe { matrix.alias(0..matrix.rows(), cols.clone()) };
            cols.enumerate().for_each(|(index, col)| fill(col, mine.column(index)));
        });
    }

    /// Divides `0..len` among at most `useful` threads.
    fn in_parts(&self, len: usize, useful: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        let threads = useful.min(len).clamp(1, self.team.len());
        let part = |index| work(share(len, threads, index));
        self.team.run(threads, || part(0), &part);
    }

    fn domain_count(&self) -> usize {
        self.team.domains().iter().max().map_or(1, |last| last + 1)
    }

    /// Faults the pages in, each stripe of columns by the threads of its NUMA node.
    fn place<T: Scalar>(&self, matrix: &ViewMut<'_, T>) {
        let (domains, count) = (self.team.domains(), self.domain_count());
        let touch = |thread: usize| {
            let peers = |of: &[usize]| of.iter().filter(|&&domain| domain == domains[thread]).count();
            for first in (domains[thread] * STRIPE..matrix.cols()).step_by(count * STRIPE) {
                let width = STRIPE.min(matrix.cols() - first);
                let cols = share(width, peers(domains), peers(&domains[..thread]));
                // SAFETY: each thread has its own columns.
                let mut mine =
                    unsafe { matrix.alias(0..matrix.rows(), first + cols.start..first + cols.end) };
                for col in 0..mine.cols() {
                    mine.column(col).iter_mut().step_by(4096 / size_of::<T>()).for_each(|at| *at = T::ZERO);
                }
            }
        };
        self.team.run(self.team.len(), || touch(0), &touch);
    }
}

fn gemm_alone<T: Scalar>(isa: Isa, blas: &Blas, product: Product<'_, T>, progress: Progress<'_>) {
    match blas {
        Blas::Vendor(vendor) if Vendor::accepts(&product) => vendor.gemm(product, progress),
        _ => builtin::gemm(isa, product, progress),
    }
}

fn bind(cpus: &[usize]) {
    if let Some(Err(error)) = (!cpus.is_empty()).then(|| allfold_host::bind_thread(cpus)) {
        allfold_base::warn!("{error}");
    }
}

impl Backend for Cpu {
    const HOST: bool = true;

    fn depth(&self) -> usize {
        if self.streams() { crate::gpu::Streamer::DEPTH } else { DEPTH }
    }

    fn full_rate_order(&self) -> usize {
        (1536.0 * (self.threads() as f64).sqrt()) as usize
    }

    fn cpu(&self) -> &Cpu {
        self
    }

    fn name(&self) -> String {
        self.offload.name().unwrap_or_else(|| match &self.blas {
            Blas::Builtin => format!("builtin ({:?})", self.isa).to_lowercase(),
            Blas::Vendor(vendor) => vendor.name.clone(),
        })
    }

    fn allocate<T: Scalar>(&self, rows: usize, cols: usize) -> Result<Dense<T>> {
        let pages = Pages::new(Dense::<T>::bytes(rows, cols)?)?;
        // SAFETY: the pages hold that many zeros, and move into the matrix.
        let view = unsafe { ViewMut::from_raw(pages.start().cast(), rows, cols, rows) };
        if self.domain_count() > 1 && cols > STRIPE {
            self.place(&view);
        }
        // SAFETY: as above.
        Ok(unsafe { Dense::new(view, pages) })
    }

    fn mailbox<T: Scalar>(&self, len: usize) -> Result<Dense<T>> {
        self.allocate(len, 1)
    }

    fn wait(&self, _: Progress<'_>) -> Result<()> {
        self.offload.outcome()
    }

    fn gemm<T: Scalar>(&self, mut product: Product<'_, T>, progress: Progress<'_>) {
        let ([m, n, k], isa, blas) = (product.shape(), self.isa, &self.blas);
        if self.streams() && m * n * k.min(1) > 0 {
            return self.stream(product, progress);
        }
        if matches!(blas, Blas::Vendor(vendor) if vendor.wants_cleared(&product)) {
            // SAFETY: each thread has its own columns.
            self.in_parts(n, m * n / COPY_GRAIN, &|cols| copy::clear(unsafe { product.c.alias(0..m, cols) }));
            product.blend.beta = T::ONE;
        }
        let threads = ((m * n).saturating_mul(k) / PRODUCT_GRAIN).min(self.packing_threads()).max(1);
        if threads == 1 {
            return gemm_alone(isa, blas, product, progress);
        }
        let tiles = Tiles::new([m, n], product.c.origin(), threads, self.domain_count());
        let domains = self.team.domains();
        let work = |thread: usize, progress: Progress<'_>| {
            while let Some([rows, cols]) = tiles.next(domains[thread]) {
                let (a, b) = (product.a.part(rows.clone(), 0..k), product.b.part(0..k, cols.clone()));
                // SAFETY: tiles are disjoint, and each is handed out once.
                let c = unsafe { product.c.alias(rows, cols) };
                gemm_alone(isa, blas, Product::new(a, b, c, product.blend), progress);
            }
        };
        self.team.run(threads, || work(0, progress), &|thread| work(thread, &mut || false));
    }

    fn copy<T: Scalar>(
        &self,
        from: Operand<'_, T>,
        to: ViewMut<'_, T>,
        spans: [&[Span]; 2],
        blend: Blend<T>,
    ) {
        let ([rows, cols], isa) = (spans, self.isa);
        let [height, width] = spans.map(|spans| spans.iter().map(|span| span.len).sum::<usize>());
        if self.team.len() == 1 || height * width < 2 * COPY_GRAIN {
            return copy::copy(isa, from, to, spans, blend);
        }
        let first = cols.iter().map(|span| span.to).min().unwrap_or(0);
        let end = cols.iter().map(|span| span.to + span.len).max().unwrap_or(0);
        self.in_parts(end - first, height * width / COPY_GRAIN, &|part| {
            let window = first + part.start..first + part.end;
            // SAFETY: each thread has its own columns.
            let mine = unsafe { to.alias(0..to.rows(), window.clone()) };
            copy::copy(isa, from, mine, [rows, &copy::clip(cols, window)], blend);
        });
    }

    fn scale<T: Scalar>(&self, c: ViewMut<'_, T>, beta: T) {
        copy::scale(c, beta);
    }

    fn swap_and_solve<T: Scalar>(&self, x: ViewMut<'_, T>, partners: &[usize], lower: Option<View<'_, T>>) {
        const UNIT: usize = 48;
        let (isa, width) = (self.isa, lower.map_or(partners.len(), |lower| lower.cols()));
        self.in_parts(x.rows().div_ceil(UNIT), x.rows() * width / COPY_GRAIN, &|units| {
            // A block is solved while the swaps still have it in the second-level cache.
            for rows in pieces(units.start * UNIT..x.rows().min(units.end * UNIT), 5 * UNIT, UNIT) {
                // SAFETY: each thread has its own rows.
                let mut block = unsafe { x.alias(rows.clone(), 0..x.cols()) };
                copy::swap_columns(isa, block.reborrow(), partners);
                if let Some(lower) = lower {
                    triangle::solve_right(isa, lower, block.into_part(0..rows.len(), 0..width));
                }
            }
        });
    }

    fn solve<T: Scalar>(&self, triangle: Triangle, t: Operand<'_, T>, x: ViewMut<'_, T>) {
        triangle::solve_left(self.isa, triangle, t, x);
    }

    fn factor<T: Scalar>(
        &self,
        panel: ViewMut<'_, T>,
        how: Recursion,
        pivots: &mut [u64],
        progress: Progress<'_>,
    ) -> Result<Option<usize>> {
        let mut election = Unopposed { pivots, singular: None, progress };
        self.factor_with(panel, how, &mut election);
        Ok(election.singular)
    }
}
