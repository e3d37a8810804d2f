"""A GPU's kernels for long prompts, at ragged sizes that choose each of their forms."""

import numpy as np
import pytest
from four_bit import random_product
from harness import make_model
from onnx import helper


def attend(q, k, v, is_causal):
    repeats = q.shape[1] // k.shape[1]
    k, v = (each.repeat(repeats, 1).astype(np.float32) for each in (k, v))
    scores = q.astype(np.float32) @ k.swapaxes(2, 3) / q.shape[3] ** 0.5
    if is_causal:
        scores[..., ~np.tri(*scores.shape[2:], dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(3, keepdims=True))
    return weights / weights.sum(3, keepdims=True) @ v


@pytest.fixture(params=["runs", "compiles", pytest.param("webgpu", marks=pytest.mark.long)])
def check(request, gx):
    """check(model, inputs, exact) on a GPU; or just that the model compiles for one."""
    if request.param == "compiles":
        request.getfixturevalue("nvrtc")
        return lambda model, inputs, _: gx.plan(
            model, inputs, "-b", "cuda", "--no-fallback", "--target", "sm_90"
        )
    if request.param == "webgpu":
        backend = request.getfixturevalue("webgpu_as_on_a_gpu")
    else:
        backend = request.getfixturevalue("require")("cuda")
    return lambda model, inputs, exact: gx.matches(
        model, inputs, backend, expected=[exact.astype(np.float16)], rtol=2e-3, atol=4e-3
    )


@pytest.mark.parametrize(
    ("heads", "shared", "queries", "keys", "depth", "width", "is_causal"),
    [
        (16, 8, 500, 500, 128, 128, True),
        (12, 12, 301, 77, 64, 64, False),
        (40, 40, 333, 410, 80, 48, True),
        (64, 16, 450, 450, 40, 96, True),
        (2, 2, 150, 150, 32, 32, True),
        (24, 2, 1, 5003, 72, 40, False),
    ],
)
def test_attention(check, rng, heads, shared, queries, keys, depth, width, is_causal):
    shapes = {"q": (heads, queries, depth), "k": (shared, keys, depth), "v": (shared, keys, width)}
    inputs = {x: rng.standard_normal((1, *shape)).astype(np.float16) for x, shape in shapes.items()}
    node = helper.make_node("Attention", list(inputs), ["y"], is_causal=is_causal)
    check(make_model([node], inputs, opset=23), inputs, attend(*inputs.values(), is_causal))


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "form"),
    [
        (12, 96, 37, "int4"),
        (130, 4128, 200, "int4"),
        (1100, 352, 2500, "int4"),
        (70, 1024, 90, "nf4"),
        (200, 512, 1000, "q4_k"),
    ],
)
def test_four_bit_weights(check, rng, rows, depth, columns, form):
    inputs = {"x": rng.standard_normal((rows, depth)).astype(np.float16)}
    product, weights, matrix = random_product(rng, form, depth, columns, np.float16, "x")
    model = make_model([product], inputs, initializers=weights)
    check(model, inputs, inputs["x"].astype(np.float64) @ matrix.T)
