//! Finds out what started this process, and joins the job through it.

mod detect;
mod pmi;
mod pmix;

use std::sync::{Mutex, PoisonError};

use allfold_base::{Result, Settings, error};

use crate::card::Card;
use crate::{Applicant, Job, Patience, Regroup};
pub use detect::local_job_variable;
pub use pmix::pmix_version;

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

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn number(name: &str) -> Result<usize> {
    let text = variable(name).unwrap_or_default();
    text.parse()
        .map_err(|_| error!(InvalidArgument, "{name} is {text:?}, but the launcher must set it to a number"))
}

impl Launcher {
    /// The innermost launcher of this process. Fails if that has started several ranks, but gives them
    /// no way to find each other.
    pub fn detect() -> Result<Self> {
        detect::innermost_launcher()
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
                let card = detect::local_job_card()?;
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
