//! `allfold check`: every layer, verified and timed.

mod collectives;
mod gpu;
mod kernels;
pub(crate) mod linalg;
pub(crate) mod links;
mod rma;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use allfold_linalg::BackendConfig;
use serde::Serialize;
use serde_json::{Value, json};

use crate::bench::timing::{self, Sample};
use crate::memory::RankMemory;
use crate::report::{Report, Results, Table};
use crate::{output, ranks};

#[derive(clap::Args)]
pub(crate) struct Arguments {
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
#[derive(Serialize)]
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
    fn of_samples(name: String, samples: Vec<Sample>) -> Self {
        let micros = samples[0].seconds * 1e6;
        let mut summary = format!("{micros:7.0$} µs", if micros < 0.1 { 3 } else { 2 });
        if let [short, long] = &samples[..] {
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
}

/// Every rank runs each of these in turn, and gets as many rows as the others.
type Section = fn(&Communicator) -> Result<Vec<Row>>;
const SECTIONS: &[Section] = &[collectives::rows, rma::rows, links::rows, gpu::rows, linalg::rows];

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode> {
    ranks::run(&arguments.options, ranks::one_per_core(8), |world| {
        arguments.report.around(world, "check", || check(world, arguments))
    })
}

fn check(world: &Communicator, arguments: &Arguments) -> Result<Results> {
    RankMemory::for_matrices(world, &BackendConfig::choose(world)?)?.require("check", MIN_MEMORY)?;
    let (start, job, mut rows) = (Instant::now(), ranks::describe(world), Vec::new());
    for section in SECTIONS {
        for row in section(world)? {
            rows.push(Row { passed: timing::total(world, usize::from(!row.passed))? == 0, ..row });
        }
    }
    let (failed, seconds) = (rows.iter().filter(|row| !row.passed).count(), start.elapsed().as_secs_f64());
    let verdict = |passed| if passed { "ok" } else { "FAILED" }.to_owned();
    let cells = rows.iter().map(|row| vec![row.name.clone(), verdict(row.passed), row.summary.clone()]);
    let table = Table { header: vec!["check", "result", "speed"], rows: cells.collect(), text_columns: 3 };
    if world.rank() == 0 && arguments.options.json {
        output::document(&json!({
            "passed": failed == 0,
            "ranks": world.size(),
            "nodes": raw::topology(world).node_count(),
            "transport": raw::engine(world).transports(),
            "seconds": seconds,
            "outliers": rows.iter().filter_map(|row| row.figures["outliers"].as_array()).flatten().collect::<Vec<_>>(),
            "rows": rows,
        }))?;
    } else if world.rank() == 0 {
        output::say(format_args!("allfold {}: {job}\n", env!("CARGO_PKG_VERSION")))?;
        output::say(output::table(&table.header, table.rows.clone(), table.text_columns))?;
        match failed {
            0 => output::say(format_args!("\nAll {} checks passed in {seconds:.1} s.", rows.len())),
            _ => output::say(format_args!("\n{failed} of {} checks FAILED.", rows.len())),
        }?;
    }
    Ok(Results { passed: failed == 0, table, curves: Vec::new() })
}
