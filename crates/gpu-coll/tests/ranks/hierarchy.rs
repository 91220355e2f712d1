//! Hierarchical collectives, between nodes.

use std::time::Duration;

use allfold_coll::raw;
use allfold_core::{DataType, ErrorKind, ReduceOp};
use allfold_gpu_coll::{Call, DeviceCommunicator, Kind, Signature};
use allfold_testkit::gpu::Hardware;

use crate::collectives::{Case, enqueue};
use crate::failures::assert_says;
use crate::rank::Rank;

/// Bytes in a piece that is just long enough to be hierarchical.
fn long(on: &Rank<'_>, kind: Kind) -> usize {
    if kind.scatters() || kind.gathers() {
        ((256 << 10) / on.comm.size()).max(32 << 10) + 64
    } else {
        256 << 10
    }
}

/// Each collective, from a graph that is replayed, and then with more data than one slice holds.
fn every_kind(on: &Rank<'_>) {
    let (rank, size, stream) = (on.comm.rank(), on.comm.size(), on.streams[0].raw());
    for (turn, kind) in Kind::ALL.into_iter().enumerate() {
        let case = Case::new(kind, long(on, kind) / 2 + 3, DataType::BF16, ReduceOp::Sum, size - 1);
        let case = Case { skew: (rank + turn) % 2, in_place: true, ..case };
        let call = case.prepare(on);
        let graph = stream
            .capture(|| {
                enqueue(on, &call, 0);
                Ok(())
            })
            .unwrap();
        for seed in 0..2 {
            let replay = Case { seed, ..case };
            replay.prepare(on);
            // SAFETY: the buffers and the communicator are still there.
            unsafe { graph.launch(stream) }.unwrap();
            replay.verify(on, &call);
        }
        let has_pieces = kind.scatters() || kind.gathers();
        let bytes = if has_pieces { 1_100_000 } else { 5_000_000 };
        Case::new(kind, bytes / 4 + 1, DataType::F32, ReduceOp::Average, turn % size).run(on);
    }
}

/// An all-reduce on nodes of g consecutive ranks moves at most 2 / g of the buffer to and from the host.
fn traffic(on: &Rank<'_>) {
    let topology = raw::topology(on.comm);
    let (each, bytes) = (topology.local_size(), 1 << 20);
    let is_regular = (0..on.comm.size()).all(|rank| topology.node_of(rank) == rank / each)
        && on.comm.size().is_multiple_of(each);
    let before = on.device().host_traffic();
    Case::new(Kind::AllReduce, bytes / 4, DataType::F32, ReduceOp::Sum, 0).run(on);
    let after = on.device().host_traffic();
    for moved in [after.to_host - before.to_host, after.from_host - before.from_host] {
        assert!(
            !is_regular || (bytes / each..=2 * bytes / each).contains(&(moved as usize)),
            "{moved} bytes"
        );
    }
}

/// Rank 1 is killed amid sums in place. Every element that the others then have is the sum, or is poison.
fn kill(on: &Rank<'_>) {
    // Under MPS, a process that ends in mid-kernel takes the GPU's other users with it.
    if on.hardware == Hardware::Real {
        return;
    }
    let (address, count) = (on.addresses()[0], 600_000);
    let signature =
        Signature { kind: Kind::AllReduce, count, data_type: DataType::U8, op: ReduceOp::Sum, root: 0 };
    let call = Call { signature, send: address, recv: address, factor: None };
    // No rank is still verifying an earlier call when the kill comes. It may still be in this barrier.
    let _ = on.comm.barrier();
    if on.comm.rank() == 1 {
        std::thread::spawn(|| {
            std::thread::sleep(Duration::from_millis(300));
            // SAFETY: this only ends the process.
            unsafe { libc::raise(libc::SIGKILL) }
        });
    }
    let cause = loop {
        on.write(address, &vec![1; count]);
        // SAFETY: the call lies within the rank's buffer.
        let enqueued = unsafe { on.device().enqueue(&call, on.streams[0].as_raw()) };
        let result = on.read_regardless(address, count);
        assert_eq!(result.iter().find(|&&sum| usize::from(sum) != on.comm.size() && sum != 0xff), None);
        if let Err(cause) = enqueued {
            break cause;
        }
    };
    assert_says(&cause, ErrorKind::PeerLost, &["rank 1"]);
}

pub(crate) fn calls_and_a_kill(on: &Rank<'_>) {
    assert!(on.device().describe().contains("peer memory within nodes"), "{}", on.device().describe());
    every_kind(on);
    traffic(on);
    kill(on);
}

pub(crate) fn every_type_and_operator(on: &Rank<'_>) {
    for &data_type in DataType::ALL {
        for (turn, &op) in ReduceOp::ALL.iter().filter(|op| op.check(data_type).is_ok()).enumerate() {
            let kind = [Kind::AllReduce, Kind::ReduceScatter][turn % 2];
            let case = Case::new(kind, long(on, kind) / data_type.size() + 1, data_type, op, 0);
            Case { wild: true, ..case }.run(on);
        }
    }
}

/// With more than eight operands, the kernel sums two subtrees.
pub(crate) fn sums(on: &Rank<'_>) {
    for (data_type, op) in [(DataType::F32, ReduceOp::Sum), (DataType::F16, ReduceOp::Average)] {
        Case::new(Kind::AllReduce, 140_000, data_type, op, 0).run(on);
    }
}

pub(crate) fn from_device_memory(on: &Rank<'_>) {
    for kind in Kind::ALL {
        Case::new(kind, 100_003, DataType::F32, ReduceOp::Sum, 1).run(on);
    }
    assert_eq!(on.device().host_traffic(), Default::default());
}

/// Rank 0's short call has the count, the type and the operator with which rank 1 proposes its slice.
pub(crate) fn short_against_long(on: &Rank<'_>) {
    let count = if on.comm.rank() == 0 { 2 } else { 1 << 16 };
    let call = Case::new(Kind::AllReduce, count, DataType::U64, ReduceOp::Max, 0).prepare(on);
    // SAFETY: the call lies within the rank's buffers.
    let enqueued = unsafe { on.device().enqueue(&call, on.streams[0].as_raw()) };
    let cause = enqueued.and(on.on_gpu.synchronize(&on.streams[0])).unwrap_err();
    assert_says(&cause, ErrorKind::Mismatch, &["rank 1"]);
    assert_eq!(on.read_regardless(call.recv, 16), [0xff; 16]);
}

/// Each call is one command, so a block gets only the end of the other calls. There are more of those than
/// its queue holds.
pub(crate) fn many_short_gathers(on: &Rank<'_>) {
    let case = Case::new(Kind::Gather, 32 << 10, DataType::U8, ReduceOp::Sum, 0);
    let call = case.prepare(on);
    (0..34).for_each(|_| enqueue(on, &call, 0));
    case.verify(on, &call);
}

/// Rank 0 ends its kernels without failing the communicator, as an abort does that cannot see a HIP graph. It
/// then closes the communicator, while rank 1 is late for the call.
pub(crate) fn released_in_a_call(on: &Rank<'_>) {
    let apart = on.comm.split(Some(0), 0).unwrap().unwrap();
    let gpu = DeviceCommunicator::new(&apart, &on.gpu).unwrap();
    if on.comm.rank() == 0 {
        let call = Case::new(Kind::AllReduce, 1 << 18, DataType::F32, ReduceOp::Sum, 0).prepare(on);
        gpu.raw().release_kernels();
        // SAFETY: the call lies within the rank's buffers.
        unsafe { gpu.raw().enqueue(&call, on.streams[0].as_raw()) }.unwrap();
        drop(gpu);
    }
    on.comm.barrier().unwrap();
    assert_says(&apart.barrier().unwrap_err(), ErrorKind::Aborted, &["rank 0"]);
}

/// The same, where the proxy thread posts all of a call's commands after its kernel has given up. Until rank 1 comes, that
/// thread is held up by an earlier broadcast, for which the network has no more room.
pub(crate) fn released_in_a_broadcast(on: &Rank<'_>) {
    let apart = on.comm.split(Some(0), 0).unwrap().unwrap();
    let gpu = DeviceCommunicator::new(&apart, &on.gpu).unwrap();
    let call = broadcast_of(1 << 18, DataType::U8, 0).prepare(on);
    // SAFETY: the call lies within the rank's buffers.
    let enqueue =
        |calls| (0..calls).try_for_each(|_| unsafe { gpu.raw().enqueue(&call, on.streams[0].as_raw()) });
    enqueue(1).and(gpu.synchronize(&on.streams[0])).unwrap();
    on.comm.barrier().unwrap();
    if on.comm.rank() == 0 {
        gpu.raw().release_kernels();
        enqueue(30).and(gpu.raw().drain()).unwrap();
        on.comm.barrier().unwrap();
        // Time for the proxy thread to get that far.
        std::thread::sleep(Duration::from_millis(300));
        drop(gpu);
    } else {
        on.comm.barrier().unwrap();
        let cause = enqueue(30).and(gpu.synchronize(&on.streams[0])).unwrap_err();
        assert!(cause.to_string().contains("rank 0") && cause.kind() != ErrorKind::Timeout, "{cause}");
    }
}

/// A sender closes the communicator as soon as its kernel has ended, when its last messages may not have left. Each rank is
/// later than the one before.
pub(crate) fn closed_after_a_broadcast(on: &Rank<'_>) {
    for count in [1 << 18, 3 << 20, 9_000_000] {
        let apart = on.comm.split(Some(0), 0).unwrap().unwrap();
        let gpu = DeviceCommunicator::new(&apart, &on.gpu).unwrap();
        for seed in 0..2 {
            let case = Case { seed, ..broadcast_of(count, DataType::U8, 0) };
            let call = case.prepare(on);
            std::thread::sleep(Duration::from_millis(100 * seed * on.comm.rank() as u64));
            // SAFETY: the call lies within the rank's buffers.
            unsafe { gpu.raw().enqueue(&call, on.streams[0].as_raw()) }.unwrap();
            gpu.synchronize(&on.streams[0]).unwrap();
            case.verify(on, &call);
        }
    }
}

/// The root broadcasts until the network takes no more, and exits. Rank 1 is later than an exit waits for a send.
pub(crate) fn exit_after_broadcasts(on: &Rank<'_>) {
    let case = |seed| Case { seed, ..broadcast_of(1 << 18, DataType::U8, 0) };
    case(0).run(on);
    let mut calls = [0u64];
    while on.comm.rank() == 0 && on.device().is_idle() {
        calls[0] += 1;
        case(calls[0]).run(on);
    }
    on.comm.broadcast(&mut calls, 0).unwrap();
    if on.comm.rank() == 0 {
        std::process::exit(0);
    }
    std::thread::sleep(Duration::from_secs(11));
    (1..=calls[0]).for_each(|seed| case(seed).run(on));
}

/// A call that has run before needs no agreement. Each rank is late in turn, and only some are in place. In the
/// end rank 2 repeats another call than the others.
pub(crate) fn repeated_calls(on: &Rank<'_>) {
    let rank = on.comm.rank();
    let case = |kind| Case::new(kind, long(on, kind) / 4, DataType::F32, ReduceOp::Sum, 1);
    for kind in [Kind::Broadcast, Kind::Reduce, Kind::AllGather, Kind::AllReduce] {
        for late in 0..on.comm.size() {
            if rank == late {
                std::thread::sleep(Duration::from_millis(30));
            }
            Case { seed: late as u64, in_place: (rank + late).is_multiple_of(2), ..case(kind) }.run(on);
        }
    }
    on.comm.barrier().unwrap();
    let call = case(if rank == 2 { Kind::Broadcast } else { Kind::AllReduce }).prepare(on);
    fails_with_poison(on, &call, "rank 2");
}

fn fails_with_poison(on: &Rank<'_>, call: &Call, words: &str) {
    // SAFETY: the call lies within the rank's buffers.
    let enqueued = unsafe { on.device().enqueue(call, on.streams[0].as_raw()) };
    let cause = enqueued.and(on.on_gpu.synchronize(&on.streams[0])).unwrap_err();
    assert_says(&cause, ErrorKind::Mismatch, &["disagree", words]);
    assert_eq!(on.read_regardless(call.recv, 64), [0xff; 64]);
}

/// The root's kernels all end before the other rank makes its first call. A long call must have run before.
pub(crate) fn broadcasts_ahead(on: &Rank<'_>) {
    for count in [1000, 1 << 16] {
        let case = |seed| Case { seed, ..Case::new(Kind::Broadcast, count, DataType::F32, ReduceOp::Sum, 0) };
        case(9).run(on);
        for turn in 0..2 {
            if on.comm.rank() == turn {
                (0..5).for_each(|seed| case(seed).run(on));
            }
            on.comm.barrier().unwrap();
        }
    }
}

/// Runs each of `cases`, and then rank 1 repeats the second where rank 0 repeats the first. Rank 0 may only send.
fn repeat_different_calls(on: &Rank<'_>, cases: [Case; 2], words: &str) {
    cases.iter().for_each(|case| case.run(on));
    let call = cases[on.comm.rank()].prepare(on);
    on.comm.barrier().unwrap();
    if on.comm.rank() == 1 {
        return fails_with_poison(on, &call, words);
    }
    // SAFETY: the call lies within the rank's buffers.
    let enqueued = unsafe { on.device().enqueue(&call, on.streams[0].as_raw()) };
    let cause = enqueued.and(on.on_gpu.synchronize(&on.streams[0])).and(on.comm.barrier()).unwrap_err();
    assert_says(&cause, ErrorKind::Mismatch, &["ranks disagree", words]);
}

fn broadcast_of(count: usize, data_type: DataType, root: usize) -> Case {
    Case::new(Kind::Broadcast, count, data_type, ReduceOp::Sum, root)
}

/// The root's messages have the lengths that rank 1 expects.
pub(crate) fn repeated_with_other_operands(on: &Rank<'_>) {
    let reduce = |data_type| Case::new(Kind::Reduce, 1 << 16, data_type, ReduceOp::Sum, 1);
    repeat_different_calls(on, [reduce(DataType::F32), reduce(DataType::I32)], "type of call 3");
}

/// Each rank takes the other for the root, so no message passes.
pub(crate) fn repeated_with_other_roots(on: &Rank<'_>) {
    repeat_different_calls(
        on,
        [1, 0].map(|root| broadcast_of(1 << 18, DataType::U8, root)),
        "root of call 3",
    );
}

/// The root's call is staged, and its message goes where rank 1 does not look.
pub(crate) fn repeated_long_against_short(on: &Rank<'_>) {
    repeat_different_calls(
        on,
        [100, 1 << 18].map(|count| broadcast_of(count, DataType::U8, 0)),
        "count of call 3",
    );
}

/// Rank 0 skips a long call, and makes more short ones than its history holds before rank 1 begins to wait.
pub(crate) fn skipped_far_behind(on: &Rank<'_>) {
    let [long, short] = [1 << 18, 100].map(|count| broadcast_of(count, DataType::U8, 0));
    long.run(on);
    if on.comm.rank() == 0 {
        (0..100).for_each(|_| short.run(on));
    }
    let call = long.prepare(on);
    on.comm.barrier().unwrap();
    if on.comm.rank() == 1 {
        fails_with_poison(on, &call, "too long ago");
    } else {
        assert_says(&on.comm.barrier().unwrap_err(), ErrorKind::Mismatch, &["too long ago"]);
    }
}
