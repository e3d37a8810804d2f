"""Checks and times NF4 and FP4 on a CUDA GPU, beside bitsandbytes if it is installed."""

import argparse
import ctypes
import importlib
import importlib.util
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from bench.quantizer import BOOKS, CUDA, TYPES, Blockwise, Quantizer

INT_MAX = 2**31 - 1
PIECE = 2**30
RUNS = 20


class Packed:
    """Device arrays for the codes and statistics of `count` float16 values."""

    def __init__(self, book: str, count: int, block: int) -> None:
        self.codes = torch.zeros(-(-count // 2), dtype=torch.uint8, device="cuda")
        self.absmax = torch.zeros(-(-count // block), dtype=torch.float32, device="cuda")
        addresses = self.codes.data_ptr(), self.absmax.data_ptr()
        self.view = Blockwise(ctypes.sizeof(Blockwise), BOOKS[book], count, block, *addresses)


def round_trip(quantizer: Quantizer, values: torch.Tensor, block: int) -> list[torch.Tensor]:
    packed, decoded = Packed("nf4", values.numel(), block), torch.zeros_like(values)
    quantizer.quantize(TYPES["f16"], values.data_ptr(), packed.view)
    quantizer.dequantize(packed.view, TYPES["f16"], decoded.data_ptr())
    return [packed.codes, packed.absmax, decoded]


def equals_its_pieces(quantizer: Quantizer, values: torch.Tensor, block: int) -> bool:
    whole = round_trip(quantizer, values, block)
    for index, piece in enumerate(values.split(PIECE)):
        parts = round_trip(quantizer, piece, block)
        for array, part, elements in zip(whole, parts, (2, block, 1), strict=True):
            if not torch.equal(array.split(PIECE // elements)[index], part):
                return False
    return True


def report(name: str, work: Callable[[], object], moved_bytes: int) -> None:
    work()
    times = []
    for _ in range(RUNS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    tenths, median = statistics.quantiles(times, n=10), statistics.median(times)
    print(
        f"{name:56} {median:8.3f} ms (p10 {tenths[0]:.3f}, p90 {tenths[-1]:.3f})"
        f" {moved_bytes / median / 1e6:6.0f} GB/s",
        flush=True,
    )


def time_format(quantizer: Quantizer, values: torch.Tensor, book: str, block: int) -> None:
    packed, decoded = Packed(book, values.numel(), block), torch.empty_like(values)
    moved = values.nbytes + packed.codes.nbytes + packed.absmax.nbytes
    works: dict[str, Callable[[], object]] = {
        "quantise": partial(quantizer.quantize, TYPES["f16"], values.data_ptr(), packed.view),
        "dequantise": partial(quantizer.dequantize, packed.view, TYPES["f16"], decoded.data_ptr()),
    }
    if values.numel() <= INT_MAX and importlib.util.find_spec("bitsandbytes"):
        peer = importlib.import_module("bitsandbytes.functional")
        quantize = partial(peer.quantize_4bit, values, blocksize=block, quant_type=book)
        works["bitsandbytes quantise"] = quantize
        works["bitsandbytes dequantise"] = partial(peer.dequantize_4bit, *quantize())
    for name, work in works.items():
        report(f"{book} block {block}, {values.numel()}, {name}", work, moved)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.blockwise", description=__doc__)
    parser.add_argument("--library", type=Path, default=Path("build/libgraphexec.so"))
    library = parser.parse_args().library.resolve()
    values = torch.empty(2**32 + 12345, dtype=torch.float16, device="cuda")
    for piece in values.split(PIECE):
        piece.normal_()
    with Quantizer(library, CUDA) as quantizer:
        for count in (INT_MAX, INT_MAX + 1, INT_MAX + 63, INT_MAX + 65, values.numel()):
            if not equals_its_pieces(quantizer, values[:count], 64):
                print(f"one call on {count} values differs from its pieces", file=sys.stderr)
                return 1
        for book in BOOKS:
            for block in (64, 4096):
                time_format(quantizer, values[:PIECE], book, block)
        time_format(quantizer, values, "nf4", 64)
    return 0


if __name__ == "__main__":
    sys.exit(main())
