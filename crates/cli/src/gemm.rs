//! `allfold gemm`: times and verifies a distributed product.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use allfold_base::{Complex, DataType, ReduceOp, Result, ensure};
use allfold_coll::{Communicator, raw};
use allfold_linalg::{Backend, Equipment, Layout, Plan, Sample, Scalar, Session, agree, with_backend};
use serde_json::{Value, json};

use crate::output::{self, rounded_size};
use crate::plan::{self, Product};
use crate::{ranks, values};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    product: Product,
    /// How often to multiply. The best time counts
    #[arg(long, default_value_t = 3, value_parser = values::within(1, 1_000_000))]
    repeat: usize,
    /// On a GPU, keeps the matrices in host memory and streams them through
    #[arg(long)]
    host_matrices: bool,
    #[command(flatten)]
    options: ranks::Options,
}

/// How a product went. Each figure is that of the rank where it is greatest.
pub(crate) struct Trial {
    plan: Arc<Plan>,
    layouts: [Layout; 3],
    backend: String,
    threads: usize,
    first_seconds: f64,
    seconds: f64,
    pub gflops: f64,
    /// As a multiple of what rounding explains.
    error: f64,
    /// Whether the result is right, and every rank received what the plan says.
    pub passed: bool,
    words_counted: u64,
    /// By how much the products raised the resident memory.
    peak_buffer_bytes: u64,
}

impl Trial {
    /// Collective.
    pub(crate) fn run(
        world: &Communicator,
        product: &Product,
        repeat: usize,
        equipment: &Equipment,
    ) -> Result<Self> {
        with_backend!(equipment.processor(world), |backend| match product.data_type {
            DataType::F32 => Self::typed::<f32, _>(world, product, repeat, backend),
            DataType::F64 => Self::typed::<f64, _>(world, product, repeat, backend),
            DataType::C32 => Self::typed::<Complex<f32>, _>(world, product, repeat, backend),
            _ => Self::typed::<Complex<f64>, _>(world, product, repeat, backend),
        })
    }

    fn typed<T: Scalar, B: Backend>(
        world: &Communicator,
        product: &Product,
        repeat: usize,
        backend: &B,
    ) -> Result<Self> {
        let (rank, shape, [op_a, op_b]) =
            (world.rank(), [product.m, product.n, product.k], product.transpose);
        let mut session =
            Session::new(raw::split(world, Some(0))?.expect("every rank has a colour"), backend)?;
        session.set_limit(product.memory.map(|bytes| bytes as u64));
        let (plan, layouts) = product.plan(session.problem::<T, _>(backend, shape, product.transpose))?;
        if B::HOST {
            agree(world, fits(world, plan.bytes_in(&layouts)))?;
        }
        let sample = |matrix: usize| {
            agree(world, Sample::<T>::new(backend, layouts[matrix].clone(), rank, matrix as u64))
        };
        let (a, b, mut c) = (sample(0)?, sample(1)?, sample(2)?);

        let (before, mut seconds, mut last) = (allfold_host::resident_memory().now, Vec::new(), None);
        for _ in 0..repeat {
            world.barrier()?;
            let start = Instant::now();
            let operands = [(&a.spread(), op_a), (&b.spread(), op_b)];
            last = Some(session.gemm(backend, [T::ONE, T::ZERO], operands, c.spread_mut())?);
            seconds.push(start.elapsed().as_secs_f64());
        }
        let (report, grown) =
            (last.expect("there is a product"), allfold_host::resident_memory().peak - before);
        let plan = report.plan.expect("no dimension is empty");
        let unplanned = report.words_received != plan.words_received(rank);
        let mut counts = [report.words_received, grown, unplanned.into()];
        world.all_reduce_in_place(&mut counts, ReduceOp::Max)?;
        world.all_reduce_in_place(&mut seconds, ReduceOp::Max)?;
        let error = c.error_as_product(world, backend, [(&a, op_a), (&b, op_b)])?;
        let best = seconds.iter().copied().fold(f64::INFINITY, f64::min);
        let flops = (2 * T::PARTS * T::PARTS) as f64 * shape.iter().map(|&size| size as f64).product::<f64>();
        Ok(Self {
            plan,
            layouts,
            backend: backend.name(),
            threads: backend.cpu().threads(),
            first_seconds: seconds[0],
            seconds: best,
            gflops: flops / best / 1e9,
            error,
            passed: error <= 1.0 && counts[2] == 0,
            words_counted: counts[0],
            peak_buffer_bytes: counts[1],
        })
    }

    /// For scripts.
    pub(crate) fn figures(&self) -> Value {
        json!({
            "passed": self.passed,
            "seconds": self.seconds,
            "first_seconds": self.first_seconds,
            "gflops": self.gflops,
            "error": self.error,
            "backend": self.backend,
            "threads": self.threads,
            "words_counted": self.words_counted,
            "peak_buffer_bytes": self.peak_buffer_bytes,
            "plan": plan::figures(&self.plan, &self.layouts),
        })
    }
}

/// Refuses a product for which this node's ranks lack `bytes` each.
fn fits(world: &Communicator, bytes: u64) -> Result<()> {
    let (needed, usable) =
        (bytes.saturating_mul(raw::topology(world).local_size() as u64), allfold_host::usable_memory());
    let [need, free] = [needed, usable].map(rounded_size);
    ensure!(
        needed <= usable,
        InvalidArgument,
        "the matrices need {need} of memory on this node, which has {free} free"
    );
    Ok(())
}

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode> {
    let Arguments { product, options, .. } = arguments;
    // A GPU that is missing is an error of the ranks too, and they report it.
    let ranks = product.grid.map_or_else(|| ranks::filling(options.gpu_count().unwrap_or(0)), |[p, q]| p * q);
    ranks::run(options, ranks, |world| {
        let equipment = Equipment::choose(world)?.with_host_matrices(arguments.host_matrices);
        let trial = Trial::run(world, product, arguments.repeat, &equipment)?;
        if world.rank() == 0 && options.json {
            output::document(&trial.figures());
        } else if world.rank() == 0 {
            let Trial { seconds, first_seconds, gflops, error, words_counted, .. } = trial;
            let verdict = if trial.passed { "PASSED" } else { "FAILED" };
            let job = vec![
                ("product", product.describe()),
                ("job", ranks::describe(world)),
                ("back end", format!("{}; threads a rank: {}", trial.backend, trial.threads)),
            ];
            let result = vec![
                (
                    "counted",
                    format!(
                        "{words_counted} words, and {} of buffers in host memory",
                        rounded_size(trial.peak_buffer_bytes)
                    ),
                ),
                (
                    "time",
                    format!("{seconds:.6} s, {gflops:.1} GFLOP/s; the first call took {first_seconds:.6} s"),
                ),
                ("check", format!("{verdict}: the error is {error:.3} of what rounding explains")),
            ];
            plan::say([job, plan::explain(&trial.plan, &trial.layouts), result].concat());
        }
        Ok(trial.passed)
    })
}
