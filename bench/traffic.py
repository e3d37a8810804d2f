"""A scheduler under requests of random lengths, which arrive at random."""

import asyncio
import statistics
import time
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from models.layout import Array

from . import engines
from .batches import CHECKED_LAYERS, CHECKED_STEPS
from .case import Figures, Place, Ready
from .decoding import Decoding

WARMING_REQUESTS, CHECKED_PROMPT = 150, 96


@dataclass(frozen=True)
class Traffic:
    """Lengths are uniform between their bounds, and arrivals are a Poisson process. They come as
    fast as an engine could just serve them that read prompts and took steps at the given rates."""

    model: str
    prompt_tokens_per_s: float
    step_tokens_per_s: float
    requests: int = 1000
    prompts: tuple[int, int] = (32, 2048)
    answers: tuple[int, int] = (16, 512)
    batch: int = 64
    threads: int = 0

    @property
    def seconds_each(self) -> float:
        reading = statistics.mean(self.prompts) / self.prompt_tokens_per_s
        return reading + statistics.mean(self.answers) / self.step_tokens_per_s

    @property
    def checked(self) -> Decoding:
        prompt = min(self.prompts[1], CHECKED_PROMPT)
        return Decoding(self.model, batch=2, prompt=prompt, layers=CHECKED_LAYERS)


def _logits(case: Decoding, scheduler: Any) -> list[Array]:
    """As `batches.onnxruntime_logits` lays them out. A bias makes each request follow the text."""
    text = case.tokens(case.prompt + CHECKED_STEPS + 1)

    def follow(tokens: list[int]) -> Array:
        return np.asarray(np.arange(case.sizes.vocabulary) == text[case.prompt + len(tokens)])

    settings = {"bias": follow, "logits": True, "ignore_end": True}
    requests = [
        scheduler.submit(text[: case.prompt], CHECKED_STEPS + 1, **settings)
        for _ in range(case.batch)
    ]
    return [token.logits for step in zip(*map(list, requests), strict=True) for token in step]


async def _client(scheduler: Any, arrival: float, prompt: Array, length: int) -> list[float]:
    """The time at which its request was due, and that of each token."""
    await asyncio.sleep(arrival - time.perf_counter())
    request = scheduler.submit(prompt, length, ignore_end=True)
    return [arrival, *[time.perf_counter() async for _ in request]]


async def _serve(traffic: Traffic, scheduler: Any, seed: int) -> list[list[float]]:
    random, count = np.random.default_rng(seed), traffic.requests
    prompts = [
        random.integers(traffic.checked.sizes.vocabulary, size=size)
        for size in random.integers(*traffic.prompts, count, endpoint=True)
    ]
    lengths = random.integers(*traffic.answers, count, endpoint=True).tolist()
    arrivals = time.perf_counter() + np.cumsum(random.exponential(traffic.seconds_each, count))
    clients = zip(arrivals, prompts, lengths, strict=True)
    return await asyncio.gather(*(_client(scheduler, *client) for client in clients))


def _open(traffic: Traffic, case: Decoding, place: Place) -> Any:
    package = engines.graphexec(place)
    return package.Scheduler(
        case.folder(place),
        engines.session_options(package, traffic.threads),
        [place.backend],
        batch=traffic.batch,
        context=traffic.prompts[1] + max(traffic.answers[1], CHECKED_STEPS + 1),
        ignore_settings=True,
    )


def ours(traffic: Traffic, place: Place) -> Ready:
    with closing(_open(traffic, traffic.checked, place)) as short:
        logits = _logits(traffic.checked, short)
    with engines.plans(""):
        scheduler = _open(traffic, Decoding(traffic.model), place)
    # Other requests of the same kind compile the kernels and grow the pool.
    warming = replace(traffic, requests=min(traffic.requests, WARMING_REQUESTS))
    asyncio.run(_serve(warming, scheduler, seed=0))

    def measure() -> Figures:
        before = scheduler.counts()
        times = asyncio.run(_serve(traffic, scheduler, seed=1))
        counts = {name: count - before[name] for name, count in scheduler.counts().items()}
        seconds = max(own[-1] for own in times) - min(own[0] for own in times)
        firsts = 1000 * np.array([own[1] - own[0] for own in times])
        gaps = 1000 * np.concatenate([np.diff(own[1:]) for own in times])
        return counts | {
            "ms": 1000 * seconds,
            "of_planned": seconds / (traffic.requests * traffic.seconds_each),
            "tokens_per_s": (firsts.size + gaps.size) / seconds,
            "first_ms": float(np.median(firsts)),
            "first_p99_ms": float(np.percentile(firsts, 99)),
            "between_ms": float(np.median(gaps)),
            "between_p99_ms": float(np.percentile(gaps, 99)),
        }

    return Ready(logits, measure)
