"""Times a step with each key/value cache at a long context, beside PyTorch's attention."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from models import decoders, program, reference
from models.layout import Array
from models.program import Failure, Program

from . import timing, turns
from .decoder_case import DecoderCase
from .perplexity import LAYOUTS
from .remote import Remote
from .report import number, render_filled

USUAL_LAYOUTS = ["contiguous", "paged", "tiered-int8"]
STEPS, RUNS = 64, 3
# Logits are checked, and launches timed, on so many layers. Their caches are still far above L2.
PROFILED_LAYERS = 3
# Of the logits after the prompt, against the contiguous cache's.
TOLERANCES = {"tiered-int8": 0.1, "tiered-int4": 1.0, "basis": 0.1}
EXACT_TOLERANCE = 2e-2
# A system limits the length of one argument.
PROMPT_IDS = 100


@dataclass(frozen=True)
class Timing:
    step_ms: float
    attention_us: float
    prefill_ms: float
    launches: int
    cache_bytes: int
    logits: Array


def pytorch_attention(case: DecoderCase) -> Iterator[Any]:
    """Yields when it is ready, then a layer's microseconds and the bandwidth of a copy."""
    import torch

    from .decoder_peer import copy_bandwidth
    from .pytorch_peer import Tensors, capture

    sizes, device = case.sizes, "cuda" if torch.cuda.is_available() else "cpu"
    queries = torch.randn(1, sizes.heads, 1, sizes.head_size, device=device).half()
    # Each layer has a cache of its own, or it would stay in L2.
    shape = (4, 2, 1, sizes.cache_heads, case.context, sizes.head_size)
    layers = torch.randn(shape, device=device).half()

    def forward() -> Tensors:
        attend = torch.nn.functional.scaled_dot_product_attention
        return tuple(attend(queries, *layer, enable_gqa=True) for layer in [*layers] * 4)

    run = capture(forward)[0] if device == "cuda" else forward
    yield None
    yield 1e3 * timing.median_ms(run) / len(forward()), list(copy_bandwidth(None))[-1]


def _generate(options: argparse.Namespace, folder: Path, layout: str, *more: str) -> Any:
    prompt = np.random.default_rng(0).integers(PROMPT_IDS, size=options.context - STEPS)
    arguments = ["--tokens", ",".join(map(str, prompt)), "--context", str(options.context)]
    arguments += ["-n", str(STEPS), "--ignore-eos", "--kv-cache", layout]
    arguments += ["-b", options.backend, "--no-fallback", *more]
    return Program(options.gx, options.timeout).json("generate", folder, *arguments)


def _first_logits(options: argparse.Namespace, folder: Path, layout: str) -> Array:
    with tempfile.TemporaryDirectory(prefix="gx-logits-") as output:
        _generate(options, folder, layout, "-o", output)
        logits: Array = np.load(Path(output) / "logits.npy")[0]
    return logits


def _time(
    options: argparse.Namespace, whole: Path, short: Path, layout: str, logits: Array
) -> Timing:
    profile = _generate(options, short, layout, "--profile")
    report = _generate(options, whole, layout, "--runs", str(RUNS))
    attentions = [step["microseconds"] for step in profile["steps"] if step["kind"] == "attention"]
    return Timing(
        1e3 / report["tokens_per_s"],
        statistics.median(attentions),
        report["prefill_ms"],
        report["launches"],
        report["cache_bytes"],
        logits,
    )


def _cells(
    layout: str, own: Timing, plain: Timing, layers: int, peer: tuple[float, float] | None
) -> dict[str, str]:
    error = reference.relative_error(own.logits, plain.logits)
    is_wrong = not error <= TOLERANCES.get(layout, EXACT_TOLERANCE)
    streamed = own.cache_bytes / layers / own.attention_us * 1e6
    return {
        "cache": layout,
        "step ms": f"{own.step_ms:.3f}",
        "speed": "WRONG" if is_wrong else f"{plain.step_ms / own.step_ms:.2f}",
        "attention us": f"{own.attention_us:.1f}",
        "PyTorch us": number(peer[0] if peer else None, ".1f"),
        "of copy bandwidth": number(streamed / peer[1] if peer else None, ".0%"),
        "cache MB": f"{own.cache_bytes / 1e6:.0f}",
        "memory": f"{own.cache_bytes / plain.cache_bytes:.1%}",
        "launches": str(own.launches),
        "first token ms": f"{own.prefill_ms:.0f}",
        "error": f"{error:.1e}",
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.caches", description=__doc__)
    add = parser.add_argument
    add("--caches", nargs="+", choices=LAYOUTS, default=USUAL_LAYOUTS)
    add("--model", choices=decoders.NAMES, default="qwen3-0.6b-int4", metavar="NAME")
    add("--layers", type=program.positive, metavar="N", help="in place of the usual count")
    add("--context", type=program.positive, default=32768, metavar="N")
    add("--no-peer", action="store_true", help="leave PyTorch out")
    add("-b", "--backend", default="cuda")
    add("-o", "--output", type=Path, default=decoders.CACHE, metavar="DIR", help="keeps the models")
    program.add_arguments(parser, timeout=120)
    return parser


def main() -> int:
    options = _parser().parse_args()
    case = DecoderCase(options.model, options.output, options.context)
    name = "bench.caches:pytorch_attention"
    layouts = list(dict.fromkeys([LAYOUTS[0], *options.caches]))
    turns.begin_preparing()
    remote = None if options.no_peer else Remote(name, case, options.timeout)
    try:
        folder = decoders.make(options.model, options.output, options.layers)
        short = decoders.make(options.model, options.output, PROFILED_LAYERS)
        with ThreadPoolExecutor() as pool:
            checked = list(pool.map(lambda layout: _first_logits(options, short, layout), layouts))
        if remote:
            remote.result()
        turns.begin_timing()
        timings = {
            layout: _time(options, folder, short, layout, logits)
            for layout, logits in zip(layouts, checked, strict=True)
        }
        peer = remote.next_result() if remote else None
    except Failure as failure:
        print(failure, file=sys.stderr)
        return 1
    finally:
        if remote:
            remote.close()
    layers, plain = options.layers or case.sizes.layers, timings[LAYOUTS[0]]
    rows = [_cells(layout, own, plain, layers, peer) for layout, own in timings.items()]
    print(f"{folder.name} on {options.backend}, context {options.context}")
    print(render_filled(rows))
    return int(any(row["speed"] == "WRONG" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
