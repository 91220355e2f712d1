//! Linpack under Slurm, on nodes of this machine.

use allfold_testkit::have;
use allfold_testkit::jobs::slurm;

use crate::hpl::one_run;
use crate::{Folder, Ran};

/// Runs `commands` as a batch job on a cluster of three nodes.
fn batch(folder: &Folder, allocation: &str, commands: &str) -> Option<Ran> {
    folder.write(
        "job",
        &format!("#!/bin/sh -e\n#SBATCH {allocation} -o job.out -e job.err\n{commands}\ntouch done"),
    );
    // `sbatch --wait` looks only every few seconds.
    let script = "sbatch job > /dev/null; while [[ $(squeue --noheader) ]]; do sleep 0.2; done
                  cat job.out; cat job.err >&2; rm done";
    let mut cluster = slurm(3, script).filter(|_| have(&["mpirun"]))?;
    Some(Ran::of(cluster.current_dir(&folder.0).env_remove("OMP_NUM_THREADS")).ending(0))
}

#[test]
fn xhpl_runs_from_a_batch_script() {
    let commands = "srun --mpi=pmix ./xhpl\n\
                    mpirun --map-by ppr:1:node -np 2 --oversubscribe --mca orte_keep_fqdn_hostnames 1 ./xhpl";
    for allocation in ["-N 2 --ntasks=2", "-N 3 --ntasks=2"] {
        let Some(ran) = batch(&Folder::new().with_dat(&one_run(6, "600", "16")), allocation, commands) else {
            return;
        };
        let counts = ["...... PASSED", "2 ranks on 2 nodes"].map(|words| ran.stdout.matches(words).count());
        assert_eq!(counts, [2, 2], "{ran:?}");
    }
}

#[test]
fn each_node_is_ranked_and_slow_ones_fail() {
    let commands = "srun --mpi=pmix ./allfold hpl --each-node --n 500 --json\n\
                    if srun --mpi=pmix ./allfold hpl --each-node --n 100 --min-gflops 1e9 >&2; then exit 1; fi";
    let Some(ran) = batch(&Folder::new(), "-N 3 --ntasks-per-node=2", commands) else { return };
    let report = ran.saying("SLOW").saying("node3.cluster.test reached").json();
    let rates: Vec<f64> =
        report["nodes"].as_array().unwrap().iter().map(|node| node["gflops"].as_f64().unwrap()).collect();
    assert!(report["passed"] == true && rates.len() == 3 && rates.is_sorted_by(|a, b| a >= b), "{report}");
}

#[test]
fn the_flag_that_fills_the_cores_is_named() {
    let commands = "srun --mpi=pmix taskset -c $(taskset -pc $$ | grep -oE '[0-9]+$') ./allfold hpl --n 100";
    let Some(ran) = batch(&Folder::new(), "-N 1", commands) else { return };
    assert_eq!(
        ran.stderr.contains("give srun `--cpus-per-task="),
        allfold_sys::machine_cores() > 1,
        "{ran:?}"
    );
}
