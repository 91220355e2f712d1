//! How large a problem fits in memory.

use allfold_base::{ReduceOp, Result, ensure};
use allfold_coll::{Communicator, raw};
use allfold_linalg::{Grid, agree};

use crate::{Case, Input};

/// What a rank takes besides its system: code, packing buffers and communicators.
const OVERHEAD: u64 = 24 << 20;

/// Memory, and the ranks that share it.
#[derive(Clone, Debug)]
pub struct Room<'a> {
    /// The job, once it has started. Its other nodes have rooms too, and the methods are collective.
    pub(crate) comm: Option<&'a Communicator>,
    ranks: Vec<usize>,
    pub(crate) bytes: u64,
}

impl<'a> Room<'a> {
    /// This machine's memory, for ranks that have yet to start.
    pub fn of_machine(ranks: usize) -> Self {
        Self { comm: None, ranks: (0..ranks).collect(), bytes: allfold_host::usable_memory() }
    }

    /// The memory of this rank's node.
    pub fn of_node(comm: &'a Communicator) -> Self {
        Self { comm: Some(comm), ranks: raw::topology(comm).local_ranks().to_vec(), ..Self::of_machine(0) }
    }

    /// The ranks of the whole job.
    pub(crate) fn job_size(&self) -> usize {
        self.comm.map_or(self.ranks.len(), Communicator::size)
    }

    fn need(&self, case: &Case) -> u64 {
        let of_rank = |&rank: &usize| {
            let place = Grid::place(case.grid, case.column_major, rank);
            let [matrix, messages] = case.shape().bytes(case.grid, place, &case.tuning(), true, 384);
            matrix.saturating_add(messages).saturating_add(OVERHEAD)
        };
        self.ranks
            .iter()
            .filter(|&&rank| rank < case.grid[0] * case.grid[1])
            .map(of_rank)
            .fold(0, u64::saturating_add)
    }

    /// The most that any of the input's runs would need at order `n`.
    fn most_needed(&self, input: &Input, n: usize) -> u64 {
        let depth = input.depth.iter().copied().max().into_iter().collect();
        let hungriest = Input {
            nb: input.nb.clone(),
            depth,
            column_major: input.column_major,
            ..Input::new(n, 1, [1, 1])
        };
        input
            .grids
            .iter()
            .flat_map(|&grid| hungriest.cases(grid))
            .map(|case| self.need(&case))
            .max()
            .unwrap_or(0)
    }

    /// The largest N at which all the input's runs fit on every node.
    pub(crate) fn largest_order(&self, input: &Input) -> Result<usize> {
        let grow = |n: usize, bit: u32| {
            if self.most_needed(input, n | 1 << bit) <= self.bytes { n | 1 << bit } else { n }
        };
        let mut largest = [(0..31).rev().fold(0, grow) as u64];
        self.comm.map_or(Ok(()), |comm| comm.all_reduce_in_place(&mut largest, ReduceOp::Min))?;
        Ok(largest[0] as usize)
    }

    /// Refuses an input that does not fit.
    pub fn check(&self, input: &Input) -> Result<()> {
        let (n, largest) = (input.n.iter().copied().max().unwrap_or(0), self.largest_order(input)?);
        let (need, host) = (self.most_needed(input, n), allfold_host::hostname());
        let [needed, free] = [need, self.bytes].map(|bytes| bytes as f64 / f64::from(1 << 30));
        let verdict = || {
            ensure!(
                need <= self.bytes,
                InvalidArgument,
                "N = {n} needs {needed:.2} GiB of memory on {host}, which has {free:.2} GiB free; the largest N that fits is {largest}"
            );
            Ok(())
        };
        self.comm.map_or_else(verdict, |comm| agree(comm, verdict()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_an_order_that_fits() {
        let room = Room { bytes: 8 << 30, ..Room::of_machine(6) };
        let error = room.check(&Input::new(2_000_000_000, 256, [2, 3])).unwrap_err().to_string();
        let largest: usize = error.rsplit(' ').next().unwrap().parse().unwrap();
        assert!((30_000..32_768).contains(&largest), "{error}");
        assert!(room.check(&Input::new(largest, 256, [2, 3])).is_ok());
        assert!(room.check(&Input::new(largest + 20, 256, [2, 3])).is_err());
    }
}
