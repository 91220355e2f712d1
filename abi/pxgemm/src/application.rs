//! Finds the application's own BLACS, BLAS, MPI and ScaLAPACK with `dlsym`. This library never loads any of
//! them.

use std::ffi::{CStr, CString, c_int, c_void};

use allfold_linalg::{FortranGemm, Vendor};

const LINKED: [&CStr; 9] = [
    c"Cblacs_gridinfo",
    c"Cdgsum2d",
    c"Cblacs_abort",
    c"sgemm_",
    c"dgemm_",
    c"cgemm_",
    c"zgemm_",
    c"PB_Cwarn",
    c"PB_Cabort",
];

unsafe extern "C" {
    /// The addresses of the `LINKED` symbols, or 0 for those that are missing: see `references.c`.
    safe static allfold_references: [usize; LINKED.len()];
}

/// The program, and then each library that it has loaded.
fn objects() -> Vec<CString> {
    unsafe extern "C" fn list(object: *mut libc::dl_phdr_info, _: usize, names: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, and `names` is the vector below.
        unsafe { (*names.cast::<Vec<CString>>()).push(CStr::from_ptr((*object).dlpi_name).into()) };
        0
    }
    let mut names = Vec::<CString>::new();
    // SAFETY: the callback expects this vector.
    unsafe { libc::dl_iterate_phdr(Some(list), (&raw mut names).cast()) };
    names
}

/// The base address of the loaded object that holds `address`.
fn object_base(address: usize) -> usize {
    // SAFETY: the struct is plain data, which `dladdr` fills or leaves alone.
    unsafe {
        let mut object: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address as *const c_void, &mut object);
        object.dli_fbase as usize
    }
}

/// The first address of `name`, among the loaded objects, for which `accept` is true. An interpreter keeps
/// its modules' libraries out of the global scope, so each object is searched.
fn search(name: &CStr, accept: impl Fn(usize) -> bool) -> Option<usize> {
    objects().iter().find_map(|path| {
        // SAFETY: `RTLD_NOLOAD` loads nothing. If the symbol is used, the handle stays open and keeps the
        // object loaded.
        unsafe {
            let handle = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).as_mut()?;
            let found = libc::dlsym(handle, name.as_ptr()) as usize;
            if found != 0 && accept(found) {
                return Some(found);
            }
            libc::dlclose(handle);
            None
        }
    })
}

/// The application's `name`.
///
/// # Safety
/// `F` must be the type of its address.
pub(crate) unsafe fn find<F>(name: &CStr) -> Option<F> {
    let linked =
        LINKED.iter().zip(allfold_references).find(|&(&known, address)| known == name && address != 0);
    let address = linked.map(|(_, address)| address).or_else(|| search(name, |_| true))?;
    // SAFETY: `F` is the pointer type of this symbol, so it has the size of an address.
    Some(unsafe { std::mem::transmute_copy(&address) })
}

/// ScaLAPACK's own routine `name`, which ours interposes. There is none in a static link.
pub(crate) fn interposed(name: &str) -> Option<usize> {
    search(&CString::new(name).ok()?, |found| {
        object_base(found) != object_base(object_base as *const () as usize)
    })
}

/// The BLAS that the application calls.
pub(crate) fn blas() -> Option<Vendor> {
    // SAFETY: these symbols are the four `?gemm_` routines, which have the type `FortranGemm`.
    unsafe {
        let [s, d, c, z] = [c"sgemm_", c"dgemm_", c"cgemm_", c"zgemm_"].map(|name| find::<FortranGemm>(name));
        Some(Vendor::of_application([s?, d?, c?, z?], search(c"openblas_get_config", |_| true).is_some()))
    }
}
