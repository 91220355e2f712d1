//! GMRES in FP64, preconditioned from the right.
//!
//! It is the flexible form (Saad, 1993), since a solve in `f32` is not exactly linear. Every rank has whole vectors
//! and computes the same bits, so all stop at the same iteration.

use allfold_core::Result;

/// HPL-MxP's rules allow no more.
pub(crate) const MAX_ITERATIONS: usize = 50;

/// A linear map. Collective.
type Operator<'a> = &'a mut dyn FnMut(&[f64]) -> Result<Vec<f64>>;

pub(crate) struct Solution {
    pub x: Vec<f64>,
    pub iterations: usize,
    pub has_converged: bool,
}

fn dot(x: &[f64], y: &[f64]) -> f64 {
    x.iter().zip(y).map(|(x, y)| x * y).sum()
}

/// y += factor x
fn add_multiple(y: &mut [f64], factor: f64, x: &[f64]) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y += factor * x);
}

/// Scales `x` to a length of 1, unless it is zero. Returns its length.
fn normalise(x: &mut [f64]) -> f64 {
    let length = dot(x, x).sqrt();
    if length != 0.0 {
        x.iter_mut().for_each(|x| *x /= length);
    }
    length
}

/// Solves A x = b, from x = 0, until `is_solved` accepts an x and its residual.
pub(crate) fn solve(
    b: &[f64],
    multiply: Operator<'_>,
    precondition: Operator<'_>,
    is_solved: impl Fn(&[f64], &[f64]) -> bool,
) -> Result<Solution> {
    let (mut x, mut residual) = (vec![0.0; b.len()], b.to_vec());
    // Arnoldi's orthonormal basis, and its vectors after preconditioning.
    let (mut basis, mut directions) = (vec![b.to_vec()], Vec::new());
    // The least-squares problem, made triangular by Givens rotations: its columns and its right-hand side.
    let (mut columns, mut rotations) = (Vec::<Vec<f64>>::new(), Vec::<[f64; 2]>::new());
    let mut rhs = vec![normalise(&mut basis[0])];
    while !is_solved(&x, &residual) && directions.len() < MAX_ITERATIONS {
        let step = directions.len();
        directions.push(precondition(&basis[step])?);
        let (mut next, mut column) = (multiply(&directions[step])?, Vec::new());
        for earlier in &basis {
            column.push(dot(earlier, &next));
            add_multiple(&mut next, -column[column.len() - 1], earlier);
        }
        for (row, &[cos, sin]) in rotations.iter().enumerate() {
            (column[row], column[row + 1]) =
                (cos * column[row] + sin * column[row + 1], cos * column[row + 1] - sin * column[row]);
        }
        let below = normalise(&mut next);
        let length = column[step].hypot(below);
        let [cos, sin] = [column[step] / length, below / length];
        column[step] = length;
        rhs.push(-sin * rhs[step]);
        rhs[step] *= cos;
        residual
            .iter_mut()
            .zip(&next)
            .for_each(|(residual, next)| *residual = sin * sin * *residual + cos * rhs[step + 1] * next);
        rotations.push([cos, sin]);
        columns.push(column);
        basis.push(next);

        let mut weights = rhs[..=step].to_vec();
        x.fill(0.0);
        for (row, column) in columns.iter().enumerate().rev() {
            let weight = weights[row] / column[row];
            add_multiple(&mut weights[..row], -weight, column);
            add_multiple(&mut x, weight, &directions[row]);
        }
    }
    Ok(Solution { has_converged: is_solved(&x, &residual), x, iterations: directions.len() })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With `n` distinct eigenvalues and no preconditioner.
    fn solve_diagonal(n: usize) -> Solution {
        let multiply = |x: &[f64]| Vec::from_iter(x.iter().zip(1..).map(|(x, at)| x * f64::from(at * at)));
        let b = vec![1.0; n];
        let is_solved = |x: &[f64], residual: &[f64]| {
            assert!(
                multiply(x)
                    .iter()
                    .zip(residual)
                    .all(|(product, residual)| (1.0 - product - residual).abs() < 1e-9)
            );
            dot(residual, residual) < 1e-20
        };
        solve(&b, &mut |x| Ok(multiply(x)), &mut |x| Ok(x.to_vec()), is_solved).unwrap()
    }

    #[test]
    fn it_takes_a_step_for_each_eigenvalue_and_knows_its_residual() {
        let outcome = |n| {
            let solution = solve_diagonal(n);
            (solution.iterations, solution.has_converged)
        };
        assert_eq!([0, 1, 6, 300].map(outcome), [(0, true), (1, true), (6, true), (50, false)]);
    }
}
