//! Loaded kernels.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use allfold_core::Result;

use crate::api::Handle;
use crate::context::{call_in, call_relaxed};
use crate::{Context, Program, RawStream, cache, dependent_launch};

/// Kernels loaded on one GPU. Loading and unloading may wait for the kernels that run there.
pub struct Module {
    context: Context,
    handle: usize,
}

impl Module {
    /// Loads `source`, which is compiled unless the cache on disk has it.
    pub fn new(context: Context, source: impl Into<Program>) -> Result<Self> {
        Self::load(context, &cache::image(&source.into(), &context.properties()?.target)?)
    }

    /// The same for two sources, which are compiled side by side.
    pub fn pair(context: Context, sources: [Program; 2]) -> Result<[Self; 2]> {
        let target = &context.properties()?.target;
        let [first, second] = cache::images(&sources, target);
        Ok([Self::load(context, &first?)?, Self::load(context, &second?)?])
    }

    fn load(context: Context, image: &[u8]) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the image is the compiler's, whole, and the other pointer is to a local.
        unsafe { call_relaxed!(context, module_load(&mut handle, image.as_ptr())) }?;
        Ok(Self { context, handle: handle as usize })
    }

    /// The `extern "C"` kernel `name`. It is fully loaded now, even where modules load lazily.
    pub fn kernel(&self, name: &CStr) -> Result<Kernel> {
        let mut handle = null_mut();
        // SAFETY: the module is live, and the pointers are to a local and a C string.
        unsafe {
            call_relaxed!(self.context, module_kernel(&mut handle, self.handle as Handle, name.as_ptr()))
        }?;
        Ok(Kernel { handle: handle as usize, starts_early: false })
    }

    /// The same for a kernel whose threads all call `await_previous_kernel` of `portable.h` before they touch
    /// global memory. On GPUs that allow it, it may start before the previous kernel of its stream has ended.
    pub fn dependent_kernel(&self, name: &CStr) -> Result<Kernel> {
        Ok(Kernel { starts_early: dependent_launch::is_supported(self.context)?, ..self.kernel(name)? })
    }

    /// The `CUmodule` or `hipModule_t`.
    pub fn handle(&self) -> *mut c_void {
        self.handle as Handle
    }
}

/// The address and the size of the variable `name` of a module.
///
/// # Safety
/// `module` is null, or a `CUmodule` or `hipModule_t` of `context`.
pub unsafe fn module_variable(context: Context, module: *mut c_void, name: &CStr) -> Result<(u64, usize)> {
    let (mut address, mut bytes) = (0, 0);
    // SAFETY: `module` is null or a module of `context`, and the pointers are to locals and a C string.
    unsafe { call_in!(context, module_variable(&mut address, &mut bytes, module, name.as_ptr())) }?;
    Ok((address, bytes))
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is ours.
        let _ = unsafe { call_relaxed!(self.context, module_unload(self.handle as Handle)) };
    }
}

/// A kernel that takes one struct.
#[derive(Clone, Copy)]
pub struct Kernel {
    handle: usize,
    /// See [`Module::dependent_kernel`].
    starts_early: bool,
}

impl Kernel {
    /// Enqueues `blocks` blocks of `threads` threads.
    ///
    /// # Safety
    /// The module must be live and loaded on the stream's GPU, `A` must be laid out as the kernel's
    /// parameter, and `arguments` must keep the kernel within valid memory.
    #[inline]
    pub unsafe fn launch<A>(
        self,
        stream: RawStream<'_>,
        blocks: u32,
        threads: u32,
        arguments: &A,
    ) -> Result<()> {
        let (kernel, mut list) = (self.handle as Handle, [std::ptr::from_ref(arguments) as Handle]);
        let list = list.as_mut_ptr();
        // In a graph it would be a programmatic edge, on which the older calls that query a graph fail.
        if self.starts_early && stream.capture_id()?.is_none() {
            // SAFETY: `Module::dependent_kernel` has made this kernel, and the caller guarantees the rest.
            return unsafe { dependent_launch::launch(kernel, stream, blocks, threads, list) };
        }
        // SAFETY: the module is live, and `A` is the kernel's parameter. The runtime copies it before it
        // returns.
        unsafe {
            call_in!(
                stream.context,
                launch(kernel, blocks, 1, 1, threads, 1, 1, 0, stream.handle(), list, null_mut())
            )
        }
    }
}
