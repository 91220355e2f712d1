//! What barriers, signals and `quiet` promise about puts. `abi/shmem` tests locks and teams in the same layouts.

use allfold::{Comparison, Heap};

use crate::rank::{Rank, block, joined};

const COUNT: usize = 3000;

pub(crate) fn ordering(rank: &Rank) {
    let (me, size) = (rank.comm.rank(), rank.comm.size());
    let heap = Heap::new(&rank.comm).unwrap();
    let (data, words) = (heap.allocate::<u64>(COUNT * size).unwrap(), heap.allocate::<u64>(3).unwrap());
    let [signal, flag, counter] = [0, 1, 2];
    let (next, previous) = ((me + 1) % size, (me + size - 1) % size);
    let read = |owner, blocks: usize| {
        let mut values = vec![0; blocks * COUNT];
        data.get(owner, 0, &mut values).unwrap();
        values
    };
    rank.with_each_delay(|round| {
        let rounds = round as u64 + 1;

        // A barrier completes every rank's puts and atomics.
        rank.synchronising(|| {
            for to in 0..size {
                data.put(to, me * COUNT, &block(round, me, to, COUNT))?;
                words.add(to, counter, 1)?;
            }
            heap.barrier()
        });
        assert!(read(me, size) == joined(size, |from| block(round, from, me, COUNT)));
        assert_eq!(words.load(me, counter).unwrap(), rounds * size as u64);
        rank.synchronising(|| heap.barrier());

        // A signal follows its data.
        rank.enter();
        data.put_signal(next, 0, &block(round, me, 100, COUNT), &words, signal).unwrap();
        words.wait_until(signal, Comparison::Equal, rounds).unwrap();
        assert!(read(me, 1) == block(round, previous, 100, COUNT));
        rank.synchronising(|| heap.barrier());

        // After `quiet`, a third rank that is told of a put finds it at its target.
        rank.enter();
        data.put(next, 0, &block(round, me, 101, COUNT)).unwrap();
        heap.quiet().unwrap();
        words.store(previous, flag, rounds).unwrap();
        words.wait_until(flag, Comparison::Equal, rounds).unwrap();
        assert!(read((next + 1) % size, 1) == block(round, next, 101, COUNT));
        rank.synchronising(|| heap.barrier());
    });
}
