//! Long lives, and scarce resources. Each test has a process to itself.

use std::fs::File;
use std::time::{Duration, Instant};

use allfold::{Communicator, ErrorKind, Heap, UniqueId, with_threads};
use allfold_testkit::jobs::{self, on_each_transport};
use allfold_testkit::{have_ucx, stdout_of};

use crate::workload::{Random, collective, messages};

fn count(folder: &str) -> usize {
    std::fs::read_dir(folder).unwrap().count()
}

#[test]
fn creating_and_destroying_leaks_nothing() {
    on_each_transport(&[], |over_network| {
        let cycle = |number: usize| {
            let used = with_threads(2, |comm| match number % 10 {
                0 => Heap::new(&comm)?.allocate::<u8>(100).and(comm.barrier()),
                1 => comm.split(Some(0), 0)?.unwrap().barrier(),
                _ => comm.barrier(),
            });
            assert_eq!(used, Ok(vec![Ok(()); 2]));
        };
        let held = || {
            // Threads that have finished take a moment to go.
            std::thread::sleep(Duration::from_millis(300));
            let shared = std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
            // SAFETY: it only reads the allocator's counters.
            (
                [count("/proc/self/fd"), count("/proc/self/task"), shared],
                unsafe { libc::mallinfo2() }.uordblks,
            )
        };
        let cycles = if over_network { 500 } else { 10_000 };
        (0..100).for_each(cycle);
        let before = held();
        (0..cycles).for_each(cycle);
        let after = held();
        println!("{cycles} cycles: {before:?} became {after:?}");
        assert!(after.0 == before.0 && after.1 < before.1 + (128 << 10), "{before:?} became {after:?}");
    });
}

/// Every counter starts 1024 before its wrap. `ALLFOLD_TEST_SOAK` gives seconds to go on for.
#[test]
fn random_calls_on_overlapping_communicators_stay_right() {
    let seconds = std::env::var("ALLFOLD_TEST_SOAK").map_or(0, |text| text.parse().unwrap());
    on_each_transport(&[], |_| {
        let start = Instant::now();
        let calls = with_threads(4, |world| {
            let rank = world.rank() as u32;
            let parts = [Some(rank / 2), Some(rank % 2), (rank > 0).then_some(0), Some(0)];
            let parts = parts.map(|colour| world.split(colour, -i64::from(rank)).unwrap());
            let (mut random, mut calls, mut goes_on) = (Random(1), 0, [1]);
            while goes_on == [1] {
                for _ in 0..1000 {
                    let (which, mut call) =
                        (random.count_below(parts.len()), Random(random.count_below(usize::MAX) as u64));
                    let act = if call.count_below(5) == 0 { messages } else { collective };
                    parts[which].iter().for_each(|part| act(part, &mut call).unwrap());
                }
                calls += 1000;
                goes_on = [u8::from(calls < 6000 || start.elapsed().as_secs() < seconds)];
                world.broadcast(&mut goes_on, 0).unwrap();
            }
            calls
        });
        println!("{} calls in {:?}", calls.unwrap()[0], start.elapsed());
    });
}

fn limit(resource: libc::__rlimit_resource_t, value: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the limit is plain data.
    unsafe {
        libc::getrlimit(resource, &mut limit);
        libc::setrlimit(resource, &libc::rlimit { rlim_cur: value, ..limit });
    }
}

fn hoard_descriptors(spare: usize) -> Vec<File> {
    limit(libc::RLIMIT_NOFILE, 128);
    let mut hoard: Vec<File> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    hoard.truncate(hoard.len() - spare);
    hoard
}

fn leave_address_space(bytes: u64) {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    limit(libc::RLIMIT_AS, pages.split(' ').next().unwrap().parse::<u64>().unwrap() * 4096 + bytes);
}

#[test]
fn every_rank_learns_that_one_has_no_descriptor_for_a_heap() {
    let Some(role) = jobs::role() else {
        let id = hex::encode(UniqueId::new().unwrap().to_bytes());
        let rank =
            |rank| jobs::copy(&format!("{rank} {id}")).stdout(std::process::Stdio::null()).spawn().unwrap();
        assert_eq!([0, 1, 2].map(rank).map(|mut rank| rank.wait().unwrap().code()), [Some(0); 3]);
        return;
    };
    let (rank, id) = role.split_once(' ').unwrap();
    let id = UniqueId::from_bytes(&hex::decode(id).unwrap().try_into().unwrap()).unwrap();
    // The helper thread may still close a duplicate connection after start-up. That one is above the limit.
    let _hoard: Vec<File> = (0..128).map(|_| File::open("/dev/null").unwrap()).collect();
    let world = Communicator::join(&id, rank.parse().unwrap(), 3).unwrap();
    if world.rank() == 1 {
        limit(libc::RLIMIT_NOFILE, 128);
    }
    let error = Heap::new(&world).unwrap_err();
    let names_the_rank = error.rank() == Some(1) && error.to_string().contains("rank 1");
    assert!(
        error.kind() == ErrorKind::System && error.to_string().contains("open files") && names_the_rank,
        "{error:?}"
    );
}

/// Runs `body` on `size` ranks, each a process and a node of its own.
fn on_nodes(size: usize, body: impl FnOnce(Communicator)) {
    if let Some(role) = jobs::role() {
        let (rank, id) = role.split_once(' ').unwrap();
        let id = UniqueId::from_bytes(&hex::decode(id).unwrap().try_into().unwrap()).unwrap();
        body(Communicator::join(&id, rank.parse().unwrap(), size).unwrap());
    } else if have_ucx() {
        let id = hex::encode(UniqueId::new().unwrap().to_bytes());
        std::thread::scope(|scope| {
            for rank in 0..size {
                let mut copy = jobs::copy(&format!("{rank} {id}"));
                copy.envs([
                    ("ALLFOLD_TRANSPORT", "ucx"),
                    ("ALLFOLD_TIMEOUT", "60"),
                    ("SHMEM_SYMMETRIC_SIZE", "1G"),
                ]);
                scope.spawn(move || stdout_of(&mut copy));
            }
        });
    }
}

#[test]
fn a_heap_that_one_node_could_not_map_does_not_confuse_the_next() {
    on_nodes(2, |world| {
        (world.rank() == 1).then(|| leave_address_space(256 << 20));
        assert_eq!(Heap::new(&world).unwrap_err().kind(), ErrorKind::OutOfMemory);
        limit(libc::RLIMIT_AS, libc::RLIM_INFINITY);
        let heap = Heap::new(&world).unwrap();
        let word = heap.allocate::<u32>(1).unwrap();
        word.store(1 - world.rank(), 0, 7).and(heap.barrier()).unwrap();
        assert_eq!(word.load(world.rank(), 0), Ok(7));
    });
}

/// Ranks 1 and 3 have yet to connect when `sender` does so, and rank 1 has no descriptor for it.
fn connect_with_no_descriptor(sender: usize) {
    on_nodes(4, |world| {
        let (rank, word) = (world.rank(), &mut [0u8]);
        // Rank 2 is in touch with both, and tells rank 3 when rank 1 has run out.
        let hop = |from, to| match rank {
            _ if rank == from => world.send(&[0u8], to),
            _ if rank == to => world.recv(&mut [0u8], from),
            _ => Ok(()),
        };
        let met = [(3, 2), (2, 1), (0, 1)].into_iter().try_for_each(|(from, to)| hop(from, to));
        let _hoard = (rank == 1).then(|| hoard_descriptors(0));
        let ready = met.and_then(|()| hop(1, 2)).and_then(|()| hop(2, 3));
        let outcome = ready.and_then(|()| match rank {
            _ if rank == sender => world.send(word, 4 - sender).and_then(|()| world.recv(word, 4 - sender)),
            _ => world.recv(word, 2 - rank / 2 * 2),
        });
        let error = outcome.unwrap_err();
        assert!(error.rank() == Some(1) && error.to_string().contains("open files"), "{error:?}");
    });
}

#[test]
fn a_rank_with_no_descriptor_to_make_a_connection_is_named() {
    connect_with_no_descriptor(1);
}

#[test]
fn a_rank_with_no_descriptor_to_take_a_connection_is_named() {
    connect_with_no_descriptor(3);
}
