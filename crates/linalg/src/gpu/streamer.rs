//! Out-of-core GEMM: products of host matrices on a GPU, which need not have room for them.
//!
//! As much of B as fits stays on the GPU while rows of tiles of A stream past, so each element is uploaded
//! once if all of B fits. While one tile of C is computed, the next tile's operands are uploaded and the
//! previous tile is downloaded. The CPU copies between the matrices and a few pinned slots, and applies alpha
//! and beta, so C is never uploaded.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use allfold_core::{Result, ensure};
use allfold_gpu::{Allocation, Blas, Context, Event, Stream};

use super::memory::PinnedBuffer;
use super::{Emulator, describe};
use crate::backend::{AlphaBeta, Backend, Fp64, GemmArgs, LocalProduct, Progress};
use crate::ranges::pieces;
use crate::view::{Operand, View, ViewMut};
use crate::{Cpu, Scalar};

const SLOTS: usize = 4;
const SLOT_BYTES: usize = 16 << 20;
/// Device memory up to this size is kept for the next product.
const KEPT_BYTES: usize = 1 << 30;

/// A GPU that multiplies host matrices.
pub(crate) struct Streamer {
    blas: Blas,
    pub(crate) name: String,
    /// The most rows and columns in a tile of C, and the most elements of the GPU's memory to use.
    pub(crate) limits: [usize; 2],
    /// How many ranks share the GPU's memory.
    sharers: usize,
    kept: Option<(Allocation, usize)>,
    pub(crate) emulator: Emulator,
    /// How the current product has gone so far.
    outcome: Cell<LocalProduct>,
    staging: PinnedBuffer,
    /// For each slot, the event of its last copy. `turn` is the slot to use next.
    copied: [Event; SLOTS],
    turn: usize,
    /// For each of the two tiles of C, the event of its last product.
    computed: [Event; 2],
    copies: Arc<Stream>,
    /// Declared last, so that it outlives `blas`.
    products: Stream,
}

/// A tile of C that has not been downloaded yet.
struct Pending<'a, T> {
    buffer: usize,
    on_device: ViewMut<'a, T>,
    ranges: [Range<usize>; 2],
}

/// How a product is cut to fit the GPU's memory.
struct Tiling {
    /// The side of a tile of C.
    tile: usize,
    /// The columns of the part of B that stays on the GPU.
    width: usize,
    /// The rows of that part.
    kc: usize,
    /// The elements of GPU memory that all this takes.
    len: usize,
}

impl Streamer {
    /// The inner dimension k at which the download of C is hidden.
    pub(crate) const KC: usize = 8192;
    /// The host memory that it takes.
    pub(crate) const HOST_BYTES: usize = SLOTS * SLOT_BYTES;

    pub(crate) fn new(context: Context, sharers: usize) -> Result<Self> {
        let (copies, products, event) =
            (Arc::new(Stream::in_context(context)?), Stream::in_context(context)?, || Event::new(context));
        // SAFETY: the stream is dropped last.
        let blas = unsafe { Blas::new(products.raw()) }?;
        Ok(Self {
            name: describe(&blas, &context.properties()?) + ", streaming host matrices",
            blas,
            limits: [8192, usize::MAX],
            sharers,
            kept: None,
            emulator: Emulator::new(context, sharers)?,
            outcome: Cell::default(),
            staging: PinnedBuffer::new(&copies, Self::HOST_BYTES)?,
            copied: [event()?, event()?, event()?, event()?],
            turn: 0,
            computed: [event()?, event()?],
            copies,
            products,
        })
    }

    /// Chooses the tiling for `room` elements of GPU memory.
    fn tiling(&self, [m, n, k]: [usize; 3], room: usize) -> Result<Tiling> {
        let mut tile = self.limits[0];
        loop {
            let (height, side, kc) = (tile.min(m), tile.min(n), k.min(4 * tile));
            let passing = 2 * height * (kc + side);
            let width = (room.saturating_sub(passing) / kc / side * side).min(n);
            if width > 0 {
                return Ok(Tiling { tile, width, kc, len: passing + width * kc });
            }
            ensure!(tile > 1, OutOfMemory, "the GPU has no memory left for a product");
            tile /= 2;
        }
    }

    pub(crate) fn gemm<T: Scalar>(
        &mut self,
        cpu: &Cpu,
        mut product: GemmArgs<'_, T>,
        fp64: Fp64,
        progress: Progress<'_>,
    ) -> Result<LocalProduct> {
        let (shape @ [m, n, k], context) = (product.shape(), self.products.context());
        let kept = self.kept.take();
        // Half of what is free is left to the application.
        let room = context.memory()?.0 / 2 / self.sharers + kept.as_ref().map_or(0, |kept| kept.1);
        let Tiling { tile, width, kc, len } =
            self.tiling(shape, (room / size_of::<T>()).min(self.limits[1]))?;
        let bytes = len * size_of::<T>();
        let memory = match kept.filter(|kept| kept.1 >= bytes) {
            Some(kept) => kept,
            None => (Allocation::new(context, bytes)?, bytes),
        };
        for (cols, inner) in pieces(0..n, width, 1)
            .flat_map(|cols| pieces(0..k, kc, 1).map(move |inner| (cols.clone(), inner)))
        {
            // SAFETY: the allocation holds `len` elements, and freeing it waits for the GPU.
            let room = unsafe { ViewMut::from_raw(memory.0.address() as *mut T, len, 1, len) };
            self.pass(
                cpu,
                (product.part(0..m, cols, inner), fp64),
                [tile.min(m), tile.min(n)],
                room,
                progress,
            )?;
        }
        self.kept = Some(memory).filter(|memory| memory.1 <= KEPT_BYTES);
        self.emulator.release();
        Ok(self.outcome.take())
    }

    /// Computes a product whose B fits in `room`, in tiles of up to `height` x `width`.
    fn pass<T: Scalar>(
        &mut self,
        cpu: &Cpu,
        (mut product, fp64): (GemmArgs<'_, T>, Fp64),
        [height, width]: [usize; 2],
        mut room: ViewMut<'_, T>,
        progress: Progress<'_>,
    ) -> Result<()> {
        let ([m, n, k], GemmArgs { a, b, .. }) = (product.shape(), &product);
        let (a, b) = (*a, *b);
        let [of_a, of_c] = [k, width].map(|cols| [(); 2].map(|()| room.take(height * cols, 1)));
        // SAFETY: a buffer is used again two tiles later, when its previous tile has been downloaded.
        let reuse =
            |buffer: &ViewMut<'_, T>| unsafe { ViewMut::from_raw(buffer.at(0, 0), buffer.rows(), 1, 0) };
        let depth = match fp64 {
            Fp64::Native => height.max(width).div_ceil(2).max(self.limits[0] / 4),
            Fp64::Emulated { .. } => Emulator::KC,
        };
        let chunks: Vec<_> = aligned(k, depth).collect();
        let (mut on_b, mut pending, mut number) = (Vec::new(), None, 0);
        for (i, rows) in aligned(m, height).enumerate() {
            let (mut on_a, mut room_a) = (Vec::new(), reuse(&of_a[i % 2]));
            for (j, cols) in aligned(n, width).enumerate() {
                let (buffer, mut c) = (number % 2, reuse(&of_c[number % 2]).take(rows.len(), cols.len()));
                for (l, inner) in chunks.iter().enumerate() {
                    if j == 0 {
                        on_a.push(self.upload(
                            cpu,
                            a.part(rows.clone(), inner.clone()),
                            &mut room_a,
                            progress,
                        )?);
                    }
                    if i == 0 {
                        on_b.push(self.upload(
                            cpu,
                            b.part(inner.clone(), cols.clone()),
                            &mut room,
                            progress,
                        )?);
                    }
                    let coeffs = if l == 0 { AlphaBeta::REPLACE } else { AlphaBeta::ADD };
                    let tile = GemmArgs::new(on_a[l], on_b[j * chunks.len() + l], c.reborrow(), coeffs);
                    // SAFETY: A, B and C all lie in the device memory `room`, and freeing it waits for the
                    // GPU.
                    let is_emulated = unsafe {
                        self.emulator.multiply((&self.blas, &self.products), tile, fp64, progress)
                    }?;
                    self.outcome.get_mut().is_emulated |= is_emulated;
                }
                self.products.raw().record(&self.computed[buffer])?;
                if let Some(last) =
                    pending.replace(Pending { buffer, on_device: c, ranges: [rows.clone(), cols] })
                {
                    self.download(cpu, last, &mut product, progress)?;
                }
                number += 1;
            }
        }
        if let Some(last) = pending {
            self.download(cpu, last, &mut product, progress)?;
        }
        Ok(())
    }

    /// A matrix in a slot, once the slot's last copy has run.
    fn slot<'a, T: Scalar>(
        &self,
        slot: usize,
        [rows, cols]: [usize; 2],
        progress: Progress<'_>,
    ) -> Result<ViewMut<'a, T>> {
        while progress() && !self.copied[slot].has_happened() {}
        self.copied[slot].synchronize()?;
        assert!(rows * cols * size_of::<T>() <= SLOT_BYTES);
        // SAFETY: the slot has room, and is lent to one caller at a time.
        Ok(unsafe { ViewMut::from_raw(self.staging.start().add(slot * SLOT_BYTES).cast(), rows, cols, rows) })
    }

    /// Copies between a host matrix and a slot.
    fn stage<T: Scalar>(&self, cpu: &Cpu, from: View<'_, T>, to: ViewMut<'_, T>, coeffs: AlphaBeta<T>) {
        let start = Instant::now();
        cpu.assign(from.into(), to, coeffs);
        self.outcome.update(|outcome| LocalProduct { staging: outcome.staging + start.elapsed(), ..outcome });
    }

    /// Starts a copy between a slot and the GPU.
    fn transfer<T: Scalar>(&self, slot: usize, to: &ViewMut<'_, T>, from: &ViewMut<'_, T>) -> Result<()> {
        // SAFETY: both are packed, of one shape, and outlive the stream's work.
        unsafe {
            self.copies.raw().copy(to.at(0, 0) as u64, from.at(0, 0) as u64, to.view().len() * size_of::<T>())
        }?;
        self.copies.raw().record(&self.copied[slot])
    }

    /// Uploads a matrix to the front of `room`, and orders later products after the copy.
    fn upload<'a, T: Scalar>(
        &mut self,
        cpu: &Cpu,
        from: Operand<'_, T>,
        room: &mut ViewMut<'a, T>,
        progress: Progress<'_>,
    ) -> Result<Operand<'a, T>> {
        let (rows, mut last) = (from.view.rows(), self.turn);
        let mut to = room.take(rows, from.view.cols());
        for cols in slotfuls(&to) {
            last = self.turn;
            self.turn = (last + 1) % SLOTS;
            let mut staged = self.slot(last, [rows, cols.len()], progress)?;
            self.stage(cpu, from.view.part(0..rows, cols.clone()), staged.reborrow(), AlphaBeta::REPLACE);
            self.transfer(last, &to.part(0..rows, cols), &staged)?;
        }
        self.products.raw().wait(&self.copied[last])?;
        Ok(to.into_view().with(from.op))
    }

    /// Downloads a tile, and applies it to C with alpha and beta.
    fn download<T: Scalar>(
        &self,
        cpu: &Cpu,
        tile: Pending<'_, T>,
        product: &mut GemmArgs<'_, T>,
        progress: Progress<'_>,
    ) -> Result<()> {
        let Pending { buffer, on_device: mut from, ranges: [rows, cols] } = tile;
        let (mut to, parts, height) =
            (product.c.part(rows, cols), slotfuls(&from).collect::<Vec<_>>(), from.rows());
        self.copies.raw().wait(&self.computed[buffer])?;
        for step in 0..parts.len() + SLOTS {
            let slot = step % SLOTS;
            if let Some(cols) = step.checked_sub(SLOTS).map(|earlier| parts[earlier].clone()) {
                let staged = self.slot(slot, [height, cols.len()], progress)?;
                self.stage(cpu, staged.view(), to.part(0..height, cols), product.coeffs);
            }
            if let Some(cols) = parts.get(step) {
                self.transfer(
                    slot,
                    &self.slot(slot, [height, cols.len()], progress)?,
                    &from.part(0..height, cols.clone()),
                )?;
            }
        }
        Ok(())
    }
}

/// Cuts `0..len` into pieces of at most `limit`. If possible they are multiples of four, which the GPU
/// multiplies faster.
fn aligned(len: usize, limit: usize) -> impl Iterator<Item = Range<usize>> {
    pieces(0..len, limit, if limit.is_multiple_of(4) { 4 } else { 1 })
}

/// The columns of `matrix`, as many at a time as a slot holds.
fn slotfuls<T: Scalar>(matrix: &ViewMut<'_, T>) -> impl Iterator<Item = Range<usize>> + use<T> {
    pieces(0..matrix.cols(), SLOT_BYTES / size_of::<T>() / matrix.rows(), 1)
}
