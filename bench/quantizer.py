"""graphexec_blockwise.h through ctypes."""

import ctypes
from pathlib import Path
from typing import Any

HOST, CUDA = 0, 1
BOOKS = {"fp4": 0, "nf4": 1}
TYPES = {"f32": 1, "f16": 10, "bf16": 16}


class Error(ctypes.Structure):
    _fields_ = (("status", ctypes.c_int), ("message", ctypes.c_char * 1020))


class Blockwise(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("book", ctypes.c_int),
        ("count", ctypes.c_int64),
        ("block_size", ctypes.c_int64),
        ("codes", ctypes.c_void_p),
        ("absmax", ctypes.c_void_p),
        ("is_nested", ctypes.c_bool),
        ("absmax_codes", ctypes.c_void_p),
        ("nested_absmax", ctypes.c_void_p),
        ("nested_offset", ctypes.c_void_p),
    )


def call(library: ctypes.CDLL, name: str, *arguments: Any) -> None:
    error = Error()
    if getattr(library, name)(*arguments, ctypes.byref(error)) != 0:
        raise RuntimeError(error.message.decode())


class Quantizer:
    """Addresses are integers. On CUDA it works on `stream`, at first the default one."""

    def __init__(self, library: Path, memory: int) -> None:
        self.library = ctypes.CDLL(str(library))
        self.handle = ctypes.c_void_p()
        self.stream = ctypes.c_void_p()
        call(self.library, "gx_quantizer_open", memory, None, None, ctypes.byref(self.handle))

    def __enter__(self) -> "Quantizer":
        return self

    def __exit__(self, *_: object) -> None:
        self.library.gx_quantizer_close(self.handle)

    def quantize(self, dtype: int, values: int, packed: Blockwise) -> None:
        arguments = dtype, ctypes.c_void_p(values), ctypes.byref(packed), self.stream
        call(self.library, "gx_quantize", self.handle, *arguments)

    def dequantize(self, packed: Blockwise, dtype: int, values: int) -> None:
        arguments = ctypes.byref(packed), dtype, ctypes.c_void_p(values), self.stream
        call(self.library, "gx_dequantize", self.handle, *arguments)
