//! Start-up on loopback, with ranks as threads, and with connections from outside the job.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use allfold_bootstrap::{Bootstrap, BootstrapAddress, Deadline, LocalEndpoint, OobCollective, UniqueId};
use allfold_core::Settings;

#[test]
fn outsiders_are_dropped_and_the_listener_closes_once_the_job_has_formed() {
    let (id, settings) = (UniqueId::new().unwrap(), Settings::default());
    let described = format!("{id:?}");
    let port: u16 = described.split("port: ").nth(1).unwrap().split(',').next().unwrap().parse().unwrap();
    let call = || TcpStream::connect(("127.0.0.1", port));
    let silent = call().unwrap();
    for junk in [vec![0; 48], b"GET / HTTP/1.0\r\n\r\n".repeat(3), vec![0xff; 4 << 20]] {
        let (mut outsider, mut received) = (call().unwrap(), Vec::new());
        let _ = outsider.write_all(&junk);
        let _ = outsider.read_to_end(&mut received);
        assert!(received.len() <= 16, "it got more than the greeting");
    }
    // One that says nothing is dropped after a while, with no rank having come.
    assert_eq!(std::io::copy(&mut &silent, &mut std::io::sink()).unwrap(), 16);
    let _slow: Vec<_> = (0..300).map(|_| call().unwrap()).collect();
    std::thread::scope(|scope| {
        for rank in 0..3 {
            let (id, settings) = (&id, &settings);
            scope.spawn(move || {
                let deadline = Deadline::new(settings, None);
                let job = Bootstrap::from_id(id, rank, 3, settings, &deadline).unwrap();
                assert_eq!(job.all_gather(vec![rank as u8]).unwrap(), [[0], [1], [2]]);
                job.overlay.say_goodbye();
            });
        }
    });
    let deadline = Deadline::new(&settings, None);
    let late = Bootstrap::from_id(&id, 0, 3, &settings, &deadline).map(drop).unwrap_err();
    assert!(late.to_string().contains("no longer listening"), "{late}");
}

/// Each address is one query to the launcher's store, so this counts PMIx's messages too.
#[test]
fn look_ups_and_sockets_grow_as_log_p() {
    let settings = &Settings::default();
    for (size, steps) in [(2, 1), (8, 3), (33, 6)] {
        let applicants: Vec<LocalEndpoint> =
            (0..size).map(|_| LocalEndpoint::new(settings, false).unwrap()).collect();
        let addresses: &Vec<BootstrapAddress> =
            &applicants.iter().map(|endpoint| endpoint.address().clone()).collect();
        std::thread::scope(|scope| {
            for (rank, endpoint) in applicants.into_iter().enumerate() {
                scope.spawn(move || {
                    let (deadline, asked) = (Deadline::new(settings, None), AtomicUsize::new(0));
                    let address_of =
                        |other: usize| (asked.fetch_add(1, Relaxed), Ok(addresses[other].clone())).1;
                    let job = endpoint.join(rank, size, address_of, settings, &deadline).unwrap();
                    assert_eq!(
                        (asked.load(Relaxed), job.overlay.sockets(|_, _| ()).len()),
                        (steps, 2 * steps)
                    );
                    job.overlay.say_goodbye();
                });
            }
        });
    }
}
