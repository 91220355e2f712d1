//! Transports: they move bytes between ranks, through shared memory on a node and through a network between
//! nodes.
//!
//! A *channel* is an ordered stream of tagged messages from one rank to another. A *window* is memory that
//! other ranks access with RMA (put, get and atomics). After set-up, no call here blocks, and none interprets
//! the bytes.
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

pub use atomic::{AmoOp, Atomic};
pub use channels::{Channels, Destinations, Endpoint, InlineMessage};
pub use copy::copy_untorn;
pub use mapping::{Mapping, anonymous_file};
pub use message::{InlinePeek, MatchTag, Received, RecvBuffer, VirtualChannel, ZeroCopy};
pub use net::{
    JobNetwork, Net, NetReservation, RmaMark, Sleeper, has_fast_network, ofi_offers, pinning_limit,
    rdma_ports, ucx_offers,
};
pub use shm::{
    AlarmCallback, ApiCall, CallName, EXCHANGE_BYTES, EXCHANGE_RANKS, Exchange, HISTORY, Identity, Pattern,
    RankState, RingHolder, SegmentView, ShmContext, ShmSegment, Slot, SlotId, StatusReport, copy_nontemporal,
    first_failure,
};
pub use window::{RmaOp, Window};
