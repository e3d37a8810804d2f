"""One model, and an executor for each thread that is running it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from . import _native, _tensor, _values
from ._errors import Cancelled, Error, InvalidArgument
from ._options import RunOptions, RunSettings
from ._tensor import Tensor

Result = TypeVar("Result")
Place = Callable[[int, int, tuple[int, ...]], Tensor | None]


class _Unordered(Exception):
    """An executor on a stream of its own was given memory that another stream may be writing."""


class Inputs:
    """Describes the values that are not plain arrays, for executors with these settings."""

    def __init__(self, model: _native.Model, settings: RunSettings) -> None:
        self.ports = [(name, declared) for name, declared, *_ in _native.ports(model)[0]]
        self.device = settings.cuda_device
        self.stream = settings.cuda_stream

    def read(self, value: Any, index: int) -> Tensor | None:
        name, declared = self.ports[index]
        try:
            return _values.describe(value, declared, self.stream or _tensor.DEFAULT_STREAM)
        except Error as error:
            raise type(error)(f"input {name!r}: {error}") from None
        except (ValueError, TypeError, OverflowError, BufferError) as error:
            raise InvalidArgument(f"input {name!r}: {error}") from error

    def __call__(self, value: Any, index: int) -> Tensor | None:
        tensor = self.read(value, index)
        if tensor and tensor.memory == _tensor.CUDA:
            if tensor.device != self.device:
                where = f"on GPU {tensor.device}, but the session is on GPU {self.device}"
                raise InvalidArgument(f"input {self.ports[index][0]!r} is {where}")
            if not self.stream:
                raise _Unordered
        return tensor


class Pool:
    """Executors start on streams of their own, so that threads and sessions overlap on the GPU.

    Once the application hands over GPU memory, they move to CUDA's default stream, which orders
    them with the work that other libraries queue.
    """

    def __init__(self, model: _native.Model, settings: RunSettings) -> None:
        self.model = model
        self.settings = settings
        self.idle = [self._open()]
        self.backends = _native.backends(self.idle[0][0])
        _pools.add(self)

    def _open(self) -> tuple[_native.Executor, Inputs]:
        settings = self.settings
        return _native.open_executor(self.model, settings), Inputs(self.model, settings)

    def use_default_stream(self) -> None:
        if not self.settings.cuda_stream:
            self.settings = self.settings._replace(cuda_stream=_tensor.DEFAULT_STREAM)
            self.idle = []

    def call(
        self,
        work: Callable[..., Result],
        feed: dict[str, Any],
        outputs: tuple[int, ...],
        place: Place | None = None,
        options: RunOptions | None = None,
    ) -> Result:
        """Calls _native.run or _native.plan with an executor that no other thread has."""
        idle = self.idle
        try:
            executor, inputs = lent = idle.pop()
        except IndexError:
            executor, inputs = lent = self._open()
        try:
            if options is None:
                return work(executor, feed, inputs, outputs, place)
            return _watched(options, work, executor, feed, inputs, outputs, place)
        except _Unordered:
            pass
        finally:
            idle.append(lent)
        self.use_default_stream()
        return self.call(work, feed, outputs, place, options)

    def trim(self) -> None:
        """Keeps one of the idle executors, and has it free its working memory."""
        idle = self.idle
        try:
            lent = idle.pop()
        except IndexError:
            return
        idle.clear()
        _native.trim(lent[0])
        idle.append(lent)


def _watched(
    options: RunOptions, work: Callable[..., Result], executor: _native.Executor, *arguments: Any
) -> Result:
    with options._lock:
        options._running.append(executor)
    try:
        if options.terminate:
            raise Cancelled("the run was cancelled: RunOptions.terminate is set")
        return work(executor, *arguments)
    finally:
        with options._lock:
            options._running.remove(executor)
        if options._trims:
            _native.trim(executor)


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _forget_executors() -> None:
    """A forked child has none of their threads, and so opens its own."""
    for pool in _pools:
        pool.idle = []


os.register_at_fork(after_in_child=_forget_executors)
