"""Finds the GPU stream of a call. It imports no GPU library, and only asks those that the program has imported."""

import sys
from typing import Any


def handle_of(stream: Any, gpu: int, array: object) -> int:
    """The cudaStream_t or hipStream_t of `stream`. For None, that of the current stream on `gpu`."""
    if stream is None:
        return _current(gpu, array)
    if isinstance(stream, int) and stream >= 0:
        return stream
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise TypeError(f"stream must be a stream of PyTorch's or CuPy's, or a stream's address, not {stream!r}")


def _current(gpu: int, array: object) -> int:
    """The current stream in the library of `array`. Without one, in any library that has left the default stream."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        return int(cupy.cuda.get_current_stream(gpu).ptr)
    if torch is not None and torch.cuda.is_initialized():
        handle = int(torch.cuda.current_stream(gpu).cuda_stream)
        if handle != 0 or isinstance(array, torch.Tensor):
            return handle
    return 0 if cupy is None else int(cupy.cuda.get_current_stream(gpu).ptr)
