"""Lets benchmarks that run at once prepare side by side, and time one after another.

Each that is given the same file in GX_BENCH_LOCK waits to time until all have prepared.
"""

import fcntl
import functools
import os


@functools.cache
def _lock_file() -> int | None:
    path = os.environ.get("GX_BENCH_LOCK")
    return os.open(path, os.O_RDONLY | os.O_CREAT, 0o644) if path else None


def _lock(kind: int) -> None:
    if (file := _lock_file()) is not None:
        fcntl.flock(file, kind)


def begin_preparing() -> None:
    _lock(fcntl.LOCK_SH)


def begin_timing() -> None:
    """The turn lasts until the process ends or prepares again."""
    _lock(fcntl.LOCK_EX)
