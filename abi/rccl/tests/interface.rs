//! The installed library, as programs for AMD see it. `semantics.rs` tests what it shares with `libnccl`.

use std::path::Path;
use std::process::Command;

use allfold_testkit::gpu::toolchain;
use allfold_testkit::{prefix, stdout_of};

/// Builds `additions.c` with `compile`, and gives the command that runs it.
fn built(compile: &mut Command, prefix: &Path, folder: &Path) -> Command {
    let (home, program) = (prefix.join("lib/allfold"), folder.join("additions"));
    compile.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/additions.c")).arg("-o").arg(&program);
    compile.args(["-Wall", "-Werror", "-pthread", "-lrccl", "-I"]).arg(home.join("include"));
    stdout_of(
        compile
            .arg("-L")
            .arg(home.join("lib"))
            .args(["-Xlinker", "-rpath", "-Xlinker"])
            .arg(home.join("lib")),
    );
    Command::new(program)
}

#[test]
fn the_additions_work_from_c_without_hip() {
    let (Some(prefix), folder) = (prefix(), tempfile::tempdir().unwrap()) else { return };
    let mut program = built(&mut Command::new("cc"), &prefix, folder.path());
    assert_eq!(stdout_of(program.env("ALLFOLD_DEVICE", "cpu")), "rcclSuccess\n");
}

/// PyTorch's older wheels have the older kind of string, and so need another name of `ncclCommDump`.
#[test]
fn the_additions_work_with_libstdcxx_s_old_strings() {
    let (Some(prefix), folder) = (prefix(), tempfile::tempdir().unwrap()) else { return };
    let mut compile = Command::new("c++");
    let mut program =
        built(compile.args(["-x", "c++", "-D_GLIBCXX_USE_CXX11_ABI=0"]), &prefix, folder.path());
    assert_eq!(stdout_of(program.env("ALLFOLD_DEVICE", "cpu")), "rcclSuccess\n");
}

#[test]
fn they_build_with_hip_s_headers_and_a_runtime_with_no_gpu_is_explained() {
    let (Some(prefix), Some(hip), folder) = (prefix(), toolchain("hip"), tempfile::tempdir().unwrap()) else {
        return;
    };
    let mut compile = Command::new("c++");
    compile.args(["-x", "c++", "-D__HIP_PLATFORM_AMD__", "-isystem"]).arg(hip.join("include"));
    let mut program = built(&mut compile, &prefix, folder.path());
    program.env("ROCM_PATH", &hip).env("HIP_VISIBLE_DEVICES", "-1");
    // This runtime needs a newer C++ library than the system's.
    program.env("LD_PRELOAD", hip.join("lib/libstdc++.so.6"));
    assert_eq!(stdout_of(program.env("ALLFOLD_DEVICE", "auto")), "rcclSuccess\n");
    let refusal = String::from_utf8(program.env("ALLFOLD_DEVICE", "gpu").output().unwrap().stderr).unwrap();
    assert!(refusal.contains("HIP finds no usable GPU"), "{refusal}");
}
