//! What a job opens to the network, and ranks that meet at a fixed address.

use std::net::TcpListener;

use allfold::{Communicator, UniqueId};
use allfold_testkit::jobs::{self, Outputs};
use allfold_testkit::layouts::LOOPBACK;

use crate::{in_layouts, use_once};

/// The local address and the state of each of this process's sockets in the kernel's `table`.
fn own_sockets(table: &str) -> Vec<(String, String)> {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets: Vec<_> = descriptors.filter_map(|entry| entry.path().read_link().ok()).collect();
    let text = std::fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default();
    let rows = text.lines().skip(1).map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| targets.contains(&format!("socket:[{}]", row[9]).into()))
        .map(|row| (row[1].to_owned(), row[3].to_owned()))
        .collect()
}

#[test]
fn a_job_listens_on_one_port_of_the_allowed_interface_and_no_child_inherits_it() {
    const LISTEN: &str = "0A";
    in_layouts(&["2+2"], &[], |world, _| {
        use_once(&world);
        let listening = |table| own_sockets(table).into_iter().filter(|(_, state)| state == LISTEN);
        let [(v4, _)] = &listening("tcp").collect::<Vec<_>>()[..] else { panic!("{:?}", own_sockets("tcp")) };
        let port = v4.strip_prefix("0100007F:").unwrap();
        assert!(listening("tcp6").all(|(v6, _)| v6 == format!("{:0>24}01000000:{port}", "")));
        assert!(own_sockets("udp").is_empty() && own_sockets("udp6").is_empty());
        let mut child = std::process::Command::new("ls");
        let inherited = allfold_testkit::stdout_of(child.args(["-l", "/proc/self/fd"]));
        assert!(!inherited.contains("socket:"), "{inherited}");
        use_once(&world);
    });
}

#[test]
fn ranks_meet_by_nccl_comm_id_only_with_the_same_secret() {
    const SECRET: &str = "0123456789abcdef";
    if let Some(rank) = jobs::role() {
        let id = UniqueId::from_env().unwrap().unwrap();
        // The address can be used again for the next communicator.
        for _ in 0..2 {
            use_once(&Communicator::join(&id, rank.parse().unwrap(), 2).unwrap());
        }
        return;
    }
    let meet = |secrets: [&str; 2], timeout| {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let commands = [1, 0].map(|rank: usize| {
            let mut command = jobs::copy(&rank.to_string());
            command.envs([LOOPBACK, ("NCCL_COMM_ID", &address), ("ALLFOLD_TIMEOUT", timeout)]);
            command.env("ALLFOLD_SECRET", secrets[rank]);
            command
        });
        std::thread::scope(|scope| {
            let ranks = commands.map(|mut command| scope.spawn(move || Outputs::of(&mut command)));
            ranks.map(|rank| rank.join().unwrap())
        })
    };
    for ended in meet([SECRET; 2], "60") {
        assert!(ended.stdout.contains("1 passed"), "{ended:?}");
    }
    for ended in meet([""; 2], "60") {
        assert!(ended.stderr.contains("set ALLFOLD_SECRET"), "{ended:?}");
    }
    let [refused, root] = meet([SECRET, "another secret, as long"], "8");
    assert!(refused.stderr.contains("another secret"), "{refused:?}");
    assert!(root.stderr.contains("start-up gave up"), "{root:?}");
}
