//! Making one rank's failure, or a difference between the ranks' calls, an error on all.

use std::hash::{DefaultHasher, Hash, Hasher};

use allfold_base::{ReduceOp, Result, error};
use allfold_coll::{Communicator, raw};

/// This rank's value, or on every rank the error that [`allfold_boot::agree`] chooses. That gathers from
/// all ranks, so it is called only after a vote has shown a failure. Collective.
pub fn agree<V>(comm: &Communicator, outcome: Result<V>) -> Result<V> {
    confirm(comm, (), outcome)
}

/// As [`agree`], but it also fails unless all ranks give the same `call`. Collective.
pub(crate) fn confirm<V>(comm: &Communicator, call: impl Hash, outcome: Result<V>) -> Result<V> {
    let mut hasher = DefaultHasher::new();
    call.hash(&mut hasher);
    let mine = hasher.finish();
    let mut votes = [mine, !mine, outcome.is_err().into()];
    comm.all_reduce_in_place(&mut votes, ReduceOp::Max)?;
    if votes == [mine, !mine, 0] {
        return outcome;
    }
    let calls = allfold_boot::agree(&raw::group(comm), outcome.map(|_| mine))?;
    let other = calls.iter().position(|&call| call != calls[0]).unwrap_or(0);
    let [first, other] = [0, other].map(|rank| raw::topology(comm).alias(rank));
    Err(error!(
        Mismatch,
        "rank {first} and rank {other} differ in the call, or in its sizes, layouts, type or limit"
    )
    .with_rank(other))
}
