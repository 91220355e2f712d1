//! The right-looking factorisation, with look-ahead.
//!
//! With a depth of d, round j brings panel j up to date, factors it and starts it on its way, and then
//! applies panel j - d to the columns beyond. So d + 1 panels exist at a time.
//!
//! Each has a slot, unless the oldest is *parked*: it then lies in the first columns of the rank's own
//! matrix, whose part of L is no longer needed.

use std::ops::Range;
use std::time::{Duration, Instant};

use allfold_base::Result;

use super::election::Ballot;
use super::swap::Swapper;
use super::{Geometry, Times, Tuning};
use crate::Scalar;
use crate::backend::{Backend, Blend, Product};
use crate::dense::{Dense, padded};
use crate::post::{Mark, Post};
use crate::ranges::share;
use crate::view::{Op, View, ViewMut};

/// Room for one panel: its pivots, its top square, and this grid row's part of what lies below.
struct Slot<T: 'static> {
    mailbox: Dense<T>,
    /// A copy for a back end that is not the host, and the panel that it holds.
    resident: Dense<T>,
    uploaded: Option<usize>,
    /// Covers the messages that use the mailbox.
    mark: Mark,
}

/// Elements that hold the pivots of `width` columns, in whole cache lines.
fn header<T>(width: usize) -> usize {
    (width * size_of::<u64>()).next_multiple_of(64) / size_of::<T>()
}

/// Elements in the message of a panel.
pub(super) fn message_len<T>([height, width]: [usize; 2]) -> usize {
    header::<T>(width) + padded::<T>(height) * width
}

/// The pivots in a panel's message.
fn pivots_in<'m, T: Scalar>(message: &'m mut ViewMut<'_, T>, width: usize) -> &'m mut [u64] {
    &mut bytemuck::cast_slice_mut(&mut message.column(0)[..header::<T>(width)])[..width]
}

/// The matrix in a panel's message.
fn matrix_in<T: Scalar>(message: &mut Dense<T>, [height, width]: [usize; 2]) -> ViewMut<'_, T> {
    let mut message = message.view_mut();
    message.take(header::<T>(width), 1);
    message.take(padded::<T>(height), width).into_part(0..height, 0..width)
}

/// A factorisation under way.
pub(super) struct Factoring<'a, T: 'static, B> {
    /// Carries panels along the grid row.
    post: Post<'a>,
    swapper: Swapper<'a, T, B>,
    backend: &'a B,
    geometry: Geometry<'a>,
    tuning: Tuning,
    /// This rank's part of the matrix, transposed.
    store: ViewMut<'a, T>,
    /// One for each panel that is not parked.
    slots: Vec<Slot<T>>,
    /// The panel that was parked last, and its top square.
    parked: Option<usize>,
    parked_top: Dense<T>,
    pub(super) pivots: Vec<usize>,
    pub(super) singular: Option<usize>,
    pub(super) times: Times,
}

impl<'a, T: Scalar, B: Backend> Factoring<'a, T, B> {
    pub(super) fn new(
        backend: &'a B,
        geometry: Geometry<'a>,
        tuning: Tuning,
        store: ViewMut<'a, T>,
    ) -> Result<Self> {
        let slot = |_| {
            let shape @ [_, width] = geometry.panel_shape(0);
            let resident = backend.allocate(if B::HOST { 0 } else { message_len::<T>(shape) }, 1)?;
            // A GPU that works alone needs nothing on the host but the pivots.
            let stays = !B::HOST && geometry.grid.shape() == [1, 1];
            let mailbox =
                backend.mailbox(if stays { header::<T>(width) } else { message_len::<T>(shape) })?;
            Ok(Slot { mailbox, resident, uploaded: None, mark: Mark::default() })
        };
        let (depth, slots) = tuning.depth_and_slots(geometry.panels(), geometry.grid.shape(), B::HOST);
        let parked_width = if slots == depth { geometry.rows.block } else { 0 };
        Ok(Self {
            post: Post::new(geometry.grid.comm()),
            swapper: Swapper::new(backend, geometry, store.rows())?,
            slots: (0..slots).map(slot).collect::<Result<_>>()?,
            parked: None,
            parked_top: backend.allocate(padded::<T>(parked_width), parked_width)?,
            pivots: vec![0; geometry.rows.len],
            singular: None,
            times: Times::default(),
            backend,
            geometry,
            tuning: Tuning { depth, ..tuning },
            store,
        })
    }

    /// Factors the matrix, telling `progress` how many columns are done.
    pub(super) fn run(&mut self, progress: &mut dyn FnMut(usize)) -> Result<()> {
        let (geometry, depth) = (self.geometry, self.tuning.depth);
        for round in 0..geometry.panels() + depth {
            let cols = geometry.cols.places(geometry.col, geometry.span(round));
            let beyond = cols.end..self.store.rows();
            let mut due = round.checked_sub(depth);
            for earlier in (round.saturating_sub(depth)..round).filter(|_| !cols.is_empty()) {
                self.update(earlier, cols.clone())?;
            }
            if round < geometry.panels() {
                self.claim(round)?;
                if let Some(panel) = due.filter(|&panel| self.slot(panel) == self.slot(round) && depth > 0) {
                    // Before its own first panel, a rank has nowhere to park one.
                    if panel < geometry.col {
                        self.update(panel, beyond.clone())?;
                        due = None;
                    } else {
                        self.timed(|times| &mut times.panels, |this| this.park(panel))?;
                    }
                }
            }
            if !cols.is_empty() {
                self.timed(|times| &mut times.panels, |this| this.copy_out(round, cols.clone()))?;
                // A device works through its queue while the cores factor.
                if let Some(panel) = due.take_if(|_| !B::HOST && depth > 0 && !self.factors_on_device()) {
                    self.update(panel, beyond.clone())?;
                }
                self.timed(|times| &mut times.panels, |this| this.factor(round, cols))?;
            } else if round < geometry.panels() {
                self.broadcast(round)?;
            }
            if let Some(panel) = due {
                self.update(panel, beyond)?;
            }
            progress(geometry.span(round.saturating_sub(depth)).end);
        }
        self.post.drain()?;
        if self.tuning.keeps_lower {
            for panel in 1..geometry.panels() {
                let (span, height) = (geometry.span(panel), self.store.cols());
                let left = self.store.part(0..geometry.cols.below(geometry.col, span.start), 0..height);
                self.swapper.apply(left, (panel, &self.pivots[span]), None, &mut |_, _, _| Ok(()))?;
            }
        }
        self.backend.finish()
    }

    fn timed(
        &mut self,
        account: fn(&mut Times) -> &mut Duration,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let start = Instant::now();
        work(self)?;
        *account(&mut self.times) += start.elapsed();
        Ok(())
    }

    fn slot(&self, panel: usize) -> usize {
        panel % self.slots.len()
    }

    /// Whether panels are factored in a device's memory. One that ranks share is not: every column
    /// needs messages.
    fn factors_on_device(&self) -> bool {
        !B::HOST && self.geometry.rows.classes == 1
    }

    /// Waits until the panel that last had this panel's slot has come and gone, and no device is using it.
    fn claim(&mut self, panel: usize) -> Result<()> {
        let mark = self.slots[self.slot(panel)].mark;
        self.timed(|times| &mut times.products, |this| this.backend.wait(&mut || this.post.poll()))?;
        self.timed(|times| &mut times.waiting, |this| this.post.wait(mark))
    }

    /// Notes the pivots of a panel that has arrived.
    fn note_pivots(&mut self, panel: usize) {
        let (slot, span) = (self.slot(panel), self.geometry.span(panel));
        let mut message = self.slots[slot].mailbox.view_mut();
        let rows = pivots_in(&mut message, span.len());
        self.pivots[span].iter_mut().zip(rows).for_each(|(pivot, &mut row)| *pivot = row as usize);
    }

    /// Moves a panel that has arrived out of its slot.
    fn park(&mut self, panel: usize) -> Result<()> {
        self.note_pivots(panel);
        let (shape @ [height, width], slot) = (self.geometry.panel_shape(panel), self.slot(panel));
        let (top, lower) = matrix_in(&mut self.slots[slot].mailbox, shape).split_rows(width);
        let below = self.store.cols() - (height - width)..self.store.cols();
        self.backend.assign(
            top.view().into(),
            self.parked_top.view_mut().into_part(0..width, 0..width),
            Blend::REPLACE,
        );
        self.backend.assign(
            lower.view().with(Op::Transpose),
            self.store.part(0..width, below),
            Blend::REPLACE,
        );
        self.parked = Some(panel);
        self.backend.finish()
    }

    /// The panel's rows that this rank has: their places in its matrix, and in the panel.
    fn own_rows(&self, panel: usize) -> [Range<usize>; 2] {
        let first = self.geometry.rows.below(self.geometry.row, self.geometry.span(panel).start);
        let (height, count) = (self.geometry.panel_shape(panel)[0], self.store.cols() - first);
        [first..first + count, height - count..height]
    }

    /// Copies the panel out of the matrix, turning it upright.
    fn copy_out(&mut self, panel: usize, cols: Range<usize>) -> Result<()> {
        let ([stored, rows], slot) = (self.own_rows(panel), self.slot(panel));
        let (on_device, Slot { mailbox, resident, .. }) = (self.factors_on_device(), &mut self.slots[slot]);
        let matrix = matrix_in(if on_device { resident } else { mailbox }, self.geometry.panel_shape(panel));
        let target = matrix.into_part(rows, 0..cols.len());
        self.backend.assign(self.store.view().part(cols, stored).with(Op::Transpose), target, Blend::REPLACE);
        self.backend.finish()
    }

    /// Factors the panel with the rest of the grid column, sends it, and stores what is kept of it.
    fn factor(&mut self, panel: usize, cols: Range<usize>) -> Result<()> {
        let (geometry, slot, width) = (self.geometry, self.slot(panel), cols.len());
        let (shape, top_owner) = (geometry.panel_shape(panel), geometry.owner(panel)[0]);
        let (backend, how, on_device, first) =
            (self.backend, self.tuning.recursion, self.factors_on_device(), geometry.span(panel).start);
        let (Slot { mailbox, resident, uploaded, .. }, post) = (&mut self.slots[slot], &mut self.post);
        let mut pivots = vec![0; width];
        let mut matrix = matrix_in(if on_device { resident } else { mailbox }, shape);
        let singular = if geometry.rows.classes == 1 {
            let singular = backend.factor(matrix, how, &mut pivots, &mut || post.poll())?;
            pivots.iter_mut().for_each(|row| *row += first as u64);
            singular
        } else {
            let cpu = backend.cpu();
            let mut top = cpu.read(matrix.view().part(0..width, 0..width))?;
            geometry.grid.column.broadcast(&mut top, top_owner)?;
            cpu.assign(
                View::new(&top, width, width, width).into(),
                matrix.part(0..width, 0..width),
                Blend::REPLACE,
            );
            let mut ballot = Ballot { geometry, panel, post, pivots: &mut pivots, outcome: Ok(None) };
            cpu.factor_with(matrix, how, &mut ballot);
            ballot.outcome?
        };
        self.singular = self.singular.or(singular.map(|column| first + column));
        pivots_in(&mut mailbox.view_mut(), width).copy_from_slice(&pivots);
        *uploaded = on_device.then_some(panel);
        if on_device && geometry.cols.classes > 1 {
            backend.assign(
                matrix_in(resident, shape).view().into(),
                matrix_in(mailbox, shape),
                Blend::REPLACE,
            );
            backend.wait(&mut || post.poll())?;
        }
        self.broadcast(panel)?;

        let [stored, rows] = self.own_rows(panel);
        let top = if top_owner == geometry.row { width } else { 0 };
        let kept = if self.tuning.keeps_lower { rows.len() } else { top };
        let Slot { mailbox, resident, .. } = &mut self.slots[slot];
        let matrix = matrix_in(if on_device { resident } else { mailbox }, shape);
        let source = matrix.view().part(rows.start..rows.start + kept, 0..width).with(Op::Transpose);
        self.backend.assign(source, self.store.part(cols, stored.start..stored.start + kept), Blend::REPLACE);
        Ok(())
    }

    /// Starts this rank's part in the panel's journey along the grid row.
    fn broadcast(&mut self, panel: usize) -> Result<()> {
        let (geometry, slot) = (self.geometry, self.slot(panel));
        let (ranks, root) = (geometry.cols.classes, geometry.owner(panel)[1]);
        if ranks == 1 {
            return Ok(());
        }
        let peer = |offset: usize| geometry.grid.rank_at(geometry.row, (root + offset) % ranks);
        let len = message_len::<T>(geometry.panel_shape(panel));
        let segments = self.tuning.broadcast.segments(len * size_of::<T>(), ranks).min(len);
        let Slot { mailbox, mark, .. } = &mut self.slots[slot];
        for hop in self.tuning.broadcast.hops((geometry.col + ranks - root) % ranks, ranks, segments) {
            let segment = mailbox.view_mut().into_part(share(len, segments, hop.segment), 0..1);
            // SAFETY: `update` reads the mailbox after the receives, and `claim` waits for the sends.
            unsafe {
                if let Some(from) = hop.from {
                    self.post.receive(&segment, peer(from))?;
                }
                let after = hop.from.map_or(Mark::default(), |_| self.post.mark());
                hop.to.iter().try_for_each(|&to| self.post.send(segment.view(), peer(to), after))?;
            }
        }
        *mark = self.post.mark();
        Ok(())
    }

    /// Applies a panel to this rank's columns `cols`.
    fn update(&mut self, panel: usize, cols: Range<usize>) -> Result<()> {
        let (backend, slot, span) = (self.backend, self.slot(panel), self.geometry.span(panel));
        let is_parked = self.parked == Some(panel);
        if !is_parked {
            let mark = self.slots[slot].mark;
            self.timed(|times| &mut times.waiting, |this| this.post.wait_for_receives(mark))?;
            self.note_pivots(panel);
        }
        let (start, shape @ [height, width]) = (Instant::now(), self.geometry.panel_shape(panel));
        let (on_device, Slot { mailbox, resident, uploaded, .. }) =
            (self.factors_on_device(), &mut self.slots[slot]);
        if !B::HOST && uploaded.replace(panel) != Some(panel) {
            backend.assign(
                matrix_in(mailbox, shape).view().into(),
                matrix_in(resident, shape),
                Blend::REPLACE,
            );
        }
        let (rows, (left, right)) = (self.store.cols(), self.store.reborrow().split_rows(cols.start));
        // L is transposed, as the matrix is.
        let (top, lower) = if is_parked {
            let lower = left.view().part(0..width, rows - (height - width)..rows);
            (self.parked_top.view().part(0..width, 0..width), lower.into())
        } else {
            let (top, lower) = matrix_in(if B::HOST { mailbox } else { resident }, shape).split_rows(width);
            (top.into_view(), lower.into_view().with(Op::Transpose))
        };
        let (post, mut products) = (&mut self.post, Duration::ZERO);
        let mut subtract = |upper: View<'_, T>, rest: ViewMut<'_, T>, swaps: &mut Post<'_>| {
            let mut progress = || post.poll() | swaps.poll();
            // The cores have nothing else to do then, so they may as well see where the time goes.
            if on_device {
                backend.wait(&mut progress)?;
            }
            let start = Instant::now();
            backend.gemm(Product::new(upper, lower, rest, Blend::subtract()), &mut progress);
            if on_device {
                backend.wait(&mut progress)?;
            }
            products += start.elapsed();
            Ok(())
        };
        let x = right.into_part(0..cols.len(), 0..rows);
        self.swapper.apply(x, (panel, &self.pivots[span]), Some(top), &mut subtract)?;
        self.times.products += products;
        self.times.swaps += start.elapsed() - products;
        Ok(())
    }
}
