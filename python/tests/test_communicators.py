"""Forming and ending communicators."""

import os
from concurrent.futures import ThreadPoolExecutor

import allfold
import numpy as np
import pytest
from ranks import TIMEOUT, on_processes, on_threads, python, run

SUM_OF_RANKS = """
    import array
    comm.all_reduce(total := array.array("i", [comm.rank]))
    print(f"{comm.rank} of {comm.size}: {total[0]}\\n", end="")
"""


def test_world_under_allfold_run():
    script = "\n    import allfold; comm = allfold.Communicator.world()" + SUM_OF_RANKS
    assert on_processes(3, script) == ["0 of 3: 3", "1 of 3: 3", "2 of 3: 3"]


def test_mpi4py_gives_the_order_of_the_ranks(tmp_path):
    script = """
    import allfold
    from mpi4py import MPI
    backwards = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
    comm = allfold.Communicator.from_mpi(backwards)
    assert comm.rank == 1 - MPI.COMM_WORLD.rank"""
    environment = os.environ | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    # Jobs that start together can collide in a shared folder.
    environment["TMPDIR"] = str(tmp_path)
    said = run("mpirun.openmpi", "--oversubscribe", "-n", "2", *python(script + SUM_OF_RANKS), env=environment)
    assert said == ["0 of 2: 1", "1 of 2: 1"]


def test_split():
    def body(comm):
        part = comm.split(comm.rank % 2 if comm.rank < 3 else None, key=-comm.rank)
        if part is None:
            return None
        part.all_gather(np.array([comm.rank]), members := np.empty(part.size, int))
        return members.tolist()

    assert on_threads(4, body) == [[2, 0], [1], [2, 0], None]


def test_grow():
    id = allfold.unique_id()

    def total(comm):
        comm.all_reduce(data := np.array(comm.rank))
        return comm.rank, int(data)

    with ThreadPoolExecutor() as pool:
        newcomer = pool.submit(lambda: total(allfold.Communicator.join(id, 2, 3, timeout=TIMEOUT)))
        assert on_threads(2, lambda comm: total(comm.grow(id if comm.rank == 0 else None, 3))) == [(0, 3), (1, 3)]
    assert newcomer.result() == (2, 3)


def test_a_closed_communicator_refuses_calls():
    with allfold.Communicator.world() as comm:
        non_blocking = comm.non_blocking()
    comm.close()
    for calls in [comm, non_blocking]:
        with pytest.raises(ValueError, match="closed"):
            calls.barrier()


def test_wrong_ways_to_join():
    with pytest.raises(ValueError, match="128 bytes, not 2"):
        allfold.Communicator.join(b"id", 0, 1)
    with pytest.raises(ValueError, match="timeout must be above 0"):
        allfold.Communicator.world(timeout=0)
    with pytest.raises(ValueError, match="each of 2 ranks"):
        allfold.Communicator.from_all_gather(0, 2, lambda mine: [mine])
    with pytest.raises(ZeroDivisionError):
        allfold.Communicator.from_all_gather(0, 2, lambda mine: 1 / 0)
