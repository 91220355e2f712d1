//! Ranks as processes that the test starts, signals and hears from.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use allfold::{Communicator, UniqueId};
use allfold_testkit::jobs;

use crate::workload::{Random, work};

/// A rank that is silent for this long hangs.
const HANG: Duration = Duration::from_secs(90);
/// Sets a rank's lines apart from those of the test harness.
const MARK: &str = "rank says: ";
/// The workload of a rank that sends nothing before [`Job::tell`], and then runs collectives.
pub(crate) const WHEN_TOLD: &str = "when-told";

pub(crate) struct Job {
    ranks: Vec<(Child, Receiver<String>)>,
}

impl Job {
    /// Starts a rank through each of `launchers`, which must end in an `exec`, and waits until all work.
    pub(crate) fn start(launchers: Vec<Command>, workload: &str, seed: usize) -> Self {
        let (id, size) = (hex::encode(UniqueId::new().unwrap().to_bytes()), launchers.len());
        let start = |(rank, launcher)| {
            let mut command = jobs::again(launcher, &format!("rank {rank} {size} {workload} {seed} {id}"));
            command.envs([
                ("ALLFOLD_DEVICE", "cpu"),
                ("OMP_NUM_THREADS", "1"),
                // Small enough to be registered under the usual `ulimit -l`.
                ("SHMEM_SYMMETRIC_SIZE", "2M"),
            ]);
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            let (lines, (sender, receiver)) =
                (BufReader::new(child.stdout.take().unwrap()).lines(), channel());
            let said = |line: String| Some(line.split_once(MARK)?.1.to_owned());
            std::thread::spawn(move || {
                lines.map_while(Result::ok).filter_map(said).try_for_each(|line| sender.send(line))
            });
            (child, receiver)
        };
        let job = Self { ranks: launchers.into_iter().enumerate().map(start).collect() };
        (0..size).for_each(|rank| assert_eq!(job.hear(rank), "ready"));
        job
    }

    pub(crate) fn signal(&self, rank: usize, signal: i32) {
        // SAFETY: the process is our child, and has not been reaped.
        assert_eq!(unsafe { libc::kill(self.ranks[rank].0.id() as i32, signal) }, 0);
    }

    pub(crate) fn tell(&mut self, rank: usize) {
        self.ranks[rank].0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    /// The rank's next line.
    pub(crate) fn hear(&self, rank: usize) -> String {
        self.ranks[rank].1.recv_timeout(HANG).unwrap_or_else(|why| panic!("rank {rank} says nothing: {why}"))
    }

    pub(crate) fn assert_silent(&self) {
        self.ranks.iter().for_each(|(_, lines)| assert_eq!(lines.try_recv().ok(), None));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for (child, _) in &mut self.ranks {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// Takes part, if this process has been started as a rank.
pub(crate) fn serve() {
    let role = jobs::role().unwrap_or_default();
    let ["rank", rank, size, mut workload, seed, id] = role.split(' ').collect::<Vec<_>>()[..] else {
        return;
    };
    let id = UniqueId::from_bytes(&hex::decode(id).unwrap().try_into().unwrap()).unwrap();
    let seed: u64 = seed.parse().unwrap();
    let comm = Communicator::join(&id, rank.parse().unwrap(), size.parse().unwrap()).unwrap();
    // SAFETY: the child makes system calls only. It outlives this process, until the test closes its input.
    unsafe {
        if seed.is_multiple_of(3) && libc::fork() == 0 {
            libc::read(0, [0u8].as_mut_ptr().cast(), 1);
            libc::_exit(0);
        }
    }
    println!("{MARK}ready");
    if workload == WHEN_TOLD {
        std::io::stdin().read_exact(&mut [0]).unwrap();
        workload = "collectives";
    }
    let error = work(&comm, workload, &mut Random(seed)).unwrap_err();
    drop(comm);
    println!("{MARK}{:?} {:?} {error}", error.kind(), error.rank());
    // Half of the ranks go at once, and must not be taken for the cause.
    if seed.is_multiple_of(2) {
        let _ = std::io::stdin().read(&mut [0]);
    }
    std::process::exit(0);
}
