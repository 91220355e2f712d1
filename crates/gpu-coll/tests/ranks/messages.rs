//! Sends and receives, and the safe interface.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use allfold_core::reduce::reference;
use allfold_core::{DataType, ReduceOp};
use allfold_gpu::DeviceBuffer;
use allfold_gpu_coll::Transfer;

use crate::rank::Rank;

/// What a proxy FIFO moves at a time.
const CHUNK: usize = 256 << 10;

/// Each rank has several messages for each rank, itself included, and more than one launch holds.
pub(crate) fn all_at_once(on: &Rank<'_>) {
    let (rank, size) = (on.comm.rank(), on.comm.size());
    let many: Vec<usize> = (0..20).map(|index| index * index * 37 % 3001).collect();
    for lengths in [&[0][..], &[1, 100_000, 0, 17], &[on.large / 2, 256 << 10], &many] {
        let message = |from: usize, to: usize, index: usize| {
            let mut bytes = vec![0; lengths[index] + usize::from(index == 3) * (from + 2 * to)];
            reference::fill(DataType::U8, (from << 16 | to << 8 | index) as u64, &mut bytes);
            bytes
        };
        let (mut transfers, mut all) = (Vec::new(), [Vec::new(), Vec::new()]);
        for (peer, index) in (0..size).flat_map(|peer| (0..lengths.len()).map(move |index| (peer, index))) {
            for (side, bytes) in
                [message(rank, peer, index), message(peer, rank, index)].into_iter().enumerate()
            {
                let data = on.addresses()[side] + all[side].len() as u64;
                transfers.push(Transfer {
                    sends: side == 0,
                    peer,
                    data,
                    count: bytes.len(),
                    data_type: DataType::U8,
                });
                all[side].extend(bytes);
            }
        }
        on.write(on.addresses()[0], &all[0]);
        on.write(on.addresses()[1], &vec![0xee; all[1].len() + 16]);
        for _ in 0..2 {
            // SAFETY: the transfers lie within the rank's buffers.
            unsafe { on.device().exchange(&transfers, on.streams[0].as_raw()) }.unwrap();
        }
        all[1].extend([0xee; 16]);
        assert!(on.read(on.addresses()[1], all[1].len()) == all[1], "rank {rank}: {lengths:?}");
    }
}

const DIRECT: &str = "long sends from device memory";

pub(crate) fn from_host_memory(on: &Rank<'_>) {
    assert!(!on.device().describe().contains(DIRECT));
    all_at_once(on);
}

/// Each rank passes on what it has just received, in a graph that is replayed.
pub(crate) fn from_device_memory(on: &Rank<'_>) {
    assert!(on.device().describe().contains(DIRECT), "{}", on.device().describe());
    all_at_once(on);
    let (rank, size, stream) = (on.comm.rank(), on.comm.size(), on.streams[0].raw());
    let ([first, second], count) = (on.addresses(), 5 * CHUNK + 77);
    let message = |from: usize| {
        let mut bytes = vec![0; count];
        reference::fill(DataType::U8, from as u64, &mut bytes);
        bytes
    };
    let shift = |from, to| {
        let end =
            |sends, peer, data| Transfer { sends, peer: peer % size, data, count, data_type: DataType::U8 };
        // SAFETY: the transfers lie within the rank's buffers.
        unsafe {
            on.device()
                .exchange(&[end(true, rank + 1, from), end(false, rank + size - 1, to)], stream.handle())
        }
    };
    on.write(first, &message(rank));
    // Either end may do the copying, so all have finished before any counts.
    let settled = || on.comm.barrier().map(|()| direct_bytes()).unwrap();
    let before = settled();
    on.comm.barrier().unwrap();
    let graph = stream.capture(|| shift(first, second + 1).and(shift(second + 1, first))).unwrap();
    // SAFETY: the buffers and the communicator are still there.
    (0..2).for_each(|_| unsafe { graph.launch(stream) }.unwrap());
    assert!(on.read(first, count) == message((rank + 4 * (size - 1)) % size), "rank {rank}");
    assert_eq!(settled(), before.map(|before| before + 4 * 5 * CHUNK));
}

/// Rank 1 trades long messages with rank 0 and leaves, while a kernel of rank 0 waits for rank 2.
pub(crate) fn past_a_departure(on: &Rank<'_>) {
    let (rank, gpu, stream) = (on.comm.rank(), &on.on_gpu, &on.streams[0]);
    let mut buffer = DeviceBuffer::from_slice(&vec![rank as u8; 4 * CHUNK], stream).unwrap();
    on.comm.barrier().unwrap();
    if rank == 0 {
        gpu.send(&buffer, 1, stream).unwrap();
        [1, 2].into_iter().try_for_each(|peer| gpu.recv(&mut buffer, peer, stream)).unwrap();
    } else {
        match rank {
            1 => gpu.recv(&mut buffer, 0, stream).unwrap(),
            _ => std::thread::sleep(Duration::from_secs(2)),
        }
        gpu.send(&buffer, 0, stream).unwrap();
    }
    gpu.synchronize(stream).unwrap();
    assert!(buffer.to_vec(stream).unwrap().iter().all(|&byte| byte == [2, 0, 2][rank]));
}

/// What UCX has copied between device buffers, if the GPU is simulated.
fn direct_bytes() -> Option<usize> {
    // SAFETY: the driver is loaded, and the simulator's variable is an atomic of this size.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        let counter = libc::dlsym(driver, c"simulated_direct_bytes".as_ptr()).cast::<AtomicUsize>();
        counter.as_ref().map(|counter| counter.load(Relaxed))
    }
}

pub(crate) fn through_the_safe_interface(on: &Rank<'_>) {
    let (rank, size, gpu, stream) = (on.comm.rank(), on.comm.size(), &on.on_gpu, &on.streams[0]);
    let (root, counts) = (size - 1, (0..size).collect::<Vec<_>>());
    // Rank r has r elements, each r.
    let own = vec![rank as i32; rank];
    let joined: Vec<i32> = (0..size).flat_map(|other| vec![other as i32; other]).collect();
    // Allocating and freeing can wait for the kernels of other threads, so they happen between barriers.
    let try_with =
        |send: &[i32], expected: &[i32], call: &dyn Fn(&DeviceBuffer<i32>, &mut DeviceBuffer<i32>) -> _| {
            let send = DeviceBuffer::from_slice(send, stream).unwrap();
            let mut recv = DeviceBuffer::zeroed(expected.len(), stream).unwrap();
            on.comm.barrier().unwrap();
            let enqueued: allfold_core::Result<()> = call(&send, &mut recv);
            enqueued.and_then(|()| gpu.synchronize(stream)).unwrap();
            assert_eq!(recv.to_vec(stream).unwrap(), expected, "rank {rank}");
            on.comm.barrier().unwrap();
        };
    let at_root = |values: &[i32]| if rank == root { values.to_vec() } else { Vec::new() };
    let (ranks, sum): (Vec<i32>, _) = ((0..size as i32).collect(), (size * root / 2) as i32);
    let me = [rank as i32];
    try_with(&me, &[sum], &|send, recv| gpu.all_reduce(send, recv, ReduceOp::Sum, stream));
    try_with(&me, &at_root(&[sum]), &|send, recv| gpu.reduce(send, recv, ReduceOp::Sum, root, stream));
    try_with(&ranks, &[(rank * size) as i32], &|send, recv| {
        gpu.reduce_scatter(send, recv, ReduceOp::Sum, stream)
    });
    try_with(&me, &ranks, &|send, recv| gpu.all_gather(send, recv, stream));
    try_with(&ranks, &me.repeat(size), &|send, recv| gpu.all_to_all(send, recv, stream));
    try_with(&me, &at_root(&ranks), &|send, recv| gpu.gather(send, recv, root, stream));
    try_with(&at_root(&ranks), &me, &|send, recv| gpu.scatter(send, recv, root, stream));
    try_with(&own, &joined, &|send, recv| gpu.all_gather_v(send, recv, &counts, stream));
    try_with(&own, &at_root(&joined), &|send, recv| gpu.gather_v(send, recv, &counts, root, stream));
    try_with(&at_root(&joined), &own, &|send, recv| gpu.scatter_v(send, &counts, recv, root, stream));
    try_with(&joined, &own, &|send, recv| gpu.reduce_scatter_v(send, recv, &counts, ReduceOp::Max, stream));
    try_with(&joined, &own.repeat(size), &|send, recv| {
        gpu.all_to_all_v(send, &counts, recv, &vec![rank; size], stream)
    });
    try_with(&[7], &[if root == 0 { 0 } else { 7 }], &|send, recv| {
        match rank {
            0 if root > 0 => gpu.send(send, root, stream)?,
            _ if rank == root && root > 0 => gpu.recv(recv, 0, stream)?,
            _ => {}
        }
        gpu.barrier(stream)?;
        gpu.broadcast(recv, root, stream)?;
        gpu.all_reduce_in_place(recv, ReduceOp::Min, stream)
    });
}
