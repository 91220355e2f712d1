//! `allfold doctor`: what this machine offers and lacks, or in what the nodes of a job differ.

mod differences;
mod findings;

use std::process::ExitCode;

use allfold_bootstrap::Launcher;
use allfold_coll::Communicator;
use allfold_core::{Result, Settings};
use allfold_linalg::BackendConfig;
use serde_json::json;

use crate::output::{self, printable};
use crate::{ranks, stamp};
use findings::Finding;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Prints one JSON document instead of text
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(&Arguments { json }: &Arguments) -> Result<ExitCode> {
    let join = |launcher| if launcher == Launcher::None { Ok(None) } else { Communicator::world().map(Some) };
    let world = Launcher::detect().and_then(join);
    if let Err(cause) = Settings::from_env().and_then(|_| BackendConfig::predicted_threads(1)) {
        return Ok(output::failure(&cause, json));
    }
    match world {
        Ok(Some(world)) => {
            let options = ranks::Options { json, ..ranks::Options::default() };
            return Ok(ranks::run_as_rank(&world, &options, |world| {
                differences::show(world, json).map(|()| true)
            }));
        }
        Ok(None) => {}
        // What keeps the ranks apart may be the very thing that the user is looking for.
        Err(cause) => output::note_on_stderr(format_args!("the nodes are not compared: {cause}")),
    }
    show_machine(&findings::of_this_machine(), json).map(|()| ExitCode::SUCCESS)
}

fn show_machine(findings: &[Finding], json: bool) -> Result<()> {
    let host = allfold_sys::hostname();
    if json {
        let findings: Vec<_> = findings.iter().map(Finding::to_json).collect();
        return stamp::print_document(json!({ "findings": findings }), &[host]);
    }
    let mut text = format!("allfold {} on {}\n", stamp::VERSION, printable(&host));
    let width = findings.iter().map(|finding| finding.name.chars().count()).max().unwrap_or(0);
    for Finding { name, found, advice, .. } in findings {
        text += &format!("\n {:<width$}  {}", printable(name), printable(found));
        if let Some(advice) = advice {
            text += &format!("\n {:<width$}  -> {}", "", printable(advice));
        }
    }
    output::say(text)
}
