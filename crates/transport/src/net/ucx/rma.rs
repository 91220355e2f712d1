//! UCX's puts and gets. A packed key is the region's address, followed by UCX's own remote key.

use std::ops::Range;
use std::ptr::null_mut;

use allfold_core::{Result, error};

use super::api::*;
use super::{Transfer, Ucx, WorkerId, on_sent};
use crate::net::network::{RegionId, RemoteAddress, RemoteKey, Rma};

/// A peer's region. Its [`RemoteKey`] is the address of UCX's key.
pub(super) struct RemoteRegion {
    peer: WorkerId,
    start: u64,
}

impl Ucx {
    /// The endpoint, the address and the key by which UCX reaches `place`.
    fn resolve(&self, place: RemoteAddress) -> Result<(Handle, u64, Handle)> {
        let region = &self.remote_regions[&place.key];
        Ok((self.endpoint(region.peer)?, region.start + place.offset as u64, place.key.0 as Handle))
    }
}

impl Rma for Ucx {
    unsafe fn register(&mut self, range: Range<usize>) -> Result<(RegionId, Vec<u8>)> {
        let (mut key, mut len) = (null_mut(), 0);
        // SAFETY: the caller vouches for the range, and UCX for the length of its key.
        unsafe {
            let region = RegionId(self.map(range.clone(), UCS_MEMORY_TYPE_HOST)?.addr());
            self.regions.insert(region);
            let status = (self.api.ucp_rkey_pack)(self.context, region.0 as Handle, &mut key, &mut len);
            self.api.check(status, "pack a key").inspect_err(|_| self.deregister(region))?;
            let packed = [&(range.start as u64).to_le_bytes(), std::slice::from_raw_parts(key, len)].concat();
            (self.api.ucp_rkey_buffer_release)(key);
            Ok((region, packed))
        }
    }

    fn deregister(&mut self, region: RegionId) {
        if self.regions.remove(&region) {
            // SAFETY: it is one of UCX's handles, and is given up once.
            unsafe { (self.api.ucp_mem_unmap)(self.context, region.0 as Handle) };
        }
    }

    fn open_key(&mut self, peer: WorkerId, packed: &[u8]) -> Result<RemoteKey> {
        let (start, packed) =
            packed.split_first_chunk().ok_or_else(|| error!(Mismatch, "a rank sent no key"))?;
        let mut handle = null_mut();
        // SAFETY: the endpoint is open, and the key is one that UCX made.
        let status =
            unsafe { (self.api.ucp_ep_rkey_unpack)(self.endpoint(peer)?, packed.as_ptr(), &mut handle) };
        self.api.check(status, "unpack a key")?;
        let key = RemoteKey(handle.addr());
        self.remote_regions.insert(key, RemoteRegion { peer, start: u64::from_le_bytes(*start) });
        Ok(key)
    }

    fn close_key(&mut self, key: RemoteKey) {
        if self.remote_regions.remove(&key).is_some() {
            // SAFETY: no request uses it, and it is given up once.
            unsafe { (self.api.ucp_rkey_destroy)(key.0 as Handle) };
        }
    }

    unsafe fn put(&mut self, to: RemoteAddress, from: *const u8, len: usize) -> Result<Option<Transfer>> {
        let ((endpoint, to, key), params) = (self.resolve(to)?, self.params(0, on_sent as Handle, from));
        // SAFETY: the caller guarantees the memory at both ends.
        self.started(unsafe { (self.api.ucp_put_nbx)(endpoint, from, len, to, key, &params) }, "put")
    }

    unsafe fn get(&mut self, from: RemoteAddress, to: *mut u8, len: usize) -> Result<Option<Transfer>> {
        let ((endpoint, from, key), params) = (self.resolve(from)?, self.params(0, on_sent as Handle, to));
        // SAFETY: the caller guarantees the memory at both ends.
        self.started(unsafe { (self.api.ucp_get_nbx)(endpoint, to, len, from, key, &params) }, "get")
    }

    fn flush(&mut self, peer: WorkerId) -> Result<Option<Transfer>> {
        let (endpoint, params) = (self.endpoint(peer)?, self.params(0, on_sent as Handle, null_mut()));
        // SAFETY: the endpoint is open.
        self.started(unsafe { (self.api.ucp_ep_flush_nbx)(endpoint, &params) }, "flush")
    }
}
