//! Layouts, level-3 BLAS and factorisations, over a local back end.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod api;
mod backend;
mod blocked;
mod config;
mod cpu;
mod dense;
mod flags;
mod gemm;
mod generated;
mod gpu;
mod layout;
mod leaders;
mod lu;
mod pivoting;
mod ranges;
#[cfg(test)]
mod reference;
mod requests;
mod sample;
mod scalar;
mod session;
#[cfg(test)]
mod tests;
mod transfer;
mod view;

pub use api::{Linalg, Lu, Matrix, MatrixMut};
pub use backend::Backend;
pub use blocked::{Outcome, Routine, Symmetry, Triangular, TriangularOptions, Tridiagonal};
pub use config::{AnyBackend, BackendConfig};
pub use cpu::{Blas, CoreBinding, Cpu, FortranGemm, Vendor, core_bindings, is_worth_a_gpu};
pub use flags::{Diag, Side, Uplo};
pub use gemm::{LocalWork, Plan, Problem, Summa};
pub use generated::{GeneratedMatrix, GeneratedRow};
pub use gpu::GpuBackend;
pub use layout::{Cyclic, DistMatrix, Layout};
pub use leaders::GpuLeaders;
pub use lu::{
    BcastTopology, Broadcast, Grid, Method, Pivots, RankBytes, Shape, System, Times, Tuning, default_block,
};
pub use pivoting::{Recursion, Variant};
pub use sample::Sample;
pub use scalar::Scalar;
pub use session::{Report, Session};
pub use view::{Op, View, ViewMut};
