"""BERT-base as a server meets it: starting up, then requests of any length, host to host."""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch

from models import catalog, export
from models.layout import Array
from models.request import Request

from . import engines, pytorch
from .case import Figures, Place, Ready

REQUESTS = 1000
SHORTEST, LONGEST = 8, 512
# The peer pads to a multiple of this, and has a graph for each such length.
BUCKET = 64
# Few requests have just the same length, so the median for a length is over this many around it.
NEIGHBOURS = 15
DIGITS = catalog.CACHE.parent / "digits" / "digits.onnx"

# The seconds from loading to a result, once a tiny model has made the context.
START = """
import sys, time, numpy
package, tiny, model, backend = sys.argv[1:]
sys.path.insert(0, package)
from graphexec import InferenceSession
InferenceSession(tiny, providers=[backend])
start = time.perf_counter()
InferenceSession(model, providers=[backend]).run(None, {"input_ids": numpy.ones((1, 128), "i8")})
print(time.perf_counter() - start)
"""

Serve = Callable[[Array], Array]


def _requests() -> list[Array]:
    random = np.random.default_rng(0)
    lengths = random.integers(SHORTEST, LONGEST, REQUESTS, endpoint=True)
    return [random.integers(1, 1000, (1, length)) for length in lengths]


def _padded_length(ids: Array) -> int:
    return -(-ids.size // BUCKET) * BUCKET


def _checked_requests() -> list[Array]:
    """One from each bucket."""
    return list({_padded_length(ids): ids for ids in _requests()}.values())


def _encoder(name: str) -> Any:
    pytorch.configure()
    encoder = catalog.network(Request(name, random=True, batch=1, length=128)).module
    encoder.pooler = None
    return encoder.half()


def write(name: str, place: Place) -> list[Array]:
    outputs, feeds = ["last_hidden_state"], [{"input_ids": _requests()[0]}]
    axes = {"input_ids": {0: "batch", 1: "sequence"}}
    network = export.Network(_encoder(name), export.fields(*outputs), outputs, feeds, axes)
    onnx.save(export.export(network, "torchscript", fp16=True), place.model)
    device = pytorch.device_for(place)
    encoder = network.module.to(device, torch.float32)
    return pytorch.arrays([encoder(torch.tensor(x, device=device))[0] for x in _checked_requests()])


def _measure(serve: Serve) -> Figures:
    """After two passes that warm up. As in `timeit`, no garbage is collected."""
    requests, times = _requests(), []
    gc.disable()
    for ids in requests * 3:
        start = time.perf_counter()
        serve(ids)
        times.append(1000 * (time.perf_counter() - start))
    by_length = np.array(times[-REQUESTS:])[np.argsort([ids.size for ids in requests])]
    starts = np.clip(np.arange(REQUESTS) - NEIGHBOURS // 2, 0, REQUESTS - NEIGHBOURS)
    medians = [statistics.median(by_length[start : start + NEIGHBOURS]) for start in starts]
    return {"ms": float(by_length.mean()), "slowest": float(np.max(by_length / medians))}


def ours(place: Place) -> Ready:
    package = engines.graphexec(place)
    session = package.InferenceSession(place.model, providers=[place.backend])

    def serve(ids: Array) -> Any:
        return session.run(None, {"input_ids": ids})[0]

    def measure() -> Figures:
        folder = os.path.dirname(package.__path__[0])
        command = [sys.executable, "-c", START, folder, DIGITS, place.model, place.backend]
        with tempfile.TemporaryDirectory() as cache:
            variables = os.environ | {"GX_CACHE_DIR": cache}
            cold, warm = (float(subprocess.check_output(command, env=variables)) for _ in range(2))
        return _measure(serve) | {"cold_start_s": cold, "warm_start_s": warm}

    return Ready(list(map(serve, _checked_requests())), measure)


def _bucket(encoder: Any, length: int, device: str) -> Serve:
    """The ids and the mask travel together, and the copies are part of the graph."""
    pinned = {"pin_memory": device == "cuda"}
    sent = torch.ones(2, length, dtype=torch.int64, **pinned)
    received = torch.empty(1, length, encoder.config.hidden_size, dtype=torch.float16, **pinned)

    def forward() -> pytorch.Tensors:
        ids, mask = sent.to(device, non_blocking=True).split(1)
        hidden = encoder(input_ids=ids, attention_mask=mask)[0]
        return (received.copy_(hidden, non_blocking=True),)

    replay = pytorch.Replay(forward, device)
    padded, result = sent.numpy(), received.numpy()

    def serve(ids: Array) -> Any:
        padded[:] = 0
        padded[0, : ids.size] = ids[0]
        padded[1, : ids.size] = 1
        replay.run()
        replay.wait()
        return result[:, : ids.size].copy()

    return serve


def peer(name: str, place: Place) -> Ready:
    device, lengths = pytorch.device_for(place), range(BUCKET, LONGEST + 1, BUCKET)
    # Past its limit on shapes, torch.compile would quietly run the module as it is.
    torch._dynamo.config.recompile_limit = 2 * len(lengths)
    encoder = torch.compile(_encoder(name).to(device), dynamic=False, fullgraph=True)
    buckets = {length: _bucket(encoder, length, device) for length in lengths}

    def serve(ids: Array) -> Array:
        return buckets[_padded_length(ids)](ids)

    return Ready(list(map(serve, _checked_requests())), lambda: _measure(serve), pytorch.VERSION)
