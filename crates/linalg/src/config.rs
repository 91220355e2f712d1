//! The choice of back end for a job's ranks: the CPU with a BLAS, or a GPU for each rank.

use allfold_coll::{Communicator, agree};
use allfold_core::{DeviceChoice, ReduceOp, Result, Settings};
use allfold_gpu::{Context, Gpu, Stream};
use allfold_sys::UsableMemory;
use allfold_sys::requested_threads;

use crate::gpu::Streamer;
use crate::{Blas, Cpu, GpuBackend};

/// The address space that is mapped for each core: two threads' stacks and packing buffers, and the buffers of a
/// BLAS library.
const THREAD_MAPPINGS: u64 = 16 << 20;
const VENDOR_MAPPINGS: u64 = 128 << 20;
/// The address space that a job maps when it starts, and at most as much again as its buffers grow: for each
/// rank of the node, and for a network.
const SEGMENT_MAPPINGS: u64 = 10 << 20;
const NETWORK_MAPPINGS: u64 = 32 << 20;

/// The GPU that a rank uses.
#[derive(Clone, Copy)]
pub(crate) struct GpuChoice {
    pub(crate) context: Context,
    /// How many ranks use it.
    pub(crate) sharers: usize,
}

impl GpuChoice {
    /// Assigns each node's GPUs to its ranks, round-robin. If any rank has none, no rank uses one, unless
    /// `ALLFOLD_DEVICE=gpu` makes that an error. Collective.
    pub(crate) fn choose(comm: &Communicator) -> Result<Option<Self>> {
        let open = || {
            let context = Gpu::open(comm.local_rank() % BackendConfig::gpu_count()?.max(1))?.context();
            let stream = Stream::in_context(context)?;
            // SAFETY: `blas` is dropped before `stream`, which it uses.
            let blas = unsafe { allfold_gpu::Blas::new(stream.raw()) };
            blas.and_then(|_| Ok((context, context.properties()?.uuid)))
        };
        let choose = || match Settings::from_env()?.device {
            DeviceChoice::Gpu => open().map(Some),
            _ if BackendConfig::gpu_count()? == 0 => Ok(None),
            _ => Ok(open().inspect_err(|cause| allfold_core::warn!("the GPU is not used: {cause}")).ok()),
        };
        let gpu = agree(comm, choose())?;
        let mut all_have = [u8::from(gpu.is_some())];
        comm.all_reduce_in_place(&mut all_have, ReduceOp::Min)?;
        let Some((context, uuid)) = gpu.filter(|_| all_have == [1]) else { return Ok(None) };
        let mut uuids = vec![[0; 16]; comm.size()];
        comm.all_gather(&uuid, uuids.as_flattened_mut())?;
        Ok(Some(Self { context, sharers: uuids.iter().filter(|&&other| other == uuid).count() }))
    }
}

/// A back end of either kind. [`with_backend`](crate::with_backend) uses it.
pub enum AnyBackend {
    /// Matrices are in host memory.
    Cpu(Box<Cpu>),
    /// Matrices are in device memory.
    Gpu(Box<GpuBackend>),
}

/// Evaluates an expression with the back end in a `Result<AnyBackend>`, while the calling thread is bound to
/// its core.
#[macro_export]
macro_rules! with_backend {
    ($any_backend:expr, |$backend:ident| $body:expr) => {
        $any_backend.and_then(|any_backend| match &any_backend {
            $crate::AnyBackend::Cpu(backend) => {
                let $backend = &**backend;
                $backend.bound(|| $body)
            }
            $crate::AnyBackend::Gpu(backend) => {
                let $backend = &**backend;
                $crate::Backend::cpu($backend).bound(|| $body)
            }
        })
    };
}

/// The back end that `ALLFOLD_DEVICE` and `ALLFOLD_BLAS` select on this rank.
///
/// The default is the CPU, with the embedded kernels.
#[derive(Clone, Default)]
pub struct BackendConfig {
    blas: Blas,
    gpu: Option<GpuChoice>,
    host_matrices: bool,
}

impl BackendConfig {
    /// How many GPUs this process may use. It opens none.
    pub fn gpu_count() -> Result<usize> {
        match Settings::from_env()?.device {
            DeviceChoice::Cpu => Ok(0),
            DeviceChoice::Auto => Ok(Gpu::count().unwrap_or(0)),
            DeviceChoice::Gpu => Gpu::count(),
        }
    }

    /// The configuration that rank 0 of `ranks` would get, if they were started on this machine.
    pub fn predict(ranks: usize) -> Result<Self> {
        let gpus = Self::gpu_count()?;
        let gpu = (gpus > 0).then(|| {
            Gpu::open(0).map(|gpu| GpuChoice { context: gpu.context(), sharers: ranks.div_ceil(gpus) })
        });
        Ok(Self { blas: Blas::from_env()?, gpu: gpu.transpose()?, host_matrices: false })
    }

    /// Chooses the configuration of each rank of `comm`. Collective.
    pub fn choose(comm: &Communicator) -> Result<Self> {
        Ok(Self { blas: agree(comm, Blas::from_env())?, gpu: GpuChoice::choose(comm)?, host_matrices: false })
    }

    /// Sets whether matrices stay in host memory even if a GPU multiplies them.
    #[must_use]
    pub fn with_host_matrices(self, host_matrices: bool) -> Self {
        Self { host_matrices, ..self }
    }

    /// Whether a GPU computes.
    pub fn has_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// How many ranks use this rank's GPU.
    pub fn sharers(&self) -> usize {
        self.gpu.map_or(1, |gpu| gpu.sharers)
    }

    /// The free bytes of this rank's GPU.
    pub fn gpu_bytes(&self) -> Result<Option<u64>> {
        self.gpu.map(|gpu| Ok(gpu.context.memory()?.0 as u64)).transpose()
    }

    /// The smallest inner dimension k at which products run at their full rate.
    pub fn kc(&self) -> usize {
        if self.has_gpu() { crate::gpu::KC } else { crate::cpu::KC }
    }

    /// How many threads each of `local_ranks` would get, if they divided this process's cores.
    pub fn predicted_threads(local_ranks: usize) -> Result<usize> {
        Ok(requested_threads()?.unwrap_or((allfold_sys::cores().len() / local_ranks).max(1)))
    }

    /// What will be left of `memory` once one of `local_ranks` has joined its job, unless it `has_joined`,
    /// and has started its back end.
    pub fn memory_after_start(
        &self,
        memory: UsableMemory,
        local_ranks: usize,
        has_joined: bool,
        networked: bool,
    ) -> Result<UsableMemory> {
        let library = if matches!(self.blas, Blas::Vendor(_)) { VENDOR_MAPPINGS } else { 0 };
        // A launcher may have bound the rank to its share already, or left it the whole machine.
        let cores = (allfold_sys::machine_cores() / local_ranks.max(1)).min(allfold_sys::cores().len());
        let threads = requested_threads()?.unwrap_or(cores.max(1)) as u64 * (THREAD_MAPPINGS + library);
        let times = if has_joined { 1 } else { 2 };
        let network = if networked { times * NETWORK_MAPPINGS } else { 0 };
        Ok(memory.after_mapping(threads + network, times * local_ranks as u64 * SEGMENT_MAPPINGS))
    }

    /// Starts the back end of each rank of `comm`, which divide their cores. Collective.
    pub fn start(&self, comm: &Communicator) -> Result<AnyBackend> {
        let cpu = Cpu::for_rank(comm, self.blas.clone())?;
        let any_backend = match self.gpu {
            None => Ok(AnyBackend::Cpu(cpu.into())),
            Some(GpuChoice { context, sharers }) if self.host_matrices => Streamer::new(context, sharers)
                .map(|streamer| AnyBackend::Cpu(cpu.streaming(streamer).into())),
            Some(gpu) => {
                GpuBackend::connected(comm, gpu.context, cpu).map(|device| AnyBackend::Gpu(device.into()))
            }
        };
        agree(comm, any_backend)
    }
}
