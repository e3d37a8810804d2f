"""An encoder as a server meets it: starting up, then requests of any length, host to host."""

import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from models import compare, layout
from models.layout import Array
from models.program import DEFAULT_PATH, Failure

from .case import Case
from .remote import Remote

REQUESTS = 1000
SHORTEST, LONGEST = 8, 512
BUCKET = 64
BUCKETS = range(BUCKET, LONGEST + 1, BUCKET)
# Few requests have just the same length, so the median for a length is over this many around it.
NEIGHBOURS = 15
DIGITS = DEFAULT_PATH.parents[1] / "models" / "digits" / "digits.onnx"

Serve = Callable[[Array], Array]


def requests(longest: int | None = None) -> list[Array]:
    """Token ids, the same on each call. With `longest`, just those of that bucket."""
    generator = np.random.default_rng(0)
    lengths = generator.integers(SHORTEST, LONGEST, REQUESTS, endpoint=True)
    every = [generator.integers(1, 1000, (1, length)) for length in lengths]
    return [ids for ids in every if longest is None or longest - BUCKET < ids.size <= longest]


def time_each(serve: Serve, all_ids: Sequence[Array]) -> list[float]:
    """Milliseconds, after two passes that warm up. As in `timeit`, no garbage is collected."""
    gc.disable()
    for ids in [*all_ids, *all_ids]:
        serve(ids)
    times = []
    for ids in all_ids:
        start = time.perf_counter()
        serve(ids)
        times.append(1000 * (time.perf_counter() - start))
    return times


def worst_against_median(all_ids: Sequence[Array], times: Sequence[float]) -> float:
    by_length = [times[index] for index in np.argsort([ids.size for ids in all_ids])]
    starts = np.clip(np.arange(len(times)) - NEIGHBOURS // 2, 0, len(times) - NEIGHBOURS)
    medians = [statistics.median(by_length[start : start + NEIGHBOURS]) for start in starts]
    return float(np.max(np.divide(by_length, medians)))


def _open(path: os.PathLike[str], backend: str) -> Any:
    import graphexec

    return graphexec.InferenceSession(path, providers=[backend])


def gx_steps(case: Case) -> Iterator[Any]:
    """Yields the outputs for the first request of each bucket, then each request's time."""
    session = _open(case.folder / layout.MODEL_FILE, case.backend)

    def serve(ids: Array) -> Array:
        hidden: Array = session.run(None, {"input_ids": ids})[0]
        return hidden

    yield [serve(requests(longest)[0]) for longest in BUCKETS]
    yield time_each(serve, requests())


def gx_start(case: Case) -> Iterator[float]:
    """Yields the seconds from loading to a result, once a tiny model has made the context."""
    feed = layout.read_feed(case.data_set)
    _open(DIGITS, case.backend)
    start = time.perf_counter()
    _open(case.folder / layout.MODEL_FILE, case.backend).run(None, feed)
    yield time.perf_counter() - start


@dataclass
class Result:
    gx_mean_ms: float | None = None
    pytorch_mean_ms: float | None = None
    worst_against_median: float | None = None
    error_to_pytorch: float | None = None
    cold_start_s: float | None = None
    warm_start_s: float | None = None
    problems: list[str] = field(default_factory=list)


class Serving:
    """The peer pads to a multiple of 64 tokens, and has a process and a graph for each."""

    def __init__(self, case: Case, has_peer: bool, timeout: float) -> None:
        self.case = case
        self.timeout = timeout
        self.result = Result()
        padded = [replace(case, request=replace(case.request, length=n)) for n in BUCKETS]
        generator = "bench.pytorch_peer:serving_steps"
        self.peers = [Remote(generator, each, timeout) for each in padded if has_peer]
        self.remotes = list(self.peers)

    def _start(self, generator: str) -> Remote:
        self.remotes.append(Remote(generator, self.case, self.timeout))
        return self.remotes[-1]

    def check(self) -> None:
        """Needs the case's export."""
        try:
            self.gx = self._start("bench.serving:gx_steps")
            outputs = self.gx.result()
            if self.peers:
                outcome = compare.judge(outputs, [peer.result() for peer in self.peers])
                self.result.error_to_pytorch = outcome.error
                if outcome.complaint:
                    raise Failure(f"gx differs from PyTorch: {outcome.complaint}")
        except Failure as failure:
            self.result.problems.append(str(failure))

    def _time_requests(self) -> None:
        times = self.gx.next_result()
        self.result.gx_mean_ms = statistics.mean(times)
        self.result.worst_against_median = worst_against_median(requests(), times)
        if self.peers:
            theirs = [each for peer in self.peers for each in peer.next_result()]
            self.result.pytorch_mean_ms = statistics.mean(theirs)

    def _time_starts(self) -> None:
        usual = os.environ.copy()
        with tempfile.TemporaryDirectory() as cache:
            os.environ["GX_CACHE_DIR"] = cache
            try:
                self.result.cold_start_s = self._start("bench.serving:gx_start").result()
                self.result.warm_start_s = self._start("bench.serving:gx_start").result()
            finally:
                os.environ.clear()
                os.environ.update(usual)

    def time(self) -> None:
        """Needs the machine to itself."""
        try:
            if not self.result.problems:
                self._time_requests()
                self._time_starts()
        except Failure as failure:
            self.result.problems.append(str(failure))
