//! Forming and ending communicators.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allfold::{Config, DeviceCommunicator, Gpu, StreamEvent, UniqueId};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::collectives::{Collectives, NonBlocking};
use crate::error::invalid;
use crate::gil::{DropWithoutGil, call_back, without_gil};
use crate::request::Request;
use crate::stream::StreamArgument;

/// A communicator's Rust handles.
pub(crate) struct Handles {
    /// It is made by the first call on a GPU's memory.
    device: DropWithoutGil<OnceLock<allfold::Result<DeviceCommunicator>>>,
    pub host: DropWithoutGil<allfold::Communicator>,
}

impl Handles {
    /// The communicator for the arrays of GPU `index`. The first call is collective.
    pub(crate) fn on_gpu(&self, index: usize) -> allfold::Result<&DeviceCommunicator> {
        if self.device.get().is_none() {
            let gpu = Gpu::open(index)?;
            self.device.get_or_init(|| DeviceCommunicator::new(&self.host, &gpu));
        }
        let device = self.device.wait().as_ref().map_err(Clone::clone)?;
        let own = device.gpu().index();
        if own != index {
            return Err(invalid(format!("this rank of the communicator uses GPU {own}, not GPU {index}")));
        }
        Ok(device)
    }

    fn device(&self) -> Option<&DeviceCommunicator> {
        self.device.get()?.as_ref().ok()
    }

    /// Fails if a call on the GPU has.
    pub(crate) fn check_gpu(&self) -> allfold::Result<()> {
        self.device().map_or(Ok(()), DeviceCommunicator::check)
    }

    /// Waits for the calls before `event`, and fails if they have.
    pub(crate) fn wait_for(&self, event: &StreamEvent) -> allfold::Result<()> {
        wait_or_abort(&self.host, event)?;
        self.check_gpu()
    }
}

/// Waits for `event`. If that is interrupted, aborting `comm` ends the kernels that wait for its other ranks.
pub(crate) fn wait_or_abort(comm: &allfold::Communicator, event: &StreamEvent) -> allfold::Result<()> {
    event.wait().inspect_err(|_| comm.abort())
}

/// What a communicator shares with its `non_blocking()` form.
pub(crate) struct Shared {
    pub rank: usize,
    pub size: usize,
    /// `None` once it has been closed.
    handles: Mutex<Option<Arc<Handles>>>,
}

impl Shared {
    pub(crate) fn handles(&self) -> PyResult<Arc<Handles>> {
        self.handles.lock().clone().ok_or_else(|| PyValueError::new_err("the communicator has been closed"))
    }
}

/// Makes an id, with which processes that share no launcher can `Communicator.join`.
///
/// One process makes it, and passes the 128 bytes to the others by any means. It serves one communicator,
/// while its maker runs. It contains a secret: anyone who has it can join.
#[pyfunction]
pub(crate) fn unique_id(py: Python<'_>) -> PyResult<Bound<'_, PyBytes>> {
    Ok(PyBytes::new(py, &without_gil(py, UniqueId::new)?.to_bytes()))
}

fn parse_id(bytes: &[u8]) -> allfold::Result<UniqueId> {
    let wrong_length = |_| invalid(format!("a unique id has 128 bytes, not {}", bytes.len()));
    UniqueId::from_bytes(bytes.try_into().map_err(wrong_length)?)
}

fn config(timeout: Option<f64>) -> PyResult<Config> {
    match timeout {
        None => Ok(Config::from_env()),
        Some(seconds) if seconds > 0.0 => {
            Ok(Config::from_env()
                .timeout(Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))))
        }
        Some(seconds) => {
            Err(PyValueError::new_err(format!("the timeout must be above 0 seconds, not {seconds}")))
        }
    }
}

/// A group of ranks that make collective calls together, like an MPI_Comm.
///
/// Every rank makes the same collective calls in the same order. A call on host arrays is complete when it
/// returns. A call on GPU arrays returns once it is enqueued on its stream.
///
/// >>> world = allfold.Communicator.world()
/// >>> total = numpy.array([world.rank + 1.0])
/// >>> world.all_reduce(total)
#[pyclass(frozen, extends = Collectives, module = "allfold")]
pub(crate) struct Communicator {
    pub shared: Arc<Shared>,
}

impl Communicator {
    fn wrap(py: Python<'_>, comm: allfold::Communicator) -> PyResult<Bound<'_, Self>> {
        let (rank, size) = (comm.rank(), comm.size());
        let handles =
            Handles { device: DropWithoutGil::new(OnceLock::new()), host: DropWithoutGil::new(comm) };
        let shared = Arc::new(Shared { rank, size, handles: Mutex::new(Some(Arc::new(handles))) });
        let base = Collectives { shared: shared.clone(), is_blocking: true };
        Bound::new(py, PyClassInitializer::from(base).add_subclass(Self { shared }))
    }

    /// Runs `call` on the Rust communicator, without the GIL.
    pub(crate) fn with_host<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&allfold::Communicator) -> allfold::Result<T> + Send,
    ) -> PyResult<T> {
        let handles = self.shared.handles()?;
        without_gil(py, || call(&handles.host))
    }
}

#[pymethods]
impl Communicator {
    /// Joins all ranks that `allfold run`, torchrun, srun, mpirun or mpiexec started together. A process that
    /// was started alone is rank 0 of 1.
    ///
    /// `timeout` is how many seconds any call waits for a rank that is alive but late. The default is
    /// ALLFOLD_TIMEOUT.
    #[staticmethod]
    #[pyo3(signature = (*, timeout = None))]
    fn world(py: Python<'_>, timeout: Option<f64>) -> PyResult<Bound<'_, Self>> {
        let config = config(timeout)?;
        // torchrun's ranks meet in a store whose only client is PyTorch.
        if std::env::var_os("TORCHELASTIC_RUN_ID").is_some() {
            return Ok(py
                .import("allfold._store")?
                .call_method1("join_torchrun", (timeout,))?
                .cast_into()?);
        }
        Self::wrap(py, without_gil(py, || config.world())?)
    }

    /// Joins as `rank` of the `size` processes or threads that have `id`, which comes from `unique_id`.
    #[staticmethod]
    #[pyo3(signature = (id, rank, size, *, timeout = None))]
    fn join<'py>(
        py: Python<'py>,
        id: &[u8],
        rank: usize,
        size: usize,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, Self>> {
        let config = config(timeout)?;
        Self::wrap(py, without_gil(py, || config.join(&[parse_id(id)?], rank, size))?)
    }

    /// Joins as `rank` of `size` through the program's own all-gather.
    ///
    /// `all_gather(mine)` is called once, with bytes. It returns those of every rank, in rank order.
    #[staticmethod]
    #[pyo3(signature = (rank, size, all_gather, *, timeout = None))]
    fn from_all_gather(
        py: Python<'_>,
        rank: usize,
        size: usize,
        all_gather: Py<PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'_, Self>> {
        let config = config(timeout)?;
        let exchange = |mine: &[u8], all: &mut [u8]| {
            let parts: Vec<Vec<u8>> =
                call_back(|py| all_gather.call1(py, (PyBytes::new(py, mine),))?.extract(py))?;
            if parts.len() != size || parts.iter().any(|part| part.len() != mine.len()) {
                return Err(invalid(format!("the all-gather must return the bytes of each of {size} ranks")));
            }
            all.copy_from_slice(&parts.concat());
            Ok(())
        };
        Self::wrap(py, without_gil(py, || config.join_by_all_gather(rank, size, exchange))?)
    }

    /// Forms a communicator with the ranks of an mpi4py intracommunicator. They all call it.
    #[staticmethod]
    #[pyo3(signature = (comm, *, timeout = None))]
    fn from_mpi<'py>(comm: &Bound<'py, PyAny>, timeout: Option<f64>) -> PyResult<Bound<'py, Self>> {
        let (rank, size) =
            (comm.call_method0("Get_rank")?.extract()?, comm.call_method0("Get_size")?.extract()?);
        Self::from_all_gather(comm.py(), rank, size, comm.getattr("allgather")?.unbind(), timeout)
    }

    /// This rank's number, from 0.
    #[getter]
    fn rank(&self) -> usize {
        self.shared.rank
    }

    /// How many ranks there are.
    #[getter]
    fn size(&self) -> usize {
        self.shared.size
    }

    /// This rank's number among those of its node, for choosing a GPU.
    #[getter]
    fn local_rank(&self) -> PyResult<usize> {
        Ok(self.shared.handles()?.host.local_rank())
    }

    /// The same collectives, sends and receives, each of which returns a `Request` instead of waiting.
    fn non_blocking<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, NonBlocking>> {
        let base = Collectives { shared: self.shared.clone(), is_blocking: false };
        Bound::new(py, PyClassInitializer::from(base).add_subclass(NonBlocking))
    }

    /// Prepares for the arrays of GPU number `gpu`. Every rank calls it, each with its own GPU.
    ///
    /// The first call on GPU arrays does this too. So it is needed only if that call is a send or a receive
    /// that leaves some ranks out, or is captured in a graph.
    fn use_gpu(&self, py: Python<'_>, gpu: usize) -> PyResult<()> {
        let handles = self.shared.handles()?;
        without_gil(py, || handles.on_gpu(gpu).map(drop))
    }

    /// Waits until the work on `stream` has run, and raises the error of any call on the GPU that has failed.
    #[pyo3(signature = (stream = None))]
    fn synchronize(&self, py: Python<'_>, stream: Option<Bound<'_, PyAny>>) -> PyResult<()> {
        let handles = self.shared.handles()?;
        let Some(gpu) = handles.device().map(DeviceCommunicator::gpu) else { return Ok(()) };
        let stream = StreamArgument::new(stream.as_ref()).resolve(py, gpu.index(), None)?;
        without_gil(py, || handles.wait_for(&stream.on(&gpu).record()?))
    }

    /// Forms one communicator for each `colour`, as MPI_Comm_split does. Ranks are ordered by `key`, and then
    /// by their old rank. Every rank calls this, and one that passes None gets None.
    #[pyo3(signature = (colour, key = 0))]
    fn split<'py>(
        &self,
        py: Python<'py>,
        colour: Option<u32>,
        key: i64,
    ) -> PyResult<Option<Bound<'py, Self>>> {
        self.with_host(py, |comm| comm.split(colour, key))?.map(|part| Self::wrap(py, part)).transpose()
    }

    /// Forms a communicator of all ranks except `excluded`, in the same order. It works after a failure, and
    /// needs nothing from the excluded ranks. All others call it, with the same list.
    fn shrink<'py>(&self, py: Python<'py>, excluded: Vec<usize>) -> PyResult<Bound<'py, Self>> {
        Self::wrap(py, self.with_host(py, |comm| comm.shrink(&excluded))?)
    }

    /// Forms a communicator of `size` ranks: those of this one, followed by new ones.
    ///
    /// Every rank calls it, and at least one passes a unique `id`. The others may pass None. The new ranks
    /// `join` with that id.
    fn grow<'py>(&self, py: Python<'py>, id: Option<&[u8]>, size: usize) -> PyResult<Bound<'py, Self>> {
        Self::wrap(py, self.with_host(py, |comm| comm.grow(id.map(parse_id).transpose()?.as_ref(), size))?)
    }

    /// Makes the current and all later calls fail, on every rank. It returns at once, and any thread may call it.
    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        if let Ok(handles) = self.shared.handles() {
            py.detach(|| handles.host.abort());
        }
        Ok(())
    }

    /// Leaves the communicator, once its heaps and requests have gone too. It needs no call from other ranks.
    ///
    /// It raises if the ranks disagreed on the last call, and this rank only sent in it and so could not notice.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        Request::free_abandoned(py)?;
        let Some(handles) = self.shared.handles.lock().take() else { return Ok(()) };
        without_gil(py, || handles.host.clone().close())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Closes the communicator. After an exception it aborts it first, so that no rank waits for this one.
    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        if exception.iter().any(|part| !part.is_none()) {
            self.abort(exception.py())?;
        }
        self.close(exception.py())
    }

    fn __repr__(&self) -> String {
        format!("<allfold.Communicator, rank {} of {}>", self.shared.rank, self.shared.size)
    }
}
