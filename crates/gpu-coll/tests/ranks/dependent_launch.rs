//! Calls whose kernels start before the program's previous kernel has ended. The simulator never overlaps the two.
//! It checks instead that each such kernel waits.

use allfold_core::{DataType, ReduceOp};
use allfold_gpu::{Module, Source};
use allfold_gpu_coll::{Call, Kind, Signature};

use crate::collectives::enqueue;
use crate::rank::Rank;

const KERNEL: &str = r#"
struct Fill {
    float* to;
    u32 count;
    float value;
};

extern "C" __global__ void fill_late(Fill fill) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    for (u32 i = 0; i < 2000; i++) __nanosleep(1000);
#endif
    for (u32 i = threadIdx.x; i < fill.count; i += blockDim.x) fill.to[i] = fill.value;
}
"#;

#[repr(C)]
struct Fill {
    to: u64,
    count: u32,
    value: f32,
}

/// The program's kernel lets its successor start, and writes the input about 2 ms later.
pub(crate) fn after_a_kernel_that_triggers_early(on: &Rank<'_>) {
    let module = Module::new(on.gpu.context(), &Source(vec![("fill_late", KERNEL.into())])).unwrap();
    let (kernel, [send, recv]) = (module.kernel(c"fill_late").unwrap(), on.addresses());
    on.comm.barrier().unwrap();
    for count in [100, 200_000, 101, 200_001] {
        let fill = Fill { to: send, count: count as u32, value: count as f32 };
        // SAFETY: `Fill` is the kernel's parameter, and its range lies within the rank's buffer.
        unsafe { kernel.launch(on.streams[0].raw(), 1, 64, &fill) }.unwrap();
        let signature =
            Signature { kind: Kind::AllReduce, count, data_type: DataType::F32, op: ReduceOp::Sum, root: 0 };
        enqueue(on, &Call { signature, send, recv, factor: None }, 0);
        let sum = (count * on.comm.size()) as f32;
        assert!(
            on.read(recv, 4 * count) == sum.to_ne_bytes().repeat(count),
            "a sum of {count} elements is wrong"
        );
    }
    on.comm.barrier().unwrap();
}
