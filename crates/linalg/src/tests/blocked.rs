//! Level-3 BLAS and the factorisations, in any layouts. What must not be read is NaN, and must stay so.

use super::*;
use crate::{Diag, Side, Symmetry, Triangular, Uplo, View};

/// The arguments of any routine.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    routine: usize,
    shape: [usize; 2],
    ranks: usize,
    side: Side,
    uplo: Uplo,
    op: Op,
    diag: Diag,
    symmetry: Symmetry,
    /// Chooses among special values: zero scalars, and matrices that are singular or indefinite.
    variant: usize,
    recipes: [Recipe; 3],
}

pub(super) fn cases(longest: usize, most_ranks: usize) -> impl Strategy<Value = Case> {
    let flags = (any::<[bool; 4]>(), 0..3usize, 0..6usize);
    (0..10usize, [0..longest, 0..longest], 1..=most_ranks, flags, [recipe(), recipe(), recipe()]).prop_map(
        |(routine, shape, ranks, ([left, lower, unit, hermitian], op, variant), recipes)| Case {
            routine,
            shape,
            ranks,
            side: if left { Side::Left } else { Side::Right },
            uplo: if lower { Uplo::Lower } else { Uplo::Upper },
            op: OPS[op],
            diag: if unit { Diag::Unit } else { Diag::NonUnit },
            symmetry: if hermitian { Symmetry::Hermitian } else { Symmetry::Symmetric },
            variant,
            recipes,
        },
    )
}

fn nan<T: Scalar>() -> T {
    T::from_f64(f64::NAN, f64::NAN)
}

fn is_in(uplo: Uplo, row: usize, col: usize) -> bool {
    if uplo == Uplo::Lower { row >= col } else { row <= col }
}

impl<T: Scalar> RefMatrix<T> {
    /// The triangle as it is stored, with NaN everywhere else.
    fn stored(&self, uplo: Uplo, diag: Diag) -> Self {
        let is_stored = |row, col| is_in(uplo, row, col) && (row != col || diag == Diag::NonUnit);
        Self::from_fn([self.rows; 2], |row, col| if is_stored(row, col) { self.get(row, col) } else { nan() })
    }

    /// A triangular matrix that is well conditioned.
    fn triangular(n: usize, uplo: Uplo, diag: Diag, diagonal: T) -> Self {
        let (random, scale) = (Self::random([n, n], 4), T::from_f64(1.0 / (n as f64).sqrt(), 0.0));
        Self::from_fn([n, n], |row, col| match (row == col, diag) {
            (true, Diag::Unit) => T::ONE,
            (true, Diag::NonUnit) => diagonal,
            _ if is_in(uplo, row, col) => random.get(row, col) * scale,
            _ => T::ZERO,
        })
    }

    fn symmetric(n: usize, op: Op) -> Self {
        let random = Self::random([n, n], 5);
        random.axpby(T::ONE, T::ONE, &random.op(op))
    }

    fn identity(n: usize) -> Self {
        Self::from_fn([n, n], |row, col| if row == col { T::ONE } else { T::ZERO })
    }

    /// With zeros in place of NaN.
    fn cleaned(&self) -> Self {
        Self {
            data: self.data.iter().map(|&value| if is_nan(value) { T::ZERO } else { value }).collect(),
            ..*self
        }
    }
}

fn is_nan<T: Scalar>(value: T) -> bool {
    value.to_f64().re.is_nan()
}

type Routine<'f, T, B, R> = &'f (
        dyn Fn(&mut Session, &B, &[DistMatrix<View<'_, T>>], DistMatrix<ViewMut<'_, T>>) -> Result<R> + Sync
    );

impl Case {
    /// Runs `routine` on all ranks, and returns the whole output and its result. All else must stay as it is.
    fn run<T: Scalar, B: Backend, R: Send + PartialEq + std::fmt::Debug>(
        &self,
        backend: fn(&Communicator) -> B,
        inputs: &[&RefMatrix<T>],
        output: &RefMatrix<T>,
        routine: Routine<'_, T, B, R>,
    ) -> (RefMatrix<T>, R) {
        let sample = |(matrix, recipe): (&&RefMatrix<T>, &Recipe)| Sample::new(matrix, self.ranks, *recipe);
        let inputs: Vec<Sample<T>> = inputs.iter().zip(&self.recipes[1..]).map(sample).collect();
        let target = sample((&output, &self.recipes[0]));
        let mut ranks = on_ranks(self.ranks, |comm| {
            let backend = backend(&comm);
            let (rank, mut session) = session(comm, &backend)?;
            let mut memory: Vec<Dense<T>> = inputs.iter().map(|input| input.place(rank, &backend)).collect();
            let matrices: Vec<_> =
                inputs.iter().zip(&mut memory).map(|(input, local)| input.matrix(rank, local)).collect();
            let (views, mut local) =
                (Vec::from_iter(matrices.iter().map(DistMatrix::view)), target.place(rank, &backend));
            let result = routine(&mut session, &backend, &views, target.matrix(rank, &mut local))?;
            Ok((backend.read(local.view())?, result))
        });
        let (mut whole, [rows, cols]) = (output.clone(), &target.part);
        let elements = |rank: usize| target.layout.indices(rank).zip(&ranks[rank].0);
        for ((row, col), &value) in (0..self.ranks).flat_map(elements) {
            if rows.contains(&row) && cols.contains(&col) {
                whole.data[row - rows.start + (col - cols.start) * whole.rows] = value;
            } else {
                assert_eq!(value, target.whole.get(row, col));
            }
        }
        // The ranks that have the same element agree on it.
        let around = target.around(&whole);
        for ((row, col), &value) in (0..self.ranks).flat_map(elements) {
            assert!(is_nan(value) == is_nan(around.get(row, col)));
        }
        assert!(ranks.iter().all(|(_, result)| *result == ranks[0].1));
        (whole, ranks.swap_remove(0).1)
    }

    fn assert_near<T: Scalar>(&self, got: &RefMatrix<T>, expected: &RefMatrix<T>) {
        assert!(got.data.iter().zip(&expected.data).all(|(&got, &expected)| is_nan(got) == is_nan(expected)));
        got.cleaned().assert_near(&expected.cleaned(), 2 * (self.shape[0] + self.shape[1]));
    }

    fn scalars<T: Scalar>(&self, imaginary: [f64; 2]) -> [T; 2] {
        let (alpha, beta) = (T::from_f64(0.75, imaginary[0]), T::from_f64(-1.5, imaginary[1]));
        [if self.variant == 0 { T::ZERO } else { alpha }, if self.variant == 1 { T::ZERO } else { beta }]
    }

    /// `a` on this case's side of `b`.
    fn product<T: Scalar>(&self, a: &RefMatrix<T>, b: &RefMatrix<T>) -> RefMatrix<T> {
        if self.side == Side::Left { a.times(b) } else { b.times(a) }
    }

    fn order(&self) -> usize {
        self.shape[usize::from(self.side == Side::Right)]
    }

    fn flip(&self) -> Op {
        if self.symmetry == Symmetry::Hermitian { Op::Adjoint } else { Op::Transpose }
    }

    /// The Cholesky factor L, and how it is stored.
    fn factor<T: Scalar>(&self) -> (RefMatrix<T>, RefMatrix<T>) {
        let l = RefMatrix::triangular(self.shape[0], Uplo::Lower, Diag::NonUnit, T::from_f64(1.25, 0.0));
        let stored = l
            .op(if self.uplo == Uplo::Lower { Op::None } else { Op::Adjoint })
            .stored(self.uplo, Diag::NonUnit);
        (l, stored)
    }

    pub(super) fn check<T: Scalar, B: Backend>(&self, backend: fn(&Communicator) -> B) {
        match self.routine {
            0 => self.symm::<T, B>(backend),
            1 | 2 => self.syrk::<T, B>(backend),
            3 | 4 => self.trmm_or_trsm::<T, B>(backend),
            5 => self.potrf_and_potrs::<T, B>(backend),
            6 => self.trtri::<T, B>(backend),
            7 => self.potri::<T, B>(backend),
            8 => self.hegst::<T, B>(backend),
            _ => self.getrf_and_getrs::<T, B>(backend),
        }
    }

    fn symm<T: Scalar, B: Backend>(&self, backend: fn(&Communicator) -> B) {
        let (a, b) = (RefMatrix::<T>::symmetric(self.order(), self.flip()), RefMatrix::random(self.shape, 1));
        let [alpha, beta] = self.scalars([0.5, 0.25]);
        let c = if beta == T::ZERO { RefMatrix::nan(self.shape) } else { RefMatrix::random(self.shape, 2) };
        let (got, ()) = self.run(
            backend,
            &[&a.stored(self.uplo, Diag::NonUnit), &b],
            &c,
            &|session, backend, inputs, c| {
                session.symm(
                    backend,
                    (self.symmetry, self.side, self.uplo),
                    [alpha, beta],
                    [&inputs[0], &inputs[1]],
                    c,
                )
            },
        );
        self.assert_near(&got, &self.product(&a, &b).axpby(alpha, beta, &c));
    }

    fn syrk<T: Scalar, B: Backend>(&self, backend: fn(&Communicator) -> B) {
        let (has_two, flip, n) = (self.routine == 2, self.flip(), self.shape[0]);
        let complex = f64::from(flip == Op::Transpose);
        let [alpha, beta]: [T; 2] = self.scalars([if has_two { 0.5 } else { 0.5 * complex }, 0.25 * complex]);
        let (a, b) =
            (RefMatrix::<T>::random(self.shape, 1), RefMatrix::random(self.shape, 1 + u64::from(has_two)));
        let c = if beta == T::ZERO { RefMatrix::nan([n, n]) } else { RefMatrix::symmetric(n, flip) };
        let mut expected = a.times(&b.op(flip)).axpby(alpha, beta, &c);
        if has_two {
            expected = b.times(&a.op(flip)).axpby(flip.apply(alpha), T::ONE, &expected);
        }
        let op = if self.op == Op::None { Op::None } else { flip };
        let (got, ()) = self.run(
            backend,
            &[&a.op(op), &b.op(op)],
            &c.stored(self.uplo, Diag::NonUnit),
            &|session, backend, inputs, c| {
                let factors = (&inputs[0], has_two.then_some(&inputs[1]));
                session.syrk(backend, (self.symmetry, self.uplo, op != Op::None), [alpha, beta], factors, c)
            },
        );
        self.assert_near(&got, &expected.stored(self.uplo, Diag::NonUnit));
        assert!(flip != Op::Adjoint || (0..n).all(|at| got.get(at, at).to_f64().im == 0.0));
    }

    fn trmm_or_trsm<T: Scalar, B: Backend>(&self, backend: fn(&Communicator) -> B) {
        let Self { side, uplo, op, diag, .. } = *self;
        let (a, x) = (
            RefMatrix::triangular(self.order(), uplo, diag, T::from_f64(1.0, 0.5)),
            RefMatrix::random(self.shape, 1),
        );
        let (product, [alpha, _], solves) =
            (self.product(&a.op(op), &x), self.scalars::<T>([0.5, 0.0]), self.routine == 4);
        let (b, expected) = if solves { (&product, &x) } else { (&x, &product) };
        let (got, ()) = self.run(backend, &[&a.stored(uplo, diag)], b, &|session, backend, inputs, b| {
            let a = Triangular { matrix: &inputs[0], uplo, op, diag };
            if solves {
                session.trsm(backend, side, alpha, a, b)
            } else {
                session.trmm(backend, side, alpha, a, b)
            }
        });
        self.assert_near(&got, &expected.axpby(alpha, T::ZERO, b));
    }

    fn potrf_and_potrs<T: Scalar, B: Backend>(&self, backend: fn(&Communicator) -> B) {
        let ((l, factor), n) = (self.factor::<T>(), self.shape[0]);
        let (mut a, x) = (l.times(&l.op(Op::Adjoint)), RefMatrix::random(self.shape, 1));
        let (got, ()) = self.run(backend, &[&factor], &a.times(&x), &|session, backend, inputs, b| {
            session.potrs(backend, self.uplo, &inputs[0], b)
        });
        self.assert_near(&got, &x);
        let bad = (self.variant < 2 && n > 0).then(|| self.shape[1] % n);
        if let Some(at) = bad {
            a.data[at + at * n] = [-T::ONE, nan()][self.variant];
        }
        let (got, failure) =
            self.run(backend, &[], &a.stored(self.uplo, Diag::NonUnit), &|session, backend, _, a| {
                session.potrf(backend, self.uplo, a)
            });
        assert_eq!(failure, bad);
        if bad.is_none() {
            self.assert_near(&got, &factor);
        }
    }

    fn trtri<T: Scalar, B: Backend>(&self, backend: fn(&Communicator) -> B) {
        let (Self { uplo, diag, .. }, n) = (*self, self.shape[0]);
        let mut a = RefMatrix::triangular(n, uplo, diag, T::from_f64(1.0, 0.5));
        let zero = (self.variant == 0 && n > 0 && diag == Diag::NonUnit).then(|| self.shape[1] % n);
        if let Some(at) = zero {
            a.data[at + at * n] = T::ZERO;
        }
        let stored = a.stored(uplo, diag);
        let (got, singular) = self
            .run(backend, &[], &stored, &|session, backend, _, a| session.trtri(backend, (uplo, diag), a));
        assert_eq!(singular, zero);
        if zero.is_some() {
            return self.assert_near(&got, &stored);
        }
        self.assert_near(&got, &got.cleaned().stored(uplo, diag));
        let ones = if diag == Diag::Unit { T::ONE } else { T::ZERO };
        self.assert_near(
            &a.times(&got.cleaned().axpby(T::ONE, ones, &RefMatrix::identity(n))),
            &RefMatrix::identity(n),
        );
    }

    fn potri<T: Scalar, B: Backend>(&self, backend: fn(&Communicator) -> B) {
        let ((l, factor), n) = (self.factor::<T>(), self.shape[0]);
        let (got, singular) =
            self.run(backend, &[], &factor, &|session, backend, _, a| session.potri(backend, self.uplo, a));
        assert_eq!(singular, None);
        self.assert_near(&got, &got.cleaned().stored(self.uplo, Diag::NonUnit));
        let inverse = RefMatrix::from_fn([n, n], |row, col| {
            if is_in(self.uplo, row, col) { got.get(row, col) } else { got.get(col, row).conj() }
        });
        self.assert_near(&l.times(&l.op(Op::Adjoint)).times(&inverse), &RefMatrix::identity(n));
    }

    fn hegst<T: Scalar, B: Backend>(&self, backend: fn(&Communicator) -> B) {
        let ((l, factor), inverts) = (self.factor::<T>(), self.side == Side::Left);
        let (h, adjoint) = (RefMatrix::symmetric(self.shape[0], Op::Adjoint), l.op(Op::Adjoint));
        let (a, expected) =
            if inverts { (l.times(&h).times(&adjoint), h) } else { (h.clone(), adjoint.times(&h).times(&l)) };
        let (got, ()) = self.run(
            backend,
            &[&factor],
            &a.stored(self.uplo, Diag::NonUnit),
            &|session, backend, inputs, a| session.hegst(backend, (inverts, self.uplo), a, &inputs[0]),
        );
        self.assert_near(&got, &expected.stored(self.uplo, Diag::NonUnit));
    }

    fn getrf_and_getrs<T: Scalar, B: Backend>(&self, backend: fn(&Communicator) -> B) {
        let (m, n) = (self.shape[0], if self.variant < 3 { self.shape[1] } else { self.shape[0] });
        let (mut a, order) = (RefMatrix::<T>::random([m, n], 1), m.min(n));
        let zero = (self.variant == 0 && order > 0).then_some(order / 2);
        if let Some(col) = zero {
            a.data[col * m..][..m].fill(T::ZERO);
        }
        let (factors, (pivots, singular)) = self.run(backend, &[], &a, &|session, backend, _, a| {
            session.getrf(backend, a).map(|pivots| (pivots.rows, pivots.singular))
        });
        assert_eq!((pivots.len(), singular), (order, zero));
        let mut rows: Vec<usize> = (0..m).collect();
        pivots.iter().enumerate().for_each(|(row, &pivot)| rows.swap(row, pivot));
        let entry = |row: usize, col: usize| {
            [T::ZERO, T::ONE, factors.get(row, col)][(row.cmp(&col) as isize + 1) as usize]
        };
        let u = RefMatrix::from_fn(
            [order, n],
            |row, col| if row <= col { factors.get(row, col) } else { T::ZERO },
        );
        let l = RefMatrix::from_fn([m, order], entry);
        self.assert_near(&l.times(&u), &RefMatrix::from_fn([m, n], |row, col| a.get(rows[row], col)));
        if m == n && zero.is_none() {
            // A random matrix may be badly conditioned, so this checks the residual.
            let b = a.op(self.op).times(&RefMatrix::random([n, self.shape[1]], 2));
            let (x, ()) = self.run(backend, &[&factors], &b, &|session, backend, inputs, b| {
                session.getrs(backend, self.op, (&inputs[0], &pivots), b)
            });
            a.op(self.op).times(&x).assert_near(&b, 50 * n);
        }
    }
}

impl Case {
    /// Applies the reflectors to the tridiagonal matrix, which must give A back.
    fn hetrd<T: Scalar>(&self) {
        let (n, is_lower) = (self.shape[0], self.uplo == Uplo::Lower);
        let scale = T::from_f64([1e-300, 1e300, 1.0][self.variant.min(2)], 0.0);
        let mut a = RefMatrix::<T>::symmetric(n, Op::Adjoint);
        if self.variant == 5 {
            a = RefMatrix::identity(n);
        }
        let scaled = a.axpby(scale, T::ZERO, &a).stored(self.uplo, Diag::NonUnit);
        let (got, found) = self.run(|_| cpu(), &[], &scaled, &|session, cpu, _, a| match a.layout.copies {
            1 => session.hetrd(cpu, self.uplo, a).map(Some),
            _ => Ok(None),
        });
        let Some(found) = found else { return };
        let beside =
            |col: usize| if is_lower { Some(col + 1).filter(|&row| row < n) } else { col.checked_sub(1) };
        let mut rebuilt = RefMatrix::from_fn([n, n], |_, _| T::ZERO);
        let real = |value: T::Real| T::from_f64(value.to_f64().re, 0.0);
        for col in 0..n {
            assert_eq!(got.get(col, col), real(found.diagonal[col]));
            rebuilt.data[col + col * n] = real(found.diagonal[col]) * scale.reciprocal();
            if let Some(row) = beside(col) {
                assert_eq!(got.get(row, col), real(found.beside[col]));
                rebuilt.data[row + col * n] = real(found.beside[col]) * scale.reciprocal();
                rebuilt.data[col + row * n] = rebuilt.data[row + col * n];
            }
        }
        for col in (0..n).map(|turn| if is_lower { n - 1 - turn } else { turn }) {
            let v = RefMatrix::from_fn([n, 1], |row, _| {
                match (Some(row) == beside(col), row != col && is_in(self.uplo, row, col)) {
                    (true, _) => T::ONE,
                    (_, true) => got.get(row, col),
                    _ => T::ZERO,
                }
            });
            // H T Hᴴ is H (H T)ᴴ.
            for _ in 0..2 {
                rebuilt = v
                    .times(&v.op(Op::Adjoint).times(&rebuilt))
                    .axpby(-found.factors[col], T::ONE, &rebuilt)
                    .op(Op::Adjoint);
            }
        }
        self.assert_near(&rebuilt, &a);
        assert!(got.data.iter().zip(&scaled.data).all(|(&got, &before)| is_nan(got) == is_nan(before)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(60))]

    #[test]
    fn reflectors_lead_to_the_tridiagonal_form(case in cases(70, 6), is_complex: bool) {
        if is_complex { case.hetrd::<Complex<f64>>() } else { case.hetrd::<f64>() }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(250))]

    #[test]
    fn routines_match_in_any_layouts(case in cases(150, 7), is_complex: bool) {
        if is_complex { case.check::<Complex<f64>, _>(|_| fake_device()) } else { case.check::<f64, _>(|_| cpu()) }
    }
}

#[test]
fn the_public_calls_take_submatrices_and_leading_dimensions() {
    let (n, number) = (70, |re| Complex::new(re, 0.0));
    let l = RefMatrix::triangular(n, Uplo::Lower, Diag::NonUnit, number(1.25));
    let (a, x) = (l.times(&l.op(Op::Adjoint)), RefMatrix::random([n, n], 1));
    let conjugate_times_x = l.op(Op::Adjoint).op(Op::Transpose).times(&x);
    on_ranks(4, |comm| {
        let (mut linalg, layout) =
            (Linalg::new(&comm)?, Layout::block_cyclic([n + 5, n + 2], [6, 9], [2, 2])?);
        let [rows, _] = layout.block_shape([comm.rank() / 2, comm.rank() % 2]);
        // The index of each local element in padded storage, and in the submatrix if it is there.
        let elements = || {
            let places = layout
                .indices(comm.rank())
                .map(|(row, col)| row.checked_sub(5).zip((col < n).then_some(col)));
            places.enumerate().map(|(at, place)| (at + at / rows * 3, place))
        };
        let padded = |matrix: &RefMatrix<Complex<f64>>| {
            let mut local = vec![number(7.0); elements().last().unwrap().0 + 1];
            for (at, (row, col)) in elements().filter_map(|(at, place)| Some((at, place?))) {
                local[at] = matrix.get(row, col);
            }
            local
        };
        let (mut factor, mut b) = (padded(&a), padded(&conjugate_times_x));
        let output =
            MatrixMut::new(&layout, &mut factor).with_leading_dimension(rows + 3).submatrix(5..n + 5, 0..n);
        linalg.cholesky(Uplo::Lower, output)?;
        let input = Matrix::new(&layout, &factor)
            .with_leading_dimension(rows + 3)
            .adjoint()
            .submatrix(0..n, 5..n + 5);
        let solution =
            MatrixMut::new(&layout, &mut b).with_leading_dimension(rows + 3).submatrix(5..n + 5, 0..n);
        linalg.solve_triangular(Side::Left, Uplo::Lower, Diag::NonUnit, input.transposed(), solution)?;
        b.iter().zip(padded(&x)).for_each(|(&got, expected)| assert_near(got, expected, n));

        for (stride, end, kind) in [
            (rows - 1, n, ErrorKind::InvalidArgument),
            (rows + 4, n, ErrorKind::InvalidArgument),
            (rows + 3, n + 3, ErrorKind::InvalidArgument),
            (rows + 3, n, ErrorKind::Singular),
        ] {
            b.fill(number(-1.0));
            let bad =
                MatrixMut::new(&layout, &mut b).with_leading_dimension(stride).submatrix(0..end, 0..end);
            assert_eq!(linalg.cholesky(Uplo::Upper, bad).unwrap_err().kind(), kind);
        }
        Ok(())
    });
}
