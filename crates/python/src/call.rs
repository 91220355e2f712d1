//! A call on a communicator, described in the same way for the host and for a GPU.

use std::ops::Range;

use allfold::ReduceOp;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::Elements;

/// A collective, a send or a receive, with all arguments but its buffers. Those with `counts` are the `_v` forms.
#[derive(Clone, Copy)]
pub(crate) enum Operation<'a> {
    AllReduce { op: ReduceOp },
    Reduce { op: ReduceOp, root: usize },
    Broadcast { root: usize },
    AllGather { counts: Option<&'a [usize]> },
    ReduceScatter { op: ReduceOp, counts: Option<&'a [usize]> },
    Gather { root: usize, counts: Option<&'a [usize]> },
    Scatter { root: usize, counts: Option<&'a [usize]> },
    AllToAll,
    AllToAllV { send_counts: &'a [usize], recv_counts: &'a [usize] },
    Send { peer: usize },
    Recv { peer: usize },
}

/// An operation with its buffers. They have the same type and place, and an unused one is empty.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub operation: Operation<'a>,
    pub send: Elements,
    pub recv: Elements,
    /// Whether the buffers overlap. They then form one of NCCL's in-place layouts.
    pub is_in_place: bool,
}

/// One of several sends and receives that progress together.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub is_send: bool,
    pub data: Elements,
    pub peer: usize,
}

impl<'a> Call<'a> {
    /// Fails if the buffers overlap in any other way than an in-place call allows on `rank` of `size`.
    pub(crate) fn new(
        operation: Operation<'a>,
        send: Elements,
        recv: Elements,
        rank: usize,
        size: usize,
    ) -> PyResult<Self> {
        let call = Self { operation, send, recv, is_in_place: send.overlap(recv) };
        if !call.is_in_place {
            return Ok(call);
        }
        let is_valid = match operation {
            Operation::AllGather { counts } | Operation::Gather { counts, .. } => {
                own_block(recv, counts, rank, size) == Some(send.bytes())
            }
            Operation::ReduceScatter { counts, .. } | Operation::Scatter { counts, .. } => {
                own_block(send, counts, rank, size) == Some(recv.bytes())
            }
            Operation::AllToAllV { send_counts, recv_counts } => {
                send_counts == recv_counts && send.bytes() == recv.bytes()
            }
            _ => send.bytes() == recv.bytes(),
        };
        if !is_valid {
            return Err(PyValueError::new_err(
                "the arrays overlap, but not as in a call in place: either they are the same, or the smaller is \
                 this rank's block of the larger",
            ));
        }
        Ok(call)
    }
}

/// The addresses of the block of `rank` in `all`, whose blocks have `counts` elements or are equal.
fn own_block(all: Elements, counts: Option<&[usize]>, rank: usize, size: usize) -> Option<Range<usize>> {
    let (start, len) = match counts {
        None => (rank * (all.len / size), all.len / size),
        Some(counts) => {
            let start = counts.get(..rank)?.iter().try_fold(0usize, |sum, &count| sum.checked_add(count))?;
            (start, *counts.get(rank)?)
        }
    };
    let fits = start.checked_add(len)? <= all.len;
    fits.then(|| Elements { address: all.address + start * all.dtype.size(), len, ..all }.bytes())
}
