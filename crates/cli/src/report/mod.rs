//! `--report FILE.html`: a command's results, with what the job's nodes and network can do, as one page.

mod html;
mod nodes;
mod page;
mod plot;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::Duration;

use allfold_coll::{Communicator, agree};
use allfold_core::{DataType, ReduceOp, Result, error};
use allfold_linalg::BackendConfig;

use crate::bench::collective::{Case, Collective};
use crate::bench::timing::Sample;
use crate::memory::RankMemory;
use crate::output_file::{FileKind, is_stream};
use crate::survey::{Survey, gemm, injected, ring_links};
use crate::{ranks, stamp};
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
/// Secrets, and what else a launch hands to its ranks. These are prefixes too.
const HIDDEN: [&str; 4] = ["ALLFOLD_JOB", "ALLFOLD_RANK", "ALLFOLD_SECRET", "ALLFOLD_SIZE"];

const REPORT: FileKind = FileKind { name: "a report of allfold's", matches: page::is_page };
/// The bytes that a rank needs for the measurements of a page: two buffers of the largest size.
const MIN_MEMORY: u64 = 32 << 20;

/// The collectives whose times a page plots, unless the command has curves of its own.
pub(crate) const PLOTTED: [Collective; 4] =
    [Collective::AllReduce, Collective::Broadcast, Collective::AllToAll, Collective::SendRecv];
const BUDGET: Duration = Duration::from_millis(15);

#[derive(clap::Args)]
pub(crate) struct Report {
    /// Also writes a page with the verdict, plots, results by node and the environment
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

/// Cells under a header. The first `text_columns` hold text, and the rest numbers.
#[derive(Default)]
pub(crate) struct Table {
    pub header: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
    pub text_columns: usize,
}

/// One operation's times over a range of sizes, with its name.
pub(crate) type Curve = (String, Vec<Sample>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Passed,
    /// It has passed, but some nodes are outliers.
    Outliers,
    Failed,
}

/// What a command has found.
pub(crate) struct Results {
    pub outcome: Outcome,
    /// Why, in a sentence or two.
    pub reason: String,
    pub table: Table,
    pub curves: Vec<Curve>,
}

impl Results {
    /// Only rank 0's results are shown.
    pub(crate) fn of_other_rank(passed: bool) -> Self {
        let outcome = if passed { Outcome::Passed } else { Outcome::Failed };
        Self { outcome, reason: String::new(), table: Table::default(), curves: Vec::new() }
    }

    pub(crate) fn passed(&self) -> bool {
        self.outcome != Outcome::Failed
    }
}

impl Report {
    pub(crate) fn is_wanted(&self) -> bool {
        self.report.is_some()
    }

    /// Whether a page is wanted, and a later one would replace it. A pipe would get both.
    pub(crate) fn is_replaceable(&self) -> bool {
        self.report.as_deref().is_some_and(|path| !is_stream(path))
    }

    /// Fails now, before any work, if the page could not be written. Collective.
    pub(crate) fn prepare(&self, world: &Communicator) -> Result<()> {
        let Some(path) = &self.report else { return Ok(()) };
        agree(world, if world.rank() == 0 { REPORT.check(path) } else { Ok(()) })
    }

    /// Writes the page, if one is wanted. It measures nothing, and only rank 0 calls it.
    pub(crate) fn write(
        &self,
        world: &Communicator,
        title: &str,
        results: &Results,
        survey: &Survey,
    ) -> Result<()> {
        let Some(path) = &self.report else { return Ok(()) };
        let page = Page { title, job: ranks::describe(world), results, survey, environment: environment() };
        REPORT
            .write(path, &page.render().map_err(|cause| error!(Internal, "cannot draw the report: {cause}"))?)
    }

    /// For a command that does not measure the nodes and links itself: runs `body`, measures those if a page is
    /// wanted, and writes it. Returns whether the command has passed. Collective.
    pub(crate) fn around(
        &self,
        world: &Communicator,
        title: &str,
        body: impl FnOnce(&mut Survey) -> Result<Results>,
    ) -> Result<bool> {
        let mut survey = Survey::new(world)?;
        if !self.is_wanted() {
            return body(&mut survey).map(|results| results.passed());
        }
        self.prepare(world)?;
        let backend_config = BackendConfig::choose(world)?;
        RankMemory::for_matrices(world, &backend_config)?.require("--report", MIN_MEMORY)?;
        let mut results = body(&mut survey)?;
        if results.curves.is_empty() {
            let curves = PLOTTED.into_iter().map(|collective| complete_curve(world, collective, Vec::new()));
            results.curves = curves.collect::<Result<_>>()?;
        }
        survey.add(gemm::measure(world, &backend_config)?.metric);
        if survey.hosts.len() > 1 {
            ring_links::judge(&ring_links::measure(world)?, &mut survey);
        }
        let outliers = survey.reasons();
        if results.outcome == Outcome::Passed && !outliers.is_empty() {
            (results.outcome, results.reason) =
                (Outcome::Outliers, format!("{outliers}. {}", results.reason));
        }
        agree(world, if world.rank() == 0 { self.write(world, title, &results, &survey) } else { Ok(()) })?;
        Ok(results.passed())
    }
}

/// Adds to `samples` the sizes that a plot needs and they lack. Collective.
pub(crate) fn complete_curve(
    world: &Communicator,
    collective: Collective,
    mut samples: Vec<Sample>,
) -> Result<Curve> {
    for bytes in [8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 2 << 20, 8 << 20] {
        let case = Case::new(world, collective, DataType::F64, ReduceOp::Sum, bytes);
        if case.count > 0 && samples.iter().all(|sample| sample.count != case.count) {
            samples.push(case.measure_on_host(world, injected::budget(BUDGET))?);
        }
    }
    samples.sort_by_key(|sample| sample.bytes);
    Ok((collective.name(), samples))
}

fn environment() -> Table {
    let command: Vec<_> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let mut variables: Vec<Vec<String>> = std::env::vars_os()
        .map(|pair| [pair.0, pair.1].map(|text| text.to_string_lossy().into_owned()).to_vec())
        .filter(|pair| SHOWN.iter().any(|prefix| pair[0].starts_with(prefix)))
        .filter(|pair| !HIDDEN.iter().any(|prefix| pair[0].starts_with(prefix)))
        .collect();
    variables.sort();
    let about = [("allfold", stamp::VERSION.to_owned()), ("command", command.join(" "))];
    let rows = about.into_iter().map(|(name, value)| vec![name.to_owned(), value]).chain(variables).collect();
    Table { header: vec!["name", "value"], rows, text_columns: 2 }
}
