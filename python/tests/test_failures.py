"""Lost, disagreeing and late ranks, and Ctrl-C."""

import pickle
import threading
from pathlib import Path

import allfold
import numpy as np
import pytest
from ranks import TIMEOUT, on_processes, on_threads, python, run

INTERRUPTER = f"""
    import allfold, array, sys
    sys.path.append({str(Path(__file__).parent)!r})
    from interrupter import interrupt_next_call
"""


def test_a_dead_rank_is_named_and_the_survivors_go_on():
    script = """
        import allfold, array, os
        world = allfold.Communicator.world()
        try:
            world.barrier()
            if world.rank == 1:
                os._exit(0)
            world.barrier()
        except allfold.Error as error:
            assert "rank 1" in str(error), error
            survivors = world.shrink([error.rank])
            survivors.all_reduce(total := array.array("i", [world.rank]))
            print(error.kind, error.rank, total[0])
    """
    assert on_processes(3, script) == ["PeerLost 1 2"] * 2


def test_a_disagreement_is_an_error_that_can_be_pickled():
    def body(comm):
        with pytest.raises(allfold.Error, match="rank 0.*rank 1|rank 1.*rank 0") as caught:
            comm.all_reduce(np.ones(4 + comm.rank))
        return pickle.loads(pickle.dumps(caught.value)).kind

    assert on_threads(2, body) == ["Mismatch"] * 2


def test_an_abort_from_another_thread_ends_a_wait_and_a_request():
    together = threading.Barrier(2)

    def body(comm):
        together.wait(TIMEOUT)
        if comm.rank == 0:
            request = comm.non_blocking().recv(np.ones(1), 1)
            threading.Timer(0.05, comm.abort).start()
            for call in [comm.barrier, request.wait, request.wait, request.test]:
                with pytest.raises(allfold.Error, match="rank 0 .*aborted"):
                    call()
        together.wait(TIMEOUT)

    on_threads(2, body)


def test_start_up_gives_up_at_the_timeout():
    with pytest.raises(allfold.Error, match="gave up") as caught:
        allfold.Communicator.join(allfold.unique_id(), 0, 2, timeout=0.2)
    assert caught.value.kind == "Timeout"


def test_ctrl_c_ends_start_up():
    script = """
    id = allfold.unique_id()
    try:
        interrupt_next_call()
        allfold.Communicator.join(id, 0, 2)
    except KeyboardInterrupt:
        print("interrupted")
    """
    assert run(*python(INTERRUPTER + script)) == ["interrupted"]


@pytest.mark.parametrize("wait", ["comm.recv(data, 1)", "request.wait()", "word.wait_until(0, '==', 1)"])
def test_ctrl_c_ends_a_wait_and_the_other_ranks_hear_of_it(wait):
    script = f"""
    comm, data = allfold.Communicator.world(), array.array("i", [0])
    word = allfold.Heap(comm).allocate(1, "int64")
    try:
        if comm.rank == 0:
            comm.recv(data, 1)
            request = comm.non_blocking().recv(array.array("i", [0]), 1)
            interrupt_next_call()
            {wait}
        comm.send(data, 0)
        comm.recv(data, 0)
    except KeyboardInterrupt:
        print("interrupted")
    except allfold.Error as error:
        print(error.kind, error.rank, str(error).endswith("was interrupted"))
    """
    assert on_processes(2, INTERRUPTER + script) == ["Aborted 0 True", "interrupted"]


def test_an_exception_with_a_pending_request_ends_the_job():
    script = """
        import allfold
        world = allfold.Communicator.world()
        if world.rank == 0:
            world.recv(bytearray(), 1)
        request = world.non_blocking().recv(bytearray(1), 1 - world.rank)
        if world.rank == 0:
            raise SystemExit(0)
        try:
            world.send(b"", 0)
            request.wait()
        except allfold.Error as error:
            print(error.kind, error.rank)
    """
    assert on_processes(2, script) == ["PeerLost 0"]
