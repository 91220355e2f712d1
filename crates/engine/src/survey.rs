//! What this user's communicators on this machine are doing, read from outside through `/proc`.
//! The ranks do nothing to be seen, so one that is stuck or stopped shows like any other.

use std::collections::HashSet;
use std::fs::DirEntry;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use allfold_base::Error;
use allfold_fabric::{Identity, Presence, Region};

use crate::Signature;
use crate::api_call::describe_call;

/// The ranks that one communicator has on this node.
#[derive(Debug)]
pub struct Sighting {
    /// In order.
    pub ranks: Vec<RankStatus>,
    /// The first cause, if it has failed.
    pub failure: Option<Error>,
}

/// Where one rank is.
#[derive(Debug)]
pub struct RankStatus {
    /// Who it is.
    pub identity: Identity,
    /// Whether it has finished with the communicator.
    pub departed: bool,
    /// Its latest collective that is over.
    pub finished: Option<String>,
    /// Its earliest that is not.
    pub current: Option<String>,
    /// Its long wait in words, if it is in one.
    pub waiting: Option<String>,
    /// The rank that keeps it waiting, directly or through others.
    pub awaited: Option<usize>,
}

impl RankStatus {
    fn of(presence: &Presence) -> Self {
        let (finished, begun) = (presence.finished(), presence.calls());
        let name = |number| match presence.recall(number).as_ref().and_then(Signature::of) {
            Some(signature) => describe_call(presence, number, &signature),
            None => format!("call {number}"),
        };
        Self {
            identity: presence.identity(),
            departed: presence.has_departed(),
            finished: (finished > 0).then(|| name(finished)),
            current: (begun > finished).then(|| name(finished + 1)),
            waiting: Some(presence.note()).filter(|note| !note.is_empty()),
            awaited: presence.blamed(),
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    folder.read_dir().into_iter().flatten().flatten()
}

/// Every communicator that a process of this user has open.
pub fn survey() -> Vec<Sighting> {
    // SAFETY: it takes nothing and cannot fail.
    let (user, mut seen) = (unsafe { libc::geteuid() }, HashSet::new());
    let processes =
        entries(Path::new("/proc")).filter(|entry| entry.metadata().is_ok_and(|about| about.uid() == user));
    let links = processes.flat_map(|process| entries(&process.path().join("fd"))).map(|link| link.path());
    let regions = links.filter_map(|link| {
        Region::open(&link).filter(|_| link.metadata().is_ok_and(|about| seen.insert(about.ino())))
    });
    let sight = |region: Region| {
        let ranks = (0..region.ranks()).map(|local| RankStatus::of(region.presence(local)));
        Sighting { ranks: ranks.filter(|rank| rank.identity.size > 0).collect(), failure: region.failure() }
    };
    regions.map(sight).filter(|sighting| !sighting.ranks.is_empty()).collect()
}
