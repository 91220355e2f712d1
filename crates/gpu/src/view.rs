//! Borrowed device memory: part of a [`DeviceBuffer`](crate::DeviceBuffer), or memory that another library owns.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Deref, DerefMut, RangeBounds};

use allfold_core::{Element, Result, ensure, error};

use crate::{Gpu, Stream};

/// Device memory that a call can read: a [`DeviceBuffer`](crate::DeviceBuffer), a view, or a pointer to one.
///
/// Implement it for another library's array to pass that array itself. See [`DeviceViewMut`] for an example.
pub trait DevicePtr<T> {
    /// All of its elements.
    fn as_view(&self) -> DeviceView<'_, T>;
}

/// Device memory that a call can write too.
pub trait DevicePtrMut<T>: DevicePtr<T> {
    /// All of its elements.
    fn as_view_mut(&mut self) -> DeviceViewMut<'_, T>;
}

impl<T, P: Deref<Target: DevicePtr<T>>> DevicePtr<T> for P {
    fn as_view(&self) -> DeviceView<'_, T> {
        (**self).as_view()
    }
}

impl<T, P: DerefMut<Target: DevicePtrMut<T>>> DevicePtrMut<T> for P {
    fn as_view_mut(&mut self) -> DeviceViewMut<'_, T> {
        (**self).as_view_mut()
    }
}

/// Elements in a GPU's memory, borrowed for reading. See [`DeviceViewMut`] for an example.
pub struct DeviceView<'a, T> {
    gpu: Gpu,
    address: u64,
    len: usize,
    owner: PhantomData<&'a [T]>,
}

/// Elements in a GPU's memory, borrowed for reading and writing.
///
/// A method fails with `InvalidArgument` if a range or a slice does not fit the view, and with `Gpu` if the
/// driver reports an error.
///
/// ```no_run
/// # use allfold_gpu::{DeviceBuffer, DeviceViewMut, Gpu, Stream};
/// let gpu = Gpu::open(0)?;
/// let stream = Stream::new(&gpu)?;
/// let mut buffer = DeviceBuffer::<f32>::zeroed(4, &stream)?;
///
/// // Part of a buffer.
/// buffer.slice_mut(2..)?.write(&[1.0, 2.0], &stream)?;
/// assert_eq!(buffer.slice(1..3)?.to_vec(&stream)?, [0.0, 1.0]);
///
/// // Memory that someone else owns, such as what a PyTorch tensor's `data_ptr()` points to.
/// let (pointer, len) = (buffer.as_ptr(), buffer.len());
/// // SAFETY: the memory is on this GPU, outlives the view and its work, and has no other user meanwhile.
/// let mut view = unsafe { DeviceViewMut::from_raw_parts(&gpu, pointer, len) };
/// view.write(&[3.0; 4], &stream)?;
/// # Ok::<(), allfold_core::Error>(())
/// ```
pub struct DeviceViewMut<'a, T> {
    view: DeviceView<'a, T>,
    owner: PhantomData<&'a mut [T]>,
}

impl<'a, T> DeviceView<'a, T> {
    /// Borrows `len` elements at the device pointer `pointer`. Nothing is copied, and nothing is freed.
    ///
    /// # Safety
    /// The elements must be aligned, and the kernels of `gpu` must be able to address them. Calls only enqueue
    /// work, so the memory must stay allocated both for `'a` and until all work that was given it has run.
    pub unsafe fn from_raw_parts(gpu: &Gpu, pointer: *const T, len: usize) -> Self {
        Self { gpu: *gpu, address: pointer as u64, len, owner: PhantomData }
    }

    /// The GPU that holds it.
    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device pointer to the first element.
    pub fn as_ptr(&self) -> *const T {
        self.address as *const T
    }

    /// The elements in `range`. Fails with `InvalidArgument` if it is out of bounds.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&first) => Some(first),
            Bound::Excluded(&before) => before.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.len),
        };
        match (start, end) {
            (Some(start), Some(end)) if start <= end && end <= self.len => {
                Ok(Self { address: self.address + (start * size_of::<T>()) as u64, len: end - start, ..self })
            }
            _ => Err(error!(InvalidArgument, "the range is not within a buffer of {} elements", self.len)),
        }
    }
}

impl<T: Element> DeviceView<'_, T> {
    /// The contents once the stream's earlier work has run. Fails with `Gpu` if the driver reports an error.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec::<T>(self.len);
        let bytes = size_of_val(&*values);
        // SAFETY: both ranges have this length, and any bits are a valid element.
        unsafe { stream.raw().copy_and_wait(values.as_mut_ptr() as u64, self.address, bytes) }?;
        Ok(values)
    }
}

impl<'a, T> DeviceViewMut<'a, T> {
    /// Borrows `len` elements at the device pointer `pointer`. Nothing is copied, and nothing is freed.
    ///
    /// # Safety
    /// As for [`DeviceView::from_raw_parts`]. The memory must also be writable. If one call is given two views
    /// that overlap, they must form one of NCCL's in-place layouts.
    pub unsafe fn from_raw_parts(gpu: &Gpu, pointer: *mut T, len: usize) -> Self {
        // SAFETY: this function requires all that the other does.
        Self { view: unsafe { DeviceView::from_raw_parts(gpu, pointer, len) }, owner: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.view.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.view.len == 0
    }

    /// The device pointer to the first element.
    pub fn as_ptr(&self) -> *mut T {
        self.view.address as *mut T
    }

    /// The elements in `range`.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { view: self.view.slice(range)?, owner: PhantomData })
    }
}

impl<T: Element> DeviceViewMut<'_, T> {
    /// Replaces the contents once the stream's earlier work has run, and waits for that.
    pub fn write(&mut self, values: &[T], stream: &Stream) -> Result<()> {
        let (given, len) = (values.len(), self.len());
        ensure!(given == len, InvalidArgument, "cannot write {given} elements to a buffer of {len}");
        // SAFETY: both ranges have this length, and `values` is borrowed until the copy has run.
        unsafe { stream.raw().copy_and_wait(self.view.address, values.as_ptr() as u64, size_of_val(values)) }
    }
}

impl<T> Clone for DeviceView<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for DeviceView<'_, T> {}

impl<T> DevicePtr<T> for DeviceView<'_, T> {
    fn as_view(&self) -> DeviceView<'_, T> {
        *self
    }
}

impl<T> DevicePtr<T> for DeviceViewMut<'_, T> {
    fn as_view(&self) -> DeviceView<'_, T> {
        self.view
    }
}

impl<T> DevicePtrMut<T> for DeviceViewMut<'_, T> {
    fn as_view_mut(&mut self) -> DeviceViewMut<'_, T> {
        DeviceViewMut { view: self.view, owner: PhantomData }
    }
}

impl<T> DeviceView<'_, T> {
    /// Formats it as a struct called `name`.
    pub(crate) fn debug_as(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("gpu", &self.gpu)
            .field("ptr", &self.as_ptr())
            .field("len", &self.len)
            .finish()
    }
}

impl<T> fmt::Debug for DeviceView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.debug_as("DeviceView", f)
    }
}

impl<T> fmt::Debug for DeviceViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view.debug_as("DeviceViewMut", f)
    }
}
