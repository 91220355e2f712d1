//! The distributed algorithms against textbook loops, with ranks as threads.

mod blocked;
mod emulation;
mod fake_device;
mod gpu;

use std::sync::Arc;

use allfold_coll::{Communicator, with_threads};
use allfold_core::{Complex, ErrorKind, Result};
use proptest::prelude::*;

use self::fake_device::{FakeDevice, Fault};
use crate::backend::Backend;
use crate::dense::Dense;
use crate::lu::Factors;
use crate::reference::{RefMatrix, assert_near};
use crate::view::{Op, ViewMut};
use crate::{
    Blas, Cpu, Cyclic, DistMatrix, Layout, Linalg, Matrix, MatrixMut, Plan, Problem, Scalar, Session,
};

const OPS: [Op; 3] = [Op::None, Op::Transpose, Op::Adjoint];

fn on_ranks<V: Send>(ranks: usize, body: impl Fn(Communicator) -> Result<V> + Sync) -> Vec<V> {
    with_threads(ranks, body).unwrap().into_iter().collect::<Result<_>>().unwrap()
}

fn cpu() -> Cpu {
    Cpu::alone(Blas::Builtin, 1).unwrap()
}

/// Numbers from which a layout and a margin around a submatrix are made.
type Recipe = [usize; 12];

fn recipe() -> impl Strategy<Value = Recipe> {
    prop::array::uniform12(0..1000usize)
}

/// A submatrix of a matrix that is spread over ranks.
struct Sample<T> {
    whole: RefMatrix<T>,
    layout: Layout,
    part: [std::ops::Range<usize>; 2],
}

impl<T: Scalar> Sample<T> {
    fn new(inner: &RefMatrix<T>, ranks: usize, r: Recipe) -> Self {
        let part =
            [(r[0] % 3 * 4, inner.rows), (r[1] % 3 * 5, inner.cols)].map(|(start, len)| start..start + len);
        let shape = [part[0].end + r[0] % 2, part[1].end + r[1] % 2];
        let layout = if r[2].is_multiple_of(3) {
            let cuts = [0, 1].map(|side| {
                let inner =
                    (0..r[3 + side] % 6).map(|cut| (r[5 + side] + cut * r[7 + side]) % (shape[side] + 1));
                let mut cuts: Vec<usize> = inner.chain([0, shape[side]]).collect();
                cuts.sort_unstable();
                cuts
            });
            Layout::blocks(&cuts[0], &cuts[1], |row, col| (row * r[9] + col * r[10] + r[11]) % ranks).unwrap()
        } else {
            let p = 1 + r[3] % ranks;
            let grid = [p, (ranks / p).saturating_sub(r[4] % 4 / 3).max(1)];
            let axes = [0, 1].map(|side| {
                // One axis in eight is replicated.
                let (nprocs, block) =
                    (if r[5 + side].is_multiple_of(8) { 1 } else { grid[side] }, 1 + r[7 + side] % 11);
                Cyclic {
                    len: shape[side],
                    first: 1 + r[9 + side] % 13,
                    block,
                    nprocs,
                    source: r[11] % nprocs,
                }
            });
            Layout::cyclic(axes, grid, |[row, col]| (row + col * p + r[11]) % ranks)
        };
        let mut sample = Self { whole: RefMatrix::random(shape, 9), layout, part };
        sample.whole = sample.around(inner);
        sample
    }

    fn exactly(whole: &RefMatrix<T>, layout: &Layout) -> Self {
        Self { whole: whole.clone(), layout: layout.clone(), part: [0..whole.rows, 0..whole.cols] }
    }

    /// The whole matrix with another submatrix.
    fn around(&self, inner: &RefMatrix<T>) -> RefMatrix<T> {
        let [rows, cols] = &self.part;
        RefMatrix::from_fn([self.whole.rows, self.whole.cols], |row, col| {
            if rows.contains(&row) && cols.contains(&col) {
                inner.get(row - rows.start, col - cols.start)
            } else {
                self.whole.get(row, col)
            }
        })
    }

    fn local(&self, rank: usize) -> Vec<T> {
        self.layout.indices(rank).map(|(row, col)| self.whole.get(row, col)).collect()
    }

    /// A rank's elements in the memory of `backend`.
    fn place(&self, rank: usize, backend: &impl Backend) -> Dense<T> {
        let local = self.local(rank);
        let mut placed = backend.allocate(local.len(), 1).unwrap();
        backend.fill(placed.view_mut(), |_, values| values.copy_from_slice(&local)).unwrap();
        placed
    }

    fn matrix<'a>(&self, rank: usize, local: &'a mut Dense<T>) -> DistMatrix<ViewMut<'a, T>> {
        DistMatrix::packed(self.layout.clone(), rank, &mut local.view_mut()).into_part(self.part.clone())
    }

    /// Checks a rank's elements of the submatrix, and that those around it are unchanged.
    fn check(&self, rank: usize, local: &[T], expected: &RefMatrix<T>, terms: usize) {
        let expected = self.around(expected);
        for ((row, col), &got) in self.layout.indices(rank).zip(local) {
            assert_near(got, expected.get(row, col), terms);
        }
    }
}

fn session(comm: Communicator, backend: &impl Backend) -> Result<(usize, Session)> {
    Ok((comm.rank(), Session::new(comm.split(Some(0), 0)?.unwrap(), backend)?))
}

struct Trial {
    shape: [usize; 3],
    ops: [Op; 2],
    ranks: usize,
    reads_c: bool,
    /// How far the memory limit lies from the least that will do, towards what is taken with none.
    room: Option<f64>,
}

impl Trial {
    /// Multiplies, checks the result and the traffic on every rank, and returns the plan.
    fn run<T: Scalar, B: Backend>(
        &self,
        backend: fn(&Communicator) -> B,
        sample: impl Fn(usize, &RefMatrix<T>) -> Sample<T>,
    ) -> Option<Arc<Plan>> {
        let ([m, n, k], [op_a, op_b]) = (self.shape, self.ops);
        let (a, b) =
            (RefMatrix::<T>::random(op_a.orient([m, k]), 1), RefMatrix::random(op_b.orient([k, n]), 2));
        let c = if self.reads_c { RefMatrix::random([m, n], 3) } else { RefMatrix::nan([m, n]) };
        let scalars = [T::from_f64(0.75, -0.5), if self.reads_c { T::from_f64(-1.5, 0.25) } else { T::ZERO }];
        let expected = a.op(op_a).times(&b.op(op_b)).axpby(scalars[0], scalars[1], &c);
        let samples = [sample(0, &a), sample(1, &b), sample(2, &c)];
        let mut plans = on_ranks(self.ranks, |comm| {
            let backend = backend(&comm);
            let (rank, mut session) = session(comm, &backend)?;
            let [mut a, mut b, mut local_c] = samples.each_ref().map(|sample| sample.place(rank, &backend));
            let (a, b) = (samples[0].matrix(rank, &mut a), samples[1].matrix(rank, &mut b));
            let c = samples[2].matrix(rank, &mut local_c);
            let mut limit = None;
            if let Some(room) = self.room.filter(|_| !self.shape.contains(&0)) {
                let problem = session.problem::<T, _>(&backend, self.shape, self.ops);
                let plan =
                    |limit| Plan::new(Problem { limit, ..problem }, Some([&a.layout, &b.layout, &c.layout]));
                let refusal = plan(Some(0)).err().unwrap().to_string();
                let least: f64 =
                    refusal.split(" bytes").next().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
                limit = Some((least + room * (plan(None)?.buffer_bytes() as f64 - least).max(0.0)) as u64);
                session.set_limit(limit);
            }
            let report = session.gemm(&backend, scalars, [(&a.view(), op_a), (&b.view(), op_b)], c)?;
            samples[2].check(rank, &backend.read(local_c.view())?, &expected, k);
            assert_eq!(
                report.words_received,
                report.plan.as_ref().map_or(0, |plan| plan.words_received(rank))
            );
            assert!(report.plan.iter().zip(limit).all(|(plan, limit)| plan.buffer_bytes() <= limit));
            Ok(report.plan)
        });
        plans.swap_remove(0)
    }
}

fn check_copy<T: Scalar, B: Backend>(
    backend: fn(&Communicator) -> B,
    shape: [usize; 2],
    op: Op,
    ranks: usize,
    recipes: [Recipe; 2],
    beta: f64,
) {
    let from = RefMatrix::<T>::random(op.orient(shape), 1);
    let to = if beta == 0.0 { RefMatrix::nan(shape) } else { RefMatrix::random(shape, 2) };
    let scalars = [T::from_f64(1.0, beta), T::from_f64(beta, 0.0)];
    let expected = from.op(op).axpby(scalars[0], scalars[1], &to);
    let (from, to) = (Sample::new(&from, ranks, recipes[0]), Sample::new(&to, ranks, recipes[1]));
    on_ranks(ranks, |comm| {
        let backend = backend(&comm);
        let (rank, mut session) = session(comm, &backend)?;
        let (mut source, mut target) = (from.place(rank, &backend), to.place(rank, &backend));
        session.copy(
            &backend,
            scalars,
            (&from.matrix(rank, &mut source).view(), op),
            to.matrix(rank, &mut target),
        )?;
        to.check(rank, &backend.read(target.view())?, &expected, 1);
        Ok(())
    });
}

fn check_solve<T: Scalar, B: Backend>(
    backend: fn(&Communicator) -> B,
    [n, count]: [usize; 2],
    op: Op,
    ranks: usize,
    recipes: [Recipe; 2],
) {
    // Well conditioned, but with its large elements off the diagonal.
    let mut a = RefMatrix::<T>::random([n, n], 1).axpby(
        T::from_f64(1.0 / (n as f64).sqrt().max(1.0), 0.0),
        T::ZERO,
        &RefMatrix::nan([0, 0]),
    );
    for col in 0..n {
        a.data[(n + n / 3 - col) % n + col * n] = T::from_f64(2.0, 1.0);
    }
    let x = RefMatrix::random([n, count], 2);
    let (b, a) = (Sample::new(&a.op(op).times(&x), ranks, recipes[1]), Sample::new(&a, ranks, recipes[0]));
    on_ranks(ranks, |comm| {
        let backend = backend(&comm);
        let (rank, mut session) = session(comm, &backend)?;
        let (mut matrix, mut rhs) = (a.place(rank, &backend), b.place(rank, &backend));
        let factors = Factors::new(&mut session, &backend, (&a.matrix(rank, &mut matrix).view(), op))?;
        factors.solve(&mut session, &backend, b.matrix(rank, &mut rhs))?;
        b.check(rank, &backend.read(rhs.view())?, &x, n);
        Ok(())
    });
}

fn fake_device() -> FakeDevice {
    FakeDevice(cpu(), Fault::None.into())
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(300))]

    #[test]
    fn products_match_in_any_layouts(
        shape in [0..130usize, 0..130, 0..130], ops in [0..3usize, 0..3], ranks in 1..10usize, reads_c: bool,
        recipes in [recipe(), recipe(), recipe()], room in prop::option::of(0.0..0.5), kind in 0..4,
    ) {
        let trial = Trial { shape, ops: ops.map(|op| OPS[op]), ranks, reads_c, room };
        match kind {
            0 => trial.run::<f32, _>(|_| cpu(), |x, reference| Sample::new(reference, ranks, recipes[x])),
            1 => trial.run::<f64, _>(|_| cpu(), |x, reference| Sample::new(reference, ranks, recipes[x])),
            2 => trial.run::<Complex<f32>, _>(|_| fake_device(), |x, reference| Sample::new(reference, ranks, recipes[x])),
            _ => trial.run::<Complex<f64>, _>(|_| cpu(), |x, reference| Sample::new(reference, ranks, recipes[x])),
        };
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn copies_match_between_any_layouts(
        shape in prop_oneof![9 => [0..60usize, 0..60], 1 => [500..900usize, 500..900]], op in 0..3usize,
        ranks in 1..10usize, recipes in [recipe(), recipe()], beta in 0..2u8, host: bool,
    ) {
        if host {
            check_copy::<Complex<f64>, _>(|_| cpu(), shape, OPS[op], ranks, recipes, beta.into())
        } else {
            check_copy::<f32, _>(|_| fake_device(), shape, OPS[op], ranks, recipes, beta.into())
        }
    }

    #[test]
    fn solutions_match_in_any_layouts(
        shape in [0..300usize, 0..40], op in 0..3usize, ranks in 1..10usize, recipes in [recipe(), recipe()], host: bool,
    ) {
        if host {
            check_solve::<Complex<f64>, _>(|_| cpu(), shape, OPS[op], ranks, recipes)
        } else {
            check_solve::<f32, _>(|_| fake_device(), [shape[0] / 3, shape[1]], OPS[op], ranks, recipes)
        }
    }
}

#[test]
fn many_right_hand_sides_go_in_batches() {
    check_solve::<f64, _>(|_| cpu(), [150, 1100], Op::None, 4, [[1; 12], [3; 12]]);
}

/// Runs in the planner's own layouts.
fn in_own_layouts(shape: [usize; 3], ranks: usize, room: Option<f64>) -> Arc<Plan> {
    let problem = Problem { networked: false, ..Problem::new(shape, ranks) };
    let layouts = Plan::new(problem, None).unwrap().layouts();
    let trial = Trial { shape, ops: [Op::None; 2], ranks, reads_c: true, room };
    trial.run::<f64, _>(|_| cpu(), |x, reference| Sample::exactly(reference, &layouts[x])).unwrap()
}

#[test]
fn large_groups_split_every_dimension_and_step_under_a_limit() {
    for (ranks, n, grid) in [(8, 500, [2, 2, 2]), (12, 600, [2, 2, 3]), (65, 900, [4, 4, 4])] {
        let free = in_own_layouts([n; 3], ranks, None);
        let mut sorted = free.grid();
        sorted.sort_unstable();
        assert_eq!(sorted, grid);
        let count = |plan: &Plan| plan.steps().iter().product::<usize>();
        // The tightest limits may be met better by another grid.
        let cramped = [0.3, 0.8].map(|room| in_own_layouts([n; 3], ranks, Some(room)));
        assert!(cramped.iter().all(|plan| count(plan) > count(&free)));
        assert_eq!(cramped[1].grid(), free.grid());
    }
}

#[test]
fn the_shape_of_cp2k_splits_only_k() {
    for ranks in [8, 12, 65] {
        let (m, k) = (68, 2 * 106 * ranks);
        let tall = Layout::block_cyclic([k, m], [106, 34], [ranks, 1]).unwrap();
        let layouts = [&tall, &tall, &Layout::block_cyclic([m, m], [34, 34], [ranks, 1]).unwrap()];
        let trial =
            Trial { shape: [m, m, k], ops: [Op::Transpose, Op::None], ranks, reads_c: false, room: None };
        let plan =
            trial.run::<f64, _>(|_| cpu(), |x, reference| Sample::exactly(reference, layouts[x])).unwrap();
        assert_eq!(plan.grid(), [1, 1, ranks]);
    }
}

#[test]
fn one_ranks_mistake_is_every_ranks_error() {
    let layout = Layout::block_cyclic([40, 40], [4, 4], [1, 3]).unwrap();
    let other = Layout::block_cyclic([40, 40], [5, 4], [1, 3]).unwrap();
    on_ranks(3, |comm| {
        let (mut linalg, rank) = (Linalg::new(&comm)?, comm.rank());
        let (ones, mut c) = (vec![1.0; layout.local_len(rank)], vec![f64::NAN; layout.local_len(rank)]);
        let a = Matrix::new(&layout, &ones);
        let mut times = |linalg: &mut Linalg, b| linalg.gemm(1.0, a, b, 0.0, MatrixMut::new(&layout, &mut c));

        let error = times(&mut linalg, Matrix::new(&layout, &ones[rank / 2..])).unwrap_err();
        let text = error.to_string();
        assert!(text.starts_with("rank 2 on ") && text.contains(": a matrix has 479 elements"), "{error}");
        let error =
            times(&mut linalg, Matrix::new(if rank == 1 { &other } else { &layout }, &ones)).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Mismatch, Some(1)));
        linalg.set_memory_limit(Some(100));
        assert_eq!(times(&mut linalg, a).unwrap_err().kind(), ErrorKind::OutOfMemory);
        linalg.set_memory_limit(None);
        let error = linalg.factor(a).err().unwrap();
        assert_eq!(error.to_string(), "the matrix is singular: column 1 has no pivot");

        times(&mut linalg, a.transposed())?;
        assert!(c.iter().all(|&value| value == 40.0));
        Ok(())
    });
}

#[test]
fn a_back_end_that_fails_in_a_solve_ends_it_on_every_rank() {
    let a = Sample::new(&RefMatrix::<f64>::random([60, 60], 1), 4, [1; 12]);
    let b = Sample::new(&RefMatrix::random([60, 3], 2), 4, [1; 12]);
    let all_know = std::sync::Barrier::new(4);
    let errors = on_ranks(4, |comm| {
        let backend = fake_device();
        let (rank, mut session) = session(comm, &backend)?;
        let (mut matrix, mut rhs) = (a.place(rank, &backend), b.place(rank, &backend));
        let factors = Factors::new(&mut session, &backend, (&a.matrix(rank, &mut matrix).view(), Op::None))?;
        backend.1.set(if rank == 3 { Fault::Coming } else { Fault::None });
        let outcome = factors.solve(&mut session, &backend, b.matrix(rank, &mut rhs));
        // The failed rank keeps its factors, so the others cannot learn of it from their end.
        all_know.wait();
        Ok(outcome.unwrap_err().to_string())
    });
    assert!(errors.iter().all(|error| error.contains("the device has failed")), "{errors:?}");
}

#[test]
fn the_public_calls_take_the_planners_layouts_and_adjoints() {
    let [m, n, k] = [150, 110, 130];
    let (a, b) = (RefMatrix::<Complex<f64>>::random([k, m], 1), RefMatrix::random([k, n], 2));
    let expected = a.op(Op::Adjoint).times(&b).op(Op::Adjoint);
    let cyclic = Layout::block_cyclic([n, m], [7, 5], [2, 2]).unwrap();
    on_ranks(4, |comm| {
        let (mut linalg, rank) = (Linalg::new(&comm)?, comm.rank());
        let [of_a, of_b, of_c] = linalg.product_layouts::<Complex<f64>>(m, n, k)?;
        let of_a = of_a.transposed();
        let (a, b) = (Sample::exactly(&a, &of_a).local(rank), Sample::exactly(&b, &of_b).local(rank));
        let [mut c, mut moved] = [&of_c, &cyclic].map(|layout| vec![Complex::ZERO; layout.local_len(rank)]);
        let (a, b) = (Matrix::new(&of_a, &a).adjoint(), Matrix::new(&of_b, &b));
        linalg.gemm(Complex::ONE, a, b, Complex::ZERO, MatrixMut::new(&of_c, &mut c))?;
        linalg.redistribute(Matrix::new(&of_c, &c).adjoint(), MatrixMut::new(&cyclic, &mut moved))?;
        Sample::exactly(&expected, &cyclic).check(rank, &moved, &expected, k);
        Ok(())
    });
}

#[test]
fn transposes_and_adjoints_compose_in_every_call() {
    type C64 = Complex<f64>;
    let n = 23;
    let (stored, other) = (RefMatrix::<C64>::random([n, n], 1), RefMatrix::<C64>::random([n, n], 2));
    let layout = Layout::block_cyclic([n, n], [4, 3], [2, 2]).unwrap();
    on_ranks(4, |comm| {
        let (mut linalg, rank) = (Linalg::new(&comm)?, comm.rank());
        let local = |whole: &RefMatrix<C64>| Sample::exactly(whole, &layout).local(rank);
        let check = |got: &[C64], whole: &RefMatrix<C64>, terms| {
            Sample::exactly(whole, &layout).check(rank, got, whole, terms)
        };
        let (own, others) = (local(&stored), local(&other));
        for letters in ["TT", "TC", "CT", "CC", "TTT", "CTC", "CTT"] {
            let (mut a, mut expected) = (Matrix::new(&layout, &own), stored.clone());
            for op in letters.bytes().filter_map(Op::from_letter) {
                a = if op == Op::Adjoint { a.adjoint() } else { a.transposed() };
                expected = expected.op(op);
            }
            let mut got = vec![C64::ZERO; own.len()];
            linalg.redistribute(a, MatrixMut::new(&layout, &mut got))?;
            assert_eq!(got, local(&expected), "{letters}");
            linalg.gemm(C64::ONE, a, a, C64::ZERO, MatrixMut::new(&layout, &mut got))?;
            check(&got, &expected.times(&expected), n);
            let b = Matrix::new(&layout, &others);
            linalg.gemm(C64::ONE, a, b, C64::ZERO, MatrixMut::new(&layout, &mut got))?;
            check(&got, &expected.times(&other), n);
            let lu = linalg.factor(a)?;
            linalg.solve(&lu, MatrixMut::new(&layout, &mut got))?;
            check(&got, &other, n * n * n);
        }
        Ok(())
    });
}
