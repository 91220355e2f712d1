//! Recursive LU factorisation of a tall panel (LAPACK's `getrf`), on a thread pool.
//!
//! Each thread keeps the same rows throughout, so they stay in its cache. All threads follow the same
//! recursion. The leader, thread 0, also holds the top square: it alone solves there, chooses pivots and
//! swaps rows, while the others wait at a barrier. The leaves need two barriers for each column.

use std::ops::Range;
use std::sync::Mutex;

use super::pool::{Barrier, ThreadPool};
use super::simd::Isa;
use super::triangle::{solve_left, subtract, subtract_multiple};
use crate::Scalar;
use crate::backend::Triangle;
use crate::pivoting::{PivotSearch, Recursion, Variant};
use crate::ranges::{pieces, share};
use crate::view::{View, ViewMut};

/// With fewer rows than this, another thread costs more at the barriers than it saves.
const ROWS_PER_THREAD: usize = 256;

/// A pivot candidate: a row of the panel, and the magnitude of its element in the current column.
type Candidate = Option<(usize, f64)>;

#[repr(align(128))]
#[derive(Default)]
struct CandidateSlot(Mutex<Candidate>);

/// See [`super::Cpu::factor_with`].
pub(super) fn factor<T: Scalar>(
    isa: Isa,
    pool: &ThreadPool,
    panel: ViewMut<'_, T>,
    recursion: Recursion,
    search: &mut dyn PivotSearch<T>,
) {
    let (height, width) = (panel.rows(), panel.cols());
    let threads = ((height - width) / ROWS_PER_THREAD).clamp(1, pool.len());
    let barrier = Barrier::new(threads);
    let slots: Vec<CandidateSlot> = (0..threads).map(|_| CandidateSlot::default()).collect();
    let thread = |index: usize| {
        let rows = share(height - width, threads, index);
        let rows = if index == 0 { 0 } else { width + rows.start }..width + rows.end;
        PanelThread { isa, panel: &panel, recursion, barrier: &barrier, slots: &slots, index, rows }
    };
    let mut leader = Leader { search, row: vec![T::ZERO; width] };
    let lead = || thread(0).factor(0..width, &mut Some(&mut leader));
    pool.run(threads, lead, &|index| thread(index).factor(0..width, &mut None));
}

struct Leader<'a, T> {
    search: &'a mut dyn PivotSearch<T>,
    row: Vec<T>,
}

/// One thread's view of the work.
struct PanelThread<'a, T> {
    isa: Isa,
    panel: &'a ViewMut<'a, T>,
    recursion: Recursion,
    barrier: &'a Barrier,
    slots: &'a [CandidateSlot],
    index: usize,
    rows: Range<usize>,
}

impl<'a, T: Scalar> PanelThread<'a, T> {
    /// A mutable part of the panel. It must be this thread's own rows, or for the leader any rows while the
    /// others wait at the barrier.
    #[inline(always)]
    fn write(&self, rows: Range<usize>, cols: Range<usize>) -> ViewMut<'a, T> {
        // SAFETY: each other thread keeps to its own rows or waits at the barrier, so none uses these
        // rows. A thread's live parts are disjoint.
        unsafe { self.panel.alias(rows, cols) }
    }

    /// A part of the panel for reading: this thread's own rows, or rows of the top square that were finished
    /// before the last barrier.
    #[inline(always)]
    fn read(&self, rows: Range<usize>, cols: Range<usize>) -> View<'a, T> {
        self.panel.view().part(rows, cols)
    }

    #[inline(always)]
    fn get(&self, row: usize, col: usize) -> T {
        self.read(row..row + 1, col..col + 1).column(0)[0]
    }

    #[inline(always)]
    fn set(&self, row: usize, col: usize, value: T) {
        self.write(row..row + 1, col..col + 1).column(0)[0] = value;
    }

    /// This thread's rows from `first` on.
    fn rows_from(&self, first: usize) -> Range<usize> {
        self.rows.start.max(first)..self.rows.end
    }

    /// Subtracts from `rows` of `cols` what the factored columns `done` contribute.
    fn update(&self, rows: Range<usize>, done: Range<usize>, cols: Range<usize>) {
        let (l, u) = (self.read(rows.clone(), done.clone()), self.read(done, cols.clone()));
        subtract(self.isa, l, u, self.write(rows, cols));
    }

    /// The leader turns rows `done` of `cols` into U, after subtracting what the columns `earlier`
    /// contribute.
    fn finish_rows(&self, earlier: Range<usize>, done: Range<usize>, cols: Range<usize>) {
        if done.is_empty() || cols.is_empty() {
            return;
        }
        if self.index == 0 {
            self.update(done.clone(), earlier, cols.clone());
            let lower = self.read(done.clone(), done.clone());
            solve_left(self.isa, Triangle::UnitLower, lower.into(), self.write(done, cols));
        }
        self.barrier.wait();
    }

    fn factor(&self, cols: Range<usize>, leader: &mut Option<&mut Leader<'_, T>>) {
        let Recursion { rfact, ndiv, nbmin, .. } = self.recursion;
        if cols.len() <= nbmin {
            return self.isa.run(
                #[inline(always)]
                || self.factor_leaf(cols, leader),
            );
        }
        let widest = cols.len().div_ceil(nbmin).div_ceil(ndiv) * nbmin;
        for part in pieces(cols.clone(), widest, nbmin) {
            let (before, after) = (cols.start..part.start, part.end..cols.end);
            if rfact == Variant::Left {
                self.finish_rows(0..0, before.clone(), part.clone());
            }
            if rfact != Variant::Right {
                self.update(self.rows_from(part.start), before.clone(), part.clone());
            }
            self.factor(part.clone(), leader);
            if rfact == Variant::Crout {
                self.finish_rows(before, part, after);
            } else if rfact == Variant::Right {
                self.finish_rows(0..0, part.clone(), after.clone());
                self.update(self.rows_from(part.end), part, after);
            }
        }
    }

    /// Subtracts from `rows` of column `col` what the factored column `done` contributes.
    #[inline(always)]
    fn update_column(&self, rows: &Range<usize>, done: usize, col: usize) {
        let l = self.read(rows.clone(), done..done + 1).column(0);
        subtract_multiple(self.write(rows.clone(), col..col + 1).column(0), self.get(done, col), l);
    }

    #[inline(always)]
    fn factor_leaf(&self, cols: Range<usize>, leader: &mut Option<&mut Leader<'_, T>>) {
        let variant = self.recursion.pfact;
        for col in cols.clone() {
            if variant != Variant::Right {
                for done in cols.start..col {
                    self.update_column(&self.rows_from(col), done, col);
                }
            }
            let owns_top = leader.as_ref().is_some_and(|leader| leader.search.owns_top());
            let rows = self.rows_from(if owns_top { col } else { self.panel.cols() });
            let candidate = largest(self.read(rows.clone(), col..col + 1).column(0));
            *self.slots[self.index].0.lock().expect("no panic") =
                candidate.map(|(row, magnitude)| (rows.start + row, magnitude));
            self.barrier.wait();
            if let Some(leader) = leader {
                self.pivot(leader, col);
                self.prepare_next(cols.start..col + 1, cols.end);
            }
            self.barrier.wait();

            let below = self.rows_from(col + 1);
            divide(self.write(below.clone(), col..col + 1).column(0), self.get(col, col));
            if variant == Variant::Right {
                for later in col + 1..cols.end {
                    self.update_column(&below, col, later);
                }
            }
        }
    }

    /// Chooses the pivot of `col`, and swaps its row onto the diagonal.
    fn pivot(&self, leader: &mut Leader<'_, T>, col: usize) {
        let candidates = self.slots.iter().filter_map(|slot| *slot.0.lock().expect("no panic"));
        let candidate = candidates.reduce(|best, next| if next.1 > best.1 { next } else { best });
        if let Some((row, _)) = candidate.filter(|_| leader.search.is_distributed()) {
            for (at, value) in leader.row.iter_mut().enumerate() {
                *value = self.get(row, at);
            }
        }
        let winner = leader.search.choose(col, candidate, &mut leader.row);
        for (at, &remote) in leader.row.iter().enumerate() {
            let displaced = self.get(col, at);
            self.set(col, at, winner.map_or(remote, |row| self.get(row, at)));
            if let Some(row) = winner {
                self.set(row, at, displaced);
            }
        }
    }

    /// Computes the elements of U that the column after `done` needs, in a leaf that stops at `end`.
    fn prepare_next(&self, done: Range<usize>, end: usize) {
        let (rows, cols) = match self.recursion.pfact {
            Variant::Left => (done.clone(), done.end..end.min(done.end + 1)),
            Variant::Crout => (done.end - 1..done.end, done.end..end),
            Variant::Right => return,
        };
        for (row, col) in rows.flat_map(|row| cols.clone().map(move |col| (row, col))) {
            let terms = (done.start..row).map(|at| self.get(row, at) * self.get(at, col));
            self.set(row, col, terms.fold(self.get(row, col), |sum, term| sum - term));
        }
    }
}

/// BLAS's `iamax`: the first element of the greatest magnitude. A NaN is chosen only if all are NaN.
#[inline(always)]
fn largest<T: Scalar>(column: &[T]) -> Candidate {
    let greater = |best: T::Real, next: T::Real| if next > best { next } else { best };
    let mut best = (0, -T::Real::ONE);
    for (index, chunk) in column.chunks(256).enumerate() {
        let (vectors, rest) = chunk.as_chunks::<16>();
        let mut lanes = [best.1; 16];
        for vector in vectors {
            for lane in 0..16 {
                lanes[lane] = greater(lanes[lane], vector[lane].magnitude());
            }
        }
        let top = lanes.into_iter().chain(rest.iter().map(|value| value.magnitude())).fold(best.1, greater);
        if top > best.1 {
            best = (index * 256, top);
        }
    }
    let offset = column[best.0..].iter().position(|value| value.magnitude() == best.1).unwrap_or(0);
    (!column.is_empty()).then(|| (best.0 + offset, best.1.to_f64().re))
}

/// Divides by the pivot: through its reciprocal unless that overflows, and not at all if it is zero.
#[inline(always)]
fn divide<T: Scalar>(column: &mut [T], pivot: T) {
    // Scaling by the magnitude first keeps a complex division from overflowing.
    let size = T::from_f64(pivot.magnitude().to_f64().re, 0.0);
    let shrink = T::from_f64(1.0 / size.to_f64().re, 0.0);
    if shrink.to_f64().is_finite() {
        let reciprocal = if T::PARTS == 1 { T::ONE / pivot } else { shrink / (pivot * shrink) };
        for value in column.iter_mut() {
            *value = *value * reciprocal;
        }
    } else if pivot != T::ZERO {
        for value in column.iter_mut() {
            *value = *value / pivot;
        }
    }
}
