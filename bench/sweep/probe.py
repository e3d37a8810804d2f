"""A probe is one node and its inputs, which are drawn only when it is run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from models.layout import Array
from models.reference import FLOAT16_TOLERANCE, FLOAT32_TOLERANCE

USUAL_OPSET = 21
# Drawing takes longer than most probes, so values repeat: after a prime, which no stride shares.
PERIOD = 262_147
F16, F32, F64 = np.float16, np.float32, np.float64
I8, U8, I32, I64 = np.int8, np.uint8, np.int32, np.int64


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    kind: DTypeLike
    draw: Callable[[np.random.Generator, tuple[int, ...]], Array]
    is_weight: bool = False
    # No more of it has to be read than the outputs hold, as of a table.
    is_read_in_part: bool = False
    # It gives an output's shape, so both engines read it on the host.
    is_size: bool = False


def _repeating(shape: tuple[int, ...], kind: DTypeLike, method: str, *bounds: float) -> Tensor:
    def draw(random: np.random.Generator, size: tuple[int, ...]) -> Array:
        values = getattr(random, method)(*bounds, min(math.prod(size), PERIOD))
        return np.resize(values.astype(kind), size)

    return Tensor(shape, kind, draw)


def real(*shape: int, low: float = -2, high: float = 2, kind: DTypeLike = F32) -> Tensor:
    return _repeating(shape, kind, "uniform", low, high)


def whole(*shape: int, high: int, low: int = 0, kind: DTypeLike = I64) -> Tensor:
    return _repeating(shape, kind, "integers", low, high)


def flags(*shape: int) -> Tensor:
    return whole(*shape, high=2, kind=np.bool_)


def codes(*shape: int, kind: DTypeLike = U8) -> Tensor:
    """Signed ones keep to 7 bits, or ONNX Runtime's sums would saturate without VNNI."""
    return (
        whole(*shape, low=-64, high=64, kind=I8) if kind == I8 else whole(*shape, high=256, kind=U8)
    )


def distinct(*shape: int, high: int) -> Tensor:
    """Indices that do not repeat, since a GPU may store repeated ones in any order."""
    return Tensor(shape, I64, lambda random, size: random.choice(high, size, replace=False))


def fixed(tensor: Tensor) -> Tensor:
    return replace(tensor, is_weight=True)


def weight(*shape: int, kind: DTypeLike = F32) -> Tensor:
    return fixed(real(*shape, low=-0.1, high=0.1, kind=kind))


def in_part(tensor: Tensor) -> Tensor:
    return replace(tensor, is_read_in_part=True)


def short_name(kind: DTypeLike) -> str:
    return "bool" if kind == np.bool_ else f"{np.dtype(kind).kind}{8 * np.dtype(kind).itemsize}"


@dataclass(frozen=True)
class Probe:
    """`call` is an operator with its attributes, in ONNX's text format. An input is a Tensor, the
    value of a constant, or None to leave it out."""

    call: str
    variant: str
    inputs: Sequence[Any]
    outputs: int = 1
    # Of its own domain; 0 for the usual one.
    opset: int = 0
    # Of its products, for the floor.
    operations: float = 0
    # Its integers are rounded from floats, so they may be off by one.
    is_rounded: bool = False
    # ONNX Runtime is too far off to check against, as where its transforms use Bluestein's method.
    needs_oracle: bool = False

    @property
    def operator(self) -> str:
        return self.call.partition("<")[0]

    @property
    def is_random(self) -> bool:
        return "seed =" in self.call

    @property
    def is_half(self) -> bool:
        return any(isinstance(x, Tensor) and x.kind == F16 for x in self.inputs)

    @property
    def limit(self) -> float:
        return FLOAT16_TOLERANCE if self.is_half or self.is_rounded else FLOAT32_TOLERANCE

    def _opsets(self) -> list[onnx.OperatorSetIdProto]:
        domain = self.operator.rpartition(".")[0]
        opsets = {"": USUAL_OPSET} | {domain: self.opset or (1 if domain else USUAL_OPSET)}
        later = range(opsets[""], onnx.defs.onnx_opset_version() + 1)
        opsets[""] = next((x for x in later if onnx.defs.has(self.operator, x)), opsets[""])
        return [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]

    def build(self) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """The model and its feed. The outputs' types are left open."""
        random = np.random.default_rng(0)
        names = ["" if x is None else f"x{index}" for index, x in enumerate(self.inputs)]
        results = [f"y{index}" for index in range(self.outputs)]
        node = onnx.parser.parse_node(f"{', '.join(results)} = {self.call}()")
        node.input.extend(names)
        outputs = [onnx.ValueInfoProto(name=name) for name in results]
        graph, feed = onnx.helper.make_graph([node], "probe", [], outputs), {}
        for name, given in zip(names, self.inputs, strict=True):
            if not name:
                continue
            is_drawn = isinstance(given, Tensor)
            array = np.asarray(given.draw(random, given.shape), given.kind) if is_drawn else given
            if is_drawn and not given.is_weight:
                feed[name] = array
                kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
            else:
                graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        return onnx.helper.make_model(graph, opset_imports=self._opsets(), ir_version=10), feed

    def is_size(self, name: str) -> bool:
        return bool(self.inputs[int(name.removeprefix("x"))].is_size)

    def bytes_moved(self, outputs: Sequence[Array]) -> int:
        moved = written = sum(output.nbytes for output in outputs)
        for given in self.inputs:
            if isinstance(given, Tensor):
                size = int(np.prod(given.shape)) * np.dtype(given.kind).itemsize
                moved += min(size, written) if given.is_read_in_part else size
        return moved


def probe(call: str, variant: str, *inputs: Any, **settings: Any) -> Probe:
    return Probe(call, variant, inputs, **settings)
