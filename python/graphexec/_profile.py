"""A session's trace, as the list of events that ONNX Runtime writes."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

from . import _native, _providers
from ._errors import FileError
from ._ortvalue import OrtValue

VARIABLE = "GX_PROFILE"
_LAUNCH_TRACK = 0

# A backend; the position, name and operator of each node; and microseconds.
Launch = tuple[str, list[tuple[int, str, str]], float]


class _Span(NamedTuple):
    name: str
    thread: int
    start: int
    end: int
    launches: Sequence[Launch]


def _shape(value: Any) -> Hashable:
    if isinstance(value, OrtValue):
        value = value._held
    if hasattr(value, "shape"):
        return tuple(value.shape)
    return len(value) if isinstance(value, Sized) else None


def _reserve_file(prefix: str) -> str:
    """Of the name that ONNX Runtime would give it, but never another session's."""
    now = datetime.datetime.now()
    for later in itertools.count():
        moment = now + datetime.timedelta(milliseconds=later)
        path = f"{prefix}_{moment:%Y-%m-%d_%H-%M-%S}_{moment.microsecond // 1000:03}.json"
        with contextlib.suppress(FileExistsError), open(path, "x"):
            break
    return path


class Profile:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._origin = time.perf_counter_ns()
        self._prefix = prefix
        self._path = self._name = ""
        self._process = os.getpid()
        self._spans: list[_Span] = []
        self._launches: dict[Hashable, list[Launch]] = {}

    def create_file(self) -> None:
        try:
            self._name = _reserve_file(self._prefix)
        except OSError as error:
            raise FileError(f"the profile cannot be written: {error}") from None
        self._path = os.path.abspath(self._name)

    def _microseconds(self) -> int:
        return (time.perf_counter_ns() - self._origin) // 1000

    @contextlib.contextmanager
    def span(self, name: str, launches: Sequence[Launch] = ()) -> Iterator[None]:
        start = self._microseconds()
        yield
        thread = threading.get_native_id()
        self._spans.append(_Span(name, thread, start, self._microseconds(), launches))

    def run(
        self,
        session: _native.Session,
        feed: dict[str, Any],
        describe: Callable[..., Any],
        outputs: tuple[int, ...],
        place: Callable[..., Any] | None,
        *watch: Any,
    ) -> list[Any]:
        """As _native.run. A run is never slowed: its launches are timed before, once per shape."""
        key = outputs, frozenset((name, _shape(value)) for name, value in feed.items())
        if key not in self._launches:
            with self.span("plan_and_time_launches"):
                self._launches[key] = _native.time_launches(
                    session, feed, describe, outputs, None, *watch
                )
        with self.span("model_run", self._launches[key]):
            return _native.run(session, feed, describe, outputs, place, *watch)

    def _event(
        self, category: str, name: str, thread: int, start: int, duration: int, **details: Any
    ) -> dict[str, Any]:
        where = {"cat": category, "pid": self._process, "tid": thread}
        return where | {"dur": duration, "ts": start, "ph": "X", "name": name, "args": details}

    def _launch_event(self, launch: Launch, start: int) -> dict[str, Any]:
        """ONNX Runtime's tools take only whole microseconds."""
        backend, nodes, microseconds = launch
        position, name, _ = nodes[-1] if nodes else (-1, "copy", "")
        return self._event(
            "Node",
            f"{name}_kernel_time",
            _LAUNCH_TRACK,
            start,
            max(1, round(microseconds)),
            op_name="+".join(op for *_, op in nodes) or "Identity",
            provider=_providers.provider_names([backend])[0],
            node_index=str(position),
            nodes=[name for _, name, _ in nodes],
            backend=backend,
            microseconds=microseconds,
        )

    def _events(self) -> Iterator[dict[str, Any]]:
        free = 0  # when the track of launches is
        for span in list(self._spans):
            for launch in span.launches:
                event = self._launch_event(launch, max(free, span.start))
                free = event["ts"] + event["dur"]
                yield event
            yield self._event("Session", span.name, span.thread, span.start, span.end - span.start)

    def write(self) -> str:
        """Gives the file's name. A forked child leaves the file to its parent."""
        if os.getpid() != self._process:
            return ""
        try:
            with open(self._path, "w") as file:
                for index, event in enumerate(self._events()):
                    file.write((",\n" if index else "[\n") + json.dumps(event))
                file.write("\n]\n")
        except OSError as error:
            raise FileError(f"the profile cannot be written: {error}") from None
        return self._name
