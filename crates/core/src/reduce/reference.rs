//! The reference reduction: one element at a time, straight from the definition.
//!
//! It shares no arithmetic with the fast loops. Tests, `allfold check` and `allfold bench` compare with it.

use bytemuck::{bytes_of, pod_read_unaligned};
use half::{bf16, f16};
use num_complex::Complex;

use crate::{DataType, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, ReduceOp};

/// Reduces the ranks' `inputs`, which have equal lengths, in the fixed order.
///
/// # Panics
/// If `op` is not defined for `data_type`.
pub fn reduce(data_type: DataType, op: ReduceOp, inputs: &[&[u8]]) -> Vec<u8> {
    if let [only] = inputs {
        return only.to_vec();
    }
    let ranks = inputs.len();
    let average = op == ReduceOp::Average;
    macro_rules! integer {
        ($type:ty) => {{
            let combine = |a: $type, b: $type| match op {
                ReduceOp::Sum | ReduceOp::Average => a.wrapping_add(b),
                ReduceOp::Product => a.wrapping_mul(b),
                ReduceOp::Min => a.min(b),
                ReduceOp::Max => a.max(b),
                ReduceOp::And => a & b,
                ReduceOp::Or => a | b,
                ReduceOp::Xor => a ^ b,
            };
            each(
                inputs,
                |x| x,
                combine,
                |sum| if average { (sum as i128 / ranks as i128) as $type } else { sum },
            )
        }};
    }
    macro_rules! float {
        ($type:ty, $widen:expr, $round:expr) => {{
            let combine = |a: $type, b: $type| match op {
                ReduceOp::Sum | ReduceOp::Average => a + b,
                ReduceOp::Product => a * b,
                ReduceOp::Min | ReduceOp::Max if a.is_nan() || b.is_nan() => <$type>::NAN,
                ReduceOp::Min => std::cmp::min_by(a, b, <$type>::total_cmp),
                ReduceOp::Max => std::cmp::max_by(a, b, <$type>::total_cmp),
                _ => panic!("{op} is not defined for {data_type}"),
            };
            each(inputs, $widen, combine, |sum| $round(if average { sum / ranks as $type } else { sum }))
        }};
    }
    macro_rules! complex {
        ($type:ty) => {{
            let combine = |a: Complex<$type>, b: Complex<$type>| match op {
                ReduceOp::Sum | ReduceOp::Average => Complex::new(a.re + b.re, a.im + b.im),
                ReduceOp::Product => Complex::new(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re),
                _ => panic!("{op} is not defined for {data_type}"),
            };
            each(inputs, |x| x, combine, |sum| if average { sum.unscale(ranks as $type) } else { sum })
        }};
    }
    match data_type {
        DataType::I8 => integer!(i8),
        DataType::U8 => integer!(u8),
        DataType::I16 => integer!(i16),
        DataType::U16 => integer!(u16),
        DataType::I32 => integer!(i32),
        DataType::U32 => integer!(u32),
        DataType::I64 => integer!(i64),
        DataType::U64 => integer!(u64),
        DataType::F8E4M3 => float!(f32, F8E4M3::to_f32, F8E4M3::from_f32),
        DataType::F8E5M2 => float!(f32, F8E5M2::to_f32, F8E5M2::from_f32),
        DataType::F8E4M3Fnuz => float!(f32, F8E4M3Fnuz::to_f32, F8E4M3Fnuz::from_f32),
        DataType::F8E5M2Fnuz => float!(f32, F8E5M2Fnuz::to_f32, F8E5M2Fnuz::from_f32),
        DataType::F16 => float!(f32, f16::to_f32_const, f16::from_f32_const),
        DataType::BF16 => float!(f32, bf16::to_f32, bf16::from_f32),
        DataType::F32 => float!(f32, |x| x, std::convert::identity),
        DataType::F64 => float!(f64, |x| x, std::convert::identity),
        DataType::C32 => complex!(f32),
        DataType::C64 => complex!(f64),
    }
}

fn each<T: bytemuck::Pod, A: Copy>(
    inputs: &[&[u8]],
    widen: impl Fn(T) -> A,
    combine: impl Fn(A, A) -> A,
    finish: impl Fn(A) -> T,
) -> Vec<u8> {
    let mut results = Vec::with_capacity(inputs[0].len());
    let mut level = Vec::new();
    for at in (0..inputs[0].len()).step_by(size_of::<T>()) {
        level.clear();
        level.extend(inputs.iter().map(|input| widen(pod_read_unaligned(&input[at..at + size_of::<T>()]))));
        // Pairing neighbours, level by level, builds the same tree as splitting from the top.
        let mut span = 1;
        while span < level.len() {
            for left in (0..level.len() - span).step_by(2 * span) {
                level[left] = combine(level[left], level[left + span]);
            }
            span *= 2;
        }
        results.extend_from_slice(bytes_of(&finish(level[0])));
    }
    results
}

/// How many elements of `a` and `b` differ in their bits. Any two NaNs count as equal.
pub fn differences(data_type: DataType, a: &[u8], b: &[u8]) -> usize {
    if a == b {
        return 0;
    }
    let part = match data_type {
        DataType::C32 => DataType::F32,
        DataType::C64 => DataType::F64,
        real => real,
    };
    let is_nan = |bytes: &[u8]| match part {
        DataType::F8E4M3 => F8E4M3::from_bits(bytes[0]).to_f32().is_nan(),
        DataType::F8E5M2 => F8E5M2::from_bits(bytes[0]).to_f32().is_nan(),
        DataType::F8E4M3Fnuz => F8E4M3Fnuz::from_bits(bytes[0]).to_f32().is_nan(),
        DataType::F8E5M2Fnuz => F8E5M2Fnuz::from_bits(bytes[0]).to_f32().is_nan(),
        DataType::F16 => pod_read_unaligned::<f16>(bytes).is_nan(),
        DataType::BF16 => pod_read_unaligned::<bf16>(bytes).is_nan(),
        DataType::F32 => pod_read_unaligned::<f32>(bytes).is_nan(),
        DataType::F64 => pod_read_unaligned::<f64>(bytes).is_nan(),
        _ => false,
    };
    let differ = |(a, b): &(&[u8], &[u8])| {
        a.chunks(part.size()).zip(b.chunks(part.size())).any(|(a, b)| a != b && !(is_nan(a) && is_nan(b)))
    };
    let size = data_type.size();
    a.chunks(size).zip(b.chunks(size)).filter(differ).count() + a.len().abs_diff(b.len()).div_ceil(size)
}

/// Fills `bytes` with elements that `seed` determines. Floats lie in (-2, 2) and use their whole
/// mantissa, so that a sum taken in another order has other bits.
pub fn fill(data_type: DataType, seed: u64, bytes: &mut [u8]) {
    let mut state = seed.wrapping_mul(0xd129_0a3d_5c4b_3e6f);
    let mut next = move || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed ^ (mixed >> 27)
    };
    fn write<T: bytemuck::Pod>(bytes: &mut [u8], mut value: impl FnMut() -> T) {
        bytes
            .chunks_exact_mut(size_of::<T>())
            .for_each(|element| element.copy_from_slice(bytes_of(&value())));
    }
    let real = |bits: u64| bits as i64 as f64 / (1u64 << 62) as f64;
    match data_type {
        DataType::F8E4M3 => write(bytes, || F8E4M3::from_f32(real(next()) as f32)),
        DataType::F8E5M2 => write(bytes, || F8E5M2::from_f32(real(next()) as f32)),
        DataType::F8E4M3Fnuz => write(bytes, || F8E4M3Fnuz::from_f32(real(next()) as f32)),
        DataType::F8E5M2Fnuz => write(bytes, || F8E5M2Fnuz::from_f32(real(next()) as f32)),
        DataType::F16 => write(bytes, || f16::from_f32(real(next()) as f32)),
        DataType::BF16 => write(bytes, || bf16::from_f32(real(next()) as f32)),
        DataType::F32 | DataType::C32 => write(bytes, || real(next()) as f32),
        DataType::F64 | DataType::C64 => write(bytes, || real(next())),
        _ => bytes.chunks_mut(8).for_each(|part| part.copy_from_slice(&next().to_le_bytes()[..part.len()])),
    }
}
