//! `--report FILE.html`: a command's results, with what the job's nodes and network can do, as one page.

mod page;
mod plot;

use std::path::PathBuf;
use std::time::Duration;

use allfold_bootstrap::all_gather_result;
use allfold_coll::{Communicator, raw};
use allfold_core::{DataType, ReduceOp, Result, error};
use allfold_linalg::BackendConfig;
use allfold_sys::UsableMemory;

use crate::bench::collective::{Case, Collective};
use crate::bench::timing::Sample;
use crate::memory::RankMemory;
use crate::output_file::FileKind;
use crate::{check, output, ranks, values};
use page::Page;

/// The variables that a page shows, by prefix.
const SHOWN: [&str; 10] = [
    "ALLFOLD_",
    "NCCL_",
    "UCX_",
    "SHMEM_",
    "OMP_",
    "CUDA_VISIBLE",
    "ROCR_VISIBLE",
    "SLURM_JOB_",
    "SLURM_CPU_BIND",
    "SLURM_MPI",
];
/// What a launch hands to its ranks, which includes the job's secret. These are prefixes too.
const HIDDEN: [&str; 3] = ["ALLFOLD_JOB", "ALLFOLD_RANK", "ALLFOLD_SIZE"];

const REPORT: FileKind = FileKind { name: "a report of allfold's", matches: page::is_page };
/// The bytes that a rank needs for the measurements of a page: two buffers of the largest size.
const MIN_MEMORY: u64 = 32 << 20;

#[derive(clap::Args)]
pub(crate) struct Report {
    /// Also writes a page with plots, results by node and the environment
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

/// Cells under a header. The first `text_columns` hold text, and the rest numbers.
pub(crate) struct Table {
    pub header: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
    pub text_columns: usize,
}

/// One operation's times over a range of sizes, with its name.
pub(crate) type Curve = (String, Vec<Sample>);

/// What a command has found. Only rank 0's is used.
pub(crate) struct Results {
    pub passed: bool,
    pub table: Table,
    /// If there are none, the report times some collectives itself.
    pub curves: Vec<Curve>,
}

impl Report {
    /// Runs `body`, unless the page could not be written, and then writes it. Every rank calls this.
    pub(crate) fn around(
        &self,
        world: &Communicator,
        title: &str,
        body: impl FnOnce() -> Result<Results>,
    ) -> Result<bool> {
        let Some(path) = &self.report else { return body().map(|results| results.passed) };
        let on_first = |act: &dyn Fn() -> Result<()>| {
            all_gather_result(&raw::oob(world), if world.rank() == 0 { act() } else { Ok(()) }).map(drop)
        };
        on_first(&|| REPORT.check(path))?;
        RankMemory::for_matrices(world, &BackendConfig::choose(world)?)?.require("--report", MIN_MEMORY)?;
        let Results { passed, table, mut curves } = body()?;
        if curves.is_empty() {
            curves = time_collectives(world)?;
        }
        let (job, nodes) = (ranks::describe(world), nodes(world)?);
        let page = Page { title, job, passed, results: table, curves, nodes, environment: environment() };
        let render = || page.render().map_err(|cause| error!(Internal, "cannot draw the report: {cause}"));
        on_first(&|| REPORT.write(path, &render()?))?;
        Ok(passed)
    }
}

fn time_collectives(world: &Communicator) -> Result<Vec<Curve>> {
    let curve = |collective| {
        let sizes =
            (0..8).map(|power| Case::new(world, collective, DataType::F64, ReduceOp::Sum, 8 << (3 * power)));
        let samples = sizes
            .filter(|case| case.count > 0)
            .map(|case| case.measure_on_host(world, Duration::from_millis(15)));
        Ok((values::name_of(collective), samples.collect::<Result<_>>()?))
    };
    [Collective::AllReduce, Collective::Broadcast, Collective::AllToAll, Collective::SendRecv]
        .map(curve)
        .into_iter()
        .collect()
}

fn nodes(world: &Communicator) -> Result<Table> {
    let (rates, links) =
        (check::linalg::each_node(world, &BackendConfig::choose(world)?)?.row, check::links::measure(world)?);
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let own = (allfold_sys::processor().0, kernel, allfold_sys::machine_cores(), UsableMemory::now(1).node);
    let (topology, all) = (raw::topology(world), all_gather_result(&raw::oob(world), Ok(own))?);
    let mut ranks = vec![Vec::new(); topology.node_count()];
    for rank in 0..world.size() {
        ranks[topology.node_of(rank)].push(rank);
    }
    let row = |(node, ranks): (usize, &Vec<usize>)| {
        let ((model, kernel, cores, memory), link) = (all[ranks[0]].clone(), links.get(node));
        let gflops = rates.figures["nodes"][node]["gflops"].as_f64().unwrap_or(0.0);
        let figures = [link.map(|link| link.seconds * 1e6), link.map(|link| link.bandwidth)];
        let [latency, bandwidth] =
            figures.map(|figure| figure.map_or("-".into(), |figure| format!("{figure:.2}")));
        let (host, memory) = (topology.host_of(ranks[0]).to_owned(), output::rounded_size(memory));
        vec![
            host,
            model,
            kernel,
            cores.to_string(),
            memory,
            ranks.len().to_string(),
            format!("{gflops:.1}"),
            latency,
            bandwidth,
        ]
    };
    let header = vec![
        "node",
        "CPU",
        "kernel",
        "cores",
        "free memory",
        "ranks",
        "GEMM (GFLOP/s)",
        "link to next node (µs)",
        "link to next node (GB/s)",
    ];
    Ok(Table { header, rows: ranks.iter().enumerate().map(row).collect(), text_columns: 3 })
}

fn environment() -> Table {
    let command: Vec<_> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let mut variables: Vec<Vec<String>> = std::env::vars_os()
        .map(|pair| [pair.0, pair.1].map(|text| text.to_string_lossy().into_owned()).to_vec())
        .filter(|pair| SHOWN.iter().any(|prefix| pair[0].starts_with(prefix)))
        .filter(|pair| !HIDDEN.iter().any(|prefix| pair[0].starts_with(prefix)))
        .collect();
    variables.sort();
    let about = [("allfold", env!("CARGO_PKG_VERSION").to_owned()), ("command", command.join(" "))];
    let rows = about.into_iter().map(|(name, value)| vec![name.to_owned(), value]).chain(variables).collect();
    Table { header: vec!["name", "value"], rows, text_columns: 2 }
}
