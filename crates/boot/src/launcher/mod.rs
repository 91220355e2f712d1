//! Finds out what started this process, and joins the job through it.

mod pmi;
mod pmix;

use std::sync::{Mutex, PoisonError};

use allfold_base::{Result, Settings, error};

use crate::card::Card;
use crate::{Applicant, Job, Patience, Regroup};
pub use pmix::pmix_version;

/// Holds the card from which the ranks of `allfold run` work out each other's doors.
const LOCAL_JOB: &str = "ALLFOLD_JOB";

/// A launcher's store of keys and values.
trait Store {
    /// This rank, and how many there are.
    fn place(&self) -> (usize, usize);
    /// Publishes this rank's card, and waits for the others as far as the launcher does: Slurm 22.05
    /// may wait only for those of this node.
    fn publish(&self, card: &str, patience: &Patience<'_>) -> Result<()>;
    /// The card of `rank`, once it has published it.
    fn look_up(&self, rank: usize, patience: &Patience<'_>) -> Result<String>;
}

/// What started this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    /// Nothing: the process is a job of one rank.
    None,
    /// `allfold run`, or a command that starts its own ranks.
    Local,
    /// `srun --mpi=pmix` or Open MPI's `mpirun`.
    Pmix,
    /// `srun --mpi=pmi2` or MPICH's `mpiexec`.
    Pmi,
}

/// The variable, with a new value, that makes processes of this machine one job.
pub fn local_job_variable() -> Result<(&'static str, String)> {
    Ok((LOCAL_JOB, Card::random()?.to_text()))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn number(name: &str) -> Result<usize> {
    let text = variable(name).unwrap_or_default();
    text.parse()
        .map_err(|_| error!(InvalidArgument, "{name} is {text:?}, but the launcher must set it to a number"))
}

impl Launcher {
    /// Reads the environment. Fails under a launcher whose ranks have no way to find each other.
    pub fn detect() -> Result<Self> {
        Self::from_variables(&variable)
    }

    fn from_variables(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let signs = [(LOCAL_JOB, Self::Local), ("PMIX_NAMESPACE", Self::Pmix), ("PMI_FD", Self::Pmi)];
        if let Some((_, launcher)) = signs.into_iter().find(|(name, _)| lookup(name).is_some()) {
            return Ok(launcher);
        }
        let several = |name| lookup(name)?.parse::<usize>().ok().filter(|&count| count > 1);
        // Slurm's variables come last: under mpirun they describe its daemons.
        if let Some(tasks) = lookup("SLURM_STEP_ID").and_then(|_| several("SLURM_STEP_NUM_TASKS")) {
            return Err(error!(
                InvalidArgument,
                "this Slurm step has {tasks} tasks but no PMI, so they cannot find each other: use \
                 `srun --mpi=pmix` or `srun --mpi=pmi2` (`srun --mpi=list` shows what this cluster has)"
            ));
        }
        match ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE"]
            .into_iter()
            .find(|name| several(name).is_some())
        {
            Some(name) => Err(error!(
                InvalidArgument,
                "{name} says that this is one of several ranks, but their launcher offers neither PMIx nor \
                 PMI_FD: start them with `allfold run`, srun or mpirun, or pass them a unique id"
            )),
            None => Ok(Self::None),
        }
    }

    /// Joins all the ranks that were started together. They may do so any number of times.
    pub fn join<'a>(self, settings: &Settings, patience: &'a Patience<'a>) -> Result<Job<'a>> {
        // A launcher's store is asked once. Later the ranks already know how to meet.
        static MET: Mutex<Option<Regroup>> = Mutex::new(None);
        let mut met = MET.lock().unwrap_or_else(PoisonError::into_inner);
        let store: &dyn Store = match (self, &*met) {
            (Self::None, _) => {
                return Regroup::on_one_node(0, 1, Card::random()?).without(&[], settings, patience);
            }
            (Self::Local, _) => {
                let card = Card::from_text(&variable(LOCAL_JOB).unwrap_or_default())?;
                let ranks = Regroup::on_one_node(number("ALLFOLD_RANK")?, number("ALLFOLD_SIZE")?, card);
                return ranks.without(&[], settings, patience);
            }
            (_, Some(ranks)) => return ranks.without(&[], settings, patience),
            (Self::Pmix, None) => pmix::Client::get()?,
            (Self::Pmi, None) => pmi::Client::get(patience)?,
        };
        let (rank, size) = store.place();
        let applicant = Applicant::new(settings, true)?;
        store.publish(&applicant.card().to_text(), patience)?;
        let job = applicant.join(
            rank,
            size,
            |other| Card::from_text(&store.look_up(other, patience)?),
            settings,
            patience,
        )?;
        *met = Some(job.regroup.clone());
        Ok(job)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &[(&str, &str)]) -> Result<Launcher> {
        Launcher::from_variables(&|name| {
            variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })
    }

    #[test]
    fn a_slurm_step_without_pmi_is_refused_but_a_batch_script_is_not() {
        let step =
            [("SLURM_STEP_ID", "0"), ("SLURM_STEP_NUM_TASKS", "4"), ("PMIX_NAMESPACE", "slurm.pmix.1.0")];
        assert_eq!(detect(&step), Ok(Launcher::Pmix));
        assert!(detect(&step[..2]).unwrap_err().to_string().contains("--mpi=pmix"));
        assert_eq!(detect(&[("SLURM_PROCID", "0"), ("SLURM_NTASKS", "4")]), Ok(Launcher::None));
    }
}
