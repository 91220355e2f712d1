//! One round of a redistribution: an all-to-all with at most one message for each pair of ranks.

use std::collections::BTreeMap;

use allfold_core::Result;

use super::dimension::Group;
use crate::Scalar;
use crate::backend::{AlphaBeta, Backend, Span};
use crate::layout::{Block, Layout};
use crate::requests::{Fence, RequestQueue};
use crate::view::{Op, Operand, ViewMut};

/// A submatrix of a message: a group of rows and a group of columns, by their numbers, and the local block
/// that holds them. Both ranks of a message sort its pieces, and so agree on their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Piece {
    groups: [usize; 2],
    block: usize,
}

/// The source and target layouts of a round, and the indices that move in it.
#[derive(Clone, Copy)]
pub(crate) struct Mapping<'a> {
    pub(crate) from: &'a Layout,
    pub(crate) to: &'a Layout,
    /// Whether the copies of a block in `from` are partial sums to add up. Otherwise they are equal, and any
    /// one will do.
    pub(crate) sums: bool,
    /// The groups of rows and of columns that move in this round.
    pub(crate) groups: [&'a [Group]; 2],
}

impl<'a> Mapping<'a> {
    fn of(&self, piece: Piece) -> [&'a Group; 2] {
        [0, 1].map(|side| &self.groups[side][piece.groups[side]])
    }

    /// The piece's block in the source layout if `end` is 0, and in the target layout if it is 1.
    fn block(&self, piece: Piece, end: usize) -> Block {
        self.of(piece).map(|group| group.ends[end])
    }

    /// The pieces that start in (`end` 0), or end in (`end` 1), one of `blocks`.
    fn pieces<V>(&self, blocks: &[(Block, V)], end: usize) -> Vec<Piece> {
        let mut pieces = Vec::new();
        for (block, (coords, _)) in blocks.iter().enumerate() {
            let [rows, cols] = [0, 1].map(|side| {
                let groups = self.groups[side].iter().enumerate();
                groups.filter(move |(_, group)| group.ends[end] == coords[side]).map(|(number, _)| number)
            });
            let rows: Vec<usize> = rows.collect();
            for col in cols {
                pieces.extend(rows.iter().map(|&row| Piece { groups: [row, col], block }));
            }
        }
        pieces.sort_unstable();
        pieces
    }

    fn len(&self, pieces: &[Piece]) -> usize {
        pieces.iter().map(|&piece| self.of(piece)).map(|[rows, cols]| rows.len * cols.len).sum()
    }

    /// The rows and columns at one end of a message, if they are one rectangle.
    fn rectangle(&self, pieces: &[Piece], end: usize) -> Option<[std::ops::Range<usize>; 2]> {
        let &[piece] = pieces else { return None };
        let [rows, cols] = self.of(piece).map(|group| match packed(group, end)[..] {
            [Span { from, to, len }] => Some([from, to][end]..[from, to][end] + len),
            _ => None,
        });
        Some([rows?, cols?])
    }

    /// The source of all of `target`, if that is one rectangle of one of this rank's own blocks.
    pub(crate) fn in_place<'v, T: Copy>(
        &self,
        sources: &[(Block, Operand<'v, T>)],
        target: Block,
    ) -> Option<Operand<'v, T>> {
        let &[piece] = &self.pieces(&[(target, ())], 1)[..] else { return None };
        let [[rows], [cols]] = self.of(piece).map(|group| &group.spans[..]) else { return None };
        let source = sources.iter().find(|source| source.0 == self.block(piece, 0))?.1;
        Some(source.part(rows.from..rows.from + rows.len, cols.from..cols.from + cols.len))
    }
}

/// The spans that pack a group into a message (`end` 0), or unpack it from one (`end` 1).
fn packed(group: &Group, end: usize) -> Vec<Span> {
    let (mut spans, mut place) = (Vec::new(), 0);
    for &span in &group.spans {
        let span = if end == 0 { Span { to: place, ..span } } else { Span { from: place, ..span } };
        span.push_onto(&mut spans);
        place += span.len;
    }
    spans
}

/// A message, or a local copy, that has yet to be unpacked.
struct PendingUnpack {
    pieces: Vec<Piece>,
    /// Its offset in the staging buffer. `None` for a local copy.
    offset: Option<usize>,
    /// Whether it is added to an earlier partial sum.
    adds: bool,
}

/// A round that has started.
pub(crate) struct Exchange<'a, T> {
    mapping: Mapping<'a>,
    coeffs: AlphaBeta<T>,
    arrivals: Vec<PendingUnpack>,
    fence: Fence,
}

/// The memory of a round on one rank.
pub(crate) struct ExchangeBuffers<'e, 'v, T> {
    pub(crate) sources: &'e [(Block, Operand<'v, T>)],
    pub(crate) targets: &'e mut [(Block, ViewMut<'v, T>)],
    /// A column with room for all that the rank sends and receives. A message that goes to several ranks
    /// counts once.
    pub(crate) staging: ViewMut<'e, T>,
}

impl<'a, T: Scalar> Exchange<'a, T> {
    /// Packs the messages and starts them.
    ///
    /// # Safety
    /// Until `finish` has returned or `requests` is dropped, the sources must not change, and the targets and
    /// the staging buffer must not be touched.
    pub(crate) unsafe fn start<B: Backend>(
        backend: &B,
        requests: &mut RequestQueue<'_>,
        mapping: Mapping<'a>,
        coeffs: AlphaBeta<T>,
        ends: ExchangeBuffers<'_, '_, T>,
    ) -> Result<Self> {
        let (ExchangeBuffers { sources, targets, mut staging }, me) = (ends, requests.rank());
        let (capacity, needs_no_staging) = (staging.rows(), B::HOST || backend.messenger().is_some());
        let mut by_peer = BTreeMap::<usize, Vec<Piece>>::new();
        for piece in mapping.pieces(sources, 0) {
            for peer in mapping.to.holders(mapping.block(piece, 1)).iter().map(|&peer| peer as usize) {
                if peer != me && (mapping.sums || mapping.from.source(mapping.block(piece, 0), peer) == me) {
                    by_peer.entry(peer).or_default().push(piece);
                }
            }
        }
        let (mut messages, mut sends) = (BTreeMap::new(), Vec::new());
        // Each rank starts with its successor, so that they do not all send to the same peer at once.
        for (&peer, pieces) in by_peer.range(me..).chain(by_peer.range(..me)) {
            let message = messages.entry(pieces).or_insert_with(|| {
                let source = sources[pieces[0].block].1;
                let whole = mapping.rectangle(pieces, 0).map(|[rows, cols]| source.part(rows, cols));
                if let Some(whole) =
                    whole.filter(|whole| needs_no_staging && whole.op == Op::None && whole.view.is_packed())
                {
                    return whole.view;
                }
                let mut message = staging.take(mapping.len(pieces), 1);
                let mut room = message.reborrow();
                for &piece in pieces {
                    let [rows, cols] = mapping.of(piece);
                    let spans = [&packed(rows, 0)[..], &packed(cols, 0)];
                    backend.copy(
                        sources[piece.block].1,
                        room.take(rows.len, cols.len),
                        spans,
                        AlphaBeta::REPLACE,
                    );
                }
                message.into_view()
            });
            sends.push((peer, *message));
        }
        backend.finish()?;
        for (peer, message) in sends {
            // SAFETY: the message is in a source that the queue can send from, or in the staging buffer, which stay unchanged until
            // `finish`.
            unsafe { requests.send(message, peer, Fence::default()) }?;
        }

        // The key is the index of the partial sum, which fixes the order of adding, and then the sender.
        let mut by_sender = BTreeMap::<(usize, usize), Vec<Piece>>::new();
        for piece in mapping.pieces(targets, 1) {
            let block = mapping.block(piece, 0);
            if mapping.sums {
                for (term, &peer) in mapping.from.holders(block).iter().enumerate() {
                    by_sender.entry((term, peer as usize)).or_default().push(piece);
                }
            } else {
                by_sender.entry((0, mapping.from.source(block, me))).or_default().push(piece);
            }
        }
        let mut arrivals = Vec::new();
        for ((term, peer), pieces) in by_sender {
            let mut offset = None;
            if peer != me {
                let target = &mut targets[pieces[0].block].1;
                let whole = mapping.rectangle(&pieces, 1).map(|[rows, cols]| target.part(rows, cols));
                let is_direct = needs_no_staging && coeffs == AlphaBeta::REPLACE && !mapping.sums;
                if let Some(whole) = whole.filter(|whole| is_direct && whole.view().is_packed()) {
                    // SAFETY: the queue can receive into the target, which is not touched until `finish`.
                    unsafe { requests.receive(&whole, peer) }?;
                    continue;
                }
                offset = Some(capacity - staging.rows());
                // SAFETY: the staging buffer is not touched until `finish`.
                unsafe { requests.receive(&staging.take(mapping.len(&pieces), 1), peer) }?;
            }
            arrivals.push(PendingUnpack { pieces, offset, adds: term > 0 });
        }
        Ok(Self { mapping, coeffs, arrivals, fence: requests.fence() })
    }

    /// Waits for the messages and unpacks them. Partial sums are added in a fixed order.
    pub(crate) fn finish(
        self,
        backend: &impl Backend,
        requests: &mut RequestQueue<'_>,
        ends: ExchangeBuffers<'_, '_, T>,
    ) -> Result<()> {
        let (ExchangeBuffers { sources, targets, mut staging }, mapping) = (ends, self.mapping);
        requests.wait_for_receives(self.fence)?;
        for PendingUnpack { pieces, offset, adds } in self.arrivals {
            let coeffs = if adds { AlphaBeta { beta: T::ONE, ..self.coeffs } } else { self.coeffs };
            let mut message = offset.map(|offset| staging.part(offset..offset + mapping.len(&pieces), 0..1));
            for piece in pieces {
                let ([rows, cols], target) = (mapping.of(piece), targets[piece.block].1.reborrow());
                if let Some(message) = &mut message {
                    let arrived = message.take(rows.len, cols.len).into_view();
                    backend.copy(arrived.into(), target, [&packed(rows, 1), &packed(cols, 1)], coeffs);
                } else {
                    let own = sources.iter().find(|source| source.0 == mapping.block(piece, 0));
                    backend.copy(
                        own.expect("this rank holds it").1,
                        target,
                        [&rows.spans, &cols.spans],
                        coeffs,
                    );
                }
            }
        }
        requests.wait(self.fence)
    }
}
