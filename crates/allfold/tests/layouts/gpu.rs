//! Collectives on device buffers, and calls in kernels.

use allfold::ReduceOp::Sum;
use allfold::{DeviceBuffer, DeviceCommunicator, DeviceHeap, Gpu, Result, Stream};

use crate::rank::{Rank, block, joined, summed_block};

pub(crate) fn collectives(rank: &Rank) {
    let (me, size, gpu) = (rank.comm.rank(), rank.comm.size(), Gpu::open(0).unwrap());
    let (comm, stream) = (DeviceCommunicator::new(&rank.comm, &gpu).unwrap(), &Stream::new(&gpu).unwrap());
    // Enqueues `call` on copies of `input` and of `output`, and returns what the latter then holds.
    type Call<'a> = &'a dyn Fn(&DeviceBuffer<u64>, &mut DeviceBuffer<u64>) -> Result<()>;
    let run = |input: &[u64], output: &[u64], call: Call<'_>| {
        let [input, mut output] =
            [input, output].map(|values| DeviceBuffer::from_slice(values, stream).unwrap());
        rank.enter();
        call(&input, &mut output).and_then(|()| comm.synchronize(stream)).unwrap();
        output.to_vec(stream).unwrap()
    };
    rank.with_each_delay(|round| {
        rank.synchronising(|| comm.barrier(stream).and_then(|()| comm.synchronize(stream)));
        // Every second round has no elements.
        let (count, root) = (round % 2 * 300, 2 * round % size);
        let (mine, for_each) = (block(round, me, 0, count), joined(size, |to| block(round, me, to, count)));
        let (one, all) = (vec![0; count], vec![0; count * size]);
        let (sum, gathered) =
            (summed_block(round, size, 0, count), joined(size, |from| block(round, from, 0, count)));

        assert!(run(&mine, &one, &|send, recv| comm.all_reduce(send, recv, Sum, stream)) == sum);
        assert!(run(&mine, &all, &|send, recv| comm.all_gather(send, recv, stream)) == gathered);
        let got = run(&for_each, &one, &|send, recv| comm.reduce_scatter(send, recv, Sum, stream));
        assert!(got == summed_block(round, size, me, count));
        let got = run(&for_each, &all, &|send, recv| comm.all_to_all(send, recv, stream));
        assert!(got == joined(size, |from| block(round, from, me, count)));
        let got = run(&[], &mine, &|_, data| comm.broadcast(data, root, stream));
        assert!(got == block(round, root, 0, count));
        let got = run(&for_each, &one, &|send, recv| comm.scatter(send, recv, root, stream));
        assert!(got == block(round, root, me, count));
        let got = run(&mine, &one, &|send, recv| comm.reduce(send, recv, Sum, root, stream));
        assert!(me != root || got == sum);
        let got = run(&mine, &all, &|send, recv| comm.gather(send, recv, root, stream));
        assert!(me != root || got == gathered);
    });
}

/// As in `kernel.cu`.
#[repr(C)]
struct Arguments {
    inbox: *mut u64,
    words: *mut u64,
    results: *mut u64,
    round: u64,
}

pub(crate) fn calls_in_kernels(rank: &Rank) {
    let (me, size, gpu) = (rank.comm.rank() as u64, rank.comm.size(), Gpu::open(0).unwrap());
    let (heap, stream) = (DeviceHeap::new(&rank.comm, &gpu, 1 << 20).unwrap(), &Stream::new(&gpu).unwrap());
    let [kernel] = heap.compile(include_str!("kernel.cu"), ["exchange"]).unwrap();
    let [inbox, words, results] = [size, 4, 4].map(|len| heap.allocate::<u64>(len).unwrap());
    let size = size as u64;
    rank.with_each_delay(|round| {
        let round = round as u64 + 1;
        let arguments =
            Arguments { inbox: inbox.as_ptr(), words: words.as_ptr(), results: results.as_ptr(), round };
        rank.synchronising(|| {
            // SAFETY: the kernel stays within the three buffers, and has ended when this closure returns.
            unsafe { kernel.launch(1, 32, &arguments, stream) }?;
            heap.synchronize(stream)
        });
        let sum: u64 = (0..size).map(|pe| 100 * round + pe).sum();
        let from_previous = 1000 * round + (me + size - 1) % size;
        assert_eq!(results.to_vec(stream).unwrap(), [sum, round * size, from_previous, sum]);
    });
}
