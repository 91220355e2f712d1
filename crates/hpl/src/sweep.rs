//! All the runs of an input, grid by grid.

use std::time::Duration;

use allfold_coll::raw::{self, Call};
use allfold_coll::{Communicator, agree};
use allfold_core::{ReduceOp, Result, ensure};
use allfold_linalg::{Backend, BackendConfig, Grid, with_backend};

use crate::{Benchmark, Case, Input, MemoryBudget, Outcome};

/// Runs of a smaller order are too short to be compared with the GEMM rate.
const MIN_COMPARED_ORDER: usize = 1000;

/// What runs the cases on a grid, as one of its ranks sees it.
#[derive(Clone, Debug)]
pub struct Runner {
    /// The name of the BLAS.
    pub backend: String,
    /// Whether that is a GPU.
    pub on_gpu: bool,
    /// This rank's threads.
    pub threads: usize,
    /// The grid's ranks on this rank's node.
    pub node_ranks: usize,
    /// The threads of all those ranks.
    pub node_threads: usize,
    /// The GEMM rate of all the grid's ranks together, if any run is of HPL and large enough to be
    /// compared with it.
    pub gemm_gflops: Option<f64>,
}

/// What happens during a sweep.
pub enum Event<'a> {
    /// The runs on a grid are about to start.
    Grid(Runner),
    /// This fraction of a run's operations is done. It is 0 when the clock starts.
    Progress(&'a Case, f64),
    /// A run has ended.
    Finished(Outcome),
}

/// A callback for each event, on the ranks of a grid. An error from it ends the sweep on all ranks, except
/// for a progress event.
type Observer<'a> = &'a mut dyn FnMut(Event<'_>) -> Result<()>;

/// The GFLOP/s of all ranks, while each multiplies matrices of its own. Those take no more memory than
/// its part of a run of order `n`. Collective.
pub(crate) fn measure_gemm<B: Backend>(comm: &Communicator, backend: &B, n: usize) -> Result<f64> {
    let order = (n as f64 / (2.0 * comm.size() as f64).sqrt()) as usize;
    comm.barrier()?;
    let rates =
        agree(comm, backend.gemm_rates(order.min(backend.full_rate_order()), Duration::from_millis(250)))?;
    // Ranks that share a GPU are time-sliced, so adding their best rates would count the GPU several times.
    let mut rate = [if B::HOST { rates.best } else { rates.mean } / 1e9];
    comm.all_reduce_in_place(&mut rate, ReduceOp::Sum)?;
    Ok(rate[0])
}

/// A barrier for idle ranks. It sleeps, and `ALLFOLD_TIMEOUT` does not apply to it.
pub fn idle_barrier(comm: &Communicator) -> Result<()> {
    // SAFETY: a barrier has no buffers.
    let mut barrier = unsafe { raw::start(comm, Call::barrier()) }?;
    while !barrier.test()? {
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// Refuses an input for which there are too few ranks or too little memory.
pub fn check_resources(input: &Input, memory_budget: &MemoryBudget<'_>) -> Result<()> {
    let (needed, size) = (input.ranks(), memory_budget.job_size());
    ensure!(
        needed <= size,
        InvalidArgument,
        "Need at least {needed} processes for these tests, but the job has {size}"
    );
    memory_budget.check(input)
}

/// Does every run of `input`, and returns whether all passed. Ranks that a grid leaves out sleep.
/// Collective.
pub fn sweep(
    comm: &Communicator,
    backend_config: &BackendConfig,
    input: &Input,
    observe: Observer<'_>,
) -> Result<bool> {
    let mut passed = [1u8];
    for &shape in &input.grids {
        if let Some(grid) = Grid::new(comm, shape, input.column_major)? {
            let verdict = with_backend!(backend_config.start(grid.comm()), |backend| on_grid(
                backend, &grid, input, observe
            ));
            // The other ranks learn the cause, and not just that this one has left.
            let verdict = verdict.inspect_err(|cause| {
                raw::health(comm).fail(cause);
                grid.fail(cause);
            });
            passed[0] &= u8::from(verdict?);
        }
        idle_barrier(comm)?;
    }
    comm.all_reduce_in_place(&mut passed, ReduceOp::Min)?;
    Ok(passed == [1])
}

fn on_grid<B: Backend>(backend: &B, grid: &Grid, input: &Input, observe: Observer<'_>) -> Result<bool> {
    let (comm, threads) = (grid.comm(), backend.cpu().threads());
    let (neighbours, mut all_threads) = (raw::topology(comm).local_ranks(), vec![0; comm.size()]);
    comm.all_gather(&[threads as u32], &mut all_threads)?;
    let largest = input.n.iter().copied().max().unwrap_or(0);
    observe(Event::Grid(Runner {
        backend: backend.name(),
        on_gpu: !B::HOST,
        threads,
        node_ranks: neighbours.len(),
        node_threads: neighbours.iter().map(|&rank| all_threads[rank] as usize).sum(),
        gemm_gflops: (largest >= MIN_COMPARED_ORDER && input.benchmark == Benchmark::Hpl)
            .then(|| measure_gemm(comm, backend, largest))
            .transpose()?,
    }))?;
    // A warm-up run, since a GPU's libraries load each kernel when it is first used.
    if !B::HOST
        && largest >= MIN_COMPARED_ORDER
        && let Some(case) = input.cases(grid.shape()).next()
    {
        Case { n: (largest / 4).min(4 * case.nb), ..case }.run(backend, grid, 0.0, &mut |_| ())?;
    }
    let mut passed = true;
    for case in input.cases(grid.shape()) {
        let outcome =
            case.run(backend, grid, input.threshold, &mut |done| _ = observe(Event::Progress(&case, done)))?;
        passed &= outcome.passed;
        observe(Event::Finished(outcome))?;
    }
    Ok(passed)
}
