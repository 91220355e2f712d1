//! Two workers in one thread, so that the order of their steps is fixed.

use super::*;

/// Too long to go without a handshake.
const LONG: usize = 256 << 10;

fn until(mut done: impl FnMut() -> bool) {
    let pause = |_| std::thread::sleep(std::time::Duration::from_millis(1));
    assert!((0..60_000).map(pause).any(|()| done()), "it has not happened in a minute");
}

/// A pair on the loopback interface that have begun to connect.
fn pair() -> [Ucx; 2] {
    let mut ends =
        [0, 1].map(|rank| Ucx::open(WorkerId(rank), &NetworkKind::UcxTcp(Some("lo".into())), 1).unwrap());
    let addresses: Vec<Vec<u8>> = ends.iter().map(Network::address).collect();
    for (rank, end) in ends.iter_mut().enumerate() {
        end.connect_to(WorkerId(1 - rank as u64), &addresses[1 - rank]).unwrap();
    }
    ends
}

/// Polls both ends at most `turns` times in all, and returns whether their handshake is then complete.
fn settle(ends: &mut [Ucx; 2], turns: usize) -> bool {
    let settled = |ends: &[Ucx; 2]| ends.iter().all(|end| end.opening.is_empty() && end.under_way == 0);
    let mut turns = 0..turns;
    until(|| {
        turns.next().inspect(|turn| _ = ends[turn % 2].progress(&mut |_| {})).is_none() || settled(ends)
    });
    settled(ends)
}

/// Sends from `ends[rank]`, and returns whether the send completed at once.
fn send(ends: &mut [Ucx; 2], rank: usize, len: usize) -> bool {
    static MESSAGE: [u8; LONG] = [0; LONG];
    // SAFETY: the message is static.
    unsafe { ends[rank].send(WorkerId(1 - rank as u64), &MESSAGE[..8], MESSAGE.as_ptr(), len, false) }
        .unwrap()
        .is_none()
}

/// Closes rank 1, which rank 0 must then report.
fn close_one([mut survivor, closer]: [Ucx; 2]) {
    drop(closer);
    let mut lost = false;
    until(|| {
        survivor.progress(&mut |event| lost |= matches!(event, Event::Lost(WorkerId(1))));
        lost
    });
}

#[test]
fn closing_at_any_step_of_connecting_is_a_loss_and_no_abort() {
    if !allfold_testkit::have_ucx() {
        return;
    }
    // The end that closes is idle, or has a send of its own to cancel.
    for senders in 1..=2 {
        let settled = (0..1000).any(|turns| {
            let mut ends = pair();
            let settled = settle(&mut ends, turns);
            for rank in 0..senders {
                _ = send(&mut ends, rank, LONG);
            }
            close_one(ends);
            settled
        });
        assert!(settled);
    }
}

#[test]
fn a_peer_that_leaves_a_full_socket_is_a_loss_and_no_abort() {
    if !allfold_testkit::have_ucx() {
        return;
    }
    // One of these counts fills the socket just so that no send has yet had to wait.
    for count in 0..200 {
        let mut ends = pair();
        settle(&mut ends, usize::MAX);
        let had_room = (0..count).all(|_| send(&mut ends, 0, TCP.eager));
        send(&mut ends, 1, LONG);
        for _ in 0..10 {
            _ = ends[0].progress(&mut |_| {});
        }
        close_one(ends);
        if !had_room {
            break;
        }
    }
}
