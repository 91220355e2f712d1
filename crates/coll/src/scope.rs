//! Non-blocking operations.

use std::cell::RefCell;
use std::marker::PhantomData;

use allfold_core::Result;
use allfold_engine::Request;

use crate::Communicator;
use crate::raw::{self, Call};

/// Starts non-blocking operations. They borrow their buffers until [`Communicator::scope`] returns, which has
/// an example.
///
/// Each method fails as its blocking form does. A failure that comes later is returned by [`Pending`], or by
/// the scope.
pub struct Scope<'b> {
    pub(crate) communicator: &'b Communicator,
    /// Dropping these waits for them, also when the scope's closure fails or panics.
    requests: RefCell<Vec<Request>>,
    /// Keeps `'b` from being shortened to less than the scope.
    invariant: PhantomData<&'b mut &'b ()>,
}

/// A non-blocking operation, like an `MPI_Request`. Its [`Scope`] waits for it, even if this handle is
/// dropped.
pub struct Pending<'s, 'b, T> {
    scope: &'s Scope<'b>,
    index: usize,
    output: *mut [T],
}

impl Communicator {
    /// Runs `body`, which starts non-blocking operations and may compute meanwhile. Then it waits for all of
    /// them.
    ///
    /// Collectives run in the order in which they were started. Sends and receives run concurrently, in order
    /// for each peer. Operations make progress only during calls to allfold.
    ///
    /// ```
    /// # use allfold_core::ReduceOp;
    /// let world = allfold_coll::Communicator::world()?;
    /// let mut total = [1.0f32; 1000];
    /// world.scope(|scope| {
    ///     let pending = scope.all_reduce_in_place(&mut total, ReduceOp::Sum)?;
    ///     while !pending.test()? {
    ///         // Compute something else.
    ///     }
    ///     assert_eq!(pending.wait()?[0], world.size() as f32);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), allfold_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// Returns the error of `body`, or else that of the first operation that fails.
    pub fn scope<'b, R>(&'b self, body: impl FnOnce(&Scope<'b>) -> Result<R>) -> Result<R> {
        let scope = Scope { communicator: self, requests: RefCell::default(), invariant: PhantomData };
        let result = body(&scope)?;
        scope.requests.into_inner().iter_mut().try_for_each(Request::finish).map(|()| result)
    }
}

impl<'b> Scope<'b> {
    /// # Safety
    /// The call's buffers, of which it writes `output`, are borrowed for `'b` and as large as it says.
    pub(crate) unsafe fn start<T>(&self, call: Call<'_>, output: *mut [T]) -> Result<Pending<'_, 'b, T>> {
        // SAFETY: the request is over before `scope` returns, which `'b` outlives.
        let request = unsafe { raw::start(self.communicator, call) }?;
        let mut requests = self.requests.borrow_mut();
        requests.push(request);
        Ok(Pending { scope: self, index: requests.len() - 1, output })
    }
}

impl<'b, T: 'b> Pending<'_, 'b, T> {
    /// Makes progress once, and returns whether the operation is complete.
    ///
    /// # Errors
    /// Fails if the communicator has failed.
    pub fn test(&self) -> Result<bool> {
        self.scope.requests.borrow_mut()[self.index].test()
    }

    /// Waits until the operation is complete, and returns the buffer that it wrote. For a send, that is
    /// empty.
    ///
    /// # Errors
    /// Fails if the communicator has failed.
    pub fn wait(self) -> Result<&'b mut [T]> {
        self.scope.requests.borrow_mut()[self.index].finish()?;
        // SAFETY: this was a `&'b mut`, and the operation has finished with it.
        Ok(unsafe { &mut *self.output })
    }
}
