//! A thread that writes to one TCP connection.
//!
//! The kernel does a connection's work on the thread that calls it, and one core fills only a part of a fast
//! link. While long messages flow both ways, a writer takes over the sends, and leaves the receives to the caller.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use allfold_bootstrap::Socket;
use allfold_sys::without_signals;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown, send, shutdown};

/// The name of a thread that writes to a TCP connection.
pub const WRITER_THREAD: &str = "allfold-tcp";

/// Dropping it ends the connection's output, with whatever has not been written.
pub(super) struct Writer {
    shared: Arc<Shared>,
    /// `None` only while it is dropped.
    thread: Option<(Sender<Vec<u8>>, JoinHandle<()>)>,
    /// The buffers of the messages that have been written.
    written: Receiver<Vec<u8>>,
}

struct Shared {
    socket: Arc<Socket>,
    /// How many messages have been queued and not yet written.
    queued: AtomicUsize,
    first_error: OnceLock<Errno>,
}

impl Writer {
    /// `None` if no thread can be started.
    pub(super) fn start(socket: Arc<Socket>) -> Option<Self> {
        let shared = Arc::new(Shared { socket, queued: AtomicUsize::new(0), first_error: OnceLock::new() });
        let ((queue, messages), (done, written)) = (mpsc::channel::<Vec<u8>>(), mpsc::channel());
        let served = shared.clone();
        let serve = move || {
            for message in messages {
                if let Err(cause) = write_all(&served.socket, &message) {
                    served.first_error.get_or_init(|| cause);
                }
                // Acquired by `is_busy`.
                served.queued.fetch_sub(1, Release);
                let _ = done.send(message);
            }
        };
        let thread =
            without_signals(|| std::thread::Builder::new().name(WRITER_THREAD.into()).spawn(serve)).ok()?;
        Some(Self { shared, thread: Some((queue, thread)), written })
    }

    /// Whether it has yet to write something. Until it has, nobody else may write to the connection.
    pub(super) fn is_busy(&self) -> bool {
        self.shared.queued.load(Acquire) > 0
    }

    /// Ends it, and returns the first error of a write. The kernel gives that only once.
    pub(super) fn into_error(self) -> Option<Errno> {
        let shared = self.shared.clone();
        drop(self);
        shared.first_error.get().copied()
    }

    /// The buffers that it no longer needs.
    pub(super) fn written(&self) -> impl Iterator<Item = Vec<u8>> {
        self.written.try_iter()
    }

    pub(super) fn queue(&self, message: Vec<u8>) {
        self.shared.queued.fetch_add(1, Relaxed);
        if let Some((queue, _)) = &self.thread {
            queue.send(message).expect("the thread runs until the queue is dropped");
        }
    }
}

fn write_all(socket: &Socket, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match send(socket, bytes, SendFlags::NOSIGNAL) {
            Ok(len) => bytes = &bytes[len..],
            Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(socket, PollFlags::OUT)], None),
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}

impl Drop for Writer {
    fn drop(&mut self) {
        // This ends a wait for room, and fails all later writes.
        let _ = shutdown(&self.shared.socket, Shutdown::Write);
        if let Some((queue, thread)) = self.thread.take() {
            drop(queue);
            let _ = thread.join();
        }
    }
}
