//! What every transport must do, with ranks as threads and as processes.

mod rma;

use std::ffi::OsString;
use std::sync::Weak;

use allfold_bootstrap::{Bootstrap, Deadline, OobCollective, UniqueId, all_gather_result};
use allfold_core::{NetworkChoice, Settings, TransportChoice};
use allfold_testkit::{have_libfabric, have_ucx, jobs, networks};
use allfold_transport::{
    Channels, JobNetwork, MatchTag, Net, NetReservation, Received, RecvBuffer, RingHolder, ShmContext,
    ShmSegment, Slot, SlotId, VirtualChannel, ZeroCopy,
};

const RANKS: usize = 3;
/// Set in the emulated machine, where the ranks are processes and their network is an RDMA adapter.
const HAS_ADAPTER: &str = "ALLFOLD_TEST_HAS_ADAPTER";

fn has_adapter() -> bool {
    std::env::var_os(HAS_ADAPTER).is_some()
}

/// Each length, with each value of a flag. The emulated machine is slow, so it gets only just two rendezvous.
fn lengths() -> impl Iterator<Item = (usize, bool)> {
    let longest = if has_adapter() { 1_100_001 } else { 5_000_001 };
    [0, 1, 32, 33, 700, 9000, 70_000, 300_000, longest]
        .into_iter()
        .flat_map(|len| [(len, false), (len, true)])
}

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
                    .send(&destinations, &tag, data[at..].as_ptr(), len - at, zero_copy, None)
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

    /// Every rank sends several laps of its ring while it reads the others'.
    fn multicasts_reach_the_whole_node(&mut self) {
        let (data, tag) = (pattern(self.own, 100_001), MatchTag([7; 3]));
        let senders = [self.next, self.previous];
        let destinations = self.channels.destinations(&senders, VirtualChannel::Multicast);
        let (mut sent, mut got) = (0, [Vec::<u8>::new(), Vec::new()]);
        // SAFETY: each piece lies within `data`, or within what a channel has returned.
        self.until(|channels| unsafe {
            if sent < data.len() {
                let rest = &data[sent..];
                sent += channels
                    .send(&destinations, &tag, rest.as_ptr(), rest.len(), ZeroCopy::Auto, None)
                    .unwrap_or(0);
            }
            for (sender, got) in senders.into_iter().zip(&mut got) {
                let endpoint = channels.endpoint(sender, VirtualChannel::Multicast);
                if let Received::Bytes(bytes, len) = channels.receive(endpoint, &tag, None).unwrap() {
                    let other = channels.receive(endpoint, &MatchTag([8; 3]), None).unwrap();
                    assert!(matches!(other, Received::TagMismatch(seen) if seen == tag));
                    got.extend(std::slice::from_raw_parts(bytes, len.min(1500)));
                    channels.consume(endpoint, len.min(1500));
                }
            }
            sent == data.len() && got.iter().all(|got| got.len() == data.len())
        });
        assert!(got == senders.map(|sender| pattern(sender, data.len())));
    }

    fn streams_arrive_whole_and_in_order(&mut self) {
        for zero_copy in [ZeroCopy::Never, ZeroCopy::Auto, ZeroCopy::Prefer] {
            for (len, placed) in lengths() {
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

    /// Polls for other communicators must not make a message miss the buffer that is posted for it.
    fn the_network_fills_a_posted_buffer_without_another_receive(&mut self) {
        let (tag, data, mut got) = (MatchTag([9; 3]), pattern(self.own, 300_000), vec![0u8; 300_000]);
        let destinations = self.channels.destinations(&[self.next], VirtualChannel::Results);
        let (endpoint, last) = (
            self.channels.endpoint(self.previous, VirtualChannel::Results),
            pattern(self.previous, 300_000)[299_999],
        );
        let (start, mut sent, mut received) = (got.as_mut_ptr(), 0, 0);
        let rest = |at: usize| Some(RecvBuffer { data: start.wrapping_add(at), len: 300_000 - at });
        // SAFETY: both buffers outlive their messages. The last byte is only polled.
        unsafe {
            assert!(matches!(self.channels.receive(endpoint, &tag, rest(0)), Ok(Received::Nothing)));
            self.meet();
            self.until(|channels| {
                if sent < data.len() {
                    let left = &data[sent..];
                    sent += channels
                        .send(&destinations, &tag, left.as_ptr(), left.len(), ZeroCopy::Auto, None)
                        .unwrap_or(0);
                }
                sent == data.len()
                    && channels.send_complete(&destinations)
                    && start.add(299_999).read_volatile() == last
            });
            self.until(|channels| {
                match channels.receive(endpoint, &tag, rest(received)).unwrap() {
                    Received::Placed(len) => received += len,
                    other => assert!(matches!(other, Received::Nothing), "{other:?}"),
                }
                received == data.len()
            });
        }
        assert!(got == pattern(self.previous, 300_000));
    }

    fn a_full_channel_refuses_more_and_holds_up_no_other(&mut self) {
        let (tag, mut count) = (MatchTag([7; 3]), 0);
        let (destinations, endpoint) = (
            self.channels.destinations(&[self.next], VirtualChannel::P2p),
            self.channels.endpoint(self.previous, VirtualChannel::P2p),
        );
        // SAFETY: the byte is copied.
        while unsafe { self.channels.send(&destinations, &tag, &(count as u8), 1, ZeroCopy::Never, None) }
            .is_some()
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
    if has_adapter() {
        assert!(net.as_ref().is_some_and(|net| net.is_rdma() && net.description().contains("rxe0")));
    }
    let channels = Channels::new(topology.clone(), shm, net, Weak::<KeepsItsRings>::new());
    let mut rank =
        Rank { job: &job, channels, own, next: (own + 1) % RANKS, previous: (own + RANKS - 1) % RANKS };
    rank.streams_arrive_whole_and_in_order();
    // The other networks may reorder messages, which are then buffered.
    if settings.network == NetworkChoice::Tcp {
        rank.the_network_fills_a_posted_buffer_without_another_receive();
    }
    rank.a_full_channel_refuses_more_and_holds_up_no_other();
    if topology.node_count() == 1 {
        rank.multicasts_reach_the_whole_node();
    }
    rank.one_sided_access();
    rank.meet();
    rank.channels.net().inspect(|net| net.leave());
}

fn as_threads(network: Option<NetworkChoice>) {
    let id = &UniqueId::new().unwrap();
    std::thread::scope(|scope| {
        (0..RANKS).for_each(|own| _ = scope.spawn(move || take_part(id, own, network)))
    });
}

fn as_processes(network: Option<NetworkChoice>, variables: &[(&str, OsString)]) {
    if let Some((own, id)) = jobs::role().unwrap_or_default().split_once(' ') {
        let id = UniqueId::from_bytes(&hex::decode(id).unwrap().try_into().unwrap()).unwrap();
        return take_part(&id, own.parse().unwrap(), network);
    }
    let id = hex::encode(UniqueId::new().unwrap().to_bytes());
    let start = |own| jobs::copy(&format!("{own} {id}")).envs(variables.iter().cloned()).spawn();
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
    as_processes(None, &[]);
}

#[test]
fn tcp_between_threads() {
    as_threads(Some(NetworkChoice::Tcp));
}

#[test]
fn tcp_between_processes() {
    as_processes(Some(NetworkChoice::Tcp), &[]);
}

#[test]
fn ucx_between_threads() {
    have_ucx().then(|| as_threads(Some(NetworkChoice::Ucx)));
}

#[test]
fn ucx_between_processes() {
    have_ucx().then(|| as_processes(Some(NetworkChoice::Ucx), &[]));
}

/// Long messages go by rendezvous here, and puts and gets are the adapter's.
fn on_soft_roce(network: NetworkChoice) {
    if jobs::role().is_some() {
        as_processes(Some(network), &[(HAS_ADAPTER, "1".into())]);
    } else if let Some(mut machine) = jobs::soft_roce(std::env::current_exe().unwrap()) {
        machine.args(["env", "ALLFOLD_TEST_ROLE=guest"]);
        assert!(allfold_testkit::stdout_of(&mut jobs::again(machine, "guest")).contains("1 passed"));
    }
}

#[test]
fn ucx_on_soft_roce() {
    on_soft_roce(NetworkChoice::Ucx);
}

#[test]
fn libfabric_on_soft_roce() {
    on_soft_roce(NetworkChoice::Ofi);
}

#[test]
fn libfabric_between_threads() {
    have_libfabric().then(|| as_threads(Some(NetworkChoice::Ofi)));
}

#[test]
fn a_current_libfabric_between_processes() {
    if let Some(libraries) = jobs::current_libraries() {
        as_processes(Some(NetworkChoice::Ofi), &[("LD_LIBRARY_PATH", libraries.into())]);
    }
}

fn on_the_mock(more: &[(&'static str, &str)]) {
    if let Some(mut variables) = networks::mock() {
        variables.extend(more.iter().map(|&(name, value)| (name, value.into())));
        as_processes(Some(NetworkChoice::Ofi), &variables);
    }
}

#[test]
fn a_mock_of_cxi() {
    on_the_mock(&[]);
}

#[test]
fn a_mock_of_efa() {
    on_the_mock(&[("MOCK_PROVIDER", "efa")]);
}

#[test]
fn a_mock_that_cannot_register_windows() {
    on_the_mock(&[("MOCK_FAILS", "register")]);
}

#[test]
fn a_current_ucx_between_processes() {
    if let Some(libraries) = jobs::current_libraries() {
        as_processes(Some(NetworkChoice::Ucx), &[("LD_LIBRARY_PATH", libraries.into())]);
    }
}

#[test]
fn the_libraries_leave_signal_handlers_alone() {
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
        as_threads(Some(NetworkChoice::Ofi));
        assert_eq!(handlers().collect::<Vec<_>>(), before);
    } else if let Some(libraries) = jobs::current_libraries().filter(|_| have_ucx() && have_libfabric()) {
        allfold_testkit::stdout_of(&mut jobs::copy("ranks"));
        allfold_testkit::stdout_of(jobs::copy("ranks").env("LD_LIBRARY_PATH", libraries));
    }
}
