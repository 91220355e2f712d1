//! One rank dies. The others learn which, shrink the communicator and go on.
//!
//!     srun --mpi=pmix -n 4 survive
//!     allfold run --keep-going -n 4 survive

use allfold::{Communicator, ErrorKind, ReduceOp, Result};

fn main() -> Result<()> {
    let mut comm = Communicator::world()?;
    let doomed = comm.rank() == 1;
    let mut step = 0;
    while step < 10 {
        if doomed && step == 5 {
            std::process::abort();
        }
        let mut present = [1u32];
        match comm.all_reduce_in_place(&mut present, ReduceOp::Sum) {
            Ok(()) => step += 1,
            Err(error) => {
                let Some(lost) = error.rank().filter(|_| error.kind() == ErrorKind::PeerLost) else {
                    return Err(error);
                };
                comm = comm.shrink(&[lost])?;
                // Some ranks may have finished a step that others have not, so all go back to the earliest.
                let mut earliest = [step];
                comm.all_reduce_in_place(&mut earliest, ReduceOp::Min)?;
                step = earliest[0];
                if comm.rank() == 0 {
                    println!("going on because {error}");
                }
            }
        }
    }
    if comm.rank() == 0 {
        println!("{} ranks finished", comm.size());
    }
    Ok(())
}
