//! Communicators and collectives.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod call;
mod communicator;
pub mod plan;
pub mod raw;
mod scope;
mod typed;

pub use allfold_boot::UniqueId;
pub use communicator::{Communicator, with_threads};
pub use scope::{Pending, Scope};
