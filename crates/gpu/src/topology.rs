//! What lies between two GPUs of a node: NVLink or xGMI, PCIe switches, or the CPUs.
//!
//! Each rank describes its own GPU, since its runtime may be shown no other.

use std::path::Path;

use allfold_core::Result;
use serde::{Deserialize, Serialize};

use crate::{Context, Vendor, nvml};

/// The path between two GPUs, from the nearest to the farthest. In brackets are NCCL's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Distance {
    /// They are one GPU (LOC).
    SameGpu,
    /// NVLink or xGMI (NVL).
    DirectLink,
    /// One PCIe switch (PIX).
    PcieSwitch,
    /// Several PCIe switches (PXB).
    PcieSwitches,
    /// The host bridges of one NUMA node (PHB).
    HostBridge,
    /// The link between NUMA nodes (SYS).
    System,
}

/// Where a GPU is in its node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Location {
    is_nvidia: bool,
    bus_id: String,
    /// The host bridge, the root port, and each switch's two ports on the way to the GPU. It is empty
    /// if sysfs does not show the GPU.
    bridges: Vec<String>,
    numa_node: Option<String>,
    /// AMD's GPUs with the same one are joined by xGMI.
    xgmi_hive: Option<String>,
}

impl Location {
    /// Of the GPU of `context`.
    pub fn of(context: Context) -> Result<Self> {
        Ok(Self::read(Path::new("/sys/bus/pci/devices"), context.vendor(), context.bus_id()?))
    }

    fn read(devices: &Path, vendor: Vendor, bus_id: String) -> Self {
        let folder = devices.join(&bus_id);
        let attribute = |name| Some(std::fs::read_to_string(folder.join(name)).ok()?.trim().to_owned());
        let path = folder.canonicalize().unwrap_or_default();
        let ancestors = path.parent().into_iter().flatten().map(|part| part.to_string_lossy().into_owned());
        Self {
            is_nvidia: vendor == Vendor::Cuda,
            bridges: ancestors.skip_while(|part| !part.starts_with("pci")).collect(),
            numa_node: attribute("numa_node"),
            xgmi_hive: attribute("xgmi_hive_info/xgmi_hive_id").filter(|hive| hive != "0"),
            bus_id,
        }
    }

    /// The path to `other`, a GPU of the same node. `None` if the system does not say whether they
    /// have a direct link, as in a container that is shown only one of them.
    pub fn distance(&self, other: &Self) -> Option<Distance> {
        if self.bus_id == other.bus_id {
            return Some(Distance::SameGpu);
        }
        let is_direct = if self.is_nvidia {
            nvml::have_nvlink(&self.bus_id, &other.bus_id)?
        } else if self.bridges.is_empty() || other.bridges.is_empty() {
            return None;
        } else {
            self.xgmi_hive.is_some() && self.xgmi_hive == other.xgmi_hive
        };
        Some(if is_direct { Distance::DirectLink } else { self.pcie_distance(other) })
    }

    /// Whether the two GPUs' atomics on each other's memory are known to be atomic. PCIe carries too
    /// few kinds of atomics for that.
    pub fn has_native_atomics(&self, other: &Self) -> bool {
        self.distance(other).is_some_and(|distance| distance <= Distance::DirectLink)
    }

    fn pcie_distance(&self, other: &Self) -> Distance {
        let shared =
            self.bridges.iter().zip(&other.bridges).take_while(|(ours, theirs)| ours == theirs).count();
        let unshared = self.bridges.len().max(other.bridges.len()) - shared;
        // Beyond the host bridge, a shared root port means a shared switch, of which each GPU has one port.
        match (shared, unshared) {
            (2.., ..=1) => Distance::PcieSwitch,
            (2.., _) => Distance::PcieSwitches,
            _ if self.numa_node == other.numa_node => Distance::HostBridge,
            _ => Distance::System,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn distances_follow_sysfs() {
        let root = tempfile::tempdir().unwrap();
        let gpu = |path: &str, numa_node: &str, hive: &str| {
            let (folder, bus_id) = (root.path().join("devices").join(path), path.rsplit('/').next().unwrap());
            fs::create_dir_all(folder.join("xgmi_hive_info")).unwrap();
            fs::write(folder.join("numa_node"), format!("{numa_node}\n")).unwrap();
            fs::write(folder.join("xgmi_hive_info/xgmi_hive_id"), format!("{hive}\n")).unwrap();
            std::os::unix::fs::symlink(&folder, root.path().join(bus_id)).unwrap();
            Location::read(root.path(), Vendor::Hip, bus_id.into())
        };
        let first = gpu("pci0000:00/00:01.0/01:00.0/02:00.0/03:00.0", "0", "77");
        let others = [
            (first.clone(), Distance::SameGpu),
            (gpu("pci0000:80/80:01.0/81:00.0", "1", "77"), Distance::DirectLink),
            (gpu("pci0000:00/00:01.0/01:00.0/02:01.0/04:00.0", "0", "0"), Distance::PcieSwitch),
            (
                gpu("pci0000:00/00:01.0/01:00.0/02:02.0/05:00.0/06:00.0/07:00.0", "0", "0"),
                Distance::PcieSwitches,
            ),
            (gpu("pci0000:00/00:02.0/08:00.0", "0", "0"), Distance::HostBridge),
            (gpu("pci0000:40/40:01.0/41:00.0", "0", "0"), Distance::HostBridge),
            (gpu("pci0000:80/80:02.0/82:00.0", "1", "78"), Distance::System),
        ];
        for (other, distance) in &others {
            assert_eq!([first.distance(other), other.distance(&first)], [Some(*distance); 2], "{other:?}");
            assert_eq!(first.has_native_atomics(other), *distance <= Distance::DirectLink);
        }
        assert_eq!(others[2].0.distance(&others[4].0), Some(Distance::HostBridge), "0 is no hive");
        let hidden = Location::read(root.path(), Vendor::Hip, "ff:00.0".into());
        assert_eq!((first.distance(&hidden), first.has_native_atomics(&hidden)), (None, false));
    }
}
