"""Random graphs of branches, loops and data-dependent sizes, each run on many inputs in turn.

Every value is a float vector of small whole numbers, so results are exact. One executor serves all
of a graph's data sets, which tests its guards, cached segments and shared slots.
"""

import os

import numpy as np
import onnx
from harness import ort_outputs
from onnx import TensorProto, helper, numpy_helper

from models import layout

FLOAT, INT, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
CONSTANTS = {
    "zero": np.array([0]),
    "one": np.array([1]),
    "twelve": np.array([12]),
    "nought": np.array(0, np.float32),
    "share": np.array(0.7, np.float32),
    "few": np.array([2, 0, -1], np.float32),
    "many": (np.arange(5000) % 7 - 3).astype(np.float32),
}


def port(name, element=FLOAT, shape=(None,)):
    return helper.make_tensor_value_info(name, element, shape)


class Writer:
    """One graph. `vectors` are the values in scope, those of outer graphs too."""

    def __init__(self, rng, vectors, prefix, depth):
        self.rng, self.vectors, self.prefix, self.depth = rng, list(vectors), prefix, depth
        self.nodes = []

    def node(self, op, *inputs, outputs=1, **attributes):
        names = [f"{self.prefix}{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def pick(self):
        recent = self.vectors[-4:] if self.rng.random() < 0.6 else self.vectors
        return str(self.rng.choice(recent))

    def sign(self):
        return self.node("Sign", self.node("ReduceSum", self.pick()))

    def count(self):
        """An int64 [1] from an input, from a shape, from a shape through floats, or from data."""
        source = self.rng.integers(4)
        if source == 0:
            return self.node("Add", "k", "one") if self.rng.random() < 0.5 else "k"
        if source == 3:
            real = self.node("ReduceSum", self.node("Relu", self.node("Sign", self.pick())))
            return self.node("Cast", real, to=INT)
        size = self.node("Shape", self.pick())
        if source == 1:
            return size
        return self.node(
            "Cast", self.node("Mul", self.node("Cast", size, to=FLOAT), "share"), to=INT
        )

    def unary(self):
        return [self.node(str(self.rng.choice(["Neg", "Abs", "Relu", "Identity"])), self.pick())]

    def shift(self):
        return [self.node("Add", self.pick(), self.sign())]

    def join(self):
        joined = self.node("Concat", self.pick(), self.pick(), axis=0)
        return [self.node("Slice", joined, "zero", "twelve")]

    def head(self):
        source = self.pick() if self.rng.random() < 0.8 else self.node("Neg", "many")
        return [self.node("Slice", source, "zero", self.count())]

    def keep_nonzero(self):
        source = self.pick()
        return [
            self.node("Gather", source, self.node("Squeeze", self.node("NonZero", source), "zero"))
        ]

    def unique(self):
        padded = self.node("Concat", self.pick(), "few", axis=0)
        values, _, _, counts = self.node("Unique", padded, outputs=4)
        return [values, self.node("Cast", counts, to=FLOAT)]

    def inner(self, extra=()):
        prefix = f"{self.prefix}{len(self.nodes)}{chr(97 + self.rng.integers(26))}"
        prefix += f"{self.rng.integers(1000)}/"
        writer = Writer(
            self.rng, self.vectors + [prefix + name for name in extra], prefix, self.depth + 1
        )
        writer.write(self.rng.integers(4))
        return writer

    def results(self, count):
        return [port(self.node("Identity", self.pick())) for _ in range(count)]

    def branch(self):
        if self.rng.random() < 0.5:
            condition = self.node("Greater", self.sign(), "nought")
        else:
            condition = self.node("Greater", self.count(), "one")
        graphs = {}
        for name in ("then_branch", "else_branch"):
            writer = self.inner()
            outputs = writer.results(2)
            graphs[name] = helper.make_graph(writer.nodes, name, [], outputs)
        return self.node("If", condition, outputs=2, **graphs)

    def loop(self):
        body = self.inner(extra=("a", "b"))
        inputs = [port(body.prefix + "turn", INT, ()), port(body.prefix + "on", BOOL, ())]
        inputs += [port(body.prefix + "a"), port(body.prefix + "b")]
        outputs = [port(body.node("Identity", body.prefix + "on"), BOOL, ()), *body.results(2)]
        graph = helper.make_graph(body.nodes, "body", inputs, outputs)
        turns = self.node("Squeeze", "k")
        return self.node("Loop", turns, "", self.pick(), self.pick(), outputs=2, body=graph)

    def write(self, count):
        steps = [self.unary, self.shift, self.join, self.head, self.keep_nonzero, self.unique]
        steps += [self.branch, self.loop] if self.depth < 2 else []
        for _ in range(count):
            self.vectors += steps[self.rng.integers(len(steps))]()


def write_folder(folder, seed):
    rng = np.random.default_rng(seed)
    writer = Writer(rng, ["few", "x", "y"], "", 0)
    writer.write(rng.integers(4, 14))
    outputs = writer.results(3)
    inputs = [port("x"), port("y"), port("k", INT, [1])]
    constants = [numpy_helper.from_array(array, name) for name, array in CONSTANTS.items()]
    graph = helper.make_graph(writer.nodes, "random", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    cases = []
    for _ in range(4):
        given = {name: rng.integers(-2, 3, rng.integers(7)).astype(np.float32) for name in "xy"}
        given["k"] = rng.integers(4, size=1)
        names = [output.name for output in outputs]
        cases.append((given, dict(zip(names, ort_outputs(model, given), strict=True))))
    for index, (given, expected) in enumerate(cases * 2):
        layout.write_tensors(folder / f"test_data_set_{index}", "input", given)
        layout.write_tensors(folder / f"test_data_set_{index}", "output", expected)


def test_random_plans_match_onnx_runtime(gx, backend, tmp_path):
    count = int(os.environ.get("GX_RANDOM_PLANS", 100 if backend == "cpu_ref" else 10))
    for seed in range(count):
        write_folder(tmp_path / str(seed), seed)
    report = gx.json("test", tmp_path, "-b", backend, "--poison", status=None)
    assert report["failures"] == []
    assert report["passed"] == count


def test_they_stay_right_while_their_kernels_compile(graphexec, gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("GX_PLANS", "")
    for seed in range(int(os.environ.get("GX_RANDOM_PLANS", 4))):
        folder = tmp_path / str(seed)
        write_folder(folder, seed)
        session = graphexec.InferenceSession(folder / "model.onnx", providers=[gpu])
        for data_set in layout.data_sets(folder) * 3:
            outputs = session.run(None, layout.read_feed(data_set))
            for actual, expected in zip(outputs, layout.read_outputs(data_set), strict=True):
                np.testing.assert_array_equal(actual, expected)
