//! Executes schedules on symbolic memory, and tracks the happens-before relation between ranks.

use std::collections::{HashMap, VecDeque};

use allfold_engine::{Action, Buffer, Operand, Place, Progress, Schedule, Step, VirtualChannel};

use crate::memory::{Memory, Run, reduce};
use crate::races;
use crate::rank_set::RankSet;

struct Message {
    runs: Vec<Run>,
    is_partial: bool,
    /// The ranks that had entered the call before it was sent.
    entered: RankSet,
}

pub(crate) struct Machine {
    memories: Vec<Memory>,
    /// By rank: the ranks that have entered the call before it begins its next round.
    entered: Vec<RankSet>,
    /// By sender, receiver and virtual channel.
    messages: HashMap<(usize, usize, VirtualChannel), Message>,
    in_place: bool,
}

/// The step that `step` cannot start before, by the executor's own rule.
fn must_follow(step: &Step) -> Option<usize> {
    let unstarted = Progress::default();
    step.depends_on.filter(|_| unstarted.allowance(step.count, Some(unstarted)).is_none())
}

impl Machine {
    /// Unless `tracks_entry` is set, all ranks count as having entered the call.
    pub(crate) fn new(size: usize, in_place: bool, tracks_entry: bool) -> Self {
        let memories = (0..size).map(|_| Memory::default()).collect();
        let entered = if tracks_entry {
            (0..size).map(|rank| RankSet::of(rank..rank + 1)).collect()
        } else {
            vec![RankSet::of(0..size); size]
        };
        Self { memories, entered, messages: HashMap::new(), in_place }
    }

    pub(crate) fn set_input(&mut self, rank: usize, run: Run) {
        let input = self.resolve(Buffer::Input.at(0));
        if run.len > 0 {
            self.memories[rank].write(input, &[run]);
        }
    }

    pub(crate) fn output(&self, rank: usize, count: usize) -> Vec<Run> {
        self.memories[rank].read(Buffer::Output.at(0), count)
    }

    /// After [`run`](Self::run): the ranks that must enter the call before `rank` can leave it.
    pub(crate) fn entered_before_exit_of(&self, rank: usize) -> &RankSet {
        &self.entered[rank]
    }

    fn resolve(&self, place: Place) -> Place {
        if self.in_place && place.buffer == Buffer::Input { Buffer::Output.at(place.offset) } else { place }
    }

    /// Carries out the step, unless a message for it has yet to be sent. `entered` has the ranks that
    /// enter the call before the step starts, and gains those that do before it is complete.
    fn step(&mut self, rank: usize, schedule: &Schedule, step: &Step, entered: &mut RankSet) -> bool {
        let count = step.count;
        let read = |machine: &Self, place| machine.memories[rank].read(machine.resolve(place), count);
        let take = |machine: &mut Self, from, vchannel, is_partial, entered: &mut RankSet| {
            let message = machine.messages.remove(&(from, rank, vchannel)).unwrap();
            let len: usize = message.runs.iter().map(|run| run.len).sum();
            assert_eq!((len, message.is_partial), (count, is_partial));
            entered.add(&message.entered);
            message.runs
        };
        let has_come = |from: usize, vchannel| self.messages.contains_key(&(from, rank, vchannel));
        let (to, runs) = match step.action {
            Action::Send { from, ref to, vchannel } => {
                for &to in to {
                    let is_partial = from.buffer == Buffer::Partials;
                    let message = Message { runs: read(self, from), is_partial, entered: entered.clone() };
                    let earlier = self.messages.insert((rank, to, vchannel), message);
                    assert!(earlier.is_none(), "a channel is used twice");
                }
                return true;
            }
            Action::Copy { from, to } => (to, read(self, from)),
            Action::Receive { from, vchannel, .. } if !has_come(from, vchannel) => return false,
            Action::Receive { from, to, vchannel } => {
                (to, take(self, from, vchannel, to.buffer == Buffer::Partials, entered))
            }
            Action::Reduce { ref operands, to } => {
                let is_missing = |operand: &Operand| matches!(*operand, Operand::Peer { rank, vchannel, .. } if !has_come(rank, vchannel));
                if operands.iter().any(is_missing) {
                    return false;
                }
                let size = self.memories.len();
                let fetch = |&operand| match operand {
                    Operand::Local(place) => read(self, place),
                    Operand::Peer { rank, partial, vchannel } => take(self, rank, vchannel, partial, entered),
                };
                let runs = reduce(&operands.iter().map(fetch).collect::<Vec<_>>(), size);
                let is_complete = runs.iter().all(|run| run.ranks == [0, size]);
                assert!(to.buffer == Buffer::Partials || is_complete, "rounded early");
                (to, runs)
            }
        };
        let room = [0, usize::MAX, schedule.scratch, schedule.partials][to.buffer as usize];
        assert!(count == 0 || to.offset + count <= room, "{to:?} has no room for {count}");
        self.memories[rank].write(to, &runs);
        true
    }

    pub(crate) fn run(&mut self, schedules: &[Schedule]) {
        for round in 0..schedules.iter().map(|schedule| schedule.rounds.len()).max().unwrap() {
            self.run_round(schedules, round);
        }
    }

    fn run_round(&mut self, schedules: &[Schedule], round: usize) {
        let size = schedules.len();
        let steps = |rank: usize| schedules[rank].rounds.get(round).map_or(&[][..], |steps| steps);
        (0..size).for_each(|rank| races::check(steps(rank), |place| self.resolve(place)));
        // By rank and step, once the step is complete: the ranks that have entered the call by then.
        let mut complete: Vec<Vec<Option<RankSet>>> =
            (0..size).map(|rank| vec![None; steps(rank).len()]).collect();
        let (mut due, mut is_due) = (VecDeque::from_iter(0..size), vec![true; size]);
        while let Some(rank) = due.pop_front() {
            is_due[rank] = false;
            let mut moved = true;
            while std::mem::take(&mut moved) {
                for (index, step) in steps(rank).iter().enumerate() {
                    let mut entered = match must_follow(step).map(|ahead| &complete[rank][ahead]) {
                        _ if complete[rank][index].is_some() => continue,
                        Some(None) => continue,
                        Some(Some(before)) => before.clone(),
                        None => self.entered[rank].clone(),
                    };
                    if !self.step(rank, &schedules[rank], step, &mut entered) {
                        continue;
                    }
                    (complete[rank][index], moved) = (Some(entered), true);
                    if let Action::Send { to, .. } = &step.action {
                        due.extend(to.iter().filter(|&&to| !std::mem::replace(&mut is_due[to], true)));
                    }
                }
            }
        }
        let is_over = complete.iter().flatten().all(Option::is_some) && self.messages.is_empty();
        assert!(is_over, "round {round} deadlocks");
        for (entered, steps) in self.entered.iter_mut().zip(&complete) {
            steps.iter().flatten().for_each(|before| entered.add(before));
        }
    }
}
