//! LU factorisation of a matrix in any layout, and solves with the factors (`getrs`).

use allfold_coll::{agree, raw};
use allfold_core::{Result, ensure};

use super::substitute::substitute;
use super::swap::Swapper;
use super::{Distribution, Grid, Method, Shape, System, Tuning, default_block};
use crate::backend::{Backend, Triangle};
use crate::layout::{Axis, Cyclic, DistMatrix, Layout};
use crate::ranges::pieces;
use crate::view::{Op, View, ViewMut};
use crate::{Scalar, Session};

/// The most right-hand sides that are solved for at once. Every rank of a process row holds partial sums for
/// each.
const BATCH: usize = 512;

/// The factors of a matrix, on a grid of all the ranks of a session.
pub(crate) struct Factors<T: 'static> {
    system: System<T>,
    grid: Grid,
}

impl<T: Scalar> Factors<T> {
    /// Factors a copy of op(`a`). Collective.
    pub(crate) fn new(
        session: &mut Session,
        backend: &impl Backend,
        (a, op): (&DistMatrix<View<'_, T>>, Op),
    ) -> Result<Self> {
        let [n, cols] = a.layout.shape();
        let square = || {
            ensure!(n == cols, InvalidArgument, "a matrix of {n} x {cols} is not square");
            Ok(())
        };
        session.confirm(n, square())?;
        let shape = Grid::squarest(session.comm().size());
        let grid = Grid::new(session.comm(), shape, false)?.expect("the grid has every rank");
        let dimensions = Shape { n, block: default_block(n, shape, backend.kc()), augmented: false };
        let (mut system, layout) =
            (System::new(backend, &grid, dimensions)?, grid.transposed_layout(dimensions.axes(shape)));
        let [row, col] = grid.here();
        let store = DistMatrix { layout, blocks: vec![([col, row], system.transposed_mut(&grid))] };
        // The transpose of an adjoint is the conjugate, which takes two passes.
        match op {
            Op::None => session.copy(backend, [T::ONE, T::ZERO], (a, Op::Transpose), store)?,
            Op::Transpose => session.copy(backend, [T::ONE, T::ZERO], (a, Op::None), store)?,
            Op::Adjoint => {
                let (rank, layout) = (grid.comm().rank(), a.layout.transposed());
                let mut buffer = agree(grid.comm(), backend.allocate(layout.local_len(rank), 1))?;
                let mut adjoint = DistMatrix::packed(layout, rank, &mut buffer.view_mut());
                session.copy(backend, [T::ONE, T::ZERO], (a, op), adjoint.reborrow())?;
                session.copy(backend, [T::ONE, T::ZERO], (&adjoint.view(), Op::Transpose), store)?;
            }
        }
        system.factor(backend, &grid, Tuning::default(), &mut |_| ())?;
        Ok(Self { system, grid })
    }

    /// Replaces B by the X for which A X = B. Collective.
    pub(crate) fn solve(
        &self,
        session: &mut Session,
        backend: &impl Backend,
        mut b: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<()> {
        let (dist, store) = (self.system.dist(&self.grid), self.system.transposed(&self.grid));
        let (Distribution { grid, rows, row, col, .. }, [height, count]) = (dist, b.layout.shape());
        let prepare = || {
            let (n, ranks) = (rows.len, grid.comm().size());
            ensure!(
                height == n,
                InvalidArgument,
                "the matrix has {n} rows, but the right-hand sides have {height}"
            );
            ensure!(
                [ranks, grid.comm().rank()] == [session.comm().size(), session.comm().rank()],
                InvalidArgument,
                "these factors belong to another group of ranks"
            );
            Ok((
                backend.allocate(count.min(BATCH) * store.cols(), 1)?,
                Swapper::new(backend, dist, Method::Pivoted, count.min(BATCH))?,
            ))
        };
        let (mut buffer, mut swapper) = session.confirm((count, rows.len), prepare())?;
        if height == 0 {
            return Ok(());
        }
        for batch in pieces(0..count, BATCH, 1) {
            let mut b = b.reborrow().into_part([0..height, batch.clone()]);
            let mut sums = buffer.view_mut().take(batch.len(), store.cols());
            backend.scale(sums.reborrow(), T::ZERO);
            let whole = Cyclic::new(batch.len(), batch.len(), 1);
            let layout = Layout::cyclic([whole, rows], [1, rows.nprocs], |[_, row]| grid.rank_at(row, 0));
            let blocks = if col == 0 { vec![([0, row], sums.reborrow())] } else { Vec::new() };
            session.copy(
                backend,
                [T::ONE, T::ZERO],
                (&b.view(), Op::Transpose),
                DistMatrix { layout, blocks },
            )?;
            let mut sweeps = || {
                if col == 0 {
                    for panel in 0..dist.panels() {
                        let pivots = &self.system.pivots[dist.span(panel)];
                        swapper.apply(sums.reborrow(), (panel, pivots), None, &mut |_, _, _| Ok(()))?;
                    }
                }
                // Forward substitution leaves each block where back substitution starts with it.
                substitute(backend, dist, Triangle::UnitLower, store, sums.reborrow())?;
                substitute(backend, dist, Triangle::Upper, store, sums.reborrow())
            };
            // The other ranks are waiting for this one, in the grid's communicators or in the next copy.
            sweeps().inspect_err(|cause| {
                grid.fail(cause);
                raw::health(session.comm()).fail(cause);
            })?;

            let cuts = Axis::Cuts((0..=dist.panels()).map(|panel| dist.span(panel).start).collect());
            let layout = Layout::new([Axis::Cyclic(whole), cuts], 1, |[_, panel], _| {
                let [row, col] = dist.owner(panel);
                grid.rank_at(row, col)
            });
            let block = |[_, panel]: [usize; 2], _| {
                sums.view().part(0..batch.len(), rows.local_range(row, dist.span(panel)))
            };
            let x = DistMatrix::new(layout, grid.comm().rank(), block);
            session.copy(backend, [T::ONE, T::ZERO], (&x, Op::Transpose), b.reborrow())?;
        }
        Ok(())
    }
}
