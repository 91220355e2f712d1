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
use allfold_gpu_runtime::supervise;

use crate::kernels::Kernels;

/// How long the thread polls before it sleeps: longer than a round trip between nodes.
const POLL_TIME: Duration = Duration::from_micros(200);

/// Dropping it waits for its kernels.
pub(super) struct Launcher(Option<(Sender<u64>, JoinHandle<()>)>);

impl Launcher {
    /// `kernels` outlive it. A launch that fails fails `health`.
    pub(super) fn start(context: Context, health: Arc<Health>, kernels: &Kernels) -> Result<Self> {
        let (stream, kernel, threads) = (Stream::high_priority(context)?, kernels.deliver, kernels.threads);
        let (sender, receiver) = mpsc::channel();
        let launch_all = move || {
            supervise("proxy", &[&health], || {
                while let Some(number) = receive(&receiver) {
                    // SAFETY: the module is live, and the kernel applies only what `Inbox::stage` has checked.
                    unsafe { kernel.launch(stream.raw(), 1, threads, &number) }?;
                }
                Ok(())
            });
            let _ = stream.synchronize();
        };
        let thread = std::thread::Builder::new().name("allfold-deliver".into()).spawn(launch_all);
        Ok(Self(Some((sender, thread.context("start a thread")?))))
    }

    /// Has the kernel launched, which reports `number` as it starts and ends. This never blocks.
    pub(super) fn launch(&self, number: u64) {
        if let Some((sender, _)) = &self.0 {
            // The thread ends early only after failing the job.
            let _ = sender.send(number);
        }
    }
}

fn receive(receiver: &Receiver<u64>) -> Option<u64> {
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
