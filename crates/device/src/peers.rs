//! Start-up: ranks agree on a budget of blocks, allocate their shared memory and map each other's.

use allfold_base::{Result, ensure};
use allfold_boot::{Group, agree};
use allfold_gpu::{Properties, Stream};
use serde::{Deserialize, Serialize};

use crate::layout::{BLOCK_BYTES, MAX_RANKS};
use crate::plan::Shape;
use crate::route::{find_ring, mutual};
use crate::shared::{Held, share};

/// The most blocks in a launch. They fill NVLink, and their memory stays under 48 MiB.
const MOST_BLOCKS: usize = 32;

/// What a rank tells the others about its GPU and its settings.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    uuid: [u8; 16],
    process: u32,
    processors: usize,
    time_sliced: bool,
    max_blocks: usize,
    pub allows_peer_access: bool,
    wants_ring: bool,
}

impl Offer {
    pub(crate) fn new(properties: &Properties, max_blocks: Option<usize>) -> Result<Self> {
        let variable = |name| {
            std::env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
        };
        let mut max_blocks = max_blocks.unwrap_or(MOST_BLOCKS);
        if let Some(text) = variable("NCCL_MAX_CTAS") {
            max_blocks = text.parse().unwrap_or(0);
            ensure!(
                max_blocks > 0,
                InvalidArgument,
                "NCCL_MAX_CTAS is {text:?}, but must be a number above 0"
            );
        }
        Ok(Self {
            uuid: properties.uuid,
            process: std::process::id(),
            processors: properties.processors,
            time_sliced: properties.time_sliced,
            max_blocks,
            allows_peer_access: variable("NCCL_P2P_DISABLE").is_none_or(|text| text == "0"),
            wants_ring: variable("NCCL_ALGO").is_some_and(|text| text.eq_ignore_ascii_case("ring")),
        })
    }
}

/// The blocks that each rank may use, and whether some processes take turns on a GPU.
///
/// Kernels that wait for each other must all be resident, so ranks divide a GPU that they share. A
/// rank with a GPU of its own leaves three quarters of it to the application.
fn budget(offers: &[Offer]) -> (usize, bool) {
    let mut by_gpu: Vec<&Offer> = offers.iter().collect();
    by_gpu.sort_by_key(|offer| offer.uuid);
    let (mut blocks, mut gives_way) = (MOST_BLOCKS, false);
    for sharers in by_gpu.chunk_by(|a, b| a.uuid == b.uuid) {
        let parts = if sharers.len() == 1 { 4 } else { sharers.len() };
        blocks = sharers
            .iter()
            .fold(blocks, |least, offer| least.min(offer.max_blocks).min(offer.processors / parts));
        gives_way |= sharers.iter().any(|offer| offer.time_sliced && offer.process != sharers[0].process);
    }
    (blocks.max(1), gives_way)
}

/// The ranks of this node that may share device memory, and what came of trying.
pub(crate) struct Peers {
    /// Kernels number them by their place here.
    pub ranks: Vec<usize>,
    /// This rank's place.
    pub index: usize,
    pub shape: Shape,
    /// The places in ring order, from this rank's.
    pub ring: [u8; MAX_RANKS],
    /// Whether collectives go through host memory.
    pub staged: bool,
    /// Whether any of them is on another GPU.
    pub span_gpus: bool,
    memory: Vec<Option<Held>>,
}

impl Peers {
    /// Every rank of `group` calls this, with every rank's offer.
    pub(crate) fn connect(group: &dyn Group, offers: &[Offer], stream: &Stream) -> Result<Self> {
        let topology = group.topology();
        let (rank, (blocks, gives_way)) = (topology.rank(), budget(offers));
        let shares =
            topology.local_size() <= MAX_RANKS && offers.iter().all(|offer| offer.allows_peer_access);
        let ranks = if shares { topology.local_ranks().to_vec() } else { vec![rank] };
        let (index, size) = (ranks.partition_point(|&other| other < rank), ranks.len());

        let mut memory = share(group, stream, blocks * BLOCK_BYTES, &ranks)?;
        let mapped = memory.iter().enumerate().map(|(place, held)| u32::from(held.is_some()) << place).sum();
        let mapped: Vec<u32> = agree(group, Ok(mapped))?;
        let links = mutual(&ranks.iter().map(|&other| mapped[other]).collect::<Vec<_>>());
        (0..size).filter(|place| links[index] >> place & 1 == 0).for_each(|place| memory[place] = None);

        let complete = links.iter().all(|linked| linked.count_ones() as usize == size);
        let direct = complete && !offers.iter().any(|offer| offer.wants_ring);
        let order = find_ring(&links).filter(|_| !direct);
        let mut ring = [0; MAX_RANKS];
        for (to, &place) in
            ring.iter_mut().zip(order.iter().flatten().cycle().skip_while(|&&place| place != index))
        {
            *to = place as u8;
        }
        Ok(Self {
            index,
            shape: Shape { size, blocks, ring: order.is_some(), gives_way },
            ring,
            staged: size < topology.size() || !complete && order.is_none(),
            span_gpus: ranks.iter().any(|&other| offers[other].uuid != offers[rank].uuid),
            ranks,
            memory,
        })
    }

    /// The blocks of the rank at `place`, if both of us have mapped the other's.
    pub(crate) fn address(&self, place: usize) -> Option<u64> {
        self.memory.get(place)?.as_ref().map(Held::address)
    }

    /// The place of `rank`, if messages to it go through device memory.
    pub(crate) fn linked(&self, rank: usize) -> Option<usize> {
        self.ranks.binary_search(&rank).ok().filter(|&place| self.memory[place].is_some())
    }

    /// How collectives travel, for people.
    pub(crate) fn route(&self) -> &'static str {
        match () {
            () if self.staged => "pinned host memory",
            () if self.shape.ring => "a ring of peer memory",
            () => "peer memory",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ranks on H100s, as (GPU, process).
    fn on_h100(ranks: &[(u8, u32)], time_sliced: bool) -> (usize, bool) {
        let offer = |&(gpu, process): &(u8, u32)| Offer {
            uuid: [gpu; 16],
            process,
            processors: 132,
            time_sliced,
            max_blocks: MOST_BLOCKS,
            allows_peer_access: true,
            wants_ring: false,
        };
        budget(&ranks.iter().map(offer).collect::<Vec<_>>())
    }

    #[test]
    fn ranks_divide_a_shared_gpu_and_give_way_only_to_other_processes() {
        assert_eq!(on_h100(&[(0, 1), (1, 2)], true), (32, false));
        assert_eq!(on_h100(&[(0, 1), (1, 2), (0, 3)], true), (32, true));
        assert_eq!(on_h100(&[(0, 1); 8], true), (16, false));
        assert_eq!(on_h100(&(0..200).map(|process| (0, process)).collect::<Vec<_>>(), false), (1, false));
    }
}
