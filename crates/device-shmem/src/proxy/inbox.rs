//! Other PEs' letters: from the mailboxes to the kernel that applies them, and the replies back.
//!
//! That kernel cannot start while the program's grid fills the GPU, and the grid may be waiting for the
//! letter. So an overdue letter is also offered to the threads that wait. Whoever claims it first applies it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use allfold_base::{Result, error};
use allfold_device::HostMemory;
use allfold_gpu::Context;

use super::launcher::Launcher;
use super::letter::{self, LETTER_BYTES};
use super::{Mail, Side};
use crate::board::Board;
use crate::kernels::Kernels;
use crate::layout::Delivery;

/// Letters that the GPU can have at once. A bay holds one, its reply, and a flag that says it is applied.
const BAYS: usize = 4;
const REPLY_AT: usize = LETTER_BYTES;
const APPLIED_AT: usize = 2 * LETTER_BYTES;
/// Longer than a time slice, since one thread applies a letter far more slowly than the kernel.
const OVERDUE: Duration = Duration::from_millis(5);

pub(super) struct Inbox {
    /// First, so that its kernels have ended before the bays are dropped.
    launcher: Launcher,
    board: Arc<Board>,
    heap_bytes: usize,
    /// The PEs whose letters are still in their mailboxes.
    waiting: VecDeque<usize>,
    free: Vec<HostMemory>,
    /// In the order of their numbers.
    busy: VecDeque<Busy>,
    /// The number of the latest delivery.
    latest: u64,
    /// The latest delivery that has been applied, among those that were given a kernel.
    applied_with_kernel: u64,
}

/// A letter in a bay.
struct Busy {
    bay: HostMemory,
    delivery: Delivery,
    sender: usize,
    reply_bytes: usize,
    since: Instant,
    has_kernel: bool,
}

fn applied(bay: &HostMemory) -> &AtomicU32 {
    // SAFETY: the word is in the bay, and is only ever used atomically.
    unsafe { AtomicU32::from_ptr(bay.at(APPLIED_AT).cast()) }
}

impl Inbox {
    pub(super) fn new(
        context: Context,
        board: Arc<Board>,
        kernels: &Kernels,
        heap_bytes: usize,
    ) -> Result<Self> {
        Ok(Self {
            launcher: Launcher::start(context, board.health.clone(), kernels)?,
            board,
            heap_bytes,
            waiting: VecDeque::new(),
            free: (0..BAYS).map(|_| HostMemory::new(context, APPLIED_AT + 4)).collect::<Result<_>>()?,
            busy: VecDeque::new(),
            latest: 0,
            applied_with_kernel: 0,
        })
    }

    /// Notes that a letter of `rank` has arrived.
    pub(super) fn expect(&mut self, rank: usize) {
        self.waiting.push_back(rank);
    }

    /// Moves the oldest waiting letter into a bay, and says whether it could.
    pub(super) fn deliver(&mut self, mail: &Mail<'_>) -> Result<bool> {
        let Some(&rank) = self.waiting.front() else { return Ok(false) };
        // It stays in the list until the end: dropping it on an error would wait for the kernels.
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
        self.latest += 1;
        let delivery = Delivery {
            requests: bay.address(heading.requests as usize),
            data: bay.address(0),
            answers: bay.address(REPLY_AT),
            applied: bay.address(APPLIED_AT),
            number: self.latest,
            count: heading.count,
        };
        // SAFETY: the bay is free, and has room for any letter.
        unsafe { bay.at(0).copy_from(bytes.as_ptr(), heading.len()) };
        let (reply_bytes, since) = (heading.reply_bytes as usize, Instant::now());
        let fill = |bay| Busy { bay, delivery, sender: rank, reply_bytes, since, has_kernel: false };
        self.busy.extend(self.free.pop().map(fill));
        Ok(true)
    }

    /// Finds someone to apply the letters in the bays.
    pub(super) fn dispatch(&mut self) {
        let Some(oldest) = self.busy.front() else { return };
        // A waiting thread has overtaken a kernel that still has not started. More would only queue up.
        let is_starved = self.board.status().started.load(Relaxed) < self.applied_with_kernel;
        if is_starved || oldest.since.elapsed() > OVERDUE {
            self.offer(oldest.delivery);
        }
        for busy in self.busy.iter_mut().filter(|busy| !is_starved && !busy.has_kernel) {
            // SAFETY: `letter::open` has checked all that the kernel touches, and only `reply` frees the bay.
            unsafe { self.launcher.launch(busy.delivery) };
            busy.has_kernel = true;
        }
    }

    /// Lets any waiting thread claim `delivery`, which is the oldest.
    fn offer(&self, delivery: Delivery) {
        let status = self.board.status();
        if status.offered.load(Relaxed) != delivery.number {
            // SAFETY: only a thread that has claimed the offer reads it, and the last offer has been applied.
            unsafe { status.overdue.get().write(delivery) };
            // Acquired by the header's `has_failed`.
            status.offered.store(delivery.number, Release);
        }
    }

    /// Replies to the oldest letter if it has been applied, and says whether it has.
    pub(super) fn reply(&mut self, mail: &Mail<'_>) -> Result<bool> {
        // Acquires the last fence of the kernel `deliver`, or of `apply_overdue`.
        let is_applied = self.busy.front().is_some_and(|busy| applied(&busy.bay).load(Acquire) != 0);
        let Some(done) = is_applied.then(|| self.busy.pop_front()).flatten() else { return Ok(false) };
        if done.has_kernel {
            self.applied_with_kernel = done.delivery.number;
        }
        // SAFETY: whoever claimed the letter has finished with the bay.
        let reply = unsafe { std::slice::from_raw_parts(done.bay.at(REPLY_AT), done.reply_bytes) };
        let sent = mail.send(done.sender, Side::Reply, reply);
        self.free.push(done.bay);
        sent.map(|()| true)
    }
}
