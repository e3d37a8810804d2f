"""Element types: ONNX's numbers, and NumPy's and ml_dtypes' names for them."""

import importlib
from typing import Any, NamedTuple

import numpy as np

from ._errors import InvalidArgument, Unsupported

NONE, FLOAT32, UINT8, STRING, SEQUENCE, MAP = 0, 1, 2, 8, 1000, 1001


class ElementType(NamedTuple):
    name: str
    onnx_name: str
    bits: int
    is_in_numpy: bool = True


def _same(name: str, bits: int, is_in_numpy: bool = True) -> ElementType:
    return ElementType(name, name.replace("_", ""), bits, is_in_numpy)


ELEMENT_TYPES = {
    1: ElementType("float32", "float", 32),
    2: _same("uint8", 8),
    3: _same("int8", 8),
    4: _same("uint16", 16),
    5: _same("int16", 16),
    6: _same("int32", 32),
    7: _same("int64", 64),
    9: _same("bool", 8),
    10: _same("float16", 16),
    11: ElementType("float64", "double", 64),
    12: _same("uint32", 32),
    13: _same("uint64", 64),
    14: _same("complex64", 64),
    15: _same("complex128", 128),
    16: _same("bfloat16", 16, False),
    17: _same("float8_e4m3fn", 8, False),
    18: _same("float8_e4m3fnuz", 8, False),
    19: _same("float8_e5m2", 8, False),
    20: _same("float8_e5m2fnuz", 8, False),
    21: _same("uint4", 4, False),
    22: _same("int4", 4, False),
    23: ElementType("float4_e2m1fn", "float4e2m1", 4, False),
    24: ElementType("float8_e8m0fnu", "float8e8m0", 8, False),
    25: _same("uint2", 2, False),
    26: _same("int2", 2, False),
    27: ElementType("float6_e2m3fn", "float6e2m3", 8, False),
    28: ElementType("float6_e3m2fn", "float6e3m2", 8, False),
}
BY_NAME = {entry.name: number for number, entry in ELEMENT_TYPES.items()}
BY_ONNX_NAME = {entry.onnx_name: number for number, entry in ELEMENT_TYPES.items()}
BY_ONNX_NAME["string"] = STRING

NUMPY_TYPES = tuple(
    np.dtype(entry.name) if entry and entry.is_in_numpy else None
    for entry in map(ELEMENT_TYPES.get, range(max(ELEMENT_TYPES) + 1))
)
_BY_DTYPE = {dtype: number for number, dtype in enumerate(NUMPY_TYPES) if dtype is not None}


def numpy_type(number: int) -> np.dtype[Any]:
    if number == STRING:
        return np.dtype(object)
    entry = ELEMENT_TYPES[number]
    if entry.is_in_numpy:
        return np.dtype(entry.name)
    try:
        scalar: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), entry.name)
        return np.dtype(scalar)
    except (ImportError, AttributeError):
        raise Unsupported(f"NumPy has no {entry.name}: run `pip install -U ml_dtypes`") from None


def type_number(element_type: Any) -> int:
    """ONNX's number for a numeric type, given as that, by name, or as NumPy's or PyTorch's."""
    if isinstance(element_type, np.dtype):
        number = _BY_DTYPE.get(element_type) or BY_NAME.get(element_type.name)
    elif isinstance(element_type, int):
        number = element_type if element_type in ELEMENT_TYPES else None
    elif isinstance(element_type, type):
        return type_number(np.dtype(element_type))
    else:
        number = BY_NAME.get(str(element_type).removeprefix("torch."))
    if number is None:
        raise InvalidArgument(f"{element_type!r} is none of ONNX's numeric types")
    return number
