"""Continuous batching: one language model serves requests that come and go."""

import asyncio
import contextlib
import os
import queue
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from . import _errors, _native
from ._decoder import Token, _dense_bias, _generation, _ids, _opening, _token
from ._errors import InvalidArgument
from ._options import Path, SessionOptions
from ._providers import Provider

_Waiters = list[asyncio.Future[None]]


def _wake(waiters: _Waiters) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)


def _wake_loops(due: _Waiters) -> None:
    """Each event loop is woken once for all the tokens of a step."""
    by_loop = defaultdict(list)
    for waiter in due:
        by_loop[waiter.get_loop()].append(waiter)
    due.clear()
    for loop, waiters in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(_wake, waiters)


def _shut_down(handle: "_native.Scheduler", thread: threading.Thread, process: int) -> None:
    if process == os.getpid():
        _native.stop_scheduler(handle)
        if thread is not threading.current_thread():
            thread.join()


class Request:
    """Gives its tokens to one reader as they come, in `for` or `async for`.

    The loop raises the error that ended the request, if any. Leaving it early cancels the request.
    """

    def __init__(self, scheduler: "Scheduler") -> None:
        self.id = 0
        self.tokens: list[int] = []
        """The new ids so far, which may be more than the loop has given."""
        self._scheduler = scheduler
        self._queue: queue.SimpleQueue[Token | None] = queue.SimpleQueue()
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._error: BaseException | None = None
        self._has_ended = False

    def cancel(self) -> None:
        """Makes the loop raise Cancelled, unless the request has ended. Any thread may call it."""
        if not self._has_ended and self._scheduler._process == os.getpid():
            _native.cancel_request(self._scheduler._handle, self.id)

    def result(self) -> list[int]:
        """Waits for the end, and gives all the new ids."""
        deque(self, maxlen=0)
        return self.tokens

    def __iter__(self) -> Generator[Token, None, None]:
        self._scheduler._check_process()
        try:
            while token := self._queue.get():
                yield token
        finally:
            self.cancel()
        self._finish()

    async def __aiter__(self) -> AsyncGenerator[Token, None]:
        self._scheduler._check_process()
        try:
            while token := await self._next():
                yield token
        finally:
            self.cancel()
        self._finish()

    async def _next(self) -> Token | None:
        while self._queue.empty():
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            if self._queue.empty():
                await waiter
        return self._queue.get_nowait()

    def _finish(self) -> None:
        self._queue.put(None)  # for a later loop
        if self._error:
            raise self._error

    # The scheduler's thread calls the rest.

    def _put(self, token: Token | None) -> None:
        self._queue.put(token)
        while self._waiters:
            self._scheduler._due.append(self._waiters.pop())

    def _on_token(self, *members: Any) -> None:
        token = _token(*members)
        self.tokens.append(token.id)
        self._put(token)

    def _on_bias(
        self, bias: Callable[[list[int]], ArrayLike | None], _id: int, count: int
    ) -> bytes | bool | None:
        try:
            return _dense_bias(bias(self.tokens), count)
        except BaseException as error:
            self._error = error
            return False

    def _on_end(self, status: int, message: str) -> None:
        if status and not self._error:
            self._error = _errors.from_status(status, message)
        self._has_ended = True
        self._put(None)


class Scheduler:
    """A language model that serves many requests at once, on a thread of its own.

    The arguments are those of `Decoder`, but `batch` is the most requests that run at once (0: 64),
    `chunk` is the most prompt tokens that a step takes along, and the cache is paged.
    """

    def __init__(
        self,
        path: Path,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        **options: Any,
    ) -> None:
        options = {"batch": 0, "kv_cache": "paged", **options}
        self._handle = _native.open_scheduler(*_opening(path, sess_options, providers, **options))
        self._process = os.getpid()
        self._due: _Waiters = []
        thread = threading.Thread(
            target=_native.serve,
            args=(self._handle, partial(_wake_loops, self._due)),
            name="graphexec scheduler",
            daemon=True,
        )
        thread.start()
        self._close = weakref.finalize(self, _shut_down, self._handle, thread, self._process)

    def _check_process(self) -> None:
        if self._process != os.getpid():
            raise InvalidArgument("a forked child cannot use its parent's scheduler; open another")

    def submit(
        self,
        prompt: ArrayLike,
        max_tokens: int | None = None,
        *,
        bias: Mapping[int, float] | Callable[[list[int]], ArrayLike | None] | None = None,
        **settings: Any,
    ) -> Request:
        """Queues a request to continue these token ids. Any thread may call it, and it never waits.

        The settings are those of `Decoder.generate`. A `bias` function gets the request's new ids
        so far, on the scheduler's thread, and may be asked twice about one token.
        """
        self._check_process()
        request = Request(self)
        ids = _ids("the prompt", prompt).tobytes()
        asked = _generation(max_tokens, bias=bias, **settings)
        if max_tokens == 0:
            request._on_end(0, "")
            return request
        on_bias = partial(request._on_bias, bias) if callable(bias) else None
        request.id = _native.submit(
            self._handle, ids, request._on_token, on_bias, request._on_end, asked
        )
        return request

    def counts(self) -> dict[str, int]:
        """Its `steps`, `step_tokens`, `prompt_tokens`, `packed_tokens` and `preemptions` so far."""
        self._check_process()
        return _native.scheduler_counts(self._handle)

    def close(self) -> None:
        """Cancels the requests that are left, and frees the model."""
        self._close()

    def __enter__(self) -> "Scheduler":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
