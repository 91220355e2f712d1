//! Ranks are lost, and the survivors agree on which.

use std::time::Duration;

use allfold::{Communicator, Error, ErrorKind};

use crate::{duplicate, in_layouts, process_ids, signal, use_once};

const LAYOUTS: &[&str] = &["5", "2+2+2", "3+2+2 cyclic"];
const VICTIMS: [usize; 2] = [1, 4];

/// Kills the victims together, once every rank has come here.
fn lose_the_victims(world: &Communicator) {
    let ids = process_ids(world);
    if world.rank() != VICTIMS[0] {
        world.send(&[0u8], VICTIMS[0]).unwrap();
    } else {
        for rank in (0..world.size()).filter(|&rank| rank != VICTIMS[0]) {
            world.recv(&mut [0u8], rank).unwrap();
        }
        signal(ids[VICTIMS[1]], libc::SIGKILL);
        signal(ids[VICTIMS[0]], libc::SIGKILL);
    }
    if VICTIMS.contains(&world.rank()) {
        std::thread::sleep(Duration::from_secs(100));
    }
}

#[track_caller]
fn named_victim(error: &Error) -> usize {
    let rank = error.rank().filter(|rank| error.kind() == ErrorKind::PeerLost && VICTIMS.contains(rank));
    let rank = rank.unwrap_or_else(|| panic!("{error:?} names no victim"));
    assert!(error.to_string().contains(&format!("rank {rank}")), "{error}");
    rank
}

#[test]
fn two_deaths_fail_just_the_communicators_that_had_them() {
    in_layouts(LAYOUTS, &VICTIMS, |world, _| {
        let mut random = fastrand::Rng::with_seed(5);
        let mut parts = Vec::new();
        for _ in 0..60 {
            let colours: Vec<u32> = (0..world.size()).map(|_| random.u32(..3)).collect();
            let members: Vec<usize> =
                (0..world.size()).filter(|&rank| colours[rank] == colours[world.rank()]).collect();
            parts.push((world.split(Some(colours[world.rank()]), 0).unwrap().unwrap(), members));
        }
        lose_the_victims(&world);
        for (part, members) in &parts {
            if !members.iter().any(|rank| VICTIMS.contains(rank)) {
                use_once(part);
                continue;
            }
            let error = part.barrier().unwrap_err();
            assert!(
                error.kind() == ErrorKind::PeerLost && VICTIMS.contains(&members[error.rank().unwrap()]),
                "{error}"
            );
            assert_eq!(part.barrier().unwrap_err(), error);
        }
        use_once(&world.shrink(&VICTIMS).unwrap());
    });
}

#[test]
fn survivors_that_add_each_named_rank_and_retry_end_up_together() {
    in_layouts(LAYOUTS, &VICTIMS, |world, _| {
        lose_the_victims(&world);
        let mut lost = vec![named_victim(&world.barrier().unwrap_err())];
        let mut attempts = 0;
        let survivors = loop {
            attempts += 1;
            match world.shrink(&lost) {
                Ok(survivors) => break survivors,
                Err(error) => lost.push(named_victim(&error)),
            }
        };
        assert_eq!((survivors.size(), attempts), (world.size() - 2, 2));
        use_once(&survivors);
    });
}

#[test]
fn a_short_list_fails_on_every_survivor_with_the_rank_that_it_lacks() {
    in_layouts(LAYOUTS, &VICTIMS, |world, _| {
        lose_the_victims(&world);
        world.barrier().unwrap_err();
        // One survivor is late, one has the whole list, and the others have either half.
        let lists: [&[usize]; 3] = [&VICTIMS, &VICTIMS[..1], &VICTIMS[1..]];
        let list = lists[if world.rank() == 0 { 0 } else { 1 + world.rank() % 2 }];
        if world.rank() == 2 {
            std::thread::sleep(Duration::from_secs(1));
        }
        let named = named_victim(&world.shrink(list).unwrap_err());
        assert!(list.len() == 2 || !list.contains(&named));
        use_once(&world.shrink(&VICTIMS).unwrap());
    });
}

#[test]
fn lists_that_differ_in_a_live_rank_fail_on_all_and_blame_none() {
    in_layouts(LAYOUTS, &[], |world, _| {
        // The outcome must not depend on which rank reports the failure first.
        for _ in 0..5 {
            let error = world.shrink(if world.rank() == 0 { &[3] } else { &[] }).unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::Mismatch, None), "{error}");
            assert!(error.to_string().contains("rank 0 excludes rank 3"), "{error}");
            use_once(&world.shrink(&[]).unwrap());
        }
        use_once(&world);
    });
}

#[test]
fn a_rank_that_has_dropped_the_communicator_is_named_although_its_process_lives() {
    in_layouts(LAYOUTS, &[], |world, _| {
        let part = world.split(Some(0), 0).unwrap().filter(|part| part.rank() != 3);
        if let Some(part) = part {
            let error = part.shrink(&[]).unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(3)), "{error}");
            use_once(&part.shrink(&[3]).unwrap());
        }
        use_once(&world);
    });
}

#[test]
fn a_sound_communicator_can_be_shrunk_in_several_ways() {
    in_layouts(&["2+2"], &[], |world, _| {
        for excluded in [3, 0, 0, 2] {
            if world.rank() != excluded {
                use_once(&world.shrink(&[excluded]).unwrap());
            }
        }
        use_once(&world);
    });
}

#[test]
fn a_death_at_any_moment_of_a_shrink_leaves_the_survivors_together() {
    in_layouts(&["2+2+2"; 12], &[4], |world, _| {
        // The victim waits until no rank is in any call but a shrink.
        if world.rank() != 4 {
            world.send(&[0u8], 4).unwrap();
        } else {
            [0, 1, 2, 3, 5].into_iter().for_each(|rank| world.recv(&mut [0u8], rank).unwrap());
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_micros(fastrand::u64(..100_000)));
                signal(std::process::id(), libc::SIGKILL);
            });
        }
        // The survivors shrink again and again, each with what it knows so far.
        let (mut comm, mut lost) = (world, Vec::new());
        while comm.size() == 6 {
            match comm.shrink(&lost) {
                Ok(shrunk) => (comm, lost) = (shrunk, Vec::new()),
                Err(error) => {
                    assert_eq!(named_victim(&error), 4, "{error}");
                    lost = vec![4];
                }
            }
        }
        use_once(&comm);
    });
}

#[test]
fn a_survivor_that_exits_instead_of_shrinking_is_named() {
    in_layouts(&["2+2+2"; 3], &VICTIMS, |world, _| {
        lose_the_victims(&world);
        world.barrier().unwrap_err();
        if world.rank() == 5 {
            return;
        }
        let error = world.shrink(&VICTIMS).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(5)), "{error}");
        use_once(&world.shrink(&[1, 4, 5]).unwrap());
    });
}

#[test]
fn a_revoked_communicator_ends_its_calls_and_can_be_split() {
    in_layouts(&["2+2"], &[], |world, _| {
        let part = duplicate(&world);
        let waiting = part.non_blocking().recv(vec![0u8].into(), part.rank() ^ 1).unwrap();
        world.barrier().unwrap();
        part.revoke();
        let error = waiting.wait().unwrap_err();
        assert!(error.kind() == ErrorKind::Aborted && error.to_string().contains("revoked"), "{error}");
        let half = part.split(Some(part.rank() as u32 % 2), 0).unwrap().unwrap();
        assert_eq!(half.size(), 2);
        use_once(&half);
        use_once(&world);
    });
}

#[test]
fn a_live_rank_that_was_excluded_takes_part_in_later_shrinks() {
    in_layouts(&["5", "2+2"], &[], |world, _| {
        for excluded in [&[3][..], &[0], &[], &[1], &[1], &[2], &[]] {
            world.barrier().unwrap();
            if world.rank() == 2 {
                // This is longer than a survivor waits when it has seen a differing list.
                std::thread::sleep(Duration::from_millis(600));
            }
            if !excluded.contains(&world.rank()) {
                use_once(&world.shrink(excluded).unwrap());
            }
        }
    });
}
