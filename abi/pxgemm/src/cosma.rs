//! COSMA's `?multiply_using_layout`: matrices in any grid of blocks.

use std::collections::BTreeMap;
use std::ffi::c_int;

use allfold_base::{Result, ensure, error};
use allfold_linalg::{Layout, Op, Scalar, Spread, View, ViewMut};

use crate::messages::stop;
use crate::mpi;
use crate::team::{self, Members, Team};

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
    /// Along each row of blocks in turn.
    owners: *const c_int,
    local_count: c_int,
    local: *const Block<T>,
}

/// # Safety
/// Unless `start` is null or `len` is not positive, there must be that many.
unsafe fn list<'a, V>(start: *const V, len: i64) -> &'a [V] {
    // SAFETY: the caller's promise.
    if start.is_null() || len <= 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len as usize) } }
}

impl<T> Blocks<T> {
    /// # Safety
    /// The lists must be as long as the counts say.
    unsafe fn spread<V>(
        &self,
        name: char,
        rank: usize,
        view: impl Fn(*mut T, usize, usize, usize) -> V,
    ) -> Result<Spread<V>> {
        let [down, across] = self.counts.map(i64::from);
        // SAFETY: the caller's promise.
        let (cuts, owners, local) = unsafe {
            let cuts = [list(self.cuts[0], down + 1), list(self.cuts[1], across + 1)];
            (cuts, list(self.owners, down.max(0) * across), list(self.local, self.local_count.into()))
        };
        let valid =
            !owners.is_empty() && cuts.iter().copied().chain([owners]).flatten().all(|&number| number >= 0);
        ensure!(valid, InvalidArgument, "the layout of {name} has no blocks, or a negative split or owner");
        let [rows, cols] = cuts.map(|cuts| cuts.iter().map(|&cut| cut as usize).collect::<Vec<_>>());
        let layout = Layout::blocks(&rows, &cols, |row, col| owners[row * across as usize + col] as usize)?;
        let (local, mut fault) =
            (local.iter().map(|block| (block.place, block)).collect::<BTreeMap<_, _>>(), None);
        let spread = Spread::new(layout, rank, |place, [rows, cols]| {
            let fits = |block: &&&Block<T>| !block.data.is_null() && i64::from(block.stride) >= rows as i64;
            match local.get(&place.map(|index| index as c_int)).filter(fits) {
                Some(block) => view(block.data, rows, cols, block.stride as usize),
                None => {
                    fault = fault.or((rows * cols > 0).then_some(place));
                    view(std::ptr::dangling_mut(), rows, cols, rows)
                }
            }
        });
        fault.map_or(Ok(spread), |[row, col]| {
            Err(error!(
                InvalidArgument,
                "block ({row}, {col}) of {name} belongs here, but has no data or too small an ld"
            ))
        })
    }
}

/// # Safety
/// `comm` is an `MPI_Comm`, and the layouts are true of their data.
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
    // SAFETY: the caller's promise.
    let operands = |rank| unsafe {
        let input = |start: *mut T, rows, cols, stride| View::from_raw(start, rows, cols, stride);
        let output = |start, rows, cols, stride| ViewMut::from_raw(start, rows, cols, stride);
        let (a, b) =
            ((a.spread('A', rank, input)?, op(letters[0])?), (b.spread('B', rank, input)?, op(letters[1])?));
        Ok((a, b, c.spread('C', rank, output)?))
    };
    // SAFETY: the caller's promise.
    let outcome = unsafe { mpi::Communicator::new(comm) }.and_then(|members| {
        team::with(&members, routine, |Team { session, cpu }| {
            let ((a, op_a), (b, op_b), c) = session.confirm(routine, operands(members.rank()))?;
            let ([m, n], [_, k]) = (c.shape(), op_a.orient(a.shape()));
            cpu.prepare(session.comm(), Some([m, n, k]))?;
            session.gemm(cpu, scalars, [(&a, op_a), (&b, op_b)], c).map(drop)
        })
    });
    outcome.unwrap_or_else(|cause| stop(routine, cause));
}
