//! The proxy thread's end of the worker kernel's command queues.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, Release};

use smallvec::SmallVec;

use super::program::{Operand, Step};
use crate::layout::{
    COMMAND_WORDS, Command, CommandQueue, Flag128, OPCODE_COPY, OPCODE_FINISH, OPCODE_REDUCE, POLLED_WORDS,
    QUEUE_DEPTH, STAGED_BLOCKS, TAG_SHIFT, WorkQueues,
};
use crate::plan::ROW;

/// A step gets a block for each this many bytes that it reads and writes.
const BYTES_PER_BLOCK: usize = 32 << 10;

/// A call that the kernel has begun.
#[derive(Clone, Copy)]
pub(super) struct Announcement {
    pub signature: Flag128,
    pub send: u64,
    pub recv: u64,
}

impl Announcement {
    pub(super) fn is_in_place(&self) -> bool {
        self.send == self.recv
    }
}

/// The commands of one step: for each, its block and that block's count of commands once it has run.
pub(super) struct Ticket(SmallVec<[(usize, u32); 4]>);

/// One block's queue. The counts are totals since start-up, and wrap.
struct BlockQueue<'a> {
    shared: &'a CommandQueue,
    /// Commands that are not in the ring yet.
    backlog: VecDeque<Command>,
    posted: u32,
    completed: u32,
}

impl BlockQueue<'_> {
    fn flush(&mut self) {
        let room = QUEUE_DEPTH - self.posted.wrapping_sub(self.completed) as usize;
        for command in self.backlog.drain(..room.min(self.backlog.len())) {
            self.posted = self.posted.wrapping_add(1);
            write_command(self.shared, self.posted, command);
        }
    }
}

/// Writes the command with this `number` into a block's ring. The block must have completed the one that it overwrites.
fn write_command(queue: &CommandQueue, number: u32, command: Command) {
    let place = &queue.commands[number as usize % QUEUE_DEPTH];
    let words: [u64; COMMAND_WORDS] = bytemuck::cast(command);
    let unused_addresses = command.addresses.len() - usize::from(command.sources + command.targets);
    for index in POLLED_WORDS..COMMAND_WORDS - unused_addresses {
        place[index].store(words[index], Relaxed);
    }
    let tag = u64::from(number as u8) << TAG_SHIFT;
    for index in 0..POLLED_WORDS {
        // Acquired in `fetch_command`. The top byte is masked, so that a bad pointer cannot spoil the tag and hang the kernel.
        place[index].store(words[index] & ((1 << TAG_SHIFT) - 1) | tag, Release);
    }
}

pub(super) struct Commands<'a> {
    work: &'a WorkQueues,
    announcements: u32,
    queues: Vec<BlockQueue<'a>>,
    /// Commands go to the blocks in turn.
    next_block: usize,
}

impl<'a> Commands<'a> {
    pub(super) fn new(work: &'a WorkQueues, blocks: usize) -> Self {
        let queue = |shared| BlockQueue { shared, backlog: VecDeque::new(), posted: 0, completed: 0 };
        Self {
            work,
            announcements: 0,
            queues: work.queues[..blocks].iter().map(queue).collect(),
            next_block: 0,
        }
    }

    pub(super) fn take_announcement(&mut self) -> Option<Announcement> {
        let next = self.announcements.wrapping_add(1);
        let signature = self.work.announced.raised(next)?;
        self.announcements = next;
        Some(Announcement {
            signature,
            send: self.work.send.load(Relaxed),
            recv: self.work.recv.load(Relaxed),
        })
    }

    /// Queues `step`, whose sources and then targets are at `addresses`. It runs after the next
    /// [`flush`](Self::flush).
    pub(super) fn post(&mut self, step: &Step, addresses: &[u64]) -> Ticket {
        let mut ticket = Ticket(SmallVec::new());
        if !step.uses_gpu() {
            return ticket;
        }
        let mut command = Command {
            opcode: if step.reduces { OPCODE_REDUCE } else { OPCODE_COPY } as u8,
            sources: step.sources.len() as u8,
            targets: step.targets.len() as u8,
            ..Command::default()
        };
        for (index, operand) in step.operands().enumerate() {
            command.partials |= u64::from(operand.is_partial) << index;
        }
        let bytes = step.operands().map(|operand| step.count * operand.width).sum::<usize>();
        let mut blocks = bytes.div_ceil(BYTES_PER_BLOCK).min(self.queues.len());
        if step.operands().any(Operand::is_staged) {
            // More blocks would not speed up PCIe, and would hold up the commands of other steps.
            blocks = blocks.min(STAGED_BLOCKS);
        }
        let each = step.count.div_ceil(blocks).next_multiple_of(ROW);
        for first in (0..step.count).step_by(each) {
            for (index, operand) in step.operands().enumerate() {
                command.addresses[index] = addresses[index] + (first * operand.width) as u64;
            }
            let count = each.min(step.count - first);
            command.count = if step.reduces { count } else { count * step.sources[0].width } as u32;
            let (block, queue) = (self.next_block, &mut self.queues[self.next_block]);
            queue.backlog.push_back(command);
            ticket.0.push((block, queue.posted.wrapping_add(queue.backlog.len() as u32)));
            self.next_block = (block + 1) % self.queues.len();
        }
        ticket
    }

    /// Hands the kernel as many of the queued commands as its rings have room for.
    pub(super) fn flush(&mut self) {
        for queue in &mut self.queues {
            queue.flush();
        }
    }

    /// Returns whether the kernel has completed any command since the last time.
    pub(super) fn read_completions(&mut self) -> bool {
        let mut has_news = false;
        for queue in &mut self.queues {
            let completed = queue.shared.completed.0.count();
            has_news |= std::mem::replace(&mut queue.completed, completed) != completed;
        }
        has_news
    }

    pub(super) fn has_completed(&self, ticket: &Ticket) -> bool {
        ticket.0.iter().all(|&(block, count)| self.queues[block].completed.wrapping_sub(count) as i32 >= 0)
    }

    pub(super) fn have_all_completed(&self) -> bool {
        self.queues.iter().all(|queue| queue.backlog.is_empty() && queue.completed == queue.posted)
    }

    /// Ends the kernel, once it has completed the commands that have been queued.
    pub(super) fn finish_call(&mut self) {
        for queue in &mut self.queues {
            queue.backlog.push_back(Command { opcode: OPCODE_FINISH as u8, ..Command::default() });
            queue.flush();
        }
    }
}
