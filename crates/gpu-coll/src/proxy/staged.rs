//! The host's end of `kernels/staged.cu`: it runs the host's collective on each chunk.
//!
//! A rank that only sends in a short call lets its kernel end first, as it does in a send.

use std::sync::atomic::Ordering::Relaxed;

use allfold_coll::Communicator;
use allfold_coll::plan::{self, Problem};
use allfold_coll::raw::{self, Request};
use allfold_core::Result;
use allfold_engine::{Action, Operand};

use super::{CallLog, Counters};
use crate::call::{Pieces, Signature};
use crate::layout::{Staging, Status};
use crate::plan::staged_chunk;

/// The longest input that is copied so that its kernel can end. Every transport sends that much without its receiver.
const MOST_COPIED_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct StagedCalls {
    /// It comes first, to be dropped before `copy`.
    request: Option<Request>,
    /// How many chunks have finished since start-up.
    step: u32,
    /// Bytes of each piece that this call has yet to start.
    left: usize,
    /// Whether the kernel has been told that the chunk of `request` is done. Its buffers are then in `copy`.
    has_released_kernel: bool,
    copy: Vec<u64>,
    /// The latest call for which it was worked out whether this rank only sends, and the answer.
    latest_rooted: Option<(Signature, bool)>,
}

impl StagedCalls {
    pub(super) fn is_in_a_call(&self) -> bool {
        (self.request.is_some() && !self.has_released_kernel) || self.left > 0
    }

    pub(super) fn is_idle(&self) -> bool {
        self.request.is_none()
    }

    /// Whether this rank receives nothing in the host's collective.
    fn only_sends(&mut self, comm: &Communicator, signature: Signature) -> bool {
        if !signature.kind.has_root() || signature.kind.leaves_root() != (comm.rank() == signature.root) {
            return false;
        }
        if self.latest_rooted.is_none_or(|(latest, _)| latest != signature) {
            let (layout, problem) = (raw::layout(comm), Problem::even(signature.into(), false));
            let schedule = plan::schedule(layout, comm.rank(), &problem, plan::choose(layout, &problem));
            let receives = schedule.rounds.iter().flatten().any(|step| match &step.action {
                Action::Receive { .. } => true,
                Action::Reduce { operands, .. } => {
                    operands.iter().any(|it| matches!(it, Operand::Peer { .. }))
                }
                Action::Send { .. } | Action::Copy { .. } => false,
            });
            self.latest_rooted = Some((signature, !receives));
        }
        self.latest_rooted.is_some_and(|(_, only_sends)| only_sends)
    }

    /// Returns whether it has made progress. Each launch has `blocks`.
    pub(super) fn advance(
        &mut self,
        comm: &Communicator,
        staging: &Staging,
        status: &Status,
        blocks: usize,
        counters: &Counters,
        log: &CallLog<'_>,
    ) -> Result<bool> {
        let (parity, next) = (self.step as usize % 2, self.step.wrapping_add(1));
        if let Some(request) = &mut self.request {
            if !request.test()? {
                return Ok(false);
            }
            (self.request, self.step) = (None, next);
            staging.set_done(next);
            // A sender may be a call ahead. Read its message now, while the GPU is starting the next kernel.
            if let Some(net) = raw::engine(comm).net().filter(|_| !self.has_released_kernel) {
                net.poll();
            }
            return Ok(true);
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
            // The host's collective sees only a chunk's count, so a longer call must also be in its history.
            if self.left > chunk {
                log.record_everywhere(signature);
            } else {
                log.record_in_lanes(signature);
            }
        }
        let bytes = self.left.min(chunk);
        self.left -= bytes;
        let Pieces { inputs, outputs } = signature.pieces(comm.rank(), comm.size());
        counters.count_traffic(inputs * bytes, outputs * bytes);
        let part = Signature { count: bytes / signature.data_type.size(), ..signature };
        let (mut input, mut output) = (staging.inputs[parity].as_ptr(), staging.outputs[parity].as_ptr());
        self.has_released_kernel =
            part == signature && inputs * bytes <= MOST_COPIED_BYTES && self.only_sends(comm, signature);
        if self.has_released_kernel {
            let own_piece = if signature.kind.scatters() { comm.rank() } else { 0 };
            self.copy.resize(((inputs + outputs) * bytes).div_ceil(size_of::<u64>()), 0);
            let copy = self.copy.as_mut_ptr().cast::<u8>();
            // SAFETY: the slots are ours until `done` says otherwise. They and the copy hold the call's pieces.
            unsafe {
                copy.copy_from_nonoverlapping(input, inputs * bytes);
                output.copy_from_nonoverlapping(input.add(own_piece * bytes), outputs * bytes);
            }
            staging.set_done(next);
            (input, output) = (copy, copy.wrapping_add(inputs * bytes));
        }
        let (call, _scope) = (part.on_host(input, output), log.latest_call());
        // SAFETY: the slots are ours until `done` says otherwise, and the copy until the next chunk starts.
        self.request = Some(unsafe { raw::start(comm, call) }?);
        Ok(true)
    }
}
