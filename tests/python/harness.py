"""Building small models, running gx on them, and comparing with ONNX Runtime."""

import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from models import graphs, layout, reference

ROOT = Path(__file__).resolve().parents[2]
DIGITS = ROOT / "models" / "digits" / "digits.onnx"
TEST_MODELS = ROOT / "tests" / "models"


def side_packages(name, lacking):
    """Where scripts/test puts tests/side/NAME.txt, whose versions clash with the others."""
    folder = ROOT / ".deps" / name
    if not folder.is_dir():
        lacking(name, "scripts/test --long installs it")
    return folder


def make_model(nodes, inputs, outputs=("y",), initializers=None, opset=21, shapes=None):
    """A model of `nodes`. `inputs` and `initializers` map names to arrays.

    `shapes` replaces the declared shape of an input, as in {"x": ["batch", 4]}. An output is a
    name, whose type is inferred, or a ValueInfoProto.
    """
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            (shapes or {}).get(name, array.shape),
        )
        for name, array in inputs.items()
    ]
    results = [onnx.ValueInfoProto(name=out) if isinstance(out, str) else out for out in outputs]
    constants = [
        numpy_helper.from_array(np.asarray(array), name)
        for name, array in (initializers or {}).items()
    ]
    graph = helper.make_graph(nodes, "test", declared, results, constants)
    domains = sorted({node.domain for node in nodes} - {""})
    imports = [
        helper.make_opsetid(domain, 3 if domain == "ai.onnx.ml" else 1) for domain in domains
    ]
    imports.append(helper.make_opsetid("", opset))
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    return onnx.shape_inference.infer_shapes(model)


def identity(array, shape=None):
    shapes = None if shape is None else {"x": shape}
    return make_model([helper.make_node("Identity", ["x"], ["y"])], {"x": array}, shapes=shapes)


def parse_model(graph, domain=None, opset=25):
    """The bytes of a model whose graph is written in ONNX's text format."""
    imports = f'"": {opset}' + (f', "{domain}": 1' if domain else "")
    text = f"<ir_version: 11, opset_import: [{imports}]> {graph}"
    return onnx.parser.parse_model(text).SerializeToString()


def ort_outputs(model, inputs):
    """ONNX Runtime's outputs. A float16 model is computed in float32 and rounded at the end."""
    if any(graphs.is_fp16(value) for value in model.graph.output):
        return list(reference.Reference(model).run(inputs).values())
    return reference.open_session(model.SerializeToString()).run(None, inputs)


def assert_close(actual, expected, rtol=None, atol=None):
    """Same shape and type; integers equal; floats within the tolerance of their type."""
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    half = expected.dtype == np.float16
    np.testing.assert_allclose(
        actual.astype(np.float64),
        expected.astype(np.float64),
        rtol=(1e-2 if half else 1e-4) if rtol is None else rtol,
        atol=(1e-3 if half else 1e-5) if atol is None else atol,
    )


class Gx:
    """The program under test. It also serves as its own path: subprocess.run([gx, ...])."""

    def __init__(self, path, scratch):
        self.path = Path(path)
        self.scratch = Path(scratch)

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__

    @functools.cached_property
    def sanitized(self):
        return b"__asan_init" in self.path.read_bytes()

    @functools.cached_property
    def counts_lines(self):
        return b"__gcov_init" in self.path.read_bytes()

    def run(self, *arguments, status=0, env=None):
        """Runs gx and returns the finished process, asserting its exit status unless None."""
        process = subprocess.run(
            [self.path, *map(str, arguments)],
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, **(env or {})},
            timeout=900,
        )
        assert status in (None, process.returncode), (
            f"gx exited with {process.returncode}\n{process.stdout}{process.stderr}"
        )
        return process

    def refusal(self, *arguments):
        """The one line with which gx must refuse these arguments."""
        process = self.run(*arguments, status=2)
        assert process.stdout == ""
        assert len(process.stderr.splitlines()) == 1
        return process.stderr

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def stage(self, model, inputs=None):
        """Writes a model (unless it is a path) and inputs; returns the arguments that name them."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        path = model
        if isinstance(model, onnx.ModelProto):
            path = folder / "model.onnx"
            onnx.save(model, path)
        arguments = [path]
        for index, (name, array) in enumerate((inputs or {}).items()):
            file = folder / f"input_{index}.pb"
            onnx.save_tensor(numpy_helper.from_array(np.asarray(array), name), file)
            arguments += ["-i", f"{name}={file}"]
        return arguments

    def exec(self, model, inputs, *arguments):
        """The outputs of `gx exec`, in the graph's order."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        staged = self.stage(model, inputs)
        self.run("exec", *staged, "-o", folder, *arguments)
        if "webgpu" in arguments:
            # With no GPU to run it on, the same model can at least be compiled for one.
            for target in os.environ.get("GX_COMPILE_FOR", "").split():
                self.run("plan", *staged, "-b", "cuda", "--target", target)
        return layout.read_outputs(folder)

    def plan(self, model, inputs, *arguments):
        return self.json("plan", *self.stage(model, inputs), *arguments)

    def matches(self, model, inputs, backend, *arguments, expected=None, fallback=False, **limits):
        """Asserts that `backend` gives `expected`, by default ONNX Runtime's outputs.

        The backend must do the work itself unless `fallback` is set. `limits` are rtol and atol.
        """
        placement = ["-b", backend] + ([] if fallback else ["--no-fallback"])
        actual = self.exec(model, inputs, *placement, *arguments)
        expected = ort_outputs(model, inputs) if expected is None else expected
        assert len(actual) == len(expected)
        for result, wanted in zip(actual, expected, strict=True):
            assert_close(result, np.asarray(wanted), **limits)
        return actual
