//! Where a door is, and the secret that opens it.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::sync::LazyLock;

use allfold_base::{Context, Result, ensure, error};
use serde::{Deserialize, Serialize};

/// Begins every card and every handshake.
pub(crate) const MAGIC: [u8; 6] = *b"allfld";
/// The version of all that ranks say to each other, through sockets and through shared memory.
pub(crate) const VERSION: u16 = 2;

/// All that is needed to connect to one listener.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Card {
    pub(crate) secret: [u8; 16],
    /// Names the door's Unix socket, and is what the door greets with. It is not secret.
    pub(crate) door: u64,
    /// The node on which that socket can be reached.
    pub(crate) node: u64,
    /// Whether the door may open only after the card has been read.
    pub(crate) opens_later: bool,
    pub(crate) port: u16,
    /// Best first. Empty if the door serves its own node only.
    pub(crate) addresses: Vec<IpAddr>,
}

impl Card {
    /// Bytes in an encoded card.
    pub const BYTES: usize = 128;

    /// A card for a new door that serves this node only.
    pub(crate) fn random() -> Result<Self> {
        let (mut secret, mut door) = ([0; 16], [0; 8]);
        for bytes in [&mut secret[..], &mut door] {
            let flags = rustix::rand::GetRandomFlags::empty();
            rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut *bytes, flags))
                .context("make a secret")?;
        }
        let door = u64::from_ne_bytes(door);
        Ok(Self { secret, door, node: this_node(), opens_later: false, port: 0, addresses: Vec::new() })
    }

    /// The card of a door on this node that all who hold `self` can work out, with no exchange.
    pub(crate) fn derived(&self, purpose: u64, rank: usize) -> Self {
        let door = digest((self.secret, self.door, purpose, rank));
        Self { door, node: this_node(), opens_later: true, port: 0, addresses: Vec::new(), ..*self }
    }

    /// Encodes the card, with as many of its addresses as fit.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        let mut card = self.clone();
        while postcard::to_slice(&(MAGIC, VERSION.to_le_bytes(), &card), &mut bytes).is_err() {
            card.addresses.pop();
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

impl fmt::Debug for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Card")
            .field("port", &self.port)
            .field("addresses", &self.addresses)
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

pub(crate) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Equal for processes under one kernel, which compete for its CPUs.
pub(crate) fn this_kernel() -> u64 {
    // Read once: a process that later has no descriptor to spare must not seem to have moved.
    static KERNEL: LazyLock<u64> =
        LazyLock::new(|| digest(std::fs::read("/proc/sys/kernel/random/boot_id").ok()));
    *KERNEL
}

/// Equal for processes that can use each other's Unix sockets and process ids.
pub(crate) fn this_node() -> u64 {
    let namespace = |kind| std::fs::read_link(format!("/proc/thread-self/ns/{kind}")).ok();
    let user = rustix::process::geteuid().as_raw();
    digest((this_kernel(), allfold_host::hostname(), namespace("net"), namespace("pid"), user))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_card_keeps_its_best_addresses_when_not_all_fit() {
        let addresses: Vec<IpAddr> = (0..40).map(|i| [127, 0, 0, i].into()).collect();
        let card = Card { addresses: addresses.clone(), ..Card::random().unwrap() };
        let read = Card::from_text(&card.to_text()).unwrap();
        assert!(read.addresses.len() > 12 && addresses.starts_with(&read.addresses));
        assert_eq!((read.secret, read.door), (card.secret, card.door));
    }

    #[test]
    fn another_version_is_refused_with_both() {
        let mut bytes = Card::random().unwrap().to_bytes();
        bytes[MAGIC.len()] = 9;
        let message = Card::from_bytes(&bytes).unwrap_err().to_string();
        assert!(
            message.contains("version 9") && message.contains(&format!("version {VERSION}")),
            "{message}"
        );
    }

    proptest! {
        #[test]
        fn any_bytes_give_an_error_or_a_card_that_encodes(tail: Vec<u8>) {
            let bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &tail].concat();
            if let Ok(card) = Card::from_bytes(&bytes) {
                prop_assert_eq!(Card::from_bytes(&card.to_bytes()).unwrap().secret, card.secret);
            }
        }
    }
}
