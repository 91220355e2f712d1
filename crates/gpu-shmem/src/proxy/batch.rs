//! The wire format of a batch of requests: a header, the payloads of the puts, and then the requests.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::layout::{Kind, Request};

/// The most bytes in a batch, and in a reply.
pub(super) const BATCH_BYTES: usize = 512 << 10;
/// Payloads are aligned for the kernels' widest copies.
const GRAIN: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
pub(super) struct BatchHeader {
    pub count: u32,
    /// Where the requests start.
    pub requests: u32,
    pub reply_bytes: u32,
    unused: u32,
}

impl BatchHeader {
    /// Bytes in the whole batch.
    pub(super) fn len(&self) -> usize {
        self.requests as usize + self.count as usize * size_of::<Request>()
    }
}

/// A batch that is being built.
pub(super) struct BatchBuilder {
    bytes: Vec<u8>,
    requests: Vec<Request>,
    reply_bytes: usize,
}

impl BatchBuilder {
    /// An empty one, in the memory of `bytes`.
    pub(super) fn new(mut bytes: Vec<u8>) -> Self {
        bytes.resize(size_of::<BatchHeader>(), 0);
        Self { bytes, requests: Vec::new(), reply_bytes: 0 }
    }

    /// Adds `request` if there is room, and returns where its result will be in the reply.
    pub(super) fn add(&mut self, mut request: Request, payload: &[u8]) -> Option<Range<usize>> {
        let bytes = request.bytes as usize;
        let [sent, asked] =
            [request.kind == Kind::Put as u32, request.answers != 0].map(|it| if it { bytes } else { 0 });
        let [end, reply_end] =
            [self.bytes.len() + sent, self.reply_bytes + asked].map(|end| end.next_multiple_of(GRAIN));
        if (end + (self.requests.len() + 1) * size_of::<Request>()).max(reply_end) > BATCH_BYTES {
            return None;
        }
        let answer = self.reply_bytes..self.reply_bytes + asked;
        request.payload = if asked > 0 { answer.start } else { self.bytes.len() } as u32;
        self.bytes.extend_from_slice(&payload[..sent]);
        self.bytes.resize(end, 0);
        self.requests.push(request);
        self.reply_bytes = reply_end;
        Some(answer)
    }

    /// Finishes the batch. It is divided into runs, whose requests are applied in any order. A run ends at a
    /// fence, and where reads begin or end, so that a thread sees its own writes.
    pub(super) fn seal(mut self) -> Vec<u8> {
        let mut end = 0;
        for run in self.requests.chunk_by_mut(|a, b| (a.fences, a.answers) == (b.fences, b.answers)) {
            end += run.len() as u32;
            run.iter_mut().for_each(|request| request.run_end = end);
        }
        let header = BatchHeader {
            count: end,
            requests: self.bytes.len() as u32,
            reply_bytes: self.reply_bytes as u32,
            unused: 0,
        };
        self.bytes[..size_of::<BatchHeader>()].copy_from_slice(bytemuck::bytes_of(&header));
        self.bytes.extend(bytemuck::cast_slice(&self.requests));
        self.bytes
    }
}

/// Validates the batch at the start of `bytes`. Returns its header if a kernel that applies it stays within
/// the batch, the reply and a heap of `heap_bytes`.
pub(super) fn open(bytes: &[u8], heap_bytes: usize) -> Option<BatchHeader> {
    let header: BatchHeader = bytemuck::pod_read_unaligned(bytes.get(..size_of::<BatchHeader>())?);
    let requests = bytes.get(header.requests as usize..header.len())?.chunks_exact(size_of::<Request>());
    let is_sound = |(index, request): (usize, Request)| {
        let Request { kind, bytes, offset, answers, payload, run_end, .. } = request;
        let fits =
            |start: u64, room: usize| start.checked_add(bytes.into()).is_some_and(|end| end <= room as u64);
        let is_word = matches!(bytes, 1 | 2 | 4 | 8) && offset.is_multiple_of(bytes.into());
        let (puts, gets) = (kind == Kind::Put as u32, kind == Kind::Get as u32);
        (puts || gets || kind < Kind::Put as u32 && is_word)
            && fits(offset, heap_bytes)
            && (payload as usize).is_multiple_of(GRAIN)
            && (!puts || fits(payload.into(), header.requests as usize))
            && (!gets && answers == 0 || fits(payload.into(), header.reply_bytes as usize))
            && (index as u32 + 1..=header.count).contains(&run_end)
    };
    let is_shaped =
        (header.requests as usize).is_multiple_of(GRAIN) && header.reply_bytes as usize <= BATCH_BYTES;
    (is_shaped && requests.map(bytemuck::pod_read_unaligned).enumerate().all(is_sound)).then_some(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(kind: Kind, bytes: u32, offset: u64, fences: u32) -> Request {
        let mut request = Request::zeroed();
        (request.kind, request.bytes, request.offset, request.fences) = (kind as u32, bytes, offset, fences);
        request.answers = u32::from(kind == Kind::Get);
        request
    }

    fn batch(requests: &[Request]) -> Vec<u8> {
        let mut draft = BatchBuilder::new(Vec::new());
        requests.iter().for_each(|&request| assert!(draft.add(request, &[7; 100]).is_some()));
        draft.seal()
    }

    #[test]
    fn runs_end_at_fences_and_before_reads() {
        let [put, add, get] =
            [Kind::Put, Kind::Add, Kind::Get].map(|kind| move |fences| request(kind, 8, 0, fences));
        let bytes = batch(&[put(0), put(0), add(1), put(1), get(1), get(1)]);
        let header = open(&bytes, 8).unwrap();
        let requests: Vec<Request> = bytemuck::pod_collect_to_vec(&bytes[header.requests as usize..]);
        assert_eq!(requests.iter().map(|request| request.run_end).collect::<Vec<_>>(), [2, 2, 4, 4, 6, 6]);
        assert_eq!(header.reply_bytes, 32);
    }

    #[test]
    fn what_would_leave_the_heap_or_the_letter_is_refused() {
        for bad in [(Kind::Put, 100, 901), (Kind::Get, 8, u64::MAX), (Kind::Add, 8, 4), (Kind::Barrier, 8, 0)]
        {
            assert!(open(&batch(&[request(bad.0, bad.1, bad.2, 0)]), 1000).is_none(), "{bad:?}");
        }
        let good = batch(&[request(Kind::Put, 100, 900, 0)]);
        assert!((0..=good.len()).all(|len| open(&good[..len], 1000).is_some() == (len == good.len())));
    }

    #[test]
    fn a_full_letter_fits_its_mailbox() {
        for kind in [Kind::Put, Kind::Get] {
            let mut draft = BatchBuilder::new(Vec::new());
            while draft.add(request(kind, 100, 0, 0), &[7; 100]).is_some() {}
            let bytes = draft.seal();
            assert!(bytes.len() <= BATCH_BYTES && open(&bytes, 100).unwrap().count > 3000);
        }
    }
}
