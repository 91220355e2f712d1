//! The shared-memory transport, between the ranks of one node.

mod adaptive_copy;
mod arena;
mod call_names;
mod cell;
mod chunk_pool;
mod cma;
mod context;
mod exchange;
mod layout;
mod multicast;
mod rank_state;
mod rings;
mod segment;
mod segment_view;
mod send_buffers;
mod slots;
mod spsc;

/// The atomics that [`spsc`] uses. The loom test substitutes its own.
use std::sync::atomic;

pub use adaptive_copy::copy_nontemporal;
pub use call_names::{ApiCall, CallName};
pub use context::ShmContext;
pub use exchange::{EXCHANGE_BYTES, EXCHANGE_RANKS, Exchange, Pattern};
pub(crate) use multicast::MulticastRings;
pub use rank_state::{HISTORY, Identity, RankState, StatusReport, first_failure};
pub(crate) use rings::{Rings, SendMode};
pub use segment::{AlarmCallback, ShmSegment};
pub use segment_view::SegmentView;
pub use send_buffers::RingHolder;
pub use slots::{Slot, SlotId};
