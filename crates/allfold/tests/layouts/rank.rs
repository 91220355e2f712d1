//! Starts the ranks of a layout, delays them, and checks that none leaves a call too early.

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use allfold::{Communicator, UniqueId};
use allfold_testkit::jobs;
use allfold_testkit::layouts::{self, LAYOUTS, LOOPBACK, Layout};

/// Long enough for all other ranks to get as far as they can.
const LATENESS: Duration = Duration::from_millis(6);
const SEEDS: u64 = 2;

/// Who is held up before each call.
#[derive(Clone, Copy, Debug)]
enum Delay {
    Late { rank: usize },
    Random { seed: u64 },
}

pub(crate) struct Rank {
    pub comm: Communicator,
    layout: Layout,
    /// Has a file for each rank, whose length is the number of calls that the rank has entered.
    folder: PathBuf,
    entered: Cell<u64>,
    delay: Cell<Delay>,
    random: RefCell<fastrand::Rng>,
}

impl Rank {
    /// Runs `body` with each rank late in turn, and then with random delays. It is given a number
    /// that differs each time, so that stale data shows.
    pub(crate) fn with_each_delay(&self, mut body: impl FnMut(usize)) {
        let late = (0..self.comm.size()).map(|rank| Delay::Late { rank });
        for (round, delay) in late.chain((0..SEEDS).map(|seed| Delay::Random { seed })).enumerate() {
            if let Delay::Random { seed } = delay {
                self.random.borrow_mut().seed(seed << 32 | self.comm.rank() as u64);
            }
            self.delay.set(delay);
            body(round);
        }
    }

    /// Waits as the current delay says, and records that this rank enters its next call.
    pub(crate) fn enter(&self) {
        std::thread::sleep(match self.delay.get() {
            Delay::Late { rank } if rank == self.comm.rank() => LATENESS,
            Delay::Late { .. } => Duration::ZERO,
            Delay::Random { .. } => LATENESS.mul_f64(self.random.borrow_mut().f64().powi(4)),
        });
        self.entered.set(self.entered.get() + 1);
        let counter = File::options().append(true).create(true).open(self.counter(self.comm.rank()));
        counter.unwrap().set_len(self.entered.get()).unwrap();
    }

    /// Asserts that all of `ranks` have entered the call that this rank has just left.
    #[track_caller]
    pub(crate) fn assert_entered(&self, ranks: impl IntoIterator<Item = usize>) {
        for other in ranks {
            let theirs = self.counter(other).metadata().map_or(0, |file| file.len());
            let (rank, layout, delay) = (self.comm.rank(), self.layout, self.delay.get());
            assert!(
                theirs >= self.entered.get(),
                "in {layout:?} with {delay:?}, rank {rank} left a call before rank {other} had entered it"
            );
        }
    }

    /// Makes a call that no rank may leave before all have entered it.
    #[track_caller]
    pub(crate) fn synchronising(&self, call: impl FnOnce() -> allfold::Result<()>) {
        self.enter();
        call().unwrap();
        self.assert_entered(0..self.comm.size());
    }

    fn counter(&self, rank: usize) -> PathBuf {
        self.folder.join(rank.to_string())
    }
}

/// Runs `body` on every rank of every layout, in processes that have `variables`.
pub(crate) fn in_each_layout(variables: Vec<(&str, OsString)>, body: fn(&Rank)) {
    match jobs::role().as_deref().map(|role| role.splitn(4, '|').collect::<Vec<_>>()).as_deref() {
        // The id is made in a process that has the variable for loopback too.
        None if layouts::available() => {
            allfold_testkit::stdout_of(jobs::copy("launcher").envs(variables).envs([LOOPBACK]));
        }
        None => {}
        Some(&[layout, rank, id, folder]) => {
            let id = UniqueId::from_bytes(&hex::decode(id).unwrap().try_into().unwrap()).unwrap();
            run_rank(Layout::named(layout), rank.parse().unwrap(), &id, folder.into(), body);
        }
        Some(_) => LAYOUTS.iter().for_each(launch),
    }
}

fn launch(layout: &Layout) {
    let (id, folder) = (hex::encode(UniqueId::new().unwrap().to_bytes()), tempfile::tempdir().unwrap());
    let start = |rank| {
        let mut command = jobs::copy(&format!("{layout:?}|{rank}|{id}|{}", folder.path().display()));
        command.env("ALLFOLD_TIMEOUT", "120").stdout(Stdio::null()).spawn().unwrap()
    };
    let ranks: Vec<_> = (0..layout.size()).map(start).collect();
    let statuses: Vec<_> = ranks.into_iter().map(|mut rank| rank.wait().unwrap()).collect();
    assert!(statuses.iter().all(|status| status.success()), "in {layout:?}: {statuses:?}");
}

fn run_rank(layout: Layout, rank: usize, id: &UniqueId, folder: PathBuf, body: fn(&Rank)) {
    layout.enter_node_of(rank);
    let comm = Communicator::join(id, rank, layout.size()).unwrap();
    let earlier_on_node = layout.nodes[..rank].iter().filter(|&&node| node == layout.nodes[rank]).count();
    assert_eq!(comm.local_rank(), earlier_on_node);
    let (delay, random) = (Cell::new(Delay::Late { rank: 0 }), RefCell::default());
    let rank = Rank { comm, layout, folder, entered: Cell::new(0), delay, random };
    body(&rank);
    rank.comm.barrier().unwrap();
}

/// `count` elements that say which round, rank and block they belong to.
pub(crate) fn block(round: usize, rank: usize, index: usize, count: usize) -> Vec<u64> {
    (0..count).map(|element| (round << 48 | rank << 40 | index << 32 | element) as u64).collect()
}

/// The sum over all ranks of [`block`].
pub(crate) fn summed_block(round: usize, size: usize, index: usize, count: usize) -> Vec<u64> {
    let add = |total: Vec<u64>, rank| {
        total.iter().zip(block(round, rank, index, count)).map(|(a, b)| a + b).collect()
    };
    (0..size).fold(vec![0; count], add)
}

/// One part for each rank, joined.
pub(crate) fn joined(size: usize, part: impl Fn(usize) -> Vec<u64>) -> Vec<u64> {
    (0..size).flat_map(part).collect()
}
