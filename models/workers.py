"""Processes for work that is done side by side."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor

Job = Callable[[], str | None]


def cores() -> int:
    return len(os.sched_getaffinity(0))


def share_threads(processes: int) -> None:
    """Makes the next `processes` processes share the cores instead of fighting over them."""
    os.environ["OMP_NUM_THREADS"] = str(max(1, cores() // processes))


def _attempt(job: Job) -> str | None:
    try:
        return job()
    except Exception as error:
        # Some of PyTorch's exceptions do not survive pickling, which would break the whole pool.
        raise RuntimeError(f"{type(error).__name__}: {str(error)[:2000]}") from None


def run_all(jobs: Mapping[str, Job], limit: int) -> bool:
    """Prints each job's result, else its name, or its failure. Returns whether none failed."""
    processes = max(1, min(limit, len(jobs)))
    share_threads(processes)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        started = {name: pool.submit(_attempt, job) for name, job in jobs.items()}
        for name, job in started.items():
            if failure := job.exception():
                print(f"{name} failed: {failure}", file=sys.stderr, flush=True)
            else:
                print(job.result() or name, flush=True)
    return not any(job.exception() for job in started.values())
