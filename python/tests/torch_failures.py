"""Usage: allfold run --keep-going -n 2 python torch_failures.py FOLDER

What the back end does when a rank is busy, late, in disagreement or dead.
"""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import allfold
import pytest
import torch
import torch.distributed as dist

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[1])


def calls_progress_while_the_program_is_elsewhere():
    pending, data = torch.zeros(1), torch.ones(1 << 22)
    if RANK == 0:
        receive = dist.irecv(pending, 1)
        work = dist.all_reduce(data, async_op=True)
        for _ in range(30_000):
            if (FOLDER / "reduced").exists():
                break
            time.sleep(0.01)
        assert (FOLDER / "reduced").exists()
        assert work.get_future().wait()[0].eq(2).all()
        with pytest.raises(RuntimeError, match="timed out"):
            receive.wait(timedelta(milliseconds=10))
        dist.barrier()
        receive.wait()
        assert pending == 2
    else:
        dist.all_reduce(data)
        (FOLDER / "reduced").touch()
        dist.barrier()
        dist.send(data[:1], 0)


def a_callback_can_wait_for_another_call():
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    assert dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(again).wait().eq(4).all()


def wrong_arguments_leave_the_group_usable():
    with pytest.raises(ValueError, match="has 3 elements, but needs 4"):
        dist.all_gather_into_tensor(torch.ones(3), torch.ones(2))
    with pytest.raises(NotImplementedError, match="pass src"):
        dist.recv(torch.ones(1))
    with allfold.Communicator.world() as comm, pytest.raises(TypeError, match="detach"):
        comm.all_reduce(torch.ones(1, requires_grad=True))
    dist.barrier()


def a_disagreement_names_both_ranks():
    group = dist.new_group()
    if RANK == 0:
        dist.send(torch.ones(1), 1, group, tag=5)
    else:
        with pytest.raises(allfold.Error, match="tag 6 has met a send of rank 0 with tag 5"):
            dist.recv(torch.ones(1), 0, group, tag=6)
    with pytest.raises(allfold.Error, match="rank 0.*rank 1|rank 1.*rank 0"):
        dist.all_reduce(torch.ones(4 + RANK), group=group)


def the_group_s_timeout_names_the_late_rank():
    # On a busy machine, a short timeout can end the group's start-up too.
    for seconds in [0.5, 2, 8, 32, 128]:
        dist.barrier()
        try:
            group = dist.new_group(timeout=timedelta(seconds=seconds))
        except allfold.Error:
            group = None
        dist.all_reduce(has_group := torch.tensor(group is not None), dist.ReduceOp.MIN)
        if has_group:
            break
    if RANK == 0:
        with pytest.raises(allfold.Error, match=f"has waited {seconds} s for rank 1") as caught:
            dist.all_reduce(torch.ones(1), group=group)
        assert (caught.value.kind, caught.value.rank) == ("Timeout", 1)
    dist.barrier()


def a_split_group_has_the_given_ranks():
    if type(dist.group.WORLD) is dist.ProcessGroup:
        group = dist.split_group(split_ranks=[[1]])
        assert group == dist.GroupMember.NON_GROUP_MEMBER if RANK == 0 else group.size() == 1


def a_monitored_barrier_names_the_missing_rank():
    if type(dist.group.WORLD) is dist.ProcessGroup:
        dist.monitored_barrier(group := dist.new_group())
        dist.barrier()
        if RANK == 0:
            with pytest.raises(allfold.Error, match="rank 1 did not reach"):
                dist.monitored_barrier(group, timedelta(milliseconds=50))
        dist.barrier()


def ddp_names_a_dead_rank():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    if RANK == 1:
        dist.recv(torch.ones(1), 0)
        os._exit(0)
    dist.send(torch.ones(1), 1)
    with pytest.raises(RuntimeError, match="rank 1"):
        loss.backward()
    with pytest.raises(allfold.Error) as caught:
        dist.barrier()
    assert (caught.value.kind, caught.value.rank) == ("PeerLost", 1)


# A current PyTorch finds the back end by the wheel's entry point.
if torch.__version__ < (2, 16):
    import allfold.torch
dist.init_process_group("allfold", init_method=f"file://{FOLDER}/store", rank=RANK, world_size=2)
calls_progress_while_the_program_is_elsewhere()
a_callback_can_wait_for_another_call()
wrong_arguments_leave_the_group_usable()
a_disagreement_names_both_ranks()
the_group_s_timeout_names_the_late_rank()
a_split_group_has_the_given_ranks()
a_monitored_barrier_names_the_missing_rank()
ddp_names_a_dead_rank()
dist.destroy_process_group()
print("passed")
