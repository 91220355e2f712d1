//! Device messages between ranks on a simulated GPU, and the same tests on a real one.

use allfold_coll::{Communicator, with_threads};
use allfold_core::{ErrorKind, Result, error};
use allfold_gpu::{DeviceBuffer, Gpu, Stream};
use allfold_gpu_runtime::{DeviceMessenger, DeviceRequest, Direction};
use allfold_testkit::gpu::Hardware;
use allfold_testkit::{jobs, stdout_of};

struct Rank {
    comm: Communicator,
    stream: Stream,
    messenger: DeviceMessenger,
}

impl Rank {
    fn start(&self, direction: Direction, peer: usize, buffer: &DeviceBuffer<u32>) -> DeviceRequest {
        // SAFETY: each test waits for its requests, or aborts them, before it touches their buffers.
        unsafe {
            self.messenger.start(direction, (&self.comm, peer), buffer.as_ptr() as u64, 4 * buffer.len())
        }
        .unwrap()
    }

    fn wait(&self, request: &DeviceRequest) -> Result<()> {
        while !request.is_complete() {
            self.messenger.check()?;
            std::thread::yield_now();
        }
        Ok(())
    }

    fn buffer(&self, values: impl Iterator<Item = u32>) -> DeviceBuffer<u32> {
        let buffer = DeviceBuffer::from_slice(&values.collect::<Vec<_>>(), &self.stream).unwrap();
        self.stream.synchronize().unwrap();
        buffer
    }
}

/// Runs `test` on three ranks: with peer memory, with staging slots, and each on a node of its own.
fn on_each_route(hardware: Hardware, test: fn(&Rank)) {
    if jobs::role().is_some() {
        let body = |comm| {
            let gpu = Gpu::open(0).unwrap();
            let messenger = DeviceMessenger::new(&comm, gpu.context()).unwrap();
            test(&Rank { comm, stream: Stream::new(&gpu).unwrap(), messenger });
        };
        with_threads(3, body).unwrap();
    } else if let Some(variables) = hardware.variables() {
        let nodes = [("ALLFOLD_TRANSPORT", "ucx"), ("ALLFOLD_NETWORK", "tcp")];
        for route in [&[][..], &[("NCCL_P2P_LEVEL", "LOC")], &nodes] {
            stdout_of(jobs::copy("ranks").envs(variables.clone()).envs(route.iter().copied()));
        }
    }
}

/// The longest message has more chunks than there are slots. Another waits for its receive meanwhile.
fn messages_arrive_whole_and_in_order(rank: &Rank) {
    let (own, lengths) = (rank.comm.rank(), [1, 0, 17 << 20, 300_001]);
    let (next, previous) = ((own + 1) % 3, (own + 2) % 3);
    let values = |sender: usize, len: u32| (0..len).map(move |at| at ^ len ^ sender as u32);
    let sent = lengths.map(|len| rank.buffer(values(own, len)));
    let received = lengths.map(|len| rank.buffer((0..len).map(|_| 0)));
    let early = rank.start(Direction::Send, previous, &sent[2]);
    let sends = sent.each_ref().map(|buffer| rank.start(Direction::Send, next, buffer));
    let receives = received.each_ref().map(|buffer| rank.start(Direction::Receive, previous, buffer));
    for request in sends.iter().chain(&receives) {
        rank.wait(request).unwrap();
    }
    for (buffer, len) in received.iter().zip(lengths) {
        assert!(buffer.to_vec(&rank.stream).unwrap().into_iter().eq(values(previous, len)));
    }
    rank.wait(&rank.start(Direction::Receive, next, &received[2])).unwrap();
    rank.wait(&early).unwrap();
    assert!(received[2].to_vec(&rank.stream).unwrap().into_iter().eq(values(next, lengths[2])));
}

fn each_rank_may_be_late(rank: &Rank) {
    let (own, len) = (rank.comm.rank(), 3 << 20);
    for late in 0..3 {
        let values = |sender: usize| (0..len).map(move |at| at + 7 * (3 * late + sender) as u32);
        let (sent, received) = (rank.buffer(values(own)), rank.buffer((0..len).map(|_| 0)));
        if own == late {
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        let send = rank.start(Direction::Send, (own + 1) % 3, &sent);
        rank.wait(&rank.start(Direction::Receive, (own + 2) % 3, &received)).and(rank.wait(&send)).unwrap();
        assert!(received.to_vec(&rank.stream).unwrap().into_iter().eq(values((own + 2) % 3)));
        // Freeing device memory waits for the whole GPU.
        rank.comm.barrier().unwrap();
    }
}

fn another_length_fails_both_ends(rank: &Rank) {
    let own = rank.comm.rank();
    let buffer = rank.buffer(0..10 + own as u32);
    rank.comm.barrier().unwrap();
    if own < 2 {
        let cause =
            rank.wait(&rank.start([Direction::Send, Direction::Receive][own], 1 - own, &buffer)).unwrap_err();
        assert!(cause.to_string().contains("rank 0 sends 40 bytes where rank 1 receives 44"), "{cause}");
    }
}

fn an_abort_ends_the_waits_of_others(rank: &Rank) {
    let (own, buffer) = (rank.comm.rank(), rank.buffer(0..10));
    let request = rank.start(Direction::Receive, (own + 1) % 3, &buffer);
    let _ = rank.comm.barrier();
    if own == 0 {
        rank.messenger.abort(&error!(Aborted, "a test gave up"));
    }
    assert_eq!(rank.wait(&request).unwrap_err().kind(), ErrorKind::Aborted);
}

macro_rules! cases {
    ($($case:ident)*) => {
        mod simulated { $(#[test] fn $case() { super::on_each_route(super::Hardware::Simulated, super::$case) })* }
        mod real { $(#[test] fn $case() { super::on_each_route(super::Hardware::Real, super::$case) })* }
    };
}

cases!(messages_arrive_whole_and_in_order each_rank_may_be_late another_length_fails_both_ends an_abort_ends_the_waits_of_others);
