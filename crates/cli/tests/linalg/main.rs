//! The commands in shell scripts, as their users run them: above all `hpl`, `xhpl`, `hpl-mxp`, `gemm` and `plan`.

mod cluster;
mod gemm;
mod hpl;
mod memory;
mod mxp;
mod output;
mod wrappers;

use std::process::Command;

use allfold_testkit::gpu::Hardware;
use allfold_testkit::jobs::Outputs;
use serde_json::Value;

/// A working directory that has `allfold` and `xhpl`.
struct Folder(tempfile::TempDir);

/// How a script ended.
#[derive(Debug)]
struct Ran {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Folder {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for name in ["allfold", "xhpl"] {
            std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_allfold"), folder.path().join(name)).unwrap();
        }
        Self(folder)
    }

    /// Writes an HPL.dat that has a label after each of its values.
    fn with_dat(self, values: &str) -> Self {
        let lines = values.split(',').map(|line| format!("{:<12} label\n", line.trim()));
        self.write("HPL.dat", &format!("An input\nfor a test\n{}", lines.collect::<String>()));
        self
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn command(&self, script: &str) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--kill-after=5", "240", "sh", "-c", script]).current_dir(&self.0);
        command.env("ALLFOLD_DEVICE", "cpu").env_remove("OMP_NUM_THREADS");
        command
    }

    fn run(&self, script: &str) -> Ran {
        Ran::of(&mut self.command(script))
    }

    /// `None` if there is no such GPU.
    fn run_on(&self, hardware: Hardware, script: &str) -> Option<Ran> {
        Some(Ran::of(self.command(script).env("ALLFOLD_DEVICE", "gpu").envs(hardware.variables()?)))
    }
}

impl Ran {
    fn of(command: &mut Command) -> Self {
        let Outputs { status, stdout, stderr } = Outputs::of(command);
        Self { status: status.expect("a shell ends with a status"), stdout, stderr }
    }

    #[track_caller]
    fn ending(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    fn saying(self, words: &str) -> Self {
        assert!(self.stderr.contains(words), "no {words:?} in {}", self.stderr);
        self
    }

    #[track_caller]
    fn json(self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|cause| panic!("{cause}: {self:?}"))
    }
}

/// Starts four ranks under `allfold run`, kills rank 2 once it has computed for a while, and checks what
/// the others say.
fn a_death_is_named(arguments: &str) {
    let folder = Folder::new();
    folder.write("rank", &format!("[ $ALLFOLD_RANK != 2 ] || ulimit -t 2\nexec ./allfold {arguments}"));
    let ran = folder.run("./allfold run --keep-going -n 4 sh rank");
    assert!(ran.status != 0 && ran.status != 124, "{ran:?}");
    let named = ran.stderr.lines().filter(|line| line.contains("rank 2 ") && line.ends_with(" died"));
    assert_eq!(named.count(), 3, "{}", ran.stderr);
}

#[test]
fn a_death_in_a_product_is_named() {
    a_death_is_named("gemm --m 1500 --n 1500 --k 1500 --nb 64 --repeat 100000");
}

#[test]
fn a_death_in_linpack_is_named() {
    a_death_is_named("hpl --n 9000 --nb 4 --grid 2x2");
}
