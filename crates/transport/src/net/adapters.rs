//! This node's RDMA adapters, the variables that choose among them, and which one is nearest to a rank.

use std::fs::DirEntry;
use std::path::{Path, PathBuf};

use allfold_core::env::{self, passes_nccl_filter};

/// NCCL's variables for InfiniBand and RoCE, and the settings of UCX that have the same meaning.
pub(super) const NCCL_TO_UCX: [(&str, &str); 3] =
    [("NCCL_IB_GID_INDEX", "IB_GID_INDEX"), ("NCCL_IB_TC", "IB_TRAFFIC_CLASS"), ("NCCL_IB_SL", "IB_SL")];

/// Where the kernel lists InfiniBand, RoCE, EFA and Omni-Path adapters, and where it lists Slingshot's.
const VERBS: &str = "/sys/class/infiniband";
const SLINGSHOT: &str = "/sys/class/cxi";

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = DirEntry> {
    folder.as_ref().read_dir().into_iter().flatten().flatten()
}

fn attribute(file: PathBuf) -> String {
    std::fs::read_to_string(file).unwrap_or_default().trim().to_owned()
}

/// The InfiniBand and RoCE ports that are up, and that `NCCL_IB_HCA` and `NCCL_IB_DISABLE` allow. They are named
/// as in UCX, such as `mlx5_0:1`.
pub fn rdma_ports() -> Vec<String> {
    if env::text("NCCL_IB_DISABLE").is_some_and(|value| value != "0") {
        return Vec::new();
    }
    active_ports(Path::new(VERBS), env::text("NCCL_IB_HCA").as_deref())
}

/// Whether this node has any adapter that is faster than TCP.
pub fn has_fast_network() -> bool {
    entries(VERBS).chain(entries(SLINGSHOT)).next().is_some()
}

/// Whether this node has an adapter whose maker supports libfabric: Slingshot, EFA or Omni-Path.
pub(super) fn prefers_libfabric() -> bool {
    let has_such_driver = |device: DirEntry| {
        let driver = device.path().join("device/driver").canonicalize().unwrap_or_default();
        driver.ends_with("efa") || driver.ends_with("hfi1")
    };
    entries(SLINGSHOT).next().is_some() || entries(VERBS).any(has_such_driver)
}

fn active_ports(class: &Path, filter: Option<&str>) -> Vec<String> {
    let mut ports = Vec::new();
    for device in entries(class) {
        for port in entries(device.path().join("ports")) {
            let is_active = attribute(port.path().join("state")).contains("ACTIVE");
            let [device, port] =
                [device.file_name(), port.file_name()].map(|name| name.display().to_string());
            if is_active && filter.is_none_or(|filter| passes_nccl_filter(filter, &device, Some(&port))) {
                ports.push(format!("{device}:{port}"));
            }
        }
    }
    ports.sort();
    ports
}

/// Where a rank is in its node.
pub(super) struct Place {
    /// The folder of its GPU under `/sys/devices`, whose path lists the PCI bridges above it.
    gpu: Option<PathBuf>,
    /// The NUMA nodes of its GPU, or else of its cores.
    numa_nodes: Vec<String>,
    /// Spreads the ranks of a node over adapters that are equally near.
    index: usize,
}

impl Place {
    pub(super) fn new(gpu_bus_id: Option<&str>, index: usize) -> Self {
        let gpu = gpu_bus_id.and_then(|id| Path::new("/sys/bus/pci/devices").join(id).canonicalize().ok());
        let numa_nodes = match &gpu {
            Some(gpu) => vec![attribute(gpu.join("numa_node"))],
            None => allfold_sys::cores().iter().map(|core| core.numa_node.to_string()).collect(),
        };
        Self { gpu, numa_nodes, index }
    }

    /// The index of the nearest of the fastest of `adapters`, which are named like `mlx5_0:1` or `cxi0`.
    pub(super) fn nearest(&self, adapters: &[&str]) -> Option<usize> {
        self.nearest_in(&[Path::new(VERBS), Path::new(SLINGSHOT)], adapters)
    }

    fn nearest_in(&self, classes: &[&Path], adapters: &[&str]) -> Option<usize> {
        let merits: Vec<Merit> = adapters.iter().map(|adapter| self.merit(classes, adapter)).collect();
        let best = merits.iter().max()?;
        let equals: Vec<usize> = (0..merits.len()).filter(|&index| merits[index] == *best).collect();
        Some(equals[self.index % equals.len()])
    }

    fn merit(&self, classes: &[&Path], adapter: &str) -> Merit {
        let (device, port) = adapter.split_once(':').unwrap_or((adapter, "1"));
        let Some(folder) = classes.iter().map(|class| class.join(device)).find(|folder| folder.exists())
        else {
            return Merit::default();
        };
        let (port, pci) =
            (folder.join("ports").join(port), folder.join("device").canonicalize().unwrap_or_default());
        let shared_with =
            |gpu: &PathBuf| gpu.iter().zip(&pci).take_while(|(one, other)| one == other).count();
        Merit {
            // Like "200 Gb/sec (4X HDR)", or "2.5 Gb/sec (1X SDR)".
            gigabits: attribute(port.join("rate"))
                .split([' ', '.'])
                .next()
                .and_then(|rate| rate.parse().ok()),
            is_infiniband: attribute(port.join("link_layer")) == "InfiniBand",
            shared_bridges: self.gpu.as_ref().map_or(0, shared_with),
            is_on_numa_node: self.numa_nodes.contains(&attribute(pci.join("numa_node"))),
        }
    }
}

/// How good an adapter is for a rank, with what counts most first. A slower port, or one of another kind, is
/// often on a storage or management network, which the ports that other ranks take cannot reach.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    gigabits: Option<u32>,
    is_infiniband: bool,
    shared_bridges: usize,
    is_on_numa_node: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn active_ports_are_filtered_as_in_nccl() {
        let class = tempfile::tempdir().unwrap();
        for (port, state) in [
            ("mlx5_1/ports/1", "4: ACTIVE"),
            ("mlx5_1/ports/2", "4: ACTIVE"),
            ("mlx5_10/ports/1", "4: ACTIVE"),
            ("mlx5_2/ports/1", "1: DOWN"),
        ] {
            std::fs::create_dir_all(class.path().join(port)).unwrap();
            std::fs::write(class.path().join(port).join("state"), state).unwrap();
        }
        let chosen = |filter| active_ports(class.path(), filter).join(" ");
        assert_eq!(chosen(None), "mlx5_10:1 mlx5_1:1 mlx5_1:2");
        assert_eq!(chosen(Some("mlx5_1:1")), "mlx5_10:1 mlx5_1:1");
        assert_eq!(chosen(Some("=mlx5_1, mlx5_2")), "mlx5_1:1 mlx5_1:2");
        assert_eq!(chosen(Some("^=mlx5_1:2")), "mlx5_10:1 mlx5_1:1");
        assert_eq!(chosen(Some("^mlx5")), "");
    }

    #[test]
    fn a_rank_takes_the_nearest_of_the_fastest_adapters() {
        let folder = tempfile::tempdir().unwrap();
        let (root, class) = (folder.path().canonicalize().unwrap(), folder.path().join("class"));
        let adapters = [
            ("storage", "pci0/switch0/storage", "0", "25 Gb/sec (1X EDR)"),
            ("a", "pci0/switch0/a", "0", "200 Gb/sec (4X HDR)"),
            ("b", "pci0/switch1/b", "0", "200 Gb/sec (4X HDR)"),
            ("c", "pci1/switch2/c", "1", "200 Gb/sec (4X HDR)"),
        ];
        for (name, pci, numa_node, rate) in adapters {
            let (pci, port) = (root.join(pci), class.join(name).join("ports/1"));
            std::fs::create_dir_all(&pci).and(std::fs::create_dir_all(&port)).unwrap();
            std::fs::write(pci.join("numa_node"), numa_node).unwrap();
            std::fs::write(port.join("rate"), rate).unwrap();
            std::os::unix::fs::symlink(pci, class.join(name).join("device")).unwrap();
        }
        let names = ["storage:1", "a:1", "b:1", "c:1"];
        let nearest = |gpu: Option<&str>, numa_nodes: &str, index| {
            let numa_nodes = numa_nodes.split(' ').map(str::to_owned).collect();
            let place = Place { gpu: gpu.map(|gpu| root.join(gpu)), numa_nodes, index };
            names[place.nearest_in(&[&class], &names).unwrap()]
        };
        assert_eq!([0, 1].map(|index| nearest(Some("pci0/switch0/gpu"), "0", index)), ["a:1"; 2]);
        assert_eq!(nearest(Some("pci0/switch1/gpu"), "0", 0), "b:1");
        assert_eq!(nearest(Some("pci2/gpu"), "1", 0), "c:1");
        assert_eq!([0, 1, 2].map(|index| nearest(None, "0", index)), ["a:1", "b:1", "a:1"]);
        assert_eq!([0, 1, 2].map(|index| nearest(None, "0 1", index)), ["a:1", "b:1", "c:1"]);
    }
}
