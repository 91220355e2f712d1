//! What every transport must do, with ranks as threads and as processes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};

use allfold_base::{Settings, TransportChoice};
use allfold_boot::{Group, Job, Patience, UniqueId};
use allfold_fabric::{Access, Arrival, Atomic, Channels, Label, Lane, Lending, Node, Target, Update, Window};
use allfold_testkit::{have_ucx, jobs};

const RANKS: usize = 3;
const LENGTHS: [usize; 9] = [0, 1, 32, 33, 700, 9000, 70_000, 300_000, 5_000_001];

struct Rank<'a> {
    job: &'a Job<'a>,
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
    fn shift(&mut self, lane: Lane, label: Label, data: &[u8], lending: Lending, placed: bool) -> Vec<u8> {
        let (audience, port) =
            (self.channels.audience(&[self.next], lane), self.channels.port(self.previous, lane));
        let (mut got, len) = (vec![0; data.len()], data.len());
        let (mut sent, mut received): (Option<usize>, Option<usize>) = (None, None);
        // SAFETY: both buffers outlive the transfers, and each piece lies within them.
        self.until(|channels| unsafe {
            if sent != Some(len) {
                let at = sent.unwrap_or(0);
                sent = channels
                    .send(&audience, &label, data[at..].as_ptr(), len - at, lending)
                    .map(|more| at + more)
                    .or(sent);
            }
            if received != Some(len) {
                let at = received.unwrap_or(0);
                let target = Target { data: got.as_mut_ptr().add(at), len: len - at };
                match channels.receive(port, &label, placed.then_some(target)).unwrap() {
                    Arrival::Nothing => {}
                    Arrival::Placed(more) => received = Some(at + more),
                    Arrival::Bytes(bytes, more) => {
                        // A reader may take less than it is shown.
                        let more = more.min(40_000);
                        target.data.copy_from(bytes, more);
                        channels.consume(port, more);
                        received = Some(at + more);
                    }
                    Arrival::Foreign(seen) => panic!("{seen:?} is not {label:?}"),
                }
            }
            [sent, received] == [Some(len); 2] && channels.is_repaid(&audience)
        });
        got
    }

    fn streams_arrive_whole_and_in_order(&mut self) {
        for lending in [Lending::Never, Lending::IfFaster, Lending::Gladly] {
            for (len, placed) in LENGTHS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
                let got =
                    self.shift(Lane::Up, Label([len as u64; 3]), &pattern(self.own, len), lending, placed);
                assert!(got == pattern(self.previous, len), "{len} bytes, {lending:?}");
            }
        }
        // Enough for every counter to wrap.
        for number in 0..1500u64 {
            assert_eq!(
                self.shift(Lane::Down, Label([number; 3]), &[self.own as u8], Lending::Never, true),
                [self.previous as u8]
            );
        }
    }

    fn a_full_channel_refuses_more_and_holds_up_no_other_lane(&mut self) {
        let (label, mut count) = (Label([7; 3]), 0);
        let (audience, port) =
            (self.channels.audience(&[self.next], Lane::Pair), self.channels.port(self.previous, Lane::Pair));
        // SAFETY: the byte is copied.
        while unsafe { self.channels.send(&audience, &label, &(count as u8), 1, Lending::Never) }.is_some() {
            count += 1;
            assert!(count < 100_000, "a channel is bounded");
        }
        assert!(
            self.shift(Lane::Up, label, &pattern(0, 300_000), Lending::Never, true) == pattern(0, 300_000)
        );
        self.meet();
        for number in 0..count {
            self.until(|channels| !channels.is_empty(port));
            // SAFETY: there is no target, and a channel shows as many bytes as it says.
            unsafe {
                let wrong = self.channels.receive(port, &Label([8; 3]), None);
                assert!(matches!(wrong, Ok(Arrival::Foreign(seen)) if seen == label));
                let right = self.channels.receive(port, &label, None);
                assert!(matches!(right, Ok(Arrival::Bytes(byte, 1)) if *byte == number as u8));
            }
            self.channels.consume(port, 1);
        }
        assert!(self.channels.is_empty(port));
    }

    /// Returns when what the access reads has come.
    fn access(&mut self, window: &Window, rank: usize, offset: usize, access: Access) {
        // SAFETY: every access here is within the window, and its own memory outlives the wait.
        unsafe {
            if let Some(place) = window.local(rank).map(|start| start.add(offset)) {
                return match access {
                    Access::Put { from, len, .. } => place.copy_from(from, len),
                    Access::Get(Target { data, len }) => place.copy_to(data, len),
                    Access::Atomic { atomic, old } => old.unwrap().cast::<u64>().write(atomic.apply(place)),
                };
            }
            let (mut done, mut answers) = (0, 0);
            self.until(|_| {
                let (rest, whole) = match access {
                    Access::Put { from, len, lend } => {
                        (Access::Put { from: from.add(done), len: len - done, lend }, len)
                    }
                    Access::Get(Target { data, len }) => {
                        (Access::Get(Target { data: data.add(done), len: len - done }), len)
                    }
                    Access::Atomic { .. } => (access, 8),
                };
                let Some((covered, needed)) = window.start(rank, offset + done, rest) else { return false };
                (done, answers) = (done + covered, needed);
                done == whole
            });
            self.until(|channels| {
                channels.net().is_some_and(|net| net.answers(rank) >= answers && net.has_read_sources(rank))
            });
        }
    }

    fn update(&mut self, window: &Window, rank: usize, update: Update, operand: u64) -> u64 {
        let mut old = 0u64;
        let access =
            Access::Atomic { atomic: Atomic::of(update, operand, 0), old: Some((&raw mut old).cast()) };
        self.access(window, rank, 0, access);
        old
    }

    fn windows_keep_order_and_serve_a_rank_that_computes(&mut self) {
        let window = Window::new(self.job, self.channels.net(), 6 << 20).unwrap();
        for (len, lend) in LENGTHS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
            let (data, mut got) = (pattern(len + usize::from(lend), len), vec![0; len]);
            self.access(&window, self.next, 11, Access::Put { from: data.as_ptr(), len, lend });
            self.access(&window, self.next, 11, Access::Get(Target { data: got.as_mut_ptr(), len }));
            assert!(got == data, "{len} bytes");
        }
        self.meet();
        // Rank 0 adds with its own CPU and drives nothing, while the others add through the transport.
        let olds: Vec<u64> = (0..300).map(|_| self.update(&window, 0, Update::Add, 1)).collect();
        assert!(olds.is_sorted_by(|a, b| a < b));
        while self.own == 0
            // SAFETY: the word is aligned, and only used atomically.
            && unsafe { AtomicU64::from_ptr(window.own().cast()) }.load(Acquire) < 300 * RANKS as u64
        {
            std::thread::yield_now();
        }
        self.meet();
        assert_eq!(self.update(&window, 0, Update::Load, 0), 300 * RANKS as u64);
    }
}

fn take_part(id: &UniqueId, own: usize, transport: TransportChoice) {
    let settings = Settings { transport, ..Settings::default() };
    let patience = Patience::new(&settings, None);
    let job = Job::from_id(id, own, RANKS, &settings, &patience).unwrap();
    let channels =
        Channels::connect(&job, job.topology.clone(), Arc::new(Node::join(&job).unwrap())).unwrap();
    assert_eq!(channels.net().is_some(), transport == TransportChoice::Ucx);
    let mut rank =
        Rank { job: &job, channels, own, next: (own + 1) % RANKS, previous: (own + RANKS - 1) % RANKS };
    rank.streams_arrive_whole_and_in_order();
    rank.a_full_channel_refuses_more_and_holds_up_no_other_lane();
    rank.windows_keep_order_and_serve_a_rank_that_computes();
    rank.meet();
    rank.channels.net().inspect(|net| net.leave());
    job.mesh.say_goodbye();
}

fn as_threads(transport: TransportChoice) {
    let id = &UniqueId::new().unwrap();
    std::thread::scope(|scope| {
        (0..RANKS).for_each(|own| _ = scope.spawn(move || take_part(id, own, transport)))
    });
}

fn as_processes(transport: TransportChoice, libraries: Option<std::path::PathBuf>) {
    if let Some(role) = jobs::role() {
        let (own, id) = role.split_once(' ').unwrap();
        let id = UniqueId::from_bytes(&hex::decode(id).unwrap().try_into().unwrap()).unwrap();
        return take_part(&id, own.parse().unwrap(), transport);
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
    as_threads(TransportChoice::Auto);
}

#[test]
fn shared_memory_between_processes() {
    as_processes(TransportChoice::Auto, None);
}

#[test]
fn ucx_between_threads() {
    have_ucx().then(|| as_threads(TransportChoice::Ucx));
}

#[test]
fn ucx_between_processes() {
    have_ucx().then(|| as_processes(TransportChoice::Ucx, None));
}

#[test]
fn a_current_ucx_between_processes() {
    if let Some(libraries) = jobs::current_libraries() {
        as_processes(TransportChoice::Ucx, Some(libraries));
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
        as_threads(TransportChoice::Ucx);
        assert_eq!(handlers().collect::<Vec<_>>(), before);
    } else if let Some(libraries) = jobs::current_libraries().filter(|_| have_ucx()) {
        allfold_testkit::stdout_of(&mut jobs::copy("ranks"));
        allfold_testkit::stdout_of(jobs::copy("ranks").env("LD_LIBRARY_PATH", libraries));
    }
}
