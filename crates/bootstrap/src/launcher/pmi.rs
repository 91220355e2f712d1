//! The PMI-1 wire protocol: lines of `key=value` words on the socket that `PMI_FD` names.

use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::time::Duration;

use allfold_core::{Context, Result, Settings, ensure, error};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::blocking::ALL_RANKS;
use super::{Store, number};
use crate::deadline::{POLL_INTERVAL, poll_timeout};
use crate::{Deadline, at_exit};

const LONGEST_REPLY: usize = 4096;

static CLIENT: OnceLock<Result<Client>> = OnceLock::new();

pub(super) struct Client {
    socket: OwnedFd,
    rank: usize,
    size: usize,
    /// The name of the job's key space.
    space: String,
}

impl Client {
    pub(super) fn get(deadline: &Deadline<'_>) -> Result<&'static Self> {
        CLIENT.get_or_init(|| Self::open(deadline)).as_ref().map_err(Clone::clone)
    }

    fn open(deadline: &Deadline<'_>) -> Result<Self> {
        // SAFETY: copying a descriptor is harmless whatever the number names.
        let copy = unsafe { libc::fcntl(number("PMI_FD")? as i32, libc::F_DUPFD_CLOEXEC, 0) };
        if copy < 0 {
            return Err(std::io::Error::last_os_error()).context("use the launcher's PMI_FD");
        }
        // SAFETY: the copy is new, and so ours alone.
        let socket = unsafe { OwnedFd::from_raw_fd(copy) };
        let mut client =
            Self { socket, rank: number("PMI_RANK")?, size: number("PMI_SIZE")?, space: String::new() };
        client.ask("cmd=init pmi_version=1 pmi_subversion=1", deadline)?;
        client.space = field(&client.ask("cmd=get_my_kvsname", deadline)?, "kvsname")?.to_owned();
        // A launcher treats an exit without `finalize` as a crash.
        at_exit(|| {
            let brief = Settings { timeout: Some(Duration::from_secs(2)), ..Settings::default() };
            if let Some(Ok(client)) = CLIENT.get() {
                let _ = client.ask("cmd=finalize", &Deadline::new(&brief, None));
            }
        });
        Ok(client)
    }

    fn ask(&self, request: &str, deadline: &Deadline<'_>) -> Result<String> {
        send(&self.socket, format!("{request}\n").as_bytes(), SendFlags::NOSIGNAL)
            .context("write to PMI_FD")?;
        let mut reply = Vec::new();
        while !reply.ends_with(b"\n") {
            deadline.check(|| ALL_RANKS.into())?;
            poll_timeout(&mut [PollFd::new(&self.socket, PollFlags::IN)], POLL_INTERVAL)?;
            let mut bytes = [0; 1024];
            match recv(&self.socket, &mut bytes, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                Ok((0, _)) => return Err(error!(PeerLost, "the launcher closed PMI_FD")),
                received => reply.extend(&bytes[..received.context("read from PMI_FD")?.0]),
            }
            ensure!(
                reply.len() <= LONGEST_REPLY,
                System,
                "the launcher's PMI reply is over {LONGEST_REPLY} bytes"
            );
        }
        let reply = String::from_utf8_lossy(&reply).trim().to_owned();
        // Some replies have no `rc`.
        ensure!(
            field(&reply, "rc").unwrap_or("0") == "0",
            System,
            "the launcher refused a PMI request: {reply}"
        );
        Ok(reply)
    }
}

fn field<'a>(reply: &'a str, key: &str) -> Result<&'a str> {
    let value = reply.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
    value.ok_or_else(|| error!(System, "the launcher's PMI reply has no {key}: {reply}"))
}

impl Store for Client {
    fn place(&self) -> (usize, usize) {
        (self.rank, self.size)
    }

    fn publish(&self, address: &str, deadline: &Deadline<'_>) -> Result<()> {
        self.ask(
            &format!("cmd=put kvsname={} key=allfold-{} value={address}", self.space, self.rank),
            deadline,
        )?;
        self.ask("cmd=barrier_in", deadline).map(drop)
    }

    fn look_up(&self, rank: usize, deadline: &Deadline<'_>) -> Result<String> {
        let reply = self.ask(&format!("cmd=get kvsname={} key=allfold-{rank}", self.space), deadline)?;
        field(&reply, "value").map(str::to_owned)
    }
}
