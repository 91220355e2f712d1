//! The overlay of three distributions of one dimension: a partition into parts, and the axes of the two
//! matrices that have this dimension. The two matrices are its *sides*.
//!
//! A *cell* is the intersection of one part with one coordinate of each side. A part is processed in steps.
//! Each step takes an equal share of every cell, so that every holder is equally busy in every step. The
//! indices of a step, cell after cell, are its *window*.

use crate::backend::Span;
use crate::layout::Axis;
use crate::ranges::share;

/// Bytes that listing one run of indices takes, at most.
const RUN_BYTES: usize = 256;

/// Consecutive indices of one cell.
#[derive(Clone, Copy)]
struct Run {
    /// The part, and the coordinate on each side.
    cell: [usize; 3],
    /// The local index of the first, on each side.
    places: [usize; 2],
    len: usize,
}

/// The numbering in which the indices of a span are given.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Frame {
    /// Local indices of the matrix on this side.
    Side(usize),
    /// Indices within a part's window.
    Window,
}

/// The indices of one step that move from one coordinate or part to another.
pub(crate) struct Group {
    pub(crate) ends: [usize; 2],
    pub(crate) spans: Vec<Span>,
    pub(crate) len: usize,
}

pub(crate) struct Dimension {
    parts: Axis,
    sides: [Axis; 2],
    /// For each side, the sorted pairs of a coordinate and a part that intersect, with the size of the
    /// intersection.
    overlaps: [Vec<([usize; 2], usize)>; 2],
    /// For each side, how many cells each coordinate has.
    cells_of: [Vec<usize>; 2],
    /// For each side, whether every part is a run of consecutive local indices of one coordinate.
    contiguous: [bool; 2],
    /// The longest part.
    pub(crate) longest: usize,
    /// The most cells in a part.
    pub(crate) most_cells: usize,
    cells: usize,
    runs: usize,
}

fn runs(parts: &Axis, sides: &[Axis; 2]) -> Vec<Run> {
    let (mut runs, mut index) = (Vec::new(), 0);
    while index < parts.len() {
        let all = [parts, &sides[0], &sides[1]].map(|axis| axis.run(index));
        let len = all[0].len.min(all[1].len).min(all[2].len);
        runs.push(Run { cell: all.map(|run| run.coord), places: [all[1].local, all[2].local], len });
        index += len;
    }
    runs.sort_by_key(|run| run.cell[0]);
    runs
}

/// Adds up the values of equal keys.
fn totals<K: Ord + Copy>(items: impl Iterator<Item = (K, usize)>) -> Vec<(K, usize)> {
    let mut items: Vec<_> = items.collect();
    items.sort_by_key(|item| item.0);
    items
        .chunk_by(|a, b| a.0 == b.0)
        .map(|equal| (equal[0].0, equal.iter().map(|item| item.1).sum()))
        .collect()
}

impl Dimension {
    pub(crate) fn new(parts: Axis, sides: [Axis; 2]) -> Self {
        let runs = runs(&parts, &sides);
        let contiguous = [0, 1].map(|side| {
            let continues = |a: &Run, b: &Run| {
                a.cell[1 + side] == b.cell[1 + side] && a.places[side] + a.len == b.places[side]
            };
            runs.windows(2).all(|pair| pair[0].cell[0] != pair[1].cell[0] || continues(&pair[0], &pair[1]))
        });
        let cells = totals(runs.iter().map(|run| (run.cell, run.len)));
        let cells_of = [0, 1].map(|side| {
            let mut counts = vec![0; sides[side].nprocs()];
            for (cell, _) in cells.iter() {
                counts[cell[1 + side]] += 1;
            }
            counts
        });
        Self {
            overlaps: [0, 1]
                .map(|side| totals(cells.iter().map(|&(cell, len)| ([cell[1 + side], cell[0]], len)))),
            longest: (0..parts.nprocs()).map(|part| parts.local_len(part)).max().unwrap_or(0),
            most_cells: cells.chunk_by(|a, b| a.0[0] == b.0[0]).map(<[_]>::len).max().unwrap_or(0),
            cells: cells.len(),
            runs: runs.len(),
            cells_of,
            contiguous,
            parts,
            sides,
        }
    }

    /// How many indices a coordinate on `side` has in common with a part.
    pub(crate) fn overlap(&self, side: usize, coord: usize, part: usize) -> usize {
        let overlaps = &self.overlaps[side];
        overlaps.binary_search_by_key(&[coord, part], |overlap| overlap.0).map_or(0, |at| overlaps[at].1)
    }

    /// How many cells a coordinate on `side` has. Each cell may round its share of a step up.
    pub(crate) fn cells_of(&self, side: usize, coord: usize) -> usize {
        self.cells_of[side][coord]
    }

    /// Whether every window is a run of consecutive local indices of one coordinate on `side`.
    pub(crate) fn is_in_order(&self, side: usize, steps: usize) -> bool {
        self.contiguous[side] && (steps == 1 || self.most_cells <= 1)
    }

    /// The length of a part's window.
    pub(crate) fn window(&self, part: usize, steps: usize, step: usize) -> usize {
        share(self.parts.local_len(part), steps, step).len()
    }

    /// A bound on the bytes that [`Self::groups`] takes on a rank that takes part in `cells` cells.
    pub(crate) fn table_bytes(&self, steps: usize, cells: usize) -> f64 {
        let listed = (self.runs + cells.min(self.cells) * steps).min(self.parts.len());
        ((listed + steps) * RUN_BYTES) as f64
    }

    /// For each step, the groups whose ends are `wanted`, sorted by their ends.
    ///
    /// With a single step, `keeps_order` keeps the indices in their global order, which a matrix that is used
    /// in place needs. Otherwise they are ordered cell after cell, so that what arrives from one rank is
    /// contiguous.
    pub(crate) fn groups(
        &self,
        (steps, keeps_order): (usize, bool),
        frames: [Frame; 2],
        wanted: impl Fn([usize; 2]) -> bool,
    ) -> Vec<Vec<Group>> {
        let mut runs = runs(&self.parts, &self.sides);
        if steps > 1 || !keeps_order {
            runs.sort_by_key(|run| run.cell);
        }
        let mut groups: Vec<Vec<Group>> = (0..steps).map(|_| Vec::new()).collect();
        for part in runs.chunk_by_mut(|a, b| a.cell[0] == b.cell[0]) {
            let mut before = 0;
            for cell in part.chunk_by_mut(|a, b| a.cell == b.cell) {
                let after = before + cell.iter().map(|run| run.len).sum::<usize>();
                let ends = frames.map(|frame| {
                    if let Frame::Side(side) = frame { cell[0].cell[1 + side] } else { cell[0].cell[0] }
                });
                if wanted(ends) {
                    let mut rest = cell;
                    for (step, groups) in groups.iter_mut().enumerate() {
                        let window = share(before, steps, step).len()..share(after, steps, step).len();
                        if !window.is_empty() {
                            take(&mut rest, window, frames, group_of(groups, ends));
                        }
                    }
                }
                before = after;
            }
        }
        groups
    }
}

fn group_of(groups: &mut Vec<Group>, ends: [usize; 2]) -> &mut Group {
    let at = groups.binary_search_by_key(&ends, |group| group.ends).unwrap_or_else(|at| {
        groups.insert(at, Group { ends, spans: Vec::new(), len: 0 });
        at
    });
    &mut groups[at]
}

/// Moves the first indices of `runs` into `group`, where they fill `window`.
fn take(runs: &mut &mut [Run], mut window: std::ops::Range<usize>, frames: [Frame; 2], group: &mut Group) {
    group.len += window.len();
    while !window.is_empty() {
        let run = &mut runs[0];
        let len = run.len.min(window.len());
        let [from, to] =
            frames.map(|frame| if let Frame::Side(side) = frame { run.places[side] } else { window.start });
        Span { from, to, len }.push_onto(&mut group.spans);
        (run.places, run.len, window.start) =
            (run.places.map(|place| place + len), run.len - len, window.start + len);
        if run.len == 0 {
            runs.split_off_first_mut();
        }
    }
}
