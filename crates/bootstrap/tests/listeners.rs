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
    let ip = described.split('[').nth(1).unwrap().split([',', ']']).next().unwrap();
    let call = || TcpStream::connect((ip, port));
    let silent = call().unwrap();
    for junk in [vec![0; 80], b"GET / HTTP/1.0\r\n\r\n".repeat(5), vec![0xff; 4 << 20]] {
        let (mut outsider, mut received) = (call().unwrap(), Vec::new());
        let _ = outsider.write_all(&junk);
        let _ = outsider.read_to_end(&mut received);
        assert!(received.len() <= 32, "it got more than the greeting");
    }
    // One that says nothing is dropped after a while, with no rank having come.
    assert_eq!(std::io::copy(&mut &silent, &mut std::io::sink()).unwrap(), 32);
    let _slow: Vec<_> = (0..300).map(|_| call().unwrap()).collect();
    std::thread::scope(|scope| {
        for rank in 0..3 {
            let (id, settings) = (&id, &settings);
            scope.spawn(move || {
                let deadline = Deadline::new(settings, None);
                let job =
                    Bootstrap::from_ids(std::slice::from_ref(id), rank, 3, settings, &deadline).unwrap();
                assert_eq!(job.all_gather(vec![rank as u8]).unwrap(), [[0], [1], [2]]);
            });
        }
    });
    let deadline = Deadline::new(&settings, None);
    let late = Bootstrap::from_ids(&[id], 0, 3, &settings, &deadline).map(drop).unwrap_err();
    assert!(late.to_string().contains("no longer listening"), "{late}");
}

/// Each address is one query to the launcher's store, so this counts PMIx's messages too.
#[test]
fn look_ups_grow_as_log_p() {
    let settings = &Settings::default();
    for (size, steps) in [(2, 1), (8, 3), (33, 6)] {
        let endpoints: Vec<LocalEndpoint> =
            (0..size).map(|_| LocalEndpoint::new(settings, false).unwrap()).collect();
        let addresses: &Vec<BootstrapAddress> =
            &endpoints.iter().map(|endpoint| endpoint.address().clone()).collect();
        std::thread::scope(|scope| {
            for (rank, endpoint) in endpoints.into_iter().enumerate() {
                scope.spawn(move || {
                    let (deadline, asked) = (Deadline::new(settings, None), AtomicUsize::new(0));
                    let address_of =
                        |other: usize| (asked.fetch_add(1, Relaxed), Ok(addresses[other].clone())).1;
                    endpoint.join(rank, size, address_of, settings, &deadline).unwrap();
                    assert_eq!(asked.load(Relaxed), steps);
                });
            }
        });
    }
}

#[test]
fn every_id_of_a_list_serves_its_share_and_then_closes() {
    let settings = &Settings::default();
    for (size, count) in [(7, 3), (16, 4), (2, 5)] {
        let ids: &Vec<UniqueId> = &(0..count).map(|_| UniqueId::new().unwrap()).collect();
        std::thread::scope(|scope| {
            for rank in 0..size {
                scope.spawn(move || {
                    let deadline = Deadline::new(settings, None);
                    let job = Bootstrap::from_ids(ids, rank, size, settings, &deadline).unwrap();
                    assert!(job.all_gather(vec![rank as u8]).unwrap().concat().into_iter().eq(0..size as u8));
                });
            }
        });
        // A root closes only when all of its block have come, and an unused one would form this job.
        for id in ids {
            let deadline = Deadline::new(settings, None);
            Bootstrap::from_ids(std::slice::from_ref(id), 0, 1, settings, &deadline).map(drop).unwrap_err();
        }
    }
}
