//! BLAS's `uplo`, `side` and `diag` arguments.

/// Which triangle of a matrix is stored: BLAS's `uplo`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Uplo {
    /// The diagonal and the part below it.
    Lower,
    /// The diagonal and the part above it.
    Upper,
}

impl Uplo {
    /// The triangle of the transpose, if `is_transposed`.
    pub(crate) fn transposed_if(self, is_transposed: bool) -> Self {
        if (self == Self::Lower) != is_transposed { Self::Lower } else { Self::Upper }
    }
}

/// On which side of the other operand a triangular or symmetric matrix stands: BLAS's `side`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// As in A X.
    Left,
    /// As in X A.
    Right,
}

/// Whether a triangular matrix's diagonal is stored: BLAS's `diag`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Diag {
    /// It is read from the matrix.
    NonUnit,
    /// It is taken as ones.
    Unit,
}
