//! CPUs and cores, as far as this thread may use them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use allfold_core::{Context, Result, env};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::read_text;

/// One physical core.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Core {
    /// Its hardware threads that this thread may use.
    pub cpus: Vec<usize>,
    /// The socket that it is on.
    pub package: usize,
    /// The memory that is nearest.
    pub numa_node: usize,
}

/// This machine's name, as the kernel has it.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The processor's model, and those of its features that allfold's loops use.
pub fn processor() -> (String, Vec<&'static str>) {
    let text = read_text("/proc/cpuinfo").unwrap_or_default();
    let field = |names: &[&str]| {
        let mut fields = text.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(name, _)| names.contains(&name.trim())).map(|(_, value)| value.trim())
    };
    let flags = field(&["flags", "Features"]).unwrap_or_default();
    let used = ["avx2", "fma", "f16c", "avx512f", "erms", "asimd"].into_iter();
    let model = field(&["model name"]).unwrap_or(std::env::consts::ARCH);
    (model.to_owned(), used.filter(|name| flags.split(' ').any(|flag| flag == *name)).collect())
}

/// The CPUs in this thread's affinity mask.
pub fn allowed_cpus() -> Vec<usize> {
    let Ok(mask) = sched_getaffinity(None) else { return vec![0] };
    (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect()
}

/// More threads than any machine has cores.
const MAX_THREADS: usize = 4096;

/// The first number in `OMP_NUM_THREADS`.
pub fn requested_threads() -> Result<Option<usize>> {
    let first = |list: &str| {
        list.split(',').next()?.trim().parse().ok().filter(|threads| (1..=MAX_THREADS).contains(threads))
    };
    env::parse("OMP_NUM_THREADS", &format!("a whole number from 1 to {MAX_THREADS}"), first)
}

/// Confines this thread, and threads that it starts later, to `cpus`.
pub fn bind_thread(cpus: &[usize]) -> Result<()> {
    sched_setaffinity(None, &mask_of(cpus)).context(format_args!("bind to CPUs {cpus:?}"))
}

pub(crate) fn mask_of(cpus: &[usize]) -> CpuSet {
    let mut mask = CpuSet::new();
    for &cpu in cpus.iter() {
        mask.set(cpu);
    }
    mask
}

pub(crate) fn cpu_folder(cpu: usize) -> PathBuf {
    format!("/sys/devices/system/cpu/cpu{cpu}").into()
}

/// The cores in this thread's affinity mask, with neighbours in the memory system side by side.
pub fn cores() -> Vec<Core> {
    cores_of(&allowed_cpus())
}

/// How many cores of `cpus` this process can keep busy. Its cgroup's CPU quota can make that fewer than there are.
pub fn usable_cores(cpus: &[usize]) -> usize {
    // The standard library's count is limited by the quota, and by the mask of the thread that asks.
    let count = || bind_thread(cpus).ok().and_then(|()| std::thread::available_parallelism().ok());
    let counted = std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, count).ok()?.join().ok()?
    });
    cores_of(cpus).len().min(counted.map_or(1, usize::from))
}

fn cores_of(cpus: &[usize]) -> Vec<Core> {
    let mut cores = BTreeMap::<_, Core>::new();
    for &cpu in cpus {
        let folder = cpu_folder(cpu);
        // The files hold a number or a list; a list's first CPU stands for all of them.
        let first =
            |file: &str| read_text(folder.join(file))?.split([',', '-']).next()?.parse::<usize>().ok();
        let package = first("topology/physical_package_id").unwrap_or(0);
        let numa_node = numa_node(&folder).unwrap_or(0);
        let cache = first("cache/index3/shared_cpu_list");
        let core = first("topology/thread_siblings_list").unwrap_or(cpu);
        let entry = cores.entry((package, numa_node, cache, core));
        entry.or_insert(Core { cpus: Vec::new(), package, numa_node }).cpus.push(cpu);
    }
    cores.into_values().collect()
}

/// How many cores this machine has, in the mask or not.
pub fn machine_cores() -> usize {
    let cpus = (0..).take_while(|&cpu| cpu_folder(cpu).exists());
    let siblings = cpus.filter_map(|cpu| read_text(cpu_folder(cpu).join("topology/thread_siblings_list")));
    siblings.collect::<std::collections::BTreeSet<_>>().len()
}

/// The bytes of each of this machine's level 3 caches. There is none if the kernel does not describe them.
pub fn last_level_caches() -> Vec<u64> {
    let cache_of = |cpu| {
        let folder = cpu_folder(cpu).join("cache/index3");
        let kib: u64 = read_text(folder.join("size"))?.strip_suffix('K')?.parse().ok()?;
        Some((read_text(folder.join("shared_cpu_list"))?, kib << 10))
    };
    let cpus = (0..).take_while(|&cpu| cpu_folder(cpu).exists());
    cpus.filter_map(cache_of).collect::<BTreeMap<_, _>>().into_values().collect()
}

pub(crate) fn numa_node(cpu_folder: &Path) -> Option<usize> {
    let mut names = cpu_folder.read_dir().ok()?.flatten().map(|entry| entry.file_name());
    names.find_map(|name| name.to_str()?.strip_prefix("node")?.parse().ok())
}

/// Divides `cores` among `ranks` in equal contiguous shares. Returns `None` if there are fewer cores than
/// ranks.
pub(crate) fn divide_cores(cores: &[Core], ranks: usize) -> Option<Vec<Vec<usize>>> {
    let each = Some(cores.len() / ranks).filter(|&each| each > 0)?;
    let share = |rank| {
        cores[rank * cores.len() / ranks..][..each].iter().flat_map(|core| core.cpus.clone()).collect()
    };
    Some((0..ranks).map(share).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_equal_disjoint_shares_of_whole_cores() {
        let cores: Vec<_> = (0..7).map(|i| Core { cpus: vec![i, i + 7], package: 0, numa_node: 0 }).collect();
        assert_eq!(divide_cores(&cores, 3).unwrap(), [[0, 7, 1, 8], [2, 9, 3, 10], [4, 11, 5, 12]]);
        assert_eq!(divide_cores(&cores, 8), None);
    }

    #[test]
    fn cores_cover_the_mask_and_follow_a_binding() {
        let mut cpus: Vec<_> = cores().into_iter().flat_map(|core| core.cpus).collect();
        cpus.sort();
        assert_eq!(cpus, allowed_cpus());
        bind_thread(&cpus[..1]).unwrap();
        assert_eq!(cores().len(), 1);
    }
}
