//! Start-up: ranks agree on a budget of blocks, allocate their shared memory and map each other's.

use std::sync::Once;

use allfold_bootstrap::{OobCollective, all_gather_result};
use allfold_core::{Result, ensure};
use allfold_gpu::{Context, Properties, Stream};
use allfold_gpu_runtime::{PeerAccess, SharedMemory};
use serde::{Deserialize, Serialize};

use crate::hierarchical::ARENA_BYTES;
use crate::layout::{CHANNEL_BYTES, MAX_RANKS, MOST_BLOCKS};
use crate::plan::LaunchConfig;
use crate::ring::{find_ring, mutual};

/// What a rank publishes about its GPU and its settings.
#[derive(Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    usage: Usage,
    pub access: PeerAccess,
    wants_ring: bool,
}

/// What decides a rank's share of its GPU.
#[derive(Serialize, Deserialize)]
struct Usage {
    uuid: [u8; 16],
    process: u32,
    processors: usize,
    time_sliced: bool,
    /// The program's limit, if it has set one.
    max_blocks: Option<usize>,
}

impl PeerInfo {
    pub(crate) fn new(
        context: Context,
        properties: &Properties,
        mut max_blocks: Option<usize>,
    ) -> Result<Self> {
        let variable = |name| allfold_core::env::text(name);
        if let Some(text) = variable("NCCL_MAX_CTAS") {
            max_blocks = text.parse().ok();
            ensure!(
                max_blocks > Some(0),
                InvalidArgument,
                "NCCL_MAX_CTAS is {text:?}, but must be a number above 0"
            );
        }
        let Properties { uuid, processors, time_sliced, .. } = *properties;
        Ok(Self {
            usage: Usage { uuid, process: std::process::id(), processors, time_sliced, max_blocks },
            access: PeerAccess::of(context)?,
            wants_ring: variable("NCCL_ALGO").is_some_and(|text| text.eq_ignore_ascii_case("ring")),
        })
    }
}

#[derive(Debug, PartialEq)]
struct Budget {
    /// The blocks that each rank may use.
    blocks: usize,
    /// Whether some processes are time-sliced on a GPU.
    yields: bool,
}

/// Kernels that wait for each other must all be resident, so ranks divide a GPU that they share. A rank with
/// a GPU of its own leaves three quarters of it to the application.
///
/// Ranks that share a GPU take only half of it, unless they have set a limit. A late rank's other kernels must still
/// be able to start, and those with thread block clusters need several free multiprocessors side by side.
fn budget<'a>(usages: impl IntoIterator<Item = &'a Usage>) -> Budget {
    let mut by_gpu: Vec<&Usage> = usages.into_iter().collect();
    by_gpu.sort_by_key(|info| info.uuid);
    let (mut blocks, mut yields) = (MOST_BLOCKS, false);
    for sharers in by_gpu.chunk_by(|a, b| a.uuid == b.uuid) {
        for info in sharers {
            let parts = match (sharers.len(), info.max_blocks) {
                (1, _) => 4,
                (ranks, None) => 2 * ranks,
                (ranks, Some(_)) => ranks,
            };
            blocks = blocks.min(info.max_blocks.unwrap_or(MOST_BLOCKS)).min(info.processors / parts);
        }
        yields |= sharers.iter().any(|info| info.time_sliced && info.process != sharers[0].process);
    }
    Budget { blocks: blocks.max(1), yields }
}

/// Whether every rank has mapped all ranks of its node. `mapped` has a bit for each that it has.
fn all_map_their_nodes(nodes: &[u32], mapped: &[u32]) -> bool {
    let mut sizes = vec![0; nodes.len()];
    for &node in nodes {
        sizes[node as usize] += 1;
    }
    nodes.iter().zip(mapped).all(|(&node, bits)| bits.count_ones() == sizes[node as usize])
}

/// The ranks of this node that may share device memory, and which of them do.
pub(crate) struct Peers {
    /// Kernels identify a peer by its index in this list.
    pub ranks: Vec<usize>,
    /// This rank's index.
    pub index: usize,
    pub config: LaunchConfig,
    /// The indices in ring order, starting with this rank's.
    pub ring: [u8; MAX_RANKS],
    /// Whether some collectives go through host memory.
    pub staged: bool,
    /// Whether long collectives are [hierarchical](crate::hierarchical) instead.
    pub hierarchical: bool,
    /// The bytes that this rank shares: its channels, and then the arena of hierarchical collectives.
    pub memory_bytes: usize,
    /// Whether any of them is on another GPU.
    pub span_gpus: bool,
    /// By index: the address of each peer's channels, if each of us has mapped the other's.
    addresses: Vec<Option<u64>>,
    _memory: SharedMemory,
}

impl Peers {
    /// Collective over `group`. `infos` has every rank's information.
    pub(crate) fn connect(group: &dyn OobCollective, infos: &[PeerInfo], stream: &Stream) -> Result<Self> {
        let topology = group.topology();
        let (rank, Budget { blocks, yields }) =
            (topology.rank(), budget(infos.iter().map(|info| &info.usage)));
        let shares = topology.local_size() <= MAX_RANKS && infos.iter().all(|info| info.access.is_allowed);
        let ranks = if shares { topology.local_ranks().to_vec() } else { vec![rank] };
        let (index, size) = (ranks.partition_point(|&other| other < rank), ranks.len());

        let in_range =
            infos[rank].access.ranks_in_range(stream.context(), &ranks, |other| &infos[other].access)?;
        // Where processes are time-sliced, each command of the proxy would cost a context switch.
        let has_arena =
            topology.node_count() > 1 && !yields && infos.iter().all(|info| info.access.is_allowed);
        let memory_bytes = blocks * CHANNEL_BYTES + if has_arena { ARENA_BYTES } else { 0 };
        let mut memory = SharedMemory::new(group, stream, memory_bytes, &in_range)?;
        let mapped = (0..size).map(|peer| u32::from(memory.address(ranks[peer]).is_some()) << peer).sum();
        let mapped: Vec<u32> = all_gather_result(group, Ok(mapped))?;
        let links = mutual(&ranks.iter().map(|&other| mapped[other]).collect::<Vec<_>>());
        for peer in (0..size).filter(|peer| links[index] >> peer & 1 == 0) {
            memory.unmap(ranks[peer]);
        }

        let complete = links.iter().all(|linked| linked.count_ones() as usize == size);
        let direct = complete && !infos.iter().any(|info| info.wants_ring);
        let order = find_ring(&links).filter(|_| !direct);
        let mut ring = [0; MAX_RANKS];
        for (to, &peer) in
            ring.iter_mut().zip(order.iter().flatten().cycle().skip_while(|&&peer| peer != index))
        {
            *to = peer as u8;
        }
        if let Some(cause) = memory.refusal.as_ref().filter(|_| !complete && order.is_none()) {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                allfold_core::warn!(
                    target: "allfold",
                    "rank {rank} cannot map a GPU of its node ({cause}), so data goes through host memory, which is \
                     slow. Under Slurm's --gpus-per-task, add --gres-flags=allow-task-sharing. If these GPUs have \
                     no peer access, set NCCL_P2P_DISABLE=1"
                );
            });
        }
        Ok(Self {
            index,
            config: LaunchConfig { size, blocks, ring: order.is_some(), yields },
            ring,
            staged: size < topology.size() || !complete && order.is_none(),
            hierarchical: has_arena && all_map_their_nodes(topology.nodes(), &mapped),
            memory_bytes,
            span_gpus: ranks.iter().any(|&other| infos[other].usage.uuid != infos[rank].usage.uuid),
            addresses: ranks.iter().map(|&other| memory.address(other)).collect(),
            ranks,
            _memory: memory,
        })
    }

    /// The address of the channels of peer `index`, if each of us has mapped the other's.
    pub(crate) fn address(&self, index: usize) -> Option<u64> {
        *self.addresses.get(index)?
    }

    /// The address of the arena of each rank of this node, if collectives are hierarchical.
    pub(crate) fn arenas(&self) -> Option<Vec<u64>> {
        let arena = |address: &Option<u64>| Some((*address)? + (self.config.blocks * CHANNEL_BYTES) as u64);
        self.addresses.iter().map(arena).collect::<Option<_>>().filter(|_| self.hierarchical)
    }

    /// The index of `rank`, if messages to it go through device memory.
    pub(crate) fn linked(&self, rank: usize) -> Option<usize> {
        self.ranks.binary_search(&rank).ok().filter(|&peer| self.addresses[peer].is_some())
    }

    /// Describes the path that collectives take, for logs.
    pub(crate) fn route(&self) -> &'static str {
        if self.hierarchical {
            "peer memory within nodes and staging buffers between them"
        } else if self.staged {
            "pinned host memory"
        } else if self.config.ring {
            "a ring of peer memory"
        } else {
            "peer memory"
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ranks on H100s, as (GPU, process).
    fn on_h100(ranks: &[(u8, u32)], time_sliced: bool) -> Budget {
        let info = |&(gpu, process): &(u8, u32)| Usage {
            uuid: [gpu; 16],
            process,
            processors: 132,
            time_sliced,
            max_blocks: None,
        };
        budget(&ranks.iter().map(info).collect::<Vec<_>>())
    }

    #[test]
    fn ranks_divide_a_shared_gpu_and_yield_only_to_other_processes() {
        assert_eq!(on_h100(&[(0, 1), (1, 2)], true), Budget { blocks: 32, yields: false });
        assert_eq!(on_h100(&[(0, 1), (1, 2), (0, 3)], true), Budget { blocks: 32, yields: true });
        assert_eq!(on_h100(&[(0, 1); 8], true), Budget { blocks: 8, yields: false });
        assert_eq!(
            on_h100(&(0..200).map(|process| (0, process)).collect::<Vec<_>>(), false),
            Budget { blocks: 1, yields: false }
        );
    }
}
