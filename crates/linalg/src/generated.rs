//! A matrix of `f64` that is never stored: a back end generates its elements wherever they are needed.

use bytemuck::{Pod, Zeroable};

use crate::{Cpu, ViewMut};

/// A local row of a [`GeneratedMatrix`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct GeneratedRow {
    /// The state of a linear congruential generator at the row's first element.
    pub state: u64,
    /// The local column of its diagonal element, or `u64::MAX` if another rank has that.
    pub diagonal_col: u64,
    /// The value of that element.
    pub diagonal: f64,
}

/// A rank's part of the matrix. Off the diagonal, an element is a generator's state as a signed number, times 2⁻⁶⁴.
pub struct GeneratedMatrix {
    /// Its rows.
    pub rows: Vec<GeneratedRow>,
    /// For each column, the multiplier and the increment that lead from a row's state to the element's.
    pub jumps: Vec<[u64; 2]>,
}

impl GeneratedMatrix {
    /// The elements of a local row.
    pub fn row(&self, row: usize) -> impl Iterator<Item = f64> {
        let GeneratedRow { state, diagonal_col, diagonal } = self.rows[row];
        self.jumps.iter().zip(0..).map(move |([multiplier, increment], col)| {
            let random = multiplier.wrapping_mul(state).wrapping_add(*increment).cast_signed();
            if col == diagonal_col { diagonal } else { random as f64 / 2f64.powi(64) }
        })
    }

    /// See [`Backend::multiply_generated`](crate::Backend::multiply_generated).
    pub(crate) fn multiply(&self, cpu: &Cpu, x: &[f64]) -> Vec<[f64; 2]> {
        let mut sums = vec![[0.0; 2]; self.rows.len()];
        cpu.for_each_column(ViewMut::new(sums.as_flattened_mut(), 2, self.rows.len(), 2), |row, sums| {
            let terms = self.row(row).zip(x);
            sums.copy_from_slice(
                &terms.fold([0.0; 2], |[product, norm], (a, x)| [product + a * x, norm + a.abs()]),
            );
        });
        sums
    }
}
