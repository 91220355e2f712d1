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
//! A call that has run before starts to send while the signatures are being compared.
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
use allfold_gpu_runtime::Poller;

use self::commands::{Announcement, Commands};
use self::lane::Lane;
use self::program::CallPlan;
pub(crate) use self::resources::{ARENA_BYTES, Resources};
use crate::agreement::Agreement;
use crate::call::Signature;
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
    Running {
        lanes: Vec<Lane<'a>>,
        /// `None` once all ranks are known to have the same call.
        agreement: Option<Agreement>,
    },
}

/// The proxy thread's state.
pub(crate) struct HierarchicalCalls<'a> {
    comm: &'a Communicator,
    resources: &'a Resources,
    counters: &'a Counters,
    state: State<'a>,
    commands: Commands<'a>,
    poller: Poller,
    /// The plans whose slices have been agreed on. The most recently used comes first, so all ranks keep the same.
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
                self.begin(call)?;
            }
            State::Agreeing { call, plan, agreement } => {
                let Some(slices) = agreement.poll(self.comm, self.counters)? else { return Ok(false) };
                let (call, plan) = (*call, plan.clone());
                if slices.least < slices.greatest {
                    self.propose(call, slices.least as usize)?;
                } else {
                    self.run(call, plan);
                }
            }
            State::Running { lanes, agreement } => {
                let mut moved = self.commands.read_completions();
                if let Some(pending) = agreement
                    && pending.poll(self.comm, self.counters)?.is_some()
                {
                    (*agreement, moved) = (None, true);
                }
                for lane in lanes.iter_mut() {
                    moved |= lane.advance(&mut self.commands, &mut self.poller, agreement.is_none())?;
                    self.commands.flush();
                }
                self.poller.end_pass();
                if agreement.is_some() || !lanes.iter().all(Lane::is_finished) {
                    return Ok(moved);
                }
                self.state = State::Idle;
                self.counters.calls.fetch_add(1, Relaxed);
                self.commands.finish_call();
            }
        }
        Ok(true)
    }

    fn begin(&mut self, call: Announcement) -> Result<()> {
        let signature = Signature::unpack(call.signature);
        let cached = self.plans.iter().position(|plan| plan.signature == signature);
        let Some(plan) = cached.and_then(|index| self.plans.remove(index)) else {
            return self.propose(call, usize::MAX);
        };
        let slice = plan.slice as u64;
        self.run(call, plan);
        let State::Running { lanes, agreement } = &mut self.state else {
            unreachable!("it has just been set")
        };
        // The GPU can copy while this thread is in the network's system calls.
        for lane in lanes {
            lane.advance(&mut self.commands, &mut self.poller, false)?;
        }
        self.commands.flush();
        *agreement = Some(Agreement::start(self.comm, call.signature, slice)?);
        Ok(())
    }

    /// Plans `call` with the longest slice that fits this rank's buffers, up to `limit`, and proposes that.
    fn propose(&mut self, call: Announcement, limit: usize) -> Result<()> {
        let signature = Signature::unpack(call.signature);
        let plan = CallPlan::new(raw::layout(self.comm), self.comm.rank(), signature, limit)
            .ok_or_else(|| error!(Internal, "no schedule for the {signature} fits the GPU's buffers"))?;
        let agreement = Agreement::start(self.comm, call.signature, plan.slice as u64)?;
        self.state = State::Agreeing { call, plan: Rc::new(plan), agreement };
        Ok(())
    }

    fn run(&mut self, call: Announcement, plan: Rc<CallPlan>) {
        let lane = |index| Lane::new(self.resources, self.counters, call, plan.clone(), index);
        let lanes = (0..plan.lanes(call.is_in_place()).len()).map(lane).collect();
        self.state = State::Running { lanes, agreement: None };
        self.plans.push_front(plan);
        self.plans.truncate(CACHED_PLANS);
    }
}
