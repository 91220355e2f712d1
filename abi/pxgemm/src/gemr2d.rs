//! `p?gemr2d`: a copy between two grids, of which a process may be in both, one or neither.

use allfold_coll::agree;
use allfold_core::{Result, ensure, error};
use allfold_linalg::{Op, Scalar};

use crate::Address;
use crate::call::Call;
use crate::comm_cache::{CachedComm, Members};
use crate::descriptor::{ArgumentError, BadArgument, GridMapping, Matrix, Submatrix};
use crate::messages::stop;

impl Call<'_> {
    /// Copies between two grids that both lie within the grid of `context`. A process outside one of them
    /// knows nothing of that grid's matrix. Each end is the data, the descriptor and the start of a
    /// submatrix.
    ///
    /// # Safety
    /// The descriptors must describe the data correctly.
    pub(crate) unsafe fn redistribute<T: Scalar>(
        &self,
        [m, n]: [i64; 2],
        ends: [([Address; 2], [i64; 2]); 2],
        context: i64,
    ) {
        if m == 0 || n == 0 {
            return;
        }
        // SAFETY: each descriptor has the entries of its type.
        let matrices = ends.map(|([data, descriptor], start)| unsafe {
            Matrix::<T>::read(self.blacs, data, start, descriptor)
        });
        let Some(all) = self.blacs.grid(context) else {
            stop(
                self.routine,
                format_args!("this process is in no grid of context {context}, the last argument"),
            )
        };
        self.run(&all, |CachedComm { session, cpu, .. }| {
            let (comm, mut first_error) = (session.comm(), ArgumentError::default());
            let mine = [0, 1].map(|end| {
                let described = matrices[end].described.for_gemr2d();
                let Some(grid) = self.blacs.grid(described.context()) else { return [0; RECORD] };
                described.check(&mut first_error, &grid, ['A', 'B'][end], [(m, 1), (n, 2)], [6, 10][end]);
                let place = [grid.shape, grid.here].map(|pair| pair.map(|number| number as i64));
                [place.as_flattened(), &described.start, &described.entries]
                    .concat()
                    .try_into()
                    .expect("they fill a record")
            });
            let checked = match first_error.into_first() {
                Some(BadArgument { number, why }) => {
                    Err(error!(InvalidArgument, "argument {number} is bad: {why}"))
                }
                None => Ok(()),
            };
            agree(comm, checked)?;
            let mut records = vec![[[0; RECORD]; 2]; comm.size()];
            comm.all_gather(mine.as_flattened(), records.as_flattened_mut().as_flattened_mut())?;
            let [from, to] = [0, 1].map(|end| SubgridMatrix::new(&records, end, matrices[end], all.rank()));
            let (from, to, shape) = (from?, to?, [m as usize, n as usize]);
            // SAFETY: the descriptors were checked above and describe the data, which the caller does not
            // touch during the call.
            let (a, b) = unsafe { (from.matrix.input(shape, &from), to.matrix.output(shape, &to)) };
            session.copy(cpu, [T::ONE, T::ZERO], (&a, Op::None), b)
        });
    }
}

/// The length of what each process publishes about one matrix: its grid's shape, its coordinates, the start
/// and the descriptor. All zeros mean that it is not in the grid.
const RECORD: usize = 17;

/// A matrix whose grid is a subset of the ranks.
struct SubgridMatrix<T> {
    matrix: Matrix<T>,
    shape: [usize; 2],
    /// The ranks of the grid, in row-major order.
    ranks: Vec<usize>,
    rank: usize,
}

impl<T> SubgridMatrix<T> {
    fn new(records: &[[[i64; RECORD]; 2]], end: usize, own: Matrix<T>, rank: usize) -> Result<Self> {
        let mut members: Vec<usize> =
            (0..records.len()).filter(|&other| records[other][end][0] > 0).collect();
        members.sort_by_key(|&member| &records[member][end][2..4]);
        // A member uses its own descriptor. Any other process uses that of the first member.
        let source = members.iter().find(|&&member| member == rank).or(members.first());
        let known = records[*source.unwrap_or(&rank)][end];
        let (shape, name) = ([known[0] as usize, known[1] as usize], ['A', 'B'][end]);
        let whole = !members.is_empty() && members.len() == shape[0] * shape[1];
        ensure!(whole, InvalidArgument, "the grid of {name} does not lie within that of the last argument");
        let described =
            Submatrix { start: [known[4], known[5]], entries: known[6..].try_into().expect("the rest") };
        Ok(Self { matrix: Matrix { described, ..own }, shape, ranks: members, rank })
    }
}

impl<T> GridMapping for SubgridMatrix<T> {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn own_rank(&self) -> usize {
        self.rank
    }

    fn rank_at(&self, [row, col]: [usize; 2]) -> usize {
        self.ranks[row * self.shape[1] + col]
    }
}
