"""ONNX Runtime on the CPU with its default settings, in float32, which is its fastest there."""

from collections.abc import Iterator

import onnx
import onnxruntime

from models import graphs, layout, reference

from . import timing
from .case import Case


def steps(case: Case) -> Iterator[float]:
    """Yields the median time."""
    model = onnx.load(case.folder / layout.MODEL_FILE)
    graphs.widen(model)
    feed = reference.widened(layout.read_feed(case.data_set))
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=providers)
    yield timing.median_ms(lambda: session.run(None, feed))
