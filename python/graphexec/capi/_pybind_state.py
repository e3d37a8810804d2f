"""ONNX Runtime's second name for its extension module."""

from typing import Any

from . import onnxruntime_pybind11_state


def __getattr__(name: str) -> Any:
    return getattr(onnxruntime_pybind11_state, name)
