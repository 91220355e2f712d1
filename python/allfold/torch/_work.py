"""The handles that PyTorch gets for asynchronous calls."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._native import Error
from ._call import Call


class FinishedWork(dist.Work):
    """A call that is complete, and that has written `result`."""

    def __init__(self, result: list[Tensor]) -> None:
        super().__init__()
        self._result = result

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._result

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result(self._result)
        return future


class HostWork(dist.Work):
    """A call on CPU tensors. Whichever thread first finds its requests complete finishes it."""

    def __init__(self, call: Call, result: list[Tensor], hurry: Callable[[], None]) -> None:
        super().__init__()
        # None once it is finished.
        self._call: Call | None = call
        self._result = result
        # Says that no thread of the program's will wait for it.
        self._hurry = hurry
        self._error: Exception | None = None
        self._future: Future[None] | None = None
        self._lock = threading.Lock()

    def complete(self) -> None:
        """Waits and finishes. An error is kept for `wait` and the future."""
        call, error = self._call, None
        if call is None:
            return
        try:
            for request in call.requests:
                request.wait()
        except Error as cause:
            error = cause
        with self._lock:
            if self._call is None:
                return
            if error is None:
                try:
                    call.finish()
                except Exception as cause:  # noqa: BLE001 - `wait` raises it.
                    self._error = cause
            else:
                self._error = error
            self._call, future = None, self._future
        if future is not None:
            future.set_result(None)

    def is_completed(self) -> bool:
        call = self._call
        try:
            if call is not None and not all(request.test() for request in call.requests):
                return False
        except Error:
            pass  # `complete` gets it again.
        self.complete()
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        # PyTorch passes zero for no timeout. The group's own still applies.
        if timeout:
            poll_until(self.is_completed, timeout)
        self.result()
        return True

    def result(self) -> list[Tensor]:
        self.complete()
        if self._error is not None:
            raise self._error
        return self._result

    def get_future(self) -> Future[list[Tensor]]:
        with self._lock:
            if self._future is None:
                self._future = Future()
                if self._call is None:
                    self._future.set_result(None)
            future = self._future
        self._hurry()
        # `set_exception` would give C++ callers, such as DDP, a value. A callback that raises gives them an error.
        return future.then(lambda _: self.result())


class GpuWork(dist.Work):
    """A call that has been enqueued on `stream`. As with NCCL, waiting for it only orders the current stream."""

    def __init__(self, stream: torch.cuda.Stream, result: list[Tensor]) -> None:
        super().__init__()
        self._stream = stream
        self._event = stream.record_event()
        self._result = result

    def wait(self, timeout: timedelta | None = None) -> bool:
        torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        if timeout:
            poll_until(self.is_completed, timeout)
        return True

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def result(self) -> list[Tensor]:
        return self._result

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future(devices=[self._stream.device])
        # The future records an event on the current stream, for its consumers to wait for.
        with torch.cuda.stream(self._stream):
            future.set_result(self._result)
        return future


class BatchWork(dist.Work):
    """Several calls. `launch` starts any that have been held back, and adds them to `parts`."""

    def __init__(self, launch: Callable[[], None]) -> None:
        super().__init__()
        self._launch = launch
        self.parts: list[dist.Work] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._launch()
        for part in self.parts:
            part.wait(timeout or timedelta(0))
        return True

    def is_completed(self) -> bool:
        self._launch()
        return all(part.is_completed() for part in self.parts)

    def get_future(self) -> Future[list[Tensor]]:
        self._launch()
        if len(self.parts) == 1:
            return self.parts[0].get_future()
        self.wait()
        return FinishedWork([]).get_future()


def poll_until(is_completed: Callable[[], bool], timeout: timedelta) -> None:
    """Raises after `timeout`. The call then goes on, and can be waited for again."""
    started, seconds = time.monotonic(), timeout.total_seconds()
    while not is_completed():
        waited = time.monotonic() - started
        if waited >= seconds:
            error = Error(f"the call timed out after {seconds:g} s")
            error.kind = "Timeout"
            raise error
        time.sleep(min(waited / 10, 0.01))
