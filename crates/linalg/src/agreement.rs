//! Error agreement: turns one rank's failure, or a mismatch between the ranks' calls, into an error on every
//! rank.

use std::hash::{DefaultHasher, Hash, Hasher};

use allfold_coll::{Communicator, raw};
use allfold_core::{ReduceOp, Result, error};

/// Returns this rank's value if every rank succeeded, and otherwise the same error on every rank. Collective.
///
/// Success costs one small all-reduce. The errors are gathered only if that shows a failure.
pub fn all_gather_result<V>(comm: &Communicator, outcome: Result<V>) -> Result<V> {
    confirm(comm, (), outcome)
}

/// As [`all_gather_result`], but it also fails unless all ranks pass the same `call`. Collective.
pub(crate) fn confirm<V>(comm: &Communicator, call: impl Hash, outcome: Result<V>) -> Result<V> {
    let mut hasher = DefaultHasher::new();
    call.hash(&mut hasher);
    let mine = hasher.finish();
    let mut votes = [mine, !mine, outcome.is_err().into()];
    comm.all_reduce_in_place(&mut votes, ReduceOp::Max)?;
    if votes == [mine, !mine, 0] {
        return outcome;
    }
    let calls = allfold_bootstrap::all_gather_result(&raw::oob(comm), outcome.map(|_| mine))?;
    let other = calls.iter().position(|&call| call != calls[0]).unwrap_or(0);
    let [first, other] = [0, other].map(|rank| raw::topology(comm).user_rank(rank));
    Err(error!(
        Mismatch,
        "rank {first} and rank {other} differ in the call, or in its sizes, layouts, type or limit"
    )
    .with_rank(other))
}
