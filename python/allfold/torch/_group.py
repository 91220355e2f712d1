"""A process group's communicator, and where its calls run: on the caller's thread or stream, or beside them."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _store
from ._call import Call, gpu_of
from ._progress import ProgressThread
from ._work import BatchWork, FinishedWork, GpuWork, HostWork

# How long an ending group waits for calls that nobody has waited for, before it aborts them.
_GRACE_SECONDS = 2.0

# The groups that have not been shut down, and those of them with transfers that have not been launched.
_live: set[Group] = set()
_deferring: set[Group] = set()


class Transfer(NamedTuple):
    """A send or a receive of a GPU tensor."""

    is_send: bool
    tensor: Tensor
    peer: int


class Group:
    """One rank's state for a process group.

    With `defers_gpu_transfers`, sends and receives on a GPU are collected until the first wait or the next other
    call, and then launched together. One after another, they could wait for each other. `finished` is what a call
    returns if it is not asynchronous.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        *,
        defers_gpu_transfers: bool = False,
        finished: dist.Work | None = None,
    ) -> None:
        self.comm = _store.join(store, rank, size, timeout.total_seconds() or None)
        self.finished = finished
        self._non_blocking = self.comm.non_blocking()
        # Collectives complete in order, but a receive may stay pending for long. So each kind has its own thread.
        self._threads: dict[str, ProgressThread] = {}
        self._lock = threading.Lock()
        # The stream for asynchronous calls on the GPU.
        self._stream: torch.cuda.Stream | None = None
        self._defers_gpu_transfers = defers_gpu_transfers
        self._batch: BatchWork | None = None
        self._transfers: list[Transfer] = []
        _live.add(self)

    def run(
        self,
        body: Callable[[Call], None],
        tensor: Tensor | None,
        result: list[Tensor],
        is_async: bool,
        kind: str = "collective",
    ) -> dist.Work | None:
        """Makes the calls of `body`, on the device of `tensor`. They write `result`."""
        if _deferring:
            _launch_deferred()
        gpu = None if tensor is None else gpu_of(tensor)
        if gpu is None:
            work = self._run_on_host(body, result, is_async, kind)
        else:
            work = self._run_on_gpu(body, gpu, result, is_async)
        if work is None:
            return self.finished
        if self._batch is not None:
            self._batch.parts.append(work)
        return work

    def is_idle(self) -> bool:
        """Whether a blocking call on the host may bypass `run`."""
        return not _deferring

    def _run_on_host(
        self, body: Callable[[Call], None], result: list[Tensor], is_async: bool, kind: str
    ) -> dist.Work | None:
        # A future's callback runs on the progress thread, and may wait for the future of a call that it makes.
        if not is_async or (kind == "collective" and isinstance(threading.current_thread(), ProgressThread)):
            call = Call(self.comm)
            body(call)
            call.finish()
            return FinishedWork(result) if is_async else None
        call = Call(self._non_blocking)
        body(call)
        with self._lock:
            if kind not in self._threads:
                self._threads[kind] = ProgressThread()
            thread = self._threads[kind]
        work = HostWork(call, result, thread.hurry)
        thread.add(work)
        return work

    def use_gpu(self, gpu: int) -> torch.cuda.Stream:
        """The stream for asynchronous calls. The first call is collective."""
        if self._stream is None or self._stream.device_index != gpu:
            self.comm.use_gpu(gpu)
            self._stream = torch.cuda.Stream(gpu, priority=-1)
        return self._stream

    def _run_on_gpu(
        self, body: Callable[[Call], None], gpu: int, result: list[Tensor], is_async: bool
    ) -> dist.Work | None:
        side, current = self.use_gpu(gpu), torch.cuda.current_stream(gpu)
        if not is_async:
            call = Call(self.comm, current.cuda_stream)
            body(call)
            call.finish()
            return None
        side.wait_stream(current)
        with torch.cuda.stream(side):
            call = Call(self.comm, side.cuda_stream)
            body(call)
            call.finish()
        for tensor in call.tensors:
            # Otherwise the allocator could give its memory to another tensor before the call has run.
            tensor.record_stream(side)
        return GpuWork(side, result)

    def transfer_on_gpu(self, transfer: Transfer) -> dist.Work:
        """Launches a send or a receive, or adds it to the batch."""
        is_alone = self._batch is None
        # The transfer must follow the work on this stream, whichever is current at the launch.
        gpu = transfer.tensor.get_device()
        self.use_gpu(gpu).wait_stream(torch.cuda.current_stream(gpu))
        batch = self._batch or self.start_batch()
        self._transfers.append(transfer)
        if self._defers_gpu_transfers:
            _deferring.add(self)
        elif is_alone:
            self.end_batch()
        return batch

    def start_batch(self) -> BatchWork:
        """From now on the calls are parts of one Work, and transfers on a GPU wait for `end_batch`."""
        self._batch = BatchWork(_launch_deferred)
        return self._batch

    def end_batch(self) -> BatchWork:
        batch, transfers = self._batch or BatchWork(_launch_deferred), self._transfers
        self._batch, self._transfers = None, []

        def body(call: Call) -> None:
            sends = [(call.input(each.tensor), each.peer) for each in transfers if each.is_send]
            recvs = [(call.output(each.tensor), each.peer) for each in transfers if not each.is_send]
            call.comm.send_recv(sends, recvs, stream=call.stream)

        if transfers:
            tensors = [each.tensor for each in transfers]
            work = self._run_on_gpu(body, tensors[0].get_device(), tensors, is_async=True)
            assert work is not None
            batch.parts.append(work)
        return batch

    def synchronize_gpu(self) -> None:
        """Waits for the calls on the GPU, and raises if one has failed."""
        _launch_deferred()
        if self._stream is not None:
            self.comm.synchronize(self._stream.cuda_stream)
            self.comm.synchronize(torch.cuda.current_stream(self._stream.device).cuda_stream)

    def stop_threads(self) -> None:
        threads, self._threads = self._threads.values(), {}
        for thread in threads:
            thread.stop()
        for thread in threads:
            thread.join(_GRACE_SECONDS)
            if thread.is_alive():
                self.comm.abort()
                thread.join()

    def shut_down(self) -> None:
        """Completes the collectives that are under way, and leaves the communicator."""
        _launch_deferred()
        if thread := self._threads.get("collective"):
            thread.stop()
            thread.join()
        self.stop_threads()
        _live.discard(self)
        self.comm.close()


def _launch_deferred() -> None:
    while _deferring:
        _deferring.pop().end_batch()


@atexit.register
def _stop_all_threads() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    for group in list(_live):
        group.stop_threads()
