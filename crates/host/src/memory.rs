//! How much memory a job may still take on this machine.

use std::path::Path;

use crate::read_text;

/// Bytes that this machine's ranks can allocate between them: the least of what the kernel has
/// available, what every enclosing cgroup has left, and what Slurm granted.
pub fn usable_memory() -> u64 {
    let available = field(Path::new("/proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);
    let cgroups =
        read_text("/proc/self/cgroup").and_then(|text| cgroup_room(Path::new("/sys/fs/cgroup"), &text));
    [available, cgroups, slurm_grant()].into_iter().flatten().min().unwrap_or(u64::MAX)
}

/// The bytes of this process that are in memory.
#[derive(Clone, Copy, Debug)]
pub struct Resident {
    /// At this moment.
    pub now: u64,
    /// At most, so far.
    pub peak: u64,
}

/// What the kernel counts for this process.
pub fn resident_memory() -> Resident {
    let bytes = |name| field(Path::new("/proc/self/status"), name).map_or(0, |kib| kib << 10);
    Resident { now: bytes("VmRSS:"), peak: bytes("VmHWM:") }
}

/// The number after `name` in a file of one name and one number a line.
fn field(file: &Path, name: &str) -> Option<u64> {
    let text = read_text(file)?;
    let mut words = text.split_whitespace().skip_while(|word| *word != name);
    words.nth(1)?.parse().ok()
}

/// `membership` is the text of `/proc/self/cgroup`. File cache counts as free: the kernel drops it.
fn cgroup_room(root: &Path, membership: &str) -> Option<u64> {
    let room_on_line = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, limit, usage, cache) = match controllers {
            "" => (root.to_owned(), "memory.max", "memory.current", "file"),
            "memory" => {
                (root.join("memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache")
            }
            _ => return None,
        };
        let room_in = |group: &Path| {
            let folder = mount.join(group);
            let number = |file| read_text(folder.join(file))?.parse::<u64>().ok();
            let cache = field(&folder.join("memory.stat"), cache).unwrap_or(0);
            Some(number(limit)?.saturating_sub(number(usage)?.saturating_sub(cache)))
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(room_in).min()
    };
    membership.lines().filter_map(room_on_line).min()
}

fn slurm_grant() -> Option<u64> {
    let number = |name| std::env::var(name).ok()?.parse::<u64>().ok().filter(|&value| value > 0);
    let per_cpu = || Some(number("SLURM_MEM_PER_CPU")? * number("SLURM_CPUS_ON_NODE")?);
    number("SLURM_MEM_PER_NODE").or_else(per_cpu).map(|mib| mib << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_enclosing_cgroup_counts() {
        let root = tempfile::tempdir().unwrap();
        let step = root.path().join("job/step");
        std::fs::create_dir_all(&step).unwrap();
        let files = [
            ("memory.max", "max"),
            ("memory.current", "5"),
            ("../memory.max", "1000\n"),
            ("../memory.current", "300"),
            ("../memory.stat", "anon 200\nfile 100\n"),
        ];
        for (name, text) in files {
            std::fs::write(step.join(name), text).unwrap();
        }
        assert_eq!(cgroup_room(root.path(), "3:cpu:/other\n0::/job/step"), Some(800));
        assert_eq!(cgroup_room(root.path(), "0::/"), None);
    }
}
