"""The torch.distributed back end "allfold", for CPU and GPU tensors. Importing this module registers it.

import allfold.torch
torch.distributed.init_process_group("allfold")
"""

import torch.distributed as dist

from ._backend import NAME, create

__all__ = ["register"]


def register() -> None:
    """Registers the back end. Importing this module has done so."""
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, create, devices=["cpu", "cuda"])


register()
