//! Two workers in one thread, so that the order of their steps is fixed.

use super::*;

fn until(mut done: impl FnMut() -> bool) {
    let pause = |_| std::thread::sleep(std::time::Duration::from_millis(1));
    assert!((0..60_000).map(pause).any(|()| done()), "it has not happened in a minute");
}

/// A pair on the loopback interface that have greeted each other.
fn pair() -> [Ucx; 2] {
    let mut ends = [0, 1].map(|rank| Ucx::open(rank, Some("lo")).unwrap());
    let addresses: Vec<Vec<u8>> = ends.iter().map(Network::address).collect();
    for (rank, end) in ends.iter_mut().enumerate() {
        end.introduce(addresses.clone(), 1 - rank).unwrap();
        end.expect_tcp();
    }
    until(|| {
        ends.iter_mut().for_each(|end| _ = end.progress(&mut |_| {}));
        ends.iter().all(|end| end.opening.is_empty())
    });
    ends
}

#[test]
fn closing_under_a_peer_s_handshake_is_a_loss_and_no_abort() {
    // Too long to go without a handshake.
    static MESSAGE: [u8; 256 << 10] = [0; 256 << 10];
    if !allfold_testkit::have_ucx() {
        return;
    }
    // The end that closes is idle, or has a send of its own to cancel.
    for senders in 1..=2 {
        let mut ends = pair();
        for (rank, end) in ends.iter_mut().enumerate().take(senders) {
            // SAFETY: the message is static.
            unsafe { end.send(1 - rank, &MESSAGE[..8], MESSAGE.as_ptr(), MESSAGE.len(), false) }.unwrap();
        }
        let ([mut sender, closer], mut lost) = (ends, false);
        drop(closer);
        until(|| {
            sender.progress(&mut |event| lost |= matches!(event, Event::Lost(1)));
            lost
        });
    }
}
