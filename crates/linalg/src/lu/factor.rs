//! Right-looking LU factorisation, with look-ahead.
//!
//! With a depth of d, round j updates panel j, factors it and starts its broadcast. It then applies panel j -
//! d to the trailing matrix. So d + 1 panels exist at a time.
//!
//! Each has a buffer, called a slot, unless the oldest is *parked*. A parked panel is stored in the first
//! columns of the rank's own matrix, whose part of L is no longer needed.

use std::ops::Range;
use std::time::{Duration, Instant};

use allfold_core::Result;

use super::gpu_panel::GpuPanel;
use super::pivot_search::DistributedPivot;
use super::swap::Swapper;
use super::unpivoted::{FACTOR_LEAF, factor_square, solve_right};
use super::{Distribution, LookAhead, Method, Times, Tuning};
use crate::backend::{AlphaBeta, Backend, GemmArgs};
use crate::dense::{Dense, padded};
use crate::gpu::LEAF;
use crate::ranges::share;
use crate::requests::{Fence, RequestQueue};
use crate::view::{Op, View, ViewMut};
use crate::{Diag, Scalar};

/// The buffer of one panel: its pivots, its top square, and this process row's part of what lies below.
struct Slot<T: 'static> {
    staging: Dense<T>,
    /// The copy in device memory, for a GPU back end, and the number of the panel that it holds. With a
    /// [messenger](Backend::messenger), this is what is sent and received.
    resident: Dense<T>,
    uploaded: Option<usize>,
    /// Covers the messages that use the slot.
    fence: Fence,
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

/// Factors a panel without pivoting. Every rank of the process column gets the top square from the process row
/// `top_owner`, factors it, and solves for its own rows. Returns the first column whose pivot is zero.
fn factor_unpivoted<T: Scalar>(
    backend: &impl Backend,
    dist: Distribution<'_>,
    top_owner: usize,
    panel: ViewMut<'_, T>,
    mut staging: ViewMut<'_, T>,
) -> Result<Option<usize>> {
    let width = panel.cols();
    let (mut top, below) = panel.split_rows(width);
    if dist.rows.nprocs > 1 {
        let mut shared = staging.reborrow().take(width, width);
        if dist.row == top_owner {
            backend.assign(top.view().into(), shared.reborrow(), AlphaBeta::REPLACE);
        }
        backend.finish()?;
        dist.grid.column.broadcast(shared.elements(), top_owner)?;
        backend.assign(shared.view().into(), top.reborrow(), AlphaBeta::REPLACE);
    }
    let zero = factor_square(backend, top.reborrow(), staging)?;
    solve_right(backend, Diag::NonUnit, top.view().into(), below);
    Ok(zero)
}

/// Whether panels are factored on the GPU. That is not so if their pivot searches span ranks whose kernels cannot
/// wait for each other.
fn factors_on_device<B: Backend>(backend: &B, dist: Distribution<'_>, method: Method) -> bool {
    let tallest = dist.rows.len.div_ceil(dist.rows.nprocs) + 2 * dist.rows.block;
    let can_share = backend.as_gpu().is_some_and(|gpu| gpu.can_share_panels(tallest));
    !B::HOST && (dist.rows.nprocs == 1 || method == Method::MixedPrecision || can_share)
}

/// Copies the pivots of a panel of `width` columns between the two copies of its message.
fn copy_header<T: Scalar>(backend: &impl Backend, from: &Dense<T>, to: &mut Dense<T>, width: usize) {
    let rows = 0..header::<T>(width);
    backend.assign(
        from.view().part(rows.clone(), 0..1).into(),
        to.view_mut().into_part(rows, 0..1),
        AlphaBeta::REPLACE,
    );
}

/// The rows of a panel that this rank holds.
struct OwnRows {
    /// Their local indices in the matrix.
    stored: Range<usize>,
    /// Their indices in the panel.
    in_panel: Range<usize>,
}

/// A factorisation under way.
pub(super) struct Factoring<'a, T: 'static, B> {
    /// The panel broadcasts along the process row.
    requests: RequestQueue<'a>,
    swapper: Swapper<'a, T, B>,
    backend: &'a B,
    dist: Distribution<'a>,
    tuning: Tuning,
    /// This rank's part of the matrix, transposed.
    store: ViewMut<'a, T>,
    /// One for each panel that is not parked.
    slots: Vec<Slot<T>>,
    /// The panel that was parked last, and its top square.
    parked: Option<usize>,
    parked_top: Dense<T>,
    /// Host staging for all or part of a top square, and for a shared panel on GPUs a message buffer for it.
    top_staging: Dense<T>,
    top_message: Dense<T>,
    /// See [`factors_on_device`].
    on_device: bool,
    pub(super) pivots: Vec<usize>,
    pub(super) singular: Option<usize>,
    pub(super) times: Times,
}

impl<'a, T: Scalar, B: Backend> Factoring<'a, T, B> {
    pub(super) fn new(
        backend: &'a B,
        dist: Distribution<'a>,
        tuning: Tuning,
        store: ViewMut<'a, T>,
    ) -> Result<Self> {
        let on_device = factors_on_device(backend, dist, tuning.method);
        if !B::HOST && dist.grid.comm().rank() == 0 {
            allfold_core::info!("LU's panels are factored on the {}", if on_device { "GPU" } else { "CPU" });
        }
        let slot = |_| {
            let shape @ [_, width] = dist.panel_shape(0);
            let resident = backend.allocate(if B::HOST { 0 } else { message_len::<T>(shape) }, 1)?;
            let needs_only_pivots = on_device && (dist.cols.nprocs == 1 || backend.messenger().is_some());
            let staging = backend.host_staging(if needs_only_pivots {
                header::<T>(width)
            } else {
                message_len::<T>(shape)
            })?;
            Ok(Slot { staging, resident, uploaded: None, fence: Fence::default() })
        };
        let LookAhead { depth, slots } = tuning.look_ahead(dist.panels(), dist.grid.shape(), B::HOST);
        let parked_width = if slots == depth { dist.rows.block } else { 0 };
        let (block, is_shared) = (dist.rows.block, dist.rows.nprocs > 1);
        let (staged, sent) = match tuning.method {
            Method::Pivoted if on_device && is_shared => (2 * LEAF * block, block * block),
            Method::Pivoted => (0, 0),
            Method::MixedPrecision if is_shared => (block * block, 0),
            Method::MixedPrecision => (FACTOR_LEAF * FACTOR_LEAF, 0),
        };
        Ok(Self {
            top_staging: backend.host_staging(staged)?,
            top_message: backend.message_buffer(sent)?,
            on_device,
            requests: RequestQueue::new(dist.grid.comm(), backend),
            swapper: Swapper::new(backend, dist, tuning.method, store.rows())?,
            slots: (0..slots).map(slot).collect::<Result<_>>()?,
            parked: None,
            parked_top: backend.allocate(padded::<T>(parked_width), parked_width)?,
            pivots: vec![0; dist.order()],
            singular: None,
            times: Times::default(),
            backend,
            dist,
            tuning: Tuning { depth, ..tuning },
            store,
        })
    }

    /// Factors the matrix, telling `progress` how many columns are done.
    pub(super) fn run(&mut self, progress: &mut dyn FnMut(usize)) -> Result<()> {
        let (dist, depth) = (self.dist, self.tuning.depth);
        for round in 0..dist.panels() + depth {
            let cols = dist.cols.local_range(dist.col, dist.span(round));
            let beyond = cols.end..self.store.rows();
            let mut due = round.checked_sub(depth);
            if !cols.is_empty() {
                for earlier in round.saturating_sub(depth)..round {
                    self.update(earlier, cols.clone())?;
                }
            }
            if round < dist.panels() {
                self.claim(round)?;
                if let Some(panel) = due.filter(|&panel| self.slot(panel) == self.slot(round) && depth > 0) {
                    // Before its own first panel, a rank has nowhere to park one.
                    if panel < dist.col {
                        self.update(panel, beyond.clone())?;
                        due = None;
                    } else {
                        self.timed(|times| &mut times.panels, |this| this.park(panel))?;
                    }
                }
            }
            if !cols.is_empty() {
                self.backend.join_background();
                self.timed(|times| &mut times.panels, |this| this.copy_out(round, cols.clone()))?;
                if let Some(panel) = due.take_if(|_| self.updates_in_background()) {
                    self.update(panel, beyond.clone())?;
                }
                self.timed(|times| &mut times.panels, |this| this.factor(round, cols))?;
            } else if round < dist.panels() {
                self.broadcast(round)?;
            }
            if let Some(panel) = due {
                self.update(panel, beyond)?;
            }
            progress(dist.span(round.saturating_sub(depth)).end);
        }
        self.requests.drain()?;
        self.backend.join_background();
        if self.tuning.keeps_lower && self.tuning.method == Method::Pivoted {
            for panel in 1..dist.panels() {
                let (span, height) = (dist.span(panel), self.store.cols());
                let left = self.store.part(0..dist.cols.count_below(dist.col, span.start), 0..height);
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

    /// Whether a GPU runs the trailing update while the next panel is being factored.
    fn updates_in_background(&self) -> bool {
        !B::HOST && self.tuning.depth > 0 && self.tuning.method == Method::Pivoted
    }

    /// Waits until this panel's slot is free: its previous panel has been received and forwarded, and the GPU
    /// has finished with it.
    fn claim(&mut self, panel: usize) -> Result<()> {
        let fence = self.slots[self.slot(panel)].fence;
        self.backend.join_background();
        self.timed(|times| &mut times.products, |this| this.backend.wait(&mut || this.requests.poll()))?;
        self.timed(|times| &mut times.waiting, |this| this.requests.wait(fence))
    }

    /// Notes the pivots of a panel that has arrived.
    fn note_pivots(&mut self, panel: usize) {
        let (slot, span) = (self.slot(panel), self.dist.span(panel));
        let mut message = self.slots[slot].staging.view_mut();
        let rows = pivots_in(&mut message, span.len());
        for (pivot, &mut row) in self.pivots[span].iter_mut().zip(rows) {
            *pivot = row as usize;
        }
    }

    /// Moves a panel that has arrived out of its slot.
    fn park(&mut self, panel: usize) -> Result<()> {
        self.note_pivots(panel);
        let (shape @ [height, width], slot) = (self.dist.panel_shape(panel), self.slot(panel));
        let (top, lower) = matrix_in(&mut self.slots[slot].staging, shape).split_rows(width);
        let below = self.store.cols() - (height - width)..self.store.cols();
        self.backend.assign(
            top.view().into(),
            self.parked_top.view_mut().into_part(0..width, 0..width),
            AlphaBeta::REPLACE,
        );
        self.backend.assign(
            lower.view().with(Op::Transpose),
            self.store.part(0..width, below),
            AlphaBeta::REPLACE,
        );
        self.parked = Some(panel);
        self.backend.finish()
    }

    fn own_rows(&self, panel: usize) -> OwnRows {
        let first = self.dist.rows.count_below(self.dist.row, self.dist.span(panel).start);
        let (height, count) = (self.dist.panel_shape(panel)[0], self.store.cols() - first);
        OwnRows { stored: first..first + count, in_panel: height - count..height }
    }

    /// Copies the panel out of the transposed matrix into its slot, which transposes it back.
    fn copy_out(&mut self, panel: usize, cols: Range<usize>) -> Result<()> {
        let (OwnRows { stored, in_panel: rows }, slot) = (self.own_rows(panel), self.slot(panel));
        let (on_device, Slot { staging, resident, .. }) = (self.on_device, &mut self.slots[slot]);
        let matrix = matrix_in(if on_device { resident } else { staging }, self.dist.panel_shape(panel));
        let target = matrix.into_part(rows, 0..cols.len());
        self.backend.assign(
            self.store.view().part(cols, stored).with(Op::Transpose),
            target,
            AlphaBeta::REPLACE,
        );
        self.backend.finish()
    }

    /// Factors the panel with the rest of the process column, broadcasts it, and stores the part that is
    /// kept.
    fn factor(&mut self, panel: usize, cols: Range<usize>) -> Result<()> {
        let (dist, slot, width) = (self.dist, self.slot(panel), cols.len());
        let (shape, top_owner) = (dist.panel_shape(panel), dist.owner(panel)[0]);
        let (backend, how, on_device, first) =
            (self.backend, self.tuning.recursion, self.on_device, dist.span(panel).start);
        let (Slot { staging, resident, uploaded, .. }, requests) =
            (&mut self.slots[slot], &mut self.requests);
        let mut pivots = vec![0; width];
        let mut matrix = matrix_in(if on_device { resident } else { staging }, shape);
        let singular = if self.tuning.method == Method::MixedPrecision {
            pivots = dist.span(panel).map(|row| row as u64).collect();
            factor_unpivoted(backend, dist, top_owner, matrix, self.top_staging.view_mut())?
        } else if dist.rows.nprocs == 1 {
            let singular = backend.getrf_panel(matrix, how, &mut pivots, &mut || requests.poll())?;
            for row in pivots.iter_mut() {
                *row += first as u64;
            }
            singular
        } else if let Some(gpu) = backend.as_gpu().filter(|_| on_device) {
            self.swapper.broadcast_top(matrix.part(0..width, 0..width), top_owner, &mut self.top_message)?;
            GpuPanel { gpu, dist, panel, requests, staging: &mut self.top_staging, pivots: &mut pivots }
                .factor(matrix)?
        } else {
            let cpu = backend.cpu();
            let mut top = cpu.read(matrix.view().part(0..width, 0..width))?;
            dist.grid.column.broadcast(&mut top, top_owner)?;
            cpu.assign(
                View::new(&top, width, width, width).into(),
                matrix.part(0..width, 0..width),
                AlphaBeta::REPLACE,
            );
            let mut search =
                DistributedPivot { dist, panel, requests, pivots: &mut pivots, outcome: Ok(None) };
            cpu.factor_with(matrix, how, &mut search);
            search.outcome?
        };
        self.singular = self.singular.or(singular.map(|column| first + column));
        pivots_in(&mut staging.view_mut(), width).copy_from_slice(&pivots);
        let sends_resident = backend.messenger().is_some();
        *uploaded = (on_device || sends_resident).then_some(panel);
        if sends_resident {
            copy_header(backend, staging, resident, width);
        }
        if !B::HOST && on_device != sends_resident && (sends_resident || dist.cols.nprocs > 1) {
            let (from, to) = if on_device { (resident, staging) } else { (staging, resident) };
            backend.assign(matrix_in(from, shape).view().into(), matrix_in(to, shape), AlphaBeta::REPLACE);
        }
        backend.wait(&mut || requests.poll())?;
        self.broadcast(panel)?;

        let OwnRows { stored, in_panel: rows } = self.own_rows(panel);
        let top = if top_owner == dist.row { width } else { 0 };
        let kept = if self.tuning.keeps_lower { rows.len() } else { top };
        let Slot { staging, resident, .. } = &mut self.slots[slot];
        let matrix = matrix_in(if on_device { resident } else { staging }, shape);
        let source = matrix.view().part(rows.start..rows.start + kept, 0..width).with(Op::Transpose);
        self.backend.assign(
            source,
            self.store.part(cols, stored.start..stored.start + kept),
            AlphaBeta::REPLACE,
        );
        Ok(())
    }

    /// Starts this rank's sends and receives in the panel's broadcast along the process row.
    fn broadcast(&mut self, panel: usize) -> Result<()> {
        let (dist, slot) = (self.dist, self.slot(panel));
        let (ranks, root) = (dist.cols.nprocs, dist.owner(panel)[1]);
        if ranks == 1 {
            return Ok(());
        }
        let peer = |offset: usize| dist.grid.rank_at(dist.row, (root + offset) % ranks);
        let len = message_len::<T>(dist.panel_shape(panel));
        let segments = self.tuning.broadcast.segments(len * size_of::<T>(), ranks).min(len);
        let Slot { staging, resident, fence, .. } = &mut self.slots[slot];
        let message = if self.backend.messenger().is_some() { resident } else { staging };
        for hop in self.tuning.broadcast.hops((dist.col + ranks - root) % ranks, ranks, segments) {
            let segment = message.view_mut().into_part(share(len, segments, hop.segment), 0..1);
            // SAFETY: `update` reads the buffer only after the receives, and `claim` waits for the sends
            // before it is reused.
            unsafe {
                if let Some(from) = hop.from {
                    self.requests.receive(&segment, peer(from))?;
                }
                let after = if hop.from.is_some() { self.requests.fence() } else { Fence::default() };
                for &to in &hop.to {
                    self.requests.send(segment.view(), peer(to), after)?;
                }
            }
        }
        *fence = self.requests.fence();
        Ok(())
    }

    /// The trailing update: applies a panel's swaps, `trsm` and `gemm` to this rank's columns `cols`.
    fn update(&mut self, panel: usize, cols: Range<usize>) -> Result<()> {
        let (backend, slot, span) = (self.backend, self.slot(panel), self.dist.span(panel));
        let is_parked = self.parked == Some(panel);
        if !is_parked {
            let fence = self.slots[slot].fence;
            self.timed(|times| &mut times.waiting, |this| this.requests.wait_for_receives(fence))?;
            let Slot { staging, resident, uploaded, .. } = &mut self.slots[slot];
            if backend.messenger().is_some() && uploaded.replace(panel) != Some(panel) {
                copy_header(backend, resident, staging, span.len());
                backend.finish()?;
            }
            self.note_pivots(panel);
        }
        backend.join_background();
        let (start, shape @ [height, width]) = (Instant::now(), self.dist.panel_shape(panel));
        let (in_background, Slot { staging, resident, uploaded, .. }) =
            (self.updates_in_background(), &mut self.slots[slot]);
        // Waiting for the GPU then costs nothing, and attributes the time correctly.
        let waits = self.on_device && !in_background;
        if !B::HOST && uploaded.replace(panel) != Some(panel) {
            backend.assign(
                matrix_in(staging, shape).view().into(),
                matrix_in(resident, shape),
                AlphaBeta::REPLACE,
            );
        }
        let (rows, (left, right)) = (self.store.cols(), self.store.reborrow().split_rows(cols.start));
        // L is transposed, as the matrix is.
        let (top, lower) = if is_parked {
            let lower = left.view().part(0..width, rows - (height - width)..rows);
            (self.parked_top.view().part(0..width, 0..width), lower.into())
        } else {
            let (top, lower) = matrix_in(if B::HOST { staging } else { resident }, shape).split_rows(width);
            (top.into_view(), lower.into_view().with(Op::Transpose))
        };
        let (requests, method, mut products) = (&mut self.requests, self.tuning.method, Duration::ZERO);
        let mut subtract = |upper: View<'_, T>, rest: ViewMut<'_, T>, swaps: &mut RequestQueue<'_>| {
            let mut progress = || requests.poll() | swaps.poll();
            if waits {
                backend.wait(&mut progress)?;
            }
            let start = Instant::now();
            let product = GemmArgs::new(upper, lower, rest, AlphaBeta::subtract());
            match method {
                Method::Pivoted if in_background => backend.gemm_in_background(product, &mut progress),
                Method::Pivoted => backend.gemm(product, &mut progress),
                Method::MixedPrecision => backend.gemm_reduced(product, &mut progress),
            }
            if waits {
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
