//! The thread that launches the kernel `deliver`.
//!
//! The proxy thread cannot do that itself. CUDA blocks every launch while another thread loads a kernel or
//! frees memory, and that waits for kernels which may in turn be waiting for the proxy thread.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allfold_coll::raw::Health;
use allfold_core::{Context as _, Result};
use allfold_gpu::{Context, Stream};
use allfold_gpu_coll::supervise;

use crate::kernels::Kernels;
use crate::layout::Delivery;

/// How long the thread polls before it sleeps: longer than a round trip between nodes.
const POLL_TIME: Duration = Duration::from_micros(200);

/// Dropping it waits for its kernels.
pub(super) struct Launcher(Option<(Sender<Delivery>, JoinHandle<()>)>);

impl Launcher {
    /// `kernels` outlive it. A launch that fails fails `health`.
    pub(super) fn start(context: Context, health: Arc<Health>, kernels: &Kernels) -> Result<Self> {
        let (stream, kernel, threads) = (Stream::high_priority(context)?, kernels.deliver, kernels.threads);
        let (sender, receiver) = mpsc::channel();
        let launch_all = move || {
            supervise("proxy", &[&health], || {
                while let Some(delivery) = receive(&receiver) {
                    // SAFETY: the module is live, and `launch` requires the delivery to stay within valid
                    // memory.
                    unsafe { kernel.launch(stream.raw(), 1, threads, &delivery) }?;
                }
                Ok(())
            });
            let _ = stream.synchronize();
        };
        let thread = std::thread::Builder::new().name("allfold-deliver".into()).spawn(launch_all);
        Ok(Self(Some((sender, thread.context("start a thread")?))))
    }

    /// Has a kernel launched for `delivery`, after those before it. It never blocks.
    ///
    /// # Safety
    /// The requests stay within the delivery's memory and the heap. That memory is left alone until
    /// the delivery has been applied, or this has been dropped.
    pub(super) unsafe fn launch(&self, delivery: Delivery) {
        if let Some((sender, _)) = &self.0 {
            // The thread ends early only after failing the job.
            let _ = sender.send(delivery);
        }
    }
}

fn receive(receiver: &Receiver<Delivery>) -> Option<Delivery> {
    let start = Instant::now();
    while start.elapsed() < POLL_TIME {
        match receiver.try_recv() {
            Err(TryRecvError::Empty) => std::thread::yield_now(),
            received => return received.ok(),
        }
    }
    receiver.recv().ok()
}

impl Drop for Launcher {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
