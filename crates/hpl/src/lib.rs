//! The Linpack benchmarks HPL and HPL-MxP: their input files, the generator, the residual and the report.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod case;
mod choice;
mod dat;
mod generator;
mod gmres;
mod input;
mod memory_budget;
mod mixed;
pub mod report;
mod residual;
mod sweep;

pub use case::{Case, Outcome};
pub use choice::{MemoryTarget, Overrides};
pub use input::{Benchmark, Input, Output};
pub use memory_budget::MemoryBudget;
pub use mixed::{Diagonal, Refinement};
pub use sweep::{Event, Runner, check_resources, idle_barrier, sweep};
