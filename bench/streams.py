"""What a service meets on four cores: its first result, requests of changing sizes from an empty
kernel cache, and requests that are queued."""

import contextlib
import gc
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime

from models import catalog, graphs, layout, reference
from models.layout import Array
from models.request import Request

from . import decoding, engines, timing
from .case import Figures, Place, Ready

CORES = 4
DECODER = decoding.Decoding("qwen3-0.6b-int4", prompt=32)
LONGEST_PROMPT = 8192
QUEUED = 100

Serve = Callable[[Any], Any]
Open = Callable[..., Serve]


@contextlib.contextmanager
def _few_cores() -> Iterator[None]:
    """For this thread, and the threads and processes that it starts."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:CORES])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


# ---- Models ----


def exported(name: str, batch: int) -> tuple[onnx.ModelProto, layout.Feed]:
    """With random weights. A ResNet takes pictures of any size."""
    from models import export

    network = catalog.network(Request(name, random=True, batch=batch, length=128))
    if name.startswith("resnet"):
        network = replace(network, dynamic={"pixel_values": {0: "batch", 2: "height", 3: "width"}})
    return export.export(network, "torchscript", fp16=False), network.feeds[0]


def write(name: str, place: Place, batch: int = 1, fp16: bool = False) -> list[Array]:
    model, feed = exported(name, batch)
    reference.write_folder(place.folder, graphs.convert_to_fp16(model) if fp16 else model, [feed])
    return layout.read_outputs(place.data_set)[:1]


def write_stream(name: str, place: Place) -> list[Array]:
    """Expects the same of the general plan and of the specialised one."""
    is_decoder = name == DECODER.model
    return 2 * (
        decoding.onnxruntime_logits(DECODER, place)[:1] if is_decoder else write(name, place)
    )


# ---- Changing sizes ----


def _requests(name: str) -> list[Any]:
    random = np.random.default_rng(0)
    if name == DECODER.model:
        lengths = np.geomspace(DECODER.prompt, LONGEST_PROMPT, 40).round().astype(int)
        return [random.integers(1, 1000, length) for length in random.permutation(lengths)]
    if name.startswith("resnet"):
        pixels = random.random(3 * 768 * 768, np.float32)
        sides = random.integers(192, 768, (150, 2), endpoint=True)
        return [{"pixel_values": pixels[: 3 * h * w].reshape(1, 3, h, w)} for h, w in sides]
    shapes = random.integers((1, 8), (32, 256), (150, 2), endpoint=True)
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
        for ids in (random.integers(1, 1000, shape) for shape in shapes)
    ]


def _open_network(place: Place, **options: Any) -> Serve:
    package = engines.graphexec(place)
    session = package.InferenceSession(
        place.model, package.SessionOptions(**options), [place.backend]
    )
    return lambda feed: session.run(None, feed)[0]


def _open_decoder(place: Place, logits: bool = False, **options: Any) -> Serve:
    package = engines.graphexec(place)
    arguments = DECODER.folder(place), package.SessionOptions(**options), [place.backend]
    decoder = package.Decoder(*arguments, context=LONGEST_PROMPT + 1, ignore_settings=True)

    def first_token(prompt: Array) -> Any:
        decoder.rewind(0)
        decoder.append(prompt)
        tokens: list[Any] = []
        decoder.generate(1, logits=logits, on_token=tokens.append)
        return tokens[0].logits

    return first_token


def _round_ms(serve: Serve, requests: Sequence[Any]) -> Array:
    """Of each request but the first."""
    times = []
    gc.disable()
    for request in requests:
        start = time.perf_counter()
        serve(request)
        times.append(1000 * (time.perf_counter() - start))
    gc.enable()
    return np.array(times[1:])


def _await_compiler() -> None:
    while True:
        used = time.process_time()
        time.sleep(0.1)
        if time.process_time() - used < 0.02:
            return


def ours(name: str, place: Place) -> Ready:
    requests, outputs = _requests(name), []
    start: Open = partial(_open_decoder if name == DECODER.model else _open_network, place)
    for kind in ("general", "specialised"):
        with engines.plans(kind):
            if name == DECODER.model:
                outputs.append(start(logits=True)(DECODER.tokens(DECODER.prompt)))
            else:
                outputs.append(start()(layout.read_feed(place.data_set)))
    with engines.plans(""):
        waiting, warm = start(waits_for_kernels=True), start()
    for serve in (waiting, waiting, warm, warm, warm, warm):
        _round_ms(serve, requests)
        _await_compiler()

    def measure() -> Figures:
        turns = [[_round_ms(serve, requests) for serve in (warm, waiting)] for _ in range(2)]
        again, best = np.min(turns, axis=0)
        with _few_cores(), engines.plans(""), tempfile.TemporaryDirectory() as cache:
            cold = _round_ms(start(cache_folder=cache), requests)
        return {
            "ms": float(cold.mean()),
            "slowest_ms": float(cold.max()),
            "of_allowed": float(np.max(cold / (3 * again + 10))),
            "warm_ms": float(again.mean()),
            "specialised_ms": float(best.mean()),
        }

    return Ready(outputs, measure)


def peer(name: str, place: Place) -> Ready:
    session = engines.onnxruntime_on("cuda" if place.backend == "cuda" else "cpu", place.model)
    serve = partial(session.run, None)

    def measure() -> Figures:
        with _few_cores():
            cold = _round_ms(serve, _requests(name))
        return {"ms": float(cold.mean()), "slowest_ms": float(cold.max())}

    return Ready(2 * serve(layout.read_feed(place.data_set))[:1], measure, onnxruntime.__version__)


# ---- The first result ----

# These print their milliseconds, in processes of their own.
FIRST = """
import os, sys, time, numpy
package, model, inputs, backend, kernels = sys.argv[1:]
sys.path.insert(0, package)
import graphexec
feed, options = dict(numpy.load(inputs)), graphexec.SessionOptions(kernel_file=kernels or None)
start = time.perf_counter()
session = graphexec.InferenceSession(model, options, [backend])
session.run(None, feed)
print(1000 * (time.perf_counter() - start), flush=True)
os._exit(0)
"""
DRIVER = """
import ctypes, time
start = time.perf_counter()
driver = ctypes.CDLL("libcuda.so.1")
assert not driver.cuInit(0)
assert not driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
print(1000 * (time.perf_counter() - start))
"""


def first_result(place: Place) -> Ready:
    import torch

    package, feed = engines.graphexec(place), layout.read_feed(place.data_set)
    inputs, kernels = place.folder / "inputs.npz", place.folder / "model.kernels"
    np.savez(inputs, allow_pickle=False, **feed)
    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    package.compile_model(place.model, kernels, target, input_feed=feed)

    arguments = os.path.dirname(package.__path__[0]), place.model, inputs, place.backend

    def milliseconds(*words: object, **variables: str) -> float:
        with _few_cores(), tempfile.TemporaryDirectory() as cache:
            variables = os.environ | {"GX_CACHE_DIR": cache, "GX_PLANS": ""} | variables
            command = [sys.executable, "-c", *map(str, words)]
            return float(subprocess.check_output(command, env=variables))

    def measure() -> Figures:
        return {
            "ms": milliseconds(FIRST, *arguments, ""),
            "compiled_ms": milliseconds(FIRST, *arguments, kernels, GX_NVRTC="absent"),
            "driver_ms": milliseconds(DRIVER),
        }

    return Ready([_open_network(place, kernel_file=kernels)(feed)], measure)


# ---- Queued requests ----


def queued(place: Place) -> Ready:
    import torch

    session = engines.graphexec(place).InferenceSession(place.model, providers=[place.backend])
    feed = layout.read_feed(place.data_set)
    ((name, pictures),) = feed.items()
    pinned = torch.tensor(pictures).pin_memory()
    on_gpu = pinned.cuda()
    bound = engines.graphexec(place).InferenceSession(place.model, providers=[place.backend])

    def serve_all() -> Any:
        runs = [session.submit(None, feed) for _ in range(QUEUED)]
        return [run.result() for run in runs][-1]

    def measure() -> Figures:
        kernels = timing.median_ms(lambda: bound.run(None, {name: on_gpu}))
        copy = partial(on_gpu.copy_, pinned, non_blocking=True)
        bus = timing.median_ms(copy, torch.cuda.synchronize, calls=10)
        blocking = timing.median_ms(lambda: session.run(None, feed))
        start = time.perf_counter()
        serve_all()
        ms = 1000 * (time.perf_counter() - start) / QUEUED
        figures = {"ms": ms, "blocking_ms": blocking, "kernels_ms": kernels, "bus_ms": bus}
        return figures | {"of_limit": max(kernels, bus) / ms}

    bound.run(None, {name: on_gpu})
    return Ready(serve_all(), measure)
