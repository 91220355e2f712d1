//! The region that the ranks of one node share, and the first cause of failure that it records.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use allfold_base::{Context, Error, Result, ensure};
use allfold_boot::{Group, decode, encode, share_descriptors};
use rustix::event::{EventfdFlags, eventfd};

use super::geometry::{Geometry, MAX_RANKS};
use super::presence::{Header, LONGEST_CAUSE, Presence};
use crate::mapping::{Mapping, anonymous_file};

/// One rank's view of the memory that a communicator has on this node.
#[derive(Debug)]
pub struct Node {
    pub(super) memory: Mapping,
    pub(super) geometry: Geometry,
    pub(super) local_rank: usize,
    /// Becomes readable, for good, on failure.
    alarm: OwnedFd,
    offered: Once,
}

impl Node {
    /// Maps the region. Every rank of `group` calls this.
    pub fn join(group: &dyn Group) -> Result<Self> {
        let (ranks, local_rank) = (group.topology().local_size(), group.topology().local_rank());
        let geometry = Geometry::new(ranks);
        let [file, alarm] = share_descriptors(group, || {
            ensure!(ranks <= MAX_RANKS, Unsupported, "a node can have {MAX_RANKS} ranks, not {ranks}");
            let alarm = eventfd(0, EventfdFlags::CLOEXEC).context("create an event descriptor")?;
            Ok([anonymous_file("allfold", geometry.len())?, alarm])
        })?;
        let memory = Mapping::new(&file, geometry.len()).inspect_err(|cause| group.fail(cause))?;
        let node = Self { memory, geometry, local_rank, alarm, offered: Once::new() };
        node.own().address.store(std::ptr::from_ref(node.own()) as u64, Relaxed);
        Ok(node)
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the region starts with a header, which is all atomics and valid as zeros.
        unsafe { &*self.memory.at(0).cast() }
    }

    /// The page of the rank with this place among the node's.
    #[inline]
    pub fn presence(&self, local: usize) -> &Presence {
        assert!(local < self.geometry.ranks);
        // SAFETY: the page is in the region. A presence is all atomics and valid as zeros.
        unsafe { &*self.memory.at(Geometry::presence(local)).cast() }
    }

    /// This rank's page.
    #[inline]
    pub fn own(&self) -> &Presence {
        self.presence(self.local_rank)
    }

    /// Whether any rank of the node has recorded a failure.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.header().failed.load(Relaxed) != 0
    }

    /// The first cause that any rank of the node has recorded.
    pub fn failure(&self) -> Option<Error> {
        let local = (self.header().failed.load(Acquire) as usize).checked_sub(1)?;
        Some(decode(&self.presence(local).read_cause()).unwrap_or_else(|garbled| garbled))
    }

    /// Records `cause` unless there was an earlier one, and raises the alarm.
    pub fn fail(&self, cause: &Error) {
        self.offered.call_once(|| {
            let text = cause.to_string();
            let end = (0..=LONGEST_CAUSE.min(text.len())).rfind(|&end| text.is_char_boundary(end));
            let short = Error::new(cause.kind(), &text[..end.unwrap_or(0)]);
            self.own().write_cause(&encode(&cause.rank().into_iter().fold(short, Error::with_rank)));
            // Pairs with the Acquire in `failure`. A rank that dies before this leaves nothing half done.
            let _ = self.header().failed.compare_exchange(0, self.local_rank as u32 + 1, Release, Relaxed);
            let _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes());
            self.own().wake();
        });
    }

    /// A descriptor that becomes readable when any rank of the node has called [`fail`](Self::fail).
    pub fn alarm(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }
}
