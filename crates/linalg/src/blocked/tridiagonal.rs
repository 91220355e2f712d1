//! Householder reduction of a Hermitian matrix to tridiagonal form: `sytrd` and `hetrd`, blocked as LAPACK's are.
//!
//! Every rank has the whole panel, and the matrices V and W of its update A -= V Wᴴ + W Vᴴ. So a column costs one
//! pass over the rank's part of the triangle and one all-reduce, where ScaLAPACK makes a dozen calls of PBLAS. The
//! lower triangle is reduced from its first column, and the upper one from its last.

use std::ops::Range;

use allfold_coll::Communicator;
use allfold_core::{ReduceOp, Result, ensure};

use super::{Needs, Oriented, blocks, check_shape};
use crate::backend::AlphaBeta;
use crate::cpu::Trapezoid;
use crate::{Backend, Cpu, DistMatrix, Layout, Op, Scalar, Session, Uplo, View, ViewMut};

/// The columns of a panel.
const WIDTH: usize = if cfg!(test) { 8 } else { 32 };

/// The result of a reduction, by the column of the matrix that has it. Every rank has all of it.
#[derive(Debug, PartialEq)]
pub struct Tridiagonal<T: Scalar> {
    /// The diagonal.
    pub diagonal: Vec<T::Real>,
    /// The element beside the diagonal. It is 0 in the one column that has none.
    pub beside: Vec<T::Real>,
    /// The factor tau of the column's reflector I - tau v vᴴ.
    pub factors: Vec<T>,
}

/// LAPACK's `larfg`: replaces `x` by the v of the reflector that leaves only a real beta at `pivot`. Returns beta
/// and tau.
fn reflector<T: Scalar>(cpu: &Cpu, x: &mut [T], pivot: usize) -> (T::Real, T) {
    let alpha = std::mem::replace(&mut x[pivot], T::ZERO);
    let largest =
        x.iter().fold(T::Real::ZERO, |most, x| if x.magnitude() > most { x.magnitude() } else { most });
    if x.iter().all(|&x| x == T::ZERO) && alpha == alpha.conj() {
        x[pivot] = T::ONE;
        return (alpha.parts()[0], T::ZERO);
    }
    // A power of two brings the elements near 1, so that their squares neither overflow nor vanish.
    let (size, limit) = (
        largest.to_f64().re.max(alpha.magnitude().to_f64().re),
        if size_of::<T::Real>() == 4 { 120 } else { 1000 },
    );
    let exponent = ((size.to_bits() >> 52) as i32 - 1023).clamp(-limit, limit);
    let scale = T::from_f64(2f64.powi(-exponent), 0.0);
    x.iter_mut().for_each(|x| *x = *x * scale);
    let alpha = (alpha * scale).to_f64();
    let beta = -(cpu.dot(x, x).to_f64().re + alpha.norm_sqr()).sqrt().copysign(alpha.re);
    let factor = T::from_f64(alpha.re - beta, alpha.im).reciprocal();
    x.iter_mut().for_each(|x| *x = *x * factor);
    x[pivot] = T::ONE;
    (
        T::Real::from_f64(beta * 2f64.powi(exponent), 0.0),
        T::from_f64((beta - alpha.re) / beta, -alpha.im / beta),
    )
}

/// This rank's block of the matrix, with the global index of each of its rows and columns.
struct LocalBlock<'a, T> {
    matrix: View<'a, T>,
    uplo: Uplo,
    indices: &'a [Vec<usize>; 2],
    /// For each column, how many rows are above the diagonal.
    above: &'a [usize],
}

impl<T: Scalar> LocalBlock<'_, T> {
    /// Adds its share of A x to y. All three have the rows and columns `active`.
    fn add_product(&self, cpu: &Cpu, active: &Range<usize>, x: &[T], y: &mut [T]) {
        let [rows, cols] = self.indices.each_ref().map(|all| {
            all.partition_point(|&index| index < active.start)
                ..all.partition_point(|&index| index < active.end)
        });
        let indices = [&self.indices[0][rows.clone()], &self.indices[1][cols.clone()]];
        let matrix = self.matrix.part(rows.clone(), cols.clone());
        let mut off_diagonal = Vec::with_capacity(cols.len());
        for (col, (&index, above)) in indices[1].iter().zip(&self.above[cols]).enumerate() {
            let (above, at) = (above - rows.start, index - active.start);
            let has_diagonal = indices[0].get(above) == Some(&index);
            if has_diagonal {
                y[at] = y[at] + T::from_f64(matrix.column(col)[above].to_f64().re, 0.0) * x[at];
            }
            off_diagonal.push(if self.uplo == Uplo::Upper {
                0..above
            } else {
                above + usize::from(has_diagonal)..rows.len()
            });
        }
        let [of_rows, of_cols] =
            indices.map(|indices| Vec::from_iter(indices.iter().map(|index| x[index - active.start])));
        let sums = cpu.both_products(
            &Trapezoid { matrix, rows: &off_diagonal },
            [&of_rows, &of_cols],
            active.len().is_multiple_of(2),
        );
        for (indices, sums) in indices.into_iter().zip(sums) {
            for (index, sum) in indices.iter().zip(sums) {
                y[index - active.start] = y[index - active.start] + sum;
            }
        }
    }
}

/// A panel, and its update so far. They have all n rows, of which each column uses those of the triangle.
struct Panel<'a, T> {
    cols: Range<usize>,
    columns: ViewMut<'a, T>,
    v: ViewMut<'a, T>,
    w: ViewMut<'a, T>,
}

impl<T: Scalar> Panel<'_, T> {
    /// LAPACK's `latrd`. Collective.
    fn reduce(
        &mut self,
        (comm, cpu): (&Communicator, &Cpu),
        uplo: Uplo,
        block: Option<LocalBlock<'_, T>>,
        result: &mut Tridiagonal<T>,
    ) -> Result<()> {
        let (n, is_lower) = (self.columns.rows(), uplo == Uplo::Lower);
        for turn in 0..self.cols.len() {
            let col = if is_lower { self.cols.start + turn } else { self.cols.end - 1 - turn };
            let (stored, active) = if is_lower { (col..n, col + 1..n) } else { (0..col + 1, 0..col) };
            let column = self.columns.column(col - self.cols.start);
            let ((vs, mut v), (ws, mut w)) =
                (self.v.reborrow().split_cols(turn), self.w.reborrow().split_cols(turn));
            let earlier = |index| [vs.view().column(index), ws.view().column(index)];
            for [v, w] in (0..turn).map(earlier) {
                cpu.subtract_multiple(&mut column[stored.clone()], w[col].conj(), &v[stored.clone()]);
                cpu.subtract_multiple(&mut column[stored.clone()], v[col].conj(), &w[stored.clone()]);
            }
            result.diagonal[col] = column[col].parts()[0];
            column[col] = T::from_f64(column[col].to_f64().re, 0.0);
            if active.is_empty() {
                continue;
            }
            let (x, pivot) = (&mut column[active.clone()], if is_lower { 0 } else { col - 1 });
            let (beta, tau) = reflector(cpu, x, pivot);
            let (v, w) = (&mut v.column(0)[active.clone()], &mut w.column(0)[active.clone()]);
            v.copy_from_slice(x);
            (x[pivot], result.beside[col], result.factors[col]) =
                (T::from_f64(beta.to_f64().re, 0.0), beta, tau);

            // w = (A - V Wᴴ - W Vᴴ) v. The ranks divide the columns of V and W among them.
            w.fill(T::ZERO);
            if let Some(block) = &block {
                block.add_product(cpu, &active, v, w);
            }
            for pair in (comm.rank()..turn).step_by(comm.size()).map(earlier) {
                let [earlier_v, earlier_w] = pair.map(|column| &column[active.clone()]);
                cpu.subtract_multiple(w, cpu.dot(earlier_w, v), earlier_v);
                cpu.subtract_multiple(w, cpu.dot(earlier_v, v), earlier_w);
            }
            comm.all_reduce_in_place(w, ReduceOp::Sum)?;
            w.iter_mut().for_each(|w| *w = *w * tau);
            let half = T::from_f64(0.5, 0.0) * tau * cpu.dot(w, v);
            cpu.subtract_multiple(w, half, v);
        }
        Ok(())
    }
}

impl Session {
    /// Replaces the triangle `uplo` of a Hermitian host matrix by its tridiagonal form and the reflectors' vectors,
    /// as LAPACK stores them. No two ranks may hold the same element.
    pub fn hetrd<T: Scalar>(
        &mut self,
        cpu: &Cpu,
        uplo: Uplo,
        a: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<Tridiagonal<T>> {
        let (n, is_lower) = (a.shape()[0], uplo == Uplo::Lower);
        let prepare = || {
            ensure!(a.layout.copies == 1, InvalidArgument, "a replicated matrix cannot be reduced");
            check_shape("A", a.shape(), [n, n])?;
            cpu.allocate::<T>(crate::dense::padded::<T>(n), 4 * WIDTH)
        };
        let mut memory = self.confirm("hetrd", prepare())?;
        let needs = Needs { flip: Op::Adjoint, width: 2 * WIDTH, panels: 2 };
        self.run_blocked(cpu, (("hetrd", uplo), Ok(())), needs, a, &mut |steps, a| {
            let zeros = vec![T::Real::ZERO; n];
            let mut result =
                Tridiagonal { diagonal: zeros.clone(), beside: zeros, factors: vec![T::ZERO; n] };
            let indices = [0, 1].map(|side| {
                let (axis, coords) = (&a.layout.axes[side], a.blocks.iter().map(|(block, _)| block[side]));
                Vec::from_iter(
                    coords.flat_map(|coord| {
                        (0..axis.local_len(coord)).map(move |local| axis.global(coord, local))
                    }),
                )
            });
            let above =
                Vec::from_iter(indices[1].iter().map(|&col| indices[0].partition_point(|&row| row < col)));
            let (mut a, mut panels) = (Oriented::new(a, false), blocks(n, WIDTH));
            if !is_lower {
                panels.reverse();
            }
            for k in panels {
                let (mut step, width) = (steps.step(), k.len());
                let (stored, rest) = if is_lower { (k.start..n, k.end..n) } else { (0..k.end, 0..k.start) };
                let ranks = step.ranks();
                // The panel, and then V, W and V again, so that both [V W] and [W V] are there.
                let (mut columns, mut update) =
                    memory.view_mut().into_part(0..n, 0..4 * width).split_cols(width);
                step.copy(
                    &a.part(&stored, &k),
                    Oriented::new(everywhere(columns.part(stored.clone(), 0..width), ranks), false),
                )?;
                let (v, others) = update.reborrow().split_cols(width);
                let (w, again) = others.split_cols(width);
                let mut panel = Panel { cols: k.clone(), columns, v, w };
                let block = a.stored.blocks.first().map(|(_, matrix)| LocalBlock {
                    matrix: matrix.view(),
                    uplo,
                    indices: &indices,
                    above: &above,
                });
                panel.reduce((step.session.comm(), cpu), uplo, block, &mut result)?;
                cpu.assign(panel.v.view().into(), again, AlphaBeta::REPLACE);
                step.store(
                    &everywhere(panel.columns.part(stored.clone(), 0..width), ranks).view(),
                    a.part_mut(&stored, &k),
                )?;

                let trailing = Oriented::new(a.part_mut(&rest, &rest).stored, !is_lower);
                let [for_rows, for_cols] = trailing.panel_layouts(2 * width);
                let update = everywhere(update.into_part(rest.clone(), 0..3 * width), ranks);
                let (update, rows) = (Oriented::new(update.view(), false), 0..rest.len());
                let x = step.operand(&update.part(&rows, &(0..2 * width)), for_rows)?;
                let y = step.operand(&update.part(&rows, &(width..3 * width)), for_cols)?;
                step.update_lower(trailing, [&x, &y], AlphaBeta::subtract());
            }
            Ok(result)
        })
    }
}

/// The matrix of which each of `ranks` has such a `copy`.
fn everywhere<T: Copy>(copy: ViewMut<'_, T>, ranks: usize) -> DistMatrix<ViewMut<'_, T>> {
    DistMatrix { layout: Layout::replicated([copy.rows(), copy.cols()], ranks), blocks: vec![([0, 0], copy)] }
}
