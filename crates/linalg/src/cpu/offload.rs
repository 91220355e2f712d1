//! The choice of when a product of host matrices is offloaded to a GPU.

use std::cell::{Cell, RefCell};

use allfold_coll::{Communicator, agree};
use allfold_core::{DeviceChoice, Error, Result};

use super::Cpu;
use crate::Scalar;
use crate::backend::{Fp64, GemmArgs, LocalProduct, Progress};
use crate::config::GpuChoice;
use crate::gpu::Streamer;

/// A GPU is used when each rank has at least `MIN_WORK` multiply-adds to do, and there are at least
/// `MIN_REUSE` for each matrix element.
const MIN_WORK: f64 = 1e9;
const MIN_REUSE: f64 = 128.0;

/// Whether a product of this m, n and k is large enough for `ranks` to send it to GPUs by default.
pub fn is_worth_a_gpu(shape: [usize; 3], ranks: usize) -> bool {
    let [m, n, k] = shape.map(|size| size as f64);
    m * n * k >= (MIN_WORK * ranks as f64).max(MIN_REUSE * (m * n + m * k + n * k))
}

pub(super) struct Offload {
    /// `Cpu` once it is known that there is no GPU.
    choice: DeviceChoice,
    streamer: Option<RefCell<Streamer>>,
    active: bool,
    failure: Cell<Option<Error>>,
}

impl Offload {
    pub(super) fn new(choice: DeviceChoice) -> Self {
        Self { choice, streamer: None, active: false, failure: Cell::new(None) }
    }

    pub(super) fn name(&self) -> Option<String> {
        self.streamer.as_ref().filter(|_| self.active).map(|streamer| streamer.borrow().name.clone())
    }

    /// Takes the first failure since the last call.
    pub(super) fn outcome(&self) -> Result<()> {
        match self.failure.take() {
            Some(cause) => Err(cause),
            None => Ok(()),
        }
    }
}

impl Cpu {
    /// Sends all products through `streamer`.
    pub(crate) fn streaming(mut self, streamer: Streamer) -> Self {
        (self.offload.streamer, self.offload.active) = (Some(streamer.into()), true);
        self
    }

    /// Whether products go to a GPU.
    pub fn streams(&self) -> bool {
        self.offload.active
    }

    /// Whether a product of this m, n and k should go to the GPUs of `ranks`, if they have any.
    pub fn wants_gpu(&self, shape: [usize; 3], ranks: usize) -> bool {
        self.offload.choice == DeviceChoice::Gpu
            || (is_worth_a_gpu(shape, ranks) && self.offload.choice == DeviceChoice::Auto)
    }

    /// Chooses where a product of this m, n and k runs. `None` selects the CPU. The first product that is
    /// offloaded opens the GPU. Collective.
    pub fn prepare(&mut self, comm: &Communicator, shape: Option<[usize; 3]>) -> Result<()> {
        let wanted = shape.is_some_and(|shape| self.wants_gpu(shape, comm.size()));
        if wanted && self.offload.streamer.is_none() {
            match GpuChoice::choose(comm)? {
                Some(gpu) => {
                    self.offload.streamer = Some(agree(comm, Streamer::new(gpu.context, gpu.sharers))?.into())
                }
                None => self.offload.choice = DeviceChoice::Cpu,
            }
        }
        self.offload.active = wanted && self.offload.streamer.is_some();
        Ok(())
    }

    pub(super) fn stream<T: Scalar>(
        &self,
        product: GemmArgs<'_, T>,
        fp64: Fp64,
        progress: Progress<'_>,
    ) -> LocalProduct {
        let mut streamer = self.offload.streamer.as_ref().expect("it is active").borrow_mut();
        let outcome = self.offload.outcome().and_then(|()| streamer.gemm(self, product, fp64, progress));
        outcome.unwrap_or_else(|cause| {
            self.offload.failure.set(Some(cause));
            LocalProduct::default()
        })
    }
}
