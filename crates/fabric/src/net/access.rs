//! Both ends of an access to a window on another node.
//!
//! The target's CPU applies a peer's accesses, in the order in which they were sent. So atomics are
//! atomic against those of the target's own node, and an answer vouches for all that came before.

use std::sync::atomic::{Ordering::Release, fence};

use allfold_base::{Result, error};

use super::post::{Carriage, LONGEST_OFFER, Post};
use super::wire::{ACCESSES, ANSWERS, Header, Kind};
use crate::{Access, Arrival, Atomic, Label, Target, copy_whole};

/// The most answers that a rank awaits from one peer.
const QUESTIONS: usize = 64;

impl Post {
    /// Sends what there is room for of `access`, and says how many of its bytes that covers.
    ///
    /// # Safety
    /// As for [`Window::start`](crate::Window::start).
    pub(super) unsafe fn access(
        &mut self,
        rank: usize,
        window: u32,
        offset: usize,
        access: Access,
    ) -> Option<usize> {
        let header = |kind, detail, [first, second]: [u64; 2]| {
            let mut header = Header::new(kind, detail, Label([offset as u64, first, second]));
            header.window = window;
            header
        };
        let (header, question, len) = match access {
            Access::Put { from, len, lend } => {
                // SAFETY: the caller's contract.
                let sent = unsafe { self.send(rank, header(Kind::Put, 0, [0; 2]), from, len, lend) }?;
                self.peer(rank).unconfirmed = true;
                return Some(sent);
            }
            Access::Get(target) => {
                let (len, _) = self.portion(target.len, true);
                (header(Kind::Get, 0, [len as u64, 0]), Some(Target { len, ..target }), len)
            }
            Access::Atomic { atomic, old } => {
                let (code, operands) = atomic.encode();
                let kind = if old.is_some() { Kind::Fetch } else { Kind::Atomic };
                (
                    header(kind, code, operands),
                    old.map(|data| Target { data, len: atomic.width() }),
                    atomic.width(),
                )
            }
        };
        if question.is_some() && self.peer(rank).questions.len() >= QUESTIONS {
            return None;
        }
        // SAFETY: no bytes follow.
        unsafe { self.send(rank, header, std::ptr::dangling(), 0, false) }?;
        let peer = self.peer(rank);
        peer.unconfirmed = question.is_none();
        peer.questions.extend(question);
        Some(len)
    }

    /// Applies the accesses of `rank` that have arrived, and takes in its answers.
    pub(super) fn serve(&mut self, rank: usize) -> Result<()> {
        while let Some((header, len)) = self.head(rank, ACCESSES) {
            let [offset, first, second] = header.words.0;
            let atomic = Atomic::decode(header.detail, [first, second]);
            let span = match header.kind {
                Kind::Put => Some(len),
                Kind::Get => Some(first as usize).filter(|&len| len <= LONGEST_OFFER),
                _ => atomic.map(Atomic::width).filter(|&width| offset.is_multiple_of(width as u64)),
            };
            let place = span
                .filter(|_| header.kind == Kind::Put || len == 0)
                .and_then(|span| self.place(header.window, offset, span));
            let place = place
                .ok_or_else(|| error!(Mismatch, "rank {rank} reached outside a window").with_rank(rank))?;
            // A thread that sees this access, and acquires, sees the earlier ones.
            fence(Release);
            // SAFETY: the place is in a window, whose memory outlives the network.
            unsafe {
                if !self.take_into(rank, ACCESSES, &header.words, place) {
                    break;
                }
                match (header.kind, atomic) {
                    (Kind::Get, _) => self.answer(rank, place),
                    (Kind::Atomic, Some(atomic)) => _ = atomic.apply(place.data),
                    (Kind::Fetch, Some(atomic)) => {
                        self.tell(rank, Kind::Answer, &atomic.apply(place.data).to_le_bytes()[..place.len]);
                    }
                    _ => {}
                }
            }
        }
        while let Some((header, len)) = self.head(rank, ANSWERS) {
            let target = self.peer(rank).questions.front().copied().filter(|target| target.len == len);
            let target =
                target.ok_or_else(|| error!(Mismatch, "rank {rank} answered no question").with_rank(rank))?;
            // SAFETY: whoever asked has vouched for the target.
            if !unsafe { self.take_into(rank, ANSWERS, &header.words, target) } {
                break;
            }
            let peer = self.peer(rank);
            peer.questions.pop_front();
            peer.answers += 1;
        }
        Ok(())
    }

    fn head(&mut self, rank: usize, stream: usize) -> Option<(Header, usize)> {
        self.peer(rank).inboxes[stream].parcels.front().map(|parcel| (parcel.header, parcel.len))
    }

    fn place(&self, window: u32, offset: u64, len: usize) -> Option<Target> {
        let (memory, start, size) = self.windows.get(window as usize)?;
        let offset = usize::try_from(offset).ok().filter(|&offset| len <= *size && offset <= size - len)?;
        Some(Target { data: memory.at(start + offset), len })
    }

    /// Consumes a stream's first message, with its bytes going to `target`, unless they are yet to come.
    ///
    /// # Safety
    /// `target` has room for them, and stays writable until they have come.
    unsafe fn take_into(&mut self, rank: usize, stream: usize, label: &Label, target: Target) -> bool {
        // Only this message may go there, not the next one with the same label.
        let exact = self.head(rank, stream).map(|(_, len)| Target { len, ..target });
        // SAFETY: the caller's contract.
        unsafe {
            match self.receive(rank, stream, label, exact) {
                Arrival::Bytes(bytes, len) => {
                    copy_whole(bytes, target.data, len);
                    self.consume(rank, stream, len);
                    true
                }
                Arrival::Placed(_) => true,
                Arrival::Nothing | Arrival::Foreign(_) => false,
            }
        }
    }

    /// # Safety
    /// `place` is in a window.
    unsafe fn answer(&mut self, rank: usize, place: Target) {
        let (header, mut word) = (Header::bare(Kind::Answer), [0; 8]);
        // SAFETY: the caller's contract.
        unsafe {
            if place.len <= word.len() {
                copy_whole(place.data, word.as_mut_ptr(), place.len);
                return self.tell(rank, Kind::Answer, &word[..place.len]);
            }
            let carriage = if place.len > self.limits.eager { Carriage::Offered } else { Carriage::Copied };
            self.dispatch(rank, header, place.data, place.len, carriage);
        }
    }
}
