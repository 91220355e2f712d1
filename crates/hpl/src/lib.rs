//! The Linpack benchmark: HPL.dat, the generator, the residual and the report.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod case;
mod choice;
mod dat;
mod generator;
mod input;
pub mod report;
mod residual;
mod room;
mod sweep;

pub use case::{Case, Outcome};
pub use choice::{Budget, Wishes};
pub use input::{Input, Output};
pub use room::Room;
pub use sweep::{Crew, Event, admit, sweep, wait_quietly};
