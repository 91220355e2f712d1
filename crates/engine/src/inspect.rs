//! The data for `allfold status`: what this user's communicators on this machine are doing. It maps their
//! segments through `/proc`, so it works even if a rank is stuck or stopped.

use std::collections::HashSet;
use std::fs::DirEntry;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use allfold_core::Error;
use allfold_transport::{Identity, RankState, SegmentView, first_failure};

use crate::Signature;
use crate::api_call::describe_call;

/// The ranks that one communicator has on this node.
#[derive(Debug)]
pub struct CommSnapshot {
    /// In order.
    pub ranks: Vec<RankStatus>,
    /// The first cause, if it has failed.
    pub failure: Option<Error>,
}

/// The state of one rank.
#[derive(Debug)]
pub struct RankStatus {
    /// Its rank number and process id.
    pub identity: Identity,
    /// Whether it has finished with the communicator.
    pub departed: bool,
    /// Its latest completed collective.
    pub finished: Option<String>,
    /// Its oldest incomplete collective.
    pub current: Option<String>,
    /// Its long wait in words, if it is in one.
    pub waiting: Option<String>,
    /// The rank that keeps it waiting, directly or through others.
    pub awaited: Option<usize>,
}

impl RankStatus {
    fn of(rank_state: &RankState) -> Self {
        let (finished, begun) = (rank_state.finished(), rank_state.calls());
        let name = |number| match rank_state.tag_of_call(number).as_ref().and_then(Signature::of) {
            Some(signature) => describe_call(rank_state, number, &signature),
            None => format!("call {number}"),
        };
        Self {
            identity: rank_state.identity(),
            departed: rank_state.has_departed(),
            finished: (finished > 0).then(|| name(finished)),
            current: (begun > finished).then(|| name(finished + 1)),
            waiting: Some(rank_state.note()).filter(|note| !note.is_empty()),
            awaited: rank_state.blocked_on(),
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    folder.read_dir().into_iter().flatten().flatten()
}

/// Every communicator that a process of this user has open.
pub fn inspect() -> Vec<CommSnapshot> {
    let (user, mut seen) = (rustix::process::geteuid().as_raw(), HashSet::new());
    let processes =
        entries(Path::new("/proc")).filter(|entry| entry.metadata().is_ok_and(|about| about.uid() == user));
    let mut snapshots = Vec::new();
    for link in processes.flat_map(|process| entries(&process.path().join("fd"))) {
        let Some(segment) = SegmentView::open(&link.path()).filter(|segment| seen.insert(segment.id()))
        else {
            continue;
        };
        for states in segment.contexts() {
            let failure = first_failure(states[0], |local| states.get(local).copied());
            snapshots.push(CommSnapshot { ranks: states.into_iter().map(RankStatus::of).collect(), failure });
        }
    }
    snapshots
}
