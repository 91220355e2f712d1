//! Decides which launcher started this process.
//!
//! Launchers nest, and an inner one's ranks inherit the outer one's variables. MPICH's `mpiexec` starts one
//! proxy on each node with `srun`, for example, so all ranks of a node see the PMIx identity of their proxy.
//! A variable that fewer of this process's ancestors had is the more recently set, and marks the inner launcher.

use std::os::unix::ffi::OsStrExt;

use allfold_core::{Result, error};

use super::{Launcher, variable};
use crate::address::{BootstrapAddress, digest};

/// Set by `allfold run`. Its value is the address from which the ranks compute each other's, a colon, and the
/// [`outer_launchers`] that `allfold run` itself was started by.
const LOCAL_JOB: &str = "ALLFOLD_JOB";

/// Variables that differ from one launch to the next.
const LAUNCH_IDS: [&str; 7] = [
    "PMIX_NAMESPACE",
    "PMI_FD",
    "PMI_PORT",
    "TORCHELASTIC_RUN_ID",
    "SLURM_STEP_ID",
    "PALS_APID",
    "FLUX_JOB_ID",
];

const SRUN: &str =
    "use `srun --mpi=pmix` or `srun --mpi=pmi2` (`srun --mpi=list` shows what this cluster has)";
pub(super) const PALS: &str = "use `mpiexec --pmi=pmix` (Cray PALS 1.5 or later), or set PALS_PMI=pmix";
const HYDRA: &str = "run `mpiexec` without `-pmi-port`";
const FLUX: &str = "use `flux run -o pmi=simple`";
const ANY: &str = "start them with `allfold run`, srun or mpirun, or pass them a unique id";

/// What a variable says about the number of ranks.
#[derive(Clone, Copy)]
enum Sign {
    /// It is their number.
    Size,
    /// It is this rank's number, so any value but 0 shows that there are others.
    Rank,
    /// Its launcher does not say how many there are, so rank 0 too must assume that there are others.
    Present,
}

/// The variables of launchers that cannot be joined, with what to do about each.
const SIGNS: [(&str, Sign, &str); 16] = [
    ("SLURM_STEP_NUM_TASKS", Sign::Size, SRUN),
    ("SLURM_PROCID", Sign::Rank, SRUN),
    ("ALPS_APP_PE", Sign::Present, ANY),
    ("PMI_PORT", Sign::Present, HYDRA),
    ("FLUX_JOB_SIZE", Sign::Size, FLUX),
    ("PMI_SIZE", Sign::Size, ANY),
    ("PMI_RANK", Sign::Rank, ANY),
    ("PMIX_RANK", Sign::Rank, ANY),
    ("OMPI_COMM_WORLD_SIZE", Sign::Size, ANY),
    ("MV2_COMM_WORLD_SIZE", Sign::Size, ANY),
    ("MPIRUN_NPROCS", Sign::Size, ANY),
    ("MPI_LOCALNRANKS", Sign::Size, ANY),
    ("JSM_NAMESPACE_SIZE", Sign::Size, ANY),
    ("HOROVOD_SIZE", Sign::Size, ANY),
    ("WORLD_SIZE", Sign::Size, ANY),
    ("ALLFOLD_SIZE", Sign::Size, ANY),
];

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

fn outer_launchers(lookup: Lookup<'_>) -> String {
    format!("{:x}", digest(LAUNCH_IDS.map(lookup)))
}

/// The variable, with a new value, that makes processes of this machine one job.
pub fn local_job_variable() -> Result<(&'static str, String)> {
    Ok((LOCAL_JOB, format!("{}:{}", BootstrapAddress::random()?.to_text(), outer_launchers(&variable))))
}

pub(super) fn local_job_address() -> Result<BootstrapAddress> {
    BootstrapAddress::from_text(variable(LOCAL_JOB).unwrap_or_default().split(':').next().unwrap_or_default())
}

pub(super) fn innermost_launcher() -> Result<Launcher> {
    choose(&variable, &ancestors_with_same_value)
}

/// How many generations of this process's ancestors, as far as they can be read, were started with the
/// value that `name` has here.
fn ancestors_with_same_value(name: &str) -> usize {
    let entry = [name.as_bytes(), b"=", allfold_core::env::raw(name).unwrap_or_default().as_bytes()].concat();
    let parent_of = |process: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    let has_entry = |process: &u32| {
        let environment = std::fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|other| other == entry)
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent_of).take_while(has_entry).count()
}

/// `age` says how long ago a variable was set, in generations.
fn choose(lookup: Lookup<'_>, age: &dyn Fn(&str) -> usize) -> Result<Launcher> {
    let number = |name: &str| lookup(name)?.trim().parse::<usize>().ok();
    let refusal = |name: &str, advice: &str| {
        error!(
            InvalidArgument,
            "{name} shows that this process is a rank of a job, but its launcher offers neither PMIx nor \
             PMI_FD, so the ranks cannot find each other: {advice}"
        )
    };
    let local_job = lookup(LOCAL_JOB);
    let has_inner_launcher = |job: &String| {
        LAUNCH_IDS.iter().any(|name| lookup(name).is_some()) && !job.ends_with(&outer_launchers(lookup))
    };
    if local_job.as_ref().is_some_and(|job| !has_inner_launcher(job)) {
        return Ok(Launcher::Local);
    }

    // srun passes its own environment on, so a step can have the PMIx namespace of the step that started it.
    let is_of_another_step = |namespace: &String| {
        let is_other = |step| !namespace.ends_with(&format!(".{step}"));
        namespace.starts_with("slurm.pmix.") && lookup("SLURM_STEP_ID").is_some_and(is_other)
    };
    let mut launchers = Vec::new();
    if lookup("PMIX_NAMESPACE").is_some_and(|namespace| !is_of_another_step(&namespace)) {
        launchers.push(("PMIX_NAMESPACE", Ok(Launcher::Pmix)));
    }
    if lookup("PMI_FD").is_some() {
        launchers.push(("PMI_FD", Ok(Launcher::Pmi)));
    }
    // It comes after PMIx, which is thus preferred if PALS has set both.
    if lookup("PALS_RANKID").is_some() {
        launchers.push(("PALS_RANKID", Ok(Launcher::Pals)));
    }
    // These two run inside a task of another launcher, whose identity all their ranks then share.
    if lookup("PMI_PORT").is_some() {
        launchers.push(("PMI_PORT", Err(refusal("PMI_PORT", HYDRA))));
    }
    if lookup("TORCHELASTIC_RUN_ID").is_some() && number("LOCAL_WORLD_SIZE") > Some(1) {
        launchers.push(("TORCHELASTIC_RUN_ID", Err(refusal("LOCAL_WORLD_SIZE", ANY))));
    }
    if let Some((_, innermost)) = launchers.into_iter().min_by_key(|(name, _)| age(name)) {
        return innermost;
    }

    // A batch script has Slurm's variables, but is no step.
    let is_step = lookup("SLURM_STEP_ID").is_some();
    let shows_others = |&(name, sign, _): &(&str, Sign, &str)| match sign {
        _ if name.starts_with("SLURM_") && !is_step => false,
        Sign::Size => number(name) > Some(1),
        Sign::Rank => number(name) > Some(0),
        Sign::Present => lookup(name).is_some() && number("PMI_SIZE") != Some(1),
    };
    match SIGNS.into_iter().find(shows_others) {
        Some((name, _, advice)) => Err(refusal(name, advice)),
        None => Ok(Launcher::None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each launcher's variables, from the outermost.
    fn detect(launchers: &[&str]) -> Result<Launcher> {
        let find = |name: &str| {
            launchers.iter().rev().enumerate().find_map(|(age, variables)| {
                let value = variables.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
                Some((age, value?.to_owned()))
            })
        };
        choose(&|name| Some(find(name)?.1), &|name| find(name).unwrap().0)
    }

    #[track_caller]
    fn assert_refused(launchers: &[&str], advice: &str) {
        let message = detect(launchers).unwrap_err().to_string();
        assert!(message.contains(advice), "{message}");
    }

    const SRUN_PMIX: &str = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 PMIX_NAMESPACE=slurm.pmix.1.0";

    #[test]
    fn the_innermost_launcher_is_joined() {
        assert_eq!(detect(&[SRUN_PMIX]), Ok(Launcher::Pmix));
        assert_eq!(detect(&[SRUN_PMIX, "PMI_FD=6"]), Ok(Launcher::Pmi));
        assert_eq!(detect(&["SLURM_STEP_ID=0 PMI_FD=6", "PMIX_NAMESPACE=1234"]), Ok(Launcher::Pmix));
        // The daemon that starts a step's tasks has none of the variables, so they seem equally old.
        assert_eq!(detect(&["PMIX_NAMESPACE=slurm.pmix.1.0 SLURM_STEP_ID=1 PMI_FD=6"]), Ok(Launcher::Pmi));
        assert_eq!(detect(&["PALS_RANKID=0"]), Ok(Launcher::Pals));
        assert_eq!(detect(&["PALS_RANKID=0 PMIX_NAMESPACE=1234"]), Ok(Launcher::Pmix));
        assert_eq!(detect(&[SRUN_PMIX, "WORLD_SIZE=4"]), Ok(Launcher::Pmix));
    }

    #[test]
    fn allfold_run_is_joined_unless_its_rank_has_started_another_launcher() {
        let outer = outer_launchers(&|name| (name == "PMI_FD").then(|| "6".into()));
        let run = &format!("{LOCAL_JOB}=00:{outer} ALLFOLD_SIZE=2");
        assert_eq!(detect(&["PMI_FD=6", run]), Ok(Launcher::Local));
        assert_eq!(detect(&[run]), Ok(Launcher::Local));
        assert_eq!(detect(&["PMI_FD=6", run, SRUN_PMIX]), Ok(Launcher::Pmix));
    }

    #[test]
    fn ranks_that_cannot_meet_are_told_what_to_use() {
        assert_refused(&["SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4"], "--mpi=pmix");
        assert_refused(&[SRUN_PMIX, "SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=2"], "--mpi=pmix");
        assert_refused(&[SRUN_PMIX, "PMI_PORT=node1:4000"], "-pmi-port");
        assert_refused(&[SRUN_PMIX, "TORCHELASTIC_RUN_ID=none LOCAL_WORLD_SIZE=8"], "unique id");
        assert_refused(&["FLUX_JOB_SIZE=2"], "pmi=simple");
        for sign in ["ALPS_APP_PE=0", "MV2_COMM_WORLD_SIZE=2", "PMI_RANK=1", "WORLD_SIZE=2"] {
            assert_refused(&[sign], "unique id");
        }
    }

    #[test]
    fn a_batch_script_or_a_single_task_is_a_job_of_one() {
        for variables in
            ["SLURM_PROCID=0 SLURM_NTASKS=4", "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1", "WORLD_SIZE=1"]
        {
            assert_eq!(detect(&[variables]), Ok(Launcher::None));
        }
    }
}
