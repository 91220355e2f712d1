//! The back end for host memory: a thread pool over one BLAS.
//!
//! The BLAS does the large products. Triangular solves and the narrow products inside a panel always use the
//! embedded kernels, because libraries run those at a fraction of their usual rate.

mod bindings;
mod builtin;
mod copy;
mod level2;
mod memory;
mod offload;
mod panel;
mod pool;
mod shared_panel;
mod simd;
#[cfg(test)]
mod tests;
mod tiles;
mod triangle;
mod vendor;

use std::cell::RefCell;
use std::ops::Range;

use allfold_coll::{Communicator, agree};
use allfold_core::{BlasChoice, Result, Settings};

pub use self::bindings::core_bindings;
pub(crate) use self::builtin::{KC, scratch_bytes};
pub(crate) use self::level2::Trapezoid;
pub(crate) use self::memory::Pages;
use self::offload::Offload;
pub use self::offload::is_worth_a_gpu;
pub use self::pool::CoreBinding;
use self::pool::ThreadPool;
use self::simd::Isa;
use self::tiles::{STRIPE, Tiles};
pub use self::vendor::{FortranGemm, Vendor};
use crate::backend::{AlphaBeta, Backend, Fp64, GemmArgs, LocalProduct, Progress, Span, Triangle};
use crate::dense::Dense;
use crate::pivoting::{LocalPivot, PivotSearch, Recursion};
use crate::ranges::{pieces, share};
use crate::view::{Op, Operand, View, ViewMut};
use crate::{Diag, Scalar, Uplo};

/// The least work for which another thread is woken: elements of a copy, and multiplications of a product.
const COPY_GRAIN: usize = 1 << 15;
const PRODUCT_GRAIN: usize = 1 << 20;

/// The BLAS that computes large local products.
#[derive(Clone, Debug, Default)]
pub enum Blas {
    /// The embedded kernels.
    #[default]
    Builtin,
    /// A library that is loaded at run time.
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
        let tuned = is_tuned(Isa::best());
        Ok(Self::requested()?.or_else(|| Vendor::find(!tuned).map(Self::Vendor)).unwrap_or(Self::Builtin))
    }
}

/// The CPU back end: one rank's threads and BLAS.
pub struct Cpu {
    isa: Isa,
    blas: Blas,
    pool: ThreadPool,
    /// The core of the calling thread.
    binding: CoreBinding,
    offload: Offload,
    shared_panel: RefCell<Option<Pages>>,
}

impl Cpu {
    /// Starts one thread for each core of this rank's share of its CPU mask, or `OMP_NUM_THREADS` threads.
    /// Collective.
    pub fn for_rank(comm: &Communicator, blas: Blas) -> Result<Self> {
        agree(comm, Self::with_bindings(blas, core_bindings(comm)?))
    }

    /// Starts `threads` threads, for a rank that has its CPU mask to itself.
    pub fn alone(blas: Blas, threads: usize) -> Result<Self> {
        Self::with_bindings(blas, bindings::assign(&allfold_sys::cores(), 0, 1, Some(threads)))
    }

    fn with_bindings(blas: Blas, mut bindings: Vec<CoreBinding>) -> Result<Self> {
        let (pool, offload) = (ThreadPool::new(&bindings)?, Offload::new(Settings::from_env()?.device));
        Ok(Self {
            isa: Isa::best(),
            blas,
            pool,
            binding: bindings.swap_remove(0),
            offload,
            shared_panel: RefCell::default(),
        })
    }

    /// How many threads share the work.
    pub fn threads(&self) -> usize {
        self.pool.len()
    }

    /// How many threads have packing buffers that count against allfold's memory limit. The application's own
    /// BLAS has none.
    pub(crate) fn packing_threads(&self) -> usize {
        if matches!(&self.blas, Blas::Vendor(vendor) if vendor.threads_itself) { 0 } else { self.threads() }
    }

    /// Factors a tall panel in place, with the pivots that `search` chooses.
    pub(crate) fn factor_with<T: Scalar>(
        &self,
        panel: ViewMut<'_, T>,
        how: Recursion,
        search: &mut dyn PivotSearch<T>,
    ) {
        panel::factor(self.isa, &self.pool, panel, how, search);
    }

    /// Runs `work` with the calling thread bound to its own core, as the other threads are.
    pub fn bound<R>(&self, work: impl FnOnce() -> R) -> R {
        if self.packing_threads() == 0 {
            return work();
        }
        let before = allfold_sys::allowed_cpus();
        bind(&self.binding.cpus);
        let result = work();
        bind(&before);
        result
    }

    /// Calls `fill` with each column of `matrix` and its index, on all threads.
    pub fn for_each_column<T: Scalar>(&self, matrix: ViewMut<'_, T>, fill: impl Fn(usize, &mut [T]) + Sync) {
        self.in_parts(matrix.cols(), matrix.cols() / 16, &|cols| {
            // SAFETY: `in_parts` gives each thread a disjoint range of columns.
            let mut mine = unsafe { matrix.alias(0..matrix.rows(), cols.clone()) };
            for (index, col) in cols.enumerate() {
                fill(col, mine.column(index));
            }
        });
    }

    /// Divides `0..len` among at most `useful` threads.
    fn in_parts(&self, len: usize, useful: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        let threads = useful.min(len).clamp(1, self.pool.len());
        let part = |index| work(share(len, threads, index));
        self.pool.run(threads, || part(0), &part);
    }

    /// Calls `work` with blocks of the rows of `x` that stay in the second-level cache, on all threads. It uses
    /// `width` columns.
    fn for_each_row_block<T: Scalar>(
        &self,
        x: ViewMut<'_, T>,
        width: usize,
        work: &(dyn Fn(ViewMut<'_, T>) + Sync),
    ) {
        const UNIT: usize = 48;
        self.in_parts(x.rows().div_ceil(UNIT), x.rows() * width / COPY_GRAIN, &|units| {
            for rows in pieces(units.start * UNIT..x.rows().min(units.end * UNIT), 5 * UNIT, UNIT) {
                // SAFETY: `in_parts` gives each thread a disjoint range of rows.
                work(unsafe { x.alias(rows, 0..x.cols()) });
            }
        });
    }

    fn domain_count(&self) -> usize {
        self.pool.domains().iter().max().map_or(1, |last| last + 1)
    }

    /// First touch: the threads of each NUMA node fault in its stripes of columns.
    fn place<T: Scalar>(&self, matrix: &ViewMut<'_, T>) {
        let (domains, count) = (self.pool.domains(), self.domain_count());
        let touch = |thread: usize| {
            let peers = |of: &[usize]| of.iter().filter(|&&domain| domain == domains[thread]).count();
            for first in (domains[thread] * STRIPE..matrix.cols()).step_by(count * STRIPE) {
                let width = STRIPE.min(matrix.cols() - first);
                let cols = share(width, peers(domains), peers(&domains[..thread]));
                // SAFETY: each stripe belongs to one NUMA node, whose threads take disjoint shares of it.
                let mut mine =
                    unsafe { matrix.alias(0..matrix.rows(), first + cols.start..first + cols.end) };
                for col in 0..mine.cols() {
                    for at in mine.column(col).iter_mut().step_by(4096 / size_of::<T>()) {
                        *at = T::ZERO;
                    }
                }
            }
        };
        self.pool.run(self.pool.len(), || touch(0), &touch);
    }
}

/// Whether the embedded kernels are tuned for `isa`.
fn is_tuned(isa: Isa) -> bool {
    cfg!(target_arch = "x86_64") && isa != Isa::Portable
}

fn gemm_alone<T: Scalar>(isa: Isa, blas: &Blas, product: GemmArgs<'_, T>, progress: Progress<'_>) {
    match blas {
        Blas::Vendor(vendor) if Vendor::accepts(&product) => vendor.gemm(product, progress),
        _ => builtin::gemm(isa, product, progress),
    }
}

fn bind(cpus: &[usize]) {
    if let Some(Err(error)) = (!cpus.is_empty()).then(|| allfold_sys::bind_thread(cpus)) {
        allfold_core::warn!("{error}");
    }
}

impl Backend for Cpu {
    const HOST: bool = true;

    fn kc(&self) -> usize {
        if self.streams() { crate::gpu::Streamer::KC } else { KC }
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
        // SAFETY: `view` points into `pages`, which the matrix now owns.
        Ok(unsafe { Dense::new(view, pages) })
    }

    fn host_staging<T: Scalar>(&self, len: usize) -> Result<Dense<T>> {
        self.allocate(len, 1)
    }

    fn wait(&self, _: Progress<'_>) -> Result<()> {
        self.offload.outcome()
    }

    fn local_product<T: Scalar>(
        &self,
        product: GemmArgs<'_, T>,
        fp64: Fp64,
        progress: Progress<'_>,
    ) -> LocalProduct {
        if self.streams() && !product.shape().contains(&0) {
            return self.stream(product, fp64, progress);
        }
        self.gemm(product, progress);
        LocalProduct::default()
    }

    fn gemm<T: Scalar>(&self, mut product: GemmArgs<'_, T>, progress: Progress<'_>) {
        let ([m, n, k], isa, blas) = (product.shape(), self.isa, &self.blas);
        if self.streams() && m * n * k.min(1) > 0 {
            self.stream(product, Fp64::Native, progress);
            return;
        }
        if matches!(blas, Blas::Vendor(vendor) if vendor.wants_cleared(&product)) {
            // SAFETY: `in_parts` gives each thread a disjoint range of columns.
            self.in_parts(n, m * n / COPY_GRAIN, &|cols| copy::clear(unsafe { product.c.alias(0..m, cols) }));
            product.coeffs.beta = T::ONE;
        }
        let threads = ((m * n).saturating_mul(k) / PRODUCT_GRAIN).min(self.packing_threads()).max(1);
        if threads == 1 {
            return gemm_alone(isa, blas, product, progress);
        }
        if matches!(blas, Blas::Builtin)
            && self.domain_count() == 1
            && shared_panel::is_worthwhile([m, n], self.threads())
        {
            return shared_panel::gemm(
                isa,
                &self.pool,
                product,
                &mut self.shared_panel.borrow_mut(),
                progress,
            );
        }
        let tiles = Tiles::new([m, n], product.c.origin(), threads, self.domain_count());
        let domains = self.pool.domains();
        let work = |thread: usize, progress: Progress<'_>| {
            while let Some([rows, cols]) = tiles.next(domains[thread]) {
                let (a, b) = (product.a.part(rows.clone(), 0..k), product.b.part(0..k, cols.clone()));
                // SAFETY: tiles are disjoint, and each is handed out once.
                let c = unsafe { product.c.alias(rows, cols) };
                gemm_alone(isa, blas, GemmArgs::new(a, b, c, product.coeffs), progress);
            }
        };
        self.pool.run(threads, || work(0, progress), &|thread| work(thread, &mut || false));
    }

    fn gemmt_len(&self) -> usize {
        match self.blas {
            _ if self.streams() || self.threads() > 1 => 0,
            Blas::Builtin => usize::MAX,
            // A library keeps the large rectangles, in which packing costs little.
            Blas::Vendor(_) if is_tuned(self.isa) => 1 << 20,
            Blas::Vendor(_) => 0,
        }
    }

    fn gemmt<T: Scalar>(&self, product: GemmArgs<'_, T>, rows: &[Range<usize>]) {
        builtin::gemmt(self.isa, product, Some(rows), &mut || false);
    }

    fn copy<T: Scalar>(
        &self,
        from: Operand<'_, T>,
        to: ViewMut<'_, T>,
        spans: [&[Span]; 2],
        coeffs: AlphaBeta<T>,
    ) {
        let ([rows, cols], isa) = (spans, self.isa);
        let [height, width] = spans.map(|spans| spans.iter().map(|span| span.len).sum::<usize>());
        if self.pool.len() == 1 || height * width < 2 * COPY_GRAIN {
            return copy::copy(isa, from, to, spans, coeffs);
        }
        let first = cols.iter().map(|span| span.to).min().unwrap_or(0);
        let end = cols.iter().map(|span| span.to + span.len).max().unwrap_or(0);
        self.in_parts(end - first, height * width / COPY_GRAIN, &|part| {
            let window = first + part.start..first + part.end;
            // SAFETY: `in_parts` gives each thread a disjoint range of columns.
            let mine = unsafe { to.alias(0..to.rows(), window.clone()) };
            copy::copy(isa, from, mine, [rows, &copy::clip(cols, window)], coeffs);
        });
    }

    fn scale<T: Scalar>(&self, c: ViewMut<'_, T>, beta: T) {
        copy::scale(c, beta);
    }

    fn laswp_trsm<T: Scalar>(&self, x: ViewMut<'_, T>, partners: &[usize], lower: Option<View<'_, T>>) {
        let (isa, width) = (self.isa, lower.map_or(partners.len(), |lower| lower.cols()));
        self.for_each_row_block(x, width, &|mut block| {
            copy::swap_columns(isa, block.reborrow(), partners);
            if let Some(lower) = lower {
                let (rows, upper) = (block.rows(), lower.with(Op::Transpose));
                triangle::solve_right(
                    isa,
                    (Uplo::Upper, Diag::Unit),
                    upper,
                    block.into_part(0..rows, 0..width),
                );
            }
        });
    }

    fn trsm_right<T: Scalar>(&self, uplo: Uplo, diag: Diag, t: Operand<'_, T>, x: ViewMut<'_, T>) {
        let (isa, width) = (self.isa, x.cols());
        self.for_each_row_block(x, width, &|block| triangle::solve_right(isa, (uplo, diag), t, block));
    }

    fn trsm<T: Scalar>(&self, triangle: Triangle, t: Operand<'_, T>, x: ViewMut<'_, T>) {
        triangle::solve_left(self.isa, triangle, t, x);
    }

    fn getrf_panel<T: Scalar>(
        &self,
        panel: ViewMut<'_, T>,
        how: Recursion,
        pivots: &mut [u64],
        progress: Progress<'_>,
    ) -> Result<Option<usize>> {
        let mut search = LocalPivot { pivots, singular: None, progress };
        self.factor_with(panel, how, &mut search);
        Ok(search.singular)
    }
}
