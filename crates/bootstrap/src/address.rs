//! The address of a rank's bootstrap listener, with the secret that it asks for. A unique id is such an
//! address.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::sync::LazyLock;

use allfold_core::{Context, Result, ensure, error};
use serde::{Deserialize, Serialize};

/// The first bytes of every encoded address and of every handshake.
pub(crate) const MAGIC: [u8; 6] = *b"allfld";
/// The protocol version. It covers the messages on sockets and the layout of shared memory.
pub(crate) const VERSION: u16 = 7;

/// All that is needed to connect to one listener.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootstrapAddress {
    pub(crate) secret: [u8; 16],
    /// Names the listener's Unix socket, and is sent in its greeting. It is not secret.
    pub(crate) listener_id: u64,
    /// Says which of the start-ups that use the listener a connection is for.
    pub(crate) token: u64,
    /// The node on which that socket can be reached.
    pub(crate) node: u64,
    /// Whether the listener may not exist yet, so that a refused connection is worth retrying.
    pub(crate) opens_later: bool,
    pub(crate) port: u16,
    /// The fastest interface first. Empty if the listener serves only its own node.
    pub(crate) ips: Vec<IpAddr>,
}

impl BootstrapAddress {
    /// The length of an encoded address.
    pub const BYTES: usize = 128;

    /// A new random address, for a listener that serves only this node.
    pub(crate) fn random() -> Result<Self> {
        Ok(Self {
            secret: random_bytes()?,
            listener_id: random_id()?,
            token: 0,
            node: this_node(),
            opens_later: false,
            port: 0,
            ips: Vec::new(),
        })
    }

    /// The same listener's address, for another start-up.
    pub(crate) fn with_token(&self, token: u64) -> Self {
        Self { token, ..self.clone() }
    }

    /// An address on this node that every holder of `self` can compute, without communicating. `number`
    /// counts the jobs that they have formed this way.
    pub(crate) fn derived(&self, number: u64, rank: usize) -> Self {
        let listener_id = digest((self.secret, self.listener_id, number, rank));
        Self {
            listener_id,
            token: number,
            node: this_node(),
            opens_later: true,
            port: 0,
            ips: Vec::new(),
            ..*self
        }
    }

    /// Encodes the address, with as many of its IP addresses as fit.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        let mut address = self.clone();
        while postcard::to_slice(&(MAGIC, VERSION.to_le_bytes(), &address), &mut bytes).is_err() {
            address.ips.pop();
            bytes.fill(0);
        }
        bytes
    }

    /// Decodes what [`Self::to_bytes`] made.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let foreign = || error!(InvalidArgument, "this is not a unique id made by allfold");
        let (version, rest) =
            bytes.strip_prefix(&MAGIC).and_then(<[u8]>::split_first_chunk).ok_or_else(foreign)?;
        check_version(u16::from_le_bytes(*version), "the unique id's maker")?;
        postcard::from_bytes(rest).map_err(|_| foreign())
    }

    pub(crate) fn to_text(&self) -> String {
        hex::encode(self.to_bytes())
    }

    pub(crate) fn from_text(text: &str) -> Result<Self> {
        Self::from_bytes(&hex::decode(text).unwrap_or_default())
    }
}

impl fmt::Debug for BootstrapAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BootstrapAddress")
            .field("port", &self.port)
            .field("addresses", &self.ips)
            .finish_non_exhaustive()
    }
}

pub(crate) fn check_version(theirs: u16, whose: impl fmt::Display) -> Result<()> {
    ensure!(
        theirs == VERSION,
        Mismatch,
        "{whose} speaks version {theirs} of allfold's protocol, and this rank version {VERSION}: use one release"
    );
    Ok(())
}

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[..], flags)).context("make a secret")?;
    Ok(bytes)
}

/// A number that nothing else has, as far as chance allows.
pub fn random_id() -> Result<u64> {
    random_bytes().map(u64::from_ne_bytes)
}

/// A 64-bit hash that is the same on every rank.
pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Equal for processes under one kernel, which compete for its CPUs.
pub(crate) fn this_kernel() -> u64 {
    // Read only once. If a later read failed for lack of descriptors, the process would seem to be on another
    // machine.
    static KERNEL: LazyLock<u64> =
        LazyLock::new(|| digest(std::fs::read("/proc/sys/kernel/random/boot_id").ok()));
    *KERNEL
}

/// Equal for processes that can use each other's Unix sockets and process ids.
pub(crate) fn this_node() -> u64 {
    let namespace = |kind| std::fs::read_link(format!("/proc/thread-self/ns/{kind}")).ok();
    let user = rustix::process::geteuid().as_raw();
    digest((this_kernel(), allfold_sys::hostname(), namespace("net"), namespace("pid"), user))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_address_keeps_its_best_ips_when_not_all_fit() {
        let ips: Vec<IpAddr> = (0..40).map(|i| [127, 0, 0, i].into()).collect();
        let address = BootstrapAddress { ips: ips.clone(), ..BootstrapAddress::random().unwrap() };
        let read = BootstrapAddress::from_text(&address.to_text()).unwrap();
        assert!(read.ips.len() > 12 && ips.starts_with(&read.ips));
        assert_eq!((read.secret, read.listener_id), (address.secret, address.listener_id));
    }

    #[test]
    fn another_version_is_refused_with_both() {
        let mut bytes = BootstrapAddress::random().unwrap().to_bytes();
        bytes[MAGIC.len()] = 9;
        let message = BootstrapAddress::from_bytes(&bytes).unwrap_err().to_string();
        assert!(
            message.contains("version 9") && message.contains(&format!("version {VERSION}")),
            "{message}"
        );
    }

    proptest! {
        #[test]
        fn any_bytes_give_an_error_or_an_address_that_encodes(tail: Vec<u8>) {
            let bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &tail].concat();
            if let Ok(address) = BootstrapAddress::from_bytes(&bytes) {
                prop_assert_eq!(BootstrapAddress::from_bytes(&address.to_bytes()).unwrap().secret, address.secret);
            }
        }
    }
}
