"""Inputs and outputs that are not plain arrays: text, lists, containers and foreign tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _tensor, _types
from ._errors import InvalidArgument
from ._ortvalue import OrtValue
from ._tensor import Tensor


def _split(declared: str) -> tuple[str, str]:
    """Splits "optional(seq(tensor(float)))" into "seq" and "tensor(float)"."""
    kind, _, rest = declared.partition("(")
    return _split(rest[:-1]) if kind == "optional" else (kind, rest[:-1])


def _encode(text: Any) -> bytes:
    if isinstance(text, bytes):
        return text
    return str(text).encode(errors="surrogateescape")


def _describe_array(array: NDArray[Any]) -> Tensor:
    if array.dtype.kind in "OSUT":
        return Tensor(_types.STRING, array.shape, [_encode(text) for text in array.flat])
    return _tensor.from_array(array)


def _describe_literal(value: Any, element: str) -> Tensor:
    """Python's own numbers have no width, so they take the declared one."""
    number = _types.BY_ONNX_NAME.get(element)
    if number is None:
        return _describe_array(np.asarray(value))
    try:
        with np.errstate(over="raise"):
            array = np.asarray(value, _types.numpy_type(number))
    except FloatingPointError:
        raise InvalidArgument(f"its values overflow the type {element}") from None
    if array.dtype.kind in "iub" and not np.array_equal(array, np.asarray(value)):
        raise InvalidArgument(f"its values do not fit the type {element}")
    return _describe_array(array)


def _describe_map(value: Any, members: str) -> Tensor:
    if isinstance(value, list) and len(value) == 1:  # ONNX Runtime takes this for a map too
        value = value[0]
    if not isinstance(value, Mapping):
        raise InvalidArgument(f"a map must be a dict, not a {type(value).__name__}")
    key_type, _, value_type = members.partition(",")
    keys = _describe_literal(list(value), key_type)
    values = _describe_literal(list(value.values()), _split(value_type)[1])
    return Tensor(_types.MAP, (2,), [keys, values])


def describe(value: Any, declared: str, stream: int) -> Tensor | None:
    """The value for an input of the `declared` type, such as "tensor(float)"."""
    if isinstance(value, Tensor) or value is None:
        return value
    if isinstance(value, OrtValue):
        held = value._held
        return held if isinstance(held, Tensor) else describe(held, declared, stream)
    if isinstance(value, np.ndarray | np.generic):
        return _describe_array(np.asarray(value))
    if hasattr(value, "__dlpack__"):
        return _tensor.from_dlpack(value, stream)
    kind, members = _split(declared)
    if kind == "map":
        return _describe_map(value, members)
    if kind == "seq":
        if not isinstance(value, list | tuple):
            raise InvalidArgument(f"a sequence must be a list, not a {type(value).__name__}")
        parts = [describe(member, members, stream) for member in value]
        if any(part and part.memory != _tensor.HOST for part in parts):
            raise InvalidArgument("the members of a sequence must be on the host")
        return Tensor(_types.SEQUENCE, (len(parts),), parts)
    if isinstance(value, list | tuple | int | float | complex | str | bytes):
        return _describe_literal(value, members)
    if hasattr(value, "__array__") or isinstance(value, memoryview):
        return _describe_array(np.asarray(value))
    raise InvalidArgument(f"a {type(value).__name__} is no array, list or DLPack tensor")


def build(element_type: int, shape: tuple[int, ...], address: int) -> Any:
    """An output of numbers that NumPy has no type for. The address lasts for the call."""
    return _tensor.to_array(Tensor(element_type, shape, address)).copy()
