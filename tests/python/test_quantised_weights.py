"""CUDA's matmuls by quantised weights: each format, in each form, on small ragged sizes."""

import ml_dtypes
import numpy as np
import pytest
from four_bit import random_product
from harness import make_model
from onnx import TensorProto, helper
from test_hopper import assert_near, open_axes, run  # noqa: F401

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
LIMITS = {F16: 3e-3, BF16: 2e-2, F32: 5e-6}


def packed(codes, bits):
    count = 8 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    return np.bitwise_or.reduce([codes[..., i::count] << i * bits for i in range(count)])


def n_bits(bits, block, zeros=None):
    def make(rng, depth, columns, dtype):
        shape = columns, -(-depth // block)
        codes = rng.integers(0, 2**bits, (*shape, block), np.uint8)
        scales = (rng.uniform(2, 4, shape) / 2**bits / depth**0.5).astype(dtype)
        tables = {"codes": packed(codes, bits), "scales": scales}
        points = np.full(shape, 2 ** (bits - 1))
        if zeros == "codes":
            points = rng.integers(0, 2**bits, shape, np.uint8)
            tables["zeros"] = packed(points, bits)
        elif zeros == "floats":
            points = tables["zeros"] = rng.uniform(0, 2**bits, shape).astype(dtype)
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
        node = helper.make_node(
            "MatMulNBits", ["a", *tables], ["b"], domain="com.microsoft", **sizes
        )
        matrix = (codes - points.astype(float)[..., None]) * scales.astype(float)[..., None]
        return [node], tables, matrix.reshape(columns, -1)[:, :depth]

    return make


def dequantised(kind, block):
    """A DequantizeLinear before a MatMul, whose codes lie across the depth."""

    def make(rng, depth, columns, dtype):
        limits = ml_dtypes.iinfo(kind)
        codes = rng.integers(limits.min, limits.max + 1, (depth, columns))
        shape = (depth // block, columns) if block else (columns,)
        scales = (rng.uniform(1, 2, shape) / limits.max / depth**0.5).astype(dtype)
        along = {"axis": 0, "block_size": block} if block else {"axis": 1}
        nodes = [
            helper.make_node("DequantizeLinear", ["codes", "scales"], ["w"], **along),
            helper.make_node("MatMul", ["a", "w"], ["b"]),
        ]
        matrix = codes * (scales.repeat(block, 0) if block else scales).astype(float)
        return nodes, {"codes": codes.astype(kind), "scales": scales}, matrix.T

    return make


def four_bits(form):
    def make(rng, depth, columns, dtype):
        node, tables, matrix = random_product(rng, form, depth, columns, dtype, "a", "b")
        return [node], tables, matrix.astype(float)

    return make


def plain(rng, depth, columns, dtype):
    matrix = (rng.standard_normal((depth, columns)) / depth**0.5).astype(dtype)
    return [helper.make_node("MatMul", ["a", "w"], ["b"])], {"w": matrix}, matrix.T.astype(float)


FORMATS = {
    "2 bits": n_bits(2, 16, "codes"),
    "4 bits": n_bits(4, 32),
    "4 bits in 16s": n_bits(4, 16),
    "4 bits, zeros": n_bits(4, 128, "codes"),
    "4 bits, float zeros": n_bits(4, 32, "floats"),
    "8 bits": n_bits(8, 64, "codes"),
    "int8 columns": dequantised(np.int8, 0),
    "int4 blocks": dequantised(ml_dtypes.int4, 32),
    "uint4 blocks": dequantised(ml_dtypes.uint4, 64),
    "nf4": four_bits("nf4"),
    "q4_k": four_bits("q4_k"),
    "plain": plain,
}


def product(rng, form, dtype, rows, depth, columns):
    """A model in float32 that multiplies in `dtype` and adds a residual, and its exact result."""
    nodes, tables, matrix = FORMATS[form](rng, depth, columns, dtype)
    inputs = {
        "x": rng.standard_normal((rows, depth)).astype(dtype).astype(F32),
        "r": rng.standard_normal((rows, columns)).astype(F32),
    }
    nodes = [
        helper.make_node("Cast", ["x"], ["a"], to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))),
        *nodes,
        helper.make_node("Cast", ["b"], ["c"], to=TensorProto.FLOAT),
        helper.make_node("Add", ["c", "r"], ["y"]),
    ]
    model = make_model(nodes, inputs, initializers=tables)
    return model, inputs, inputs["x"] @ matrix.T + inputs["r"]


@pytest.mark.parametrize(
    ("wish", "form", "dtype", "rows", "depth", "columns"),
    [
        ("wgmma=1 warps_deep=2 split_k=1", "4 bits", F16, 13, 4128, 200),
        ("wgmma=1 warps_deep=4 split_k=3", "2 bits", BF16, 30, 1088, 131),
        ("wgmma=1 rows=256 columns=128", "4 bits, zeros", BF16, 1300, 1152, 300),
        ("wgmma=1 warps_across=4 columns=128", "8 bits", F16, 70, 1216, 200),
        ("wgmma=1 columns=192 split_k=2", "nf4", F16, 20, 1024, 400),
        ("wgmma=1", "4 bits, float zeros", F16, 21, 1056, 70),
        ("wgmma=1", "int8 columns", BF16, 20, 1024, 72),
        ("tma=0 split_k=1", "4 bits in 16s", F16, 1, 49184, 70),
        ("wgmma=0 split_k=2", "4 bits, zeros", F32, 40, 1568, 200),
        ("wgmma=0", "q4_k", F32, 20, 768, 90),
    ],
)
def test_mixed_gemm(run, rng, wish, form, dtype, rows, depth, columns):  # noqa: F811
    model, inputs, exact = product(rng, form, dtype, rows, depth, columns)
    model = open_axes(model, x=[0], r=[0])
    assert_near(run(f"mixed_gemm {wish}", model, inputs), exact, LIMITS[dtype])


@pytest.mark.parametrize(
    ("wish", "form", "dtype", "rows", "depth", "columns"),
    [
        ("ring=1", "4 bits", F16, 3, 4128, 5000),
        ("ring=1", "4 bits, zeros", BF16, 2, 1152, 9000),
        ("ring=1", "8 bits", F16, 1, 2880, 9001),
        ("ring=1 warps_deep=4", "2 bits", F32, 1, 512, 20000),
        ("ring=1", "plain", F32, 2, 1000, 9000),
        ("ring=0", "int4 blocks", F16, 8, 1024, 50),
        ("ring=0", "uint4 blocks", BF16, 2, 1024, 50),
        ("ring=0", "nf4", BF16, 1, 1088, 70),
        ("ring=0", "plain", F32, 5, 1001, 37),
    ],
)
def test_gemv(run, rng, wish, form, dtype, rows, depth, columns):  # noqa: F811
    model, inputs, exact = product(rng, form, dtype, rows, depth, columns)
    assert_near(run(f"gemv {wish}", model, inputs), exact, LIMITS[dtype])


def test_many_rows_of_float32_take_decoded_weights(run, rng):  # noqa: F811
    model, inputs, exact = product(rng, "4 bits, zeros", F32, 300, 512, 200)
    assert_near(run("gemm", model, inputs), exact, LIMITS[F32])


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_120"])
def test_other_gpus_decode_in_registers_too(gx, rng, target):
    model, inputs, _ = product(rng, "4 bits", F16, 40, 1024, 200)
    plan = gx.plan(model, inputs, "-b", "cuda", "--no-fallback", "--target", target)
    assert plan["steps"][-1]["config"].startswith("mixed_gemm")


@pytest.mark.usefixtures("nvrtc")
def test_an_embedding_that_is_tied_to_a_matmul_is_stored_once(gx, rng):
    nodes, tables, _ = n_bits(4, 32)(rng, 256, 2000, F16)
    tables["codes"] = tables["codes"].reshape(2000, -1)
    lookup = helper.make_node(
        "GatherBlockQuantized",
        ["codes", "ids", "scales"],
        ["a"],
        domain="com.microsoft",
        block_size=32,
    )
    inputs = {"ids": np.arange(20)}
    model = make_model([lookup, *nodes], inputs, ["b"], tables)
    plan = gx.plan(model, inputs, "-b", "cuda", "--no-fallback", "--target", "sm_90")
    assert plan["weight_bytes"] < 1.05 * sum(table.nbytes for table in tables.values())
