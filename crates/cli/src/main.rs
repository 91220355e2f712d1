//! The `allfold` command.

mod bench;
mod check;
mod gpu;
mod output;
mod ranks;
mod run;

use std::process::ExitCode;

use allfold_base::Result;
use clap::Parser;

/// Collectives, one-sided communication, matrix products and Linpack, on CPUs and GPUs
#[derive(Parser)]
#[command(name = "allfold", version)]
enum Command {
    /// Starts ranks, exercises every layer, verifies each result and prints the speeds
    Check(check::Arguments),
    /// Starts ranks of any program on this machine
    Run(run::Arguments),
    /// Times one operation over a range of sizes
    Bench(bench::Arguments),
}

impl Command {
    fn run(self) -> Result<ExitCode> {
        match self {
            Self::Check(arguments) => check::main(&arguments),
            Self::Run(arguments) => run::main(arguments),
            Self::Bench(arguments) => bench::main(&arguments),
        }
    }
}

fn main() -> ExitCode {
    Command::parse().run().unwrap_or_else(|cause| output::failure(&cause, false))
}
