"""Times all-reduce from Python, beside the library that allfold replaces, in one run.

    torchrun --nproc-per-node 2 all_reduce.py torch    # through torch.distributed, beside Gloo
    mpirun -n 2 python all_reduce.py numpy             # on NumPy arrays, beside mpi4py
    torchrun --nproc-per-node 16 all_reduce.py ddp     # a step of DistributedDataParallel, beside Gloo

The two take turns. A figure is the median of five rounds, on the slowest rank.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import allfold
import numpy

# In bytes of float32, from 8 B to 64 MiB.
SIZES = [8 << shift for shift in range(24)]
ROUNDS = 5


def time_calls(world: allfold.Communicator, call: Callable[[], object], repeats: int) -> float:
    """The seconds of one call."""
    world.barrier()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    seconds = numpy.array((time.perf_counter() - started) / repeats)
    world.all_reduce(seconds, "max")
    return float(seconds)


def compare(world: allfold.Communicator, *calls: Callable[[], object], seconds_per_round: float = 0.05) -> list[float]:
    """The seconds of each of `calls`."""
    for call in calls:
        time_calls(world, call, 2)
    repeats = [math.ceil(seconds_per_round / time_calls(world, call, 3)) for call in calls]
    rounds = [[time_calls(world, call, count) for call, count in zip(calls, repeats)] for _ in range(ROUNDS)]
    return [statistics.median(seconds) for seconds in zip(*rounds)]


def report(world: allfold.Communicator, other: str, times: dict[int, list[float]]) -> None:
    if world.rank != 0:
        return
    print(f"{'bytes':>9} {'allfold, us':>12} {other + ', us':>12} {'speed-up':>9}")
    for size, (ours, theirs) in times.items():
        print(f"{size:9} {ours * 1e6:12.2f} {theirs * 1e6:12.2f} {theirs / ours:9.2f}")
    ratios = [theirs / ours for ours, theirs in times.values()]
    print(f"{world.size} ranks: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


def beside_mpi4py() -> None:
    from mpi4py import MPI

    comm, times = MPI.COMM_WORLD, {}
    world = allfold.Communicator.from_mpi(comm)
    for size in SIZES:
        data = numpy.full(size // 4, 0, "float32")  # Unlike `zeros`, this touches every page.
        times[size] = compare(world, partial(world.all_reduce, data), partial(comm.Allreduce, MPI.IN_PLACE, data))
    report(world, "mpi4py", times)


def beside_gloo(times_ddp: bool) -> None:
    import allfold.torch
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    world, groups = allfold.Communicator.world(), [dist.new_group(backend=name) for name in ["allfold", "gloo"]]

    def ddp_step(group: dist.ProcessGroup) -> Callable[[], None]:
        """A perceptron with 8.4 million parameters, on 32 samples for each rank."""
        layers = [layer for _ in range(8) for layer in [torch.nn.Linear(1024, 1024), torch.nn.GELU()]]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
        optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(32, 1024)

        def step() -> None:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        return step

    if times_ddp:
        ours, theirs = compare(world, *map(ddp_step, groups), seconds_per_round=0.4)
        if world.rank == 0:
            print(f"{world.size} ranks: a DDP step takes {ours * 1e3:.1f} ms, and {theirs * 1e3:.1f} ms with Gloo")
    else:
        times = {}
        for size in SIZES:
            data = torch.zeros(size // 4)
            times[size] = compare(world, *[partial(dist.all_reduce, data, group=group) for group in groups])
        report(world, "Gloo", times)
    dist.destroy_process_group()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["numpy"]:
            beside_mpi4py()
        case ["torch" | "ddp" as mode]:
            beside_gloo(times_ddp=mode == "ddp")
        case _:
            sys.exit(__doc__)
