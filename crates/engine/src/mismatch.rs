//! Finds and describes calls on which ranks disagree, from their histories and the tags of their messages.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use allfold_core::{Backoff, DataType, Error, ErrorKind, Result, error, warn};
use allfold_transport::{ApiCall, HISTORY, MatchTag, Net, StatusReport};

use crate::api_call::numbered;
use crate::queue::Queue;
use crate::signature::call_number;
use crate::task::Mismatch;
use crate::{Engine, Operation, Signature};

/// How long a rank of another node has to answer a query about its history.
const ANSWER_TIME: Duration = Duration::from_millis(200);
/// How long [`Engine::confirm_last_call`] waits for late ranks, and how long it sleeps between looks.
const CONFIRMATION_TIME: Duration = Duration::from_secs(2);
const CONFIRMATION_SLEEP: Duration = Duration::from_millis(1);
/// How long a rank that leaves without that waits for other nodes to say what they have done so far.
const LAST_ANSWER_TIME: Duration = Duration::from_secs(1);

/// One rank's view of a call.
struct Side {
    rank: usize,
    signature: Signature,
    /// `None` for a message between two ranks, or if the rank could not be asked.
    call: Option<ApiCall>,
}

impl Side {
    /// The program's name for the call.
    fn name(&self) -> &str {
        let given = self.call.as_ref().map(|call| &*call.name).filter(|name| !name.is_empty());
        given.unwrap_or(self.signature.operation.name())
    }

    /// The signature with the program's own count.
    fn arguments(&self) -> Signature {
        let Signature { operation, data_type, count, .. } = self.signature;
        let counts_bytes = data_type == DataType::U8 && !operation.digests_counts();
        let element_size = self.call.as_ref().filter(|_| counts_bytes).map_or(1, |call| call.element_size);
        Signature { count: count / element_size.max(1), ..self.signature }
    }
}

/// Says how two ranks differ, in the same words whichever of them finds out.
fn describe(engine: &Engine, ours: Side, mut theirs: Side) -> Option<Error> {
    if theirs.call.is_none() && theirs.signature.operation == ours.signature.operation {
        theirs.call = ours.call.clone();
    }
    let [own, other] = [ours.rank, theirs.rank].map(|rank| engine.topology().user_rank(rank));
    let ((a, of_a), (b, of_b)) =
        if own < other { ((own, ours), (other, theirs)) } else { ((other, theirs), (own, ours)) };
    let number = [&of_a, &of_b].iter().find_map(|side| side.call.as_ref()).map_or(0, |call| call.number);
    let (field, value_a, value_b, what) = if of_a.name() != of_b.name() {
        let what = if number == 0 { "a call".into() } else { format!("call {number}") };
        ("operation", of_a.name().to_owned(), of_b.name().to_owned(), what)
    } else {
        let (field, value_a, value_b) = of_a.arguments().difference(&of_b.arguments())?;
        let what = match of_a.signature.operation {
            Operation::Send => format!("a message from rank {other} to rank {own}"),
            _ => numbered(number, of_a.name()),
        };
        (field, value_a, value_b, what)
    };
    let cause = error!(
        Mismatch,
        "ranks disagree on the {field} of {what}: rank {a} has {value_a}, rank {b} has {value_b}"
    );
    Some(cause.with_rank(other))
}

/// Asks `ranks`, which are on other nodes, for their histories, and waits at most `limit` for the answers of
/// their helper threads.
fn query_all(engine: &Engine, net: &Net, ranks: &[usize], limit: Duration) {
    let (asked, mut backoff) = (Instant::now(), Backoff::yielding());
    for &rank in ranks.iter().filter(|&&rank| !net.has_departed(rank)) {
        net.query(rank);
    }
    for &rank in ranks {
        while net.status_report(rank).is_none()
            && !net.has_departed(rank)
            && !engine.shm.has_failed()
            && asked.elapsed() < limit
        {
            backoff.after_poll(net.poll());
        }
    }
}

fn fetch_status_report(engine: &Engine, rank: usize) -> Option<StatusReport> {
    let net = engine.net.as_ref()?;
    query_all(engine, net, &[rank], ANSWER_TIME);
    net.status_report(rank)
}

/// The view that `rank` has of collective `number`, which it has made with `signature`.
fn side(engine: &Engine, rank: usize, number: u64, signature: Signature) -> Side {
    let call = match engine.topology().local_index(rank) {
        Some(local) => engine.shm.rank_state(local).api_call(number),
        None => {
            let in_history = |status_report: StatusReport| {
                status_report.api_history.into_iter().find(|(of, _)| *of == number)
            };
            let known = engine.net.as_ref().and_then(|net| net.status_report(rank)).and_then(in_history);
            known.or_else(|| in_history(fetch_status_report(engine, rank)?)).map(|(_, call)| call)
        }
    };
    Side { rank, signature, call }
}

/// The earliest recent collective on which any rank is known to differ from this one.
pub(crate) fn first_disagreement(engine: &Engine, queue: &mut Queue) -> Option<Error> {
    let (shm, topology) = (&engine.shm, engine.topology());
    let calls = shm.own().calls();
    let recent = calls.saturating_sub(HISTORY as u64)..=calls;
    let histories = topology.local_ranks().iter().enumerate().flat_map(|(local, &rank)| {
        recent.clone().filter_map(move |number| Some((rank, shm.rank_state(local).tag_of_call(number)?)))
    });
    let differing = |(rank, tag): (usize, MatchTag)| {
        let number = call_number(&tag, calls);
        let (ours, mut theirs) = (Signature::of(&shm.own().tag_of_call(number)?)?, Signature::of(&tag)?);
        if theirs.operation.counts_each_message() {
            theirs.count = 0;
        }
        (ours != theirs).then_some((number, rank, ours, theirs))
    };
    let known = histories.chain(queue.channels.observed_tags());
    let (number, rank, ours, theirs) = known.filter_map(differing).min_by_key(|(number, ..)| *number)?;
    describe(engine, side(engine, topology.rank(), number, ours), side(engine, rank, number, theirs))
}

/// Explains a message that came with the wrong tag.
pub(crate) fn explain(
    engine: &Engine,
    queue: &mut Queue,
    &Mismatch { rank, seen, expected }: &Mismatch,
) -> Error {
    let (own, calls) = (engine.topology().rank(), engine.shm.own().calls());
    let number = call_number(&expected, calls);
    // The two may have parted at an earlier call, which only the other rank's history shows.
    if engine.topology().local_index(rank).is_none() {
        fetch_status_report(engine, rank);
    }
    let in_this_call = || {
        let (ours, theirs) = (Signature::of(&expected)?, Signature::of(&seen)?);
        let view = |rank, signature: Signature| match signature.operation {
            Operation::Send => Side { rank, signature, call: None },
            _ => side(engine, rank, number, signature),
        };
        (call_number(&seen, calls) == number)
            .then(|| describe(engine, view(own, ours), view(rank, theirs)))?
    };
    first_disagreement(engine, queue)
        .or_else(in_this_call)
        .unwrap_or_else(|| forgotten_disagreement(engine, rank, number))
}

/// Whether `rank` has finished collective `number`, and has made so many calls since that its history has lost it.
pub(crate) fn has_forgotten(engine: &Engine, rank: usize, number: u64) -> bool {
    let counts = match engine.topology().local_index(rank) {
        Some(local) => Some((engine.shm.rank_state(local).finished(), engine.shm.rank_state(local).calls())),
        None => engine.net.as_ref().and_then(|net| net.status_report(rank)).map(|it| (it.finished, it.calls)),
    };
    counts.is_some_and(|(finished, calls)| finished > number && calls + 1 >= number + HISTORY as u64)
}

/// The error for a disagreement with `rank` on collective `number` or an earlier one, which no history has.
pub(crate) fn forgotten_disagreement(engine: &Engine, rank: usize, number: u64) -> Error {
    let [own, rank] = [engine.topology().rank(), rank].map(|rank| engine.topology().user_rank(rank));
    let number = engine.shm.own().api_call(number).map_or(number, |call| call.number);
    error!(
        Mismatch,
        "rank {own} and rank {rank} disagreed on a call up to call {number}, too long ago to say how"
    )
    .with_rank(rank)
}

impl Engine {
    /// Whether this rank has finished its last collective without necessarily hearing from any other.
    fn last_call_only_sent(&self) -> bool {
        let own = self.shm.own();
        let Some(Signature { operation, root, .. }) =
            own.tag_of_call(own.calls()).as_ref().and_then(Signature::of)
        else {
            return false;
        };
        let is_root = root == self.topology().rank();
        let only_sent = match operation {
            Operation::Broadcast | Operation::Scatter | Operation::ScatterV => is_root,
            Operation::Reduce | Operation::Gather | Operation::GatherV => !is_root,
            _ => false,
        };
        only_sent && own.finished() == own.calls()
    }

    /// For a rank that will make no more calls: fails if its last collective only sent, and another rank
    /// disagrees on it. It waits briefly for ranks that have yet to make that call.
    pub fn confirm_last_call(&self) -> Result<()> {
        if self.health().is_reported() || !self.last_call_only_sent() {
            return Ok(());
        }
        let (number, started) = (self.shm.own().calls(), Instant::now());
        self.confirmed_call.store(number, Relaxed);
        let mut awaited = self.topology().local_ranks().to_vec();
        awaited.extend(self.net.iter().flat_map(|net| net.known_peers()));
        loop {
            awaited.retain(|&rank| self.has_yet_to_begin(rank, number));
            let mut queue = self.queue();
            if let Some(cause) = first_disagreement(self, &mut queue) {
                return Err(self.fail_and_cancel(&mut queue, cause.into()));
            }
            drop(queue);
            if let Some(cause) = self.health().failure() {
                return if cause.kind() == ErrorKind::Mismatch { self.health().check() } else { Ok(()) };
            }
            if awaited.is_empty() || started.elapsed() > CONFIRMATION_TIME {
                return Ok(());
            }
            std::thread::sleep(CONFIRMATION_SLEEP);
        }
    }

    /// Whether `rank` may still begin collective `number`. A rank of another node is asked.
    fn has_yet_to_begin(&self, rank: usize, number: u64) -> bool {
        if self.health().has_departed(rank) {
            return false;
        }
        match self.topology().local_index(rank) {
            Some(local) => self.shm.rank_state(local).calls() < number,
            None => fetch_status_report(self, rank).is_none_or(|status_report| status_report.calls < number),
        }
    }

    /// For a rank that has left without [`confirm_last_call`](Self::confirm_last_call). Of two that
    /// disagree, at least the later to leave finds out.
    pub(crate) fn warn_of_disagreement(&self, queue: &mut Queue) {
        if !self.health().is_reported() && self.last_call_only_sent() {
            if let Some(net) =
                self.net.as_ref().filter(|_| self.confirmed_call.load(Relaxed) != self.shm.own().calls())
            {
                query_all(self, net, &net.known_peers(), LAST_ANSWER_TIME);
            }
            let known = self.health().failure().filter(|cause| cause.kind() == ErrorKind::Mismatch);
            if let Some(cause) = known.or_else(|| first_disagreement(self, queue)) {
                warn!(target: "allfold", "{cause}");
            }
        }
    }
}
