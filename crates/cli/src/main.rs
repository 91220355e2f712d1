//! The `allfold` command.

mod bench;
mod check;
mod doctor;
mod exec;
mod gemm;
mod gpu;
mod hostlist;
mod hpl;
mod manual;
mod memory;
mod output;
mod output_file;
mod plan;
mod progress_meter;
mod ranks;
mod report;
mod run;
mod stamp;
mod status;
mod survey;
mod values;

use std::io::IsTerminal;
use std::process::ExitCode;

use allfold_core::Result;
use clap::Parser;

/// Collectives, one-sided communication, matrix products and Linpack, on CPUs and GPUs
#[derive(Parser)]
#[command(name = "allfold", version)]
enum Command {
    /// Starts ranks, exercises every layer, verifies each result, prints the speeds and names slow nodes
    Check(check::Arguments),
    /// Starts ranks of any program on this machine
    Run(run::Arguments),
    /// Runs a program on allfold's NCCL or RCCL, and on its ScaLAPACK routines
    Exec(exec::Arguments),
    /// Times one operation over a range of sizes
    Bench(bench::Arguments),
    /// Times and verifies a distributed matrix product
    Gemm(gemm::Arguments),
    /// Shows the strategy, memory and traffic of a matrix product, without running it
    Plan(plan::Arguments),
    /// Runs the Linpack benchmark
    Hpl(hpl::Arguments),
    /// Runs HPL-MxP, the Linpack benchmark in mixed precision
    HplMxp(hpl::MxpArguments),
    /// Lists what this machine offers, and what is missing. Under srun, lists in what the nodes differ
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
            Self::Exec(arguments) => exec::main(&arguments),
            Self::Bench(arguments) => bench::main(&arguments),
            Self::Gemm(arguments) => gemm::main(&arguments),
            Self::Plan(arguments) => plan::main(&arguments),
            Self::Hpl(arguments) => hpl::main(&arguments),
            Self::HplMxp(arguments) => hpl::main(&arguments.into()),
            Self::Doctor(arguments) => doctor::main(&arguments),
            Self::Status(arguments) => status::main(&arguments),
            Self::Manual(arguments) => manual::main(&arguments),
        }
    }
}

/// Shows the help, the version, or what is wrong with the arguments.
fn show_usage(usage: &clap::Error) -> Result<ExitCode> {
    if usage.use_stderr() || std::io::stdout().is_terminal() {
        // In colour. This ignores a failure to write.
        usage.exit();
    }
    output::say(usage.render().to_string().trim_end()).map(|()| ExitCode::SUCCESS)
}

fn run() -> Result<ExitCode> {
    stamp::started();
    let parsed = match hpl::Arguments::of_xhpl() {
        Some(xhpl) => xhpl.map(Command::Hpl),
        None => Command::try_parse(),
    };
    let command = match parsed {
        Ok(command) => command,
        Err(usage) => return show_usage(&usage),
    };
    memory::share_one_malloc_arena();
    if !matches!(command, Command::Run(_) | Command::Exec(_)) && !allfold_core::env::is_set("UCX_LOG_FILE") {
        // By default UCX writes its warnings to stdout, where they would spoil the report.
        // SAFETY: no other thread exists yet to read the environment.
        unsafe { std::env::set_var("UCX_LOG_FILE", "stderr") };
    }
    command.run()
}

fn main() -> ExitCode {
    let finished = run().and_then(|status| output::finish().map(|()| status));
    finished.unwrap_or_else(|cause| output::failure(&cause, false))
}
