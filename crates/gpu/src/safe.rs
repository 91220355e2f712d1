//! The safe types that the public API offers.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::LazyLock;

use allfold_core::{Element, Result, ensure, error};

use crate::context::call_in;
use crate::{Allocation, Context, RawStream, Vendor, api, library};

/// A GPU of this machine, NVIDIA's or AMD's.
///
/// Every method of this type, of [`Stream`] and of [`DeviceBuffer`] fails with `Unavailable` if there is no
/// driver or GPU, and with `Gpu` if the driver reports an error. See [`DeviceBuffer`] for an example.
#[derive(Clone, Copy, PartialEq)]
pub struct Gpu(Context);

impl Gpu {
    /// How many GPUs this process sees. With none, the error says what is missing.
    pub fn count() -> Result<usize> {
        Context::count(vendor()?)
    }

    /// GPU number `index`. It shares its context with the CUDA or HIP runtime.
    pub fn open(index: usize) -> Result<Self> {
        Context::primary(vendor()?, index).map(Self)
    }

    /// The calling thread's GPU: the first, if it has chosen none.
    #[doc(hidden)]
    pub fn current() -> Result<Self> {
        Context::current(vendor()?).map(Self)
    }

    /// The product's name.
    pub fn name(&self) -> Result<String> {
        Ok(self.0.properties()?.name)
    }

    #[doc(hidden)]
    pub fn context(&self) -> Context {
        self.0
    }
}

fn vendor() -> Result<Vendor> {
    // On a machine with both kinds of GPU, a program that has loaded only HIP has its buffers on AMD's.
    static USES_HIP: LazyLock<bool> =
        LazyLock::new(|| library::has_runtime(Vendor::Hip) && !library::has_runtime(Vendor::Cuda));
    if *USES_HIP && Context::count(Vendor::Hip).is_ok() {
        return Ok(Vendor::Hip);
    }
    let Err(cuda) = Context::count(Vendor::Cuda) else { return Ok(Vendor::Cuda) };
    let Err(hip) = Context::count(Vendor::Hip) else { return Ok(Vendor::Hip) };
    Err(error!(Unavailable, "there is no GPU. For NVIDIA, {cuda}. For AMD, {hip}"))
}

/// A queue of work for a GPU, run in order. It does not synchronise with the default stream.
pub struct Stream(RawStream<'static>);

impl Stream {
    /// A new stream on `gpu`.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Self::in_context(gpu.0)
    }

    #[doc(hidden)]
    pub fn in_context(context: Context) -> Result<Self> {
        Self::with_priority(context, 0)
    }

    /// A stream whose blocks get a free multiprocessor before those of ordinary streams.
    #[doc(hidden)]
    pub fn urgent(context: Context) -> Result<Self> {
        // Both runtimes clamp it to their highest.
        Self::with_priority(context, -100)
    }

    fn with_priority(context: Context, priority: i32) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the pointer is to a local, and the stream lives until we drop it.
        unsafe {
            call_in!(context, stream_create(&mut handle, context.api.flag(api::NON_BLOCKING), priority))?;
            Ok(Self(RawStream::new(context, handle)))
        }
    }

    /// Blocks until all work enqueued so far has run.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    /// The `cudaStream_t` or `hipStream_t`, for the program's own kernels.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.handle()
    }

    /// The result cannot outlive the stream:
    ///
    /// ```compile_fail,E0505
    /// fn use_after_free(stream: allfold_gpu::Stream) {
    ///     let raw = stream.raw();
    ///     drop(stream);
    ///     let _ = raw.synchronize();
    /// }
    /// ```
    #[doc(hidden)]
    pub fn raw(&self) -> RawStream<'_> {
        self.0
    }

    #[doc(hidden)]
    pub fn context(&self) -> Context {
        self.0.context
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and the runtime lets its work finish.
        let _ = unsafe { call_in!(self.0.context, stream_destroy(self.0.handle())) };
    }
}

/// An array in a GPU's memory. Dropping it waits for all work on that GPU, so it outlives its uses.
///
/// Creating one fails with `OutOfMemory` if the GPU has no room. A method fails with `InvalidArgument` if a
/// slice has another length.
///
/// ```no_run
/// # use allfold_gpu::{DeviceBuffer, Gpu, Stream};
/// let gpu = Gpu::open(0)?;
/// println!("{} is the first of {}", gpu.name()?, Gpu::count()?);
/// let stream = Stream::new(&gpu)?;
///
/// let mut buffer = DeviceBuffer::<u32>::zeroed(3, &stream)?;
/// buffer.write(&[1, 2, 3], &stream)?;
/// assert_eq!(buffer.to_vec(&stream)?, [1, 2, 3]);
/// # Ok::<(), allfold_core::Error>(())
/// ```
pub struct DeviceBuffer<T> {
    memory: Allocation,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> DeviceBuffer<T> {
    /// `len` zeros on the stream's GPU.
    pub fn zeroed(len: usize, stream: &Stream) -> Result<Self> {
        let bytes = len.checked_mul(size_of::<T>());
        let bytes = bytes.ok_or_else(|| error!(OutOfMemory, "{len} elements of {} cannot exist", T::TYPE))?;
        let memory = Allocation::new(stream.context(), bytes)?;
        // SAFETY: the range is the allocation, and we wait for the work.
        unsafe { stream.0.zero(memory.address(), bytes) }?;
        stream.synchronize()?;
        Ok(Self { memory, len, element: PhantomData })
    }

    /// A copy of `values` on the stream's GPU.
    pub fn from_slice(values: &[T], stream: &Stream) -> Result<Self> {
        let memory = Allocation::new(stream.context(), size_of_val(values))?;
        let mut buffer = Self { memory, len: values.len(), element: PhantomData };
        buffer.write(values, stream)?;
        Ok(buffer)
    }

    /// Replaces the contents once the stream's earlier work has run, and waits for that.
    pub fn write(&mut self, values: &[T], stream: &Stream) -> Result<()> {
        let (given, len) = (values.len(), self.len);
        ensure!(given == len, InvalidArgument, "cannot write {given} elements to a buffer of {len}");
        // SAFETY: both ranges have this length, and `values` is borrowed until the copy has run.
        unsafe { stream.0.copy_and_wait(self.memory.address(), values.as_ptr() as u64, size_of_val(values)) }
    }

    /// The contents once the stream's earlier work has run.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec::<T>(self.len);
        let bytes = size_of_val(&*values);
        // SAFETY: both ranges have this length, and any bits are a valid element.
        unsafe { stream.0.copy_and_wait(values.as_mut_ptr() as u64, self.memory.address(), bytes) }?;
        Ok(values)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device pointer, for the program's own kernels.
    pub fn as_ptr(&self) -> *mut T {
        self.memory.address() as *mut T
    }

    #[doc(hidden)]
    pub fn context(&self) -> Context {
        self.memory.context()
    }
}
