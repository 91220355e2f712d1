//! Other PEs' letters: from the mailboxes to the kernel that applies them, and the replies back.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use allfold_base::{Result, error};
use allfold_device::HostMemory;
use allfold_gpu::{Context, Kernel, Stream};

use super::letter::{self, LETTER_BYTES};
use super::{Mail, Side};
use crate::kernels::Kernels;
use crate::layout::Delivery;

/// Letters that the GPU can have at once. A bay holds one, its reply, and a flag that says it is applied.
const BAYS: usize = 4;
const REPLY_AT: usize = LETTER_BYTES;
const APPLIED_AT: usize = 2 * LETTER_BYTES;

pub(super) struct Inbox {
    stream: Stream,
    kernel: Kernel,
    threads: u32,
    heap_bytes: usize,
    /// The PEs whose letters are still in their mailboxes.
    waiting: VecDeque<usize>,
    free: Vec<HostMemory>,
    /// In the order of their launches, each with its sender and the bytes in its reply.
    busy: VecDeque<(HostMemory, usize, usize)>,
}

fn applied(bay: &HostMemory) -> &AtomicU32 {
    // SAFETY: the word is in the bay, and is only ever used atomically.
    unsafe { AtomicU32::from_ptr(bay.at(APPLIED_AT).cast()) }
}

impl Inbox {
    pub(super) fn new(context: Context, kernels: &Kernels, heap_bytes: usize) -> Result<Self> {
        Ok(Self {
            stream: Stream::urgent(context)?,
            kernel: kernels.deliver,
            threads: kernels.threads,
            heap_bytes,
            waiting: VecDeque::new(),
            free: (0..BAYS).map(|_| HostMemory::new(context, APPLIED_AT + 4)).collect::<Result<_>>()?,
            busy: VecDeque::new(),
        })
    }

    /// Notes that a letter of `rank` has arrived.
    pub(super) fn expect(&mut self, rank: usize) {
        self.waiting.push_back(rank);
    }

    /// Launches a kernel for the oldest waiting letter, and says whether it could.
    pub(super) fn deliver(&mut self, mail: &Mail<'_>) -> Result<bool> {
        let Some(&rank) = self.waiting.front() else { return Ok(false) };
        // It stays in the list until the launch: dropping it on an error would wait for the kernels.
        let Some(bay) = self.free.last() else { return Ok(false) };
        self.waiting.pop_front();
        // SAFETY: the letter has arrived, and we reply later.
        let bytes = unsafe { mail.read(rank, Side::Letter) };
        let heading = letter::open(bytes, self.heap_bytes).ok_or_else(|| {
            error!(
                InvalidUsage,
                "a GPU call of rank {rank} names a word that is not aligned, or not in the heap"
            )
            .with_rank(rank)
        })?;
        applied(bay).store(0, Relaxed);
        let delivery = Delivery {
            requests: bay.address(heading.requests as usize),
            data: bay.address(0),
            answers: bay.address(REPLY_AT),
            applied: bay.address(APPLIED_AT),
            count: heading.count,
        };
        // SAFETY: the bay is free and has room, and `open` has checked all that the kernel touches.
        unsafe {
            bay.at(0).copy_from(bytes.as_ptr(), heading.len());
            self.kernel.launch(self.stream.raw(), 1, self.threads, &delivery)?;
        }
        self.busy.extend(self.free.pop().map(|bay| (bay, rank, heading.reply_bytes as usize)));
        Ok(true)
    }

    /// Replies to the oldest letter if it has been applied, and says whether it has.
    pub(super) fn reply(&mut self, mail: &Mail<'_>) -> Result<bool> {
        // Acquires the last fence of the kernel `deliver`.
        let is_applied = self.busy.front().is_some_and(|(bay, ..)| applied(bay).load(Acquire) != 0);
        let Some((bay, rank, bytes)) = is_applied.then(|| self.busy.pop_front()).flatten() else {
            return Ok(false);
        };
        // SAFETY: the kernel has finished with the bay.
        let sent =
            mail.send(rank, Side::Reply, unsafe { std::slice::from_raw_parts(bay.at(REPLY_AT), bytes) });
        self.free.push(bay);
        sent.map(|()| true)
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
    }
}
