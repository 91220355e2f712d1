//! The back end for device memory: cuBLAS or hipBLAS and a few kernels of our own, on one stream. Only
//! the trailing updates of LU have another.

mod background;
mod emulation;
mod kernels;
mod memory;
mod mixed;
mod panel;
mod shared_leaf;
mod streamer;

use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::thread::ThreadId;

use allfold_bootstrap::all_gather_result;
use allfold_coll::{Communicator, agree, raw};
use allfold_core::sync::lock;
use allfold_core::{DataType, Error, ReduceOp, Result};
use allfold_gpu::{
    Allocation, Blas, BlasMatrix, BlasTriangle, Context, Eigensolver, Event, Properties, Stream,
};
use allfold_gpu_runtime::{DeviceMessenger, duplicate};

use self::background::Background;
pub(crate) use self::emulation::Emulator;
use self::kernels::Kernels;
pub(crate) use self::kernels::LEAF;
use self::memory::{IndexRing, PinnedBuffer};
use self::mixed::MixedKernels;
pub(crate) use self::streamer::Streamer;
use crate::backend::{AlphaBeta, Backend, Fp64, GemmArgs, LocalProduct, Progress, Span, Triangle};
use crate::dense::Dense;
use crate::pivoting::Recursion;
use crate::ranges::pieces;
use crate::view::{Op, Operand, View, ViewMut};
use crate::{Cpu, Diag, GeneratedMatrix, Scalar, Uplo};

/// The inner dimension k at which products reach their full rate.
pub(crate) const KC: usize = 1024;
/// Above this many rows or columns, the unaligned remainder is peeled off into a call of its own.
const PEELED: usize = if cfg!(test) { 16 } else { 1024 };

/// The GPU back end of one rank.
pub struct GpuBackend {
    cpu: Cpu,
    /// Set if there are other ranks.
    messenger: Option<DeviceMessenger>,
    /// How many ranks use this GPU.
    sharers: usize,
    /// The most rows that every rank can have of a shared panel. `None` if kernels cannot wait for each other.
    shared_panel_height: Option<usize>,
    /// For shared panels. Made on first use.
    mailbox: OnceCell<Result<PinnedBuffer>>,
    blas: Blas,
    /// Made on first use.
    background: OnceCell<Result<Background>>,
    /// Loaded on first use.
    eigensolver: OnceCell<Result<Eigensolver>>,
    /// The kernels of each element type, compiled on first use.
    kernels: [OnceCell<Result<Kernels>>; 4],
    mixed_kernels: OnceCell<Result<MixedKernels>>,
    /// The operands of the last product in bf16.
    narrowed: RefCell<Option<Allocation>>,
    pub(crate) emulator: RefCell<Emulator>,
    tables: IndexRing,
    /// Scratch memory of the panel kernel, and the tag that identifies its next column.
    scratch: Allocation,
    tag: Cell<u32>,
    stagings: RefCell<Vec<Weak<PinnedBuffer>>>,
    /// The first call that failed since the last wait.
    failure: RefCell<Option<Error>>,
    idle: Event,
    properties: Properties,
    /// Declared last, so that it outlives `blas`.
    stream: Arc<Stream>,
}

fn for_blas<T: Scalar>(Operand { view, op }: Operand<'_, T>) -> BlasMatrix {
    BlasMatrix { address: view.at(0, 0) as u64, stride: view.stride(), op: op as u8 }
}

/// The rows and columns of the parts of an m x n product, the first of which has multiples of `unit`.
///
/// cuBLAS loses a fifth of its rate unless m and n are multiples of 16 bytes, so the last rows and columns of
/// a large product get calls of their own.
fn peeled([m, n]: [usize; 2], unit: usize) -> impl Iterator<Item = [Range<usize>; 2]> {
    let [rows, cols] = [m, n].map(|len| if len > PEELED { len - len % unit } else { len });
    let parts = [[0..rows, 0..cols], [rows..m, 0..cols], [0..m, cols..n]];
    parts.into_iter().filter(|part| !part.iter().any(Range::is_empty))
}

/// Enqueues a product of device matrices.
///
/// # Safety
/// The matrices must stay valid until the product has run.
unsafe fn multiply<T: Scalar>(blas: &Blas, mut product: GemmArgs<'_, T>) -> Result<()> {
    let [m, n, k] = product.shape();
    peeled([m, n], 16 / size_of::<T>()).try_for_each(|[rows, cols]| {
        let part = product.part(rows, cols, 0..k);
        let (shape, GemmArgs { a, b, c, coeffs }) = (part.shape(), part);
        // SAFETY: the parts lie within the matrices, which stay valid until the product has run.
        unsafe { blas.gemm(shape, [coeffs.alpha, coeffs.beta], [a, b, c.view().into()].map(for_blas)) }
    })
}

fn describe(blas: &Blas, properties: &Properties) -> String {
    format!("{} on {}", blas.name(), properties.name)
}

impl GpuBackend {
    /// The back end of each rank of `comm`, whose messages to each other stay in device memory. Collective.
    pub(crate) fn connected(comm: &Communicator, context: Context, cpu: Cpu) -> Result<Self> {
        let mut backend = agree(comm, Self::new(context, cpu))?;
        if comm.size() == 1 {
            return Ok(backend);
        }
        // A lack of memory fails only the duplicate, so that `comm` stays usable.
        backend.messenger = Some(agree(comm, DeviceMessenger::new(&duplicate(comm)?, context))?);
        let Properties { uuid, time_sliced, .. } = backend.properties;
        let mut users = all_gather_result(&raw::oob(comm), Ok((uuid, std::process::id(), time_sliced)))?;
        users.sort_unstable();
        // Processes that are time-sliced would wait a slice for each pivot. Threads of one process could deadlock,
        // since loading a kernel waits for the running ones.
        let can_wait =
            |sharers: &[(_, u32, bool)]| sharers.windows(2).all(|pair| pair[0].1 != pair[1].1 && !pair[1].2);
        backend.sharers = users.iter().filter(|user| user.0 == uuid).count();
        let mut tallest =
            [if backend.is_beside_another_thread() { 0 } else { backend.tallest_leaf() as u64 }];
        comm.all_reduce_in_place(&mut tallest, ReduceOp::Min)?;
        backend.shared_panel_height =
            users.chunk_by(|a, b| a.0 == b.0).all(can_wait).then_some(tallest[0] as usize);
        Ok(backend)
    }

    /// Registers this back end, and returns whether another thread of the process has one on the same GPU. That
    /// may be a rank of another communicator.
    fn is_beside_another_thread(&self) -> bool {
        type User = ([u8; 16], ThreadId, Weak<Stream>);
        static USERS: Mutex<Vec<User>> = Mutex::new(Vec::new());
        let (mut users, uuid, thread) = (lock(&USERS), self.properties.uuid, std::thread::current().id());
        users.retain(|(.., stream)| stream.strong_count() > 0);
        users.push((uuid, thread, Arc::downgrade(&self.stream)));
        users.iter().any(|user| user.0 == uuid && user.1 != thread)
    }

    /// A back end whose messages go through host memory. `cpu` prepares matrices.
    pub(crate) fn new(context: Context, cpu: Cpu) -> Result<Self> {
        let stream = Arc::new(Stream::high_priority(context)?);
        let scratch = Allocation::new(context, panel::SCRATCH_BYTES)?;
        // SAFETY: the range is the allocation, and the stream is dropped last.
        let blas = unsafe {
            stream.raw().zero(scratch.address(), panel::SCRATCH_BYTES).and(Blas::new(stream.raw()))
        }?;
        Ok(Self {
            cpu,
            messenger: None,
            sharers: 1,
            shared_panel_height: None,
            mailbox: OnceCell::new(),
            blas,
            background: OnceCell::new(),
            eigensolver: OnceCell::new(),
            kernels: Default::default(),
            mixed_kernels: OnceCell::new(),
            narrowed: RefCell::default(),
            emulator: Emulator::new(context, 1)?.into(),
            tables: IndexRing::new(&stream)?,
            scratch,
            tag: Cell::new(1),
            stagings: RefCell::default(),
            failure: RefCell::default(),
            idle: Event::new(context)?,
            properties: context.properties()?,
            stream,
        })
    }

    pub(crate) fn context(&self) -> Context {
        self.stream.context()
    }

    pub(crate) fn messenger(&self) -> Option<&DeviceMessenger> {
        self.messenger.as_ref()
    }

    pub(crate) fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The vendor's eigensolver, if it is installed.
    pub(crate) fn eigensolver(&self) -> Result<&Eigensolver> {
        self.eigensolver.get_or_init(|| Eigensolver::new(&self.blas)).as_ref().map_err(Error::clone)
    }

    /// LAPACK's `heevd`: replaces A by its eigenvectors, and returns its eigenvalues in ascending order. `None`
    /// means that the algorithm has not converged.
    pub(crate) fn heevd<T: Scalar>(&self, uplo: Uplo, a: ViewMut<'_, T>) -> Result<Option<Vec<T::Real>>> {
        assert!(a.rows() == a.cols(), "shapes do not fit");
        let mut values = self.allocate::<T::Real>(a.cols(), 1)?;
        let (matrix, address) =
            ((for_blas(a.view().into()), uplo == Uplo::Upper), values.view_mut().at(0, 0));
        self.finish()?;
        // SAFETY: both are device memory of these sizes, and the call waits.
        let has_converged =
            unsafe { self.eigensolver()?.solve::<T>(&self.blas, a.cols(), matrix, address as u64) }?;
        has_converged.then(|| self.read(values.view())).transpose()
    }

    fn kernels<T: Scalar>(&self) -> Result<&Kernels> {
        let slot = &self.kernels[T::TYPE as usize - DataType::F32 as usize];
        slot.get_or_init(|| Kernels::load::<T>(self.context())).as_ref().map_err(Error::clone)
    }

    /// Runs `work` unless an earlier call has failed, and keeps its failure for the next wait.
    fn enqueue(&self, work: impl FnOnce() -> Result<()>) {
        if self.failure.borrow().is_none() {
            self.failure.replace(work().err());
        }
    }

    /// The device address of an element of a device matrix or of a host staging buffer.
    fn address<T>(&self, element: *const T) -> u64 {
        let stagings = self.stagings.borrow();
        stagings
            .iter()
            .find_map(|staging| staging.upgrade()?.translate(element as usize))
            .unwrap_or(element as u64)
    }

    fn threads(&self, wanted: usize) -> usize {
        wanted.min(self.properties.max_threads)
    }

    /// `to` = alpha `from` + beta `to`, over the spans. Without `from`, it only scales `to`. `bounds` is 0, or
    /// the device address of the rows to write in each column.
    fn combine<T: Scalar>(
        &self,
        from: Option<Operand<'_, T>>,
        to: ViewMut<'_, T>,
        (spans, bounds): ([&[Span]; 2], u64),
        coeffs: AlphaBeta<T>,
    ) -> Result<()> {
        use kernels::{CONJUGATES, READS_NEW, READS_OLD, SCALES_NEW, TILE, TRANSPOSES};
        let source = from.unwrap_or(to.view().into());
        for (side, spans) in spans.iter().enumerate() {
            let (height, room) = (source.shape()[side], [to.rows(), to.cols()][side]);
            assert!(spans.iter().all(|span| span.from + span.len <= height && span.to + span.len <= room));
        }
        let flags = [
            (source.op != Op::None, TRANSPOSES),
            (source.op == Op::Adjoint, CONJUGATES),
            (from.is_some(), READS_NEW),
            (coeffs.alpha != T::ONE, SCALES_NEW),
            (coeffs.beta != T::ZERO, READS_OLD),
        ];
        let flags = flags.into_iter().filter_map(|(set, flag)| set.then_some(flag)).sum();
        let ([rows, cols], threads) = (spans.map(IndexList::of), self.threads(256) as u32);
        for lists in cols.iter().flat_map(|cols| rows.iter().map(move |rows| [rows, cols])) {
            let [first_from, first_to] = [0, 1].map(|end| lists.map(|list| list.first[end]));
            let [row, col] = source.op.orient(first_from);
            let [of_rows, of_cols] = lists.map(|list| match &list.places[..] {
                [] => Ok(0),
                places => self.tables.send(places),
            });
            let copy = kernels::Copy {
                from: self.address(source.view.at(row, col)),
                to: self.address(to.at(first_to[0], first_to[1])),
                strides: [source.view.stride(), to.stride()],
                count: lists.map(|list| list.len),
                places: [of_rows?, of_cols?],
                bounds,
                flags,
                threads,
                scalars: [coeffs.alpha, coeffs.beta],
            };
            let tiles: usize = copy.count.iter().map(|len| len.div_ceil(TILE)).product();
            let blocks = tiles.min(self.properties.processors * threads as usize / 32) as u32;
            // SAFETY: every span lies within both matrices, and freeing their memory waits for the stream.
            unsafe { self.kernels::<T>()?.copy.launch(self.stream.raw(), blocks, threads, &copy) }?;
        }
        Ok(())
    }

    fn swap_columns<T: Scalar>(&self, x: &ViewMut<'_, T>, partners: &[usize]) -> Result<()> {
        let mut pairs: Vec<[usize; 2]> = Vec::new();
        for (col, &partner) in partners.iter().enumerate().filter(|(col, partner)| col != *partner) {
            assert!(col.max(partner) < x.cols());
            let batch = &pairs[pairs.len() - pairs.len() % kernels::BATCH..];
            if batch.as_flattened().iter().any(|&other| other == col || other == partner) {
                pairs.resize(pairs.len().next_multiple_of(kernels::BATCH), [0; 2]);
            }
            pairs.push([col, partner]);
        }
        pairs.resize(pairs.len().next_multiple_of(kernels::BATCH), [0; 2]);
        let (matrix, stride, rows, threads) =
            (x.at(0, 0) as u64, x.stride(), x.rows(), self.threads(128) as u32);
        pairs.chunks(IndexRing::MAX_LEN).try_for_each(|pairs| {
            let (batches, pairs) = ((pairs.len() / kernels::BATCH) as u32, self.tables.send(pairs)?);
            let (swap, blocks) = (
                kernels::Swap { matrix, stride, rows, pairs, batches, threads },
                rows.div_ceil(threads as usize),
            );
            // SAFETY: every column lies within the matrix, and freeing its memory waits for the stream.
            unsafe {
                self.kernels::<T>()?.swap_columns.launch(self.stream.raw(), blocks as u32, threads, &swap)
            }
        })
    }

    fn blas_trsm<T: Scalar>(
        &self,
        triangle: BlasTriangle,
        t: Operand<'_, T>,
        x: ViewMut<'_, T>,
    ) -> Result<()> {
        if x.view().len() == 0 {
            return Ok(());
        }
        assert!(t.shape() == [if triangle.right { x.cols() } else { x.rows() }; 2], "shapes do not fit");
        // SAFETY: the shapes fit, and freeing device memory waits for the stream.
        unsafe { self.blas.trsm([x.rows(), x.cols()], T::ONE, triangle, [t, x.view().into()].map(for_blas)) }
    }
}

/// The rows or columns that one launch copies: `len` consecutive ones from `first`, or else the source and
/// target indices in `places`.
struct IndexList {
    first: [usize; 2],
    len: usize,
    places: Vec<[usize; 2]>,
}

impl IndexList {
    fn of(spans: &[Span]) -> Vec<Self> {
        if let &[Span { from, to, len: len @ 1.. }] = spans {
            return vec![Self { first: [from, to], len, places: Vec::new() }];
        }
        let places: Vec<_> =
            spans.iter().flat_map(|span| (0..span.len).map(|at| [span.from + at, span.to + at])).collect();
        places
            .chunks(IndexRing::MAX_LEN)
            .map(|places| Self { first: [0; 2], len: places.len(), places: places.into() })
            .collect()
    }
}

impl Backend for GpuBackend {
    const HOST: bool = false;

    fn kc(&self) -> usize {
        KC
    }

    fn cpu(&self) -> &Cpu {
        &self.cpu
    }

    fn as_gpu(&self) -> Option<&GpuBackend> {
        Some(self)
    }

    fn name(&self) -> String {
        describe(&self.blas, &self.properties)
    }

    fn full_rate_order(&self) -> usize {
        (64 * self.properties.processors).next_power_of_two() / 2
    }

    fn free_bytes(&self, local_ranks: usize) -> u64 {
        let share = self.context().memory().map_or(u64::MAX, |(free, _)| (free / local_ranks) as u64);
        share.min(self.cpu.free_bytes(local_ranks))
    }

    fn allocate<T: Scalar>(&self, rows: usize, cols: usize) -> Result<Dense<T>> {
        let bytes = Dense::<T>::bytes(rows, cols)?;
        let refusal = |cause: Error| {
            Error::new(cause.kind(), format!("cannot allocate {bytes} bytes on the GPU: {cause}"))
        };
        let memory = Allocation::new(self.context(), bytes).map_err(refusal)?;
        // SAFETY: the allocation holds that many elements, and moves into the matrix.
        unsafe {
            self.stream.raw().zero(memory.address(), bytes.max(1))?;
            Ok(Dense::new(ViewMut::from_raw(memory.address() as *mut T, rows, cols, rows), memory))
        }
    }

    fn host_staging<T: Scalar>(&self, len: usize) -> Result<Dense<T>> {
        if len == 0 {
            return self.cpu.host_staging(0);
        }
        let memory = Arc::new(PinnedBuffer::new(&self.stream, Dense::<T>::bytes(len, 1)?)?);
        let mut stagings = self.stagings.borrow_mut();
        stagings.retain(|staging| staging.strong_count() > 0);
        stagings.push(Arc::downgrade(&memory));
        // SAFETY: the pages hold that many zeros, and move into the matrix.
        Ok(unsafe { Dense::new(ViewMut::from_raw(memory.start().cast(), len, 1, len), memory) })
    }

    fn wait(&self, progress: Progress<'_>) -> Result<()> {
        if progress() {
            self.stream.raw().record(&self.idle)?;
            while !self.idle.has_happened() && progress() {}
        }
        let waited = self.stream.synchronize();
        self.failure.take().map_or(waited, Err)
    }

    fn gemm<T: Scalar>(&self, product: GemmArgs<'_, T>, _: Progress<'_>) {
        if product.shape().contains(&0) {
            return self.scale(product.c, product.coeffs.beta);
        }
        // SAFETY: freeing device memory waits for the stream, so the matrices outlive the product.
        self.enqueue(|| unsafe { multiply(&self.blas, product) });
    }

    fn local_product<T: Scalar>(
        &self,
        product: GemmArgs<'_, T>,
        fp64: Fp64,
        progress: Progress<'_>,
    ) -> LocalProduct {
        let mut outcome = LocalProduct::default();
        if product.shape().contains(&0) {
            self.gemm(product, progress);
            return outcome;
        }
        self.enqueue(|| {
            // SAFETY: freeing device memory waits for the stream, so the matrices outlive the product.
            outcome.is_emulated = unsafe {
                self.emulator.borrow_mut().multiply((&self.blas, &self.stream), product, fp64, progress)
            }?;
            Ok(())
        });
        outcome
    }

    fn gemm_in_background<T: Scalar>(&self, product: GemmArgs<'_, T>, progress: Progress<'_>) {
        if product.shape().contains(&0) {
            return self.gemm(product, progress);
        }
        self.enqueue(|| {
            let background = self.background.get_or_init(|| Background::new(self.context()));
            // SAFETY: freeing device memory waits for all streams, so the matrices outlive the product.
            unsafe { background.as_ref().map_err(Error::clone)?.multiply(&self.stream, product) }
        });
    }

    fn join_background(&self) {
        if let Some(Ok(background)) = self.background.get() {
            self.enqueue(|| background.join(&self.stream));
        }
    }

    fn gemm_reduced<T: Scalar>(&self, product: GemmArgs<'_, T>, progress: Progress<'_>) {
        if T::TYPE != DataType::F32 || product.shape().contains(&0) {
            return self.gemm(product, progress);
        }
        self.enqueue(|| self.gemm_bf16(product));
    }

    fn generate(&self, matrix: &GeneratedMatrix, transposed: ViewMut<'_, f32>) -> Result<()> {
        self.generate_on_device(matrix, transposed)
    }

    fn multiply_generated(&self, matrix: &GeneratedMatrix, x: &[f64]) -> Result<Vec<[f64; 2]>> {
        self.multiply_on_device(matrix, x)
    }

    fn copy<T: Scalar>(
        &self,
        from: Operand<'_, T>,
        to: ViewMut<'_, T>,
        spans: [&[Span]; 2],
        coeffs: AlphaBeta<T>,
    ) {
        self.enqueue(|| self.combine(Some(from), to, (spans, 0), coeffs));
    }

    fn scale<T: Scalar>(&self, c: ViewMut<'_, T>, beta: T) {
        let [rows, cols] = [c.rows(), c.cols()].map(|len| [Span { from: 0, to: 0, len }]);
        if beta != T::ONE {
            self.enqueue(|| self.combine(None, c, ([&rows, &cols], 0), AlphaBeta { alpha: T::ONE, beta }));
        }
    }

    fn assign_trapezoid<T: Scalar>(
        &self,
        from: Option<View<'_, T>>,
        mut to: ViewMut<'_, T>,
        rows: &[Range<usize>],
        beta: T,
    ) {
        if from.is_none() && beta == T::ONE {
            return;
        }
        for cols in pieces(0..rows.len(), IndexRing::MAX_LEN, 1) {
            let bounds: Vec<_> = rows[cols.clone()].iter().map(|rows| [rows.start, rows.end]).collect();
            let [down, across] = [to.rows(), cols.len()].map(|len| [Span { from: 0, to: 0, len }]);
            let from = from.map(|from| from.part(0..to.rows(), cols.clone()).into());
            let (to, coeffs) = (to.part(0..to.rows(), cols), AlphaBeta { alpha: T::ONE, beta });
            self.enqueue(|| self.combine(from, to, ([&down, &across], self.tables.send(&bounds)?), coeffs));
        }
    }

    fn laswp_trsm<T: Scalar>(&self, x: ViewMut<'_, T>, partners: &[usize], lower: Option<View<'_, T>>) {
        let rows = x.rows();
        if rows > 0 {
            self.enqueue(|| self.swap_columns(&x, partners));
        }
        if let Some(lower) = lower {
            let triangle = BlasTriangle { right: true, upper: false, unit: true };
            self.enqueue(|| {
                self.blas_trsm(triangle, lower.with(Op::Transpose), x.into_part(0..rows, 0..lower.cols()))
            });
        }
    }

    fn trsm<T: Scalar>(&self, triangle: Triangle, t: Operand<'_, T>, x: ViewMut<'_, T>) {
        let unit = triangle == Triangle::UnitLower;
        self.enqueue(|| {
            self.blas_trsm(BlasTriangle { right: false, upper: unit == (t.op != Op::None), unit }, t, x)
        });
    }

    fn trsm_right<T: Scalar>(&self, uplo: Uplo, diag: Diag, t: Operand<'_, T>, x: ViewMut<'_, T>) {
        let upper = uplo.transposed_if(t.op != Op::None) == Uplo::Upper;
        self.enqueue(|| self.blas_trsm(BlasTriangle { right: true, upper, unit: diag == Diag::Unit }, t, x));
    }

    fn getrf_panel<T: Scalar>(
        &self,
        panel: ViewMut<'_, T>,
        _: Recursion,
        pivots: &mut [u64],
        progress: Progress<'_>,
    ) -> Result<Option<usize>> {
        self.factor_panel(panel, pivots, progress)
    }
}
