//! Blocking RMA on ranks of other nodes, and `quiet`.

use std::sync::Arc;

use allfold_bootstrap::OobCollective;
use allfold_core::Result;
use allfold_transport::{Net, RecvBuffer, RmaMark, RmaOp, Window};

use crate::{Awaited, Engine};

/// The completion that [`Engine::access`] waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// None. The local buffer stays in use until [`Engine::quiet`].
    None,
    /// Local completion: a put's source can be reused, the data of a get or a fetching atomic has arrived, and any
    /// other atomic has been sent.
    Local,
}

impl Engine {
    /// Makes a window with `len` bytes on each rank. Every rank of `oob`, which is this engine's, calls this.
    pub fn window(&self, oob: &dyn OobCollective, len: usize) -> Result<Window> {
        Window::new(oob, self.net.as_ref(), len)
    }

    /// Carries out `access` at `offset` in the part of `rank`, which is on another node. Messages
    /// say that this happened in `call`.
    ///
    /// # Safety
    /// The access lies within the window. Its own memory is valid for as long as `completion` says, or
    /// until a call on this engine has failed.
    pub unsafe fn access(
        &self,
        call: &str,
        window: &Window,
        (rank, mut offset): (usize, usize),
        mut access: RmaOp,
        completion: Completion,
    ) -> Result<()> {
        let net: &Arc<_> = self.net.as_ref().expect("the rank is on another node");
        let mut mark = RmaMark::default();
        self.wait_until(call, Awaited::Progress(rank), || {
            // SAFETY: the caller keeps the local memory valid for as long as `completion` says, and the rest
            // lies within it.
            while let Some((covered, needed)) = unsafe { window.start(rank, offset, access) } {
                (offset, mark) = (offset + covered, needed);
                access = match access {
                    RmaOp::Put { from, len, zero_copy } if covered < len => {
                        RmaOp::Put { from: from.wrapping_add(covered), len: len - covered, zero_copy }
                    }
                    RmaOp::Get(RecvBuffer { data, len }) if covered < len => {
                        RmaOp::Get(RecvBuffer { data: data.wrapping_add(covered), len: len - covered })
                    }
                    _ => return true,
                };
            }
            false
        })?;
        match (completion, access) {
            (Completion::None, _) | (_, RmaOp::Put { zero_copy: false, .. }) => Ok(()),
            (_, RmaOp::Put { .. }) => {
                self.wait_until(call, Awaited::Progress(rank), || net.has_read_sources(rank))
            }
            _ if mark == RmaMark::default() => Ok(()),
            _ => self.wait_until(call, Awaited::Progress(rank), || net.has_completed(rank, mark)),
        }
    }

    /// Orders the later accesses to each rank of another node after the earlier puts and atomics to it.
    #[inline]
    pub fn fence(&self) {
        if let Some(net) = &self.net {
            net.fence();
        }
    }

    /// Waits for the remote completion of all RMA that this rank has started, on any of its windows.
    #[inline]
    pub fn quiet(&self, call: &str, window: &Window) -> Result<()> {
        self.net.as_ref().map_or(Ok(()), |net| self.flush(call, window, net))
    }

    fn flush(&self, call: &str, window: &Window, net: &Net) -> Result<()> {
        let nothing = RmaOp::Get(RecvBuffer { data: std::ptr::dangling_mut(), len: 0 });
        let unflushed = net.start_flushes();
        for &(rank, _) in unflushed.iter().filter(|(_, unconfirmed)| *unconfirmed) {
            // SAFETY: a get of no bytes touches no memory.
            unsafe { self.access(call, window, (rank, 0), nothing, Completion::None) }?;
        }
        unflushed.into_iter().try_for_each(|(rank, _)| {
            let mark = net.mark(rank);
            self.wait_until(call, Awaited::Progress(rank), || {
                net.has_completed(rank, mark) && net.has_read_sources(rank)
            })
        })
    }
}
