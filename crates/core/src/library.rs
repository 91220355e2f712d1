//! Tables of C functions from libraries that are loaded at run time.

use std::ffi::{CStr, CString};

pub use libloading::Library;

/// Loads the first of `names` that can be loaded, and never unloads it. If none can, the error is that of the
/// first.
///
/// # Safety
/// Loading a library runs its initialisers.
pub unsafe fn open(names: &[&str]) -> Result<&'static Library, String> {
    let mut first_cause = None;
    for name in names {
        // SAFETY: the caller accepts that the library's initialisers run.
        match unsafe { Library::new(name) } {
            Ok(library) => return Ok(Box::leak(Box::new(library))),
            Err(cause) => _ = first_cause.get_or_insert(cause.to_string()),
        }
    }
    Err(format!("its library does not load: {}", first_cause.unwrap_or_default()))
}

/// Loads another copy of the library `name`, and of all that it depends on, with global state of its own.
///
/// # Safety
/// As for [`open`].
pub unsafe fn open_copy(name: &str) -> Result<&'static Library, String> {
    let name = CString::new(name).map_err(|cause| cause.to_string())?;
    // SAFETY: the caller accepts that the initialisers run. After a failure, `dlerror` has a message.
    unsafe {
        let handle = libc::dlmopen(libc::LM_ID_NEWLM, name.as_ptr(), libc::RTLD_LAZY);
        if handle.is_null() {
            let cause = CStr::from_ptr(libc::dlerror()).to_string_lossy();
            return Err(format!("a second copy of its library does not load: {cause}"));
        }
        Ok(Box::leak(Box::new(libloading::os::unix::Library::from_raw(handle).into())))
    }
}

/// Declares a struct of C function pointers, each field named as its symbol, with a `load` method.
#[macro_export]
macro_rules! function_table {
    ($visibility:vis struct $table:ident { $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)* }) => {
        #[allow(non_snake_case)]
        $visibility struct $table {
            $($visibility $name: unsafe extern "C" fn($($argument: $type),*) $(-> $result)?,)*
        }

        impl $table {
            /// Finds every function in the first of `names` that loads.
            ///
            /// # Safety
            /// That library's functions have the declared signatures.
            #[allow(dead_code, reason = "a table needs only one of its two constructors")]
            $visibility unsafe fn load(names: &[&str]) -> std::result::Result<Self, String> {
                // SAFETY: the caller guarantees the signatures.
                unsafe { Self::find_in($crate::library::open(names)?) }
            }

            /// Finds every function in `library`.
            ///
            /// # Safety
            /// As for `load`.
            $visibility unsafe fn find_in(library: &'static $crate::library::Library) -> std::result::Result<Self, String> {
                // SAFETY: the caller guarantees the signatures, and the pointers stay valid because the
                // library is never unloaded.
                unsafe {
                    Ok(Self {
                        $($name: *library
                            .get(stringify!($name).as_bytes())
                            .map_err(|cause| format!("its library is too old: {cause}"))?,)*
                    })
                }
            }
        }
    };
}
