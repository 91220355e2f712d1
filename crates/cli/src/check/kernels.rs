//! The rows of `allfold check` for communication from inside kernels.

use std::time::Duration;

use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use allfold_gpu::{Gpu, Stream};
use allfold_gpu_shmem::{DeviceHeap, DeviceKernel};
use serde_json::json;

use super::Row;
use crate::bench::timing::seconds;

pub(super) const SOURCE: &str = include_str!("../../kernels/check.cu");
const BUDGET: Duration = Duration::from_millis(100);
/// The words that each multiprocessor puts, so that the buffers are several times the size of the cache.
const BULK_WORDS: usize = 1 << 18;

#[repr(C)]
struct PingPong {
    words: [*mut u64; 3],
    first: u64,
    count: u64,
    is_fenced: bool,
}

#[repr(C)]
struct BulkPut {
    to: *mut u64,
    from: *mut u64,
    bytes: usize,
}

struct Bench<'a> {
    world: &'a Communicator,
    heap: &'a DeviceHeap,
    stream: Stream,
    /// Whether the two ends are on one node.
    is_intra_node: bool,
}

pub(super) fn rows(world: &Communicator, gpu: &Gpu) -> Result<Vec<Row>> {
    let (properties, topology) = (gpu.context().properties()?, raw::topology(world));
    let mut processors = [properties.processors as u64];
    world.all_reduce_in_place(&mut processors, allfold_core::ReduceOp::Min)?;
    let (processors, is_intra_node) =
        (processors[0] as usize, topology.node_of(0) == topology.node_of(world.size() - 1));
    let words = BULK_WORDS * if is_intra_node { processors } else { processors.min(16) };
    let heap = &DeviceHeap::new(world, gpu, 16 * words + 4096)?;
    let [with_signal, bare_flag, bulk_put] =
        heap.compile(SOURCE, ["with_signal", "bare_flag", "bulk_put"])?;
    let bench = Bench { world, heap, stream: Stream::new(gpu)?, is_intra_node };
    // Between nodes, the kernel that applies remote requests needs a multiprocessor too.
    let grid = [
        if is_intra_node { 8 * processors } else { processors.div_ceil(8) },
        properties.max_threads.min(256),
    ];
    Ok(vec![
        bench.latency(&with_signal, &bare_flag)?,
        bench.bandwidth(&bulk_put, words, grid.map(|it| it as u32))?,
    ])
}

impl Bench<'_> {
    fn latency(&self, with_signal: &DeviceKernel, bare_flag: &DeviceKernel) -> Result<Row> {
        let (Self { world, heap, stream, .. }, words) = (self, self.heap.allocate::<u64>(96)?);
        let mut ping_pong = PingPong {
            words: [0, 32, 64].map(|index| words.as_ptr().wrapping_add(index)),
            first: 1,
            count: 0,
            is_fenced: false,
        };
        let mut one_way = |kernel: &DeviceKernel, is_fenced| {
            ping_pong.is_fenced = is_fenced;
            let round_trips = |count| {
                (ping_pong.first, ping_pong.count) = (ping_pong.first + ping_pong.count, count as u64);
                if world.rank() == 0 || world.rank() == world.size() - 1 {
                    // SAFETY: the kernels stay within the three words, and we wait for them.
                    unsafe { kernel.launch(1, 1, &ping_pong, stream) }?;
                }
                heap.synchronize(stream)
            };
            seconds(world, BUDGET, round_trips).map(|round_trip| round_trip / 2.0)
        };
        let signal = one_way(with_signal, false)?;
        let mut bare = |is_fenced| self.is_intra_node.then(|| one_way(bare_flag, is_fenced)).transpose();
        let (fenced, unfenced) = (bare(true)?, bare(false)?);
        let beside = fenced.zip(unfenced).map_or(String::new(), |(fenced, unfenced)| {
            format!(", a bare flag {:.2} µs, or {:.2} with no fence", fenced * 1e6, unfenced * 1e6)
        });
        Ok(Row {
            name: "kernel put with signal".into(),
            summary: format!("{:7.2} µs one way{beside}", signal * 1e6),
            passed: words.to_vec(stream)?[64] == 0,
            figures: json!({ "seconds": signal, "flag_seconds": fenced, "unfenced_flag_seconds": unfenced }),
        })
    }

    fn bandwidth(&self, kernel: &DeviceKernel, words: usize, [blocks, threads]: [u32; 2]) -> Result<Row> {
        let Self { world, heap, stream, .. } = self;
        let (to, from, bytes) = (heap.allocate::<u64>(words)?, heap.allocate::<u64>(words)?, 8 * words);
        let pattern = || (1..=words as u64).map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        if world.rank() == 0 {
            from.write(&pattern().collect::<Vec<_>>(), stream)?;
        }
        let rate = |once: &dyn Fn() -> Result<()>| {
            let repeat = |count| {
                if world.rank() == 0 {
                    for _ in 0..count {
                        once()?;
                    }
                }
                heap.synchronize(stream)
            };
            seconds(world, BUDGET, repeat).map(|seconds| bytes as f64 / seconds / 1e9)
        };
        // SAFETY: both buffers have these bytes, in whole pieces, and we wait for the kernel.
        let put = rate(&|| unsafe {
            kernel.launch(blocks, threads, &BulkPut { to: to.as_ptr(), from: from.as_ptr(), bytes }, stream)
        })?;
        heap.barrier()?;
        let passed = world.rank() != world.size() - 1 || to.to_vec(stream)?.into_iter().eq(pattern());
        // SAFETY: both buffers have these bytes, and we wait for the copy.
        let copy = rate(&|| unsafe { stream.raw().copy(to.as_ptr() as u64, from.as_ptr() as u64, bytes) })?;
        Ok(Row {
            name: "kernel put".into(),
            summary: format!("{put:7.2} GB/s at {} MiB, a copy within the GPU {copy:.2} GB/s", bytes >> 20),
            passed,
            figures: json!({ "bytes": bytes, "gbps": put, "copy_gbps": copy }),
        })
    }
}
