//! `allfold gemm`: times and verifies a distributed product.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use allfold_coll::{Communicator, agree, raw};
use allfold_core::{Complex, DataType, ReduceOp, Result};
use allfold_gpu::Gpu;
use allfold_linalg::{
    Backend, BackendConfig, Layout, LocalWork, Plan, Problem, Sample, Scalar, Session, with_backend,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::memory::RankMemory;
use crate::output::{self, rounded_size};
use crate::plan::{self, Product};
use crate::{ranks, stamp, values};

/// The check of a product has about this many bytes of vectors for each row or column.
const CHECK_BYTES: u64 = 96;
/// With less for its buffers, a large product would go in too many steps.
const MIN_BUFFER_BYTES: u64 = 16 << 20;
/// The text shows at most this many ranks, which are then the slowest.
const MAX_ROWS: usize = 32;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    product: Product,
    /// How often to multiply. The best time counts
    #[arg(long, default_value_t = 3, value_parser = values::within(1, 1_000_000))]
    repeat: usize,
    #[command(flatten)]
    options: ranks::Options,
}

/// One rank's part in the last product.
#[derive(Serialize, Deserialize)]
struct RankFigures {
    rank: usize,
    host: String,
    device: String,
    /// Of its local products, while they ran.
    gflops: f64,
    /// The rest of its time: packing, messages, and waiting for other ranks.
    transfer_seconds: f64,
    /// Within its local products: copying host matrices for a GPU.
    staging_seconds: f64,
    emulated: bool,
}

impl RankFigures {
    fn new<T: Scalar, B: Backend>(
        world: &Communicator,
        backend: &B,
        work: LocalWork,
        seconds: f64,
    ) -> Result<Self> {
        let device = if B::HOST && !backend.cpu().streams() {
            format!("CPU, {}", output::plural(backend.cpu().threads(), "thread"))
        } else {
            let bus_ids = Gpu::bus_ids()?;
            format!("GPU {}", bus_ids[world.local_rank() % bus_ids.len()])
        };
        let (flops, computing) = (flops_of::<T>(work.multiply_adds), work.time.as_secs_f64());
        Ok(Self {
            rank: world.rank(),
            host: raw::topology(world).host_of(world.rank()).into(),
            device,
            gflops: if flops > 0.0 { flops / computing / 1e9 } else { 0.0 },
            transfer_seconds: seconds - computing,
            staging_seconds: work.staging.as_secs_f64(),
            emulated: work.is_emulated,
        })
    }

    fn table(ranks: &[Self]) -> String {
        let mut shown: Vec<&Self> = ranks.iter().collect();
        if shown.len() > MAX_ROWS {
            shown.retain(|rank| rank.gflops > 0.0);
            shown.sort_by(|a, b| a.gflops.total_cmp(&b.gflops));
            shown.truncate(MAX_ROWS);
        }
        let row = |it: &Self| {
            let device = format!("{}{}", it.device, if it.emulated { ", FP64 emulated" } else { "" });
            let seconds = [it.transfer_seconds, it.staging_seconds].map(|seconds| format!("{seconds:.6}"));
            [it.rank.to_string(), output::printable(&it.host), device, format!("{:.1}", it.gflops)]
                .into_iter()
                .chain(seconds)
                .collect()
        };
        output::table(
            &["rank", "node", "device", "GFLOP/s", "s between ranks", "s to and from GPU"],
            shown.into_iter().map(row),
            3,
        )
    }
}

fn flops_of<T: Scalar>(multiply_adds: f64) -> f64 {
    (2 * T::PARTS * T::PARTS) as f64 * multiply_adds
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
    /// As a multiple of the rounding error bound.
    error: f64,
    /// Whether the result is right, and every rank received what the plan says.
    pub passed: bool,
    words_counted: u64,
    /// By how much the products raised the private resident memory.
    peak_buffer_bytes: u64,
    /// On rank 0.
    ranks: Vec<RankFigures>,
}

impl Trial {
    /// Collective.
    pub(crate) fn run(
        world: &Communicator,
        product: &Product,
        repeat: usize,
        backend_config: &BackendConfig,
    ) -> Result<Self> {
        with_backend!(backend_config.start(world), |backend| match product.data_type {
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
        let problem = session.problem::<T, _>(backend, shape, product.transpose);
        let (planned, layouts) = product.plan(problem)?;
        if B::HOST {
            let memory = RankMemory::for_buffers(world)?;
            let needed = least_bytes(&planned, &layouts);
            if needed > memory.bytes {
                let advice = smaller_product(product, problem, needed, memory.bytes);
                return Err(memory.refusal("the product", needed, &advice));
            }
        }
        let sample = |matrix: usize| {
            agree(world, Sample::<T>::new(backend, layouts[matrix].clone(), rank, matrix as u64))
        };
        let (a, b, mut c) = (sample(0)?, sample(1)?, sample(2)?);

        let (before, mut seconds, mut last) = (allfold_sys::resident_memory(), Vec::new(), None);
        for _ in 0..repeat {
            world.barrier()?;
            let start = Instant::now();
            let operands = [(&a.matrix(), op_a), (&b.matrix(), op_b)];
            last = Some(session.gemm(backend, [T::ONE, T::ZERO], operands, c.matrix_mut())?);
            seconds.push(start.elapsed().as_secs_f64());
        }
        let (report, after) = (last.expect("there is a product"), allfold_sys::resident_memory());
        // The pages of peers' rings that this rank has read are no buffers of its own.
        let grown = (after.peak + before.shared).saturating_sub(before.now + after.shared);
        let own = agree(world, RankFigures::new::<T, B>(world, backend, report.work, seconds[repeat - 1]))?;
        let ranks = ranks::gather(world, &own)?;
        let plan = report.plan.expect("no dimension is empty");
        if rank == 0
            && *plan.problem() != problem
            && let Some(limit) = plan.problem().limit
        {
            output::note_on_stderr(format_args!(
                "too little memory is free for {} of buffers, so the plan is that of --memory {limit}",
                rounded_size(planned.buffer_bytes())
            ));
        }
        let unplanned = report.words_received != plan.words_received(rank);
        let mut counts = [report.words_received, grown, unplanned.into()];
        world.all_reduce_in_place(&mut counts, ReduceOp::Max)?;
        let [words_counted, peak_buffer_bytes, unplanned] = counts;
        world.all_reduce_in_place(&mut seconds, ReduceOp::Max)?;
        let error = c.error_as_product(world, backend, [(&a, op_a), (&b, op_b)])?;
        let best = seconds.iter().copied().fold(f64::INFINITY, f64::min);
        let flops = flops_of::<T>(shape.iter().map(|&size| size as f64).product());
        Ok(Self {
            plan,
            layouts,
            backend: backend.name(),
            threads: backend.cpu().threads(),
            first_seconds: seconds[0],
            seconds: best,
            gflops: flops / best / 1e9,
            error,
            passed: error <= 1.0 && unplanned == 0,
            words_counted,
            peak_buffer_bytes,
            ranks,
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
            "emulated": self.ranks.iter().any(|rank| rank.emulated),
            "words_counted": self.words_counted,
            "peak_buffer_bytes": self.peak_buffer_bytes,
            "plan": plan::figures(&self.plan, &self.layouts),
        })
    }
}

/// The least that a rank needs for a product and its check. Buffers take only half of what is free.
fn least_bytes(plan: &Plan, layouts: &[Layout; 3]) -> u64 {
    let longest = plan.problem().shape.into_iter().max().unwrap_or(0) as u64;
    let buffers = 2 * plan.buffer_bytes().min(MIN_BUFFER_BYTES);
    plan.bytes_in(layouts).saturating_add(CHECK_BYTES * longest).saturating_add(buffers)
}

/// Names a product of the same proportions that fits in `free` bytes a rank. This one takes `needed`.
fn smaller_product(product: &Product, mut problem: Problem, mut needed: u64, free: u64) -> String {
    // The margin allows for what other programs take before the user tries it.
    let target = 0.95 * free as f64;
    while needed as f64 > target && problem.shape != [1; 3] {
        let scale = (target / needed as f64).sqrt().min(0.98);
        problem.shape = problem.shape.map(|size| ((size as f64 * scale) as usize).max(1));
        let Ok((plan, layouts)) = product.plan(problem) else { break };
        needed = least_bytes(&plan, &layouts);
    }
    let [m, n, k] = problem.shape;
    if needed <= free { format!("--m {m} --n {n} --k {k} would fit") } else { "no product fits".into() }
}

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode> {
    let Arguments { product, options, .. } = arguments;
    // A GPU that is missing is an error of the ranks too, and they report it.
    let ranks = product.default_ranks(|| options.gpu_count().unwrap_or(0));
    ranks::run(options, ranks, |world| {
        let backend_config = BackendConfig::choose(world)?.with_host_matrices(product.host_matrices);
        let trial = Trial::run(world, product, arguments.repeat, &backend_config)?;
        if world.rank() == 0 && options.json {
            let mut figures = trial.figures();
            figures["each_rank"] = json!(trial.ranks);
            stamp::print_document(figures, &stamp::hosts(world))?;
        } else if world.rank() == 0 {
            let Trial { seconds, first_seconds, gflops, error, words_counted, .. } = trial;
            let verdict = if trial.passed { "PASSED" } else { "FAILED" };
            let job = vec![
                ("product", product.describe()),
                ("job", ranks::describe(world)),
                ("back end", format!("{}; threads per rank: {}", trial.backend, trial.threads)),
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
                ("check", format!("{verdict}: the error is {error:.3} times the rounding error bound")),
            ];
            plan::say([job, plan::explain(&trial.plan, &trial.layouts), result].concat())?;
            output::say(format_args!("\n{}", RankFigures::table(&trial.ranks)))?;
        }
        Ok(trial.passed)
    })
}
