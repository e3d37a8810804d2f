"""A graph under construction, with the shape that each value has in every data set."""

import math
import random
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

DATA_SETS = 2
OPSETS = {"": 21, "com.microsoft": 1}

# As a rule no value may have more elements than this, so that the oracle stays quick.
MAX_ELEMENTS = 100_000


class MisfitError(Exception):
    """The chosen step does not suit the chosen value."""


def need(condition):
    if not condition:
        raise MisfitError


class Size(tuple):
    """A dimension's extent in each data set. It is dynamic if they differ."""

    @classmethod
    def of(cls, extent):
        return extent if isinstance(extent, cls) else cls([extent] * DATA_SETS)

    @property
    def is_static(self):
        return len(set(self)) == 1

    def apply(self, function, *others):
        return Size(map(function, self, *map(Size.of, others)))


ONE = Size.of(1)


def product(sizes):
    return ONE.apply(lambda *extents: math.prod(extents), *sizes)


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple
    dtype: type
    # A rough bound on its elements, which keeps one tolerance meaningful for all outputs.
    bound: float = 1.0
    # Whether every backend must give the same bits, so that it may be compared or sorted.
    is_exact: bool = False

    @property
    def rank(self):
        return len(self.shape)

    @property
    def is_empty(self):
        return min(product(self.shape)) == 0


class Graph:
    def __init__(self, seed, dtype=np.float32, most_elements=MAX_ELEMENTS):
        self.most_elements = most_elements
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.dtype = dtype
        self.nodes = []
        self.values = {}
        self.constants = {}
        self.feeds = {}  # for each input, its array in each data set

    # ---- Chance ----

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def size(self, *usual):
        """A static or dynamic extent; now and then 1, and rarely 0."""
        usual = usual or (2, 3, 4, 5, 6, 8, 12, 16, 24)

        def extent():
            return self.random.choices([self.pick(*usual), 1, 0], [88, 11, 1])[0]

        return Size(extent() for _ in range(DATA_SETS)) if self.chance(0.3) else Size.of(extent())

    def axis(self, value):
        need(value.rank > 0)
        return self.pick(value.rank - 1, self.random.randrange(value.rank))

    # ---- Values ----

    def declare(self, shape, dtype, bound=1.0, is_exact=False):
        shape = tuple(map(Size.of, shape))
        need(len(shape) <= 6 and max(product(shape)) <= self.most_elements)
        value = Value(f"v{len(self.values)}", shape, dtype or self.dtype, bound, is_exact)
        self.values[value.name] = value
        return value

    def _eighths(self, shape):
        return self.numbers.integers(-8, 9, shape) / 8

    def input(self, shape, dtype=None, fill=None):
        """`fill(shape, data_set)` gives the elements; by default multiples of 1/8 up to 1."""
        value = self.declare(shape, dtype, is_exact=True)
        fill = fill or (lambda extents, _: self._eighths(extents))
        self.feeds[value.name] = [
            np.asarray(fill([size[data_set] for size in value.shape], data_set), value.dtype)
            for data_set in range(DATA_SETS)
        ]
        return value

    def constant(self, array, dtype=None):
        array = np.asarray(array, dtype or self.dtype)
        bound = float(np.abs(array.astype(np.float64)).max(initial=0))
        value = self.declare(array.shape, array.dtype.type, bound)
        self.constants[value.name] = array
        return value

    def integers(self, numbers):
        return self.constant(numbers, np.int64)

    def weights(self, shape, scale=1.0):
        """A constant if the shape allows one, else an input."""
        shape = tuple(map(Size.of, shape))
        need(max(product(shape)) <= self.most_elements)
        if all(size.is_static for size in shape):
            return self.constant(self._eighths([size[0] for size in shape]) * scale)
        return self.input(shape, fill=lambda extents, _: self._eighths(extents) * scale)

    def node(self, op, inputs, shape=None, dtype=None, bound=None, is_exact=False, **attributes):
        """The result has the shape, type and bound of the first input unless they are given."""
        first = inputs[0]
        result = self.declare(
            first.shape if shape is None else shape,
            dtype or first.dtype,
            first.bound if bound is None else bound,
            is_exact,
        )
        names = [value.name if value else "" for value in inputs]
        self.nodes.append(helper.make_node(op, names, [result.name], result.name, **attributes))
        return result

    def moved(self, op, inputs, shape, **attributes):
        """A node that only rearranges the elements of its first input."""
        return self.node(op, inputs, shape, is_exact=inputs[0].is_exact, **attributes)

    def cast(self, value, dtype):
        target = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.node("Cast", [value], dtype=dtype, is_exact=value.is_exact, to=target)

    def binary(self, op, left, right, **options):
        rank = max(left.rank, right.rank)
        padded = [(ONE,) * (rank - value.rank) + value.shape for value in (left, right)]
        shape = [second if first == ONE else first for first, second in zip(*padded, strict=True)]
        options.setdefault("bound", (math.prod if op == "Mul" else sum)((left.bound, right.bound)))
        return self.node(op, [left, right], shape, **options)

    # ---- Shapes as tensors, computed the way exporters do ----

    def extent(self, size):
        """A tensor that holds one size."""
        if size.is_static:
            return self.integers([size[0]])
        holders = [value for value in self.values.values() if size in value.shape]
        holder = self.pick(*holders) if holders else self.input([size])
        axis = holder.shape.index(size)
        return self.node("Shape", [holder], [1], np.int64, start=axis, end=axis + 1)

    def shape_tensor(self, shape):
        shape = tuple(map(Size.of, shape))
        if all(size.is_static for size in shape):
            return self.integers([size[0] for size in shape])
        return self.node("Concat", [self.extent(size) for size in shape], [len(shape)], axis=0)

    def reshape(self, value, shape):
        shape = list(map(Size.of, shape))
        dynamic = [axis for axis, size in enumerate(shape) if not size.is_static]
        if dynamic and not value.is_empty:
            open_axis = max(dynamic, key=lambda axis: shape[axis] not in value.shape)
            target = self.shape_tensor([*shape[:open_axis], -1, *shape[open_axis + 1 :]])
            return self.moved("Reshape", [value, target], shape)
        return self.moved("Reshape", [value, self.shape_tensor(shape)], shape, allowzero=1)

    def transpose(self, value, order):
        return self.moved("Transpose", [value], [value.shape[axis] for axis in order], perm=order)

    # ---- The model ----

    def _port(self, name):
        value = self.values[name]
        shape = [
            size[0] if size.is_static else "n" + "_".join(map(str, size)) for size in value.shape
        ]
        element = helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
        return helper.make_tensor_value_info(name, element, shape)

    def model(self, outputs, cut=()):
        """The part of the graph that `outputs` need. The values named in `cut` become inputs."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if node.output[0] in needed and node.output[0] not in cut:
                needed.update(node.input)
                nodes.insert(0, node)
        names = [name for name in self.values if name in needed]
        graph = helper.make_graph(
            nodes,
            "random",
            [self._port(name) for name in names if name in self.feeds or name in cut],
            [self._port(name) for name in outputs],
            [
                numpy_helper.from_array(self.constants[name], name)
                for name in names
                if name in self.constants
            ],
        )
        imports = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)
