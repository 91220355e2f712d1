//! Choosing what the user left open.

use allfold_base::{Result, ensure};
use allfold_linalg::{Grid, default_block, with_backend};

use crate::sweep::measure_gemm;
use crate::{Input, Room};

/// How long a run should take if its size is left open, and the share of memory that it may then use.
const SECONDS: f64 = 60.0;
const SHARE: f64 = 0.8;
/// Stands in for a measurement where no rank runs.
const GFLOPS_PER_CORE: f64 = 50.0;
const GFLOPS_PER_GPU: f64 = 30_000.0;

/// How much of each node's memory to fill.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Budget {
    /// This share of what is usable, up to 1.
    Share(f64),
    /// This many bytes.
    Bytes(u64),
}

/// What the command line says. It overrides a file.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wishes {
    /// The order.
    pub n: Option<usize>,
    /// The block size.
    pub nb: Option<usize>,
    /// P and Q.
    pub grid: Option<[usize; 2]>,
    /// Decides the order, if that is not given.
    pub memory: Option<Budget>,
}

impl Wishes {
    /// The ranks that these wishes and a file call for, if they say.
    pub fn ranks(&self, file: Option<&Input>) -> Option<usize> {
        self.grid.map(|[p, q]| p * q).or(file.map(Input::ranks))
    }

    /// The runs to do. In a job that has started, it is collective and may measure the ranks' speed.
    pub fn settle(&self, file: Option<Input>, room: &Room<'_>) -> Result<Input> {
        let (has_file, depth) = (file.is_some(), room.equipment.depth());
        let mut input = file.unwrap_or_else(|| Input::new(0, depth, Grid::squarest(room.job_size())));
        input.grids = self.grid.map_or(input.grids, |grid| vec![grid]);
        input.nb = self.nb.map_or(input.nb, |nb| vec![nb]);
        let n = match (self.n, self.memory) {
            (Some(n), _) => n,
            (None, Some(budget)) => filling(budget, &input, room)?,
            (None, None) if has_file => return Ok(input),
            (None, None) => {
                let largest = filling(Budget::Share(SHARE), &input, room)?;
                largest.min(lasting(SECONDS, largest, &input, room)?)
            }
        };
        if !has_file && self.nb.is_none() {
            input.nb = vec![default_block(n, input.grids[0], depth)];
        }
        input.n = vec![if self.n.is_some() || n < input.nb[0] { n } else { n - n % input.nb[0] }];
        Ok(input)
    }
}

/// The order that fills a budget.
fn filling(budget: Budget, input: &Input, room: &Room<'_>) -> Result<usize> {
    let n = room.within(budget).largest_order(input)?;
    ensure!(
        n > 0,
        InvalidArgument,
        "the memory that may be used is too little for any problem on {} ranks",
        input.ranks()
    );
    Ok(n)
}

/// The order that takes about `seconds`. The measurement takes no more memory than a run of order `largest`.
fn lasting(seconds: f64, largest: usize, input: &Input, room: &Room<'_>) -> Result<usize> {
    let gflops = match room.comm {
        Some(comm) => {
            with_backend!(room.equipment.processor(comm), |backend| measure_gemm(comm, backend, largest))?
        }
        None if room.equipment.has_gpu() => {
            GFLOPS_PER_GPU * room.job_size().div_ceil(room.equipment.sharers()) as f64
        }
        None => GFLOPS_PER_CORE * allfold_host::cores().len() as f64,
    };
    let used = (input.ranks() as f64 / room.job_size() as f64).min(1.0);
    Ok((1.5 * seconds * 0.9 * used * gflops * 1e9).cbrt() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_decides_the_order_and_flags_override_a_file() {
        let equipment = allfold_linalg::Equipment::default();
        let room = Room::of_machine(6, &equipment).unwrap();
        let chosen = Wishes { memory: Some(Budget::Bytes(80 << 30)), ..Wishes::default() }
            .settle(None, &room)
            .unwrap();
        assert_eq!((&chosen.grids[..], &chosen.nb[..], chosen.n[0] % 384), (&[[2, 3]][..], &[384][..], 0));
        assert!((0.95..1.0).contains(&(8.0 * (chosen.n[0] as f64).powi(2) / (80u64 << 30) as f64)));

        let wishes = Wishes { n: Some(1001), grid: Some([3, 1]), ..Wishes::default() };
        assert_eq!(
            wishes.settle(Some(Input::new(5, 7, [1, 2])), &room).unwrap(),
            Input::new(1001, 7, [3, 1])
        );
    }
}
