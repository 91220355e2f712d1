//! Operations that run while the caller does something else.

use std::cell::RefCell;
use std::marker::PhantomData;

use allfold_base::Result;
use allfold_engine::Request;

use crate::Communicator;
use crate::raw::{self, Call};

/// Starts operations, which borrow their buffers until [`Communicator::scope`] returns.
pub struct Scope<'b> {
    pub(crate) communicator: &'b Communicator,
    /// Dropping these waits for them, also when the scope's closure fails or panics.
    requests: RefCell<Vec<Request>>,
    /// Keeps `'b` from being shortened to less than the scope.
    invariant: PhantomData<&'b mut &'b ()>,
}

/// An operation that a [`Scope`] has started. The scope waits for it, whatever becomes of this.
pub struct Pending<'s, 'b, T> {
    scope: &'s Scope<'b>,
    index: usize,
    output: *mut [T],
}

impl Communicator {
    /// Runs `body`, which starts operations and may compute meanwhile, then waits for them all.
    ///
    /// Collectives run in the order in which they were started. Sends and receives move together,
    /// in order for each peer. Operations make progress during allfold's calls only.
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
    /// Makes some progress, and says whether the operation is over.
    pub fn test(&self) -> Result<bool> {
        self.scope.requests.borrow_mut()[self.index].test()
    }

    /// Waits until the operation is over, and gives back the buffer that it wrote, if any.
    pub fn wait(self) -> Result<&'b mut [T]> {
        self.scope.requests.borrow_mut()[self.index].finish()?;
        // SAFETY: this was a `&'b mut`, and the operation has finished with it.
        Ok(unsafe { &mut *self.output })
    }
}
