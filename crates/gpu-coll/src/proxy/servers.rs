//! The proxy thread's state for each kind of call, and one pass over all of them.

use allfold_core::Result;
use allfold_gpu_runtime::Poller;

use super::messages::{FifoServer, Links};
use super::puts::PutServer;
use super::staged::StagedCalls;
use super::{CallLog, Shared};
use crate::hierarchical::HierarchicalCalls;
use crate::layout::Transfer;

pub(super) struct Servers<'a> {
    shared: &'a Shared,
    log: &'a CallLog<'a>,
    puts: PutServer<'a>,
    fifos: Vec<FifoServer<'a>>,
    hierarchical: Option<HierarchicalCalls<'a>>,
    staged: StagedCalls,
    /// For the messages of the FIFOs.
    poller: Poller,
    /// How many lists of transfers the FIFOs have been given.
    lists: u32,
}

impl<'a> Servers<'a> {
    pub(super) fn new(shared: &'a Shared, log: &'a CallLog<'a>) -> Self {
        let (comm, staging) = (&shared.comm, shared.staging());
        let links = Links { data: comm, cts: &shared.cts, gdr_buffer: shared.gdr_buffer.as_ref() };
        let fifos = staging.fifos.iter().enumerate().map(|(index, fifo)| FifoServer::new(links, fifo, index));
        let hierarchical = |resources| HierarchicalCalls::new(comm, resources, &shared.counters, log);
        Self {
            shared,
            log,
            puts: PutServer::new(&shared.puts, staging, &shared.deregistered),
            fifos: fifos.collect(),
            hierarchical: shared.hierarchy.as_ref().map(hierarchical),
            staged: StagedCalls::default(),
            poller: Poller::default(),
            lists: 0,
        }
    }

    /// Returns whether any has made progress.
    pub(super) fn advance(&mut self) -> Result<bool> {
        let Shared { comm, monitor, blocks, counters, .. } = self.shared;
        // A collective's last messages may outlast its kernel, and the next collective must wait for them.
        let mut moved = self.hierarchical.as_ref().is_none_or(HierarchicalCalls::is_idle)
            && self.staged.advance(
                comm,
                self.shared.staging(),
                monitor.own(),
                *blocks,
                counters,
                self.log,
            )?;
        if let Some(hierarchical) = &mut self.hierarchical {
            moved |= hierarchical.advance(self.staged.is_idle())?;
        }
        moved |= self.puts.advance()?;
        moved |= self.take_list();
        for fifo in &mut self.fifos {
            moved |= fifo.advance(&mut self.poller)?;
        }
        self.poller.end_pass();
        Ok(moved)
    }

    /// If a kernel has announced a new list of transfers, hands them to their FIFOs.
    fn take_list(&mut self) -> bool {
        let (staging, next) = (self.shared.staging(), self.lists.wrapping_add(1));
        let Some([length, _]) = staging.listed.raised(next) else { return false };
        self.lists = next;
        let start = staging.inputs.as_ptr().cast::<Transfer>();
        // SAFETY: earlier launches have stored the list. A later one overwrites it only once we have assigned it
        // all, and none does after a failure.
        let list = unsafe { std::slice::from_raw_parts(start, (length >> 16) as usize) };
        for (index, transfer) in list.iter().enumerate() {
            if let Some(fifo) = transfer.proxy_fifo() {
                self.fifos[fifo].enqueue(index, transfer.peer as usize, transfer.bytes as usize);
            }
        }
        true
    }

    /// How many calls have begun since start-up.
    pub(super) fn calls_begun(&self) -> u64 {
        self.log.calls_begun()
            + self.puts.calls_begun()
            + self.fifos.iter().map(FifoServer::calls_begun).sum::<u64>()
    }

    /// Whether a kernel has begun a call that it must still finish.
    pub(super) fn is_in_a_call(&self) -> bool {
        self.is_in_a_collective() || self.fifos.iter().any(FifoServer::is_in_a_call)
    }

    fn is_in_a_collective(&self) -> bool {
        self.staged.is_in_a_call() || self.hierarchical.as_ref().is_some_and(HierarchicalCalls::is_in_a_call)
    }

    /// Whether a collective's kernel has done its work, and the last messages have yet to leave.
    pub(super) fn has_unsent_collective(&self) -> bool {
        !self.are_collectives_idle() && !self.is_in_a_collective()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.are_collectives_idle() && self.puts.is_idle() && self.fifos.iter().all(FifoServer::is_idle)
    }

    fn are_collectives_idle(&self) -> bool {
        self.staged.is_idle() && self.hierarchical.as_ref().is_none_or(HierarchicalCalls::is_idle)
    }
}
