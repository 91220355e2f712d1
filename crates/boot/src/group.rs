//! Agreement among the ranks of a communicator, while it forms or later.

use allfold_base::{Error, Result, error};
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

    /// Makes every rank's calls fail with `cause`.
    fn fail(&self, cause: &Error);
}

/// Every rank's value, or on every rank the error of the first that has one.
pub fn agree<T: Serialize + DeserializeOwned>(group: &dyn Group, mine: Result<T>) -> Result<Vec<T>> {
    let blame = |rank: usize, cause: Error| match cause.rank() {
        Some(_) => cause,
        None => {
            Error::new(cause.kind(), format!("{}: {cause}", group.topology().describe(rank))).with_rank(rank)
        }
    };
    let all = group.all_gather(encode(&mine))?;
    all.iter()
        .enumerate()
        .map(|(rank, bytes)| decode::<Result<T>>(bytes)?.map_err(|cause| blame(rank, cause)))
        .collect()
}

/// The bytes that stand for `value` between ranks.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always encodes")
}

/// The inverse of [`encode`].
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| error!(Mismatch, "a rank sent a malformed message: {cause}"))
}
