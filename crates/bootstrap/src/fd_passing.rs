//! Passes descriptors, such as those of shared memory, between the ranks of a node (`SCM_RIGHTS`).

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_core::{Context, Error, ErrorKind, Result, error};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

use crate::address::{BootstrapAddress, random_id};
use crate::connect::connect_to;
use crate::deadline::{POLL_INTERVAL, poll_timeout};
use crate::handshake::Hello;
use crate::listener::Listener;
use crate::{OobCollective, all_gather_result};

const MAX_DESCRIPTORS: usize = 4;
const FAILURE_NEWS_TIME: Duration = Duration::from_secs(5);

/// Where the other ranks ask for one set of descriptors: the process's Unix listener, with a new token.
struct PickupPoint {
    listener: Arc<Listener>,
    address: BootstrapAddress,
}

impl PickupPoint {
    fn new() -> Result<Self> {
        let listener = Listener::shared(Vec::new())?;
        Ok(Self { address: listener.address.with_token(random_id()?), listener })
    }
}

/// Runs `make` on the first rank of each node, and returns its `N` descriptors on all of the node's.
pub fn share_descriptors<const N: usize>(
    oob: &dyn OobCollective,
    make: impl FnOnce() -> Result<[OwnedFd; N]>,
) -> Result<[OwnedFd; N]> {
    const { assert!(N <= MAX_DESCRIPTORS) };
    let topology = oob.topology();
    let first = topology.local_ranks()[0];
    let made = (topology.rank() == first).then(|| Ok((make()?, PickupPoint::new()?))).transpose();
    let address = made
        .as_ref()
        .map(|made| made.as_ref().map(|(_, pickup)| pickup.address.clone()))
        .map_err(Clone::clone);
    let addresses: Vec<Option<BootstrapAddress>> = all_gather_result(oob, address)?;
    let shared = match (made?, &addresses[first]) {
        (Some((descriptors, pickup)), _) => {
            send_descriptors(&descriptors, &pickup, oob).map(|()| descriptors)
        }
        (None, Some(address)) => receive_descriptors(first, address, oob),
        (None, None) => Err(error!(Internal, "rank {first} did not know that it is its node's first")),
    };
    shared.map_err(|cause| oob.give_up(cause))
}

/// Gives `own` to the other ranks of this node, and calls `each` with the local rank and the descriptor
/// of each of them. Every rank of `oob` calls this.
pub fn exchange_descriptors(
    oob: &dyn OobCollective,
    own: BorrowedFd<'_>,
    mut each: impl FnMut(usize, OwnedFd) -> Result<()>,
) -> Result<()> {
    let (topology, pickup) = (oob.topology(), PickupPoint::new());
    let addresses: Vec<BootstrapAddress> =
        all_gather_result(oob, pickup.as_ref().map(|pickup| pickup.address.clone()).map_err(Clone::clone))?;
    let pickup = pickup?;
    for (local, &sender) in topology.local_ranks().iter().enumerate() {
        let passed = if sender == topology.rank() {
            send_descriptors(&[own], &pickup, oob)
        } else {
            receive_descriptors(sender, &addresses[sender], oob).and_then(|[theirs]| each(local, theirs))
        };
        passed.map_err(|cause| oob.give_up(cause))?;
    }
    Ok(())
}

/// Why the connection to `rank` has broken. That rank may have given up because of another, so this waits
/// briefly for the communicator's first cause.
fn explain_disconnect(oob: &dyn OobCollective, rank: usize) -> Error {
    let broken = Instant::now();
    while broken.elapsed() < FAILURE_NEWS_TIME {
        if let Err(cause) = oob.check() {
            return cause;
        }
        std::thread::sleep(POLL_INTERVAL / 50);
    }
    oob.topology().peer_error(rank, ErrorKind::PeerLost, "left while memory was being shared")
}

fn send_descriptors(descriptors: &[impl AsFd], pickup: &PickupPoint, oob: &dyn OobCollective) -> Result<()> {
    let borrowed: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
    let mut served = 1;
    while served < oob.topology().local_size() {
        oob.check()?;
        for (hello, connection) in pickup.listener.accept(pickup.address.token)? {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&borrowed));
            match sendmsg(&connection, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL) {
                Err(Errno::PIPE | Errno::CONNRESET) => return Err(explain_disconnect(oob, hello.rank)),
                sent => sent.context("pass shared memory on")?,
            };
            served += 1;
        }
    }
    Ok(())
}

fn receive_descriptors<const N: usize>(
    sender: usize,
    address: &BootstrapAddress,
    oob: &dyn OobCollective,
) -> Result<[OwnedFd; N]> {
    let topology = oob.topology();
    let hello = Hello { rank: topology.rank(), size: topology.size() };
    let connection =
        connect_to(address, hello, &topology.describe(sender), &|| oob.check())
            .map_err(Error::from)
            .map_err(|cause| {
                if cause.kind() == ErrorKind::PeerLost { explain_disconnect(oob, sender) } else { cause }
            })?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    loop {
        poll_timeout(&mut [PollFd::new(&connection, PollFlags::IN)], POLL_INTERVAL)?;
        let received =
            recvmsg(&connection, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC);
        match received.map(|message| message.bytes) {
            Err(Errno::AGAIN | Errno::INTR) => oob.check()?,
            Ok(0) | Err(Errno::CONNRESET) => return Err(explain_disconnect(oob, sender)),
            received => break received.map(drop).context("take shared memory")?,
        }
    }
    let descriptors: Vec<OwnedFd> = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => Vec::new(),
    };
    descriptors
        .try_into()
        .map_err(|_| error!(System, "cannot take shared memory: too many open files; raise `ulimit -n`"))
}
