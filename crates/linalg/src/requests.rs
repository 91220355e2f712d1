//! A queue of non-blocking sends and receives. No other file of this crate starts any.

use std::collections::VecDeque;

use allfold_coll::Communicator;
use allfold_coll::raw::{self, Call, Request};
use allfold_core::{Error, Result};

use crate::Scalar;
use crate::view::{View, ViewMut};

/// A position in the queue: how many receives and sends had been posted at some moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Fence {
    receives: usize,
    sends: usize,
}

/// Requests in the order of their start.
#[derive(Default)]
struct Fifo {
    pending: VecDeque<Request>,
    finished: usize,
}

impl Fifo {
    fn started(&self) -> usize {
        self.finished + self.pending.len()
    }

    fn retire_finished(&mut self) -> Result<()> {
        while let Some(oldest) = self.pending.front_mut()
            && oldest.test()?
        {
            self.pending.pop_front();
            self.finished += 1;
        }
        Ok(())
    }

    fn wait_for_oldest(&mut self) -> Result<()> {
        self.finished += 1;
        self.pending.pop_front().expect("a fence covers only requests that were posted").wait()
    }
}

/// One rank's outstanding sends and receives. Sends start in the order in which they are posted.
///
/// It must be dropped before the memory that its messages use.
pub(crate) struct RequestQueue<'a> {
    comm: &'a Communicator,
    receives: Fifo,
    sends: Fifo,
    /// Sends that have not started, each with the number of receives that must complete first.
    held: VecDeque<(usize, Call<'static>)>,
    /// An error that `poll` found, for the next wait to return.
    failure: Option<Error>,
    /// The elements of all receives posted so far.
    pub(crate) words_received: u64,
}

impl<'a> RequestQueue<'a> {
    pub(crate) fn new(comm: &'a Communicator) -> Self {
        let (receives, sends) = Default::default();
        Self { comm, receives, sends, held: VecDeque::new(), failure: None, words_received: 0 }
    }

    pub(crate) fn rank(&self) -> usize {
        self.comm.rank()
    }

    /// A fence that covers everything posted so far.
    pub(crate) fn fence(&self) -> Fence {
        Fence { receives: self.receives.started(), sends: self.sends.started() + self.held.len() }
    }

    /// Posts a receive into a packed matrix.
    ///
    /// # Safety
    /// It must be host memory, and must not be touched until a wait has covered this receive.
    pub(crate) unsafe fn receive<T: Scalar>(&mut self, into: &ViewMut<'_, T>, peer: usize) -> Result<()> {
        assert!(into.view().is_packed());
        self.words_received += into.view().len() as u64;
        let call = Call::recv(into.at(0, 0).cast(), into.view().len(), T::TYPE, peer);
        // SAFETY: `into` is packed host memory that nothing touches until the request has been waited for.
        self.receives.pending.push_back(unsafe { raw::start(self.comm, call) }?);
        Ok(())
    }

    /// Posts a send of a packed matrix. It starts once the receives before the fence `after` have completed.
    ///
    /// # Safety
    /// It must be host memory. From that moment it must not change until a wait has covered this send.
    pub(crate) unsafe fn send<T: Scalar>(
        &mut self,
        data: View<'_, T>,
        peer: usize,
        after: Fence,
    ) -> Result<()> {
        assert!(data.is_packed());
        self.held.push_back((after.receives, Call::send(data.at(0, 0).cast(), data.len(), T::TYPE, peer)));
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        while self.held.front().is_some_and(|&(after, _)| after <= self.receives.finished) {
            let (_, call) = self.held.pop_front().expect("just seen");
            // SAFETY: `send` requires the data to stay unchanged from now until the request has been waited
            // for.
            self.sends.pending.push_back(unsafe { raw::start(self.comm, call) }?);
        }
        Ok(())
    }

    /// Progresses the requests without waiting, and returns whether any is still pending.
    pub(crate) fn poll(&mut self) -> bool {
        if self.failure.is_none() {
            let received = self.receives.retire_finished();
            self.failure =
                received.and_then(|()| self.release()).and_then(|()| self.sends.retire_finished()).err();
        }
        self.failure.is_none() && self.is_busy()
    }

    fn is_busy(&self) -> bool {
        !self.receives.pending.is_empty() || !self.sends.pending.is_empty()
    }

    /// Waits for the receives before `fence`.
    pub(crate) fn wait_for_receives(&mut self, fence: Fence) -> Result<()> {
        if let Some(cause) = &self.failure {
            return Err(cause.clone());
        }
        while self.receives.finished < fence.receives {
            self.receives.wait_for_oldest()?;
            self.release()?;
        }
        Ok(())
    }

    /// Waits for the receives and sends before `fence`.
    pub(crate) fn wait(&mut self, fence: Fence) -> Result<()> {
        self.wait_for_receives(fence)?;
        while self.sends.finished < fence.sends {
            self.sends.wait_for_oldest()?;
        }
        Ok(())
    }

    /// Waits for everything.
    pub(crate) fn drain(&mut self) -> Result<()> {
        self.wait(self.fence())
    }
}

impl Drop for RequestQueue<'_> {
    /// Aborts the communicator if requests are pending. Otherwise the peers would wait for ever, and so would
    /// the requests' own destructors.
    fn drop(&mut self) {
        if self.is_busy() {
            self.comm.abort();
        }
    }
}
