//! Which rank holds which elements of a matrix.

mod axis;

use std::ops::Range;
use std::sync::Arc;

use allfold_core::{Result, ensure};

pub(crate) use self::axis::Axis;
pub use self::axis::Cyclic;
use crate::view::{View, ViewMut};

/// A row coordinate and a column coordinate. Their elements are stored as one column-major matrix.
pub(crate) type Block = [usize; 2];

/// The most blocks in a layout, and the most rows or columns.
const MAX_BLOCKS: usize = 1 << 28;
const MAX_LEN: usize = 1 << 48;

/// How a matrix is distributed over ranks. Every rank describes the whole matrix, and in the same way.
///
/// A rank stores its blocks one after another, in column-major order of the blocks, and each block is
/// column-major. In a block-cyclic layout all that a rank holds counts as one block, so it is ScaLAPACK's
/// local array with the least leading dimension. [`Layout::indices`] lists the order.
///
/// # Example
/// ```
/// # use allfold_linalg::Layout;
/// let cyclic = Layout::block_cyclic([2, 4], [1, 1], [1, 2])?;
/// assert_eq!(cyclic.indices(1).collect::<Vec<_>>(), [(0, 1), (1, 1), (0, 3), (1, 3)]);
///
/// let by_rows = Layout::blocks(&[0, 1, 4], &[0, 2], |block_row, _| block_row)?;
/// assert_eq!((by_rows.shape(), by_rows.local_len(1)), ([4, 2], 6));
/// assert_eq!(by_rows.transposed().shape(), [2, 4]);
/// # Ok::<(), allfold_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub(crate) axes: [Axis; 2],
    /// How many ranks hold each block.
    pub(crate) copies: usize,
    /// Those ranks, for one block after another.
    holders: Arc<[u32]>,
}

impl Layout {
    /// A 2-D block-cyclic layout with blocks of `block` rows and columns, on a `grid` of ranks in row-major
    /// order.
    ///
    /// Fails with `InvalidArgument` if a block or the grid is empty, or the matrix is too large to index.
    pub fn block_cyclic(shape: [usize; 2], block: [usize; 2], grid: [usize; 2]) -> Result<Self> {
        ensure!(!block.contains(&0), InvalidArgument, "blocks of {} x {} are empty", block[0], block[1]);
        check_size(shape, grid)?;
        let axes = [0, 1].map(|side| Cyclic::new(shape[side], block[side], grid[side]));
        Ok(Self::cyclic(axes, grid, |[row, col]| row * grid[1] + col))
    }

    /// Any grid of blocks. Block (i, j) has the rows `row_cuts[i]..row_cuts[i + 1]` and the columns
    /// `col_cuts[j]..col_cuts[j + 1]`, and is held by the rank `owner(i, j)`.
    ///
    /// Fails with `InvalidArgument` unless each list has at least two cuts, starts at 0 and never decreases.
    pub fn blocks(
        row_cuts: &[usize],
        col_cuts: &[usize],
        owner: impl Fn(usize, usize) -> usize,
    ) -> Result<Self> {
        let cuts = [row_cuts, col_cuts];
        let valid = cuts.iter().all(|cuts| cuts.len() >= 2 && cuts[0] == 0 && cuts.is_sorted());
        ensure!(
            valid,
            InvalidArgument,
            "each list of cuts must have at least two entries, start at 0 and never decrease"
        );
        check_size(cuts.map(|cuts| cuts[cuts.len() - 1]), cuts.map(|cuts| cuts.len() - 1))?;
        Ok(Self::new(cuts.map(|cuts| Axis::Cuts(cuts.into())), 1, |[row, col], _| owner(row, col)))
    }

    /// A block-cyclic layout on any ranks. An axis with `nprocs` = 1 is replicated along that side of the
    /// grid.
    #[doc(hidden)]
    pub fn cyclic(axes: [Cyclic; 2], grid: [usize; 2], rank_at: impl Fn([usize; 2]) -> usize) -> Self {
        let [down, across] = [0, 1].map(|side| grid[side] / axes[side].nprocs);
        Self::new(axes.map(Axis::Cyclic), down * across, |[row, col], copy| {
            rank_at([row + copy % down, col + copy / down])
        })
    }

    pub(crate) fn new(axes: [Axis; 2], copies: usize, holder: impl Fn(Block, usize) -> usize) -> Self {
        let down = axes[0].nprocs();
        let holders = (0..down * axes[1].nprocs() * copies).map(|at| {
            let rank = holder([at / copies % down, at / copies / down], at % copies);
            rank.try_into().unwrap_or(u32::MAX)
        });
        Self { holders: holders.collect(), axes, copies }
    }

    /// The numbers of rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        [self.axes[0].len(), self.axes[1].len()]
    }

    /// The layout of the transpose in which every element stays on its rank.
    #[must_use]
    pub fn transposed(&self) -> Self {
        let axes = [self.axes[1].clone(), self.axes[0].clone()];
        Self::new(axes, self.copies, |[row, col], copy| self.holders([col, row])[copy] as usize)
    }

    /// How many elements `rank` stores.
    pub fn local_len(&self, rank: usize) -> usize {
        self.blocks_of(rank).map(|block| self.block_len(block)).fold(0, usize::saturating_add)
    }

    /// The row and the column of each element that `rank` stores, in the order of storage.
    pub fn indices(&self, rank: usize) -> impl Iterator<Item = (usize, usize)> {
        self.blocks_of(rank).flat_map(move |block| {
            let global = move |side: usize, local| self.axes[side].global(block[side], local);
            let [rows, cols] = self.block_shape(block);
            (0..cols)
                .map(move |col| global(1, col))
                .flat_map(move |col| (0..rows).map(move |row| (global(0, row), col)))
        })
    }

    pub(crate) fn block_shape(&self, block: Block) -> [usize; 2] {
        [0, 1].map(|side| self.axes[side].local_len(block[side]))
    }

    pub(crate) fn block_len(&self, block: Block) -> usize {
        let [rows, cols] = self.block_shape(block);
        rows.saturating_mul(cols)
    }

    pub(crate) fn holders(&self, [row, col]: Block) -> &[u32] {
        &self.holders[(row + col * self.axes[0].nprocs()) * self.copies..][..self.copies]
    }

    /// The holder from which `reader` gets a block.
    pub(crate) fn source(&self, block: Block, reader: usize) -> usize {
        let holders = self.holders(block);
        if holders.contains(&(reader as u32)) { reader } else { holders[reader % holders.len()] as usize }
    }

    /// Every pair of a rank and a block that it holds.
    pub(crate) fn holdings(&self) -> impl Iterator<Item = (usize, Block)> {
        let (down, copies) = (self.axes[0].nprocs(), self.copies);
        self.holders
            .iter()
            .enumerate()
            .map(move |(at, &rank)| (rank as usize, [at / copies % down, at / copies / down]))
    }

    pub(crate) fn blocks_of(&self, rank: usize) -> impl Iterator<Item = Block> {
        self.holdings().filter(move |holding| holding.0 == rank).map(|holding| holding.1)
    }

    /// Whether `other` has the same blocks on the same ranks, though it may describe them differently.
    pub(crate) fn is_equivalent(&self, other: &Self) -> bool {
        let is_same = |[ours, theirs]: [&Axis; 2]| {
            ours == theirs || (ours.nprocs().max(theirs.nprocs()) == 1 && ours.len() == theirs.len())
        };
        self.holders == other.holders && (0..2).all(|side| is_same([&self.axes[side], &other.axes[side]]))
    }

    /// Whether it is block-cyclic, so that no rank has more than one block.
    pub(crate) fn is_cyclic(&self) -> bool {
        self.axes.iter().all(|axis| matches!(axis, Axis::Cyclic(_)))
    }

    /// The layout of a panel of `width` columns, whose rows are distributed as this cyclic layout's rows or
    /// columns (`side` 0 or 1). Each rank thus has the rows that an update of its own block needs.
    pub(crate) fn aligned(&self, side: usize, width: usize) -> Self {
        let others = self.axes[1 - side].nprocs();
        Self::new([self.axes[side].clone(), Axis::whole(width)], others * self.copies, |[coord, _], copy| {
            let block = if side == 0 { [coord, copy % others] } else { [copy % others, coord] };
            self.holders(block)[copy / others] as usize
        })
    }

    /// The layout of the same panel in which each row is on only one of `ranks`.
    pub(crate) fn without_copies(self, ranks: usize) -> Self {
        let [rows, cols] = self.shape();
        if self.copies == 1 { self } else { Self::by_rows([rows, cols], ranks) }
    }

    /// Each of `ranks` has an equal share of consecutive rows.
    pub(crate) fn by_rows([rows, cols]: [usize; 2], ranks: usize) -> Self {
        Self::new([Axis::even(rows, ranks, 1), Axis::whole(cols)], 1, |[rank, _], _| rank)
    }

    /// Each of `ranks` has the whole matrix.
    pub(crate) fn replicated(shape: [usize; 2], ranks: usize) -> Self {
        Self::new(shape.map(Axis::whole), ranks, |_, rank| rank)
    }

    /// Fails if a block is on a rank that a communicator of `size` does not have.
    pub(crate) fn check_ranks(&self, size: usize) -> Result<()> {
        let last = self.holders.iter().max().map_or(0, |&rank| rank as usize);
        ensure!(last < size, InvalidArgument, "a layout uses rank {last}, but there are {size} ranks");
        Ok(())
    }
}

fn check_size([rows, cols]: [usize; 2], [down, across]: [usize; 2]) -> Result<()> {
    let fits = rows.max(cols) <= MAX_LEN && rows.checked_mul(cols).is_some();
    ensure!(fits, InvalidArgument, "a matrix of {rows} x {cols} is too large");
    let fits = (1..=MAX_BLOCKS).contains(&down.saturating_mul(across));
    ensure!(fits, InvalidArgument, "a grid of {down} x {across} must have from 1 to {MAX_BLOCKS} blocks");
    Ok(())
}

/// A distributed matrix: a layout, and views of the blocks that this rank holds.
#[derive(Clone, Debug)]
pub struct DistMatrix<V> {
    pub(crate) layout: Layout,
    pub(crate) blocks: Vec<(Block, V)>,
}

impl<V> DistMatrix<V> {
    /// Calls `view` for each block of `rank` with its shape, in the order of storage.
    pub fn new(layout: Layout, rank: usize, mut view: impl FnMut(Block, [usize; 2]) -> V) -> Self {
        let blocks = layout.blocks_of(rank).map(|block| (block, view(block, layout.block_shape(block))));
        Self { blocks: blocks.collect(), layout }
    }

    /// The numbers of rows and columns of the whole matrix.
    pub fn shape(&self) -> [usize; 2] {
        self.layout.shape()
    }

    /// A submatrix, given its rows and columns. `part` cuts a view.
    fn cut(self, ranges: [Range<usize>; 2], part: fn(V, Range<usize>, Range<usize>) -> V) -> Self {
        let axes = &self.layout.axes;
        let places = |block: Block, side: usize| axes[side].local_range(block[side], ranges[side].clone());
        let blocks = self
            .blocks
            .into_iter()
            .map(|(block, view)| (block, part(view, places(block, 0), places(block, 1))));
        let axes = [0, 1].map(|side| axes[side].part(ranges[side].clone()));
        DistMatrix { blocks: blocks.collect(), layout: Layout { axes, ..self.layout } }
    }
}

impl<'a, T: Copy> DistMatrix<View<'a, T>> {
    /// The blocks of `rank`, which follow one another in the column `elements`.
    pub(crate) fn packed_view(layout: Layout, rank: usize, mut elements: View<'a, T>) -> Self {
        Self::new(layout, rank, |_, [rows, cols]| elements.take(rows, cols))
    }

    /// A submatrix, given its rows and columns.
    pub(crate) fn part(&self, ranges: [Range<usize>; 2]) -> Self {
        self.clone().cut(ranges, View::part)
    }
}

impl<'a, T: Copy> DistMatrix<ViewMut<'a, T>> {
    /// The blocks of `rank`, taken from the front of the column `buffer`.
    pub(crate) fn packed(layout: Layout, rank: usize, buffer: &mut ViewMut<'a, T>) -> Self {
        Self::new(layout, rank, |_, [rows, cols]| buffer.take(rows, cols))
    }

    /// A submatrix, given its rows and columns.
    #[must_use]
    pub(crate) fn into_part(self, ranges: [Range<usize>; 2]) -> Self {
        self.cut(ranges, ViewMut::into_part)
    }

    /// Lends the matrix for reading.
    pub(crate) fn view(&self) -> DistMatrix<View<'_, T>> {
        let blocks = self.blocks.iter().map(|(block, view)| (*block, view.view()));
        DistMatrix { layout: self.layout.clone(), blocks: blocks.collect() }
    }

    /// Lends the matrix for writing.
    pub(crate) fn reborrow(&mut self) -> DistMatrix<ViewMut<'_, T>> {
        let blocks = self.blocks.iter_mut().map(|(block, view)| (*block, view.reborrow()));
        DistMatrix { layout: self.layout.clone(), blocks: blocks.collect() }
    }
}
