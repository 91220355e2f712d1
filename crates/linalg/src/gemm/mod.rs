//! Distributed matrix products, after COSMA: planning them, and running the plans.

mod grids;
mod plan;
mod run;
mod strategy;

use std::time::Duration;

use allfold_core::DataType;

pub use self::grids::Summa;
pub use self::plan::Plan;
use crate::gpu::{Emulator, Streamer};
use crate::view::Op;

/// The sizes of a rank's two buffers, in elements.
#[derive(Clone, Copy)]
pub(crate) struct WorkspaceSize<N> {
    /// In the back end's memory.
    pub(crate) backend: N,
    /// In host staging, where messages are packed and unpacked.
    pub(crate) staging: N,
}

impl WorkspaceSize<f64> {
    fn total(self) -> f64 {
        self.backend + self.staging
    }
}

/// One rank's local products, in a distributed one.
#[derive(Clone, Copy, Debug, Default)]
pub struct LocalWork {
    /// Their multiply-adds.
    pub multiply_adds: f64,
    /// Their time.
    pub time: Duration,
    /// The part of it for which the CPU copied host matrices for a GPU.
    pub staging: Duration,
    /// Whether any was emulated on int8 tensor cores.
    pub is_emulated: bool,
}

/// All that a plan depends on, besides the layouts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// m, n and k.
    pub shape: [usize; 3],
    /// The operations on A and B.
    pub ops: [Op; 2],
    /// How many ranks there are.
    pub ranks: usize,
    /// Bytes in an element.
    pub element: usize,
    /// The most bytes that a rank may take besides its matrices.
    pub limit: Option<u64>,
    /// The smallest inner dimension k at which the back end runs at its full rate.
    pub kc: usize,
    /// Threads that pack operands for the embedded kernels.
    pub packing_threads: usize,
    /// Bytes of pinned host memory through which host matrices are copied to a GPU.
    pub offload_bytes: usize,
    /// Whether the ranks are on several nodes.
    pub networked: bool,
    /// Whether a plan may keep a matrix stationary on the caller's process grid.
    pub adapts: bool,
    /// Whether GPUs may emulate FP64.
    pub emulates: bool,
}

impl Problem {
    /// A plain product of `f64`, on a cluster with one thread per rank.
    pub fn new(shape: [usize; 3], ranks: usize) -> Self {
        let (ops, kc) = ([Op::None; 2], crate::cpu::KC);
        Self {
            shape,
            ops,
            ranks,
            element: 8,
            limit: None,
            kc,
            packing_threads: 1,
            offload_bytes: 0,
            networked: true,
            adapts: true,
            emulates: false,
        }
    }

    /// The same product on GPUs. With `host_matrices`, the operands are in host memory.
    #[must_use]
    pub fn on_gpus(self, host_matrices: bool) -> Self {
        if host_matrices {
            Self { kc: Streamer::KC, offload_bytes: Streamer::HOST_BYTES, ..self }
        } else {
            Self { kc: crate::gpu::KC, packing_threads: 0, ..self }
        }
    }

    /// The same product of `data_type`, with `ALLFOLD_FP64=emulated`. That affects only FP64 on GPUs.
    #[must_use]
    pub fn with_emulation(self, data_type: DataType) -> Self {
        let emulates = matches!(data_type, DataType::F64 | DataType::C64) && !self.is_on_cpu();
        if emulates { Self { kc: Emulator::KC, emulates, ..self } } else { self }
    }

    /// Which of m, n and k (0, 1, 2) are the stored rows and the stored columns of A, B or C.
    fn stored(&self, matrix: usize) -> [usize; 2] {
        [self.ops[0].orient([0, 2]), self.ops[1].orient([2, 1]), [0, 1]][matrix]
    }

    /// Whether the back end is a CPU, which reaches its full rate at a smaller k than a GPU.
    fn is_on_cpu(&self) -> bool {
        self.kc <= crate::cpu::KC
    }

    /// The flops that take as long as moving one element.
    fn word_cost(&self) -> f64 {
        if self.networked { 1000.0 } else { 100.0 }
    }
}
