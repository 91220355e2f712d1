//! Moves bytes between ranks: through shared memory on a node, and a network between nodes.
//!
//! A *channel* is an ordered stream of labelled messages from one rank to another. A *window* is
//! memory that other ranks put to, get from and update. Once they are set up nothing here blocks,
//! and nothing knows what the bytes mean.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod atomic;
mod channels;
mod copy;
mod mapping;
mod message;
mod net;
mod shm;
mod window;

pub use atomic::{Atomic, Update};
pub use channels::{Audience, Channels, Note, Port};
pub use copy::copy_whole;
pub use mapping::{Mapping, anonymous_file};
pub use message::{Arrival, Label, Lane, Lending, Target};
pub use net::{Net, check_descriptors, rdma_ports, ucx_offers};
pub use shm::{ApiCall, CallName, HISTORY, Identity, Node, Presence, Region, Standing, past_cache};
pub use window::{Access, Window};
