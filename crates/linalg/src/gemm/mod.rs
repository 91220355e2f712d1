//! Distributed matrix products: planning them, and carrying plans out.

mod grids;
mod plan;
mod run;
mod strategy;

pub use self::plan::Plan;
use crate::gpu::Streamer;
use crate::view::Op;

/// All that a plan depends on, besides the layouts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// m, n and k.
    pub shape: [usize; 3],
    /// How A and B are taken.
    pub ops: [Op; 2],
    /// How many ranks there are.
    pub ranks: usize,
    /// Bytes in an element.
    pub element: usize,
    /// The most bytes that a rank may take besides its matrices.
    pub limit: Option<u64>,
    /// The least depth at which the back end runs at its full rate.
    pub depth: usize,
    /// Threads that pack operands for the embedded kernels.
    pub packing_threads: usize,
    /// Bytes through which operands pass to a GPU.
    pub staging: usize,
    /// Whether the ranks are on several nodes.
    pub networked: bool,
    /// Whether a division may follow the caller's layout.
    pub adapts: bool,
}

impl Problem {
    /// A plain product of `f64`, on a cluster with one thread a rank.
    pub fn new(shape: [usize; 3], ranks: usize) -> Self {
        let (ops, depth) = ([Op::None; 2], crate::cpu::DEPTH);
        Self {
            shape,
            ops,
            ranks,
            element: 8,
            limit: None,
            depth,
            packing_threads: 1,
            staging: 0,
            networked: true,
            adapts: true,
        }
    }

    /// The same product on GPUs. With `host_matrices`, the operands stream through them.
    #[must_use]
    pub fn on_gpus(self, host_matrices: bool) -> Self {
        if host_matrices {
            Self { depth: Streamer::DEPTH, staging: Streamer::HOST_BYTES, ..self }
        } else {
            Self { depth: crate::gpu::DEPTH, packing_threads: 0, ..self }
        }
    }

    /// The dimensions of the stored rows and columns of A, B or C.
    fn stored(&self, matrix: usize) -> [usize; 2] {
        [self.ops[0].orient([0, 2]), self.ops[1].orient([2, 1]), [0, 1]][matrix]
    }

    /// A GPU needs deeper products for its full rate.
    fn is_on_cpu(&self) -> bool {
        self.depth <= crate::cpu::DEPTH
    }

    /// The flops that take as long as moving one element.
    fn word_cost(&self) -> f64 {
        if self.networked { 1000.0 } else { 100.0 }
    }
}
