//! How large a problem fits in memory.

use allfold_base::{ReduceOp, Result, ensure, error};
use allfold_coll::{Communicator, raw};
use allfold_linalg::{Equipment, Grid, agree};

use crate::{Budget, Case, Input};

/// What a rank takes besides its system: of the host's memory for code, packing buffers and
/// communicators, and of a GPU's for the libraries' kernels and buffers.
const OVERHEAD: [u64; 2] = [24 << 20, 256 << 20];
/// The most ranks that one machine is asked to start.
const MOST_RANKS: usize = 1 << 14;

/// Memory, and the ranks that share it.
#[derive(Clone)]
pub struct Room<'a> {
    /// The job, once it has started. Its other nodes have rooms too, and the methods are collective.
    pub(crate) comm: Option<&'a Communicator>,
    pub(crate) equipment: &'a Equipment,
    size: usize,
    /// Of the node, and of this rank's GPU if it has one.
    bytes: [u64; 2],
}

impl<'a> Room<'a> {
    /// This machine's memory, for ranks that have yet to start.
    pub fn of_machine(ranks: usize, equipment: &'a Equipment) -> Result<Self> {
        let bytes = [allfold_host::usable_memory(), equipment.gpu_bytes()?.unwrap_or(0)];
        Ok(Self { comm: None, equipment, size: ranks, bytes })
    }

    /// The memory of this rank's node. Collective.
    pub fn of_node(comm: &'a Communicator, equipment: &'a Equipment) -> Result<Self> {
        Ok(Self { comm: Some(comm), ..agree(comm, Self::of_machine(comm.size(), equipment))? })
    }

    /// The ranks of the whole job.
    pub(crate) fn job_size(&self) -> usize {
        self.size
    }

    /// With no more than `budget` of the memory that holds the matrix.
    pub(crate) fn within(&self, budget: Budget) -> Self {
        let mut room = self.clone();
        let bytes = &mut room.bytes[usize::from(self.equipment.has_gpu())];
        *bytes = match budget {
            Budget::Share(share) => (*bytes as f64 * share) as u64,
            Budget::Bytes(bytes) => bytes,
        };
        room
    }

    /// The bytes of the node, and at most of one GPU.
    fn need(&self, case: &Case) -> [u64; 2] {
        let (gpu, used) = (self.equipment.has_gpu(), case.grid[0] * case.grid[1]);
        let ranks: Vec<usize> = match self.comm {
            Some(comm) => {
                raw::topology(comm).local_ranks().iter().copied().filter(|&rank| rank < used).collect()
            }
            None => (0..used.min(MOST_RANKS)).collect(),
        };
        let sharers = self.equipment.sharers().min(ranks.len()) as u64;
        ranks.into_iter().fold([0u64; 2], |[node, card], rank| {
            let place = Grid::place(case.grid, case.column_major, rank);
            let [matrix, messages] = case.shape().bytes(case.grid, place, &case.tuning(), !gpu);
            let node = node.saturating_add(messages).saturating_add(OVERHEAD[0]);
            match gpu {
                true => [node, card.max(matrix.saturating_add(OVERHEAD[1]).saturating_mul(sharers))],
                false => [node.saturating_add(matrix), 0],
            }
        })
    }

    /// The memory in which one of the input's runs would not fit at order `n`, and what it would need.
    fn shortage(&self, input: &Input, n: usize) -> Option<(usize, u64)> {
        let depth = input.depth.iter().copied().max().into_iter().collect();
        let hungriest = Input {
            nb: input.nb.clone(),
            depth,
            column_major: input.column_major,
            ..Input::new(n, 1, [1, 1])
        };
        let needs = input
            .grids
            .iter()
            .flat_map(|&grid| hungriest.cases(grid))
            .flat_map(|case| self.need(&case).into_iter().enumerate());
        needs.filter(|&(memory, need)| need > self.bytes[memory]).max()
    }

    /// The largest N at which all the input's runs fit on every node.
    pub(crate) fn largest_order(&self, input: &Input) -> Result<usize> {
        let grow =
            |n: usize, bit: u32| if self.shortage(input, n | 1 << bit).is_none() { n | 1 << bit } else { n };
        let mut largest = [(0..31).rev().fold(0, grow) as u64];
        self.comm.map_or(Ok(()), |comm| comm.all_reduce_in_place(&mut largest, ReduceOp::Min))?;
        Ok(largest[0] as usize)
    }

    /// Refuses an input that does not fit.
    pub(crate) fn check(&self, input: &Input) -> Result<()> {
        let (size, host) = (self.size, allfold_host::hostname());
        ensure!(
            self.comm.is_some() || size <= MOST_RANKS,
            InvalidArgument,
            "{size} ranks are too many for one machine: use srun or mpirun"
        );
        let (n, largest) = (input.n.iter().copied().max().unwrap_or(0), self.largest_order(input)?);
        let verdict = self.shortage(input, n).map_or(Ok(()), |(memory, need)| {
            let [needed, free] = [need, self.bytes[memory]].map(|bytes| bytes as f64 / f64::from(1 << 30));
            let place = ["", "a GPU of "][memory];
            let cure = match largest {
                0 => "no N fits with so many ranks".into(),
                _ => format!("the largest N that fits is {largest}"),
            };
            let need = format!("N = {n} needs {needed:.2} GiB of memory on {place}{host}");
            Err(error!(InvalidArgument, "{need}, which has {free:.2} GiB free; {cure}"))
        });
        self.comm.map_or(verdict.clone(), |comm| agree(comm, verdict))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_an_order_that_fits() {
        let equipment = Equipment::default();
        let room = Room::of_machine(6, &equipment).unwrap().within(Budget::Bytes(8 << 30));
        let error = room.check(&Input::new(2_000_000_000, 256, [2, 3])).unwrap_err().to_string();
        let largest: usize = error.rsplit(' ').next().unwrap().parse().unwrap();
        assert!((30_000..32_768).contains(&largest), "{error}");
        assert!(room.check(&Input::new(largest, 256, [2, 3])).is_ok());
        assert!(room.check(&Input::new(largest + 20, 256, [2, 3])).is_err());
    }
}
