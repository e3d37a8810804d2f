"""A matmul by quantised weights at each number of rows, from a cold cache.

A row's model has many such matmuls, whose weights are far more than the L2 cache holds. Its times
are those of one of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

from models import layout
from models.layout import Array

from . import engines
from .case import OURS, Case, Figures, Place, Ready, Side

DEPTH, COLUMNS, BLOCK = 4096, 12288, 32
# Rows and columns repeat with these periods, so that the expected products are quick to compute.
ROW_PERIOD, COLUMN_PERIOD = 61, 251
COLD_BYTES = 150e6
FEW_ROWS = 64


@dataclass(frozen=True)
class Product:
    rows: int
    bits: int = 4  # 16 for plain weights

    @property
    def weight_bytes(self) -> float:
        scales = 2 / BLOCK * (self.bits < 16)
        return DEPTH * COLUMNS * (self.bits / 8 + scales)

    @property
    def count(self) -> int:
        """Enough to hide the launch of their graph."""
        return 48 if self.rows <= FEW_ROWS else 2


def _repeated(array: Array, count: int) -> Array:
    return np.resize(array, (count, *array.shape[1:]))


def _weights(product: Product, random: np.random.Generator) -> tuple[list[Array], Array]:
    """The node's constants, and the first columns of the [columns, depth] matrix."""
    shape, bits = (COLUMN_PERIOD, DEPTH // BLOCK, BLOCK), product.bits
    if bits == 16:
        matrix = (random.standard_normal((COLUMN_PERIOD, DEPTH)) / DEPTH**0.5).astype(np.float16)
        return [_repeated(matrix, COLUMNS).T], matrix
    codes = random.integers(0, 2**bits, shape, np.uint8)
    scales: Array = (random.uniform(2, 4, shape[:2]) / 2**bits / DEPTH**0.5).astype(np.float16)
    packed = np.bitwise_or.reduce(
        [codes[..., i :: 8 // bits] << i * bits for i in range(8 // bits)]
    )
    matrix = (codes.astype(np.float32) - 2 ** (bits - 1)) * scales[..., None]
    return [_repeated(packed, COLUMNS), _repeated(scales, COLUMNS)], matrix.reshape(-1, DEPTH)


def _node(product: Product, inputs: list[str], output: str) -> onnx.NodeProto:
    if product.bits == 16:
        return helper.make_node("MatMul", inputs, [output])
    sizes = {"K": DEPTH, "N": COLUMNS, "bits": product.bits, "block_size": BLOCK}
    attributes = [helper.make_attribute(*pair) for pair in sizes.items()]
    node = helper.make_node("MatMulNBits", inputs, [output], domain="com.microsoft")
    node.attribute.extend(attributes)
    return node


def write(product: Product, place: Place) -> list[Array]:
    random = np.random.default_rng(0)
    copies = min(product.count, int(np.ceil(COLD_BYTES / product.weight_bytes)))
    weights = [_weights(product, random) for _ in range(copies)]
    nodes, feed, expected = [], {}, {}
    constants: dict[str, Array] = {}
    for i in range(product.count):
        tables, matrix = weights[i % copies]
        own = {f"w{i % copies}_{j}": table for j, table in enumerate(tables)}
        x: Array = random.standard_normal((min(product.rows, ROW_PERIOD), DEPTH))
        x = x.astype(np.float16)
        y = (x.astype(np.float32) @ matrix.T.astype(np.float32)).astype(np.float16)
        feed[f"x{i}"] = _repeated(x, product.rows)
        expected[f"y{i}"] = _repeated(y[:, np.arange(COLUMNS) % COLUMN_PERIOD], product.rows)
        constants |= own
        nodes.append(_node(product, [f"x{i}", *own], f"y{i}"))

    def ports(arrays: dict[str, Array]) -> list[onnx.ValueInfoProto]:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(np.float16))
        return [helper.make_tensor_value_info(name, kind, x.shape) for name, x in arrays.items()]

    tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "weights", ports(feed), ports(expected), tensors)
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    layout.write_tensors(place.data_set, "input", feed)
    layout.write_tensors(place.data_set, "output", expected)
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=10), place.model)
    return list(expected.values())


def _each(product: Product, side: Callable[[Place], Ready], place: Place) -> Ready:
    ready = side(place)

    def measure() -> Figures:
        ms = ready.measure()["ms"] / product.count
        return {"ms": ms, "gb_per_s": product.weight_bytes / ms / 1e6}

    return replace(ready, measure=measure)


def _case(product: Product) -> Case:
    kind = "plain" if product.bits == 16 else f"{product.bits} bits"
    title = f"{kind}, {product.rows:,} row" + "s" * (product.rows > 1)
    name = f"{kind.replace(' ', '-')}-{product.rows}"
    peer = partial(engines.onnxruntime_bound, graph=True)
    sides = [
        Side(OURS, partial(_each, product, engines.gx)),
        Side("onnxruntime", partial(_each, product, peer)),
    ]
    return Case(
        name, title, partial(write, product), sides, work=2 * product.rows * DEPTH * COLUMNS
    )


def rows() -> list[Case]:
    products = [Product(count) for count in (1, 8, 9, 16, 32, 64, 2048)]
    products += [Product(2048, 16), Product(1, 8)]
    return [_case(product) for product in products]
