"""Tensors as the library sees them, and their exchange with NumPy and by DLPack."""

import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _native, _types
from ._errors import InvalidArgument

HOST, CUDA = 0, 1
DLPACK_HOST, DLPACK_CUDA, DLPACK_MANAGED = 1, 2, 13
DLPACK_VERSION = (1, 1)
DEFAULT_STREAM = 1  # CUDA's legacy default stream, to the driver and to DLPack alike


class Tensor(NamedTuple):
    """A gx_tensor, with the GPU that it is on and the object that keeps it alive."""

    type: int
    shape: tuple[int, ...]
    data: Any  # an address; a list of bytes for strings, and of Tensors for a sequence or map
    memory: int = HOST
    device: int = 0
    owner: Any = None
    is_read_only: bool = False

    @property
    def bytes(self) -> int:
        return (math.prod(self.shape) * _types.ELEMENT_TYPES[self.type].bits + 7) // 8


def memory_named(device_type: str) -> int:
    if device_type not in ("cpu", "cuda"):
        raise InvalidArgument(f"tensors can be on 'cpu' or 'cuda', not on {device_type!r}")
    return CUDA if device_type == "cuda" else HOST


def shape_of(sizes: Iterable[Any]) -> tuple[int, ...]:
    shape = tuple(map(operator.index, sizes))
    if any(size < 0 for size in shape):
        raise InvalidArgument(f"the shape {list(shape)} has a negative size")
    return shape


def _shifts(bits: int) -> NDArray[np.uint8]:
    return np.arange(0, 8, bits, dtype=np.uint8)


def _pack(array: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """ml_dtypes gives each element a byte, and ONNX puts the first in the lowest bits."""
    codes = array.reshape(-1).view(np.uint8) & np.uint8((1 << bits) - 1)
    rows = np.pad(codes, (0, -codes.size % (8 // bits))).reshape(-1, 8 // bits)
    packed: NDArray[np.uint8] = (rows << _shifts(bits)).sum(axis=1, dtype=np.uint8)
    return packed


def from_array(array: NDArray[Any]) -> Tensor:
    """A view of a numeric array, or of a copy if it is strided, unaligned or byte-swapped."""
    is_read_only = not array.flags.writeable
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if not (array.flags.c_contiguous and array.flags.aligned):
        array = array.copy()
    number = _types.type_number(array.dtype)
    bits = _types.ELEMENT_TYPES[number].bits
    stored = _pack(array, bits) if bits < 8 else array
    return Tensor(number, array.shape, stored.ctypes.data, HOST, 0, stored, is_read_only)


class _Bytes:
    """Shows NumPy a host tensor's memory, and keeps its owner alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (tensor.bytes,),
            "data": (tensor.data, tensor.is_read_only),
        }


def to_array(tensor: Tensor) -> NDArray[Any]:
    """A view of a numeric tensor on the host, or a copy of one on a GPU or of packed elements."""
    dtype = _types.numpy_type(tensor.type)
    if tensor.bytes == 0:
        return np.empty(tensor.shape, dtype)
    if tensor.memory != HOST:
        tensor = moved(tensor, HOST, 0)
    if isinstance(tensor.owner, np.ndarray) and tensor.owner.dtype == dtype:
        return tensor.owner
    codes = np.asarray(_Bytes(tensor))
    bits = _types.ELEMENT_TYPES[tensor.type].bits
    if bits < 8:
        codes = (codes[:, None] >> _shifts(bits)) & np.uint8((1 << bits) - 1)
        codes = codes.reshape(-1)[: math.prod(tensor.shape)]
    return codes.view(dtype).reshape(tensor.shape)


def from_capsule(capsule: object) -> Tensor:
    return Tensor._make(_native.view_capsule(capsule))


def is_on_gpu(value: Any) -> bool:
    return value.__dlpack_device__()[0] in (DLPACK_CUDA, DLPACK_MANAGED)


def from_dlpack(value: Any, stream: int = DEFAULT_STREAM, *, may_copy: bool = True) -> Tensor:
    """A view of another library's tensor. On a GPU, `stream` is made to wait for its writers."""
    ordering = {"stream": stream} if is_on_gpu(value) else {}
    try:
        capsule = value.__dlpack__(**ordering, max_version=DLPACK_VERSION)
    except TypeError:  # how a producer from before DLPack 1 answers
        capsule = value.__dlpack__(**ordering)
    try:
        return from_capsule(capsule)
    except InvalidArgument:
        # The interface has no way to ask for a dense copy, so try PyTorch's and then CuPy's.
        densify = getattr(value, "contiguous", None) or getattr(value, "copy", None)
        if not may_copy or densify is None:
            raise
    return from_dlpack(densify(), stream, may_copy=False)


def allocate(element_type: int, shape: tuple[int, ...], memory: int, device: int) -> Tensor:
    """A new tensor whose contents are not set."""
    like = Tensor(element_type, shape, 0, memory, device)
    # DLPack lacks some of the types, and bytes serve for all.
    block = from_capsule(
        _native.new_capsule(Tensor(_types.UINT8, (like.bytes,), 0, memory), device)
    )
    return like._replace(data=block.data, device=block.device, owner=block.owner)


def copy(target: Tensor, source: Tensor) -> None:
    _native.copy(target, source, target.device if target.memory == CUDA else source.device)


def moved(tensor: Tensor, memory: int, device: int) -> Tensor:
    target = allocate(tensor.type, tensor.shape, memory, device)
    copy(target, tensor)
    return target
