"""How every side is timed. `gx bench --runs` does the same in C."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from models.program import Program

# Long enough for an idle GPU to raise its clocks.
WARM_UP_SECONDS = 0.3
RUNS = 50
# Slow work stops early, once it has had this many runs and this long.
FEWEST_RUNS, SECONDS = 7, 0.4
TURNS = 5
# For the thousand rows of the sweep.
BRIEF_FEWEST_RUNS, BRIEF_MOST_RUNS, BRIEF_SECONDS = 5, 30, 0.005

# A child starts with its parent's peak memory, so its parent must be small.
SMALL_PARENT = """
import os, resource, sys, time
if stack := int(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_STACK, (stack, stack))
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
start = time.perf_counter()
child = os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
seconds = time.perf_counter() - start
if status != 0:
    sys.exit(f"it ended with {os.waitstatus_to_exitcode(status)}")
print([1000 * seconds, 1000 * (usage.ru_utime + usage.ru_stime), usage.ru_maxrss * 1024e-6])
"""
# For one process, and for all that a side does while the other rows wait.
MOST_SECONDS = 180


class Cost(NamedTuple):
    ms: float
    cpu_ms: float
    peak_mb: float


def process_cost(command: Sequence[str | Path], stack_bytes: int = 0) -> Cost:
    """Of a whole process, from before it starts until it has ended."""
    parent = Program([sys.executable, "-S", "-c", SMALL_PARENT], MOST_SECONDS)
    return Cost(*json.loads(parent.run(str(stack_bytes), *command)))


def median_ms(
    run: Callable[[], object],
    wait: Callable[[], object] = lambda: None,
    calls: int = 1,
    turns: int = 1,
) -> float:
    """The wall-clock time of one `run`, where `calls` of them are made before each `wait`.
    It takes its share of the usual time if it is one of several `turns`."""

    def seconds() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return time.perf_counter() - start

    warm_up = 0.0
    while warm_up < WARM_UP_SECONDS / turns:
        warm_up += seconds()
    times: list[float] = []
    while len(times) < FEWEST_RUNS / turns or (len(times) < RUNS and sum(times) < SECONDS / turns):
        times.append(seconds())
    return 1000 * statistics.median(times) / calls


def in_turns_ms(runs: Sequence[Callable[[], object]], calls: int) -> list[float]:
    """Shared machines slow down for seconds at a time, which must fall on all of these alike."""
    rounds = [[median_ms(run, calls=calls, turns=TURNS) for run in runs] for _ in range(TURNS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def brief_ms(run: Callable[[], object]) -> float:
    """The median wall-clock time of the later half of a few runs, or of a single long one."""
    times: list[float] = []
    while len(times) < BRIEF_MOST_RUNS and sum(times) < BRIEF_SECONDS * (1 + 3 * (len(times) < 2)):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[len(times) // 2 :])


def brief_cpu_ms(run: Callable[[], object]) -> float:
    """The least CPU time of a few runs on this thread, the first of which warm it up."""
    times: list[float] = []
    while len(times) < BRIEF_FEWEST_RUNS or sum(times) < BRIEF_SECONDS:
        start = time.thread_time()
        run()
        times.append(time.thread_time() - start)
    return 1000 * min(times)
