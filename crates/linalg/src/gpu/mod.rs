//! The back end for device memory: the vendor's BLAS and a few kernels of our own, on one stream.

mod kernels;
mod memory;
mod panel;
mod streamer;

use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Range;
use std::sync::{Arc, Weak};

use allfold_base::{DataType, Error, Result};
use allfold_gpu::{Allocation, Blas, BlasMatrix, BlasTriangle, Context, Event, Properties, Stream};

use self::kernels::Kernels;
use self::memory::{Shared, Tables};
pub(crate) use self::streamer::Streamer;
use crate::backend::{Backend, Blend, Product, Progress, Span, Triangle};
use crate::dense::Dense;
use crate::pivoting::Recursion;
use crate::view::{Op, Operand, View, ViewMut};
use crate::{Cpu, Scalar};

/// The depth at which products reach their full rate.
pub(crate) const DEPTH: usize = 1024;
/// More rows or columns than this repay a call for the odd ones.
const PEELED: usize = if cfg!(test) { 16 } else { 1024 };

/// One rank's GPU.
pub struct Device {
    cpu: Cpu,
    blas: Blas,
    /// By element type, once it is used.
    kernels: [OnceCell<Result<Kernels>>; 4],
    tables: Tables,
    /// Where the blocks of a panel's kernel meet, and the tag of their next column.
    scratch: Allocation,
    tag: Cell<u32>,
    mailboxes: RefCell<Vec<Weak<Shared>>>,
    /// The first call that failed since the last wait.
    failure: RefCell<Option<Error>>,
    idle: Event,
    properties: Properties,
    /// It outlives `blas`.
    stream: Arc<Stream>,
}

fn for_blas<T: Scalar>(Operand { view, op }: Operand<'_, T>) -> BlasMatrix {
    BlasMatrix { address: view.at(0, 0) as u64, stride: view.stride(), op: op as u8 }
}

/// Enqueues a product of device matrices.
///
/// cuBLAS loses a fifth of its rate unless m and n are whole vectors of 16 bytes, so the last rows and
/// columns of a large product go separately.
///
/// # Safety
/// They must be valid until it has run.
unsafe fn multiply<T: Scalar>(blas: &Blas, mut product: Product<'_, T>) -> Result<()> {
    let [m, n, k] = product.shape();
    let [rows, cols] = [m, n].map(|len| if len > PEELED { len - len % (16 / size_of::<T>()) } else { len });
    let parts = [[0..rows, 0..cols], [rows..m, 0..cols], [0..m, cols..n]];
    parts.into_iter().filter(|part| !part.iter().any(Range::is_empty)).try_for_each(|[rows, cols]| {
        let part = product.part(rows, cols, 0..k);
        let (shape, Product { a, b, c, blend }) = (part.shape(), part);
        // SAFETY: the caller's promise.
        unsafe { blas.gemm(shape, [blend.alpha, blend.beta], [a, b, c.view().into()].map(for_blas)) }
    })
}

fn describe(blas: &Blas, properties: &Properties) -> String {
    format!("{} on {}", blas.name(), properties.name)
}

impl Device {
    /// `cpu` prepares matrices, and factors the panels that several ranks share.
    pub(crate) fn new(context: Context, cpu: Cpu) -> Result<Self> {
        let stream = Arc::new(Stream::in_context(context)?);
        let scratch = Allocation::new(context, panel::SCRATCH_BYTES)?;
        // SAFETY: the range is the allocation, and the stream is dropped last.
        let blas = unsafe {
            stream.raw().zero(scratch.address(), panel::SCRATCH_BYTES).and(Blas::new(stream.raw()))
        }?;
        Ok(Self {
            cpu,
            blas,
            kernels: Default::default(),
            tables: Tables::new(&stream)?,
            scratch,
            tag: Cell::new(1),
            mailboxes: RefCell::default(),
            failure: RefCell::default(),
            idle: Event::new(context)?,
            properties: context.properties()?,
            stream,
        })
    }

    pub(crate) fn context(&self) -> Context {
        self.stream.context()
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

    /// How kernels address an element of a device matrix or of a mailbox.
    fn address<T>(&self, element: *const T) -> u64 {
        let mailboxes = self.mailboxes.borrow();
        mailboxes
            .iter()
            .find_map(|mailbox| mailbox.upgrade()?.translate(element as usize))
            .unwrap_or(element as u64)
    }

    fn threads(&self, wanted: usize) -> usize {
        wanted.min(self.properties.max_threads)
    }

    /// Blends `from`, or else zeros, into `to`.
    fn combine<T: Scalar>(
        &self,
        from: Option<Operand<'_, T>>,
        to: ViewMut<'_, T>,
        spans: [&[Span]; 2],
        blend: Blend<T>,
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
            (blend.alpha != T::ONE, SCALES_NEW),
            (blend.beta != T::ZERO, READS_OLD),
        ];
        let flags = flags.into_iter().filter_map(|(set, flag)| set.then_some(flag)).sum();
        let ([rows, cols], threads) = (spans.map(Stretch::of), self.threads(256) as u32);
        for stretches in cols.iter().flat_map(|cols| rows.iter().map(move |rows| [rows, cols])) {
            let [first_from, first_to] = [0, 1].map(|end| stretches.map(|stretch| stretch.first[end]));
            let [row, col] = source.op.orient(first_from);
            let [of_rows, of_cols] = stretches.map(|stretch| match &stretch.places[..] {
                [] => Ok(0),
                places => self.tables.send(places),
            });
            let copy = kernels::Copy {
                from: self.address(source.view.at(row, col)),
                to: self.address(to.at(first_to[0], first_to[1])),
                strides: [source.view.stride(), to.stride()],
                count: stretches.map(|stretch| stretch.len),
                places: [of_rows?, of_cols?],
                flags,
                threads,
                scalars: [blend.alpha, blend.beta],
            };
            let tiles: usize = copy.count.iter().map(|len| len.div_ceil(TILE)).product();
            let blocks = tiles.min(self.properties.processors * threads as usize / 32) as u32;
            // SAFETY: every span lies within both matrices, whose memory waits for the stream when it goes.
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
        pairs.chunks(Tables::LONGEST).try_for_each(|pairs| {
            let (batches, pairs) = ((pairs.len() / kernels::BATCH) as u32, self.tables.send(pairs)?);
            let (swap, blocks) = (
                kernels::Swap { matrix, stride, rows, pairs, batches, threads },
                rows.div_ceil(threads as usize),
            );
            // SAFETY: every column lies within the matrix, whose memory waits for the stream when it goes.
            unsafe {
                self.kernels::<T>()?.swap_columns.launch(self.stream.raw(), blocks as u32, threads, &swap)
            }
        })
    }

    fn trsm<T: Scalar>(&self, triangle: BlasTriangle, t: Operand<'_, T>, x: ViewMut<'_, T>) -> Result<()> {
        if x.view().len() == 0 {
            return Ok(());
        }
        assert!(t.shape() == [if triangle.right { x.cols() } else { x.rows() }; 2], "shapes do not fit");
        // SAFETY: the shapes fit, and device memory waits for the stream when it goes.
        unsafe { self.blas.trsm([x.rows(), x.cols()], T::ONE, triangle, [t, x.view().into()].map(for_blas)) }
    }
}

/// Rows or columns that one launch copies: consecutive ones from `first`, or else those of `places`.
struct Stretch {
    first: [usize; 2],
    len: usize,
    places: Vec<[usize; 2]>,
}

impl Stretch {
    fn of(spans: &[Span]) -> Vec<Self> {
        if let &[Span { from, to, len: len @ 1.. }] = spans {
            return vec![Self { first: [from, to], len, places: Vec::new() }];
        }
        let places: Vec<_> =
            spans.iter().flat_map(|span| (0..span.len).map(|at| [span.from + at, span.to + at])).collect();
        places
            .chunks(Tables::LONGEST)
            .map(|places| Self { first: [0; 2], len: places.len(), places: places.into() })
            .collect()
    }
}

impl Backend for Device {
    const HOST: bool = false;

    fn depth(&self) -> usize {
        DEPTH
    }

    fn cpu(&self) -> &Cpu {
        &self.cpu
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

    fn mailbox<T: Scalar>(&self, len: usize) -> Result<Dense<T>> {
        if len == 0 {
            return self.cpu.mailbox(0);
        }
        let memory = Arc::new(Shared::new(&self.stream, Dense::<T>::bytes(len, 1)?)?);
        let mut mailboxes = self.mailboxes.borrow_mut();
        mailboxes.retain(|mailbox| mailbox.strong_count() > 0);
        mailboxes.push(Arc::downgrade(&memory));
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

    fn gemm<T: Scalar>(&self, product: Product<'_, T>, _: Progress<'_>) {
        if product.shape().contains(&0) {
            return self.scale(product.c, product.blend.beta);
        }
        // SAFETY: device memory waits for the stream when it goes.
        self.enqueue(|| unsafe { multiply(&self.blas, product) });
    }

    fn copy<T: Scalar>(
        &self,
        from: Operand<'_, T>,
        to: ViewMut<'_, T>,
        spans: [&[Span]; 2],
        blend: Blend<T>,
    ) {
        self.enqueue(|| self.combine(Some(from), to, spans, blend));
    }

    fn scale<T: Scalar>(&self, c: ViewMut<'_, T>, beta: T) {
        let [rows, cols] = [c.rows(), c.cols()].map(|len| [Span { from: 0, to: 0, len }]);
        if beta != T::ONE {
            self.enqueue(|| self.combine(None, c, [&rows, &cols], Blend { alpha: T::ONE, beta }));
        }
    }

    fn swap_and_solve<T: Scalar>(&self, x: ViewMut<'_, T>, partners: &[usize], lower: Option<View<'_, T>>) {
        let rows = x.rows();
        if rows > 0 {
            self.enqueue(|| self.swap_columns(&x, partners));
        }
        if let Some(lower) = lower {
            let triangle = BlasTriangle { right: true, upper: false, unit: true };
            self.enqueue(|| {
                self.trsm(triangle, lower.with(Op::Transpose), x.into_part(0..rows, 0..lower.cols()))
            });
        }
    }

    fn solve<T: Scalar>(&self, triangle: Triangle, t: Operand<'_, T>, x: ViewMut<'_, T>) {
        let unit = triangle == Triangle::UnitLower;
        self.enqueue(|| {
            self.trsm(BlasTriangle { right: false, upper: unit == (t.op != Op::None), unit }, t, x)
        });
    }

    fn factor<T: Scalar>(
        &self,
        panel: ViewMut<'_, T>,
        _: Recursion,
        pivots: &mut [u64],
        progress: Progress<'_>,
    ) -> Result<Option<usize>> {
        self.factor_panel(panel, pivots, progress)
    }
}
