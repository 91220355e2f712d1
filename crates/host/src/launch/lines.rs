//! Passes a rank's output on in whole lines, so that ranks never write into each other's.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// A line that grows past this is passed on in pieces.
const LONGEST_LINE: usize = 16 << 20;

pub(super) struct Relay {
    pipe: OwnedFd,
    /// What has been read since the last line end.
    partial: Vec<u8>,
    sink: Box<dyn Write>,
}

impl Relay {
    pub(super) fn new(pipe: OwnedFd, sink: Box<dyn Write>) -> Self {
        Self { pipe, partial: Vec::new(), sink }
    }

    /// Reads once, and returns whether to go on. Once our own output is closed, dropping the
    /// relay closes the rank's too.
    pub(super) fn pass_on(&mut self) -> bool {
        let mut buffer = [0; 65536];
        let Ok(length @ 1..) = rustix::io::read(&self.pipe, &mut buffer) else { return false };
        let held = self.partial.len();
        self.partial.extend_from_slice(&buffer[..length]);
        let whole = match buffer[..length].iter().rposition(|&byte| byte == b'\n') {
            Some(end) => held + end + 1,
            None if self.partial.len() > LONGEST_LINE => self.partial.len(),
            None => return true,
        };
        let written = self.sink.write_all(&self.partial[..whole]).and_then(|()| self.sink.flush());
        self.partial.drain(..whole);
        written.is_ok()
    }

    /// Passes on what an ended rank left in the pipe, without waiting for descendants that hold it.
    pub(super) fn drain(mut self) {
        let left = rustix::io::ioctl_fionread(&self.pipe).unwrap_or(0);
        for _ in 0..left.div_ceil(65536) {
            self.pass_on();
        }
    }
}

impl Drop for Relay {
    /// Ends an unfinished last line, so that the next rank's output does not continue it.
    fn drop(&mut self) {
        if !self.partial.is_empty() {
            self.partial.push(b'\n');
            let _ = self.sink.write_all(&self.partial).and_then(|()| self.sink.flush());
        }
    }
}

impl AsFd for Relay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}
