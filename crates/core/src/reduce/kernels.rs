//! The loops, compiled for each vector width and chosen at run time.
//!
//! Every loop takes pointers of any alignment to `count` elements. Its output may be exactly one
//! of its inputs.

use std::marker::PhantomData;
use std::ops::{BitAnd, BitOr, BitXor};

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use num_complex::Complex;

use super::Operand;
use super::arithmetic::{Narrow, Number, Ordered};
use crate::{DataType, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, ReduceOp};

type Combine = unsafe fn(*const u8, *const u8, *mut u8, usize);
type CombineTree = unsafe fn(&[Operand], *mut u8, usize);
type Convert = unsafe fn(*const u8, *mut u8, usize);
type Divide = unsafe fn(*mut u8, usize, usize);

#[derive(Clone, Copy, Debug)]
pub(super) struct Kernels {
    /// `out = a op b`, on accumulators.
    pub combine: Combine,
    /// The whole tree over 4, 8 or 16 operands, on accumulators. Reading them all in one loop overlaps their cache
    /// misses.
    pub combine_tree: CombineTree,
    /// `sums /= ranks`, on accumulators.
    pub divide: Divide,
    /// Elements to accumulators, where the two differ.
    pub widen: Option<Convert>,
    /// Accumulators to elements, where the two differ.
    pub narrow: Option<Convert>,
}

/// Wraps an `#[inline(always)]` loop in one function for each instruction set, and selects the widest that
/// the CPU has.
macro_rules! widest {
    ($body:ident [$($generics:tt)*] [$($types:ty),*] ($($name:ident: $type:ty),*) -> $pointer:ty) => {{
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
            unsafe fn avx512<$($generics)*>($($name: $type),*) {
                // SAFETY: the wrapper passes its own arguments on, and has the same requirements as the loop.
                unsafe { $body::<$($types),*>($($name),*) }
            }
            #[target_feature(enable = "avx2")]
            unsafe fn avx2<$($generics)*>($($name: $type),*) {
                // SAFETY: the wrapper passes its own arguments on, and has the same requirements as the loop.
                unsafe { $body::<$($types),*>($($name),*) }
            }
            use std::arch::is_x86_feature_detected as has;
            if has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
                return avx512::<$($types),*> as $pointer;
            } else if has!("avx2") {
                return avx2::<$($types),*> as $pointer;
            }
        }
        $body::<$($types),*> as $pointer
    }};
}

trait Operator<T> {
    fn apply(a: T, b: T) -> T;
}

macro_rules! operators {
    ($($name:ident: $bound:path => $method:ident),*) => {$(
        struct $name;
        impl<T: $bound> Operator<T> for $name {
            #[inline(always)]
            fn apply(a: T, b: T) -> T {
                a.$method(b)
            }
        }
    )*};
}
operators! {
    Sum: Number => sum, Product: Number => product, Min: Ordered => least, Max: Ordered => greatest,
    And: BitAnd<Output = T> => bitand, Or: BitOr<Output = T> => bitor, Xor: BitXor<Output = T> => bitxor
}

/// Elements that a loop reads before it writes any. The compiler therefore needs no check for
/// overlap, which would send in-place calls down a scalar path.
const LANES: usize = 32;

#[inline(always)]
unsafe fn zip<A: Pod, B: Pod>(a: *const A, b: *const A, out: *mut B, count: usize, f: impl Fn(A, A) -> B) {
    let whole = count - count % LANES;
    // SAFETY: every index is below `count`, and no access assumes alignment.
    unsafe {
        for at in (0..whole).step_by(LANES) {
            // Without this the compiler vectorises across iterations, with gathers, 10 times slower.
            std::arch::asm!("", options(nomem, nostack, preserves_flags));
            let a = a.add(at).cast::<[A; LANES]>().read_unaligned();
            let b = b.add(at).cast::<[A; LANES]>().read_unaligned();
            let mut results = [B::zeroed(); LANES];
            for lane in 0..LANES {
                results[lane] = f(a[lane], b[lane]);
            }
            out.add(at).cast::<[B; LANES]>().write_unaligned(results);
        }
        for at in whole..count {
            out.add(at).write_unaligned(f(a.add(at).read_unaligned(), b.add(at).read_unaligned()));
        }
    }
}

fn combine<T: Pod, O: Operator<T>>() -> Combine {
    #[inline(always)]
    unsafe fn body<T: Pod, O: Operator<T>>(a: *const u8, b: *const u8, out: *mut u8, count: usize) {
        // SAFETY: all three pointers are valid for `count` elements, and `out` overlaps an input only
        // exactly.
        unsafe { zip(a.cast(), b.cast(), out.cast(), count, O::apply) }
    }
    widest!(body [T: Pod, O: Operator<T>] [T, O] (a: *const u8, b: *const u8, out: *mut u8, count: usize) -> Combine)
}

/// `N` elements of each operand, from `first` on, combined in a binary tree.
struct Columns<'a, T, O, const N: usize> {
    operands: &'a [Operand],
    first: usize,
    types: PhantomData<(T, O)>,
}

impl<T: Pod, O: Operator<T>, const N: usize> Columns<'_, T, O, N> {
    #[inline(always)]
    fn join(mut left: [T; N], right: [T; N]) -> [T; N] {
        for lane in 0..N {
            left[lane] = O::apply(left[lane], right[lane]);
        }
        left
    }

    /// The subtree of the four operands from `start` on.
    #[inline(always)]
    unsafe fn quad(&self, start: usize) -> [T; N] {
        // SAFETY: the caller guarantees the operands and their elements, and no access assumes alignment.
        let load = |index: usize| unsafe {
            self.operands
                .get_unchecked(start + index)
                .data
                .cast::<T>()
                .add(self.first)
                .cast::<[T; N]>()
                .read_unaligned()
        };
        Self::join(Self::join(load(0), load(1)), Self::join(load(2), load(3)))
    }

    /// Does `N` elements at a time from `first` on, and returns where fewer are left.
    #[inline(always)]
    unsafe fn combine(operands: &[Operand], out: *mut T, mut first: usize, count: usize) -> usize {
        while count - first >= N {
            let columns = Columns::<T, O, N> { operands, first, types: PhantomData };
            // SAFETY: there are 4, 8 or 16 operands, and every index is below `count`.
            unsafe {
                // As in `zip`.
                std::arch::asm!("", options(nomem, nostack, preserves_flags));
                let mut results = columns.quad(0);
                if operands.len() >= 8 {
                    results = Self::join(results, columns.quad(4));
                }
                if operands.len() == 16 {
                    results = Self::join(results, Self::join(columns.quad(8), columns.quad(12)));
                }
                out.add(first).cast::<[T; N]>().write_unaligned(results);
            }
            first += N;
        }
        first
    }
}

fn combine_tree<T: Pod, O: Operator<T>>() -> CombineTree {
    #[inline(always)]
    unsafe fn body<T: Pod, O: Operator<T>>(operands: &[Operand], out: *mut u8, count: usize) {
        // SAFETY: all pointers are valid for `count` elements, and `out` overlaps an input only exactly.
        unsafe {
            let done = Columns::<T, O, 16>::combine(operands, out.cast(), 0, count);
            let done = Columns::<T, O, 4>::combine(operands, out.cast(), done, count);
            Columns::<T, O, 1>::combine(operands, out.cast(), done, count);
        }
    }
    widest!(body [T: Pod, O: Operator<T>] [T, O] (operands: &[Operand], out: *mut u8, count: usize) -> CombineTree)
}

fn divide<T: Number>() -> Divide {
    #[inline(always)]
    unsafe fn body<T: Number>(sums: *mut u8, ranks: usize, count: usize) {
        // SAFETY: `sums` is valid for `count` elements, and `zip` allows exact overlap.
        unsafe { zip(sums.cast(), sums.cast(), sums.cast(), count, |sum: T, _| sum.divided(ranks)) }
    }
    widest!(body [T: Number] [T] (sums: *mut u8, ranks: usize, count: usize) -> Divide)
}

fn widen<T: Narrow>() -> Convert {
    #[inline(always)]
    unsafe fn body<T: Narrow>(from: *const u8, to: *mut u8, count: usize) {
        // SAFETY: `from` and `to` are valid for `count` elements of their types.
        unsafe { zip(from.cast(), from.cast(), to.cast(), count, |value: T, _| value.widened()) }
    }
    widest!(body [T: Narrow] [T] (from: *const u8, to: *mut u8, count: usize) -> Convert)
}

fn narrow<T: Narrow>() -> Convert {
    #[inline(always)]
    unsafe fn body<T: Narrow>(from: *const u8, to: *mut u8, count: usize) {
        // SAFETY: `from` and `to` are valid for `count` elements of their types.
        unsafe { zip(from.cast(), from.cast(), to.cast(), count, |value, _| T::rounded(value)) }
    }
    widest!(body [T: Narrow] [T] (from: *const u8, to: *mut u8, count: usize) -> Convert)
}

/// Converts through aligned slices, on which `half` uses the CPU's conversion instructions.
unsafe fn through_slices<A: Pod, B: Pod>(from: *const u8, to: *mut u8, count: usize, f: fn(&[A], &mut [B])) {
    const PIECE: usize = 256;
    let (mut inputs, mut outputs) = ([A::zeroed(); PIECE], [B::zeroed(); PIECE]);
    for at in (0..count).step_by(PIECE) {
        let length = PIECE.min(count - at);
        // SAFETY: `at + length` is at most `count`, and `length` at most `PIECE`.
        unsafe {
            from.add(at * size_of::<A>())
                .copy_to_nonoverlapping(inputs.as_mut_ptr().cast(), length * size_of::<A>());
            f(&inputs[..length], &mut outputs[..length]);
            to.add(at * size_of::<B>())
                .copy_from_nonoverlapping(outputs.as_ptr().cast(), length * size_of::<B>());
        }
    }
}

unsafe fn widen_f16(from: *const u8, to: *mut u8, count: usize) {
    // SAFETY: `from` and `to` are valid for `count` elements of their types.
    unsafe {
        through_slices::<f16, f32>(from, to, count, |halves, floats| halves.convert_to_f32_slice(floats))
    }
}

unsafe fn narrow_f16(from: *const u8, to: *mut u8, count: usize) {
    // SAFETY: `from` and `to` are valid for `count` elements of their types.
    unsafe {
        through_slices::<f32, f16>(from, to, count, |floats, halves| halves.convert_from_f32_slice(floats))
    }
}

impl Kernels {
    pub(super) fn select(data_type: DataType, op: ReduceOp) -> Option<Self> {
        let rounded = |widen, narrow| {
            Some(Self { widen: Some(widen), narrow: Some(narrow), ..Self::ordered::<f32>(op)? })
        };
        match data_type {
            DataType::I8 => Self::integer::<i8>(op),
            DataType::U8 => Self::integer::<u8>(op),
            DataType::I16 => Self::integer::<i16>(op),
            DataType::U16 => Self::integer::<u16>(op),
            DataType::I32 => Self::integer::<i32>(op),
            DataType::U32 => Self::integer::<u32>(op),
            DataType::I64 => Self::integer::<i64>(op),
            DataType::U64 => Self::integer::<u64>(op),
            DataType::F8E4M3 => rounded(widen::<F8E4M3>(), narrow::<F8E4M3>()),
            DataType::F8E5M2 => rounded(widen::<F8E5M2>(), narrow::<F8E5M2>()),
            DataType::F8E4M3Fnuz => rounded(widen::<F8E4M3Fnuz>(), narrow::<F8E4M3Fnuz>()),
            DataType::F8E5M2Fnuz => rounded(widen::<F8E5M2Fnuz>(), narrow::<F8E5M2Fnuz>()),
            DataType::F16 => rounded(widen_f16, narrow_f16),
            DataType::BF16 => rounded(widen::<bf16>(), narrow::<bf16>()),
            DataType::F32 => Self::ordered::<f32>(op),
            DataType::F64 => Self::ordered::<f64>(op),
            DataType::C32 => Self::number::<Complex<f32>>(op),
            DataType::C64 => Self::number::<Complex<f64>>(op),
        }
    }

    fn of<T: Number, O: Operator<T>>() -> Option<Self> {
        Some(Self {
            combine: combine::<T, O>(),
            combine_tree: combine_tree::<T, O>(),
            divide: divide::<T>(),
            widen: None,
            narrow: None,
        })
    }

    fn number<T: Number>(op: ReduceOp) -> Option<Self> {
        match op {
            ReduceOp::Sum | ReduceOp::Average => Self::of::<T, Sum>(),
            ReduceOp::Product => Self::of::<T, Product>(),
            _ => None,
        }
    }

    fn ordered<T: Ordered>(op: ReduceOp) -> Option<Self> {
        match op {
            ReduceOp::Min => Self::of::<T, Min>(),
            ReduceOp::Max => Self::of::<T, Max>(),
            _ => Self::number::<T>(op),
        }
    }

    fn integer<T: Ordered + BitAnd<Output = T> + BitOr<Output = T> + BitXor<Output = T>>(
        op: ReduceOp,
    ) -> Option<Self> {
        match op {
            ReduceOp::And => Self::of::<T, And>(),
            ReduceOp::Or => Self::of::<T, Or>(),
            ReduceOp::Xor => Self::of::<T, Xor>(),
            _ => Self::ordered::<T>(op),
        }
    }
}
