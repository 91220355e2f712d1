//! Installs the wheel into a new environment outside the checkout, and runs `python/tests` there.

use std::path::{Path, PathBuf};
use std::process::Command;

use allfold_testkit::gpu::Hardware;
use allfold_testkit::{have, package, skip, stdout_of, tools, workspace};
use tempfile::TempDir;

/// A virtual environment that has only the wheel.
struct Environment(TempDir);

impl Environment {
    fn new() -> Option<Self> {
        let (wheel, folder) = (package(".whl")?, TempDir::new().unwrap());
        let python = tools().join("python/bin/python");
        stdout_of(Command::new(&python).args(["-m", "venv", "--without-pip"]).arg(folder.path()));
        let mut pip = Command::new(&python);
        pip.args(["-m", "pip", "--python"]).arg(folder.path().join("bin/python"));
        stdout_of(pip.args(["install", "--quiet", "--no-index"]).arg(wheel));
        Some(Self(folder))
    }

    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.0.path().join("bin").join(name));
        command.current_dir(&self.0).env("ALLFOLD_DEVICE", "cpu");
        command
    }

    /// Runs pytest with the packages in `folders`, of which the earlier take precedence.
    fn pytest(&self, folders: &[PathBuf], variables: &[(&str, &Path)], arguments: &[&str]) {
        let mut pytest = self.command("python");
        pytest.args(["-m", "pytest", "--quiet", "--no-header", "-p", "no:cacheprovider"]).args(arguments);
        pytest.arg(workspace().join("python/tests")).envs(variables.iter().copied());
        // Without cached bytecode, each process takes ten seconds to import PyTorch.
        pytest.env_remove("PYTHONDONTWRITEBYTECODE");
        pytest.env("PYTHONPYCACHEPREFIX", concat!(env!("CARGO_TARGET_TMPDIR"), "/pycache"));
        let said = stdout_of(pytest.env("PYTHONPATH", std::env::join_paths(folders).unwrap()));
        assert!(said.contains(" passed") && !said.contains(" skipped"), "{said}");
    }
}

/// The folder with the `current` or the `oldest` PyTorch. The first also has NumPy, mpi4py, pytest and mypy.
fn packages(name: &str) -> Option<PathBuf> {
    let folder = Some(tools().join("pytorch").join(name)).filter(|folder| folder.is_dir());
    if folder.is_none() {
        skip("PyTorch is not installed: run `cargo xtask setup`");
    }
    folder
}

#[test]
fn the_wheel_works_without_any_other_package() {
    let Some(environment) = Environment::new() else { return };
    let wheel = package(".whl").unwrap();
    assert!(wheel.to_string_lossy().contains("-abi3-manylinux_2_28_"), "{}", wheel.display());
    assert!(stdout_of(environment.command("allfold").arg("check")).contains("checks passed"));

    let script =
        "import allfold; allfold.Communicator.world().all_reduce(data := bytearray([2])); print(*data)";
    let mut run = environment.command("allfold");
    assert_eq!(stdout_of(run.args(["run", "-n", "2", "bin/python", "-c", script])), "4\n4\n");
}

/// A release build would take most of CI's time, so this `cargo` gives the wheel that the tests have.
#[test]
fn pip_asks_xtask_for_the_wheel_of_a_checkout() {
    let Some(wheel) = package(".whl") else { return };
    let folder = TempDir::new().unwrap();
    let script = r#"printf '#!/bin/sh\n"$XTASK" "$2" "$3" "$4" --help > /dev/null && cp "$WHEEL" "$4"' > cargo
        chmod +x cargo; PATH=$PWD:$PATH
        "$0" -m pip install --quiet --no-index --no-build-isolation --target installed "$1"
        installed/bin/allfold exec sh -c 'echo $LD_PRELOAD'"#;
    let mut bash = Command::new("bash");
    bash.args(["-ec", script]).arg(tools().join("python/bin/python")).arg(workspace()).current_dir(&folder);
    let said = stdout_of(bash.env("XTASK", env!("CARGO_BIN_EXE_xtask")).env("WHEEL", wheel));
    assert!(said.contains("/installed/opt/allfold/lib/allfold/lib/libpxgemm.so.1"), "{said}");
}

#[test]
fn the_package_s_tests_pass() {
    let (Some(current), Some(simulator)) = (packages("current"), Hardware::Simulated.variables()) else {
        return;
    };
    let Some(environment) = Environment::new().filter(|_| have(&["mpirun.openmpi", "cc"])) else { return };
    let (_, folder) = simulator.iter().find(|(name, _)| *name == "LD_LIBRARY_PATH").unwrap();
    environment.pytest(&[current], &[("ALLFOLD_TEST_SIMULATOR", Path::new(folder))], &[]);
}

#[test]
fn the_back_end_works_on_the_oldest_pytorch() {
    let Some(folders) = packages("oldest").zip(packages("current")) else { return };
    let Some(environment) = Environment::new() else { return };
    environment.pytest(&<[PathBuf; 2]>::from(folders), &[], &["-k", "test_torch"]);
}
