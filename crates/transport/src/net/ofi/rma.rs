//! libfabric's puts and gets. A put completes only when it is visible at its target, so a flush just waits for the
//! earlier puts.

use std::ops::Range;

use allfold_core::{Result, error};

use super::api::{FI_READ, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_WRITE};
use super::endpoint::{LocalBuffer, RemoteBuffer};
use super::operation::{Action, Operation};
use super::{Ofi, buffers};
use crate::copy_untorn;
use crate::net::network::{RegionId, RemoteAddress, RemoteKey, Rma, Transfer, WorkerId};

impl Ofi {
    fn resolve(&self, place: RemoteAddress) -> (WorkerId, RemoteBuffer) {
        let (peer, start) = self.remote_regions[&place.key];
        (peer, RemoteBuffer { address: start.address + place.offset as u64, ..start })
    }

    /// Starts to read or write the caller's `len` bytes at `data`. Few bytes are copied instead of being registered.
    ///
    /// # Safety
    /// They stay valid until the transfer is complete.
    pub(super) unsafe fn access(
        &mut self,
        peer: WorkerId,
        mut action: Action,
        data: *mut u8,
        len: usize,
    ) -> Result<Transfer> {
        let transfer = self.new_transfer();
        if len <= buffers::MAX_BYTES {
            let buffer = self.buffers.take(&mut self.endpoint, len)?;
            match &mut action {
                Action::Read { copy_to, .. } => *copy_to = Some(data),
                // SAFETY: the caller guarantees the bytes, and the buffer has room for them.
                _ => unsafe { copy_untorn(data, buffer.data, len) },
            }
            return self.start(Operation::new(action, peer, buffer, Some(transfer))).map(|()| transfer);
        }
        let mut operation = Operation::new(
            action,
            peer,
            LocalBuffer { data, len, descriptor: std::ptr::null_mut() },
            Some(transfer),
        );
        operation.owns_buffer = false;
        if self.endpoint.needs_local_registration() {
            let access = if matches!(action, Action::Write(_)) { FI_WRITE } else { FI_READ };
            // SAFETY: the region is dropped with the operation.
            let region = unsafe { self.endpoint.register(data, len, access) }?;
            (operation.buffer.descriptor, operation.region) = (region.descriptor, Some(region));
        }
        self.start(operation).map(|()| transfer)
    }
}

impl Rma for Ofi {
    unsafe fn register(&mut self, range: Range<usize>) -> Result<(RegionId, Vec<u8>)> {
        // SAFETY: the caller keeps the range until it is deregistered.
        let region = unsafe {
            self.endpoint.register(range.start as *const u8, range.len(), FI_REMOTE_READ | FI_REMOTE_WRITE)
        }?;
        let (id, packed) = (RegionId(self.new_number()), bytemuck::bytes_of(&region.remote).to_vec());
        self.regions.insert(id, region);
        Ok((id, packed))
    }

    fn deregister(&mut self, region: RegionId) {
        self.regions.remove(&region);
    }

    fn open_key(&mut self, peer: WorkerId, packed: &[u8]) -> Result<RemoteKey> {
        let start =
            bytemuck::try_pod_read_unaligned(packed).map_err(|_| error!(Mismatch, "a rank sent no key"))?;
        let key = RemoteKey(self.new_number());
        self.remote_regions.insert(key, (peer, start));
        Ok(key)
    }

    fn close_key(&mut self, key: RemoteKey) {
        self.remote_regions.remove(&key);
    }

    unsafe fn put(&mut self, to: RemoteAddress, from: *const u8, len: usize) -> Result<Option<Transfer>> {
        let (peer, to) = self.resolve(to);
        // SAFETY: the caller keeps `from` readable, and a write only reads it.
        let transfer = unsafe { self.access(peer, Action::Write(to), from.cast_mut(), len) }?;
        self.peers.entry(peer).or_default().puts.insert(transfer.0);
        Ok(Some(transfer))
    }

    unsafe fn get(&mut self, from: RemoteAddress, to: *mut u8, len: usize) -> Result<Option<Transfer>> {
        let (peer, from) = self.resolve(from);
        // SAFETY: the caller keeps `to` writable.
        unsafe { self.access(peer, Action::Read { from, copy_to: None, rendezvous: None }, to, len) }
            .map(Some)
    }

    fn flush(&mut self, peer: WorkerId) -> Result<Option<Transfer>> {
        let transfer = self.new_transfer();
        let state = self.peers.get_mut(&peer).filter(|state| !state.has_failed);
        let state = state.ok_or_else(|| error!(PeerLost, "the connection to another node has ended"))?;
        if state.puts.is_empty() {
            return Ok(None);
        }
        state.flushes.push_back(transfer);
        Ok(Some(transfer))
    }
}
