"""The table of each group, as a run prints it and as the manual holds it."""

import math
import statistics
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .case import OURS, Case
from .cases import DIRECT, GENAI, GROUPS, ONNXRUNTIME, PYTORCH
from .results import Results, Row

NAMES = {
    OURS: "graphexec",
    PYTORCH: "PyTorch",
    ONNXRUNTIME: "ONNX Runtime",
    GENAI: "onnxruntime-genai",
    "bitsandbytes": "bitsandbytes",
    "cuda": "CUDA",
    DIRECT: "`gx bench`",
}
EARLIER = "†"
MOST_NAMED = 8


@dataclass(frozen=True)
class Line:
    case: Case
    row: Row


Cell = Callable[[Line], str]
Columns = dict[str, Cell]


def number(value: float | None) -> str:
    """To three significant digits, or whole."""
    if not value:
        return ""
    text = f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _cell(side: str, name: str, show: Callable[[float, Case], str]) -> Cell:
    def cell(line: Line) -> str:
        figures = line.row.sides.get(side, {})
        if name not in figures:
            return ""
        is_peers_error = side != OURS and figures.get("is_wrong")
        marks = EARLIER * bool(figures.get("is_earlier")) + " (wrong)" * bool(is_peers_error)
        return show(figures[name], line.case) + marks

    return cell


def figure(name: str, side: str = OURS, scale: float = 1) -> Cell:
    return _cell(side, name, lambda value, _: number(scale * value))


def rate(unit: float, side: str = OURS, name: str = "ms") -> Cell:
    """The row's work in a second."""
    return _cell(side, name, lambda ms, case: number(1000 * case.work / ms / unit))


def ratio(name: str = "ms") -> Cell:
    def cell(line: Line) -> str:
        if line.row.ours.get("is_wrong"):
            return "WRONG"
        return f"{value:.2f}" if (value := line.row.ratio(name)) else ""

    return cell


def _scientific(error: float) -> str:
    return f"{error:.0e}".replace("e-0", "e-") if error else "0"


def _error(line: Line) -> str:
    if line.case.limit is None:
        return "time only"
    error = line.row.ours.get("error")
    text = "" if error is None else _scientific(error)
    return f"WRONG {text}" if line.row.ours.get("is_wrong") else text


def _times(*sides: str) -> Columns:
    return {f"{NAMES[side]}, ms": figure("ms", side) for side in sides}


NETWORKS = _times(OURS, PYTORCH, ONNXRUNTIME) | {"Ratio": ratio()}
DECODING = {
    "Tokens/s": rate(1),
    "PyTorch's": rate(1, PYTORCH),
    "Ratio": ratio(),
    "Prompt, ms": figure("prompt_ms"),
    "PyTorch's, ms": figure("prompt_ms", PYTORCH),
    "GB/s read": figure("gb_per_s"),
    "Peak memory over weights and cache": figure("memory"),
}
# Other groups have the columns of NETWORKS, and end with their mean.
START = NETWORKS | {
    "Peak memory, MB": figure("peak_mb"),
    "ONNX Runtime's": figure("peak_mb", ONNXRUNTIME),
}
TABULAR = {
    "graphexec, µs": figure("ms", scale=1000),
    "ONNX Runtime, µs": figure("ms", ONNXRUNTIME, 1000),
    "Ratio": ratio(),
}
COLUMNS: dict[str, Columns] = {
    "padding": NETWORKS,
    "provider": {"Through the provider, ms": figure("ms"), **_times(DIRECT), "Ratio": ratio()},
    "operators": _times(OURS, ONNXRUNTIME)
    | {f"{NAMES[x]}, TFLOP/s": rate(1e12, x) for x in (OURS, PYTORCH, ONNXRUNTIME)}
    | {"Ratio": ratio()},
    "8-bit": NETWORKS
    | {
        "TFLOP/s": rate(1e12),
        "ONNX Runtime's error": _cell(ONNXRUNTIME, "error", lambda error, _: _scientific(error)),
    },
    "weights": TABULAR | {"GB/s of weights": figure("gb_per_s"), "TFLOP/s": rate(1e12)},
    "serving": NETWORKS
    | {
        "Slowest over its median": figure("slowest"),
        "Cold start, s": figure("cold_start_s"),
        "Warm start, s": figure("warm_start_s"),
    },
    "streams": {
        "Mean, ms": figure("ms"),
        "ONNX Runtime's": figure("ms", ONNXRUNTIME),
        "Slowest, ms": figure("slowest_ms"),
        "Worst share of the allowance": figure("of_allowed"),
        "Warm, ms": figure("warm_ms"),
        "Waiting for kernels, warm": figure("specialised_ms"),
    },
    "first-result": {
        "Empty cache, s": figure("ms", scale=1e-3),
        "Kernel file, s": figure("compiled_ms", scale=1e-3),
        "The driver's start alone": figure("driver_ms", scale=1e-3),
    },
    "queued": {
        "Queued, ms": figure("ms"),
        "One at a time": figure("blocking_ms"),
        "The kernels": figure("kernels_ms"),
        "The bus": figure("bus_ms"),
        "Share of the limit": _cell(OURS, "of_limit", lambda share, _: f"{share:.0%}"),
    },
    "decoding": DECODING,
    "webgpu-decoding": DECODING,
    "families": {
        "Tokens/s": rate(1),
        "onnxruntime-genai's": rate(1, GENAI),
        "Ratio": ratio(),
        "GB/s read": figure("gb_per_s"),
        "4,096 tokens of prompt, ms": figure("prompt_ms"),
        "onnxruntime-genai's, ms": figure("prompt_ms", GENAI),
        "Its ratio": ratio("prompt_ms"),
    },
    "speech": {
        "30 s to 100 tokens, ms": figure("ms"),
        "onnxruntime-genai's": figure("ms", GENAI),
        "Ratio": ratio(),
        "To the first token, ms": figure("prompt_ms"),
        "onnxruntime-genai's, ms": figure("prompt_ms", GENAI),
    },
    "batches": {
        "Tokens/s": rate(1),
        "With top-p and a penalty": rate(1, name="sampled_ms"),
        "Which adds": _cell(OURS, "sampling_cost", lambda share, _: f"{share:.0%}"),
    },
    "prompts": {"To the first token, ms": figure("ms"), "Tokens/s": rate(1)},
    "webgpu-networks": _times(OURS, ONNXRUNTIME) | {"Ratio": ratio(), "Error": _error},
    "requests": {
        "Tokens/s": figure("tokens_per_s"),
        "To the first token, ms": figure("first_ms"),
        "Its 99th percentile": figure("first_p99_ms"),
        "Between tokens, ms": figure("between_ms"),
        "Their 99th percentile": figure("between_p99_ms"),
        "All, s": figure("ms", scale=1e-3),
        "Over the planned time": figure("of_planned"),
    },
    "formats": {
        "A step, ms": figure("ms"),
        "Share of `int4`'s tokens/s": _cell(OURS, "of_int4", lambda share, _: f"{share:.0%}"),
    },
    "caches": {
        "A layer's attention, µs": figure("ms", scale=1000),
        "PyTorch's, µs": figure("ms", PYTORCH, 1000),
        "GB/s read": figure("gb_per_s"),
        "A step, ms": figure("step_ms"),
        "The prompt, s": figure("prompt_ms", scale=1e-3),
        "Memory, MB": figure("cache_mb"),
    },
    "blockwise": {
        "Quantise, GB/s": rate(1e9),
        "bitsandbytes', GB/s": rate(1e9, "bitsandbytes"),
        "Dequantise, GB/s": rate(1e9, name="dequantize_ms"),
        "bitsandbytes'": rate(1e9, "bitsandbytes", "dequantize_ms"),
    },
    "webgpu": {
        "WebGPU, ms": figure("ms"),
        **_times("cuda"),
        "WebGPU, GB/s": rate(1e9),
        "CUDA, GB/s": rate(1e9, "cuda"),
        "Share of CUDA's speed": ratio(),
    },
    "cpu-decoding": {
        "A token, ms": figure("ms"),
        "ONNX Runtime's": figure("ms", ONNXRUNTIME),
        "Ratio": ratio(),
        "The prompt, ms": figure("prompt_ms"),
        "ONNX Runtime's, ms": figure("prompt_ms", ONNXRUNTIME),
        "Its ratio": ratio("prompt_ms"),
    },
    "cpu-start": START,
    "cpu-tabular-1": TABULAR,
    "cpu-tabular-2": TABULAR,
    "cpu-tabular-start": START,
    "python": {
        "C, µs": figure("c_ms", scale=1000),
        "Python, µs": figure("ms", scale=1000),
        "ONNX Runtime, µs": figure("ms", ONNXRUNTIME, 1000),
    },
    "scale": {
        "CPU time, s": figure("ms", scale=1e-3),
        "Growth": figure("time_growth"),
        "Peak memory, GB": figure("peak_mb", scale=1e-3),
        "Its growth": figure("memory_growth"),
    },
}


def lines_of(group: str, results: Results) -> list[Line]:
    keys = {f"{group}/{case.name}": case for case in GROUPS[group]}
    return [Line(case, results[key]) for key, case in keys.items() if key in results]


def ratios_of(group: str, results: Results) -> list[float]:
    """Of the whole group, or none: a mean that lacked the rows that failed would mislead."""
    ratios = [line.row.ratio() or 0 for line in lines_of(group, results)]
    return ratios if len(ratios) == len(GROUPS[group]) and all(ratios) else []


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head, *body = ("| " + " | ".join(cells) + " |" for cells in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])


def caption(lines: Sequence[Line]) -> str:
    """The devices, the peers' versions, and what else the rows say of their measuring."""
    sides = [(name, own) for line in lines for name, own in line.row.sides.items() if name != OURS]
    peers = dict.fromkeys(f"{NAMES[x]} {own['version']}" for x, own in sides if "version" in own)
    devices = " and ".join(dict.fromkeys(line.row.device for line in lines))
    sentences = [f"Measured on {devices}{', beside ' * bool(peers)}{' and '.join(peers)}."]
    if any(own.get("is_earlier") for _, own in sides):
        sentences.append(f"A peer's figure marked {EARLIER} is from an earlier run.")
    sentences += dict.fromkeys(line.row.method for line in lines if line.row.method)
    return textwrap.fill(" ".join(sentences), 100, break_on_hyphens=False)


def render(group: str, results: Results) -> str:
    """The rows that have results, less the columns that none of them has."""
    lines = lines_of(group, results)
    if not lines:
        if len(GROUPS[group]) > MOST_NAMED:
            return f"These {len(GROUPS[group])} rows have not been measured."
        titles = "; ".join(case.title for case in GROUPS[group])
        return textwrap.fill(f"These have not been measured: {titles}.", 100)
    columns = COLUMNS.get(group, NETWORKS) | {"Error": _error}
    columns = {title: cell for title, cell in columns.items() if any(map(cell, lines))}
    rows = [[line.case.title, *(cell(line) for cell in columns.values())] for line in lines]
    if group not in COLUMNS and (ratios := ratios_of(group, results)):
        mean = f"**{statistics.geometric_mean(ratios):.2f}**"
        rows.append(["**geometric mean**", *(mean * (title == "Ratio") for title in columns)])
    return f"{markdown(['', *columns], rows)}\n\n{caption(lines)}"
