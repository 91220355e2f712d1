//! A call of any blocked routine as a value, so that its back end can be chosen afterwards.

use allfold_core::Result;

use super::{Symmetry, Triangular};
use crate::{Backend, Diag, DistMatrix, Op, Scalar, Session, Side, Uplo, View, ViewMut};

/// The arguments of `trmm` and `trsm`, besides their matrices.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "they have BLAS's names")]
pub struct TriangularOptions<T> {
    pub side: Side,
    pub uplo: Uplo,
    pub op: Op,
    pub diag: Diag,
    pub alpha: T,
}

/// A routine with its options, which are those of the [`Session`]'s method of the same name.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the methods describe them")]
pub enum Routine<'a, T> {
    Symm { symmetry: Symmetry, side: Side, uplo: Uplo, scalars: [T; 2] },
    Syrk { symmetry: Symmetry, uplo: Uplo, is_transposed: bool, scalars: [T; 2] },
    Trmm(TriangularOptions<T>),
    Trsm(TriangularOptions<T>),
    Potrf(Uplo),
    Potrs(Uplo),
    Potri(Uplo),
    Trtri(Uplo, Diag),
    Hegst { inverts: bool, uplo: Uplo },
    Getrf,
    Getrs { op: Op, pivots: &'a [usize] },
}

/// What a routine returns besides its output matrix.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The column at which the matrix has proved singular, or not positive definite.
    pub failed_column: Option<usize>,
    /// From `getrf`: for each row in turn, the row with which it was swapped.
    pub pivots: Vec<usize>,
}

impl<T: Scalar> Routine<'_, T> {
    /// Runs it. The `inputs` are the matrices that it only reads, in the order of BLAS's arguments. Collective.
    pub fn run<B: Backend>(
        self,
        session: &mut Session,
        backend: &B,
        inputs: &[DistMatrix<View<'_, T>>],
        output: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<Outcome> {
        let triangular =
            |TriangularOptions { uplo, op, diag, .. }| Triangular { matrix: &inputs[0], uplo, op, diag };
        let mut outcome = Outcome::default();
        match self {
            Self::Symm { symmetry, side, uplo, scalars } => {
                session.symm(backend, (symmetry, side, uplo), scalars, [&inputs[0], &inputs[1]], output)?
            }
            Self::Syrk { symmetry, uplo, is_transposed, scalars } => session.syrk(
                backend,
                (symmetry, uplo, is_transposed),
                scalars,
                (&inputs[0], inputs.get(1)),
                output,
            )?,
            Self::Trmm(options) => {
                session.trmm(backend, options.side, options.alpha, triangular(options), output)?
            }
            Self::Trsm(options) => {
                session.trsm(backend, options.side, options.alpha, triangular(options), output)?
            }
            Self::Potrf(uplo) => outcome.failed_column = session.potrf(backend, uplo, output)?,
            Self::Potrs(uplo) => session.potrs(backend, uplo, &inputs[0], output)?,
            Self::Potri(uplo) => outcome.failed_column = session.potri(backend, uplo, output)?,
            Self::Trtri(uplo, diag) => {
                outcome.failed_column = session.trtri(backend, (uplo, diag), output)?
            }
            Self::Hegst { inverts, uplo } => session.hegst(backend, (inverts, uplo), output, &inputs[0])?,
            Self::Getrf => {
                let found = session.getrf(backend, output)?;
                outcome = Outcome { failed_column: found.singular, pivots: found.rows };
            }
            Self::Getrs { op, pivots } => session.getrs(backend, op, (&inputs[0], pivots), output)?,
        }
        Ok(outcome)
    }
}
