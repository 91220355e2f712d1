//! The transport between the ranks of one node.

mod call_names;
mod geometry;
mod loan;
mod node;
mod pen;
mod pool;
mod presence;
mod protocol;
mod region;
mod rings;

/// The atomics under [`protocol`]. Its model test puts loom's here.
use std::sync::atomic;

pub use call_names::{ApiCall, CallName};
pub use node::Node;
pub use pen::past_cache;
pub use presence::{HISTORY, Identity, Presence, Standing};
pub use region::Region;
pub(crate) use rings::Rings;
