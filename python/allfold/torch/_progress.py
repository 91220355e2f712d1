"""A thread that completes asynchronous calls on CPU tensors while the program computes."""

from __future__ import annotations

import threading
from collections import deque

from ._work import HostWork

# How long a call is left to its caller. Most callers wait at once, and a second thread would only be in the way.
_DELAY_SECONDS = 0.001


class ProgressThread(threading.Thread):
    """Waits for calls in the order of their start. A wait makes progress on all other calls too."""

    def __init__(self) -> None:
        super().__init__(name="allfold-progress", daemon=True)
        self._works: deque[HostWork] = deque()
        self._has_work = threading.Event()
        self._is_urgent = threading.Event()
        self._is_stopping = False
        self.start()

    def add(self, work: HostWork) -> None:
        self._works.append(work)
        if not self._has_work.is_set():
            self._has_work.set()

    def hurry(self) -> None:
        """Skips the delay."""
        self._is_urgent.set()

    def stop(self) -> None:
        """Lets the thread end once its calls are complete."""
        self._is_stopping = True
        self._has_work.set()
        self.hurry()

    def run(self) -> None:
        while self._works or not self._is_stopping:
            if not self._works:
                self._has_work.wait()
            self._is_urgent.wait(_DELAY_SECONDS)
            self._has_work.clear()
            self._is_urgent.clear()
            for _ in range(len(self._works)):
                self._works.popleft().complete()
