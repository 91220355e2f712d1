"""The ranks of test_gpu.py. They run on the simulated GPU, whose kernels and copies can address any memory."""

import ctypes
import os
import sys

import allfold
import numpy as np
import pytest
from collective_cases import check_collectives, check_disagreement_on_gpu
from interrupter import interrupt_next_call
from linalg_cases import check_linalg
from symmetric_cases import check_one_sided


class GpuArray:
    """A NumPy array that says that it is on a GPU, and notes the stream that its consumer names."""

    # Like a real allocator, this does not give memory away while a stream may be using it.
    everything = []  # noqa: RUF012

    def __init__(self, array, gpu=0):
        self.array, self.gpu, self.stream = array, gpu, None
        self.everything.append(array)

    def __getitem__(self, index):
        return GpuArray(self.array[index])

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, stream, max_version):
        self.stream = stream
        return self.array.__dlpack__(max_version=max_version)


def upload(array):
    return GpuArray(array.copy())


def memory_of(view):
    interface = view.__cuda_array_interface__
    return np.asarray(type("OnHost", (), {"__array_interface__": interface})())


def new_stream():
    handle = ctypes.c_void_p()
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0 and driver.cuCtxSetCurrent(context) == 0
    assert driver.cuStreamCreateWithPriority(ctypes.byref(handle), 1, 0) == 0
    return handle.value


def collectives(comm):
    def download(array):
        comm.synchronize()
        return array.array

    check_collectives(comm, comm, lambda nothing: None, upload, download, 5000)
    check_collectives(comm, comm.non_blocking(), lambda request: request.wait(), upload, lambda data: data.array, 3)

    data, stream = upload(np.ones(4)), new_stream()
    comm.all_reduce(data)
    assert data.stream == 1, "in DLPack, that is CUDA's default stream"
    comm.all_reduce(data, stream=type("Stream", (), {"__cuda_stream__": lambda self: (0, stream)})())
    comm.synchronize(stream)
    assert data.stream == stream and data.array.tolist() == [4] * 4

    with pytest.raises(ValueError, match="send is on GPU 0, but recv is on the host"):
        comm.all_gather(data, np.ones(8))
    with pytest.raises(ValueError, match="uses GPU 0, not GPU 1"):
        comm.all_reduce(GpuArray(np.ones(1), gpu=1))
    with pytest.raises(ValueError, match="cannot be in place"):
        comm.all_to_all(data, data)
    with pytest.raises(TypeError, match="stream must be"):
        comm.all_reduce(data, stream="fast")
    check_linalg(comm, upload, lambda data: data.array, "float64")


def one_sided(comm):
    heap = allfold.DeviceHeap(comm, 0, 1 << 20)

    def download(array):
        heap.synchronize()
        return array.array if isinstance(array, GpuArray) else memory_of(array)

    check_one_sided(comm, heap, upload, download)
    shared = heap.allocate(2, "int32")
    assert shared.__dlpack_device__() == (2, 0)
    with pytest.raises(TypeError, match="on a GPU"):
        np.asarray(shared)
    with pytest.raises(ValueError, match="data is on the host"):
        shared.put(0, 0, np.ones(1, "int32"))
    theirs = shared.peer(1 - comm.rank)
    assert (theirs is None) == ("ALLFOLD_TRANSPORT" in os.environ)
    if theirs is not None:
        memory_of(theirs)[:] = comm.rank + 1
        heap.barrier()
        assert download(shared).tolist() == [2 - comm.rank] * 2
    heap.barrier()


def disagreement(world):
    comm = world.split(0)
    comm.use_gpu(0)
    world.barrier()

    def download(data):
        # This waits for the stream, and raises again.
        with pytest.raises(allfold.Error):
            comm.synchronize()
        return data.array

    check_disagreement_on_gpu(comm, upload, download)


def ctrl_c(comm):
    comm.use_gpu(0)
    if comm.rank == 1:
        with pytest.raises(allfold.Error, match="rank 0 .*aborted"):
            comm.send(np.ones(1), 0)
            comm.recv(np.ones(1), 0)
        return
    comm.recv(np.ones(1), 1)
    request = comm.non_blocking().all_reduce(upload(np.ones(4)))
    assert not request.test()
    with pytest.raises(KeyboardInterrupt):
        interrupt_next_call()
        request.wait()
    with pytest.raises(allfold.Error, match="aborted"):
        comm.synchronize()


if __name__ == "__main__":
    world = allfold.Communicator.world()
    for name in sys.argv[1:]:
        globals()[name](world)
    print("passed")
