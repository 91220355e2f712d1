//! One call of one routine, and the rule by which small calls are handed over to ScaLAPACK.

use std::cell::{Cell, OnceCell};

use allfold_core::Result;
use allfold_linalg::{Cpu, DistMatrix, GpuLeaders, Outcome, Routine, Scalar, Session, View, ViewMut};

use crate::blacs::{Blacs, Grid};
use crate::comm_cache::{self, CachedComm, Members};
use crate::settings::{Mode, Settings};
use crate::statistics::Record;

pub(crate) struct Call<'a> {
    /// In capitals, as PBLAS reports it.
    pub routine: &'static str,
    pub blacs: &'static Blacs,
    /// Makes the same call of ScaLAPACK's own routine. Returns false if the program has none.
    original: &'a dyn Fn() -> bool,
    record: Cell<Record>,
}

/// The size of a call. It depends only on arguments that all processes pass alike.
#[derive(Clone, Copy)]
pub(crate) struct Size {
    /// The m, n and k of a product that is as much work.
    like_product: [usize; 3],
    /// Real floating-point operations.
    flops: f64,
    /// The fewest processes on which it is too small to gain, which is 0 if it is too thin on any.
    too_many_processes: f64,
}

/// Below this order in any dimension, ScaLAPACK's panels are as wide as ours can be.
const THIN: i64 = 128;

impl Size {
    /// A routine that has `share` of the multiply-adds of a product of these sizes.
    fn new<T: Scalar>(sizes @ [m, n, k]: [i64; 3], share: f64, too_many_processes: f64) -> Self {
        Self {
            like_product: [m, n, (share * k as f64) as i64].map(|size| size.max(0) as usize),
            flops: 2.0 * (T::PARTS * T::PARTS) as f64 * share * volume(sizes),
            too_many_processes,
        }
    }

    /// A general product. With a long k even a thin one gains, since its operands then stay where they are.
    pub(crate) fn product<T: Scalar>(sizes @ [m, n, k]: [i64; 3]) -> Self {
        let is_thin = m.min(n).min(k) < THIN && k / 8 < m.max(n);
        Self::new::<T>(sizes, 1.0, if is_thin { 0.0 } else { volume(sizes) / 2e6 })
    }

    /// A blocked routine that has `share` of the multiply-adds of a product of these sizes.
    pub(crate) fn blocked<T: Scalar>(sizes: [i64; 3], share: f64) -> Self {
        let is_thin = sizes.iter().any(|&size| size < THIN);
        Self::new::<T>(sizes, share, if is_thin { 0.0 } else { volume(sizes) / 5e7 })
    }

    /// A tridiagonal reduction. Every process repeats some of its work.
    pub(crate) fn reduction<T: Scalar>(n: i64) -> Self {
        Self::new::<T>([n; 3], 2.0 / 3.0, n as f64 / THIN as f64)
    }

    pub(crate) fn transposition([m, n]: [i64; 2]) -> Self {
        Self::new::<f32>([m, n, 0], 1.0, if m.min(n) < THIN { 0.0 } else { volume([m, n, 1]) / 1e4 })
    }

    /// The GPUs of the `session`'s ranks, if it has any and the call is large enough for them. Collective.
    pub(crate) fn gpus<'a>(
        self,
        session: &Session,
        cpu: &Cpu,
        leaders: &'a mut OnceCell<Option<GpuLeaders>>,
    ) -> Result<Option<&'a mut GpuLeaders>> {
        if !cpu.wants_gpu(self.like_product, session.comm().size()) {
            return Ok(None);
        }
        if leaders.get().is_none() {
            *leaders = GpuLeaders::new(session.comm())?.into();
        }
        Ok(leaders.get_mut().and_then(Option::as_mut))
    }

    /// The same call, for a routine whose operations depend on the data.
    pub(crate) fn without_rate(self) -> Self {
        Self { flops: 0.0, ..self }
    }

    /// The same call, but if `is_ours` it is never handed over.
    pub(crate) fn kept_if(self, is_ours: bool) -> Self {
        if is_ours { Self { too_many_processes: f64::INFINITY, ..self } } else { self }
    }
}

fn volume(sizes: [i64; 3]) -> f64 {
    sizes.iter().map(|&size| size.max(0) as f64).product()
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
    /// grid decides alike, without communicating.
    pub(crate) fn hand_over_if_small(&self, context: i64, size: Size) -> bool {
        let Some(grid) = self.blacs.grid(context) else { return false };
        self.record.update(|record| Record { flops: size.flops, is_rank_0: grid.rank() == 0, ..record });
        Settings::get(self.routine).mode == Mode::On
            && grid.size() as f64 >= size.too_many_processes
            && self.hand_over()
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
        let CachedComm { session, cpu, leaders } = cached;
        cpu.prepare(session.comm(), None)?;
        if let Some(leaders) = size.gpus(session, cpu, leaders)?
            && let Some(outcome) = leaders.run((session, cpu), routine, inputs, &mut output)?
        {
            self.note_gpu(false);
            return Ok(outcome);
        }
        routine.run(session, cpu, inputs, output)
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
