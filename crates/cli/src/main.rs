//! The `allfold` command.

mod bench;
mod check;
mod doctor;
mod gemm;
mod gpu;
mod hpl;
mod manual;
mod output;
mod plan;
mod ranks;
mod report;
mod run;
mod status;
mod values;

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
    /// Times and verifies a distributed matrix product
    Gemm(gemm::Arguments),
    /// Shows the strategy, memory and traffic of a matrix product, without running it
    Plan(plan::Arguments),
    /// Runs the Linpack benchmark
    Hpl(hpl::Arguments),
    /// Lists what this machine offers, and what to install or set for each gap
    Doctor(doctor::Arguments),
    /// Shows what each rank of your jobs on this machine is waiting for
    Status(status::Arguments),
    /// Writes shell completions and man pages
    #[command(hide = true)]
    Manual(manual::Arguments),
}

impl Command {
    fn run(self) -> Result<ExitCode> {
        match self {
            Self::Check(arguments) => check::main(&arguments),
            Self::Run(arguments) => run::main(arguments),
            Self::Bench(arguments) => bench::main(&arguments),
            Self::Gemm(arguments) => gemm::main(&arguments),
            Self::Plan(arguments) => plan::main(&arguments),
            Self::Hpl(arguments) => hpl::main(&arguments),
            Self::Doctor(arguments) => Ok(doctor::main(&arguments)),
            Self::Status(arguments) => Ok(status::main(&arguments)),
            Self::Manual(arguments) => manual::main(&arguments),
        }
    }
}

fn main() -> ExitCode {
    let command = hpl::Arguments::of_xhpl().map_or_else(Command::parse, Command::Hpl);
    if !matches!(command, Command::Run(_)) && std::env::var_os("UCX_LOG_FILE").is_none() {
        // SAFETY: this is the only thread. UCX would write its warnings into the report.
        unsafe { std::env::set_var("UCX_LOG_FILE", "stderr") };
    }
    command.run().unwrap_or_else(|cause| output::failure(&cause, false))
}
