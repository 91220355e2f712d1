"""One-sided calls on either kind of heap. `upload` makes a local array, and `download` reads one or a view."""

import numpy as np
import pytest


def check_one_sided(comm, heap, upload, download):
    rank, size = comm.rank, comm.size
    right, left = (rank + 1) % size, (rank - 1) % size
    inbox, signals = heap.allocate((2, 3), "float32"), heap.allocate(2, np.uint64)
    assert (inbox.shape, inbox.dtype) == ((2, 3), "float32")

    row = upload(np.full(3, rank + 1, "float32"))
    inbox.put_signal(right, 3, row, signals, 1)
    signals.wait_until(1, ">=", 1)
    assert download(inbox).tolist() == [[0] * 3, [left + 1] * 3]
    heap.barrier()
    inbox.put(left, 0, row)
    heap.barrier()
    inbox.get(right, 2, fetched := upload(np.zeros(2, "float32")))
    assert download(fetched).tolist() == [(right + 1) % size + 1, rank + 1]

    for dtype in ["int32", "uint32", "int64", "uint64"]:
        words = heap.allocate(2, dtype)
        words.add(0, 0, rank + 1)
        words.store(right, 1, 4)
        heap.barrier()
        assert words.load(0, 0) == size * (size + 1) // 2
        assert [words.fetch_add(right, 1, 2), words.fetch_or(right, 1, 1), words.fetch_and(right, 1, 3)] == [4, 6, 7]
        assert [words.fetch_xor(right, 1, 1), words.compare_swap(right, 1, 8, 5)] == [3, 2]
        extreme = np.iinfo(dtype).min or np.iinfo(dtype).max
        assert [words.compare_swap(right, 1, 2, extreme), words.swap(right, 1, 1)] == [2, extreme]

    with pytest.raises(ValueError, match="has no 3 elements from 4 on"):
        inbox.put(0, 4, row)
    with pytest.raises(ValueError, match=f"{size}"):
        inbox.put(size, 0, row)
    with pytest.raises(ValueError, match=f"no rank {size}"):
        inbox.peer(size)
    with pytest.raises(TypeError, match="data has float64 elements, but the symmetric array has float32"):
        inbox.put(0, 0, upload(np.ones(1)))
    with pytest.raises(TypeError, match="needs integers of 32 or 64 bits, not float32"):
        inbox.fetch_add(0, 0, 1)
    with pytest.raises(TypeError, match="signals must be uint64"):
        inbox.put_signal(0, 0, row, inbox, 0)
    with pytest.raises(ValueError, match="-1 does not fit"):
        signals.store(0, 0, -1)
    with pytest.raises(TypeError, match="no element type"):
        heap.allocate(1, "float128")
    heap.barrier()
