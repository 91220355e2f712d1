//! Read access to a segment's header and rank states, for its own ranks and for `allfold status`.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use allfold_bootstrap::decode;
use allfold_core::Error;

use super::layout::{MAX_RANKS, PAGE, ShmLayout};
use super::rank_state::{Header, RankState};
use crate::Mapping;

/// The header and the rank states of one communicator on this node.
#[derive(Debug)]
pub struct SegmentView {
    pub(super) memory: Mapping,
    pub(super) ranks: usize,
}

impl SegmentView {
    /// The name of a segment's memfd. It ends with the version of the layout.
    pub(super) const NAME: &str = "allfold-ranks-2";

    /// Maps the segment behind a link in `/proc/PID/fd`, if it is one and this user may open it.
    pub fn open(link: &Path) -> Option<Self> {
        (std::fs::read_link(link).ok()?.to_str()? == format!("/memfd:{} (deleted)", Self::NAME))
            .then_some(())?;
        let file = File::options().read(true).write(true).open(link).ok()?;
        let len = file.metadata().ok()?.len() as usize;
        let view = Self { memory: Mapping::new(&file, len).ok().filter(|_| len >= PAGE)?, ranks: 0 };
        let ranks = view.header().ranks.load(Relaxed) as usize;
        (ranks <= MAX_RANKS && ShmLayout::rank_state(ranks) <= len).then_some(Self { ranks, ..view })
    }

    #[inline]
    pub(super) fn header(&self) -> &Header {
        // SAFETY: the segment starts with a header, which has only atomics and is valid as zeros.
        unsafe { &*self.memory.at(0).cast() }
    }

    /// How many ranks the node has.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The state of the rank with this local index.
    #[inline]
    pub fn rank_state(&self, local: usize) -> &RankState {
        assert!(local < self.ranks);
        // SAFETY: the assertion keeps the offset within the segment. A `RankState` has only atomics, and is
        // valid as zeros.
        unsafe { &*self.memory.at(ShmLayout::rank_state(local)).cast() }
    }

    /// Whether any rank of the node has recorded a failure.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.header().failed.load(Relaxed) != 0
    }

    /// The first cause that any rank of the node has recorded.
    pub fn failure(&self) -> Option<Error> {
        // Pairs with the Release in `ShmSegment::fail`.
        let local = (self.header().failed.load(Acquire) as usize).checked_sub(1)?;
        Some(decode(&self.rank_state(local).read_cause()).unwrap_or_else(|garbled| garbled))
    }
}
