//! The same algorithms on a GPU: a simulated one everywhere, and a real one where there is one.

use allfold_gpu::{Context, DeviceBuffer, Gpu, Stream};
use allfold_testkit::gpu::Hardware;
use allfold_testkit::jobs::this_test;
use allfold_testkit::stdout_of;
use proptest::test_runner::{Config, TestRunner};

use super::emulation::emulated_products;
use super::*;
use crate::gpu::Streamer;
use crate::{
    Diag, GpuBackend, GpuLeaders, Grid, Method, Routine, Shape, Side, System, TriangularOptions, Tuning, Uplo,
};

/// Runs `test` in a process of its own that has `hardware`.
fn on(hardware: Hardware, test: fn(Hardware)) {
    const INSIDE: &str = "ALLFOLD_TEST_ON_GPU";
    if std::env::var_os(INSIDE).is_some() {
        test(hardware);
    } else if let Some(variables) = hardware.variables() {
        assert!(
            stdout_of(this_test().envs(variables).envs([(INSIDE, "1"), ("SIMULATED_GPUS", "2")]))
                .contains("1 passed")
        );
    }
}

macro_rules! cases {
    ($($case:ident)*) => {
        mod simulated { $(#[test] fn $case() { super::on(super::Hardware::Simulated, super::$case) })* }
        mod simulated_hip { $(#[test] fn $case() { super::on(super::Hardware::SimulatedHip, super::$case) })* }
        mod real { $(#[test] fn $case() { super::on(super::Hardware::Real, super::$case) })* }
    };
}

cases!(products streamed_products copies solutions blocked_routines leaders panels mixed_precision emulated_products device_buffers);

pub(super) fn context() -> Context {
    Gpu::open(0).unwrap().context()
}

pub(super) fn device() -> GpuBackend {
    GpuBackend::new(context(), cpu()).unwrap()
}

fn connected(comm: &Communicator) -> GpuBackend {
    GpuBackend::connected(comm, context(), cpu()).unwrap()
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
    sampled(20, super::blocked::cases(70, 3), |case| case.check::<Complex<f32>, _>(connected));
}

/// Host matrices, of ranks that share GPUs. The simulator has two.
fn leaders(_: Hardware) {
    type T = Complex<f64>;
    let n = 75;
    let random = RefMatrix::<T>::random([n, n], 5);
    let a = random.axpby(T::ONE, T::ONE, &random.op(Op::Adjoint));
    for (grid, uplo) in [([1, 1], Uplo::Upper), ([1, 2], Uplo::Lower), ([3, 2], Uplo::Upper)] {
        let layout = Layout::block_cyclic([n, n], [7, 4], grid).unwrap();
        let sample = Sample::exactly(&a, &layout);
        let found = on_ranks(grid[0] * grid[1], |comm| {
            let cpu = cpu();
            let (rank, mut session) = session(comm, &cpu)?;
            let mut leaders = GpuLeaders::new(session.comm())?.unwrap();
            let [mut input, mut on_cpu, mut on_gpu] = [(); 3].map(|()| sample.place(rank, &cpu));
            let input = sample.matrix(rank, &mut input);
            let options = TriangularOptions {
                side: Side::Right,
                uplo,
                op: Op::Adjoint,
                diag: Diag::Unit,
                alpha: -T::ONE,
            };
            for routine in [Routine::Trmm(options), Routine::Getrf, Routine::Potrf(uplo)] {
                let expected =
                    routine.run(&mut session, &cpu, &[input.view()], sample.matrix(rank, &mut on_cpu))?;
                let got = leaders.run(
                    (&session, &cpu),
                    routine,
                    &[input.view()],
                    &mut sample.matrix(rank, &mut on_gpu),
                )?;
                assert_eq!(got, Some(expected));
                // What a failed factorisation leaves depends on its blocks.
                if !matches!(routine, Routine::Potrf(_)) {
                    let pairs = cpu.read(on_gpu.view())?.into_iter().zip(cpu.read(on_cpu.view())?);
                    pairs.for_each(|(got, expected)| assert_near(got, expected, 1000 * n));
                }
            }
            let values =
                leaders.heevd((&session, &cpu), uplo, &input.view(), sample.matrix(rank, &mut on_gpu))?;
            Ok((values.unwrap(), cpu.read(on_gpu.view())?))
        });
        let (values, mut z) = (&found[0].0, RefMatrix::nan([n, n]));
        for (rank, (own_values, vectors)) in found.iter().enumerate() {
            assert!(own_values == values && values.is_sorted());
            layout.indices(rank).zip(vectors).for_each(|((row, col), &value)| z.data[row + col * n] = value);
        }
        let diagonal =
            RefMatrix::from_fn([n, n], |row, col| T::from(if row == col { values[row] } else { 0.0 }));
        z.times(&diagonal).times(&z.op(Op::Adjoint)).assert_near(&a, 10 * n);
    }
}

fn multiply<B: Backend>(backend: fn(&Communicator) -> B) {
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
    multiply(connected);
    multiply(|_| device());
}

fn streamed_products(_: Hardware) {
    multiply(|_| streaming());
}

fn copies(_: Hardware) {
    let strategy = ([0..90usize, 0..90], 0..3usize, 1..5usize, [recipe(), recipe()], 0..2u8);
    sampled(16, strategy, |(shape, op, ranks, recipes, beta)| {
        check_copy::<Complex<f32>, _>(connected, shape, OPS[op], ranks, recipes, beta.into());
    });
}

fn solutions(_: Hardware) {
    for ranks in 1..5 {
        sampled(1, ([200..400usize, 1..9], 0..3usize, [recipe(), recipe()]), |(shape, op, recipes)| {
            check_solve::<f64, _>(connected, shape, OPS[op], ranks, recipes);
            check_solve::<Complex<f32>, _>(connected, [shape[0] / 3, shape[1]], OPS[op], ranks, recipes);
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

/// L U is A but for the rounding of bf16, which shows that the products have used it.
fn mixed_precision(_: Hardware) {
    let (n, noise) = (150, RefMatrix::<f32>::random([150; 2], 1));
    let a = RefMatrix::from_fn([n; 2], |row, col| if row == col { 12.0 } else { noise.get(row, col) });
    for (shape, block) in [([1, 1], 56), ([2, 1], 37), ([2, 3], 24)] {
        let dimensions = Shape { n, block, augmented: false };
        let [rows, cols] = dimensions.axes(shape);
        let parts = on_ranks(shape[0] * shape[1], |comm| {
            let (device, grid) = (connected(&comm), Grid::new(&comm, shape, false)?.unwrap());
            let (mut system, [row, col]) = (System::new(&device, &grid, dimensions)?, grid.here());
            device.fill(system.transposed_mut(&grid), |local, values| {
                values
                    .iter_mut()
                    .zip(cols.indices(col))
                    .for_each(|(value, col)| *value = a.get(rows.global(row, local), col));
            })?;
            system.factor(
                &device,
                &grid,
                Tuning { method: Method::MixedPrecision, ..Tuning::default() },
                &mut |_| (),
            )?;
            let places = rows.indices(row).flat_map(|row| cols.indices(col).map(move |col| row + col * n));
            Ok(Vec::from_iter(places.zip(device.read(system.transposed_mut(&grid).view())?)))
        });
        let mut factors = RefMatrix::nan([n; 2]);
        parts.concat().into_iter().for_each(|(at, value)| factors.data[at] = value);
        let l =
            RefMatrix::from_fn(
                [n; 2],
                |row, col| if row > col { factors.get(row, col) } else { f32::from(row == col) },
            );
        let u = RefMatrix::from_fn([n; 2], |row, col| if row <= col { factors.get(row, col) } else { 0.0 });
        let errors = Vec::from_iter(
            l.times(&u).data.iter().zip(&a.data).map(|(got, expected)| (got - expected).abs()),
        );
        assert!(
            errors.iter().all(|&error| error < 3e-3) && errors.iter().any(|&error| error > 3e-5),
            "{shape:?}"
        );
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
