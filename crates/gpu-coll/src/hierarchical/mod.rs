//! Hierarchical collectives, for long calls on several nodes.
//!
//! The proxy thread executes a [`device_schedule`](allfold_coll::plan::device_schedule). It drives the network,
//! and commands the worker kernel (`kernels/worker.cu`) to copy and to reduce.
//!
//! ```text
//!   worker kernel              proxy thread               a peer's proxy thread
//!        | -- announces the call -> | <- compare signatures -> |
//!        | <------ commands ------- | <------ messages ------> |    for each round
//!        | ------ completions ----> |                          |
//!        | <------- finish -------- |                          |
//! ```
//!
//! Within a node, a GPU writes a message into its peer's *inbox*, through peer memory. Between nodes, a
//! message goes through a staging buffer, which is in device memory if the network has GPUDirect RDMA.
//!
//! A piece of 1 MiB or more is divided between two *lanes*, each of which runs a schedule of its own. One lane's
//! messages are on the network while the other waits for the GPU.

mod commands;
mod lane;
mod program;
mod resources;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use allfold_coll::{Communicator, raw};
use allfold_core::{Result, error};

use self::commands::{Announcement, Commands};
use self::lane::Lane;
use self::program::CallPlan;
pub(crate) use self::resources::{ARENA_BYTES, Resources};
use crate::agreement::Agreement;
use crate::call::Signature;
use crate::host_message::Poller;
use crate::proxy::Counters;

/// A call is hierarchical if its pieces, and its largest buffer, have at least this many bytes. A shorter one
/// is staged: that takes a single exchange with the GPU, and the host's algorithms have fewer rounds.
const LEAST_PIECE_BYTES: usize = 32 << 10;
const LEAST_BUFFER_BYTES: usize = 256 << 10;
/// How many calls' plans are kept.
const CACHED_PLANS: usize = 32;

/// Whether a call among `size` ranks is long enough to be hierarchical.
pub(crate) fn is_long(signature: &Signature, size: usize) -> bool {
    let pieces = if signature.kind.scatters() || signature.kind.gathers() { size } else { 1 };
    signature.piece() >= LEAST_PIECE_BYTES && signature.piece() * pieces >= LEAST_BUFFER_BYTES
}

enum State<'a> {
    Idle,
    /// How long a slice can be depends on a rank's part in the schedule. Each proposes its longest, and plans
    /// again until all have the same.
    Agreeing {
        call: Announcement,
        plan: Rc<CallPlan>,
        agreement: Agreement,
    },
    Running(Vec<Lane<'a>>),
}

/// The proxy thread's state.
pub(crate) struct HierarchicalCalls<'a> {
    comm: &'a Communicator,
    resources: &'a Resources,
    counters: &'a Counters,
    state: State<'a>,
    commands: Commands<'a>,
    poller: Poller,
    /// The most recently used comes first.
    plans: VecDeque<Rc<CallPlan>>,
}

impl<'a> HierarchicalCalls<'a> {
    pub(crate) fn new(comm: &'a Communicator, resources: &'a Resources, counters: &'a Counters) -> Self {
        Self {
            comm,
            resources,
            counters,
            state: State::Idle,
            commands: Commands::new(resources.work_queues(), resources.blocks),
            poller: Poller::default(),
            plans: VecDeque::new(),
        }
    }

    pub(crate) fn is_in_a_call(&self) -> bool {
        !matches!(self.state, State::Idle)
    }

    /// Returns whether it has made progress.
    pub(crate) fn advance(&mut self) -> Result<bool> {
        match &mut self.state {
            State::Idle => {
                let Some(call) = self.commands.take_announcement() else { return Ok(false) };
                self.propose(call, usize::MAX)?;
            }
            State::Agreeing { call, plan, agreement } => {
                let Some(slices) = agreement.poll(self.comm, self.counters)? else { return Ok(false) };
                let call = *call;
                if slices.least < slices.greatest {
                    self.propose(call, slices.least as usize)?;
                } else {
                    let lane = |index| Lane::new(self.resources, self.counters, call, plan.clone(), index);
                    self.state = State::Running((0..plan.lanes.len()).map(lane).collect());
                }
            }
            State::Running(lanes) => {
                let mut moved = self.commands.read_completions();
                for lane in lanes.iter_mut() {
                    moved |= lane.advance(&mut self.commands, &mut self.poller)?;
                    self.commands.flush();
                }
                self.poller.end_pass();
                if !lanes.iter().all(Lane::is_finished) {
                    return Ok(moved);
                }
                self.state = State::Idle;
                self.counters.calls.fetch_add(1, Relaxed);
                self.commands.finish_call();
            }
        }
        Ok(true)
    }

    /// Plans `call` with the longest slice that fits this rank's buffers, up to `limit`, and proposes that.
    fn propose(&mut self, call: Announcement, limit: usize) -> Result<()> {
        let (signature, in_place) = (Signature::unpack(call.signature), call.send == call.recv);
        let is_for_call = |plan: &Rc<CallPlan>| (plan.signature, plan.in_place) == (signature, in_place);
        let cached = self.plans.iter().position(is_for_call).and_then(|index| self.plans.remove(index));
        let plan = cached.filter(|plan| plan.slice <= limit).or_else(|| {
            CallPlan::new(raw::layout(self.comm), self.comm.rank(), signature, in_place, limit).map(Rc::new)
        });
        let plan =
            plan.ok_or_else(|| error!(Internal, "no schedule for the {signature} fits the GPU's buffers"))?;
        self.plans.push_front(plan.clone());
        self.plans.truncate(CACHED_PLANS);
        let agreement = Agreement::start(self.comm, call.signature, plan.slice as u64)?;
        self.state = State::Agreeing { call, plan, agreement };
        Ok(())
    }
}
