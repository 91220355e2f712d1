//! What rank 0 writes: the report that scripts scrape, and on stderr the progress and a summary.

use std::fs::File;
use std::io;

use allfold_base::{Context, Result, reword};
use allfold_coll::Communicator;
use allfold_hpl::{Case, Crew, Event, Input, Outcome, Output, report};
use serde_json::{Value, json};

use super::Arguments;
use super::advice::advise;
use super::meter::Meter;
use crate::output::{self, remark};
use crate::output_file::{self, FileKind};

const REPORT: FileKind = FileKind { name: "the report of a Linpack run", matches: report::is_report };

/// One run, for scripts.
pub(super) fn record(outcome: &Outcome, crew: &Crew) -> Value {
    let Outcome { case, times, .. } = outcome;
    let phases = times.named().map(|(name, time)| (name.to_owned(), json!(time.as_secs_f64())));
    json!({
        "n": case.n,
        "nb": case.nb,
        "p": case.grid[0],
        "q": case.grid[1],
        "variant": case.code(),
        "seconds": outcome.seconds,
        "gflops": outcome.gflops(),
        "residual": outcome.residual(),
        "passed": outcome.passed,
        "backend": crew.backend,
        "threads": crew.threads,
        "gemm_gflops": crew.gemm_gflops,
        "peak_bytes": allfold_host::resident_memory().peak,
        "phases": Value::Object(phases.into_iter().collect()),
    })
}

pub(super) struct Journal<'a> {
    input: &'a Input,
    has_file: bool,
    /// There is none if it would go to stdout, and `--json` has taken that.
    report: Option<File>,
    job: String,
    /// Who does the runs of the current grid.
    crew: Option<Crew>,
    meter: Meter,
    runs: Vec<Value>,
    /// The fastest run that is large enough to be compared with GEMM.
    best: Option<(Outcome, Crew)>,
}

impl<'a> Journal<'a> {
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
                remark(format_args!("the report goes to {name}"));
                Some(file)
            }
        };
        let job = crate::ranks::describe(world);
        let journal = Self {
            input,
            has_file: arguments.file.is_some(),
            report,
            job,
            crew: None,
            meter: Meter::new(),
            runs: Vec::new(),
            best: None,
        };
        journal.write(&report::opening(input))?;
        Ok(journal)
    }

    fn write(&self, text: &str) -> Result<()> {
        self.report.iter().try_for_each(|file| output::write_to(file, text)).context(self.action())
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
            Event::Grid(crew) => {
                if self.crew.is_none() {
                    advise(&crew, self.has_file.then_some(self.input));
                    let Crew { backend, threads, .. } = &crew;
                    self.write(&format!(
                        "Job    : {}\nBLAS   : {backend}\nThreads: {threads} a rank\n\n",
                        self.job
                    ))?;
                }
                self.crew = Some(crew);
            }
            Event::Progress(_, 0.0) => self.meter = Meter::new(),
            Event::Progress(case, done) => self.meter.show(case, done),
            Event::Finished(outcome) => {
                self.meter = Meter::new();
                self.write(&report::run(&outcome, self.runs.is_empty()))?;
                let crew = self.crew.as_ref().expect("a grid comes before its runs");
                self.runs.push(record(&outcome, crew));
                let is_best = self.best.as_ref().is_none_or(|best| outcome.gflops() > best.0.gflops());
                if is_best && outcome.passed && crew.gemm_gflops.is_some() {
                    self.best = Some((outcome, crew.clone()));
                }
            }
        }
        Ok(())
    }

    /// Ends the report, and returns the runs.
    pub(super) fn close(self) -> Result<Vec<Value>> {
        let failed = self.runs.iter().filter(|run| run["passed"] == false).count();
        self.write(&report::closing(self.input, self.runs.len(), failed))?;
        self.report.iter().try_for_each(output_file::sync).context(self.action())?;
        if let Some((outcome, Crew { gemm_gflops: Some(gemm), .. })) = &self.best {
            let (Case { n, nb, grid: [p, q], .. }, gflops) = (outcome.case, outcome.gflops());
            let share = 100.0 * gflops / gemm;
            remark(format_args!(
                "N = {n}, NB = {nb} on {p} x {q}: {gflops:.1} GFLOP/s, {share:.0}% of the {gemm:.1} measured for GEMM"
            ));
            let phases = outcome
                .times
                .named()
                .map(|(name, time)| format!("{name} {:.1}%", 100.0 * time.as_secs_f64() / outcome.seconds));
            remark(format_args!("the time of rank 0: {}", phases.join(", ")));
        }
        Ok(self.runs)
    }
}
