//! The public API's handles of a GPU and of a stream.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use allfold_core::{Backoff, Result, check_interrupt, error};

use crate::context::call_in;
use crate::{Context, Event, RawStream, Vendor, api, library};

/// A GPU of this machine, NVIDIA's or AMD's.
///
/// A method fails with `Unavailable` if there is no driver or GPU, and with `Gpu` if the driver reports an
/// error.
///
/// ```no_run
/// # use allfold_gpu::Gpu;
/// for index in 0..Gpu::count()? {
///     println!("GPU {index}: {}", Gpu::open(index)?.name()?);
/// }
/// # Ok::<(), allfold_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gpu(pub(crate) Context);

impl Gpu {
    /// How many GPUs this process sees. With none, the error says what is missing.
    pub fn count() -> Result<usize> {
        Context::count(vendor()?)
    }

    /// GPU number `index`. It shares its context with the CUDA or HIP runtime. Fails with `InvalidArgument` if
    /// there is no such GPU.
    pub fn open(index: usize) -> Result<Self> {
        Context::primary(vendor()?, index).map(Self)
    }

    /// The calling thread's GPU: the first, if it has chosen none.
    #[doc(hidden)]
    pub fn current() -> Result<Self> {
        Context::current(vendor()?).map(Self)
    }

    /// The PCI address of each GPU that this process sees. It opens none.
    #[doc(hidden)]
    pub fn bus_ids() -> Result<Vec<String>> {
        let vendor = vendor()?;
        (0..Context::count(vendor)?).map(|index| Context::bus_id_of(vendor, index)).collect()
    }

    /// Its number among the GPUs that this process sees.
    pub fn index(&self) -> usize {
        self.0.index()
    }

    /// Whether it is AMD's, and so is driven by HIP instead of CUDA.
    pub fn is_amd(&self) -> bool {
        self.0.vendor() == Vendor::Hip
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
///
/// A method fails with `Gpu` if the driver reports an error. To use another library's stream, see
/// [`BorrowedStream`].
///
/// ```no_run
/// # use allfold_gpu::{Gpu, Stream};
/// let stream = Stream::new(&Gpu::open(0)?)?;
/// // Launch kernels of your own on `stream.as_raw()`, and then:
/// stream.synchronize()?;
/// # Ok::<(), allfold_core::Error>(())
/// ```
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
    pub fn high_priority(context: Context) -> Result<Self> {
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

    /// Records an event after the work enqueued so far.
    pub fn record(&self) -> Result<StreamEvent> {
        let event = Event::new(self.0.context)?;
        self.0.record(&event)?;
        Ok(StreamEvent(event))
    }

    /// The GPU that it belongs to.
    pub fn gpu(&self) -> Gpu {
        Gpu(self.0.context)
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

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("gpu", &self.gpu()).field("handle", &self.as_raw()).finish()
    }
}

/// A point in a [`Stream`], like a `cudaEvent_t`. A method fails with `Gpu` if the driver reports an error.
///
/// ```no_run
/// # use allfold_gpu::{Gpu, Stream};
/// let event = Stream::new(&Gpu::open(0)?)?.record()?;
/// event.wait()?;
/// assert!(event.is_complete()?);
/// # Ok::<(), allfold_core::Error>(())
/// ```
pub struct StreamEvent(Event);

impl StreamEvent {
    /// Whether the stream's work before this point has run.
    pub fn is_complete(&self) -> Result<bool> {
        self.0.query()
    }

    /// Waits until it has. Unlike [`Stream::synchronize`], the wait can be
    /// [interrupted](allfold_core::with_interrupt_check), which leaves the work enqueued.
    pub fn wait(&self) -> Result<()> {
        const CHECK_INTERVAL: Duration = Duration::from_millis(100);
        let (mut backoff, mut checked) = (Backoff::yielding(), Instant::now());
        while !self.is_complete()? {
            backoff.after_poll(false);
            if checked.elapsed() >= CHECK_INTERVAL {
                check_interrupt(checked.elapsed())?;
                checked = Instant::now();
            }
        }
        Ok(())
    }
}

impl fmt::Debug for StreamEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamEvent").finish_non_exhaustive()
    }
}

/// A stream that someone else owns, such as PyTorch's current stream. It serves wherever a [`Stream`] does, and
/// dropping it leaves the stream alone.
///
/// ```no_run
/// # use allfold_gpu::{BorrowedStream, DeviceBuffer, Gpu, Stream};
/// let gpu = Gpu::open(0)?;
/// # let owner = Stream::new(&gpu)?;
/// # let cuda_stream = owner.as_raw();
/// // SAFETY: `cuda_stream` belongs to this GPU, and outlives `stream`.
/// let stream = unsafe { BorrowedStream::from_raw(&gpu, cuda_stream) };
/// let buffer = DeviceBuffer::from_slice(&[1u8, 2], &stream)?;
/// # Ok::<(), allfold_core::Error>(())
/// ```
pub struct BorrowedStream<'a> {
    stream: ManuallyDrop<Stream>,
    owner: PhantomData<&'a ()>,
}

impl BorrowedStream<'_> {
    /// Borrows a `cudaStream_t` or a `hipStream_t`. Null is the default stream.
    ///
    /// # Safety
    /// `handle` must be null or a stream of `gpu`, and must not be destroyed while the result lives.
    pub unsafe fn from_raw(gpu: &Gpu, handle: *mut c_void) -> Self {
        // SAFETY: the stream outlives the result, which gives out only references to what it wraps.
        let stream = Stream(unsafe { RawStream::new(gpu.0, handle) });
        Self { stream: ManuallyDrop::new(stream), owner: PhantomData }
    }
}

impl Deref for BorrowedStream<'_> {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl fmt::Debug for BorrowedStream<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BorrowedStream").field(&**self).finish()
    }
}
