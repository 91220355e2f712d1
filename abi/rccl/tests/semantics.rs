//! libnccl's `semantics.c`, linked to the installed `librccl` and run on HIP.

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use allfold_testkit::gpu::{Hardware, has_amd_gpu};
use allfold_testkit::jobs::Outputs;
use allfold_testkit::{prefix, stdout_of, workspace};

fn program(hardware: Hardware) -> Option<PathBuf> {
    static BUILT: [OnceLock<()>; 2] = [const { OnceLock::new() }; 2];
    let is_real = hardware == Hardware::Real;
    let runtime = if is_real { "libamdhip64.so" } else { "libamdhip64.so.7" };
    let (home, program) =
        (prefix()?.join("lib/allfold"), prefix()?.with_extension(format!("rccl-{hardware:?}")));
    BUILT[usize::from(is_real)].get_or_init(|| {
        let mut compile = Command::new("cc");
        compile.args(["-std=gnu11", "-Wall", "-Werror", "-include", "abi/rccl/tests/hip_driver.h"]);
        compile.arg(format!("-DDRIVER_LIBRARY=\"{runtime}\"")).arg("abi/nccl/tests/semantics.c");
        compile.arg("-o").arg(&program).args(["-pthread", "-lrccl", "-ldl"]);
        compile.arg("-I").arg(home.join("include")).arg("-L").arg(home.join("lib"));
        compile.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(home.join("lib"));
        stdout_of(compile.current_dir(workspace()));
    });
    Some(program)
}

/// Runs `case`, which must end with `status` and print `words` to stderr.
fn check(case: &str, hardware: Hardware, variables: &[(&str, &str)], status: i32, words: &str) {
    if hardware == Hardware::Real && !has_amd_gpu() {
        return;
    }
    let (Some(program), Some(base)) = (program(hardware), hardware.variables()) else { return };
    let mut command = Command::new(program);
    command.arg(case).envs(base).env("ALLFOLD_DEVICE", "gpu").envs(variables.iter().copied());
    let ending = Outputs::of(&mut command);
    assert!(ending.status == Some(status) && ending.stderr.contains(words), "{ending:?}");
}

macro_rules! cases {
    ($cases:tt) => {
        cases!(simulated SimulatedHip $cases);
        cases!(real Real $cases);
    };
    ($module:ident $hardware:ident { pass: $($case:ident)*; ended: $($ended:ident $reason:literal)*; }) => {
        mod $module {
            use super::*;
            $(#[test] fn $case() { check(stringify!($case), Hardware::$hardware, &[], 0, "") })*
            $(#[test] fn $ended() { check(stringify!($ended), Hardware::$hardware, &[], 1, $reason) })*
        }
    };
}

cases!({
    pass: collectives groups bad_arguments split_and_shrink non_blocking one_thread_drives_all death disagreement
        abort_from_a_watchdog abort_a_shrink abort_at_exit groups_at_exit device_memory suspend_and_resume
        properties abort_with_a_window window_in_a_capture exit_aware exit_after_aborting exit_after_shrinking
        exit_with_no_failed_call failed_group exit_after_revoking revoke_and_split shrink_and_grow abort_a_grow;
    ended: exit_unaware "exits with status 1" exit_unaware_after_destroying "exits with status 1"
        replay_unaware "still replays graphs";
});

#[test]
fn each_rank_has_a_gpu_of_its_own() {
    check("collectives", Hardware::SimulatedHip, &[("SIMULATED_GPUS", "3")], 0, "");
}

#[test]
fn buffers_are_not_taken_for_host_memory_beside_a_hip_runtime() {
    let variables = [("ALLFOLD_DEVICE", ""), ("SIMULATED_GPUS", "0")];
    check("runtime_without_a_gpu", Hardware::SimulatedHip, &variables, 0, "");
}
