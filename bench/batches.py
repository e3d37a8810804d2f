"""A decoder's steps by batch and by sampling, and its long prompts, from Python. Logits are checked
on a model of a few layers, which has the same kernels."""

import fcntl
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from models import decoders, reference
from models.layout import Array

from . import engines
from .case import Figures, Place, Ready
from .decoding import TIMED_TOKENS, Decoding

CHECKED_LAYERS, CHECKED_STEPS, RUNS = 2, 3, 3
WAKING_SECONDS, ENOUGH_SECONDS = 0.1, 0.2
SAMPLING: dict[str, Any] = {"top_p": 0.9, "repetition_penalty": 1.1}


def _short(case: Decoding) -> Decoding:
    return replace(case, layers=CHECKED_LAYERS, prompt=case.checked_prompt or case.prompt)


def _open(case: Decoding, place: Place, **options: Any) -> Any:
    return engines.graphexec(place).Decoder(
        case.folder(place),
        providers=[place.backend],
        batch=case.batch,
        context=case.prompt + TIMED_TOKENS + 1,
        kv_cache=case.cache,
        ignore_settings=True,
        **options,
    )


def _logits(case: Decoding, place: Place, **options: Any) -> list[Array]:
    """The first and the last sequence's, after the prompt and after each further token."""
    decoder, text = _open(case, place, **options), case.tokens(case.prompt + CHECKED_STEPS)
    logits = []

    def keep(token: Any) -> None:
        if token.sequence in (0, case.batch - 1):
            logits.append(token.logits.copy())

    for end in range(case.prompt, len(text) + 1):
        for row in range(case.batch):
            kept = end - 1 if end > case.prompt else 0
            decoder.rewind(kept, row)
            decoder.append(text[kept:end], row)
        decoder.generate(1, logits=True, ignore_end=True, on_token=keep)
    return logits


def onnxruntime_logits(case: Decoding, place: Place) -> list[Array]:
    """All batches of a model share one run of the reference."""
    case = _short(case)
    folder = case.folder(place)
    kept = place.shared / f"{folder.name}-logits-{case.prompt}.npy"
    with open(kept.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not kept.exists():
            text = case.tokens(case.prompt + CHECKED_STEPS)
            path = folder / decoders.REFERENCE_FILE
            np.save(
                kept, reference.whole_sequence_logits(path, case.sizes, text)[case.prompt - 1 :]
            )
    return list(np.load(kept).repeat(min(case.batch, 2), 0))


def _median_ms(run: Callable[[], float]) -> float:
    times: list[float] = []
    end = time.perf_counter() + ENOUGH_SECONDS
    while len(times) < RUNS and time.perf_counter() < end:
        times.append(run())
    return 1000 * statistics.median(times)


def steps(case: Decoding, place: Place) -> Ready:
    logits, decoder = _logits(_short(case), place), _open(case, place)
    for row in range(case.batch):
        decoder.append(case.tokens(case.prompt), row)

    def step_seconds(count: int = TIMED_TOKENS, **settings: Any) -> float:
        start = time.perf_counter()
        decoder.generate(count, ignore_end=True, **settings)
        seconds = time.perf_counter() - start
        for row in range(case.batch):
            decoder.rewind(case.prompt, row)
        return seconds / count

    def step_ms(**settings: Any) -> float:
        end = time.perf_counter() + WAKING_SECONDS
        while time.perf_counter() < end:
            step_seconds(4, **settings)
        return _median_ms(lambda: step_seconds(TIMED_TOKENS, **settings))

    def measure() -> Figures:
        greedy, sampled = step_ms(), step_ms(**SAMPLING)
        return {"ms": greedy, "sampled_ms": sampled, "sampling_cost": sampled / greedy - 1}

    step_seconds()
    step_seconds(**SAMPLING)
    return Ready(logits, measure)


def logits_in_small_chunks(case: Decoding, place: Place) -> list[Array]:
    """ONNX Runtime would take minutes. This has the other cache, and other kernels."""
    other = "paged" if case.cache == "contiguous" else "contiguous"
    return _logits(replace(_short(case), cache=other), place, chunk=64)


def prompt(case: Decoding, place: Place) -> Ready:
    logits, decoder, text = (
        _logits(_short(case), place),
        _open(case, place),
        case.tokens(case.prompt),
    )

    def seconds() -> float:
        decoder.rewind(0)
        decoder.append(text)
        start = time.perf_counter()
        decoder.generate(1)
        return time.perf_counter() - start

    for _ in range(RUNS):
        seconds()
    return Ready(logits, lambda: {"ms": _median_ms(seconds)})
