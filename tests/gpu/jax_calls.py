"""JAX's collectives on allfold, between two processes that share GPU 0. Preload libnccl.so.2."""

import os
import socket
from collections.abc import Callable
from typing import Any

from two_ranks import run_two_ranks


def collectives(rank: int) -> None:
    import jax
    import numpy
    from jax import lax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    jax.distributed.initialize(os.environ["COORDINATOR"], num_processes=2, process_id=rank, local_device_ids=[0])
    mesh, by_rank = Mesh(jax.devices(), ("ranks",)), PartitionSpec("ranks")

    for count in (8, 1_000_000):
        inputs = [numpy.arange(count, dtype=numpy.float32) + 1000 * each for each in range(2)]
        halves = [numpy.split(each, 2)[rank] for each in inputs]
        cases: dict[str, tuple[Callable[[Any], Any], Any]] = {
            "psum": (lambda x: lax.psum(x, "ranks"), inputs[0] + inputs[1]),
            "all_gather": (lambda x: lax.all_gather(x, "ranks", tiled=True), numpy.concatenate(inputs)),
            "ppermute": (lambda x: lax.ppermute(x, "ranks", [(0, 1), (1, 0)]), inputs[1 - rank]),
            "all_to_all": (lambda x: lax.all_to_all(x, "ranks", 0, 0, tiled=True), numpy.concatenate(halves)),
        }
        sharded = jax.make_array_from_process_local_data(NamedSharding(mesh, by_rank), inputs[rank])
        for name, (collective, expected) in cases.items():
            compiled = jax.jit(jax.shard_map(collective, mesh=mesh, in_specs=by_rank, out_specs=by_rank))
            for _ in range(3):
                numpy.testing.assert_array_equal(compiled(sharded).addressable_data(0), expected, name)
        print(f"JAX {jax.__version__}: {', '.join(cases)} of {count} elements are right")


def main() -> None:
    if "RANK" in os.environ:
        return collectives(int(os.environ["RANK"]))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endings = run_two_ranks(COORDINATOR=f"127.0.0.1:{port}", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert all(ending.status == 0 and "allfold: " not in ending.output for ending in endings)


if __name__ == "__main__":
    main()
