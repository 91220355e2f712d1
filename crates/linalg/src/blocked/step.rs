//! One step of a blocked algorithm: its memory, and the redistributions into and out of panels.

use allfold_core::Result;

use super::Oriented;
use crate::backend::{AlphaBeta, GemmArgs};
use crate::dense::padded;
use crate::view::Operand;
use crate::{Backend, Diag, DistMatrix, Layout, Op, Scalar, Session, Uplo, View, ViewMut};

/// The most square blocks that a step has on the host.
pub(super) const HOST_BLOCKS: usize = 6;

/// A tall matrix in a step's memory. Each rank has whole rows of it.
pub(super) type Panel<'s, T> = DistMatrix<ViewMut<'s, T>>;

/// What all steps of an algorithm share. A [`step`](Self::step) is the same, with memory that it uses up.
pub(super) struct Steps<'s, T, B> {
    pub session: &'s mut Session,
    pub backend: &'s B,
    pub flip: Op,
    /// What is left of the back end's memory, and of host staging.
    memory: ViewMut<'s, T>,
    host: ViewMut<'s, T>,
}

fn take<'s, T: Copy>(memory: &mut ViewMut<'s, T>, [rows, cols]: [usize; 2]) -> ViewMut<'s, T> {
    memory.take(padded::<T>(rows), cols).into_part(0..rows, 0..cols)
}

impl<'s, T: Scalar, B: Backend> Steps<'s, T, B> {
    pub(super) fn new(
        session: &'s mut Session,
        backend: &'s B,
        flip: Op,
        [memory, host]: [ViewMut<'s, T>; 2],
    ) -> Self {
        Self { session, backend, flip, memory, host }
    }

    /// Begins a step. Its panels and blocks last until the next.
    pub(super) fn step(&mut self) -> Steps<'_, T, B> {
        Steps::new(self.session, self.backend, self.flip, [self.memory.reborrow(), self.host.reborrow()])
    }

    pub(super) fn ranks(&self) -> usize {
        self.session.comm().size()
    }

    /// A local matrix in the back end's memory, with any contents.
    pub(super) fn local(&mut self, shape: [usize; 2]) -> ViewMut<'s, T> {
        take(&mut self.memory, shape)
    }

    /// As [`local`](Self::local), for a column from which packed matrices are taken.
    pub(super) fn local_column(&mut self, len: usize) -> ViewMut<'s, T> {
        self.memory.take(len, 1)
    }

    /// A square block in host memory, with any contents.
    pub(super) fn host_block(&mut self, order: usize) -> ViewMut<'s, T> {
        take(&mut self.host, [order; 2])
    }

    /// A panel with any contents.
    pub(super) fn panel(&mut self, layout: Layout) -> Panel<'s, T> {
        DistMatrix::new(layout, self.session.comm().rank(), |_, shape| self.local(shape))
    }

    /// The replicated matrix whose copy on this rank is `block`.
    pub(super) fn replicated<V>(&self, block: V, order: usize) -> DistMatrix<V> {
        DistMatrix { layout: Layout::replicated([order; 2], self.ranks()), blocks: vec![([0, 0], block)] }
    }

    /// `to` = `from`, in any layouts. Collective.
    pub(super) fn copy(&mut self, from: &Oriented<View<'_, T>>, to: Oriented<ViewMut<'_, T>>) -> Result<()> {
        if from.shape().contains(&0) {
            return Ok(());
        }
        let op = if from.is_flipped == to.is_flipped { Op::None } else { self.flip };
        self.session.copy(self.backend, [T::ONE, T::ZERO], (&from.stored, op), to.stored)
    }

    /// A new panel with a copy of `from`. Collective.
    pub(super) fn fetch(&mut self, from: &Oriented<View<'_, T>>, layout: Layout) -> Result<Panel<'s, T>> {
        let mut panel = self.panel(layout);
        self.copy(from, Oriented::new(panel.reborrow(), false))?;
        Ok(panel)
    }

    /// As [`fetch`](Self::fetch), for a panel that is only read. It is not transposed, since a product does that
    /// for nothing, and it is not copied if the ranks have it already.
    pub(super) fn operand<'p>(
        &mut self,
        from: &Oriented<View<'p, T>>,
        layout: Layout,
    ) -> Result<Oriented<View<'p, T>>>
    where
        's: 'p,
    {
        let layout = if from.is_flipped { layout.transposed() } else { layout };
        if from.stored.layout.is_equivalent(&layout) {
            return Ok(from.clone());
        }
        let DistMatrix { layout, blocks } = self.fetch(&Oriented::new(from.stored.clone(), false), layout)?;
        let blocks = blocks.into_iter().map(|(block, view)| (block, view.into_view())).collect();
        Ok(Oriented::new(DistMatrix { layout, blocks }, from.is_flipped))
    }

    /// As [`fetch`](Self::fetch), but each row is on only one rank. `aligned` is the layout that it is needed
    /// in afterwards.
    pub(super) fn fetch_once(
        &mut self,
        from: &Oriented<View<'_, T>>,
        aligned: &Layout,
    ) -> Result<Panel<'s, T>> {
        self.fetch(from, aligned.clone().without_copies(self.ranks()))
    }

    /// `panel` in another layout, or itself if it has that one. Collective.
    pub(super) fn spread<'p>(
        &mut self,
        panel: &'p Panel<'_, T>,
        layout: Layout,
    ) -> Result<Oriented<View<'p, T>>>
    where
        's: 'p,
    {
        self.operand(&Oriented::new(panel.view(), false), layout)
    }

    /// `to` = `panel`. It needs no messages if the panel is aligned with `to`. Collective.
    pub(super) fn store(
        &mut self,
        panel: &DistMatrix<View<'_, T>>,
        to: Oriented<ViewMut<'_, T>>,
    ) -> Result<()> {
        self.copy(&Oriented::new(panel.clone(), false), to)
    }

    /// A block that the host has written, where the back end can compute with it.
    pub(super) fn upload<'b>(&mut self, block: View<'b, T>) -> Result<View<'b, T>>
    where
        's: 'b,
    {
        if B::HOST {
            return Ok(block);
        }
        let mut copy = self.local([block.rows(), block.cols()]);
        self.backend.assign(block.into(), copy.reborrow(), AlphaBeta::REPLACE);
        self.backend.finish().map(|()| copy.into_view())
    }

    /// `panel` = `panel` T⁻¹, for a triangular block whose triangle after its operation is `uplo`.
    pub(super) fn solve(&self, panel: &mut Panel<'_, T>, uplo: Uplo, diag: Diag, t: Operand<'_, T>) {
        for (_, rows) in &mut panel.blocks {
            self.backend.trsm_right(uplo, diag, t, rows.reborrow());
        }
    }

    /// A new panel with `panel` times a square block.
    pub(super) fn times(&mut self, panel: &Panel<'_, T>, block: View<'_, T>) -> Panel<'s, T> {
        let mut product = self.panel(panel.layout.clone());
        for ((_, rows), (_, to)) in panel.blocks.iter().zip(&mut product.blocks) {
            self.backend
                .gemm(GemmArgs::new(rows.view(), block, to.reborrow(), AlphaBeta::REPLACE), &mut || false);
        }
        product
    }

    /// `panel` += `alpha` `other`, which has the same layout.
    pub(super) fn add(&self, panel: &mut Panel<'_, T>, alpha: T, other: &Panel<'_, T>) {
        for ((_, to), (_, from)) in panel.blocks.iter_mut().zip(&other.blocks) {
            self.backend.assign(from.view().into(), to.reborrow(), AlphaBeta { alpha, beta: T::ONE });
        }
    }

    /// `matrix` = `beta` `matrix`, which is not read if `beta` is 0.
    pub(super) fn scale(&self, matrix: Oriented<ViewMut<'_, T>>, beta: T) {
        let beta = if matrix.is_flipped { self.flip.apply(beta) } else { beta };
        for (_, block) in matrix.stored.blocks {
            self.backend.scale(block, beta);
        }
    }
}
