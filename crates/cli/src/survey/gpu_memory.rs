//! The bandwidth of each GPU's memory, and of its link to the host.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use allfold_coll::{Communicator, agree, raw};
use allfold_core::Result;
use allfold_gpu::{DeviceBuffer, Gpu, Pinned, Stream};

use super::metric::{Contribution, Kind, Metric};
use super::{count_wrong, fill};

/// The bytes of a device buffer for each multiprocessor, so that it is several times the size of the cache.
const BYTES_PER_PROCESSOR: usize = 4 << 20;
/// The bytes of a copy between the host and the GPU.
const PIECE_BYTES: usize = 16 << 20;
const PIECE_WORDS: usize = PIECE_BYTES / size_of::<u64>();

/// The GPUs that one rank tests: their indices and PCI addresses. Each GPU that any rank sees has one tester.
pub(crate) struct OwnGpus(Vec<(usize, String)>);

impl OwnGpus {
    /// For a job whose ranks all have a GPU. Collective.
    pub(crate) fn assign(world: &Communicator) -> Result<Self> {
        let node = raw::topology(world).node_of(world.rank()) as u32;
        let node = raw::split(world, Some(node))?.expect("every rank has a colour");
        let own = agree(world, Gpu::bus_ids())?;
        let seen = allfold_bootstrap::all_gather_result(&raw::oob(&node), Ok(own.clone()))?;
        let testers = testers(&seen);
        let is_ours = |(_, bus_id): &(usize, String)| testers[bus_id.as_str()] == node.rank();
        let mut gpus: Vec<_> = own.into_iter().enumerate().filter(is_ours).collect();
        // The MIG instances of a GPU have one address.
        gpus.dedup_by(|a, b| a.1 == b.1);
        Ok(Self(gpus))
    }

    /// Copies for about `budget` within each GPU, and as long over its link. Collective.
    pub(crate) fn measure(&self, world: &Communicator, budget: Duration) -> Result<[Metric; 2]> {
        let (mut memory, mut link) = (Vec::new(), Vec::new());
        let mut test_all = || {
            for (index, bus_id) in &self.0 {
                let contribution = |Copies { gbps, errors }| Contribution {
                    part: Some(format!("GPU {bus_id}")),
                    cores: None,
                    rate: gbps,
                    errors,
                };
                let mut tester = Tester::new(Gpu::open(*index)?)?;
                link.push(contribution(tester.host_link(budget)?));
                memory.push(contribution(tester.memory(budget)?));
            }
            Ok(())
        };
        world.barrier()?;
        agree(world, test_all())?;
        Ok([Metric::gather(world, Kind::GpuMemory, memory)?, Metric::gather(world, Kind::GpuHostLink, link)?])
    }
}

/// The local rank that tests each GPU, given the GPUs that each sees. It is the first rank that computes on that
/// GPU, or else the first that sees it.
fn testers(seen: &[Vec<String>]) -> BTreeMap<&str, usize> {
    let mut testers = BTreeMap::new();
    for (rank, bus_ids) in seen.iter().enumerate() {
        testers.entry(bus_ids[rank % bus_ids.len()].as_str()).or_insert(rank);
    }
    for (rank, bus_ids) in seen.iter().enumerate() {
        for bus_id in bus_ids {
            testers.entry(bus_id).or_insert(rank);
        }
    }
    testers
}

struct Copies {
    gbps: f64,
    /// Wrong words.
    errors: u64,
}

/// Each test copies the same data back and forth. A wrong word stays wrong, so one verification covers all copies.
struct Tester {
    /// Of `host`, and dropped before it.
    _pinned: Pinned,
    host: Vec<u64>,
    device: [DeviceBuffer<u64>; 2],
    stream: Stream,
}

impl Tester {
    fn new(gpu: Gpu) -> Result<Self> {
        let (context, stream) = (gpu.context(), Stream::new(&gpu)?);
        let bytes = (BYTES_PER_PROCESSOR * context.properties()?.processors).min(context.memory()?.0 / 4);
        let buffer = || DeviceBuffer::zeroed((bytes / PIECE_BYTES).max(1) * PIECE_WORDS, &stream);
        let (device, mut host) = ([buffer()?, buffer()?], vec![0; PIECE_WORDS]);
        fill(&mut host, 0);
        // SAFETY: `host` is never resized, and is dropped after `_pinned`.
        let _pinned = unsafe { Pinned::new(context, host.as_mut_ptr().cast(), PIECE_BYTES) }?;
        Ok(Self { _pinned, host, device, stream })
    }

    /// Copies `host` to the first device buffer from word `first` on, or else back. Returns the time taken.
    fn transfer(&mut self, first: usize, to_device: bool) -> Result<Duration> {
        let (host, device) =
            (self.host.as_mut_ptr() as u64, self.device[0].as_ptr().wrapping_add(first) as u64);
        let (to, from) = if to_device { (device, host) } else { (host, device) };
        let start = Instant::now();
        // SAFETY: the device buffer is a whole number of pieces, `first` begins one, and the call waits.
        unsafe { self.stream.raw().copy_and_wait(to, from, PIECE_BYTES) }?;
        Ok(start.elapsed())
    }

    /// The rate in the slower direction.
    fn host_link(&mut self, budget: Duration) -> Result<Copies> {
        fill(&mut self.host, 0);
        self.transfer(0, true)?;
        self.host.fill(0);
        self.transfer(0, false)?;
        let (mut up, mut down, mut trips) = (Duration::ZERO, Duration::ZERO, 0);
        while trips == 0 || up + down < budget {
            up += self.transfer(0, true)?;
            down += self.transfer(0, false)?;
            trips += 1;
        }
        let gbps = (trips * PIECE_BYTES) as f64 / up.max(down).as_secs_f64() / 1e9;
        Ok(Copies { gbps, errors: count_wrong(&self.host, 0) })
    }

    /// The rate of reads and writes together, as STREAM counts a copy.
    fn memory(&mut self, budget: Duration) -> Result<Copies> {
        let words = self.device[0].len();
        for first in (0..words).step_by(PIECE_WORDS) {
            fill(&mut self.host, first);
            self.transfer(first, true)?;
        }
        let ([a, b], bytes) = (self.device.each_ref().map(|it| it.as_ptr() as u64), words * size_of::<u64>());
        let (stream, mut trips) = (self.stream.raw(), 0);
        // SAFETY: both buffers have `bytes`, and dropping them waits for all work.
        let copy = |to, from| unsafe { stream.copy(to, from, bytes) };
        copy(b, a)?;
        // SAFETY: as above. From here on the data can only be right if the copies have moved it.
        unsafe { stream.zero(a, bytes) }?;
        stream.synchronize()?;
        let start = Instant::now();
        while trips == 0 || start.elapsed() < budget {
            copy(a, b)?;
            copy(b, a)?;
            stream.synchronize()?;
            trips += 1;
        }
        let gbps = (4 * trips * bytes) as f64 / start.elapsed().as_secs_f64() / 1e9;
        copy(a, b)?;
        let mut errors = 0;
        for first in (0..words).step_by(PIECE_WORDS) {
            self.transfer(first, false)?;
            errors += count_wrong(&self.host, first);
        }
        Ok(Copies { gbps, errors })
    }
}

#[test]
fn every_gpu_has_one_tester_however_they_are_shared_out() {
    let testers = |seen: &[&str]| {
        let seen: Vec<Vec<String>> =
            seen.iter().map(|gpus| gpus.chars().map(String::from).collect()).collect();
        testers(&seen).into_values().collect::<Vec<_>>()
    };
    assert_eq!(testers(&["abcd"]), [0, 0, 0, 0]);
    assert_eq!(testers(&["ab", "ab", "ab"]), [0, 1]);
    assert_eq!(testers(&["b", "a"]), [1, 0]);
    assert_eq!(testers(&["ab", "cd"]), [0, 0, 1, 1]);
}
