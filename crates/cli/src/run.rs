//! `allfold run`.

use std::ffi::OsString;
use std::process::ExitCode;

use allfold_bootstrap::local_job_variable;
use allfold_core::Result;
use allfold_sys::{Launch, Outcome};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N")]
    ranks: usize,
    /// Leaves the ranks free to run on any core
    #[arg(long)]
    no_bind: bool,
    /// Lets the other ranks run on when one fails
    #[arg(long)]
    keep_going: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// The variables that make the ranks of one launch a job.
pub(crate) fn job_environment() -> Result<Vec<(OsString, OsString)>> {
    local_job_variable().map(|(name, value)| vec![(name.into(), value.into())])
}

pub(crate) fn main(Arguments { ranks, no_bind, keep_going, command }: Arguments) -> Result<ExitCode> {
    let launch = Launch {
        command,
        ranks,
        environment: job_environment()?,
        whole_lines: true,
        has_descendants: true,
        bind: !no_bind,
        keep_going,
    };
    let outcome = launch.run()?;
    if !matches!(outcome, Outcome::Success) {
        crate::output::note_on_stderr(&outcome);
    }
    Ok(ExitCode::from(outcome.code()))
}
