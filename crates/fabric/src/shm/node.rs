//! The region that the ranks of one node share, and the first cause of failure that it records.

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, Release};

use allfold_base::{Context, Error, Result, ensure, reword};
use allfold_boot::{Group, encode, share_descriptors};
use rustix::event::{EventfdFlags, eventfd};

use super::geometry::{Geometry, MAX_RANKS};
use super::presence::{Identity, LONGEST_CAUSE, Presence};
use super::region::Region;
use crate::mapping::{Mapping, anonymous_file};

/// One rank's view of the memory that a communicator has on this node.
#[derive(Debug)]
pub struct Node {
    region: Region,
    /// Kept open so that `allfold status` can find the region.
    _file: OwnedFd,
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
            Ok([anonymous_file(Region::NAME, geometry.len())?, alarm])
        })?;
        let memory = Mapping::new(&file, geometry.len()).map_err(|cause| group.give_up(cause))?;
        let node = Self {
            region: Region { memory, ranks },
            _file: file,
            geometry,
            local_rank,
            alarm,
            offered: Once::new(),
        };
        let (rank, size) = (group.topology().rank(), group.topology().size());
        node.own().introduce(Identity { rank, size, process: std::process::id() });
        node.header().ranks.store(ranks as u32, Relaxed);
        node.own().address.store(std::ptr::from_ref(node.own()) as u64, Relaxed);
        Ok(node)
    }

    /// This rank's page.
    #[inline]
    pub fn own(&self) -> &Presence {
        self.presence(self.local_rank)
    }

    /// Records `cause` unless there was an earlier one, and raises the alarm.
    pub fn fail(&self, cause: &Error) {
        self.offered.call_once(|| {
            let text = cause.to_string();
            let end = (0..=LONGEST_CAUSE.min(text.len())).rfind(|&end| text.is_char_boundary(end));
            self.own().write_cause(&encode(&reword(cause, &text[..end.unwrap_or(0)])));
            // Pairs with the Acquire in `Region::failure`. A rank that dies before this leaves nothing half done.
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

impl Deref for Node {
    type Target = Region;

    #[inline]
    fn deref(&self) -> &Region {
        &self.region
    }
}
