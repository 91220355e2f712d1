//! Passes descriptors, such as those of shared memory, between the ranks of a node (`SCM_RIGHTS`).

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use allfold_base::{Context, Error, ErrorKind, Result, error};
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
const VERDICT_TIME: Duration = Duration::from_secs(5);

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
        (None, Some(card)) => take(first, card, group),
        (None, None) => Err(error!(Internal, "rank {first} did not know that it is its node's first")),
    };
    shared.map_err(|cause| group.give_up(cause))
}

/// Gives `own` to the other ranks of this node, and calls `each` with the local rank and the descriptor
/// of each of them. Every rank of `group` calls this.
pub fn exchange_descriptors(
    group: &dyn Group,
    own: BorrowedFd<'_>,
    mut each: impl FnMut(usize, OwnedFd) -> Result<()>,
) -> Result<()> {
    let (topology, door) = (group.topology(), Card::random().and_then(Door::local));
    let cards: Vec<Card> = agree(group, door.as_ref().map(|door| door.card.clone()).map_err(Clone::clone))?;
    let door = door?;
    for (local, &giver) in topology.local_ranks().iter().enumerate() {
        let passed = if giver == topology.rank() {
            give(&[own], &door, group)
        } else {
            take(giver, &cards[giver], group).and_then(|[theirs]| each(local, theirs))
        };
        passed.map_err(|cause| group.give_up(cause))?;
    }
    Ok(())
}

/// Why the connection to `rank` has broken. That rank may only have given up because of another,
/// so the group's own word counts, which is soon there.
fn why_gone(group: &dyn Group, rank: usize) -> Error {
    let broken = Instant::now();
    while broken.elapsed() < VERDICT_TIME {
        if let Err(cause) = group.check() {
            return cause;
        }
        std::thread::sleep(SLICE / 50);
    }
    group.topology().accuse(rank, ErrorKind::PeerLost, "left while memory was being shared")
}

fn give(descriptors: &[impl AsFd], door: &Door, group: &dyn Group) -> Result<()> {
    let borrowed: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
    let mut served = 1;
    while served < group.topology().local_size() {
        group.check()?;
        for (hello, link) in door.admit(0)? {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&borrowed));
            match sendmsg(&link, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL) {
                Err(Errno::PIPE | Errno::CONNRESET) => return Err(why_gone(group, hello.rank)),
                sent => sent.context("pass shared memory on")?,
            };
            served += 1;
        }
    }
    Ok(())
}

fn take<const N: usize>(giver: usize, card: &Card, group: &dyn Group) -> Result<[OwnedFd; N]> {
    let topology = group.topology();
    let hello = Hello { rank: topology.rank(), size: topology.size(), purpose: 0 };
    let link = dial(card, hello, &topology.describe(giver), &|| group.check())
        .map_err(|cause| if cause.kind() == ErrorKind::PeerLost { why_gone(group, giver) } else { cause })?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    loop {
        doze(&mut [PollFd::new(&link, PollFlags::IN)], SLICE)?;
        let received =
            recvmsg(&link, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC);
        match received.map(|message| message.bytes) {
            Err(Errno::AGAIN | Errno::INTR) => group.check()?,
            Ok(0) | Err(Errno::CONNRESET) => return Err(why_gone(group, giver)),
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
