"""The sum of sparse tensors, which DDP needs for the gradients of sparse embeddings."""

import torch
from torch import Tensor

from ._call import Call


def all_reduce_sparse(call: Call, tensor: Tensor, size: int) -> None:
    """Every rank gathers all entries and adds them, in rank order. `call` must be blocking."""
    own = tensor.coalesce()
    entries = torch.empty(size, dtype=torch.int64)
    call.comm.all_gather(call.input(torch.tensor([own._nnz()])), call.output(entries))

    def gather_rows(rows: Tensor) -> Tensor:
        gathered = rows.new_empty(int(entries.sum()), *rows.shape[1:])
        counts = (entries * rows.shape[1:].numel()).tolist()
        call.comm.all_gather_v(call.input(rows), call.output(gathered), counts, stream=call.stream)
        return gathered

    indices, values = gather_rows(own.indices().t()).t(), gather_rows(own.values())
    with torch.no_grad():
        tensor.copy_(torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=True).coalesce())
