"""Collectives, sends and receives on host arrays."""

import gc
import weakref

import numpy as np
import pytest
from collective_cases import check_collectives
from ranks import on_threads


@pytest.mark.parametrize("count", [0, 3, 100_000])
@pytest.mark.parametrize("size", [2, 3])
def test_every_call_blocking_and_not(size, count):
    def body(comm):
        check_collectives(comm, comm, lambda nothing: None, np.copy, np.asarray, count)
        check_collectives(comm, comm.non_blocking(), lambda request: request.wait(), np.copy, np.asarray, count)

    on_threads(size, body)


def test_every_numpy_type_and_operator():
    functions = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
    bitwise = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

    def body(comm):
        for code in "?bBhHiIlLqQefdFD":
            first, second = np.array([0, 1, 0, 6]).astype(code), np.array([0, 0, 3, 2]).astype(code)
            cases = {"c": {"sum": np.add, "prod": np.multiply}, "f": functions}.get(
                first.dtype.kind, functions | bitwise
            )
            for op, function in cases.items():
                data = [first, second][comm.rank].copy()
                comm.all_reduce(data, op)
                assert data.tobytes() == function(first, second).tobytes(), (code, op)
        comm.all_reduce(data := np.array([comm.rank + 1.0]), "avg")
        assert data == 1.5

    on_threads(2, body)


def test_all_to_all_in_place():
    def body(comm):
        data = np.arange(3) + 10 * comm.rank
        comm.all_to_all(data, data)
        even = data.tolist()
        comm.all_to_all_v(data, [1, 1, 1], data, [1, 1, 1])
        return even, data.tolist()

    assert on_threads(3, body)[1] == ([1, 11, 21], [10, 11, 12])


def test_a_request_is_incomplete_until_its_peer_calls_and_can_be_waited_for_again():
    def body(comm):
        data = np.full(4, comm.rank)
        if comm.rank == 0:
            request = comm.non_blocking().recv(data, 1)
            assert not request.test()
            comm.barrier()
            request.wait()
            request.wait()
            assert request.test() and data.tolist() == [1] * 4
        else:
            comm.barrier()
            comm.send(data, 0)

    on_threads(2, body)


def test_a_dropped_request_neither_waits_nor_frees_its_array_too_early():
    def body(comm):
        data = np.full(1 << 20, comm.rank + 1.0)
        if comm.rank == 1:
            comm.barrier()
            comm.recv(data, 0)
            assert (data == 1).all()
            comm.barrier()
            return
        alive = weakref.ref(data)
        comm.non_blocking().send(data, 1)
        del data
        gc.collect()
        assert alive() is not None
        comm.barrier()
        comm.barrier()
        # This send follows the other, which is therefore complete.
        comm.send(b"", 1)
        comm.close()
        assert alive() is None

    on_threads(2, lambda comm: (body(comm), comm.rank == 1 and comm.recv(bytearray(), 0)))
