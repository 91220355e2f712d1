//! What a worker knows of one communicator.

use std::ops::Range;
use std::sync::Arc;

use allfold_bootstrap::Topology;
use rustc_hash::FxHashMap;

use super::job::Directory;
use super::network::WorkerId;
use super::peer::Peer;
use crate::{Mapping, ShmContext};

/// The rank that has opened a context.
pub(super) struct Owner {
    pub shm: Arc<ShmContext>,
    pub topology: Arc<Topology>,
    pub directory: Arc<Directory>,
    /// By rank: its rank in the job, by which the directory lists it.
    pub job_ranks: Arc<[usize]>,
}

/// This rank's part of a window.
pub(super) struct WindowPart {
    pub memory: Arc<Mapping>,
    pub start: usize,
    pub len: usize,
}

/// A context exists from when this rank reserves its id until the rank drops the communicator. A message for
/// any other id is answered with [`Left`](super::wire::Kind::Left). The exception is a message from a rank that
/// is still forming the communicator: it creates the context, which keeps it until this rank comes.
#[derive(Default)]
pub(super) struct Context {
    pub id: u64,
    pub is_reserved: bool,
    /// `None` until the communicator is open.
    pub owner: Option<Owner>,
    /// Whether some peers may not have reserved the id yet.
    pub is_forming: bool,
    /// Once it is set, data is neither sent nor kept.
    pub is_cancelled: bool,
    pub has_left: bool,
    pub peers: FxHashMap<WorkerId, Box<Peer>>,
    pub windows: Vec<WindowPart>,
    /// Addresses of a GPU's memory, which only the network can read.
    pub on_gpu: Range<usize>,
    /// How many transfers may be touching memory that is not the worker's own.
    pub zero_copy_in_flight: usize,
}

impl Context {
    /// Only an open communicator sends or receives.
    pub(super) fn owner(&self) -> &Owner {
        self.owner.as_ref().expect("the communicator is open")
    }

    /// The state for `rank`, which uses `worker`. It is made on first use.
    pub(super) fn peer_or_new(&mut self, worker: WorkerId, rank: usize) -> &mut Peer {
        self.peers.entry(worker).or_insert_with(|| Box::new(Peer { rank, ..Peer::default() }))
    }
}
