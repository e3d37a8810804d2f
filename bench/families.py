"""Other families of generative models at their published shapes, beside onnxruntime-genai."""

import fcntl
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx

from models import layout, skeletons
from models.layout import Array
from models.program import Failure

from . import engines
from .case import Figures, Place, Ready

# The check goes past gpt-oss's window, and takes the prompt as groups of rows for each expert.
CHECKED_PROMPT, CHECKED_STEPS = 204, 5
SHORT_PROMPT, LONG_PROMPT, STEPS = 512, 4096, 64
SPEECH_PROMPT, SPEECH_TOKENS = 4, 100
# A step is recorded when its addresses come a second time, and an encoder's results alternate
# between two places.
SETTLING_RUNS = 5
RUNS = 3


class Engine(Protocol):
    def generate(self, prompt: int, count: int) -> tuple[float, float]:
        """Milliseconds to the first of `count` greedy tokens, and from it to the last."""


def is_speech(name: str) -> bool:
    return skeletons.PUBLISHED[name].family == "whisper"


def tokens(count: int) -> Array:
    return np.random.default_rng(0).integers(3, 100, count)


def sound() -> Array:
    """The features of 30 s."""
    return np.random.default_rng(0).standard_normal((80, 3000)).astype(np.float16)


def checked_prompt(name: str) -> int:
    return SPEECH_PROMPT if is_speech(name) else CHECKED_PROMPT


def context(name: str) -> int:
    return SPEECH_PROMPT + SPEECH_TOKENS if is_speech(name) else LONG_PROMPT + STEPS


def folder(name: str, place: Place) -> Path:
    """Writes the model, unless another side has."""
    place.shared.mkdir(parents=True, exist_ok=True)
    with open(place.shared / f".{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return skeletons.make(name, place.shared)


def timer(name: str, engine: Engine) -> Callable[[], Figures]:
    """Runs each timed thing once, so that nothing is compiled or allocated later."""

    def run() -> tuple[float, float]:
        if is_speech(name):
            first, rest = engine.generate(SPEECH_PROMPT, SPEECH_TOKENS)
            return first, first + rest
        return engine.generate(LONG_PROMPT, 1)[0], engine.generate(SHORT_PROMPT, STEPS + 1)[
            1
        ] / STEPS

    def measure() -> Figures:
        prompts, times = zip(*(run() for _ in range(RUNS)), strict=True)
        return {"prompt_ms": statistics.median(prompts), "ms": statistics.median(times)}

    run()
    return measure


def step_bytes(model_folder: Path, length: int) -> int:
    """What a step must read after `length` tokens: weights, but only of the chosen experts and of
    no table that it looks rows up in; the cache within each window; and the recurrent states."""
    config = json.loads((model_folder / skeletons.CONFIG_FILE).read_text())["model"]["decoder"]
    graph = onnx.load(model_folder / layout.MODEL_FILE, load_external_data=False).graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    ports = {port.name: port.type.tensor_type.shape.dim for port in graph.input}
    total = 0
    for node in graph.node:
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        own = [weights[x] for x in node.input if x in weights and "_cache" not in x]
        size = sum(map(skeletons.byte_count, own))
        if node.op_type == "QMoE":
            total += size * numbers["k"] // own[0].dims[0]
        elif not node.op_type.startswith(("Gather", "Reshape")):
            total += size
        if node.op_type == "GroupQueryAttention":
            window = numbers["local_window_size"]
            keys = min(length, window) if window > 0 else length
            total += 2 * 2 * keys * numbers["kv_num_heads"] * config["head_size"]
        elif node.op_type == "LinearAttention":
            total += 2 * int(np.prod([size.dim_value for size in ports[node.input[3]][1:]]))
    return total


class _Ours:
    def __init__(self, name: str, place: Place) -> None:
        package = engines.graphexec(place)
        options = package.SessionOptions()
        options.no_fallback = True
        self.source = sound() if is_speech(name) else None
        self.decoder = package.Decoder(
            folder(name, place), options, [place.backend], context=context(name)
        )

    def generate(self, prompt: int, count: int) -> tuple[float, float]:
        ids, times = tokens(prompt), []
        self.decoder.rewind()
        start = time.perf_counter()
        if self.source is not None:
            self.decoder.set_source(self.source)
        self.decoder.append(ids)
        self.decoder.generate(
            count, ignore_end=True, on_token=lambda _: times.append(time.perf_counter())
        )
        return 1000 * (times[0] - start), 1000 * (times[-1] - times[0])


def _generate(name: str, place: Place, *more: str | Path) -> Any:
    """`gx generate` on the model with few layers."""
    prompt = checked_prompt(name)
    ids = [str(token) for token in tokens(prompt + CHECKED_STEPS)]
    options = ["--tokens", ",".join(ids[:prompt]), "--force", ",".join(ids[prompt:])]
    options += ["-n", str(CHECKED_STEPS + 1), "--ignore-eos", "--context", str(context(name))]
    if is_speech(name):
        np.save(place.folder / "sound.npy", sound())
        options += ["--source", str(place.folder / "sound.npy")]
    short = folder(name + skeletons.SHORT, place)
    return place.gx.json("generate", short, *options, "-b", place.backend, "--no-fallback", *more)


def _logits(name: str, place: Place) -> list[Array]:
    output = place.folder / "ours"
    _generate(name, place, "-o", output)
    return list(np.load(output / "logits.npy")[:, 0])


def _check_warm_steps(name: str, place: Place) -> None:
    warm = _generate(name, place, "--runs", str(SETTLING_RUNS))["warm"]
    if place.backend != "cpu" and (warm["eager_launches"] or not warm["replays"]):
        raise Failure(f"a warm step is not one graph launch: {warm}")


def ours(name: str, place: Place) -> Ready:
    logits = _logits(name, place)
    _check_warm_steps(name, place)
    measure_times = timer(name, _Ours(name, place))
    read = 0 if is_speech(name) else step_bytes(folder(name, place), SHORT_PROMPT + STEPS // 2)

    def measure() -> Figures:
        figures = measure_times()
        return figures | ({"gb_per_s": read / figures["ms"] / 1e6} if read else {})

    return Ready(logits, measure)
