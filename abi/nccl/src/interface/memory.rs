//! `ncclMemAlloc`, and buffer registration, which is only a hint.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;

use allfold_core::sync::lock;
use allfold_core::{ErrorKind, Result, ensure, error};
use allfold_gpu::{AddressRange, Allocation, Context};

use super::handle::Comm;
use super::types::{output, uses_gpu};

/// By address: what `ncclMemAlloc` has given out. Dropping a block frees it.
static BLOCKS: Mutex<BTreeMap<usize, Box<dyn Send>>> = Mutex::new(BTreeMap::new());

/// Allocates with CUDA's virtual memory API where the GPU has it, as NCCL does. Peers can then map the memory
/// at equal strides, and it lasts until the last of them has unmapped it.
fn allocate_on_gpu(context: Context, bytes: usize) -> Result<(usize, Box<dyn Send>)> {
    match AddressRange::allocate(context, bytes) {
        Ok(range) => Ok((range.start() as usize, Box::new(range))),
        Err(cause) if cause.kind() == ErrorKind::Unsupported => {
            let memory = Allocation::new(context, bytes)?;
            Ok((memory.address() as usize, Box::new(memory)))
        }
        Err(cause) => Err(cause),
    }
}

fn allocate(bytes: usize) -> Result<*mut c_void> {
    const PAGE: usize = 4096;
    let (address, block): (usize, Box<dyn Send>) = if uses_gpu()? {
        allocate_on_gpu(Context::current(crate::VENDOR)?, bytes)?
    } else {
        let mut memory = Vec::<u8>::new();
        let reserved = memory.try_reserve_exact(bytes.saturating_add(PAGE));
        reserved.map_err(|_| error!(OutOfMemory, "cannot allocate {bytes} bytes"))?;
        ((memory.as_mut_ptr() as usize).next_multiple_of(PAGE), Box::new(memory))
    };
    lock(&BLOCKS).insert(address, block);
    Ok(address as *mut c_void)
}

fn free(pointer: *mut c_void) -> Result<()> {
    let block = lock(&BLOCKS).remove(&(pointer as usize));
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
        comm.get_open()?;
        output(out)?.write(buffer);
        Ok(())
    }

    fn ncclCommDeregister(comm: Comm, _registration: *mut c_void) { comm.get().map(drop) }
}
