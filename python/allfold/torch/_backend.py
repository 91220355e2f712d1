"""The two classes as which PyTorch can take a back end that is written in Python."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as BackendBase

from .._native import Error
from ._group import Group
from ._operations import Operations
from ._work import FinishedWork, poll_until

NAME = "allfold"


class Backend(Operations, BackendBase):
    """One back end of an ordinary ProcessGroup. Older releases of PyTorch cannot call such a class."""

    supports_splitting = True

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        BackendBase.__init__(self, rank, size)
        self._group = Group(store, rank, size, timeout)
        self._options = BackendBase.Options(NAME, timeout=timeout)
        self._store = store
        self._monitored_barriers = 0

    @property
    def options(self) -> BackendBase.Options:
        return self._options

    @property
    def supports_coalescing(self) -> bool:
        # Only a GPU needs it. Without it, `batch_isend_irecv` returns a Work for each call, as with Gloo.
        return torch.cuda.is_initialized()

    def start_coalescing(self) -> None:
        self._group.start_batch()

    def end_coalescing(self) -> dist.Work:
        return self._group.end_batch()

    def getBackendName(self) -> str:
        return NAME

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """A barrier with a timeout of its own. Each rank counts its calls in the store, to tell who is missing."""
        self._monitored_barriers += 1
        count = self._monitored_barriers
        self._store.add(f"allfold/monitored_barriers/{self.rank()}", 1)
        work = self.barrier()
        assert work is not None
        try:
            poll_until(work.is_completed, opts.timeout)
            work.wait()
        except Error as cause:
            # The first rank to time out aborts the barrier for the others.
            if cause.kind not in ("Timeout", "Aborted"):
                raise
            self._group.comm.abort()
            counts = [self._store.add(f"allfold/monitored_barriers/{rank}", 0) for rank in range(self.size())]
            missing = [rank for rank, theirs in enumerate(counts) if theirs < count]
            if not missing:
                raise
            names = ", ".join(f"rank {rank}" for rank in missing)
            error = Error(f"{names} did not reach monitored_barrier in {opts.timeout.total_seconds():g} s")
            error.kind, error.rank = "Timeout", missing[0]
            raise error from None

    def split(self, store: dist.Store, ranks: list[int], options: BackendBase.Options | None) -> Backend | None:
        """The members form a new job, since that can have another timeout. The other ranks take no part."""
        if self.rank() not in ranks:
            return None
        timeout = (options or self._options)._timeout
        return Backend(dist.PrefixStore(str(ranks), store), ranks.index(self.rank()), len(ranks), timeout)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A rank that is in no new group has nothing to do."""


class ProcessGroup(Operations, dist.ProcessGroup):
    """A whole ProcessGroup, for the releases of PyTorch in which Python cannot subclass Backend."""

    # With this, `init_process_group(device_id=...)` calls `eager_connect_single_device`.
    supports_splitting = True
    supports_coalescing = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        dist.ProcessGroup.__init__(self, rank, size)
        # `batch_isend_irecv` does not tell this class where a batch ends, and C++ callers cannot be given None.
        self._group = Group(store, rank, size, timeout, defers_gpu_transfers=True, finished=FinishedWork([]))
        self._store = store
        self._name = self._description = ""

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Backend | ProcessGroup:
    """The factory that PyTorch calls for each group."""
    # pybind11 gives a class that has no constructor a slot wrapper, which raises.
    can_subclass_backend = type(BackendBase.__init__) is not type(object.__init__)
    return (Backend if can_subclass_backend else ProcessGroup)(store, rank, size, timeout)
