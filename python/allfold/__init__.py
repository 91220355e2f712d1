"""Collectives, one-sided communication and distributed linear algebra, for programs that run as many ranks.

    import allfold, numpy

    world = allfold.Communicator.world()
    total = numpy.array([world.rank + 1.0])
    world.all_reduce(total)

A rank that dies, leaves or disagrees is an `allfold.Error` that names it, never a hang. `allfold.linalg` has the
matrices, and `allfold.torch` the back end for torch.distributed.
"""

from . import linalg
from ._native import (
    Collectives,
    Communicator,
    DeviceHeap,
    Error,
    Heap,
    NonBlocking,
    Request,
    Symmetric,
    View,
    __version__,
    unique_id,
)

__all__ = [
    "Collectives",
    "Communicator",
    "DeviceHeap",
    "Error",
    "Heap",
    "NonBlocking",
    "Request",
    "Symmetric",
    "View",
    "__version__",
    "linalg",
    "unique_id",
]
