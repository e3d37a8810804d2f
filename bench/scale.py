"""How loading and planning grow with a graph's size, on a stack of 256 KiB."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from models.layout import Array
from models.program import Failure

from . import timing
from .case import Figures, Place, Ready

WIDTH = 16
# The first size's cost is taken from those of the others.
NODES = (100, 10_000, 100_000)
MOST_GROWTH = 1.5  # over that of the graph
STACK_BYTES = 256 << 10
REPEATS = 3
BACKENDS = {"cpu_ref": [], "cpu": [], "webgpu": [], "cuda": ["--target", "sm_90"]}


class Graph:
    """Nodes on one input, x, of shape [n, WIDTH]."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.random = np.random.default_rng(0)

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def weight(self, rank: int) -> str:
        name = f"w{len(self.weights)}"
        values = self.random.standard_normal((WIDTH,) * rank, np.float32) / WIDTH
        self.weights.append(numpy_helper.from_array(values, name))
        return name

    def model(self, outputs: list[str]) -> onnx.ModelProto:
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", WIDTH])
        ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "scale", [x], ports, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def chain(graph: Graph, count: int) -> list[str]:
    value = "x"
    for _ in range(count // 2):
        value = graph.add("Tanh", graph.add("Add", value, graph.weight(1)))
    return [value]


def layers(graph: Graph, count: int) -> list[str]:
    value = "x"
    for _ in range(count // 4):
        hidden = graph.add("Relu", graph.add("MatMul", value, graph.weight(2)))
        value = graph.add("LayerNormalization", graph.add("Add", hidden, value), graph.weight(1))
    return [value]


def branches(graph: Graph, count: int) -> list[str]:
    return [graph.add("Tanh", graph.add("Add", "x", graph.weight(1))) for _ in range(count // 2)]


def wide(graph: Graph, count: int) -> list[str]:
    return [graph.add("Sum", *branches(graph, count))]


def joined(graph: Graph, count: int) -> list[str]:
    return [graph.add("Concat", *branches(graph, count), axis=1)]


def heads(graph: Graph, count: int) -> list[str]:
    products = (graph.add("MatMul", "x", graph.weight(2)) for _ in range(count // 2))
    return [graph.add("Sum", *(graph.add("Relu", product) for product in products))]


SHAPES: dict[str, Callable[[Graph, int], list[str]]] = {
    "chain": chain,
    "layers": layers,
    "wide": wide,
    "joined": joined,
    "outputs": branches,
    "heads": heads,
}


def write(shape: str, place: Place, nodes: tuple[int, ...] = NODES) -> list[Array]:
    for count in nodes:
        graph = Graph()
        onnx.save(graph.model(SHAPES[shape](graph, count)), place.folder / f"{count}.onnx")
    return []


def plan(backend: str, place: Place, nodes: tuple[int, ...] = NODES) -> Ready:
    settings = ["--dim", "n=4", "--threads", "1", "-b", backend, "--no-fallback"]

    def cost(count: int) -> Array:
        """The least CPU time and peak memory of some runs. The first fills the kernel cache."""
        model = str(place.folder / f"{count}.onnx")
        command = [*place.gx.command, "plan", model, *settings, *BACKENDS[backend]]
        costs = [timing.process_cost(command, STACK_BYTES) for _ in range(REPEATS)]
        return np.asarray(np.min([(each.cpu_ms, each.peak_mb) for each in costs], axis=0))

    def measure() -> Figures:
        base, small, large = map(cost, nodes)
        growth = (large - base) / (small - base)
        if growth.max() > MOST_GROWTH * nodes[2] / nodes[1]:
            raise Failure(f"time and memory grow by {growth.round(1)}, faster than the graph")
        names = ("ms", "peak_mb", "time_growth", "memory_growth")
        return dict(zip(names, map(float, [*(large - base), *growth]), strict=True))

    return Ready(None, measure)
