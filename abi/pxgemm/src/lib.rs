//! `libpxgemm`: ScaLAPACK's `p?gemm`, `p?tran` and `p?gemr2d`, and COSMA's C interface.
//!
//! This file is the table of exported names. `include/pxgemm.h` states what callers promise.

mod application;
mod blacs;
mod comm_cache;
mod cosma;
mod descriptor;
mod gemr2d;
mod messages;
mod mpi;
mod pblas;
mod settings;

use std::ffi::c_void;
use std::sync::OnceLock;

use allfold_core::Complex;
use allfold_linalg::Op;

use crate::blacs::Blacs;
use crate::descriptor::Matrix;
use crate::pblas::Call;
use crate::settings::Settings;

/// Every argument of a Fortran routine is an address.
type Address = *mut c_void;

/// # Safety
/// The four arguments must be a matrix, the row and column of a submatrix, and a descriptor.
unsafe fn matrix<T>(blacs: &Blacs, [data, row, col, descriptor]: [Address; 4]) -> Matrix<T> {
    // SAFETY: `row` and `col` point to one integer each, and `descriptor` to a whole descriptor.
    unsafe { Matrix::read(blacs, data, [blacs.read(row, 0), blacs.read(col, 0)], descriptor) }
}

/// Exports `$function` under each of the names.
macro_rules! export {
    ($function:ident $arguments:tt as $($name:expr),+) => {$(
        export!(@one $function $arguments $name);
    )+};
    (@one $function:ident ($($argument:ident: $type:ty),*) $name:expr) => {
        const _: () = {
            #[unsafe(export_name = $name)]
            unsafe extern "C" fn exported($($argument: $type),*) {
                // SAFETY: `pxgemm.h` requires the C caller to pass valid pointers, and descriptors that
                // describe their data. The function requires no more.
                unsafe { $function($($argument),*) }
            }
        };
    };
}

/// Defines `routine`, which interposes ScaLAPACK's `$symbol`. The body gets a [`Call`].
macro_rules! interpose {
    ($symbol:expr, $upper:literal, ($($argument:ident: $type:ty),*), |$call:ident| $body:expr) => {
        #[allow(clippy::too_many_arguments)]
        unsafe fn routine($($argument: $type),*) {
            static ORIGINAL: OnceLock<Option<usize>> = OnceLock::new();
            let original = || {
                // SAFETY: `address` is ScaLAPACK's routine of the same name, so it has this signature.
                let call = |address| unsafe {
                    std::mem::transmute::<usize, unsafe extern "C" fn($($type),*)>(address)($($argument),*)
                };
                ORIGINAL.get_or_init(|| application::interposed($symbol)).map(call).is_some()
            };
            if Settings::get($upper).on || !original() {
                let $call = Call { routine: $upper, blacs: Blacs::get($upper), original: &original };
                // SAFETY: the pointers and descriptors are valid as `pxgemm.h` requires.
                unsafe { $body }
            }
        }
    };
}

/// Defines a Fortran routine in its four manglings, with and without a prefix.
macro_rules! routine {
    ($lower:literal $upper:literal, $prefix:literal $capitals:literal, ($($argument:ident),*), $($body:tt)*) => {
        const _: () = {
            interpose!(concat!($lower, "_"), $upper, ($($argument: Address),*), $($body)*);
            export!(routine($($argument: Address),*) as
                $lower, concat!($lower, "_"), $upper, concat!($upper, "_"),
                concat!($prefix, $lower), concat!($prefix, $lower, "_"),
                concat!($capitals, $upper), concat!($capitals, $upper, "_"));
        };
    };
}

macro_rules! products {
    ($($type:ty: $lower:literal $upper:literal $cosma:literal;)*) => {$(const _: () = {
        routine!($lower $upper, "cosma_" "COSMA_",
            (op_a, op_b, m, n, k, alpha, a, ia, ja, of_a, b, ib, jb, of_b, beta, c, ic, jc, of_c),
            |call| call.gemm::<$type>(
                [op_a, op_b].map(|letter| *letter.cast()),
                [m, n, k].map(|size| call.blacs.read(size, 0)),
                [alpha, beta].map(|scalar| *scalar.cast()),
                [[a, ia, ja, of_a], [b, ib, jb, of_b], [c, ic, jc, of_c]].map(|four| matrix(call.blacs, four)),
            )
        );

        type Blocks = cosma::Blocks<$type>;
        #[unsafe(export_name = $cosma)]
        unsafe extern "C" fn multiply(
            comm: mpi::Handle, op_a: &u8, op_b: &u8, alpha: &$type, a: &Blocks, b: &Blocks, beta: &$type, c: &Blocks,
        ) {
            // SAFETY: the communicator, scalars and layouts are valid as `pxgemm.h` requires.
            unsafe { cosma::multiply($cosma, comm, [*op_a, *op_b], [*alpha, *beta], [a, b, c]) }
        }
    };)*};
}

macro_rules! transpositions {
    ($($type:ty: $lower:literal $upper:literal $op:ident;)*) => {$(
        routine!($lower $upper, "costa_" "COSTA_", (m, n, alpha, a, ia, ja, of_a, beta, c, ic, jc, of_c),
            |call| call.transpose::<$type>(
                Op::$op,
                [m, n].map(|size| call.blacs.read(size, 0)),
                [alpha, beta].map(|scalar| *scalar.cast()),
                [[a, ia, ja, of_a], [c, ic, jc, of_c]].map(|four| matrix(call.blacs, four)),
            )
        );
    )*};
}

/// `$wide` is the element type where integers have 64 bits. A copy keeps every bit, so integers pass as floats.
macro_rules! redistributions {
    ($($type:ty, $wide:ty: $lower:literal $upper:literal;)*) => {$(const _: () = {
        /// `numbers` are m, n, the start of A, the start of B and the context; each matrix has its descriptor.
        unsafe fn copy(call: &Call<'_>, numbers: [i64; 7], [a, b]: [[Address; 2]; 2]) {
            let [m, n, ia, ja, ib, jb, context] = numbers;
            let ends = [(a, [ia, ja]), (b, [ib, jb])];
            // SAFETY: the descriptors describe the data, as `pxgemm.h` requires.
            unsafe {
                if call.blacs.wide {
                    call.redistribute::<$wide>([m, n], ends, context)
                } else {
                    call.redistribute::<$type>([m, n], ends, context)
                }
            }
        }

        routine!($lower $upper, "costa_" "COSTA_", (m, n, a, ia, ja, of_a, b, ib, jb, of_b, context), |call| {
            let numbers = [m, n, ia, ja, ib, jb, context].map(|number| call.blacs.read(number, 0));
            copy(&call, numbers, [[a, of_a], [b, of_b]])
        });

        // ScaLAPACK defines the C form in the same object file as the Fortran routine, so a static link needs
        // both from us.
        interpose!(concat!("C", $lower), $upper,
            (m: i64, n: i64, a: Address, ia: i64, ja: i64, of_a: Address, b: Address, ib: i64, jb: i64, of_b: Address, context: i64),
            |call| copy(&call, [m, n, ia, ja, ib, jb, context].map(|number| call.blacs.value(number)), [[a, of_a], [b, of_b]])
        );
        export!(routine(
            m: i64, n: i64, a: Address, ia: i64, ja: i64, of_a: Address, b: Address, ib: i64, jb: i64, of_b: Address, context: i64
        ) as concat!("C", $lower));
    };)*};
}

products! {
    f32: "psgemm" "PSGEMM" "smultiply_using_layout";
    f64: "pdgemm" "PDGEMM" "dmultiply_using_layout";
    Complex<f32>: "pcgemm" "PCGEMM" "cmultiply_using_layout";
    Complex<f64>: "pzgemm" "PZGEMM" "zmultiply_using_layout";
}

transpositions! {
    f32: "pstran" "PSTRAN" Transpose;
    f64: "pdtran" "PDTRAN" Transpose;
    Complex<f32>: "pctranu" "PCTRANU" Transpose;
    Complex<f64>: "pztranu" "PZTRANU" Transpose;
    Complex<f32>: "pctranc" "PCTRANC" Adjoint;
    Complex<f64>: "pztranc" "PZTRANC" Adjoint;
}

redistributions! {
    f32, f64: "pigemr2d" "PIGEMR2D";
    f32, f32: "psgemr2d" "PSGEMR2D";
    f64, f64: "pdgemr2d" "PDGEMR2D";
    Complex<f32>, Complex<f32>: "pcgemr2d" "PCGEMR2D";
    Complex<f64>, Complex<f64>: "pzgemr2d" "PZGEMR2D";
}
