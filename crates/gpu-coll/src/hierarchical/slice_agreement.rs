//! Finds, without blocking, the least and the greatest of the slices that the ranks propose for a call.
//!
//! It is one all-reduce with the maximum, of the slice and of its complement, which gives the minimum too.

use std::ops::RangeInclusive;

use allfold_coll::Communicator;
use allfold_coll::raw::{self, Call, Request};
use allfold_core::{DataType, ReduceOp, Result};

pub(super) struct SliceAgreement {
    /// It comes first, to be dropped before its buffer.
    request: Request,
    words: Vec<u64>,
}

impl SliceAgreement {
    /// Collective over `comm`.
    pub(super) fn start(comm: &Communicator, slice: usize) -> Result<Self> {
        let mut words = vec![slice as u64, !(slice as u64)];
        let data = words.as_mut_ptr().cast();
        let call = Call::all_reduce(data, data, words.len(), DataType::U64, ReduceOp::Max);
        // SAFETY: the words are on the heap, outlive the request, and are read only once it is complete.
        Ok(Self { request: unsafe { raw::start(comm, call) }?, words })
    }

    /// The range of the proposals, or `None` until all ranks have come.
    pub(super) fn poll(&mut self) -> Result<Option<RangeInclusive<usize>>> {
        Ok(self.request.test()?.then(|| !self.words[1] as usize..=self.words[0] as usize))
    }
}
