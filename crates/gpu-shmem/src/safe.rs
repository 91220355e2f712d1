//! The interface for Rust programs.

use std::ffi::CString;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use allfold_coll::Communicator;
use allfold_core::{Element, Result, ensure, error};
use allfold_gpu::{Gpu, Kernel, Module, Stream};
use allfold_shmem::HeapSize;

use crate::{Config, DeviceMemory, program};

/// A symmetric heap in GPU memory: every rank allocates the same buffers, and its kernels can reach those of
/// the others.
///
/// Kernels include `<rocshmem/rocshmem.hpp>`, and a rank is a PE. Call [`barrier`](Self::barrier) before
/// dropping the heap, unless the others are known to have finished with this rank's buffers.
///
/// # Errors
/// If a rank dies or disagrees, the kernels' waits end, and [`synchronize`](Self::synchronize) and every
/// later call return the cause. `allocate` fails with `OutOfMemory` if the heap is full, and `compile` with
/// `Gpu` and the compiler's messages if the source is wrong.
///
/// # Example
/// ```no_run
/// # use allfold_coll::Communicator;
/// # use allfold_gpu_shmem::DeviceHeap;
/// # use allfold_gpu::{Gpu, Stream};
/// const SOURCE: &str = r#"
///     #include <rocshmem/rocshmem.hpp>
///     extern "C" __global__ void count(long* total) { rocshmem::rocshmem_long_atomic_inc(total, 0); }
/// "#;
/// let world = Communicator::world()?;
/// let gpu = Gpu::open(world.local_rank() % Gpu::count()?)?;
/// let stream = Stream::new(&gpu)?;
/// let heap = DeviceHeap::new(&world, &gpu, 1 << 20)?;
/// let total = heap.allocate::<i64>(1)?;
/// let [count] = heap.compile(SOURCE, ["count"])?;
///
/// // SAFETY: the kernel takes one pointer, and touches only that element.
/// unsafe { count.launch(1, 1, &total.as_ptr(), &stream) }?;
/// heap.synchronize(&stream)?;
/// heap.barrier()?;
/// if world.rank() == 0 {
///     assert_eq!(total.to_vec(&stream)?, [world.size() as i64]);
/// }
/// # Ok::<(), allfold_core::Error>(())
/// ```
#[derive(Clone)]
pub struct DeviceHeap {
    pub(crate) memory: Arc<DeviceMemory>,
}

/// A buffer of a [`DeviceHeap`]. Its memory is kept as long as the heap, which lasts until all of its clones,
/// buffers and kernels have been dropped.
///
/// A method fails with `InvalidArgument` if a slice has another length or the stream is on another GPU, and
/// with the cause if the job has failed. See [`DeviceHeap`] for an example.
pub struct DeviceSymmetric<T> {
    pub(crate) heap: DeviceHeap,
    address: u64,
    len: usize,
    element: PhantomData<T>,
}

/// A kernel that can reach the buffers of a [`DeviceHeap`], where there is an example.
pub struct DeviceKernel {
    kernel: Kernel,
    _module: Arc<Module>,
    heap: DeviceHeap,
}

impl DeviceHeap {
    /// Collective over `world`. Each rank passes its own GPU and the same `bytes`. Each buffer takes a
    /// multiple of 256 bytes.
    ///
    /// It fails on every rank if the ranks pass different sizes, or if one cannot compile the library's kernels
    /// or allocate its heap.
    pub fn new(world: &Communicator, gpu: &Gpu, bytes: usize) -> Result<Self> {
        let config = Config {
            size: HeapSize { bytes, variable: "its size" },
            teams: 2,
            contexts: 0,
            on_host: false,
            holds_kernels: false,
        };
        Ok(Self { memory: Arc::new(DeviceMemory::new(world, gpu.context(), config)?) })
    }

    /// A buffer of `len` zeros. Every rank calls this with the same `len`.
    pub fn allocate<T: Element>(&self, len: usize) -> Result<DeviceSymmetric<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        let address = self.memory.allocate(bytes, 256, true)?;
        let address = address
            .ok_or_else(|| error!(OutOfMemory, "the GPU's heap has no room for {bytes} more bytes"))?;
        Ok(DeviceSymmetric { heap: self.clone(), address, len, element: PhantomData })
    }

    /// Compiles C++17, unless the cache on disk has it, and loads the `extern "C"` kernels `names`.
    /// Each takes one argument. Loading may wait for running kernels, so do it before any waits for a peer.
    pub fn compile<const N: usize>(&self, source: &str, names: [&str; N]) -> Result<[DeviceKernel; N]> {
        let module = Arc::new(Module::new(self.memory.context, program(source.into()))?);
        self.memory.install_now(&module)?;
        let kernels = names.map(|name| {
            let kernel = CString::new(name).ok().and_then(|name| module.kernel(&name).ok());
            kernel.ok_or_else(|| error!(InvalidArgument, "the source has no extern \"C\" kernel {name:?}"))
        });
        let kernels = kernels.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| DeviceKernel {
            heap: self.clone(),
            kernel: kernels[index],
            _module: module.clone(),
        }))
    }

    /// Blocks until `stream` is idle, and fails if the communicator has.
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        stream.synchronize()?;
        self.memory.check()
    }

    /// Waits until all that every rank's finished kernels have put or updated has arrived. Every rank calls this.
    pub fn barrier(&self) -> Result<()> {
        self.memory.quiet()?;
        self.memory.world.barrier()
    }

    pub(crate) fn check_stream(&self, stream: &Stream) -> Result<()> {
        ensure!(
            stream.context() == self.memory.context,
            InvalidArgument,
            "the stream is not on the heap's GPU"
        );
        Ok(())
    }
}

impl<T: Element> DeviceSymmetric<T> {
    /// The device pointer to this rank's buffer, by which kernels name the others' too.
    pub fn as_ptr(&self) -> *mut T {
        self.address as *mut T
    }

    /// The device pointer by which this rank's kernels can load and store the buffer of `rank`, as
    /// `rocshmem_ptr` gives it. It is `None` if they cannot address that rank's memory.
    pub fn peer_ptr(&self, rank: usize) -> Option<*mut T> {
        self.heap
            .memory
            .pointer(self.address, self.len * size_of::<T>(), rank)
            .map(|address| address as *mut T)
    }

    /// Elements in each rank's buffer.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the buffer has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Replaces this rank's contents once the stream's earlier work has run, and waits for that.
    pub fn write(&self, values: &[T], stream: &Stream) -> Result<()> {
        ensure!(
            values.len() == self.len,
            InvalidArgument,
            "a buffer of {} cannot take {} elements",
            self.len,
            values.len()
        );
        // SAFETY: both ranges have the buffer's length.
        unsafe { self.copy(self.address, values.as_ptr() as u64, stream) }
    }

    /// This rank's contents once the stream's earlier work has run.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec::<T>(self.len);
        // SAFETY: both ranges have the buffer's length, and any bits are a valid element.
        unsafe { self.copy(values.as_mut_ptr() as u64, self.address, stream) }.map(|()| values)
    }

    unsafe fn copy(&self, to: u64, from: u64, stream: &Stream) -> Result<()> {
        self.heap.check_stream(stream)?;
        // SAFETY: both ranges are valid for the buffer's length during this call.
        unsafe { stream.raw().copy_and_wait(to, from, self.len * size_of::<T>()) }?;
        self.heap.memory.check()
    }
}

impl DeviceKernel {
    /// Enqueues `blocks` blocks of `threads` threads. Blocks that wait for each other must all fit on
    /// the GPU at once. Between nodes, a grid that leaves no multiprocessor free is reached slowly.
    ///
    /// It fails with `InvalidArgument` if the stream is on another GPU, with `Gpu` if the driver refuses the
    /// launch, and with the cause if the job has failed.
    ///
    /// # Safety
    /// `A` is laid out as the kernel's argument, and the kernel stays within memory that is valid
    /// while it runs. It has ended before this is dropped.
    pub unsafe fn launch<A>(&self, blocks: u32, threads: u32, argument: &A, stream: &Stream) -> Result<()> {
        self.heap.check_stream(stream)?;
        self.heap.memory.check()?;
        // SAFETY: the module is live and on the stream's GPU, the argument has the kernel's layout, and the
        // kernel stays within valid memory.
        unsafe { self.kernel.launch(stream.raw(), blocks, threads, argument) }
    }
}

impl fmt::Debug for DeviceHeap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (world, gpu) = (&self.memory.world, &self.memory.context);
        let mut fields = f.debug_struct("DeviceHeap");
        fields
            .field("rank", &world.rank())
            .field("size", &world.size())
            .field("gpu", gpu)
            .finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for DeviceSymmetric<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("DeviceSymmetric");
        fields.field("ptr", &(self.address as *const T)).field("len", &self.len).finish_non_exhaustive()
    }
}

impl fmt::Debug for DeviceKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceKernel").field("heap", &self.heap).finish_non_exhaustive()
    }
}
