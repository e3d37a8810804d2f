"""Small networks as a quantiser writes them. With scales that are powers of two nothing rounds but
the quantisation itself, ties included, so ONNX Runtime's unfused floats give every code exactly."""

import numpy as np
from cpu_paths import THREADS
from layers import codes, filled, layer_model, normal
from sweep import assert_sweep

U8, S8 = np.uint8, np.int8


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

    def assert_exact(self, gx, *shapes, backend="cpu"):
        feeds = [filled({"x": shape}) for shape in shapes]
        exact = ("--rtol", "0", "--atol", "0", *THREADS)
        assert_sweep(gx, backend, self.model(feeds[0]), feeds, options=exact)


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
