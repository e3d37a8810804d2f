"""The cpu backend's matmuls and convolutions beside those of Debian 12's libraries, on one thread:
apt-get install libdnnl2 libxnnpack0 libopenblas0-serial

Each side runs a chain of layers with weights of their own, packed once where it can do that.
"""

import ctypes
import itertools
import math
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from models.layout import Array

from . import cpu

LAYERS = 8
Chain = Callable[[], Array]


@dataclass(frozen=True)
class Case:
    """Layers go from one width to the other and back. With a `side`, they are 3 by 3 convolutions
    of a square picture, channels last."""

    rows: int
    widths: tuple[int, int]
    side: int = 0

    def __str__(self) -> str:
        if self.side:
            return f"3 x 3 convolution, {self.side} x {self.side} x {self.widths[0]}"
        return f"matmul, {self.rows} x {self.widths[0]} x {self.widths[1]}"

    def arrays(self) -> tuple[list[Array], list[Array]]:
        """The values before and after each layer, and its weights with the outputs' axis first."""
        random = np.random.default_rng(0)
        widths = [self.widths[layer % 2] for layer in range(LAYERS + 1)]
        values = [random.standard_normal((self.rows, width), np.float32) for width in widths]
        window = (3, 3) if self.side else ()
        shapes = [(after, *window, before) for before, after in itertools.pairwise(widths)]
        weights = [random.normal(0, math.prod(shape[1:]) ** -0.5, shape) for shape in shapes]
        return values, [each.astype(np.float32) for each in weights]


CASES = [
    Case(14, (384, 1536)),
    Case(128, (384, 1536)),
    Case(197, (768, 3072)),
    Case(56 * 56, (64, 256)),
    Case(56 * 56, (64, 64), 56),
    Case(14 * 14, (256, 256), 14),
]


def call(function: Any, *arguments: Any) -> None:
    """Calls a C function that gives 0 for success."""

    def converted(argument: Any) -> Any:
        if isinstance(argument, np.ndarray):
            return argument.ctypes
        if isinstance(argument, list):
            return (ctypes.c_int64 * 12)(*argument)
        kinds: dict[type, Any] = {int: ctypes.c_int64, float: ctypes.c_float}
        return kinds.get(type(argument), lambda same: same)(argument)

    if (status := function(*map(converted, arguments))) != 0:
        raise RuntimeError(f"{function.__name__} gave {status}")


def chain_of(steps: list[Callable[[], None]], values: list[Array]) -> Chain:
    def run() -> Array:
        for step in steps:
            step()
        return values[-1]

    return run


def ours(case: Case) -> Chain:
    values, weights = case.arrays()
    nodes, constants = [], []
    for layer, each in enumerate(weights):
        ports = [f"x{layer}", f"w{layer}"], [f"x{layer + 1}"]
        attributes: dict[str, Any] = {"pads": [1] * 4} if case.side else {"transB": 1}
        nodes.append(helper.make_node("Conv" if case.side else "Gemm", *ports, **attributes))
        constants.append(numpy_helper.from_array(np.moveaxis(each, -1, 1).copy(), f"w{layer}"))
    first, last = "x0", f"x{LAYERS}"
    x = values[0].reshape(1, case.side, case.side, -1) if case.side else values[0]
    if case.side:
        nodes.insert(0, helper.make_node("Transpose", ["x"], [first], perm=[0, 3, 1, 2]))
        nodes.append(helper.make_node("Transpose", [last], ["y"], perm=[0, 2, 3, 1]))
        first, last = "x", "y"
    ends = [[helper.make_tensor_value_info(name, 1, x.shape)] for name in (first, last)]
    graph = helper.make_graph(nodes, "chain", ends[0], ends[1], constants)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "chain.onnx"
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
        session = cpu.open_ours(path, 1)
    return lambda: np.reshape(session.run(None, {first: x})[0], (case.rows, -1))


def openblas(case: Case) -> Chain | None:
    if case.side:
        return None
    library = ctypes.CDLL("libopenblas.so.0")
    library.cblas_sgemm.restype = lambda _: 0
    values, weights = case.arrays()
    row_major, plain = 101, 111

    def step(x: Array, w: Array, y: Array) -> Callable[[], None]:
        depth, columns = w.shape
        operands = (1.0, x, depth, w, columns, 0.0, y, columns)
        sizes = (case.rows, columns, depth)
        return lambda: call(library.cblas_sgemm, row_major, plain, plain, *sizes, *operands)

    turned = [each.T.copy() for each in weights]
    return chain_of(list(map(step, values, turned, values[1:])), values)


def xnnpack(case: Case) -> Chain:
    library = ctypes.CDLL("libXNNPACK.so.0")
    call(library.xnn_initialize, None)
    values, weights = case.arrays()

    def step(x: Array, w: Array, y: Array) -> Callable[[], None]:
        layer = ctypes.c_void_p()
        widths = (w.shape[-1], w.shape[0]) * 2
        rest = (*widths, w, None, -math.inf, math.inf, 0, ctypes.byref(layer))
        if case.side:
            call(library.xnn_create_convolution2d_nhwc_f32, *[1] * 4, 3, 3, *[1] * 5, *rest)
            call(library.xnn_setup_convolution2d_nhwc_f32, layer, 1, *[case.side] * 2, x, y, None)
        else:
            call(library.xnn_create_fully_connected_nc_f32, *rest)
            call(library.xnn_setup_fully_connected_nc_f32, layer, case.rows, x, y, None)
        return lambda: call(library.xnn_run_operator, layer, None)

    return chain_of(list(map(step, values, weights, values[1:])), values)


class OneDnn:
    """Version 2 of its C interface."""

    FLOAT, ANY_LAYOUT, INFERENCE, DIRECT, WEIGHTS_QUERY = 3, 1, 96, 1, 131
    SOURCE, RESULT, WEIGHTS = 1, 17, 33

    def __init__(self) -> None:
        os.environ["OMP_NUM_THREADS"] = "1"
        self.library = ctypes.CDLL("libdnnl.so.2")
        self.library.dnnl_primitive_desc_query_md.restype = ctypes.c_void_p
        self.engine = self.make("engine_create", 1, 0)
        self.stream = self.make("stream_create", self.engine, 1)

    def make(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        call(getattr(self.library, f"dnnl_{name}"), ctypes.byref(handle), *arguments)
        return handle

    def describe(self, name: str, *arguments: Any) -> Any:
        description = ctypes.create_string_buffer(1 << 14)
        call(getattr(self.library, f"dnnl_{name}"), description, *arguments)
        return description

    def wrap(self, array: Array) -> tuple[Any, ctypes.c_void_p]:
        sizes = (array.ndim, list(array.shape), self.FLOAT, [x // 4 for x in array.strides])
        layout = self.describe("memory_desc_init_by_strides", *sizes)
        return layout, self.make("memory_create", layout, self.engine, array)

    def runner(self, plan: ctypes.c_void_p, roles: dict[int, Any]) -> Callable[[], None]:
        primitive = self.make("primitive_create", plan)
        pairs = [word for role, memory in roles.items() for word in (role, memory.value)]
        execute = self.library.dnnl_primitive_execute
        return lambda: call(execute, primitive, self.stream, len(roles), pairs)

    def layer(self, side: int, x: Array, w: Array, y: Array) -> Callable[[], None]:
        if side:
            x, y = (np.moveaxis(each.reshape(1, side, side, -1), -1, 1) for each in (x, y))
        w = np.moveaxis(w, -1, 1) if side else w.T
        (before, source), (given, weights), (after, result) = map(self.wrap, (x, w, y))
        free = (w.ndim, list(w.shape), self.FLOAT, self.ANY_LAYOUT)
        ports = (before, self.describe("memory_desc_init_by_tag", *free), None, after)
        name = "matmul_desc_init"
        rest: tuple[Any, ...] = ports
        if side:
            name = "convolution_forward_desc_init"
            rest = (self.INFERENCE, self.DIRECT, *ports, [1, 1], [1, 1], [1, 1])
        plan = self.make("primitive_desc_create", self.describe(name, *rest), 0, self.engine, 0)
        query = self.library.dnnl_primitive_desc_query_md
        wanted = ctypes.c_void_p(query(plan, self.WEIGHTS_QUERY, 0))
        packed = self.make("memory_create", wanted, self.engine, -1)
        order = self.make(
            "reorder_primitive_desc_create", given, self.engine, wanted, self.engine, 0
        )
        self.runner(order, {self.SOURCE: weights, self.RESULT: packed})()
        return self.runner(plan, {self.SOURCE: source, self.WEIGHTS: packed, self.RESULT: result})


def onednn(case: Case) -> Chain:
    library = OneDnn()
    values, weights = case.arrays()
    layers = zip(values, weights, values[1:], strict=False)
    return chain_of([library.layer(case.side, *arrays) for arrays in layers], values)


def main() -> None:
    print("| GFLOP/s | graphexec | oneDNN | XNNPACK | OpenBLAS |\n|---|---|---|---|---|")
    for case in CASES:
        chains = [chain for side in (ours, onednn, xnnpack, openblas) if (chain := side(case))]
        for chain in chains[1:]:
            cpu.check(str(case), [chains[0]()], [chain()], None)
        operations = 2 * LAYERS * case.rows * math.prod(case.widths) * (9 if case.side else 1)
        cells = [f"{operations / ms / 1e6:.0f}" for ms in cpu.race(chains, threads=1, rounds=5)]
        print("|", " | ".join([str(case), *cells, "none"][:5]), "|", flush=True)


if __name__ == "__main__":
    main()
