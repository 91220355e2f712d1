//! The safe interface.

use std::fmt;

use allfold_coll::Communicator;
use allfold_core::ReduceOp::Sum;
use allfold_core::{Element, ReduceOp, Result, ensure};
use allfold_gpu::{DevicePtr, DevicePtrMut, DeviceView, DeviceViewMut, Gpu, Stream};

use crate::{Call, GpuComm, Kind, Signature, Transfer};

/// A communicator's collectives on device memory: on a [`DeviceBuffer`](allfold_gpu::DeviceBuffer), or on a
/// [`DeviceView`] of memory that someone else owns.
///
/// Each method does what the [`Communicator`]'s method of that name does, and gives the same bits. It returns
/// once the work is enqueued on `stream`.
///
/// # Errors
/// A call fails at once with `InvalidArgument` if a buffer has the wrong length, if a buffer or the stream is
/// on another GPU, or if a root or peer does not exist.
///
/// If a rank later dies or disagrees, the work ends early and [`synchronize`](Self::synchronize) returns the
/// cause. What the call should have written is then NaN, or has all bits set for an integer type. A process
/// that is never given the error ends with status 1.
///
/// # Example
/// ```no_run
/// # use allfold_core::ReduceOp;
/// # use allfold_coll::Communicator;
/// # use allfold_gpu_coll::DeviceCommunicator;
/// # use allfold_gpu::{DeviceBuffer, Gpu, Stream};
/// let world = Communicator::world()?;
/// let gpu = Gpu::open(world.local_rank() % Gpu::count()?)?;
/// let stream = Stream::new(&gpu)?;
/// let on_gpu = DeviceCommunicator::new(&world, &gpu)?;
///
/// let mut buffer = DeviceBuffer::from_slice(&[1.0f32; 1024], &stream)?;
/// on_gpu.all_reduce_in_place(&mut buffer, ReduceOp::Sum, &stream)?;
/// on_gpu.synchronize(&stream)?;
/// assert_eq!(buffer.to_vec(&stream)?[0], world.size() as f32);
/// # Ok::<(), allfold_core::Error>(())
/// ```
///
/// Another library's memory and stream are borrowed without a copy:
///
/// ```no_run
/// # use std::ffi::c_void;
/// # use allfold_core::{ReduceOp, Result};
/// # use allfold_gpu_coll::DeviceCommunicator;
/// # use allfold_gpu::{BorrowedStream, DeviceViewMut};
/// /// # Safety
/// /// `tensor` and `stream` are on the communicator's GPU, and last until the sum has run.
/// unsafe fn sum(on_gpu: &DeviceCommunicator, tensor: *mut f32, len: usize, stream: *mut c_void) -> Result<()> {
///     let mut tensor = unsafe { DeviceViewMut::from_raw_parts(&on_gpu.gpu(), tensor, len) };
///     let stream = unsafe { BorrowedStream::from_raw(&on_gpu.gpu(), stream) };
///     on_gpu.all_reduce_in_place(&mut tensor, ReduceOp::Sum, &stream)
/// }
/// ```
pub struct DeviceCommunicator {
    device: GpuComm,
    /// The host communicator, which detects the failure of other ranks.
    comm: Communicator,
}

/// Defines methods from lines of `name(further arguments) = Kind(operator, root);`.
macro_rules! from_send_to_recv {
    ($($(#[$doc:meta])* $name:ident($($more:ident: $type:ty),*) = $kind:ident($op:expr, $root:expr);)*) => {$(
        $(#[$doc])*
        pub fn $name<T: Element>(
            &self, send: &impl DevicePtr<T>, recv: &mut impl DevicePtrMut<T>, $($more: $type,)* stream: &Stream,
        ) -> Result<()> {
            self.run(Kind::$kind, $op, $root, send.as_view(), recv.as_view_mut().as_view(), stream)
        }
    )*};
}

impl DeviceCommunicator {
    /// Collective over `comm`. Each rank passes its own GPU, and ranks may share one.
    ///
    /// It fails on every rank if one cannot compile the kernels or allocate their memory.
    pub fn new(comm: &Communicator, gpu: &Gpu) -> Result<Self> {
        Ok(Self { device: GpuComm::new(comm, gpu.context(), None)?, comm: comm.clone() })
    }

    /// The GPU that it was made for.
    pub fn gpu(&self) -> Gpu {
        self.device.side.gpu()
    }

    /// Blocks until `stream` is idle, and fails if the communicator has.
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        stream.synchronize()?;
        self.device.check()
    }

    /// Holds `stream` until every rank's has reached this call.
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        self.check_stream(stream)?;
        // SAFETY: the stream is of this GPU.
        unsafe { self.device.barrier(stream.as_raw()) }
    }

    from_send_to_recv! {
        /// Reduces every rank's `send` into every rank's `recv`.
        all_reduce(op: ReduceOp) = AllReduce(op, 0);
        /// Reduces every rank's `send` into the root's `recv`. The others' is ignored.
        reduce(op: ReduceOp, root: usize) = Reduce(op, root);
        /// Gives rank `r` the reduction of every rank's `r`-th piece of `send`.
        reduce_scatter(op: ReduceOp) = ReduceScatter(op, 0);
        /// Fills every rank's `recv` with all ranks' `send`, in rank order.
        all_gather() = AllGather(Sum, 0);
        /// Gives rank `r` every rank's `r`-th piece of `send`, in rank order.
        all_to_all() = AllToAll(Sum, 0);
        /// Fills the root's `recv` with all ranks' `send`, in rank order. The others' is ignored.
        gather(root: usize) = Gather(Sum, root);
        /// Gives rank `r` the `r`-th piece of the root's `send`. The others' is ignored.
        scatter(root: usize) = Scatter(Sum, root);
    }

    /// Replaces every rank's `buffer` with the reduction of them all.
    pub fn all_reduce_in_place<T: Element>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        op: ReduceOp,
        stream: &Stream,
    ) -> Result<()> {
        let buffer = buffer.as_view_mut();
        self.run(Kind::AllReduce, op, 0, buffer.as_view(), buffer.as_view(), stream)
    }

    /// Copies the root's `buffer` to every rank's.
    pub fn broadcast<T: Element>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        root: usize,
        stream: &Stream,
    ) -> Result<()> {
        let buffer = buffer.as_view_mut();
        self.run(Kind::Broadcast, Sum, root, buffer.as_view(), buffer.as_view(), stream)
    }

    /// [`reduce_scatter`](Self::reduce_scatter), with `counts[r]` elements in the piece for rank `r`.
    pub fn reduce_scatter_v<T: Element>(
        &self,
        send: &impl DevicePtr<T>,
        recv: &mut impl DevicePtrMut<T>,
        counts: &[usize],
        op: ReduceOp,
        stream: &Stream,
    ) -> Result<()> {
        let (pieces, recv) = (self.pieces(true, send.as_view(), counts)?, recv.as_view_mut());
        self.check_buffer(false, recv.as_view(), counts[self.comm.rank()])?;
        self.check_stream(stream)?;
        op.check(T::TYPE)?;
        let mut enqueued = Ok(());
        for piece in pieces {
            let signature = Signature {
                kind: Kind::Reduce,
                count: piece.count,
                data_type: T::TYPE,
                op,
                root: piece.peer,
            };
            let call = Call { signature, send: piece.data, recv: recv.as_ptr() as u64, factor: None };
            // SAFETY: the lengths and the GPU have been checked, and a view's memory outlives the work on it.
            let outcome = unsafe { self.device.enqueue(&call, stream.as_raw()) };
            // After a failure the later calls are still made, since one of them poisons `recv`.
            enqueued = enqueued.and(outcome);
        }
        enqueued
    }

    /// [`all_gather`](Self::all_gather), with `counts[r]` elements from rank `r`.
    pub fn all_gather_v<T: Element>(
        &self,
        send: &impl DevicePtr<T>,
        recv: &mut impl DevicePtrMut<T>,
        counts: &[usize],
        stream: &Stream,
    ) -> Result<()> {
        let send = send.as_view();
        let mut transfers = self.pieces(false, recv.as_view_mut().as_view(), counts)?;
        self.check_buffer(true, send, counts[self.comm.rank()])?;
        transfers.extend((0..self.comm.size()).map(|peer| whole(true, send, peer)));
        self.exchange(&transfers, stream)
    }

    /// [`gather`](Self::gather), with `counts[r]` elements from rank `r`. Only the root's `counts` matter.
    pub fn gather_v<T: Element>(
        &self,
        send: &impl DevicePtr<T>,
        recv: &mut impl DevicePtrMut<T>,
        counts: &[usize],
        root: usize,
        stream: &Stream,
    ) -> Result<()> {
        self.with_root(true, send.as_view(), recv.as_view_mut().as_view(), counts, root, stream)
    }

    /// [`scatter`](Self::scatter), with `counts[r]` elements for rank `r`. Only the root's `counts` matter.
    pub fn scatter_v<T: Element>(
        &self,
        send: &impl DevicePtr<T>,
        counts: &[usize],
        recv: &mut impl DevicePtrMut<T>,
        root: usize,
        stream: &Stream,
    ) -> Result<()> {
        self.with_root(false, recv.as_view_mut().as_view(), send.as_view(), counts, root, stream)
    }

    /// [`all_to_all`](Self::all_to_all), with a count for each piece.
    pub fn all_to_all_v<T: Element>(
        &self,
        send: &impl DevicePtr<T>,
        send_counts: &[usize],
        recv: &mut impl DevicePtrMut<T>,
        recv_counts: &[usize],
        stream: &Stream,
    ) -> Result<()> {
        let mut transfers = self.pieces(true, send.as_view(), send_counts)?;
        transfers.extend(self.pieces(false, recv.as_view_mut().as_view(), recv_counts)?);
        self.exchange(&transfers, stream)
    }

    /// Sends `buffer` to `peer`. It may hold the stream until `peer` receives, so ranks that send to
    /// each other use a [`group`](Self::group).
    pub fn send<T: Element>(&self, buffer: &impl DevicePtr<T>, peer: usize, stream: &Stream) -> Result<()> {
        let buffer = buffer.as_view();
        self.check_buffer(true, buffer, buffer.len())?;
        self.exchange(&[whole(true, buffer, peer)], stream)
    }

    /// Receives into `buffer` the next message from `peer`, which must have its length.
    pub fn recv<T: Element>(
        &self,
        buffer: &mut impl DevicePtrMut<T>,
        peer: usize,
        stream: &Stream,
    ) -> Result<()> {
        let buffer = buffer.as_view_mut();
        self.check_buffer(false, buffer.as_view(), buffer.len())?;
        self.exchange(&[whole(false, buffer.as_view(), peer)], stream)
    }

    /// Begins a group of sends and receives that progress together.
    pub fn group(&self) -> DeviceGroup<'_> {
        DeviceGroup { comm: self, transfers: Vec::new() }
    }

    /// Fails if the communicator has. Once a stream's calls have run, this says whether they succeeded.
    pub fn check(&self) -> Result<()> {
        self.device.check()
    }

    #[doc(hidden)]
    pub fn raw(&self) -> &GpuComm {
        &self.device
    }

    fn run<T: Element>(
        &self,
        kind: Kind,
        op: ReduceOp,
        root: usize,
        send: DeviceView<'_, T>,
        recv: DeviceView<'_, T>,
        stream: &Stream,
    ) -> Result<()> {
        let (rank, size) = (self.comm.rank(), self.comm.size());
        let count = match kind {
            Kind::AllToAll => send.len().div_ceil(size),
            _ if kind.scatters() => recv.len(),
            _ => send.len(),
        };
        let signature = Signature { kind, count, data_type: T::TYPE, op, root };
        let call = Call { signature, send: send.as_ptr() as u64, recv: recv.as_ptr() as u64, factor: None };
        call.check(rank, size)?;
        let pieces = signature.pieces(rank, size);
        if pieces.inputs > 0 {
            self.check_buffer(true, send, pieces.inputs * count)?;
        }
        if pieces.outputs > 0 {
            self.check_buffer(false, recv, pieces.outputs * count)?;
        }
        self.check_stream(stream)?;
        // SAFETY: the lengths and the GPU have been checked, and a view's memory outlives the work on it.
        unsafe { self.device.enqueue(&call, stream.as_raw()) }
    }

    /// A gather (`sends`) or a scatter: each rank sends or receives `own`, and the root has the other ends in
    /// `all`.
    fn with_root<T: Element>(
        &self,
        sends: bool,
        own: DeviceView<'_, T>,
        all: DeviceView<'_, T>,
        counts: &[usize],
        root: usize,
        stream: &Stream,
    ) -> Result<()> {
        let is_root = root == self.comm.rank();
        let mut transfers = if is_root { self.pieces(!sends, all, counts)? } else { Vec::new() };
        self.check_buffer(sends, own, if is_root { counts[root] } else { own.len() })?;
        transfers.push(whole(sends, own, root));
        self.exchange(&transfers, stream)
    }

    /// Each of `transfers` lies within a buffer that has been checked.
    fn exchange(&self, transfers: &[Transfer], stream: &Stream) -> Result<()> {
        for transfer in transfers {
            transfer.check(self.comm.size())?;
        }
        self.check_stream(stream)?;
        // SAFETY: the ranges and the GPU have been checked, and a view's memory outlives the work on it.
        unsafe { self.device.exchange(transfers, stream.as_raw()) }
    }

    /// Cuts `buffer` into one transfer for each rank.
    fn pieces<T: Element>(
        &self,
        sends: bool,
        buffer: DeviceView<'_, T>,
        counts: &[usize],
    ) -> Result<Vec<Transfer>> {
        let (given, size) = (counts.len(), self.comm.size());
        ensure!(given == size, InvalidArgument, "there are {given} counts for {size} ranks");
        self.check_buffer(sends, buffer, counts.iter().fold(0, |sum, &count| count.saturating_add(sum)))?;
        let mut next = whole(sends, buffer, 0);
        let cut = |(peer, &count): (usize, &usize)| {
            let piece = Transfer { peer, count, ..next };
            next.data += piece.bytes() as u64;
            piece
        };
        Ok(counts.iter().enumerate().map(cut).collect())
    }

    fn check_buffer<T: Element>(&self, sends: bool, buffer: DeviceView<'_, T>, needed: usize) -> Result<()> {
        let (name, len) = (if sends { "send" } else { "receive" }, buffer.len());
        ensure!(
            len == needed,
            InvalidArgument,
            "the {name} buffer has {len} elements, but the call needs {needed}"
        );
        let here = buffer.gpu().context() == self.device.context();
        ensure!(here, InvalidArgument, "the {name} buffer is not on the communicator's GPU");
        Ok(())
    }

    fn check_stream(&self, stream: &Stream) -> Result<()> {
        ensure!(
            stream.context() == self.device.context(),
            InvalidArgument,
            "the stream is not on the communicator's GPU"
        );
        Ok(())
    }
}

/// Sends and receives that progress together, as between `ncclGroupStart` and `ncclGroupEnd`. Ranks can
/// therefore send to each other without a deadlock. Its methods fail as a [`DeviceCommunicator`]'s do.
///
/// ```no_run
/// # use allfold_gpu_coll::DeviceCommunicator;
/// # use allfold_gpu::{DeviceBuffer, Stream};
/// # fn swap(comm: &DeviceCommunicator, peer: usize, stream: &Stream) -> allfold_core::Result<()> {
/// let outgoing = DeviceBuffer::from_slice(&[1.0f32; 1024], stream)?;
/// let mut incoming = DeviceBuffer::<f32>::zeroed(1024, stream)?;
/// let mut group = comm.group();
/// group.send(outgoing.slice(..)?, peer)?;
/// group.recv(incoming.slice_mut(..)?, peer)?;
/// group.enqueue(stream)
/// # }
/// ```
#[must_use = "nothing happens until the group is enqueued"]
pub struct DeviceGroup<'a> {
    comm: &'a DeviceCommunicator,
    transfers: Vec<Transfer>,
}

impl<'a> DeviceGroup<'a> {
    /// Adds a send of `buffer` to `peer`.
    pub fn send<T: Element>(&mut self, buffer: DeviceView<'a, T>, peer: usize) -> Result<()> {
        self.comm.check_buffer(true, buffer, buffer.len())?;
        self.transfers.push(whole(true, buffer, peer));
        Ok(())
    }

    /// Adds a receive into `buffer` from `peer`.
    pub fn recv<T: Element>(&mut self, buffer: DeviceViewMut<'a, T>, peer: usize) -> Result<()> {
        self.comm.check_buffer(false, buffer.as_view(), buffer.len())?;
        self.transfers.push(whole(false, buffer.as_view(), peer));
        Ok(())
    }

    /// Enqueues them all on `stream`.
    pub fn enqueue(self, stream: &Stream) -> Result<()> {
        self.comm.exchange(&self.transfers, stream)
    }
}

impl fmt::Debug for DeviceGroup<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceGroup").field("transfers", &self.transfers.len()).finish_non_exhaustive()
    }
}

impl fmt::Debug for DeviceCommunicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("DeviceCommunicator");
        fields.field("rank", &self.comm.rank()).field("size", &self.comm.size()).field("gpu", &self.gpu());
        fields.finish_non_exhaustive()
    }
}

fn whole<T: Element>(sends: bool, buffer: DeviceView<'_, T>, peer: usize) -> Transfer {
    Transfer { sends, peer, data: buffer.as_ptr() as u64, count: buffer.len(), data_type: T::TYPE }
}
