"""Runs that are queued, and whose results are asked for later."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

from . import _locks, _native
from ._errors import Error

# One is copied in while one runs and one is copied out. Each holds an executor's working memory.
MOST_UNDER_WAY = 3


class QueuedRun:
    """What `InferenceSession.submit` gives. Dropping it waits for the run."""

    def __init__(self, outputs: list[Any], started: object) -> None:
        self._outputs = outputs
        self._started: object | None = started
        self._failure: Error | None = None
        self._lock = _locks.Lock()

    def done(self) -> bool:
        """Whether `result` would not have to wait for the device."""
        started = self._started
        return started is None or _native.is_done(started)

    def result(self) -> list[Any]:
        """Waits for the run, and gives its outputs or raises its fault."""
        self._finish()
        if self._failure:
            raise self._failure
        return list(self._outputs)

    def _finish(self) -> None:
        with self._lock:
            started = self._started
            try:
                if started is not None:
                    _native.finish(started)
            except Error as error:
                self._failure = error.with_traceback(None)
            finally:
                self._started = None


class Queue:
    """A session's runs that are under way, the oldest first."""

    def __init__(self) -> None:
        self._runs: deque[weakref.ref[QueuedRun]] = deque()
        self._lock = _locks.Lock()

    def make_room(self) -> None:
        with self._lock:
            while len(self._runs) >= MOST_UNDER_WAY:
                if oldest := self._runs.popleft()():
                    oldest._finish()

    def add(self, run: QueuedRun) -> QueuedRun:
        self._runs.append(weakref.ref(run))
        return run
