//! Times one RMA operation at one size, from the first rank to the last. The target makes no call meanwhile.

use std::time::Duration;

use allfold_coll::Communicator;
use allfold_core::Result;
use allfold_shmem::Heap;
use clap::ValueEnum;

use super::timing::{self, Sample};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum RmaOp {
    /// A put that is completed before the next
    Put,
    Get,
    /// A fetch-and-add on 8 bytes
    Atomic,
}

impl RmaOp {
    /// Times it for about `budget`, and verifies what it moved.
    pub(crate) fn measure(
        self,
        world: &Communicator,
        heap: &Heap,
        bytes: usize,
        budget: Duration,
    ) -> Result<Sample> {
        let (target, acts) = (world.size() - 1, world.rank() == 0);
        let bytes = if self == Self::Atomic { 8 } else { bytes };
        let (buffer, counter) = (heap.allocate::<u8>(bytes)?, heap.allocate::<u64>(1)?);
        let pattern: Vec<u8> = (0..bytes).map(|at| (at % 251) as u8 + 1).collect();
        let (mut got, mut added, mut errors) = (vec![0; bytes], 0, 0);
        if self == Self::Get && world.rank() == target {
            buffer.put(target, 0, &pattern)?;
        }
        let seconds = timing::seconds(world, budget, |calls| {
            (0..if acts { calls } else { 0 }).try_for_each(|_| match self {
                Self::Put => buffer.put(target, 0, &pattern).and_then(|()| heap.quiet()),
                Self::Get => buffer.get(target, 0, &mut got),
                Self::Atomic => counter.fetch_add(target, 0, 1).map(|old| {
                    errors += usize::from(old != added);
                    added += 1;
                }),
            })
        })?;
        if self == Self::Put && world.rank() == target {
            buffer.get(target, 0, &mut got)?;
        }
        if (self == Self::Put && world.rank() == target) || (self == Self::Get && acts) {
            errors = got.iter().zip(&pattern).filter(|(got, sent)| got != sent).count();
        }
        let (count, rate) = (if self == Self::Atomic { 1 } else { bytes }, bytes as f64 / seconds / 1e9);
        Ok(Sample { bytes, count, seconds, algbw: rate, busbw: rate, errors: timing::total(world, errors)? })
    }
}
