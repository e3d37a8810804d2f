"""Times NF4 and FP4 on a CUDA GPU, beside bitsandbytes. Each call allocates its own results."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from bitsandbytes import functional as peer

from bench.packed import INT_MAX, Packed, dequantize, quantize
from bench.quantizer import BOOKS, CUDA, Quantizer

COUNT = 2**30
LARGE_COUNT = 2**32 + 12345
RUNS = 20
WARM_UP_RUNS = 5

# The share of codes that may differ, as they lie on a threshold.
DIFFERING_CODES = 2e-4

Work = Callable[[], object]


@dataclass
class Row:
    name: str
    moved_bytes: int
    ours: Work
    its: Work | None  # bitsandbytes takes no more than INT_MAX values


@dataclass
class Measurement:
    event_ms: list[float]
    wall_ms: list[float]
    peak_bytes: int

    def bandwidth(self, moved_bytes: int) -> float:
        return moved_bytes / statistics.median(self.event_ms) / 1e6


def bytes_outside_pytorch() -> int:
    free, total = torch.cuda.mem_get_info()
    return int(total - free - torch.cuda.memory_reserved())


def measure(work: Work) -> Measurement:
    for _ in range(WARM_UP_RUNS):
        work()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated() + bytes_outside_pytorch()
    result = Measurement([], [], 0)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(RUNS):
        # Behind other work, the events time the device alone.
        work()
        start.record()
        work()
        end.record()
        end.synchronize()
        result.event_ms.append(start.elapsed_time(end))
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        result.wall_ms.append(1000 * (time.perf_counter() - began))
    result.peak_bytes = torch.cuda.max_memory_allocated() + bytes_outside_pytorch() - held
    return result


def count_launches(work: Work) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def check(ours: Packed, its: Packed) -> None:
    differing = torch.count_nonzero(ours.arrays["codes"] != its.arrays["codes"])
    if differing > DIFFERING_CODES * ours.count:
        raise RuntimeError(f"{differing} bytes of {ours.book} codes differ from bitsandbytes'")


def rows_of(
    quantizer: Quantizer, values: torch.Tensor, book: str, block: int, is_nested: bool = False
) -> Iterator[Row]:
    packed = quantize(quantizer, values, book, block, is_nested)
    statistics_name = "absmax_codes" if is_nested else "absmax"
    moved = values.nbytes + packed.arrays["codes"].nbytes + packed.arrays[statistics_name].nbytes
    its_quantize = its_dequantize = None
    if values.numel() <= INT_MAX:
        options = {"blocksize": block, "quant_type": book, "compress_statistics": is_nested}
        its_quantize = partial(peer.quantize_4bit, values, **options)
        codes, state = its_quantize()
        check(packed, Packed.of_peer(codes, state))
        its_dequantize = partial(peer.dequantize_4bit, codes, state)
        decoded = dequantize(quantizer, Packed.of_peer(codes, state), values.dtype)
        if not torch.equal(decoded, its_dequantize()):
            raise RuntimeError(f"{book} values differ from bitsandbytes'")
    name = f"{values.numel()} {book} {block}{' nested' if is_nested else ''}"
    ours = partial(quantize, quantizer, values, book, block, is_nested)
    yield Row(f"{name} quantise", moved, ours, its_quantize)
    ours = partial(dequantize, quantizer, packed, values.dtype)
    yield Row(f"{name} dequantise", moved, ours, its_dequantize)


def spread(times: list[float]) -> str:
    tenths = statistics.quantiles(times, n=10)
    return f"{statistics.median(times):7.3f} ({tenths[0]:.3f}, {tenths[-1]:.3f})"


def report(row: Row) -> float:
    """Prints the row's times, and returns our bandwidth."""
    works = {"graphexec": row.ours, "bitsandbytes": row.its}
    results = {name: measure(work) for name, work in works.items() if work}
    ours = results["graphexec"].bandwidth(row.moved_bytes)
    for name, result in results.items():
        bandwidth = result.bandwidth(row.moved_bytes)
        print(
            f"{row.name:37} {name:12} event {spread(result.event_ms)} wall {spread(result.wall_ms)}"
            f" {bandwidth:5.0f} GB/s {result.peak_bytes / 2**20:5.0f} MiB"
            + (f"  we are {ours / bandwidth:.2f}x" if name != "graphexec" else "")
        )
    return ours


def run(quantizer: Quantizer) -> None:
    values = torch.randn(LARGE_COUNT, dtype=torch.float16, device="cuda")
    forms = [(book, block, False) for block in (64, 4096) for book in BOOKS] + [("nf4", 64, True)]
    rows = [row for form in forms for row in rows_of(quantizer, values[:COUNT], *form)]
    print("float16 values, format, block; median (p10, p90) in ms; read and written; peak memory")
    bandwidths = {row.name: report(row) for row in rows}
    for row in rows_of(quantizer, values, "nf4", 64):
        ordinary = bandwidths[row.name.replace(str(LARGE_COUNT), str(COUNT))]
        print(f"  that is {report(row) / ordinary:.1%} of our bandwidth with 32-bit indices")

    # The profiler slows launches from then on, so it comes last.
    for row in rows:
        counts = [count_launches(work) for work in (row.ours, row.its) if work]
        print(f"{row.name:37} launches: {counts[0]}, and bitsandbytes {counts[1]}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.blockwise", description=__doc__)
    parser.add_argument("--library", type=Path, default=Path("build/libgraphexec.so"))
    with Quantizer(parser.parse_args().library.resolve(), CUDA) as quantizer:
        run(quantizer)
    return 0


if __name__ == "__main__":
    sys.exit(main())
