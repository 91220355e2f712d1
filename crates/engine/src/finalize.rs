//! Ranks that are in `shmem_finalize`. Such a rank is alive, and serves accesses until its last barrier is
//! over, but its program makes no more calls. A rank that waits for one would wait for ever.

use allfold_core::{Error, ErrorKind};

use crate::Engine;

impl Engine {
    /// Says that this rank's next collective is its final barrier, and that its accesses are complete.
    pub fn begin_finalizing(&self) {
        self.related().set_final_call(self.shm.own().calls() + 1);
    }

    /// If `rank` is known to be in a final barrier that this rank has not reached: how many collectives
    /// it has begun on this communicator. For a rank of another node, that takes an earlier query.
    pub(crate) fn calls_if_finalizing(&self, rank: usize) -> Option<u64> {
        let (final_call, calls) = match self.topology().local_index(rank) {
            Some(local) => (self.shm.rank_state(local).final_call(), self.shm.rank_state(local).calls()),
            None => self
                .net
                .as_ref()?
                .status_report(rank)
                .map(|status_report| (status_report.final_call, status_report.calls))?,
        };
        // An older number is from before the program was initialised again.
        (final_call > self.related().calls_in_root()?).then_some(calls)
    }

    pub(crate) fn finalized_too_early(&self, rank: usize, call: &str) -> Error {
        let own = self.topology().user_rank(self.topology().rank());
        self.topology().peer_error(
            rank,
            ErrorKind::PeerLost,
            format_args!("finalised while rank {own} awaited it in {call}"),
        )
    }
}
