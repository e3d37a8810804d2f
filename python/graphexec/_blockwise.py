"""NF4 and FP4 in bitsandbytes' formats, for the arrays of NumPy, PyTorch and CuPy."""

from __future__ import annotations

import functools
import math
import os
import sys
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from . import _native, _tensor, _types
from ._errors import InvalidArgument
from ._locks import Lock
from ._options import position_among
from ._tensor import Tensor

_BOOKS = ("fp4", "nf4")
_NESTED_BLOCKS = 256


@dataclass(frozen=True, eq=False)
class Blockwise:
    """A quantised tensor. Its flat arrays are of one library, and on one device."""

    codes: Any
    """uint8, with an even element in the high nibble."""
    absmax: Any
    """One for each block: float32, or uint8 with nested statistics."""
    shape: tuple[int, ...]
    dtype: str = "float32"
    book: Literal["nf4", "fp4"] = "nf4"
    block_size: int = 64
    nested_absmax: Any = None
    """float32, one for each 256 blocks."""
    nested_offset: Any = None
    """One float32."""


def _library_of(array: Any) -> str:
    for name, kind in (("numpy", "ndarray"), ("torch", "Tensor"), ("cupy", "ndarray")):
        if isinstance(array, getattr(sys.modules.get(name), kind, ())):
            return name
    raise InvalidArgument(f"a {type(array).__name__} is not of NumPy, PyTorch or CuPy")


class _Home:
    """The library, device and current stream of an array."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.library = _library_of(array)
        self.module = sys.modules[self.library]
        self.stream = 0
        if self.library == "torch" and array.is_cuda:
            self.stream = self.module.cuda.current_stream(array.device).cuda_stream
        elif self.library == "cupy":
            self.stream = self.module.cuda.get_current_stream(array.device.id).ptr

    def view(self, array: Any) -> Tensor:
        if isinstance(array, np.ndarray):
            return _tensor.from_array(array)
        if self.library == "torch":
            array = array.detach()
        return _tensor.from_dlpack(array, self.stream or _tensor.DEFAULT_STREAM)

    def empty(self, shape: tuple[int, ...], element_type: int) -> Any:
        if self.library == "torch":
            name = _types.ELEMENT_TYPES[element_type].name
            return self.array.new_empty(shape, dtype=getattr(self.module, name))
        if self.library == "cupy":
            with self.array.device:
                return self.module.empty(shape, _types.numpy_type(element_type))
        return np.empty(shape, _types.numpy_type(element_type))


@functools.cache
def _quantizer(memory: int, device: int) -> tuple[_native.Quantizer, Lock]:
    return _native.open_quantizer(memory, device), Lock()


os.register_at_fork(after_in_child=_quantizer.cache_clear)


def _layout(count: int, block_size: int, is_nested: bool) -> dict[str, tuple[int, int]]:
    """The type and length of each array."""
    if block_size < 1:
        raise InvalidArgument(f"block_size cannot be {block_size}")
    blocks = -(-count // block_size)
    layout = {"codes": (_types.UINT8, -(-count // 2)), "absmax": (_types.FLOAT32, blocks)}
    if is_nested:
        layout["absmax"] = (_types.UINT8, blocks)
        layout["nested_absmax"] = (_types.FLOAT32, -(-blocks // _NESTED_BLOCKS))
        layout["nested_offset"] = (_types.FLOAT32, 1)
    return layout


def _view_arrays(home: _Home, packed: Blockwise, values: Tensor) -> dict[str, Tensor]:
    views = {}
    layout = _layout(math.prod(values.shape), packed.block_size, packed.nested_absmax is not None)
    for name, (element_type, length) in layout.items():
        if not hasattr(getattr(packed, name), "__dlpack__"):
            raise InvalidArgument(f"{name} must be an array")
        view = views[name] = home.view(getattr(packed, name))
        # Checkpoints store the codes under any type.
        is_typed = view.type == element_type or name == "codes"
        if not is_typed or view.bytes != Tensor(element_type, (length,), 0).bytes:
            wanted = f"{length} of {_types.ELEMENT_TYPES[element_type].name}"
            raise InvalidArgument(f"{name} must hold {wanted} for the shape {list(values.shape)}")
        if (view.memory, view.device) != (values.memory, values.device):
            raise InvalidArgument(f"{name} is on another device than the values")
    return views


def _convert(home: _Home, packed: Blockwise, values: Tensor, packs: bool) -> None:
    views = _view_arrays(home, packed, values)
    is_nested = "nested_absmax" in views
    if is_nested:
        views["absmax_codes"] = views.pop("absmax")
    if is_nested and packs:
        views["absmax"] = home.view(home.empty(views["absmax_codes"].shape, _types.FLOAT32))
    names = ("codes", "absmax", "absmax_codes", "nested_absmax", "nested_offset")
    addresses = [views[name].data if name in views else 0 for name in names]
    book = position_among(_BOOKS, "book", packed.book)
    fields = (book, math.prod(values.shape), packed.block_size, is_nested, *addresses)
    quantizer, lock = _quantizer(values.memory, values.device)
    with lock:
        _native.convert_blocks(quantizer, packs, fields, values.type, values.data, home.stream)


def quantize(
    values: Any, book: Literal["nf4", "fp4"] = "nf4", block_size: int = 64, *, nested: bool = False
) -> Blockwise:
    """Quantises float32, float16 or bfloat16. On a GPU it is queued on the current stream."""
    home = _Home(values)
    view = home.view(values)
    layout = _layout(math.prod(view.shape), block_size, nested)
    arrays = {name: home.empty((length,), kind) for name, (kind, length) in layout.items()}
    dtype = _types.ELEMENT_TYPES[view.type].name
    packed = Blockwise(shape=view.shape, dtype=dtype, book=book, block_size=block_size, **arrays)
    _convert(home, packed, view, packs=True)
    return packed


def dequantize(packed: Blockwise, dtype: Any = None) -> Any:
    """Gives an array of the codes' library and device, by default in the original type."""
    home = _Home(packed.codes)
    element_type = _types.type_number(packed.dtype if dtype is None else dtype)
    values = home.empty(_tensor.shape_of(packed.shape), element_type)
    _convert(home, packed, home.view(values), packs=False)
    return values
