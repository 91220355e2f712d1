//! The examples, unchanged: alone, under `allfold run` and under srun.

use std::path::PathBuf;
use std::process::Command;

use allfold_testkit::gpu::Hardware;
use allfold_testkit::jobs::{Outputs, slurm};
use allfold_testkit::{prefix, stdout_of};

/// Cargo builds the examples beside the tests.
fn example(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples").join(name)
}

#[test]
fn results_do_not_depend_on_how_the_ranks_were_started() {
    let Some(prefix) = prefix() else { return };
    for (name, words) in [
        ("conjugate_gradient", "the solution peaks at 0.0736"),
        ("halo_exchange", "the heat sums to 1.000000, and peaks at 0.025225"),
        ("histogram", "of 20000 numbers take"),
        ("least_squares", "2.000 of wave 3 and -0.500 of wave 40"),
    ] {
        let answer = |command: &mut Command| {
            stdout_of(command.arg(example(name))).rsplit(": ").next().unwrap().to_owned()
        };
        let alone = answer(&mut Command::new("env"));
        assert!(alone.contains(words), "{alone}");
        assert_eq!(answer(Command::new(prefix.join("bin/allfold")).args(["run", "-n", "3"])), alone);
        if let Some(mut cluster) = slurm(2, r#"srun --mpi=pmix -N 2 -n 4 "$1""#) {
            assert_eq!(answer(&mut cluster), alone);
        }
    }
    assert!(!stdout_of(&mut Command::new(example("threads"))).is_empty());
}

#[test]
fn jacobi_matches_one_rank_on_a_simulated_gpu() {
    let (Some(prefix), Some(variables)) = (prefix(), Hardware::Simulated.variables()) else { return };
    // In the last, the middle rank has a single row, which both of its neighbours need.
    for (transport, width, size) in
        [("auto", "50", "51 x 50"), ("ucx", "50", "51 x 50"), ("auto", "3", "3 x 3")]
    {
        let mut command = Command::new(prefix.join("bin/allfold"));
        command.args(["run", "-n", "3"]).arg(example("jacobi")).args([width, "9", "2", "32"]);
        let said = stdout_of(command.envs(variables.clone()).env("ALLFOLD_TRANSPORT", transport));
        assert!(said.starts_with(&format!("{size} on 3 ranks matches one rank")), "{said}");
    }
}

/// Checks the first and last words of an example that loses rank 1 of 4, on one node and on two.
fn assert_recovers(name: &str, first: &str, last: &str) {
    let Some(prefix) = prefix() else { return };
    let mut local = Command::new(prefix.join("bin/allfold"));
    local.args(["run", "--keep-going", "-n", "4"]);
    for mut launcher in [local].into_iter().chain(slurm(2, r#"srun --mpi=pmi2 -N 2 -n 4 "$1""#)) {
        let ended = Outputs::of(launcher.arg(example(name)));
        assert!(ended.stdout.starts_with(first) && ended.stdout.ends_with(last), "{ended:?}");
    }
}

#[test]
fn survivors_shrink_and_go_on() {
    assert_recovers("survive", "going on because rank 1 on ", "3 ranks finished\n");
}

#[test]
fn survivors_grow_back_with_a_replacement() {
    assert_recovers("replace", "starting a replacement because rank 1 on ", "4 ranks finished\n");
}
