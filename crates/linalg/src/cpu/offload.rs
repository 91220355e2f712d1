//! When the products of host matrices go to a GPU.

use std::cell::{Cell, RefCell};

use allfold_base::{DeviceChoice, Error, Result};
use allfold_coll::Communicator;

use super::Cpu;
use crate::backend::{Product, Progress};
use crate::equipment::Card;
use crate::gpu::Streamer;
use crate::{Scalar, agree};

/// A GPU pays if each rank has this many multiplications, and this many for each element of the matrices.
const LEAST_WORK: f64 = 1e9;
const LEAST_REUSE: f64 = 128.0;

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

    /// The first failure since the last time that this was asked.
    pub(super) fn outcome(&self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}

impl Cpu {
    /// Sends all products through `streamer`.
    pub(crate) fn streaming(mut self, streamer: Streamer) -> Self {
        (self.offload.streamer, self.offload.active) = (Some(streamer.into()), true);
        self
    }

    /// Whether products go to a GPU.
    pub(crate) fn streams(&self) -> bool {
        self.offload.active
    }

    /// Whether a product of this m, n and k would be worth a GPU for each of `ranks`.
    pub(crate) fn wants_gpu(&self, shape: [usize; 3], ranks: usize) -> bool {
        let [m, n, k] = shape.map(|size| size as f64);
        let large = m * n * k >= (LEAST_WORK * ranks as f64).max(LEAST_REUSE * (m * n + m * k + n * k));
        self.offload.choice == DeviceChoice::Gpu || (large && self.offload.choice == DeviceChoice::Auto)
    }

    /// Chooses where a product of this m, n and k runs, or with `None` stays on the cores. A GPU is
    /// opened for the first that wants one. Collective.
    pub fn prepare(&mut self, comm: &Communicator, shape: Option<[usize; 3]>) -> Result<()> {
        let wanted = shape.is_some_and(|shape| self.wants_gpu(shape, comm.size()));
        if wanted && self.offload.streamer.is_none() {
            match Card::choose(comm)? {
                Some(card) => {
                    self.offload.streamer =
                        Some(agree(comm, Streamer::new(card.context, card.sharers))?.into())
                }
                None => self.offload.choice = DeviceChoice::Cpu,
            }
        }
        self.offload.active = wanted && self.offload.streamer.is_some();
        Ok(())
    }

    pub(super) fn stream<T: Scalar>(&self, product: Product<'_, T>, progress: Progress<'_>) {
        let mut streamer = self.offload.streamer.as_ref().expect("it is active").borrow_mut();
        let outcome = self.offload.outcome().and_then(|()| streamer.gemm(self, product, progress));
        self.offload.failure.set(outcome.err());
    }
}
