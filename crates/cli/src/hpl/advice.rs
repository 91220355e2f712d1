//! Advice before the first run: unused cores, and lines of HPL.dat that have no effect.

use allfold_bootstrap::Launcher;
use allfold_hpl::{Benchmark, Input, Runner};

use crate::output::note_on_stderr;

/// `file` is the input, if it came from one.
pub(super) fn advise(runner: &Runner, file: Option<&Input>) {
    on_cores(runner);
    if let Some(input) = file.filter(|input| input.benchmark == Benchmark::Hpl) {
        on_lines(runner, &input.grids);
    }
}

/// Names the lines that have no effect on these grids with this back end.
fn on_lines(runner: &Runner, grids: &[[usize; 2]]) {
    if runner.on_gpu {
        note_on_stderr("where GPUs factor the panels, PFACT, RFACT, NBMIN and NDIV have no effect");
    }
    if grids.iter().all(|&[_, q]| q == 1) {
        let looks_ahead = runner.on_gpu && grids.iter().any(|&[p, _]| p > 1);
        let lines = if looks_ahead { "BCAST has" } else { "BCAST and DEPTH have" };
        note_on_stderr(format_args!("with Q = 1 no panel is broadcast: {lines} no effect"));
    }
}

/// If the ranks use half of a node's cores or fewer, names the launcher flag that gives them all.
fn on_cores(runner: &Runner) {
    let (cores, &Runner { node_threads, node_ranks, .. }) = (allfold_sys::machine_cores(), runner);
    let (each, is_set) = (cores / node_ranks, |name| allfold_core::env::is_set(name));
    if runner.on_gpu || 2 * node_threads > cores {
        return;
    }
    let advice = if is_set("OMP_NUM_THREADS") {
        format!("unset OMP_NUM_THREADS, or set it to {each}")
    } else if matches!(Launcher::detect(), Ok(Launcher::None | Launcher::Local)) {
        return;
    } else if is_set("OMPI_COMM_WORLD_SIZE") {
        "give mpirun `--bind-to none`".into()
    } else if is_set("HYDI_CONTROL_FD") || !is_set("SLURM_STEP_ID") {
        "give mpiexec `-bind-to none`".into()
    } else {
        format!("give srun `--cpus-per-task={each}`")
    };
    let host = allfold_sys::hostname();
    note_on_stderr(format_args!("only {node_threads} of the {cores} cores of {host} are in use: {advice}"));
}
