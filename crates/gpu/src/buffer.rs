//! Device memory that the program owns.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use allfold_core::{Element, Result, error};

use crate::{Allocation, Context, DevicePtr, DevicePtrMut, DeviceView, DeviceViewMut, Gpu, Stream};

/// An array in a GPU's memory. Dropping it waits for all work on that GPU, so it outlives its uses.
///
/// Creating one fails with `OutOfMemory` if the GPU has no room. A method fails with `InvalidArgument` if a
/// slice has another length or a range is out of bounds, and with `Gpu` if the driver reports an error.
///
/// ```no_run
/// # use allfold_gpu::{DeviceBuffer, Gpu, Stream};
/// let stream = Stream::new(&Gpu::open(0)?)?;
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
        unsafe { stream.raw().zero(memory.address(), bytes) }?;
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
        self.as_view_mut().write(values, stream)
    }

    /// The contents once the stream's earlier work has run.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        self.as_view().to_vec(stream)
    }

    /// The elements in `range`, for reading.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<DeviceView<'_, T>> {
        self.as_view().slice(range)
    }

    /// The elements in `range`, for writing.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<DeviceViewMut<'_, T>> {
        self.as_view_mut().slice(range)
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

impl<T> DevicePtr<T> for DeviceBuffer<T> {
    fn as_view(&self) -> DeviceView<'_, T> {
        let (gpu, pointer) = (Gpu(self.memory.context()), self.memory.address() as *const T);
        // SAFETY: the allocation holds `len` elements. The view borrows it, and freeing waits for all work.
        unsafe { DeviceView::from_raw_parts(&gpu, pointer, self.len) }
    }
}

impl<T> DevicePtrMut<T> for DeviceBuffer<T> {
    fn as_view_mut(&mut self) -> DeviceViewMut<'_, T> {
        let (gpu, pointer) = (Gpu(self.memory.context()), self.memory.address() as *mut T);
        // SAFETY: as for `as_view`, and the borrow is exclusive, so no other view overlaps this one.
        unsafe { DeviceViewMut::from_raw_parts(&gpu, pointer, self.len) }
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_view().debug_as("DeviceBuffer", f)
    }
}
