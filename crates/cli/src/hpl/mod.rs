//! `allfold hpl`, which is also `xhpl`, and `allfold hpl-mxp`.

mod advice;
mod nodes;
mod reporter;
mod source;

use std::path::PathBuf;
use std::process::ExitCode;

use allfold_bootstrap::Launcher;
use allfold_coll::{Communicator, agree};
use allfold_core::Result;
use allfold_hpl::{
    Benchmark, Diagonal, Input, MemoryBudget, MemoryTarget, Overrides, check_resources, sweep,
};
use allfold_linalg::BackendConfig;
use clap::Parser;
use serde_json::{Value, json};

use crate::output_file::FileKind;
use crate::report::{Outcome, Report, Results, Table};
use crate::{output, ranks, stamp, values};
use reporter::Reporter;

const DAT: FileKind =
    FileKind { name: "an HPL.dat", matches: |start| Input::parse(Benchmark::Hpl, start).is_ok() };
const MXP_DAT: FileKind = FileKind {
    name: "an HPL-MxP.dat",
    matches: |start| Input::parse(Benchmark::Mxp(Diagonal::SqrtN), start).is_ok(),
};

/// The Linpack benchmark of allfold. It reads HPL.dat from the working directory
#[derive(Parser)]
#[command(name = "xhpl", version)]
pub(crate) struct Arguments {
    #[arg(skip)]
    benchmark: Benchmark,
    /// An HPL.dat, or for hpl-mxp an HPL-MxP.dat. Without one, a problem that takes about a minute is chosen
    file: Option<PathBuf>,
    /// The order of the matrix
    #[arg(long, short = 'N', value_parser = values::within(0, i32::MAX as usize))]
    n: Option<usize>,
    /// The block size
    #[arg(long, visible_alias = "NB", value_parser = values::within(1, i32::MAX as usize))]
    nb: Option<usize>,
    /// The grid of ranks, such as 2x4
    #[arg(long, value_name = "PxQ", value_parser = values::grid)]
    grid: Option<[usize; 2]>,
    /// The rows of the grid, as rocHPL takes them
    #[arg(short = 'P', value_name = "P", requires = "grid_cols", conflicts_with = "grid", value_parser = values::within(1, i32::MAX as usize))]
    grid_rows: Option<usize>,
    /// The columns of the grid
    #[arg(short = 'Q', value_name = "Q", requires = "grid_rows", value_parser = values::within(1, i32::MAX as usize))]
    grid_cols: Option<usize>,
    /// Chooses N to fill this much of each node's or GPU's memory: a share such as 80%, or a size such as 64G
    #[arg(long, value_name = "SHARE", conflicts_with = "n", value_parser = budget)]
    memory: Option<MemoryTarget>,
    /// Saves what was chosen as an input file
    #[arg(long, value_name = "FILE")]
    write_dat: Option<PathBuf>,
    /// Shows what would run, and stops
    #[arg(long)]
    dry_run: bool,
    /// Solves on every node at once, and lists the nodes by speed
    #[arg(long)]
    each_node: bool,
    /// Fails a job, or with --each-node a node, whose best run is slower
    #[arg(long, value_name = "GFLOP/S", value_parser = rate)]
    min_gflops: Option<f64>,
    #[command(flatten)]
    report: Report,
    #[command(flatten)]
    options: ranks::Options,
}

#[derive(clap::Args)]
pub(crate) struct MxpArguments {
    #[command(flatten)]
    common: Arguments,
    /// The diagonal of the matrix: the root of N, or the sum of each row's other magnitudes, which is easier
    #[arg(long, default_value = "sqrt-n", value_parser = values::named(&[Diagonal::SqrtN, Diagonal::Dominant], diagonal_name))]
    matrix: Diagonal,
}

fn diagonal_name(diagonal: Diagonal) -> &'static str {
    if diagonal == Diagonal::SqrtN { "sqrt-n" } else { "dominant" }
}

impl From<MxpArguments> for Arguments {
    fn from(MxpArguments { common, matrix }: MxpArguments) -> Self {
        Self { benchmark: Benchmark::Mxp(matrix), ..common }
    }
}

fn budget(text: &str) -> Result<MemoryTarget, String> {
    let share = |percent: &str| percent.trim().parse().ok().filter(|&p: &f64| p > 0.0 && p <= 100.0);
    let budget = match text.strip_suffix('%') {
        Some(percent) => share(percent).map(|percent| MemoryTarget::Share(percent / 100.0)),
        None if text.ends_with(char::is_alphabetic) => {
            values::bytes(text).ok().map(|b| MemoryTarget::Bytes(b as u64))
        }
        None => None,
    };
    budget.ok_or("give a share up to 100%, such as 80%, or a size with its unit, such as 64G".into())
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate: &f64| rate.is_finite() && *rate >= 0.0).ok_or("give a number from 0")
}

impl Arguments {
    /// The arguments of `xhpl`, if that is the name by which this program was called.
    pub(crate) fn of_xhpl() -> Option<Result<Self, clap::Error>> {
        let name = PathBuf::from(std::env::args_os().next()?);
        let parsed = (name.file_name()? == "xhpl").then(Self::try_parse)?;
        Some(parsed.map(|arguments| {
            // As with rocHPL, a problem that flags give needs no file.
            let default = PathBuf::from(Benchmark::Hpl.file_name());
            let is_wanted = arguments.n.is_none() || default.exists();
            Self { file: arguments.file.or(is_wanted.then_some(default)), ..arguments }
        }))
    }

    fn overrides(&self) -> Overrides {
        let grid = self.grid.or(self.grid_rows.zip(self.grid_cols).map(Into::into));
        Overrides { benchmark: self.benchmark, n: self.n, nb: self.nb, grid, memory: self.memory }
    }

    fn save(&self, input: &Input) -> Result<()> {
        match &self.write_dat {
            Some(path) if self.benchmark == Benchmark::Hpl => DAT.write(path, &input.to_dat()),
            Some(path) => MXP_DAT.write(path, &input.to_dat()),
            None => Ok(()),
        }
    }
}

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode> {
    let options = &arguments.options;
    let mut ranks = 1;
    if arguments.dry_run || Launcher::detect() == Ok(Launcher::None) {
        match prepare(arguments) {
            Ok(Some(needed)) => ranks = needed,
            Ok(None) => return Ok(ExitCode::SUCCESS),
            Err(cause) => return Ok(output::failure(&cause, options.json)),
        }
    }
    ranks::run(options, ranks, |world| {
        let file = source::share(world, arguments.benchmark, arguments.file.as_deref())?;
        arguments.report.around(world, arguments.benchmark.command(), |survey| {
            if arguments.each_node {
                nodes::solve_on_each(world, arguments, file, survey)
            } else {
                solve(world, arguments, file)
            }
        })
    })
}

/// What happens before any rank exists. Returns how many to start, or `None` after a dry run.
fn prepare(arguments: &Arguments) -> Result<Option<usize>> {
    let file = arguments.file.as_deref().map(|path| source::read(arguments.benchmark, path)).transpose()?;
    let overrides = arguments.overrides();
    if let Some(file) = &file {
        source::pass_to_ranks(file);
    }
    let gpus = arguments.options.gpu_count()?;
    let ranks =
        arguments.options.ranks.or(overrides.ranks(file.as_ref())).unwrap_or(ranks::per_machine(gpus)).max(1);
    // Asking a GPU for its free memory would take some of that for as long as this process lives.
    if gpus > 0 && !arguments.dry_run {
        return Ok(Some(ranks));
    }
    let backend_config = BackendConfig::predict(ranks)?;
    let memory_budget = MemoryBudget::of_machine(ranks, &backend_config)?;
    let input = overrides.resolve(file, &memory_budget)?;
    if !arguments.dry_run {
        return check_resources(&input, &memory_budget).map(|()| Some(ranks));
    }
    arguments.save(&input)?;
    if arguments.options.json {
        output::document(&json!({
            "n": input.n,
            "nb": input.nb,
            "grids": input.grids,
            "threshold": input.threshold,
            "run_count": input.run_count(),
            "output": input.output.to_string(),
        }))?;
    } else {
        output::say(format_args!(
            "{}Runs: {}. Ranks needed: {}. Output: {}.",
            allfold_hpl::report::opening(&input),
            input.run_count(),
            input.ranks(),
            input.output
        ))?;
    }
    Ok(None)
}

fn solve(world: &Communicator, arguments: &Arguments, file: Option<Input>) -> Result<Results> {
    let backend_config = BackendConfig::choose(world)?;
    let memory_budget = MemoryBudget::of_node(world, &backend_config)?;
    let input = arguments.overrides().resolve(file, &memory_budget)?;
    check_resources(&input, &memory_budget)?;
    let open = || arguments.save(&input).and_then(|()| Reporter::open(world, &input, arguments));
    let mut reporter = agree(world, (world.rank() == 0).then(open).transpose())?;
    let right = sweep(world, &backend_config, &input, &mut |event| match &mut reporter {
        Some(reporter) => reporter.note(event),
        None => Ok(()),
    })?;
    let Some(reporter) = reporter else { return Ok(Results::of_other_rank(right)) };
    let runs = reporter.close()?;
    let shortfall = shortfall(arguments, "the job", &runs);
    let results = results(&runs, shortfall, |_| !is_fast_enough(arguments, &runs));
    if arguments.options.json {
        stamp::print_document(json!({ "passed": results.passed(), "runs": runs }), &stamp::hosts(world))?;
    }
    Ok(results)
}

/// The runs, for a report. `shortfall` says who is below `--min-gflops`, and `is_slow` which runs are theirs.
fn results(runs: &[Value], shortfall: Option<String>, is_slow: impl Fn(&Value) -> bool) -> Results {
    let row = |run: &Value| {
        let verdict = verdict(run["passed"] == true, !is_slow(run));
        let words =
            [run["host"].as_str().unwrap_or("all"), verdict, run["variant"].as_str().unwrap_or_default()];
        let figure = |(key, places): (&str, usize)| {
            run[key].as_f64().map_or("-".into(), |value| format!("{value:.places$}"))
        };
        let figures =
            [("n", 0), ("nb", 0), ("p", 0), ("q", 0), ("seconds", 2), ("gflops", 1), ("residual", 4)];
        words.map(String::from).into_iter().chain(figures.map(figure)).collect()
    };
    let header = vec!["nodes", "result", "variant", "N", "NB", "P", "Q", "seconds", "GFLOP/s", "residual"];
    let table = Table { header, rows: runs.iter().map(row).collect(), text_columns: 3 };
    let wrong = runs.iter().filter(|run| run["passed"] == false).count();
    let wrong = (wrong > 0)
        .then(|| format!("{wrong} of {} failed the residual test", output::plural(runs.len(), "run")));
    let reasons: Vec<String> = wrong.into_iter().chain(shortfall).collect();
    let (outcome, reason) = if reasons.is_empty() {
        (Outcome::Passed, format!("The best run reached {:.1} GFLOP/s.", best(runs)))
    } else {
        (Outcome::Failed, format!("{}.", reasons.join("; ")))
    };
    Results { outcome, reason, table, curves: Vec::new() }
}

fn verdict(is_right: bool, is_fast_enough: bool) -> &'static str {
    match (is_right, is_fast_enough) {
        (false, _) => "FAILED",
        (true, false) => "SLOW",
        (true, true) => "PASSED",
    }
}

/// The highest score among runs.
fn best(runs: &[Value]) -> f64 {
    runs.iter().filter_map(|run| run["gflops"].as_f64()).fold(0.0, f64::max)
}

fn is_fast_enough(arguments: &Arguments, runs: &[Value]) -> bool {
    arguments.min_gflops.is_none_or(|least| best(runs) >= least)
}

/// Says so, also on stderr, if `who` is below `--min-gflops`.
fn shortfall(arguments: &Arguments, who: &str, runs: &[Value]) -> Option<String> {
    let least = arguments.min_gflops.filter(|_| !is_fast_enough(arguments, runs))?;
    let words = format!("{who} reached {:.1} GFLOP/s, which is below --min-gflops {least}", best(runs));
    output::note_on_stderr(&words);
    Some(words)
}
