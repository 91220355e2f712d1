//! For tests that run several processes: a Slurm cluster, and copies of the running test.

use std::path::PathBuf;
use std::process::Command;

use crate::{have, have_libfabric, have_ucx, skip, stdout_of, tools, workspace};

const ROLE: &str = "ALLFOLD_TEST_ROLE";

/// How a command ended.
#[derive(Debug)]
#[allow(missing_docs, reason = "they are named for what they are")]
pub struct Outputs {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outputs {
    /// Runs `command`.
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { status: output.status.code(), stdout, stderr }
    }
}

/// Whether the tests may make namespaces and change users. Records a skip if not.
pub fn am_root() -> bool {
    let root =
        std::os::unix::fs::MetadataExt::uid(&std::fs::metadata("/proc/self").expect("/proc is mounted")) == 0;
    if !root {
        skip("needs root, to make namespaces");
    }
    root
}

/// Runs a shell `script` on the login node of a new cluster, for at most ten minutes. Further
/// arguments are the script's. Records a skip if there can be no cluster.
pub fn slurm(nodes: usize, script: &str) -> Option<Command> {
    (am_root() && have(&["slurmd", "munged", "ip"]) && have_ucx()).then(|| {
        let mut command = Command::new(workspace().join("tools/with-slurm"));
        command.args([
            &nodes.to_string(),
            "--",
            "timeout",
            "600",
            "bash",
            "-euo",
            "pipefail",
            "-c",
            script,
            "script",
        ]);
        command.envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("ALLFOLD_DEVICE", "cpu"),
        ]);
        command
    })
}

/// Runs a command in an emulated machine that has a Soft-RoCE adapter and a copy of `program`. The command's
/// words are further arguments, and all of its output goes to stdout. Records a skip if there is no emulator.
pub fn soft_roce(program: impl AsRef<std::ffi::OsStr>) -> Option<Command> {
    (have(&["qemu-system-x86_64", "busybox", "ibv_devinfo"]) && have_ucx() && have_libfabric()).then(|| {
        let mut command = Command::new(workspace().join("tools/with-soft-roce"));
        command.arg(program).arg("--");
        command
    })
}

/// The folder with a current UCX and PMIx. Records a skip if there is none.
pub fn current_libraries() -> Option<PathBuf> {
    let folder = Some(tools().join("current/lib")).filter(|folder| folder.join("libucp.so.0").exists());
    if folder.is_none() {
        skip("a current UCX is not installed: run `cargo xtask setup`");
    }
    folder
}

/// What this process is to do, if it is a copy that a test has started.
pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// A command that runs the current test alone, in a process of its own.
pub fn this_test() -> Command {
    let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
    let mut command = Command::new(std::env::current_exe().expect("the test has a path"));
    command.args(["--exact", &test, "--nocapture", "--quiet"]);
    command
}

/// Makes `launcher` run the current test again, with `role`: the test's command line goes on its end.
pub fn again(mut launcher: Command, role: &str) -> Command {
    let test = this_test();
    launcher.arg(test.get_program()).args(test.get_args()).env(ROLE, role);
    launcher
}

/// Runs the current test's `body` in a process of its own for each transport, with `variables` set.
/// It is told whether it runs over a network.
pub fn on_each_transport(variables: &[(&str, &str)], body: impl FnOnce(bool)) {
    if let Some(transport) = role() {
        return body(transport != "shm");
    }
    std::thread::scope(|scope| {
        let libraries = have_ucx().then_some("ucx").into_iter().chain(have_libfabric().then_some("ofi"));
        for transport in ["shm", "tcp"].into_iter().chain(libraries) {
            let mut copy = copy(transport);
            if transport != "shm" {
                copy.envs([("ALLFOLD_TRANSPORT", "ucx"), ("ALLFOLD_NETWORK", transport)]);
            }
            copy.envs(variables.iter().copied());
            scope.spawn(move || print!("{}", stdout_of(&mut copy)));
        }
    });
}

/// A command that runs the current test again, with `role`.
pub fn copy(role: &str) -> Command {
    again(Command::new("env"), role)
}
