//! ScaLAPACK's array descriptors: checking them as PBLAS does, and turning them into layouts.

use allfold_linalg::{Cyclic, DistMatrix, Layout, Scalar, View, ViewMut};

use crate::Address;
use crate::blacs::{Blacs, Grid, Integers};

/// The entries of a descriptor of type 2. PBLAS reports errors in a descriptor of type 1 by these numbers
/// too.
const ENTRIES: [&str; 11] = ["DTYPE", "CTXT", "M", "N", "IMB", "INB", "MB", "NB", "RSRC", "CSRC", "LLD"];
const TYPE: usize = 0;
const CONTEXT: usize = 1;
/// Indices of the entries for the rows. The entry after each is for the columns.
const LEN: usize = 2;
const FIRST: usize = 4;
const BLOCK: usize = 6;
const SOURCE: usize = 8;
const STRIDE: usize = 10;

/// The first bad argument of a call. As in PBLAS, its position is 100 times the argument's number, plus the
/// entry's number for a descriptor.
#[derive(Default)]
pub(crate) struct ArgumentError(Option<(i64, String)>);

pub(crate) struct BadArgument {
    /// The number that PBLAS reports for it.
    pub number: i64,
    pub why: String,
}

impl ArgumentError {
    pub(crate) fn require(&mut self, holds: bool, position: i64, why: impl FnOnce() -> String) {
        if !holds && self.0.as_ref().is_none_or(|first| position < first.0) {
            self.0 = Some((position, why()));
        }
    }

    pub(crate) fn into_first(self) -> Option<BadArgument> {
        let (position, why) = self.0?;
        Some(BadArgument { number: if position % 100 == 0 { position / 100 } else { position }, why })
    }
}

/// The [number](BadArgument::number) by which the routines outside PBLAS know a bad argument. They count the
/// entries of a descriptor of type 1.
pub(crate) fn short_form_number(number: i64) -> i64 {
    if number > 100 && number % 100 > BLOCK as i64 { number - 2 } else { number }
}

/// A size that a call gives, with the number of its argument.
pub(crate) type Size = (i64, i64);

/// The arguments that stand for one matrix.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<T> {
    pub data: *mut T,
    pub described: Submatrix,
}

/// A submatrix: its first row and column, counted from 1, and the entries of its descriptor.
#[derive(Clone, Copy)]
pub(crate) struct Submatrix {
    pub start: [i64; 2],
    pub entries: [i64; ENTRIES.len()],
}

impl Submatrix {
    /// Relaxes the descriptor as `p?gemr2d` does: it ignores the type, and accepts a leading dimension of 0
    /// from a process that has no rows.
    pub(crate) fn for_gemr2d(mut self) -> Self {
        self.entries[TYPE] = 2;
        self.entries[STRIDE] += i64::from(self.entries[STRIDE] == 0);
        self
    }

    pub(crate) fn context(&self) -> i64 {
        self.entries[CONTEXT]
    }

    /// Whether it starts at a block of rows (`side` 0) or columns, in a descriptor that all of ScaLAPACK takes.
    fn starts_at_a_block(&self, side: usize) -> bool {
        let offset = self.start[side].wrapping_sub(1).checked_rem(self.entries[BLOCK + side]);
        self.entries[TYPE] == 1 && self.entries[SOURCE + side] >= 0 && offset == Some(0)
    }

    /// Whether its blocks are square, and it starts at one. ScaLAPACK's factorisations need that.
    pub(crate) fn has_square_blocks(&self) -> bool {
        (0..2).all(|side| self.starts_at_a_block(side)) && self.entries[BLOCK] == self.entries[BLOCK + 1]
    }

    /// Whether the rows (`side` 0) or columns of `other` are distributed as its own, which start at a block.
    pub(crate) fn is_aligned_with(&self, other: &Self, side: usize, blacs: &'static Blacs) -> bool {
        let Some(grid) = blacs.grid(self.context()).filter(|_| other.starts_at_a_block(side)) else {
            return false;
        };
        let first_owner = |matrix: &Self| {
            let blocks_before = (matrix.start[side] - 1) / matrix.entries[BLOCK + side];
            blocks_before.wrapping_add(matrix.entries[SOURCE + side]) % grid.shape[side] as i64
        };
        self.entries[BLOCK + side] == other.entries[BLOCK + side] && first_owner(self) == first_owner(other)
    }

    /// This process's rows (`side` 0) or columns among the first `count`: the index of each in the local array, and
    /// in the submatrix.
    pub(crate) fn local_indices(
        &self,
        side: usize,
        grid: &Grid,
        count: usize,
    ) -> impl Iterator<Item = (usize, usize)> {
        let (axis, first) = (self.axis(side, grid.shape), self.start[side] as usize - 1);
        let coord = grid.here[side] % axis.nprocs;
        let locals = axis.count_below(coord, first)..axis.count_below(coord, first + count);
        locals.map(move |local| (local, axis.global(coord, local) - first))
    }

    /// Checks the submatrix `name` of `sizes`, whose descriptor is argument number `argument`.
    pub(crate) fn check(
        &self,
        first_error: &mut ArgumentError,
        grid: &Grid,
        name: char,
        sizes: [Size; 2],
        argument: i64,
    ) {
        let (entries, empty) = (self.entries, sizes.iter().any(|size| size.0 == 0));
        let require =
            |first_error: &mut ArgumentError, entry: usize, holds: bool, must: &dyn std::fmt::Display| {
                let why =
                    || format!("DESC{name}[{}_] is {}, but must be {must}", ENTRIES[entry], entries[entry]);
                first_error.require(holds, 100 * argument + 1 + entry as i64, why);
            };
        let of_start =
            |side: usize| (100 * (argument - 2 + side as i64), ['I', 'J'][side], ["rows", "columns"][side]);
        for (side, (size, number)) in sizes.into_iter().enumerate() {
            let ((position, letter, what), start) = (of_start(side), self.start[side]);
            first_error.require(size >= 0, 100 * number, || format!("sub({name}) cannot have {size} {what}"));
            first_error.require(start >= 1, position, || {
                format!("{letter}{name} is {start}, but must be at least 1")
            });
        }
        let (known, ours) = (matches!(entries[TYPE], 1 | 2), self.context() == grid.context);
        require(first_error, TYPE, known, &"1 or 2");
        require(first_error, CONTEXT, ours, &"that of the other operands");
        if !known || !ours {
            return;
        }
        for (side, (size, _)) in sizes.into_iter().enumerate() {
            let ((position, letter, what), start, len) =
                (of_start(side), self.start[side], entries[LEN + side]);
            require(
                first_error,
                LEN + side,
                len >= i64::from(!empty),
                &format_args!("at least {}", u8::from(!empty)),
            );
            for entry in [FIRST, BLOCK] {
                require(first_error, entry + side, entries[entry + side] >= 1, &"at least 1");
            }
            let last = grid.shape[side] as i64 - 1;
            require(
                first_error,
                SOURCE + side,
                (-1..=last).contains(&entries[SOURCE + side]),
                &format_args!("from -1 to {last}"),
            );
            let inside = empty
                || entries[LEN].min(entries[LEN + 1]) < 1
                || start.saturating_add(size) <= len.saturating_add(1);
            first_error.require(inside, position, || {
                format!("{size} {what} from {letter}{name} = {start} do not lie within {len}")
            });
        }
        let mut least = 1;
        if !empty && first_error.0.is_none() {
            let [rows, cols] = [0, 1].map(|side| {
                let axis = self.axis(side, grid.shape);
                axis.count_below(grid.here[side] % axis.nprocs, axis.len)
            });
            least = if cols == 0 { 1 } else { rows.max(1) as i64 };
        }
        require(first_error, STRIDE, entries[STRIDE] >= least, &format_args!("at least {least}"));
    }

    /// The distribution of the whole matrix's rows or columns. A source process of -1 replicates them.
    fn axis(&self, side: usize, grid: [usize; 2]) -> Cyclic {
        let [len, first, block] = [LEN, FIRST, BLOCK].map(|entry| self.entries[entry + side] as usize);
        let (nprocs, source) =
            usize::try_from(self.entries[SOURCE + side]).map_or((1, 0), |source| (grid[side], source));
        Cyclic { len, first, block, nprocs, source }
    }
}

impl<T> Matrix<T> {
    /// # Safety
    /// `descriptor` must have the entries of its type.
    pub(crate) unsafe fn read(blacs: &Blacs, data: Address, start: [i64; 2], descriptor: Integers) -> Self {
        // SAFETY: `index` is below the number of entries that this type of descriptor has.
        let entry = |index| unsafe { blacs.read(descriptor, index) };
        let places = if entry(TYPE) == 2 {
            [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
        } else {
            [0, 1, 2, 3, 4, 5, 4, 5, 6, 7, 8]
        };
        Self { data: data.cast(), described: Submatrix { start, entries: places.map(entry) } }
    }
}

impl<T: Scalar> Matrix<T> {
    /// This process's part of the submatrix of `shape`.
    fn matrix<V>(
        &self,
        shape: [usize; 2],
        grid: &impl GridMapping,
        view: impl Fn(*mut T, usize, usize, usize) -> V,
    ) -> DistMatrix<V> {
        let axes = [0, 1].map(|side| self.described.axis(side, grid.shape()));
        let (start, stride) =
            (self.described.start.map(|start| start as usize - 1), self.described.entries[STRIDE] as usize);
        let parts = [0, 1].map(|side| axes[side].part(start[side]..start[side] + shape[side]));
        let layout = Layout::cyclic(parts, grid.shape(), |place| grid.rank_at(place));
        DistMatrix::new(layout, grid.own_rank(), |block, [rows, cols]| {
            let [row, col] = [0, 1].map(|side| axes[side].count_below(block[side], start[side]));
            view(self.data.wrapping_add(row + col * stride), rows, cols, stride.max(rows))
        })
    }

    /// # Safety
    /// The descriptor must have been checked, and must describe the data. Nothing may write the data during
    /// `'a`.
    pub(crate) unsafe fn input<'a>(
        &self,
        shape: [usize; 2],
        mapping: &impl GridMapping,
    ) -> DistMatrix<View<'a, T>> {
        // SAFETY: the checked descriptor puts this view inside the local array, which nothing writes during
        // `'a`.
        self.matrix(shape, mapping, |start, rows, cols, stride| unsafe {
            View::from_raw(start, rows, cols, stride)
        })
    }

    /// # Safety
    /// The descriptor must have been checked, and must describe the data. Nothing else may use the data
    /// during `'a`.
    pub(crate) unsafe fn output<'a>(
        &self,
        shape: [usize; 2],
        mapping: &impl GridMapping,
    ) -> DistMatrix<ViewMut<'a, T>> {
        // SAFETY: the checked descriptor puts this view inside the local array, which nothing else uses
        // during `'a`.
        self.matrix(shape, mapping, |start, rows, cols, stride| unsafe {
            ViewMut::from_raw(start, rows, cols, stride)
        })
    }
}

/// The mapping from a matrix's process grid to the ranks of a communicator.
pub(crate) trait GridMapping {
    fn shape(&self) -> [usize; 2];
    /// The rank of this process, which need not be in the grid.
    fn own_rank(&self) -> usize;
    fn rank_at(&self, place: [usize; 2]) -> usize;
}

impl GridMapping for Grid {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn own_rank(&self) -> usize {
        self.rank_at(self.here)
    }

    fn rank_at(&self, place: [usize; 2]) -> usize {
        Grid::rank_at(self, place)
    }
}
