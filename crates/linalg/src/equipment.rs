//! What the ranks of a job compute with: cores and a BLAS, or each a GPU.

use allfold_base::{DeviceChoice, ReduceOp, Result, Settings};
use allfold_coll::Communicator;
use allfold_gpu::{Context, Gpu, Stream};
use allfold_host::UsableMemory;

use crate::agreement::agree;
use crate::cpu::requested_threads;
use crate::gpu::Streamer;
use crate::{Blas, Cpu, Device};

/// The address space that a thread maps: a stack and packing buffers, and the buffers of a BLAS library.
const THREAD_MAPPINGS: u64 = 14 << 20;
const VENDOR_MAPPINGS: u64 = 128 << 20;
/// The address space that a communicator maps: for each rank of the node, and for a network.
const SEGMENT_MAPPINGS: u64 = 8 << 20;
const NETWORK_MAPPINGS: u64 = 32 << 20;

/// A rank's GPU.
#[derive(Clone, Copy)]
pub(crate) struct Card {
    pub(crate) context: Context,
    /// The ranks that use it.
    pub(crate) sharers: usize,
}

impl Card {
    /// Deals each node's GPUs to its ranks. Unless `ALLFOLD_DEVICE` insists, all do without if one
    /// has none. Collective.
    pub(crate) fn choose(comm: &Communicator) -> Result<Option<Self>> {
        let open = || {
            let context = Gpu::open(comm.local_rank() % Equipment::gpu_count()?.max(1))?.context();
            let stream = Stream::in_context(context)?;
            // SAFETY: the stream is dropped last.
            let blas = unsafe { allfold_gpu::Blas::new(stream.raw()) };
            blas.and_then(|_| Ok((context, context.properties()?.uuid)))
        };
        let choose = || match Settings::from_env()?.device {
            DeviceChoice::Gpu => open().map(Some),
            _ if Equipment::gpu_count()? == 0 => Ok(None),
            _ => Ok(open().inspect_err(|cause| allfold_base::warn!("the GPU is not used: {cause}")).ok()),
        };
        let card = agree(comm, choose())?;
        let mut all_have = [u8::from(card.is_some())];
        comm.all_reduce_in_place(&mut all_have, ReduceOp::Min)?;
        let Some((context, uuid)) = card.filter(|_| all_have == [1]) else { return Ok(None) };
        let mut uuids = vec![[0; 16]; comm.size()];
        comm.all_gather(&uuid, uuids.as_flattened_mut())?;
        Ok(Some(Self { context, sharers: uuids.iter().filter(|&&other| other == uuid).count() }))
    }
}

/// A back end of either kind. [`with_backend`](crate::with_backend) uses it.
pub enum Processor {
    /// Matrices are in host memory.
    Cpu(Box<Cpu>),
    /// Matrices are in device memory.
    Gpu(Box<Device>),
}

/// Evaluates an expression with the back end of a `Result<Processor>`, on the rank's own core.
#[macro_export]
macro_rules! with_backend {
    ($processor:expr, |$backend:ident| $body:expr) => {
        $processor.and_then(|processor| match &processor {
            $crate::Processor::Cpu(backend) => {
                let $backend = &**backend;
                $backend.bound(|| $body)
            }
            $crate::Processor::Gpu(backend) => {
                let $backend = &**backend;
                $crate::Backend::cpu($backend).bound(|| $body)
            }
        })
    };
}

/// What `ALLFOLD_DEVICE` and `ALLFOLD_BLAS` come to on this rank.
///
/// The default is the cores, with the embedded kernels.
#[derive(Clone, Default)]
pub struct Equipment {
    blas: Blas,
    card: Option<Card>,
    host_matrices: bool,
}

impl Equipment {
    /// How many GPUs this process may use. It opens none.
    pub fn gpu_count() -> Result<usize> {
        match Settings::from_env()?.device {
            DeviceChoice::Cpu => Ok(0),
            DeviceChoice::Auto => Ok(Gpu::count().unwrap_or(0)),
            DeviceChoice::Gpu => Gpu::count(),
        }
    }

    /// What the first of `ranks` would have, if they were started on this machine.
    pub fn foresee(ranks: usize) -> Result<Self> {
        let gpus = Self::gpu_count()?;
        let card = (gpus > 0)
            .then(|| Gpu::open(0).map(|gpu| Card { context: gpu.context(), sharers: ranks.div_ceil(gpus) }));
        Ok(Self { blas: Blas::from_env()?, card: card.transpose()?, host_matrices: false })
    }

    /// Collective.
    pub fn choose(comm: &Communicator) -> Result<Self> {
        Ok(Self { blas: agree(comm, Blas::from_env())?, card: Card::choose(comm)?, host_matrices: false })
    }

    /// Says whether matrices stay in host memory even if a GPU multiplies them.
    #[must_use]
    pub fn with_host_matrices(self, host_matrices: bool) -> Self {
        Self { host_matrices, ..self }
    }

    /// Whether a GPU computes.
    pub fn has_gpu(&self) -> bool {
        self.card.is_some()
    }

    /// The ranks that use this rank's GPU.
    pub fn sharers(&self) -> usize {
        self.card.map_or(1, |card| card.sharers)
    }

    /// The free bytes of this rank's GPU.
    pub fn gpu_bytes(&self) -> Result<Option<u64>> {
        self.card.map(|card| Ok(card.context.memory()?.0 as u64)).transpose()
    }

    /// The least depth at which products run at their full rate.
    pub fn depth(&self) -> usize {
        if self.has_gpu() { crate::gpu::DEPTH } else { crate::cpu::DEPTH }
    }

    /// The threads of each of `local_ranks`, if this process started them on its cores.
    pub fn foreseen_threads(local_ranks: usize) -> Result<usize> {
        Ok(requested_threads()?.unwrap_or((allfold_host::cores().len() / local_ranks).max(1)))
    }

    /// What will be left of `memory` once one of `local_ranks` has started its back end, and has made so
    /// many more `communicators`.
    pub fn memory_after_start(
        &self,
        memory: UsableMemory,
        local_ranks: usize,
        communicators: u64,
        networked: bool,
    ) -> Result<UsableMemory> {
        let library = if matches!(self.blas, Blas::Vendor(_)) { VENDOR_MAPPINGS } else { 0 };
        // A launcher may have bound the rank to its share already, or left it the whole machine.
        let cores = (allfold_host::machine_cores() / local_ranks.max(1)).min(allfold_host::cores().len());
        let threads = requested_threads()?.unwrap_or(cores.max(1)) as u64 * (THREAD_MAPPINGS + library);
        let network = if networked { communicators * NETWORK_MAPPINGS } else { 0 };
        Ok(memory.after_mapping(threads + network, communicators * local_ranks as u64 * SEGMENT_MAPPINGS))
    }

    /// Starts the back end of each rank of `comm`, which divide their cores. Collective.
    pub fn processor(&self, comm: &Communicator) -> Result<Processor> {
        let cpu = Cpu::for_rank(comm, self.blas.clone())?;
        let processor = match self.card {
            None => Ok(Processor::Cpu(cpu.into())),
            Some(Card { context, sharers }) if self.host_matrices => {
                Streamer::new(context, sharers).map(|streamer| Processor::Cpu(cpu.streaming(streamer).into()))
            }
            Some(card) => Device::new(card.context, cpu).map(|device| Processor::Gpu(device.into())),
        };
        agree(comm, processor)
    }
}
