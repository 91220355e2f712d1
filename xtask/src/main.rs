//! `cargo xtask`: sets up, tests, installs, packages and times allfold.

mod build;
mod chart;
mod compare;
mod install;
mod link;
mod metadata;
mod package;
mod runner;
mod test;
mod wheel;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::build::{Build, Profile};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Installs the launchers, libraries and compilers that some tests need (Debian or Ubuntu, as root)
    Setup,
    /// Runs every test, and lists those that were skipped
    Test {
        /// Fails if any test is skipped for another reason than a missing GPU
        #[arg(long)]
        require_all: bool,
        /// Arguments for each test program, such as a test's name
        #[arg(last = true)]
        arguments: Vec<String>,
    },
    /// Builds the command and the libraries, and lays them out under a prefix
    Install {
        /// The folder that gets `bin` and `lib`. It can be moved afterwards
        #[arg(long)]
        prefix: PathBuf,
        /// Installs the build that the tests use, with its assertions
        #[arg(long)]
        dev: bool,
    },
    /// Builds a .deb, an .rpm, a tarball and a Python wheel that run on glibc 2.28 and later
    Package {
        /// The folder that gets them
        #[arg(long, default_value = "target/packages")]
        output: PathBuf,
    },
    /// Builds a Python wheel for this machine's glibc, as `pip install` of a checkout does. It needs maturin
    Wheel {
        /// The folder that gets it
        #[arg(long, default_value = "target/packages")]
        output: PathBuf,
        /// Packs the build that the tests use, with its assertions
        #[arg(long)]
        dev: bool,
    },
    /// Times an installed build beside a library that it replaces
    Compare(compare::Comparison),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Setup => setup(),
        Task::Compare(comparison) => comparison.run(),
        Task::Test { require_all, arguments } => test::run(require_all, &arguments),
        Task::Install { prefix, dev } => {
            let build = Build { profile: Profile::dev_if(dev), portable: false, with_python: false };
            install::install(&build.run()?, &prefix)
        }
        Task::Package { output } => {
            let built = Build { profile: Profile::Release, portable: true, with_python: true }.run()?;
            let prefix = tempfile::tempdir()?;
            install::install(&built, prefix.path())?;
            package::package(prefix.path(), &output)?;
            wheel::wheel(&built, prefix.path(), &output)
        }
        Task::Wheel { output, dev } => {
            let built = Build { profile: Profile::dev_if(dev), portable: false, with_python: true }.run()?;
            let prefix = tempfile::tempdir()?;
            install::install(&built, prefix.path())?;
            wheel::wheel(&built, prefix.path(), &output)
        }
    }
}

fn setup() -> Result<()> {
    let entries = workspace().join("xtask/setup").read_dir()?;
    let mut scripts = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<PathBuf>>>()?;
    scripts.sort();
    scripts.iter().try_for_each(|script| run(&mut Command::new(script)))
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is in the workspace")
}

fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(workspace());
    cargo
}

fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot start {program}"))?;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}
