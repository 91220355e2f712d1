"""Usage: vendor_rates.py gemm|getrf N ...

The TFLOP/s of cuBLAS's DGEMM and of cuSOLVER's getrf on random matrices in device memory: what
`allfold gemm` and `allfold hpl` are compared with.
"""

import ctypes
import sys
import time
from collections.abc import Callable
from typing import Any

import cupy  # type: ignore
from cuda.pathfinder import load_nvidia_dynamic_lib  # type: ignore

CUDA_R_64F = 1


def random_matrix(n: int) -> Any:
    matrix = cupy.empty((n, n))
    for rows in cupy.array_split(matrix, 64):
        rows[...] = cupy.random.random(rows.shape) - 0.5
    return matrix


def seconds(work: Callable[[], object]) -> float:
    cupy.cuda.Device().synchronize()
    start = time.perf_counter()
    work()
    cupy.cuda.Device().synchronize()
    return time.perf_counter() - start


def gemm(n: int) -> float:
    a, b, c = random_matrix(n), random_matrix(n), cupy.empty((n, n))
    return 2 * n**3 / min(seconds(lambda: cupy.matmul(a, b, out=c)) for _ in range(2))


def getrf(n: int) -> float:
    solver = ctypes.CDLL(load_nvidia_dynamic_lib("cusolver").abs_path)

    def call(name: str, *arguments: object) -> None:
        if status := getattr(solver, f"cusolverDn{name}")(*arguments):
            sys.exit(f"cusolverDn{name} failed with status {status}")

    def address(array: Any) -> ctypes.c_void_p:
        return ctypes.c_void_p(array.data.ptr)

    handle, options = ctypes.c_void_p(), ctypes.c_void_p()
    call("Create", ctypes.byref(handle))
    call("CreateParams", ctypes.byref(options))

    def factor(n: int) -> float:
        a, pivots, info = random_matrix(n), cupy.empty(n, "int64"), cupy.zeros(1, "int32")
        order, device_bytes, host_bytes = ctypes.c_int64(n), ctypes.c_size_t(), ctypes.c_size_t()
        matrix = (handle, options, order, order, CUDA_R_64F, address(a), order)
        call("Xgetrf_bufferSize", *matrix, CUDA_R_64F, ctypes.byref(device_bytes), ctypes.byref(host_bytes))
        on_device, on_host = cupy.empty(device_bytes.value, "uint8"), ctypes.create_string_buffer(host_bytes.value)
        room = (address(on_device), device_bytes, on_host, host_bytes)
        taken = seconds(lambda: call("Xgetrf", *matrix, address(pivots), CUDA_R_64F, *room, address(info)))
        if info.item():
            sys.exit(f"getrf reports {info.item()}")
        return taken

    factor(4096)  # Loads the kernels.
    return 2 / 3 * n**3 / factor(n)


if __name__ == "__main__":
    for routine, order in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        rate = {"gemm": gemm, "getrf": getrf}[routine](int(order))
        print(f"{routine} at n = {order}: {rate / 1e12:.1f} TFLOP/s", flush=True)
        cupy.get_default_memory_pool().free_all_blocks()
