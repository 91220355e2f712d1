//! What the mixed-precision solver needs of a GPU: products in bf16, and the generated matrix.

use allfold_core::{Error, Result};
use allfold_gpu::{Allocation, BlasMatrix, Context, Kernel, Module, Source, Widening};
use bytemuck::cast_slice;

use super::{GpuBackend, for_blas, peeled};
use crate::backend::{Backend, GemmArgs};
use crate::dense::padded;
use crate::ranges::pieces;
use crate::view::{Operand, ViewMut};
use crate::{GeneratedMatrix, Scalar};

/// The elements that a thread of `narrow` converts at a time.
const PER_THREAD: usize = 8;
/// The most rows and columns of C in one call of the vendor's BLAS, so that 32 bits can index it.
const MAX_TILE: usize = 32768;

#[repr(C)]
struct Narrow {
    from: u64,
    to: u64,
    strides: [usize; 2],
    shape: [usize; 2],
    threads: u32,
}

#[derive(Default)]
#[repr(C)]
struct Generated {
    rows: u64,
    cols: u64,
    shape: [usize; 2],
    matrix: u64,
    stride: usize,
    x: u64,
    sums: u64,
    threads: u32,
}

pub(super) struct MixedKernels {
    narrow: Kernel,
    generate: Kernel,
    multiply: Kernel,
    _module: Module,
}

fn source() -> Source {
    let sizes = [("Narrow", size_of::<Narrow>()), ("Generated", size_of::<Generated>())];
    Source(vec![
        ("mixed.cu", include_str!("../../kernels/mixed.cu").into()),
        super::kernels::size_assertions(&sizes),
    ])
}

impl MixedKernels {
    fn load(context: Context) -> Result<Self> {
        let module = Module::new(context, &source())?;
        Ok(Self {
            narrow: module.kernel(c"narrow")?,
            generate: module.kernel(c"generate")?,
            multiply: module.kernel(c"multiply")?,
            _module: module,
        })
    }
}

/// The bytes of a copy in bf16.
fn narrowed_bytes<T: Copy>(operand: &Operand<'_, T>) -> usize {
    (padded::<u16>(operand.view.rows()) * operand.view.cols() * size_of::<u16>()).next_multiple_of(256)
}

impl GpuBackend {
    fn mixed_kernels(&self) -> Result<&MixedKernels> {
        self.mixed_kernels.get_or_init(|| MixedKernels::load(self.context())).as_ref().map_err(Error::clone)
    }

    /// Enqueues a copy of an `f32` matrix to bf16.
    ///
    /// # Safety
    /// There must be room for its [`narrowed_bytes`] at `to`.
    unsafe fn narrow<T: Scalar>(&self, from: Operand<'_, T>, to: u64) -> Result<BlasMatrix> {
        let (shape, threads) = ([from.view.rows(), from.view.cols()], self.threads(256));
        let strides = [from.view.stride(), padded::<u16>(shape[0])];
        let blocks =
            (shape[0].div_ceil(threads * PER_THREAD) * shape[1]).min(32 * self.properties.processors);
        let narrow = Narrow { from: from.view.at(0, 0) as u64, to, strides, shape, threads: threads as u32 };
        // SAFETY: both matrices have this shape, and freeing their memory waits for the stream.
        unsafe {
            self.mixed_kernels()?.narrow.launch(self.stream.raw(), blocks as u32, threads as u32, &narrow)
        }?;
        Ok(BlasMatrix { address: to, stride: strides[1], op: from.op as u8 })
    }

    /// Enqueues a product of `f32` matrices that are not empty, with A and B rounded to bf16.
    pub(super) fn gemm_bf16<T: Scalar>(&self, mut product: GemmArgs<'_, T>) -> Result<()> {
        assert!(T::TYPE == allfold_core::DataType::F32);
        let ([m, n, k], [of_a, of_b]) = (product.shape(), [&product.a, &product.b].map(narrowed_bytes));
        let mut kept = self.narrowed.borrow_mut();
        kept.take_if(|memory| memory.bytes() < of_a + of_b);
        let start = match &mut *kept {
            Some(memory) => memory.address(),
            none => none.insert(Allocation::new(self.context(), of_a + of_b)?).address(),
        };
        // SAFETY: the allocation has room for both.
        let (a, b) =
            unsafe { (self.narrow(product.a, start)?, self.narrow(product.b, start + of_a as u64)?) };
        let scalars = [product.coeffs.alpha, product.coeffs.beta].map(|scalar| scalar.to_f64().re as f32);
        let from = |matrix: BlasMatrix, [row, col]: [usize; 2]| BlasMatrix {
            address: matrix.address + 2 * (row + col * matrix.stride) as u64,
            ..matrix
        };
        for [rows, cols] in peeled([m, n], 8) {
            for (rows, cols) in pieces(cols, MAX_TILE, 256)
                .flat_map(|cols| pieces(rows.clone(), MAX_TILE, 256).map(move |rows| (rows, cols.clone())))
            {
                let (a, b) = (
                    from(a, product.a.op.orient([rows.start, 0])),
                    from(b, product.b.op.orient([0, cols.start])),
                );
                let (shape, c) =
                    ([rows.len(), cols.len(), k], for_blas(product.c.part(rows, cols).view().into()));
                // SAFETY: the parts lie within the matrices, and freeing their memory waits for the stream.
                unsafe { self.blas.gemm_widening(shape, Widening::Bf16(scalars), [a, b, c]) }?;
            }
        }
        Ok(())
    }

    /// Copies words to new device memory.
    fn uploaded(&self, words: &[f64]) -> Result<Allocation> {
        let memory = Allocation::new(self.context(), size_of_val(words))?;
        // SAFETY: both have this size, and the call waits.
        unsafe {
            self.stream.raw().copy_and_wait(memory.address(), words.as_ptr() as u64, size_of_val(words))
        }?;
        Ok(memory)
    }

    /// Runs a kernel on a generated matrix that is not empty, and waits for it.
    ///
    /// # Safety
    /// `arguments` must have the memory that the kernel needs besides the matrix.
    unsafe fn run_on_generated(
        &self,
        matrix: &GeneratedMatrix,
        kernel: Kernel,
        blocks: usize,
        arguments: Generated,
    ) -> Result<()> {
        let (rows, cols) =
            (self.uploaded(cast_slice(&matrix.rows))?, self.uploaded(cast_slice(&matrix.jumps))?);
        let arguments = Generated {
            rows: rows.address(),
            cols: cols.address(),
            shape: [matrix.rows.len(), matrix.jumps.len()],
            ..arguments
        };
        // SAFETY: the tables outlive the wait, and the caller vouches for the rest.
        unsafe { kernel.launch(self.stream.raw(), blocks as u32, arguments.threads, &arguments) }?;
        self.finish()
    }

    pub(super) fn generate_on_device(&self, matrix: &GeneratedMatrix, to: ViewMut<'_, f32>) -> Result<()> {
        assert!([to.rows(), to.cols()] == [matrix.jumps.len(), matrix.rows.len()], "shapes do not fit");
        if to.view().len() == 0 {
            return Ok(());
        }
        let threads = self.threads(256);
        let across = to.rows().div_ceil(threads);
        let blocks = across * (8 * self.properties.processors).div_ceil(across);
        let arguments = Generated {
            matrix: to.at(0, 0) as u64,
            stride: to.stride(),
            threads: threads as u32,
            ..Generated::default()
        };
        // SAFETY: `to` has the transposed shape of the matrix.
        unsafe { self.run_on_generated(matrix, self.mixed_kernels()?.generate, blocks, arguments) }
    }

    pub(super) fn multiply_on_device(&self, matrix: &GeneratedMatrix, x: &[f64]) -> Result<Vec<[f64; 2]>> {
        assert!(x.len() == matrix.jumps.len(), "shapes do not fit");
        let mut sums = vec![[0.0; 2]; matrix.rows.len()];
        if sums.is_empty() || x.is_empty() {
            return Ok(sums);
        }
        let (x, on_device, threads) =
            (self.uploaded(x)?, Allocation::new(self.context(), size_of_val(&sums[..]))?, self.threads(64));
        let arguments = Generated {
            x: x.address(),
            sums: on_device.address(),
            threads: threads as u32,
            ..Generated::default()
        };
        // SAFETY: x has an element for each column, and both copies of `sums` have two for each row.
        unsafe {
            self.run_on_generated(
                matrix,
                self.mixed_kernels()?.multiply,
                sums.len().div_ceil(threads),
                arguments,
            )?;
            self.stream.raw().copy_and_wait(
                sums.as_mut_ptr() as u64,
                on_device.address(),
                on_device.bytes(),
            )?;
        }
        Ok(sums)
    }
}

#[cfg(test)]
mod tests {
    allfold_testkit::compiles_for_each_gpu!(&super::source(), ["narrow", "generate", "multiply"]);
}
