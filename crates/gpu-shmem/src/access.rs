//! Puts, gets, atomics and signals that a Rust program starts from the host, on a heap in GPU memory.

use std::sync::Arc;

use allfold_core::{Element, Result, ensure, error};
use allfold_gpu::{DevicePtr, DevicePtrMut, DeviceView, Stream};
use allfold_shmem::{Comparison, Word};

use crate::DeviceSymmetric;
use crate::layout::{Kind, Operation};

/// The header's `ROCSHMEM_SIGNAL_ADD`.
const SIGNAL_ADD: u32 = 1;

/// Each method does what [`Symmetric`](allfold_shmem::Symmetric)'s method of that name does, in the order of
/// `stream`. It returns once the work is enqueued, unless it fetches a value.
///
/// ```no_run
/// # use allfold_coll::Communicator;
/// # use allfold_gpu::{DeviceBuffer, Gpu, Stream};
/// # use allfold_gpu_shmem::DeviceHeap;
/// # use allfold_shmem::Comparison;
/// let world = Communicator::world()?;
/// let stream = Stream::new(&Gpu::open(world.local_rank() % Gpu::count()?)?)?;
/// let heap = DeviceHeap::new(&world, &stream.gpu(), 1 << 20)?;
/// let (inbox, signals) = (heap.allocate::<f32>(2)?, heap.allocate::<u64>(1)?);
///
/// let data = DeviceBuffer::from_slice(&[1.5, 2.5], &stream)?;
/// inbox.put_signal((world.rank() + 1) % world.size(), 0, &data, &signals, 0, &stream)?;
/// signals.wait_until(0, Comparison::Equal, 1, &stream)?;
/// assert_eq!(inbox.to_vec(&stream)?, [1.5, 2.5]);
/// heap.barrier()?;
/// # Ok::<(), allfold_core::Error>(())
/// ```
impl<T: Element> DeviceSymmetric<T> {
    /// Writes `data` to the buffer of `rank`, from element `start` on.
    pub fn put(&self, rank: usize, start: usize, data: &impl DevicePtr<T>, stream: &Stream) -> Result<()> {
        self.enqueue(&self.put_of(rank, start, data.as_view())?, stream)
    }

    /// Fills `data` from the buffer of `rank`, from element `start` on.
    pub fn get(
        &self,
        rank: usize,
        start: usize,
        data: &mut impl DevicePtrMut<T>,
        stream: &Stream,
    ) -> Result<()> {
        let put = self.put_of(rank, start, data.as_view_mut().as_view())?;
        self.enqueue(&Operation { kind: Kind::Get, dest: put.source, source: put.dest, ..put }, stream)
    }

    /// A [`put`](Self::put) that then adds 1 to element `index` of `signals` on `rank`. Both buffers must be in
    /// the same heap.
    pub fn put_signal(
        &self,
        rank: usize,
        start: usize,
        data: &impl DevicePtr<T>,
        signals: &DeviceSymmetric<u64>,
        index: usize,
        stream: &Stream,
    ) -> Result<()> {
        let together = Arc::ptr_eq(&self.heap.memory, &signals.heap.memory);
        ensure!(together, InvalidArgument, "a signal must be in the same heap as its data");
        let (put, signal) = (self.put_of(rank, start, data.as_view())?, signals.address_of(index, 1)?);
        self.enqueue(&Operation { kind: Kind::PutSignal, signal, operand: 1, op: SIGNAL_ADD, ..put }, stream)
    }

    fn put_of(&self, rank: usize, start: usize, data: DeviceView<'_, T>) -> Result<Operation> {
        let here = data.gpu().context() == self.heap.memory.context;
        ensure!(here, InvalidArgument, "the data is not on the heap's GPU");
        let operation = self.operation(Kind::Put, rank, start, data.len())?;
        Ok(Operation { source: data.as_ptr() as u64, ..operation })
    }

    /// An operation whose destination is `count` elements of the buffer of `rank`, from `start` on.
    fn operation(&self, kind: Kind, rank: usize, start: usize, count: usize) -> Result<Operation> {
        let size = self.heap.memory.world.size();
        ensure!(rank < size, InvalidArgument, "there is no rank {rank} in a communicator of {size}");
        let (dest, bytes) = (self.address_of(start, count)?, count * size_of::<T>());
        Ok(Operation { kind, pe: rank as i32, dest, bytes, ..Operation::QUIET })
    }

    fn address_of(&self, start: usize, count: usize) -> Result<u64> {
        let len = self.len();
        let fits = start <= len && count <= len - start;
        ensure!(fits, InvalidArgument, "a buffer of {len} has no {count} elements from {start} on");
        Ok(self.as_ptr().wrapping_add(start) as u64)
    }

    fn enqueue(&self, operation: &Operation, stream: &Stream) -> Result<()> {
        self.heap.check_stream(stream)?;
        // SAFETY: the stream is of this GPU, and a view's memory outlives the work on it.
        unsafe { self.heap.memory.enqueue(operation, stream.as_raw()) }
    }
}

macro_rules! fetching {
    ($($(#[$doc:meta])* $name:ident => $kind:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self, rank: usize, index: usize, value: T, stream: &Stream) -> Result<T> {
            self.fetch(self.atomic(Kind::$kind, rank, index, value)?, stream)
        }
    )*};
}

/// Atomic operations on element `index` of the buffer of `rank`. Those that return a value first wait for
/// `stream`.
impl<T: Word> DeviceSymmetric<T> {
    /// Reads the element.
    pub fn load(&self, rank: usize, index: usize, stream: &Stream) -> Result<T> {
        self.fetch(self.operation(Kind::Load, rank, index, 1)?, stream)
    }

    /// Replaces the element.
    pub fn store(&self, rank: usize, index: usize, value: T, stream: &Stream) -> Result<()> {
        self.enqueue(&self.atomic(Kind::Store, rank, index, value)?, stream)
    }

    /// Adds to the element.
    pub fn add(&self, rank: usize, index: usize, value: T, stream: &Stream) -> Result<()> {
        self.enqueue(&self.atomic(Kind::Add, rank, index, value)?, stream)
    }

    /// Replaces the element if it is `expected`, and returns its old value.
    pub fn compare_swap(
        &self,
        rank: usize,
        index: usize,
        expected: T,
        value: T,
        stream: &Stream,
    ) -> Result<T> {
        let swap = self.atomic(Kind::CompareSwap, rank, index, value)?;
        self.fetch(Operation { expected: bits_of(expected), ..swap }, stream)
    }

    fetching! {
        /// Replaces the element, and returns its old value.
        swap => Swap;
        /// Adds to the element, wrapping on overflow, and returns its old value.
        fetch_add => Add;
        /// Applies a bitwise AND, and returns the old value.
        fetch_and => And;
        /// Applies a bitwise OR, and returns the old value.
        fetch_or => Or;
        /// Applies a bitwise XOR, and returns the old value.
        fetch_xor => Xor;
    }

    fn atomic(&self, kind: Kind, rank: usize, index: usize, value: T) -> Result<Operation> {
        Ok(Operation { operand: bits_of(value), ..self.operation(kind, rank, index, 1)? })
    }

    fn fetch(&self, operation: Operation, stream: &Stream) -> Result<T> {
        self.heap.check_stream(stream)?;
        stream.synchronize()?;
        let mut old = T::zeroed();
        // SAFETY: `old` has room for the word, and is written before the call returns.
        unsafe { self.heap.memory.call(&Operation { signal: &raw mut old as u64, ..operation }) }?;
        Ok(old)
    }
}

impl DeviceSymmetric<u64> {
    /// Holds `stream` until this rank's own element `index` meets the comparison with `value`.
    pub fn wait_until(
        &self,
        index: usize,
        comparison: Comparison,
        value: u64,
        stream: &Stream,
    ) -> Result<()> {
        // The order of the header's `rocshmem_cmps`.
        let op = match comparison {
            Comparison::Equal => 0,
            Comparison::NotEqual => 1,
            Comparison::Greater => 2,
            Comparison::GreaterOrEqual => 3,
            Comparison::Less => 4,
            Comparison::LessOrEqual => 5,
            other => return Err(error!(Unsupported, "a GPU cannot wait for the comparison {other:?}")),
        };
        let signal = self.address_of(index, 1)?;
        self.enqueue(&Operation { kind: Kind::Wait, signal, operand: value, op, ..Operation::QUIET }, stream)
    }
}

/// The word's bits, extended with zeros.
fn bits_of<T: Word>(word: T) -> u64 {
    let mut bytes = [0; 8];
    bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&word));
    u64::from_le_bytes(bytes)
}
