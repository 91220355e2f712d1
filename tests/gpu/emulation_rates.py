"""Usage: python3 emulation_rates.py

Times FP64 products of normally distributed matrices in turns: by cuBLAS, and by allfold with ALLFOLD_FP64=emulated.
Each figure is the best of two calls, or of more if they are short, after one small call. It needs a GPU of 80 GB.
"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import allfold
import cupy
from allfold.linalg import Layout, Linalg, Matrix

LARGE = [(16384, 16384, 16384), (32768, 32768, 32768), (8192, 8192, 262144)]
LEAST_SECONDS = 0.3
OTHERS = [(32768, 32768, 1024), (16384, 16384, 4096), (4096, 4096, 4096), (8192, 8192, 8192)]


def seconds(call: Callable[[], object]) -> float:
    cupy.cuda.Device().synchronize()
    start = time.perf_counter()
    call()
    cupy.cuda.Device().synchronize()
    return time.perf_counter() - start


def column_major(transposed: Any) -> Matrix:
    shape = transposed.T.shape
    return Matrix(Layout.block_cyclic(shape, shape, (1, 1)), transposed.T)


def normal(rows: int, cols: int, dtype: str) -> Any:
    return cupy.random.standard_normal((rows, cols * (1 + (dtype == "complex128")))).view(dtype)


def compare(linalg: Linalg, m: int, n: int, k: int, dtype: str = "float64", is_graded: bool = False) -> float:
    """Prints both rates, and returns their ratio."""
    cupy.get_default_memory_pool().free_all_blocks()
    # In CuPy's row-major order these are the transposes.
    a, b = normal(k, m, dtype), normal(n, k, dtype)
    if is_graded:
        grades = 2.0 ** cupy.linspace(0, 100, k)
        a *= grades[:, None]
        b /= grades
    theirs, ours = cupy.empty((n, m), dtype), cupy.empty((n, m), dtype)
    matrices = [column_major(matrix) for matrix in (a, b, ours)]
    calls = [lambda: cupy.dot(b, a, out=theirs), lambda: linalg.gemm(1.0, matrices[0], matrices[1], 0.0, matrices[2])]
    times = [[seconds(call) for call in calls]]
    while len(times) < 2 or sum(map(sum, times)) < LEAST_SECONDS:
        times.append([seconds(call) for call in calls])
    native, emulated = map(min, zip(*times))
    ours -= theirs
    # It is relative to |A| |B|, whose elements are about 0.64 k.
    difference = float(cupy.abs(ours.view("float64"), out=ours.view("float64")).max()) / k
    teraflops = (8e-12 if dtype == "complex128" else 2e-12) * m * n * k
    print(
        f"{m} x {n} x {k}, {dtype}{', graded' * is_graded}: cuBLAS {teraflops / native:.1f} TFLOP/s, "
        f"allfold {teraflops / emulated:.1f}, ratio {native / emulated:.2f}; difference {difference:.1e}",
        flush=True,
    )
    assert difference < 1e-14
    return native / emulated


def main() -> None:
    os.environ["ALLFOLD_FP64"] = "emulated"
    linalg = Linalg(allfold.Communicator.world())
    compare(linalg, 2048, 2048, 2048)
    print(f"geometric mean {statistics.geometric_mean(compare(linalg, *shape) for shape in LARGE):.2f}")
    for shape in OTHERS:
        compare(linalg, *shape)
    compare(linalg, 8192, 8192, 8192, dtype="complex128")
    compare(linalg, *LARGE[0], is_graded=True)


if __name__ == "__main__":
    main()
