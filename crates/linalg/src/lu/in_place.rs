//! LU factorisation of a matrix of any shape, whose factors replace it: `getrf`.

use allfold_coll::agree;
use allfold_core::Result;

use super::{Distribution, Grid, Tuning, default_block, factor};
use crate::dense::padded;
use crate::{Backend, Cyclic, DistMatrix, Op, Scalar, Session, ViewMut};

/// The outcome of [`Session::getrf`].
pub struct Pivots {
    /// For each row in turn, the row with which it was swapped.
    pub rows: Vec<usize>,
    /// The first column whose pivot is zero. The factorisation is complete all the same.
    pub singular: Option<usize>,
}

impl Session {
    /// Replaces A by L and U, with partial pivoting. It works on a copy, in the layout that suits it.
    pub fn getrf<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        a: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<Pivots> {
        let [m, n] = self.confirm(("getrf", a.shape()), Ok(a.shape()))?;
        if m.min(n) == 0 {
            return Ok(Pivots { rows: Vec::new(), singular: None });
        }
        let shape = Grid::squarest(self.comm().size());
        let grid = &Grid::new(self.comm(), shape, false)?.expect("the grid has every rank");
        let rows = Cyclic::new(m, default_block(m.min(n), shape, backend.kc()), shape[0]);
        let (cols, [row, col]) = (Cyclic { len: n, nprocs: shape[1], ..rows }, grid.here());
        let layout = grid.transposed_layout([rows, cols]);
        let [height, width] = layout.block_shape([col, row]);
        let mut memory = agree(grid.comm(), backend.allocate(padded::<T>(height), width))?;
        let mut store = DistMatrix {
            layout,
            blocks: vec![([col, row], memory.view_mut().into_part(0..height, 0..width))],
        };
        self.copy(backend, [T::ONE, T::ZERO], (&a.view(), Op::Transpose), store.reborrow())?;
        let dist = Distribution { grid, rows, cols, row, col };
        let pivots = factor(backend, dist, Tuning::default(), store.blocks[0].1.reborrow(), &mut |_| ())?.0;
        self.copy(backend, [T::ONE, T::ZERO], (&store.view(), Op::Transpose), a)?;
        Ok(pivots)
    }
}
