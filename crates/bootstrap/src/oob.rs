//! Out-of-band collectives: small exchanges among a communicator's ranks, during start-up or later.

use allfold_core::{Error, ErrorKind, Result, error, reword};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Topology;

/// Ranks that can exchange small messages.
pub trait OobCollective {
    /// Where the ranks are.
    fn topology(&self) -> &Topology;

    /// Every rank's `mine`, in rank order. The lengths may differ.
    fn all_gather(&self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// Fails if the group has failed. Code that waits for anything else calls this between polls.
    fn check(&self) -> Result<()>;

    /// Makes every rank's calls fail with `cause`, unless there was an earlier one.
    fn fail(&self, cause: &Error);

    /// Fails the group because this rank cannot go on, and returns the group's first cause.
    fn give_up(&self, cause: Error) -> Error {
        let topology = self.topology();
        let cause =
            attribute_to(cause, topology.user_rank(topology.rank()), topology.host_of(topology.rank()));
        self.fail(&cause);
        self.check().err().unwrap_or(cause)
    }
}

/// Adds "rank 3 on node7" to `cause`, unless it already names a rank.
pub(crate) fn attribute_to(cause: Error, rank: usize, host: &str) -> Error {
    match cause.rank() {
        Some(_) => cause,
        None => reword(&cause, format!("rank {rank} on {host}: {cause}")).with_rank(rank),
    }
}

/// As [`attribute_to`], but only if `cause` is a shortage of memory or of another system resource.
pub(crate) fn tag_resource_error(cause: Error, rank: usize, host: &str) -> Error {
    let is_resource_error = matches!(cause.kind(), ErrorKind::System | ErrorKind::OutOfMemory);
    if is_resource_error { attribute_to(cause, rank, host) } else { cause }
}

/// All-gathers a `Result`. It returns every rank's value, or the same error on every rank.
///
/// That error is the lowest rank's. A `PeerLost` error is chosen only if there is no other, since it usually
/// follows from one.
pub fn all_gather_result<T: Serialize + DeserializeOwned>(
    oob: &dyn OobCollective,
    mine: Result<T>,
) -> Result<Vec<T>> {
    let outcomes = oob
        .all_gather(encode(&mine))?
        .iter()
        .map(|bytes| decode(bytes))
        .collect::<Result<Vec<Result<T>>>>()?;
    let failures =
        outcomes.iter().enumerate().filter_map(|(rank, outcome)| Some((rank, outcome.as_ref().err()?)));
    match failures.min_by_key(|(_, cause)| cause.kind() == ErrorKind::PeerLost) {
        Some((rank, cause)) => {
            Err(attribute_to(cause.clone(), oob.topology().user_rank(rank), oob.topology().host_of(rank)))
        }
        None => outcomes.into_iter().collect(),
    }
}

/// Serialises `value` for another rank.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always encodes")
}

/// The inverse of [`encode`].
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| error!(Mismatch, "a rank sent a malformed message: {cause}"))
}
