//! `long double`, which Rust can neither pass by value nor compute with. `long_double.c` does both.

/// The bytes of a `long double`.
#[repr(C)]
pub(crate) struct LongDouble([u8; 16]);

unsafe extern "C" {
    /// `op` is the discriminant of a sum, product, minimum or maximum.
    #[link_name = "allfold_long_double_combine"]
    pub(crate) fn combine(right: *mut u8, left: *const u8, count: usize, op: i32);
}

/// A shared library exports only what Rust defines, so each C function gets a Rust one that jumps to it.
macro_rules! jumps {
    ($($name:literal => $function:ident,)*) => {$(
        unsafe extern "C" {
            fn $function();
        }
        jumps!(@one "", $name, $function);
        jumps!(@one "p", $name, $function);
    )*};
    (@one $prefix:literal, $name:literal, $function:ident) => {
        const _: () = {
            #[unsafe(naked)]
            #[unsafe(export_name = concat!($prefix, $name))]
            unsafe extern "C" fn jump() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!("jmp {}", sym $function);
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!("b {}", sym $function);
            }
        };
    };
}

jumps! {
    "shmem_longdouble_p" => allfold_long_double_p,
    "shmem_longdouble_g" => allfold_long_double_g,
    "shmem_ctx_longdouble_p" => allfold_long_double_ctx_p,
    "shmem_ctx_longdouble_g" => allfold_long_double_ctx_g,
}
