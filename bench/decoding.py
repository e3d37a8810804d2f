"""`gx generate` on language models with random weights: by batch, by format and by cache."""

import fcntl
import math
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from models import decoders, layout, reference
from models.decoder_graph import Architecture
from models.layout import Array
from models.program import Failure

from .case import Figures, Place, Ready

CHECKED_STEPS, TIMED_TOKENS = 32, 64
# Of the logits' relative L2 error.
LIMIT = 2e-2
# A cache is checked, and its attention timed, on so many layers, which are still far above L2.
FEW_LAYERS = 3


@dataclass(frozen=True)
class Decoding:
    """A model of models.decoders, and what it is asked."""

    model: str
    batch: int = 1
    prompt: int = 512
    # A shorter prompt to check on, where the reference would take minutes.
    checked_prompt: int | None = None
    layers: int | None = None
    cache: str = "contiguous"
    # What `gx quantize` makes of the model.
    format: str | None = None

    @property
    def sizes(self) -> Architecture:
        return decoders.parse_name(self.model)[0]

    def tokens(self, count: int) -> list[int]:
        """The start of one endless random text. A system limits the length of one argument, so a
        long prompt has small ids."""
        random, ids = np.random.default_rng(0), 100 if self.prompt > 8192 else self.sizes.vocabulary
        return [int(random.integers(ids)) for _ in range(count)]

    def folder(self, place: Place) -> Path:
        """Writes the model, unless another row has."""
        place.shared.mkdir(parents=True, exist_ok=True)
        with open(place.shared / f".{self.model}-{self.layers}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            source = decoders.make(self.model, place.shared, self.layers)
        if not self.format:
            return source
        if not (place.folder / self.format).exists():
            place.gx.json(
                "quantize", source, "-o", place.folder / self.format, "--format", self.format
            )
        return place.folder / self.format

    def cache_bytes(self, tokens: int) -> int:
        sizes, form = decoders.parse_name(self.model)
        row = sum(sizes.widths[1:]) * np.dtype(form.computed).itemsize
        return self.batch * tokens * sizes.layers * row


def weights(folder: Path) -> dict[str, onnx.TensorProto]:
    model = onnx.load(folder / layout.MODEL_FILE, load_external_data=False)
    return {tensor.name: tensor for tensor in model.graph.initializer}


def _weight_bytes(folder: Path, leaving_out: Sequence[str] = ()) -> int:
    return sum(
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for name, tensor in weights(folder).items()
        if name not in leaving_out
    )


def _joined(tokens: Sequence[int]) -> str:
    return ",".join(map(str, tokens))


def _generate(case: Decoding, folder: Path, place: Place, count: int, *more: str | Path) -> Any:
    prompt = ["--tokens", _joined(case.tokens(case.prompt)), "--batch", str(case.batch)]
    length = ["-n", str(count), "--context", str(case.prompt + count), "--ignore-eos"]
    settings = ["--kv-cache", case.cache, "-b", place.backend, "--no-fallback"]
    return place.gx.json("generate", folder, *prompt, *length, *settings, *more)


def _logits(case: Decoding, place: Place, steps: int = CHECKED_STEPS) -> list[Array]:
    """Each sequence's, after the prompt and after each of `steps` more tokens."""
    case = replace(case, prompt=case.checked_prompt or case.prompt)
    forced = _joined(case.tokens(case.prompt + steps)[case.prompt :])
    with tempfile.TemporaryDirectory(prefix="gx-logits-") as output:
        _generate(case, case.folder(place), place, steps + 1, "--force", forced, "-o", output)
        logits = np.load(Path(output) / "logits.npy")
    return list(logits.reshape(-1, logits.shape[-1]))


def _time(case: Decoding, folder: Path, place: Place, runs: int = 9) -> Any:
    profile = ["--profile"] if place.profile else []
    report = _generate(case, folder, place, TIMED_TOKENS, "--runs", str(runs), *profile)
    warm = report["warm"]
    is_replayed = 0 < warm["steps"] == warm["replays"] and not warm["eager_launches"]
    if warm["device_allocations"] or not (is_replayed or place.backend == "cpu"):
        raise Failure(f"a warm step allocates, or is not one graph launch: {warm}")
    return report | {"step_ms": 1000 * case.batch / report["tokens_per_s"]}


def onnxruntime_logits(case: Decoding, place: Place) -> list[Array]:
    prompt = case.checked_prompt or case.prompt
    path, tokens = case.folder(place) / decoders.REFERENCE_FILE, case.tokens(prompt + CHECKED_STEPS)
    logits = reference.whole_sequence_logits(path, case.sizes, tokens)
    return list(logits[prompt - 1 :].repeat(case.batch, 0))


def ours(case: Decoding, place: Place) -> Ready:
    folder = case.folder(place)

    def measure() -> Figures:
        report = _time(case, folder, place)
        held = _weight_bytes(folder) + case.cache_bytes(case.prompt + TIMED_TOKENS)
        # A step streams all weights but the tables of which it looks up one row.
        streamed = _weight_bytes(folder, ("cos_cache", "sin_cache", "model.embed_tokens.weight"))
        streamed += case.cache_bytes(case.prompt + TIMED_TOKENS // 2)
        figures = {
            "ms": report["step_ms"],
            "prompt_ms": report["prefill_ms"],
            "gb_per_s": streamed / report["step_ms"] / 1e6,
            "memory": report["most_device_bytes"] / held,
            "launches": report["launches"],
        }
        return figures | ({"profile": report["steps"]} if place.profile else {})

    return Ready(_logits(case, place), measure)


def cpu_logits(case: Decoding, place: Place) -> list[Array]:
    """For formats that ONNX Runtime cannot run."""
    return _logits(case, replace(place, backend="cpu"), steps=2)


def beside_int4(case: Decoding, place: Place) -> Ready:
    int4 = replace(case, format="int4")
    folder, int4_folder = case.folder(place), int4.folder(place)

    def measure() -> Figures:
        own, usual = _time(case, folder, place), _time(int4, int4_folder, place)
        return {"ms": own["step_ms"], "of_int4": usual["step_ms"] / own["step_ms"]}

    return Ready(_logits(case, place, steps=2), measure)


def exact_cache_logits(case: Decoding, place: Place) -> list[Array]:
    """From another cache than the row's own, which loses nothing."""
    exact = "paged" if case.cache == "contiguous" else "contiguous"
    return _logits(replace(case, cache=exact, layers=FEW_LAYERS), place)


def long_context(case: Decoding, place: Place) -> Ready:
    short = replace(case, layers=FEW_LAYERS)
    folder, short_folder = case.folder(place), short.folder(place)

    def measure() -> Figures:
        steps = _generate(short, short_folder, place, TIMED_TOKENS, "--profile")["steps"]
        attentions = [step["microseconds"] for step in steps if step["kind"] == "attention"]
        ms, report = statistics.median(attentions) / 1000, _time(case, folder, place, runs=3)
        return {
            "ms": ms,
            "gb_per_s": report["cache_bytes"] / case.sizes.layers / ms / 1e6,
            "step_ms": report["step_ms"],
            "prompt_ms": report["prefill_ms"],
            "cache_mb": report["cache_bytes"] / 1e6,
        }

    return Ready(_logits(short, place), measure)
