"""How loading and planning grow with a graph's size: python -m bench.scale [-b BACKEND].

Each figure is one `gx plan` on a stack of 256 KiB, less the same on a graph of 100 nodes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from models import program

WIDTH = 16
FEWEST_NODES = 100
MOST_GROWTH = 1.5  # over that of the graph
STACK_BYTES = 256 << 10
BACKENDS = {"cpu_ref": [], "cpu": [], "webgpu": [], "cuda": ["--target", "sm_90"]}

# A child starts with its parent's peak memory, so its parent must be small.
MEASURE = f"""
import os, resource, sys
resource.setrlimit(resource.RLIMIT_STACK, ({STACK_BYTES}, {STACK_BYTES}))
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
if status != 0:
    sys.exit(f"gx ended with {{os.waitstatus_to_exitcode(status)}}")
print([usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss])
"""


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


def write(shape: str, count: int, folder: Path) -> Path:
    path = folder / f"{shape}-{count}.onnx"
    if not path.exists():
        graph = Graph()
        onnx.save(graph.model(SHAPES[shape](graph, count)), path)
    return path


def cost(path: Path, backend: str, repeats: int) -> np.ndarray:
    """The least CPU seconds and peak bytes of `repeats` runs. The first fills the kernel cache."""
    command = [str(program.DEFAULT_PATH), "plan", str(path), "--dim", "n=4", "--threads", "1"]
    command += ["-b", backend, "--no-fallback", *BACKENDS[backend]]
    costs = []
    for _ in range(repeats):
        process = subprocess.run(
            [sys.executable, "-S", "-c", MEASURE, *command], capture_output=True, text=True
        )
        if process.returncode != 0:
            raise program.Failure(f"{path.name} on {backend}: {process.stderr}")
        costs.append(json.loads(process.stdout))
    return np.asarray(np.min(costs, axis=0))


def report(shape: str, backend: str, folder: Path, options: argparse.Namespace) -> bool:
    """Prints a row, and returns whether it is within bounds."""
    base, small, large = (
        cost(write(shape, count, folder), backend, options.repeats)
        for count in (FEWEST_NODES, *options.nodes)
    )
    (seconds, peak), growth = large - base, (large - base) / (small - base)
    figures = f"{seconds:.2f} | {growth[0]:.1f}x | {peak / 1e6:.0f} | {growth[1]:.1f}x"
    print(f"| {shape} | {backend} | {figures} |", flush=True)
    return bool(growth.max() <= MOST_GROWTH * options.nodes[1] / options.nodes[0])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
    parser.add_argument("-b", "--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--nodes", nargs=2, type=int, default=[10_000, 100_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the models")
    options = parser.parse_args()
    print("| Graph | Backend | CPU seconds | Growth | Peak MB | Growth |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        rows = [
            report(shape, backend, folder, options)
            for shape in options.shapes
            for backend in options.backends
        ]
    return 0 if all(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
