//! Agreement: turns one rank's failure, or a difference between the ranks' arguments, into the same error on
//! every rank. Success costs one small all-reduce. The details are gathered only if that shows a need.

use allfold_bootstrap::all_gather_result;
use allfold_core::{Error, ReduceOp, Result};
use allfold_engine::current_api_call;
use smallvec::SmallVec;

use crate::{Communicator, raw};

/// One of two ranks that differ in a value.
#[derive(Debug)]
pub struct Dissenter {
    /// Its number in messages.
    pub rank: usize,
    /// The program's call that it is in, or "".
    pub call: String,
    /// Its value.
    pub value: i64,
}

/// Returns this rank's value if every rank has succeeded, and otherwise the same error on every rank. Collective.
pub fn agree<V>(comm: &Communicator, outcome: Result<V>) -> Result<V> {
    agree_on(comm, &[0], outcome, |_, _| unreachable!("all ranks have the same value"))
}

/// As [`agree`], but it also fails unless all ranks pass the same `values`. `explain` makes that error from the
/// index of a value, the first rank, and one that differs from it.
pub fn agree_on<V>(
    comm: &Communicator,
    values: &[i64],
    outcome: Result<V>,
    explain: impl FnOnce(usize, [Dissenter; 2]) -> Error,
) -> Result<V> {
    // The maximum of a value's complement is the complement of its minimum.
    let mut maxima: SmallVec<[i64; 8]> = values.iter().flat_map(|&value| [value, !value]).collect();
    maxima.push(outcome.is_err().into());
    comm.all_reduce_in_place(&mut maxima, ReduceOp::Max)?;
    let has_failure = maxima.pop() == Some(1);
    let differing = maxima.chunks(2).position(|extremes| extremes[0] != !extremes[1]);
    if !has_failure && differing.is_none() {
        return outcome;
    }
    let index = differing.unwrap_or(0);
    let own = outcome.map(|_| (current_api_call().unwrap_or_default().to_owned(), values[index]));
    let all = all_gather_result(&raw::oob(comm), own)?;
    let other = all.iter().position(|(_, value)| *value != all[0].1).unwrap_or(0);
    let dissenters = [0, other].map(|rank| Dissenter {
        rank: raw::topology(comm).user_rank(rank),
        call: all[rank].0.clone(),
        value: all[rank].1,
    });
    let rank = dissenters[1].rank;
    Err(explain(index, dissenters).with_rank(rank))
}
