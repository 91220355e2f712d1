//! Start-up, with ranks as threads and strangers on loopback.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use allfold_base::Settings;
use allfold_boot::{Applicant, Card, Group, Job, Patience, UniqueId};

#[test]
fn strangers_are_dropped_and_the_door_closes_once_the_job_has_formed() {
    let (id, settings) = (UniqueId::new().unwrap(), Settings::default());
    let described = format!("{id:?}");
    let port: u16 = described.split("port: ").nth(1).unwrap().split(',').next().unwrap().parse().unwrap();
    let call = || TcpStream::connect(("127.0.0.1", port));
    let silent = call().unwrap();
    for junk in [vec![0; 48], b"GET / HTTP/1.0\r\n\r\n".repeat(3), vec![0xff; 4 << 20]] {
        let (mut stranger, mut heard) = (call().unwrap(), Vec::new());
        let _ = stranger.write_all(&junk);
        let _ = stranger.read_to_end(&mut heard);
        assert!(heard.len() <= 16, "it got more than the greeting");
    }
    // One that says nothing is dropped after a while, with no rank having come.
    assert_eq!(std::io::copy(&mut &silent, &mut std::io::sink()).unwrap(), 16);
    let _slow: Vec<_> = (0..300).map(|_| call().unwrap()).collect();
    std::thread::scope(|scope| {
        for rank in 0..3 {
            let (id, settings) = (&id, &settings);
            scope.spawn(move || {
                let patience = Patience::new(settings, None);
                let job = Job::from_id(id, rank, 3, settings, &patience).unwrap();
                assert_eq!(job.all_gather(vec![rank as u8]).unwrap(), [[0], [1], [2]]);
                job.mesh.say_goodbye();
            });
        }
    });
    let patience = Patience::new(&settings, None);
    let late = Job::from_id(&id, 0, 3, &settings, &patience).map(drop).unwrap_err();
    assert!(late.to_string().contains("no longer listening"), "{late}");
}

/// A launcher's store is asked for each card, so this counts PMIx's messages too.
#[test]
fn look_ups_and_sockets_grow_as_log_p() {
    let settings = &Settings::default();
    for (size, steps) in [(2, 1), (8, 3), (33, 6)] {
        let applicants: Vec<Applicant> =
            (0..size).map(|_| Applicant::new(settings, false).unwrap()).collect();
        let cards: &Vec<Card> = &applicants.iter().map(|applicant| applicant.card().clone()).collect();
        std::thread::scope(|scope| {
            for (rank, applicant) in applicants.into_iter().enumerate() {
                scope.spawn(move || {
                    let (patience, asked) = (Patience::new(settings, None), AtomicUsize::new(0));
                    let card_of = |other: usize| (asked.fetch_add(1, Relaxed), Ok(cards[other].clone())).1;
                    let job = applicant.join(rank, size, card_of, settings, &patience).unwrap();
                    assert_eq!((asked.load(Relaxed), job.mesh.sockets(|_, _| ()).len()), (steps, 2 * steps));
                    job.mesh.say_goodbye();
                });
            }
        });
    }
}
