//! COSMA's `?multiply_using_layout`: matrices in any grid of blocks.

use std::collections::BTreeMap;
use std::ffi::c_int;

use allfold_core::{Result, ensure, error};
use allfold_linalg::{DistMatrix, Layout, Op, Scalar, View, ViewMut};

use crate::comm_cache::{self, CachedComm, Members};
use crate::messages::stop;
use crate::mpi;

/// `struct block`.
#[repr(C)]
pub(crate) struct Block<T> {
    data: *mut T,
    stride: c_int,
    place: [c_int; 2],
}

/// `struct layout`.
#[repr(C)]
pub(crate) struct Blocks<T> {
    counts: [c_int; 2],
    cuts: [*const c_int; 2],
    /// The owner of each block, in row-major order.
    owners: *const c_int,
    local_count: c_int,
    local: *const Block<T>,
}

/// # Safety
/// Unless `start` is null or `len` is not positive, there must be that many.
unsafe fn list<'a, V>(start: *const V, len: i64) -> &'a [V] {
    // SAFETY: `start` is not null here, so it points to `len` elements.
    if start.is_null() || len <= 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len as usize) } }
}

impl<T> Blocks<T> {
    /// # Safety
    /// The lists must be as long as the counts say.
    unsafe fn matrix<V>(
        &self,
        name: char,
        rank: usize,
        view: impl Fn(*mut T, usize, usize, usize) -> V,
    ) -> Result<DistMatrix<V>> {
        let [down, across] = self.counts.map(i64::from);
        // SAFETY: each list is as long as its count says, which this function requires.
        let (cuts, owners, local) = unsafe {
            let cuts = [list(self.cuts[0], down + 1), list(self.cuts[1], across + 1)];
            (cuts, list(self.owners, down.max(0) * across), list(self.local, self.local_count.into()))
        };
        let valid =
            !owners.is_empty() && cuts.iter().copied().chain([owners]).flatten().all(|&number| number >= 0);
        ensure!(valid, InvalidArgument, "the layout of {name} has no blocks, or a negative split or owner");
        let [rows, cols] = cuts.map(|cuts| cuts.iter().map(|&cut| cut as usize).collect::<Vec<_>>());
        let layout = Layout::blocks(&rows, &cols, |row, col| owners[row * across as usize + col] as usize)?;
        let (local, mut invalid) =
            (local.iter().map(|block| (block.place, block)).collect::<BTreeMap<_, _>>(), None);
        let matrix = DistMatrix::new(layout, rank, |place, [rows, cols]| {
            let fits = |block: &&&Block<T>| !block.data.is_null() && i64::from(block.stride) >= rows as i64;
            match local.get(&place.map(|index| index as c_int)).filter(fits) {
                Some(block) => view(block.data, rows, cols, block.stride as usize),
                None => {
                    if rows * cols > 0 && invalid.is_none() {
                        invalid = Some(place);
                    }
                    view(std::ptr::dangling_mut(), rows, cols, rows)
                }
            }
        });
        match invalid {
            None => Ok(matrix),
            Some([row, col]) => Err(error!(
                InvalidArgument,
                "block ({row}, {col}) of {name} belongs to this rank, but has no data or too small an ld"
            )),
        }
    }
}

/// # Safety
/// `comm` must be a live `MPI_Comm`, and the layouts must describe their data correctly.
pub(crate) unsafe fn multiply<T: Scalar>(
    routine: &'static str,
    comm: mpi::Handle,
    letters: [u8; 2],
    scalars: [T; 2],
    [a, b, c]: [&Blocks<T>; 3],
) {
    let op = |letter: u8| {
        Op::from_letter(letter)
            .ok_or_else(|| error!(InvalidArgument, "'{}' is not N, T or C", letter.escape_ascii()))
    };
    // SAFETY: the layouts describe their data correctly, so the lists and blocks have the stated sizes.
    let operands = |rank| unsafe {
        let input = |start: *mut T, rows, cols, stride| View::from_raw(start, rows, cols, stride);
        let output = |start, rows, cols, stride| ViewMut::from_raw(start, rows, cols, stride);
        let (a, b) =
            ((a.matrix('A', rank, input)?, op(letters[0])?), (b.matrix('B', rank, input)?, op(letters[1])?));
        Ok((a, b, c.matrix('C', rank, output)?))
    };
    // SAFETY: `comm` is a live `MPI_Comm`, which this function requires.
    let outcome = unsafe { mpi::Communicator::new(comm) }.and_then(|members| {
        comm_cache::with(&members, routine, |CachedComm { session, cpu, .. }| {
            let ((a, op_a), (b, op_b), c) = session.confirm(routine, operands(members.rank()))?;
            let ([m, n], [_, k]) = (c.shape(), op_a.orient(a.shape()));
            cpu.prepare(session.comm(), Some([m, n, k]))?;
            session.gemm(cpu, scalars, [(&a, op_a), (&b, op_b)], c).map(drop)
        })
    });
    if let Err(cause) = outcome {
        stop(routine, cause);
    }
}
