//! The application's MPI, for the one interface that is given a communicator and may have no BLACS.

use std::ffi::c_int;
use std::sync::OnceLock;

use allfold_core::{Result, ensure, error};

use crate::application::find;
use crate::comm_cache::Members;

/// A pointer in Open MPI, and an `int` in MPICH and its descendants.
pub(crate) type Handle = usize;

type Query = unsafe extern "C" fn(Handle, &mut c_int) -> c_int;
type AllReduce = unsafe extern "C" fn(*const f64, *mut f64, c_int, Handle, Handle, Handle) -> c_int;

/// MPICH's `MPI_DOUBLE` and `MPI_SUM`, and the bits that show one of its handles to be a communicator.
const MPICH: [Handle; 2] = [0x4c00_080b, 0x5800_0003];
const KIND: Handle = 0x3c00_0000;
const COMMUNICATOR: Handle = 0x0400_0000;

struct Library {
    rank: Query,
    size: Query,
    all_reduce: AllReduce,
    double_and_sum: [Handle; 2],
}

pub(crate) struct Communicator {
    library: &'static Library,
    handle: Handle,
    rank: c_int,
    size: c_int,
}

impl Communicator {
    /// # Safety
    /// `handle` must be a live `MPI_Comm`.
    pub(crate) unsafe fn new(handle: Handle) -> Result<Self> {
        static FOUND: OnceLock<Option<Library>> = OnceLock::new();
        // SAFETY: the fields have the C signatures of these MPI routines and handles.
        let library = FOUND.get_or_init(|| unsafe {
            let open_mpi = find(c"ompi_mpi_double").zip(find(c"ompi_mpi_op_sum"));
            Some(Library {
                rank: find(c"MPI_Comm_rank")?,
                size: find(c"MPI_Comm_size")?,
                all_reduce: find(c"MPI_Allreduce")?,
                double_and_sum: open_mpi.map_or(MPICH, Into::into),
            })
        });
        let library =
            library.as_ref().ok_or_else(|| error!(Unavailable, "this program has no shared MPI library"))?;
        let is_mpich = library.double_and_sum == MPICH;
        ensure!(
            !is_mpich || handle & KIND == COMMUNICATOR,
            Unsupported,
            "the communicator is neither Open MPI's nor MPICH's"
        );
        let handle = if is_mpich { handle as u32 as Handle } else { handle };
        let (mut rank, mut size) = (0, 0);
        // SAFETY: `handle` is a live communicator, and the outputs are local variables.
        let status = unsafe { (library.rank)(handle, &mut rank) | (library.size)(handle, &mut size) };
        ensure!(status == 0, InvalidArgument, "MPI does not know the communicator");
        Ok(Self { library, handle, rank, size })
    }
}

impl Members for Communicator {
    fn rank(&self) -> usize {
        self.rank as usize
    }

    fn size(&self) -> usize {
        self.size as usize
    }

    fn handle(&self) -> u64 {
        self.handle as u64
    }

    fn sum(&self, values: &mut [f64]) {
        let (mine, [double, sum]) = (values.to_vec(), self.library.double_and_sum);
        // SAFETY: the communicator is live, and both buffers have this length.
        let status = unsafe {
            (self.library.all_reduce)(
                mine.as_ptr(),
                values.as_mut_ptr(),
                mine.len() as c_int,
                double,
                sum,
                self.handle,
            )
        };
        if status != 0 {
            crate::messages::stop("MPI_Allreduce", format_args!("error {status}"));
        }
    }
}
