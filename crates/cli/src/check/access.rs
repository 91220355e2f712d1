//! The rows of `allfold check` for symmetric memory.

use allfold_base::Result;
use allfold_coll::Communicator;
use allfold_shmem::Heap;
use clap::ValueEnum;

use super::{BUDGET, Row};
use crate::bench::access::Access;
use crate::values::name_of;

pub(super) fn rows(world: &Communicator) -> Result<Vec<Row>> {
    let heap = Heap::new(world)?;
    let row = |&access: &Access| {
        let sizes: &[usize] = if access == Access::Atomic { &[8] } else { &[8, 8 << 20] };
        let samples = sizes.iter().map(|&bytes| access.measure(world, &heap, bytes, BUDGET));
        Ok(Row::of_samples(name_of(access), samples.collect::<Result<_>>()?))
    };
    Access::value_variants().iter().map(row).collect()
}
