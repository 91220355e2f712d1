//! Explores every interleaving and every weak-memory outcome of the shared-memory flags.

use loom::cell::UnsafeCell;
use loom::sync::atomic::{self, AtomicU32, Ordering::Relaxed};
use loom::sync::{Arc, Condvar, Mutex};

#[path = "../src/shm/spsc.rs"]
#[allow(dead_code, reason = "the models use only the concurrent parts")]
mod spsc;
use spsc::{Consumer, Producer, WakeFlag};

/// A wake flag with a futex that never times out, so a lost wake-up is a deadlock.
#[derive(Default)]
struct Sleeper {
    bell: WakeFlag,
    lock: Mutex<()>,
    woken: Condvar,
}

impl Sleeper {
    fn wait_until(&self, mut done: impl FnMut() -> bool) {
        while !done() {
            let token = self.bell.prepare_to_sleep();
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
        WakeFlag::fence_before_wake();
        if self.bell.has_sleeper() {
            let _guard = self.lock.lock().unwrap();
            self.woken.notify_all();
        }
    }
}

#[derive(Default)]
struct Ring {
    cells: [(AtomicU32, UnsafeCell<u32>); 2],
    consumer_index: AtomicU32,
    producer: Sleeper,
    consumer: Sleeper,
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
            let mut consumer = Consumer::starting_at(Producer::NEW.next());
            for expected in 1..=3 {
                let (sequence, body) = &theirs.cells[consumer.next() as usize % 2];
                theirs.consumer.wait_until(|| consumer.is_ready(sequence));
                // SAFETY: loom checks this.
                assert_eq!(body.with(|body| unsafe { *body }), expected);
                consumer.release(&theirs.consumer_index);
                theirs.producer.wake();
            }
        });
        let mut producer = Producer::NEW;
        for value in 1..=3 {
            ring.producer.wait_until(|| producer.has_room(2, &ring.consumer_index));
            let (sequence, body) = &ring.cells[producer.next() as usize % 2];
            // SAFETY: loom checks this.
            body.with_mut(|body| unsafe { *body = value });
            producer.publish(sequence);
            ring.consumer.wake();
        }
        reading.join().unwrap();
    });
}

#[test]
fn a_multicast_cell_is_reused_only_after_every_reader() {
    model(|| {
        let ring =
            Arc::new(((AtomicU32::new(0), UnsafeCell::new(0)), [AtomicU32::new(0), AtomicU32::new(0)]));
        let ((sequence, body), consumer_indices) = &*ring;
        let mut producer = Producer::NEW;
        // SAFETY: loom checks this.
        let write = |value: u32| body.with_mut(|body| unsafe { *body = value });
        write(1);
        producer.publish(sequence);
        for reader in 0..2 {
            let ring = ring.clone();
            loom::thread::spawn(move || {
                let ((sequence, body), consumer_indices) = &*ring;
                let mut consumer = Consumer::starting_at(Producer::NEW.next());
                assert!(consumer.is_ready(sequence));
                // SAFETY: loom checks this.
                assert_eq!(body.with(|body| unsafe { *body }), 1);
                consumer.release(&consumer_indices[reader]);
            });
        }
        while !producer.has_room_for_all(1, consumer_indices.iter()) {
            loom::thread::yield_now();
        }
        write(2);
    });
}

#[test]
fn a_chunk_is_rewritten_only_after_its_release() {
    model(|| {
        let ring = Arc::new(Ring::default());
        let theirs = ring.clone();
        let reading = loom::thread::spawn(move || {
            let mut consumer = Consumer::starting_at(Producer::NEW.next());
            theirs.consumer.wait_until(|| consumer.is_ready(&theirs.cells[0].0));
            // SAFETY: loom checks this.
            assert_eq!(theirs.cells[1].1.with(|chunk| unsafe { *chunk }), 7);
            consumer.release(&theirs.consumer_index);
            theirs.producer.wake();
        });
        let mut producer = Producer::NEW;
        let number = producer.next();
        // SAFETY: loom checks this.
        let write = |value| ring.cells[1].1.with_mut(|chunk| unsafe { *chunk = value });
        write(7);
        producer.publish(&ring.cells[0].0);
        ring.consumer.wake();
        ring.producer.wait_until(|| {
            producer.refresh(&ring.consumer_index);
            producer.is_released(number)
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
