"""WebGPU's quick products: large ones in float16, and a GEMV's codes a word at a time."""

import numpy as np
import pytest
from harness import make_model
from onnx import TensorProto
from onnx.helper import make_node, tensor_dtype_to_np_dtype

# Ragged on every side, with enough tiles to keep a large GPU busy.
ROWS, DEPTH, COLUMNS = 1030, 136, 1004


@pytest.fixture
def in_float16(gx, webgpu_as_on_a_gpu):
    """in_float16(model, inputs) gives the output of a model whose product has such tiles."""

    def run(model, inputs):
        steps = gx.plan(model, inputs, "-b", webgpu_as_on_a_gpu)["steps"]
        assert any("float16" in step["config"] for step in steps), steps
        return gx.exec(model, inputs, "-b", webgpu_as_on_a_gpu, "--no-fallback")[0]

    return run


def matmul(x, w):
    return make_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, initializers={"w": w})


def relative_error(actual, exact):
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


def test_sums_are_close_and_neither_overflow_nor_underflow(in_float16, rng):
    x = rng.standard_normal((ROWS, DEPTH)).astype(np.float16)
    w = rng.standard_normal((DEPTH, COLUMNS)).astype(np.float16) / 8
    # Results that are subnormal, terms that are far beyond float16 but cancel, and an infinity.
    x[100:200] *= 2**-16
    w[:2] = [[300], [-300]]
    x[:, :2] = 0
    x[300, :2] = 60000
    x[300, 2:] = 0
    x[500, 7] = np.inf
    y = in_float16(matmul(x, w), {"x": x}).astype(np.float64)
    with np.errstate(invalid="ignore"):
        exact = x.astype(np.float64) @ w.astype(np.float64)
    np.testing.assert_array_equal(y[[300, 500]], exact[[300, 500]])
    for rows in (slice(0, 100), slice(200, 500), slice(501, None)):
        assert relative_error(y[rows], exact[rows]) < 1e-3
    tiny = exact[100:200]
    assert relative_error(y[100:200], tiny) < 3 * relative_error(tiny.astype(np.float16), tiny)


def test_a_padded_convolution_of_whole_numbers_is_exact(in_float16, rng):
    x = rng.integers(-3, 4, (3, 16, 105, 107)).astype(np.float16)
    w = rng.integers(-2, 3, (24, 16, 3, 3)).astype(np.float16)
    nodes = [make_node("Conv", ["x", "w"], ["c"], pads=[1] * 4), make_node("Relu", ["c"], ["y"])]
    y = in_float16(make_model(nodes, {"x": x}, initializers={"w": w}), {"x": x})
    padded = np.pad(x.astype(np.float32), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    exact = np.einsum("ncyxij,ocij->noyx", windows, w.astype(np.float32), optimize=True)
    np.testing.assert_array_equal(y, np.maximum(exact, 0))


@pytest.mark.parametrize(("rows", "limits"), [(ROWS, "default"), (64, "adapter")])
def test_plain_devices_and_small_products_stay_in_float32(gx, require, monkeypatch, rows, limits):
    monkeypatch.setenv("GX_WEBGPU_LIMITS", limits)
    x, w = np.ones((rows, DEPTH), np.float16), np.ones((DEPTH, COLUMNS), np.float16)
    (step,) = gx.plan(matmul(x, w), {"x": x}, "-b", require("webgpu"))["steps"]
    assert step["config"].endswith(" tiles")


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [("INT4", -8, 8), ("UINT4", 0, 16), ("INT8", -128, 128), ("UINT8", 0, 256)],
)
def test_a_gemv_decodes_every_code_exactly(gx, webgpu_as_on_a_gpu, rng, kind, low, high):
    dtype = tensor_dtype_to_np_dtype(TensorProto.DataType.Value(kind))
    codes, zeros = rng.integers(low, high, (47, 96)), rng.integers(low, high, (47, 3))
    codes[0, :2] = low, high - 1
    scales = np.float32(2.0 ** rng.integers(-2, 3, zeros.shape))
    nodes = [
        make_node("DequantizeLinear", ["codes", "scales", "zeros"], ["w"], axis=1, block_size=32),
        make_node("Gemm", ["x", "w"], ["y"], transB=1),
    ]
    inputs = {"x": rng.integers(-3, 4, (2, 96)).astype(np.float32)}
    constants = {"codes": codes.astype(dtype), "scales": scales, "zeros": zeros.astype(dtype)}
    model = make_model(nodes, inputs, initializers=constants)
    (step,) = gx.plan(model, inputs, "-b", webgpu_as_on_a_gpu)["steps"]
    assert "codes" in step["config"]
    exact = inputs["x"] @ ((codes - zeros.repeat(32, 1)) * scales.repeat(32, 1)).T
    gx.matches(model, inputs, webgpu_as_on_a_gpu, expected=[np.float32(exact)], rtol=0, atol=0)
