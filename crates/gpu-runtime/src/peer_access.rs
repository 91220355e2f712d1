//! Which pairs of GPUs use each other's memory. That a mapping succeeds is not enough: through a CPU,
//! peer access can be slower than host memory, or broken. The rules are NCCL's and RCCL's.

use std::collections::BTreeSet;

use allfold_core::{Result, env, error};
use allfold_gpu::{Context, Distance, Location, Target, Vendor};
use serde::{Deserialize, Serialize};

/// Where a rank's GPU is, and what its environment says about peer access. Ranks exchange these.
#[derive(Clone, Serialize, Deserialize)]
pub struct PeerAccess {
    uuid: [u8; 16],
    location: Location,
    /// `NCCL_P2P_LEVEL`.
    level: Option<Distance>,
    /// Whether neither that nor `NCCL_P2P_DISABLE` turns it off.
    pub is_allowed: bool,
}

impl PeerAccess {
    /// That of this rank, on the GPU of `context`.
    pub fn of(context: Context) -> Result<Self> {
        let level = env::text("NCCL_P2P_LEVEL").map(|text| parse_level(&text)).transpose()?;
        let is_enabled = env::text("NCCL_P2P_DISABLE").is_none_or(|text| text == "0");
        let is_allowed = is_enabled && level != Some(Distance::SameGpu);
        Ok(Self { uuid: context.properties()?.uuid, location: Location::of(context)?, level, is_allowed })
    }

    /// Those of `ranks`, all on this node, whose GPUs are close enough to this rank's. A GPU at an unknown distance
    /// counts as close, and the attempt to map it decides.
    pub fn ranks_in_range<'a>(
        &self,
        context: Context,
        ranks: &[usize],
        of_rank: impl Fn(usize) -> &'a Self,
    ) -> Result<Vec<usize>> {
        let gpus: BTreeSet<_> = ranks.iter().map(|&rank| of_rank(rank).uuid).collect();
        if gpus.len() <= 1 {
            return Ok(ranks.to_vec());
        }
        let limit = limit(self.level, &context.properties()?.target, gpus.len(), has_amd_cpu());
        let is_in_range = |&other: &usize| match self.location.distance(&of_rank(other).location) {
            Some(distance) if distance > limit => {
                allfold_core::info!(
                    "no peer access to rank {other}: its GPU is beyond NCCL_P2P_LEVEL ({distance:?})"
                );
                false
            }
            _ => true,
        };
        Ok(ranks.iter().copied().filter(is_in_range).collect())
    }
}

/// What `NCCL_P2P_LEVEL` says: the farthest that peers may be. `SameGpu` turns peer access off.
fn parse_level(text: &str) -> Result<Distance> {
    use Distance::*;
    Ok(match text.to_ascii_uppercase().as_str() {
        "LOC" | "0" => SameGpu,
        "NVL" | "XGMI" | "NVB" | "C2C" => DirectLink,
        "PIX" | "1" => PcieSwitch,
        "PXB" | "P2C" | "PXN" | "2" => PcieSwitches,
        "PHB" | "3" => HostBridge,
        "SYS" => System,
        number if number.parse::<u32>().is_ok_and(|level| level >= 4) => System,
        _ => {
            let expected = "LOC, NVL, PIX, PXB, PHB, SYS or a number";
            return Err(error!(InvalidArgument, "NCCL_P2P_LEVEL is {text:?}, but must be {expected}"));
        }
    })
}

/// The farthest that peers of a GPU like `target` may be, on a node where the ranks use so many `gpus`.
fn limit(level: Option<Distance>, target: &Target, gpus: usize, amd_cpu: bool) -> Distance {
    // These need no flush of the host data path (HDP) after a write over PCIe, and our kernels make none.
    let is_coherent = ["gfx90a", "gfx94", "gfx95"].iter().any(|name| target.architecture.starts_with(name));
    let through_cpu = amd_cpu && (target.vendor == Vendor::Hip || gpus <= 2);
    let limit = level.unwrap_or(if through_cpu { Distance::System } else { Distance::PcieSwitches });
    if target.vendor == Vendor::Hip && !is_coherent { limit.min(Distance::DirectLink) } else { limit }
}

/// Whether this machine's CPUs are AMD's, which carry peer traffic well.
fn has_amd_cpu() -> bool {
    use std::io::BufRead;
    let lines = std::fs::File::open("/proc/cpuinfo").map(|file| std::io::BufReader::new(file).lines());
    let vendor =
        lines.into_iter().flatten().map_while(|line| line.ok()).find(|line| line.starts_with("vendor_id"));
    vendor.is_some_and(|line| line.contains("AuthenticAMD"))
}

#[cfg(test)]
mod tests {
    use Distance::*;

    use super::*;

    fn on(architecture: &str) -> Target {
        let vendor = if architecture.starts_with("gfx") { Vendor::Hip } else { Vendor::Cuda };
        Target { vendor, architecture: architecture.into(), runtime: 0 }
    }

    #[test]
    fn peers_are_reached_through_a_cpu_only_where_nccl_or_rccl_would() {
        assert_eq!(limit(None, &on("sm_89"), 2, false), PcieSwitches);
        assert_eq!(limit(None, &on("sm_89"), 2, true), System);
        assert_eq!(limit(None, &on("sm_89"), 4, true), PcieSwitches);
        assert_eq!(limit(None, &on("gfx90a:xnack-"), 4, true), System);
        assert_eq!(limit(None, &on("gfx942"), 4, false), PcieSwitches);
        assert_eq!(limit(Some(HostBridge), &on("sm_89"), 4, false), HostBridge);
    }

    #[test]
    fn gpus_that_would_need_an_hdp_flush_use_only_xgmi() {
        assert_eq!([None, Some(System)].map(|level| limit(level, &on("gfx908"), 2, true)), [DirectLink; 2]);
    }

    #[test]
    fn levels_have_names_and_old_numbers() {
        let levels = ["LOC", "nvl", "1", "PXB", "3", "5"].map(|text| parse_level(text).unwrap());
        assert_eq!(levels, [SameGpu, DirectLink, PcieSwitch, PcieSwitches, HostBridge, System]);
        assert!(parse_level("far").unwrap_err().to_string().contains("NCCL_P2P_LEVEL is \"far\""));
    }
}
