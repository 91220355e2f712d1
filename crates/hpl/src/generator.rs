//! The reference's matrix: entry (i, j) of [A | b] is number 1 + i + j N of one linear congruential
//! sequence, whatever the grid.

use allfold_linalg::{GeneratedMatrix, GeneratedRow};

/// A jump of the linear congruential generator: the map x -> a x + c, modulo 2^64.
#[derive(Clone, Copy)]
struct LcgJump {
    a: u64,
    c: u64,
}

const STEP: LcgJump = LcgJump { a: 6364136223846793005, c: 1 };
const SEED: u64 = 100;
/// rocHPL-MxP's.
const MXP_SEED: u64 = 42;

impl LcgJump {
    #[inline(always)]
    fn apply(self, x: u64) -> u64 {
        self.a.wrapping_mul(x).wrapping_add(self.c)
    }

    fn then(self, next: Self) -> Self {
        Self { a: next.a.wrapping_mul(self.a), c: next.apply(self.c) }
    }

    /// This map, applied `times` times.
    fn repeat(mut self, mut times: u64) -> Self {
        let mut total = Self { a: 1, c: 0 };
        while times > 0 {
            if times % 2 == 1 {
                total = total.then(self);
            }
            (self, times) = (self.then(self), times / 2);
        }
        total
    }
}

/// Some columns of [A | b].
pub(crate) struct Generator {
    /// The jump from column 0 to each of these columns.
    jumps: Vec<LcgJump>,
}

impl Generator {
    pub(crate) fn new(n: usize, cols: impl Iterator<Item = usize>) -> Self {
        let next_column = STEP.repeat(n as u64);
        Self { jumps: cols.map(|col| next_column.repeat(col as u64)).collect() }
    }

    /// Their part in these `rows` of HPL-MxP's matrix, which reads the same kind of sequence in another way. Each row
    /// comes with the local column and the value of any diagonal element.
    pub(crate) fn into_mxp(
        self,
        rows: impl Iterator<Item = (usize, Option<(usize, f64)>)>,
    ) -> GeneratedMatrix {
        let row = |(row, diagonal): (usize, Option<(usize, f64)>)| {
            let (diagonal_col, diagonal) =
                diagonal.map_or((u64::MAX, 0.0), |(col, value)| (col as u64, value));
            GeneratedRow { state: STEP.repeat(1 + row as u64).apply(MXP_SEED), diagonal_col, diagonal }
        };
        GeneratedMatrix {
            rows: rows.map(row).collect(),
            jumps: self.jumps.iter().map(|jump| [jump.a, jump.c]).collect(),
        }
    }

    /// Their entries in one row of HPL's matrix.
    pub(crate) fn row(&self, row: usize) -> impl Iterator<Item = f64> {
        let first = STEP.repeat(1 + row as u64).apply(SEED);
        self.jumps.iter().map(move |jump| 0.5 - jump.apply(first) as f64 / 2f64.powi(64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_values_are_the_references() {
        let column: Vec<f64> = (0..4).flat_map(|row| Generator::new(9, 0..1).row(row).next()).collect();
        assert_eq!(
            column,
            [-5.159944193766641e-05, 0.38413122531282284, 0.4436836675989427, -0.46046395121548966]
        );
    }

    #[test]
    fn jumps_land_where_single_steps_do() {
        let (n, mut state) = (37, SEED);
        for (col, row) in (0..=n).flat_map(|col| (0..n).map(move |row| (col, row))) {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            let expected = 0.5 - state as f64 / 18446744073709551616.0;
            assert_eq!(Generator::new(n, col..=col).row(row).next(), Some(expected));
        }
    }
}
