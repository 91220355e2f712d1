//! How much memory a job may still take on this machine.

use std::path::Path;

use rustix::process::{Resource, getrlimit};

use crate::read_text;

/// The bytes that can still be allocated. Each is `u64::MAX` if nothing limits it.
#[derive(Clone, Copy, Debug)]
pub struct UsableMemory {
    /// By this machine's ranks between them: the least of what the kernel has available, what every
    /// enclosing cgroup has left, and what is left of Slurm's grant.
    pub node: u64,
    /// By this process, under `ulimit -v`. Every mapping counts, touched or not.
    address_space: u64,
    /// By this process, under `ulimit -d`. Every private, writable mapping counts.
    data: u64,
    local_ranks: usize,
}

impl UsableMemory {
    /// What is left now, for one of `local_ranks` on this machine.
    pub fn now(local_ranks: usize) -> Self {
        let available = field(Path::new("/proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);
        let cgroups = read_text("/proc/self/cgroup")
            .and_then(|text| cgroup_available(Path::new("/sys/fs/cgroup"), &text));
        // Without a cgroup nothing tells what the job has taken. The ranks are assumed to be alike.
        let slurm =
            slurm_grant().map(|grant| grant.saturating_sub(own_bytes("RssAnon:") * local_ranks as u64));
        let left_under = |resource, usage| match getrlimit(resource).current {
            Some(limit) => limit.saturating_sub(own_bytes(usage)),
            None => u64::MAX,
        };
        Self {
            node: [available, cgroups, slurm].into_iter().flatten().min().unwrap_or(u64::MAX),
            address_space: left_under(Resource::As, "VmSize:"),
            data: left_under(Resource::Data, "VmData:"),
            local_ranks: local_ranks.max(1),
        }
    }

    /// What will be left once this process has mapped more, of which it touches little.
    #[must_use]
    pub fn after_mapping(self, private: u64, shared: u64) -> Self {
        let less = |left: u64, bytes: u64| if left == u64::MAX { left } else { left.saturating_sub(bytes) };
        Self {
            address_space: less(self.address_space, private + shared),
            data: less(self.data, private),
            ..self
        }
    }

    /// What this process may take, whatever the other ranks do.
    pub fn process(&self) -> u64 {
        self.address_space.min(self.data)
    }

    /// The command that has set [`Self::process`].
    pub fn process_limit(&self) -> &'static str {
        if self.address_space <= self.data { "ulimit -v" } else { "ulimit -d" }
    }

    /// What this rank may take, if the others on the machine take as much.
    pub fn per_rank(&self) -> u64 {
        self.process().min(self.node / self.local_ranks as u64)
    }

    /// Where [`Self::per_rank`] comes from, for a message: "on node7", or "on node7 under `ulimit -v`".
    pub fn place(&self) -> String {
        let host = crate::hostname();
        if self.per_rank() == self.process() {
            format!("on {host} under `{}`", self.process_limit())
        } else {
            format!("on {host}")
        }
    }
}

/// The bytes of this process that are in memory.
#[derive(Clone, Copy, Debug)]
pub struct Resident {
    /// At this moment.
    pub now: u64,
    /// At most, so far.
    pub peak: u64,
    /// The part of `now` that is shared memory. A page counts in every process that maps it.
    pub shared: u64,
}

/// What the kernel counts for this process.
pub fn resident_memory() -> Resident {
    Resident { now: own_bytes("VmRSS:"), peak: own_bytes("VmHWM:"), shared: own_bytes("RssShmem:") }
}

fn own_bytes(name: &str) -> u64 {
    field(Path::new("/proc/self/status"), name).map_or(0, |kib| kib << 10)
}

/// The number after `name` in a file of one name and one number a line.
pub(crate) fn field(file: &Path, name: &str) -> Option<u64> {
    let text = read_text(file)?;
    let mut words = text.split_whitespace().skip_while(|word| *word != name);
    words.nth(1)?.parse().ok()
}

/// Where one version of the memory controller keeps its figures.
struct Controller {
    mount: &'static str,
    /// Each file with a limit, and the file with the usage that it limits.
    limits: [(&'static str, &'static str); 2],
    /// The keys in `memory.stat` of the page cache, and of its part that is tmpfs and shared memory.
    cache: &'static str,
    shmem: &'static str,
}

const CGROUP_V1: Controller = Controller {
    mount: "memory",
    limits: [
        ("memory.limit_in_bytes", "memory.usage_in_bytes"),
        ("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"),
    ],
    cache: "total_cache",
    shmem: "total_shmem",
};

/// Above `memory.high` the kernel kills nothing, but it throttles the group to a crawl.
const CGROUP_V2: Controller = Controller {
    mount: "",
    limits: [("memory.max", "memory.current"), ("memory.high", "memory.current")],
    cache: "file",
    shmem: "shmem",
};

impl Controller {
    /// What one group has left, if it has a limit. Cached files count as free, since the kernel drops
    /// them. It cannot drop tmpfs or shared memory.
    fn available_in(&self, folder: &Path) -> Option<u64> {
        let number = |file| read_text(folder.join(file))?.parse::<u64>().ok();
        let statistic = |key| field(&folder.join("memory.stat"), key).unwrap_or(0);
        let room = |&(limit, usage)| {
            let (limit, usage) = (number(limit)?, number(usage)?);
            let reclaimable = statistic(self.cache).saturating_sub(statistic(self.shmem));
            Some(limit.saturating_sub(usage.saturating_sub(reclaimable)))
        };
        self.limits.iter().filter_map(room).min()
    }
}

/// The least that any enclosing cgroup has left. `membership` is the text of `/proc/self/cgroup`.
fn cgroup_available(root: &Path, membership: &str) -> Option<u64> {
    let room_on_line = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let controller = match controllers {
            "" => CGROUP_V2,
            names if names.split(',').any(|name| name == "memory") => CGROUP_V1,
            _ => return None,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| controller.available_in(&root.join(controller.mount).join(group))).min()
    };
    membership.lines().filter_map(room_on_line).min()
}

fn slurm_grant() -> Option<u64> {
    let number = |name| allfold_core::env::text(name)?.parse::<u64>().ok().filter(|&value| value > 0);
    let per_cpu = || number("SLURM_MEM_PER_CPU")?.checked_mul(number("SLURM_CPUS_ON_NODE")?);
    number("SLURM_MEM_PER_NODE").or_else(per_cpu)?.checked_mul(1 << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(membership: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        cgroup_available(root.path(), membership)
    }

    #[test]
    fn the_tightest_enclosing_cgroup_counts() {
        let files = [
            ("job/step/memory.max", "max"),
            ("job/step/memory.current", "5"),
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "300"),
            ("job/memory.stat", "anon 200\nfile 100\n"),
        ];
        assert_eq!(available_with("3:cpu:/other\n0::/job/step", &files), Some(800));
        assert_eq!(available_with("0::/", &files), None);
    }

    #[test]
    fn tmpfs_is_not_free_in_either_version() {
        let v2 = [
            ("memory.max", "1000"),
            ("memory.current", "900"),
            ("memory.stat", "anon 50\nfile 850\nshmem 700\n"),
        ];
        assert_eq!(available_with("0::/", &v2), Some(250));
        let v1 = [
            ("memory/job/memory.limit_in_bytes", "1000"),
            ("memory/job/memory.usage_in_bytes", "900"),
            ("memory/job/memory.stat", "cache 0\nshmem 0\ntotal_cache 850\ntotal_shmem 700\n"),
        ];
        assert_eq!(available_with("4:memory:/job", &v1), Some(250));
        assert_eq!(available_with("4:hugetlb,memory:/job", &v1), Some(250));
    }

    #[test]
    fn memory_high_and_the_limit_with_swap_count() {
        let v2 = [("memory.max", "max"), ("memory.high", "600"), ("memory.current", "100")];
        assert_eq!(available_with("0::/", &v2), Some(500));
        let v1 = [
            ("memory/memory.limit_in_bytes", "1000"),
            ("memory/memory.usage_in_bytes", "100"),
            ("memory/memory.memsw.limit_in_bytes", "1000"),
            ("memory/memory.memsw.usage_in_bytes", "400"),
        ];
        assert_eq!(available_with("4:memory:/", &v1), Some(600));
    }
}
