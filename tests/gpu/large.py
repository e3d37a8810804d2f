"""Every kind of CUDA kernel on more than 2^31 elements, against PyTorch at both ends and where an
index passes each power of two."""

import ctypes
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import onnx
import torch
from onnx import TensorProto, helper
from torch.nn import functional

from bench.quantizer import call
from tests.gpu.cases import chosen, parse_options, run_cases, wait

TYPES = {
    torch.float16: TensorProto.FLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.uint8: TensorProto.UINT8,
    torch.int64: TensorProto.INT64,
}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("memory", ctypes.c_int),
        ("rank", ctypes.c_size_t),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("data", ctypes.c_void_p),
    )


class Options(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("backends", ctypes.c_char_p),
        ("mode", ctypes.c_int),
        ("precision", ctypes.c_int),
        ("threads", ctypes.c_size_t),
        ("cache_folder", ctypes.c_char_p),
        ("no_fallback", ctypes.c_bool),
    )


def borrow(tensor):
    """A PyTorch view of the executor's memory."""
    shape = tuple(tensor.shape[: tensor.rank])
    dtype = helper.tensor_dtype_to_np_dtype(tensor.type)
    layout = {"shape": shape, "typestr": dtype.str, "data": (tensor.data, False), "version": 2}
    if tensor.memory:
        return torch.as_tensor(type("Borrowed", (), {"__cuda_array_interface__": layout})())
    size = torch.Size(shape).numel() * dtype.itemsize
    kind = next(own for own, number in TYPES.items() if number == tensor.type)
    memory = (ctypes.c_char * size).from_address(tensor.data)
    return torch.frombuffer(memory, dtype=kind).view(shape)


@dataclass
class Case:
    text: str  # nodes, in ONNX's text form, that make y
    inputs: dict
    expected: Callable  # from the places that are sampled, the values there
    axis: int | None = 0  # of y, along which it is sampled; None for all of y
    atol: float = 2e-3
    constants: list = field(default_factory=list)

    def model(self, is_open):
        graph = onnx.parser.parse_graph(f"large () => (y) {{ {self.text} }}")
        for name, array in self.inputs.items():
            shape = [f"{name}_rows" if is_open else len(array), *array.shape[1:]]
            graph.input.append(helper.make_tensor_value_info(name, TYPES[array.dtype], shape))
        graph.initializer.extend(self.constants)
        imports = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=imports, ir_version=11)


def sampled_places(length, elements, device):
    """Of `length` equal slices of `elements`: the ends, and those by element 2^30 and so on."""
    marks = [0, length, *(2**power * length // elements for power in (30, 31, 32))]
    near = {mark + step for mark in marks for step in (-2, -1, 0, 1)}
    return torch.tensor(sorted(place for place in near if 0 <= place < length), device=device)


def sparse_file_tensor(folder, name, rows, places):
    """A table that is zero but for `rows`, which are at `places`, and so takes no time to write."""
    shape = [int(places[-1]) + 1, *rows.shape[1:]]
    with (folder / name).open("wb") as file:
        for place, row in zip(places.tolist(), rows.cpu(), strict=True):
            file.seek(place * row.nbytes)
            file.write(row.numpy().tobytes())
    tensor = TensorProto(name=name, data_type=TYPES[rows.dtype], dims=shape)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=name)
    return tensor


def nibbles(codes):
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)


def recurrence(x, weights):
    state = torch.zeros_like(x[0], dtype=torch.float32)
    steps = []
    for step in x.float():
        state = torch.tanh((step + state) @ weights.float().T)
        steps.append(state)
    return torch.stack(steps)[:, None]


def make_cases(rows, width, device, folder):
    def normal(*shape, scale=1.0):
        return torch.randn(shape, dtype=torch.float16, device=device).mul_(scale)

    x = normal(rows, width)
    codes = x.view(torch.uint8)[:, :width].contiguous()
    at = sampled_places(rows, x.numel(), device)
    ids = torch.cat([at, -at[1:]])
    scales, bias, updates = normal(rows, width // 32), normal(width), normal(len(at), width)
    narrow, few, wide = normal(rows, 64), normal(4, width, scale=width**-0.5), normal(64, width)
    square, filters = normal(1, 64, 64, scale=0.1), normal(64, 64, 3, 3, scale=0.04)
    heads, images = x.view(-1, 4, 128, 64), x.view(-1, 64, 32, 32)
    lines, steps = x.view(-1, 256), x.view(4, -1, 64)
    half_codes = codes[at, : width // 2]

    def dequantized(levels, steps):
        return levels * steps.float().repeat_interleave(levels.shape[1] // steps.shape[1], dim=1)

    def quantized_gather(bits, levels):
        block = 256 // bits
        text = f"y = com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = {block}>"
        inputs = {"codes": codes, "ids": ids, "scales": scales}
        expected = dequantized(levels - 2.0 ** (bits - 1), scales[ids])
        return Case(f"{text}(codes, ids, scales)", inputs, lambda _: expected, None)

    def thin_product(places):
        weights = dequantized(nibbles(half_codes) - 8.0, scales[at]).half().float()
        return (few.float() @ weights.T)[:, torch.searchsorted(at, places)] * torch.isin(places, at)

    def attend(places):
        return functional.scaled_dot_product_attention(*[heads[places].cpu().float()] * 3)

    one = "one = Constant<value = int64[1] {1}>()"
    zero = "zero = Constant<value = int64[1] {0}>()"
    return {
        "Gather": Case("y = Gather(x, ids)", {"x": x, "ids": ids}, lambda _: x[ids], None, 0),
        "GatherBlockQuantized, 8 bits": quantized_gather(8, codes[ids]),
        "GatherBlockQuantized, 4 bits": quantized_gather(4, nibbles(codes[ids])),
        "Add": Case("y = Add(x, bias)", {"x": x, "bias": bias}, lambda p: x[p] + bias),
        "Softmax": Case("y = Softmax(x)", {"x": x}, lambda p: x[p].float().softmax(1), atol=1e-7),
        "ReduceSum of rows": Case(
            f"{one} y = ReduceSum(x, one)", {"x": x}, lambda p: x[p].float().sum(1, keepdim=True)
        ),
        "ReduceSum of columns": Case(
            f"{zero} y = ReduceSum(x, zero)",
            {"x": x},
            lambda p: x[:, p].double().sum(0, keepdim=True),
            axis=1,
            atol=2e-2,
        ),
        "ReduceSum of all": Case(
            "wide = Cast<to = 7>(codes) y = ReduceSum<keepdims = 0>(wide)",
            {"codes": codes},
            lambda _: sum(part.sum() for part in codes.split(4096)),
            None,
        ),
        "Transpose": Case("y = Transpose(x)", {"x": x}, lambda p: x[:, p].T, atol=0),
        "MatMul, large left": Case(
            "w = Transpose(wide) y = MatMul(x, w)",
            {"x": x, "wide": wide},
            lambda p: x[p].float() @ wide.float().T,
            atol=2e-2,
        ),
        "MatMul, large right": Case(
            "y = Gemm<transB = 1>(few, x)",
            {"few": few, "x": x},
            lambda p: few.float() @ x[p].float().T,
            axis=1,
        ),
        "MatMul, large result": Case(
            "y = MatMul(narrow, wide)",
            {"narrow": narrow, "wide": wide},
            lambda p: narrow[p].float() @ wide.float(),
        ),
        "MatMulNBits of a few rows": Case(
            f"y = com.microsoft.MatMulNBits<K = {width}, N = {rows}, block_size = 32>(few, b, s)",
            {"few": few},
            thin_product,
            axis=1,
            atol=2e-2,
            constants=[
                sparse_file_tensor(folder, "b", half_codes, at),
                sparse_file_tensor(folder, "s", scales[at], at),
            ],
        ),
        "Conv": Case(
            "y = Conv<pads = [1, 1, 1, 1]>(images, filters)",
            {"images": images, "filters": filters},
            lambda p: functional.conv2d(images[p].cpu().float(), filters.cpu().float(), padding=1),
        ),
        "Attention": Case("y = Attention(q, q, q)", {"q": heads}, attend, atol=5e-3),
        "CumSum": Case(
            "one = Constant<value = int64 {1}>() y = CumSum(x, one)",
            {"x": x},
            lambda p: x[p].double().cumsum(1),
        ),
        "TopK": Case(
            "k = Constant<value = int64[1] {3}>() y, places = TopK(lines, k)",
            {"lines": lines},
            lambda p: lines[p].float().topk(3).values,
        ),
        "ScatterND": Case(
            "y = ScatterND(x, at, updates)",
            {"x": x, "at": at[::2, None].contiguous(), "updates": updates[::2].contiguous()},
            lambda p: torch.where(torch.isin(p, at[::2])[:, None], updates, x[p]),
        ),
        "RNN": Case(
            "y = RNN<hidden_size = 64>(steps, square, square)",
            {"steps": steps, "square": square},
            lambda p: recurrence(steps[:, p], square[0]),
            axis=2,
            atol=1e-2,
        ),
    }


class Run:
    def __init__(self, library, case, path, device):
        self.library, self.case, self.path = library, case, path
        self.is_cuda = device == "cuda"
        self.model, self.executor = ctypes.c_void_p(), ctypes.c_void_p()

    def plan(self):
        call(self.library, "gx_model_load", bytes(self.path), None, ctypes.byref(self.model))
        backend = b"cuda" if self.is_cuda else b"cpu"
        options = Options(Options.no_fallback.offset + 1, backend, no_fallback=True)
        arguments = self.model, ctypes.byref(options), ctypes.byref(self.executor)
        call(self.library, "gx_executor_open", *arguments)
        for name, array in self.case.inputs.items():
            shape = (ctypes.c_int64 * array.ndim)(*array.shape)
            tensor = Tensor(TYPES[array.dtype], self.is_cuda, array.ndim, shape, array.data_ptr())
            arguments = self.executor, name.encode(), ctypes.byref(tensor)
            call(self.library, "gx_executor_set_input", *arguments)
        call(self.library, "gx_executor_plan", self.executor, ctypes.byref(ctypes.c_void_p()))

    def compare(self, elements):
        call(self.library, "gx_executor_run", self.executor)
        output = Tensor()
        arguments = self.executor, ctypes.c_size_t(0), self.is_cuda, ctypes.byref(output)
        call(self.library, "gx_executor_output", *arguments)
        actual, axis, places = borrow(output), self.case.axis, None
        if axis is not None:
            places = sampled_places(actual.shape[axis], elements, actual.device)
            actual = torch.stack([actual.select(axis, place) for place in places.tolist()], axis)
        limits = {"rtol": 2e-3, "atol": self.case.atol}
        if not actual.is_floating_point():
            limits = {"rtol": 0, "atol": 0}
        expected = self.case.expected(places)
        torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), **limits)

    def check(self, planning, elements):
        try:
            planning.result()
            self.compare(elements)
        finally:
            self.library.gx_executor_close(self.executor)
            self.library.gx_model_free(self.model)


def main(folder):
    options = parse_options(__doc__)
    rows, width = (512, 256) if options.small else (262144, 8960)
    library = ctypes.CDLL(str(options.library))
    torch.manual_seed(0)
    runs = {}
    for name, case in make_cases(rows, width, options.device, folder).items():
        for is_open in (False, True):
            path = folder / f"{len(runs)}.onnx"
            path.write_bytes(case.model(is_open).SerializeToString())
            runs[f"{name}, {'open' if is_open else 'fixed'} sizes"] = Run(
                library, case, path, options.device
            )
    wait()
    with ThreadPoolExecutor(16) as pool:
        plans = {name: pool.submit(runs[name].plan) for _, name in chosen(runs, options)}
    cases = {name: partial(run.check, plans.get(name), rows * width) for name, run in runs.items()}
    return run_cases(cases, options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        status = main(Path(scratch))
    sys.exit(status)
