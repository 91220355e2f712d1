//! Why an operation is not moving: a rank that disagrees, one that has left, or one that is late.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use allfold_base::{Error, ErrorKind, Result, error};
use allfold_boot::{WARNING_INTERVAL, name_ranks};
use allfold_fabric::Node;

use crate::api_call::describe_call;
use crate::family::Family;
use crate::mismatch::first_disagreement;
use crate::queue::{Queue, Ticket};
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

/// Inquiries begin this long into a wait, and grow rarer until they are the second time apart.
const FIRST_INQUIRY: Duration = Duration::from_millis(2);
const LONGEST_INTERVAL: Duration = Duration::from_millis(100);
/// Ranks of other nodes are asked where they stand after this long, and then at most this often.
const QUERY_INTERVAL: Duration = Duration::from_millis(40);
/// How long a departure may wait for news of a failure that led to it, which takes another way.
const GRACE: Duration = Duration::from_millis(200);
/// The most ranks that are asked at once.
const QUERIES: usize = 8;

/// What one wait remembers between its inquiries. Times count from when it last moved.
#[derive(Default)]
pub(crate) struct Inquiry {
    next: Duration,
    last_query: Duration,
    /// An awaited rank that had already left at this time. Whatever it sent has been seen since.
    gone: Option<(usize, Duration)>,
    /// An awaited rank that was finalising at the last inquiry. All that it did before has been seen since.
    finalizing: Option<usize>,
    /// For a wait on any rank: all other ranks below this one have left, or are finalising.
    left_below: usize,
    /// Set once no other rank can end the wait.
    stuck: Option<StuckThread>,
    warnings: u64,
    /// Where the wait is on show.
    complained: Option<(Arc<Node>, Family)>,
}

impl Drop for Inquiry {
    fn drop(&mut self) {
        if let Some((node, family)) = &self.complained {
            node.own().complain("");
            // After a failure it is left to lapse, for ranks that wait in the others.
            if !node.has_failed() {
                family.blame(None);
            }
        }
    }
}

impl Inquiry {
    pub(crate) fn is_due(&self, waited: Duration) -> bool {
        waited >= self.next.max(FIRST_INQUIRY)
    }

    pub(crate) fn time_left(&self, waited: Duration) -> Duration {
        self.next.saturating_sub(waited)
    }

    /// Fails if the operation of `ticket`, for which nothing has moved for `waited`, never will.
    pub(crate) fn about_operation(
        &mut self,
        engine: &Engine,
        queue: &mut Queue,
        ticket: Ticket,
        waited: Duration,
    ) -> Result<()> {
        let Some((index, number)) = queue.head_of(ticket) else { return Ok(()) };
        let (task, topology) = (&queue.pending[index].task, engine.topology());
        let signature = Signature { root: topology.alias(task.signature.root), ..task.signature };
        let call = describe_call(engine.node.own(), number, &signature);
        let (senders, receivers) = task.awaited(&mut queue.channels);
        if let Some(cause) = first_disagreement(engine, queue) {
            return Err(cause);
        }
        let own = topology.rank();
        let to_itself = |signature: &Signature| signature.operation.is_pairwise() && signature.root == own;
        let other_half = |other: &Signature| to_itself(other) && other.operation != task.signature.operation;
        if to_itself(&task.signature) && !queue.pending.iter().any(|other| other_half(&other.task.signature))
        {
            return Err(error!(
                InvalidUsage,
                "rank {own} waits for itself in {call}: start both halves together"
            ));
        }
        // A rank of this node that has not even begun a collective is the likelier cause.
        let neighbours =
            topology.local_ranks().iter().enumerate().filter(|_| !task.signature.operation.is_pairwise());
        let absent = neighbours
            .filter(|(local, _)| engine.node.presence(*local).calls() < number)
            .map(|(_, &rank)| rank);
        let awaited = [&senders[..], &receivers].concat();
        let late = [absent.collect(), senders, receivers].into_iter().find(|ranks| !ranks.is_empty());
        if !signature.operation.is_pairwise() {
            let never_comes =
                |&rank: &usize| engine.calls_if_finalizing(rank).is_some_and(|calls| calls < number);
            self.check_finalizing(engine, &call, awaited.iter().copied().find(never_comes))?;
        }
        self.judge(engine, &call, &awaited, &late.unwrap_or_default(), waited)
    }

    /// Fails if a wait in `call`, which only `awaited` can end, never will.
    pub(crate) fn about_wait(
        &mut self,
        engine: &Engine,
        call: &str,
        awaited: Awaited,
        waited: Duration,
    ) -> Result<()> {
        match awaited {
            Awaited::Progress(rank) => return self.judge(engine, call, &[rank], &[rank], waited),
            Awaited::Rank(rank) => {
                self.check_finalizing(engine, call, engine.calls_if_finalizing(rank).map(|_| rank))?;
                return self.judge(engine, call, &[rank], &[rank], waited);
            }
            Awaited::AnyRank if waited >= GRACE && self.all_others_have_left(engine) && self.is_stuck() => {
                let (topology, own) = (engine.topology(), engine.topology().rank());
                let others =
                    (0..topology.size()).filter(|&rank| rank != own).map(|rank| topology.alias(rank));
                let why = match topology.size() {
                    1 => "there is no other rank".into(),
                    _ => format!("every other rank has left or finalised ({})", name_ranks(others.clone())),
                };
                let cause = error!(PeerLost, "rank {} waits in {call}, but {why}", topology.alias(own));
                let cause = others.take(1).fold(cause, Error::with_rank);
                return Err(engine.family().failure().unwrap_or(cause));
            }
            // A thread that is blocked now may yet be woken by another rank.
            Awaited::OtherThread if self.is_stuck() && is_only_thread() => {
                let own = engine.topology().alias(engine.topology().rank());
                return Err(error!(InvalidUsage, "rank {own} waits for itself in {call}").with_rank(own));
            }
            _ => {}
        }
        self.judge(engine, call, &[], &[], waited)
    }

    /// Fails if `awaited` was finalising at the last inquiry too.
    fn check_finalizing(&mut self, engine: &Engine, call: &str, awaited: Option<usize>) -> Result<()> {
        let Some(rank) = std::mem::replace(&mut self.finalizing, awaited) else { return Ok(()) };
        Err(engine.family().failure().unwrap_or_else(|| engine.finalized_too_early(rank, call)))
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
            unknown.take(1 + 2 * (self.left_below - known)).for_each(|rank| net.query(rank));
        }
        self.left_below == topology.size()
    }

    /// Whether no other thread can end the wait either. It is never so at the first inquiry that asks,
    /// so the condition has been tested again since the last rank left.
    fn is_stuck(&mut self) -> bool {
        self.stuck.get_or_insert_with(StuckThread::enter).others_are_blocked()
    }

    /// The call needs all of `awaited`, and is held up by `late`.
    fn judge(
        &mut self,
        engine: &Engine,
        call: &str,
        awaited: &[usize],
        late: &[usize],
        waited: Duration,
    ) -> Result<()> {
        self.next = waited + (4 * waited).min(LONGEST_INTERVAL);
        let (topology, own) = (engine.topology(), engine.topology().rank());
        let known_as = topology.alias(own);
        let departed = awaited.iter().copied().find(|&rank| engine.health().has_departed(rank));
        if departed != self.gone.map(|(rank, _)| rank) {
            self.gone = departed.inspect(|&rank| engine.health().doubt_departure(rank)).zip(Some(waited));
        }
        if let Some((rank, _)) = self.gone.filter(|&(_, since)| waited >= since + GRACE) {
            let deed = format_args!("left while rank {known_as} awaited it in {call}");
            let accusation = || topology.accuse(rank, ErrorKind::PeerLost, deed);
            return Err(engine.family().failure().unwrap_or_else(accusation));
        }
        let culprits = culprits(engine, late);
        let whom =
            if culprits.is_empty() { "another rank".into() } else { name_ranks(culprits.iter().copied()) };
        let wait = |seconds: f64| format!("rank {known_as} has waited {seconds} s for {whom} in {call}");
        if let Some(limit) = engine.timeout.filter(|&limit| waited >= limit) {
            let cause = error!(Timeout, "{} (ALLFOLD_TIMEOUT)", wait(limit.as_secs_f64()));
            return Err(culprits.first().copied().into_iter().fold(cause, Error::with_rank));
        }
        let due = waited.as_secs() / WARNING_INTERVAL.as_secs();
        if std::mem::replace(&mut self.warnings, due) < due {
            allfold_base::warn!(target: "allfold", "{}", wait(waited.as_secs() as f64));
        }
        let note = format!("for {whom} in {call}, for {:.1} s", waited.as_secs_f64());
        let (node, family) =
            self.complained.get_or_insert_with(|| (engine.node.clone(), engine.family().clone()));
        node.own().complain(&note);
        family.blame(culprits.first().copied());
        if let Some(net) = &engine.net
            && waited >= self.last_query + (waited / 8).clamp(QUERY_INTERVAL, Duration::from_secs(1))
        {
            self.last_query = waited;
            let far: BTreeSet<usize> =
                awaited.iter().copied().filter(|&rank| topology.local_index(rank).is_none()).collect();
            let (first, rest): (Vec<usize>, Vec<usize>) =
                far.into_iter().partition(|rank| late.contains(rank));
            first.into_iter().chain(rest).take(QUERIES).for_each(|rank| net.query(rank));
        }
        Ok(())
    }
}

/// The aliases of those who are behind the lateness of `late`. A rank that is itself kept waiting is not
/// among them, unless the waits form a circle.
fn culprits(engine: &Engine, late: &[usize]) -> BTreeSet<usize> {
    let topology = engine.topology();
    let behind = |rank| match topology.local_index(rank) {
        Some(local) => engine.node.presence(local).blamed(),
        None => engine.net.as_ref()?.standing(rank)?.blamed,
    };
    let own = topology.alias(topology.rank());
    let suspect = |&rank: &usize| behind(rank).filter(|&other| other != own).unwrap_or(topology.alias(rank));
    let suspects: BTreeSet<usize> = late.iter().map(suspect).collect();
    let (idle, waiting): (BTreeSet<usize>, _) =
        suspects.into_iter().partition(|&alias| topology.known_as(alias).and_then(behind).is_none());
    if idle.is_empty() { waiting } else { idle }
}
