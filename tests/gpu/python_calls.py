"""Usage: allfold run -n 2 python3 python_calls.py CASE...

The Python package on CuPy's arrays and Triton's kernels. All ranks share GPU 0. The modules `*_cases` are those
of python/tests.
"""

import sys
import traceback
from typing import Any

import allfold
import cupy
import numpy
from collective_cases import check_collectives, check_disagreement_on_gpu
from linalg_cases import check_linalg
from symmetric_cases import check_one_sided

KERNELS = r"""
extern "C" __global__ void fill(float* data, float value) { data[threadIdx.x] = value; }

extern "C" __global__ void fill_late(float* data, float value) {
    for (long long start = clock64(); clock64() - start < 100000000;) {}
    data[threadIdx.x] = value;
}
"""


def download(array: Any) -> Any:
    return cupy.asarray(array).get()


def collectives(comm: allfold.Communicator) -> None:
    check_collectives(comm, comm, lambda nothing: None, cupy.asarray, download, 300_000)
    with cupy.cuda.Stream(non_blocking=True):
        check_collectives(comm, comm.non_blocking(), lambda request: request.wait(), cupy.asarray, download, 3)
    comm.synchronize()


def stream_order(comm: allfold.Communicator) -> None:
    """The call follows a slow kernel on the current stream, and the next kernel follows the call."""
    for given in [None, cupy.cuda.Stream(non_blocking=True)]:
        with cupy.cuda.Stream(non_blocking=True) as current:
            data = cupy.zeros(32, "float32")
            cupy.RawKernel(KERNELS, "fill_late")((1,), (32,), (data, numpy.float32(comm.rank + 1)))
            comm.all_reduce(data, stream=given)
            if given is not None:
                current.wait_event(given.record())
            assert (2 * data).tolist() == [comm.size * (comm.size + 1)] * 32


def one_sided(comm: allfold.Communicator) -> None:
    check_one_sided(comm, allfold.DeviceHeap(comm, 0, 1 << 20), cupy.asarray, download)


def cupy_kernel(comm: allfold.Communicator) -> None:
    heap = allfold.DeviceHeap(comm, 0, 1 << 20)
    inbox = heap.allocate(32, cupy.float32)
    theirs = inbox.peer((comm.rank + 1) % comm.size)
    assert theirs is not None
    cupy.RawKernel(KERNELS, "fill")((1,), (32,), (numpy.uint64(theirs.address), numpy.float32(comm.rank)))
    heap.barrier()
    assert cupy.from_dlpack(inbox).tolist() == [(comm.rank - 1) % comm.size] * 32
    assert cupy.asarray(theirs).tolist() == [comm.rank] * 32
    heap.barrier()


def triton_kernel(comm: allfold.Communicator) -> None:
    import torch
    from triton_fill import fill

    heap = allfold.DeviceHeap(comm, 0, 1 << 20)
    inbox = heap.allocate(32, torch.bfloat16)
    fill[(1,)](torch.from_dlpack(inbox.peer((comm.rank + 1) % comm.size)), comm.rank + 2.0)
    heap.barrier()
    assert torch.from_dlpack(inbox).tolist() == [(comm.rank - 1) % comm.size + 2] * 32
    heap.barrier()


def linalg(comm: allfold.Communicator) -> None:
    check_linalg(comm, cupy.asarray, download, "float64")


def disagreement(comm: allfold.Communicator) -> None:
    part = comm.split(0)
    assert part is not None
    part.use_gpu(0)
    comm.barrier()
    check_disagreement_on_gpu(part, cupy.asarray, download)


def main() -> None:
    failed = False
    for name in sys.argv[1:]:
        # Each case has a communicator of its own, so that one failure leaves the others to run.
        try:
            with allfold.Communicator.world() as comm:
                globals()[name](comm)
                print(f"rank {comm.rank}: {name} passed", flush=True)
        except Exception:  # noqa: BLE001
            failed = True
            print(f"{name} FAILED\n{traceback.format_exc()}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
