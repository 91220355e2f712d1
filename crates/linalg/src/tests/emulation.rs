//! Emulated FP64 products against exact ones.

use allfold_testkit::gpu::Hardware;

use super::gpu::{context, device};
use super::*;
use crate::backend::{AlphaBeta, Fp64, GemmArgs};
use crate::gpu::Streamer;

const ROUNDING: f64 = f64::EPSILON / 2.0;

/// The sum of the products as if in twice the precision (Ogita, Rump and Oishi's Dot2), and that of their magnitudes.
fn exact_dot(terms: impl Iterator<Item = [f64; 2]>) -> [f64; 2] {
    let (mut sum, mut correction, mut magnitudes) = (0.0f64, 0.0, 0.0);
    for [a, b] in terms {
        let (product, before) = (a * b, sum);
        sum += product;
        let added = sum - before;
        correction += a.mul_add(b, -product) + (before - (sum - added)) + (product - added);
        magnitudes += product.abs();
    }
    [sum + correction, magnitudes]
}

/// C = A B on `backend`, from matrices that are stored as `ops` say. Also returns whether that was emulated.
fn multiply<T: Scalar>(
    backend: &impl Backend,
    [a, b]: [&RefMatrix<T>; 2],
    ops: [Op; 2],
    limit: Option<u64>,
    (coeffs, c): (AlphaBeta<T>, &RefMatrix<T>),
) -> (RefMatrix<T>, bool) {
    let [stored_a, stored_b, mut stored_c] = [a.op(ops[0]), b.op(ops[1]), c.clone()].map(|matrix| {
        let mut placed = backend.allocate(matrix.rows, matrix.cols).unwrap();
        backend
            .fill(placed.view_mut(), |col, values| values.copy_from_slice(matrix.view().column(col)))
            .unwrap();
        placed
    });
    let product = GemmArgs::new(
        stored_a.view().with(ops[0]),
        stored_b.view().with(ops[1]),
        stored_c.view_mut(),
        coeffs,
    );
    let is_emulated = backend.local_product(product, Fp64::Emulated { limit }, &mut || false).is_emulated;
    (RefMatrix { data: backend.read(stored_c.view()).unwrap(), ..*c }, is_emulated)
}

/// Asserts DGEMM's componentwise bound, and returns whether the product was emulated. An emulated one must be far
/// within the bound, as DGEMM's are in practice.
fn check<T: Scalar>(
    backend: &impl Backend,
    [a, b]: [&RefMatrix<T>; 2],
    ops: [Op; 2],
    limit: Option<u64>,
) -> bool {
    let (got, is_emulated) =
        multiply(backend, [a, b], ops, limit, (AlphaBeta::REPLACE, &RefMatrix::nan([a.rows, b.cols])));
    let bound = ROUNDING * if is_emulated { 6.0 } else { (T::PARTS * a.cols) as f64 };
    for (row, col) in (0..got.cols).flat_map(|col| (0..got.rows).map(move |row| (row, col))) {
        let (pairs, got) = (
            || (0..a.cols).map(|at| (a.get(row, at).to_f64(), b.get(at, col).to_f64())),
            got.get(row, col).to_f64(),
        );
        let real = exact_dot(pairs().flat_map(|(a, b)| [[a.re, b.re], [-a.im, b.im]]));
        let imaginary = exact_dot(pairs().flat_map(|(a, b)| [[a.re, b.im], [a.im, b.re]]));
        for (got, [exact, magnitudes]) in [(got.re, real), (got.im, imaginary)] {
            assert!((got - exact).abs() <= bound * magnitudes, "({row}, {col}) is {got:e}, not {exact:e}");
        }
    }
    is_emulated
}

fn scaled(matrix: &RefMatrix<f64>, factor: impl Fn(usize, usize) -> f64) -> RefMatrix<f64> {
    RefMatrix::from_fn([matrix.rows, matrix.cols], |row, col| matrix.get(row, col) * factor(row, col))
}

pub(super) fn emulated_products(_: Hardware) {
    let (gpu, [m, n, k], plain) = (device(), [40, 35, 300], [Op::None; 2]);
    // All 53 bits of these are random.
    let noise =
        |shape, seed| scaled(&RefMatrix::random(shape, seed), |row, col| 1.0 + 1.0 / (3 + row + col) as f64);
    let (a, b) = (noise([m, k], 1), noise([k, n], 2));
    assert!(!check(&gpu, [&a, &b], plain, None), "it is too small to gain");
    gpu.emulator.borrow_mut().ignores_speed = true;
    assert!(check(&gpu, [&a, &b], plain, None) && check(&gpu, [&a, &b], [Op::Transpose; 2], None));
    // The least workspace holds one tile of each matrix.
    assert!(check(&gpu, [&a, &b], plain, Some(220_000)) && !check(&gpu, [&a, &b], plain, Some(200_000)));

    let power = |exponent: usize| 2f64.powi(exponent as i32);
    let graded = |step: f64| {
        [scaled(&a, |_, at| (step * at as f64).exp2()), scaled(&b, |at, _| (-step * at as f64).exp2())]
    };
    let repeated = |matrix: &RefMatrix<f64>, sign: f64| {
        RefMatrix::from_fn([k, matrix.cols], |at, col| {
            matrix.get(at % (k / 2), col) * if at < k / 2 { 1.0 } else { sign }
        })
    };
    let cases = [
        (
            "wide rows and columns",
            [
                scaled(&a, |row, _| power(12 * row) / power(240)),
                scaled(&b, |_, col| power(200) / power(11 * col)),
            ],
            true,
        ),
        (
            "wide elements",
            [
                scaled(&a, |row, at| power((row * 7 + at * 3) % 13)),
                scaled(&b, |at, col| power((col + at * at) % 11)),
            ],
            true,
        ),
        ("slightly graded, for 15 moduli", graded(0.016), true),
        ("graded", graded(0.5), false),
        (
            "nearly disjoint, for 16 moduli",
            [scaled(&a, |_, at| f64::from(at < 156)), scaled(&b, |at, _| f64::from(at >= 144))],
            true,
        ),
        (
            "triangular",
            [scaled(&a, |row, at| f64::from(at >= 7 * row)), scaled(&b, |at, col| f64::from(at <= 8 * col))],
            false,
        ),
        (
            "cancelling",
            [repeated(&a.op(Op::Transpose), 1.0).op(Op::Transpose), repeated(&b, -1.0 + 1e-13)],
            true,
        ),
        (
            "positive",
            [scaled(&a, |row, at| 1.0 / a.get(row, at)), scaled(&b, |at, col| 0.99 / b.get(at, col))],
            true,
        ),
        (
            "rows of zeros",
            [scaled(&a, |row, _| (row % 2) as f64), scaled(&b, |_, col| (col % 3) as f64)],
            true,
        ),
        ("tiny", [scaled(&a, |row, _| if row == 3 { 1e-170 } else { 1.0 }), b.clone()], false),
        ("huge", [a.clone(), scaled(&b, |_, col| if col == 3 { 1e170 } else { 1.0 })], false),
    ];
    for (name, [a, b], is_emulated) in &cases {
        assert_eq!(check(&gpu, [a, b], plain, None), *is_emulated, "{name}");
    }

    // The guard gives up halfway, and FP64 finishes the product.
    for special in [f64::NAN, f64::INFINITY] {
        let spoilt = scaled(&b, |at, col| if (at, col) == (150, 33) { special } else { 1.0 });
        let (coeffs, c) = (AlphaBeta { alpha: 0.5, beta: -2.0 }, RefMatrix::random([m, n], 3));
        let (got, is_emulated) = multiply(&gpu, [&a, &spoilt], plain, Some(220_000), (coeffs, &c));
        let is_same = |(got, expected): (&f64, &f64)| {
            (got - expected).abs() < 1e-13 || got == expected || (got.is_nan() && expected.is_nan())
        };
        assert!(is_emulated && got.data.iter().zip(&a.times(&spoilt).axpby(0.5, -2.0, &c).data).all(is_same));
    }

    let (a, b) = (RefMatrix::<Complex<f64>>::random([21, 75], 1), RefMatrix::random([75, 35], 2));
    for (ops, limit) in
        [(plain, None), ([Op::Adjoint, Op::Transpose], None), ([Op::Transpose, Op::Adjoint], Some(220_000))]
    {
        assert!(check(&gpu, [&a, &b], ops, limit));
    }
    let mut streamer = Streamer::new(context(), 1).unwrap();
    streamer.emulator.ignores_speed = true;
    let (alpha, beta, c) = (Complex::new(0.5, -1.0), Complex::new(0.25, 2.0), RefMatrix::random([21, 35], 3));
    let arguments = (AlphaBeta { alpha, beta }, &c);
    for (got, is_emulated) in [
        multiply(&gpu, [&a, &b], plain, None, arguments),
        multiply(&cpu().streaming(streamer), [&a, &b], plain, None, arguments),
    ] {
        got.assert_near(&a.times(&b).axpby(alpha, beta, &c), 10);
        assert!(is_emulated);
    }
}
