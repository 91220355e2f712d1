//! One round of moving elements between two layouts: at most one message for each pair of ranks.

use std::collections::BTreeMap;

use allfold_base::Result;

use super::dimension::Group;
use crate::Scalar;
use crate::backend::{Backend, Blend, Span};
use crate::layout::{Block, Layout};
use crate::post::{Mark, Post};
use crate::view::{Op, Operand, ViewMut};

/// A group of columns and a group of rows, by their numbers, and the local block that has them. Both
/// ranks of a message sort its crossings, and so agree on their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Crossing {
    groups: [usize; 2],
    block: usize,
}

/// Where elements go.
#[derive(Clone, Copy)]
pub(crate) struct Route<'a> {
    pub(crate) from: &'a Layout,
    pub(crate) to: &'a Layout,
    /// Whether the copies of a block in `from` are terms to add, and not equals to choose from.
    pub(crate) sums: bool,
    /// The groups of rows and of columns that move in this round.
    pub(crate) groups: [&'a [Group]; 2],
}

impl<'a> Route<'a> {
    fn of(&self, crossing: Crossing) -> [&'a Group; 2] {
        [0, 1].map(|side| &self.groups[side][crossing.groups[side]])
    }

    /// The crossing's block at its source, `end` 0, or at its target.
    fn block(&self, crossing: Crossing, end: usize) -> Block {
        self.of(crossing).map(|group| group.ends[end])
    }

    /// The crossings that start in, or end in, one of `blocks`.
    fn crossings<V>(&self, blocks: &[(Block, V)], end: usize) -> Vec<Crossing> {
        let mut crossings = Vec::new();
        for (block, (classes, _)) in blocks.iter().enumerate() {
            let [rows, cols] = [0, 1].map(|side| {
                let groups = self.groups[side].iter().enumerate();
                groups.filter(move |(_, group)| group.ends[end] == classes[side]).map(|(number, _)| number)
            });
            let rows: Vec<usize> = rows.collect();
            cols.for_each(|col| {
                crossings.extend(rows.iter().map(|&row| Crossing { groups: [row, col], block }))
            });
        }
        crossings.sort_unstable();
        crossings
    }

    fn len(&self, crossings: &[Crossing]) -> usize {
        crossings.iter().map(|&crossing| self.of(crossing)).map(|[rows, cols]| rows.len * cols.len).sum()
    }

    /// The rows and columns at one end of a message, if they are one rectangle.
    fn rectangle(&self, crossings: &[Crossing], end: usize) -> Option<[std::ops::Range<usize>; 2]> {
        let &[crossing] = crossings else { return None };
        let [rows, cols] = self.of(crossing).map(|group| match packed(group, end)[..] {
            [Span { from, to, len }] => Some([from, to][end]..[from, to][end] + len),
            _ => None,
        });
        Some([rows?, cols?])
    }

    /// The source of all that `rank` gets, if that is one rectangle of its own.
    pub(crate) fn in_place<'v, T: Copy>(
        &self,
        sources: &[(Block, Operand<'v, T>)],
        target: Block,
    ) -> Option<Operand<'v, T>> {
        let &[crossing] = &self.crossings(&[(target, ())], 1)[..] else { return None };
        let [[rows], [cols]] = self.of(crossing).map(|group| &group.spans[..]) else { return None };
        let source = sources.iter().find(|source| source.0 == self.block(crossing, 0))?.1;
        Some(source.part(rows.from..rows.from + rows.len, cols.from..cols.from + cols.len))
    }
}

/// A group's spans from its source into a message, `end` 0, or from a message to its target.
fn packed(group: &Group, end: usize) -> Vec<Span> {
    let (mut spans, mut place) = (Vec::new(), 0);
    for &span in &group.spans {
        if end == 0 { Span { to: place, ..span } } else { Span { from: place, ..span } }
            .push_onto(&mut spans);
        place += span.len;
    }
    spans
}

/// Something that has yet to be put in its place.
struct Arrival {
    crossings: Vec<Crossing>,
    /// Where it is in the mailbox, unless it is this rank's own.
    offset: Option<usize>,
    /// Whether an earlier term has been put there already.
    adds: bool,
}

/// A round that has started.
pub(crate) struct Exchange<'a, T> {
    route: Route<'a>,
    blend: Blend<T>,
    arrivals: Vec<Arrival>,
    mark: Mark,
}

/// The memory of a round on one rank.
pub(crate) struct Ends<'e, 'v, T> {
    pub(crate) sources: &'e [(Block, Operand<'v, T>)],
    pub(crate) targets: &'e mut [(Block, ViewMut<'v, T>)],
    /// A column with room for all that the rank sends and receives. What goes to many counts once.
    pub(crate) mailbox: ViewMut<'e, T>,
}

impl<'a, T: Scalar> Exchange<'a, T> {
    /// Packs, and starts the messages.
    ///
    /// # Safety
    /// Until `finish` has returned or `post` is dropped, the sources must not change, and the targets
    /// and the mailbox must be left alone.
    pub(crate) unsafe fn start<B: Backend>(
        backend: &B,
        post: &mut Post<'_>,
        route: Route<'a>,
        blend: Blend<T>,
        ends: Ends<'_, '_, T>,
    ) -> Result<Self> {
        let (Ends { sources, targets, mut mailbox }, me) = (ends, post.rank());
        let capacity = mailbox.rows();
        let mut by_peer = BTreeMap::<usize, Vec<Crossing>>::new();
        for crossing in route.crossings(sources, 0) {
            for peer in route.to.holders(route.block(crossing, 1)).iter().map(|&peer| peer as usize) {
                if peer != me && (route.sums || route.from.source(route.block(crossing, 0), peer) == me) {
                    by_peer.entry(peer).or_default().push(crossing);
                }
            }
        }
        let (mut parcels, mut sends) = (BTreeMap::new(), Vec::new());
        // Each rank starts with its successor, so that they do not all serve the same peer at once.
        for (&peer, crossings) in by_peer.range(me..).chain(by_peer.range(..me)) {
            let parcel = parcels.entry(crossings).or_insert_with(|| {
                let source = sources[crossings[0].block].1;
                let whole = route.rectangle(crossings, 0).map(|[rows, cols]| source.part(rows, cols));
                if let Some(whole) =
                    whole.filter(|whole| B::HOST && whole.op == Op::None && whole.view.is_packed())
                {
                    return whole.view;
                }
                let mut parcel = mailbox.take(route.len(crossings), 1);
                let mut room = parcel.reborrow();
                for &crossing in crossings {
                    let [rows, cols] = route.of(crossing);
                    let spans = [&packed(rows, 0)[..], &packed(cols, 0)];
                    backend.copy(
                        sources[crossing.block].1,
                        room.take(rows.len, cols.len),
                        spans,
                        Blend::REPLACE,
                    );
                }
                parcel.into_view()
            });
            sends.push((peer, *parcel));
        }
        backend.finish()?;
        for (peer, parcel) in sends {
            // SAFETY: the caller's promise.
            unsafe { post.send(parcel, peer, Mark::default()) }?;
        }

        let mut by_sender = BTreeMap::<(usize, usize), Vec<Crossing>>::new();
        for crossing in route.crossings(targets, 1) {
            let (block, mut expect) =
                (route.block(crossing, 0), |key| by_sender.entry(key).or_default().push(crossing));
            match route.sums {
                true => {
                    route.from.holders(block).iter().map(|&peer| peer as usize).enumerate().for_each(expect)
                }
                false => expect((0, route.from.source(block, me))),
            }
        }
        let mut arrivals = Vec::new();
        for ((term, peer), crossings) in by_sender {
            let mut offset = None;
            if peer != me {
                let target = &mut targets[crossings[0].block].1;
                let whole = route.rectangle(&crossings, 1).map(|[rows, cols]| target.part(rows, cols));
                let plain = B::HOST && blend == Blend::REPLACE && !route.sums;
                if let Some(whole) = whole.filter(|whole| plain && whole.view().is_packed()) {
                    // SAFETY: the caller's promise.
                    unsafe { post.receive(&whole, peer) }?;
                    continue;
                }
                offset = Some(capacity - mailbox.rows());
                // SAFETY: the caller's promise.
                unsafe { post.receive(&mailbox.take(route.len(&crossings), 1), peer) }?;
            }
            arrivals.push(Arrival { crossings, offset, adds: term > 0 });
        }
        Ok(Self { route, blend, arrivals, mark: post.mark() })
    }

    /// Waits for the messages, and puts everything in its place. Terms are added in a fixed order.
    pub(crate) fn finish(
        self,
        backend: &impl Backend,
        post: &mut Post<'_>,
        ends: Ends<'_, '_, T>,
    ) -> Result<()> {
        let (Ends { sources, targets, mut mailbox }, route) = (ends, self.route);
        post.wait_for_receives(self.mark)?;
        for Arrival { crossings, offset, adds } in self.arrivals {
            let blend = if adds { Blend { beta: T::ONE, ..self.blend } } else { self.blend };
            let mut message = offset.map(|offset| mailbox.part(offset..offset + route.len(&crossings), 0..1));
            for crossing in crossings {
                let ([rows, cols], target) = (route.of(crossing), targets[crossing.block].1.reborrow());
                if let Some(message) = &mut message {
                    let arrived = message.take(rows.len, cols.len).into_view();
                    backend.copy(arrived.into(), target, [&packed(rows, 1), &packed(cols, 1)], blend);
                } else {
                    let own = sources.iter().find(|source| source.0 == route.block(crossing, 0));
                    backend.copy(
                        own.expect("this rank holds it").1,
                        target,
                        [&rows.spans, &cols.spans],
                        blend,
                    );
                }
            }
        }
        post.wait(self.mark)
    }
}
