"""Random weights, written straight to an external data file."""

import functools
import math
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import DTypeLike

from .layout import Array

DATA_FILE = "model.onnx.data"

# Each tensor repeats one pool from a random start, so gigabytes take only as long as the disk does.
# The pool's length is prime, so that no two rows of a matrix are alike.
POOL_SIZE = 1_048_573
CODE_DEVIATION = math.sqrt(np.mean((np.arange(16) - 8) ** 2))


@functools.cache
def _pool(kind: str, deviation: float, dtype: np.dtype[Any]) -> Array:
    random = np.random.default_rng(list(kind.encode()))
    if kind == "codes":
        return random.integers(0, 256, POOL_SIZE, np.uint8)
    if kind == "normal":
        return (deviation * random.standard_normal(POOL_SIZE, np.float32)).astype(dtype)
    values = deviation * random.uniform(0.6, 1.4, POOL_SIZE)
    if kind == "signed":
        values *= random.choice([-1, 1], POOL_SIZE)
    return values.astype(dtype)


class WeightFile:
    """Asking for a name again gives the same tensor, so several graphs can share the file."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.random = np.random.default_rng(0)
        self.tensors: dict[str, onnx.TensorProto] = {}

    def _describe(self, name: str, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
        element = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        tensor = onnx.TensorProto(name=name, data_type=element, dims=shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        length = math.prod(shape) * dtype.itemsize
        place = {"location": DATA_FILE, "offset": self.file.tell(), "length": length}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self.tensors[name] = tensor

    def given(self, name: str, array: Array) -> onnx.TensorProto:
        if name not in self.tensors:
            self._describe(name, array.shape, array.dtype)
            self.file.write(array.tobytes())
        return self.tensors[name]

    def drawn(
        self, name: str, shape: Sequence[int], dtype: DTypeLike, kind: str, deviation: float = 1
    ) -> onnx.TensorProto:
        """`kind` is "codes", "normal", or "positive" or "signed" for sizes near `deviation`."""
        if name not in self.tensors:
            pool = _pool(kind, deviation, np.dtype(dtype))
            self._describe(name, shape, pool.dtype)
            start, left = int(self.random.integers(POOL_SIZE)), math.prod(shape)
            while left > 0:
                piece = pool[start : start + left]
                self.file.write(piece.data)
                start, left = 0, left - len(piece)
        return self.tensors[name]
