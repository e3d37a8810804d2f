"""8-bit models on the cpu backend. With scales that are powers of two nothing rounds but the
quantisation itself, ties included, so ONNX Runtime's unfused floats give every code exactly."""

import copy

import numpy as np
import pytest
from cpu_paths import BYTE_PATHS, PATHS, THREADS, sweep_with_threads
from harness import ort_outputs
from layers import codes, filled, layer_model, normal
from sweep import assert_sweep

from models import reference

U8, S8 = np.uint8, np.int8
on_each_path = pytest.mark.parametrize("path", PATHS + BYTE_PATHS, indirect=True)


class Network:
    """Writes layers as a quantiser does: each value is quantised, and dequantised again."""

    def __init__(self, dtype=U8, weights=S8, is_exact=True):
        self.dtype, self.weights, self.is_exact = dtype, weights, is_exact
        self.lines, self.constants = [], {}

    def constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value)
        return name

    def scale(self, power):
        noise = 1 if self.is_exact else 1 + np.sin(len(self.constants)) / 5
        return self.constant(np.float32(noise * 2.0**power))

    def node(self, operator, *inputs):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {operator}({', '.join(inputs)})")
        return name

    def grid(self, power, zero):
        return self.scale(power), self.constant(self.dtype(zero + np.iinfo(self.dtype).min))

    def pair(self, value, grid):
        return self.node("DequantizeLinear", self.node("QuantizeLinear", value, *grid), *grid)

    def table(self, *shape, axis=0):
        """Signed weights are symmetric, and unsigned ones have a zero point for each channel."""
        channels = np.arange(shape[axis])
        zeros = self.weights(0 * channels if self.weights is S8 else 120 + channels % 17)
        values = codes(*shape, dtype=self.weights, seed=len(self.lines))
        parts = self.constant(values), self.scale(-7 - channels % 2), self.constant(zeros)
        return self.node(f"DequantizeLinear<axis = {axis}>", *parts)

    def conv(self, value, outputs, inputs, *window, form=""):
        bias = self.constant(np.rint(normal(outputs, scale=256)) / 256)
        return self.node(
            f"Conv<{form}>" if form else "Conv", value, self.table(outputs, inputs, *window), bias
        )

    def model(self, feed):
        return layer_model("\n".join(self.lines), feed, **self.constants)

    def assert_exact(self, gx, *shapes):
        feeds = [filled({"x": shape}) for shape in shapes]
        exact = ("--rtol", "0", "--atol", "0", *THREADS)
        assert_sweep(gx, "cpu", self.model(feeds[0]), feeds, options=exact)


def convolutional(network):
    """A stem, a pool, an inverted residual block, groups, a wide window and a classifier."""
    n, same = network, "pads = [1, 1, 1, 1]"
    value = n.pair("x", n.grid(-5, 121))
    grid = n.grid(-4, 0)
    value = n.pair(n.conv(value, 24, 3, 3, 3, form=f"{same}, strides = [2, 1]"), grid)
    short = n.pair(n.node(f"MaxPool<kernel_shape = [3, 3], {same}>", value), grid)
    bounds = n.constant(np.float32(0)), n.constant(np.float32(6))
    value = n.pair(n.node("Clip", n.conv(short, 150, 24, 1, 1), *bounds), n.grid(-4, 33))
    value = n.pair(n.conv(value, 150, 1, 3, 3, form=f"{same}, group = 150"), n.grid(-4, 130))
    value = n.pair(n.conv(value, 24, 150, 1, 1), n.grid(-2, 127))
    value = n.pair(n.node("Relu", n.node("Add", value, short)), n.grid(-2, 7))
    value = n.pair(n.conv(value, 34, 12, 2, 2, form="group = 2"), n.grid(-1, 100))
    value = n.pair(
        n.conv(value, 34, 1, 5, 5, form="pads = [2, 2, 2, 2], group = 34, strides = [1, 2]"),
        n.grid(0, 99),
    )
    value = n.pair(
        n.conv(value, 70, 34, 3, 3, form="pads = [2, 0, 1, 2], dilations = [2, 1]"), n.grid(2, 128)
    )
    n.node("Identity", value)
    value = n.pair(n.node("AveragePool<kernel_shape = [2, 2]>", value), n.grid(1, 131))
    value = n.pair(n.node("Flatten", n.node("GlobalMaxPool", value)), n.grid(1, 131))
    n.node("Gemm<transB = 1>", value, n.table(10, 70))
    return network


def feed_forward(network):
    """Each addition has a pair of its own, and a gate ends what can be done in registers."""
    n = network
    first = n.pair("x", n.grid(-5, 128))
    value = n.pair(n.node("MatMul", first, n.table(37, 530, axis=1)), n.grid(-3, 125))
    bias = n.constant(np.rint(normal(530, scale=16)) / 16)
    value = n.pair(n.node("Add", value, bias), n.grid(-3, 126))
    gate = n.pair(n.node("HardSigmoid<alpha = 0.125>", value), n.grid(-8, 0))
    value = n.pair(n.node("Mul", value, gate), n.grid(-4, 20))
    value = n.pair(n.node("MatMul", value, n.table(530, 37, axis=1)), n.grid(-1, 131))
    value = n.pair(n.node("Add", n.constant(np.float32(1.5)), value), n.grid(-1, 128))
    value = n.pair(n.node("Add", value, first), n.grid(-2, 128))
    value = n.node("Add", n.node("MatMul", value, n.table(37, 37, axis=1)), n.node("Round", "x"))
    n.node("Transpose<perm = [0, 2, 1]>", n.node("Relu", value))
    return network


TYPES = [(U8, S8), (S8, S8), (U8, U8)]


@on_each_path
@pytest.mark.parametrize(("dtype", "weights"), TYPES)
def test_a_convolutional_network_gives_every_code(gx, path, dtype, weights):
    network = convolutional(Network(dtype, weights))
    network.assert_exact(gx, (1, 3, 41, 23), (3, 3, 13, 6), (2, 3, 16, 9))


@on_each_path
@pytest.mark.parametrize(("dtype", "weights"), TYPES)
def test_matmuls_give_every_code(gx, path, dtype, weights):
    network = feed_forward(Network(dtype, weights))
    network.assert_exact(gx, (1, 1, 37), (2, 131, 37), (3, 3, 37))


@pytest.mark.parametrize("layers", [convolutional, feed_forward])
def test_other_scales_pass_the_check(gx, layers):
    feed = filled({"x": (1, 3, 41, 23) if layers is convolutional else (2, 50, 37)})
    model = layers(Network(is_exact=False)).model(feed)
    assert gx.run("check", *gx.stage(model, feed), "-b", "cpu").stdout.endswith("ok\n")


def test_only_codes_are_stored_between_layers(gx):
    feed = filled({"x": (1, 3, 41, 23)})
    plan = gx.run("plan", *gx.stage(convolutional(Network()).model(feed), feed), "-b", "cpu").stdout
    kernels = [line for line in plan.splitlines() if " -> " in line and "Conv" in line]
    ends = [line.split(" -> ")[0].split()[-1] for line in kernels if "Quantize" in line]
    assert ends.count("QuantizeLinear") == 7, plan


@on_each_path
@pytest.mark.parametrize(("dtype", "weights"), [*TYPES, (S8, U8)])
def test_extreme_codes_never_saturate(gx, path, dtype, weights):
    """NumPy is the reference, as ONNX Runtime's own sums may saturate."""
    x = np.resize(dtype([np.iinfo(dtype).max] * 5 + [np.iinfo(dtype).min] * 4), (7, 4101))
    w = np.resize(weights([np.iinfo(weights).min, np.iinfo(weights).max] * 9), (4101, 18))
    zeros = {"xz": dtype(3), "wz": weights(np.arange(18))}
    model = layer_model("y = MatMulInteger(x, w, xz, wz)", {"x": x}, w=w, **zeros)
    (actual,) = gx.exec(model, {"x": x}, "-b", "cpu")
    np.testing.assert_array_equal(actual, (x.astype(int) - 3) @ (w.astype(int) - zeros["wz"]))


@on_each_path
def test_neighbouring_weights_on_either_side_of_saturation(gx, path):
    x, w = np.full((7, 64), 255, U8), np.ones((64, 70), S8)
    for place, pair in enumerate([(64, 64), (64, 65), (-64, -64), (-1, -128), (127, -128)]):
        w[10 * place : 10 * place + 2, 17 * place] = pair
    (actual,) = gx.exec(
        layer_model("y = MatMulInteger(x, w)", {"x": x}, w=w), {"x": x}, "-b", "cpu"
    )
    np.testing.assert_array_equal(actual, x.astype(int) @ w)


@on_each_path
@pytest.mark.parametrize("groups", [1, 20])
def test_a_dynamic_zero_point_pads_pictures(gx, path, groups):
    text = f"""
        q, scale, zero = DynamicQuantizeLinear(x)
        y = ConvInteger<pads = [1, 2, 0, 1], group = {groups}>(q, w, zero, wz)
        again = ConvInteger<pads = [1, 1, 1, 1]>(given, few, zero, wz)
    """
    feeds = [filled({"x": (1, 20, 9, n), "given": codes(2, 1, n, 5)}, seed=n) for n in (7, 12)]
    weights = {"w": codes(20, 20 // groups, 3, 3), "few": codes(5, 1, 3, 3), "wz": U8(77)}
    assert_sweep(gx, "cpu", layer_model(text, feeds[0], **weights), feeds, options=THREADS)


def test_a_sum_too_long_for_an_int32_stays_in_floats(gx):
    network, x = Network(), np.full((2, 70000), 255, np.float32)
    weights = network.constant(np.full((70000, 3), 255, U8)), network.scale(0)
    left = network.pair("x", network.grid(0, 0))
    network.node("MatMul", left, network.node("DequantizeLinear", *weights))
    (actual,) = gx.exec(network.model({"x": x}), {"x": x}, "-b", "cpu")
    np.testing.assert_allclose(actual, 70000 * 255**2, rtol=1e-3)


@on_each_path
@pytest.mark.parametrize(("dtype", "weights"), TYPES)
def test_depthwise_windows_slide_along_lines(gx, path, dtype, weights):
    network = Network(dtype, weights)
    value = network.pair("x", network.grid(-5, 77))
    value = network.pair(network.conv(value, 40, 3, 1, 1), network.grid(-5, 141))
    for side, step in [(3, 1), (3, 2), (5, 1), (5, 2)]:
        form = f"pads = [{side // 2}, 1, 1, {side // 2}], strides = [2, {step}], group = 40"
        network.pair(network.conv(value, 40, 1, side, side, form=form), network.grid(-4, 129))
    network.assert_exact(gx, (2, 3, 9, 17), (1, 3, 3, 300))


def rounded_matmul(bits, block, depth, has_zeros):
    blocks = -(-depth // block)
    form = f"K = {depth}, N = 70, bits = {bits}, block_size = {block}, accuracy_level = 4"
    tables = {"b": codes(70, blocks, block * bits // 8), "s": normal(70, blocks, scale=2.0**-bits)}
    tables |= {"z": codes(70, -(-blocks * bits // 8))} if has_zeros else {}
    text = f"sums = com.microsoft.MatMulNBits<{form}>(x, {', '.join(tables)}) y = Relu(sums)"
    return layer_model(text, {"x": (1, depth)}, **tables)


def in_floats(model):
    exact = copy.deepcopy(model)
    next(each for each in exact.graph.node[0].attribute if each.name == "accuracy_level").i = 0
    return exact


@on_each_path
@pytest.mark.parametrize(
    ("bits", "block", "depth", "has_zeros"),
    [(4, 32, 1096, False), (4, 16, 80, True), (8, 128, 640, True)],
)
def test_level_4_loses_nothing_of_rows_that_8_bits_hold(gx, path, bits, block, depth, has_zeros):
    def rows(count):
        levels = np.maximum(codes(count, depth, dtype=S8), -127).astype(np.float32)
        levels[:, ::16] = 127
        return {"x": np.float32(levels * 2.0 ** (np.arange(depth) // 32 % 3 - 9))}

    model = rounded_matmul(bits, block, depth, has_zeros)
    feeds = [rows(count) for count in (1, 3, 4, 23)]
    sweep_with_threads(gx, model, feeds, lambda **feed: ort_outputs(in_floats(model), feed), 5e-5)


@pytest.mark.parametrize("count", [1, 30])
def test_level_4_rounds_as_onnx_runtime_does_and_passes_the_check(gx, usable_paths, count):
    model, feed = rounded_matmul(4, 32, 256, False), {"x": normal(count, 256)}
    feed["x"][0] *= 100
    (actual,) = gx.exec(model, feed, "-b", "cpu")
    (expected,) = ort_outputs(model if len(usable_paths) > 1 else in_floats(model), feed)
    assert reference.relative_error(actual, expected) < 1e-3
    assert gx.run("check", *gx.stage(model, feed), "-b", "cpu").stdout.endswith("ok\n")
    feed["x"][0, 77] = np.nan
    assert np.isnan(gx.exec(model, feed, "-b", "cpu")[0][0]).all()


def test_long_windows_volumes_and_constant_pads(gx):
    network = Network()
    value = network.pair("x", network.grid(-5, 100))
    value = network.pair(network.conv(value, 20, 2, 1, 1, 1), network.grid(-5, 140))
    wide = network.conv(value, 5, 20, 6, 5, 5, form="pads = [1, 1, 1, 1, 1, 1]")
    network.pair(wide, network.grid(-1, 128))
    each = network.conv(value, 20, 1, 3, 1, 3, form="group = 20, pads = [1, 0, 1, 1, 0, 1]")
    network.pair(each, network.grid(-4, 128))
    padded = network.node("Pad", value, network.constant([0, 0, 1, 0, 2, 0, 0, 0, 1, 0]))
    network.pair(network.conv(padded, 3, 20, 2, 2, 2), network.grid(-3, 128))
    turned = network.node(
        "ConvTranspose<strides = [1, 2, 2]>", value, network.table(20, 4, 1, 2, 2, axis=1)
    )
    network.pair(turned, network.grid(-4, 128))
    network.assert_exact(gx, (1, 2, 5, 4, 9), (2, 2, 4, 3, 3))
