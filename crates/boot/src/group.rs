//! Agreement among the ranks of a communicator, while it forms or later.

use allfold_base::{Error, ErrorKind, Result, error, reword};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Topology;

/// Ranks that can exchange small messages.
pub trait Group {
    /// Where the ranks are.
    fn topology(&self) -> &Topology;

    /// Every rank's `mine`, in rank order. The lengths may differ.
    fn all_gather(&self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// Fails if the group has. A wait on anything but the group calls this between naps.
    fn check(&self) -> Result<()>;

    /// Makes every rank's calls fail with `cause`, unless there was an earlier one.
    fn fail(&self, cause: &Error);

    /// Fails the group because this rank cannot go on, and returns the group's first cause.
    fn give_up(&self, cause: Error) -> Error {
        let topology = self.topology();
        let cause = blame(cause, topology.alias(topology.rank()), topology.host_of(topology.rank()));
        self.fail(&cause);
        self.check().err().unwrap_or(cause)
    }
}

/// Says where `cause` arose, unless it already names a rank.
pub(crate) fn blame(cause: Error, rank: usize, host: &str) -> Error {
    match cause.rank() {
        Some(_) => cause,
        None => reword(&cause, format!("rank {rank} on {host}: {cause}")).with_rank(rank),
    }
}

/// As [`blame`], if `cause` is a lack of something.
pub(crate) fn blame_lack(cause: Error, rank: usize, host: &str) -> Error {
    let is_lack = matches!(cause.kind(), ErrorKind::System | ErrorKind::OutOfMemory);
    if is_lack { blame(cause, rank, host) } else { cause }
}

/// Every rank's value, or on every rank the same error: the first, but one that only follows from
/// a peer's giving up comes last.
pub fn agree<T: Serialize + DeserializeOwned>(group: &dyn Group, mine: Result<T>) -> Result<Vec<T>> {
    let outcomes = group
        .all_gather(encode(&mine))?
        .iter()
        .map(|bytes| decode(bytes))
        .collect::<Result<Vec<Result<T>>>>()?;
    let failures =
        outcomes.iter().enumerate().filter_map(|(rank, outcome)| Some((rank, outcome.as_ref().err()?)));
    match failures.min_by_key(|(_, cause)| cause.kind() == ErrorKind::PeerLost) {
        Some((rank, cause)) => {
            Err(blame(cause.clone(), group.topology().alias(rank), group.topology().host_of(rank)))
        }
        None => outcomes.into_iter().collect(),
    }
}

/// The bytes that stand for `value` between ranks.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always encodes")
}

/// The inverse of [`encode`].
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| error!(Mismatch, "a rank sent a malformed message: {cause}"))
}
