//! Symmetric memory: each object has the same offset on every rank, and any rank may access it.
//!
//! [`SymmetricMemory`] works on raw addresses, for the C interfaces. [`Heap`] and [`Symmetric`] are its safe form.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod allocation;
mod arena;
pub mod ending;
mod executable;
mod fork;
mod lock;
mod safe;
mod size;
mod statics;
mod symmetric_memory;
mod team;
mod wait;
mod write_barrier;

pub use allfold_engine::{AmoOp, Atomic, Awaited, Completion};
pub use allocation::check_same;
pub use arena::Arena;
pub use safe::{Heap, Symmetric, Word};
pub use size::HeapSize;
pub use statics::prepare_statics;
pub use symmetric_memory::{Strides, SymmetricMemory};
pub use team::{Combine, Members, Prefix, Team};
pub use wait::{Comparison, Condition, Values};
