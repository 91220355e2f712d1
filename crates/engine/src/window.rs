//! Accesses to windows on other nodes, with the waiting that they need.

use std::sync::Arc;

use allfold_base::Result;
use allfold_boot::Group;
use allfold_fabric::{Access, Net, Target, Window};

use crate::{Awaited, Engine};

/// When [`Engine::access`] returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// The access has been started. Its memory is in use until [`Engine::quiet`].
    Started,
    /// Its memory here is free again: a put's source has been read, and what was asked for has come.
    Released,
}

impl Engine {
    /// Makes a window with `len` bytes on each rank. Every rank of `group`, which is this engine's, calls this.
    pub fn window(&self, group: &dyn Group, len: usize) -> Result<Window> {
        Window::new(group, self.net.as_ref(), len)
    }

    /// Carries out `access` at `offset` in the part of `rank`, which is on another node. Messages
    /// say that this happened in `call`.
    ///
    /// # Safety
    /// The access lies within the window. Its own memory is valid for as long as `until` says, or
    /// until a call on this engine has failed.
    pub unsafe fn access(
        &self,
        call: &str,
        window: &Window,
        (rank, mut offset): (usize, usize),
        mut access: Access,
        until: Until,
    ) -> Result<()> {
        let net: &Arc<_> = self.net.as_ref().expect("the rank is on another node");
        let mut answers = 0;
        self.wait_until(call, Awaited::Progress(rank), || {
            // SAFETY: the caller's contract.
            while let Some((covered, needed)) = unsafe { window.start(rank, offset, access) } {
                (offset, answers) = (offset + covered, needed);
                access = match access {
                    Access::Put { from, len, lend } if covered < len => {
                        Access::Put { from: from.wrapping_add(covered), len: len - covered, lend }
                    }
                    Access::Get(Target { data, len }) if covered < len => {
                        Access::Get(Target { data: data.wrapping_add(covered), len: len - covered })
                    }
                    _ => return true,
                };
            }
            false
        })?;
        match (until, access) {
            (Until::Started, _) | (_, Access::Atomic { old: None, .. } | Access::Put { lend: false, .. }) => {
                Ok(())
            }
            (_, Access::Put { .. }) => {
                self.wait_until(call, Awaited::Progress(rank), || net.has_read_sources(rank))
            }
            _ => self.wait_until(call, Awaited::Progress(rank), || net.answers(rank) >= answers),
        }
    }

    /// Waits until every access that this rank has started, to any of its windows, is over at both ends.
    #[inline]
    pub fn quiet(&self, call: &str, window: &Window) -> Result<()> {
        self.net.as_ref().map_or(Ok(()), |net| self.settle(call, window, net))
    }

    fn settle(&self, call: &str, window: &Window, net: &Net) -> Result<()> {
        let nothing = Access::Get(Target { data: std::ptr::dangling_mut(), len: 0 });
        let unsettled = net.unsettled();
        for &(rank, _) in unsettled.iter().filter(|(_, unconfirmed)| *unconfirmed) {
            // SAFETY: it touches no memory.
            unsafe { self.access(call, window, (rank, 0), nothing, Until::Started) }?;
        }
        unsettled.into_iter().try_for_each(|(rank, _)| {
            let asked = net.questions(rank);
            self.wait_until(call, Awaited::Progress(rank), || {
                net.answers(rank) >= asked && net.has_read_sources(rank)
            })
        })
    }
}
