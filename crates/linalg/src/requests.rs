//! A queue of non-blocking sends and receives. No other file of this crate starts any.

use std::collections::VecDeque;
use std::time::Instant;

use allfold_coll::Communicator;
use allfold_coll::raw::{self, Call, Request};
use allfold_core::{Backoff, DataType, Error, Result, check_interrupt, error};
use allfold_gpu_runtime::{DeviceMessenger, DeviceRequest, Direction};

use crate::Scalar;
use crate::backend::Backend;
use crate::view::{View, ViewMut};

/// A position in the queue: how many receives and sends had been posted at some moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Fence {
    receives: usize,
    sends: usize,
}

/// The arguments of a send or a receive.
#[derive(Clone, Copy)]
struct Message {
    direction: Direction,
    data: *mut u8,
    count: usize,
    data_type: DataType,
    peer: usize,
}

/// A send or a receive that has started.
enum Pending<'a> {
    OnHost(Request),
    OnDevice(DeviceRequest, &'a DeviceMessenger, &'a Communicator),
}

impl Pending<'_> {
    fn test(&mut self) -> Result<bool> {
        match self {
            Self::OnHost(request) => request.test(),
            Self::OnDevice(request, ..) if request.is_complete() => Ok(true),
            Self::OnDevice(_, messenger, comm) => {
                raw::health(comm).check().and(messenger.check()).map(|()| false)
            }
        }
    }

    fn wait(&mut self) -> Result<()> {
        let comm = match self {
            Self::OnHost(request) => return request.finish(),
            Self::OnDevice(_, _, comm) => *comm,
        };
        let (start, mut backoff) = (Instant::now(), Backoff::yielding());
        while !self.test()? {
            if let Err(cause) = check_interrupt(start.elapsed()) {
                raw::health(comm).fail(&raw::topology(comm).peer_error(
                    comm.rank(),
                    cause.kind(),
                    "was interrupted",
                ));
            }
            backoff.after_poll(false);
        }
        Ok(())
    }
}

/// Requests in the order of their start.
#[derive(Default)]
struct Fifo<'a> {
    pending: VecDeque<Pending<'a>>,
    finished: usize,
}

impl Fifo<'_> {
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
        self.pending.front_mut().expect("a fence covers only requests that were posted").wait()?;
        self.pending.pop_front();
        self.finished += 1;
        Ok(())
    }
}

/// One rank's outstanding sends and receives. Sends start in the order in which they are posted.
///
/// It must be dropped before the memory that its messages use.
pub(crate) struct RequestQueue<'a> {
    comm: &'a Communicator,
    /// Set if the buffers are device memory.
    messenger: Option<&'a DeviceMessenger>,
    receives: Fifo<'a>,
    sends: Fifo<'a>,
    /// Sends that have not started, each with the number of receives that must complete first.
    held: VecDeque<(usize, Message)>,
    /// An error that `poll` found, for the next wait to return.
    failure: Option<Error>,
    /// The elements of all receives posted so far.
    pub(crate) words_received: u64,
}

impl<'a> RequestQueue<'a> {
    /// A queue for buffers in host memory.
    pub(crate) fn on_host(comm: &'a Communicator) -> Self {
        let (receives, sends, held) = Default::default();
        Self { comm, messenger: None, receives, sends, held, failure: None, words_received: 0 }
    }

    /// A queue for the memory that [`Backend::message_buffer`] gives.
    pub(crate) fn new(comm: &'a Communicator, backend: &'a impl Backend) -> Self {
        let mut queue = Self::on_host(comm);
        queue.messenger = backend.messenger();
        queue
    }

    /// # Safety
    /// The buffer is left to the message until that has been waited for, or the queue has been dropped.
    unsafe fn start(&self, message: Message) -> Result<Pending<'a>> {
        let Message { direction, data, count, data_type, peer } = message;
        if let Some(messenger) = self.messenger {
            // SAFETY: the caller guarantees the buffer, and dropping the queue aborts what is pending.
            let request = unsafe {
                messenger.start(direction, (self.comm, peer), data as u64, count * data_type.size())
            };
            return Ok(Pending::OnDevice(request?, messenger, self.comm));
        }
        let call = match direction {
            Direction::Send => Call::send(data, count, data_type, peer),
            Direction::Receive => Call::recv(data, count, data_type, peer),
        };
        // SAFETY: the caller guarantees the buffer, and dropping a request waits for it.
        unsafe { raw::start(self.comm, call) }.map(Pending::OnHost)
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
    /// It must be the queue's kind of memory, and must not be touched until a wait has covered this receive.
    pub(crate) unsafe fn receive<T: Scalar>(&mut self, into: &ViewMut<'_, T>, peer: usize) -> Result<()> {
        assert!(into.view().is_packed());
        self.words_received += into.view().len() as u64;
        let (data, count) = (into.at(0, 0).cast(), into.view().len());
        let message = Message { direction: Direction::Receive, data, count, data_type: T::TYPE, peer };
        // SAFETY: `into` is packed, and nothing touches it until the request has been waited for.
        self.receives.pending.push_back(unsafe { self.start(message) }?);
        Ok(())
    }

    /// Posts a send of a packed matrix. It starts once the receives before the fence `after` have completed.
    ///
    /// # Safety
    /// It must be the queue's kind of memory. From that moment it must not change until a wait has covered this send.
    pub(crate) unsafe fn send<T: Scalar>(
        &mut self,
        data: View<'_, T>,
        peer: usize,
        after: Fence,
    ) -> Result<()> {
        assert!(data.is_packed());
        let (data, count) = (data.at(0, 0).cast_mut().cast(), data.len());
        self.held.push_back((
            after.receives,
            Message { direction: Direction::Send, data, count, data_type: T::TYPE, peer },
        ));
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        while self.held.front().is_some_and(|&(after, _)| after <= self.receives.finished) {
            let (_, message) = self.held.pop_front().expect("just seen");
            // SAFETY: `send` requires the data to stay unchanged from now until the request has been waited
            // for.
            self.sends.pending.push_back(unsafe { self.start(message) }?);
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
        if !self.is_busy() {
            return;
        }
        self.comm.abort();
        if let Some(messenger) = self.messenger {
            let cause = raw::health(self.comm).failure();
            messenger.abort(&cause.unwrap_or_else(|| error!(Aborted, "a rank gave up its messages")));
        }
    }
}
