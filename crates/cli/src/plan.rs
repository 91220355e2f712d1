//! `allfold plan`: what a product would do, without running it.

use std::process::ExitCode;

use allfold_core::{DataType, DeviceChoice, Result, Settings, TransportChoice, ensure};
use allfold_linalg::{BackendConfig, Grid, Layout, Op, Plan, Problem, Summa};
use allfold_sys::MAX_LOCAL_RANKS;
use serde_json::{Value, json};

use crate::output::{self, rounded_size};
use crate::{ranks, values};

const TYPES: &[DataType] = &[DataType::F32, DataType::F64, DataType::C32, DataType::C64];
const MAX_LEN: usize = 1 << 48;
const MAX_RANKS: usize = 1 << 20;
/// Planning takes time for each block along a dimension.
const MAX_BLOCKS: usize = 1 << 22;

/// The flags that describe a product.
#[derive(clap::Args, Clone)]
pub(crate) struct Product {
    /// The rows of C
    #[arg(long, value_parser = values::within(1, MAX_LEN))]
    pub m: usize,
    /// The columns of C
    #[arg(long, value_parser = values::within(1, MAX_LEN))]
    pub n: usize,
    /// The inner dimension
    #[arg(long, value_parser = values::within(1, MAX_LEN))]
    pub k: usize,
    /// The element type
    #[arg(long = "type", value_name = "TYPE", default_value = "f64", value_parser = values::named(TYPES, DataType::name))]
    pub data_type: DataType,
    /// The operations on A and B: N (none), T (transpose) or C (conjugate transpose) for each
    #[arg(long, value_name = "XY", default_value = "NN", value_parser = ops)]
    pub transpose: [Op; 2],
    /// Limits each rank's buffers, such as 512M. The matrices do not count
    #[arg(long, value_name = "BYTES", value_parser = values::bytes)]
    pub memory: Option<usize>,
    /// Makes the matrices block-cyclic, with blocks of this order. Otherwise the planner lays them out
    #[arg(long, value_parser = values::within(1, MAX_LEN))]
    pub nb: Option<usize>,
    /// The grid of the block-cyclic matrices, such as 2x4
    #[arg(long, value_name = "PxQ", requires = "nb", value_parser = values::grid)]
    pub grid: Option<[usize; 2]>,
    /// On a GPU, keeps the matrices in host memory and streams them through
    #[arg(long)]
    pub host_matrices: bool,
}

fn ops(text: &str) -> Result<[Op; 2], &'static str> {
    let ops: Option<Vec<Op>> = text.bytes().map(Op::from_letter).collect();
    ops.and_then(|ops| ops.try_into().ok()).ok_or("give two of the letters N, T and C, such as TN")
}

impl Product {
    /// Plans `problem`, and returns the layouts of A, B and C too.
    pub(crate) fn plan(&self, problem: Problem) -> Result<(Plan, [Layout; 3])> {
        let Some(nb) = self.nb else {
            let plan = Plan::new(problem, None)?;
            let layouts = plan.layouts();
            return Ok((plan, layouts));
        };
        let ([m, n, k], [op_a, op_b], ranks) = (problem.shape, problem.ops, problem.ranks);
        let grid @ [p, q] = self.grid.unwrap_or(Grid::squarest(ranks));
        ensure!(p * q <= ranks, InvalidArgument, "a grid of {p} x {q} does not fit {ranks} ranks");
        let blocks = m.max(n).max(k) / nb;
        ensure!(
            blocks <= MAX_BLOCKS,
            InvalidArgument,
            "--nb {nb} cuts a dimension into more than {MAX_BLOCKS} blocks"
        );
        let [a, b, c] = [op_a.orient([m, k]), op_b.orient([k, n]), [m, n]]
            .map(|shape| Layout::block_cyclic(shape, [nb; 2], grid));
        let layouts = [a?, b?, c?];
        Ok((Plan::new(problem, Some(layouts.each_ref()))?, layouts))
    }

    /// How many ranks there are, unless `--ranks` says.
    pub(crate) fn default_ranks(&self, gpus: impl FnOnce() -> usize) -> usize {
        self.grid.map_or_else(|| ranks::per_machine(gpus()), |[p, q]| p * q)
    }

    /// "f64, 100 x 200 x 300, NN".
    pub(crate) fn describe(&self) -> String {
        let [a, b] = self.transpose.map(|op| char::from(op.letter()));
        format!("{}, {} x {} x {}, {a}{b}", self.data_type, self.m, self.n, self.k)
    }
}

/// A plan's figures, for scripts.
pub(crate) fn figures(plan: &Plan, layouts: &[Layout; 3]) -> Value {
    let (problem, matrices, buffers) = (plan.problem(), plan.bytes_in(layouts), plan.buffer_bytes());
    let summa = problem.summa();
    json!({
        "grid": plan.grid(),
        "ranks_used": plan.ranks_used(),
        "steps": plan.steps(),
        "stays": plan.stationary(),
        "bytes_per_rank": matrices.saturating_add(buffers),
        "matrix_bytes": matrices,
        "buffer_bytes": buffers,
        "words_moved": plan.words_moved(),
        "lower_bound_words": problem.least_moved() as u64,
        "words_touched": plan.words_touched() as u64,
        "lower_bound_touched": problem.least_touched() as u64,
        "summa_grid": summa.grid,
        "summa_words": summa.words as u64,
    })
}

/// A plan in words, as lines with a label.
pub(crate) fn explain(plan: &Plan, layouts: &[Layout; 3]) -> Vec<(&'static str, String)> {
    let (problem, by) = (plan.problem(), |sizes: [usize; 3]| sizes.map(|size| size.to_string()).join(" x "));
    let (used, ranks, matrices, buffers) =
        (plan.ranks_used(), problem.ranks, plan.bytes_in(layouts), plan.buffer_bytes());
    let idle = if used < ranks { "; using more would be slower" } else { "" };
    let stationary = plan.stationary().map(|matrix| format!("; {matrix} stationary")).unwrap_or_default();
    let (moved, Summa { grid: [p, q], words: summa }) = (plan.words_moved(), problem.summa());
    let [total, matrices, buffers] = [matrices.saturating_add(buffers), matrices, buffers].map(rounded_size);
    let touched = plan.words_touched();
    vec![
        (
            "grid",
            format!("{} over m, n and k, on {used} of {ranks} ranks{idle}{stationary}", by(plan.grid())),
        ),
        ("each rank", format!("{}, in {} steps", by(plan.sides()), by(plan.steps()))),
        ("memory", format!("{total} per rank: {matrices} of matrices and {buffers} of buffers")),
        (
            "touched",
            format!("{touched:.0} words, {:.3} times the lower bound", touched / problem.least_touched()),
        ),
        ("received", format!("{moved} words by the busiest rank")),
        ("lower bound", format!("{:.0} words", problem.least_moved())),
        ("2-D SUMMA", format!("{summa:.0} words, on {p} x {q}")),
    ]
}

/// Prints lines with their labels.
pub(crate) fn say(lines: Vec<(&str, String)>) -> Result<()> {
    lines.into_iter().try_for_each(|(label, text)| output::say(format_args!("{label:<12} {text}")))
}

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    product: Product,
    /// How many ranks there are [default: as many as `allfold gemm` would start]
    #[arg(long, value_name = "P", value_parser = values::within(1, MAX_RANKS))]
    ranks: Option<usize>,
    /// How many nodes they are on [default: one, if `allfold gemm` could start that many ranks on it]
    #[arg(long, value_name = "N", value_parser = values::within(1, MAX_RANKS))]
    nodes: Option<usize>,
    /// Where they compute. With `gpu`, this machine need not have one
    #[arg(long, value_parser = ["auto", "cpu", "gpu"])]
    device: Option<String>,
    /// Prints one JSON document instead of text
    #[arg(long)]
    json: bool,
}

/// The job that `allfold gemm` would run, on nodes that are like this machine.
struct Prediction {
    /// What its ranks would give the planner.
    problem: Problem,
    /// "4 ranks on 1 node, each with 2 threads".
    job: String,
}

fn predict(arguments: &Arguments) -> Result<Prediction> {
    let product = &arguments.product;
    let options = ranks::Options { device: arguments.device.clone(), ..ranks::Options::default() };
    options.choose_device();
    let settings = Settings::from_env()?;
    let gpus = options.gpu_count().unwrap_or(0);
    let on_gpus = gpus > 0 || settings.device == DeviceChoice::Gpu;
    let ranks = arguments.ranks.unwrap_or_else(|| product.default_ranks(|| gpus));
    ensure!(ranks <= MAX_RANKS, InvalidArgument, "cannot plan for more than {MAX_RANKS} ranks");
    let nodes = match arguments.nodes {
        Some(nodes) => nodes,
        None if ranks <= MAX_LOCAL_RANKS => 1,
        None => ranks.div_ceil(ranks::per_machine(gpus)),
    };
    ensure!(nodes <= ranks, InvalidArgument, "--nodes is {nodes}, but there are only {ranks} ranks");
    // The plan allows for the ranks with most threads, which are on the nodes with fewest ranks.
    let (local_ranks, is_node_per_rank) = (ranks / nodes, settings.transport == TransportChoice::Ucx);
    // A rank that is a node of its own takes every core that it may run on: all, if there are too few to bind.
    let takes_all_cores = is_node_per_rank && local_ranks > allfold_sys::cores().len();
    let threads = BackendConfig::predicted_threads(if takes_all_cores { 1 } else { local_ranks })?;
    let nodes = if is_node_per_rank { ranks } else { nodes };
    let problem = Problem {
        ops: product.transpose,
        element: product.data_type.size(),
        limit: product.memory.map(|bytes| bytes as u64),
        packing_threads: threads,
        networked: nodes > 1,
        ..Problem::new([product.m, product.n, product.k], ranks)
    };
    let [ranks, nodes, threads] = [(ranks, "rank"), (nodes, "node"), (threads, "thread")]
        .map(|(count, noun)| output::plural(count, noun));
    let job = format!("{ranks} on {nodes}, each with {threads}{}", if on_gpus { " and a GPU" } else { "" });
    let problem = if on_gpus { problem.on_gpus(product.host_matrices) } else { problem };
    let problem = if settings.emulates_fp64 { problem.with_emulation(product.data_type) } else { problem };
    Ok(Prediction { problem, job })
}

fn show(arguments: &Arguments) -> Result<()> {
    let Prediction { problem, job } = predict(arguments)?;
    let (plan, layouts) = arguments.product.plan(problem)?;
    if arguments.json {
        return output::document(&figures(&plan, &layouts));
    }
    say([vec![("product", arguments.product.describe()), ("job", job)], explain(&plan, &layouts)].concat())
}

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode> {
    Ok(show(arguments).map_or_else(|cause| output::failure(&cause, arguments.json), |()| ExitCode::SUCCESS))
}
