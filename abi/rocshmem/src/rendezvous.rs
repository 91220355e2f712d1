//! The three ways in which a program's PEs find each other.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use allfold_bootstrap::OobCollective;
use allfold_coll::{Communicator, UniqueId, raw};
use allfold_core::{Error, Result, ensure, reword};

pub(crate) const TIMEOUT: &str = "ROCSHMEM_BOOTSTRAP_TIMEOUT";

/// The header's all-gather over an MPI communicator. It gives 0 if it worked.
pub(crate) type Gather = unsafe extern "C" fn(*const u8, *mut u8, c_int, *mut c_void) -> c_int;

/// How a PE finds the others.
pub(crate) enum Rendezvous {
    UniqueId { id: UniqueId, rank: usize, size: usize },
    AllGather { gather: Gather, comm: *mut c_void, rank: usize, size: usize },
    Launcher,
}

impl Rendezvous {
    /// By the unique id, or else by the all-gather, or else by the launcher.
    ///
    /// # Safety
    /// `gather` can be called with `comm` for as long as the result lives.
    pub(crate) unsafe fn new(
        rank: c_int,
        size: c_int,
        id: Option<&[u8; 128]>,
        gather: Option<Gather>,
        comm: *mut c_void,
    ) -> Result<Self> {
        let is_placed = id.is_some() || gather.is_some();
        ensure!(
            !is_placed || (0..size).contains(&rank),
            InvalidArgument,
            "there is no rank {rank} among {size}"
        );
        let (rank, size) = (rank as usize, size as usize);
        Ok(match (id, gather) {
            (Some(id), _) => Self::UniqueId { id: UniqueId::from_bytes(id)?, rank, size },
            (None, Some(gather)) => Self::AllGather { gather, comm, rank, size },
            (None, None) => Self::Launcher,
        })
    }

    /// Joins the job. The timeout `seconds` applies only to a unique id.
    pub(crate) fn join(&self, seconds: Option<u64>) -> Result<Communicator> {
        match (self, seconds.map(Duration::from_secs)) {
            (Self::UniqueId { id, rank, size }, Some(limit)) => raw::join_within(id, *rank, *size, limit)
                .map_err(|cause| reword(&cause, cause.to_string().replace("ALLFOLD_TIMEOUT", TIMEOUT))),
            (Self::UniqueId { id, rank, size }, None) => Communicator::join(id, *rank, *size),
            (&Self::AllGather { gather, comm, rank, size }, _) => {
                Communicator::from_all_gather(rank, size, |mine, all| {
                    // SAFETY: `new` requires that `gather` can be called with `comm`, and `all` has room for
                    // every rank's bytes.
                    let code = unsafe { gather(mine.as_ptr(), all.as_mut_ptr(), mine.len() as c_int, comm) };
                    ensure!(code == 0, System, "MPI_Allgather failed with code {code}");
                    Ok(())
                })
            }
            (Self::Launcher, _) => Communicator::world(),
        }
    }

    /// Joins the others only to tell them why this PE cannot take part.
    pub(crate) fn refuse(&self, cause: &Error) {
        if let Self::UniqueId { id, rank, size } = self {
            raw::refuse_to_join(std::slice::from_ref(id), *rank, *size, cause);
        } else if let Ok(world) = self.join(None) {
            raw::oob(&world).give_up(cause.clone());
        }
    }
}
