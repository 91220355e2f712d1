//! `p?gemm`, `p?tran` and `p?gemr2d`, once their arguments have been read.

use allfold_base::{Result, ensure, error};
use allfold_linalg::{Backend, Op, Scalar, agree};

use crate::Address;
use crate::application::stop;
use crate::blacs::{Blacs, Grid, refuse};
use crate::descriptor::{Described, Matrix, Verdict};
use crate::settings::Settings;
use crate::team::{self, Members, Team};

/// One call of one routine.
pub(crate) struct Call<'a> {
    /// In capitals, as PBLAS reports it.
    pub routine: &'a str,
    pub blacs: &'static Blacs,
    /// Makes the same call of ScaLAPACK's routine, and tells whether the program has that.
    pub original: &'a dyn Fn() -> bool,
}

impl Call<'_> {
    /// The grid of the matrix whose descriptor is argument number `argument`, unless `check` finds fault.
    fn admit(
        &self,
        first: &Described,
        argument: i64,
        check: impl FnOnce(&mut Verdict, &Grid),
    ) -> Option<Grid> {
        let (context, mut verdict) = (first.context(), Verdict::default());
        let grid = self.blacs.grid(context).inspect(|grid| check(&mut verdict, grid));
        verdict.require(grid.is_some(), 100 * argument + 2, || {
            format!("this process is in no grid of context {context}")
        });
        let Some((position, why)) = verdict.fault() else { return grid };
        refuse(context, self.routine, position, &why);
        None
    }

    fn run(&self, grid: &Grid, work: impl FnOnce(&mut Team) -> Result<()>) {
        if let Err(cause) = team::with(grid, self.routine, work) {
            team::hand_over(grid, self.routine, &cause, self.original);
        }
    }

    /// # Safety
    /// The descriptors are true of the data.
    pub(crate) unsafe fn gemm<T: Scalar>(
        &self,
        letters: [u8; 2],
        [m, n, k]: [i64; 3],
        scalars: [T; 2],
        [a, b, c]: [Matrix<T>; 3],
    ) {
        if (m.min(n).min(k) as u64) < Settings::get(self.routine).threshold && (self.original)() {
            return;
        }
        let ops = letters.map(Op::from_letter);
        let [op_a, op_b] = ops.map(|op| op.unwrap_or(Op::Transpose));
        let Some(grid) = self.admit(&a.described, 10, |verdict, grid| {
            for (number, name) in [(1, 'A'), (2, 'B')] {
                let why = || {
                    format!("TRANS{name} is '{}', but must be N, T or C", letters[number - 1].escape_ascii())
                };
                verdict.require(ops[number - 1].is_some(), 100 * number as i64, why);
            }
            a.described.check(verdict, grid, 'A', op_a.orient([(m, 3), (k, 5)]), 10);
            b.described.check(verdict, grid, 'B', op_b.orient([(k, 5), (n, 4)]), 14);
            c.described.check(verdict, grid, 'C', [(m, 3), (n, 4)], 19);
        }) else {
            return;
        };
        let shape @ [m, n, k] = [m, n, k].map(|size| size as usize);
        if m == 0 || n == 0 || (scalars[1] == T::ONE && (k == 0 || scalars[0] == T::ZERO)) {
            return;
        }
        let rank_at = |place| grid.rank_at(place);
        let placing = ((grid.shape, &rank_at as _), grid.rank());
        self.run(&grid, |team| {
            // SAFETY: the caller's promise, and the checks above.
            let (a, b, c) = unsafe { (a.input(op_a.orient([m, k]), placing), b.input(op_b.orient([k, n]), placing), c.output([m, n], placing)) };
            let Team { session, cpu } = team;
            cpu.prepare(session.comm(), Some(shape))?;
            let report = session.gemm(cpu, scalars, [(&a, op_a), (&b, op_b)], c)?;
            if let Some(plan) = report.plan.filter(|_| grid.rank() == 0) {
                let (routine, parts, steps) = (self.routine, plan.grid(), plan.steps());
                let stays = || plan.follows().map(|matrix| format!(", where {matrix} lies")).unwrap_or_default();
                tracing::debug!(target: "allfold", "{routine} of {shape:?} in {parts:?} parts and {steps:?} steps{}, by {}", stays(), cpu.name());
            }
            Ok(())
        });
    }

    /// C = alpha op(A) + beta C, where C is m x n.
    ///
    /// # Safety
    /// The descriptors are true of the data.
    pub(crate) unsafe fn transpose<T: Scalar>(
        &self,
        op: Op,
        [m, n]: [i64; 2],
        scalars: [T; 2],
        [a, c]: [Matrix<T>; 2],
    ) {
        let grid = self.admit(&a.described, 7, |verdict, grid| {
            a.described.check(verdict, grid, 'A', [(n, 2), (m, 1)], 7);
            c.described.check(verdict, grid, 'C', [(m, 1), (n, 2)], 12);
        });
        let Some(grid) = grid.filter(|_| m > 0 && n > 0 && scalars != [T::ZERO, T::ONE]) else { return };
        let ([m, n], rank_at) = ([m as usize, n as usize], |place| grid.rank_at(place));
        let placing = ((grid.shape, &rank_at as _), grid.rank());
        // SAFETY: the caller's promise, and the checks above.
        self.run(&grid, |team| unsafe {
            team.session.copy(&team.cpu, scalars, (&a.input([n, m], placing), op), c.output([m, n], placing))
        });
    }

    /// Copies between two grids that both lie within that of `context`. A process outside one of them
    /// knows nothing of its matrix. Each end is the data, the descriptor and the start of a submatrix.
    ///
    /// # Safety
    /// The descriptors are true of the data.
    pub(crate) unsafe fn redistribute<T: Scalar>(
        &self,
        [m, n]: [i64; 2],
        ends: [([Address; 2], [i64; 2]); 2],
        context: i64,
    ) {
        if m == 0 || n == 0 {
            return;
        }
        // SAFETY: the caller's promise.
        let matrices = ends.map(|([data, descriptor], start)| unsafe {
            Matrix::<T>::read(self.blacs, data, start, descriptor)
        });
        let Some(all) = self.blacs.grid(context) else {
            stop(
                self.routine,
                format_args!("this process is in no grid of context {context}, the last argument"),
            )
        };
        self.run(&all, |Team { session, cpu }| {
            let (comm, mut verdict) = (session.comm(), Verdict::default());
            let mine = [0, 1].map(|end| {
                let described = matrices[end].described.of_any_type();
                let Some(grid) = self.blacs.grid(described.context()) else { return [0; RECORD] };
                described.check(&mut verdict, &grid, ['A', 'B'][end], [(m, 1), (n, 2)], [6, 10][end]);
                let place = [grid.shape, grid.here].map(|pair| pair.map(|number| number as i64));
                [place.as_flattened(), &described.start, &described.entries]
                    .concat()
                    .try_into()
                    .expect("they fill a record")
            });
            let refusal = |(position, why)| error!(InvalidArgument, "argument {position} is bad: {why}");
            agree(comm, verdict.fault().map(refusal).map_or(Ok(()), Err))?;
            let mut records = vec![[[0; RECORD]; 2]; comm.size()];
            comm.all_gather(mine.as_flattened(), records.as_flattened_mut().as_flattened_mut())?;
            let [from, to] = [0, 1].map(|end| Located::new(&records, end, matrices[end], all.rank()));
            let (from, to, shape) = (from?, to?, [m as usize, n as usize]);
            // SAFETY: the caller's promise, and the checks above.
            let (a, b) = unsafe {
                let a = from.matrix.input(shape, ((from.shape, &|place| from.rank_at(place)), all.rank()));
                (a, to.matrix.output(shape, ((to.shape, &|place| to.rank_at(place)), all.rank())))
            };
            session.copy(cpu, [T::ONE, T::ZERO], (&a, Op::None), b)
        });
    }
}

/// What a process tells of one matrix: its grid's shape, its place there, the start and the descriptor.
/// All zeros mean that it is not in the grid.
const RECORD: usize = 17;

/// A matrix whose grid is some of the ranks.
struct Located<T> {
    matrix: Matrix<T>,
    shape: [usize; 2],
    /// Along its rows.
    ranks: Vec<usize>,
}

impl<T> Located<T> {
    fn new(records: &[[[i64; RECORD]; 2]], end: usize, own: Matrix<T>, rank: usize) -> Result<Self> {
        let mut members: Vec<usize> =
            (0..records.len()).filter(|&other| records[other][end][0] > 0).collect();
        members.sort_by_key(|&member| &records[member][end][2..4]);
        let known = records[members
            .iter()
            .find(|&&member| member == rank)
            .or(members.first())
            .map_or(rank, |&member| member)][end];
        let (shape, name) = ([known[0] as usize, known[1] as usize], ['A', 'B'][end]);
        let whole = !members.is_empty() && members.len() == shape[0] * shape[1];
        ensure!(whole, InvalidArgument, "the grid of {name} does not lie within that of the last argument");
        let described =
            Described { start: [known[4], known[5]], entries: known[6..].try_into().expect("the rest") };
        Ok(Self { matrix: Matrix { described, ..own }, shape, ranks: members })
    }

    fn rank_at(&self, [row, col]: [usize; 2]) -> usize {
        self.ranks[row * self.shape[1] + col]
    }
}
