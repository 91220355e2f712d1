//! Puts, gets, atomics and signals on symmetric arrays.

use std::any::Any;
use std::sync::Arc;

use allfold::{Comparison, DataType, DeviceSymmetric, Word};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::array::{Access, Array, Elements};
use crate::data_type::{Dtype, with_element, with_type};
use crate::error::invalid;
use crate::gil::{DropWithoutGil, without_gil};
use crate::heap::GpuHeap;
use crate::stream::{StreamArgument, StreamHandle};
use crate::view::View;

type Object<'py> = Bound<'py, PyAny>;
type AnyBuffer = Box<dyn Any + Send + Sync>;

/// A Rust buffer whose element type is known only at run time.
pub(crate) enum Storage {
    /// It holds an `allfold::Symmetric<T>`.
    OnHost(AnyBuffer),
    /// It holds a `DeviceSymmetric<T>`.
    OnGpu(AnyBuffer, Arc<DropWithoutGil<GpuHeap>>),
}

fn typed<B: 'static>(buffer: &AnyBuffer) -> &B {
    buffer.downcast_ref().expect("the buffer has the array's element type and place")
}

impl Storage {
    fn buffer(&self) -> &AnyBuffer {
        let (Self::OnHost(buffer) | Self::OnGpu(buffer, _)) = self;
        buffer
    }

    fn gpu(&self) -> Option<allfold::Gpu> {
        match self {
            Self::OnHost(_) => None,
            Self::OnGpu(_, heap) => Some(heap.gpu),
        }
    }

    /// Where this process addresses the buffer of `rank`, or its own.
    fn address(&self, data_type: DataType, rank: Option<usize>) -> Option<usize> {
        with_element!(data_type, T => match (self, rank) {
            (Self::OnHost(buffer), None) => Some(typed::<allfold::Symmetric<T>>(buffer).as_ptr()),
            (Self::OnHost(buffer), Some(rank)) => typed::<allfold::Symmetric<T>>(buffer).peer_ptr(rank),
            (Self::OnGpu(buffer, _), None) => Some(typed::<DeviceSymmetric<T>>(buffer).as_ptr()),
            (Self::OnGpu(buffer, _), Some(rank)) => typed::<DeviceSymmetric<T>>(buffer).peer_ptr(rank),
        }.map(|pointer| pointer as usize))
    }
}

/// A transfer between a local array and a symmetric one.
#[derive(Clone, Copy)]
enum Rma<'a> {
    Put,
    Get,
    PutSignal { signals: &'a Storage, index: usize },
}

/// An atomic operation, with its operands.
#[derive(Clone, Copy)]
enum Atomic {
    Load,
    Store(i128),
    Add(i128),
    Swap(i128),
    CompareSwap { expected: i128, value: i128 },
    FetchAdd(i128),
    FetchAnd(i128),
    FetchOr(i128),
    FetchXor(i128),
}

/// An array of which every rank has its own copy, and can read, write and atomically update the others'.
///
/// As a `View`, it is this rank's copy. Positions count elements in C order. A write is visible to its target
/// after the heap's `barrier`, or once the target has seen a later signal. Atomics need integers of 32 or 64
/// bits.
///
/// On a GPU, `data` must be on that GPU too, and a call returns once it is enqueued on `stream`. One that
/// returns a value waits for the stream.
#[pyclass(frozen, extends = View, module = "allfold")]
pub(crate) struct Symmetric {
    storage: Arc<DropWithoutGil<Storage>>,
    own: View,
    ranks: usize,
}

impl Symmetric {
    pub(crate) fn wrap<'py>(
        py: Python<'py>,
        storage: Storage,
        shape: Vec<usize>,
        dtype: &'static Dtype,
        ranks: usize,
    ) -> PyResult<Bound<'py, Self>> {
        let address = storage.address(dtype.data_type, None).expect("a rank can address its own buffer");
        let storage = Arc::new(DropWithoutGil::new(storage));
        let own = View { address, shape, dtype, gpu: storage.gpu(), owner: storage.clone() };
        Bound::new(py, PyClassInitializer::from(own.clone()).add_subclass(Self { storage, own, ranks }))
    }

    fn elements(&self) -> Elements {
        let View { address, ref shape, dtype, gpu, .. } = self.own;
        Elements { address, len: shape.iter().product(), dtype, gpu: gpu.map(|gpu| gpu.index()) }
    }

    /// The stream of a call. On the host, it is not used.
    fn stream<'py>(&self, py: Python<'py>, argument: &mut StreamArgument<'_, 'py>) -> PyResult<StreamHandle> {
        self.own.gpu.map_or(Ok(StreamHandle(0)), |gpu| argument.resolve(py, gpu.index(), None))
    }

    fn transfer<'py>(
        &self,
        rma: Rma<'_>,
        rank: usize,
        start: usize,
        data: &Object<'py>,
        stream: Option<Object<'py>>,
    ) -> PyResult<()> {
        let (py, stream) = (data.py(), &mut StreamArgument::new(stream.as_ref()));
        let access = if matches!(rma, Rma::Get) { Access::Write } else { Access::Read };
        let array = Array::borrow(data, "data", access, stream)?;
        let (data, stream) = (array.elements, self.stream(py, stream)?);
        data.check_alike("data", self.elements(), "the symmetric array")?;
        // SAFETY: the array has this type and place, is writable for a get, and is held until the call returns.
        without_gil(py, || unsafe {
            with_element!(data.dtype.data_type, T => match &**self.storage {
                Storage::OnHost(buffer) => {
                    let buffer = typed::<allfold::Symmetric<T>>(buffer);
                    match rma {
                        Rma::Put => buffer.put(rank, start, data.as_slice()),
                        Rma::Get => buffer.get(rank, start, data.as_slice_mut()),
                        Rma::PutSignal { signals, index } => {
                            buffer.put_signal(rank, start, data.as_slice(), typed(signals.buffer()), index)
                        }
                    }
                }
                Storage::OnGpu(buffer, heap) => {
                    let (buffer, gpu) = (typed::<DeviceSymmetric<T>>(buffer), &heap.gpu);
                    let stream = &stream.on(gpu);
                    match rma {
                        Rma::Put => buffer.put(rank, start, &data.as_view(gpu), stream),
                        Rma::Get => buffer.get(rank, start, &mut data.as_view_mut(gpu), stream),
                        Rma::PutSignal { signals, index } => {
                            buffer.put_signal(rank, start, &data.as_view(gpu), typed(signals.buffer()), index, stream)
                        }
                    }
                }
            })
        })
    }

    /// Returns the element's old value, or 0 from an operation that does not fetch.
    fn atomic(
        &self,
        py: Python<'_>,
        atomic: Atomic,
        rank: usize,
        index: usize,
        stream: Option<Object<'_>>,
    ) -> PyResult<i128> {
        let stream = self.stream(py, &mut StreamArgument::new(stream.as_ref()))?;
        with_type!(
            self.own.dtype.data_type,
            T => without_gil(py, || self.atomic_as::<T>(atomic, rank, index, stream).map(i128::from)),
            [I32 i32, U32 u32, I64 i64, U64 u64],
            Err(self.needs_words("an atomic operation"))
        )
    }

    fn atomic_as<T: Word + TryFrom<i128> + Default>(
        &self,
        atomic: Atomic,
        rank: usize,
        index: usize,
        stream: StreamHandle,
    ) -> allfold::Result<T> {
        /// Both kinds of buffer have these methods. A GPU's also take the stream.
        macro_rules! dispatch {
            ($buffer:ident $(, $stream:ident)?) => {
                match atomic {
                    Atomic::Load => $buffer.load(rank, index $(, $stream)?),
                    Atomic::Store(value) => $buffer.store(rank, index, word(value)? $(, $stream)?).map(|()| T::default()),
                    Atomic::Add(value) => $buffer.add(rank, index, word(value)? $(, $stream)?).map(|()| T::default()),
                    Atomic::Swap(value) => $buffer.swap(rank, index, word(value)? $(, $stream)?),
                    Atomic::CompareSwap { expected, value } => {
                        $buffer.compare_swap(rank, index, word(expected)?, word(value)? $(, $stream)?)
                    }
                    Atomic::FetchAdd(value) => $buffer.fetch_add(rank, index, word(value)? $(, $stream)?),
                    Atomic::FetchAnd(value) => $buffer.fetch_and(rank, index, word(value)? $(, $stream)?),
                    Atomic::FetchOr(value) => $buffer.fetch_or(rank, index, word(value)? $(, $stream)?),
                    Atomic::FetchXor(value) => $buffer.fetch_xor(rank, index, word(value)? $(, $stream)?),
                }
            };
        }
        match &**self.storage {
            Storage::OnHost(buffer) => {
                let buffer = typed::<allfold::Symmetric<T>>(buffer);
                dispatch!(buffer)
            }
            Storage::OnGpu(buffer, heap) => {
                let (buffer, stream) = (typed::<DeviceSymmetric<T>>(buffer), &stream.on(&heap.gpu));
                if !matches!(atomic, Atomic::Store(_) | Atomic::Add(_)) {
                    // The call would wait for the stream too, but Ctrl-C could not end that.
                    heap.synchronize(stream)?;
                }
                dispatch!(buffer, stream)
            }
        }
    }

    fn needs_words(&self, what: &str) -> PyErr {
        PyTypeError::new_err(format!("{what} needs integers of 32 or 64 bits, not {}", self.own.dtype.name))
    }
}

fn word<T: Word + TryFrom<i128>>(value: i128) -> allfold::Result<T> {
    T::try_from(value).map_err(|_| invalid(format!("{value} does not fit the array's type, {}", T::TYPE)))
}

fn comparison_of(symbol: &str) -> PyResult<Comparison> {
    match symbol {
        "==" => Ok(Comparison::Equal),
        "!=" => Ok(Comparison::NotEqual),
        ">" => Ok(Comparison::Greater),
        ">=" => Ok(Comparison::GreaterOrEqual),
        "<" => Ok(Comparison::Less),
        "<=" => Ok(Comparison::LessOrEqual),
        _ => Err(PyValueError::new_err(format!(
            "there is no comparison {symbol:?}, only ==, !=, >, >=, < and <="
        ))),
    }
}

#[pymethods]
impl Symmetric {
    /// The copy of `rank`, for plain loads and stores. It is None if this process cannot address that memory,
    /// as on another node.
    fn peer(&self, rank: usize) -> PyResult<Option<View>> {
        if rank >= self.ranks {
            return Err(PyValueError::new_err(format!(
                "there is no rank {rank} in a communicator of {}",
                self.ranks
            )));
        }
        let address = self.storage.address(self.own.dtype.data_type, Some(rank));
        Ok(address.map(|address| View { address, ..self.own.clone() }))
    }

    /// Writes `data` to the copy of `rank`, from element `start` on. It may return before they arrive.
    #[pyo3(signature = (rank, start, data, *, stream = None))]
    fn put<'py>(
        &self,
        rank: usize,
        start: usize,
        data: &Object<'py>,
        stream: Option<Object<'py>>,
    ) -> PyResult<()> {
        self.transfer(Rma::Put, rank, start, data, stream)
    }

    /// Fills `data` from the copy of `rank`, from element `start` on.
    #[pyo3(signature = (rank, start, data, *, stream = None))]
    fn get<'py>(
        &self,
        rank: usize,
        start: usize,
        data: &Object<'py>,
        stream: Option<Object<'py>>,
    ) -> PyResult<()> {
        self.transfer(Rma::Get, rank, start, data, stream)
    }

    /// A `put` that then adds 1 to element `index` of `signals` on `rank`. Once that rank has seen the signal
    /// with `wait_until`, the data has arrived. `signals` is a uint64 array of the same heap.
    #[pyo3(signature = (rank, start, data, signals, index, *, stream = None))]
    fn put_signal<'py>(
        &self,
        rank: usize,
        start: usize,
        data: &Object<'py>,
        signals: &Self,
        index: usize,
        stream: Option<Object<'py>>,
    ) -> PyResult<()> {
        if signals.own.dtype.data_type != DataType::U64 {
            return Err(PyTypeError::new_err(format!(
                "signals must be uint64, not {}",
                signals.own.dtype.name
            )));
        }
        signals.elements().check_same_place("signals", self.elements(), "the symmetric array")?;
        self.transfer(Rma::PutSignal { signals: &signals.storage, index }, rank, start, data, stream)
    }

    /// Waits until this rank's own element `index` compares with `value` as `comparison` says, such as ">=",
    /// and returns the element.
    ///
    /// On a GPU the array must be uint64. There the call only holds `stream` until then, and returns None.
    #[pyo3(signature = (index, comparison, value, *, stream = None))]
    fn wait_until(
        &self,
        py: Python<'_>,
        index: usize,
        comparison: &str,
        value: i128,
        stream: Option<Object<'_>>,
    ) -> PyResult<Option<i128>> {
        let (comparison, dtype) = (comparison_of(comparison)?, self.own.dtype);
        let stream = self.stream(py, &mut StreamArgument::new(stream.as_ref()))?;
        match &**self.storage {
            Storage::OnHost(buffer) => with_type!(
                dtype.data_type,
                T => without_gil(py, || {
                    Ok(Some(typed::<allfold::Symmetric<T>>(buffer).wait_until(index, comparison, word(value)?)?.into()))
                }),
                [I32 i32, U32 u32, I64 i64, U64 u64],
                Err(self.needs_words("wait_until"))
            ),
            Storage::OnGpu(buffer, heap) if dtype.data_type == DataType::U64 => without_gil(py, || {
                let signals = typed::<DeviceSymmetric<u64>>(buffer);
                signals.wait_until(index, comparison, word(value)?, &stream.on(&heap.gpu)).map(|()| None)
            }),
            Storage::OnGpu(..) => {
                Err(PyTypeError::new_err(format!("on a GPU, wait_until needs uint64, not {}", dtype.name)))
            }
        }
    }

    /// Reads element `index` of `rank` atomically.
    #[pyo3(signature = (rank, index, *, stream = None))]
    fn load(&self, py: Python<'_>, rank: usize, index: usize, stream: Option<Object<'_>>) -> PyResult<i128> {
        self.atomic(py, Atomic::Load, rank, index, stream)
    }

    /// Replaces the element atomically, without waiting for completion.
    #[pyo3(signature = (rank, index, value, *, stream = None))]
    fn store(
        &self,
        py: Python<'_>,
        rank: usize,
        index: usize,
        value: i128,
        stream: Option<Object<'_>>,
    ) -> PyResult<()> {
        self.atomic(py, Atomic::Store(value), rank, index, stream).map(drop)
    }

    /// Adds to the element atomically, without waiting for completion.
    #[pyo3(signature = (rank, index, value, *, stream = None))]
    fn add(
        &self,
        py: Python<'_>,
        rank: usize,
        index: usize,
        value: i128,
        stream: Option<Object<'_>>,
    ) -> PyResult<()> {
        self.atomic(py, Atomic::Add(value), rank, index, stream).map(drop)
    }

    /// Replaces the element atomically if it is `expected`, and returns its old value.
    #[pyo3(signature = (rank, index, expected, value, *, stream = None))]
    fn compare_swap(
        &self,
        py: Python<'_>,
        rank: usize,
        index: usize,
        expected: i128,
        value: i128,
        stream: Option<Object<'_>>,
    ) -> PyResult<i128> {
        self.atomic(py, Atomic::CompareSwap { expected, value }, rank, index, stream)
    }

    /// Replaces the element atomically, and returns its old value.
    #[pyo3(signature = (rank, index, value, *, stream = None))]
    fn swap(
        &self,
        py: Python<'_>,
        rank: usize,
        index: usize,
        value: i128,
        stream: Option<Object<'_>>,
    ) -> PyResult<i128> {
        self.atomic(py, Atomic::Swap(value), rank, index, stream)
    }

    /// Adds to the element atomically, wrapping on overflow, and returns its old value.
    #[pyo3(signature = (rank, index, value, *, stream = None))]
    fn fetch_add(
        &self,
        py: Python<'_>,
        rank: usize,
        index: usize,
        value: i128,
        stream: Option<Object<'_>>,
    ) -> PyResult<i128> {
        self.atomic(py, Atomic::FetchAdd(value), rank, index, stream)
    }

    /// Applies a bitwise AND atomically, and returns the old value.
    #[pyo3(signature = (rank, index, value, *, stream = None))]
    fn fetch_and(
        &self,
        py: Python<'_>,
        rank: usize,
        index: usize,
        value: i128,
        stream: Option<Object<'_>>,
    ) -> PyResult<i128> {
        self.atomic(py, Atomic::FetchAnd(value), rank, index, stream)
    }

    /// Applies a bitwise OR atomically, and returns the old value.
    #[pyo3(signature = (rank, index, value, *, stream = None))]
    fn fetch_or(
        &self,
        py: Python<'_>,
        rank: usize,
        index: usize,
        value: i128,
        stream: Option<Object<'_>>,
    ) -> PyResult<i128> {
        self.atomic(py, Atomic::FetchOr(value), rank, index, stream)
    }

    /// Applies a bitwise XOR atomically, and returns the old value.
    #[pyo3(signature = (rank, index, value, *, stream = None))]
    fn fetch_xor(
        &self,
        py: Python<'_>,
        rank: usize,
        index: usize,
        value: i128,
        stream: Option<Object<'_>>,
    ) -> PyResult<i128> {
        self.atomic(py, Atomic::FetchXor(value), rank, index, stream)
    }
}
