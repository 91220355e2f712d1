//! Compares each fast routine with the reference loops, on every instruction set that this processor has.

use allfold_core::Complex;
use proptest::prelude::*;

use super::*;
use crate::pivoting::Variant;
use crate::reference::RefMatrix;
use crate::view::Op;

const OPS: [Op; 3] = [Op::None, Op::Transpose, Op::Adjoint];

fn cpus(threads: usize) -> impl Iterator<Item = Cpu> {
    // Two NUMA nodes in name only, so that striping runs on any machine.
    let bindings: Vec<_> =
        (0..threads).map(|thread| CoreBinding { cpus: Vec::new(), numa_node: thread % 2 }).collect();
    Isa::available()
        .map(move |isa| Cpu { isa, ..Cpu::with_bindings(Blas::Builtin, bindings.clone()).unwrap() })
}

fn check_product<T: Scalar>(cpu: &Cpu, [m, n, k]: [usize; 3], [op_a, op_b]: [Op; 2], beta: [f64; 2]) {
    let coeffs = AlphaBeta { alpha: T::from_f64(0.5, -1.25), beta: T::from_f64(beta[0], beta[1]) };
    let (a, b) = (RefMatrix::<T>::random(op_a.orient([m, k]), 1), RefMatrix::random(op_b.orient([k, n]), 2));
    // The last row and column are a margin that must not change.
    let mut c = RefMatrix::random([m + 1, n + 1], 3);
    let (before, product) = (c.clone(), a.op(op_a).times(&b.op(op_b)));
    let new = product.axpby(coeffs.alpha, coeffs.beta, &before);
    let pick = |inside: &RefMatrix<T>| {
        RefMatrix::from_fn(
            [m + 1, n + 1],
            |i, j| if i < m && j < n { inside.get(i, j) } else { before.get(i, j) },
        )
    };
    if coeffs.beta == T::ZERO {
        c = pick(&RefMatrix::nan([m, n]));
    }
    let target = c.view_mut().into_part(0..m, 0..n);
    cpu.gemm(GemmArgs::new(a.view().with(op_a), b.view().with(op_b), target, coeffs), &mut || true);
    c.assert_near(&pick(&new), k);
}

fn check_all_types(cpu: &Cpu, shape: [usize; 3], ops: [Op; 2], beta: [f64; 2]) {
    check_product::<f32>(cpu, shape, ops, beta);
    check_product::<f64>(cpu, shape, ops, beta);
    check_product::<Complex<f32>>(cpu, shape, ops, beta);
    check_product::<Complex<f64>>(cpu, shape, ops, beta);
}

/// Outside the `rows` of each column, C holds NaN, and must keep it.
fn check_gemmt<T: Scalar>(cpu: &Cpu, [m, n, k]: [usize; 3], rows: &[Range<usize>], beta: [f64; 2]) {
    let coeffs = AlphaBeta { alpha: T::from_f64(0.5, -1.25), beta: T::from_f64(beta[0], beta[1]) };
    let (a, b) = (RefMatrix::<T>::random([m, k], 1), RefMatrix::random([n, k], 2));
    let (before, nan) = (RefMatrix::random([m, n], 3), RefMatrix::<T>::nan([m, n]));
    let masked = |inside: &RefMatrix<T>, outside: &RefMatrix<T>| {
        RefMatrix::from_fn([m, n], |i, j| if rows[j].contains(&i) { inside } else { outside }.get(i, j))
    };
    let mut c = masked(if coeffs.beta == T::ZERO { &nan } else { &before }, &nan);
    cpu.gemmt(GemmArgs::new(a.view(), b.view().with(Op::Adjoint), c.view_mut(), coeffs), rows);
    let expected = a.times(&b.op(Op::Adjoint)).axpby(coeffs.alpha, coeffs.beta, &before);
    masked(&c, &expected).assert_near(&expected, k);
    let is_nan = |i, j| c.get(i, j).to_f64().re.is_nan();
    assert!((0..n).all(|j| (0..m).all(|i| is_nan(i, j) != rows[j].contains(&i))));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(40))]
    #[test]
    fn triangular_products_match(
        shape in [1..150usize, 1..70, 1..30], (lower, deep) in (any::<bool>(), 0..8), run in 1..20usize, beta in 0..3usize,
    ) {
        let ([m, n, k], beta) = (shape, [[0.0, 0.0], [1.0, 0.0], [-0.5, 2.0]][beta]);
        // The local part of a block-cyclic triangle is a staircase.
        let edge = |col: usize| (col / run * run * m / n + col % run).min((col / run + 1) * run * m / n).min(m);
        let rows: Vec<_> = (0..n).map(|col| if lower { edge(col)..m } else { 0..edge(col) }).collect();
        let shape = [m, n, if deep == 0 { k + KC } else { k }];
        for cpu in cpus(1) {
            check_gemmt::<f32>(&cpu, shape, &rows, beta);
            check_gemmt::<f64>(&cpu, shape, &rows, beta);
            check_gemmt::<Complex<f64>>(&cpu, shape, &rows, beta);
        }
    }
}

proptest! {
    #[test]
    fn small_products_match(shape in [0..70usize, 0..45, 0..20], ops in [0..3usize, 0..3], beta in 0..3usize) {
        for cpu in cpus(1) {
            check_all_types(&cpu, shape, ops.map(|op| OPS[op]), [[0.0, 0.0], [1.0, 0.0], [-0.5, 2.0]][beta]);
        }
    }

    #[test]
    fn copies_match(shape in [1..300usize, 1..300], op in 0..3usize, run in 1..40usize, scaled: bool) {
        let (op, from) = (OPS[op], RefMatrix::<Complex<f32>>::random(OPS[op].orient(shape), 1));
        let coeffs = if scaled { AlphaBeta { alpha: Complex::new(2.0, 1.0), beta: Complex::I } } else { AlphaBeta::REPLACE };
        // Runs of `run`, with a gap of one after each in the target.
        let spans = shape.map(|len| {
            let span = |from: usize| Span { from, to: from + from / run, len: run.min(len - from) };
            (0..len).step_by(run).map(span).collect::<Vec<_>>()
        });
        let mut to = RefMatrix::random(shape.map(|len| len + (len - 1) / run), 2);
        let source = from.op(op);
        let expected = RefMatrix::from_fn([to.rows, to.cols], |i, j| match [i, j].map(|at| at % (run + 1) < run) {
            [true, true] => {
                coeffs.alpha * source.get(i - i / (run + 1), j - j / (run + 1)) + coeffs.beta * to.get(i, j)
            }
            _ => to.get(i, j),
        });
        cpus(2).next().unwrap().copy(from.view().with(op), to.view_mut(), [&spans[0], &spans[1]], coeffs);
        to.assert_near(&expected, 2);
    }
}

#[test]
fn long_columns_are_copied() {
    let (from, mut to) = (RefMatrix::<f64>::random([5000, 3], 1), RefMatrix::nan([5000, 3]));
    cpus(1).next().unwrap().assign(from.view().into(), to.view_mut(), AlphaBeta::REPLACE);
    assert_eq!(from.data, to.data);
}

#[test]
fn products_across_every_block_boundary_match() {
    for cpu in cpus(1).chain(cpus(3).take(1)) {
        check_all_types(&cpu, [430, 41, 390], [Op::Adjoint, Op::None], [0.0, 0.0]);
        check_all_types(&cpu, [25, 2900, 384], [Op::None, Op::Transpose], [2.0, 1.0]);
    }
}

#[test]
fn a_loaded_library_matches() {
    let Ok(vendor) = Vendor::load("libopenblas.so.0".as_ref()) else {
        return allfold_testkit::skip("OpenBLAS is not installed: run `cargo xtask setup`");
    };
    let cpu = Cpu::alone(Blas::Vendor(vendor), 2).unwrap();
    assert!(cpu.name().contains("OpenBLAS"), "{}", cpu.name());
    check_all_types(&cpu, [2500, 30, 50], [Op::Adjoint, Op::Transpose], [0.0, 0.0]);
    check_product::<f64>(&cpu, [1301, 1300, 1], [Op::None; 2], [0.0, 0.0]);
    check_all_types(&cpu, [9, 2100, 3], [Op::None, Op::None], [2.0, 1.0]);
}

#[test]
fn a_missing_library_is_an_error_with_advice() {
    let error = Vendor::load("/nowhere/libblas.so".as_ref()).unwrap_err().to_string();
    assert!(error.contains("/nowhere/libblas.so") && error.contains("builtin"), "{error}");
}

/// The unit lower and the upper triangle of `square`.
fn triangles<T: Scalar>(square: &RefMatrix<T>) -> [RefMatrix<T>; 2] {
    let lower = |i: usize, j| if i > j { square.get(i, j) } else { T::from_f64((i == j).into(), 0.0) };
    let upper = |i, j| if i <= j { square.get(i, j) } else { T::ZERO };
    [RefMatrix::from_fn([square.rows, square.cols], lower), RefMatrix::from_fn([square.cols; 2], upper)]
}

#[test]
fn solves_undo_products() {
    let n = 70;
    let mut square = RefMatrix::<f64>::random([n, n], 1).axpby(0.1, 0.0, &RefMatrix::nan([n, n]));
    for i in 0..n {
        square.data[i + i * n] = 2.0;
    }
    let ([lower, upper], x) = (triangles(&square), RefMatrix::random([n, 1000], 2));
    let partners: Vec<usize> = (0..n).map(|j| j + j * 7 % (n - j)).collect();
    for cpu in cpus(3) {
        for (triangle, t) in [(Triangle::UnitLower, &lower), (Triangle::Upper, &upper)] {
            let mut b = t.times(&x);
            cpu.trsm(triangle, square.op(Op::Transpose).view().with(Op::Transpose), b.view_mut());
            b.assert_near(&x, n);
        }
        let mut b = lower.times(&x).op(Op::Transpose);
        for (j, &partner) in partners.iter().enumerate().rev() {
            for row in 0..1000 {
                b.data.swap(row + j * 1000, row + partner * 1000);
            }
        }
        cpu.laswp_trsm(b.view_mut(), &partners, Some(square.view()));
        b.assert_near(&x.op(Op::Transpose), n);
    }
}

#[test]
fn every_recursion_factors_with_partial_pivoting() {
    let (a, variants) =
        (RefMatrix::<f64>::random([900, 37], 5), [Variant::Left, Variant::Crout, Variant::Right]);
    for cpu in cpus(1).chain(cpus(3).take(1)) {
        for (index, (ndiv, nbmin)) in
            [(2, 1), (2, 4), (3, 5), (7, 64)].into_iter().cycle().take(36).enumerate()
        {
            let recursion =
                Recursion { rfact: variants[index / 12], pfact: variants[index / 4 % 3], ndiv, nbmin };
            let (mut factors, mut permuted, mut pivots) = (a.clone(), a.clone(), vec![0; a.cols]);
            assert_eq!(cpu.getrf_panel(factors.view_mut(), recursion, &mut pivots, &mut || false), Ok(None));
            for (row, pivot) in pivots.into_iter().map(|pivot| pivot as usize).enumerate() {
                for col in 0..a.cols {
                    permuted.data.swap(row + col * a.rows, pivot + col * a.rows);
                }
            }
            let [lower, upper] = triangles(&factors);
            assert!(lower.data.iter().all(|value| value.abs() <= 1.0), "{recursion:?}");
            lower.times(&upper).assert_near(&permuted, a.cols);
        }
    }
}

#[test]
fn threads_that_share_a_panel_match() {
    for isa in Isa::available() {
        let cpu = Cpu { isa, ..Cpu::with_bindings(Blas::Builtin, vec![CoreBinding::default(); 2]).unwrap() };
        let (deep, wide) = ([401, 1850, KC / 2 + 5], [385, 1950, 3]);
        assert!(shared_panel::is_worthwhile([deep[0], deep[1]], 2));
        check_product::<f64>(&cpu, wide, [Op::Transpose, Op::None], [0.0, 0.0]);
        // This takes two panels of B, each in two blocks along k.
        if isa == Isa::best() {
            check_product::<Complex<f64>>(&cpu, deep, [Op::None, Op::Adjoint], [-0.5, 2.0]);
        }
    }
}
