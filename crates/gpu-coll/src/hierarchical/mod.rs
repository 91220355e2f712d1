//! Hierarchical collectives, for long calls on several nodes.
//!
//! The proxy thread executes a [`device_schedule`](allfold_coll::plan::device_schedule). It drives the network,
//! and commands the worker kernel (`kernels/worker.cu`) to copy and to reduce.
//!
//! ```text
//!   worker kernel              proxy thread               a peer's proxy thread
//!        | -- announces the call -> | <-- agree on a slice --> |    if the call is new
//!        | <------ commands ------- | <------ messages ------> |    for each round
//!        | ------ completions ----> |                          |
//!        | <------- finish -------- |                          |    right behind the last commands
//!        |                          | ------- messages ------> |    while the next kernel starts
//! ```
//!
//! A call that has run before waits for no rank but those whose data or room it needs, so successive broadcasts and
//! reduces overlap. Each message carries the call's signature: see [`CallLog`].
//!
//! Within a node, a GPU writes a message into its peer's *inbox*, through peer memory. Between nodes, a
//! message goes through a staging buffer, which is in device memory if the network has GPUDirect RDMA.
//!
//! A piece of 1 MiB or more is divided among two or three *lanes*, each of which runs a schedule of its own. One
//! lane's messages are on the network while another waits for the GPU.

mod binder;
mod commands;
mod fusion;
mod lane;
mod program;
mod resources;
mod slice_agreement;

use std::collections::VecDeque;
use std::rc::Rc;

use allfold_coll::Communicator;
use allfold_coll::raw::{self, RecordedCall};
use allfold_core::{Result, error};
use allfold_gpu_runtime::Poller;

use self::commands::{Announcement, Commands};
use self::lane::Lane;
use self::program::{CallPlan, Program};
pub(crate) use self::resources::{ARENA_BYTES, Resources};
use self::slice_agreement::SliceAgreement;
use crate::call::Signature;
use crate::proxy::{CallLog, Counters};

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

/// A call that the kernel has begun, and that has been recorded.
#[derive(Clone, Copy)]
struct ActiveCall {
    announced: Announcement,
    recorded: RecordedCall,
}

enum State<'a> {
    Idle,
    /// How long a slice can be depends on a rank's part in the schedule. Each proposes its longest, and plans
    /// again until all have the same.
    Agreeing {
        call: ActiveCall,
        plan: Rc<CallPlan>,
        agreement: SliceAgreement,
    },
    Running {
        lanes: Vec<Lane<'a>>,
        /// Whether the kernel has been told to end after its commands. The last messages are sent without it.
        has_released_kernel: bool,
    },
}

/// The proxy thread's state.
pub(crate) struct HierarchicalCalls<'a> {
    comm: &'a Communicator,
    resources: &'a Resources,
    counters: &'a Counters,
    log: &'a CallLog<'a>,
    state: State<'a>,
    commands: Commands<'a>,
    poller: Poller,
    /// The plans whose slices have been agreed on. The most recently used comes first, so all ranks keep the same.
    plans: VecDeque<Rc<CallPlan>>,
}

impl<'a> HierarchicalCalls<'a> {
    pub(crate) fn new(
        comm: &'a Communicator,
        resources: &'a Resources,
        counters: &'a Counters,
        log: &'a CallLog<'a>,
    ) -> Self {
        Self {
            comm,
            resources,
            counters,
            log,
            state: State::Idle,
            commands: Commands::new(resources.work_queues(), resources.blocks),
            poller: Poller::default(),
            plans: VecDeque::new(),
        }
    }

    /// Whether a kernel has begun a call, and has not done all its work.
    pub(crate) fn is_in_a_call(&self) -> bool {
        match self.state {
            State::Idle => false,
            State::Running { has_released_kernel: true, .. } => !self.commands.have_all_completed(),
            State::Agreeing { .. } | State::Running { .. } => true,
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    /// Returns whether it has made progress. It takes a new call only if it `may_begin`.
    pub(crate) fn advance(&mut self, may_begin: bool) -> Result<bool> {
        match &mut self.state {
            State::Idle if !may_begin => return Ok(false),
            State::Idle => {
                let Some(announced) = self.commands.take_announcement() else { return Ok(false) };
                self.begin(announced)?;
            }
            State::Agreeing { call, plan, agreement } => {
                let Some(slices) = agreement.poll()? else { return Ok(false) };
                let (call, plan) = (*call, plan.clone());
                if slices.start() < slices.end() {
                    self.propose(call, *slices.start())?;
                } else {
                    self.run(call, plan);
                }
            }
            State::Running { lanes, has_released_kernel } => {
                let mut moved = false;
                for index in 0..lanes.len() {
                    // The GPU gets its commands first, and works on them while this thread is in the network's system calls.
                    moved |= lanes[index].command_gpu(&mut self.commands, &mut self.poller)?;
                    if !*has_released_kernel && lanes.iter().all(Lane::has_commanded_all) {
                        self.commands.finish_call();
                        *has_released_kernel = true;
                    }
                    moved |= self.commands.read_completions();
                    self.commands.flush();
                    moved |= lanes[index].send_completed_steps(&self.commands, &mut self.poller)?;
                }
                self.poller.end_pass();
                if !lanes.iter().all(Lane::is_finished) {
                    return Ok(moved);
                }
                self.state = State::Idle;
            }
        }
        Ok(true)
    }

    fn begin(&mut self, announced: Announcement) -> Result<()> {
        let signature = Signature::unpack(announced.signature);
        let call = ActiveCall {
            announced,
            recorded: self.log.record_everywhere(signature).expect("there are lanes"),
        };
        let cached = self.plans.iter().position(|plan| plan.signature == signature);
        match cached.and_then(|index| self.plans.remove(index)) {
            Some(plan) => self.run(call, plan),
            None => self.propose(call, usize::MAX)?,
        }
        Ok(())
    }

    /// Plans `call` with the longest slice that fits this rank's buffers, up to `limit`, and proposes that.
    fn propose(&mut self, call: ActiveCall, limit: usize) -> Result<()> {
        let (signature, in_place) =
            (Signature::unpack(call.announced.signature), call.announced.is_in_place());
        let plan = CallPlan::new(raw::layout(self.comm), self.comm.rank(), signature, in_place, limit)
            .ok_or_else(|| error!(Internal, "no schedule for the {signature} fits the GPU's buffers"))?;
        let _scope = self.log.latest_call();
        let agreement = SliceAgreement::start(self.comm, plan.slice)?;
        self.state = State::Agreeing { call, plan: Rc::new(plan), agreement };
        Ok(())
    }

    fn run(&mut self, call: ActiveCall, plan: Rc<CallPlan>) {
        let programs = plan.programs(raw::layout(self.comm), self.comm.rank(), call.announced.is_in_place());
        let lane = |(index, program): (usize, &Rc<Program>)| {
            Lane::new(self.resources, self.counters, call, program.clone(), index)
        };
        let lanes = programs.iter().enumerate().map(lane).collect();
        self.state = State::Running { lanes, has_released_kernel: false };
        self.plans.push_front(plan);
        self.plans.truncate(CACHED_PLANS);
    }
}
