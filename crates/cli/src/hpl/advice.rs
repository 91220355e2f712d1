//! What the user should know before the first run: unused cores, and lines of HPL.dat without effect.

use allfold_boot::Launcher;
use allfold_hpl::{Crew, Input};

use crate::output::remark;

/// `file` is the input, if it came from one.
pub(super) fn advise(crew: &Crew, file: Option<&Input>) {
    on_cores(crew);
    file.inspect(|input| on_lines(crew, &input.grids));
}

/// Names the lines that these grids, on this processor, have no use for.
fn on_lines(crew: &Crew, grids: &[[usize; 2]]) {
    if crew.on_gpu && grids.iter().any(|&[p, _]| p == 1) {
        remark("with P = 1 a GPU factors panels itself: PFACT, RFACT, NBMIN and NDIV have no effect");
    }
    if grids.iter().all(|&[_, q]| q == 1) {
        let looks_ahead = crew.on_gpu && grids.iter().any(|&[p, _]| p > 1);
        let lines = if looks_ahead { "BCAST has" } else { "BCAST and DEPTH have" };
        remark(format_args!("with Q = 1 no panel travels: {lines} no effect"));
    }
}

/// Names the flag that gives the ranks a node's cores, if they have half or fewer.
fn on_cores(crew: &Crew) {
    let (cores, &Crew { node_threads, node_ranks, .. }) = (allfold_host::machine_cores(), crew);
    let (each, is_set) = (cores / node_ranks, |name| std::env::var_os(name).is_some());
    let cure = match Launcher::detect() {
        _ if crew.on_gpu || 2 * node_threads > cores => return,
        _ if is_set("OMP_NUM_THREADS") => format!("unset OMP_NUM_THREADS, or set it to {each}"),
        Ok(Launcher::None | Launcher::Local) => return,
        _ if is_set("OMPI_COMM_WORLD_SIZE") => "give mpirun `--bind-to none`".into(),
        _ if is_set("HYDI_CONTROL_FD") || !is_set("SLURM_STEP_ID") => "give mpiexec `-bind-to none`".into(),
        _ => format!("give srun `--cpus-per-task={each}`"),
    };
    let host = allfold_host::hostname();
    remark(format_args!("only {node_threads} of the {cores} cores of {host} are in use: {cure}"));
}
