//! Joins the ranks that a launcher has started, through its key-value store.

mod blocking;
mod detect;
mod pmi;
mod pmi2;
mod pmix;

use std::sync::Mutex;

use allfold_core::sync::{PerProcess, lock};
use allfold_core::{Result, Settings, error};

use crate::address::{BootstrapAddress, digest};
use crate::{AddressBook, Bootstrap, Deadline, LocalEndpoint};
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

/// The jobs that this process has formed with the ranks of its launcher.
#[derive(Default)]
struct Joined {
    count: u64,
    /// The id and the addresses of the first. A launcher's store is used only once, so later jobs start from
    /// these.
    first: Option<(u64, AddressBook)>,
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
    /// The `mpiexec` or `aprun` of Cray's PALS, without PMIx.
    Pals,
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
        static JOINED: PerProcess<Mutex<Joined>> = PerProcess::new();
        let mut joined = lock(JOINED.get());
        joined.count += 1;
        if let Some((first_id, address_book)) = &joined.first {
            let all: Vec<usize> = (0..address_book.size()).collect();
            return address_book.form_job(&all, &all, digest((first_id, joined.count)), settings, deadline);
        }
        let store: &dyn Store = match self {
            Self::None => {
                let no_other = |other| Err(error!(Internal, "a job of one rank has no rank {other}"));
                return LocalEndpoint::new(settings, false)?.join(0, 1, no_other, settings, deadline);
            }
            Self::Local => {
                let (rank, size) = (number("ALLFOLD_RANK")?, number("ALLFOLD_SIZE")?);
                let job_address = detect::local_job_address()?;
                let address_of = |rank| job_address.derived(joined.count, rank);
                let endpoint = LocalEndpoint::at(address_of(rank), settings)?;
                return endpoint.join(rank, size, |other| Ok(address_of(other)), settings, deadline);
            }
            Self::Pmix => pmix::Client::get()?,
            Self::Pmi => pmi::Client::get(deadline)?,
            Self::Pals => pmi2::Client::get(deadline)?,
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
        joined.first = Some((job.id, job.address_book.clone()));
        Ok(job)
    }
}
