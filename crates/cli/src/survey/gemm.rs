//! Each node's GEMM rate: all ranks multiply matrices of their own at once.

use std::time::{Duration, Instant};

use allfold_coll::{Communicator, agree, raw};
use allfold_core::{ReduceOp, Result};
use allfold_gpu::Gpu;
use allfold_linalg::{Backend, BackendConfig, Layout, Op, Sample, Session, with_backend};

use super::injected;
use super::metric::{Contribution, Kind, Metric};
use crate::memory::RankMemory;

const BUDGET: Duration = Duration::from_millis(400);
/// The most products that one verification covers. More would dilute an error, and add rounding errors.
const MAX_PRODUCTS: usize = 1024;

/// The largest order at which so many `matrices` take half of a rank's memory. The rest is for buffers.
pub(crate) fn largest_order(memory: &RankMemory, backend_config: &BackendConfig, matrices: f64) -> usize {
    if backend_config.has_gpu() {
        return usize::MAX;
    }
    let elements = memory.bytes as f64 / 2.0 / size_of::<f64>() as f64;
    ((elements / matrices).sqrt() as usize / 64).max(1) * 64
}

/// The GEMM rates of a job's nodes.
pub(crate) struct NodeRates {
    pub metric: Metric,
    /// The name of the BLAS.
    pub backend: String,
    /// The sum over all nodes. Every rank has it.
    pub job_gflops: f64,
}

/// Collective.
pub(crate) fn measure(world: &Communicator, backend_config: &BackendConfig) -> Result<NodeRates> {
    let fitting = largest_order(&RankMemory::for_matrices(world, backend_config)?, backend_config, 2.0);
    with_backend!(backend_config.start(world), |backend| {
        world.barrier()?;
        let order = fitting.min(injected::size(backend.full_rate_order() / 2));
        let gflops = agree(world, backend.gemm_rates(order, injected::budget(BUDGET)))?.mean / 1e9;
        let mut sum = [gflops];
        world.all_reduce_in_place(&mut sum, ReduceOp::Sum)?;
        Ok(NodeRates {
            metric: gather(world, backend, gflops, 0)?,
            backend: backend.name(),
            job_gflops: sum[0],
        })
    })
}

fn gather<B: Backend>(world: &Communicator, backend: &B, gflops: f64, errors: u64) -> Result<Metric> {
    let (kind, part, cores) = if B::HOST {
        (Kind::Gemm, None, Some(backend.cpu().threads()))
    } else {
        let bus_ids = agree(world, Gpu::bus_ids())?;
        (Kind::GpuGemm, Some(format!("GPU {}", bus_ids[world.local_rank() % bus_ids.len()])), None)
    };
    Metric::gather(world, kind, vec![Contribution { part, cores, rate: gflops, errors }])
}

/// Repeated products on one rank, all of which are verified.
pub(crate) struct VerifiedProducts<'a, B> {
    backend: &'a B,
    /// Of this rank alone.
    session: Session,
    order: usize,
    a: Sample<f64>,
    b: Sample<f64>,
    c: Sample<f64>,
}

impl<'a, B: Backend> VerifiedProducts<'a, B> {
    /// With matrices of at most order `fitting`. Collective.
    pub(crate) fn new(world: &Communicator, backend: &'a B, fitting: usize) -> Result<Self> {
        let alone = raw::split(world, Some(world.rank() as u32))?.expect("every rank has a colour");
        let order = fitting.min(injected::size(backend.full_rate_order() / 2));
        let allocate = || {
            let layout = Layout::block_cyclic([order; 2], [order; 2], [1, 1])?;
            let sample = |seed| Sample::new(backend, layout.clone(), 0, seed);
            let session = Session::new(alone, backend)?;
            Ok(Self { backend, session, order, a: sample(0)?, b: sample(1)?, c: sample(2)? })
        };
        agree(world, allocate())
    }

    /// Multiplies for about `budget`, or until `stop` says so. Collective.
    pub(crate) fn measure(
        &mut self,
        world: &Communicator,
        budget: Duration,
        stop: impl Fn() -> bool,
    ) -> Result<Metric> {
        let Self { backend, session, order, a, b, c } = self;
        let mut multiply = || {
            let (start, mut products) = (Instant::now(), 0);
            // C is the running mean of the products. An error in any of them stays in it, so one verification
            // covers them all, and the processor hardly gets to cool down.
            while products == 0 || (start.elapsed() < budget && products < MAX_PRODUCTS && !stop()) {
                products += 1;
                let weight = 1.0 / products as f64;
                let operands = [(&a.matrix(), Op::None), (&b.matrix(), Op::Transpose)];
                session.gemm(*backend, [weight, 1.0 - weight], operands, c.matrix_mut())?;
            }
            let flops = 2.0 * (*order as f64).powi(3) * products as f64;
            let gflops = flops / start.elapsed().as_secs_f64() / 1e9;
            let error = c.error_as_product(session.comm(), *backend, [(a, Op::None), (b, Op::Transpose)])?;
            Ok((gflops, error <= 1.0))
        };
        world.barrier()?;
        let (gflops, is_right) = agree(world, multiply())?;
        gather(world, *backend, gflops, u64::from(!is_right))
    }
}
