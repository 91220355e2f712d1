"""Every collective on any kind of array, against NumPy. `upload` makes such an array and `download` reads it."""

import allfold
import numpy as np
import pytest


def block(rank, count, dtype="float32"):
    """What `rank` contributes."""
    return (np.arange(count) % 7 + 10 * rank).astype(dtype)


def check_collectives(comm, calls, finish, upload, download, count):
    """`calls` is `comm` or its non-blocking form, and `finish` takes what one of its methods returns."""
    rank, size, root = comm.rank, comm.size, comm.size - 1
    is_root = rank == root

    def zeros(length):
        return upload(np.zeros(length, "float32"))

    def check(started, array, expected):
        finish(started)
        if array is not None:
            np.testing.assert_array_equal(download(array), expected)

    def everyone(length):
        return [block(other, length) for other in range(size)]

    own, total, joined = block(rank, count), sum(everyone(count)), np.concatenate(everyone(count))
    check(calls.all_reduce(data := upload(own)), data, total)
    check(calls.all_reduce(data := upload(own), "max", out=(out := zeros(count))), out, block(size - 1, count))
    np.testing.assert_array_equal(download(data), own)
    check(calls.reduce(data := upload(own), "sum", root), data, total if is_root else own)
    check(calls.reduce(upload(own), "min", root, out=(out := zeros(count))), out, block(0, count) if is_root else 0)
    check(calls.broadcast(data := upload(own), root), data, block(root, count))
    check(calls.all_gather(upload(own), out := zeros(size * count)), out, joined)
    check(calls.gather(upload(own), out := zeros(size * count) if is_root else None, root), out, joined)
    check(calls.scatter(upload(joined) if is_root else None, out := zeros(count), root), out, own)

    long, mine = block(rank, size * count), slice(rank * count, (rank + 1) * count)
    check(calls.reduce_scatter(upload(long), out := zeros(count)), out, sum(everyone(size * count))[mine])
    transposed = np.concatenate([each[mine] for each in everyone(size * count)])
    check(calls.all_to_all(upload(long), out := zeros(size * count)), out, transposed)

    # In place, the smaller array is this rank's block of the larger.
    only_own = np.zeros_like(joined)
    only_own[mine] = own
    data = upload(only_own)
    check(calls.all_gather(data[mine], data), data, joined)
    data = upload(only_own)
    check(calls.gather(data[mine], data, root), data, joined if is_root else only_own)
    data = upload(joined if is_root else 0 * joined)
    check(calls.scatter(data, data[mine], root), data[mine], own)
    data = upload(long)
    check(calls.reduce_scatter(data, data[mine]), data[mine], sum(everyone(size * count))[mine])

    # Rank 0 has an empty block.
    counts = [other * count for other in range(size)]
    own, joined = block(rank, counts[rank]), np.concatenate([block(other, counts[other]) for other in range(size)])
    mine, length = slice(sum(counts[:rank]), sum(counts[: rank + 1])), sum(counts)
    check(calls.all_gather_v(upload(own), out := zeros(length), counts), out, joined)
    out, at_root = (zeros(length), counts) if is_root else (None, None)
    check(calls.gather_v(upload(own), out, at_root, root), out, joined)
    check(calls.scatter_v(upload(joined) if is_root else None, at_root, out := zeros(len(own)), root), out, own)
    total = sum(everyone(length))[mine]
    check(calls.reduce_scatter_v(upload(block(rank, length)), out := zeros(len(own)), counts), out, total)
    data = upload(block(rank, length))
    check(calls.reduce_scatter_v(data, data[mine], counts), data[mine], total)
    only_own = np.zeros_like(joined)
    only_own[mine] = own
    data = upload(only_own)
    check(calls.all_gather_v(data[mine], data, counts), data, joined)
    started = calls.all_to_all_v(upload(block(rank, length)), counts, out := zeros(size * len(own)), [len(own)] * size)
    check(started, out, np.concatenate([each[mine] for each in everyone(length)]))

    right, left = (rank + 1) % size, (rank - 1) % size
    started = calls.send_recv([(upload(block(rank, count)), right)], [(out := zeros(count), left)])
    check(started, out, block(left, count))
    if rank == 0:
        finish(calls.send(upload(block(9, count)), root))
    elif is_root:
        check(calls.recv(out := zeros(count), 0), out, block(9, count))
    finish(calls.barrier())


def check_disagreement_on_gpu(comm, upload, download):
    """The call itself may return, since it is only enqueued."""
    data = upload(np.ones(100 + comm.rank, "float32"))
    with pytest.raises(allfold.Error, match="rank 0.*rank 1|rank 1.*rank 0") as caught:
        comm.all_reduce(data)
        comm.synchronize()
    assert caught.value.kind == "Mismatch" and np.isnan(download(data)).all()
