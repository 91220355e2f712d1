//! The thread that carries kernels' requests to the heaps that they cannot address, or cannot update atomically.
//!
//! Requests for one PE travel together as a *letter*, into that PE's mailbox in host memory. There a
//! short kernel applies them, so that atomics are atomic against running kernels, and a *reply* goes
//! back with what they read. A PE has one letter at a time on its way to each other. That keeps them
//! in order, and whatever gathers meanwhile goes in the next.

mod inbox;
mod launcher;
mod letter;
mod outbox;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::JoinHandle;

use allfold_base::{Context as _, Result};
use allfold_coll::{Communicator, raw};
use allfold_device::{Alertness, supervise};
use allfold_fabric::{Atomic, Update};
use allfold_gpu::Context;
use allfold_shmem::{HeapSize, Space, Until};

use crate::board::Board;
use crate::kernels::Kernels;
use inbox::Inbox;
use letter::LETTER_BYTES;
use outbox::Outbox;

pub(crate) struct Proxy {
    slots: u64,
    stops: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    /// Every rank of `company`, which nothing else may call, calls this. `kernels` outlive the proxy.
    pub(crate) fn new(
        company: Arc<Communicator>,
        context: Context,
        board: Arc<Board>,
        kernels: &Kernels,
        heap_bytes: usize,
    ) -> Result<Self> {
        let (mut outbox, mut inbox) =
            (Outbox::new(context)?, Inbox::new(context, board.clone(), kernels, heap_bytes)?);
        let (slots, stops) = (outbox.address(), Arc::new(AtomicBool::new(false)));
        let stopped = stops.clone();
        let serve = move || {
            let mut mail = None;
            supervise("proxy", &[&board.health, raw::health(&company)], || {
                let (mail, mut alertness) = (mail.insert(Mail::new(&company)?), Alertness::default());
                while !stopped.load(Relaxed) {
                    board.check()?;
                    alertness.rest(turn(mail, &mut outbox, &mut inbox, &board)?);
                }
                Ok(())
            });
            drop(mail);
            // After a failure, kernels may still be using the slots.
            while !stopped.load(Relaxed) {
                std::thread::park();
            }
        };
        let thread = std::thread::Builder::new().name("allfold-proxy".into()).spawn(serve);
        Ok(Self { slots, stops, thread: Some(thread.context("start a thread")?) })
    }

    /// Where kernels leave their requests.
    pub(crate) fn slots(&self) -> u64 {
        self.slots
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stops.store(true, Relaxed);
        self.thread.take().inspect(|thread| thread.thread().unpark()).map(JoinHandle::join);
    }
}

/// Moves all that can move, and says whether anything did.
fn turn(mail: &Mail<'_>, outbox: &mut Outbox, inbox: &mut Inbox, board: &Board) -> Result<bool> {
    let mut moved = false;
    mail.each_arrival(|rank, side| {
        moved = true;
        match side {
            Side::Letter => inbox.expect(rank),
            Side::Reply => outbox.settle(rank, mail)?,
        }
        Ok(())
    })?;
    moved |= inbox.reply(mail)? | inbox.deliver(mail)? | outbox.collect();
    inbox.dispatch();
    outbox.send(mail)?;
    outbox.publish(board.status());
    Ok(moved)
}

#[derive(Clone, Copy)]
enum Side {
    Letter,
    Reply,
}

/// Every PE's mailboxes: a bit for each that is full, and then two for each other PE. They cost only
/// what is touched.
struct Mail<'c> {
    space: Space<'c>,
    words: usize,
}

impl<'c> Mail<'c> {
    const CALL: &'static str = "a kernel's request";

    fn new(company: &'c Communicator) -> Result<Self> {
        let words = (2 * company.size()).div_ceil(64);
        let bytes = (8 * words).next_multiple_of(LETTER_BYTES) + 2 * company.size() * LETTER_BYTES;
        Ok(Self { space: Space::new(company, HeapSize { bytes, variable: "the number of PEs" })?, words })
    }

    /// The start of this PE's mailbox for what `rank` sends.
    fn mailbox(&self, rank: usize, side: Side) -> *mut u8 {
        let offset =
            (8 * self.words).next_multiple_of(LETTER_BYTES) + (2 * rank + side as usize) * LETTER_BYTES;
        self.space.heap().own().wrapping_add(offset)
    }

    /// What `rank` has sent, at the start of a whole mailbox.
    ///
    /// # Safety
    /// It has arrived, and the slice is gone before this PE sends what lets `rank` write there again.
    unsafe fn read(&self, rank: usize, side: Side) -> &[u8] {
        // SAFETY: the caller's contract.
        unsafe { std::slice::from_raw_parts(self.mailbox(rank, side), LETTER_BYTES) }
    }

    fn send(&self, rank: usize, side: Side, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= LETTER_BYTES);
        let own = self.space.world().rank();
        let bit = 2 * own + side as usize;
        let (word, raise) = (self.space.heap().own().wrapping_add(bit / 64 * 8), 1u64 << (bit % 64));
        // SAFETY: the mailbox is empty, and `bytes` have been read when the put returns.
        unsafe {
            self.space.put(
                Self::CALL,
                self.mailbox(own, side),
                bytes.as_ptr(),
                bytes.len(),
                rank,
                Until::Released,
            )?;
            self.space.atomic(Self::CALL, word, Atomic::of(Update::Or, raise, 0), None, rank, Until::Released)
        }
    }

    fn each_arrival(&self, mut take: impl FnMut(usize, Side) -> Result<()>) -> Result<()> {
        raw::engine(self.space.world()).give_way()?;
        // SAFETY: the words are at the heap's start, and are only ever used atomically.
        let words: &[AtomicU64] =
            unsafe { std::slice::from_raw_parts(self.space.heap().own().cast(), self.words) };
        for (index, word) in words.iter().enumerate().filter(|(_, word)| word.load(Relaxed) != 0) {
            // Acquires the `Atomic::apply` that `send` asks for.
            let bits = word.swap(0, Acquire);
            for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
                take((64 * index + bit) / 2, [Side::Letter, Side::Reply][bit % 2])?;
            }
        }
        Ok(())
    }
}
