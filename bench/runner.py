"""The one way in which a row is run: prepare it, check each side, then time each side."""

import math
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from models import compare, reference
from models.layout import Array
from models.program import Failure

from . import timing
from .case import IN_TURNS, OURS, Case, Place, Side
from .machine import Machine, Steps, Worker
from .results import TOOK_TURNS, Row


def _expected_file(place: Place) -> Path:
    return place.folder / "expected.npz"


def expected_outputs(place: Place) -> list[Array]:
    with np.load(_expected_file(place)) as arrays:
        return list(arrays.values())


def _widened(arrays: Sequence[Array]) -> list[Array]:
    return [array.astype(np.float32) if array.dtype.kind == "f" else array for array in arrays]


def _prepare(case: Case, place: Place) -> Iterator[None]:
    shutil.rmtree(place.folder, ignore_errors=True)
    place.folder.mkdir(parents=True)
    expected = _widened(case.prepare(place))
    if not all(np.isfinite(array).all() and array.any() for array in expected):
        raise Failure("an expected output is all zeros or not finite, so it would check nothing")
    draft = place.folder / "draft.npz"
    np.savez(draft, *expected)
    draft.rename(_expected_file(place))
    yield


def _side_steps(case: Case, side: Side, place: Place) -> Iterator[Any]:
    """Yields the engine's version, then how its outputs compare, then its figures."""
    ready = side.open(place)
    yield ready.version
    if ready.outputs is None:
        yield compare.Outcome(None)
    else:
        limit = case.limit or math.inf
        if side.name != OURS:
            # A peer's default may be TF32, which has the fraction of fp16.
            limit = max(limit, reference.FLOAT16_TOLERANCE)
        yield compare.judge(_widened(ready.outputs), expected_outputs(place), limit)
    yield ready.measure()


class _Entrant:
    """A side on its way to figures. A failure ends it, and is kept as its problem."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self.worker: Worker | None = None
        self.figures: dict[str, Any] = {}
        self.problem = ""
        self.is_timed = False

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.worker, self.problem = None, str(failure)

    def check(self, timeout: float) -> None:
        if self.worker:
            with self.noting():
                if version := self.worker.result(timeout):
                    self.figures["version"] = version
                outcome = self.worker.next_result(timeout)
                if outcome.error is not None and math.isfinite(outcome.error):
                    self.figures["error"] = outcome.error
                if outcome.complaint:
                    self.figures["is_wrong"] = True
                    self.problem = f"wrong: {outcome.complaint}"

    def time(self, timeout: float) -> None:
        if self.worker:
            with self.noting():
                self.figures |= self.worker.next_result(min(timeout, timing.MOST_SECONDS))
                self.is_timed = True

    def rank(self) -> tuple[bool, bool, float]:
        return not self.is_timed, bool(self.problem), self.figures.get("ms", 0)


class Runner:
    def __init__(self, machine: Machine, timeout: float, keep: bool) -> None:
        self.machine = machine
        self.timeout = timeout
        self.keep = keep
        self.began = time.monotonic()

    def _say(self, place: Place, text: str) -> None:
        name = f"{place.folder.parent.name}/{place.folder.name}"
        print(f"{time.monotonic() - self.began:4.0f} s  {name}: {text}", file=sys.stderr)

    def _race(
        self, case: Case, place: Place, entrants: Sequence[_Entrant], workers: list[Worker]
    ) -> None:
        def start(steps: Steps) -> Worker:
            workers.append(self.machine.start(steps))
            return workers[-1]

        early = [entrant for entrant in entrants if not entrant.side.needs_files]
        late = [entrant for entrant in entrants if entrant.side.needs_files]
        for entrant in early:
            entrant.worker = start(partial(_side_steps, case, entrant.side, place))
        if not (self.keep and _expected_file(place).exists()):
            writer = start(partial(_prepare, case, place))
            writer.result(self.timeout)
            self.machine.end([writer])
            self._say(place, "written")
        # Compiling is the slow part. The other sides start after it, to hold memory only briefly.
        for entrant in early:
            entrant.check(self.timeout)
        for entrant in late:
            entrant.worker = start(partial(_side_steps, case, entrant.side, place))
        for entrant in late:
            entrant.check(self.timeout)
        self._say(place, "checked")
        with self.machine.alone(workers):
            for entrant in entrants:
                entrant.time(self.timeout)

    def run(self, case: Case, place: Place, device: str, peers: Sequence[str]) -> Row:
        """Several threads may call this at once."""
        row = Row(place.backend, device)
        entrants = [_Entrant(side) for side in case.sides if side.name in (OURS, *peers)]
        workers: list[Worker] = []
        try:
            self._race(case, place, entrants, workers)
        except Failure as failure:
            row.problems.append(f"preparing: {failure}")
        finally:
            self.machine.end(workers)
        for name in dict.fromkeys(entrant.side.name for entrant in entrants):
            best, *others = sorted((x for x in entrants if x.side.name == name), key=_Entrant.rank)
            if best.is_timed:
                row.sides[name] = best.figures
            if best.problem:
                row.problems.append(f"{name}: {best.problem}")
            for other in others:
                if other.problem and not best.problem:
                    self._say(place, f"one configuration of {name} is left out: {other.problem}")
        for name, figures in row.ours.pop(IN_TURNS, {}).items():
            row.sides[name] = row.sides.get(name, {}) | figures
            row.method = TOOK_TURNS
        times = [f"{name} {own['ms']:.4g} ms" for name, own in row.sides.items() if "ms" in own]
        self._say(place, ", ".join(times + row.problems) or "timed")
        return row
