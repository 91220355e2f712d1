//! Joins the ranks that a launcher has started, through its key-value store.

mod detect;
mod pmi;
mod pmix;

use std::sync::{Mutex, PoisonError};

use allfold_core::{Result, Settings, error};

use crate::address::BootstrapAddress;
use crate::{Bootstrap, Deadline, LocalEndpoint, SubgroupFactory};
pub use detect::local_job_variable;
pub use pmix::pmix_version;

/// A launcher's key-value store.
trait Store {
    /// This rank, and how many there are.
    fn place(&self) -> (usize, usize);
    /// Publishes this rank's address, and runs the launcher's fence. In Slurm 22.05, that may wait only for
    /// the ranks of this node.
    fn publish(&self, address: &str, deadline: &Deadline<'_>) -> Result<()>;
    /// The address of `rank`. It waits until that rank has published one.
    fn look_up(&self, rank: usize, deadline: &Deadline<'_>) -> Result<String>;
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
    allfold_core::env::text(name)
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
    pub fn join<'a>(self, settings: &Settings, deadline: &'a Deadline<'a>) -> Result<Bootstrap<'a>> {
        // The launcher's store is used only once. Later communicators are formed from the addresses that are
        // then known.
        static JOINED: Mutex<Option<SubgroupFactory>> = Mutex::new(None);
        let mut joined = JOINED.lock().unwrap_or_else(PoisonError::into_inner);
        let store: &dyn Store = match (self, &*joined) {
            (Self::None, _) => {
                return SubgroupFactory::on_one_node(0, 1, BootstrapAddress::random()?).shrink(
                    &[],
                    settings,
                    deadline,
                );
            }
            (Self::Local, _) => {
                let address = detect::local_job_address()?;
                let ranks =
                    SubgroupFactory::on_one_node(number("ALLFOLD_RANK")?, number("ALLFOLD_SIZE")?, address);
                return ranks.shrink(&[], settings, deadline);
            }
            (_, Some(ranks)) => return ranks.shrink(&[], settings, deadline),
            (Self::Pmix, None) => pmix::Client::get()?,
            (Self::Pmi, None) => pmi::Client::get(deadline)?,
        };
        let (rank, size) = store.place();
        let endpoint = LocalEndpoint::new(settings, true)?;
        store.publish(&endpoint.address().to_text(), deadline)?;
        let job = endpoint.join(
            rank,
            size,
            |other| BootstrapAddress::from_text(&store.look_up(other, deadline)?),
            settings,
            deadline,
        )?;
        *joined = Some(job.subgroups.clone());
        Ok(job)
    }
}
