//! The kernels of one element type, and their parameters. Each struct mirrors one in `kernels/`.

use std::sync::atomic::AtomicU64;

use allfold_core::Result;
use allfold_gpu::{Context, Kernel, Module, Source};

use crate::Scalar;

pub(super) const TILE: usize = 32;
pub(super) const TRANSPOSES: u32 = 1;
pub(super) const CONJUGATES: u32 = 2;
pub(super) const READS_NEW: u32 = 4;
pub(super) const SCALES_NEW: u32 = 8;
pub(super) const READS_OLD: u32 = 16;
pub(super) const BATCH: usize = 4;

pub(crate) const LEAF: usize = 32;
pub(super) const MOST_THREADS: usize = 512;
pub(super) const ROWS_PER_THREAD: usize = 64;
pub(super) const KEY_OF_ZERO: u64 = 2;
pub(super) const ZERO_PIVOT: u32 = 1 << 31;
/// The size of both tables, through which the blocks of the panel kernel exchange pivot candidates.
pub(super) const TABLE_BYTES: usize = 2 * 8 * ((3 + 4 * LEAF) * MOST_THREADS + 1 + 4 * LEAF);

#[repr(C)]
pub(super) struct Copy<T> {
    pub from: u64,
    pub to: u64,
    pub strides: [usize; 2],
    pub count: [usize; 2],
    pub places: [u64; 2],
    pub bounds: u64,
    pub flags: u32,
    pub threads: u32,
    pub scalars: [T; 2],
}

#[repr(C)]
pub(super) struct Swap {
    pub matrix: u64,
    pub stride: usize,
    pub rows: usize,
    pub pairs: u64,
    pub batches: u32,
    pub threads: u32,
}

#[repr(C)]
pub(super) struct Leaf {
    pub matrix: u64,
    pub stride: usize,
    pub tables: u64,
    pub pivots: u64,
    pub moves: u64,
    pub mailbox: u64,
    pub height: u32,
    pub width: u32,
    pub tag: u32,
    pub threads: u32,
    pub first_candidate: u32,
}

/// Each word has a column's tag above 32 bits of data.
#[repr(C)]
pub(super) struct Mailbox {
    pub candidate: [AtomicU64; 3],
    pub candidate_row: [AtomicU64; 4 * LEAF],
    pub answer: Answer,
}

#[repr(C, align(128))]
pub(super) struct Answer {
    pub is_ours: AtomicU64,
    pub pivot_row: [AtomicU64; 4 * LEAF],
}

#[repr(C)]
pub(super) struct Permute {
    pub matrix: u64,
    pub stride: usize,
    pub moves: u64,
}

pub(super) struct Kernels {
    pub copy: Kernel,
    pub swap_columns: Kernel,
    pub factor_leaf: Kernel,
    pub permute: Kernel,
    _module: Module,
}

/// The last part of a source, which asserts that its structs have these sizes.
pub(super) fn size_assertions(sizes: &[(&str, usize)]) -> (&'static str, String) {
    (
        "assertions",
        sizes.iter().map(|(name, size)| format!("static_assert(sizeof({name}) == {size});\n")).collect(),
    )
}

fn source<T: Scalar>() -> Source {
    let real = if size_of::<T::Real>() == 4 { "float" } else { "double" };
    let sizes = [
        ("Copy", size_of::<Copy<T>>()),
        ("Swap", size_of::<Swap>()),
        ("Leaf", size_of::<Leaf>()),
        ("Mailbox", size_of::<Mailbox>()),
        ("Permute", size_of::<Permute>()),
        ("CandidateTable[2]", TABLE_BYTES),
    ];
    Source(vec![
        ("type", format!("using Real = {real};\nconstexpr int PARTS = {};", T::PARTS)),
        ("scalar.cu", include_str!("../../kernels/scalar.cu").into()),
        ("move.cu", include_str!("../../kernels/move.cu").into()),
        ("panel.cu", include_str!("../../kernels/panel.cu").into()),
        size_assertions(&sizes),
    ])
}

impl Kernels {
    pub(super) fn load<T: Scalar>(context: Context) -> Result<Self> {
        let module = Module::new(context, &source::<T>())?;
        Ok(Self {
            copy: module.kernel(c"copy")?,
            swap_columns: module.kernel(c"swap_columns")?,
            factor_leaf: module.kernel(c"factor_leaf")?,
            permute: module.kernel(c"permute")?,
            _module: module,
        })
    }
}

#[cfg(test)]
mod tests {
    macro_rules! of_each_type {
        ($($name:ident: $type:ty;)*) => {$(
            mod $name {
                allfold_testkit::compiles_for_each_gpu!(
                    &crate::gpu::kernels::source::<$type>(),
                    ["copy", "swap_columns", "factor_leaf", "permute"]
                );
            }
        )*};
    }

    of_each_type! {
        real_single: f32;
        real_double: f64;
        complex_single: allfold_core::Complex<f32>;
        complex_double: allfold_core::Complex<f64>;
    }
}
