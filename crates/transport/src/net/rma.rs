//! RMA between nodes, emulated with active messages: both the origin's side and the target's. All atomics go
//! this way, and so do the puts and gets that [the network's own](super::hardware_rma) cannot carry.
//!
//! The target's CPU applies each peer's operations in the order in which they were sent. Atomics are
//! therefore atomic against those of the target's own node, and a reply confirms all earlier operations of
//! that peer.

use std::sync::atomic::{Ordering::Release, fence};

use allfold_core::{Result, error};

use super::context::WindowPart;
use super::network::WorkerId;
use super::streams::{MAX_RNDV, Streams};
use super::wire::{Header, Kind, REPLIES, RMA_REQUESTS};
use crate::{Atomic, MatchTag, Received, RecvBuffer, RmaOp, copy_untorn};

/// The most replies that a rank awaits from one peer.
const MAX_OUTSTANDING_READS: usize = 64;

impl Streams<'_> {
    /// Sends as much of `access` as flow control allows, and returns how many of its bytes that covers.
    ///
    /// # Safety
    /// As for [`Window::start`](crate::Window::start).
    pub(super) unsafe fn send_access(
        &mut self,
        worker: WorkerId,
        window: u32,
        offset: usize,
        access: RmaOp,
    ) -> Option<usize> {
        let header = |kind, detail, [first, second]: [u64; 2]| {
            let mut header = Header::new(kind, detail, MatchTag([offset as u64, first, second]));
            header.window = window;
            header
        };
        let (header, reply_buffer, len) = match access {
            RmaOp::Put { from, len, zero_copy } => {
                // SAFETY: the caller keeps the source readable until the put is locally complete.
                let sent = unsafe { self.send(worker, header(Kind::Put, 0, [0; 2]), from, len, zero_copy) }?;
                self.peer(worker).needs_flush = true;
                return Some(sent);
            }
            RmaOp::Get(target) => {
                let (len, _) = self.next_fragment(target.len, true);
                (header(Kind::Get, 0, [len as u64, 0]), Some(RecvBuffer { len, ..target }), len)
            }
            RmaOp::Atomic { atomic, old } => {
                let (code, operands) = atomic.encode();
                let kind = if old.is_some() { Kind::Fetch } else { Kind::Atomic };
                (
                    header(kind, code, operands),
                    old.map(|data| RecvBuffer { data, len: atomic.width() }),
                    atomic.width(),
                )
            }
        };
        if reply_buffer.is_some() && self.peer(worker).outstanding_reads.len() >= MAX_OUTSTANDING_READS {
            return None;
        }
        // SAFETY: no bytes follow.
        unsafe { self.send(worker, header, std::ptr::dangling(), 0, false) }?;
        let peer = self.peer(worker);
        peer.needs_flush = reply_buffer.is_none();
        peer.outstanding_reads.extend(reply_buffer);
        Some(len)
    }

    /// Applies the RMA requests that have arrived from `worker`, and receives its replies.
    pub(super) fn serve_rma(&mut self, worker: WorkerId) -> Result<()> {
        if self.context.is_cancelled {
            return Ok(());
        }
        let rank = self.peer(worker).rank;
        while let Some((header, len)) = self.head(worker, RMA_REQUESTS) {
            let [offset, first, second] = header.words.0;
            let atomic = Atomic::decode(header.detail, [first, second]);
            let span = match header.kind {
                Kind::Put => Some(len),
                Kind::Get => Some(first as usize).filter(|&len| len <= MAX_RNDV),
                _ => atomic.map(Atomic::width).filter(|&width| offset.is_multiple_of(width as u64)),
            };
            let place = span
                .filter(|_| header.kind == Kind::Put || len == 0)
                .and_then(|span| self.place(header.window, offset, span));
            let place = place
                .ok_or_else(|| error!(Mismatch, "rank {rank} reached outside a window").with_rank(rank))?;
            // A thread that sees this access, and acquires, sees the earlier ones.
            fence(Release);
            // SAFETY: the place is in a window, whose memory the context keeps until its transfers have ended.
            unsafe {
                if !self.take_into(worker, RMA_REQUESTS, &header.words, place) {
                    break;
                }
                match (header.kind, atomic) {
                    (Kind::Get, _) => self.reply(worker, place),
                    (Kind::Atomic, Some(atomic)) => _ = atomic.apply(place.data),
                    (Kind::Fetch, Some(atomic)) => {
                        self.send_control(
                            worker,
                            Kind::Reply,
                            &atomic.apply(place.data).to_le_bytes()[..place.len],
                        );
                    }
                    _ => {}
                }
            }
        }
        while let Some((header, len)) = self.head(worker, REPLIES) {
            let target =
                self.peer(worker).outstanding_reads.front().copied().filter(|target| target.len == len);
            let target =
                target.ok_or_else(|| error!(Mismatch, "rank {rank} replied to no read").with_rank(rank))?;
            // SAFETY: the thread that issued the read keeps its destination writable until the reply has
            // arrived.
            if !unsafe { self.take_into(worker, REPLIES, &header.words, target) } {
                break;
            }
            let peer = self.peer(worker);
            peer.outstanding_reads.pop_front();
            peer.reads_completed += 1;
        }
        Ok(())
    }

    fn head(&mut self, worker: WorkerId, stream: usize) -> Option<(Header, usize)> {
        self.peer(worker).recv_streams[stream]
            .fragments
            .front()
            .map(|fragment| (fragment.header, fragment.len))
    }

    fn place(&self, window: u32, offset: u64, len: usize) -> Option<RecvBuffer> {
        let WindowPart { memory, start, len: size } = self.context.windows.get(window as usize)?;
        let offset = usize::try_from(offset).ok().filter(|&offset| len <= *size && offset <= size - len)?;
        Some(RecvBuffer { data: memory.at(start + offset), len })
    }

    /// Consumes a stream's next message into `target`. Returns false if its bytes have not arrived yet.
    ///
    /// # Safety
    /// `target` has room for them, and stays writable until they have arrived.
    unsafe fn take_into(
        &mut self,
        worker: WorkerId,
        stream: usize,
        tag: &MatchTag,
        target: RecvBuffer,
    ) -> bool {
        // The posted buffer must end with this message. The next one may have the same tag.
        let exact = self.head(worker, stream).map(|(_, len)| RecvBuffer { len, ..target });
        // SAFETY: the caller guarantees that `target` has room for this message, and stays writable.
        unsafe {
            match self.receive(worker, stream, tag, exact) {
                Received::Bytes(bytes, len) => {
                    copy_untorn(bytes, target.data, len);
                    self.consume(worker, stream, len);
                    true
                }
                Received::Placed(_) => true,
                Received::Nothing | Received::TagMismatch(_) => false,
            }
        }
    }

    /// # Safety
    /// `place` is in a window.
    unsafe fn reply(&mut self, worker: WorkerId, place: RecvBuffer) {
        let (header, mut word) = (Header::bare(Kind::Reply), [0; 8]);
        // SAFETY: `place` is in a window, whose memory the context keeps until its transfers have ended.
        unsafe {
            if place.len <= word.len() {
                copy_untorn(place.data, word.as_mut_ptr(), place.len);
                return self.send_control(worker, Kind::Reply, &word[..place.len]);
            }
            let is_rndv = place.len > self.context.owner().directory.limits.eager;
            self.dispatch(worker, header, place.data, place.len, is_rndv);
        }
    }
}
