//! This node's RDMA adapters, and NCCL's variables that choose among them.

use std::fs::DirEntry;
use std::path::{Path, PathBuf};

use allfold_core::env;

/// NCCL's variables for InfiniBand and RoCE, and the settings of UCX that have the same meaning.
pub(super) const NCCL_TO_UCX: [(&str, &str); 3] =
    [("NCCL_IB_GID_INDEX", "IB_GID_INDEX"), ("NCCL_IB_TC", "IB_TRAFFIC_CLASS"), ("NCCL_IB_SL", "IB_SL")];

fn entries(folder: PathBuf) -> impl Iterator<Item = DirEntry> {
    folder.read_dir().into_iter().flatten().flatten()
}

/// The InfiniBand and RoCE ports that are up, and that `NCCL_IB_HCA` and `NCCL_IB_DISABLE` allow. They are named
/// as in UCX, such as `mlx5_0:1`.
pub fn rdma_ports() -> Vec<String> {
    if is_rdma_disabled() {
        return Vec::new();
    }
    active_ports(Path::new("/sys/class/infiniband"), env::text("NCCL_IB_HCA").as_deref())
}

pub(super) fn is_rdma_disabled() -> bool {
    env::text("NCCL_IB_DISABLE").is_some_and(|value| value != "0")
}

/// Whether this node has a Slingshot adapter, which no network of ours can use.
pub(super) fn has_slingshot() -> bool {
    entries("/sys/class/cxi".into()).next().is_some()
}

fn active_ports(class: &Path, filter: Option<&str>) -> Vec<String> {
    let mut ports = Vec::new();
    for device in entries(class.to_owned()) {
        for port in entries(device.path().join("ports")) {
            let state = std::fs::read_to_string(port.path().join("state")).unwrap_or_default();
            let [device, port] =
                [device.file_name(), port.file_name()].map(|name| name.display().to_string());
            if state.contains("ACTIVE") && filter.is_none_or(|filter| allows(filter, &device, &port)) {
                ports.push(format!("{device}:{port}"));
            }
        }
    }
    ports.sort();
    ports
}

/// The syntax of `NCCL_IB_HCA`: a list of `PREFIX[:PORT]`, which `=` makes whole names and `^` makes exclusions.
fn allows(filter: &str, device: &str, port: &str) -> bool {
    let (excluding, filter) = filter.strip_prefix('^').map_or((false, filter), |rest| (true, rest));
    let (exact, filter) = filter.strip_prefix('=').map_or((false, filter), |rest| (true, rest));
    let matches = |entry: &str| {
        let mut parts = entry.split(':');
        let (name, wanted_port) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        let is_device = if exact { device == name } else { device.starts_with(name) };
        is_device && (wanted_port.is_empty() || wanted_port == port)
    };
    filter.split(',').map(str::trim).filter(|entry| !entry.is_empty()).any(matches) != excluding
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
}
