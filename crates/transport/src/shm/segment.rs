//! The shared-memory segment of one communicator on one node, and the record of its first failure.

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, Release};

use allfold_bootstrap::{OobCollective, encode, share_descriptors};
use allfold_core::{Context, Error, Result, ensure, reword};
use rustix::event::{EventfdFlags, eventfd};

use super::layout::{MAX_RANKS, ShmLayout};
use super::rank_state::{Identity, LONGEST_CAUSE, RankState};
use super::segment_view::SegmentView;
use crate::mapping::{Mapping, anonymous_file};

/// One rank's mapping of the segment.
#[derive(Debug)]
pub struct ShmSegment {
    view: SegmentView,
    /// Kept open so that `allfold status` can find the segment.
    _file: OwnedFd,
    pub(super) layout: ShmLayout,
    pub(super) local_rank: usize,
    /// An eventfd that becomes readable when the communicator fails, and stays so.
    alarm: OwnedFd,
    failure_recorded: Once,
}

impl ShmSegment {
    /// Creates and maps the segment. Every rank of `oob` calls this.
    pub fn join(oob: &dyn OobCollective) -> Result<Self> {
        let (ranks, local_rank) = (oob.topology().local_size(), oob.topology().local_rank());
        let layout = ShmLayout::new(ranks);
        let [file, alarm] = share_descriptors(oob, || {
            ensure!(ranks <= MAX_RANKS, Unsupported, "a node can have {MAX_RANKS} ranks, not {ranks}");
            let alarm = eventfd(0, EventfdFlags::CLOEXEC).context("create an event descriptor")?;
            Ok([anonymous_file(SegmentView::NAME, layout.len())?, alarm])
        })?;
        let memory = Mapping::new(&file, layout.len()).map_err(|cause| oob.give_up(cause))?;
        let node = Self {
            view: SegmentView { memory, ranks },
            _file: file,
            layout,
            local_rank,
            alarm,
            failure_recorded: Once::new(),
        };
        let (rank, size) = (oob.topology().rank(), oob.topology().size());
        node.own().set_identity(Identity { rank, size, process: std::process::id() });
        node.header().ranks.store(ranks as u32, Relaxed);
        node.own().address.store(std::ptr::from_ref(node.own()) as u64, Relaxed);
        Ok(node)
    }

    /// This rank's state.
    #[inline]
    pub fn own(&self) -> &RankState {
        self.rank_state(self.local_rank)
    }

    /// Records `cause` unless there was an earlier one, and signals the eventfd.
    pub fn fail(&self, cause: &Error) {
        self.failure_recorded.call_once(|| {
            let text = cause.to_string();
            let end = (0..=LONGEST_CAUSE.min(text.len())).rfind(|&end| text.is_char_boundary(end));
            self.own().write_cause(&encode(&reword(cause, &text[..end.unwrap_or(0)])));
            // Pairs with the Acquire in `SegmentView::failure`. A rank that dies before this leaves nothing half done.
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

impl Deref for ShmSegment {
    type Target = SegmentView;

    #[inline]
    fn deref(&self) -> &SegmentView {
        &self.view
    }
}
