//! `allfold check`: every layer, verified and timed.

mod collectives;
mod gpu;
mod linalg;

use std::process::ExitCode;
use std::time::Instant;

use allfold_base::Result;
use allfold_coll::{Communicator, raw};
use serde::Serialize;
use serde_json::{Value, json};

use crate::bench::timing;
use crate::{output, ranks};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    options: ranks::Options,
}

/// One line of the table. Rank 0's words are shown, and the row passes if it does on every rank.
#[derive(Serialize)]
pub(crate) struct Row {
    pub name: String,
    /// The speeds, in words.
    pub summary: String,
    pub passed: bool,
    /// The speeds, for scripts.
    pub figures: Value,
}

/// Every rank runs each of these in turn, and gets as many rows as the others.
type Section = fn(&Communicator) -> Result<Vec<Row>>;
const SECTIONS: &[Section] = &[collectives::rows, gpu::rows, linalg::rows];

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode> {
    ranks::run(&arguments.options, ranks::one_a_core(8), |world| check(world, arguments))
}

/// "4 ranks on 2 nodes, over shared memory and UCX (tcp)".
pub(crate) fn describe_job(world: &Communicator) -> String {
    let plural = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let nodes = plural(raw::topology(world).node_count(), "node");
    format!("{} on {nodes}, over {}", plural(world.size(), "rank"), raw::engine(world).transports())
}

fn check(world: &Communicator, arguments: &Arguments) -> Result<bool> {
    let (start, job, mut rows) = (Instant::now(), describe_job(world), Vec::new());
    for section in SECTIONS {
        for row in section(world)? {
            rows.push(Row { passed: timing::total(world, usize::from(!row.passed))? == 0, ..row });
        }
    }
    let (failed, seconds) = (rows.iter().filter(|row| !row.passed).count(), start.elapsed().as_secs_f64());
    if world.rank() == 0 && arguments.options.json {
        output::document(&json!({
            "passed": failed == 0,
            "ranks": world.size(),
            "nodes": raw::topology(world).node_count(),
            "transport": raw::engine(world).transports(),
            "seconds": seconds,
            "rows": rows,
        }));
    } else if world.rank() == 0 {
        let verdict = |passed| if passed { "ok" } else { "FAILED" }.to_owned();
        let cells = rows.iter().map(|row| vec![row.name.clone(), verdict(row.passed), row.summary.clone()]);
        output::say(format_args!("allfold {}: {job}\n", env!("CARGO_PKG_VERSION")));
        output::say(output::table(&["check", "result", "speed"], cells, 3));
        match failed {
            0 => output::say(format_args!("\nAll {} checks passed in {seconds:.1} s.", rows.len())),
            _ => output::say(format_args!("\n{failed} of {} checks FAILED.", rows.len())),
        }
    }
    Ok(failed == 0)
}
