"""NF4 and FP4 tensors in PyTorch's memory, converted by graphexec or handed to bitsandbytes."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch
from bitsandbytes import functional as peer

from bench.quantizer import BOOKS, TYPES, Blockwise, Quantizer

DTYPES = {torch.float16: TYPES["f16"], torch.bfloat16: TYPES["bf16"], torch.float32: TYPES["f32"]}
INT_MAX = 2**31 - 1
NESTED_BLOCKS = 256
NESTED_BOOK = peer.create_dynamic_map()


@dataclass
class Packed:
    book: str
    count: int
    block: int
    arrays: dict[str, torch.Tensor]  # by their names in gx_blockwise

    @classmethod
    def empty(cls, values: torch.Tensor, book: str, block: int, is_nested: bool) -> "Packed":
        count = values.numel()
        blocks = -(-count // block)
        forms = {"codes": (-(-count // 2), torch.uint8), "absmax": (blocks, torch.float32)}
        if is_nested:
            forms["absmax_codes"] = (blocks, torch.uint8)
            forms["nested_absmax"] = (-(-blocks // NESTED_BLOCKS), torch.float32)
            forms["nested_offset"] = (1, torch.float32)
        arrays = {name: values.new_empty(size, dtype=kind) for name, (size, kind) in forms.items()}
        return cls(book, count, block, arrays)

    @classmethod
    def of_peer(cls, codes: torch.Tensor, state: Any) -> "Packed":
        arrays = {"codes": codes.view(-1).view(torch.uint8), "absmax": state.absmax}
        if state.nested:
            arrays["absmax_codes"] = arrays.pop("absmax")
            arrays |= {"nested_absmax": state.state2.absmax, "nested_offset": state.offset.view(1)}
        return cls(state.quant_type, state.shape.numel(), state.blocksize, arrays)

    @property
    def is_nested(self) -> bool:
        return "nested_offset" in self.arrays

    def to(self, device: str) -> "Packed":
        arrays = {name: array.to(device) for name, array in self.arrays.items()}
        return Packed(self.book, self.count, self.block, arrays)

    def view(self) -> Blockwise:
        addresses = {name: array.data_ptr() for name, array in self.arrays.items()}
        sizes = ctypes.sizeof(Blockwise), BOOKS[self.book], self.count, self.block
        return Blockwise(*sizes, is_nested=self.is_nested, **addresses)

    def peer_state(self, dtype: torch.dtype) -> Any:
        device = self.arrays["codes"].device
        nesting = {}
        if self.is_nested:
            inner = peer.QuantState(
                self.arrays["nested_absmax"],
                code=NESTED_BOOK.to(device),
                blocksize=NESTED_BLOCKS,
                dtype=torch.float32,
            )
            nesting = {"state2": inner, "offset": self.arrays["nested_offset"][0]}
        return peer.QuantState(
            self.arrays["absmax_codes" if self.is_nested else "absmax"],
            shape=torch.Size([self.count]),
            code=peer.get_4bit_type(self.book, device=device),
            blocksize=self.block,
            quant_type=self.book,
            dtype=dtype,
            **nesting,
        )


def quantize(
    quantizer: Quantizer, values: torch.Tensor, book: str, block: int, is_nested: bool = False
) -> Packed:
    packed = Packed.empty(values, book, block, is_nested)
    quantizer.quantize(DTYPES[values.dtype], values.data_ptr(), packed.view())
    return packed


def dequantize(quantizer: Quantizer, packed: Packed, dtype: torch.dtype) -> torch.Tensor:
    values = packed.arrays["codes"].new_empty(packed.count, dtype=dtype)
    quantizer.dequantize(packed.view(), DTYPES[dtype], values.data_ptr())
    return values
