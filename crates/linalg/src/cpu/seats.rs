//! Which cores a rank's threads get.

use std::hash::{DefaultHasher, Hash, Hasher};

use allfold_base::{Result, read_variable};
use allfold_coll::{Communicator, raw};
use allfold_host::Core;

use super::team::Seat;

/// More threads than any machine has cores.
const MOST_THREADS: usize = 4096;

/// The first number in `OMP_NUM_THREADS`.
pub(crate) fn requested_threads() -> Result<Option<usize>> {
    let first = |list: &str| {
        list.split(',').next()?.trim().parse().ok().filter(|threads| (1..=MOST_THREADS).contains(threads))
    };
    read_variable("OMP_NUM_THREADS", &format!("a whole number from 1 to {MOST_THREADS}"), first)
}

/// This rank's seats. Ranks of one node that have the same CPU mask divide it. Collective.
pub(super) fn of_rank(comm: &Communicator) -> Result<Vec<Seat>> {
    let mut hasher = DefaultHasher::new();
    (raw::topology(comm).node_of(comm.rank()), allfold_host::allowed_cpus()).hash(&mut hasher);
    let mine = hasher.finish();
    let mut masks = vec![0; comm.size()];
    comm.all_gather(&[mine], &mut masks)?;
    let threads = crate::agree(comm, requested_threads())?;
    let sharers = |masks: &[u64]| masks.iter().filter(|&&mask| mask == mine).count();
    Ok(deal(&allfold_host::cores(), sharers(&masks[..comm.rank()]), sharers(&masks), threads))
}

/// One seat on each of a rank's cores, or `threads` seats spread over them. Where there are too few
/// cores, threads are left for the kernel to place.
pub(super) fn deal(cores: &[Core], index: usize, sharers: usize, threads: Option<usize>) -> Vec<Seat> {
    let mine = &cores[index * cores.len() / sharers..][..cores.len() / sharers];
    let threads = threads.unwrap_or(mine.len().max(1));
    if threads > mine.len() {
        return vec![Seat::default(); threads];
    }
    let seat = |core: &Core| Seat { cpus: core.cpus.clone(), numa_node: core.numa_node };
    (0..threads).map(|thread| seat(&mine[thread * mine.len() / threads])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_share_a_mask_divide_it() {
        let cores: Vec<_> = (0..8).map(|i| Core { cpus: vec![i], package: 0, numa_node: i / 4 }).collect();
        let cpus = |seats: Vec<Seat>| seats.into_iter().map(|seat| seat.cpus).collect::<Vec<_>>();
        assert_eq!(cpus(deal(&cores, 1, 2, None)), [[4], [5], [6], [7]]);
        assert_eq!(cpus(deal(&cores, 0, 1, Some(2))), [[0], [4]]);
        assert_eq!(deal(&cores, 8, 9, None), [Seat::default()]);
        assert_eq!(deal(&cores, 0, 4, Some(3)), vec![Seat::default(); 3]);
    }
}
