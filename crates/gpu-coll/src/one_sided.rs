//! One-sided calls on windows: a put with a signal, a signal alone, and waiting for signals.
//!
//! A put is a copy on the stream, into the peer's mapped buffer. `kernels/signal.cu` does the rest.

use std::ffi::c_void;

use allfold_core::{Result, ensure};

use crate::GpuComm;
use crate::layout::Signals;

/// A copy into a peer's buffer of a window.
#[derive(Clone, Copy, Debug)]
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
    /// Fails unless this rank can make `call`.
    pub fn check_one_sided(&self, call: &OneSided) -> Result<()> {
        ensure!(
            self.maps_windows(),
            Unsupported,
            "one-sided calls need NVIDIA GPUs of one node, all with peer access"
        );
        let (&(OneSided::Signal { peer, .. } | OneSided::Wait { peer, .. }), size) = (call, self.size);
        ensure!(peer < size, InvalidArgument, "the peer is rank {peer}, but there are {size} ranks");
        if let OneSided::Signal { put: Some(put), .. } = call {
            ensure!(put.data != 0 || put.bytes == 0, InvalidArgument, "the send buffer is null");
            self.windows.target_of(put, peer)?;
        }
        Ok(())
    }

    /// Enqueues the puts and signals among `calls`, which have passed their check. They wait for no peer.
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
                    arguments.to_send[peer] += 1;
                    if let Some(put) = put.filter(|put| put.bytes > 0) {
                        stream.copy(self.windows.target_of(&put, peer)?, put.data, put.bytes)?;
                    }
                }
                self.kernels.signals.launch(stream, 1, self.kernels.threads, &arguments)
            })
        }
    }

    /// Enqueues the waits among `calls`, which have passed their check.
    ///
    /// # Safety
    /// `stream` is null or a stream of this rank's GPU.
    pub unsafe fn wait_for_signals(&self, calls: &[OneSided], stream: *mut c_void) -> Result<()> {
        let mut arguments = Signals { dev_comm: self.dev_comm, ..Signals::default() };
        for call in calls {
            if let OneSided::Wait { peer, signals } = *call {
                arguments.to_take[peer] += u64::from(signals);
            }
        }
        let waits = arguments.to_take.iter().sum::<u64>() as usize;
        if waits == 0 {
            return Ok(());
        }
        // SAFETY: `stream` belongs to this GPU, and the kernel touches only the communicator's memory.
        unsafe {
            let stream = self.stream(stream);
            self.in_order(stream, || self.launch(self.kernels.signals, 1, waits, arguments, stream))
        }
    }
}
