//! All the runs of an input, grid by grid.

use std::time::Duration;

use allfold_base::{ReduceOp, Result, ensure};
use allfold_coll::Communicator;
use allfold_coll::raw::{self, Call};
use allfold_linalg::{Backend, Blas, Cpu, Grid, agree};

use crate::{Case, Input, Outcome, Room};

/// Below this order a run is over before a rate means anything.
const WORTH_COMPARING: usize = 1000;

/// What happens during a sweep, as one rank of the grid sees it.
pub enum Event<'a> {
    /// The runs on a grid are about to start.
    Grid {
        /// What does the products.
        backend: String,
        /// This rank's threads.
        threads: usize,
        /// The threads of all the grid's ranks on this rank's node.
        node_threads: usize,
        /// What all its ranks together reach in products, if any run is large enough to compare.
        gemm_gflops: Option<f64>,
    },
    /// This fraction of a run's operations is done.
    Progress(&'a Case, f64),
    /// A run has ended.
    Finished(Outcome),
}

/// The GFLOP/s of all ranks, while each multiplies matrices of its own. Collective.
pub(crate) fn measure_gemm<B: Backend>(comm: &Communicator, backend: &B) -> Result<f64> {
    let n = if B::HOST { (1536.0 * (backend.cpu().threads() as f64).sqrt()) as usize } else { 8192 };
    comm.barrier()?;
    let mut rate = [agree(comm, backend.gemm_rate(n, Duration::from_millis(250)))? / 1e9];
    comm.all_reduce_in_place(&mut rate, ReduceOp::Sum)?;
    Ok(rate[0])
}

/// A barrier for ranks with nothing to do. However long the others take, that is not lateness.
pub fn wait_quietly(comm: &Communicator) -> Result<()> {
    // SAFETY: a barrier has no buffers.
    let mut barrier = unsafe { raw::start(comm, Call::barrier()) }?;
    while !barrier.test()? {
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// Refuses an input for which there are too few ranks or too little memory. Collective.
pub fn admit(comm: &Communicator, input: &Input) -> Result<()> {
    let (needed, size) = (input.ranks(), comm.size());
    ensure!(
        needed <= size,
        InvalidArgument,
        "Need at least {needed} processes for these tests, but the job has {size}"
    );
    Room::of_node(comm).check(input)
}

/// Does every run of `input`, and returns whether all passed. Ranks that a grid leaves out sleep.
/// Collective.
pub fn sweep(comm: &Communicator, input: &Input, observe: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
    let blas = agree(comm, Blas::from_env())?;
    let mut passed = [1u8];
    for &shape in &input.grids {
        if let Some(grid) = Grid::new(comm, shape, input.column_major)? {
            let cpu = Cpu::for_rank(grid.comm(), blas.clone(), None)?;
            passed[0] &= u8::from(cpu.bound(|| on_grid(&cpu, &grid, input, observe))?);
        }
        wait_quietly(comm)?;
    }
    comm.all_reduce_in_place(&mut passed, ReduceOp::Min)?;
    Ok(passed == [1])
}

fn on_grid(
    backend: &impl Backend,
    grid: &Grid,
    input: &Input,
    observe: &mut dyn FnMut(Event<'_>),
) -> Result<bool> {
    let (comm, threads) = (grid.comm(), backend.cpu().threads());
    let mut all_threads = vec![0; comm.size()];
    comm.all_gather(&[threads as u32], &mut all_threads)?;
    let node_threads = raw::topology(comm).local_ranks().iter().map(|&rank| all_threads[rank] as usize).sum();
    let compared = input.n.iter().any(|&n| n >= WORTH_COMPARING);
    let gemm_gflops = compared.then(|| measure_gemm(comm, backend)).transpose()?;
    observe(Event::Grid { backend: backend.name(), threads, node_threads, gemm_gflops });
    let mut passed = true;
    for case in input.cases(grid.shape()) {
        let outcome =
            case.run(backend, grid, input.threshold, &mut |done| observe(Event::Progress(&case, done)))?;
        passed &= outcome.passed;
        observe(Event::Finished(outcome));
    }
    Ok(passed)
}
