//! The installed library, as C programs see it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use allfold_testkit::gpu::{Hardware, toolchain};
use allfold_testkit::{have, prefix, stdout_of};

/// `semantics.c`, built in a folder that goes when it is dropped.
struct Program(tempfile::TempDir);

impl Program {
    fn build() -> Option<Self> {
        let (home, folder) = (home()?, tempfile::tempdir().unwrap());
        std::fs::write(folder.path().join("semantics.c"), include_str!("semantics.c")).unwrap();
        let mut compile = Command::new("cc");
        compile.args([
            "-std=gnu11",
            "-Wall",
            "-Werror",
            "semantics.c",
            "-o",
            "semantics",
            "-pthread",
            "-lnccl",
            "-ldl",
        ]);
        compile.arg("-I").arg(home.join("include")).arg("-L").arg(home.join("lib"));
        stdout_of(
            compile.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(home.join("lib")).current_dir(&folder),
        );
        Some(Self(folder))
    }

    /// On host memory if `hardware` is `None`.
    fn command(&self, case: &str, hardware: Option<Hardware>) -> Option<Command> {
        let mut command = Command::new(self.0.path().join("semantics"));
        command.arg(case).env("ALLFOLD_DEVICE", if hardware.is_some() { "gpu" } else { "cpu" });
        command.envs(hardware.map_or(Some(Vec::new()), Hardware::variables)?);
        Some(command)
    }
}

fn home() -> Option<PathBuf> {
    Some(prefix()?.join("lib/allfold"))
}

fn passes(case: &str, hardware: Option<Hardware>) {
    if let Some(program) = Program::build() {
        program.command(case, hardware).as_mut().map(stdout_of);
    }
}

macro_rules! cases {
    ($($case:ident)*) => {
        mod host { $(#[test] fn $case() { super::passes(stringify!($case), None) })* }
        mod simulated { $(#[test] fn $case() { super::passes(stringify!($case), Some(super::Hardware::Simulated)) })* }
        mod real { $(#[test] fn $case() { super::passes(stringify!($case), Some(super::Hardware::Real)) })* }
    };
}

cases! {
    collectives groups bad_arguments split_and_shrink non_blocking one_thread_drives_all
    death disagreement abort_from_a_watchdog abort_a_shrink abort_at_exit groups_at_exit device_memory
}

#[test]
fn an_abort_at_exit_spares_ranks_that_go_through_host_memory() {
    let Some(program) = Program::build() else { return };
    let command = program.command("abort_at_exit", Some(Hardware::Simulated));
    command.map(|mut command| stdout_of(command.env("NCCL_P2P_DISABLE", "1")));
}

#[test]
fn nccl_debug_says_that_this_is_allfold() {
    let Some(program) = Program::build() else { return };
    let mut command = program.command("device_memory", None).unwrap();
    assert_eq!(stdout_of(command.env_remove("NCCL_DEBUG")), "");
    let said = stdout_of(command.env("NCCL_DEBUG", "INFO"));
    assert!(said.contains("This is allfold") && said.contains("rank 0 of 1 on host memory"), "{said}");
}

#[test]
fn it_exports_nccl_s_names_and_nothing_else() {
    let Some(home) = home().filter(|_| have(&["nm"])) else { return };
    let table =
        stdout_of(Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(home.join("lib/libnccl.so.2")));
    let (plain, others): (BTreeSet<_>, BTreeSet<_>) =
        table.lines().partition(|name| name.starts_with("nccl"));
    assert!(
        others.iter().map(|name| name.strip_prefix('p')).eq(plain.iter().copied().map(Some)),
        "{others:?}"
    );
    // As many as NCCL 2.32.3 has.
    assert_eq!(plain.len(), 97);
    let header = std::fs::read_to_string(home.join("include/nccl.h")).unwrap();
    let declared = header.split("ALLFOLD_FUNCTION(nccl").skip(1).map(|rest| rest.split(',').next().unwrap());
    declared.for_each(|name| assert!(plain.contains(&*format!("nccl{name}")), "{name}"));
}

#[test]
fn the_header_compiles_with_and_without_cuda_s() {
    let (Some(home), Some(cuda)) = (home(), toolchain("cuda")) else { return };
    for (compiler, language, standard) in [("cc", "c", "-std=c99"), ("c++", "c++", "-std=c++17")] {
        let mut compile = Command::new(compiler);
        compile
            .args(["-fsyntax-only", "-Wall", "-Werror", standard, "-x", language])
            .arg(home.join("include/nccl.h"));
        stdout_of(&mut compile);
        stdout_of(compile.arg("-isystem").arg(cuda.join("include")));
    }
}
