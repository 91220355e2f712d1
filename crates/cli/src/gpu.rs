//! A rank's GPU, and collectives timed on it.

use std::time::Duration;

use allfold_bootstrap::all_gather_result;
use allfold_coll::{Communicator, raw};
use allfold_core::{ReduceOp, Result, ensure};
use allfold_gpu::{DeviceBuffer, Gpu, Stream, as_chosen};
use allfold_gpu_coll::{Call, DeviceCommunicator, Kind, Signature, Transfer};

use crate::bench::collective::{Case, Collective};
use crate::bench::timing::{self, Sample};

/// This rank's GPU, if `--device` or `ALLFOLD_DEVICE` allows one and every rank has one. The ranks of
/// a node take its GPUs in turn. Every rank calls this.
pub(crate) fn choose(world: &Communicator) -> Result<Option<Gpu>> {
    let count = as_chosen(Gpu::count).map(|count| count.unwrap_or(0));
    let counts: Vec<usize> = all_gather_result(&raw::oob(world), count)?;
    (!counts.contains(&0)).then(|| Gpu::open(world.local_rank() % counts[world.rank()])).transpose()
}

/// What a rank needs to run collectives on its GPU.
pub(crate) struct OnGpu<'a> {
    world: &'a Communicator,
    gpu: Gpu,
    comm: DeviceCommunicator,
    stream: Stream,
}

impl<'a> OnGpu<'a> {
    pub(crate) fn new(world: &'a Communicator, gpu: Gpu) -> Result<Self> {
        Ok(Self { world, gpu, stream: Stream::new(&gpu)?, comm: DeviceCommunicator::new(world, &gpu)? })
    }

    /// "NVIDIA H200: GPU 0, through peer memory, at most 32 blocks".
    pub(crate) fn describe(&self) -> Result<String> {
        Ok(format!("{}: {}", self.gpu.name()?, self.comm.raw().describe()))
    }

    /// Refuses buffers of `bytes` that this GPU cannot hold.
    pub(crate) fn check_free_memory(&self, bytes: usize) -> Result<()> {
        let (needed, (free, _)) = (bytes.saturating_mul(2), self.gpu.context().memory()?);
        ensure!(needed <= free, InvalidArgument, "--max needs {needed} bytes of a GPU that has {free} free");
        Ok(())
    }

    /// Times the case for about `budget`, then verifies one more call.
    pub(crate) fn measure(&self, case: &Case, budget: Duration) -> Result<Sample> {
        let (input, mut output) = self.buffers(case)?;
        let seconds =
            timing::seconds(self.world, budget, |calls| self.run(case, calls, &input, &mut output))?;
        output.write(&vec![0; output.len()], &self.stream)?;
        self.run(case, 1, &input, &mut output)?;
        case.sample(self.world, seconds, &output.to_vec(&self.stream)?)
    }

    /// Makes one call, and counts this rank's wrong elements.
    pub(crate) fn verify(&self, case: &Case) -> Result<usize> {
        let (input, mut output) = self.buffers(case)?;
        self.run(case, 1, &input, &mut output)?;
        Ok(case.errors(&output.to_vec(&self.stream)?))
    }

    fn buffers(&self, case: &Case) -> Result<(DeviceBuffer<u8>, DeviceBuffer<u8>)> {
        let input = DeviceBuffer::from_slice(&case.input(), &self.stream)?;
        Ok((input, DeviceBuffer::zeroed(case.output_bytes(), &self.stream)?))
    }

    /// Enqueues the case `calls` times on the buffers that were made for it, and waits.
    fn run(
        &self,
        case: &Case,
        calls: usize,
        input: &DeviceBuffer<u8>,
        output: &mut DeviceBuffer<u8>,
    ) -> Result<()> {
        let Case { collective, count, data_type, op, .. } = *case;
        let (send, recv) = (input.as_ptr() as u64, output.as_ptr() as u64);
        let (rank, ranks) = (self.world.rank(), self.world.size());
        let (device, stream) = (self.comm.raw(), self.stream.as_raw());
        let transfers = [
            Transfer { sends: true, peer: (rank + 1) % ranks, data: send, count, data_type },
            Transfer { sends: false, peer: (rank + ranks - 1) % ranks, data: recv, count, data_type },
        ];
        let call = Kind::ALL.into_iter().find(|kind| kind.name() == collective.name()).map(|kind| {
            let op = if kind.reduces() { op } else { ReduceOp::Sum };
            Call { signature: Signature { kind, count, data_type, op, root: 0 }, send, recv, factor: None }
        });
        // SAFETY: the buffers have the case's lengths and are on the stream's GPU, and we wait for the work.
        let enqueued = (0..calls).try_for_each(|_| unsafe {
            match &call {
                Some(call) => device.enqueue(call, stream),
                None if collective == Collective::Barrier => self.comm.barrier(&self.stream),
                None => device.exchange(&transfers, stream),
            }
        });
        enqueued.and(self.comm.synchronize(&self.stream))
    }
}
