//! cuBLAS and rocBLAS: products and triangular solves.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use allfold_core::{DataType, Element, Result, ensure, error};
use libloading::Library;

use crate::api::{Function, Handle, functions};
use crate::{Context, RawStream, Vendor, library};

functions!(Handles {
    create: "cublasCreate_v2" "rocblas_create_handle" (*mut Handle) -> c_int;
    destroy: "cublasDestroy_v2" "rocblas_destroy_handle" (Handle) -> c_int;
    set_stream: "cublasSetStream_v2" "rocblas_set_stream" (Handle, Handle) -> c_int;
});

type Scalar = *const c_void;
#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int, Scalar, u64, c_int, u64, c_int, Scalar, u64, c_int,
) -> c_int;
type Trsm = unsafe extern "C" fn(
    Handle,
    c_int,
    c_int,
    c_int,
    c_int,
    c_int,
    c_int,
    Scalar,
    u64,
    c_int,
    u64,
    c_int,
) -> c_int;

#[rustfmt::skip]
type CublasGemmEx = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int, Scalar, u64, c_int, c_int, u64, c_int, c_int, Scalar, u64, c_int, c_int,
    c_int, c_int,
) -> c_int;
/// It writes a fourth matrix, D, and also takes a solution's index and flags.
#[rustfmt::skip]
type RocblasGemmEx = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int, Scalar, u64, c_int, c_int, u64, c_int, c_int, Scalar, u64, c_int, c_int,
    u64, c_int, c_int, c_int, c_int, i32, u32,
) -> c_int;

/// A product on tensor cores, whose sums are wider than its inputs. It has alpha and beta.
#[derive(Clone, Copy, Debug)]
pub enum Widening {
    /// A and B are bf16, and C is f32.
    Bf16([f32; 2]),
    /// A and B are i8, and C is i32. cuBLAS needs A transposed, and multiples of 16 for the strides.
    Int8([i32; 2]),
}

/// The names of `?gemm` and `?trsm`.
fn names(vendor: Vendor, data_type: DataType) -> [&'static str; 2] {
    match data_type {
        DataType::F32 => {
            vendor.pick(["cublasSgemm_v2", "cublasStrsm_v2"], ["rocblas_sgemm", "rocblas_strsm"])
        }
        DataType::F64 => {
            vendor.pick(["cublasDgemm_v2", "cublasDtrsm_v2"], ["rocblas_dgemm", "rocblas_dtrsm"])
        }
        DataType::C32 => {
            vendor.pick(["cublasCgemm_v2", "cublasCtrsm_v2"], ["rocblas_cgemm", "rocblas_ctrsm"])
        }
        DataType::C64 => {
            vendor.pick(["cublasZgemm_v2", "cublasZtrsm_v2"], ["rocblas_zgemm", "rocblas_ztrsm"])
        }
        other => panic!("BLAS has no {other}"),
    }
}

/// A column-major matrix in device memory.
#[derive(Clone, Copy, Debug)]
pub struct BlasMatrix {
    /// Its first element.
    pub address: u64,
    /// Elements from one column to the next.
    pub stride: usize,
    /// The operation: 0 for none, 1 for the transpose, 2 for the conjugate transpose.
    pub op: u8,
}

/// Which triangle of a matrix to solve with, as it is stored.
#[derive(Clone, Copy, Debug)]
pub struct BlasTriangle {
    /// Whether it stands to the right of the unknowns.
    pub right: bool,
    /// Whether it is above the diagonal.
    pub upper: bool,
    /// Whether its diagonal counts as ones.
    pub unit: bool,
}

/// The vendor's BLAS, working on one stream. Its types are `f32`, `f64` and their complex forms.
pub struct Blas {
    pub(crate) stream: RawStream<'static>,
    library: &'static Library,
    handles: Handles,
    pub(crate) handle: usize,
}

/// A BLAS that works on the same runtime as `context`.
fn library(context: Context) -> Result<&'static Library> {
    let (vendor, major) = (context.vendor(), context.properties()?.target.runtime);
    if vendor == Vendor::Cuda {
        let names: Vec<String> = (12..=major).rev().map(|major| format!("libcublas.so.{major}")).collect();
        let advice = "install the CUDA toolkit and set CUDA_HOME, or `pip install nvidia-cublas`";
        let found = library::candidates(vendor, &names).next();
        return found.ok_or_else(|| error!(Unavailable, "cannot load libcublas: {advice}"));
    }
    // ROCm 6 has rocBLAS 4, and ROCm 7 has 5. PyTorch's wheels drop the number.
    let names = [format!("librocblas.so.{}", major.saturating_sub(2)), "librocblas.so".into()];
    library::candidates(vendor, &names).find(|blas| uses_hip_of(context, blas)).ok_or_else(|| {
        error!(
            Unavailable,
            "cannot load {} for the HIP {major} in use: install rocBLAS or set ROCM_PATH", names[0]
        )
    })
}

/// Whether `library` is linked to the HIP runtime of `context`.
pub(crate) fn uses_hip_of(context: Context, library: &Library) -> bool {
    let our_runtime = context.api.functions.init.address.map(|function| function as usize);
    // SAFETY: only the address is used. The loader looks for it among the library's dependencies.
    unsafe { library.get::<usize>(b"hipInit") }.ok().map(|address| *address) == our_runtime
}

pub(crate) fn integers<const N: usize>(sizes: [usize; N]) -> Result<[c_int; N]> {
    let most = sizes.into_iter().max().unwrap_or(0);
    ensure!(most <= c_int::MAX as usize, Unsupported, "a GPU's BLAS cannot take {most} rows or columns");
    Ok(sizes.map(|size| size as c_int))
}

impl Blas {
    /// # Safety
    /// `stream` must outlive the result.
    pub unsafe fn new(stream: RawStream<'_>) -> Result<Self> {
        // SAFETY: the caller keeps the stream alive for as long as `Self` can use it.
        let stream = unsafe { RawStream::new(stream.context, stream.handle()) };
        let library = library(stream.context)?;
        let handles = Handles::resolve(library, stream.context.vendor())?;
        let (mut blas, mut handle) = (Self { stream, library, handles, handle: 0 }, null_mut());
        // SAFETY: the pointer is to a local.
        blas.call(blas.handles.create, |create| unsafe { create(&mut handle) })?;
        blas.handle = handle as usize;
        // SAFETY: the handle and the stream are live.
        blas.call(blas.handles.set_stream, |set| unsafe { set(handle, stream.handle()) })?;
        Ok(blas)
    }

    /// "cuBLAS" or "rocBLAS".
    pub fn name(&self) -> &'static str {
        self.vendor().pick("cuBLAS", "rocBLAS")
    }

    fn vendor(&self) -> Vendor {
        self.stream.context.vendor()
    }

    pub(crate) fn call<F>(&self, function: Function<F>, call: impl FnOnce(F) -> c_int) -> Result<()> {
        let _current = self.stream.context.enter()?;
        let status = call(function.address.expect("both libraries have every function"));
        ensure!(status == 0, Gpu, "{} failed (status {status})", function.name);
        Ok(())
    }

    fn op(&self, matrix: BlasMatrix) -> c_int {
        self.vendor().pick(0, 111) + c_int::from(matrix.op)
    }

    /// Enqueues C = alpha op(A) op(B) + beta C, given m, n and k.
    ///
    /// # Safety
    /// The matrices must be valid until that has run.
    pub unsafe fn gemm<T: Element>(
        &self,
        [m, n, k]: [usize; 3],
        [alpha, beta]: [T; 2],
        [a, b, c]: [BlasMatrix; 3],
    ) -> Result<()> {
        let [m, n, k, lda, ldb, ldc] = integers([m, n, k, a.stride, b.stride, c.stride])?;
        let scalars = [Aligned(alpha), Aligned(beta)];
        let ([alpha, beta], handle) = (scalars.each_ref().map(Aligned::pointer), self.handle as Handle);
        // SAFETY: the function has the type in the vendors' headers, and the matrices stay valid until it has
        // run.
        unsafe {
            self.call(Function::<Gemm>::resolve(self.library, names(self.vendor(), T::TYPE)[0])?, |gemm| {
                gemm(
                    handle,
                    self.op(a),
                    self.op(b),
                    m,
                    n,
                    k,
                    alpha,
                    a.address,
                    lda,
                    b.address,
                    ldb,
                    beta,
                    c.address,
                    ldc,
                )
            })
        }
    }

    /// As [`gemm`](Self::gemm), with sums that are wider than the inputs.
    ///
    /// # Safety
    /// The matrices must be valid until that has run.
    pub unsafe fn gemm_widening(
        &self,
        [m, n, k]: [usize; 3],
        kind: Widening,
        [a, b, c]: [BlasMatrix; 3],
    ) -> Result<()> {
        const CUBLAS_GEMM_DEFAULT: c_int = -1;
        let [m, n, k, lda, ldb, ldc] = integers([m, n, k, a.stride, b.stride, c.stride])?;
        // The vendors' numbers for the types of the inputs, of the output and of the sums.
        let ([input, output, sums], scalars) = match kind {
            Widening::Bf16(scalars) => {
                (self.vendor().pick([14, 0, 68], [168, 151, 151]), scalars.map(f32::to_bits))
            }
            Widening::Int8(scalars) => {
                (self.vendor().pick([3, 10, 72], [160, 162, 162]), scalars.map(i32::cast_unsigned))
            }
        };
        let ([alpha, beta], handle) =
            (scalars.each_ref().map(|scalar| std::ptr::from_ref(scalar).cast()), self.handle as Handle);
        let ([op_a, op_b], [a, b, c]) = ([self.op(a), self.op(b)], [a.address, b.address, c.address]);
        // SAFETY: the functions have the types in the vendors' headers, and the matrices stay valid until they
        // have run.
        unsafe {
            match self.vendor() {
                Vendor::Cuda => {
                    self.call(Function::<CublasGemmEx>::resolve(self.library, "cublasGemmEx")?, |gemm| {
                        gemm(
                            handle,
                            op_a,
                            op_b,
                            m,
                            n,
                            k,
                            alpha,
                            a,
                            input,
                            lda,
                            b,
                            input,
                            ldb,
                            beta,
                            c,
                            output,
                            ldc,
                            sums,
                            CUBLAS_GEMM_DEFAULT,
                        )
                    })
                }
                Vendor::Hip => {
                    self.call(Function::<RocblasGemmEx>::resolve(self.library, "rocblas_gemm_ex")?, |gemm| {
                        gemm(
                            handle, op_a, op_b, m, n, k, alpha, a, input, lda, b, input, ldb, beta, c,
                            output, ldc, c, output, ldc, sums, 0, 0, 0,
                        )
                    })
                }
            }
        }
    }

    /// Enqueues X = alpha op(T)⁻¹ X, or alpha X op(T)⁻¹, given the rows and columns of X.
    ///
    /// # Safety
    /// The matrices must be valid until that has run.
    pub unsafe fn trsm<T: Element>(
        &self,
        [m, n]: [usize; 2],
        alpha: T,
        triangle: BlasTriangle,
        [t, x]: [BlasMatrix; 2],
    ) -> Result<()> {
        let [m, n, ldt, ldx] = integers([m, n, t.stride, x.stride])?;
        let choose = |flag: bool, cuda: [c_int; 2], hip| self.vendor().pick(cuda, hip)[usize::from(flag)];
        let side = choose(triangle.right, [0, 1], [141, 142]);
        let fill = choose(triangle.upper, [0, 1], [122, 121]);
        let diagonal = choose(triangle.unit, [0, 1], [131, 132]);
        let (alpha, handle) = (Aligned(alpha), self.handle as Handle);
        // SAFETY: the function has the type in the vendors' headers, and the matrices stay valid until it has
        // run.
        unsafe {
            self.call(Function::<Trsm>::resolve(self.library, names(self.vendor(), T::TYPE)[1])?, |trsm| {
                trsm(
                    handle,
                    side,
                    fill,
                    self.op(t),
                    diagonal,
                    m,
                    n,
                    alpha.pointer(),
                    t.address,
                    ldt,
                    x.address,
                    ldx,
                )
            })
        }
    }
}

/// cuBLAS reads a complex number with one aligned load.
#[repr(C, align(16))]
struct Aligned<T>(T);

impl<T> Aligned<T> {
    fn pointer(&self) -> Scalar {
        std::ptr::from_ref(self).cast()
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        if self.handle != 0 {
            // SAFETY: the handle is ours.
            let _ = self.call(self.handles.destroy, |destroy| unsafe { destroy(self.handle as Handle) });
        }
    }
}
