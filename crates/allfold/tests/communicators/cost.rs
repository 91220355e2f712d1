//! What a communicator takes, and what happens when there is no more.

use std::time::Duration;

use allfold::{Communicator, ErrorKind, ReduceOp};

use crate::{duplicate, in_layouts, shared_id, use_once};

#[derive(Clone, Copy, Debug)]
struct Held {
    descriptors: usize,
    threads: usize,
    /// Of the heap, and this process's share of the shared memory.
    bytes: usize,
}

fn held(world: &Communicator) -> Held {
    world.barrier().unwrap();
    // Threads that have finished take a moment to go, and duplicate connections to be closed.
    std::thread::sleep(Duration::from_secs(1));
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = rollup.lines().find(|line| line.starts_with("Pss_Shmem:")).unwrap();
    let shared: usize = line.split_whitespace().nth(1).unwrap().parse().unwrap();
    // SAFETY: it only reads the allocator's counters.
    let heap = unsafe { libc::mallinfo2() };
    let bytes = heap.uordblks + heap.hblkhd + (shared << 10);
    let held = Held { descriptors: count("/proc/self/fd"), threads: count("/proc/self/task"), bytes };
    world.barrier().unwrap();
    held
}

fn limit(resource: libc::__rlimit_resource_t, value: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the limit is plain data.
    unsafe {
        libc::getrlimit(resource, &mut limit);
        assert_eq!(libc::setrlimit(resource, &libc::rlimit { rlim_cur: value, ..limit }), 0);
    }
}

/// Traffic between all pairs, with messages that fill rings, take chunks and need scratch memory.
fn exercise(comm: &Communicator, len: usize) {
    let mut data = vec![1u32; len * comm.size()];
    comm.all_to_all_in_place(&mut data).unwrap();
    comm.all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
    assert!(data.iter().all(|&sum| sum == comm.size() as u32));
}

fn assert_idle_ones_are_cheap(world: &Communicator, count: usize, make: impl Fn() -> Communicator) {
    limit(libc::RLIMIT_NOFILE, 1024);
    exercise(world, 1 << 16);
    exercise(&make(), 1);
    let before = held(world);
    let all: Vec<Communicator> = (0..count).map(|_| make()).collect();
    for (index, comm) in all.iter().enumerate() {
        exercise(comm, if index % 10 == 0 { 1 << 14 } else { 100 });
    }
    let after = held(world);
    let each = after.bytes.saturating_sub(before.bytes) / count;
    eprintln!("{count} communicators: {before:?} became {after:?}, {each} bytes each");
    assert_eq!((after.descriptors, after.threads), (before.descriptors, before.threads));
    assert!(each < 64 << 10);
}

#[test]
fn two_thousand_splits_take_no_descriptor_or_thread_and_little_memory() {
    in_layouts(&["4+4"], &[], |world, _| assert_idle_ones_are_cheap(&world, 2000, || duplicate(&world)));
}

#[test]
fn so_do_communicators_from_separate_ids() {
    in_layouts(&["4+4"], &[], |world, _| {
        let join = || Communicator::join(&shared_id(&world), world.rank(), world.size()).unwrap();
        assert_idle_ones_are_cheap(&world, 300, join);
    });
}

#[test]
fn making_and_freeing_leaks_nothing() {
    in_layouts(&["5", "2+1"], &[], |world, layout| {
        let cycle = |number: usize| {
            let part = duplicate(&world);
            use_once(&part);
            // Messages that nobody reads must be freed too.
            if number.is_multiple_of(7) && part.rank() == 0 {
                for peer in 1..part.size() {
                    part.send(&[0u8; 3000], peer).unwrap();
                }
            }
        };
        (0..3000).for_each(cycle);
        let before = held(&world);
        let cycles = if layout.node_count() == 1 { 100_000 } else { 20_000 };
        (0..cycles).for_each(cycle);
        let after = held(&world);
        eprintln!("{cycles} cycles: {before:?} became {after:?}");
        assert_eq!((after.descriptors, after.threads), (before.descriptors, before.threads));
        // The rings that are kept for reuse are touched bit by bit.
        assert!(after.bytes < before.bytes + 2 * cycles + (64 << 10));
    });
}

#[test]
fn when_one_rank_runs_out_of_address_space_all_get_its_error_and_can_go_on() {
    in_layouts(&["5", "2+2"], &[], |world, _| {
        let mut all = Vec::with_capacity(100_000);
        exercise(&world, 1);
        // The allocator must not be the first to run out.
        all.extend((0..200).map(|_| duplicate(&world)));
        if world.rank() == 1 {
            let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
            limit(
                libc::RLIMIT_AS,
                pages.split(' ').next().unwrap().parse::<u64>().unwrap() * 4096 + (3 << 20),
            );
        }
        let error = loop {
            match world.split(Some(0), 0) {
                Ok(part) => all.extend(part),
                Err(error) => break error,
            }
        };
        assert_eq!((error.kind(), error.rank()), (ErrorKind::OutOfMemory, Some(1)), "{error}");
        assert_eq!(world.split(Some(0), 0).unwrap_err(), error);
        use_once(&world);
        all.truncate(10);
        world.barrier().unwrap();
        use_once(&duplicate(&world));
    });
}

#[test]
fn a_rank_with_no_descriptor_left_can_still_split() {
    in_layouts(&["5"], &[], |world, _| {
        limit(libc::RLIMIT_NOFILE, 0);
        for _ in 0..100 {
            use_once(&duplicate(&world));
        }
        limit(libc::RLIMIT_NOFILE, 1024);
    });
}
