//! An error, not a hang.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use allfold_coll::raw;
use allfold_core::{Error, ErrorKind, ReduceOp};
use allfold_gpu::DeviceBuffer;
use allfold_gpu_coll::DeviceCommunicator;
use allfold_gpu_runtime::Watchdog;

use crate::rank::{ON_PURPOSE, Rank};

/// Enqueues a few sums of `count` elements, and gives the failure that ends them.
fn failing_sums(on: &Rank<'_>, gpu: &DeviceCommunicator, count: usize) -> Error {
    let mut buffer = DeviceBuffer::from_slice(&vec![1f32; count], &on.streams[0]).unwrap();
    let enqueued =
        (0..3).try_for_each(|_| gpu.all_reduce_in_place(&mut buffer, ReduceOp::Sum, &on.streams[0]));
    let cause = enqueued.and(gpu.synchronize(&on.streams[0])).unwrap_err();
    assert!(
        buffer.to_vec(&on.streams[0]).unwrap().iter().all(|&value| value.is_nan()),
        "it passes for a result"
    );
    cause
}

pub(crate) fn assert_says(cause: &Error, kind: ErrorKind, words: &[&str]) {
    assert!(cause.kind() == kind && words.iter().all(|word| cause.to_string().contains(word)), "{cause:?}");
}

pub(crate) fn disagreement(on: &Rank<'_>) {
    let cause = failing_sums(on, &on.on_gpu, if on.comm.rank() == 1 { 1_048_576 } else { 1_572_864 });
    assert_says(
        &cause,
        ErrorKind::Mismatch,
        &["ranks disagree", "all-reduce", "rank 1", "1048576", "1572864"],
    );
}

pub(crate) fn wrong_length(on: &Rank<'_>) {
    let (rank, stream) = (on.comm.rank(), &on.streams[0]);
    let mut buffer = DeviceBuffer::<u8>::zeroed((rank + 4) << 20, stream).unwrap();
    let enqueued =
        if rank == 0 { on.on_gpu.send(&buffer, 1, stream) } else { on.on_gpu.recv(&mut buffer, 0, stream) };
    let cause = enqueued.and(on.on_gpu.barrier(stream)).and(on.on_gpu.synchronize(stream)).unwrap_err();
    assert_says(&cause, ErrorKind::Mismatch, &["rank 0 sends 4194304 bytes where rank 1 receives 5242880"]);
}

fn die_soon() -> ! {
    std::thread::sleep(Duration::from_millis(200));
    // SAFETY: this only ends the process, with none of its exit handlers.
    unsafe { libc::_exit(ON_PURPOSE) }
}

pub(crate) fn death(on: &Rank<'_>) {
    if on.comm.rank() == 1 {
        die_soon();
    }
    assert_says(&failing_sums(on, &on.on_gpu, 1000), ErrorKind::PeerLost, &["rank 1"]);
}

/// Rank 1 dies while rank 0 infos it a long message, and rank 2 awaits its second.
pub(crate) fn death_amid_messages(on: &Rank<'_>) {
    let (gpu, stream) = (&on.on_gpu, &on.streams[0]);
    let mut buffer = DeviceBuffer::<u8>::zeroed(4 << 20, stream).unwrap();
    on.comm.barrier().unwrap();
    let enqueued = match on.comm.rank() {
        0 => gpu.send(&buffer, 1, stream),
        1 => {
            gpu.send(&buffer, 2, stream).and(gpu.synchronize(stream)).unwrap();
            die_soon()
        }
        _ => (0..2).try_for_each(|_| gpu.recv(&mut buffer, 1, stream)),
    };
    assert_says(&enqueued.and(gpu.synchronize(stream)).unwrap_err(), ErrorKind::PeerLost, &["rank 1"]);
}

/// Rank 1 dies at some point of one of many start-ups.
pub(crate) fn death_in_start_up(on: &Rank<'_>) {
    let start = || DeviceCommunicator::new(on.comm, &on.gpu).err();
    if on.comm.rank() == 1 {
        std::thread::spawn(|| die_soon());
    }
    let cause = std::iter::repeat_with(start).flatten().next().unwrap();
    assert_says(&cause, ErrorKind::PeerLost, &["rank 1", "died"]);
}

/// Rank 1 runs out of descriptors at each point of a start-up in turn.
pub(crate) fn shortage_in_start_up(on: &Rank<'_>) {
    let limit = libc::rlimit { rlim_cur: 200, rlim_max: 200 };
    // SAFETY: this only lowers a limit of the process.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    let fails_with = |&spare: &usize| {
        let comm = on.comm.split(Some(0), 0).unwrap().unwrap();
        let hoards = |_: &_| comm.rank() == 1;
        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/").ok().filter(hoards)).collect();
        hoard.truncate(hoard.len().saturating_sub(spare));
        let failure = DeviceCommunicator::new(&comm, &on.gpu).err();
        let names_it = |cause: &Error| cause.rank() == Some(1) && cause.kind() != ErrorKind::PeerLost;
        assert!(failure.as_ref().is_none_or(names_it), "with {spare} to spare: {failure:?}");
        failure.is_some()
    };
    assert!((0..).take_while(fails_with).count() > 2);
}

/// Rank 1 is killed while every rank has launches queued.
pub(crate) fn kill(on: &Rank<'_>) {
    const LIFE: Duration = Duration::from_millis(300);
    // Under MPS, a process that ends in mid-kernel takes the GPU's other users with it.
    let is_amd = on.gpu.context().vendor() == allfold_gpu::Vendor::Hip;
    assert!(is_amd || on.device().describe().contains("time-sliced"), "this test must run without MPS");
    let (gpu, stream) = (&on.on_gpu, &on.streams[0]);
    let mut buffer = DeviceBuffer::<f32>::zeroed(on.large / 4, stream).unwrap();
    on.comm.barrier().unwrap();
    let start = Instant::now();
    if on.comm.rank() == 1 {
        std::thread::spawn(|| {
            std::thread::sleep(LIFE);
            // SAFETY: this only ends the process.
            unsafe { libc::raise(libc::SIGKILL) }
        });
    }
    let mut sums = || {
        let enqueued = (0..4).try_for_each(|_| gpu.all_reduce_in_place(&mut buffer, ReduceOp::Sum, stream));
        gpu.synchronize(stream).and(enqueued).err()
    };
    let cause = std::iter::repeat_with(&mut sums).flatten().next().unwrap();
    assert_says(&cause, ErrorKind::PeerLost, &["rank 1"]);
    eprintln!("the stream was released {:?} after the kill", start.elapsed().saturating_sub(LIFE));
}

/// Rank 1 never makes the call, and another thread of rank 0 aborts.
pub(crate) fn abort(on: &Rank<'_>) {
    let comm = on.comm;
    std::thread::scope(|scope| {
        if comm.rank() == 0 {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(200));
                comm.abort();
            });
        }
        while comm.rank() == 1 && on.device().check().is_ok() {
            std::thread::sleep(Duration::from_millis(20));
        }
        assert_says(&failing_sums(on, &on.on_gpu, 1000), ErrorKind::Aborted, &["rank 0"]);
    });
}

/// A watchdog of rank 1, which never makes the call, panics.
pub(crate) fn panic_in_a_watchdog(on: &Rank<'_>) {
    let broken =
        || Watchdog::new(raw::health(on.comm).clone(), |_| panic!("a bug of the {}", "test")).unwrap();
    let _watchdog = (on.comm.rank() == 1).then(broken);
    while on.comm.rank() == 1 && on.device().check().is_ok() {
        std::thread::sleep(Duration::from_millis(20));
    }
    let cause = failing_sums(on, &on.on_gpu, 1000);
    assert_says(&cause, ErrorKind::Internal, &["watchdog", "panicked: a bug of the test"]);
}

/// Rank 1 overwrites its proxy's flags with a signature whose type does not exist, as a bug might.
pub(crate) fn panic_in_a_proxy(on: &Rank<'_>) {
    if on.comm.rank() == 1 {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let staging = maps.lines().find(|line| line.contains("allfold-gpu-staging")).unwrap();
        let flags = usize::from_str_radix(staging.split('-').next().unwrap(), 16).unwrap() as *mut u64;
        for half in 0..16 {
            // SAFETY: the staging memory begins with 8 flags of two atomic words, and outlives this call.
            unsafe { AtomicU64::from_ptr(flags.add(half)) }.store(0xffff_ffff_ffff_0001, Relaxed);
        }
        while on.device().check().is_ok() {
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    assert_says(
        &failing_sums(on, &on.on_gpu, 1000),
        ErrorKind::Internal,
        &["proxy", "panicked: index out of bounds"],
    );
}

pub(crate) fn departure(on: &Rank<'_>) {
    if on.comm.rank() == 0 {
        assert_says(&failing_sums(on, &on.on_gpu, 1000), ErrorKind::PeerLost, &["rank 1", "closed"]);
    }
}

pub(crate) fn lateness(on: &Rank<'_>) {
    // The setting comes late, so that a slow start-up is not what times out.
    // SAFETY: no other thread of this process uses the environment now.
    unsafe { std::env::set_var("ALLFOLD_TIMEOUT", "2") };
    let gpu = DeviceCommunicator::new(on.comm, &on.gpu).unwrap();
    while on.comm.rank() == 1 && gpu.synchronize(&on.streams[0]).is_ok() {
        std::thread::sleep(Duration::from_millis(20));
    }
    assert_says(&failing_sums(on, &gpu, 1000), ErrorKind::Timeout, &["rank 1", "ALLFOLD_TIMEOUT"]);
}

/// Rank 0 ends a communicator while rank 1 still maps its memory, which is freed later all the same.
/// The simulator ends a process that frees it too early.
pub(crate) fn late_unmapping(on: &Rank<'_>) {
    let free_bytes = || on.gpu.context().memory().unwrap().0;
    let before = free_bytes();
    let mut gpu = Some(DeviceCommunicator::new(on.comm, &on.gpu).unwrap());
    for rank in 0..2 {
        gpu.take_if(|_| rank == on.comm.rank());
        on.comm.barrier().unwrap();
    }
    let alone = on.comm.split(Some(on.comm.rank() as u32), 0).unwrap().unwrap();
    drop(DeviceCommunicator::new(&alone, &on.gpu).unwrap());
    assert_eq!(free_bytes(), before);
}

pub(crate) fn bad_arguments(on: &Rank<'_>) {
    let (gpu, stream) = (&on.on_gpu, &on.streams[0]);
    let [three, mut four] = [3, 4].map(|len| DeviceBuffer::<f32>::zeroed(len, stream).unwrap());
    let refused = |outcome: Result<(), Error>, words| {
        assert_says(&outcome.unwrap_err(), ErrorKind::InvalidArgument, &[words])
    };
    refused(gpu.all_reduce(&three, &mut four, ReduceOp::Sum, stream), "receive buffer has 4 elements");
    refused(gpu.all_reduce_in_place(&mut four, ReduceOp::Xor, stream), "xor is not defined for f32");
    refused(gpu.broadcast(&mut four, 1, stream), "root is rank 1");
    refused(gpu.all_gather_v(&three, &mut four, &[3, 1], stream), "2 counts for 1 ranks");
    refused(gpu.send(&three, 5, stream), "peer is rank 5");
    assert_eq!(gpu.send(&three, 0, stream).unwrap_err().kind(), ErrorKind::InvalidUsage);
    gpu.barrier(stream).and(gpu.synchronize(stream)).unwrap();
}
