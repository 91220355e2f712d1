"""Usage: torch_cases.py abort|capture|symmetric|replay

PyTorch's windows, graphs and failures on allfold, between two processes that share GPU 0. Preload libnccl.so.2.
"""

import ctypes
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from two_ranks import run_two_ranks

GPU = torch.device("cuda", 0)
# Enough for a collective to go straight between windows.
COUNT = 1 << 20
NCCL_WIN_COLL_SYMMETRIC = 1

ALLOCATOR = """
#include <stddef.h>
int ncclMemAlloc(void **, size_t), ncclMemFree(void *);
void *allocate(size_t bytes) { void *block = NULL; ncclMemAlloc(&block, bytes); return block; }
void release(void *block) { ncclMemFree(block); }
"""


def abort(rank: int, store: dist.Store) -> None:
    """Rank 0 aborts while its all-reduce in a window waits for rank 1, which lives but never calls."""
    library = Path(os.environ["SCRATCH"], f"allocator-{rank}.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=ALLOCATOR, text=True, check=True)
    allocator = torch.cuda.memory.CUDAPluggableAllocator(str(library), "allocate", "release")
    pool = torch.cuda.MemPool(allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        values = torch.ones(COUNT, device=GPU)
    dist.group.WORLD._get_backend(GPU).register_mem_pool(pool, symm=True)
    dist.all_reduce(values)
    assert values.eq(2).all()
    if rank == 0:
        dist.all_reduce(values, async_op=True)
        time.sleep(1)
    else:
        store.wait(["aborted"], timedelta(seconds=20))
    dist.distributed_c10d._abort_process_group()
    store.set("aborted", "")
    assert (values.isnan() if rank == 0 else values.eq(2)).all()
    del values, pool


class Block:
    """COUNT floats at a device address, in the form that torch.as_tensor takes."""

    def __init__(self, address: int | None) -> None:
        self.__cuda_array_interface__ = {"shape": (COUNT,), "typestr": "<f4", "data": (address, False), "version": 3}


def capture(rank: int, store: dist.Store) -> None:
    """Allocates and registers a window in the middle of a capture, as vLLM and SGLang do when their pool grows."""
    nccl = ctypes.CDLL("libnccl.so.2")
    comm = ctypes.c_void_p(dist.group.WORLD._get_backend(GPU)._comm_ptr())
    block, window, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(4 * COUNT)
    source, graph = torch.ones(COUNT, device=GPU), torch.cuda.CUDAGraph()
    dist.all_reduce(source)
    with torch.cuda.graph(graph, capture_error_mode="global"):
        dist.all_reduce(source)
        assert nccl.ncclMemAlloc(ctypes.byref(block), size) == 0
        assert nccl.ncclCommWindowRegister(comm, block, size, ctypes.byref(window), NCCL_WIN_COLL_SYMMETRIC) == 0
        values = torch.as_tensor(Block(block.value), device=GPU)
        values.copy_(source)
        dist.all_reduce(values)
    for turn in range(3):
        source.fill_(turn + rank)
        graph.replay()
        assert values.eq(2 * (2 * turn + 1)).all()
    del graph
    assert nccl.ncclCommWindowDeregister(comm, window) == 0 and nccl.ncclMemFree(block) == 0
    dist.destroy_process_group()


def symmetric(rank: int, store: dist.Store) -> None:
    """Symmetric memory gives the peer's buffer, unless this PyTorch needs NCCL's device-side API for it."""
    import torch.distributed._symmetric_memory as symmetric_memory

    symmetric_memory.set_backend("NCCL")
    values: Tensor = symmetric_memory.empty(COUNT, dtype=torch.float32, device=GPU).fill_(rank + 1)
    try:
        handle = symmetric_memory.rendezvous(values, dist.group.WORLD)
    except RuntimeError as error:
        assert "ncclDevCommCreate" in str(error) and "invalid usage" in str(error), error
        print(f"PyTorch {torch.__version__} raised: {error}")
    else:
        dist.barrier()
        assert handle.get_buffer(1 - rank, (COUNT,), torch.float32).eq(2 - rank).all()
        print(f"PyTorch {torch.__version__} read the peer's buffer")
        dist.barrier()
    # Either way the context and the communicator still work.
    dist.all_reduce(values)
    assert values.eq(3).all()
    dist.destroy_process_group()


def replay(rank: int, store: dist.Store) -> None:
    """Rank 1 leaves, and rank 0 goes on replaying a graph without ever asking for errors."""
    source, graph = torch.ones(COUNT, device=GPU), torch.cuda.CUDAGraph()
    dist.all_reduce(source.clone())
    with torch.cuda.graph(graph):
        values = source.clone()
        dist.all_reduce(values)
    graph.replay()
    assert values.eq(2).all()
    if rank == 1:
        del graph
        return dist.destroy_process_group()
    deadline = time.monotonic() + 40
    while time.monotonic() < deadline:
        graph.replay()
        assert values.isnan().all() and source.eq(1).all()
        time.sleep(0.05)


def main() -> None:
    case = {"abort": abort, "capture": capture, "symmetric": symmetric, "replay": replay}[sys.argv[1]]
    if "RANK" in os.environ:
        rank, store = int(os.environ["RANK"]), dist.FileStore(f"{os.environ['SCRATCH']}/store", 2)
        torch.cuda.set_device(GPU)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=2, device_id=GPU)
        return case(rank, store)
    # PyTorch asks for this setting from programs that abort by themselves.
    first, second = run_two_ranks(TORCH_NCCL_ASYNC_ERROR_HANDLING="0") if case is abort else run_two_ranks()
    assert second.status == 0 and "Traceback" not in first.output
    if case is replay:
        assert first.status == 1
        last_words = first.output.splitlines()[-1]
        assert "still replays graphs" in last_words and "rank 1" in last_words
    else:
        assert first.status == 0


if __name__ == "__main__":
    main()
