//! CUDA's programmatic dependent launch, which overlaps a kernel's launch with the end of the previous kernel in its
//! stream. That saves a few microseconds, which is up to half of a short collective.
//!
//! Our kernels never let their own successors start early (`griddepcontrol.launch_dependents`). A successor could
//! then fill the GPU while ours waits for a peer that needs some of it.

use std::ffi::{c_int, c_uint};
use std::mem::offset_of;
use std::ptr::null_mut;

use allfold_core::Result;

use crate::api::{self, Handle, Vendor, cuda};
use crate::context::call_in;
use crate::{Context, RawStream};

/// `CUlaunchAttribute`, with an `int` in its union of values.
#[repr(C, align(8))]
struct Attribute {
    id: c_int,
    padding: c_int,
    value: c_int,
    rest_of_union: [c_int; 15],
}

/// `CUlaunchConfig`.
#[repr(C)]
struct Config<'a> {
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared_bytes: c_uint,
    stream: Handle,
    attributes: &'a Attribute,
    attribute_count: c_uint,
}

const _: () = {
    assert!(size_of::<Attribute>() == cuda(api::CUDA_ATTRIBUTE_SIZE) as usize);
    assert!(offset_of!(Attribute, value) == cuda(api::CUDA_ATTRIBUTE_VALUE_OFFSET) as usize);
    assert!(size_of::<Config<'_>>() == cuda(api::CUDA_CONFIG_SIZE) as usize);
    assert!(offset_of!(Config<'_>, stream) == cuda(api::CUDA_CONFIG_STREAM_OFFSET) as usize);
    assert!(offset_of!(Config<'_>, attribute_count) == cuda(api::CUDA_CONFIG_COUNT_OFFSET) as usize);
};

/// The same condition as in `await_previous_kernel`, since kernels are compiled for exactly their GPU.
pub(crate) fn is_supported(context: Context) -> Result<bool> {
    Ok(context.vendor() == Vendor::Cuda && context.attribute(api::CUDA_MAJOR)? >= 9)
}

/// # Safety
/// As for [`Kernel::launch`](crate::Kernel::launch), with `parameters` pointing to the address of the kernel's
/// struct. The GPU must support dependent launches, and the kernel must begin with `await_previous_kernel`.
#[inline]
pub(crate) unsafe fn launch(
    kernel: Handle,
    stream: RawStream<'_>,
    blocks: u32,
    threads: u32,
    parameters: *mut Handle,
) -> Result<()> {
    let config = Config {
        grid: [blocks, 1, 1],
        block: [threads, 1, 1],
        shared_bytes: 0,
        stream: stream.handle(),
        attributes: &Attribute {
            id: cuda(api::CUDA_DEPENDENT_LAUNCH),
            padding: 0,
            value: 1,
            rest_of_union: [0; 15],
        },
        attribute_count: 1,
    };
    let config = (&raw const config).cast();
    // SAFETY: the structs have the header's layout, and the driver copies them and the parameter before it returns.
    unsafe { call_in!(stream.context, cuda_launch_with_attributes(config, kernel, parameters, null_mut())) }
}
