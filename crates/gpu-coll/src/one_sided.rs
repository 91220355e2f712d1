//! One-sided calls on windows: a put with a signal, a signal alone, and waiting for signals.
//!
//! Where the peer's buffer is mapped, a put is a copy on the stream, and `kernels/signal.cu` does the rest. Other
//! calls go through the proxy threads: see `proxy/puts.rs`.

use std::ffi::c_void;

use allfold_core::{Result, ensure};
use allfold_gpu::RawStream;

use crate::GpuComm;
use crate::layout::{Aligned, PUT_CHUNK_BYTES, ProxyPut, ProxyWait, Signals};
use crate::proxy::SignalWait;

/// A copy into a peer's buffer of a window.
#[derive(Clone, Copy, Debug, Default)]
pub struct Put {
    /// The source's address.
    pub data: u64,
    /// Its length.
    pub bytes: usize,
    /// The number from [`GpuComm::register`].
    pub window: u64,
    /// Where it goes, in bytes from the start of the peer's buffer.
    pub offset: usize,
}

/// A call in which only one rank takes part.
#[derive(Clone, Copy, Debug)]
pub enum OneSided {
    /// Sends one signal. Signals and puts to a peer arrive in the order of the calls.
    Signal {
        /// The target.
        peer: usize,
        /// Data that arrives before the signal.
        put: Option<Put>,
    },
    /// Holds the stream until more signals have arrived, beyond those that earlier waits have taken.
    Wait {
        /// Their sender.
        peer: usize,
        /// How many.
        signals: u32,
    },
}

impl GpuComm {
    /// Whether there are one-sided calls. AMD cards of one node have neither mapped windows nor a proxy thread.
    pub fn has_one_sided_calls(&self) -> bool {
        self.maps_windows() || self.proxy.is_some()
    }

    /// Fails unless this rank can make `call`.
    pub fn check_one_sided(&self, call: &OneSided) -> Result<()> {
        ensure!(self.has_one_sided_calls(), Unsupported, "one-sided calls within one node need NVIDIA GPUs");
        let (&(OneSided::Signal { peer, .. } | OneSided::Wait { peer, .. }), size) = (call, self.size);
        ensure!(peer < size, InvalidArgument, "the peer is rank {peer}, but there are {size} ranks");
        if let OneSided::Signal { put: Some(put), .. } = call {
            ensure!(put.data != 0 || put.bytes == 0, InvalidArgument, "the send buffer is null");
            self.windows.target_of(put, peer, self.mapped_index(peer))?;
        }
        Ok(())
    }

    /// Enqueues the puts and signals among `calls`, which have passed their check. They wait for no peer's program.
    ///
    /// # Safety
    /// As for [`Self::enqueue`].
    pub unsafe fn send_signals(&self, calls: &[OneSided], stream: *mut c_void) -> Result<()> {
        if !calls.iter().any(|call| matches!(call, OneSided::Signal { .. })) {
            return Ok(());
        }
        // SAFETY: `stream` belongs to this GPU, and the sources stay valid. Each target lies in a window, which
        // stays mapped until this communicator's launches have run.
        unsafe {
            let stream = self.stream(stream);
            self.in_order(stream, || {
                let mut arguments = Signals { dev_comm: self.dev_comm, ..Signals::default() };
                for call in calls {
                    let OneSided::Signal { peer, put } = *call else { continue };
                    let put = put.filter(|put| put.bytes > 0);
                    let Some(index) = self.mapped_index(peer) else {
                        self.put_through_proxy(peer, put, stream)?;
                        continue;
                    };
                    arguments.to_send[index] += 1;
                    if let Some(put) = put {
                        stream.copy(self.windows.target_of(&put, peer, Some(index))?, put.data, put.bytes)?;
                    }
                }
                if arguments.to_send.iter().all(|&signals| signals == 0) {
                    return Ok(());
                }
                self.kernels.signals.launch(stream, 1, self.kernels.threads, &arguments)
            })
        }
    }

    unsafe fn put_through_proxy(&self, peer: usize, put: Option<Put>, stream: RawStream<'_>) -> Result<()> {
        let target = put.map(|put| self.windows.target_of(&put, peer, None)).transpose()?.unwrap_or(0);
        let Put { data, bytes, window, .. } = put.unwrap_or_default();
        let chunks = bytes.div_ceil(PUT_CHUNK_BYTES).max(1);
        let arguments = ProxyPut {
            dev_comm: self.dev_comm,
            source: data,
            target,
            bytes: bytes as u64,
            window,
            peer: peer as u32,
            chunks: chunks as u32,
        };
        self.wake_proxy(1, stream)?;
        // SAFETY: the kernel reads only the put's source.
        unsafe { self.launch(self.kernels.proxy_put, 1, chunks, arguments, stream) }
    }

    /// Enqueues the waits among `calls`, which have passed their check.
    ///
    /// # Safety
    /// `stream` is null or a stream of this rank's GPU.
    pub unsafe fn wait_for_signals(&self, calls: &[OneSided], stream: *mut c_void) -> Result<()> {
        if !calls.iter().any(|call| matches!(call, OneSided::Wait { signals: 1.., .. })) {
            return Ok(());
        }
        // SAFETY: `stream` belongs to this GPU. The kernels touch only the communicator's memory and its windows.
        unsafe {
            let stream = self.stream(stream);
            self.in_order(stream, || {
                let mut arguments = Signals { dev_comm: self.dev_comm, ..Signals::default() };
                for call in calls {
                    let OneSided::Wait { peer, signals: signals @ 1.. } = *call else { continue };
                    match self.mapped_index(peer) {
                        Some(index) => arguments.to_take[index] += u64::from(signals),
                        None => self.wait_through_proxy(peer, signals, stream)?,
                    }
                }
                match arguments.to_take.iter().sum::<u64>() as usize {
                    0 => Ok(()),
                    waits => self.launch(self.kernels.signals, 1, waits, arguments, stream),
                }
            })
        }
    }

    unsafe fn wait_through_proxy(&self, peer: usize, signals: u32, stream: RawStream<'_>) -> Result<()> {
        let proxy = self.proxy.as_ref().expect("the call has passed its check");
        let deregistered = proxy.deregistered_windows().count();
        let request = Aligned(SignalWait { peer, signals, deregistered }.pack());
        let arguments = ProxyWait { dev_comm: self.dev_comm, request };
        self.wake_proxy(1, stream)?;
        // SAFETY: the kernel writes only into windows that are registered, or were when it was launched.
        unsafe { self.launch(self.kernels.proxy_wait, 1, signals as usize, arguments, stream) }
    }
}
