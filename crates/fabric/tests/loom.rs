//! Explores every interleaving and every weak-memory outcome of the shared-memory flags.

use loom::cell::UnsafeCell;
use loom::sync::atomic::{self, AtomicU32, Ordering::Relaxed};
use loom::sync::{Arc, Condvar, Mutex};

#[path = "../src/shm/protocol.rs"]
mod protocol;
use protocol::{Doorbell, Reader, Writer};

/// A doorbell, with a futex that never times out: a lost waking is a deadlock.
#[derive(Default)]
struct Sleeper {
    bell: Doorbell,
    lock: Mutex<()>,
    woken: Condvar,
}

impl Sleeper {
    fn wait_until(&self, mut done: impl FnMut() -> bool) {
        while !done() {
            let token = self.bell.listen();
            if done() {
                return;
            }
            let guard = self.lock.lock().unwrap();
            if self.bell.0.load(Relaxed) == token {
                drop(self.woken.wait(guard).unwrap());
            }
        }
    }

    fn wake(&self) {
        Doorbell::before_ringing();
        if self.bell.is_awaited() {
            let _guard = self.lock.lock().unwrap();
            self.woken.notify_all();
        }
    }
}

#[derive(Default)]
struct Ring {
    cells: [(AtomicU32, UnsafeCell<u32>); 2],
    receipt: AtomicU32,
    writer: Sleeper,
    reader: Sleeper,
}

fn model(body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(body);
}

#[test]
fn cells_are_reused_without_a_race_or_a_lost_waking() {
    model(|| {
        let ring = Arc::new(Ring::default());
        let theirs = ring.clone();
        let reading = loom::thread::spawn(move || {
            let mut reader = Reader::NEW;
            for expected in 1..=3 {
                let (stamp, body) = &theirs.cells[reader.next() as usize % 2];
                theirs.reader.wait_until(|| reader.is_ready(stamp));
                // SAFETY: loom checks this.
                assert_eq!(body.with(|body| unsafe { *body }), expected);
                reader.release(&theirs.receipt);
                theirs.writer.wake();
            }
        });
        let mut writer = Writer::NEW;
        for value in 1..=3 {
            ring.writer.wait_until(|| writer.has_room(2, &ring.receipt));
            let (stamp, body) = &ring.cells[writer.next() as usize % 2];
            // SAFETY: loom checks this.
            body.with_mut(|body| unsafe { *body = value });
            writer.publish(stamp);
            ring.reader.wake();
        }
        reading.join().unwrap();
    });
}

#[test]
fn a_chunk_is_rewritten_only_after_its_release() {
    model(|| {
        let ring = Arc::new(Ring::default());
        let theirs = ring.clone();
        let reading = loom::thread::spawn(move || {
            let mut reader = Reader::NEW;
            theirs.reader.wait_until(|| reader.is_ready(&theirs.cells[0].0));
            // SAFETY: loom checks this.
            assert_eq!(theirs.cells[1].1.with(|chunk| unsafe { *chunk }), 7);
            reader.release(&theirs.receipt);
            theirs.writer.wake();
        });
        let mut writer = Writer::NEW;
        let number = writer.next();
        // SAFETY: loom checks this.
        let write = |value| ring.cells[1].1.with_mut(|chunk| unsafe { *chunk = value });
        write(7);
        writer.publish(&ring.cells[0].0);
        ring.reader.wake();
        ring.writer.wait_until(|| {
            writer.refresh(&ring.receipt);
            writer.is_released(number)
        });
        write(8);
        reading.join().unwrap();
    });
}

#[test]
fn two_ringers_wake_one_sleeper() {
    model(|| {
        let shared = Arc::new((Sleeper::default(), [AtomicU32::new(0), AtomicU32::new(0)]));
        for index in 0..2 {
            let shared = shared.clone();
            loom::thread::spawn(move || {
                shared.1[index].store(1, Relaxed);
                shared.0.wake();
            });
        }
        shared.0.wait_until(|| shared.1.iter().all(|news| news.load(Relaxed) == 1));
    });
}
