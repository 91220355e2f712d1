//! `allfold check`: every layer, verified and timed.

mod baseline;
mod burn_in;
mod collectives;
mod gpu;
mod interrupt;
mod kernels;
mod linalg;
mod nodes;
mod record;
mod rma;
mod stored;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use allfold_coll::{Communicator, agree, raw};
use allfold_core::Result;
use allfold_linalg::BackendConfig;
use serde::Serialize;
use serde_json::{Value, json};

use crate::bench::timing::{self, Sample};
use crate::memory::RankMemory;
use crate::report::Report;
use crate::survey::Survey;
use crate::{output, ranks, values};
use baseline::Baseline;
use interrupt::Interrupt;
use record::Record;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Fails if any node is an outlier, even though its results are right
    #[arg(long)]
    strict: bool,
    /// Burns in: repeats verified work for this long. It also takes units, as in 90m or 8h
    #[arg(long, value_name = "SECONDS", value_parser = values::duration)]
    duration: Option<Duration>,
    /// Compares each node with the output of an earlier `check --json`
    #[arg(long, value_name = "FILE.json")]
    baseline: Option<PathBuf>,
    #[command(flatten)]
    report: Report,
    #[command(flatten)]
    options: ranks::Options,
}

/// About how long one operation is timed at one size.
const BUDGET: Duration = Duration::from_millis(40);

/// The bytes that a rank needs for the longest messages. Matrices are chosen to fit.
const MIN_MEMORY: u64 = 32 << 20;

/// One line of the table. Rank 0's text is shown, and the row passes if it passes on every rank.
#[derive(Clone, Serialize)]
pub(crate) struct Row {
    pub name: String,
    /// The speeds, in words.
    pub summary: String,
    pub passed: bool,
    /// The speeds, for scripts.
    pub figures: Value,
}

impl Row {
    /// The latency of the first sample, and the bandwidth of the second if there is one.
    fn of_samples(name: String, samples: &[Sample]) -> Self {
        let micros = samples[0].seconds * 1e6;
        let mut summary = format!("{micros:7.0$} µs", if micros < 0.1 { 3 } else { 2 });
        if let [short, long] = samples {
            let [small, large] = [output::size(short.bytes), output::rounded_size(long.bytes as u64)];
            summary += &format!(" at {:<6} {:6.2} GB/s at {large}", small + ",", long.algbw);
        }
        Self {
            name,
            summary,
            passed: samples.iter().all(|sample| sample.errors == 0),
            figures: json!(samples),
        }
    }

    fn result(&self) -> &'static str {
        let has_outliers = self.figures["outliers"].as_array().is_some_and(|hosts| !hosts.is_empty());
        match (self.passed, has_outliers) {
            (false, _) => "FAILED",
            (true, true) => "SLOW",
            (true, false) => "ok",
        }
    }
}

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode> {
    ranks::run(&arguments.options, ranks::one_per_core(8), |world| check(world, arguments))
}

/// Returns whether the check has passed. Only rank 0 judges.
fn check(world: &Communicator, arguments: &Arguments) -> Result<bool> {
    arguments.report.prepare(world)?;
    let survey = Survey::new(world)?;
    let path = arguments.baseline.as_deref().filter(|_| world.rank() == 0);
    let baseline = agree(world, path.map(|path| Baseline::read(path, &survey.hosts)).transpose())?;
    RankMemory::for_matrices(world, &BackendConfig::choose(world)?)?.require("check", MIN_MEMORY)?;

    let interrupt = arguments.duration.map(|_| Interrupt::catch(world)).transpose()?;
    let mut record = Record::new(survey, arguments.strict, arguments.duration.map(burn_in::Progress::new));
    measure(world, arguments, &mut record)?;
    if let Some(baseline) = baseline {
        record.rows.push(baseline.compare(&mut record.survey));
    }
    let checkpoint = |record: &Record| {
        // The disk may have room again by the end, when a failure counts.
        if arguments.report.is_replaceable()
            && let Err(cause) = arguments.report.write(world, "check", &record.results(), &record.survey)
        {
            output::note_on_stderr(cause);
        }
    };
    let burned_in = match &interrupt {
        Some(interrupt) => burn_in::run(world, &mut record, interrupt, &checkpoint),
        None => Ok(()),
    };
    if world.rank() != 0 {
        return burned_in.map(|()| true);
    }
    if let Err(cause) = &burned_in {
        record.end_with(world, &raw::health(world).failure().unwrap_or(cause.clone()));
    }
    let results = record.results();
    let print = if arguments.options.json { Record::print_json } else { Record::print_text };
    // Neither output is lost because the other cannot be written.
    let printed = print(&record, world, &results);
    let written = arguments.report.write(world, "check", &results, &record.survey);
    burned_in.and(printed).and(written).map(|()| results.passed())
}

/// Every rank gets as many rows as the others.
fn measure(world: &Communicator, arguments: &Arguments, record: &mut Record) -> Result<()> {
    let Record { rows, curves, survey, .. } = record;
    rows.extend(collectives::rows(world, arguments.report.is_wanted().then_some(curves))?);
    rows.extend(rma::rows(world)?);
    rows.extend(nodes::links(world, survey)?);
    rows.push(nodes::memory(world, survey)?);
    rows.extend(gpu::rows(world, survey)?);
    rows.extend(linalg::rows(world, survey)?);
    for row in rows {
        row.passed = timing::total(world, usize::from(!row.passed))? == 0;
    }
    Ok(())
}
