"""How every peer is timed."""

import statistics
import time
from collections.abc import Callable

RUNS = 60
# Long enough for an idle GPU to raise its clocks.
WARM_UP_SECONDS = 0.3


def median_ms(run_and_wait: Callable[[], object]) -> float:
    warm_at = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm_at:
        run_and_wait()
    seconds = []
    for _ in range(RUNS):
        start = time.perf_counter()
        run_and_wait()
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)
