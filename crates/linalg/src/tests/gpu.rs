//! The same algorithms on a GPU: a simulated one everywhere, and a real one where there is one.

use allfold_gpu::{Context, DeviceBuffer, Gpu, Stream};
use allfold_testkit::gpu::Hardware;
use allfold_testkit::jobs::this_test;
use allfold_testkit::stdout_of;
use proptest::test_runner::{Config, TestRunner};

use super::*;
use crate::gpu::Streamer;
use crate::{GpuBackend, Tuning};

/// Runs `test` in a process of its own that has `hardware`.
fn on(hardware: Hardware, test: fn(Hardware)) {
    const INSIDE: &str = "ALLFOLD_TEST_ON_GPU";
    if std::env::var_os(INSIDE).is_some() {
        test(hardware);
    } else if let Some(variables) = hardware.variables() {
        assert!(stdout_of(this_test().envs(variables).env(INSIDE, "1")).contains("1 passed"));
    }
}

macro_rules! cases {
    ($($case:ident)*) => {
        mod simulated { $(#[test] fn $case() { super::on(super::Hardware::Simulated, super::$case) })* }
        mod simulated_hip { $(#[test] fn $case() { super::on(super::Hardware::SimulatedHip, super::$case) })* }
        mod real { $(#[test] fn $case() { super::on(super::Hardware::Real, super::$case) })* }
    };
}

cases!(products streamed_products copies solutions blocked_routines panels device_buffers);

fn context() -> Context {
    Gpu::open(0).unwrap().context()
}

fn device() -> GpuBackend {
    GpuBackend::new(context(), cpu()).unwrap()
}

/// Small tiles, and room for only a part of B.
fn streaming() -> Cpu {
    let mut streamer = Streamer::new(context(), 1).unwrap();
    streamer.limits = [16, 5000];
    cpu().streaming(streamer)
}

fn sampled<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let mut runner = TestRunner::new(Config {
        cases,
        max_shrink_iters: 0,
        failure_persistence: None,
        ..Config::default()
    });
    let passes = |value| {
        test(value);
        Ok(())
    };
    runner.run(&strategy, passes).unwrap();
}

fn blocked_routines(_: Hardware) {
    sampled(20, super::blocked::cases(70, 3), |case| case.check::<Complex<f32>, _>(device));
}

fn multiply<B: Backend>(backend: fn() -> B) {
    let shapes = [0..100usize, 0..100, 0..100];
    let strategy = (shapes, [0..3usize, 0..3], 1..5usize, any::<[bool; 2]>(), [recipe(), recipe(), recipe()]);
    sampled(16, strategy, |(shape, ops, ranks, [reads_c, complex], recipes)| {
        let trial = Trial { shape, ops: ops.map(|op| OPS[op]), ranks, reads_c, room: None };
        if complex {
            trial.run::<Complex<f32>, _>(backend, |x, reference| Sample::new(reference, ranks, recipes[x]))
        } else {
            trial.run::<f64, _>(backend, |x, reference| Sample::new(reference, ranks, recipes[x]))
        };
    });
}

fn products(_: Hardware) {
    multiply(device);
}

fn streamed_products(_: Hardware) {
    multiply(streaming);
}

fn copies(_: Hardware) {
    let strategy = ([0..90usize, 0..90], 0..3usize, 1..5usize, [recipe(), recipe()], 0..2u8);
    sampled(16, strategy, |(shape, op, ranks, recipes, beta)| {
        check_copy::<Complex<f32>, _>(device, shape, OPS[op], ranks, recipes, beta.into());
    });
}

fn solutions(_: Hardware) {
    for ranks in 1..5 {
        sampled(1, ([200..400usize, 1..9], 0..3usize, [recipe(), recipe()]), |(shape, op, recipes)| {
            check_solve::<f64, _>(device, shape, OPS[op], ranks, recipes);
            check_solve::<Complex<f32>, _>(device, [shape[0] / 3, shape[1]], OPS[op], ranks, recipes);
        });
    }
}

/// The kernel chooses the same pivots as the CPU, and finds the same column singular.
fn panels(hardware: Hardware) {
    fn factor(backend: &impl Backend, a: &RefMatrix<f64>) -> (RefMatrix<f64>, Vec<u64>, Option<usize>) {
        let (mut panel, mut pivots) = (backend.allocate(a.rows, a.cols).unwrap(), vec![0; a.cols]);
        backend.fill(panel.view_mut(), |col, values| values.copy_from_slice(a.view().column(col))).unwrap();
        let singular =
            backend.getrf_panel(panel.view_mut(), Tuning::default().recursion, &mut pivots, &mut || false);
        (RefMatrix { data: backend.read(panel.view()).unwrap(), ..*a }, pivots, singular.unwrap())
    }
    let (device, tall) = (device(), if hardware == Hardware::Real { 150_000 } else { 1500 });
    for shape in [[1, 1], [32, 32], [70, 70], [75, 33], [tall, 75]] {
        let mut a = RefMatrix::random(shape, 4);
        let ((got, pivots, singular), expected) = (factor(&device, &a), factor(&cpu(), &a));
        assert_eq!((pivots, singular), (expected.1, None));
        got.assert_near(&expected.0, 20 * shape[1]);
        a.view_mut().column(shape[1] / 2).fill(0.0);
        assert_eq!(factor(&device, &a).2, Some(shape[1] / 2));
    }
}

fn device_buffers(_: Hardware) {
    let layout = Layout::block_cyclic([50, 50], [8, 8], [1, 2]).unwrap();
    let a = Sample::exactly(
        &RefMatrix::<f64>::from_fn([50, 50], |i, j| if i + j == 49 { 9.0 } else { 0.1 }),
        &layout,
    );
    on_ranks(2, |comm| {
        let (mut linalg, stream) = (Linalg::new(&comm)?, Stream::new(&Gpu::open(0)?)?);
        let local = a.local(comm.rank());
        let (on_device, mut c) =
            (DeviceBuffer::from_slice(&local, &stream)?, DeviceBuffer::zeroed(local.len(), &stream)?);
        let matrix = Matrix::on_device(&layout, &on_device);
        let mixed = linalg.gemm(
            1.0,
            matrix,
            Matrix::new(&layout, &local),
            0.0,
            MatrixMut::on_device(&layout, &mut c),
        );
        assert!(mixed.unwrap_err().to_string().contains("different memories"));
        linalg.gemm(1.0, matrix, matrix, 0.0, MatrixMut::on_device(&layout, &mut c))?;
        let factors = linalg.factor(matrix)?;
        linalg.solve(&factors, MatrixMut::on_device(&layout, &mut c))?;
        a.check(comm.rank(), &c.to_vec(&stream)?, &a.whole, 500);
        Ok(())
    });
}
