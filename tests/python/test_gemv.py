"""A GPU's matmul of a few rows by constant weights, at sizes that leave its tiles ragged."""

import numpy as np
import pytest
from four_bit import random_product
from harness import make_model
from onnx import helper

SIZES = [(1, 1024, 80), (3, 96, 37), (8, 1568, 50), (2, 4128, 17), (1, 64, 4500)]


def normalised(rng, rows, depth):
    """The input, the node that norms it, its scale, and the exact result."""
    x = rng.standard_normal((rows, depth)).astype(np.float16)
    scale = rng.uniform(0.5, 1.5, depth).astype(np.float16)
    wide = x.astype(np.float64)
    normed = wide / np.sqrt((wide**2).mean(axis=1, keepdims=True) + 1e-5) * scale
    return x, helper.make_node("RMSNormalization", ["x", "scale"], ["normed"]), scale, normed


def check(gx, backend, x, nodes, weights, exact):
    model = make_model(nodes, {"x": x}, initializers=weights, opset=23)
    assert gx.plan(model, {"x": x}, "-b", backend)["launches"] == 1
    gx.matches(model, {"x": x}, backend, expected=[exact.astype(np.float16)], rtol=2e-3, atol=3e-3)


@pytest.mark.parametrize(("rows", "depth", "columns"), [*SIZES, (5, 100, 33)])
def test_half_precision_weights_after_a_norm(gx, gpu, rng, rows, depth, columns):
    x, norm, scale, normed = normalised(rng, rows, depth)
    matrix = (rng.standard_normal((depth, columns)) / depth**0.5).astype(np.float16)
    bias = rng.standard_normal(columns).astype(np.float16)
    nodes = [norm, helper.make_node("Gemm", ["normed", "matrix", "bias"], ["y"])]
    weights = {"scale": scale, "matrix": matrix, "bias": bias}
    check(gx, gpu, x, nodes, weights, normed @ matrix + bias)


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
@pytest.mark.parametrize("has_zeros", [False, True])
def test_four_bit_weights_after_a_norm(gx, gpu, rng, rows, depth, columns, has_zeros):
    x, norm, scale, normed = normalised(rng, rows, depth)
    blocks = depth // 32
    codes = rng.integers(0, 16, (columns, blocks, 32), np.uint8)
    steps = (rng.uniform(0.1, 0.2, (columns, blocks)) / depth**0.5).astype(np.float16)
    zeros = np.full((columns, blocks + blocks % 2), 8, np.uint8)
    weights = {"codes": codes[..., ::2] | codes[..., 1::2] << 4, "steps": steps}
    if has_zeros:
        zeros = rng.integers(0, 16, zeros.shape, np.uint8)
        weights["zeros"] = zeros[:, ::2] | zeros[:, 1::2] << 4
    sizes = {"K": depth, "N": columns, "bits": 4, "block_size": 32}
    product = helper.make_node(
        "MatMulNBits", ["normed", *weights], ["y"], domain="com.microsoft", **sizes
    )
    matrix = (codes.astype(np.float64) - zeros[:, :blocks, None]) * steps[..., None]
    exact = normed @ matrix.reshape(columns, depth).T
    check(gx, gpu, x, [norm, product], {**weights, "scale": scale}, exact)


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
@pytest.mark.parametrize("form", ["nf4", "fp4", "q4_k"])
def test_other_four_bit_formats_after_a_norm(gx, gpu, rng, rows, depth, columns, form):
    x, norm, scale, normed = normalised(rng, rows, depth)
    product, weights, matrix = random_product(rng, form, depth, columns, np.float16, "normed")
    check(gx, gpu, x, [norm, product], {**weights, "scale": scale}, normed @ matrix.T)


def deep_product(rng, rows):
    """A norm and a product too deep for 8 rows, with an open number of them."""
    x, norm, scale, normed = normalised(rng, rows, 8192)
    product, weights, matrix = random_product(rng, "int4", 8192, 24, np.float16, "normed")
    constants = {**weights, "scale": scale}
    model = make_model([norm, product], {"x": x}, ["y"], constants, 23, {"x": ["rows", 8192]})
    return model, {"x": x}, (normed @ matrix.T).astype(np.float16)


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize(("rows", "launches"), [(2, 1), (7, 2)])
def test_open_rows_take_the_norm_along_while_they_fit(gx, rng, rows, launches):
    model, inputs, _ = deep_product(rng, rows)
    assert gx.plan(model, inputs, "-b", "cuda", "--target", "sm_90")["launches"] == launches


@pytest.mark.parametrize("rows", [2, 6, 7])
def test_open_rows_by_deep_weights(gx, gpu, rng, rows):
    model, inputs, exact = deep_product(rng, rows)
    gx.matches(model, inputs, gpu, expected=[exact], rtol=2e-3, atol=3e-3)
