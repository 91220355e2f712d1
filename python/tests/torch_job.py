"""Usage: torchrun --nproc-per-node N torch_job.py [cpu|cuda] [CASE...]

Runs each case on allfold with tensors on the device, then on Gloo with CPU tensors, and compares the results.
With `cuda`, all ranks share GPU 0.
"""

import os
import sys
import traceback
from datetime import timedelta

import allfold
import allfold.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor as DistributedTensor
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
RIGHT, LEFT = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def sample(device, *shape, seed=RANK):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(device)


def new_model(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 12)).double().to(device)


def train(model, device, seed=RANK):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for step in range(3):
        optimizer.zero_grad()
        model(sample(device, 5, 12, seed=100 * step + seed)).square().mean().backward()
        optimizer.step()
    return [each.full_tensor() if isinstance(each, DistributedTensor) else each for each in model.parameters()]


def collectives(device):
    results = []
    for async_op in [False, True]:

        def call(function, outputs, *arguments, async_op=async_op, **options):
            work = function(outputs, *arguments, async_op=async_op, **options)
            if async_op:
                work.wait()
            results.append(outputs)

        def blocks(*shape):
            return [sample(device, *shape, seed=SIZE * RANK + index) for index in range(SIZE)]

        for op in [dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX]:
            call(dist.all_reduce, sample(device, 70_000), op)
        call(dist.all_reduce, (sample(device, 9) * 100).long(), dist.ReduceOp.BXOR)
        call(dist.all_reduce, sample(device, 9) > 0, dist.ReduceOp.MAX)
        call(dist.all_reduce, sample(device, 9).round().bfloat16())
        call(dist.all_reduce, torch.view_as_complex(sample(device, 3, 2)))
        call(dist.all_reduce, sample(device, 3, 4).t())
        call(dist.all_reduce, sample(device, 0))
        call(dist.broadcast, sample(device, 3, 4).t(), src=1)
        call(dist.reduce, sample(device, 5), dst=1)
        if RANK != 1:
            results.pop()  # Gloo leaves a partial sum there.
        call(dist.all_gather, blocks(2, 3), sample(device, 2, 3))
        call(dist.all_gather_into_tensor, sample(device, 2 * SIZE, 3), sample(device, 2, 3))
        call(dist.reduce_scatter_tensor, sample(device, 2, 3), sample(device, 2 * SIZE, 3))
        call(dist.reduce_scatter, sample(device, 4), blocks(4))
        call(dist.scatter, sample(device, 4), blocks(4) if RANK == 1 else None, src=1)
        call(dist.gather, sample(device, 4), gathered := blocks(4) if RANK == 1 else None, dst=1)
        results.append(gathered or [])
        call(dist.all_to_all_single, sample(device, SIZE, 2), sample(device, SIZE, 2))
        rows = list(range(SIZE))
        call(dist.all_to_all_single, sample(device, RANK * SIZE, 2), sample(device, sum(rows), 2), [RANK] * SIZE, rows)
        dist.barrier()

    dist.all_gather_object(objects := [None] * SIZE, {"rank": RANK})
    future = dist.all_reduce(sample(device, 3), async_op=True).get_future()
    return results, objects, future.then(lambda done: 2 * done.value()[0]).wait()


def functional_collectives(device):
    data, world = sample(device, 2 * SIZE, 3), dist.group.WORLD
    results = [
        functional.all_reduce(data, "sum", world),
        functional.all_gather_tensor(data, 1, world),
        functional.reduce_scatter_tensor(data, "sum", 0, world),
        functional.all_to_all_single(data, None, None, world),
        functional.broadcast(data, 1, world),
        *functional.all_reduce_coalesced([data, 2 * data], "max", world),
    ]
    return [result + 0 for result in results]


def subgroups(device):
    results = []
    for members in [[0], [0, SIZE - 1], list(range(1, SIZE))]:
        group, data = dist.new_group(members), sample(device, 3)
        if RANK in members:
            dist.all_reduce(data, group=group)
            dist.destroy_process_group(group)
        results.append(data)
    return results


def sends(device):
    # These are too long to be buffered, and every rank sends first.
    batched, small = sample(device, 3_000_000), sample(device, 3, 2)
    operations = [dist.P2POp(dist.isend, batched.clone(), RIGHT), dist.P2POp(dist.irecv, batched, LEFT)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    objects = [RANK]
    if RANK == 0:
        dist.send(small, 1, tag=7)
        dist.recv_object_list(objects, 1)
    elif RANK == 1:
        dist.recv(small, 0, tag=7)
        dist.send_object_list(["from rank 1"], 0)
    return batched, small, objects


def ddp(device):
    plain = nn.parallel.DistributedDataParallel(new_model(device), bucket_cap_mb=0.001)
    hooked = nn.parallel.DistributedDataParallel(new_model(device), find_unused_parameters=True)
    hooked.register_comm_hook(None, default_hooks.allreduce_hook)
    return train(plain, device), train(hooked, device)


def ddp_with_sparse_gradients(device):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Embedding(10, 3, sparse=True).to(device))
    model(torch.tensor([0, RANK, 2 * RANK + 1], device=device)).square().sum().backward()
    return model.module.weight.grad.to_dense()


def fsdp2(device):
    model, mesh = new_model(device), init_device_mesh(device, (SIZE,))
    for module in [model[0], model[2], model]:
        fully_shard(module, mesh=mesh)
    return train(model, device)


def dtensor(device):
    mesh = init_device_mesh(device, (SIZE,))
    rows = distribute_tensor(sample(device, 7, 12), mesh, [Shard(0)])
    columns = rows.redistribute(mesh, [Shard(1)])
    scattered = DistributedTensor.from_local(sample(device, 6, 2), mesh, [Partial()]).redistribute(mesh, [Shard(0)])
    product = (columns @ columns.t()).redistribute(mesh, [Replicate()])
    model = parallelize_module(new_model(device), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return [each.to_local() + 0 for each in [columns, scattered, product]], train(model, device, seed=0)


def pipeline(device):
    layers, losses = new_model(device), []
    stage = PipelineStage(layers, RANK, SIZE, torch.device(device))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    inputs = [sample(device, 8, 12)] if RANK == 0 else []
    schedule.step(*inputs, **({"target": sample(device, 8, 12), "losses": losses} if RANK == SIZE - 1 else {}))
    return losses, [each.grad for each in layers.parameters()]


def beyond_gloo(device):
    """Calls that Gloo lacks in some releases, against their definitions."""
    everyone = [sample(device, SIZE, 4, seed=rank) for rank in range(SIZE)]
    dist.all_reduce(data := everyone[RANK].clone(), dist.ReduceOp.AVG)
    torch.testing.assert_close(data, sum(everyone) / SIZE)
    dist.reduce_scatter_tensor(data := sample(device, 4), everyone[RANK], dist._make_nccl_premul_sum(0.25))
    torch.testing.assert_close(data, sum(everyone)[RANK] / 4)
    dist.all_to_all(parts := list(sample(device, SIZE, 4)), list(everyone[RANK]))
    torch.testing.assert_close(parts, [each[RANK] for each in everyone])
    dist.all_gather(parts := [sample(device, rank) for rank in range(SIZE)], everyone[RANK][0, :RANK])
    torch.testing.assert_close(parts, [each[0, :rank] for rank, each in enumerate(everyone)])
    # DTensor takes this route only on a GPU.
    data = torch.ops._dtensor.shard_dim_alltoall(everyone[RANK], 1, 0, dist.group.WORLD.group_name)
    torch.testing.assert_close(data, torch.cat(everyone, 1)[RANK : RANK + 1])
    # Gloo reduces the gaps too.
    dist.all_reduce((data := everyone[RANK].clone())[:, ::2])
    torch.testing.assert_close([data[:, ::2], data[:, 1::2]], [sum(everyone)[:, ::2], everyone[RANK][:, 1::2]])

    # The package's own calls, on tensors.
    with allfold.Communicator.world() as comm:
        assert (comm.rank, comm.size) == (RANK, SIZE)
        comm.all_reduce(data := torch.full((3,), RANK + 1, dtype=torch.bfloat16, device=device))
        assert data.tolist() == [SIZE * (SIZE + 1) / 2] * 3
        if device == "cpu":
            heap = allfold.Heap(comm)
            shared = heap.allocate(2, torch.bfloat16)
            torch.from_dlpack(shared.peer(RIGHT)).fill_(RANK)
            heap.barrier()
            assert torch.from_dlpack(shared).tolist() == [LEFT] * 2


def assert_same(ours, theirs):
    if isinstance(ours, list | tuple):
        for own, other in zip(ours, theirs, strict=True):
            assert_same(own, other)
    elif isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours.detach().cpu(), theirs.detach())
    else:
        assert ours == theirs


COMPARED = [
    collectives,
    functional_collectives,
    subgroups,
    sends,
    ddp,
    fsdp2,
    dtensor,
    pipeline,
    ddp_with_sparse_gradients,
]


def main(device="cpu", *names):
    cases = [case for case in [*COMPARED, beyond_gloo] if not names or case.__name__ in names]
    store, timeout = next(dist.rendezvous("env://"))[0], timedelta(seconds=int(os.getenv("ALLFOLD_TIMEOUT", "300")))

    def start(backend, name):
        dist.init_process_group(
            backend, store=dist.PrefixStore(name, store), rank=RANK, world_size=SIZE, timeout=timeout
        )

    if device == "cuda":
        # Otherwise a device mesh would choose each rank's GPU.
        torch.cuda.init()
    failed = False
    for case in cases:
        # Each case has groups of its own, so that one failure leaves the others to run.
        try:
            start("allfold", case.__name__)
            actual = case(device)
            dist.barrier()
            if case in COMPARED:
                dist.destroy_process_group()
                start("gloo", f"{case.__name__} on Gloo")
                expected = case("cpu")
                dist.barrier()
                assert_same(actual, expected)
            print(f"rank {RANK}: {case.__name__} passed\n", end="", flush=True)
        except Exception:  # noqa: BLE001
            failed = True
            print(f"rank {RANK}: {case.__name__} FAILED\n{traceback.format_exc()}", end="", flush=True)
        if dist.is_initialized():
            dist.destroy_process_group()
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
