"""One call of PyTorch's, as allfold's calls on contiguous arrays and the copies around them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._native import Collectives, Request, _RawArray

_DTYPE_NAMES = {
    getattr(torch, name): name
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    )
}
# A type that allfold cannot reduce is still moved, as integers of its size.
_NAMES_BY_SIZE = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64"}
# A subclass may have no memory of its own.
_PLAIN_CLASSES = (Tensor, torch.nn.Parameter)


def gpu_of(tensor: Tensor) -> int | None:
    """The number of the tensor's GPU, or None if it is on the host."""
    if tensor.is_cpu:
        return None
    if tensor.is_cuda:
        return tensor.get_device()
    raise ValueError(f"allfold takes tensors on a CPU, or on a CUDA or ROCm GPU, but not on {tensor.device}")


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its elements one after another."""
    return type(tensor) in _PLAIN_CLASSES and tensor.is_contiguous() and not tensor.is_conj()


def check_reducible(tensor: Tensor) -> None:
    if tensor.dtype not in _DTYPE_NAMES:
        raise TypeError(f"allfold cannot reduce tensors of {tensor.dtype}")


def as_array(tensor: Tensor) -> _RawArray:
    """The memory of a plain tensor."""
    name = _DTYPE_NAMES.get(tensor.dtype) or _NAMES_BY_SIZE[tensor.element_size()]
    return _RawArray(tensor.data_ptr(), tensor.numel(), name, gpu_of(tensor), tensor)


def _copy(target: Tensor, source: Tensor) -> None:
    # This mode can write any tensor on any thread: parameters, and those that were made for inference.
    with torch.inference_mode():
        target.copy_(source)


def _flat_like(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """An uninitialised tensor with room for all of `tensors`, and its part for each."""
    first = tensors[0]
    for tensor in tensors:
        if tensor.layout != torch.strided:
            raise TypeError(f"of all collectives only all_reduce takes a sparse tensor, but this is {tensor.layout}")
        if tensor.dtype != first.dtype:
            raise TypeError(f"the tensors of a list must have one type, but have {first.dtype} and {tensor.dtype}")
        if tensor.device != first.device:
            raise ValueError(f"the tensors of a list must be on one device, not on {first.device} and {tensor.device}")
    counts = [tensor.numel() for tensor in tensors]
    flat = torch.empty(sum(counts), dtype=first.dtype, device=first.device)
    return flat, [part.view(tensor.shape) for part, tensor in zip(flat.split(counts), tensors)]


class Call:
    """Collects what a call needs until it is complete. Tensors that are not plain go through a copy."""

    def __init__(self, comm: Collectives[Request | None], stream: int | None = None) -> None:
        # The communicator in its blocking or its non-blocking form.
        self.comm = comm
        self.stream = stream
        self.requests: list[Request] = []
        # The caller's tensors that it uses.
        self.tensors: list[Tensor] = []
        self._final_steps: list[Callable[[], None]] = []

    def input(self, *tensors: Tensor, factor: float | Tensor | None = None) -> _RawArray:
        """An array with the elements of `tensors`, each multiplied by `factor`."""
        self.tensors += tensors
        if len(tensors) == 1 and factor is None and is_plain(tensors[0]):
            return as_array(tensors[0])
        flat, parts = _flat_like(tensors)
        for part, tensor in zip(parts, tensors):
            _copy(part, tensor)
        if factor is not None:
            flat.mul_(factor)
        return as_array(flat)

    def output(self, *tensors: Tensor) -> _RawArray:
        """An array whose elements end up in `tensors`."""
        self.tensors += tensors
        if len(tensors) == 1 and is_plain(tensors[0]):
            return as_array(tensors[0])
        flat, parts = _flat_like(tensors)

        def copy_out() -> None:
            for tensor, part in zip(tensors, parts):
                _copy(tensor, part)

        self.finally_do(copy_out)
        return as_array(flat)

    def started(self, request: Request | None) -> None:
        """Takes what a method of `comm` has returned."""
        if request is not None:
            self.requests.append(request)

    def finally_do(self, step: Callable[[], None]) -> None:
        self._final_steps.append(step)

    def finish(self) -> None:
        """Runs the final steps, once the requests are complete. On a GPU, they follow in stream order."""
        for step in self._final_steps:
            step()
