"""The rows of the sweep, and their table."""

import functools
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from models import layout
from models.program import Program

from .. import tables
from ..cases import ONNXRUNTIME
from ..results import Row
from . import classical, elementwise, layers, movement, quantized, selections
from .probe import Probe

SIZES = (1, 10)
# A GPU needs larger tensors than a CPU's core, or only its launches are timed.
GPU_SCALE = 8
# A row is a cliff if it takes this many times ONNX Runtime's time, and this many ms more.
CPU_CLIFF, GPU_CLIFF = (2, 0.020), (1 / 0.9, 0.005)
# A row that moves more should reach half of its floor's speed.
LARGE_BYTES = 16e6


@functools.cache
def probes(scale: int) -> dict[str, Probe]:
    """By OPERATOR/VARIANT-xSIZE."""
    return {
        f"{probe.operator}/{probe.variant}-x{size}": probe
        for family in (elementwise, movement, selections, layers, quantized, classical)
        for size in SIZES
        for probe in family.probes(scale * size)
    }


def peaks(gx: Program, backend: str) -> dict[str, Any]:
    """The bytes and the operations that the device, or one of its cores, manages in a second."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, layout.MODEL_FILE)
        onnx.save(probes(1)["Relu/f32-x1"].build()[0], path)
        settings = "-b", backend, "--threads", "1", "--runs", "1", "--profile"
        found: list[dict[str, Any]] = gx.json("bench", path, *settings)["peaks"]
    return next((entry for entry in found if entry["backend"] == backend), {})


def _floor_ms(key: str, row: Row, peak: Mapping[str, Any]) -> float:
    arithmetic = (probes(1)[key].is_half and peak.get("float16_per_s")) or peak.get("float32_per_s")
    rates = {"bytes": peak.get("bytes_per_s"), "operations": arithmetic}
    return float(max(1000 * row.ours[name] / (rate or math.inf) for name, rate in rates.items()))


def share_of_floor(key: str, row: Row, peak: Mapping[str, Any]) -> float:
    """Waiting for a GPU takes longer than most floors, so there only the launches count."""
    return _floor_ms(key, row, peak) / float(row.ours.get("launches_ms") or row.ours["ms"])


def _peer_ms(row: Row) -> float:
    return float(row.sides.get(ONNXRUNTIME, {}).get("ms", math.inf))


def is_cliff(row: Row) -> bool:
    times, margin = CPU_CLIFF if row.backend == "cpu" else GPU_CLIFF
    return row.is_right and row.ours["ms"] > max(times * _peer_ms(row), _peer_ms(row) + margin)


def table(rows: Mapping[str, Row], peak: Mapping[str, Any]) -> str:
    """Rows that are wrong come first, then the cliffs, and then the rest by falling slowness."""

    def badness(key: str) -> tuple[bool, bool, float]:
        row = rows[key]
        return not row.is_right, is_cliff(row), row.ours.get("ms", 0) / _peer_ms(row)

    def cells(key: str) -> list[str]:
        row = rows[key]
        if not row.is_right:
            return [key, "", "", "WRONG" if row.ours else "FAILED", "", ""]
        ms, theirs = row.ours["ms"], _peer_ms(row) if row.ratio() else 0
        floor = _floor_ms(key, row, peak)
        slowness = f"{ms / theirs:.2f}" + " CLIFF" * is_cliff(row) if theirs else ""
        times = [tables.number(1000 * value) for value in (ms, theirs, floor)]
        share = f"{share_of_floor(key, row, peak):.0%}" * bool(floor)
        return [key, *times[:2], slowness, times[2], share]

    header = ["", "graphexec, µs", "ONNX Runtime, µs", "Times as long", "Floor, µs", "Of its speed"]
    text = tables.markdown(header, [cells(key) for key in sorted(rows, key=badness, reverse=True)])
    text += f"\n\n{sum(map(is_cliff, rows.values()))} of {len(rows)} rows are cliffs."
    large = {key: x for key, x in rows.items() if x.is_right and x.ours["bytes"] > LARGE_BYTES}
    fast = sum(share_of_floor(key, row, peak) >= 0.5 for key, row in large.items())
    ending = f" {fast} of the {len(large)} that move over 16 MB reach half of their floor's speed."
    return text + ending * bool(large)
