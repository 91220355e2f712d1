//! Long puts and gets from heap to heap. UCX's copy between processes stands in for a network adapter.

use std::process::Stdio;

use allfold_coll::{Communicator, UniqueId};
use allfold_gpu::{Gpu, Stream};
use allfold_gpu_shmem::DeviceHeap;
use allfold_testkit::gpu::{Hardware, lasting_mappings, with_ucx_for_cuda};
use allfold_testkit::jobs;

const KERNELS: &str = r#"
#include <rocshmem/rocshmem.hpp>
using namespace rocshmem;

constexpr int ROOM = 300000;

__device__ int wrong_in(const int* at, int count, int first) {
    int wrong = 0;
    for (int i = threadIdx.x; i < count + 16; i += blockDim.x) wrong += at[i] != (i < count ? first + i : 0);
    return wrong;
}

// Both PEs put and get at once. A short put to the same place comes before each long one.
extern "C" __global__ void exchanges(int* memory) {
    const int me = rocshmem_my_pe(), other = 1 - me;
    uint64_t* const signal = (uint64_t*)memory;
    int *const source = memory + ROOM, wrong = 0;
    for (int i = threadIdx.x; i < ROOM; i += blockDim.x) source[i] = 1000 * me + i;
    rocshmem_barrier_all_wg();
    for (int turn = 0; turn < 4; turn++) {
        const int count = turn % 2 ? 2 << 16 : 200001, first = 1000 * other + turn;
        int *const put = memory + (2 + 2 * turn) * ROOM + turn, *const got = put + ROOM;
        if (threadIdx.x == 0) rocshmem_int_p(put + 1, -1, other), rocshmem_fence();
        if (turn < 2) {
            rocshmem_int_put_signal_wg(put, source + turn, count, signal, 1, ROCSHMEM_SIGNAL_ADD, other);
            rocshmem_int_get_wg(got, source + turn, count, other);
        } else {
            rocshmem_int_get_nbi_wg(got, source + turn, count, other);
            rocshmem_int_put_signal_nbi_wg(put, source + turn, count, signal, 1, ROCSHMEM_SIGNAL_ADD, other);
            rocshmem_quiet();
        }
        wrong += wrong_in(got, count, first);
        rocshmem_uint64_wait_until(signal, ROCSHMEM_CMP_GE, turn + 1);
        wrong += wrong_in(put, count, first);
    }
    rocshmem_int_atomic_add(memory + 2, wrong, me);
    if (threadIdx.x == 0) memory[3] = detail::device::state().has_rdma;
    rocshmem_barrier_all_wg();
}
"#;

fn as_pe(rank: usize, id: &UniqueId) {
    let (world, gpu) = (Communicator::join(id, rank, 2).unwrap(), Gpu::open(0).unwrap());
    let (heap, stream) = (DeviceHeap::new(&world, &gpu, 16 << 20).unwrap(), Stream::new(&gpu).unwrap());
    let memory = heap.allocate::<i32>(11 * 300_000).unwrap();
    let [kernel] = heap.compile(KERNELS, ["exchanges"]).unwrap();
    heap.barrier().unwrap();
    let mut found = [0i32; 4];
    // SAFETY: the kernel takes one pointer, and stays within the allocation, as the copy does.
    unsafe {
        kernel.launch(1, 64, &memory.as_ptr(), &stream).unwrap();
        heap.synchronize(&stream).unwrap();
        stream.raw().copy_and_wait(found.as_mut_ptr() as u64, memory.as_ptr() as u64, 16).unwrap();
    }
    let [signals, _, wrong, has_rdma] = found;
    assert_eq!((signals, wrong, has_rdma), (4, 0, 1));
    world.barrier().unwrap();
}

fn long_puts_and_gets_keep_their_order(hardware: Hardware) {
    if let Some((rank, id)) = jobs::role().unwrap_or_default().split_once(' ') {
        let id = UniqueId::from_bytes(&hex::decode(id).unwrap().try_into().unwrap()).unwrap();
        return as_pe(rank.parse().unwrap(), &id);
    }
    let folder = tempfile::tempdir().unwrap();
    let Some(variables) = hardware.variables().and_then(with_ucx_for_cuda) else { return };
    let Some(preload) = lasting_mappings(folder.path()) else { return };
    let id = hex::encode(UniqueId::new().unwrap().to_bytes());
    let ranks = [0, 1].map(|rank| {
        let mut copy = jobs::copy(&format!("{rank} {id}"));
        copy.envs(variables.clone()).env("LD_PRELOAD", &preload).envs([
            ("ALLFOLD_TRANSPORT", "ucx"),
            ("UCX_TLS", "tcp,cuda_copy,cuda_ipc"),
            ("ALLFOLD_TEST_IPC_AS_ADAPTER", "1"),
            // The stand-in's copies must not queue behind our kernels.
            ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
            ("ALLFOLD_TIMEOUT", "60"),
        ]);
        copy.stdout(Stdio::null()).spawn().unwrap()
    });
    assert_eq!(ranks.map(|mut rank| rank.wait().unwrap().code()), [Some(0); 2]);
}

#[test]
fn simulated() {
    long_puts_and_gets_keep_their_order(Hardware::Simulated);
}

#[test]
fn real() {
    long_puts_and_gets_keep_their_order(Hardware::Real);
}
