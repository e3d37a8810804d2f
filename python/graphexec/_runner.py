"""Calls the library's session, and reads the inputs for it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from . import _native, _tensor, _values
from ._errors import Cancelled, Error, InvalidArgument
from ._options import RunOptions, RunSettings
from ._tensor import Tensor

Result = TypeVar("Result")
Place = Callable[[int, int, tuple[int, ...]], Tensor | None] | dict[int, Tensor]


def unknown_port(kind: str, name: str, known: Iterable[str]) -> InvalidArgument:
    return InvalidArgument(
        f"the model has no {kind} {name!r}; it has {', '.join(map(repr, known)) or 'none'}"
    )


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


def host_inputs(
    model: _native.Model, settings: RunSettings, feed: Mapping[str, Any]
) -> tuple[Tensor | None, ...]:
    """For each of the model's inputs, the feed's value on the host, or None."""
    inputs = Inputs(model, settings._replace(cuda_stream=0))
    places = {name: index for index, (name, _) in enumerate(inputs.ports)}
    tensors: list[Tensor | None] = [None] * len(places)
    for name, value in feed.items():
        if name not in places:
            raise unknown_port("input", name, places)
        tensor = inputs.read(value, places[name])
        if tensor and tensor.memory == _tensor.CUDA:
            tensor = _tensor.moved(tensor, _tensor.HOST, 0)
        tensors[places[name]] = tensor
    return tuple(tensors)


class Runner:
    """Executors start on streams of their own, so that threads and sessions overlap on the GPU.

    Once the application hands over GPU memory, they move to CUDA's default stream, which orders
    them with the work that other libraries queue.
    """

    def __init__(self, model: _native.Model, settings: RunSettings) -> None:
        self.model = model
        self._open(settings)
        self.backends = _native.backends(self._current[0])

    def _open(self, settings: RunSettings) -> None:
        self._current = _native.open_session(self.model, settings), Inputs(self.model, settings)
        self.settings = settings

    def use_default_stream(self) -> None:
        if not self.settings.cuda_stream:
            self._open(self.settings._replace(cuda_stream=_tensor.DEFAULT_STREAM))

    def call(
        self,
        work: Callable[..., Result],
        feed: dict[str, Any],
        outputs: tuple[int, ...],
        place: Place | None = None,
        options: RunOptions | None = None,
    ) -> Result:
        """Calls _native.run, or another function that takes the same."""
        session, inputs = self._current
        try:
            if options is None:
                return work(session, feed, inputs, outputs, place)
            return _watched(options, work, session, feed, inputs, outputs, place)
        except _Unordered:
            pass
        self.use_default_stream()
        return self.call(work, feed, outputs, place, options)

    def repeat(
        self, work: Callable[..., object], feed: dict[str, Tensor], targets: dict[int, Tensor]
    ) -> None:
        """Runs on tensors that `call` has accepted, with no Python code for each of them."""
        work(self._current[0], feed, None, tuple(targets), targets)

    def trim(self) -> None:
        _native.trim(self._current[0])


def _watched(options: RunOptions, work: Callable[..., Result], *arguments: Any) -> Result:
    ticket = bytearray(struct.calcsize("P"))
    options._running[id(ticket)] = ticket
    try:
        if options.terminate:
            raise Cancelled("the run was cancelled: RunOptions.terminate is set")
        return work(*arguments, ticket, options._trims)
    finally:
        del options._running[id(ticket)]
