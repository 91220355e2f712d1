//! Many communicators in one job: what they cost, that they do not disturb each other, and recovery.

mod bindings;
mod cost;
mod isolation;
mod ports;
mod recovery;
mod start_up;

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use allfold::{Communicator, ReduceOp, UniqueId};
use allfold_testkit::jobs;
use allfold_testkit::layouts::{self, LOOPBACK, Layout};

/// Runs `body` in one process for each rank of each layout. The ranks in `victims` must end by a signal.
fn in_layouts(names: &[&str], victims: &[usize], body: impl FnOnce(Communicator, Layout)) {
    if let Some(role) = jobs::role() {
        let [name, rank, id] = role.split(',').collect::<Vec<_>>()[..] else { panic!("{role}") };
        let (layout, rank) = (Layout::named(name), rank.parse().unwrap());
        if layout.node_count() > 1 {
            layout.enter_node_of(rank);
        }
        let id = UniqueId::from_bytes(&hex::decode(id).unwrap().try_into().unwrap()).unwrap();
        return body(Communicator::join(&id, rank, layout.size()).unwrap(), layout);
    }
    for layout in names.iter().map(|name| Layout::named(name)) {
        if layout.node_count() > 1 && !layouts::available() {
            continue;
        }
        let id = hex::encode(UniqueId::new().unwrap().to_bytes());
        let start = |rank| {
            let mut copy = jobs::copy(&format!("{},{rank},{id}", layout.name));
            copy.envs([LOOPBACK, ("ALLFOLD_TIMEOUT", "120")]).stdout(Stdio::null()).spawn().unwrap()
        };
        let ranks: Vec<_> = (0..layout.size()).map(start).collect();
        let statuses: Vec<_> = ranks.into_iter().map(|mut rank| rank.wait().unwrap()).collect();
        for (rank, status) in statuses.iter().enumerate() {
            let expected = if victims.contains(&rank) { status.signal().is_some() } else { status.success() };
            assert!(expected, "rank {rank} of {layout:?} ended with {status}: {statuses:?}");
        }
    }
}

/// Checks that `comm` works, with a sum of its ranks.
#[track_caller]
fn use_once(comm: &Communicator) {
    let mut total = [comm.rank() as u64];
    comm.all_reduce_in_place(&mut total, ReduceOp::Sum).unwrap();
    assert_eq!(total[0], (0..comm.size() as u64).sum::<u64>());
}

fn duplicate(comm: &Communicator) -> Communicator {
    comm.split(Some(0), -(comm.rank() as i64)).unwrap().unwrap()
}

/// A new id of rank 0's, on every rank.
fn shared_id(comm: &Communicator) -> UniqueId {
    let mut id = if comm.rank() == 0 { UniqueId::new().unwrap().to_bytes() } else { [0; 128] };
    comm.broadcast(&mut id, 0).unwrap();
    UniqueId::from_bytes(&id).unwrap()
}

fn signal(process: u32, signal: i32) {
    // SAFETY: the process is a rank of this test.
    assert_eq!(unsafe { libc::kill(process as i32, signal) }, 0);
}

fn process_ids(comm: &Communicator) -> Vec<u32> {
    let mut ids = vec![0; comm.size()];
    comm.all_gather(&[std::process::id()], &mut ids).unwrap();
    ids
}
