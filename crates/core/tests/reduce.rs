//! The fast reduction loops against their plain twin, and the twin against the definition.

use allfold_core::reduce::{Operand, Reducer, reference};
use allfold_core::{DataType, ReduceOp, bf16};
use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use proptest::prelude::*;

fn fast(data_type: DataType, op: ReduceOp, inputs: &[&[u8]]) -> Vec<u8> {
    let reducer = Reducer::new(data_type, op, inputs.len()).unwrap();
    let operands: Vec<_> =
        inputs.iter().map(|input| Operand { data: input.as_ptr(), partial: false }).collect();
    let mut out = vec![0; inputs[0].len() + 1];
    // SAFETY: the inputs and the misaligned output are equally long.
    unsafe { reducer.combine(&operands, out[1..].as_mut_ptr(), true, inputs[0].len() / data_type.size()) };
    out.split_off(1)
}

/// Reduces one value a rank both ways, and returns the result that they agree on.
fn both<T: allfold_core::Element + Pod>(op: ReduceOp, values: &[T]) -> T {
    let inputs: Vec<&[u8]> = cast_slice::<T, u8>(values).chunks(size_of::<T>()).collect();
    let result = fast(T::TYPE, op, &inputs);
    assert_eq!(reference::differences(T::TYPE, &result, &reference::reduce(T::TYPE, op, &inputs)), 0);
    pod_collect_to_vec(&result)[0]
}

#[test]
fn six_ranks_are_added_as_the_fixed_tree() {
    let v = [1e8f32, 1.0, -1e8, 1.0, 0.25, 3.0];
    assert_eq!(both(ReduceOp::Sum, &v), ((v[0] + v[1]) + (v[2] + v[3])) + (v[4] + v[5]));
    assert_ne!(both(ReduceOp::Sum, &v), v.iter().sum::<f32>());
}

#[test]
fn narrow_floats_round_once() {
    let values = [256.0, 1.0, 1.0, 0.0].map(bf16::from_f32);
    assert_eq!(both(ReduceOp::Sum, &values).to_f32(), 258.0);
}

#[test]
fn extremes_propagate_nan_and_order_zeros() {
    for pair in [[0.0f64, -0.0], [-0.0, 0.0]] {
        assert!(both(ReduceOp::Min, &pair).is_sign_negative());
        assert!(both(ReduceOp::Max, &pair).is_sign_positive());
    }
    for pair in [[f32::NAN, 1.0], [1.0, f32::NAN]] {
        assert!(both(ReduceOp::Min, &pair).is_nan() && both(ReduceOp::Max, &pair).is_nan());
    }
}

#[test]
fn integer_averages_wrap_then_truncate() {
    assert_eq!(both(ReduceOp::Average, &[100i8, 100, 1]), -18);
    assert_eq!(both(ReduceOp::Average, &[1u8; 300]), 0);
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[test]
fn subnormals_survive_a_thread_that_flushes_them() {
    // SAFETY: changes only this thread's float mode, and no float code of the test runs under it.
    let flush = |on: bool| unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("ldmxcsr [{}]", in(reg) &if on { 0x9fc0u32 } else { 0x1f80 });
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("msr fpcr, {}", in(reg) u64::from(on) << 24);
    };
    flush(true);
    let sum = fast(DataType::F32, ReduceOp::Sum, &[&1u32.to_ne_bytes(), &2u32.to_ne_bytes()]);
    flush(false);
    assert_eq!(sum, 3u32.to_ne_bytes());
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn every_loop_matches_its_twin(ranks in prop_oneof![2usize..36, Just(4), Just(8), Just(16)], count in 0usize..700, seed: u64, any_bits: bool) {
        for (&data_type, &op) in DataType::ALL.iter().flat_map(|t| ReduceOp::ALL.iter().map(move |op| (t, op))) {
            prop_assert_eq!(op.check(data_type).is_ok(), Reducer::new(data_type, op, ranks).is_some());
            if op.check(data_type).is_err() {
                continue;
            }
            let mut all = vec![0; ranks * count * data_type.size() + 1];
            reference::fill(if any_bits { DataType::U8 } else { data_type }, seed, &mut all[1..]);
            let inputs: Vec<&[u8]> = (0..ranks).map(|r| &all[1 + r * count * data_type.size()..][..count * data_type.size()]).collect();
            let wrong = reference::differences(data_type, &fast(data_type, op, &inputs), &reference::reduce(data_type, op, &inputs));
            prop_assert_eq!(wrong, 0, "{} {}", data_type, op);
        }
    }
}
