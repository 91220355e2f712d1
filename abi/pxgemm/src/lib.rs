//! `libpxgemm`: level-3 PBLAS, ScaLAPACK's Cholesky, LU and eigenvalue routines, `p?gemr2d`, and COSMA's C interface.
//!
//! This file is the table of exported names. `include/pxgemm.h` states what callers promise.

mod application;
mod blacs;
mod call;
mod comm_cache;
mod cosma;
mod descriptor;
mod eigen;
mod gemr2d;
mod lapack;
mod level3;
mod messages;
mod mpi;
mod options;
mod pblas;
mod settings;
mod size;
mod statistics;

use std::ffi::c_void;
use std::sync::OnceLock;

use allfold_core::Complex;
use allfold_linalg::{Op, Scalar, Symmetry};

use crate::blacs::Blacs;
use crate::call::Call;
use crate::descriptor::Matrix;
use crate::eigen::Workspaces;
use crate::lapack::InPlace;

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
    ($symbol:expr, $upper:expr, ($($argument:ident: $type:ty),*), |$call:ident| $body:expr) => {
        #[allow(clippy::too_many_arguments)]
        unsafe fn routine($($argument: $type),*) {
            static ORIGINAL: OnceLock<Option<usize>> = OnceLock::new();
            let original = || {
                // SAFETY: `address` is ScaLAPACK's routine of the same name, so it has these arguments. Fortran
                // also expects the length of each letter after them, of which there are at most two.
                let call = |address| unsafe {
                    std::mem::transmute::<usize, unsafe extern "C" fn($($type,)* usize, usize)>(address)($($argument,)* 1, 1)
                };
                ORIGINAL.get_or_init(|| application::interposed($symbol)).map(call).is_some()
            };
            // SAFETY: the pointers and descriptors are valid as `pxgemm.h` requires.
            Call::enter($upper, &original, &|$call| unsafe { $body });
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

/// Defines the routine of a type, whose prefix is like `pd`, in its four manglings.
macro_rules! typed_routine {
    ([$prefix:literal $capitals:literal], $lower:literal $upper:literal, ($($argument:ident),*), $($body:tt)*) => {
        const _: () = {
            interpose!(concat!($prefix, $lower, "_"), concat!($capitals, $upper), ($($argument: Address),*), $($body)*);
            export!(routine($($argument: Address),*) as
                concat!($prefix, $lower), concat!($prefix, $lower, "_"),
                concat!($capitals, $upper), concat!($capitals, $upper, "_"));
        };
    };
}

/// # Safety
/// `address` must point to one `V`.
unsafe fn value<V: Copy>(address: Address) -> V {
    // SAFETY: the caller vouches for it.
    unsafe { *address.cast() }
}

/// # Safety
/// Each address must point to one `V`.
unsafe fn values<V: Copy, const N: usize>(addresses: [Address; N]) -> [V; N] {
    // SAFETY: the caller vouches for each.
    addresses.map(|address| unsafe { *address.cast() })
}

/// # Safety
/// Each address must point to one integer.
unsafe fn integers<const N: usize>(call: &Call<'_>, addresses: [Address; N]) -> [i64; N] {
    // SAFETY: the caller vouches for each.
    addresses.map(|address| unsafe { call.blacs.read(address, 0) })
}

/// A real scalar of a Hermitian update.
///
/// # Safety
/// `address` must point to one.
unsafe fn real<T: Scalar>(address: Address) -> T {
    // SAFETY: the caller vouches for it.
    T::from_f64(unsafe { *address.cast::<T::Real>() }.to_f64().re, 0.0)
}

/// The three routines with a symmetric or Hermitian matrix. `$scalar` reads the scalars that are real if it is
/// Hermitian.
macro_rules! symmetric {
    ($prefixes:tt $type:ty, $symmetry:ident, $scalar:expr, $mm:literal $MM:literal $rk:literal $RK:literal $r2k:literal $R2K:literal) => {
        typed_routine!($prefixes, $mm $MM, (side, uplo, m, n, alpha, a, ia, ja, of_a, b, ib, jb, of_b, beta, c, ic, jc, of_c), |call| {
            let matrices = [[a, ia, ja, of_a], [b, ib, jb, of_b], [c, ic, jc, of_c]].map(|four| matrix(call.blacs, four));
            call.symm::<$type>(Symmetry::$symmetry, values([side, uplo]), integers(call, [m, n]), values([alpha, beta]), matrices)
        });
        typed_routine!($prefixes, $rk $RK, (uplo, trans, n, k, alpha, a, ia, ja, of_a, beta, c, ic, jc, of_c), |call| {
            let [a, c] = [[a, ia, ja, of_a], [c, ic, jc, of_c]].map(|four| matrix(call.blacs, four));
            let scalars = [$scalar(alpha), $scalar(beta)];
            call.syrk::<$type>(Symmetry::$symmetry, values([uplo, trans]), integers(call, [n, k]), scalars, (a, None, c))
        });
        typed_routine!($prefixes, $r2k $R2K, (uplo, trans, n, k, alpha, a, ia, ja, of_a, b, ib, jb, of_b, beta, c, ic, jc, of_c), |call| {
            let [a, b, c] = [[a, ia, ja, of_a], [b, ib, jb, of_b], [c, ic, jc, of_c]].map(|four| matrix(call.blacs, four));
            let scalars = [*alpha.cast(), $scalar(beta)];
            call.syrk::<$type>(Symmetry::$symmetry, values([uplo, trans]), integers(call, [n, k]), scalars, (a, Some(b), c))
        });
    };
}

/// The routines that every type has. `$gst` is `sygst` or `hegst`.
macro_rules! of_every_type {
    (@triangular $prefixes:tt $type:ty, $lower:literal $upper:literal, $solves:literal) => {
        typed_routine!($prefixes, $lower $upper, (side, uplo, trans, diag, m, n, alpha, a, ia, ja, of_a, b, ib, jb, of_b), |call| {
            let matrices = [[a, ia, ja, of_a], [b, ib, jb, of_b]].map(|four| matrix(call.blacs, four));
            call.triangular::<$type>($solves, values([side, uplo, trans, diag]), integers(call, [m, n]), *alpha.cast(), matrices)
        });
    };
    (@cholesky $prefixes:tt $type:ty, $lower:literal $upper:literal, $routine:ident) => {
        typed_routine!($prefixes, $lower $upper, (uplo, n, a, ia, ja, of_a, info), |call| {
            let a = matrix(call.blacs, [a, ia, ja, of_a]);
            call.in_place::<$type>(InPlace::$routine, *uplo.cast(), call.blacs.read(n, 0), a, info)
        });
    };
    ($($prefixes:tt $type:ty: $gst:literal $GST:literal;)*) => {$(
        symmetric!($prefixes $type, Symmetric, value, "symm" "SYMM" "syrk" "SYRK" "syr2k" "SYR2K");
        of_every_type!(@triangular $prefixes $type, "trmm" "TRMM", false);
        of_every_type!(@triangular $prefixes $type, "trsm" "TRSM", true);
        of_every_type!(@cholesky $prefixes $type, "potrf" "POTRF", Potrf);
        of_every_type!(@cholesky $prefixes $type, "potri" "POTRI", Potri);
        typed_routine!($prefixes, "trtri" "TRTRI", (uplo, diag, n, a, ia, ja, of_a, info), |call| {
            let a = matrix(call.blacs, [a, ia, ja, of_a]);
            call.in_place::<$type>(InPlace::Trtri(*diag.cast()), *uplo.cast(), call.blacs.read(n, 0), a, info)
        });
        typed_routine!($prefixes, "potrs" "POTRS", (uplo, n, count, a, ia, ja, of_a, b, ib, jb, of_b, info), |call| {
            let matrices = [[a, ia, ja, of_a], [b, ib, jb, of_b]].map(|four| matrix(call.blacs, four));
            call.potrs::<$type>(*uplo.cast(), integers(call, [n, count]), matrices, info)
        });
        typed_routine!($prefixes, $gst $GST, (problem, uplo, n, a, ia, ja, of_a, b, ib, jb, of_b, scale, info), |call| {
            let ([problem, n], matrices) = (integers(call, [problem, n]), [[a, ia, ja, of_a], [b, ib, jb, of_b]]);
            call.hegst::<$type>((problem, *uplo.cast()), n, matrices.map(|four| matrix(call.blacs, four)), [scale, info])
        });
        typed_routine!($prefixes, "getrf" "GETRF", (m, n, a, ia, ja, of_a, pivots, info), |call| {
            call.getrf::<$type>(integers(call, [m, n]), matrix(call.blacs, [a, ia, ja, of_a]), [pivots, info])
        });
        typed_routine!($prefixes, "getrs" "GETRS", (trans, n, count, a, ia, ja, of_a, pivots, b, ib, jb, of_b, info), |call| {
            let matrices = [[a, ia, ja, of_a], [b, ib, jb, of_b]].map(|four| matrix(call.blacs, four));
            call.getrs::<$type>(*trans.cast(), integers(call, [n, count]), matrices, [pivots, info])
        });
    )*};
}

/// The [`Workspaces`] of ScaLAPACK's `$symbol`, whose arguments are `$first`, `$work` and `$info`.
macro_rules! workspaces {
    ($symbol:expr, ($($first:ident),*), ($($work:ident),*), $info:ident) => {
        &Workspaces {
            arguments: &[$($work),*],
            info: $info,
            call_original: &|others| {
                let (&[$($work),*], Some(address)) = (others, application::interposed($symbol)) else { return false };
                // Fortran also expects the length of each letter, of which there are at most two.
                type Original = unsafe extern "C" fn($($first: Address,)* $($work: Address,)* Address, usize, usize);
                std::mem::transmute::<usize, Original>(address)($($first,)* $($work,)* $info, 1, 1);
                true
            },
        }
    };
}

/// `$kind` is `sy` or `he`. `$work` are the eigensolver's workspace arguments, which differ between the two.
macro_rules! eigensolvers {
    ($([$kind:literal $capitals:literal] $type:ty: ($($work:ident),*);)*) => {$(
        typed_routine!([$kind $capitals], "evd" "EVD", (job, uplo, n, a, ia, ja, of_a, w, z, iz, jz, of_z, $($work,)* info), |call| {
            let matrices = [[a, ia, ja, of_a], [z, iz, jz, of_z]].map(|four| matrix(call.blacs, four));
            call.heevd::<$type>(values([job, uplo]), call.blacs.read(n, 0), matrices, w, workspaces!(
                concat!($kind, "evd_"), (job, uplo, n, a, ia, ja, of_a, w, z, iz, jz, of_z), ($($work),*), info
            ))
        });
        typed_routine!([$kind $capitals], "trd" "TRD", (uplo, n, a, ia, ja, of_a, d, e, tau, work, lwork, info), |call| {
            call.hetrd::<$type>(value(uplo), call.blacs.read(n, 0), matrix(call.blacs, [a, ia, ja, of_a]), [d, e, tau], workspaces!(
                concat!($kind, "trd_"), (uplo, n, a, ia, ja, of_a, d, e, tau), (work, lwork), info
            ))
        });
    )*};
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
            copy(call, numbers, [[a, of_a], [b, of_b]])
        });

        // ScaLAPACK defines the C form in the same object file as the Fortran routine, so a static link needs
        // both from us.
        interpose!(concat!("C", $lower), $upper,
            (m: i64, n: i64, a: Address, ia: i64, ja: i64, of_a: Address, b: Address, ib: i64, jb: i64, of_b: Address, context: i64),
            |call| copy(call, [m, n, ia, ja, ib, jb, context].map(|number| call.blacs.value(number)), [[a, of_a], [b, of_b]])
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

of_every_type! {
    ["ps" "PS"] f32: "sygst" "SYGST";
    ["pd" "PD"] f64: "sygst" "SYGST";
    ["pc" "PC"] Complex<f32>: "hegst" "HEGST";
    ["pz" "PZ"] Complex<f64>: "hegst" "HEGST";
}

symmetric!(["pc" "PC"] Complex<f32>, Hermitian, real, "hemm" "HEMM" "herk" "HERK" "her2k" "HER2K");
symmetric!(["pz" "PZ"] Complex<f64>, Hermitian, real, "hemm" "HEMM" "herk" "HERK" "her2k" "HER2K");

eigensolvers! {
    ["pssy" "PSSY"] f32: (work, lwork, iwork, liwork);
    ["pdsy" "PDSY"] f64: (work, lwork, iwork, liwork);
    ["pche" "PCHE"] Complex<f32>: (work, lwork, rwork, lrwork, iwork, liwork);
    ["pzhe" "PZHE"] Complex<f64>: (work, lwork, rwork, lrwork, iwork, liwork);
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
