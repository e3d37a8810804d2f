"""Work whose sizes depend on the data, and recurrent layers: single operators, and whole models
from Python."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime

from models import layout, reference
from models.layout import Array, Feed

from . import cpu, engines, timing
from .case import OURS, Case, Place, Ready, Side

ONNXRUNTIME = "onnxruntime"
FLAGS_SIDE = 2048
BOXES, CLASSES = 8400, 80

Node = tuple[str, Feed, Feed]
Arrange = Callable[[Sequence[Array]], list[Array]]


def _non_zero(random: np.random.Generator) -> Node:
    text = "(int64[2, n] y) { y = NonZero(x) }"
    return text, {"x": random.random((FLAGS_SIDE, FLAGS_SIDE)) < 0.1}, {}


def _suppression(random: np.random.Generator) -> Node:
    corners = random.uniform(0, 600, (1, BOXES, 2))
    boxes = np.concatenate([corners, corners + random.uniform(10, 120, corners.shape)], 2)
    # ONNX Runtime's providers break ties differently, so no two scores are equal.
    scores = random.permutation(CLASSES * BOXES).reshape(1, CLASSES, BOXES) / (CLASSES * BOXES)
    feed = {"boxes": boxes.astype(np.float32), "scores": scores.astype(np.float32)}
    limits = {
        "most": np.array([100]),
        "overlap": np.array([0.5], np.float32),
        "least": np.array([0.25], np.float32),
    }
    text = "(int64[n, 3] y) { y = NonMaxSuppression(boxes, scores, most, overlap, least) }"
    return text, feed, limits


def _lstm(dtype: Any, batch: int, random: np.random.Generator) -> Node:
    steps, width = 200, 512
    shapes = {"w": (2, 4 * width, width), "r": (2, 4 * width, width), "b": (2, 8 * width)}
    weights = {
        name: (random.uniform(-1, 1, shape) / width**0.5).astype(dtype)
        for name, shape in shapes.items()
    }
    kind = "float16" if dtype is np.float16 else "float"
    text = f"""({kind}[{steps}, 2, {batch}, {width}] y) {{
        y = LSTM<hidden_size = {width}, direction = "bidirectional">(x, w, r, b) }}"""
    return text, {"x": random.standard_normal((steps, batch, width)).astype(dtype)}, weights


def _write_node(make: Callable[[np.random.Generator], Node], place: Place) -> list[Array]:
    text, feed, constants = make(np.random.default_rng(0))
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g () => {text}')
    for name, array in feed.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
    for name, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    reference.write_folder(place.folder, model, [feed])
    return layout.read_outputs(place.data_set)


def _operator(name: str, title: str, make: Callable[..., Node]) -> Case:
    sides = [Side(OURS, engines.graphexec_bound), Side(ONNXRUNTIME, engines.onnxruntime_bound)]
    return Case(name, title, partial(_write_node, make), sides, limit=reference.FLOAT32_TOLERANCE)


def _layer(name: str, title: str, dtype: Any, batch: int) -> Case:
    """Its sizes are fixed, so ONNX Runtime may also have a CUDA graph."""
    case = _operator(name, title, partial(_lstm, dtype, batch))
    sides = [*case.sides, Side(ONNXRUNTIME, partial(engines.onnxruntime_bound, graph=True))]
    limit = reference.FLOAT16_TOLERANCE if dtype is np.float16 else case.limit
    return replace(case, sides=sides, limit=limit)


def operators() -> list[Case]:
    return [
        _operator("non-zero", "NonZero, 2,048 x 2,048, a tenth true", _non_zero),
        _operator("suppression", "NonMaxSuppression, 8,400 boxes, 80 classes", _suppression),
        _layer("lstm", "LSTM, both directions, 200 steps, 512 wide, float32", np.float32, 1),
        _layer("lstm-b32-fp16", "the same at batch 32, in fp16", np.float16, 32),
    ]


def _in_order(outputs: Sequence[Array]) -> list[Array]:
    """Detections by their boxes, since rounding may swap two whose scores are all but equal."""
    lists = [x[0] if x.ndim == 3 else x for x in outputs]
    order = np.argsort(lists[0][:, :4].sum(1), kind="stable")
    return [x[order] for x in lists]


def _write_model(name: str, arrange: Arrange, place: Place) -> list[Array]:
    return arrange(cpu.write_real_model(name, place))


def _runner(session: Any, place: Place) -> Callable[[], Any]:
    return partial(session.run, None, layout.read_feed(place.data_set))


def _ours(arrange: Arrange, place: Place) -> Ready:
    run = _runner(engines.graphexec_without_fallback(place), place)
    version = engines.graphexec(place).__version__
    return Ready(arrange(run()), lambda: {"ms": timing.median_ms(run)}, version)


def _theirs(place: Place) -> Ready:
    """Its TF32 moves boxes across thresholds, so its lists are not held to the expected ones."""
    device = "cuda" if place.backend == "cuda" else "cpu"
    run = _runner(engines.onnxruntime_on(device, place.model), place)
    run()
    return Ready(None, lambda: {"ms": timing.median_ms(run)}, onnxruntime.__version__)


def _model(name: str, title: str, arrange: Arrange) -> Case:
    sides = [Side(OURS, partial(_ours, arrange)), Side(ONNXRUNTIME, _theirs)]
    prepare = partial(_write_model, name, arrange)
    return Case(name, title, prepare, sides, limit=reference.FLOAT32_TOLERANCE)


def models() -> list[Case]:
    return [
        _model("faster-rcnn", "Faster R-CNN, 800 x 1,066", _in_order),
        _model("yolo11n-nms", "YOLO11n, 640 x 640", _in_order),
        _model("crnn", "CRNN, a line of 32 x 256", list),
    ]
