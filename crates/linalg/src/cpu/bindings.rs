//! The binding of a rank's threads to cores.

use std::hash::{DefaultHasher, Hash, Hasher};

use allfold_coll::{Communicator, agree, raw};
use allfold_core::Result;
use allfold_sys::{Core, requested_threads};

use super::pool::CoreBinding;

/// The bindings of this rank's threads. Ranks of one node that have the same CPU mask divide it. Collective.
pub fn core_bindings(comm: &Communicator) -> Result<Vec<CoreBinding>> {
    let mut hasher = DefaultHasher::new();
    (raw::topology(comm).node_of(comm.rank()), allfold_sys::allowed_cpus()).hash(&mut hasher);
    let mine = hasher.finish();
    let mut masks = vec![0; comm.size()];
    comm.all_gather(&[mine], &mut masks)?;
    let threads = agree(comm, requested_threads())?;
    let sharers = |masks: &[u64]| masks.iter().filter(|&&mask| mask == mine).count();
    Ok(assign(&allfold_sys::cores(), sharers(&masks[..comm.rank()]), sharers(&masks), threads))
}

/// Binds a thread to each core of share `index` out of `sharers`, or spreads `threads` threads over those
/// cores. If there are too few cores, the threads are left unbound.
pub(super) fn assign(
    cores: &[Core],
    index: usize,
    sharers: usize,
    threads: Option<usize>,
) -> Vec<CoreBinding> {
    let mine = &cores[index * cores.len() / sharers..][..cores.len() / sharers];
    let threads = threads.unwrap_or(mine.len().max(1));
    if threads > mine.len() {
        return vec![CoreBinding::default(); threads];
    }
    let binding = |core: &Core| CoreBinding { cpus: core.cpus.clone(), numa_node: core.numa_node };
    (0..threads).map(|thread| binding(&mine[thread * mine.len() / threads])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_share_a_mask_divide_it() {
        let cores: Vec<_> = (0..8).map(|i| Core { cpus: vec![i], package: 0, numa_node: i / 4 }).collect();
        let cpus =
            |bindings: Vec<CoreBinding>| bindings.into_iter().map(|binding| binding.cpus).collect::<Vec<_>>();
        assert_eq!(cpus(assign(&cores, 1, 2, None)), [[4], [5], [6], [7]]);
        assert_eq!(cpus(assign(&cores, 0, 1, Some(2))), [[0], [4]]);
        assert_eq!(assign(&cores, 8, 9, None), [CoreBinding::default()]);
        assert_eq!(assign(&cores, 0, 4, Some(3)), vec![CoreBinding::default(); 3]);
    }
}
