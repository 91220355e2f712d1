//! Buffers whose element type is known only at run time, and the calls on them. Bindings to other languages need
//! these.

use std::any::Any;
use std::fmt;

use allfold_core::{DataType, Element, Result, ensure};

use crate::Communicator;
use crate::raw::{self, Call};
use crate::typed::Span;

/// Host memory with an element type that is known only at run time. It owns the memory, or whatever keeps that
/// alive, such as a Python array.
///
/// ```
/// # use allfold_coll::{Buffer, Communicator};
/// # use allfold_core::{DataType, ReduceOp};
/// let world = Communicator::world()?;
/// let mut data = Buffer::from(vec![1.0f32; 100]);
/// assert_eq!((data.len(), data.data_type()), (100, DataType::F32));
/// world.blocking().all_reduce_in_place(&mut data, ReduceOp::Sum)?;
///
/// let request = world.non_blocking().all_reduce_in_place(data, ReduceOp::Max)?;
/// let data = request.wait()?;
/// assert_eq!(data.as_slice::<f32>()?[0], world.size() as f32);
/// # Ok::<(), allfold_core::Error>(())
/// ```
pub struct Buffer {
    span: Span,
    is_writable: bool,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: the constructors require that any thread may use the memory, as the borrow of the buffer allows.
unsafe impl Send for Buffer {}
// SAFETY: a shared borrow only reads the memory.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// A buffer that calls only read, of `len` elements at `data`. It keeps `owner` until it is dropped.
    ///
    /// # Safety
    /// Any thread may read the elements for as long as `owner` lives, and nothing writes them during a call on
    /// the buffer, or while a slice of it exists.
    pub unsafe fn read_only(
        data: *const u8,
        len: usize,
        data_type: DataType,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self {
            span: Span { data: data.cast_mut(), len, data_type },
            is_writable: false,
            _owner: Box::new(owner),
        }
    }

    /// As [`read_only`](Self::read_only), for a buffer that calls may also write.
    ///
    /// # Safety
    /// As for `read_only`. In addition the elements are writable, and nothing reads them during a call that
    /// writes them.
    pub unsafe fn writable(
        data: *mut u8,
        len: usize,
        data_type: DataType,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self { span: Span { data, len, data_type }, is_writable: true, _owner: Box::new(owner) }
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.span.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.span.len == 0
    }

    /// Their type.
    pub fn data_type(&self) -> DataType {
        self.span.data_type
    }

    /// The elements.
    ///
    /// # Errors
    /// Fails if they are not of type `T`, or not aligned for it.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        let Span { data, len, data_type } = self.span;
        ensure!(
            data_type == T::TYPE,
            InvalidArgument,
            "the buffer has {data_type} elements, not {}",
            T::TYPE
        );
        if len == 0 {
            return Ok(&[]);
        }
        ensure!(data.cast::<T>().is_aligned(), InvalidArgument, "the buffer is not aligned for {data_type}");
        // SAFETY: the type and the alignment are right, and a call that writes borrows or owns the buffer.
        Ok(unsafe { std::slice::from_raw_parts(data.cast(), len) })
    }

    pub(crate) fn for_reading(&self) -> Span {
        self.span
    }

    pub(crate) fn for_writing(&self) -> Result<Span> {
        ensure!(self.is_writable, InvalidArgument, "the buffer that the call would write is read-only");
        Ok(self.span)
    }
}

impl<T: Element> From<Vec<T>> for Buffer {
    fn from(mut elements: Vec<T>) -> Self {
        // SAFETY: the buffer owns the vector, and moving a vector does not move its elements.
        unsafe { Self::writable(elements.as_mut_ptr().cast(), elements.len(), T::TYPE, elements) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len())
            .field("data_type", &self.data_type())
            .finish_non_exhaustive()
    }
}

/// Fails unless one call can have `input` and `output` as its two buffers.
pub(crate) fn check_pair(input: Option<Span>, output: Option<Span>) -> Result<()> {
    let Some((input, output)) = input.zip(output) else { return Ok(()) };
    ensure!(
        input.data_type == output.data_type,
        InvalidArgument,
        "the send buffer has {} elements, but the receive buffer has {}",
        input.data_type,
        output.data_type
    );
    let overlap = input.data.max(output.data) < input.at(input.len).min(output.at(output.len));
    ensure!(!overlap, InvalidArgument, "the send and receive buffers overlap: use the call's in-place form");
    Ok(())
}

/// A communicator's blocking calls on [`Buffer`]s, which has an example.
///
/// Each fails as the [typed call](Communicator#errors) does, and also if its buffers differ in type, overlap,
/// or are read-only where it writes.
#[derive(Clone, Copy, Debug)]
pub struct Blocking<'a>(pub(crate) &'a Communicator);

/// A communicator's non-blocking calls on [`Buffer`]s, which has an example. Each takes its buffers, and returns
/// a [`Request`] that owns them. They fail as the [`Blocking`] calls do.
#[derive(Clone, Copy, Debug)]
pub struct NonBlocking<'a>(pub(crate) &'a Communicator);

impl Communicator {
    /// The blocking calls on [`Buffer`]s.
    pub fn blocking(&self) -> Blocking<'_> {
        Blocking(self)
    }

    /// The non-blocking calls on [`Buffer`]s. Unlike those of a [`scope`](Self::scope), they borrow nothing.
    pub fn non_blocking(&self) -> NonBlocking<'_> {
        NonBlocking(self)
    }
}

impl NonBlocking<'_> {
    /// Starts [`Communicator::barrier`].
    pub fn barrier(&self) -> Result<Request> {
        // SAFETY: a barrier has no buffers.
        Ok(Request::new(unsafe { raw::start(self.0, Call::barrier()) }?, None, None))
    }
}

/// A non-blocking call that owns its buffers and keeps its communicator, like an `MPI_Request`. Dropping it
/// waits for the call. [`Buffer`] has an example.
#[must_use = "dropping a request waits for it"]
pub struct Request {
    /// It is the first field, so that the call is over before the buffers are dropped.
    call: raw::Request,
    _input: Option<Buffer>,
    output: Option<Buffer>,
}

impl Request {
    pub(crate) fn new(call: raw::Request, input: Option<Buffer>, output: Option<Buffer>) -> Self {
        Self { call, _input: input, output }
    }

    /// Makes progress once, and returns whether the call is complete.
    ///
    /// # Errors
    /// Fails if the communicator has failed.
    pub fn test(&mut self) -> Result<bool> {
        self.call.test()
    }

    /// Waits until the call is complete, and returns the buffer that it wrote. For a send or a barrier, that is
    /// empty.
    ///
    /// # Errors
    /// Fails if the communicator has failed.
    pub fn wait(mut self) -> Result<Buffer> {
        self.call.finish()?;
        Ok(self.output.take().unwrap_or_else(|| Vec::<u8>::new().into()))
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("output", &self.output).finish_non_exhaustive()
    }
}
