//! A Rust program is handed its failures as errors, so there the kernels' waits end. Ranks are threads.

use allfold_coll::{Communicator, with_threads};
use allfold_gpu::{Gpu, Stream};
use allfold_gpu_shmem::DeviceHeap;
use allfold_testkit::gpu::Hardware;
use allfold_testkit::{jobs, stdout_of};

const KERNELS: &str = r#"
#include <rocshmem/rocshmem.hpp>
using namespace rocshmem;

extern "C" __global__ void waits(int* word) {
    size_t found;
    rocshmem_int_wait_until(word, ROCSHMEM_CMP_EQ, 1);
    rocshmem_int_wait_until_some(word, 1, &found, nullptr, ROCSHMEM_CMP_EQ, 1);
    while (!rocshmem_int_test(word, ROCSHMEM_CMP_EQ, 1)) {}
    rocshmem_barrier_all_wg();
}

extern "C" __global__ void strays(int* word) { rocshmem_int_p(word, 1, 7); }

extern "C" __global__ void counts(int* words) {
    rocshmem_putmem_nbi(words + 1, words + 1, 4 << 20, 1);
    rocshmem_fence();
    rocshmem_int_atomic_inc(words, 1);
}

extern "C" __global__ void awaits_count(int* words) { rocshmem_int_wait_until(words, ROCSHMEM_CMP_EQ, 1); }

extern "C" __global__ void floods(int* word) {
    for (int round = 0; round < 2000; round++) rocshmem_int_atomic_inc(word, 1);
}

extern "C" __global__ void awaits_flood(int* word) {
    rocshmem_int_wait_until(word, ROCSHMEM_CMP_GT, 0);
    rocshmem_int_atomic_inc(word, 0);
}

// A put of more than a slot holds, as a bug in the headers might ask for.
extern "C" __global__ void overflows(int* word) {
    using namespace detail;
    auto post = [&](u32, Slot& slot) { slot.request = device::request(PUT, 1, word, 2 * SLOT_BYTES, NO_RESULT); };
    if (rocshmem_my_pe() == 0) device::submit<device::Thread>(1, 1, false, post, post);
    rocshmem_int_wait_until(word, ROCSHMEM_CMP_EQ, 1);
}

extern "C" __global__ void fetches(int* words) { rocshmem_int_get_nbi(words + 1, words, 1, 1); }
extern "C" __global__ void completes(int* words) { rocshmem_quiet(); }
"#;

fn on_two_ranks(body: impl Fn(usize, &Communicator, &Gpu) + Sync) {
    with_threads(2, |world| body(world.rank(), &world, &Gpu::open(0).unwrap())).unwrap();
}

/// Rank 0's kernel waits for ever, and rank 1's names a PE that does not exist.
fn a_fault_ends_every_wait_and_is_returned(hardware: Hardware) {
    if jobs::role().is_none() {
        let Some(variables) = hardware.variables() else { return };
        let mut copy = jobs::copy("two ranks");
        // Streams that share one of the driver's queues wait for each other.
        copy.envs(variables).env("CUDA_DEVICE_MAX_CONNECTIONS", "32");
        return assert!(stdout_of(&mut copy).contains("1 passed"));
    }
    on_two_ranks(|rank, world, gpu| {
        let (heap, stream) = (DeviceHeap::new(world, gpu, 4096).unwrap(), Stream::new(gpu).unwrap());
        let word = heap.allocate::<i32>(1).unwrap();
        let kernels = heap.compile(KERNELS, ["waits", "strays"]).unwrap();
        // Rank 0's kernel is under way before rank 1 can fail the job.
        let launch = || {
            // SAFETY: each kernel takes one pointer, and we wait for it below.
            unsafe { kernels[rank].launch(1, 32, &word.as_ptr(), &stream) }.unwrap();
        };
        heap.barrier().unwrap();
        if rank == 0 {
            launch();
            world.send(&[0u8], 1).unwrap();
        } else {
            world.recv(&mut [0u8], 0).unwrap();
            launch();
        }
        let cause = heap.synchronize(&stream).unwrap_err().to_string();
        assert!(cause.contains("rank 1 names PE 7, but there are 2"), "{cause}");
    });
}

/// Runs this test again, in a process whose ranks are each a node with a simulated GPU. Returns true in that process.
fn is_on_two_nodes() -> bool {
    if jobs::role().is_none()
        && let Some(variables) = Hardware::Simulated.variables()
    {
        let mut copy = jobs::copy("two nodes");
        copy.envs(variables).envs([("ALLFOLD_TRANSPORT", "ucx"), ("ALLFOLD_NETWORK", "tcp")]);
        assert!(stdout_of(&mut copy).contains("1 passed"));
    }
    jobs::role().is_some()
}

/// The simulator unmaps freed memory, so a kernel that touches any ends the process.
#[test]
fn requests_that_arrive_while_a_heap_is_dropped_touch_no_freed_memory() {
    if !is_on_two_nodes() {
        return;
    }
    for _ in 0..10 {
        on_two_ranks(|rank, world, gpu| {
            let (heap, stream) = (DeviceHeap::new(world, gpu, 4096).unwrap(), Stream::new(gpu).unwrap());
            let word = heap.allocate::<i32>(1).unwrap();
            let kernels = heap.compile(KERNELS, ["floods", "awaits_flood"]).unwrap();
            heap.barrier().unwrap();
            // SAFETY: each kernel takes one pointer, and we wait for it below.
            unsafe { kernels[rank].launch(1, 1, &word.as_ptr(), &stream) }.unwrap();
            // Rank 0 may learn that rank 1 has left.
            assert!(heap.synchronize(&stream).is_ok() || rank == 0);
        });
    }
}

#[test]
fn the_last_requests_of_a_rank_that_drops_its_heap_arrive() {
    if !is_on_two_nodes() {
        return;
    }
    on_two_ranks(|rank, world, gpu| {
        for _ in 0..5 {
            let (heap, stream) = (DeviceHeap::new(world, gpu, 5 << 20).unwrap(), Stream::new(gpu).unwrap());
            let words = heap.allocate::<i32>(1 + (1 << 20)).unwrap();
            let kernels = heap.compile(KERNELS, ["counts", "awaits_count"]).unwrap();
            heap.barrier().unwrap();
            // SAFETY: each kernel takes one pointer, and we wait for it below.
            unsafe { kernels[rank].launch(1, 1, &words.as_ptr(), &stream) }.unwrap();
            heap.synchronize(&stream).unwrap();
        }
    });
}

#[test]
fn a_panic_in_a_proxy_fails_every_rank() {
    if !is_on_two_nodes() {
        return;
    }
    on_two_ranks(|_, world, gpu| {
        let (heap, stream) = (DeviceHeap::new(world, gpu, 4096).unwrap(), Stream::new(gpu).unwrap());
        let word = heap.allocate::<i32>(1).unwrap();
        let [kernel] = heap.compile(KERNELS, ["overflows"]).unwrap();
        // SAFETY: the kernel takes one pointer, and we wait for it below.
        let launched = heap.barrier().and_then(|()| unsafe { kernel.launch(1, 1, &word.as_ptr(), &stream) });
        let cause = heap.synchronize(&stream).and(launched).unwrap_err().to_string();
        assert!(cause.contains("proxy") && cause.contains("panicked"), "{cause}");
    });
}

/// Rank 1 has dropped its heap, so the get's result never comes.
#[test]
fn a_non_blocking_get_leaves_the_wait_to_quiet() {
    if !is_on_two_nodes() {
        return;
    }
    let has_dropped = std::sync::Barrier::new(2);
    on_two_ranks(|rank, world, gpu| {
        let (heap, stream) = (DeviceHeap::new(world, gpu, 4096).unwrap(), Stream::new(gpu).unwrap());
        let words = heap.allocate::<i32>(2).unwrap();
        let kernels = heap.compile(KERNELS, ["fetches", "completes"]).unwrap();
        heap.barrier().unwrap();
        if rank == 1 {
            drop((kernels, words));
            drop(heap);
            has_dropped.wait();
            return drop(world.barrier());
        }
        has_dropped.wait();
        let outcomes = kernels.each_ref().map(|kernel| {
            // SAFETY: each kernel takes one pointer, and we wait for it.
            unsafe { kernel.launch(1, 1, &words.as_ptr(), &stream) }.and(heap.synchronize(&stream))
        });
        assert!(
            matches!(&outcomes, [Ok(()), Err(cause)] if cause.to_string().contains("left")),
            "{outcomes:?}"
        );
    });
}

#[test]
fn simulated() {
    a_fault_ends_every_wait_and_is_returned(Hardware::Simulated);
}

#[test]
fn simulated_hip() {
    a_fault_ends_every_wait_and_is_returned(Hardware::SimulatedHip);
}

#[test]
fn real() {
    a_fault_ends_every_wait_and_is_returned(Hardware::Real);
}
