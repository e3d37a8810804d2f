"""Runs the sweep in a few long-lived processes, since opening a GPU takes longer than most rows."""

import itertools
import math
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from models.program import Failure

from .. import results
from ..case import OURS, Place
from ..cases import ONNXRUNTIME
from ..machine import Machine, Worker
from ..results import Row
from . import sides

# Rows that a process prepares before it takes the machine to time them.
BATCH = 12


def _batches(keys: Sequence[str]) -> list[Sequence[str]]:
    return [keys[first : first + BATCH] for first in range(0, len(keys), BATCH)]


def _steps(keys: Sequence[str], peerless: Collection[str], place: Place) -> Iterator[Any]:
    """For a batch, yields as each side of each row is ready, and then each side's figures."""
    yield
    for batch in _batches(keys):
        measures = []
        for key in batch:
            trial = sides.prepare(key, place)
            outcome, measure = sides.ours(trial, place)
            yield outcome
            measures += [measure, dict if key in peerless else sides.theirs(trial, place)]
            yield
        for measure in measures:
            yield measure()


class _Lost(Exception):
    """A side of a row ended its process. The arguments are the row, the side and the cause."""


class Sweep:
    """Each row is written to `path` once it is timed."""

    def __init__(
        self, machine: Machine, place: Place, device: str, timeout: float, path: Path
    ) -> None:
        self.machine, self.place, self.device = machine, place, device
        self.timeout, self.path = timeout, path
        self.rows: results.Results = {}
        self.peerless: set[str] = set()
        self.writing = threading.Lock()

    def _keep(self, rows: results.Results) -> None:
        with self.writing:
            self.rows |= rows
            results.write(self.path, self.rows)

    def _step(self, worker: Worker, keys: Sequence[str]) -> dict[tuple[str, str], Any]:
        answers = {}
        for key, side in itertools.product(keys, (OURS, ONNXRUNTIME)):
            try:
                answers[key, side] = worker.next_result(self.timeout)
            except Failure as failure:
                raise _Lost(key, side, failure) from None
        return answers

    def _run_batch(self, worker: Worker, keys: Sequence[str]) -> None:
        outcomes = self._step(worker, keys)
        with self.machine.alone([worker]):
            figures = self._step(worker, keys)
        rows = {key: Row(self.place.backend, self.device) for key in keys}
        for (key, side), own in figures.items():
            if own:
                rows[key].sides[side] = own
        for key, row in rows.items():
            outcome = outcomes[key, OURS]
            if outcome.error is not None and math.isfinite(outcome.error):
                row.ours["error"] = outcome.error
            if outcome.complaint:
                row.ours["is_wrong"] = True
                row.problems.append(f"{OURS}: wrong: {outcome.complaint}")
        self._keep(rows)

    def _run_share(self, share: Sequence[str]) -> None:
        """A fault spoils its process's hold on the GPU, so a new one takes the remaining rows."""
        while keys := [key for key in share if key not in self.rows]:
            worker = self.machine.start(partial(_steps, keys, set(self.peerless), self.place))
            try:
                worker.result(self.timeout)
                for batch in _batches(keys):
                    self._run_batch(worker, batch)
            except _Lost as lost:
                key, side, cause = lost.args
                if self.machine.is_closed:
                    return
                print(f"{key}: {side}: {cause}", file=sys.stderr)
                if side == ONNXRUNTIME and key not in self.peerless:
                    self.peerless.add(key)
                else:
                    problems = [f"{side}: {cause}"]
                    self._keep({key: Row(self.place.backend, self.device, problems=problems)})
            finally:
                self.machine.end([worker])

    def run(self, keys: Sequence[str], has_peer: bool, jobs: int) -> results.Results:
        self.peerless = set() if has_peer else set(keys)
        pool = ThreadPoolExecutor(jobs)
        try:
            list(pool.map(self._run_share, [keys[first::jobs] for first in range(jobs)]))
        except KeyboardInterrupt:
            print("stopped early", file=sys.stderr)
        finally:
            self.machine.close()
            pool.shutdown()
        return self.rows
