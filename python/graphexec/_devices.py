"""ONNX Runtime's descriptions of where memory is. Clients make them and read them back."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from . import _tensor

_NVIDIA = 0x10DE


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


@dataclass(frozen=True)
class OrtDevice:
    """The CPU or one of CUDA's GPUs. It serves for both of ONNX Runtime's classes of this name."""

    _type: int
    _memory: int
    _id: int

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        is_cuda = ort_device_name == "gpu" and vendor_id == _NVIDIA
        return cls(_tensor.memory_named("cuda" if is_cuda else ort_device_name), 0, device_id)

    @staticmethod
    def cpu() -> int:
        return _tensor.HOST

    @staticmethod
    def cuda() -> int:
        return _tensor.CUDA

    @staticmethod
    def default_memory() -> int:
        return 0

    def device_type(self) -> int:
        return self._type

    def device_id(self) -> int:
        return self._id

    def device_mem_type(self) -> int:
        return self._memory

    def device_vendor_id(self) -> int:
        return _NVIDIA if self._type == _tensor.CUDA else 0
