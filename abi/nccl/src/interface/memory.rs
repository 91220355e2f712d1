//! Allocation and registration.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, PoisonError};

use allfold_base::{Result, ensure, error};
use allfold_gpu::{Allocation, Context};

use super::group;
use super::handle::Comm;
use super::startup::uses_gpu;
use super::types::output;

/// By address: what `ncclMemAlloc` has given out. Dropping a block frees it.
static BLOCKS: Mutex<BTreeMap<usize, Box<dyn Send>>> = Mutex::new(BTreeMap::new());

/// Ordinary memory serves: any allocation can be a window.
fn allocate(bytes: usize) -> Result<*mut c_void> {
    const PAGE: usize = 4096;
    let (address, block): (usize, Box<dyn Send>) = if uses_gpu()? {
        let memory = Allocation::new(Context::current(crate::VENDOR)?, bytes)?;
        (memory.address() as usize, Box::new(memory))
    } else {
        let mut memory = Vec::<u8>::new();
        let reserved = memory.try_reserve_exact(bytes.saturating_add(PAGE));
        reserved.map_err(|_| error!(OutOfMemory, "cannot allocate {bytes} bytes"))?;
        ((memory.as_mut_ptr() as usize).next_multiple_of(PAGE), Box::new(memory))
    };
    BLOCKS.lock().unwrap_or_else(PoisonError::into_inner).insert(address, block);
    Ok(address as *mut c_void)
}

fn free(pointer: *mut c_void) -> Result<()> {
    let block = BLOCKS.lock().unwrap_or_else(PoisonError::into_inner).remove(&(pointer as usize));
    ensure!(block.is_some() || pointer.is_null(), InvalidArgument, "{pointer:p} is not from ncclMemAlloc");
    Ok(())
}

exports! {
    fn ncclMemAlloc(out: *mut *mut c_void, bytes: usize) {
        output(out)?.write(allocate(bytes)?);
        Ok(())
    }

    fn ncclMemFree(pointer: *mut c_void) { free(pointer) }

    // Peers take no part in this call, so they cannot map the buffer: it is a hint that we do not need.
    fn ncclCommRegister(comm: Comm, buffer: *mut c_void, _bytes: usize, out: *mut *mut c_void) {
        comm.get()?.open()?;
        output(out).map(|out| _ = out.write(buffer))
    }

    fn ncclCommDeregister(comm: Comm, _registration: *mut c_void) { comm.get().map(drop) }

    fn ncclCommWindowRegister(comm: Comm, buffer: *mut c_void, bytes: usize, out: *mut u64, _flags: c_int) {
        let (handle, address, out) = (comm.get()?, buffer as u64, output(out)?.write(0));
        ensure!(address != 0 && bytes > 0, InvalidArgument, "a window cannot be null or empty");
        group::submit(handle, move || {
            let live = handle.live()?;
            *out = live.device.as_ref().map_or(Ok(address), |device| device.register(&live.comm, address, bytes))?;
            Ok(())
        })
    }

    fn ncclCommWindowDeregister(comm: Comm, window: u64) {
        comm.get()?.live()?.device.as_ref().filter(|_| window != 0).map_or(Ok(()), |device| device.deregister(window))
    }
}
