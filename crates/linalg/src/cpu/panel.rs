//! Recursive LU factorisation of a tall panel, by a team of threads.
//!
//! Each thread keeps the same rows throughout, so they stay in its cache. All walk the same recursion.
//! The leader also holds the top square: it alone solves there, elects pivots and swaps rows, while the
//! others wait at a barrier. Two barriers a column are all the synchronisation that the leaves need.

use std::ops::Range;
use std::sync::Mutex;

use super::simd::Isa;
use super::team::{Barrier, Team};
use super::triangle::{solve_left, subtract, subtract_multiple};
use crate::Scalar;
use crate::backend::Triangle;
use crate::pivoting::{Election, Recursion, Variant};
use crate::ranges::{pieces, share};
use crate::view::{View, ViewMut};

/// Fewer rows than this do not repay another thread at the barriers.
const ROWS_PER_THREAD: usize = 256;

/// A row of the panel, and the magnitude of its element in the current column.
type Nominee = Option<(usize, f64)>;

#[repr(align(128))]
#[derive(Default)]
struct Ballot(Mutex<Nominee>);

/// See [`super::Cpu::factor_with`].
pub(super) fn factor<T: Scalar>(
    isa: Isa,
    team: &Team,
    panel: ViewMut<'_, T>,
    recursion: Recursion,
    election: &mut dyn Election<T>,
) {
    let (height, width) = (panel.rows(), panel.cols());
    let threads = ((height - width) / ROWS_PER_THREAD).clamp(1, team.len());
    let barrier = Barrier::new(threads);
    let ballots: Vec<Ballot> = (0..threads).map(|_| Ballot::default()).collect();
    let member = |index: usize| {
        let rows = share(height - width, threads, index);
        let rows = if index == 0 { 0 } else { width + rows.start }..width + rows.end;
        Member { isa, panel: &panel, recursion, barrier: &barrier, ballots: &ballots, index, rows }
    };
    let mut leader = Leader { election, row: vec![T::ZERO; width] };
    let lead = || member(0).factor(0..width, &mut Some(&mut leader));
    team.run(threads, lead, &|index| member(index).factor(0..width, &mut None));
}

struct Leader<'a, T> {
    election: &'a mut dyn Election<T>,
    row: Vec<T>,
}

/// One thread's view of the work.
struct Member<'a, T> {
    isa: Isa,
    panel: &'a ViewMut<'a, T>,
    recursion: Recursion,
    barrier: &'a Barrier,
    ballots: &'a [Ballot],
    index: usize,
    rows: Range<usize>,
}

impl<'a, T: Scalar> Member<'a, T> {
    /// This thread's own rows, or for the leader any row while the others wait.
    #[inline(always)]
    fn write(&self, rows: Range<usize>, cols: Range<usize>) -> ViewMut<'a, T> {
        // SAFETY: by the rule above no other thread uses them, and each caller's parts are disjoint.
        unsafe { self.panel.alias(rows, cols) }
    }

    /// This thread's own rows, or rows of the top square that were finished before the last barrier.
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

    /// Has the leader turn rows `done` of `cols` into U, after subtracting what `earlier` contributes.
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
        let Recursion { outer, parts, narrowest, .. } = self.recursion;
        if cols.len() <= narrowest {
            return self.isa.run(
                #[inline(always)]
                || self.factor_leaf(cols, leader),
            );
        }
        let widest = cols.len().div_ceil(narrowest).div_ceil(parts) * narrowest;
        for part in pieces(cols.clone(), widest, narrowest) {
            let (before, after) = (cols.start..part.start, part.end..cols.end);
            if outer == Variant::Left {
                self.finish_rows(0..0, before.clone(), part.clone());
            }
            if outer != Variant::Right {
                self.update(self.rows_from(part.start), before.clone(), part.clone());
            }
            self.factor(part.clone(), leader);
            if outer == Variant::Crout {
                self.finish_rows(before, part, after);
            } else if outer == Variant::Right {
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
        let variant = self.recursion.inner;
        for col in cols.clone() {
            if variant != Variant::Right {
                for done in cols.start..col {
                    self.update_column(&self.rows_from(col), done, col);
                }
            }
            let owns_top = leader.as_ref().is_some_and(|leader| leader.election.owns_top());
            let rows = self.rows_from(if owns_top { col } else { self.panel.cols() });
            let nominee = largest(self.read(rows.clone(), col..col + 1).column(0));
            *self.ballots[self.index].0.lock().expect("no panic") =
                nominee.map(|(row, magnitude)| (rows.start + row, magnitude));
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

    /// Elects the pivot of `col`, and brings its row to the diagonal.
    fn pivot(&self, leader: &mut Leader<'_, T>, col: usize) {
        let nominees = self.ballots.iter().filter_map(|ballot| *ballot.0.lock().expect("no panic"));
        let nominee = nominees.reduce(|best, next| if next.1 > best.1 { next } else { best });
        if let Some((row, _)) = nominee.filter(|_| leader.election.is_contested()) {
            leader.row.iter_mut().enumerate().for_each(|(at, value)| *value = self.get(row, at));
        }
        let winner = leader.election.elect(col, nominee, &mut leader.row);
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
        let (rows, cols) = match self.recursion.inner {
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

/// The first element of the greatest magnitude. A NaN wins only where there is nothing else.
#[inline(always)]
fn largest<T: Scalar>(column: &[T]) -> Nominee {
    let greater = |best: T::Real, next: T::Real| if next > best { next } else { best };
    let mut best = (0, -T::Real::ONE);
    for (index, chunk) in column.chunks(256).enumerate() {
        let (vectors, rest) = chunk.as_chunks::<16>();
        let mut lanes = [best.1; 16];
        for vector in vectors {
            (0..16).for_each(|lane| lanes[lane] = greater(lanes[lane], vector[lane].magnitude()));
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
        column.iter_mut().for_each(|value| *value = *value * reciprocal);
    } else if pivot != T::ZERO {
        column.iter_mut().for_each(|value| *value = *value / pivot);
    }
}
