//! Stall detection: finds out why a wait makes no progress. A rank may disagree on the call, may have left,
//! or may be late.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_bootstrap::{WARNING_INTERVAL, name_ranks};
use allfold_core::{Error, ErrorKind, Result, error};
use allfold_transport::ShmContext;

use crate::api_call::describe_call;
use crate::mismatch::{first_disagreement, forgotten_disagreement, has_forgotten};
use crate::queue::{Blocked, Queue, Sequence};
use crate::related::RelatedComms;
use crate::signature::call_number;
use crate::threads::{StuckThread, is_only_thread};
use crate::{Engine, Signature};

/// Who can end a wait on memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// This rank of another node, which serves accesses whatever its program is doing.
    Progress(usize),
    /// A call that this rank's program has yet to make.
    Rank(usize),
    /// A call of any other rank, or any other thread of this process.
    AnyRank,
    /// Another thread of this process.
    OtherThread,
    /// Anything, such as a GPU kernel.
    Unknown,
}

/// The first check comes this long into a wait. The intervals then grow to `LONGEST_INTERVAL`.
const FIRST_CHECK: Duration = Duration::from_millis(2);
const LONGEST_INTERVAL: Duration = Duration::from_millis(100);
/// The least time before, and between, status queries to ranks of other nodes.
const QUERY_INTERVAL: Duration = Duration::from_millis(40);
/// How long a departure is held back before it is reported. It may be the result of a failure whose report is
/// still on the control plane.
const GRACE: Duration = Duration::from_millis(200);
/// The most ranks that are asked at once.
const QUERIES: usize = 8;

/// The state of one wait between checks. All times are since its last progress.
#[derive(Default)]
pub(crate) struct StallDetector {
    next: Duration,
    last_query: Duration,
    /// An awaited rank that had left at this time. The wait has polled again since, so it has seen all that
    /// the rank sent.
    gone: Option<(usize, Duration)>,
    /// When an awaited rank was first seen to be far beyond the call.
    overtaken_at: Option<Duration>,
    /// An awaited rank that was finalising at the last check. The wait has polled again since.
    finalizing: Option<usize>,
    /// For a wait on any rank: all other ranks below this one have left, or are finalising.
    left_below: usize,
    /// Set once no other rank can end the wait.
    stuck: Option<StuckThread>,
    warnings: u64,
    /// Where the wait has been published, so that it can be withdrawn.
    published: Option<(Arc<ShmContext>, RelatedComms)>,
}

/// A wait whose caller does its own polling.
pub struct PolledWait {
    since: Instant,
    detector: StallDetector,
}

impl PolledWait {
    /// A wait that begins now.
    pub fn begin() -> Self {
        Self { since: Instant::now(), detector: StallDetector::default() }
    }

    /// Call it after each poll that has found nothing. It fails if `awaited` can no longer end the wait in
    /// `call`, or at the timeout.
    pub fn check(&mut self, engine: &Engine, call: &str, awaited: Awaited) -> Result<()> {
        let waited = self.since.elapsed();
        if self.detector.is_due(waited) {
            self.detector.check_wait(engine, call, awaited, waited)
        } else {
            Ok(())
        }
    }
}

impl Drop for StallDetector {
    fn drop(&mut self) {
        if let Some((shm, related)) = &self.published {
            shm.own().set_wait_note("");
            // After a failure, `blocked_on` stays set until it expires. Ranks that wait in a related
            // communicator then still name the right rank.
            if !shm.has_failed() {
                related.set_blocked_on(None);
            }
        }
    }
}

impl StallDetector {
    pub(crate) fn is_due(&self, waited: Duration) -> bool {
        waited >= self.next.max(FIRST_CHECK)
    }

    pub(crate) fn time_left(&self, waited: Duration) -> Duration {
        self.next.saturating_sub(waited)
    }

    /// Fails if the operation `sequence`, which has made no progress for `waited`, can never complete.
    pub(crate) fn check_operation(
        &mut self,
        engine: &Engine,
        queue: &mut Queue,
        sequence: Sequence,
        waited: Duration,
    ) -> Result<()> {
        let Some(Blocked { signature: own_signature, tag, number, senders, receivers }) =
            queue.blocked(sequence)
        else {
            return Ok(());
        };
        let topology = engine.topology();
        let signature = Signature { root: topology.user_rank(own_signature.root), ..own_signature };
        // The collective that it is, or that a send or a receive is part of.
        let collective = match Signature::of(&tag) {
            _ if !signature.operation.is_p2p() => Some((number, signature)),
            Some(whole) if !whole.operation.is_p2p() => {
                Some((call_number(&tag, engine.shm.own().calls()), whole))
            }
            _ => None,
        };
        let (described_number, described) = collective.unwrap_or((number, signature));
        let call = describe_call(engine.shm.own(), described_number, &described);
        if let Some(cause) = first_disagreement(engine, queue) {
            return Err(cause);
        }
        let own = topology.rank();
        if signature.operation.is_p2p() && own_signature.root == own && !queue.has_both_halves_for(own) {
            return Err(error!(
                InvalidUsage,
                "rank {own} waits for itself in {call}: start both halves together"
            ));
        }
        // A rank of this node that has not even begun a collective is the likelier cause.
        let neighbours = topology.local_ranks().iter().enumerate().filter(|_| !signature.operation.is_p2p());
        let absent = neighbours
            .filter(|(local, _)| engine.shm.rank_state(*local).calls() < number)
            .map(|(_, &rank)| rank);
        let awaited = [&senders[..], &receivers].concat();
        if let Some((number, _)) = collective {
            self.check_overtaken(engine, &awaited, number, waited)?;
        }
        let late = [absent.collect(), senders, receivers].into_iter().find(|ranks| !ranks.is_empty());
        if !signature.operation.is_p2p() {
            let never_comes =
                |&rank: &usize| engine.calls_if_finalizing(rank).is_some_and(|calls| calls < number);
            self.check_finalizing(engine, &call, awaited.iter().copied().find(never_comes))?;
        }
        self.check_peers(engine, &call, &awaited, &late.unwrap_or_default(), waited)
    }

    /// Fails if a wait in `call`, which only `awaited` can end, never will.
    pub(crate) fn check_wait(
        &mut self,
        engine: &Engine,
        call: &str,
        awaited: Awaited,
        waited: Duration,
    ) -> Result<()> {
        match awaited {
            Awaited::Progress(rank) => return self.check_peers(engine, call, &[rank], &[rank], waited),
            Awaited::Rank(rank) => {
                self.check_finalizing(engine, call, engine.calls_if_finalizing(rank).map(|_| rank))?;
                return self.check_peers(engine, call, &[rank], &[rank], waited);
            }
            Awaited::AnyRank if waited >= GRACE && self.all_others_have_left(engine) && self.is_stuck() => {
                let (topology, own) = (engine.topology(), engine.topology().rank());
                let others =
                    (0..topology.size()).filter(|&rank| rank != own).map(|rank| topology.user_rank(rank));
                let why = match topology.size() {
                    1 => "there is no other rank".into(),
                    _ => format!("every other rank has left or finalised ({})", name_ranks(others.clone())),
                };
                let cause = error!(PeerLost, "rank {} waits in {call}, but {why}", topology.user_rank(own));
                let cause = others.take(1).fold(cause, Error::with_rank);
                return Err(engine.related().failure().unwrap_or(cause));
            }
            // A thread that is blocked now may yet be woken by another rank.
            Awaited::OtherThread if self.is_stuck() && is_only_thread() => {
                let own = engine.topology().user_rank(engine.topology().rank());
                return Err(error!(InvalidUsage, "rank {own} waits for itself in {call}").with_rank(own));
            }
            _ => {}
        }
        self.check_peers(engine, call, &[], &[], waited)
    }

    /// Fails if an awaited rank has finished collective `number` without this one, and so made another call.
    fn check_overtaken(
        &mut self,
        engine: &Engine,
        awaited: &[usize],
        number: u64,
        waited: Duration,
    ) -> Result<()> {
        let Some(&rank) = awaited.iter().find(|&&rank| has_forgotten(engine, rank, number)) else {
            return Ok(());
        };
        // What it has sent may still be on its way.
        if waited >= *self.overtaken_at.get_or_insert(waited) + GRACE {
            return Err(forgotten_disagreement(engine, rank, number));
        }
        Ok(())
    }

    /// Fails if an awaited rank was finalising at the last check, and remembers `awaited` for the next.
    fn check_finalizing(&mut self, engine: &Engine, call: &str, awaited: Option<usize>) -> Result<()> {
        let Some(rank) = std::mem::replace(&mut self.finalizing, awaited) else { return Ok(()) };
        Err(engine.related().failure().unwrap_or_else(|| engine.finalized_too_early(rank, call)))
    }

    /// Ranks of other nodes are asked only once all of this node have left, and a few at a time.
    fn all_others_have_left(&mut self, engine: &Engine) -> bool {
        let topology = engine.topology();
        let has_left = |rank: usize| {
            rank == topology.rank()
                || engine.health().has_departed(rank)
                || engine.calls_if_finalizing(rank).is_some()
        };
        if !topology.local_ranks().iter().all(|&rank| has_left(rank)) {
            return false;
        }
        let known = self.left_below;
        self.left_below = (known..topology.size()).find(|&rank| !has_left(rank)).unwrap_or(topology.size());
        if let Some(net) = &engine.net {
            // Each rank that turns out to have left makes it worth asking two more.
            let unknown = (self.left_below..topology.size()).filter(|&rank| !has_left(rank));
            for rank in unknown.take(1 + 2 * (self.left_below - known)) {
                net.query(rank);
            }
        }
        self.left_below == topology.size()
    }

    /// Whether no other thread can end the wait either. The first call always returns false, so the condition
    /// has been tested again since the last rank left.
    fn is_stuck(&mut self) -> bool {
        self.stuck.get_or_insert_with(StuckThread::enter).others_are_blocked()
    }

    /// Fails if one of `awaited` has left, or at the timeout. Otherwise warns about `late`, and publishes the
    /// wait.
    fn check_peers(
        &mut self,
        engine: &Engine,
        call: &str,
        awaited: &[usize],
        late: &[usize],
        waited: Duration,
    ) -> Result<()> {
        self.next = waited + (4 * waited).min(LONGEST_INTERVAL);
        let (topology, own) = (engine.topology(), engine.topology().rank());
        let own_user_rank = topology.user_rank(own);
        let departed = awaited.iter().copied().find(|&rank| engine.health().has_departed(rank));
        if departed != self.gone.map(|(rank, _)| rank) {
            self.gone = departed.map(|rank| (rank, waited));
        }
        if let Some((rank, _)) = self.gone.filter(|&(_, since)| waited >= since + GRACE) {
            let what_happened = format_args!("left while rank {own_user_rank} awaited it in {call}");
            let accusation = || topology.peer_error(rank, ErrorKind::PeerLost, what_happened);
            return Err(engine.related().failure().unwrap_or_else(accusation));
        }
        let root_causes = root_causes(engine, late);
        let whom = if root_causes.is_empty() {
            "another rank".into()
        } else {
            name_ranks(root_causes.iter().copied())
        };
        let wait = |seconds: f64| format!("rank {own_user_rank} has waited {seconds} s for {whom} in {call}");
        if let Some(limit) = engine.settings().timeout.filter(|&limit| waited >= limit) {
            let cause = error!(Timeout, "{} (ALLFOLD_TIMEOUT)", wait(limit.as_secs_f64()));
            return Err(root_causes.first().copied().into_iter().fold(cause, Error::with_rank));
        }
        let due = waited.as_secs() / WARNING_INTERVAL.as_secs();
        if std::mem::replace(&mut self.warnings, due) < due {
            allfold_core::warn!(target: "allfold", "{}", wait(waited.as_secs() as f64));
        }
        let note = format!("for {whom} in {call}, for {:.1} s", waited.as_secs_f64());
        let (shm, related) =
            self.published.get_or_insert_with(|| (engine.shm.clone(), engine.related().clone()));
        shm.own().set_wait_note(&note);
        related.set_blocked_on(root_causes.first().copied());
        if let Some(net) = &engine.net
            && waited >= self.last_query + (waited / 8).clamp(QUERY_INTERVAL, Duration::from_secs(1))
        {
            self.last_query = waited;
            let far: BTreeSet<usize> =
                awaited.iter().copied().filter(|&rank| topology.local_index(rank).is_none()).collect();
            let (first, rest): (Vec<usize>, Vec<usize>) =
                far.into_iter().partition(|rank| late.contains(rank));
            for rank in first.into_iter().chain(rest).take(QUERIES) {
                net.query(rank);
            }
        }
        Ok(())
    }
}

/// The user ranks that `late` are waiting for, directly or through others. A rank that is itself waiting is
/// left out, unless the waits form a cycle.
fn root_causes(engine: &Engine, late: &[usize]) -> BTreeSet<usize> {
    let topology = engine.topology();
    let blocker_of = |rank| match topology.local_index(rank) {
        Some(local) => engine.shm.rank_state(local).blocked_on(),
        None => engine.net.as_ref()?.status_report(rank)?.blocked_on,
    };
    let own = topology.user_rank(topology.rank());
    let suspect =
        |&rank: &usize| blocker_of(rank).filter(|&other| other != own).unwrap_or(topology.user_rank(rank));
    let suspects: BTreeSet<usize> = late.iter().map(suspect).collect();
    let (idle, waiting): (BTreeSet<usize>, _) = suspects
        .into_iter()
        .partition(|&user_rank| topology.internal_rank(user_rank).and_then(blocker_of).is_none());
    if idle.is_empty() { waiting } else { idle }
}
