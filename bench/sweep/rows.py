"""The probes as rows for the runner, and their table."""

import functools
import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

from models import layout, reference
from models.layout import Array
from models.program import Program

from .. import engines, tables, timing
from ..case import OURS, Case, Place, Ready, Side
from ..cases import ONNXRUNTIME
from ..results import Row
from . import classical, elementwise, layers, movement, quantized
from .probe import Probe

SIZES = (1, 10)
# A GPU needs larger tensors than a CPU's core, or only its launches are timed.
GPU_SCALE = 8
# A row is a cliff if it takes this many times ONNX Runtime's time, and this many ms more.
CPU_CLIFF, GPU_CLIFF = (2, 0.020), (1 / 0.9, 0.005)
# Marks the folder of a row that ONNX Runtime cannot run.
NO_PEER = "no-peer"
REFUSALS = (
    onnxruntime_errors.Fail,
    onnxruntime_errors.InvalidArgument,
    onnxruntime_errors.InvalidGraph,
    onnxruntime_errors.NotImplemented,
)


@functools.cache
def probes(scale: int) -> dict[str, Probe]:
    """By OPERATOR/VARIANT-xSIZE."""
    return {
        f"{probe.operator}/{probe.variant}-x{size}": probe
        for family in (elementwise, movement, layers, quantized, classical)
        for size in SIZES
        for probe in family.probes(scale * size)
    }


def _scale(place: Place) -> int:
    return GPU_SCALE if place.backend == "cuda" else 1


def _probe(key: str, place: Place) -> Probe:
    return probes(_scale(place))[key]


def _comparable(probe: Probe, outputs: Sequence[Array]) -> list[Array]:
    return [x.astype(np.float32) if probe.is_rounded else x for x in outputs]


def _write(key: str, place: Place) -> list[Array]:
    """The expected outputs are ONNX Runtime's, or where it lacks the operator, the oracle's."""
    probe = _probe(key, place)
    model, feed = probe.build()
    text = model.SerializeToString()
    try:
        outputs = reference.open_session(text, threads=1).run(None, feed)
    except REFUSALS:
        (place.folder / NO_PEER).touch()
    if probe.needs_oracle or (place.folder / NO_PEER).exists():
        outputs = engines.graphexec(place).InferenceSession(text, None, ["cpu_ref"]).run(None, feed)
    for port, output in zip(model.graph.output, outputs, strict=True):
        kind = onnx.helper.np_dtype_to_tensor_dtype(output.dtype)
        port.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, output.shape))
    onnx.save(model, place.model)
    layout.write_tensors(place.data_set, "input", feed)
    return _comparable(probe, outputs)


def _on_one_thread(package: Any, provider: str, place: Place) -> Ready:
    options = engines.session_options(package, threads=1)
    options.log_severity_level = 3
    session = package.InferenceSession(place.model, options, providers=[provider])
    run = partial(session.run, None, layout.read_feed(place.data_set))
    return Ready(run(), lambda: {"ms": timing.brief_cpu_ms(run)}, package.__version__)


def _ours(key: str, place: Place) -> Ready:
    if place.backend == "cpu":
        ready = _on_one_thread(engines.graphexec(place), "cpu", place)
    else:
        ready = engines.gx(place)
    probe, outputs = _probe(key, place), ready.outputs or []
    work = {"bytes": probe.bytes_moved(outputs), "operations": probe.operations}
    return Ready(_comparable(probe, outputs), lambda: ready.measure() | work)


def _theirs(place: Place) -> Ready:
    """It is only timed."""
    if (place.folder / NO_PEER).exists():
        return Ready(None, dict)
    if place.backend == "cuda":
        return replace(engines.onnxruntime_bound(place), outputs=None)
    return replace(_on_one_thread(onnxruntime, engines.CPU_PROVIDER, place), outputs=None)


def _case(key: str, probe: Probe) -> Case:
    sides = [Side(OURS, partial(_ours, key)), Side(ONNXRUNTIME, _theirs)]
    return Case(key.partition("/")[2], key, partial(_write, key), sides, "cpu", probe.limit)


CASES = {key: _case(key, probe) for key, probe in probes(1).items()}


def peaks(gx: Program, backend: str) -> dict[str, Any]:
    """The bytes and the operations that the device, or one of its cores, manages in a second."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, layout.MODEL_FILE)
        onnx.save(probes(1)["Relu/f32-x1"].build()[0], path)
        settings = "-b", backend, "--threads", "1", "--runs", "1", "--profile"
        found: list[dict[str, Any]] = gx.json("bench", path, *settings)["peaks"]
    return next((entry for entry in found if entry["backend"] == backend), {})


def _floor_ms(row: Row, peak: Mapping[str, Any], is_half: bool) -> float:
    arithmetic = (is_half and peak.get("float16_per_s")) or peak.get("float32_per_s")
    rates = {"bytes": peak.get("bytes_per_s"), "operations": arithmetic}
    return float(max(1000 * row.ours[name] / (rate or math.inf) for name, rate in rates.items()))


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
        floor = _floor_ms(row, peak, probes(1)[key].is_half)
        slowness = f"{ms / theirs:.2f}" + " CLIFF" * is_cliff(row) if theirs else ""
        times = [tables.number(1000 * value) for value in (ms, theirs, floor)]
        return [key, *times[:2], slowness, times[2], f"{floor / ms:.0%}" * bool(floor)]

    header = ["", "graphexec, µs", "ONNX Runtime, µs", "Times as long", "Floor, µs", "Of its speed"]
    text = tables.markdown(header, [cells(key) for key in sorted(rows, key=badness, reverse=True)])
    return f"{text}\n\n{sum(map(is_cliff, rows.values()))} of {len(rows)} rows are cliffs."
