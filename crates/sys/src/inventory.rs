//! What hardware and system software this machine has, from `/proc` and `/sys`.
//!
//! No description holds a serial number or an address, so identical nodes have identical descriptions.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::memory::field;
use crate::read_text;

/// One NUMA domain.
#[derive(Debug, PartialEq, Eq)]
pub struct NumaDomain {
    /// Its CPUs, as the kernel lists them: `0-15,64-79`.
    pub cpus: String,
    /// Its memory.
    pub bytes: u64,
}

/// The entries of a folder, in the order of their names. A folder that is missing has none.
fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = folder.as_ref().read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    paths.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    paths
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

/// The bytes of memory that the kernel manages.
pub fn installed_memory() -> u64 {
    field(Path::new("/proc/meminfo"), "MemTotal:").map_or(0, |kib| kib << 10)
}

/// The NUMA domains that have memory or CPUs. A kernel without NUMA support has none.
pub fn numa_domains() -> Vec<NumaDomain> {
    let domain = |folder: PathBuf| {
        let bytes = field(&folder.join("meminfo"), "MemTotal:")? << 10;
        Some(NumaDomain { cpus: read_text(folder.join("cpulist"))?, bytes })
    };
    let domains = entries("/sys/devices/system/node").into_iter().filter_map(domain);
    domains.filter(|domain| domain.bytes > 0 || !domain.cpus.is_empty()).collect()
}

/// Each frequency governor in use, with its limit: `performance, up to 3700 MHz`.
pub fn governors() -> BTreeSet<String> {
    let describe = |policy: PathBuf| {
        let khz: u64 = read_text(policy.join("scaling_max_freq"))?.parse().ok()?;
        Some(format!("{}, up to {} MHz", read_text(policy.join("scaling_governor"))?, khz / 1000))
    };
    entries("/sys/devices/system/cpu/cpufreq").into_iter().filter_map(describe).collect()
}

/// The kernel's release.
pub fn kernel() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// The mode of transparent huge pages: `always`, `madvise` or `never`.
pub fn huge_pages() -> Option<String> {
    let modes = read_text("/sys/kernel/mm/transparent_hugepage/enabled")?;
    Some(modes.split_once('[')?.1.split_once(']')?.0.to_owned())
}

/// The versions of the BIOS and of the CPU's microcode, as far as the kernel shows them.
pub fn firmware() -> Vec<String> {
    let files = [
        ("BIOS", "/sys/class/dmi/id/bios_version"),
        ("microcode", "/sys/devices/system/cpu/cpu0/microcode/version"),
    ];
    files.into_iter().filter_map(|(name, file)| Some(format!("{name} {}", read_text(file)?))).collect()
}

/// The GPU drivers that are loaded, with their versions. One that came with the kernel has no version.
pub fn gpu_drivers() -> Vec<String> {
    let describe = |module: &str| {
        let folder = Path::new("/sys/module").join(module);
        let version = read_text(folder.join("version")).unwrap_or("of the kernel".into());
        folder.exists().then(|| format!("{module} {version}"))
    };
    ["nvidia", "amdgpu"].into_iter().filter_map(describe).collect()
}

/// The lanes that the PCIe device at `bus_id` has negotiated. Its speed is left out, since idle links slow down.
pub fn pcie_width(bus_id: &str) -> Option<String> {
    width_of(&Path::new("/sys/bus/pci/devices").join(bus_id))
}

fn width_of(device: &Path) -> Option<String> {
    read_text(device.join("current_link_width")).map(|lanes| format!("PCIe x{lanes}"))
}

/// Each RDMA port and each physical network interface: its name, and then its state and rate.
pub fn adapters() -> Vec<(String, String)> {
    adapters_in(Path::new("/sys/class"))
}

fn adapters_in(classes: &Path) -> Vec<(String, String)> {
    let join = |facts: [Option<String>; 4]| facts.into_iter().flatten().collect::<Vec<_>>().join(", ");
    let mut adapters = Vec::new();
    for device in entries(classes.join("infiniband")) {
        for port in entries(device.join("ports")) {
            // The file holds a number and a word, such as `4: ACTIVE`.
            let state = read_text(port.join("state")).and_then(|text| Some(text.split(' ').nth(1)?.into()));
            let firmware = read_text(device.join("fw_ver")).map(|version| format!("firmware {version}"));
            let facts = [state, read_text(port.join("rate")), width_of(&device.join("device")), firmware];
            adapters.push((format!("{}:{}", name_of(&device), name_of(&port)), join(facts)));
        }
    }
    for interface in entries(classes.join("net")).iter().filter(|folder| folder.join("device").exists()) {
        let speed = read_text(interface.join("speed")).and_then(|text| text.parse::<u32>().ok());
        let facts = [
            read_text(interface.join("operstate")),
            speed.map(|mbps| format!("{} Gb/s", f64::from(mbps) / 1000.0)),
            width_of(&interface.join("device")),
            read_text(interface.join("mtu")).map(|bytes| format!("MTU {bytes}")),
        ];
        adapters.push((name_of(interface), join(facts)));
    }
    adapters
}

#[test]
fn adapters_have_their_state_and_rate_and_virtual_interfaces_are_left_out() {
    let classes = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("infiniband/mlx5_0/fw_ver", "28.39.1002\n"),
        ("infiniband/mlx5_0/device/current_link_width", "8\n"),
        ("infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n"),
        ("infiniband/mlx5_0/ports/1/rate", "200 Gb/sec (4X HDR)\n"),
        ("net/eth0/device/vendor", ""),
        ("net/eth0/operstate", "up\n"),
        ("net/eth0/speed", "2500\n"),
        ("net/eth0/mtu", "9000\n"),
        ("net/eth1/device/vendor", ""),
        ("net/eth1/operstate", "down\n"),
        ("net/eth1/speed", "-1\n"),
        ("net/docker0/operstate", "up\n"),
    ] {
        let path = classes.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let expected = [
        ("mlx5_0:1", "ACTIVE, 200 Gb/sec (4X HDR), PCIe x8, firmware 28.39.1002"),
        ("eth0", "up, 2.5 Gb/s, MTU 9000"),
        ("eth1", "down"),
    ];
    assert_eq!(adapters_in(classes.path()), expected.map(|(name, facts)| (name.into(), facts.into())));
}
