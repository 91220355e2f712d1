//! The wire format of the proxies' messages. A *batch* is a header, the payloads of the puts, and then the
//! requests. A message without requests is a *reply*, in which the results of a batch may follow the header.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::layout::{BATCH_BYTES, DIRECT, DIRECT_BYTES, Kind, Request};

/// Payloads are aligned for the kernels' widest copies.
const GRAIN: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
pub(super) struct BatchHeader {
    pub count: u32,
    /// Where the requests start.
    pub requests: u32,
    pub reply_bytes: u32,
    /// Whether to reply as soon as the sender's batches so far have been applied.
    pub wants_reply: u32,
    /// How many of the receiver's batches the sender has applied.
    pub applied: u64,
    unused: u64,
}

impl BatchHeader {
    /// The header at the start of `message`.
    pub(super) fn of(message: &[u8]) -> Option<Self> {
        message.get(..size_of::<Self>()).map(bytemuck::pod_read_unaligned)
    }

    /// The header of a message without requests.
    pub(super) fn bare(wants_reply: bool, applied: u64) -> Self {
        Self { wants_reply: wants_reply.into(), applied, ..Self::zeroed() }
    }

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

    /// Adds `request` if there is room, with its signal, and returns where its result will be in the reply.
    pub(super) fn add(&mut self, mut request: Request, payload: &[u8]) -> Option<Range<usize>> {
        let is_direct = |request: &Request| request.fetches == DIRECT;
        if self.requests.first().is_some_and(|first| is_direct(first) || is_direct(&request)) {
            return None;
        }
        let bytes = if is_direct(&request) { 0 } else { request.bytes as usize };
        let sent = if request.kind == Kind::Put as u32 { bytes } else { 0 };
        let fetched = if request.fetches != 0 { bytes } else { 0 };
        let end = (self.bytes.len() + sent).next_multiple_of(GRAIN);
        let reply_end = (self.reply_bytes + fetched).next_multiple_of(GRAIN);
        if (end + (self.requests.len() + 2) * size_of::<Request>()).max(reply_end) > BATCH_BYTES {
            return None;
        }
        let result = self.reply_bytes..self.reply_bytes + fetched;
        request.payload = if fetched > 0 { result.start } else { self.bytes.len() } as u32;
        self.bytes.extend_from_slice(&payload[..sent]);
        self.bytes.resize(end, 0);
        self.requests.push(request);
        if request.signal_kind != 0 {
            // A count of fences that neither neighbour has makes it a run of its own.
            let (kind, offset, fences) = (request.signal_kind, request.expected, request.fences ^ 1 << 31);
            self.requests.push(Request { kind, bytes: 8, offset, fences, payload: 0, ..request });
        }
        self.reply_bytes = reply_end;
        Some(result)
    }

    /// Finishes the batch. It is divided into runs, whose requests are applied in any order. A run ends at a
    /// fence, and where reads begin or end, so that a thread sees its own writes.
    pub(super) fn seal(mut self, wants_reply: bool, applied: u64) -> Vec<u8> {
        let mut end = 0;
        for run in self.requests.chunk_by_mut(|a, b| (a.fences, a.fetches == 0) == (b.fences, b.fetches == 0))
        {
            end += run.len() as u32;
            for request in run {
                request.run_end = end;
            }
        }
        let header = BatchHeader {
            count: end,
            requests: self.bytes.len() as u32,
            reply_bytes: self.reply_bytes as u32,
            ..BatchHeader::bare(wants_reply, applied)
        };
        self.bytes[..size_of::<BatchHeader>()].copy_from_slice(bytemuck::bytes_of(&header));
        self.bytes.extend(bytemuck::cast_slice(&self.requests));
        self.bytes
    }
}

/// Validates the batch at the start of `bytes`. Returns its header if a kernel that applies it stays within
/// the batch, the reply and a heap of `heap_bytes`.
pub(super) fn validate(bytes: &[u8], heap_bytes: usize) -> Option<BatchHeader> {
    let header = BatchHeader::of(bytes)?;
    if !(header.requests as usize).is_multiple_of(GRAIN)
        || bytes.len().max(header.reply_bytes as usize) > BATCH_BYTES
    {
        return None;
    }
    let requests = bytes.get(header.requests as usize..header.len())?.chunks_exact(size_of::<Request>());
    for (index, request) in requests.map(bytemuck::pod_read_unaligned::<Request>).enumerate() {
        let run_ends_later = (index as u32 + 1..=header.count).contains(&request.run_end);
        if !run_ends_later || !is_in_bounds(&request, &header, heap_bytes) {
            return None;
        }
    }
    Some(header)
}

/// The request of a valid batch, if that is a direct one.
pub(super) fn direct_request(bytes: &[u8], header: &BatchHeader) -> Option<Request> {
    let first: Request =
        bytemuck::pod_read_unaligned(&bytes[header.requests as usize..][..size_of::<Request>()]);
    (first.fetches == DIRECT).then_some(first)
}

/// Whether `request` is a put, a get or an aligned atomic that stays within the batch, its reply and the heap.
fn is_in_bounds(request: &Request, header: &BatchHeader, heap_bytes: usize) -> bool {
    let Request { kind, bytes, offset, fetches, payload, .. } = *request;
    let fits = |start: u64, room: u64| start.checked_add(bytes.into()).is_some_and(|end| end <= room);
    if fetches == DIRECT {
        return header.count == 1
            && (bytes as usize).is_multiple_of(DIRECT_BYTES)
            && fits(offset, heap_bytes as u64);
    }
    let fits_reply = fits(payload.into(), header.reply_bytes.into());
    let suits_kind = match Kind::from_code(kind) {
        Some(Kind::Put) => fits(payload.into(), header.requests.into()),
        Some(Kind::Get) => fits_reply,
        Some(kind) if kind.is_atomic() => {
            matches!(bytes, 1 | 2 | 4 | 8) && offset.is_multiple_of(bytes.into())
        }
        _ => false,
    };
    suits_kind
        && fits(offset, heap_bytes as u64)
        && (payload as usize).is_multiple_of(GRAIN)
        && (fetches == 0 || fits_reply)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(kind: Kind, bytes: u32, offset: u64, fences: u32) -> Request {
        let mut request = Request::zeroed();
        (request.kind, request.bytes, request.offset, request.fences) = (kind as u32, bytes, offset, fences);
        request.fetches = u32::from(kind == Kind::Get);
        request
    }

    fn batch(requests: &[Request]) -> Vec<u8> {
        let mut builder = BatchBuilder::new(Vec::new());
        for &request in requests {
            assert!(builder.add(request, &[7; 100]).is_some());
        }
        builder.seal(false, 0)
    }

    #[test]
    fn runs_end_at_fences_and_before_reads() {
        let [put, add, get] =
            [Kind::Put, Kind::Add, Kind::Get].map(|kind| move |fences| request(kind, 8, 0, fences));
        let bytes = batch(&[put(0), put(0), add(1), put(1), get(1), get(1)]);
        let header = validate(&bytes, 8).unwrap();
        let requests: Vec<Request> = bytemuck::pod_collect_to_vec(&bytes[header.requests as usize..]);
        assert_eq!(requests.iter().map(|request| request.run_end).collect::<Vec<_>>(), [2, 2, 4, 4, 6, 6]);
        assert_eq!(header.reply_bytes, 32);
    }

    #[test]
    fn a_signal_follows_its_put_in_a_run_of_its_own() {
        let put = request(Kind::Put, 100, 0, 5);
        let bytes =
            batch(&[Request { signal_kind: Kind::Add as u32, operand: 3, expected: 104, ..put }, put]);
        let header = validate(&bytes, 112).unwrap();
        let requests: Vec<Request> = bytemuck::pod_collect_to_vec(&bytes[header.requests as usize..]);
        let found: Vec<_> =
            requests.iter().map(|it| (Kind::from_code(it.kind).unwrap(), it.offset, it.run_end)).collect();
        assert_eq!(found, [(Kind::Put, 0, 1), (Kind::Add, 104, 2), (Kind::Put, 0, 3)]);
        assert!(validate(&bytes, 111).is_none());
    }

    #[test]
    fn what_would_leave_the_heap_or_the_batch_is_refused() {
        for bad in [(Kind::Put, 100, 901), (Kind::Get, 8, u64::MAX), (Kind::Add, 8, 4), (Kind::Barrier, 8, 0)]
        {
            assert!(validate(&batch(&[request(bad.0, bad.1, bad.2, 0)]), 1000).is_none(), "{bad:?}");
        }
        let good = batch(&[request(Kind::Put, 100, 900, 0)]);
        assert!((0..=good.len()).all(|len| validate(&good[..len], 1000).is_some() == (len == good.len())));
    }

    #[test]
    fn a_full_batch_fits_a_staging_slot() {
        for kind in [Kind::Put, Kind::Get] {
            let mut builder = BatchBuilder::new(Vec::new());
            while builder.add(request(kind, 100, 0, 0), &[7; 100]).is_some() {}
            let bytes = builder.seal(false, 0);
            assert!(bytes.len() <= BATCH_BYTES && validate(&bytes, 100).unwrap().count > 3000);
        }
    }
}
