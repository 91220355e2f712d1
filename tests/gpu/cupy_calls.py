"""CuPy's NCCL calls on allfold, for two ranks that one thread drives. Preload libnccl.so.2."""

# mypy: disable-error-code="import-not-found,import-untyped"

from collections.abc import Callable

import cupy
from cupy.cuda import nccl

COUNT = 300_000
FLOAT, SUM = nccl.NCCL_FLOAT32, nccl.NCCL_SUM

Call = Callable[[nccl.NcclCommunicator, int, int], None]


def swap(comm: nccl.NcclCommunicator, send: int, recv: int) -> None:
    comm.send(send, COUNT, FLOAT, 1 - comm.rank_id(), 0)
    comm.recv(recv, COUNT, FLOAT, 1 - comm.rank_id(), 0)


def main() -> None:
    comms = nccl.NcclCommunicator.initAll([0, 0])
    assert [(comm.rank_id(), comm.size(), comm.device_id()) for comm in comms] == [(0, 2, 0), (1, 2, 0)]
    a, b = inputs = [cupy.random.rand(2 * COUNT, dtype=cupy.float32) for _ in comms]
    total, firsts = a + b, cupy.concatenate([a[:COUNT], b[:COUNT]])
    cases: dict[str, tuple[Call, list[cupy.ndarray]]] = {
        "allReduce": (lambda c, send, recv: c.allReduce(send, recv, 2 * COUNT, FLOAT, SUM, 0), [total, total]),
        "reduce": (lambda c, send, recv: c.reduce(send, recv, 2 * COUNT, FLOAT, SUM, 1, 0), [total[:0], total]),
        "reduceScatter": (lambda c, send, recv: c.reduceScatter(send, recv, COUNT, FLOAT, SUM, 0), cupy.split(total, 2)),
        "broadcast": (lambda c, send, recv: c.broadcast(send, recv, 2 * COUNT, FLOAT, 1, 0), [b, b]),
        "bcast": (lambda c, send, recv: c.bcast(recv if c.rank_id() else send, COUNT, FLOAT, 0, 0), [a[:0], a[:COUNT]]),
        "allGather": (lambda c, send, recv: c.allGather(send, recv, COUNT, FLOAT, 0), [firsts, firsts]),
        "send and recv": (swap, [b[:COUNT], a[:COUNT]]),
    }
    for name, (call, expected) in cases.items():
        outputs = [cupy.zeros_like(each) for each in inputs]
        nccl.groupStart()
        for comm, send, recv in zip(comms, inputs, outputs, strict=True):
            call(comm, send.data.ptr, recv.data.ptr)
        nccl.groupEnd()
        for got, wanted in zip(outputs, expected, strict=True):
            assert (got[: len(wanted)] == wanted).all() and not got[len(wanted) :].any(), name
    for comm in comms:
        comm.check_async_error()
        comm.destroy()
    print(f"{len(cases)} kinds of call are right")


if __name__ == "__main__":
    main()
