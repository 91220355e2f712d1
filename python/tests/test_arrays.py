"""What counts as an array, and the errors for what does not."""

import array
import ctypes

import allfold
import numpy as np
import pytest
from ranks import on_threads


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.fixture(scope="module")
def alone():
    with allfold.Communicator.world() as comm:
        yield comm


def test_buffers_and_dlpack_are_used_in_place():
    def body(comm):
        for data in [bytearray([1, 2]), array.array("d", [1, 2]), (ctypes.c_int * 2)(1, 2)]:
            comm.all_reduce(data)
            assert list(data) == [2, 4]
        for wrap in [memoryview, OnlyDLPack, OldDLPack]:
            data = np.ones((4, 1, 3))
            comm.all_reduce(wrap(data[1:3]))
            assert data[:, 0, 0].tolist() == [1, 2, 2, 1]
            comm.all_reduce(wrap(scalar := np.array(1.5)))
            assert scalar == 3
        comm.all_gather(bytes([comm.rank]), gathered := bytearray(2))
        assert gathered == b"\0\1"

    on_threads(2, body)


@pytest.mark.parametrize("wrap", [lambda array: array, OnlyDLPack])
def test_an_unsuitable_array_is_refused(alone, wrap):
    read_only, data = np.ones(4), np.ones(4)
    read_only.flags.writeable = False
    with pytest.raises(ValueError, match="array is read-only"):
        alone.all_reduce(wrap(read_only))
    for scattered in [data[::2], data[::-1], np.ones((2, 3)).T]:
        with pytest.raises(ValueError, match="array is not contiguous"):
            alone.all_reduce(wrap(scattered))
    with pytest.raises(TypeError, match="send has float64 elements, but recv has float32"):
        alone.all_gather(wrap(data), wrap(np.ones(4, "float32")))
    with pytest.raises(TypeError, match="send has bool elements, but recv has uint8"):
        alone.all_gather(wrap(np.ones(4, bool)), wrap(np.ones(4, "uint8")))
    with pytest.raises(ValueError, match="has 5 elements, but needs 4"):
        alone.all_gather(wrap(data), wrap(np.ones(5)))
    with pytest.raises(ValueError, match="overlap"):
        alone.all_reduce(wrap(data[:3]), out=wrap(data[1:]))
    with pytest.raises(ValueError, match="not aligned"):
        alone.all_reduce(wrap(np.zeros(17, "uint8")[1:].view("float64")))
    for dtype in [">f8", "object", "U3", "longdouble", "datetime64[s]", "i4,i4"]:
        with pytest.raises(TypeError, match="^array "):
            alone.all_reduce(wrap(np.zeros(2, dtype)))

    alone.all_reduce(wrap(read_only), out=wrap(out := np.zeros(4)))
    assert out.tolist() == [1] * 4


def test_other_wrong_arguments_leave_the_communicator_usable(alone):
    data = np.ones(2)
    with pytest.raises(TypeError, match="buffer protocol or DLPack, which this list does not"):
        alone.all_reduce([1.0])
    with pytest.raises(ValueError, match='no operator "mean", only sum'):
        alone.all_reduce(data, "mean")
    with pytest.raises(ValueError, match="xor is not defined for f64"):
        alone.all_reduce(data, "xor")
    with pytest.raises(ValueError, match="avg is not defined for bool"):
        alone.all_reduce(np.ones(2, bool), "avg")
    with pytest.raises(ValueError, match="no rank 1"):
        alone.broadcast(data, root=1)
    with pytest.raises(ValueError, match="no rank 4"):
        alone.send_recv([(data, 0)], [(np.ones(2), 4)])
    with pytest.raises(ValueError, match="overlaps another"):
        alone.send_recv([(data, 0)], [(data, 0)])
    with pytest.raises(ValueError, match="2 counts for 1 ranks"):
        alone.all_gather_v(data, np.ones(2), [1, 1])
    alone.barrier()


def test_an_array_cannot_be_resized_during_a_call(alone):
    data = bytearray(2)
    request = alone.non_blocking().recv(data, 0)
    with pytest.raises(BufferError):
        data.extend(b"more")
    alone.send(b"ab", 0)
    request.wait()
    data.extend(b"c")
    assert data == b"abc"
