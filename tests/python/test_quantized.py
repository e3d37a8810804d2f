"""Linear quantisation, and the operators on 8-bit codes."""

import numpy as np
import pytest
from harness import ort_outputs
from layers import check, codes, filled, images, layer_model, message, normal

TYPES = [np.uint8, np.int8]


def scales(*shape):
    return np.abs(normal(*shape, scale=0.01)) + np.float32(0.005)


def assert_within_a_step(gx, backend, text, feed, **constants):
    """ONNX Runtime's kernels fold the scales together, so a code next to a tie may differ."""
    model, feed = layer_model(text, feed, **constants), filled(feed)
    actual = gx.exec(model, feed, "-b", backend, "--no-fallback")
    for result, wanted in zip(actual, ort_outputs(model, feed), strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        distance = np.abs(result.astype(int) - wanted)
        assert distance.max() <= 1
        assert distance.mean() <= 0.02


@pytest.mark.parametrize("dtype", [*TYPES, np.int16])
def test_halves_round_to_even_and_extremes_saturate(gx, backend, dtype):
    feed = {"x": np.float32([0.25, 0.75, -0.25, -0.75, 1.25, 1e6, -1e6])}
    text = (
        "y = QuantizeLinear(x, s, z) q = QuantizeLinear(x, s, z) back = DequantizeLinear(q, s, z)"
    )
    check(gx, backend, text, [feed], s=np.float32(0.5), z=dtype(3))


def test_blocks_with_a_short_last_one(gx, backend):
    form = "<axis = 1, block_size = 4>"
    text = f"q = QuantizeLinear{form}(x, s, z) y = DequantizeLinear{form}(q, s, z)"
    check(gx, backend, text, images((2, 10, 3)), s=scales(2, 3, 3), z=codes(2, 3, 3))


def test_dynamic_ranges_include_zero(gx, backend):
    feeds = [{"x": x} for x in (normal(3, 7), np.abs(normal(5, 2)), np.zeros((2, 2), np.float32))]
    check(gx, backend, "y, scale, zero = DynamicQuantizeLinear(x)", feeds)


@pytest.mark.parametrize("dtype", TYPES)
def test_matmuls_with_a_scale_for_each_column(gx, backend, dtype):
    """NumPy is the reference: without VNNI, ONNX Runtime's sums of uint8 by int8 saturate."""
    text = """
        sums = MatMulInteger(a, b, az, bz)
        floats = com.microsoft.MatMulIntegerToFloat(a, b, as, bs, az, bz, bias)
        dynamic = com.microsoft.DynamicQuantizeMatMul(x, b, bs, bz, bias)
        again = QLinearMatMul(a, as, az, b, bs, bz, ys, az)
    """
    feeds = [{"a": codes(*shape), "x": shape} for shape in [(2, 3, 40), (1, 5, 40)]]
    right = {"b": codes(40, 6, dtype=dtype), "bs": scales(6), "bz": codes(6, dtype=dtype)}
    others = {"as": scales(), "az": np.uint8(131), "ys": np.float32(0.2), "bias": normal(6)}
    weights = right["b"].astype(np.int32) - right["bz"]
    bias = others["bias"]

    def expected(a, x):
        sums = (a.astype(np.int32) - 131) @ weights
        floats = sums * np.float64(others["as"]) * right["bs"]
        step = (max(x.max(), 0) - min(x.min(), 0)) / np.float32(255)
        zero = np.rint(-min(x.min(), 0) / step)
        levels = np.clip(np.rint(x / step) + zero, 0, 255) - zero
        dynamic = (levels.astype(np.int32) @ weights) * np.float64(step) * right["bs"]
        again = np.clip(np.rint(floats / others["ys"]) + 131, 0, 255)
        return [sums, np.float32(floats + bias), np.float32(dynamic + bias), np.uint8(again)]

    check(gx, backend, text, feeds, expected=expected, **right, **others)


def test_a_zero_point_for_each_row(gx, backend):
    def expected(a, az):
        return [(a.astype(np.int32) - az[:, None]) @ codes(7, 3).astype(np.int32)]

    feed = {"a": codes(3, 7), "az": codes(3)}
    check(gx, backend, "y = MatMulInteger(a, b, az)", [feed], expected=expected, b=codes(7, 3))


def test_quantised_gemm(gx, backend):
    text = """
        floats = com.microsoft.QGemm<transB = 1, alpha = 0.5>(a, as, az, b, bs, bz, c)
        again = com.microsoft.QGemm<transB = 1>(a, as, az, b, bs, bz, c, ys, az)
    """
    right = {"b": codes(6, 20), "bs": scales(6), "bz": codes(6), "c": np.int32(normal(6) * 999)}
    others = {"as": scales(), "az": np.uint8(131), "ys": np.float32(0.2)}
    check(gx, backend, text, [{"a": codes(4, 20)}], **right, **others)


@pytest.mark.parametrize("groups", [1, 4])
def test_convolutions_pad_with_the_zero_point(gx, backend, groups):
    window = f"<pads = [1, 2, 0, 1], strides = [1, 2], group = {groups}>"
    text = f"""
        sums = ConvInteger{window}(x, w, xz, xz)
        again = QLinearConv{window}(x, xs, xz, w, ws, wz, ys, xz, b)
    """
    weights = {"w": codes(4, 4 // groups, 2, 3), "ws": scales(4), "wz": np.full(4, 120, np.uint8)}
    others = {
        "xs": scales(),
        "xz": np.uint8(99),
        "ys": np.float32(0.1),
        "b": np.int32([5, -900, 0, 7]),
    }
    check(gx, backend, text, [{"x": codes(2, 4, 5, 6)}], **weights, **others)


@pytest.mark.parametrize("dtype", TYPES)
def test_the_qlinear_operators(gx, backend, dtype):
    first, second, out = "a, s, z", "b, t, z", "t, z"
    text = f"""
        sum = com.microsoft.QLinearAdd({first}, {second}, {out})
        product = com.microsoft.QLinearMul({first}, {second}, {out})
        chosen = com.microsoft.QLinearWhere(keep, {first}, {second}, {out})
        gate = com.microsoft.QLinearSigmoid({first}, fine, lowest)
        leaky = com.microsoft.QLinearLeakyRelu<alpha = 0.3>({first}, {out})
        soft = com.microsoft.QLinearSoftmax<axis = 1, opset = 13>({first}, fine, lowest)
        joined = com.microsoft.QLinearConcat<axis = 2>({out}, {first}, {second})
        means = com.microsoft.QLinearAveragePool<kernel_shape = [2, 3], pads = [1, 0, 0, 1]>
            ({first}, {out})
        last = com.microsoft.QLinearAveragePool<kernel_shape = [2, 2], channels_last = 1>
            ({first}, {out})
        mean = com.microsoft.QLinearGlobalAveragePool({first}, {out})
        last_mean = com.microsoft.QLinearGlobalAveragePool<channels_last = 1>({first}, {out})
    """
    feed = {"a": codes(2, 3, 4, 5, dtype=dtype), "b": codes(2, 3, 1, 5, dtype=dtype)}
    steps = {"s": np.float32(0.0213), "t": np.float32(0.0471), "fine": np.float32(1 / 256)}
    zeros = {"z": dtype(np.iinfo(dtype).max - 120), "lowest": dtype(np.iinfo(dtype).min)}
    assert_within_a_step(gx, backend, text, feed | {"keep": normal(4, 5) > 0}, **steps, **zeros)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("y = DequantizeLinear(x, s)", "[4]"),
        ("y = DequantizeLinear<block_size = -1>(x, s)", "block_size is -1"),
        ("y = MatMulInteger(x, x, z)", "one for each row"),
        ("y = MatMulInteger(s, s)", "8 bits"),
        ("y = com.microsoft.QLinearAdd(x, one)", "cannot be left out"),
    ],
)
def test_malformed_nodes_are_refused(gx, text, complaint):
    constants = {"s": scales(3), "z": codes(3), "one": scales()}
    assert complaint in message(gx, "cpu_ref", text, {"x": codes(4, 4)}, 2, **constants)


def test_neighbouring_products_of_extreme_codes_do_not_saturate(gx, backend):
    x = np.full((3, 64), 255, np.uint8)
    w = np.tile(np.int8([127, -128]), (64, 9))
    text = "y = MatMulInteger(x, w)"
    check(gx, backend, text, [{"x": x}], expected=lambda x: [x.astype(np.int32) @ w], w=w)
