//! The host's end of `kernels/staged.cu`: it runs the host's collective on each chunk.

use std::sync::atomic::Ordering::Relaxed;

use allfold_coll::Communicator;
use allfold_coll::raw::{self, Request};
use allfold_core::Result;

use super::Counters;
use crate::agreement::Agreement;
use crate::call::{Pieces, Signature};
use crate::layout::{Staging, Status};
use crate::plan::staged_chunk;

#[derive(Default)]
pub(super) struct StagedCalls {
    request: Option<Request>,
    agreement: Option<Agreement>,
    /// How many chunks have finished since start-up.
    step: u32,
    /// Bytes of each piece that this call has yet to start.
    left: usize,
}

impl StagedCalls {
    pub(super) fn is_in_a_call(&self) -> bool {
        self.request.is_some() || self.left > 0
    }

    /// Returns whether it has made progress. Each launch has `blocks`.
    pub(super) fn advance(
        &mut self,
        comm: &Communicator,
        staging: &Staging,
        status: &Status,
        blocks: usize,
        counters: &Counters,
    ) -> Result<bool> {
        let (parity, next) = (self.step as usize % 2, self.step.wrapping_add(1));
        if let Some(request) = &mut self.request {
            if !request.test()? {
                return Ok(false);
            }
            (self.request, self.step) = (None, next);
            counters.calls.fetch_add(u64::from(self.left == 0), Relaxed);
            staging.done.set_count(next);
            return Ok(true);
        }
        if let Some(agreement) = &mut self.agreement {
            if agreement.poll(comm, counters)?.is_none() {
                return Ok(false);
            }
            self.agreement = None;
        }
        let Some(Some(packed)) = staging.filled[parity][..blocks].iter().map(|flag| flag.raised(next)).min()
        else {
            return Ok(false);
        };
        // A block poisons its output only after seeing this word, so an input that holds poison is never
        // sent.
        if status.abort.load(Relaxed) != 0 {
            return Ok(false);
        }
        let signature = Signature::unpack(packed);
        let chunk = staged_chunk(signature.kind, comm.size());
        if self.left == 0 {
            self.left = signature.piece();
            // The host's collective sees only a chunk's count, so a longer call first compares whole
            // signatures.
            if self.left > chunk {
                self.agreement = Some(Agreement::start(comm, packed, 0)?);
                return Ok(true);
            }
        }
        let bytes = self.left.min(chunk);
        self.left -= bytes;
        let Pieces { inputs, outputs } = signature.pieces(comm.rank(), comm.size());
        counters.count_traffic(inputs * bytes, outputs * bytes);
        let part = Signature { count: bytes / signature.data_type.size(), ..signature };
        let call = part.on_host(staging.inputs[parity].as_ptr(), staging.outputs[parity].as_ptr());
        // SAFETY: the slots are ours until `done` says otherwise.
        self.request = Some(unsafe { raw::start(comm, call) }?);
        Ok(true)
    }
}
