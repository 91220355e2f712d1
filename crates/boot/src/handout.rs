//! Gives descriptors of a node's first rank, such as its shared memory, to the node's other ranks.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use allfold_base::{Context, Result, ensure, error};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

use crate::card::Card;
use crate::dial::dial;
use crate::door::{Door, Hello};
use crate::patience::{SLICE, doze};
use crate::{Group, agree};

const MOST: usize = 4;

/// Runs `make` on the first rank of each node, and returns its `N` descriptors on all of the node's.
pub fn share_descriptors<const N: usize>(
    group: &dyn Group,
    make: impl FnOnce() -> Result<[OwnedFd; N]>,
) -> Result<[OwnedFd; N]> {
    const { assert!(N <= MOST) };
    let topology = group.topology();
    let first = topology.local_ranks()[0];
    let made = (topology.rank() == first).then(|| Ok((make()?, Door::local(Card::random()?)?))).transpose();
    let card =
        made.as_ref().map(|made| made.as_ref().map(|(_, door)| door.card.clone())).map_err(Clone::clone);
    let cards: Vec<Option<Card>> = agree(group, card)?;
    let shared = match (made?, &cards[first]) {
        (Some((descriptors, door)), _) => give(&descriptors, &door, group).map(|()| descriptors),
        (None, Some(card)) => take(card, group),
        (None, None) => Err(error!(Internal, "rank {first} did not know that it is its node's first")),
    };
    shared.inspect_err(|cause| group.fail(cause))
}

fn give(descriptors: &[OwnedFd], door: &Door, group: &dyn Group) -> Result<()> {
    let borrowed: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
    let mut served = 1;
    while served < group.topology().local_size() {
        group.check()?;
        for (hello, link) in door.admit(0)? {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&borrowed));
            let sent = sendmsg(&link, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL);
            sent.context(format_args!("share memory with rank {}", hello.rank))?;
            served += 1;
        }
    }
    Ok(())
}

fn take<const N: usize>(card: &Card, group: &dyn Group) -> Result<[OwnedFd; N]> {
    let topology = group.topology();
    let (rank, giver) = (topology.rank(), topology.describe(topology.local_ranks()[0]));
    let link = dial(card, Hello { rank, size: topology.size(), purpose: 0 }, &giver, &|| group.check())?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = loop {
        doze(&mut [PollFd::new(&link, PollFlags::IN)], SLICE)?;
        match recvmsg(&link, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC) {
            Err(Errno::AGAIN | Errno::INTR) => group.check()?,
            received => break received.context(format_args!("get shared memory from {giver}"))?,
        }
    };
    ensure!(received.bytes == 1, PeerLost, "{giver} left before it had shared its memory");
    let descriptors: Vec<OwnedFd> = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => Vec::new(),
    };
    descriptors
        .try_into()
        .map_err(|_| error!(System, "cannot take shared memory: too many open files; raise `ulimit -n`"))
}
