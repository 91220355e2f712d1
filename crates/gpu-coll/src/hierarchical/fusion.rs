//! Fuses a send to another node into the step that makes its data, as NCCL's `recvReduceSend` does.
//!
//! That step then writes the staging buffer too, and the send needs no command of its own. A command takes a round trip
//! between the proxy thread and the GPU, which is about as long as sending 64 KiB.

use std::ops::Range;

use super::program::{Location, Operand, Program, Step};
use crate::layout::COMMAND_ADDRESSES;

pub(super) fn fuse_sends(program: &mut Program) {
    for round in 0..program.len() {
        for index in 0..program[round].len() {
            let Some((producer_round, producer)) = find_producer(program, round, index) else { continue };
            let send = &mut program[round][index];
            send.sources.clear();
            let messages = std::mem::take(&mut send.targets);
            program[producer_round][producer].targets.extend(messages);
        }
    }
}

/// If a step is a send to other nodes, the round and the index of a step that could write its message.
///
/// That is the step that it depends on, or else one of the previous round. Round r uses the same send buffer as round
/// r - 2, so the buffer may be written from round r - 1 on.
fn find_producer(program: &Program, round: usize, index: usize) -> Option<(usize, usize)> {
    let send = &program[round][index];
    if !matches!(send.targets[..], [target] if target.is_staged()) {
        return None;
    }
    let data = Extent::of(&send.sources[0], send.count)?;
    let written = |step: &Step| Extent::of(step.targets.first()?, step.count);
    let (round, index) = match send.depends_on {
        Some(dependency) => (round, dependency),
        None => {
            // Steps that write the same bytes depend on each other, so the last in the list is the last to run.
            let previous = round.checked_sub(1)?;
            let overlaps = |step: &Step| written(step).is_some_and(|other| other.overlaps(&data));
            (previous, program[previous].iter().rposition(overlaps)?)
        }
    };
    let producer = &program[round][index];
    let has_room = producer.operands().count() < COMMAND_ADDRESSES;
    (has_room && written(producer) == Some(data)).then_some((round, index))
}

/// Bytes of the output or of the scratch memory.
#[derive(PartialEq)]
struct Extent {
    is_output: bool,
    bytes: Range<usize>,
}

impl Extent {
    fn of(operand: &Operand, count: usize) -> Option<Self> {
        let (is_output, start) = match operand.location {
            Location::Output(offset) => (true, offset),
            Location::Scratch(offset) => (false, offset),
            _ => return None,
        };
        Some(Self { is_output, bytes: start..start + count * operand.width })
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.is_output == other.is_output
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }
}
