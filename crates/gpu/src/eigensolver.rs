//! `syevd` and `heevd` of cuSOLVER and rocSOLVER.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use allfold_core::{DataType, Element, Result, error};
use libloading::Library;

use crate::api::{Function, Handle, functions};
use crate::blas::{integers, uses_hip_of};
use crate::{Allocation, Blas, BlasMatrix, Context, Vendor, library};

functions!(Cusolver {
    create: "cusolverDnCreate" "" (*mut Handle) -> c_int;
    destroy: "cusolverDnDestroy" "" (Handle) -> c_int;
    set_stream: "cusolverDnSetStream" "" (Handle, Handle) -> c_int;
    create_params: "cusolverDnCreateParams" "" (*mut Handle) -> c_int;
    destroy_params: "cusolverDnDestroyParams" "" (Handle) -> c_int;
    buffer_size: "cusolverDnXsyevd_bufferSize" "" (
        Handle, Handle, c_int, c_int, i64, c_int, u64, i64, c_int, u64, c_int, *mut usize, *mut usize
    ) -> c_int;
    syevd: "cusolverDnXsyevd" "" (
        Handle, Handle, c_int, c_int, i64, c_int, u64, i64, c_int, u64, c_int, u64, usize, *mut c_void, usize, u64
    ) -> c_int;
});

/// The handle, `evect`, `uplo`, n, A, its leading dimension, the eigenvalues, n reals of workspace, and `info`.
type RocsolverSyevd = unsafe extern "C" fn(Handle, c_int, c_int, c_int, u64, c_int, u64, u64, u64) -> c_int;

const CUSOLVER_EIG_MODE_VECTOR: c_int = 1;
const ROCBLAS_EVECT_ORIGINAL: c_int = 211;

/// The vendor's dense Hermitian eigensolver, working on the stream of a [`Blas`].
pub struct Eigensolver {
    context: Context,
    library: &'static Library,
    functions: Cusolver,
    /// cuSOLVER's. rocSOLVER takes the handle of rocBLAS.
    handle: usize,
    params: usize,
}

fn library(context: Context) -> Result<&'static Library> {
    let (vendor, major) = (context.vendor(), context.properties()?.target.runtime);
    if vendor == Vendor::Hip {
        let found =
            library::candidates(vendor, &["librocsolver.so.1", "librocsolver.so.0", "librocsolver.so"])
                .find(|solver| uses_hip_of(context, solver));
        return found.ok_or_else(|| {
            error!(Unavailable, "cannot load librocsolver: install rocSOLVER or set ROCM_PATH")
        });
    }
    // CUDA 12 has cuSOLVER 11, and CUDA 13 has 12.
    let names: Vec<String> = (11..major).rev().map(|major| format!("libcusolver.so.{major}")).collect();
    let advice = "install the CUDA toolkit and set CUDA_HOME, or `pip install nvidia-cusolver`";
    let found = library::candidates(vendor, &names).next();
    found.ok_or_else(|| error!(Unavailable, "cannot load libcusolver: {advice}"))
}

/// CUDA's numbers for a type and for its real type, and the name of rocSOLVER's routine.
fn describe(data_type: DataType) -> ([c_int; 2], &'static str) {
    match data_type {
        DataType::F32 => ([0, 0], "rocsolver_ssyevd"),
        DataType::F64 => ([1, 1], "rocsolver_dsyevd"),
        DataType::C32 => ([4, 0], "rocsolver_cheevd"),
        DataType::C64 => ([5, 1], "rocsolver_zheevd"),
        other => panic!("LAPACK has no {other}"),
    }
}

impl Eigensolver {
    /// Loads the library for the GPU of `blas`.
    pub fn new(blas: &Blas) -> Result<Self> {
        let context = blas.stream.context;
        let library = library(context)?;
        let functions = Cusolver::resolve(library, context.vendor())?;
        let mut solver = Self { context, library, functions, handle: 0, params: 0 };
        if context.vendor() == Vendor::Cuda {
            let (mut handle, mut params) = (null_mut(), null_mut());
            // SAFETY: the pointer is to a local.
            blas.call(solver.functions.create, |create| unsafe { create(&mut handle) })?;
            solver.handle = handle as usize;
            // SAFETY: the pointer is to a local.
            blas.call(solver.functions.create_params, |create| unsafe { create(&mut params) })?;
            solver.params = params as usize;
        }
        Ok(solver)
    }

    /// Replaces the Hermitian matrix A of order `n`, of which it reads one triangle, by its eigenvectors. It
    /// writes the eigenvalues in ascending order to the device address `values`, and waits. Returns whether the
    /// algorithm has converged.
    ///
    /// # Safety
    /// The matrix, and `n` real numbers at `values`, must be valid.
    pub unsafe fn solve<T: Element>(
        &self,
        blas: &Blas,
        n: usize,
        (a, is_upper): (BlasMatrix, bool),
        values: u64,
    ) -> Result<bool> {
        let (([of_a, of_values], rocsolver_name), [n, lda]) = (describe(T::TYPE), integers([n, a.stride])?);
        let info = Allocation::new(self.context, size_of::<c_int>())?;
        let (mut on_device, mut on_host) = (n as usize * size_of::<T>(), 0);
        let (handle, params) = (self.handle as Handle, self.params as Handle);
        let (workspace, mut host_workspace);
        // SAFETY: the functions have the types in the vendors' headers. The workspaces have the sizes that the
        // library asks for, and outlive the wait for `info`. After an error, freeing them waits for the GPU.
        unsafe {
            if self.context.vendor() == Vendor::Hip {
                let fill = if is_upper { 121 } else { 122 };
                workspace = Allocation::new(self.context, on_device)?;
                blas.call(Function::<RocsolverSyevd>::resolve(self.library, rocsolver_name)?, |syevd| {
                    syevd(
                        blas.handle as Handle,
                        ROCBLAS_EVECT_ORIGINAL,
                        fill,
                        n,
                        a.address,
                        lda,
                        values,
                        workspace.address(),
                        info.address(),
                    )
                })?;
            } else {
                let (job, fill, [n, lda]) =
                    (CUSOLVER_EIG_MODE_VECTOR, c_int::from(is_upper), [n, lda].map(i64::from));
                blas.call(self.functions.set_stream, |set| set(handle, blas.stream.handle()))?;
                blas.call(self.functions.buffer_size, |ask| {
                    ask(
                        handle,
                        params,
                        job,
                        fill,
                        n,
                        of_a,
                        a.address,
                        lda,
                        of_values,
                        values,
                        of_a,
                        &mut on_device,
                        &mut on_host,
                    )
                })?;
                workspace = Allocation::new(self.context, on_device)?;
                host_workspace = vec![0u128; on_host.div_ceil(size_of::<u128>())];
                blas.call(self.functions.syevd, |syevd| {
                    let (device, host) = (workspace.address(), host_workspace.as_mut_ptr().cast());
                    syevd(
                        handle,
                        params,
                        job,
                        fill,
                        n,
                        of_a,
                        a.address,
                        lda,
                        of_values,
                        values,
                        of_a,
                        device,
                        on_device,
                        host,
                        on_host,
                        info.address(),
                    )
                })?;
            }
            let mut outcome: c_int = 0;
            blas.stream.copy_and_wait((&raw mut outcome) as u64, info.address(), size_of::<c_int>())?;
            Ok(outcome == 0)
        }
    }
}

impl Drop for Eigensolver {
    fn drop(&mut self) {
        let Ok(_current) = self.context.enter() else { return };
        for (destroy, handle) in
            [(self.functions.destroy_params, self.params), (self.functions.destroy, self.handle)]
        {
            if let Some(destroy) = destroy.address.filter(|_| handle != 0) {
                // SAFETY: the handle is ours, and of the kind that this function takes.
                unsafe { destroy(handle as Handle) };
            }
        }
    }
}
