//! Chooses the parameters that the user did not give.

use allfold_core::{Result, ensure};
use allfold_linalg::{Grid, default_block, with_backend};

use crate::sweep::measure_gemm;
use crate::{Benchmark, Input, MemoryBudget};

/// How long a run should take if its size is left open, and the share of memory that it may then use.
const SECONDS: f64 = 60.0;
const SHARE: f64 = 0.8;
/// The assumed rate for a dry run, in which nothing is measured.
const GFLOPS_PER_CORE: f64 = 50.0;
const GFLOPS_PER_GPU: f64 = 30_000.0;
/// How much faster HPL-MxP is assumed to be, on CPUs and on GPUs.
const MXP_GAIN: [f64; 2] = [2.0, 8.0];
/// The block size at which a GPU's products in bf16 reach their full rate.
const MXP_GPU_BLOCK: usize = 3072;

/// How much of each node's memory to fill.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemoryTarget {
    /// This share of what is usable, up to 1.
    Share(f64),
    /// This many bytes.
    Bytes(u64),
}

/// The parameters given on the command line. They override a file's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overrides {
    /// What to run.
    pub benchmark: Benchmark,
    /// The order.
    pub n: Option<usize>,
    /// The block size.
    pub nb: Option<usize>,
    /// P and Q.
    pub grid: Option<[usize; 2]>,
    /// Decides the order, if that is not given.
    pub memory: Option<MemoryTarget>,
}

impl Overrides {
    /// The number of ranks that these parameters and a file need, if they give a grid.
    pub fn ranks(&self, file: Option<&Input>) -> Option<usize> {
        self.grid.map(|[p, q]| p * q).or(file.map(Input::ranks))
    }

    /// Completes the parameters into the list of runs. In a job that has started, it is collective and may
    /// measure the ranks' speed.
    pub fn resolve(&self, file: Option<Input>, memory_budget: &MemoryBudget<'_>) -> Result<Input> {
        let (has_file, config) = (file.is_some(), memory_budget.backend_config);
        let kc =
            if self.benchmark != Benchmark::Hpl && config.has_gpu() { MXP_GPU_BLOCK } else { config.kc() };
        let mut input = file.unwrap_or_else(|| Input::new(0, kc, Grid::squarest(memory_budget.job_size())));
        input.benchmark = self.benchmark;
        if let Some(grid) = self.grid {
            input.grids = vec![grid];
        }
        if let Some(nb) = self.nb {
            input.nb = vec![nb];
        }
        let n = match (self.n, self.memory) {
            (Some(n), _) => n,
            (None, Some(budget)) => order_for_memory(budget, &input, memory_budget)?,
            (None, None) if has_file => return Ok(input),
            (None, None) => {
                let largest = order_for_memory(MemoryTarget::Share(SHARE), &input, memory_budget)?;
                largest.min(order_for_duration(SECONDS, largest, &input, memory_budget)?)
            }
        };
        if !has_file && self.nb.is_none() {
            input.nb = vec![default_block(n, input.grids[0], kc)];
        }
        input.n = vec![if self.n.is_some() || n < input.nb[0] { n } else { n - n % input.nb[0] }];
        Ok(input)
    }
}

/// The order that fills a budget.
fn order_for_memory(budget: MemoryTarget, input: &Input, memory_budget: &MemoryBudget<'_>) -> Result<usize> {
    let n = memory_budget.within(budget).largest_order(input)?;
    ensure!(
        n > 0,
        InvalidArgument,
        "there is too little usable memory for any problem on {} ranks",
        input.ranks()
    );
    Ok(n)
}

/// The order that takes about `seconds`. The measurement takes no more memory than a run of order `largest`.
fn order_for_duration(
    seconds: f64,
    largest: usize,
    input: &Input,
    memory_budget: &MemoryBudget<'_>,
) -> Result<usize> {
    let gflops = match memory_budget.comm {
        Some(comm) => with_backend!(memory_budget.backend_config.start(comm), |backend| measure_gemm(
            comm, backend, largest
        ))?,
        None if memory_budget.backend_config.has_gpu() => {
            GFLOPS_PER_GPU * memory_budget.job_size().div_ceil(memory_budget.backend_config.sharers()) as f64
        }
        None => GFLOPS_PER_CORE * allfold_sys::cores().len() as f64,
    };
    let used = (input.ranks() as f64 / memory_budget.job_size() as f64).min(1.0);
    let gain = if input.benchmark == Benchmark::Hpl {
        1.0
    } else {
        MXP_GAIN[usize::from(memory_budget.backend_config.has_gpu())]
    };
    Ok((1.5 * seconds * 0.9 * used * gain * gflops * 1e9).cbrt() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_decides_the_order_and_flags_override_a_file() {
        let backend_config = allfold_linalg::BackendConfig::default();
        let memory_budget = MemoryBudget::of_machine(6, &backend_config).unwrap();
        let chosen = Overrides { memory: Some(MemoryTarget::Bytes(80 << 30)), ..Overrides::default() }
            .resolve(None, &memory_budget)
            .unwrap();
        assert_eq!((&chosen.grids[..], &chosen.nb[..], chosen.n[0] % 384), (&[[2, 3]][..], &[384][..], 0));
        assert!((0.95..1.0).contains(&(8.0 * (chosen.n[0] as f64).powi(2) / (80u64 << 30) as f64)));

        let overrides = Overrides { n: Some(1001), grid: Some([3, 1]), ..Overrides::default() };
        assert_eq!(
            overrides.resolve(Some(Input::new(5, 7, [1, 2])), &memory_budget).unwrap(),
            Input::new(1001, 7, [3, 1])
        );
    }
}
