//! The emulation's kernels and their parameters. Each struct mirrors one in `kernels/emulation.cu`.

use allfold_core::Result;
use allfold_gpu::{Context, Kernel, Module, Source};

use super::moduli::{Basis, COUNTS, MAX_MODULI, Modulus};
use crate::gpu::kernels::size_assertions;

pub(super) const NEEDS_NATIVE: u32 = 1 << 31;
pub(super) const SPLITS: usize = 32;
pub(super) const SCALES_BYTES: usize = 40;
pub(super) const TILE_ROWS: usize = 32;
pub(super) const TILE_DEPTH: usize = 128;
pub(super) const COLUMNS_PER_THREAD: usize = 8;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Operand {
    pub data: u64,
    pub steps: [usize; 2],
    pub rows: u32,
    pub depth: u32,
    pub is_a: u32,
    pub conjugates: u32,
}

#[repr(C)]
pub(super) struct Norms {
    pub x: Operand,
    pub partial_sums: u64,
    pub scales: u64,
    pub verdict: u64,
    pub limit: f64,
    pub threads: u32,
}

#[repr(C)]
pub(super) struct Split {
    pub x: Operand,
    pub scales: u64,
    pub planes: u64,
    pub count: u32,
    pub threads: u32,
    pub moduli: [Modulus; MAX_MODULI],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Products {
    pub planes: u64,
    pub stride: usize,
    pub plane_len: usize,
    pub scales: [u64; 2],
    pub rows: u32,
    pub cols: u32,
    pub threads: u32,
}

#[repr(C)]
pub(super) struct Guard {
    pub products: Products,
    pub verdict: u64,
    pub least: [f64; COUNTS.len()],
}

#[repr(C)]
pub(super) struct Combine {
    pub products: Products,
    pub c: u64,
    pub stride: usize,
    pub scalars: [[f64; 2]; 2],
    pub product: [f64; 2],
    pub reciprocal: f64,
    pub count: u32,
    pub bases: [Basis; MAX_MODULI],
}

pub(super) struct Kernels {
    pub sum_squares: Kernel,
    pub choose_scales: Kernel,
    pub split: Kernel,
    pub guard: Kernel,
    pub combine: Kernel,
    _module: Module,
}

fn source(parts: usize) -> Source {
    let sizes = [
        ("Scales", SCALES_BYTES),
        ("Norms", size_of::<Norms>()),
        ("Split", size_of::<Split>()),
        ("Guard", size_of::<Guard>()),
        ("Combine", size_of::<Combine>()),
    ];
    Source(vec![
        ("type", format!("constexpr u32 PARTS = {parts};")),
        ("emulation.cu", include_str!("../../../kernels/emulation.cu").into()),
        size_assertions(&sizes),
    ])
}

impl Kernels {
    /// For elements of so many reals.
    pub(super) fn load(context: Context, parts: usize) -> Result<Self> {
        let module = Module::new(context, &source(parts))?;
        Ok(Self {
            sum_squares: module.kernel(c"sum_squares")?,
            choose_scales: module.kernel(c"choose_scales")?,
            split: module.kernel(c"split")?,
            guard: module.kernel(c"guard")?,
            combine: module.kernel(c"combine")?,
            _module: module,
        })
    }
}

#[cfg(test)]
mod tests {
    const NAMES: [&str; 5] = ["sum_squares", "choose_scales", "split", "guard", "combine"];

    mod real {
        allfold_testkit::compiles_for_each_gpu!(&super::super::source(1), super::NAMES);
    }

    mod complex {
        allfold_testkit::compiles_for_each_gpu!(&super::super::source(2), super::NAMES);
    }
}
