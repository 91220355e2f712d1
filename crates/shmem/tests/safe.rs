//! The safe interface, with ranks as threads.

use allfold_coll::with_threads;
use allfold_core::ErrorKind;
use allfold_shmem::{Comparison, Heap};

#[test]
fn data_signals_and_atomics_reach_their_rank() {
    with_threads(3, |world| {
        let (heap, rank, next) = (Heap::new(&world).unwrap(), world.rank(), (world.rank() + 1) % 3);
        let (data, words) = (heap.allocate::<f32>(100).unwrap(), heap.allocate::<u64>(3).unwrap());
        data.put_signal(next, 98, &[rank as f32, 0.5], &words, 0).unwrap();
        assert_eq!(words.wait_until(0, Comparison::Greater, 0), Ok(1));
        let mut got = [9.0; 3];
        data.get(rank, 97, &mut got).unwrap();
        assert_eq!(got, [0.0, ((rank + 2) % 3) as f32, 0.5]);
        (0..1000).for_each(|_| words.add(0, 1, 2).unwrap());
        words.store(next, 2, 6).unwrap();
        let olds = [words.fetch_or(next, 2, 1), words.compare_swap(next, 2, 6, 0), words.swap(next, 2, 0)];
        heap.barrier().unwrap();
        assert_eq!((olds, words.load(0, 1)), ([Ok(6), Ok(7), Ok(7)], Ok(6000)));
    })
    .unwrap();
}

#[test]
fn a_buffer_is_reused_only_when_every_rank_has_dropped_it() {
    with_threads(2, |world| {
        let heap = Heap::new(&world).unwrap();
        let first = heap.allocate::<u32>(10).unwrap();
        let place = first.as_ptr();
        first.put(world.rank(), 0, &[7]).unwrap();
        let kept = Some(first).filter(|_| world.rank() == 1);
        let second = heap.allocate::<u32>(10).unwrap();
        assert_ne!(second.as_ptr(), place);
        drop(kept);
        let third = heap.allocate::<u32>(10).unwrap();
        assert_eq!((third.as_ptr(), third.load(0, 0)), (place, Ok(0)));
    })
    .unwrap();
}

#[test]
fn bad_arguments_are_named_and_leave_the_heap_usable() {
    with_threads(2, |world| {
        let heap = Heap::new(&world).unwrap();
        assert_eq!(heap.allocate::<u64>(1 << 50).unwrap_err().kind(), ErrorKind::OutOfMemory);
        let uneven = heap.allocate::<u8>(1 + 4000 * world.rank()).unwrap_err();
        assert_eq!(uneven.to_string(), "PEs disagree on the size: PE 0 has 1, PE 1 has 4001");
        let words = heap.allocate::<i32>(4).unwrap();
        assert_eq!(
            words.put(0, 3, &[1, 2]).unwrap_err().to_string(),
            "a buffer of 4 has no 2 elements from 3 on"
        );
        assert_eq!(words.load(2, 0).unwrap_err().to_string(), "there is no PE 2 among 2");
        words.store(1 - world.rank(), 3, -5).unwrap();
        assert_eq!(words.wait_until(3, Comparison::Less, 0), Ok(-5));
    })
    .unwrap();
}

#[test]
fn a_rank_that_polls_a_word_learns_of_a_failure() {
    let allocated = std::sync::Barrier::new(2);
    with_threads(2, |world| {
        let heap = Heap::new(&world).unwrap();
        let lock = heap.allocate::<u32>(1).unwrap();
        allocated.wait();
        (world.rank() == 1).then(|| world.abort());
        allocated.wait();
        let errors = [lock.compare_swap(1, 0, 1, 2).map(drop), lock.get(1, 0, &mut [0]), heap.quiet()];
        assert_eq!(errors.map(|outcome| outcome.unwrap_err().kind()), [ErrorKind::Aborted; 3]);
    })
    .unwrap();
}
