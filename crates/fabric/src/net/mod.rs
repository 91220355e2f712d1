//! The transport between nodes, and who drives it.
//!
//! A thread that waits drives the network itself. The helper thread stands by meanwhile, and takes
//! over once nobody has for a while, so that peers are served while this rank computes or sleeps.

mod access;
mod network;
mod peer;
mod post;
mod ucx;
mod wire;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use allfold_base::{Context, Result, error};
use allfold_boot::{Group, Topology, Watch, agree, watch};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use crate::{Access, Arrival, Label, Mapping, Node, Standing, Target};
pub use network::check_descriptors;
use network::{Limits, Network};
use post::Post;
pub use ucx::{rdma_ports, ucx_offers};
use wire::{ACCESSES, Header, Kind};

/// Over TCP an offer saves little, and some releases of UCX abort if its peer dies meanwhile.
const TCP: Limits = Limits { eager: 128 << 10, shortest_offer: usize::MAX };
const RDMA: Limits = Limits { eager: 8 << 10, shortest_offer: 32 << 10 };

/// How long the helper stands by before it looks whether a caller still drives. Each look disturbs
/// that caller, so it is rare unless peers may be waiting on a window.
const STANDBY: Duration = Duration::from_millis(8);
const STANDBY_WITH_WINDOWS: Duration = Duration::from_millis(1);
/// A broken connection is a departure if no failure has been reported this long afterwards.
const GRACE: Duration = Duration::from_millis(500);
/// The longest that a leaving rank waits for word that its last messages have arrived.
const FAREWELL: Duration = Duration::from_secs(10);

struct State {
    /// On the network's descriptor and on the timer. Before `post`, so that they are dropped first.
    watches: Vec<Watch>,
    post: Post,
    /// Whether a caller has driven the network since the helper last looked.
    driven: bool,
    standing_by: bool,
}

/// One rank's access to the ranks of other nodes. Any thread may use it.
pub struct Net {
    state: Mutex<State>,
    timer: OwnedFd,
    node: Arc<Node>,
    transports: Vec<String>,
    rdma: bool,
}

impl Net {
    /// Every rank of `group` calls this.
    pub(crate) fn connect(group: &dyn Group, topology: Arc<Topology>, node: Arc<Node>) -> Result<Arc<Self>> {
        let (rank, size) = (topology.rank(), topology.size());
        // UCX starts a thread of its own.
        let network = allfold_host::without_signals(|| ucx::Ucx::open(rank, topology.interface()));
        let addresses = agree(group, network.as_ref().map(Network::address).map_err(Clone::clone))?;
        let mut network = Box::new(network?);
        let sample = (rank..size).chain(0..rank).find(|&other| topology.local_index(other).is_none());
        let transports = network.introduce(addresses, sample.unwrap_or(rank));
        let finding = |names: &Vec<String>| (sample, names.iter().any(|name| !name.starts_with("tcp")));
        let findings = agree(group, transports.as_ref().map(finding).map_err(Clone::clone))?;
        let rdma = findings.iter().all(|&(_, is_rdma)| is_rdma);
        if !rdma {
            network.expect_tcp();
        }
        let mut post = Post::new(network, if rdma { RDMA } else { TCP }, node.clone(), topology);
        // Sampling has begun a connection. Its ends owe each other a farewell, or one could close under it.
        let samplers = (0..size).filter(|&other| findings[other].0 == Some(rank));
        samplers.chain(sample).for_each(|other| _ = post.peer(other));
        let net = Self::new(post, node, transports?, rdma);
        agree(group, net.as_ref().map(drop).map_err(Clone::clone)).and(net)
    }

    fn new(post: Post, node: Arc<Node>, transports: Vec<String>, rdma: bool) -> Result<Arc<Self>> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags).context("create a timer")?;
        let state = Mutex::new(State { watches: Vec::new(), post, driven: false, standing_by: false });
        let net = Arc::new(Self { state, timer, node, transports, rdma });
        let (for_news, for_timer) = (Arc::downgrade(&net), Arc::downgrade(&net));
        let mut state = net.state();
        let descriptor = state.post.network.as_ref().expect("it has just been opened").descriptor();
        let watches = vec![
            watch(descriptor, move || for_news.upgrade().inspect(|net| net.tend()).is_some_and(|_| false))?,
            watch(&net.timer, move || {
                let ticked = |net: &Arc<Self>| _ = rustix::io::read(&net.timer, &mut [0; 8]);
                for_timer.upgrade().inspect(ticked).inspect(|net| net.tend()).is_some()
            })?,
        ];
        state.watches = watches;
        net.stand_by(&mut state);
        drop(state);
        Ok(net)
    }

    /// UCX's names for what carries the data, such as `tcp/eth0`.
    pub fn transports(&self) -> &[String] {
        &self.transports
    }

    /// Whether every rank has more than TCP.
    pub fn is_rdma(&self) -> bool {
        self.rdma
    }

    /// Whether [`register`](Self::register) is worth trying.
    pub fn may_reach_gpus(&self) -> bool {
        let post = &self.state().post;
        if !self.rdma || !post.network.as_ref().is_some_and(|network| network.knows_cuda()) {
            return false;
        }
        let could_hang = post.topology.shares_machine() && ucx::may_map_gpus();
        if could_hang {
            allfold_base::info!("messages between nodes go through host memory: UCX_TLS allows cuda_ipc");
        }
        !could_hang
    }

    /// Lets messages of `piece` bytes pass between `range`, which is CUDA's device memory, and ranks of
    /// other nodes, such as `rank`. Fails, with the reason, unless the adapter can move them by itself.
    ///
    /// # Safety
    /// It is called at most once, and the range stays allocated until [`close`](Self::close). A message
    /// from it is lent. One into it has a [`Target`], and comes from such a range of its sender's.
    pub unsafe fn register(&self, range: Range<usize>, piece: usize, rank: usize) -> Result<()> {
        self.with(|post| {
            let network = post.network.as_mut().ok_or_else(|| error!(Aborted, "the network is closed"))?;
            // SAFETY: the caller's contract.
            unsafe { network.register(range.clone(), piece, rank) }.map(|()| post.on_gpu = range)
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For a caller that may leave work behind, which the helper must then come and look for.
    fn with<T>(&self, action: impl FnOnce(&mut Post) -> T) -> T {
        let mut state = self.state();
        if !state.standing_by {
            self.stand_by(&mut state);
        }
        action(&mut state.post)
    }

    fn stand_by(&self, state: &mut State) {
        state.standing_by = true;
        self.set_timer(if state.post.windows.is_empty() { STANDBY } else { STANDBY_WITH_WINDOWS });
    }

    fn set_timer(&self, delay: Duration) {
        let once =
            Itimerspec { it_interval: Default::default(), it_value: delay.try_into().unwrap_or_default() };
        let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }

    /// Says whether the network moved, and whether that may help a waiting call.
    fn progress(&self, post: &mut Post) -> (bool, bool) {
        let (moved, useful) = post.progress().inspect_err(|cause| self.node.fail(cause)).unwrap_or_default();
        if useful {
            self.node.own().wake();
        }
        (moved, useful)
    }

    /// The helper's turn.
    fn tend(&self) {
        let Ok(mut state) = self.state.try_lock() else { return self.set_timer(STANDBY_WITH_WINDOWS) };
        if std::mem::take(&mut state.driven) {
            return self.stand_by(&mut state);
        }
        self.hand_over(&mut state);
    }

    /// Does what there is to do, and has the helper called at the next news.
    fn hand_over(&self, state: &mut State) {
        for _ in 0..64 {
            if !self.progress(&mut state.post).0
                && state.post.network.as_mut().is_none_or(|network| network.arm())
            {
                state.standing_by = false;
                state.watches.first().inspect(|news| news.resume());
                return;
            }
        }
        // There is more, but others need the lock and the helper too.
        state.standing_by = true;
        self.set_timer(Duration::from_micros(20));
    }

    /// Drives the network once, and says whether that may have helped a waiting call.
    pub fn poll(&self) -> bool {
        let mut state = self.state();
        state.driven = true;
        if !state.standing_by {
            self.stand_by(&mut state);
        }
        self.progress(&mut state.post).1
    }

    /// Says that the calling thread is going to sleep on its doorbell, which news must now ring.
    pub fn rest(&self) {
        let mut state = self.state();
        state.driven = false;
        self.hand_over(&mut state);
    }

    /// # Safety
    /// As for [`Channels::send`](crate::Channels::send).
    pub(crate) unsafe fn send(
        &self,
        (rank, lane): (usize, usize),
        label: &Label,
        data: *const u8,
        len: usize,
        may_lend: bool,
    ) -> Option<usize> {
        // SAFETY: the caller's contract.
        self.with(|post| unsafe {
            post.send(rank, Header::new(Kind::Data, lane as u8, *label), data, len, may_lend)
        })
    }

    pub(crate) fn is_repaid(&self, (rank, lane): (usize, usize)) -> bool {
        self.state().post.peer(rank).outboxes[lane].loans == 0
    }

    /// Whether nothing that has arrived is waiting.
    pub(crate) fn is_empty(&self, (rank, lane): (usize, usize)) -> bool {
        let head = |post: &mut Post| {
            let contents = post.peer(rank).inboxes[lane].parcels.front().map(|parcel| &parcel.contents);
            !matches!(contents, Some(peer::Contents::Held(_) | peer::Contents::Placed))
        };
        head(&mut self.state().post)
    }

    /// # Safety
    /// As for [`Channels::receive`](crate::Channels::receive).
    pub(crate) unsafe fn receive(
        &self,
        (rank, lane): (usize, usize),
        label: &Label,
        target: Option<Target>,
    ) -> Arrival {
        // SAFETY: the caller's contract.
        self.with(|post| unsafe { post.receive(rank, lane, label, target) })
    }

    pub(crate) fn consume(&self, (rank, lane): (usize, usize), len: usize) {
        self.with(|post| post.consume(rank, lane, len));
    }

    /// The labels at the heads of `lanes`, and those that peers have reported, with their ranks.
    pub(crate) fn overheard(&self, lanes: [usize; 2]) -> Vec<(usize, Label)> {
        let post = &self.state().post;
        let peers = post.known.iter().filter_map(|&rank| Some((rank, post.peers[rank].as_ref()?)));
        let labels = peers.flat_map(|(rank, peer)| {
            let heads =
                lanes.into_iter().filter_map(|lane| Some(peer.inboxes[lane].parcels.front()?.header.words));
            let reported =
                peer.standing.iter().flat_map(|standing| standing.history.iter().map(|&words| Label(words)));
            heads.chain(reported).map(move |label| (rank, label))
        });
        labels.collect()
    }

    /// Asks `rank` where it stands. Its helper answers, whatever the rank is doing.
    pub fn query(&self, rank: usize) {
        self.with(|post| {
            post.peer(rank).standing = None;
            post.tell(rank, Kind::Query, &[]);
        });
    }

    /// The answer of `rank` to the last query, if it has come.
    pub fn standing(&self, rank: usize) -> Option<Standing> {
        self.state().post.peers[rank].as_ref()?.standing.clone()
    }

    /// The ranks that this one has exchanged any message with.
    pub fn known_peers(&self) -> Vec<usize> {
        self.state().post.known.clone()
    }

    /// Whether nothing more will come from `rank`.
    pub fn has_departed(&self, rank: usize) -> bool {
        let peers = &self.state().post.peers;
        peers[rank]
            .as_ref()
            .is_some_and(|peer| peer.heard_farewell || peer.lost.is_some_and(|at| at.elapsed() > GRACE))
    }

    /// Lets the ranks of other nodes at `len` bytes of `memory`, and returns the window's number.
    pub(crate) fn expose(&self, memory: Arc<Mapping>, start: usize, len: usize) -> u32 {
        let windows = &mut self.state().post.windows;
        windows.push((memory, start, len));
        windows.len() as u32 - 1
    }

    /// Takes back the latest window, which nobody has used.
    pub(crate) fn withdraw(&self, window: u32) {
        self.state().post.windows.truncate(window as usize);
    }

    /// Says how many bytes were covered, and the [`answers`](Self::answers) that will cover them.
    ///
    /// # Safety
    /// As for [`Window::start`](crate::Window::start).
    pub(crate) unsafe fn access(
        &self,
        rank: usize,
        window: u32,
        offset: usize,
        access: Access,
    ) -> Option<(usize, u64)> {
        self.with(|post| {
            // SAFETY: the caller's contract.
            let len = unsafe { post.access(rank, window, offset, access) }?;
            Some((len, post.peer(rank).asked()))
        })
    }

    /// How many answers `rank` has been asked for.
    pub fn questions(&self, rank: usize) -> u64 {
        self.state().post.peer(rank).asked()
    }

    /// How many answers `rank` has given.
    pub fn answers(&self, rank: usize) -> u64 {
        self.state().post.peer(rank).answers
    }

    /// Whether no put to `rank` still reads its source.
    pub fn has_read_sources(&self, rank: usize) -> bool {
        self.is_repaid((rank, ACCESSES))
    }

    /// The ranks with accesses that may be unfinished, and whether each needs a question to show that.
    pub fn unsettled(&self) -> Vec<(usize, bool)> {
        let post = &self.state().post;
        let peers = post.known.iter().filter_map(|&rank| Some((rank, post.peers[rank].as_ref()?)));
        let open = peers.filter(|(_, peer)| peer.unconfirmed || !peer.questions.is_empty());
        open.map(|(rank, peer)| (rank, peer.unconfirmed)).collect()
    }

    /// Sees this rank's last messages out, and closes. The peers' helpers answer, so their ranks need not.
    pub fn leave(&self) {
        let (mut state, start) = (self.state(), Instant::now());
        let post = &mut state.post;
        while post.network.is_some() && !self.node.has_failed() && start.elapsed() < FAREWELL {
            let mut awaited = !post.is_drained();
            for rank in post.known.clone() {
                post.tell(rank, Kind::Farewell, &[]);
                let peer = post.peer(rank);
                awaited |= !peer.heard_farewell && peer.lost.is_none();
            }
            if !awaited {
                break;
            }
            if !self.progress(post).0 {
                std::thread::sleep((start.elapsed() / 8).min(Duration::from_millis(5)));
            }
        }
        drop(state);
        self.close();
    }

    /// Lets go of all memory that has been lent or given as a target. Nothing moves afterwards.
    pub fn close(&self) {
        let mut state = self.state();
        state.watches.clear();
        state.post.network = None;
    }
}
