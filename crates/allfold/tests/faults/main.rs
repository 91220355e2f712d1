//! Kills and stops ranks at random moments, cuts a link, and runs long: no hang, no wrong result, nothing left.

mod job;
mod lasting;
mod workload;

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use allfold_testkit::{jobs, stdout_of};
use job::Job;
use workload::{Random, WORKLOADS};

const TRIALS: usize = 29 * WORKLOADS.len();

/// `place(rank)` gives a rank's launcher and its host's name.
fn strike(trials: usize, place: impl Fn(usize) -> (Command, String)) {
    let (folder, mut delays) = (tempfile::tempdir().unwrap(), Vec::new());
    let launcher = |rank| {
        let mut launcher = place(rank).0;
        launcher.current_dir(&folder).env("TMPDIR", folder.path());
        launcher
    };
    for seed in 0..trials {
        let (mut random, workload) = (Random(seed as u64), WORKLOADS[seed % WORKLOADS.len()]);
        let size = 2 + random.count_below(3);
        let (victim, job) = (
            random.count_below(size),
            Job::start((0..size).map(launcher).collect(), workload, seed / WORKLOADS.len()),
        );
        let mut pause = |most| std::thread::sleep(Duration::from_micros(random.count_below(most) as u64));
        pause(30_000);
        if seed % 5 < 2 {
            job.signal(victim, libc::SIGSTOP);
            pause(60_000);
            if seed % 5 == 0 {
                job.signal(victim, libc::SIGCONT);
                pause(10_000);
            }
        }
        job.assert_silent();
        let killed = Instant::now();
        job.signal(victim, libc::SIGKILL);
        for rank in (0..size).filter(|&rank| rank != victim) {
            let (said, expected) =
                (job.hear(rank), format!("PeerLost Some({victim}) rank {victim} on {}", place(victim).1));
            assert!(
                said.starts_with(&expected),
                "trial {seed}, {workload}: rank {rank} of {size} says {said:?}, not {expected:?}"
            );
        }
        delays.push(killed.elapsed());
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    delays.sort();
    println!(
        "the last survivor knew after {:?} in the median, and {:?} at worst",
        delays[trials / 2],
        delays[trials - 1]
    );
}

fn here(_: usize) -> (Command, String) {
    (Command::new("env"), std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim().to_owned())
}

fn on_node(rank: usize) -> (Command, String) {
    let (mut launcher, node) = (Command::new("on-node"), format!("node{}", 1 + rank % 2));
    launcher.args([&node, "exec"]);
    (launcher, node)
}

/// Runs `body` on the login node of a cluster of two nodes. Each has its own `/dev/shm`, which must end empty.
fn in_cluster(body: impl FnOnce()) {
    job::serve();
    if jobs::role().is_some() {
        body();
    } else if let Some(cluster) =
        jobs::slurm(2, r#""$@"; for node in node1 node2; do test -z "$(on-node $node ls -A /dev/shm)"; done"#)
    {
        print!("{}", stdout_of(&mut jobs::again(cluster, "login")));
    }
}

#[test]
fn a_death_on_one_node_is_named() {
    job::serve();
    strike(TRIALS, here);
}

#[test]
fn a_death_on_either_of_two_nodes_is_named() {
    in_cluster(|| strike(TRIALS, on_node));
}

fn strike_over(network: &str) {
    let place = |rank| {
        let (mut launcher, node) = on_node(rank);
        launcher.args(["env", &format!("ALLFOLD_NETWORK={network}")]);
        (launcher, node)
    };
    in_cluster(|| strike(TRIALS / 3, place));
}

#[test]
fn a_death_is_named_over_ucx() {
    strike_over("ucx");
}

#[test]
fn a_death_is_named_over_libfabric() {
    if allfold_testkit::have_libfabric() {
        strike_over("ofi");
    }
}

#[test]
fn a_death_is_named_over_a_mock_of_cxi() {
    job::serve();
    let Some(variables) = allfold_testkit::networks::mock() else { return };
    strike(TRIALS / 6, |rank| {
        let (mut launcher, node) = here(rank);
        launcher.envs(variables.clone()).env("ALLFOLD_TRANSPORT", "ucx");
        (launcher, node)
    });
}

#[test]
fn a_put_that_the_network_fails_is_an_error() {
    job::serve();
    let Some(variables) = allfold_testkit::networks::mock() else { return };
    let launcher = |rank| {
        let mut launcher = here(rank).0;
        launcher.envs(variables.clone()).envs([("ALLFOLD_TRANSPORT", "ucx"), ("MOCK_FAILS", "write")]);
        launcher
    };
    let job = Job::start((0..2).map(launcher).collect(), "one-sided", 2);
    for said in [job.hear(0), job.hear(1)] {
        assert!(said.starts_with("PeerLost Some("), "{said}");
    }
}

/// The cluster's first process holds its bridge. Neither node hears of this.
fn cut_off_node2() {
    stdout_of(Command::new("nsenter").args("-t 1 -n ip link set node2 nomaster".split(' ')));
}

#[test]
fn a_node_that_is_cut_off_before_the_first_message_to_it_is_named() {
    in_cluster(|| {
        let mut job = Job::start((0..2).map(|rank| on_node(rank).0).collect(), job::WHEN_TOLD, 2);
        cut_off_node2();
        // Without the other's hardware address, a connection fails long before the control plane's keepalive.
        for rank in 0..2 {
            stdout_of(on_node(rank).0.args(["ip", "neighbour", "flush", "all"]));
            job.tell(rank);
        }
        for (rank, other) in [(0, "node2"), (1, "node1")] {
            let said = job.hear(rank);
            assert!(said.contains(&format!("on {other}.cluster.test is cut off")), "{said}");
        }
    });
}

#[test]
fn a_stopped_rank_is_only_late_but_a_node_that_is_cut_off_is_lost() {
    in_cluster(|| {
        let jobs = ["collectives", "one-sided", "lu"]
            .map(|workload| Job::start((0..3).map(|rank| on_node(rank).0).collect(), workload, 2));
        jobs.iter().for_each(|job| job.signal(1, libc::SIGSTOP));
        // Longer than it takes to give up a silent node.
        std::thread::sleep(Duration::from_secs(25));
        jobs.iter().for_each(|job| (job.assert_silent(), job.signal(1, libc::SIGCONT)).0);
        cut_off_node2();
        let cut = Instant::now();
        for (job, rank) in jobs.iter().flat_map(|job| (0..3).map(move |rank| (job, rank))) {
            let said = job.hear(rank);
            let other = if rank == 1 { "node1" } else { "node2" };
            assert!(
                said.starts_with("PeerLost") && said.contains(&format!("on {other}.cluster.test is cut off")),
                "{said}"
            );
        }
        println!("every rank knew after {:?}", cut.elapsed());
    });
}

#[test]
fn a_stopped_rank_is_named_at_the_timeout() {
    job::serve();
    let patient = |rank| {
        let mut launcher = here(rank).0;
        launcher.arg("ALLFOLD_TIMEOUT=5");
        launcher
    };
    let jobs =
        ["collectives", "gemm", "lu"].map(|workload| Job::start((0..3).map(patient).collect(), workload, 2));
    jobs.iter().for_each(|job| job.signal(2, libc::SIGSTOP));
    for said in jobs.iter().flat_map(|job| [job.hear(0), job.hear(1)]) {
        assert!(
            said.starts_with("Timeout Some(2)") && said.contains("has waited 5 s for rank 2 in"),
            "{said}"
        );
    }
}

/// Makes `process_vm_readv` fail in this process and all that it starts, as containers do.
fn deny_reading_processes() -> std::io::Result<()> {
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, libc::SYS_process_vm_readv as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the filter.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

#[test]
fn an_ordinary_user_needs_neither_dev_shm_nor_process_vm_readv() {
    job::serve();
    if jobs::role().is_some() {
        assert!(!std::path::Path::new("/dev/shm").exists());
        strike(24, here);
    } else if jobs::am_root() {
        let script = r#"mount -t tmpfs -o mode=755 dev /dev; mknod -m 666 /dev/null c 1 3; cp "$0" /dev/test; cd /dev
                        exec setpriv --reuid 65534 --regid 65534 --clear-groups /dev/test "$@""#;
        let mut confined = Command::new("unshare");
        // SAFETY: it makes one system call.
        unsafe { confined.args(["--mount", "sh", "-ec", script]).pre_exec(deny_reading_processes) };
        stdout_of(&mut jobs::again(confined, "user"));
    }
}
