"""Forms a communicator through a key-value store of PyTorch's."""

from __future__ import annotations

import functools
import time
from typing import TYPE_CHECKING

from ._native import Communicator, Error, unique_id

if TYPE_CHECKING:
    from torch.distributed import Store

_KEY = "allfold/unique_id"
# As in any other start-up without a timeout.
_DEFAULT_SECONDS = 300.0


def join(store: Store, rank: int, size: int, timeout: float | None) -> Communicator:
    """Joins as `rank` of the `size` that share `store`."""
    if rank == 0:
        id = unique_id()
        store.set(_KEY, id.hex())
    else:
        id = _await_id(store, rank, timeout or _DEFAULT_SECONDS)
    try:
        comm = Communicator.join(id, rank, size, timeout=timeout)
    finally:
        # torchrun's store outlives both groups and restarts, and an id serves only once.
        if rank == 0:
            store.delete_key(_KEY)
    comm.barrier()
    return comm


def join_torchrun(timeout: float | None) -> Communicator:
    """Joins all ranks that torchrun has started."""
    return join(*_torchrun_store(), timeout)


@functools.cache
def _torchrun_store() -> tuple[Store, int, int]:
    """The store, the rank and the size. Rank 0 may be the store's server, so the store is kept."""
    import torch.distributed as dist

    store, rank, size = next(dist.rendezvous("env://"))
    return dist.PrefixStore("allfold/world", store), rank, size


def _await_id(store: Store, rank: int, seconds: float) -> bytes:
    """Polls, since the store's own wait has neither our timeout nor a message that names the rank."""
    started = time.monotonic()
    # Unlike `get`, this does not block if the key is missing, or has been deleted again.
    while not (text := store.compare_set(_KEY, "", "")):
        waited = time.monotonic() - started
        if waited >= seconds:
            error = Error(f"rank {rank} has waited {seconds:g} s for rank 0 to join")
            error.kind, error.rank = "Timeout", 0
            raise error
        time.sleep(min(0.001 + waited / 10, 0.5))
    return bytes.fromhex(text.decode())
