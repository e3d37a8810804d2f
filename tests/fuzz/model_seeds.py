"""Small models that cover the operators: ONNX's suite, tests/cases, random graphs, and every model
that the operator tests make. It is also the pytest plug-in that catches those."""

import collections
import json
import math
import os
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from models import decoders, layout, onnx_tests
from models.decoder_graph import Architecture
from tests.python.random_graphs.trial import Case

TESTS = Path(__file__).resolve().parents[1]
OPERATOR_TESTS = """
    attention block_quantized classical_ml control_flow elementwise four_bit fusion host_operators
    images indexing movement norms products quantized reductions gemv time_series
"""
RANDOM_GRAPHS = 100
DECODER_VARIANTS = 6
LARGEST_SEED = 6000
MOST_ELEMENTS = 8192  # in a tensor
MOST_STORED = 32  # elements that the seed itself holds


def read_folder(folder):
    model = onnx.load(folder / layout.MODEL_FILE)
    if not all(port.type.HasField("tensor_type") for port in model.graph.input):
        return model, {}
    files = layout.tensor_files(layout.data_sets(folder)[0], "input")
    tensors = zip(model.graph.input, map(onnx.load_tensor, files), strict=False)
    return model, {
        tensor.name or port.name: numpy_helper.to_array(tensor) for port, tensor in tensors
    }


class Catcher:
    """Takes the place of gx in each test, keeps its models, and skips it once it needs a result."""

    def __init__(self):
        self.caught = []

    def pytest_collection_modifyitems(self, items):
        def is_repeated(item):
            parameters = item.callspec.params if hasattr(item, "callspec") else {}
            return parameters.get("backend", "cpu") != "cpu" or parameters.get("device") == "cuda"

        items[:] = [item for item in items if not is_repeated(item)]

    def pytest_sessionstart(self):
        def keep(_, model, inputs=None, *arguments, **options):
            if isinstance(model, onnx.ModelProto):
                self.caught.append((model, inputs or {}))
            return []

        def run(_, *arguments, **options):
            if arguments[:1] == ("devices",):
                backends = [{"name": name, "available": True} for name in ("cpu", "webgpu")]
                return types.SimpleNamespace(stdout=json.dumps({"backends": backends}))
            if arguments[:1] == ("test",):
                self.caught += map(read_folder, layout.find_folders([Path(arguments[1])]))
            return pytest.skip()

        program = sys.modules["harness"].Gx
        program.stage, program.matches, program.run = keep, keep, run


def of_operator_tests():
    os.environ["GX"] = sys.executable  # it must exist, and is never run
    catcher = Catcher()
    files = [str(TESTS / "python" / f"test_{name}.py") for name in OPERATOR_TESTS.split()]
    pytest.main([*files, "-qq", "-rN", "--tb=no", "-p", "no:cacheprovider"], plugins=[catcher])
    return catcher.caught


def of_folders():
    with tempfile.TemporaryDirectory() as suites:
        onnx_tests.write(Path(suites))
        folders = layout.find_folders([Path(suites), TESTS / "cases"])
        return [read_folder(folder) for folder in folders if "expanded" not in folder.name]


def of_decoders():
    sizes = Architecture("qwen3", 1, 32, 2, 1, 16, 32, 16, 16, 1e6, 1e-6)
    for form in decoders.FORMS.values():
        with tempfile.TemporaryDirectory() as scratch:
            folder = decoders.write_folder(Path(scratch) / "decoder", sizes, form)
            yield from [(onnx.load(folder / layout.MODEL_FILE), {})] * DECODER_VARIANTS
    yield from [(onnx.load(TESTS / "decoders/windowed/model.onnx"), {})] * DECODER_VARIANTS


def of_random_graphs():
    for seed in range(RANDOM_GRAPHS):
        case = Case.of_seed(seed)
        yield case.model(), {}


def with_inputs(model, feed):
    """Short inputs become defaults, which the target binds. It makes up the others."""
    constants = {tensor.name for tensor in model.graph.initializer}
    for name, value in feed.items():
        if name not in constants and np.size(value) <= MOST_STORED:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def shorten_names(graph):
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return
    kept = {"", *(port.name for port in [*graph.input, *graph.output])}
    short = collections.defaultdict(lambda: f"t{len(short)}", {name: name for name in kept})
    for node in graph.node:
        node.ClearField("name")
        node.input[:] = [short[name] for name in node.input]
        node.output[:] = [short[name] for name in node.output]
    for tensor in graph.initializer:
        tensor.name = short[tensor.name]


def shrink(model):
    """Moves weights to the target's file of external data. False if the model is too large."""
    graph = model.graph
    del graph.value_info[:]
    shorten_names(graph)
    model.producer_name = graph.name = ""
    shapes = [tensor.dims for tensor in graph.initializer]
    shapes += [[dim.dim_value for dim in port.type.tensor_type.shape.dim] for port in graph.input]
    if any(math.prod(shape) > MOST_ELEMENTS for shape in shapes):
        return False
    indices = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
    for tensor in graph.initializer:
        if (
            tensor.raw_data
            and math.prod(tensor.dims) > MOST_STORED
            and tensor.data_type not in indices
        ):
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="data")
    return model.ByteSize() <= LARGEST_SEED


def known_attributes(models):
    """For each operator, an example of each attribute, and of each choice of a string."""
    known = collections.defaultdict(dict)
    examples = {"INT": 1, "INTS": [1, 1], "FLOAT": 0.5, "FLOATS": [0.5, 2.0], "STRINGS": ["a"]}
    for schema in onnx.defs.get_all_schemas_with_history():
        for name, attribute in schema.attributes.items():
            if attribute.type.name in examples:
                example = helper.make_attribute(name, examples[attribute.type.name])
                known[schema.name][name, b""] = example
    for node in (node for model in models for node in model.graph.node):
        for attribute in node.attribute:
            if attribute.ByteSize() < 60 and len(known[node.op_type]) < 24:
                known[node.op_type][attribute.name, attribute.s] = attribute
    return known


def add_dormant_attributes(model, known):
    """The mutator wakes an attribute by taking the "~" from its name."""
    for node in model.graph.node if len(model.graph.node) <= 2 else []:
        present = {(attribute.name, attribute.s) for attribute in node.attribute}
        for key, example in known[node.op_type].items():
            if key not in present:
                node.attribute.append(example)
                node.attribute[-1].name = f"~{example.name}"


def collect():
    sources = [*of_folders(), *of_random_graphs(), *of_decoders(), *of_operator_tests()]
    copies = [(onnx.load_from_string(model.SerializeToString()), feed) for model, feed in sources]
    models = [model for model in (with_inputs(*copy) for copy in copies) if shrink(model)]
    known = known_attributes(models)
    for index, model in enumerate(models):
        add_dormant_attributes(model, known)
        model.model_version = index % 256
        yield model.SerializeToString()
