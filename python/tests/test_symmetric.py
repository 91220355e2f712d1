"""Symmetric arrays on the host."""

import gc

import allfold
import numpy as np
import pytest
from ranks import on_threads
from symmetric_cases import check_one_sided


@pytest.mark.parametrize("network", [None, "tcp"])
def test_puts_gets_atomics_and_signals(monkeypatch, network):
    if network:
        monkeypatch.setenv("ALLFOLD_TRANSPORT", "ucx")
        monkeypatch.setenv("ALLFOLD_NETWORK", network)

    def body(comm):
        heap = allfold.Heap(comm)
        check_one_sided(comm, heap, np.copy, np.asarray)
        return [heap.allocate(1, "int8").peer(rank) is not None for rank in range(comm.size)]

    assert on_threads(3, body)[1] == [not network, True, not network]


@pytest.mark.parametrize("wrap", [np.asarray, np.from_dlpack])
def test_a_peer_s_array_is_shared_with_numpy_and_outlives_its_handles(wrap):
    def body(comm):
        heap = allfold.Heap(comm)
        shared = heap.allocate((2, 2), np.dtype("complex64"))
        own, theirs = wrap(shared), wrap(shared.peer(1 - comm.rank))
        assert own.ctypes.data == shared.address
        theirs[1, 0] = 1j * (comm.rank + 1)
        del shared
        gc.collect()
        # This would reuse and zero the memory, if that had been freed.
        heap.allocate((2, 2), "complex64")
        heap.barrier()
        return own.tolist()

    assert on_threads(2, body) == [[[0, 0], [2j, 0]], [[0, 0], [1j, 0]]]


def test_a_symmetric_array_serves_in_a_collective():
    def body(comm):
        shared = allfold.Heap(comm).allocate(2, "int64")
        shared.store(comm.rank, 1, comm.rank + 1)
        comm.all_reduce(shared)
        return shared.wait_until(1, "!=", 0)

    assert on_threads(2, body) == [3, 3]
