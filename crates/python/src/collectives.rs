//! The Python signatures of the collectives, sends and receives.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::{Access, Array};
use crate::call::{Call, Operation, Transfer};
use crate::communicator::{Handles, Shared};
use crate::data_type::Dtype;
use crate::gil::without_gil;
use crate::request::{Completion, Request};
use crate::stream::{StreamArgument, StreamHandle};
use crate::{on_gpu, on_host};

type Object<'py> = Bound<'py, PyAny>;
/// `None` from a blocking call.
type Started = PyResult<Option<Request>>;

/// The calls that a `Communicator` and its `non_blocking()` form share.
///
/// An array is any contiguous object with the buffer protocol or DLPack, on the host or on a GPU, and is not
/// copied. A call is in place if its two arrays are the same, or if the smaller is this rank's block of the
/// larger. `op` is "sum", "prod", "min", "max", "avg", "and", "or" or "xor". For GPU arrays, `stream` is by
/// default the current stream of the array's library.
#[pyclass(frozen, subclass, generic, module = "allfold")]
pub(crate) struct Collectives {
    pub shared: Arc<Shared>,
    pub is_blocking: bool,
}

/// A communicator's non-blocking calls. Each returns a `Request`.
#[pyclass(frozen, extends = Collectives, module = "allfold")]
pub(crate) struct NonBlocking;

/// The array arguments of a call on this rank, with their names.
enum Arrays<'a, 'py> {
    Read(&'a Object<'py>, &'static str),
    Written(&'a Object<'py>, &'static str),
    InPlace(&'a Object<'py>),
    Pair([(&'a Object<'py>, &'static str); 2]),
}

impl<'a, 'py> Arrays<'a, 'py> {
    fn pair(send: &'a Object<'py>, recv: &'a Object<'py>) -> Self {
        Self::Pair([(send, "send"), (recv, "recv")])
    }

    /// For a reduction, which is in place unless it has an `out`.
    fn with_out(array: &'a Object<'py>, out: Option<&'a Object<'py>>) -> Self {
        out.map_or(Self::InPlace(array), |out| Self::Pair([(array, "array"), (out, "out")]))
    }
}

impl Collectives {
    /// Borrows `arrays`, and makes the call that `operation` gives for their type.
    fn call<'a, 'py>(
        &self,
        py: Python<'py>,
        arrays: Arrays<'_, 'py>,
        stream: Option<Object<'py>>,
        operation: impl FnOnce(&Dtype) -> PyResult<Operation<'a>>,
    ) -> Started {
        let stream = &mut StreamArgument::new(stream.as_ref());
        let (first, second) = match arrays {
            Arrays::Read(array, name) => (Array::borrow(array, name, Access::Read, stream)?, None),
            Arrays::Written(array, name) => (Array::borrow(array, name, Access::Write, stream)?, None),
            Arrays::InPlace(array) => (Array::borrow(array, "array", Access::Write, stream)?, None),
            Arrays::Pair([(send, send_name), (recv, recv_name)]) => {
                let send = Array::borrow(send, send_name, Access::Read, stream)?;
                let recv = Array::borrow(recv, recv_name, Access::Write, stream)?;
                send.elements.check_alike(send_name, recv.elements, recv_name)?;
                (send, Some(recv))
            }
        };
        let elements = first.elements;
        let (send, recv) = match arrays {
            Arrays::Read(..) => (elements, elements.empty_like()),
            Arrays::Written(..) => (elements.empty_like(), elements),
            _ => (elements, second.as_ref().map_or(elements, |recv| recv.elements)),
        };
        let call = Call::new(operation(elements.dtype)?, send, recv, self.shared.rank, self.shared.size)?;

        let handles = self.shared.handles()?;
        let arrays = [Some(first), second];
        // SAFETY: the arrays have been checked. They are held until a blocking call returns, and by the request
        // of any other.
        let completion = unsafe {
            match elements.gpu {
                None if self.is_blocking => {
                    return without_gil(py, || on_host::run(&handles.host, &call)).map(|()| None);
                }
                None => {
                    Some(Completion::OnHost(vec![without_gil(py, || on_host::start(&handles.host, &call))?]))
                }
                Some(gpu) => {
                    self.enqueue(py, &handles, gpu, stream.resolve(py, gpu, None)?, |comm, stream| {
                        on_gpu::enqueue(comm, &call, stream)
                    })?
                }
            }
        };
        request(py, completion, arrays.into_iter().flatten().collect())
    }

    /// Runs `enqueue` on the GPU's communicator. For a non-blocking call, returns what completes it.
    fn enqueue(
        &self,
        py: Python<'_>,
        handles: &Arc<Handles>,
        gpu: usize,
        stream: StreamHandle,
        enqueue: impl FnOnce(&allfold::DeviceCommunicator, &allfold::Stream) -> allfold::Result<()> + Send,
    ) -> PyResult<Option<Completion>> {
        without_gil(py, || {
            let comm = handles.on_gpu(gpu)?;
            let stream = stream.on(&comm.gpu());
            enqueue(comm, &stream)?;
            if self.is_blocking {
                return Ok(None);
            }
            Ok(Some(Completion::OnGpu(stream.record()?, handles.clone())))
        })
    }

    /// The arrays of a gather, of which only the root uses `recv`.
    fn gathered<'a, 'py>(
        &self,
        send: &'a Object<'py>,
        recv: &'a Object<'py>,
        root: usize,
    ) -> Arrays<'a, 'py> {
        if self.shared.rank == root { Arrays::pair(send, recv) } else { Arrays::Read(send, "send") }
    }

    /// The arrays of a scatter, of which only the root uses `send`.
    fn scattered<'a, 'py>(
        &self,
        send: &'a Object<'py>,
        recv: &'a Object<'py>,
        root: usize,
    ) -> Arrays<'a, 'py> {
        if self.shared.rank == root { Arrays::pair(send, recv) } else { Arrays::Written(recv, "recv") }
    }
}

fn request(py: Python<'_>, completion: Option<Completion>, arrays: Vec<Array>) -> Started {
    let Some(completion) = completion else { return Ok(None) };
    let request = Request::new(completion, arrays);
    Request::free_abandoned(py)?;
    Ok(Some(request))
}

#[pymethods]
impl Collectives {
    /// Replaces every rank's `array` by the reduction of them all. With `out`, the result goes there instead.
    #[pyo3(signature = (array, op = "sum", *, out = None, stream = None))]
    fn all_reduce<'py>(
        &self,
        array: &Object<'py>,
        op: &str,
        out: Option<Object<'py>>,
        stream: Option<Object<'py>>,
    ) -> Started {
        let arrays = Arrays::with_out(array, out.as_ref());
        self.call(array.py(), arrays, stream, |dtype| Ok(Operation::AllReduce { op: dtype.operator(op)? }))
    }

    /// Replaces the `array` of `root` by the reduction of all ranks'. With `out`, the result goes there instead.
    #[pyo3(signature = (array, op = "sum", root = 0, *, out = None, stream = None))]
    fn reduce<'py>(
        &self,
        array: &Object<'py>,
        op: &str,
        root: usize,
        out: Option<Object<'py>>,
        stream: Option<Object<'py>>,
    ) -> Started {
        let is_root = self.shared.rank == root;
        let arrays =
            if is_root { Arrays::with_out(array, out.as_ref()) } else { Arrays::Read(array, "array") };
        self.call(array.py(), arrays, stream, |dtype| Ok(Operation::Reduce { op: dtype.operator(op)?, root }))
    }

    /// Replaces every rank's `array` by that of `root`.
    #[pyo3(signature = (array, root = 0, *, stream = None))]
    fn broadcast<'py>(&self, array: &Object<'py>, root: usize, stream: Option<Object<'py>>) -> Started {
        self.call(array.py(), Arrays::InPlace(array), stream, |_| Ok(Operation::Broadcast { root }))
    }

    /// Fills every rank's `recv` with all ranks' `send`, in rank order.
    #[pyo3(signature = (send, recv, *, stream = None))]
    fn all_gather<'py>(
        &self,
        send: &Object<'py>,
        recv: &Object<'py>,
        stream: Option<Object<'py>>,
    ) -> Started {
        self.call(send.py(), Arrays::pair(send, recv), stream, |_| Ok(Operation::AllGather { counts: None }))
    }

    /// An all-gather in which rank i sends `counts[i]` elements. All give the same counts.
    #[pyo3(signature = (send, recv, counts, *, stream = None))]
    fn all_gather_v<'py>(
        &self,
        send: &Object<'py>,
        recv: &Object<'py>,
        counts: Vec<usize>,
        stream: Option<Object<'py>>,
    ) -> Started {
        self.call(send.py(), Arrays::pair(send, recv), stream, |_| {
            Ok(Operation::AllGather { counts: Some(&counts) })
        })
    }

    /// Fills each rank's `recv` with its block of the reduction of all ranks' `send`.
    #[pyo3(signature = (send, recv, op = "sum", *, stream = None))]
    fn reduce_scatter<'py>(
        &self,
        send: &Object<'py>,
        recv: &Object<'py>,
        op: &str,
        stream: Option<Object<'py>>,
    ) -> Started {
        self.call(send.py(), Arrays::pair(send, recv), stream, |dtype| {
            Ok(Operation::ReduceScatter { op: dtype.operator(op)?, counts: None })
        })
    }

    /// A reduce-scatter in which rank i gets `counts[i]` elements. All give the same counts.
    #[pyo3(signature = (send, recv, counts, op = "sum", *, stream = None))]
    fn reduce_scatter_v<'py>(
        &self,
        send: &Object<'py>,
        recv: &Object<'py>,
        counts: Vec<usize>,
        op: &str,
        stream: Option<Object<'py>>,
    ) -> Started {
        self.call(send.py(), Arrays::pair(send, recv), stream, |dtype| {
            Ok(Operation::ReduceScatter { op: dtype.operator(op)?, counts: Some(&counts) })
        })
    }

    /// Fills the `recv` of `root` with all ranks' `send`, in rank order. Elsewhere `recv` may be None.
    #[pyo3(signature = (send, recv, root = 0, *, stream = None))]
    fn gather<'py>(
        &self,
        send: &Object<'py>,
        recv: &Object<'py>,
        root: usize,
        stream: Option<Object<'py>>,
    ) -> Started {
        self.call(send.py(), self.gathered(send, recv, root), stream, |_| {
            Ok(Operation::Gather { root, counts: None })
        })
    }

    /// A gather in which rank i sends `counts[i]` elements. Only `root` needs `recv` and `counts`.
    #[pyo3(signature = (send, recv, counts, root = 0, *, stream = None))]
    fn gather_v<'py>(
        &self,
        send: &Object<'py>,
        recv: &Object<'py>,
        counts: Option<Vec<usize>>,
        root: usize,
        stream: Option<Object<'py>>,
    ) -> Started {
        let counts = Some(counts.as_deref().unwrap_or_default());
        self.call(send.py(), self.gathered(send, recv, root), stream, |_| {
            Ok(Operation::Gather { root, counts })
        })
    }

    /// Fills each rank's `recv` with its block of the `send` of `root`. Elsewhere `send` may be None.
    #[pyo3(signature = (send, recv, root = 0, *, stream = None))]
    fn scatter<'py>(
        &self,
        send: &Object<'py>,
        recv: &Object<'py>,
        root: usize,
        stream: Option<Object<'py>>,
    ) -> Started {
        self.call(send.py(), self.scattered(send, recv, root), stream, |_| {
            Ok(Operation::Scatter { root, counts: None })
        })
    }

    /// A scatter in which rank i gets `counts[i]` elements. Only `root` needs `send` and `counts`.
    #[pyo3(signature = (send, counts, recv, root = 0, *, stream = None))]
    fn scatter_v<'py>(
        &self,
        send: &Object<'py>,
        counts: Option<Vec<usize>>,
        recv: &Object<'py>,
        root: usize,
        stream: Option<Object<'py>>,
    ) -> Started {
        let counts = Some(counts.as_deref().unwrap_or_default());
        self.call(send.py(), self.scattered(send, recv, root), stream, |_| {
            Ok(Operation::Scatter { root, counts })
        })
    }

    /// Sends block j of the `send` of rank i to block i of the `recv` of rank j.
    #[pyo3(signature = (send, recv, *, stream = None))]
    fn all_to_all<'py>(
        &self,
        send: &Object<'py>,
        recv: &Object<'py>,
        stream: Option<Object<'py>>,
    ) -> Started {
        self.call(send.py(), Arrays::pair(send, recv), stream, |_| Ok(Operation::AllToAll))
    }

    /// An all-to-all in which `send_counts[j]` elements go to rank j, and `recv_counts[j]` come from it.
    #[pyo3(signature = (send, send_counts, recv, recv_counts, *, stream = None))]
    fn all_to_all_v<'py>(
        &self,
        send: &Object<'py>,
        send_counts: Vec<usize>,
        recv: &Object<'py>,
        recv_counts: Vec<usize>,
        stream: Option<Object<'py>>,
    ) -> Started {
        let operation = Operation::AllToAllV { send_counts: &send_counts, recv_counts: &recv_counts };
        self.call(send.py(), Arrays::pair(send, recv), stream, |_| Ok(operation))
    }

    /// Sends `array` to `peer`, whose next receive from this rank must have the same length and type.
    ///
    /// A long send completes only when it has been received, so ranks that send to each other use `send_recv`.
    #[pyo3(signature = (array, peer, *, stream = None))]
    fn send<'py>(&self, array: &Object<'py>, peer: usize, stream: Option<Object<'py>>) -> Started {
        self.call(array.py(), Arrays::Read(array, "array"), stream, |_| Ok(Operation::Send { peer }))
    }

    /// Fills `array` with the next send of `peer` to this rank.
    #[pyo3(signature = (array, peer, *, stream = None))]
    fn recv<'py>(&self, array: &Object<'py>, peer: usize, stream: Option<Object<'py>>) -> Started {
        self.call(array.py(), Arrays::Written(array, "array"), stream, |_| Ok(Operation::Recv { peer }))
    }

    /// Makes several sends and receives progress together, as an NCCL group does. Each is an (array, peer).
    #[pyo3(signature = (sends, recvs, *, stream = None))]
    fn send_recv<'py>(
        &self,
        py: Python<'py>,
        sends: Vec<(Object<'py>, usize)>,
        recvs: Vec<(Object<'py>, usize)>,
        stream: Option<Object<'py>>,
    ) -> Started {
        let (stream, size) = (&mut StreamArgument::new(stream.as_ref()), self.shared.size);
        let (mut arrays, mut transfers) = (Vec::new(), Vec::<Transfer>::new());
        for (list, access, name) in
            [(sends, Access::Read, "an array to send"), (recvs, Access::Write, "an array to receive")]
        {
            for (object, peer) in list {
                let array = Array::borrow(&object, name, access, stream)?;
                let (data, is_send) = (array.elements, access == Access::Read);
                if let Some(first) = transfers.first() {
                    data.check_same_place(name, first.data, "the first array")?;
                }
                if peer >= size {
                    return Err(PyValueError::new_err(format!(
                        "there is no rank {peer} in a communicator of {size}"
                    )));
                }
                if !is_send && transfers.iter().any(|earlier| earlier.data.overlap(data)) {
                    return Err(PyValueError::new_err("an array to receive overlaps another array"));
                }
                transfers.push(Transfer { is_send, data, peer });
                arrays.push(array);
            }
        }

        let handles = self.shared.handles()?;
        // SAFETY: the arrays have been checked. They are held until a blocking call returns, and by the request
        // of any other.
        let completion = unsafe {
            match transfers.first().and_then(|first| first.data.gpu) {
                None => without_gil(py, || {
                    let completion = Completion::OnHost(on_host::start_transfers(&handles.host, &transfers)?);
                    if self.is_blocking { completion.wait().map(|()| None) } else { Ok(Some(completion)) }
                })?,
                Some(gpu) => {
                    self.enqueue(py, &handles, gpu, stream.resolve(py, gpu, None)?, |comm, stream| {
                        on_gpu::enqueue_transfers(comm, &transfers, stream)
                    })?
                }
            }
        };
        request(py, completion, arrays)
    }

    /// Completes when every rank has called it. It does not wait for calls on a GPU.
    fn barrier(&self, py: Python<'_>) -> Started {
        let handles = self.shared.handles()?;
        if self.is_blocking {
            return without_gil(py, || handles.host.barrier()).map(|()| None);
        }
        let started = without_gil(py, || handles.host.non_blocking().barrier())?;
        request(py, Some(Completion::OnHost(vec![started])), Vec::new())
    }
}
