//! A rank's attachment to its node's shared-memory segment.
//!
//! All communicators of a job use one segment. A later job uses it too, if its ranks on this node are in
//! processes that have the segment already.

use std::fs::File;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};

use allfold_bootstrap::{
    ExitCallback, OobCollective, ProcessWatch, Registration, Topology, all_gather_result, random_id,
    share_descriptors, watch_edges,
};
use allfold_core::sync::{PerProcess, WeakList};
use allfold_core::{Context, Result, ensure};
use rustix::event::{EventfdFlags, eventfd};

use super::arena::Arena;
use super::cma;
use super::layout::{MAX_MEMBERS, ShmLayout};
use super::segment_view::SegmentView;
use super::send_buffers::SendBuffers;
use super::slots::SlotPool;
use crate::mapping::anonymous_file;

/// Called on the helper thread when some communicator of the segment has failed.
pub type AlarmCallback = dyn Fn() + Send + Sync;

static SEGMENTS: PerProcess<WeakList<ShmSegment>> = PerProcess::new();

/// One member's mapping of the segment, and what it has allocated there.
pub struct ShmSegment {
    /// It is the first field, so that it is dropped before the descriptor that it watches.
    alarm_watch: OnceLock<Registration>,
    /// The segment watches its members itself, since it can outlive the last job that had one of them.
    process_watches: OnceLock<(Arc<ExitCallback>, Vec<Arc<ProcessWatch>>)>,
    view: SegmentView,
    pub(super) rings: Arena,
    /// Which member this is.
    pub(super) own: usize,
    /// By member: its process id.
    pub(super) processes: Vec<u32>,
    pub(super) uses_cma: bool,
    /// An eventfd that is written whenever a communicator fails, and never read.
    alarm: OwnedFd,
    alarm_callbacks: WeakList<AlarmCallback>,
    pub(super) slot_pool: Mutex<SlotPool>,
    pub(super) send_buffers: Mutex<SendBuffers>,
}

impl ShmSegment {
    /// Finds or creates the segment for this node's ranks of `oob`, all of which call this. Also returns the
    /// member that each of those ranks is.
    pub fn attach(oob: &dyn OobCollective) -> Result<(Arc<Self>, Vec<usize>)> {
        let topology = oob.topology();
        let mut usable = Vec::new();
        for segment in SEGMENTS.get().live() {
            if let Some(members) = segment.members_for(topology.local_processes())
                && members[topology.local_rank()] == segment.own
            {
                usable.push((segment, members));
            }
        }
        let ids: Vec<Vec<u64>> =
            all_gather_result(oob, Ok(usable.iter().map(|(segment, _)| segment.id()).collect()))?;
        let is_common = |id: u64| topology.local_ranks().iter().all(|&rank| ids[rank].contains(&id));
        usable.retain(|(segment, _)| is_common(segment.id()));
        let existing = usable.into_iter().min_by_key(|(segment, _)| segment.id());

        // Creating is collective over all nodes, so one that needs no new segment takes part too.
        let any_lacks_one = all_gather_result(oob, Ok(existing.is_none()))?.contains(&true);
        let created = any_lacks_one.then(|| Self::create(oob)).transpose()?;
        Ok(existing.unwrap_or_else(|| {
            let segment = created.expect("this rank lacked one");
            SEGMENTS.get().add(&segment);
            (segment, (0..topology.local_size()).collect())
        }))
    }

    /// A different member for each of `processes`, in that process. `None` if there are not enough.
    fn members_for(&self, processes: &[u32]) -> Option<Vec<usize>> {
        let mut unused: Vec<Option<u32>> = self.processes.iter().copied().map(Some).collect();
        let take = |&process: &u32| {
            let member = unused.iter().position(|&other| other == Some(process))?;
            unused[member] = None;
            Some(member)
        };
        processes.iter().map(take).collect()
    }

    fn create(oob: &dyn OobCollective) -> Result<Arc<Self>> {
        let topology = oob.topology();
        let (members, own) = (topology.local_size(), topology.local_rank());
        let layout = ShmLayout::new(members);
        let [file, rings, alarm] = share_descriptors(oob, || {
            ensure!(
                members <= MAX_MEMBERS,
                Unsupported,
                "a node can have {MAX_MEMBERS} ranks, not {members}"
            );
            let file = anonymous_file(SegmentView::NAME, layout.fixed_len())?;
            let alarm = eventfd(0, EventfdFlags::CLOEXEC).context("create an event descriptor")?;
            Ok([file, anonymous_file("allfold-rings", 0)?, alarm])
        })?;
        let rings =
            Arena::new(File::from(rings), 0, members, layout.ring_bytes(), layout.rings_of_one_context());
        let map = || {
            let view = SegmentView::map(File::from(file), layout)?;
            rings.extent(0)?;
            let address = &view.member(own).address;
            address.store(address.as_ptr() as u64, Relaxed);
            if own == 0 {
                view.header().id.store(random_id()?, Relaxed);
                view.header().members.store(members as u32, Relaxed);
            }
            Ok(view)
        };
        let view: Result<SegmentView> = map();
        // After this exchange, every member has initialised its state.
        all_gather_result(oob, view.as_ref().map(drop).map_err(Clone::clone))?;
        let view = view?;
        let can_read = all_gather_result(oob, Ok(cma::can_read_peers(&view, topology.local_processes())))?;
        let segment = Arc::new(Self {
            alarm_watch: OnceLock::new(),
            process_watches: OnceLock::new(),
            view,
            rings,
            own,
            processes: topology.local_processes().to_vec(),
            uses_cma: topology.local_ranks().iter().all(|&rank| can_read[rank]),
            alarm,
            alarm_callbacks: WeakList::default(),
            slot_pool: Mutex::default(),
            send_buffers: Mutex::new(SendBuffers::new(own, &layout)),
        });
        let weak = Arc::downgrade(&segment);
        let on_alarm = move || {
            for callback in weak.upgrade().map(|segment| segment.alarm_callbacks.live()).unwrap_or_default() {
                callback();
            }
        };
        let watch = watch_edges(&segment.alarm, on_alarm).map(|watch| _ = segment.alarm_watch.set(watch));
        all_gather_result(oob, watch.and_then(|()| segment.watch_members(topology)))?;
        Ok(segment)
    }

    fn watch_members(self: &Arc<Self>, topology: &Topology) -> Result<()> {
        let weak = Arc::downgrade(self);
        let on_exit: Arc<ExitCallback> = Arc::new(move |process| {
            if let Some(segment) = weak.upgrade() {
                segment.mark_ended(process);
            }
        });
        let mut watches = Vec::new();
        for (&process, &pipe) in self.processes.iter().zip(topology.local_pipes()) {
            if process != std::process::id() {
                watches.extend(ProcessWatch::watch(process, pipe, &on_exit)?);
            }
        }
        let _ = self.process_watches.set((on_exit, watches));
        Ok(())
    }

    /// Calls `callback` after each failure of a communicator, for as long as it exists. One call may stand for
    /// several failures.
    pub fn on_alarm(&self, callback: &Arc<AlarmCallback>) {
        self.alarm_callbacks.add(callback);
    }

    pub(super) fn raise_alarm(&self) {
        let _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes());
    }

    /// Records that `process` has ended, so that no context slot is kept for its sake.
    fn mark_ended(&self, process: u32) {
        for member in (0..self.processes.len()).filter(|&member| self.processes[member] == process) {
            self.member(member).has_ended.store(true, Release);
        }
    }

    /// How many extents of context slots this process has mapped.
    pub fn mapped_extents(&self) -> usize {
        self.slots.mapped_extents()
    }

    /// Maps the first `count` extents of context slots. Opening a context can then not fail for lack of
    /// address space, if every rank's slot is in one of them.
    pub fn map_extents(&self, count: usize) -> Result<()> {
        (0..count).try_for_each(|extent| self.slots.extent(extent).map(drop))
    }
}

impl Deref for ShmSegment {
    type Target = SegmentView;

    #[inline]
    fn deref(&self) -> &SegmentView {
        &self.view
    }
}
