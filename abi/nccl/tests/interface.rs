//! The installed library, as C programs see it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use allfold_testkit::gpu::{Hardware, toolchain};
use allfold_testkit::jobs::Outputs;
use allfold_testkit::{have, layouts, prefix, skip, stdout_of, tools};

/// `semantics.c`, built in a folder that goes when it is dropped.
struct Program(tempfile::TempDir);

impl Program {
    fn build() -> Option<Self> {
        let (home, folder) = (home()?, tempfile::tempdir().unwrap());
        for (name, text) in [
            ("semantics.c", include_str!("semantics.c")),
            ("failed_calls.h", include_str!("failed_calls.h")),
            ("one_sided.h", include_str!("one_sided.h")),
            ("properties.h", include_str!("properties.h")),
            ("recovery.h", include_str!("recovery.h")),
            ("windows.h", include_str!("windows.h")),
        ] {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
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

fn outputs(case: &str, hardware: Hardware, variables: &[(&str, &str)]) -> Option<Outputs> {
    let program = Program::build()?;
    Some(Outputs::of(program.command(case, Some(hardware))?.envs(variables.iter().copied())))
}

/// Rank 0 of `case` is told at once that its call has failed, and is then ended for `reason`.
fn is_ended(case: &str, hardware: Hardware, reason: &str) {
    std::thread::scope(|scope| {
        for disable in ["0", "1"] {
            let run = move || {
                let Some(ending) = outputs(case, hardware, &[("NCCL_P2P_DISABLE", disable)]) else { return };
                let lines: Vec<&str> = ending.stderr.lines().filter(|line| line.contains("rank 1")).collect();
                let says_why = matches!(lines[..], [first, last] if first.contains("has failed") && last.contains(reason));
                assert!(
                    ending.status == Some(1) && says_why && ending.stdout.contains("buffer"),
                    "{ending:?}"
                );
            };
            let name = std::thread::current().name().unwrap().to_owned();
            std::thread::Builder::new().name(name).spawn_scoped(scope, run).unwrap();
        }
    });
}

macro_rules! cases {
    (anywhere: $($case:ident)*; on_gpus: $($gpu_case:ident)*; ended: $($ended:ident $reason:literal)*;) => {
        mod host { $(#[test] fn $case() { super::passes(stringify!($case), None) })* }
        cases!(simulated Simulated: $($case)* $($gpu_case)*; $($ended $reason)*);
        cases!(real Real: $($case)* $($gpu_case)*; $($ended $reason)*);
    };
    ($module:ident $hardware:ident: $($case:ident)*; $($ended:ident $reason:literal)*) => {
        mod $module {
            use super::*;
            $(#[test] fn $case() { passes(stringify!($case), Some(Hardware::$hardware)) })*
            $(#[test] fn $ended() { is_ended(stringify!($ended), Hardware::$hardware, $reason) })*
        }
    };
}

#[test]
fn ranks_that_each_broadcast_as_root_are_told_when_they_destroy() {
    passes("every_rank_is_root", None);
    passes_with(
        "every_gpu_is_root",
        Hardware::Simulated,
        &[("ALLFOLD_TRANSPORT", "ucx"), ("ALLFOLD_NETWORK", "tcp")],
    );
}

#[test]
fn freed_communicators_leave_stale_handles_and_no_memory() {
    passes("many_communicators", None);
}

cases! {
    anywhere: collectives groups bad_arguments split_and_shrink non_blocking one_thread_drives_all
        death disagreement abort_from_a_watchdog abort_a_shrink abort_at_exit groups_at_exit device_memory
        suspend_and_resume properties one_rank_refuses_a_setting revoke_and_split shrink_and_grow abort_a_grow;
    on_gpus: abort_with_a_window window_in_a_capture window_pointers puts_and_signals one_sided_errors long_puts
                exit_aware exit_after_aborting exit_after_shrinking exit_after_revoking replay_aware failed_group;
    ended: exit_unaware "exits with status 1" exit_unaware_after_destroying "exits with status 1"
        replay_unaware "still replays graphs";
}

#[test]
fn a_death_after_the_last_call_is_no_failure() {
    let Some(ending) = outputs("exit_with_no_failed_call", Hardware::Simulated, &[]) else { return };
    assert!(ending.status == Some(0) && ending.stderr.is_empty(), "{ending:?}");
}

#[test]
fn buffers_are_not_taken_for_host_memory_beside_a_gpu_runtime() {
    let variables = [("ALLFOLD_DEVICE", ""), ("SIMULATED_GPUS", "0")];
    let Some(ending) = outputs("runtime_without_a_gpu", Hardware::Simulated, &variables) else { return };
    assert_eq!(ending.status, Some(0), "{ending:?}");
}

#[test]
fn properties_and_windows_hold_on_several_gpus() {
    for case in ["properties", "window_pointers"] {
        let Some(ending) = outputs(case, Hardware::Simulated, &[("SIMULATED_GPUS", "3")]) else { return };
        assert_eq!(ending.status, Some(0), "{ending:?}");
    }
}

fn passes_with(case: &str, hardware: Hardware, variables: &[(&str, &str)]) {
    if let Some(ending) = outputs(case, hardware, variables) {
        assert_eq!(ending.status, Some(0), "{case} with {variables:?}: {ending:?}");
    }
}

const NO_PEER_ACCESS: (&str, &str) = ("NCCL_P2P_DISABLE", "1");
const IN_TURNS: (&str, &str) = ("SIMULATED_MPS", "0");

#[test]
fn signals_work_where_ranks_take_turns_and_are_refused_without_a_gpu() {
    passes_with("puts_and_signals", Hardware::Simulated, &[IN_TURNS]);
    passes_with("puts_and_signals", Hardware::Simulated, &[("SIMULATED_GPUS", "3")]);
    passes_with("one_sided_without_a_gpu", Hardware::Simulated, &[("ALLFOLD_DEVICE", "cpu")]);
}

#[test]
fn signals_work_without_peer_access() {
    for case in ["puts_and_signals", "long_puts", "one_sided_errors"] {
        passes_with(case, Hardware::Simulated, &[NO_PEER_ACCESS]);
        passes_with(case, Hardware::Simulated, &[NO_PEER_ACCESS, IN_TURNS]);
    }
}

fn signals_work_between_nodes(hardware: Hardware) {
    if layouts::available() {
        for case in ["puts_and_signals", "long_puts", "one_sided_errors", "pointers_on_two_nodes"] {
            passes_with(case, hardware, &[("TWO_NODES", "1"), layouts::LOOPBACK]);
        }
    }
}

#[test]
fn signals_work_between_simulated_nodes() {
    signals_work_between_nodes(Hardware::Simulated);
}

#[test]
fn signals_work_between_real_nodes() {
    signals_work_between_nodes(Hardware::Real);
}

fn the_short_collectives_of_a_group_share_launches(hardware: Hardware) {
    // With the one block that a simulated rank gets by default, these calls would be too long for LL.
    passes_with("grouped_collectives", hardware, &[("NCCL_MAX_CTAS", "3")]);
}

#[test]
fn simulated_groups_share_launches() {
    the_short_collectives_of_a_group_share_launches(Hardware::Simulated);
}

#[test]
fn real_groups_share_launches() {
    the_short_collectives_of_a_group_share_launches(Hardware::Real);
}

#[test]
fn a_send_arrives_though_its_rank_exits_without_destroying() {
    passes_with("exit_after_a_send", Hardware::Simulated, &[NO_PEER_ACCESS]);
}

#[test]
fn peer_access_follows_the_links_and_nccl_p2p_level() {
    const WARNING: &str = "allow-task-sharing";
    for (links, level, route, warns) in [
        ("all", "NVL", "peer memory", false),
        ("all", "LOC", "pinned host memory", false),
        ("pcie", "", "pinned host memory", false),
        ("pcie", "SYS", "peer memory", false),
        ("none", "", "pinned host memory", true),
    ] {
        let variables = [
            ("SIMULATED_GPUS", "3"),
            ("SIMULATED_LINKS", links),
            ("NCCL_P2P_LEVEL", level),
            ("NCCL_DEBUG", "INFO"),
        ];
        let Some(ending) = outputs("collectives", Hardware::Simulated, &variables) else { return };
        let ranks_on_route = ending.stdout.matches(&format!("through {route}")).count();
        let found = (ending.status, ranks_on_route, ending.stderr.contains(WARNING));
        assert_eq!(found, (Some(0), 3, warns), "{variables:?}: {ending:?}");
    }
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

/// The names that the library exports, one on each line.
fn exported_names(home: &Path) -> String {
    stdout_of(Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(home.join("lib/libnccl.so.2")))
}

#[test]
fn it_has_every_name_that_pytorch_imports() {
    let Some(home) = home().filter(|_| have(&["nm"])) else { return };
    let Ok(imports) = std::fs::read_to_string(tools().join("pytorch-nccl-imports")) else {
        return skip("PyTorch's imports are not listed: run `cargo xtask setup`");
    };
    let (imports, exports): (BTreeSet<_>, _) = (imports.lines().collect(), exported_names(&home));
    assert!(imports.contains("ncclAllReduce"), "the list is not of a PyTorch with NCCL: {imports:?}");
    let missing = &imports - &exports.lines().collect();
    assert!(missing.is_empty(), "PyTorch imports {missing:?}");
}

#[test]
fn it_exports_nccl_s_names_and_nothing_else() {
    let Some(home) = home().filter(|_| have(&["nm"])) else { return };
    let table = exported_names(&home);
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
