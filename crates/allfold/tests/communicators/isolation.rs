//! Communicators share rings, chunks and connections, but not their troubles.

use allfold::{Buffer, Communicator, ErrorKind, Request};

use crate::{duplicate, in_layouts, process_ids, shared_id, signal, use_once};

/// Starts more sends to every other rank than any channel can buffer.
fn flood(comm: &Communicator, len: usize, count: usize) -> Vec<Request> {
    let peers = (0..comm.size()).filter(|&peer| peer != comm.rank());
    let send = |(peer, number)| comm.non_blocking().send(vec![number as u8; len].into(), peer).unwrap();
    peers.flat_map(|peer| (0..count).map(move |number| (peer, number))).map(send).collect()
}

#[test]
fn unread_messages_hold_up_no_other_communicator() {
    in_layouts(&["2+2"], &[], |world, _| {
        // Together these hold more rings than a rank keeps, all of its chunks, and the credit of many streams.
        let shapes = [(8, 1500), (20_000, 120), (400_000, 6)];
        let mut parts: Vec<_> = shapes.map(|(len, count)| (duplicate(&world), len, count)).into();
        parts.extend((0..150).map(|_| (duplicate(&world), 2000, 2)));
        let sends: Vec<_> = parts.iter().map(|(part, len, count)| flood(part, *len, *count)).collect();

        let other = duplicate(&world);
        let mut data = vec![world.rank() as u32; 1 << 18];
        other.broadcast(&mut data, 0).unwrap();
        assert!(data.iter().all(|&value| value == 3));
        use_once(&world);

        for (part, len, count) in parts.iter().rev() {
            for peer in (0..part.size()).filter(|&peer| peer != part.rank()) {
                for number in 0..*count {
                    let mut message = vec![0u8; *len];
                    part.recv(&mut message, peer).unwrap();
                    assert!(message.iter().all(|&byte| byte == number as u8));
                }
            }
        }
        sends.into_iter().flatten().try_for_each(|send| send.wait().map(drop)).unwrap();
    });
}

#[test]
fn threads_that_take_each_others_rings_get_their_own_data() {
    in_layouts(&["5", "2+1"], &[], |world, _| {
        let parts: Vec<Vec<Communicator>> =
            (0..3).map(|_| (0..40).map(|_| duplicate(&world)).collect()).collect();
        std::thread::scope(|scope| {
            for (thread, parts) in parts.iter().enumerate() {
                scope.spawn(move || {
                    let mut random = fastrand::Rng::with_seed(thread as u64);
                    for _ in 0..500 {
                        let (part, salt) = (&parts[random.usize(..parts.len())], random.u32(..1 << 20));
                        let len = 1 << random.usize(..13);
                        let mut all = vec![0; len * part.size()];
                        part.all_gather(&vec![salt + part.rank() as u32; len], &mut all).unwrap();
                        assert!(
                            all.iter()
                                .enumerate()
                                .all(|(index, &value)| value == salt + (index / len) as u32)
                        );
                    }
                });
            }
        });
    });
}

#[test]
fn an_abort_ends_only_its_own_traffic() {
    in_layouts(&["2+2"], &[], |world, _| {
        let joined = Communicator::join(&shared_id(&world), world.rank(), world.size()).unwrap();
        for doomed in [duplicate(&world), joined] {
            let peer = world.rank() ^ 2;
            let send = world.non_blocking().send(vec![7u8; 20 << 20].into(), peer).unwrap();
            let receive = world.non_blocking().recv(vec![0u8; 20 << 20].into(), peer).unwrap();
            let stuck = flood(&doomed, 4 << 20, 2);
            world.barrier().unwrap();
            if world.rank() == 1 {
                doomed.abort();
            }
            assert_eq!(doomed.barrier().unwrap_err().kind(), ErrorKind::Aborted);
            drop((stuck, doomed));
            assert!(receive.wait().unwrap().as_slice::<u8>().unwrap().iter().all(|&byte| byte == 7));
            send.wait().unwrap();
        }
        use_once(&world);
    });
}

#[test]
fn aborting_and_dropping_need_nothing_from_a_stopped_peer() {
    in_layouts(&["2+1"], &[], |world, _| {
        let (ids, parts) = (process_ids(&world), (0..40).map(|_| duplicate(&world)).collect::<Vec<_>>());
        parts.iter().for_each(use_once);
        let busy = duplicate(&world);
        world.barrier().unwrap();
        if world.rank() == 0 {
            signal(ids[2], libc::SIGSTOP);
            // The last rank of the world is the first of a duplicate.
            let stuck = busy.non_blocking().send(Buffer::from(vec![0u8; 64 << 20]), 0).unwrap();
            busy.abort();
            assert_eq!(stuck.wait().unwrap_err().kind(), ErrorKind::Aborted);
            // If each of these waited for the peer, the others would time out first.
            for (index, part) in parts.into_iter().enumerate() {
                if index % 2 == 0 {
                    part.abort();
                }
            }
            signal(ids[2], libc::SIGCONT);
        }
        use_once(&world);
    });
}
