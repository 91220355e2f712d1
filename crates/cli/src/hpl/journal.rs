//! What rank 0 writes: the report that scripts scrape, and on stderr the progress and a summary.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use allfold_base::{Context, Result, ensure, error};
use allfold_boot::Launcher;
use allfold_coll::Communicator;
use allfold_hpl::{Case, Crew, Event, Input, Outcome, Output, report};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use super::Arguments;
use crate::output::remark;

/// A run shows its progress once it has taken this long: on a terminal, and in a log.
const BAR_AFTER: Duration = Duration::from_secs(1);
const FIRST_LINE: Duration = Duration::from_secs(10);
/// The lines of a log get rarer, up to this interval.
const RAREST_LINES: Duration = Duration::from_secs(300);

/// How far one run has got.
struct Meter {
    start: Instant,
    next_line: Duration,
    bar: Option<ProgressBar>,
}

impl Meter {
    fn new() -> Self {
        Self { start: Instant::now(), next_line: FIRST_LINE, bar: None }
    }

    fn show(&mut self, case: &Case, done: f64) {
        let elapsed = self.start.elapsed();
        let (seconds, percent) = (elapsed.as_secs_f64(), 100.0 * done);
        let (rate, left) = (done * case.flops() / seconds / 1e9, seconds * (1.0 - done) / done);
        let words = format_args!("N = {}: {percent:.0}% done, {rate:.1} GFLOP/s, {left:.0} s left", case.n);
        if elapsed >= BAR_AFTER && io::stderr().is_terminal() {
            let style = || ProgressStyle::with_template("{bar:30} {msg}").expect("the template is valid");
            let bar = self.bar.get_or_insert_with(|| ProgressBar::new(1000).with_style(style()));
            bar.set_message(words.to_string());
            bar.set_position((1000.0 * done) as u64);
        } else if elapsed >= self.next_line {
            self.next_line = elapsed + elapsed.min(RAREST_LINES);
            remark(words);
        }
    }
}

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

/// Names the flag that gives the ranks a node's cores, if they have half or fewer.
pub(super) fn advise(crew: &Crew) {
    let (cores, &Crew { node_threads, node_ranks, .. }) = (allfold_host::machine_cores(), crew);
    let (each, is_set) = (cores / node_ranks, |name| std::env::var_os(name).is_some());
    let cure = match Launcher::detect() {
        _ if crew.on_gpu || 2 * node_threads > cores => return,
        _ if is_set("OMP_NUM_THREADS") => format!("unset OMP_NUM_THREADS, or set it to {each}"),
        Ok(Launcher::None | Launcher::Local) => return,
        _ if is_set("OMPI_COMM_WORLD_SIZE") => "give mpirun `--bind-to none`".into(),
        _ if is_set("HYDI_CONTROL_FD") || !is_set("SLURM_STEP_ID") => "give mpiexec `-bind-to none`".into(),
        _ => format!("give srun `--cpus-per-task={each}`"),
    };
    let host = allfold_host::hostname();
    remark(format_args!("only {node_threads} of the {cores} cores of {host} are in use: {cure}"));
}

pub(super) struct Journal<'a> {
    input: &'a Input,
    report: Box<dyn Write>,
    job: String,
    /// Who does the runs of the current grid.
    crew: Option<Crew>,
    meter: Meter,
    runs: Vec<Value>,
    /// The fastest run that is large enough to be compared with GEMM.
    best: Option<(Outcome, Crew)>,
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let [a, b] = [a, b].map(|path| path.metadata().ok().map(|file| (file.dev(), file.ino())));
    a.is_some() && a == b
}

impl<'a> Journal<'a> {
    /// Starts the report on the device that the input names. With `--json`, stdout is taken.
    pub(super) fn open(world: &Communicator, input: &'a Input, arguments: &Arguments) -> Result<Self> {
        let report: Box<dyn Write> = match &input.output {
            Output::Stdout if arguments.options.json => Box::new(io::sink()),
            Output::Stdout => Box::new(io::stdout()),
            Output::Stderr => Box::new(io::stderr()),
            Output::File(name) => {
                let is_input = arguments.file.as_ref().is_some_and(|file| is_same_file(file, name.as_ref()));
                ensure!(!is_input, InvalidArgument, "line 3: the output, {name}, would replace the input");
                let refusal = |cause| error!(InvalidArgument, "line 3: cannot write {name}: {cause}");
                let file = File::create(name).map_err(refusal)?;
                remark(format_args!("the report goes to {name}"));
                Box::new(file)
            }
        };
        let job = crate::check::describe_job(world);
        let mut journal =
            Self { input, report, job, crew: None, meter: Meter::new(), runs: Vec::new(), best: None };
        journal.write(&report::opening(input))?;
        Ok(journal)
    }

    /// A reader that has gone, as after `| head`, is no failure. A full disk is.
    fn write(&mut self, text: &str) -> Result<()> {
        match self.report.write_all(text.as_bytes()).and_then(|()| self.report.flush()) {
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            outcome => outcome.context("write the report"),
        }
    }

    pub(super) fn note(&mut self, event: Event<'_>) -> Result<()> {
        match event {
            Event::Grid(crew) => {
                if self.crew.is_none() {
                    advise(&crew);
                    if crew.on_gpu && self.input.grids.iter().any(|grid| grid[0] == 1) {
                        remark(
                            "with P = 1 a GPU factors panels itself: PFACT, RFACT, NBMIN and NDIV have no effect",
                        );
                    }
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
    pub(super) fn close(mut self) -> Result<Vec<Value>> {
        let failed = self.runs.iter().filter(|run| run["passed"] == false).count();
        self.write(&report::closing(self.input, self.runs.len(), failed))?;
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
