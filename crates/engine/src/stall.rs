//! Why an operation is not moving: a rank that disagrees, one that has left, or one that is late.

use std::time::Duration;

use allfold_base::{Error, Result, error};
use allfold_boot::{WARNING_INTERVAL, name_ranks};
use allfold_fabric::{HISTORY, Label};

use crate::queue::{Queue, Ticket};
use crate::signature::call_number;
use crate::task::Clash;
use crate::{Engine, Operation, Signature};

/// What one wait remembers between its inquiries.
#[derive(Default)]
pub(crate) struct Inquiry {
    /// Awaited ranks that had already left last time. Whatever they sent has been seen since.
    gone: Vec<usize>,
    warnings: u64,
}

impl Inquiry {
    /// Fails if the operation of `ticket`, for which nothing has moved for `waited`, never will.
    pub(crate) fn hold(
        &mut self,
        engine: &Engine,
        queue: &mut Queue,
        ticket: Ticket,
        waited: Duration,
    ) -> Result<()> {
        let Some((index, number)) = queue.head_of(ticket) else { return Ok(()) };
        let (task, topology) = (&queue.pending[index].task, engine.topology());
        let call = name_call(number, &task.signature);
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
        let awaited = || senders.iter().chain(&receivers).copied();
        if let Some(rank) = awaited().find(|rank| self.gone.contains(rank)) {
            let who = topology.describe(rank);
            return Err(error!(PeerLost, "{who} left while rank {own} awaited it in {call}").with_rank(rank));
        }
        self.gone = awaited().filter(|&rank| engine.health().has_departed(rank)).collect();

        let mut late = if senders.is_empty() { receivers } else { senders };
        // A rank of this node that has not even begun the call is the likelier cause.
        if !task.signature.operation.is_pairwise() {
            let ranks = topology.local_ranks().iter().enumerate();
            let absent: Vec<usize> = ranks
                .filter(|(local, _)| engine.node.presence(*local).calls() < number)
                .map(|(_, &rank)| rank)
                .collect();
            late = if absent.is_empty() { late } else { absent };
        }
        late.sort_unstable();
        late.dedup();
        let wait = |seconds: f64| {
            format!("rank {own} has waited {seconds} s for {} in {call}", name_ranks(late.clone()))
        };
        if let Some(limit) = engine.timeout.filter(|&limit| waited >= limit) {
            let cause = error!(Timeout, "{} (ALLFOLD_TIMEOUT)", wait(limit.as_secs_f64()));
            return Err(late.first().into_iter().fold(cause, |cause, &rank| cause.with_rank(rank)));
        }
        let due = waited.as_secs() / WARNING_INTERVAL.as_secs();
        if std::mem::replace(&mut self.warnings, due) < due {
            tracing::warn!(target: "allfold", "{}", wait(waited.as_secs() as f64));
        }
        Ok(())
    }
}

fn name_call(number: u64, signature: &Signature) -> String {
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
        (ours != theirs).then_some((number, [(topology.rank(), ours), (rank, theirs)]))
    };
    let known = histories.chain(queue.channels.overheard());
    let (number, sides) = known.filter_map(differing).min_by_key(|(number, _)| *number)?;
    disagreement(&format!("call {number}"), sides)
}

/// Explains a message that came under the wrong label.
pub(crate) fn explain(engine: &Engine, queue: &Queue, &Clash { rank, seen, expected }: &Clash) -> Error {
    let (own, calls) = (engine.topology().rank(), engine.node.own().calls());
    let number = call_number(&expected, calls);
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
