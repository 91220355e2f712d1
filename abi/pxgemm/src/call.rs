//! One call of one routine: where it runs, and what the table of calls records of it.

use std::cell::Cell;

use allfold_core::Result;
use allfold_linalg::{DistMatrix, Outcome, Routine, Scalar, View, ViewMut, is_worth_a_gpu};

use crate::blacs::{Blacs, Grid};
use crate::comm_cache::{self, CachedComm, Members};
use crate::settings::{Mode, Settings};
use crate::size::Size;
use crate::statistics::Record;

pub(crate) struct Call<'a> {
    /// In capitals, as PBLAS reports it.
    pub routine: &'static str,
    pub blacs: &'static Blacs,
    /// Makes the same call of ScaLAPACK's own routine. Returns false if the program has none.
    original: &'a dyn Fn() -> bool,
    record: Cell<Record>,
}

impl Call<'_> {
    /// Runs `body`, or only `original` if the library is turned off.
    pub(crate) fn enter(routine: &'static str, original: &dyn Fn() -> bool, body: &dyn Fn(&Call<'_>)) {
        if Settings::get(routine).mode == Mode::Off && original() {
            return;
        }
        let call = Call { routine, blacs: Blacs::get(routine), original, record: Record::start().into() };
        body(&call);
        call.record.get().finish(routine);
    }

    /// Makes the same call of ScaLAPACK's own routine. Returns false if the program has none.
    pub(crate) fn hand_over(&self) -> bool {
        let is_handed_over = (self.original)();
        self.record.update(|record| Record { is_handed_over, ..record });
        is_handed_over
    }

    /// Hands the call over if it is too small or thin to gain, and returns whether it has. Every process of the
    /// grid decides alike. They communicate only if the call is large enough for GPUs, to learn whether they
    /// have any.
    pub(crate) fn hand_over_if_small(&self, context: i64, size: Size) -> bool {
        let Some(grid) = self.blacs.grid(context) else { return false };
        self.record.update(|record| Record { flops: size.flops, is_rank_0: grid.rank() == 0, ..record });
        if Settings::get(self.routine).mode != Mode::On || size.gains_on(grid.shape) {
            return false;
        }
        let mut has_gpus = false;
        if size.for_gpus.is_some_and(|shape| is_worth_a_gpu(shape, grid.size())) {
            // Processes that cannot connect have no GPUs in common.
            let _ = comm_cache::with(&grid, self.routine, |cached| {
                cached.gpus_for(size).map(|gpus| has_gpus = gpus.is_some())
            });
        }
        !has_gpus && self.hand_over()
    }

    /// Runs `work` with the communicator of `grid`. If none can be created, it falls back to ScaLAPACK.
    pub(crate) fn run(&self, grid: &Grid, work: impl FnOnce(&mut CachedComm) -> Result<()>) {
        self.record.update(|record| Record { is_rank_0: grid.rank() == 0, ..record });
        if let Err(cause) = comm_cache::with(grid, self.routine, work) {
            comm_cache::fall_back(grid, self.routine, &cause, || self.hand_over());
        }
    }

    /// Notes for the table that a GPU has done the work.
    pub(crate) fn note_gpu(&self, is_emulated: bool) {
        self.record.update(|record| Record { is_on_gpu: true, is_emulated, ..record });
    }

    /// Runs a blocked routine: on the GPUs if it is large enough and fits there, and otherwise on the CPUs.
    pub(crate) fn compute<T: Scalar>(
        &self,
        cached: &mut CachedComm,
        (routine, size): (Routine<'_, T>, Size),
        inputs: &[DistMatrix<View<'_, T>>],
        mut output: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<Outcome> {
        cached.cpu.prepare(cached.session.comm(), None)?;
        if let Some((leaders, host)) = cached.gpus_for(size)?
            && let Some(outcome) = leaders.run(host, routine, inputs, &mut output)?
        {
            self.note_gpu(false);
            return Ok(outcome);
        }
        routine.run(&mut cached.session, &cached.cpu, inputs, output)
    }

    /// [`run`](Self::run) and [`compute`](Self::compute), for a routine that has no outcome but its output.
    pub(crate) fn run_blocked<T: Scalar>(
        &self,
        grid: &Grid,
        routine: (Routine<'_, T>, Size),
        inputs: &[DistMatrix<View<'_, T>>],
        output: DistMatrix<ViewMut<'_, T>>,
    ) {
        self.run(grid, |cached| self.compute(cached, routine, inputs, output).map(drop));
    }
}
