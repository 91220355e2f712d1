"""The Triton kernel of python_calls.py."""

import triton
import triton.language as tl


@triton.jit
def fill(data, value):  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own.
    tl.store(data + tl.arange(0, 32), value)
