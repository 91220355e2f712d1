//! Layouts, matrix products and LU factorisation, over a local back end.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod agreement;
mod api;
mod backend;
mod cpu;
mod dense;
mod equipment;
mod gemm;
mod gpu;
mod layout;
mod lu;
mod pivoting;
#[cfg(test)]
mod plain;
mod post;
mod ranges;
mod sample;
mod scalar;
mod session;
#[cfg(test)]
mod tests;
mod transfer;
mod view;

pub use agreement::agree;
pub use api::{Linalg, Lu, Matrix, MatrixMut};
pub use backend::Backend;
pub use cpu::{Blas, Cpu, FortranGemm, Vendor};
pub use equipment::{Equipment, Processor};
pub use gemm::{Plan, Problem};
pub use gpu::Device;
pub use layout::{Cyclic, Layout, Spread};
pub use lu::{Broadcast, Grid, Route, Shape, System, Times, Tuning, default_block};
pub use pivoting::{Recursion, Variant};
pub use sample::Sample;
pub use scalar::Scalar;
pub use session::{Report, Session};
pub use view::{Op, View, ViewMut};
