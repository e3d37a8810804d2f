"""A value that can stay on the GPU between runs, and pass to other libraries with no copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _native, _tensor, _types
from ._errors import InvalidArgument
from ._tensor import Tensor


class OrtValue:
    """ONNX Runtime's OrtValue. Make one with a class method, or get it from a session."""

    __slots__ = ("_held",)

    def __init__(self, held: Any) -> None:
        # A numeric Tensor, or else text, a container or None, as a run would give it.
        self._held = held

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """Shares a dense array's memory on the CPU, and copies it to a GPU."""
        memory = _tensor.memory_named(device_type)
        if numpy_obj.dtype.kind in "OSUT" and memory == _tensor.HOST:
            return cls(numpy_obj)
        tensor = _tensor.from_array(numpy_obj)
        return cls(tensor if memory == _tensor.HOST else _tensor.moved(tensor, memory, device_id))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: NDArray[Any], /, onnx_element_type: int
    ) -> OrtValue:
        """Reads an array's bits as another type of the same width, such as bfloat16."""
        stored = _tensor.from_array(data)
        tensor = stored._replace(type=_types.type_number(onnx_element_type))
        if tensor.bytes != stored.bytes:
            raise InvalidArgument(f"{data.dtype} is not as wide as type {onnx_element_type}")
        return cls(tensor)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """A new tensor whose contents are not set."""
        number, memory = _types.type_number(element_type), _tensor.memory_named(device_type)
        return cls(_tensor.allocate(number, _tensor.shape_of(shape), memory, device_id))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Shares the memory of a dense tensor of PyTorch, CuPy or NumPy, or of a capsule."""
        if isinstance(data, np.ndarray) and data.flags.c_contiguous:
            return cls.ortvalue_from_numpy(data)
        if hasattr(data, "__dlpack__"):
            return cls(_tensor.from_dlpack(data, may_copy=False))
        return cls(_tensor.from_capsule(data))

    @property
    def _numbers(self) -> Tensor:
        if not isinstance(self._held, Tensor):
            raise InvalidArgument("the value is not a tensor of numbers")
        return self._held

    @property
    def _is_read_only(self) -> bool:
        """An array can become so after it was shared."""
        owner = self._numbers.owner
        is_frozen = isinstance(owner, np.ndarray) and not owner.flags.writeable
        return is_frozen or self._numbers.is_read_only

    def _writable(self, what: str) -> Tensor:
        tensor = self._numbers
        if self._is_read_only:
            raise InvalidArgument(f"{what} cannot go to an array that is read-only")
        return tensor

    def has_value(self) -> bool:
        return self._held is not None

    def is_tensor(self) -> bool:
        return isinstance(self._held, Tensor | np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._held, list)

    def shape(self) -> list[int]:
        return list(self._held.shape if self.is_tensor() else self._numbers.shape)

    def element_type(self) -> int:
        """ONNX's number for it."""
        return _types.STRING if isinstance(self._held, np.ndarray) else self._numbers.type

    def data_type(self) -> str:
        """Such as "tensor(float)"."""
        if isinstance(self._held, np.ndarray):
            return "tensor(string)"
        return f"tensor({_types.ELEMENT_TYPES[self._numbers.type].onnx_name})"

    def device_name(self) -> str:
        is_on_gpu = isinstance(self._held, Tensor) and self._held.memory == _tensor.CUDA
        return "cuda" if is_on_gpu else "cpu"

    def data_ptr(self) -> int:
        return int(self._numbers.data)

    def tensor_size_in_bytes(self) -> int:
        return self._numbers.bytes

    def numpy(self) -> NDArray[Any]:
        """A view on the CPU, and a copy from a GPU."""
        if isinstance(self._held, np.ndarray):
            return self._held
        return _tensor.to_array(self._numbers)

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Overwrites the contents with others of the same type and shape."""
        source = data._numbers if isinstance(data, OrtValue) else _tensor.from_array(data)
        _tensor.copy(self._writable("new contents"), source)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        on_host = self._numbers.memory == _tensor.HOST
        return _tensor.DLPACK_HOST if on_host else _tensor.DLPACK_CUDA, self._numbers.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # Every call that writes a value waits for its work, so no stream has to.
        tensor = self._numbers
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError("an OrtValue is lent only on its own device")
        if copy:
            tensor = _tensor.moved(tensor, tensor.memory, tensor.device)
        is_versioned = max_version is not None and max_version[0] >= 1
        is_read_only = self._is_read_only and not copy
        if is_read_only and not is_versioned:
            raise BufferError("a read-only value needs DLPack 1: give max_version, or copy=True")
        return _native.lend_capsule(tensor, tensor.device, is_versioned, is_read_only, bool(copy))

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles hold the contents, as an address means nothing elsewhere."""
        if not isinstance(self._held, Tensor):
            return OrtValue, (self._held,)
        return OrtValue.ortvalue_from_numpy, (self.numpy(), self.device_name(), self._held.device)

    def __repr__(self) -> str:
        if not self.is_tensor():
            return f"OrtValue({self._held!r})"
        return f"OrtValue({self.data_type()}, {self.shape()}, {self.device_name()})"


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue]) -> None:
    if len(src) != len(dst):
        raise InvalidArgument(f"there are {len(src)} sources for {len(dst)} targets")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def writable_view(value: Any, what: str, stream: int) -> Tensor:
    """The memory of an OrtValue, an array or a DLPack tensor, for an output to be written to."""
    if isinstance(value, OrtValue):
        return value._writable(what)
    if isinstance(value, np.ndarray):
        tensor = _tensor.from_array(value)
        if tensor.data != value.ctypes.data:
            raise InvalidArgument(f"{what} can only go to an array that is dense and aligned")
    elif hasattr(value, "__dlpack__"):
        tensor = _tensor.from_dlpack(value, stream or _tensor.DEFAULT_STREAM)
    else:
        raise InvalidArgument(f"{what} cannot go to a {type(value).__name__}")
    if tensor.is_read_only:
        raise InvalidArgument(f"{what} cannot go to an array that is read-only")
    return tensor
