//! Passes a rank's output on in whole lines, so that ranks never write into each other's.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// A line that grows past this is passed on in pieces.
const LONGEST_LINE: usize = 16 << 20;
const READ_BYTES: usize = 65536;

/// The launcher's stdout or stderr, which all ranks share.
pub(super) struct Sink {
    file: File,
    /// Whether a rank has ended in the middle of a line of text. The line is ended only if another
    /// rank's output follows, so the output of a single writer is never changed.
    line_is_open: Cell<bool>,
}

impl Sink {
    pub(super) fn new(stream: impl AsFd) -> io::Result<Self> {
        Ok(Self { file: stream.as_fd().try_clone_to_owned()?.into(), line_is_open: Cell::new(false) })
    }

    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        if self.line_is_open.take() {
            (&self.file).write_all(b"\n")?;
        }
        (&self.file).write_all(bytes)
    }
}

pub(super) struct Relay<'a> {
    pipe: OwnedFd,
    /// What has been read since the last line end.
    partial: Vec<u8>,
    /// Whether the rank has written a zero byte. Such output has no lines to end.
    is_binary: bool,
    sink: &'a Sink,
}

impl<'a> Relay<'a> {
    pub(super) fn new(pipe: OwnedFd, sink: &'a Sink) -> Self {
        Self { pipe, partial: Vec::new(), is_binary: false, sink }
    }

    /// Reads once, and returns whether the pipe is still open. An error is the sink's.
    pub(super) fn pass_on(&mut self) -> io::Result<bool> {
        let mut buffer = [0; READ_BYTES];
        let Ok(length @ 1..) = rustix::io::read(&self.pipe, &mut buffer) else {
            return self.flush().map(|()| false);
        };
        let (new, held) = (&buffer[..length], self.partial.len());
        self.is_binary |= new.contains(&0);
        self.partial.extend_from_slice(new);
        let whole = match new.iter().rposition(|&byte| byte == b'\n') {
            Some(end) => held + end + 1,
            None if self.partial.len() > LONGEST_LINE => self.partial.len(),
            None => return Ok(true),
        };
        self.sink.write(&self.partial[..whole])?;
        self.partial.drain(..whole);
        Ok(true)
    }

    /// Passes on what an ended rank left in the pipe, without waiting for descendants that hold it.
    pub(super) fn drain(mut self) -> io::Result<()> {
        let left = rustix::io::ioctl_fionread(&self.pipe).unwrap_or(0);
        for _ in 0..left.div_ceil(READ_BYTES as u64) {
            self.pass_on()?;
        }
        self.flush()
    }

    /// Passes on an unfinished last line.
    fn flush(&mut self) -> io::Result<()> {
        if !self.partial.is_empty() {
            self.sink.write(&std::mem::take(&mut self.partial))?;
            self.sink.line_is_open.set(!self.is_binary);
        }
        Ok(())
    }
}

impl AsFd for Relay<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}
