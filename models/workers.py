"""Processes for work that PyTorch does side by side."""

import multiprocessing
import os
import sys
from collections.abc import Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any


def cores() -> int:
    return len(os.sched_getaffinity(0))


def thread_share(processes: int) -> dict[str, str]:
    """The environment under which `processes` processes share the cores instead of fighting."""
    return {"OMP_NUM_THREADS": str(max(1, cores() // processes))}


def pool(processes: int) -> ProcessPoolExecutor:
    os.environ.update(thread_share(processes))
    return ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))


def report(jobs: Mapping[str, Future[Any]]) -> bool:
    """Prints each job's result, else its name, or its failure. Returns whether none failed."""
    for name, job in jobs.items():
        if failure := job.exception():
            print(f"{name} failed: {type(failure).__name__}: {failure}", file=sys.stderr)
        else:
            print(job.result() or name, flush=True)
    return not any(job.exception() for job in jobs.values())
