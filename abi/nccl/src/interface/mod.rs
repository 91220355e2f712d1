//! NCCL's functions. They check arguments and translate: no algorithm lives here.
//!
//! `librccl.so.1` is built from these files too, with another `crate::VENDOR`.

/// Exports each function under its name, and with a `p` in front for profilers. A body returns a `Result`,
/// which becomes an `ncclResult_t`. It is unsafe code, and relies on `nccl.h` for its pointers.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        const _: () = {
            #[inline(always)]
            #[allow(unused_unsafe, clippy::too_many_arguments)]
            fn body($($argument: $type),*) -> std::ffi::c_int {
                // SAFETY: the pointers are valid as `nccl.h` requires, which is all that the body assumes.
                $crate::interface::report::guard(stringify!($name), || unsafe { $body })
            }
            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C" fn plain($($argument: $type),*) -> std::ffi::c_int {
                body($($argument),*)
            }
            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn profiled($($argument: $type),*) -> std::ffi::c_int {
                body($($argument),*)
            }
        };
    )*};
}

/// The same for functions that do not return an `ncclResult_t`, and cannot fail.
macro_rules! infallible_exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        const _: () = {
            #[unsafe(export_name = stringify!($name))]
            extern "C" fn plain($($argument: $type),*) -> $result $body
            #[unsafe(export_name = concat!("p", stringify!($name)))]
            extern "C" fn profiled($($argument: $type),*) -> $result $body
        };
    )*};
}

pub(crate) mod calls;
mod group;
pub(crate) mod handle;
mod memory;
mod one_sided;
mod premul_ops;
mod properties;
pub(crate) mod report;
pub(crate) mod startup;
pub(crate) mod types;
pub(crate) mod unsupported;
mod window_table;
mod windows;
