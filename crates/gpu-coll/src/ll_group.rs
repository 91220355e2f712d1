//! Lets the short collectives of a group share a launch of `kernels/ll_group.cu`.

use std::ffi::c_void;

use allfold_core::Result;

use crate::kernels::is_common;
use crate::layout::{GROUP_CALLS, LlCall, LlGroup};
use crate::plan::Protocol;
use crate::{Call, GpuComm};

impl GpuComm {
    /// Enqueues one launch's worth from the start of `calls`, and leaves the rest there. It does what
    /// [`Self::enqueue`] would do for each. The calls must have passed their checks, alignment included.
    ///
    /// # Safety
    /// As for [`Self::enqueue`].
    pub(crate) unsafe fn enqueue_next(&self, calls: &mut &[Call], stream: *mut c_void) -> Result<()> {
        let taken;
        (taken, *calls) = calls.split_at(self.sharing_a_launch(calls).max(1));
        // SAFETY: the caller guarantees the stream and the buffers, within which the plans keep the kernel.
        unsafe {
            if let [call] = taken {
                return self.enqueue(call, stream);
            }
            let (stream, mut group) = (self.stream(stream), [LlCall::default(); GROUP_CALLS]);
            for (arguments, call) in group.iter_mut().zip(taken) {
                *arguments = self.ll_call(call);
            }
            let blocks = group.iter().fold(0, |most, call| most.max(call.blocks.into()));
            let group = LlGroup { dev_comm: self.dev_comm, count: taken.len() as u32, calls: group };
            let launch = || self.kernels.ll_group.launch(stream, blocks, self.kernels.threads, &group);
            self.in_order(stream, launch).inspect_err(|_| {
                for call in taken {
                    let _ = call.poison_on(stream, self.rank, self.size);
                }
            })
        }
    }

    /// How many of the first `calls` use LL, and are independent of each other.
    fn sharing_a_launch(&self, calls: &[Call]) -> usize {
        if calls.len() < 2 || self.size == 1 || self.peers.staged {
            return 0;
        }
        let uses_ll = |Call { signature, factor, .. }: &Call| {
            signature.count > 0
                && factor.is_none()
                && is_common(signature, self.size)
                && self.peers.config.plan(signature, false).protocol == Protocol::LL
        };
        let overlap = |(a, a_bytes): (u64, usize), (b, b_bytes): (u64, usize)| {
            a.max(b) < (a + a_bytes as u64).min(b + b_bytes as u64)
        };
        let conflict = |a: &Call, b: &Call| {
            let ([a_in, a_out], [b_in, b_out]) =
                (a.buffers(self.rank, self.size), b.buffers(self.rank, self.size));
            overlap(a_out, b_in) || overlap(a_out, b_out) || overlap(a_in, b_out)
        };
        let joins = |&(index, call): &(usize, &Call)| {
            uses_ll(call) && !calls[..index].iter().any(|earlier| conflict(earlier, call))
        };
        calls.iter().enumerate().take(GROUP_CALLS).take_while(joins).count()
    }

    /// LL's lengths all fit 32 bits.
    fn ll_call(&self, call: &Call) -> LlCall {
        let plan = self.peers.config.plan(&call.signature, false);
        let all = self.arguments(call, &plan, None);
        LlCall {
            signature: all.signature,
            send: all.send,
            recv: all.recv,
            piece: all.piece as u32,
            total: all.total as u32,
            send_stride: all.send_stride as u32,
            recv_stride: all.recv_stride as u32,
            chunk: all.chunk,
            blocks: plan.blocks as u8,
            from: all.from as u8,
            to: all.to as u8,
            reduces: all.reduces,
            data_type: all.data_type,
            op: all.op,
            poison: all.poison,
        }
    }
}
