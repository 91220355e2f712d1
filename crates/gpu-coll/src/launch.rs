//! Turns a collective into kernel launches.

use std::ffi::c_void;

use allfold_core::{DataType, ReduceOp, Result};
use allfold_gpu::{Kernel, RawStream};

use crate::call::{Call, Kind, Pieces, PreMulScalar, Signature};
use crate::comm::{GpuComm, SCRATCH_BYTES};
use crate::hierarchical::{self, Resources};
use crate::layout::{Aligned, Collective, DevComm, EVERYONE, STAGED_BLOCKS, Scale, Staged, Status, Worker};
use crate::plan::{Plan, staged_chunk};
use crate::proxy::Proxy;
use crate::window::SeenFrom;

/// The most yielding launches of one call. After them it spins.
const MOST_LAUNCHES: usize = 256;

/// The argument of a kernel that waits.
pub(crate) trait Waits {
    fn dev_comm(&mut self) -> &mut DevComm;
}

macro_rules! waits {
    ($($arguments:ty: $($field:ident).+;)*) => {$(
        impl Waits for $arguments {
            fn dev_comm(&mut self) -> &mut DevComm {
                &mut self.$($field).+
            }
        }
    )*};
}
waits! {
    Collective: dev_comm;
    Staged: dev_comm;
    crate::layout::Signals: dev_comm;
    crate::layout::ProxyPut: dev_comm;
    crate::layout::ProxyWait: dev_comm;
    crate::layout::Transfers: setup.dev_comm;
    crate::layout::TransferList: setup.dev_comm;
}

impl GpuComm {
    /// Enqueues a collective that has passed [`Call::check`]. A call of no elements does nothing. If the
    /// communicator has failed, or fails before the call has run, the output is poisoned.
    ///
    /// # Safety
    /// `stream` must be null or a stream of this rank's GPU. The buffers must be addressable by its kernels
    /// until the call has run.
    pub unsafe fn enqueue(&self, call: &Call, stream: *mut c_void) -> Result<()> {
        call.check_alignment()?;
        if call.signature.count == 0 {
            return self.check();
        }
        // SAFETY: the caller keeps the stream and the buffers valid until the call, or its poison, has run.
        unsafe {
            let stream = self.stream(stream);
            let enqueued = self.in_order(stream, || match call.factor {
                None => self.collective(call, stream),
                Some(factor) => self.premultiplied(call, factor, stream),
            });
            if enqueued.is_err() {
                // If the stream takes no more work, nothing on it will read the output either.
                let _ = call.poison_on(stream, self.rank, self.size);
            }
            enqueued
        }
    }

    /// Enqueues a wait for all ranks to reach this point of their streams.
    ///
    /// # Safety
    /// `stream` is null or a stream of this rank's GPU.
    pub(crate) unsafe fn barrier(&self, stream: *mut c_void) -> Result<()> {
        let signature =
            Signature { kind: Kind::AllReduce, count: 1, data_type: DataType::U8, op: ReduceOp::Or, root: 0 };
        let scratch = self.scratch.address();
        // SAFETY: the scratch memory is ours, and holds nothing between calls.
        unsafe { self.enqueue(&Call { signature, send: scratch, recv: scratch, factor: None }, stream) }
    }

    /// Scales a segment of the input into the scratch memory, sums that, and so on.
    unsafe fn premultiplied(&self, call: &Call, factor: PreMulScalar, stream: RawStream<'_>) -> Result<()> {
        let (whole, element) = (call.signature, call.signature.data_type.size());
        let Pieces { inputs: rows, outputs } = whole.pieces(self.rank, self.size);
        let segment = SCRATCH_BYTES / rows / 16 * 16 / element;
        let (factor, factor_at) = match factor {
            PreMulScalar::Value(value) => (Aligned(value), 0),
            PreMulScalar::At(address) => (Aligned::default(), address),
        };
        for first in (0..whole.count).step_by(segment) {
            let (count, offset) = (segment.min(whole.count - first), (first * element) as u64);
            let scale = Scale {
                factor,
                factor_at,
                from: call.send + offset,
                to: self.scratch.address(),
                stride: whole.piece() as u64,
                count: count as u64,
                rows: rows as u32,
                data_type: whole.data_type as u32,
            };
            let recv = if outputs == 0 { 0 } else { call.recv + offset };
            let part = Call { signature: Signature { count, ..whole }, send: scale.to, recv, factor: None };
            let blocks = count.div_ceil(4096).min(self.peers.config.blocks) as u32;
            // SAFETY: the segment lies within the caller's buffers, and its rows fit the scratch memory.
            unsafe {
                self.kernels.scale.launch(stream, blocks, self.kernels.threads, &scale)?;
                self.collective(&part, stream)?;
            }
        }
        Ok(())
    }

    unsafe fn collective(&self, call: &Call, stream: RawStream<'_>) -> Result<()> {
        // SAFETY: each path stays within the caller's buffers, whose sizes `Signature::pieces` gives.
        unsafe {
            if self.size == 1 && call.send == call.recv {
                Ok(())
            } else if self.size == 1 {
                stream.copy(call.recv, call.send, call.signature.piece())
            } else if let Some(resources) = self.proxy.as_ref().and_then(Proxy::hierarchy)
                && hierarchical::is_long(&call.signature, self.size)
            {
                self.through_hierarchy(call, resources, stream)
            } else if self.peers.staged {
                self.through_host(call, stream)
            } else {
                self.through_peers(call, stream)
            }
        }
    }

    unsafe fn through_peers(&self, call: &Call, stream: RawStream<'_>) -> Result<()> {
        let (signature, config) = (&call.signature, &self.peers.config);
        let buffers = call.buffers(self.rank, self.size);
        let registered = if config.may_be_direct(signature) { self.windows.locate(buffers) } else { None };
        let plan = config.plan(signature, registered.is_some());
        let kernel = self.kernels.collective(signature, self.size, plan.protocol);
        // SAFETY: the plan keeps the kernel within the buffers and the slots.
        unsafe {
            self.launch(
                kernel,
                plan.blocks,
                plan.waits(self.size),
                self.arguments(call, &plan, registered),
                stream,
            )
        }
    }

    /// The kernel's arguments for `call`. `registered` has its two buffers, if windows hold them.
    pub(crate) fn arguments(
        &self,
        call: &Call,
        plan: &Plan,
        registered: Option<[SeenFrom; 2]>,
    ) -> Collective {
        let (signature, config) = (&call.signature, &self.peers.config);
        let (kind, bytes) = (signature.kind, signature.piece());
        let (piece, root) = (plan.piece as u64, signature.root as u32);
        let [send_at, recv_at] = registered.unwrap_or_default();
        Collective {
            dev_comm: self.dev_comm,
            signature: Aligned(signature.pack(registered.is_some())),
            send: call.send,
            recv: call.recv,
            piece,
            total: if plan.split { bytes } else { bytes * self.size } as u64,
            send_stride: if plan.split || kind.scatters() { piece } else { 0 },
            recv_stride: if plan.split || kind.gathers() { piece } else { 0 },
            rounds: plan.rounds as u32,
            chunk: plan.chunk as u32,
            slot: config.slot() as u32,
            from: if kind.leaves_root() { root } else { EVERYONE as u32 },
            to: if kind.ends_at_root() { root } else { EVERYONE as u32 },
            protocol: plan.protocol as u8,
            reduces: kind.reduces(),
            split: plan.split,
            first_owner: plan.first_owner as u8,
            data_type: signature.data_type as u8,
            op: signature.op as u8,
            ring: self.peers.ring,
            send_at,
            recv_at,
            poison: call.poison(self.rank, self.size),
        }
    }

    unsafe fn through_hierarchy(
        &self,
        call: &Call,
        resources: &Resources,
        stream: RawStream<'_>,
    ) -> Result<()> {
        let signature = &call.signature;
        let arguments = Worker {
            dev_comm: self.dev_comm,
            signature: Aligned(signature.pack(false)),
            work: resources.work_queues_address(),
            send: call.send,
            recv: call.recv,
            piece: signature.piece() as u64,
            recv_pieces: signature.pieces(self.rank, self.size).outputs as u32,
            ranks: self.size as u32,
            data_type: signature.data_type as u8,
            op: signature.op as u8,
            poison: call.poison(self.rank, self.size),
        };
        let (blocks, threads) = (self.peers.config.blocks as u32, self.kernels.threads);
        self.wake_proxy(1, stream)?;
        // SAFETY: the proxy's commands keep the kernel within the buffers that the signature describes.
        unsafe { self.kernels.worker.launch(stream, blocks, threads, &arguments) }
    }

    unsafe fn through_host(&self, call: &Call, stream: RawStream<'_>) -> Result<()> {
        let signature = &call.signature;
        let Pieces { inputs, outputs } = signature.pieces(self.rank, self.size);
        let chunk = staged_chunk(signature.kind, self.size);
        let rounds = signature.piece().div_ceil(chunk);
        let arguments = Staged {
            dev_comm: self.dev_comm,
            signature: Aligned(signature.pack(false)),
            send: call.send,
            recv: call.recv,
            piece: signature.piece() as u64,
            send_pieces: inputs as u32,
            recv_pieces: outputs as u32,
            rounds: rounds as u32,
            chunk: chunk as u32,
            poison: call.poison(self.rank, self.size),
        };
        let blocks = self.peers.config.blocks.min(STAGED_BLOCKS);
        self.wake_proxy(1, stream)?;
        // SAFETY: a chunk of every piece fits the staging memory.
        unsafe { self.launch(self.kernels.staged, blocks, rounds, arguments, stream) }
    }

    /// Launches a kernel that waits for peers about `waits` times. `kernels/wait.cu` explains yielding.
    pub(crate) unsafe fn launch(
        &self,
        kernel: Kernel,
        blocks: usize,
        waits: usize,
        mut arguments: impl Waits,
        stream: RawStream<'_>,
    ) -> Result<()> {
        let (blocks, threads) = (blocks as u32, self.kernels.threads);
        let doorbell = self.dev_comm.status + std::mem::offset_of!(Status, doorbell) as u64;
        // Each peer that starts late may wake us once before the last of them does.
        let yielding =
            if self.peers.config.yields { (waits + self.peers.ranks.len()).min(MOST_LAUNCHES) } else { 0 };
        // SAFETY: `arguments` keeps the kernel within valid memory, and the doorbell lives as long as `self`.
        unsafe {
            for _ in 0..yielding {
                arguments.dev_comm().yields = 1;
                stream.write_word(doorbell, 0)?;
                kernel.launch(stream, blocks, threads, &arguments)?;
                stream.wait_word(doorbell, 1)?;
                arguments.dev_comm().resumes = 1;
            }
            arguments.dev_comm().yields = 0;
            kernel.launch(stream, blocks, threads, &arguments)
        }
    }
}
