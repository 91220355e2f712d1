//! The macros that make typed families of C functions, and the lists of types.

/// The name of the C function that is running. It is one word, to leave registers for the arguments.
pub(crate) type Name = &'static &'static str;

/// Defines C functions, each also under its profiling name. Their bodies rely on OpenSHMEM's rules
/// for the caller, and get the function's [`Name`].
macro_rules! export {
    ($([$($part:literal),*] $parameters:tt $(-> $result:ty)? = |$call:pat_param| $body:expr;)*) => {$(
        export!(@one ["", $($part),*] [$($part),*] $parameters $(-> $result)? = |$call| $body);
        export!(@one ["p", $($part),*] [$($part),*] $parameters $(-> $result)? = |$call| $body);
    )*};
    (@one [$($symbol:literal),*] [$($part:literal),*] ($($argument:ident: $type:ty),*) $(-> $result:ty)? = |$call:pat_param| $body:expr) => {
        const _: () = {
            #[unsafe(export_name = concat!($($symbol),*))]
            #[allow(unsafe_op_in_unsafe_fn, reason = "the body relies on OpenSHMEM's rules for valid pointers")]
            unsafe extern "C" fn function($($argument: $type),*) $(-> $result)? {
                let $call: $crate::table::Name = &concat!($($part),*);
                $body
            }
        };
    };
}

/// Calls `$family!(name, type)` for each C type of the named lists.
macro_rules! for_types {
    ($family:ident: $($list:ident)+) => { $(for_types!(@$list $family);)+ };
    (@each $family:ident: $($name:literal $type:ty),*) => { $($family!($name, $type);)* };
    (@signed $family:ident) => { for_types!(@each $family: "_int" i32, "_long" i64, "_longlong" i64); };
    (@short $family:ident) => { for_types!(@each $family: "_short" i16); };
    (@ushort $family:ident) => { for_types!(@each $family: "_ushort" u16); };
    (@bitwise $family:ident) => {
        for_types!(@each $family: "_uint" u32, "_ulong" u64, "_ulonglong" u64,
            "_int32" i32, "_int64" i64, "_uint32" u32, "_uint64" u64);
    };
    (@size $family:ident) => { for_types!(@each $family: "_size" u64); };
    (@atomic $family:ident) => {
        for_types!($family: signed bitwise size);
        for_types!(@each $family: "_ptrdiff" i64);
    };
    (@narrow $family:ident) => {
        for_types!($family: ushort);
        for_types!(@each $family: "_uchar" u8, "_int8" i8, "_int16" i16, "_uint8" u8, "_uint16" u16);
    };
    (@float $family:ident) => { for_types!(@each $family: "_float" f32, "_double" f64); };
    (@long_double $family:ident) => { for_types!(@each $family: "_longdouble" $crate::long_double::LongDouble); };
    (@complex $family:ident) => {
        for_types!(@each $family: "_complexf" allfold_core::Complex<f32>, "_complexd" allfold_core::Complex<f64>);
    };
    // All of OpenSHMEM's standard types that Rust can pass by value.
    (@plain $family:ident) => {
        for_types!($family: atomic short narrow float);
        for_types!(@each $family: "_char" std::ffi::c_char, "_schar" i8);
    };
}

const _: () = assert!(size_of::<std::ffi::c_long>() == 8, "the lists take a long to have 64 bits");
