//! Finds data races among the steps of one round, which the executor interleaves piece by piece.

use allfold_engine::{Action, Operand, Place, Step};

/// Memory that a step reads or writes.
#[derive(Clone, Copy, Debug)]
struct Access {
    step: usize,
    start: Place,
    writes: bool,
}

fn accesses(index: usize, step: &Step) -> Vec<Access> {
    let read = |start| Access { step: index, start, writes: false };
    let write = |start| Access { step: index, start, writes: true };
    match &step.action {
        _ if step.count == 0 => Vec::new(),
        Action::Send { from, .. } => vec![read(*from)],
        Action::Receive { to, .. } => vec![write(*to)],
        Action::Copy { from, to } => vec![read(*from), write(*to)],
        Action::Reduce { operands, to } => {
            let local = operands.iter().filter_map(|operand| match operand {
                Operand::Local(place) => Some(read(*place)),
                Operand::Peer { .. } => None,
            });
            local.chain([write(*to)]).collect()
        }
    }
}

/// Whether step `later` handles each element only after step `earlier` has.
fn follows(steps: &[Step], later: usize, earlier: usize) -> bool {
    std::iter::successors(Some(later), |&step| steps[step].depends_on).any(|step| step == earlier)
}

/// Whether `reply` receives from the only rank that `request` sends to. That rank must then have
/// computed the reply from the request, or else the symbolic result would lack this rank's input.
fn answers(reply: &Step, request: &Step) -> bool {
    match (&reply.action, &request.action) {
        (Action::Receive { from, vchannel, .. }, Action::Send { to, vchannel: request_vchannel, .. }) => {
            to[..] == [*from] && vchannel != request_vchannel
        }
        _ => false,
    }
}

/// Panics if two steps can touch an element in either order, and one of them writes it.
/// `resolve` maps the input of an in-place call onto its output.
pub(crate) fn check(steps: &[Step], resolve: impl Fn(Place) -> Place) {
    for (index, step) in steps.iter().enumerate() {
        let is_valid = |ahead: usize| ahead < index && steps[ahead].count == step.count;
        assert!(step.depends_on.is_none_or(is_valid), "{step:?} stays behind a step that it cannot follow");
    }
    let mut all: Vec<Access> =
        steps.iter().enumerate().flat_map(|(index, step)| accesses(index, step)).collect();
    for access in &mut all {
        access.start = resolve(access.start);
    }
    all.sort_by_key(|access| (access.start.buffer as usize, access.start.offset));
    for (index, a) in all.iter().enumerate() {
        let end = a.start.offset + steps[a.step].count;
        let overlaps = |b: &&Access| b.start.buffer == a.start.buffer && b.start.offset < end;
        for b in all[index + 1..].iter().take_while(overlaps).filter(|b| a.writes || b.writes) {
            let (earlier, later) = (a.step.min(b.step), a.step.max(b.step));
            let ordered = follows(steps, later, earlier) || answers(&steps[later], &steps[earlier]);
            assert!(ordered && a.start == b.start, "{:?} and {:?} race", steps[earlier], steps[later]);
        }
    }
}
