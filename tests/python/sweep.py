"""Running a few nodes, written in ONNX's text form, on inputs of several sizes."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from harness import make_model, ort_outputs

from models import layout


def text_model(text, feed, opset=21, **constants):
    """A model whose inputs have only open sizes, and whose outputs are what no node reads."""
    nodes = onnx.parser.parse_graph(f"test () => () {{ {text} }}").node
    read = {name for node in nodes for name in node.input}
    outputs = [name for node in nodes for name in node.output if name and name not in read]
    shapes = {
        name: [f"{name}_{axis}" for axis in range(array.ndim)] for name, array in feed.items()
    }
    return make_model(nodes, feed, outputs, constants, opset, shapes)


def assert_sweep(gx, backend, model, feeds, expected=None, fallback=False, options=()):
    """One executor runs each feed in turn, so a plan that outlives its sizes gives itself away.

    `expected` maps a feed to the outputs; by default ONNX Runtime does.
    """
    folder = Path(tempfile.mkdtemp(dir=gx.scratch))
    onnx.save(model, folder / layout.MODEL_FILE)
    names = [output.name for output in model.graph.output]
    for index, feed in enumerate(feeds):
        outputs = expected(**feed) if expected else ort_outputs(model, feed)
        data_set = folder / f"test_data_set_{index}"
        layout.write_tensors(data_set, "input", feed)
        arrays = map(np.asarray, outputs)
        layout.write_tensors(data_set, "output", dict(zip(names, arrays, strict=True)))
    placement = ["-b", backend] + ([] if fallback else ["--no-fallback"])
    report = gx.json("test", folder, *placement, *options, status=None)
    assert report.get("passed") == 1, report


def sweep(gx, backend, text, feeds, opset=21, expected=None, fallback=False, **constants):
    model = text_model(text, feeds[0], opset, **constants)
    assert_sweep(gx, backend, model, feeds, expected, fallback)


def counting(*shape, dtype=np.float32):
    """Distinct small whole numbers, so that results are exact and a wrong place shows."""
    return (np.arange(np.prod(shape, dtype=int)).reshape(shape) + 1).astype(dtype)


def counting_feeds(*shapes, dtype=np.float32):
    return [{"x": counting(*shape, dtype=dtype)} for shape in shapes]


def failure(gx, backend, text, feed, status, opset=21, **constants):
    """The message with which gx refuses the model (status 2) or fails to run it (status 1)."""
    model = text_model(text, feed, opset, **constants)
    return gx.run("exec", *gx.stage(model, feed), "-b", backend, status=status).stderr
