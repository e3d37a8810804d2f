"""Element types, from names such as "tensor(float)" to NumPy's, PyTorch's and ONNX's."""

import importlib
from typing import Any

from graphexec import InvalidArgument, _types


class TypeHelper:
    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        number = _types.BY_ONNX_NAME.get(ort_type.removeprefix("tensor(").removesuffix(")"))
        if number is None or number == _types.STRING:
            raise InvalidArgument(f"{ort_type} is not a tensor of numbers")
        return number

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return _types.numpy_type(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        name = _types.ELEMENT_TYPES[TypeHelper.ort_type_to_onnx_type(ort_type)].name
        return getattr(importlib.import_module("torch"), name)
