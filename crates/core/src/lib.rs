//! The error type, the settings, logging, element types, reduction loops, and how threads wait.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod backoff;
mod element;
pub mod env;
mod error;
mod fp8;
mod interrupt;
pub mod library;
pub mod log;
pub mod prefetch;
pub mod reduce;
mod settings;
pub mod sync;

pub use backoff::Backoff;
pub use element::{DataType, Element, ReduceOp};
pub use error::{Context, Error, ErrorKind, Result, exit_status_of, job_exit, reword};
pub use fp8::{F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz};
pub use half::{bf16, f16};
pub use interrupt::{check_interrupt, with_interrupt_check};
pub use num_complex::Complex;
pub use settings::{BlasChoice, DeviceChoice, NetworkChoice, ReduceOrder, Settings, TransportChoice};
