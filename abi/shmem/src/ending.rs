//! Errors. OpenSHMEM's calls cannot return one, so they end the job.

use std::sync::Arc;

use allfold_coll::Communicator;
use allfold_coll::raw::{self, Health};
use allfold_core::{Error, Result};
use allfold_shmem::ending;

use crate::state;
use crate::table::Name;

struct OpenShmem;

impl ending::Job for OpenShmem {
    fn pe() -> Option<(usize, Arc<Health>)> {
        state::world().map(|world| (world.rank(), raw::health(world).clone()))
    }

    fn is_live() -> bool {
        state::live().is_some()
    }

    fn at_exit() {
        state::finalise_at_exit(&"exit").or_end(&"exit");
    }
}

pub(crate) trait OrEnd<T> {
    /// The value, or else the end of the job.
    fn or_end(self, call: Name) -> T;
}

impl<T> OrEnd<T> for Result<T> {
    #[inline(always)]
    fn or_end(self, call: Name) -> T {
        self.unwrap_or_else(|cause| fail(call, &cause))
    }
}

/// Ends every PE with `status`.
pub(crate) fn end_job(status: i32) -> ! {
    ending::end_job::<OpenShmem>(status)
}

/// Ends every PE because `call` has failed.
#[cold]
pub(crate) fn fail(call: Name, cause: &Error) -> ! {
    ending::fail::<OpenShmem>(call, cause)
}

/// Ends this PE when the job fails, whatever it is doing, and the job when this PE exits with an error.
pub(crate) fn watch(world: &Communicator) {
    ending::watch::<OpenShmem>(raw::health(world));
}
