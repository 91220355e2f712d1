//! The rules of a round that uses a node's exchange buffers.

use allfold_engine::{Action, Buffer, EXCHANGE_BYTES, Operand, Schedule, Step, VirtualChannel};

fn channels_of(step: &Step) -> Vec<VirtualChannel> {
    let of_operand = |operand: &Operand| match *operand {
        Operand::Peer { vchannel, .. } => Some(vchannel),
        Operand::Local(_) => None,
    };
    match &step.action {
        Action::Send { vchannel, .. } | Action::Receive { vchannel, .. } => vec![*vchannel],
        Action::Reduce { operands, .. } => operands.iter().filter_map(of_operand).collect(),
        Action::Copy { .. } => Vec::new(),
    }
}

/// In such a round every rank begins with a send, reaches all others, and uses no other channel. Each works out the
/// same layout from its longest step, and that fits.
pub(crate) fn check(schedules: &[Schedule], width: usize) {
    let size = schedules.len();
    for (index, first) in schedules[0].rounds.iter().enumerate() {
        let (channel, parts) = match first.iter().flat_map(channels_of).next() {
            Some(channel @ VirtualChannel::ExchangeAllToAll) => (channel, size),
            Some(channel @ VirtualChannel::ExchangeAllGather) => (channel, 1),
            _ => continue,
        };
        let longest = |round: &[Step]| round.iter().map(|step| step.count).max().unwrap();
        assert!(parts * (longest(first) * width).next_multiple_of(64) <= EXCHANGE_BYTES);
        for round in schedules.iter().map(|schedule| &schedule.rounds[index]) {
            assert!(matches!(round[0].action, Action::Send { .. }));
            assert_eq!(round.iter().flat_map(channels_of).filter(|&other| other != channel).count(), 0);
            assert_eq!(longest(round), longest(first));
            let receivers = round.iter().filter_map(|step| match &step.action {
                Action::Send { to, from, .. } if from.buffer != Buffer::Partials => Some(to.len()),
                _ => None,
            });
            assert_eq!(
                receivers.collect::<Vec<_>>(),
                if parts == 1 { vec![size - 1] } else { vec![1; size - 1] }
            );
        }
    }
}
