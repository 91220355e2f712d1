//! What every transport must do, with ranks as threads and as processes.

use std::sync::Weak;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};

use allfold_bootstrap::{Bootstrap, Deadline, OobCollective, UniqueId, all_gather_result};
use allfold_core::{NetworkChoice, Settings, TransportChoice};
use allfold_testkit::{have_ucx, jobs};
use allfold_transport::{
    AmoOp, Atomic, Channels, JobNetwork, MatchTag, Net, NetReservation, Received, RecvBuffer, RingHolder,
    RmaOp, ShmContext, ShmSegment, Slot, SlotId, VirtualChannel, Window, ZeroCopy,
};

const RANKS: usize = 3;
const LENGTHS: [usize; 9] = [0, 1, 32, 33, 700, 9000, 70_000, 300_000, 5_000_001];

struct Rank<'a> {
    job: &'a Bootstrap<'a>,
    channels: Channels,
    own: usize,
    next: usize,
    previous: usize,
}

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + seed) as u8).collect()
}

impl Rank<'_> {
    /// Drives the transport until `done`.
    fn until(&mut self, mut done: impl FnMut(&mut Channels) -> bool) {
        let start = std::time::Instant::now();
        while !done(&mut self.channels) {
            assert!(start.elapsed().as_secs() < 120, "rank {} hangs", self.own);
            self.channels.notify();
            self.channels.net().inspect(|net| _ = net.poll());
            std::thread::yield_now();
        }
    }

    fn meet(&self) {
        self.job.all_gather(Vec::new()).unwrap();
    }

    /// Sends `data` to the next rank while it receives as much from the previous.
    fn shift(
        &mut self,
        vchannel: VirtualChannel,
        tag: MatchTag,
        data: &[u8],
        zero_copy: ZeroCopy,
        placed: bool,
    ) -> Vec<u8> {
        let (destinations, endpoint) = (
            self.channels.destinations(&[self.next], vchannel),
            self.channels.endpoint(self.previous, vchannel),
        );
        let (mut got, len) = (vec![0; data.len()], data.len());
        let (mut sent, mut received): (Option<usize>, Option<usize>) = (None, None);
        // SAFETY: both buffers outlive the transfers, and each piece lies within them.
        self.until(|channels| unsafe {
            if sent != Some(len) {
                let at = sent.unwrap_or(0);
                sent = channels
                    .send(&destinations, &tag, data[at..].as_ptr(), len - at, zero_copy)
                    .map(|more| at + more)
                    .or(sent);
            }
            if received != Some(len) {
                let at = received.unwrap_or(0);
                let target = RecvBuffer { data: got.as_mut_ptr().add(at), len: len - at };
                match channels.receive(endpoint, &tag, placed.then_some(target)).unwrap() {
                    Received::Nothing => {}
                    Received::Placed(more) => received = Some(at + more),
                    Received::Bytes(bytes, more) => {
                        // A reader may take less than it is shown.
                        let more = more.min(40_000);
                        target.data.copy_from(bytes, more);
                        channels.consume(endpoint, more);
                        received = Some(at + more);
                    }
                    Received::TagMismatch(seen) => panic!("{seen:?} is not {tag:?}"),
                }
            }
            [sent, received] == [Some(len); 2] && channels.send_complete(&destinations)
        });
        got
    }

    fn streams_arrive_whole_and_in_order(&mut self) {
        for zero_copy in [ZeroCopy::Never, ZeroCopy::Auto, ZeroCopy::Prefer] {
            for (len, placed) in LENGTHS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
                let got = self.shift(
                    VirtualChannel::Inputs,
                    MatchTag([len as u64; 3]),
                    &pattern(self.own, len),
                    zero_copy,
                    placed,
                );
                assert!(got == pattern(self.previous, len), "{len} bytes, {zero_copy:?}");
            }
        }
        // Enough for every counter to wrap.
        for number in 0..1500u64 {
            assert_eq!(
                self.shift(
                    VirtualChannel::Results,
                    MatchTag([number; 3]),
                    &[self.own as u8],
                    ZeroCopy::Never,
                    true
                ),
                [self.previous as u8]
            );
        }
    }

    fn a_full_channel_refuses_more_and_holds_up_no_other(&mut self) {
        let (tag, mut count) = (MatchTag([7; 3]), 0);
        let (destinations, endpoint) = (
            self.channels.destinations(&[self.next], VirtualChannel::P2p),
            self.channels.endpoint(self.previous, VirtualChannel::P2p),
        );
        // SAFETY: the byte is copied.
        while unsafe { self.channels.send(&destinations, &tag, &(count as u8), 1, ZeroCopy::Never) }.is_some()
        {
            count += 1;
            assert!(count < 100_000, "a channel is bounded");
        }
        assert!(
            self.shift(VirtualChannel::Inputs, tag, &pattern(0, 300_000), ZeroCopy::Never, true)
                == pattern(0, 300_000)
        );
        self.meet();
        for number in 0..count {
            self.until(|channels| !channels.is_empty(endpoint));
            // SAFETY: there is no target, and a channel shows as many bytes as it says.
            unsafe {
                let wrong = self.channels.receive(endpoint, &MatchTag([8; 3]), None);
                assert!(matches!(wrong, Ok(Received::TagMismatch(seen)) if seen == tag));
                let right = self.channels.receive(endpoint, &tag, None);
                assert!(matches!(right, Ok(Received::Bytes(byte, 1)) if *byte == number as u8));
            }
            self.channels.consume(endpoint, 1);
        }
        assert!(self.channels.is_empty(endpoint));
    }

    /// Returns when the data that the operation reads has arrived.
    fn access(&mut self, window: &Window, rank: usize, offset: usize, access: RmaOp) {
        // SAFETY: every access here is within the window, and its own memory outlives the wait.
        unsafe {
            if let Some(place) = window.local(rank).map(|start| start.add(offset)) {
                return match access {
                    RmaOp::Put { from, len, .. } => place.copy_from(from, len),
                    RmaOp::Get(RecvBuffer { data, len }) => place.copy_to(data, len),
                    RmaOp::Atomic { atomic, old } => old.unwrap().cast::<u64>().write(atomic.apply(place)),
                };
            }
            let (mut done, mut reads_completed) = (0, 0);
            self.until(|_| {
                let (rest, whole) = match access {
                    RmaOp::Put { from, len, zero_copy } => {
                        (RmaOp::Put { from: from.add(done), len: len - done, zero_copy }, len)
                    }
                    RmaOp::Get(RecvBuffer { data, len }) => {
                        (RmaOp::Get(RecvBuffer { data: data.add(done), len: len - done }), len)
                    }
                    RmaOp::Atomic { .. } => (access, 8),
                };
                let Some((covered, needed)) = window.start(rank, offset + done, rest) else {
                    return false;
                };
                (done, reads_completed) = (done + covered, needed);
                done == whole
            });
            self.until(|channels| {
                channels.net().is_some_and(|net| {
                    net.reads_completed(rank) >= reads_completed && net.has_read_sources(rank)
                })
            });
        }
    }

    fn update(&mut self, window: &Window, rank: usize, update: AmoOp, operand: u64) -> u64 {
        let mut old = 0u64;
        let access =
            RmaOp::Atomic { atomic: Atomic::of(update, operand, 0), old: Some((&raw mut old).cast()) };
        self.access(window, rank, 0, access);
        old
    }

    fn windows_keep_order_and_serve_a_rank_that_computes(&mut self) {
        let window = Window::new(self.job, self.channels.net(), 6 << 20).unwrap();
        for (len, zero_copy) in LENGTHS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
            let (data, mut got) = (pattern(len + usize::from(zero_copy), len), vec![0; len]);
            self.access(&window, self.next, 11, RmaOp::Put { from: data.as_ptr(), len, zero_copy });
            self.access(&window, self.next, 11, RmaOp::Get(RecvBuffer { data: got.as_mut_ptr(), len }));
            assert!(got == data, "{len} bytes");
        }
        self.meet();
        // Rank 0 adds with its own CPU and drives nothing, while the others add through the transport.
        let olds: Vec<u64> = (0..300).map(|_| self.update(&window, 0, AmoOp::Add, 1)).collect();
        assert!(olds.is_sorted_by(|a, b| a < b));
        while self.own == 0
            // SAFETY: the word is aligned, and only used atomically.
            && unsafe { AtomicU64::from_ptr(window.own().cast()) }.load(Acquire) < 300 * RANKS as u64
        {
            std::thread::yield_now();
        }
        self.meet();
        assert_eq!(self.update(&window, 0, AmoOp::Load, 0), 300 * RANKS as u64);
    }
}

struct KeepsItsRings;

impl RingHolder for KeepsItsRings {
    fn return_idle_rings(&self) -> bool {
        true
    }
}

fn take_part(id: &UniqueId, own: usize, network: Option<NetworkChoice>) {
    let transport = if network.is_some() { TransportChoice::Ucx } else { TransportChoice::Auto };
    let settings = Settings { transport, network: network.unwrap_or_default(), ..Settings::default() };
    let deadline = Deadline::new(&settings, None);
    let job = Bootstrap::from_ids(std::slice::from_ref(id), own, RANKS, &settings, &deadline).unwrap();
    let (topology, (segment, members)) = (&job.topology, ShmSegment::attach(&job).unwrap());
    let network = (transport == TransportChoice::Ucx)
        .then(|| JobNetwork::connect(&job, &job.processes, &job.address_book, &settings).unwrap());
    let slot = Slot::reserve(&segment, job.id.wrapping_add(topology.node_of(own) as u64)).unwrap();
    let reservation = network.as_ref().map(|network| NetReservation::new(network, job.id));
    let indices = all_gather_result(&job, Ok(slot.index())).unwrap();
    let slots = topology
        .local_ranks()
        .iter()
        .zip(members)
        .map(|(&rank, member)| SlotId { member, index: indices[rank] });
    let shm = ShmContext::open(slot, slots.collect(), topology).unwrap();
    let net = reservation.map(|reservation| {
        Net::open(reservation, (0..RANKS).collect(), topology.clone(), shm.clone(), false)
    });
    let channels = Channels::new(topology.clone(), shm, net, Weak::<KeepsItsRings>::new());
    let mut rank =
        Rank { job: &job, channels, own, next: (own + 1) % RANKS, previous: (own + RANKS - 1) % RANKS };
    rank.streams_arrive_whole_and_in_order();
    rank.a_full_channel_refuses_more_and_holds_up_no_other();
    rank.windows_keep_order_and_serve_a_rank_that_computes();
    rank.meet();
    rank.channels.net().inspect(|net| net.leave());
}

fn as_threads(network: Option<NetworkChoice>) {
    let id = &UniqueId::new().unwrap();
    std::thread::scope(|scope| {
        (0..RANKS).for_each(|own| _ = scope.spawn(move || take_part(id, own, network)))
    });
}

fn as_processes(network: Option<NetworkChoice>, libraries: Option<std::path::PathBuf>) {
    if let Some(role) = jobs::role() {
        let (own, id) = role.split_once(' ').unwrap();
        let id = UniqueId::from_bytes(&hex::decode(id).unwrap().try_into().unwrap()).unwrap();
        return take_part(&id, own.parse().unwrap(), network);
    }
    let id = hex::encode(UniqueId::new().unwrap().to_bytes());
    let start = |own| {
        jobs::copy(&format!("{own} {id}"))
            .envs(libraries.iter().map(|path| ("LD_LIBRARY_PATH", path)))
            .spawn()
    };
    let ranks: Vec<_> = (0..RANKS).map(|own| start(own).unwrap()).collect();
    assert_eq!(
        ranks.into_iter().map(|mut rank| rank.wait().unwrap().code()).collect::<Vec<_>>(),
        [Some(0); RANKS]
    );
}

#[test]
fn shared_memory_between_threads() {
    as_threads(None);
}

#[test]
fn shared_memory_between_processes() {
    as_processes(None, None);
}

#[test]
fn tcp_between_threads() {
    as_threads(Some(NetworkChoice::Tcp));
}

#[test]
fn tcp_between_processes() {
    as_processes(Some(NetworkChoice::Tcp), None);
}

#[test]
fn ucx_between_threads() {
    have_ucx().then(|| as_threads(Some(NetworkChoice::Ucx)));
}

#[test]
fn ucx_between_processes() {
    have_ucx().then(|| as_processes(Some(NetworkChoice::Ucx), None));
}

/// Long messages go by rendezvous here.
#[test]
fn ucx_on_soft_roce() {
    if jobs::role().is_some() {
        as_threads(Some(NetworkChoice::Ucx));
    } else if let Some(mut machine) = jobs::soft_roce(std::env::current_exe().unwrap()) {
        machine.args(["env", "ALLFOLD_TEST_ROLE=guest", "UCX_TLS=ib"]);
        assert!(allfold_testkit::stdout_of(&mut jobs::again(machine, "guest")).contains("1 passed"));
    }
}

#[test]
fn a_current_ucx_between_processes() {
    if let Some(libraries) = jobs::current_libraries() {
        as_processes(Some(NetworkChoice::Ucx), Some(libraries));
    }
}

#[test]
fn ucx_leaves_signal_handlers_alone() {
    let handlers = || {
        // SAFETY: each action is plain data that the call fills.
        (1..32).map(|signal| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        })
    };
    if jobs::role().is_some() {
        let before: Vec<usize> = handlers().collect();
        as_threads(Some(NetworkChoice::Ucx));
        assert_eq!(handlers().collect::<Vec<_>>(), before);
    } else if let Some(libraries) = jobs::current_libraries().filter(|_| have_ucx()) {
        allfold_testkit::stdout_of(&mut jobs::copy("ranks"));
        allfold_testkit::stdout_of(jobs::copy("ranks").env("LD_LIBRARY_PATH", libraries));
    }
}
