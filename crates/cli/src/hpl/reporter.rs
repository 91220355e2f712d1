//! What rank 0 writes: the report that scripts parse, and on stderr the progress and a summary.

use std::fs::File;
use std::io;
use std::time::Duration;

use allfold_coll::Communicator;
use allfold_core::{Context, Result, reword};
use allfold_hpl::{Case, Event, Input, Outcome, Output, Runner, report};
use serde_json::{Value, json};

use super::Arguments;
use super::advice::advise;
use crate::output::{self, note_on_stderr};
use crate::output_file::{self, FileKind};
use crate::progress_meter::ProgressMeter;

const REPORT: FileKind = FileKind { name: "the report of a Linpack run", matches: report::is_report };

/// One run, for scripts.
pub(super) fn record(outcome: &Outcome, runner: &Runner) -> Value {
    let Outcome { case, times, .. } = outcome;
    let phases = times.named().map(|(name, time)| (name.to_owned(), json!(time.as_secs_f64())));
    let mut record = json!({
        "n": case.n,
        "nb": case.nb,
        "p": case.grid[0],
        "q": case.grid[1],
        "variant": case.code(),
        "seconds": outcome.seconds,
        "gflops": outcome.gflops(),
        "residual": outcome.residual(),
        "passed": outcome.passed,
        "backend": runner.backend,
        "threads": runner.threads,
        "gemm_gflops": runner.gemm_gflops,
        "peak_bytes": allfold_sys::resident_memory().peak,
        "phases": Value::Object(phases.into_iter().collect()),
    });
    if let Some(refinement) = outcome.refinement {
        record["iterations"] = json!(refinement.iterations);
        record["lu_gflops"] = json!(outcome.lu_gflops());
    }
    record
}

pub(super) struct Reporter<'a> {
    input: &'a Input,
    has_file: bool,
    /// There is none if it would go to stdout, and `--json` has taken that.
    report: Option<File>,
    job: String,
    /// What runs the cases of the current grid.
    runner: Option<Runner>,
    meter: ProgressMeter,
    runs: Vec<Value>,
    /// The fastest run that is of HPL-MxP, or large enough to be compared with GEMM.
    best: Option<(Outcome, Runner)>,
}

impl<'a> Reporter<'a> {
    /// Starts the report on the device that the input names. With `--json`, stdout is taken.
    pub(super) fn open(world: &Communicator, input: &'a Input, arguments: &Arguments) -> Result<Self> {
        let report = match &input.output {
            Output::Stdout if arguments.options.json => None,
            Output::Stdout => Some(output::as_file(io::stdout())?),
            Output::Stderr => Some(output::as_file(io::stderr())?),
            Output::File(name) => {
                let file = REPORT
                    .create(name.as_ref())
                    .map_err(|cause| reword(&cause, format!("line 3: {cause}")))?;
                note_on_stderr(format_args!("the report goes to {name}"));
                Some(file)
            }
        };
        let job = crate::ranks::describe(world);
        let reporter = Self {
            input,
            has_file: arguments.file.is_some(),
            report,
            job,
            runner: None,
            meter: ProgressMeter::new(),
            runs: Vec::new(),
            best: None,
        };
        reporter.write(&report::opening(input))?;
        Ok(reporter)
    }

    fn write(&self, text: &str) -> Result<()> {
        let Some(file) = &self.report else { return Ok(()) };
        output::write_to(file, text).context(self.action())
    }

    /// What could not be done, if a write fails.
    fn action(&self) -> String {
        match &self.input.output {
            Output::File(name) => format!("write {name}"),
            stream => format!("write to {stream}"),
        }
    }

    pub(super) fn note(&mut self, event: Event<'_>) -> Result<()> {
        match event {
            Event::Grid(runner) => {
                if self.runner.is_none() {
                    advise(&runner, self.has_file.then_some(self.input));
                    let Runner { backend, threads, .. } = &runner;
                    self.write(&format!(
                        "Job    : {}\nBLAS   : {backend}\nThreads: {threads} per rank\n\n",
                        self.job
                    ))?;
                }
                self.runner = Some(runner);
            }
            Event::Progress(_, 0.0) => self.meter = ProgressMeter::new(),
            Event::Progress(case, done) => {
                self.meter.show(done, |elapsed| {
                    format!("N = {}: {}", case.n, forecast(case.flops(), done, elapsed))
                });
            }
            Event::Finished(outcome) => {
                self.meter = ProgressMeter::new();
                self.write(&report::run(&outcome, self.runs.is_empty()))?;
                let runner = self.runner.as_ref().expect("a grid comes before its runs");
                self.runs.push(record(&outcome, runner));
                let is_best = self.best.as_ref().is_none_or(|best| outcome.gflops() > best.0.gflops());
                if is_best && outcome.passed && (runner.gemm_gflops.is_some() || outcome.refinement.is_some())
                {
                    self.best = Some((outcome, runner.clone()));
                }
            }
        }
        Ok(())
    }

    /// Ends the report, and returns the runs.
    pub(super) fn close(self) -> Result<Vec<Value>> {
        let failed = self.runs.iter().filter(|run| run["passed"] == false).count();
        self.write(&report::closing(self.input, self.runs.len(), failed))?;
        if let Some(file) = &self.report {
            output_file::sync(file).context(self.action())?;
        }
        if let Some((outcome, runner)) = &self.best {
            let (Case { n, nb, grid: [p, q], .. }, gflops) = (outcome.case, outcome.gflops());
            let share = |gemm| format!(", {:.0}% of the {gemm:.1} measured for GEMM", 100.0 * gflops / gemm);
            let share = runner.gemm_gflops.map(share).unwrap_or_default();
            note_on_stderr(format_args!("N = {n}, NB = {nb} on {p} x {q}: {gflops:.1} GFLOP/s{share}"));
            let phases = outcome
                .times
                .named()
                .map(|(name, time)| format!("{name} {:.1}%", 100.0 * time.as_secs_f64() / outcome.seconds));
            note_on_stderr(format_args!("time spent on rank 0: {}", phases.join(", ")));
        }
        Ok(self.runs)
    }
}

fn forecast(flops: f64, done: f64, elapsed: Duration) -> String {
    let (seconds, percent) = (elapsed.as_secs_f64(), 100.0 * done);
    let (rate, left) = (done * flops / seconds / 1e9, seconds * (1.0 - done) / done);
    format!("{percent:.0}% done, {rate:.1} GFLOP/s, {left:.0} s left")
}

#[test]
fn the_forecast_has_the_rate_and_the_time_left() {
    assert_eq!(forecast(8e12, 0.25, Duration::from_secs(20)), "25% done, 100.0 GFLOP/s, 60 s left");
}
