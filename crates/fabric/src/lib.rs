//! Moves bytes between ranks: through shared memory on a node, and a network between nodes.
//!
//! A *channel* is an ordered stream of labelled messages from one rank to another. Nothing here
//! blocks, and nothing knows what the bytes mean.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod channels;
mod mapping;
mod message;
mod shm;

pub use channels::{Audience, Channels, Port};
pub use mapping::{Mapping, anonymous_file};
pub use message::{Arrival, Label, Lane, Target};
pub use shm::{HISTORY, Node, Presence};
