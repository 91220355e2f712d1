//! Ranks that are in `shmem_finalize`. Such a rank is alive, and serves accesses until its last barrier is
//! over, but its program makes no more calls. A rank that waits for one would wait for ever.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use allfold_core::{Error, ErrorKind, Result};

use crate::Engine;

/// How often [`Engine::finalize_check`] asks a rank of another node.
const QUERY_INTERVAL: Duration = Duration::from_millis(250);

impl Engine {
    /// Says that this rank's next collective is its final barrier, and that its accesses are complete.
    pub fn begin_finalizing(&self) {
        self.related().set_final_call(self.node.own().calls() + 1);
    }

    /// If `rank` is known to be in a final barrier that this rank has not reached: how many collectives
    /// it has begun on this communicator. For a rank of another node, that takes an earlier query.
    pub(crate) fn calls_if_finalizing(&self, rank: usize) -> Option<u64> {
        let (final_call, calls) = match self.topology().local_index(rank) {
            Some(local) => (self.node.rank_state(local).final_call(), self.node.rank_state(local).calls()),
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

    /// A check for a rank that waits for `rank` to form a communicator. It fails once `rank` is finalising.
    pub fn finalize_check(&self, rank: usize) -> impl Fn() -> Result<()> + Sync {
        let last_query = Mutex::new(Instant::now());
        let call = crate::current_api_call().unwrap_or("the first call on a team");
        move || {
            if self.calls_if_finalizing(rank).is_some() {
                return Err(self.finalized_too_early(rank, call));
            }
            let mut last_query = last_query.lock().unwrap_or_else(PoisonError::into_inner);
            if let (Some(net), None) = (&self.net, self.topology().local_index(rank))
                && last_query.elapsed() > QUERY_INTERVAL
            {
                *last_query = Instant::now();
                net.query(rank);
            }
            Ok(())
        }
    }
}
