//! A node's shared memory, as its ranks and an onlooker both read it.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use allfold_base::Error;
use allfold_boot::decode;

use super::geometry::{Geometry, MAX_RANKS, PAGE};
use super::presence::{Header, Presence};
use crate::Mapping;

/// The header and the ranks' pages of one communicator on this node.
#[derive(Debug)]
pub struct Region {
    pub(super) memory: Mapping,
    pub(super) ranks: usize,
}

impl Region {
    /// The name of a region's file, which has the version of its layout.
    pub(super) const NAME: &str = "allfold-ranks-2";

    /// The region behind a link in `/proc/PID/fd`, if that is one and the user may open it.
    pub fn open(link: &Path) -> Option<Self> {
        (std::fs::read_link(link).ok()?.to_str()? == format!("/memfd:{} (deleted)", Self::NAME))
            .then_some(())?;
        let file = File::options().read(true).write(true).open(link).ok()?;
        let len = file.metadata().ok()?.len() as usize;
        let region = Self { memory: Mapping::new(&file, len).ok().filter(|_| len >= PAGE)?, ranks: 0 };
        let ranks = region.header().ranks.load(Relaxed) as usize;
        (ranks <= MAX_RANKS && Geometry::presence(ranks) <= len).then_some(Self { ranks, ..region })
    }

    #[inline]
    pub(super) fn header(&self) -> &Header {
        // SAFETY: the region starts with a header, which is all atomics and valid as zeros.
        unsafe { &*self.memory.at(0).cast() }
    }

    /// How many ranks the node has.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The page of the rank with this place among the node's.
    #[inline]
    pub fn presence(&self, local: usize) -> &Presence {
        assert!(local < self.ranks);
        // SAFETY: the page is in the region. A presence is all atomics and valid as zeros.
        unsafe { &*self.memory.at(Geometry::presence(local)).cast() }
    }

    /// Whether any rank of the node has recorded a failure.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.header().failed.load(Relaxed) != 0
    }

    /// The first cause that any rank of the node has recorded.
    pub fn failure(&self) -> Option<Error> {
        // Pairs with the Release in `Node::fail`.
        let local = (self.header().failed.load(Acquire) as usize).checked_sub(1)?;
        Some(decode(&self.presence(local).read_cause()).unwrap_or_else(|garbled| garbled))
    }
}
