//! The ranks that share one GPU, and the pipeline that moves their blocks to it and back.
//!
//! Each rank has two slots of shared memory, which the leader has pinned. In each round every rank copies a
//! tile to or from one of its slots, while the GPU's copy engine works on all the other slots. A barrier ends
//! the round.

use std::ops::Range;

use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use allfold_gpu::{Context, Pinned};
use allfold_transport::Window;

use crate::backend::AlphaBeta;
use crate::ranges::pieces;
use crate::{Backend, Cpu, DistMatrix, GpuBackend, Layout, Scalar, View, ViewMut};

/// The size of one slot of every rank together, and the least and the most for one rank.
const ROUND_BYTES: usize = 64 << 20;
const SLOT_BYTES: [usize; 2] = if cfg!(test) { [512; 2] } else { [256 << 10, 8 << 20] };

pub(super) struct Group {
    /// Rank 0 is the leader.
    comm: Communicator,
    /// The rank of each member in the layouts.
    members: Vec<usize>,
    /// Declared before `slots`, so that they are unpinned before they are unmapped.
    pinned: Vec<Pinned>,
    slots: Window,
}

/// The leader's device memory for the blocks of all members, one after another.
pub(super) struct OnDevice<'a, T> {
    pub backend: &'a GpuBackend,
    pub column: ViewMut<'a, T>,
}

/// A part of a block that fits in a slot, and is contiguous once the block is packed.
struct Tile {
    rows: Range<usize>,
    cols: Range<usize>,
    /// Where it starts in the leader's column.
    offset: usize,
}

impl Tile {
    fn len(&self) -> usize {
        self.rows.len() * self.cols.len()
    }
}

impl Group {
    /// Collective over `comm`.
    pub(super) fn new(comm: Communicator, members: Vec<usize>) -> Result<Self> {
        let slot_bytes =
            (ROUND_BYTES / members.len()).next_power_of_two().clamp(SLOT_BYTES[0], SLOT_BYTES[1]);
        let slots = Window::new(&raw::oob(&comm), None, 2 * slot_bytes)?;
        Ok(Self { comm, members, pinned: Vec::new(), slots })
    }

    /// Lets the leader's GPU reach all slots.
    pub(super) fn pin(&mut self, context: Context) -> Result<()> {
        for member in 0..self.members.len() {
            // SAFETY: the window outlives `pinned`.
            self.pinned.push(unsafe { Pinned::new(context, self.slot(member, 0), self.slots.size()) }?);
        }
        Ok(())
    }

    /// How many elements of a matrix the members have.
    pub(super) fn len(&self, layout: &Layout) -> usize {
        self.members.iter().map(|&rank| layout.local_len(rank)).sum()
    }

    /// The members' blocks in `column`, as the leader's part of a matrix with the layout `of_leaders`.
    pub(super) fn blocks_in<'a, T: Copy>(
        &self,
        layout: &Layout,
        of_leaders: Layout,
        mut column: ViewMut<'a, T>,
    ) -> DistMatrix<ViewMut<'a, T>> {
        let blocks_of = |&rank| DistMatrix::packed(layout.clone(), rank, &mut column).blocks;
        DistMatrix { layout: of_leaders, blocks: self.members.iter().flat_map(blocks_of).collect() }
    }

    fn slot(&self, member: usize, round: usize) -> *mut u8 {
        let start = self.slots.local(member).expect("a group is on one node");
        start.wrapping_add(round % 2 * self.slots.size() / 2)
    }

    /// The tiles of each member, which has at most one block.
    fn tiles<T>(&self, layout: &Layout) -> Vec<Vec<Tile>> {
        let (capacity, mut offset) = (self.slots.size() / 2 / size_of::<T>(), 0);
        let tiles_of = |&rank: &usize| {
            let [height, width] =
                layout.blocks_of(rank).next().map_or([0; 2], |block| layout.block_shape(block));
            let mut tiles = Vec::new();
            for cols in pieces(0..width, (capacity / height.max(1)).max(1), 1) {
                for rows in pieces(0..height, capacity, 1) {
                    let tile = Tile { rows, cols: cols.clone(), offset };
                    offset += tile.len();
                    tiles.push(tile);
                }
            }
            tiles
        };
        self.members.iter().map(tiles_of).collect()
    }

    /// Runs the rounds. `on_host` gets this rank's tiles, each with its slot.
    fn pipeline<T: Scalar>(
        &self,
        layout: &Layout,
        is_upload: bool,
        device: Option<OnDevice<'_, T>>,
        mut on_host: impl FnMut(&Tile, ViewMut<'_, T>),
    ) -> Result<()> {
        assert!(device.as_ref().is_none_or(|device| self.len(layout) <= device.column.rows()));
        let (tiles, me) = (self.tiles::<T>(layout), self.comm.rank());
        for round in 0..=tiles.iter().map(Vec::len).max().unwrap_or(0) {
            // The second stage is a round behind the first.
            let (first, second) = (round, round.wrapping_sub(1));
            let (host_turn, device_turn) = if is_upload { (first, second) } else { (second, first) };
            if let Some(OnDevice { backend, column }) = &device {
                for (member, tiles) in tiles.iter().enumerate() {
                    let Some(tile) = tiles.get(device_turn) else { continue };
                    let (slot, place) =
                        (self.slot(member, device_turn) as u64, column.at(tile.offset, 0) as u64);
                    let (to, from) = if is_upload { (place, slot) } else { (slot, place) };
                    // SAFETY: the tile fits in the slot and in the column, and the host uses only the other
                    // slots until the barrier.
                    unsafe { backend.stream().raw().copy(to, from, tile.len() * size_of::<T>()) }?;
                }
            }
            if let Some(tile) = tiles[me].get(host_turn) {
                let [rows, cols] = [tile.rows.len(), tile.cols.len()];
                // SAFETY: the tile fits in the slot, and the GPU uses only the other slots until the barrier.
                on_host(tile, unsafe {
                    ViewMut::from_raw(self.slot(me, host_turn).cast(), rows, cols, rows)
                });
            }
            if let Some(device) = &device {
                device.backend.finish()?;
            }
            self.comm.barrier()?;
        }
        Ok(())
    }

    /// Copies the members' blocks to the GPU. Only the leader passes a `device`. Collective.
    pub(super) fn upload<T: Scalar>(
        &self,
        cpu: &Cpu,
        from: &DistMatrix<View<'_, T>>,
        device: Option<OnDevice<'_, T>>,
    ) -> Result<()> {
        self.pipeline(&from.layout, true, device, |tile, slot| {
            cpu.assign(
                from.blocks[0].1.part(tile.rows.clone(), tile.cols.clone()).into(),
                slot,
                AlphaBeta::REPLACE,
            );
        })
    }

    /// The reverse of [`upload`](Self::upload).
    pub(super) fn download<T: Scalar>(
        &self,
        cpu: &Cpu,
        to: DistMatrix<ViewMut<'_, T>>,
        device: Option<OnDevice<'_, T>>,
    ) -> Result<()> {
        let DistMatrix { layout, mut blocks } = to;
        self.pipeline(&layout, false, device, |tile, slot| {
            cpu.assign(
                slot.view().into(),
                blocks[0].1.part(tile.rows.clone(), tile.cols.clone()),
                AlphaBeta::REPLACE,
            );
        })
    }
}
