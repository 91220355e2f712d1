//! BLAS libraries, loaded at run time. Only their `?gemm_` is used.

use std::ffi::{CStr, c_char, c_void};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use allfold_core::{DataType, Result, error};
use libloading::os::unix::Library;

use super::builtin::{BLOCK_B, KC};
use crate::Scalar;
use crate::backend::{GemmArgs, Progress};
use crate::ranges::pieces;

/// Fortran's `?gemm`. Integers are passed as 64 bits, whose low half a 32-bit library reads.
#[rustfmt::skip]
pub type FortranGemm = unsafe extern "C" fn(
    &u8, &u8, &i64, &i64, &i64, *const c_void, *const c_void, &i64, *const c_void, &i64, *const c_void,
    *mut c_void, &i64, usize, usize,
);

const _: () = assert!(cfg!(target_endian = "little"), "integers are passed to BLAS as little-endian");

/// The processor makers' libraries: the variable that names the installation, the folder in it, and the file.
const MAKERS: [(&str, &str, &str); 7] = [
    ("AOCL_ROOT", "lib", "libblis.so"),
    ("AOCL_ROOT", "lib", "libblis-mt.so"),
    ("MKLROOT", "lib", "libmkl_rt.so.3"),
    ("MKLROOT", "lib", "libmkl_rt.so.2"),
    ("MKLROOT", "lib/intel64", "libmkl_rt.so"),
    ("CRAY_LIBSCI_PREFIX_DIR", "lib", "libsci_gnu.so"),
    ("CRAY_LIBSCI_PREFIX_DIR", "lib", "libsci_cray.so"),
];

/// Libraries for any processor.
const GENERAL: [&str; 4] = ["libopenblas.so.0", "libblis.so.5", "libblis.so.4", "libblis.so.3"];

/// Bytes that a last-level cache can be expected to keep.
const CACHED: usize = 24 << 20;

/// The four `?gemm_` functions of a library.
#[derive(Clone, Debug)]
pub struct Vendor {
    pub(super) name: String,
    /// Whether the library belongs to the application, and so runs its own threads.
    pub(super) threads_itself: bool,
    /// OpenBLAS, given beta = 0, first writes zeros to all of C, through the cache.
    is_openblas: bool,
    /// s, d, c, z.
    gemm: [FortranGemm; 4],
}

impl Vendor {
    /// The application's own BLAS, with the threads that the application gave it.
    ///
    /// # Safety
    /// `gemm` must be `sgemm_`, `dgemm_`, `cgemm_` and `zgemm_`.
    pub unsafe fn of_application(gemm: [FortranGemm; 4], is_openblas: bool) -> Self {
        Self { name: "the application's BLAS".into(), threads_itself: true, is_openblas, gemm }
    }

    /// The processor maker's library, or if `general` also any other.
    pub(super) fn find(general: bool) -> Option<Self> {
        let makers = MAKERS.iter().filter(|(root, ..)| *root != "MKLROOT" || is_intel());
        let makers = makers.flat_map(|&(root, folder, file)| {
            let inside = allfold_core::env::raw(root).map(|root| Path::new(&root).join(folder).join(file));
            inside.into_iter().chain([PathBuf::from(file)])
        });
        let others = GENERAL.iter().filter(|_| general).map(PathBuf::from);
        makers.chain(others).find_map(|path| Self::load(&path).ok())
    }

    /// Loads a library and never unloads it. Unless the application had loaded it already, it is set to one
    /// thread.
    pub(super) fn load(path: &Path) -> Result<Self> {
        static LOADED: Mutex<Vec<(PathBuf, Vendor)>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().expect("no panic");
        if let Some((_, vendor)) = loaded.iter().find(|(known, _)| known == path) {
            return Ok(vendor.clone());
        }
        let refusal = |cause: libloading::Error| {
            let advice = "name a BLAS library in ALLFOLD_BLAS, or set it to builtin";
            error!(Unavailable, "cannot use {} as BLAS: {cause}; {advice}", path.display())
        };
        // SAFETY: loading runs the initialisers of a BLAS that the user installed or named, and each symbol
        // has its documented type.
        let vendor = unsafe {
            let threads_itself = Library::open(Some(path), libc::RTLD_LAZY | libc::RTLD_NOLOAD).is_ok();
            let library =
                Library::open(Some(path), libc::RTLD_LAZY | libc::RTLD_NODELETE).map_err(refusal)?;
            let find = |name: &str| library.get::<FortranGemm>(name.as_bytes()).map(|f| *f).map_err(refusal);
            let gemm = [find("sgemm_")?, find("dgemm_")?, find("cgemm_")?, find("zgemm_")?];
            // MKL's layer 1 is the sequential one, which needs no OpenMP library.
            let setters =
                ["openblas_set_num_threads", "bli_thread_set_num_threads", "MKL_Set_Threading_Layer"];
            let setter =
                setters.iter().find_map(|name| library.get::<extern "C" fn(i64)>(name.as_bytes()).ok());
            if let Some(set_threads) = setter.filter(|_| !threads_itself) {
                set_threads(1);
            }
            let version = ["openblas_get_config", "bli_info_get_version_str"].iter().find_map(|name| {
                let text = library.get::<extern "C" fn() -> *const c_char>(name.as_bytes()).ok()?();
                let words = CStr::from_ptr(text).to_string_lossy();
                Some(format!(" ({})", words.split(' ').take(2).collect::<Vec<_>>().join(" ")))
            });
            let version = version.unwrap_or_default();
            let is_openblas = version.contains("OpenBLAS");
            Self { name: format!("{}{version}", path.display()), threads_itself, is_openblas, gemm }
        };
        loaded.push((path.to_owned(), vendor.clone()));
        Ok(vendor)
    }

    /// Whether 32-bit integers can describe the product's storage.
    pub(super) fn accepts<T: Scalar>(product: &GemmArgs<'_, T>) -> bool {
        let strides = [product.a.view.stride(), product.b.view.stride(), product.c.stride()];
        strides.iter().chain(&product.shape()).all(|&size| i32::try_from(size).is_ok())
    }

    /// Whether it is faster to zero C with non-temporal stores and then to add to it, than to pass beta = 0.
    pub(super) fn wants_cleared<T: Scalar>(&self, product: &GemmArgs<'_, T>) -> bool {
        self.is_openblas
            && product.coeffs.beta == T::ZERO
            && product.c.view().len() * size_of::<T>() > CACHED / 2
    }

    /// Computes the product. A library call cannot be interrupted, so while communication is pending the
    /// product is cut into small calls.
    pub(super) fn gemm<T: Scalar>(&self, mut product: GemmArgs<'_, T>, progress: Progress<'_>) {
        let [m, n, k] = product.shape();
        // Libraries pack B slowest, so each call is tall. They pack all columns of a call at once, so even a
        // large call is limited in width, to bound their memory. If A can be packed again from the cache, the
        // bound is that of the embedded kernels.
        let ([height, width], widest) = match m * k * size_of::<T>() {
            _ if self.threads_itself => ([4608, 2048], 4096),
            ..=CACHED => ([3072, 512], (BLOCK_B / size_of::<T>() / k.clamp(256, KC)).next_multiple_of(8)),
            _ => ([3072, 512], 2048),
        };
        let (mut pending, mut done) = (true, 0);
        while done < n {
            pending = pending && progress();
            let cols =
                pieces(done..n, if pending { width } else { widest }, 8).next().expect("some are left");
            for rows in pieces(0..m, if pending { height } else { m + 1 }.next_multiple_of(48), 48) {
                pending = pending && (rows.start == 0 || progress());
                self.call(product.part(rows, cols.clone(), 0..k));
            }
            done = cols.end;
        }
    }

    fn call<T: Scalar>(&self, product: GemmArgs<'_, T>) {
        let [m, n, k] = product.shape().map(|size| size as i64);
        let GemmArgs { a, b, c, coeffs } = product;
        let [lda, ldb, ldc] = [a.view.stride(), b.view.stride(), c.stride()].map(|stride| stride as i64);
        let (alpha, beta) = ((&raw const coeffs.alpha).cast(), (&raw const coeffs.beta).cast());
        let (op_a, op_b) = (a.op.letter(), b.op.letter());
        let (a, b, c) = (a.view.at(0, 0).cast(), b.view.at(0, 0).cast(), c.at(0, 0).cast());
        let gemm = self.gemm[T::TYPE as usize - DataType::F32 as usize];
        // SAFETY: the function is that of `T`, and the arguments describe views whose shapes fit.
        unsafe { gemm(&op_a, &op_b, &m, &n, &k, alpha, a, &lda, b, &ldb, beta, c, &ldc, 1, 1) }
    }
}

/// MKL takes slow paths on other makers' processors.
fn is_intel() -> bool {
    std::fs::read_to_string("/proc/cpuinfo").is_ok_and(|text| text.contains("GenuineIntel"))
}
