//! Checks, without blocking, that the proxy threads of all ranks have the same call.
//!
//! It is one all-reduce with the maximum, of each word and of its complement, which gives the minimum too.

use std::sync::atomic::Ordering::Relaxed;

use allfold_coll::Communicator;
use allfold_coll::raw::{self, Call, Request};
use allfold_core::{Error, Result, error};

use crate::call::describe_mismatch;
use crate::layout::Flag128;
use crate::proxy::Counters;

pub(crate) struct Agreement {
    /// It comes first, to be dropped before its buffer.
    request: Request,
    /// The two words of the signature and the proposal, each with its complement.
    words: Vec<[u64; 2]>,
    signature: Flag128,
}

/// The least and the greatest of the numbers that the ranks have proposed.
pub(crate) struct Proposals {
    pub least: u64,
    pub greatest: u64,
}

impl Agreement {
    /// Collective over `comm`. The ranks' proposals may differ.
    pub(crate) fn start(comm: &Communicator, signature: Flag128, proposal: u64) -> Result<Self> {
        let mut words = [signature[0], signature[1], proposal].map(|word| [word, !word]).to_vec();
        let call = Call::internal_maximum(words.as_mut_ptr().cast(), 2 * words.len());
        // SAFETY: the words are on the heap, outlive the request, and are read only once it is complete.
        Ok(Self { request: unsafe { raw::start(comm, call) }?, words, signature })
    }

    /// `None` until all ranks have come. Fails if their signatures differ.
    pub(crate) fn poll(&mut self, comm: &Communicator, counters: &Counters) -> Result<Option<Proposals>> {
        if !self.request.test()? {
            return Ok(None);
        }
        if self.words[..2].iter().any(|&[greatest, complement]| greatest != !complement) {
            return Err(self.name_a_dissenter(comm, counters.calls.load(Relaxed))?);
        }
        let [greatest, complement] = self.words[2];
        Ok(Some(Proposals { least: !complement, greatest }))
    }

    /// Every rank has found the mismatch, so all call this together.
    #[cold]
    fn name_a_dissenter(&self, comm: &Communicator, earlier_calls: u64) -> Result<Error> {
        let mut words = vec![0; 2 * comm.size()];
        comm.all_gather(&self.signature, &mut words)?;
        let (all, ours) = (words.as_chunks::<2>().0, self.signature);
        let peer = all.iter().position(|&theirs| theirs != ours).expect("the signatures differ");
        let message = describe_mismatch(earlier_calls, (comm.rank(), ours), (peer, all[peer]));
        Ok(error!(Mismatch, "{message}").with_rank(peer))
    }
}
