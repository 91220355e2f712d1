//! Why an operation is not moving: a rank that disagrees, one that has left, or one that is late.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_base::{Error, ErrorKind, Result, error};
use allfold_boot::{WARNING_INTERVAL, name_ranks};
use allfold_fabric::{HISTORY, Label, Node};

use crate::family::Family;
use crate::queue::{Queue, Ticket};
use crate::signature::call_number;
use crate::task::Clash;
use crate::{Engine, Operation, Signature};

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
        let call =
            name_call(number, &Signature { root: topology.alias(task.signature.root), ..task.signature });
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
        self.judge(engine, &call, &awaited, &late.unwrap_or_default(), waited)
    }

    /// Fails if a wait in `call`, which only `awaited` can end if that is given, never will.
    pub(crate) fn about_wait(
        &mut self,
        engine: &Engine,
        call: &str,
        awaited: Option<usize>,
        waited: Duration,
    ) -> Result<()> {
        self.judge(engine, call, awaited.as_slice(), awaited.as_slice(), waited)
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

pub(crate) fn name_call(number: u64, signature: &Signature) -> String {
    match signature.operation.is_pairwise() {
        true => format!("a {signature}"),
        false => format!("call {number} ({signature})"),
    }
}

/// Says how two ranks differ on a call, in the same words whichever of them finds out.
fn disagreement(what: &str, mut sides: [(usize, Signature); 2]) -> Option<Error> {
    let other = sides[1].0;
    sides.sort_by_key(|(rank, _)| *rank);
    let [(a, of_a), (b, of_b)] = sides;
    let (field, value_a, value_b) = of_a.difference(&of_b)?;
    let name = if field == "operation" || of_a.operation == Operation::Send {
        String::new()
    } else {
        format!(" ({})", of_a.operation.name())
    };
    let cause = error!(
        Mismatch,
        "ranks disagree on the {field} of {what}{name}: rank {a} has {value_a}, rank {b} has {value_b}"
    );
    Some(cause.with_rank(other))
}

/// The earliest recent collective on which any rank is known to differ from this one.
fn first_disagreement(engine: &Engine, queue: &Queue) -> Option<Error> {
    let (node, topology) = (&engine.node, engine.topology());
    let calls = node.own().calls();
    let recent = calls.saturating_sub(HISTORY as u64)..=calls;
    let histories = topology.local_ranks().iter().enumerate().flat_map(|(local, &rank)| {
        recent.clone().filter_map(move |number| Some((rank, node.presence(local).recall(number)?)))
    });
    let differing = |(rank, label): (usize, Label)| {
        let number = call_number(&label, calls);
        let (ours, mut theirs) = (Signature::of(&node.own().recall(number)?)?, Signature::of(&label)?);
        if theirs.operation.counts_each_message() {
            theirs.count = 0;
        }
        (ours != theirs)
            .then_some((number, [(topology.alias(topology.rank()), ours), (topology.alias(rank), theirs)]))
    };
    let known = histories.chain(queue.channels.overheard());
    let (number, sides) = known.filter_map(differing).min_by_key(|(number, _)| *number)?;
    disagreement(&format!("call {number}"), sides)
}

/// Explains a message that came under the wrong label.
pub(crate) fn explain(engine: &Engine, queue: &Queue, &Clash { rank, seen, expected }: &Clash) -> Error {
    let (own, calls) = (engine.topology().rank(), engine.node.own().calls());
    let number = call_number(&expected, calls);
    // The two may have parted at an earlier call, which only the other rank's history shows.
    if let Some(net) = engine.net.as_ref().filter(|_| engine.topology().local_index(rank).is_none()) {
        let asked = Instant::now();
        net.query(rank);
        while net.standing(rank).is_none()
            && !engine.node.has_failed()
            && asked.elapsed() < 2 * LONGEST_INTERVAL
        {
            net.poll();
            std::thread::yield_now();
        }
    }
    let [own, rank] = [own, rank].map(|rank| engine.topology().alias(rank));
    let direct = || {
        let (ours, theirs) = (Signature::of(&expected)?, Signature::of(&seen)?);
        let what = match ours.operation {
            Operation::Send => format!("a message from rank {rank} to rank {own}"),
            _ => format!("call {number}"),
        };
        disagreement(&what, [(own, ours), (rank, theirs)]).filter(|_| call_number(&seen, calls) == number)
    };
    first_disagreement(engine, queue).or_else(direct).unwrap_or_else(|| {
        error!(
            Mismatch,
            "rank {own} and rank {rank} disagreed on a call up to call {number}, too long ago to say how"
        )
        .with_rank(rank)
    })
}
