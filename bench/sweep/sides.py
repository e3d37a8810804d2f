"""One row of the sweep inside its process: what is expected, and the two sides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

from models import compare, layout, reference
from models.layout import Array, Feed

from .. import engines, timing
from ..case import Figures, Place, Ready
from .probe import Probe
from .rows import GPU_SCALE, probes

REFUSALS = (
    onnxruntime_errors.Fail,
    onnxruntime_errors.InvalidArgument,
    onnxruntime_errors.InvalidGraph,
    onnxruntime_errors.NotImplemented,
)
# Beyond this, a run's time is all but that of its launches.
LONGEST_PROFILED_MS = 0.5


@dataclass(frozen=True)
class Trial:
    key: str
    probe: Probe
    model: bytes
    feed: Feed
    expected: Sequence[Array]
    onnxruntime_runs_it: bool


def prepare(key: str, place: Place) -> Trial:
    """The expected outputs are ONNX Runtime's, or where it lacks the operator, the oracle's."""
    probe = probes(GPU_SCALE if place.backend == "cuda" else 1)[key]
    model, feed = probe.build()
    text = model.SerializeToString()
    try:
        outputs = reference.open_session(text, threads=1).run(None, feed)
    except REFUSALS:
        outputs = []
    is_run = bool(outputs)
    if probe.needs_oracle or not is_run:
        outputs = engines.graphexec(place).InferenceSession(text, None, ["cpu_ref"]).run(None, feed)
    for port, output in zip(model.graph.output, outputs, strict=True):
        kind = onnx.helper.np_dtype_to_tensor_dtype(output.dtype)
        port.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, output.shape))
    return Trial(key, probe, model.SerializeToString(), feed, outputs, is_run)


def _on_one_thread(package: Any, provider: str, trial: Trial) -> Ready:
    options = engines.session_options(package, threads=1)
    options.log_severity_level = 3
    session = package.InferenceSession(trial.model, options, providers=[provider])
    run = partial(session.run, None, trial.feed)
    return Ready(run(), lambda: {"ms": timing.brief_cpu_ms(run)})


def _bind(package: Any, session: Any, trial: Trial) -> tuple[Callable[[], None], Any, Any]:
    """A run with its inputs and outputs on the GPU, and those."""
    values, binding = package.OrtValue, session.io_binding()
    inputs = {
        name: values.ortvalue_from_numpy(x, "cpu" if trial.probe.is_size(name) else "cuda", 0)
        for name, x in trial.feed.items()
    }
    outputs = [
        values.ortvalue_from_shape_and_type(list(x.shape), x.dtype.type, "cuda", 0)
        for x in trial.expected
    ]
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for port, value in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(port.name, value)

    # ONNX Runtime's binding does not keep its values alive.
    def run(_: object = (inputs, outputs)) -> None:
        session.run_with_iobinding(binding)

    return run, inputs, outputs


def _ours_on_cuda(package: Any, trial: Trial) -> Ready:
    session = package.InferenceSession(trial.model, providers=["cuda"])
    run, inputs, outputs = _bind(package, session, trial)
    # The fourth is replayed, and is the one to check: it finds what the others left in scratch.
    # Only the first draws the random numbers that are expected.
    for turn in range(4):
        run()
        if turn == (0 if trial.probe.is_random else 3):
            results = [value.numpy() for value in outputs]

    def measure() -> Figures:
        figures: Figures = {"ms": timing.brief_ms(run)}
        if figures["ms"] < LONGEST_PROFILED_MS:
            steps = session._runner.call(
                package._native.time_launches, inputs, session._all_outputs
            )
            times = [microseconds / 1000 for *_, microseconds in steps]
            if times and all(backend == "cuda" for backend, *_ in steps):
                figures |= {"launches_ms": min(sum(times), figures["ms"]), "profile": times}
        return figures

    return Ready(results, measure)


def _ours_from_files(trial: Trial, place: Place) -> Ready:
    own = replace(place, folder=place.folder / trial.key)
    own.folder.mkdir(parents=True, exist_ok=True)
    own.model.write_bytes(trial.model)
    layout.write_tensors(own.data_set, "input", trial.feed)
    return engines.gx(own)


def ours(trial: Trial, place: Place) -> tuple[compare.Outcome, Callable[[], Figures]]:
    if place.backend == "cuda":
        ready = _ours_on_cuda(engines.graphexec(place), trial)
    elif place.backend == "cpu":
        ready = _on_one_thread(engines.graphexec(place), "cpu", trial)
    else:
        ready = _ours_from_files(trial, place)
    probe, measure = trial.probe, ready.measure
    actual, expected = (
        [x.astype(np.float32) if probe.is_rounded else x for x in outputs]
        for outputs in (ready.outputs or [], trial.expected)
    )
    work = {"bytes": probe.bytes_moved(trial.expected), "operations": probe.operations}
    return compare.judge(actual, expected, probe.limit), lambda: measure() | work


def theirs(trial: Trial, place: Place) -> Callable[[], Figures]:
    """It is only timed."""
    if not trial.onnxruntime_runs_it:
        return dict
    if place.backend != "cuda":
        return _on_one_thread(onnxruntime, engines.CPU_PROVIDER, trial).measure
    session = engines.onnxruntime_on("cuda", trial.model)
    session.disable_fallback()
    run = _bind(onnxruntime, session, trial)[0]
    run()
    return lambda: {"ms": timing.brief_ms(run)}
