//! One rank dies. The others shrink the communicator, start a replacement, and grow back to their old size.
//!
//!     srun --mpi=pmix -n 4 replace
//!     allfold run --keep-going -n 4 replace

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use allfold::{Communicator, ErrorKind, ReduceOp, UniqueId};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const STEPS: u32 = 10;

fn main() -> Result<()> {
    let (mut comm, is_doomed, mut step) = match std::env::args().nth(1) {
        None => {
            let world = Communicator::world()?;
            let is_doomed = world.rank() == 1;
            (world, is_doomed, 0)
        }
        Some(size) => {
            let comm = join_as_replacement(size.parse()?)?;
            let step = earliest_step(&comm, STEPS)?;
            (comm, false, step)
        }
    };
    let (mut replacement, mut present) = (None, [0]);
    while step < STEPS {
        if is_doomed && step == 5 {
            std::process::abort();
        }
        match comm.all_reduce(&[1u32], &mut present, ReduceOp::Sum) {
            Ok(()) => step += 1,
            Err(error) => {
                let Some(lost) = error.rank().filter(|_| error.kind() == ErrorKind::PeerLost) else {
                    return Err(error.into());
                };
                let (size, survivors) = (comm.size(), comm.shrink(&[lost])?);
                let mut id = None;
                if survivors.rank() == 0 {
                    println!("starting a replacement because {error}");
                    replacement = Some(start_replacement(id.insert(UniqueId::new()?), size)?);
                }
                comm = survivors.grow(id.as_ref(), size)?;
                step = earliest_step(&comm, step)?;
            }
        }
    }
    if comm.rank() == 0 {
        println!("{} ranks finished", present[0]);
    }
    if let Some(mut child) = replacement {
        child.wait()?;
    }
    Ok(())
}

/// Some ranks may have finished a step that others have not, so all go back to the earliest.
fn earliest_step(comm: &Communicator, step: u32) -> Result<u32> {
    let mut earliest = [0];
    comm.all_reduce(&[step], &mut earliest, ReduceOp::Min)?;
    Ok(earliest[0])
}

/// A real job would ask its scheduler for a spare node. The id is a secret, so it is not an argument.
fn start_replacement(id: &UniqueId, size: usize) -> Result<Child> {
    let mut child =
        Command::new(std::env::current_exe()?).arg(size.to_string()).stdin(Stdio::piped()).spawn()?;
    child.stdin.take().expect("it is piped").write_all(&id.to_bytes())?;
    Ok(child)
}

fn join_as_replacement(size: usize) -> Result<Communicator> {
    let mut id = [0; 128];
    std::io::stdin().read_exact(&mut id)?;
    Ok(Communicator::join(&UniqueId::from_bytes(&id)?, size - 1, size)?)
}
