//! Starting ranks, and what each has.

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use allfold_coll::{Communicator, UniqueId};
use allfold_gpu::{DeviceBuffer, Gpu, Stream};
use allfold_gpu_coll::{DeviceCommunicator, GpuComm};
use allfold_testkit::gpu::{Hardware, lasting_mappings, with_ucx_for_cuda};
use allfold_testkit::jobs::{self, this_test};
use allfold_testkit::layouts::{self, LOOPBACK, Layout};

const PLACE: &str = "ALLFOLD_TEST_RANK";
/// Has UCX's copy between processes stand in for a network adapter.
pub(crate) const AS_ADAPTER: (&str, &str) = ("ALLFOLD_TEST_IPC_AS_ADAPTER", "1");
/// The status of a rank that dies because its test says so.
pub(crate) const ON_PURPOSE: i32 = 77;

pub(crate) struct Rank<'a> {
    pub comm: &'a Communicator,
    pub hardware: Hardware,
    pub gpu: Gpu,
    pub on_gpu: DeviceCommunicator,
    pub streams: [Stream; 2],
    /// Bytes in a piece that takes several rounds.
    pub large: usize,
    /// Two buffers for everything, since freeing one waits for the kernels of other threads too.
    pub buffers: [DeviceBuffer<u8>; 2],
}

impl Rank<'_> {
    pub(crate) fn device(&self) -> &GpuComm {
        self.on_gpu.raw()
    }

    pub(crate) fn addresses(&self) -> [u64; 2] {
        self.buffers.each_ref().map(|buffer| buffer.as_ptr() as u64)
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) {
        self.copy(address, bytes.as_ptr() as u64, bytes.len());
    }

    /// What the calls so far have left at `address`. They must have succeeded.
    pub(crate) fn read(&self, address: u64, len: usize) -> Vec<u8> {
        self.on_gpu.synchronize(&self.streams[0]).unwrap();
        self.read_regardless(address, len)
    }

    /// The same, without asking whether they did.
    pub(crate) fn read_regardless(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.copy(bytes.as_mut_ptr() as u64, address, len);
        bytes
    }

    fn copy(&self, to: u64, from: u64, len: usize) {
        // SAFETY: the tests stay within their buffers.
        unsafe { self.streams[0].raw().copy_and_wait(to, from, len) }.unwrap();
    }
}

fn run(hardware: Hardware, comm: &Communicator, body: &impl Fn(&Rank<'_>)) {
    let gpu = Gpu::open(comm.rank() % Gpu::count().unwrap()).unwrap();
    let large = if hardware == Hardware::Real { 9_000_000 } else { 600_000 };
    let streams = [(); 2].map(|()| Stream::new(&gpu).unwrap());
    let bytes = (large * comm.size()).max(10_000_000) + 4096;
    let buffers = [(); 2].map(|()| DeviceBuffer::zeroed(bytes, &streams[0]).unwrap());
    let on_gpu = DeviceCommunicator::new(comm, &gpu).unwrap();
    let rank = Rank { comm, hardware, gpu, on_gpu, streams, large, buffers };
    // A failed rank must not wait in a destructor for kernels that wait for others.
    if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(&rank))).is_err() {
        comm.abort();
        // Under MPS, a process that ends in mid-kernel takes the GPU's other users with it.
        let _ = rank.device().drain();
        std::process::exit(101);
    }
}

/// Runs `body` in `size` processes, which have `variables`.
pub(crate) fn in_processes(
    hardware: Hardware,
    size: usize,
    variables: &[(&str, &str)],
    body: impl Fn(&Rank<'_>),
) {
    let Ok(place) = std::env::var(PLACE) else { return start(hardware, size, variables) };
    let (rank, id) = place.split_once(' ').unwrap();
    let id = UniqueId::from_bytes(&hex::decode(id).unwrap().try_into().unwrap()).unwrap();
    run(hardware, &Communicator::join(&id, rank.parse().unwrap(), size).unwrap(), &body);
}

/// Runs `body` in a process for each of `nodes`, on the node of that number.
pub(crate) fn on_nodes(
    hardware: Hardware,
    nodes: &'static [usize],
    variables: &[(&str, &str)],
    body: impl Fn(&Rank<'_>),
) {
    if let Ok(place) = std::env::var(PLACE) {
        Layout { name: "", nodes }.enter_node_of(place.split_once(' ').unwrap().0.parse().unwrap());
    } else if !layouts::available() {
        return;
    } else if jobs::role().is_none() {
        // The id is made in a process that has the variable for loopback too.
        if hardware.variables().is_some() {
            allfold_testkit::stdout_of(jobs::copy("launcher").envs([LOOPBACK]));
        }
        return;
    }
    in_processes(hardware, nodes.len(), variables, body);
}

/// Runs `body` in `size` threads of a process that has `variables`.
pub(crate) fn in_threads(
    hardware: Hardware,
    size: usize,
    variables: &[(&str, &str)],
    body: impl Fn(&Rank<'_>) + Sync,
) {
    if std::env::var_os(PLACE).is_none() {
        // Streams that share one of the driver's queues wait for each other.
        return start(hardware, 1, &[variables, &[("CUDA_DEVICE_MAX_CONNECTIONS", "32")]].concat());
    }
    let id = UniqueId::new().unwrap();
    std::thread::scope(|scope| {
        for rank in 0..size {
            let (id, body) = (&id, &body);
            scope.spawn(move || {
                let comm = Communicator::join(id, rank, size).unwrap();
                run(hardware, &comm, &|rank| {
                    body(rank);
                    comm.barrier().unwrap();
                });
            });
        }
    });
}

/// Runs `body` in `size` processes, and gives how each ended. In those processes it gives `None`.
pub(crate) fn statuses(
    hardware: Hardware,
    size: usize,
    body: impl Fn(&Rank<'_>),
) -> Option<Vec<Option<i32>>> {
    if std::env::var_os(PLACE).is_some() {
        in_processes(hardware, size, &[], body);
        return None;
    }
    Some(start_and_wait(hardware, size, &[])?.iter().map(ExitStatus::code).collect())
}

fn start(hardware: Hardware, processes: usize, variables: &[(&str, &str)]) {
    let Some(statuses) = start_and_wait(hardware, processes, variables) else { return };
    let on_purpose =
        |status: &ExitStatus| status.code() == Some(ON_PURPOSE) || status.signal() == Some(libc::SIGKILL);
    assert!(
        statuses[0].success() && statuses.iter().all(|status| status.success() || on_purpose(status)),
        "{statuses:?}"
    );
}

/// `None` if the test is skipped.
fn start_and_wait(
    hardware: Hardware,
    processes: usize,
    variables: &[(&str, &str)],
) -> Option<Vec<ExitStatus>> {
    let needs_ucx = variables.iter().any(|(name, value)| *name == "UCX_TLS" && value.contains("cuda"));
    let base =
        hardware.variables().and_then(|base| if needs_ucx { with_ucx_for_cuda(base) } else { Some(base) });
    let (mut base, folder) = (base?, tempfile::tempdir().unwrap());
    // The ranks run no kernels of their own, so they can have the whole GPU.
    base.push(("NCCL_MAX_CTAS", "32".into()));
    if variables.contains(&AS_ADAPTER) {
        let library = lasting_mappings(folder.path())?;
        // compute-sanitizer has libraries there too.
        let others = std::env::var("LD_PRELOAD").unwrap_or_default();
        base.push(("LD_PRELOAD", format!("{others} {}", library.display()).into()));
    }
    let id = hex::encode(UniqueId::new().unwrap().to_bytes());
    let spawn = |rank| {
        let mut command = this_test();
        command.envs(base.clone()).envs(variables.iter().copied()).env(PLACE, format!("{rank} {id}"));
        command.stdout(Stdio::null()).spawn().unwrap()
    };
    let mut children: Vec<_> = (0..processes).map(spawn).collect();
    let deadline = Instant::now() + Duration::from_secs(300);
    while Instant::now() < deadline && children.iter_mut().any(|child| child.try_wait().unwrap().is_none()) {
        std::thread::sleep(Duration::from_millis(10));
    }
    assert!(children.iter_mut().all(|child| child.kill().is_ok()) && Instant::now() < deadline, "ranks hang");
    Some(children.iter_mut().map(|child| child.wait().unwrap()).collect())
}
