"""NF4 and FP4 on a CUDA GPU, beside bitsandbytes. Each call allocates its own results."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import bitsandbytes
import torch

from models.layout import Array

from . import packed, pytorch, timing
from .case import Figures, Place, Ready
from .quantizer import CUDA, Quantizer

CHECKED_COUNT = 2**22
# Behind other calls, a call's time is the device's alone.
QUEUED_CALLS = 8

Quantize = Callable[[torch.Tensor], Any]
Dequantize = Callable[[Any], torch.Tensor]


def _values(count: int) -> torch.Tensor:
    torch.manual_seed(0)
    return torch.randn(count, dtype=torch.float16, device="cuda")


def _ready(count: int, quantize: Quantize, dequantize: Dequantize, version: str = "") -> Ready:
    def measure() -> Figures:
        values = _values(count)
        works = {
            "ms": partial(quantize, values),
            "dequantize_ms": partial(dequantize, quantize(values)),
        }
        wait = torch.cuda.synchronize
        return {name: timing.median_ms(work, wait, QUEUED_CALLS) for name, work in works.items()}

    return Ready(pytorch.arrays([dequantize(quantize(_values(CHECKED_COUNT)))]), measure, version)


def ours(book: str, block: int, is_nested: bool, count: int, place: Place) -> Ready:
    quantizer = Quantizer(Path(place.gx.command[-1]).resolve().parent / "libgraphexec.so", CUDA)
    quantize = partial(packed.quantize, quantizer, book=book, block=block, is_nested=is_nested)
    return _ready(count, quantize, partial(packed.dequantize, quantizer, dtype=torch.float16))


def peer(book: str, block: int, is_nested: bool, count: int, _: Place) -> Ready:
    functions = bitsandbytes.functional
    settings = {"blocksize": block, "quant_type": book, "compress_statistics": is_nested}
    quantize = partial(functions.quantize_4bit, **settings)
    return _ready(
        count, quantize, lambda pair: functions.dequantize_4bit(*pair), bitsandbytes.__version__
    )


def round_trip(book: str, block: int, is_nested: bool, count: int, place: Place) -> list[Array]:
    return list(peer(book, block, is_nested, count, place).outputs or [])
