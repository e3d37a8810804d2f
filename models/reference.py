"""Expected outputs from ONNX Runtime, and how far a result lies from them."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from . import graphs, layout
from .decoder_graph import Architecture
from .layout import Array, Feed

FLOAT32_TOLERANCE = 1e-4
FLOAT16_TOLERANCE = 1e-2
CACHED_ELEMENTS = 8192


def relative_error(actual: Array, expected: Array) -> float:
    """Relative L2 error. Infinite if shape, type, an integer or a non-finite value differs."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return math.inf
        actual, expected = actual[finite], expected[finite]
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    distance = length = 0.0
    for start in range(0, expected.size, CACHED_ELEMENTS):
        part = slice(start, start + CACHED_ELEMENTS)
        wanted = expected[part].astype(np.float64)
        distance = math.hypot(distance, np.linalg.norm(actual[part] - wanted))
        length = math.hypot(length, np.linalg.norm(wanted))
    error = distance / (length or 1.0)
    return math.inf if math.isnan(error) else error


def open_session(model: bytes | Path, threads: int = 0) -> onnxruntime.InferenceSession:
    """A session that runs the nodes as written: ONNX Runtime's rewrites are not the reference."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Without this, 8-bit products saturate on processors that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _as_declared(array: Array, value: onnx.ValueInfoProto) -> Array:
    return array.astype(onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))


def widened(feed: Feed) -> Feed:
    return {
        name: array.astype(np.float32) if array.dtype == np.float16 else array
        for name, array in feed.items()
    }


class Reference:
    """A model's expected outputs.

    Those of a float16 model come from the same weights and inputs widened to float32, rounded
    once at the end, so that they carry none of another runtime's float16 rounding.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        wide = onnx.ModelProto()
        wide.CopyFrom(model)
        graphs.widen(wide)
        # Threads add up a forest's votes in shares, whose rounding would decide a tied vote.
        has_trees = any(node.op_type.startswith("TreeEnsemble") for node in model.graph.node)
        self.session = open_session(wide.SerializeToString(), threads=1 if has_trees else 0)
        self.outputs = list(model.graph.output)

    def run(self, inputs: Feed) -> Feed:
        results = self.session.run(None, widened(inputs))
        return {
            value.name: result.astype(np.float16) if graphs.is_fp16(value) else result
            for value, result in zip(self.outputs, results, strict=True)
        }


def write_folder(folder: Path, model: onnx.ModelProto, feeds: Sequence[Feed]) -> None:
    """Writes `model` and a data set for each of `feeds`, cast to the types that it declares."""
    expected = Reference(model)
    with layout.replacing(folder) as draft:
        for index, feed in enumerate(feeds):
            inputs = {
                value.name: _as_declared(feed[value.name], value)
                for value in graphs.fed_inputs(model)
            }
            data_set = draft / f"test_data_set_{index}"
            layout.write_tensors(data_set, "input", inputs)
            layout.write_tensors(data_set, "output", expected.run(inputs))
        onnx.save(model, draft / layout.MODEL_FILE)


def whole_sequence_logits(path: Path, sizes: Architecture, tokens: list[int]) -> Array:
    """A decoder's logits after each token, from one run with no past."""
    session = open_session(path)
    empty = np.zeros((1, sizes.cache_heads, 0, sizes.head_size), np.float32)
    feed = {port.name: empty for port in session.get_inputs()}
    feed["input_ids"] = np.array([tokens])
    feed["attention_mask"] = np.ones((1, len(tokens)), np.int64)
    logits: Array = session.run(["logits"], feed)[0][0]
    return logits
