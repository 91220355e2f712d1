//! Messages in flight. This is the only file that starts sends and receives.

use std::collections::VecDeque;

use allfold_base::{Error, Result};
use allfold_coll::Communicator;
use allfold_coll::raw::{self, Call, Request};

use crate::Scalar;
use crate::view::{View, ViewMut};

/// How many receives and sends had been asked for at some moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mark {
    receives: usize,
    sends: usize,
}

/// Requests in the order of their start.
#[derive(Default)]
struct Queue {
    pending: VecDeque<Request>,
    finished: usize,
}

impl Queue {
    fn started(&self) -> usize {
        self.finished + self.pending.len()
    }

    fn retire_finished(&mut self) -> Result<()> {
        while self.pending.front_mut().map_or(Ok(false), Request::test)? {
            self.pending.pop_front();
            self.finished += 1;
        }
        Ok(())
    }

    fn wait_for_oldest(&mut self) -> Result<()> {
        self.finished += 1;
        self.pending.pop_front().expect("a mark counts only what was asked for").wait()
    }
}

/// One rank's traffic. Sends start in the order in which they are asked for.
///
/// It must be dropped before the memory that its messages use.
pub(crate) struct Post<'a> {
    comm: &'a Communicator,
    receives: Queue,
    sends: Queue,
    /// Sends that have not started, each with the number of receives that must finish first.
    held: VecDeque<(usize, Call<'static>)>,
    /// What `poll` found, for the next wait to return.
    failure: Option<Error>,
    /// Elements asked for in all receives.
    pub(crate) words_received: u64,
}

impl<'a> Post<'a> {
    pub(crate) fn new(comm: &'a Communicator) -> Self {
        let (receives, sends) = Default::default();
        Self { comm, receives, sends, held: VecDeque::new(), failure: None, words_received: 0 }
    }

    pub(crate) fn rank(&self) -> usize {
        self.comm.rank()
    }

    /// Marks everything asked for so far.
    pub(crate) fn mark(&self) -> Mark {
        Mark { receives: self.receives.started(), sends: self.sends.started() + self.held.len() }
    }

    /// Receives a packed matrix.
    ///
    /// # Safety
    /// It must be host memory, and be left alone until a wait has covered this receive.
    pub(crate) unsafe fn receive<T: Scalar>(&mut self, into: &ViewMut<'_, T>, peer: usize) -> Result<()> {
        assert!(into.view().is_packed());
        self.words_received += into.view().len() as u64;
        let call = Call::recv(into.at(0, 0).cast(), into.view().len(), T::TYPE, peer);
        // SAFETY: the caller's promise.
        self.receives.pending.push_back(unsafe { raw::start(self.comm, call) }?);
        Ok(())
    }

    /// Sends a packed matrix, once the receives that `after` marks have finished.
    ///
    /// # Safety
    /// It must be host memory, and from then on be unchanged until a wait has covered this send.
    pub(crate) unsafe fn send<T: Scalar>(
        &mut self,
        data: View<'_, T>,
        peer: usize,
        after: Mark,
    ) -> Result<()> {
        assert!(data.is_packed());
        self.held.push_back((after.receives, Call::send(data.at(0, 0).cast(), data.len(), T::TYPE, peer)));
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        while self.held.front().is_some_and(|&(after, _)| after <= self.receives.finished) {
            let (_, call) = self.held.pop_front().expect("just seen");
            // SAFETY: the promise that was made to `send`.
            self.sends.pending.push_back(unsafe { raw::start(self.comm, call) }?);
        }
        Ok(())
    }

    /// Moves what can move without waiting, and tells whether anything is still pending.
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

    /// Waits for the marked receives.
    pub(crate) fn wait_for_receives(&mut self, mark: Mark) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        while self.receives.finished < mark.receives {
            self.receives.wait_for_oldest()?;
            self.release()?;
        }
        Ok(())
    }

    /// Waits for the marked receives and sends.
    pub(crate) fn wait(&mut self, mark: Mark) -> Result<()> {
        self.wait_for_receives(mark)?;
        while self.sends.finished < mark.sends {
            self.sends.wait_for_oldest()?;
        }
        Ok(())
    }

    /// Waits for everything.
    pub(crate) fn drain(&mut self) -> Result<()> {
        self.wait(self.mark())
    }
}

impl Drop for Post<'_> {
    /// Leaving in mid-algorithm would strand the peers, and the requests, which wait when dropped.
    fn drop(&mut self) {
        if self.is_busy() {
            self.comm.abort();
        }
    }
}
