//! Communicators, and the algorithms of their collectives.
//!
//! To add a collective, name it in the engine's `Operation`, write its schedule under [`plan`], list that in
//! `plan::schedule` and `plan::candidates`, and add its constructor to `call.rs` and its safe form to
//! `typed.rs`.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod agreement;
mod buffer;
mod call;
mod communicator;
mod config;
mod counts_cache;
pub mod plan;
pub mod raw;
mod scope;
mod typed;

pub use agreement::{Dissenter, agree, agree_on};
pub use allfold_bootstrap::UniqueId;
pub use buffer::{Blocking, Buffer, NonBlocking, Request};
pub use communicator::{Communicator, with_threads};
pub use config::Config;
pub use scope::{Pending, Scope};
