"""Matmuls, Einsum and convolutions."""

import numpy as np
import pytest
from layers import check, images, message, normal


@pytest.mark.parametrize(
    "pairs",
    [
        [((2, 3, 4, 5), (3, 5, 6)), ((2, 1, 4, 5), (3, 5, 1)), ((3, 2, 7, 2), (1, 2, 9))],
        [((5,), (2, 5, 3)), ((1,), (1, 1, 4))],
        [((2, 3, 5), (5,))],
        [((7,), (7,)), ((3,), (3,))],
        [((3, 4), (4, 2)), ((3, 0), (0, 2)), ((0, 4), (4, 2))],
    ],
)
def test_matmul_broadcasts_as_numpy_does(gx, backend, pairs):
    feeds = [{"a": left, "b": right} for left, right in pairs]
    check(gx, backend, "y = MatMul(a, b)", feeds, expected=lambda a, b: [a @ b])


def test_weights_may_be_on_the_left(gx, backend):
    check(gx, backend, "y = MatMul(w, x)", images((2, 6, 9), (1, 6, 4)), w=(5, 6))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_matmul_keeps_every_bit(gx, backend, rng, dtype):
    limit = int(np.sqrt(np.iinfo(dtype).max)) // 3
    feed = {name: rng.integers(-limit, limit, (4, 4), dtype) for name in "ab"}
    check(gx, backend, "y = MatMul(a, b)", [feed], expected=lambda a, b: [a @ b])


def test_gemm_and_its_fused_forms(gx, backend):
    text = """
        gemm = Gemm<transA = 1, transB = 1, alpha = 0.5, beta = -2.0>(x, w, c)
        leaky = com.microsoft.FusedGemm<transA = 1, transB = 1, activation = "LeakyRelu",
            activation_alpha = 0.3>(x, w, c)
        fused = com.microsoft.FusedMatMul<transA = 1, transB = 1, alpha = 3.0>(x, w)
    """
    check(gx, backend, text, images((6, 3), (6, 1)), w=(5, 6), c=(5,))


def test_fused_matmul_moves_the_first_axis(gx, backend):
    text = "y = com.microsoft.FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(a, b)"
    check(gx, backend, text, [{"a": (4, 2, 3, 5), "b": (6, 2, 3, 5)}])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("bA", [(2, 3)]),
        ("i...i->...", [(3, 2, 3)]),
        ("i,j->ji", [(3,), (4,)]),
        ("ijx,jk,kl->li", [(2, 3, 2), (3, 4), (4, 5)]),
        ("ij,ij->", [(3, 1), (3, 4)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(gx, backend, equation, shapes):
    feed = dict(zip("abc", shapes, strict=False))
    text = f'y = Einsum<equation = "{equation}">({", ".join(feed)})'
    check(gx, backend, text, [feed], expected=lambda **feed: [np.einsum(equation, *feed.values())])


def test_large_determinants_are_left_to_the_host(gx, backend):
    check(gx, backend, "y = Det(x)", images((2, 3, 3), (3, 4, 4), (2, 1, 1)))
    check(gx, backend, "y = Det(x)", images((2, 6, 6), (3, 9, 9)))
    check(gx, backend, "y = Det(x)", images((2, 25, 25)), fallback=True, rtol=1e-3)


@pytest.mark.parametrize(
    ("attributes", "weights"),
    [
        ("pads = [0, 2, 1, 0], strides = [2, 1], dilations = [1, 2]", (5, 4, 3, 2)),
        ('auto_pad = "SAME_UPPER", strides = [2, 3]', (3, 4, 4, 2)),
        ('auto_pad = "SAME_LOWER", strides = [2, 2]', (3, 4, 3, 2)),
        ('auto_pad = "VALID"', (3, 4, 1, 1)),
        ("group = 4, pads = [1, 1, 1, 1]", (8, 1, 3, 3)),
        ("group = 2, pads = [3, 0, 0, 3]", (32, 2, 2, 2)),
    ],
)
def test_conv_over_changing_sizes(gx, backend, attributes, weights):
    feeds = images((2, 4, 7, 8), (3, 4, 10, 5), (1, 4, 4, 3))
    check(gx, backend, f"y = Conv<{attributes}>(x, w, b)", feeds, w=weights, b=weights[:1])


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", "0.0"), ("Tanh", "0.0"), ("Clip", "-1.0, 2.0"), ("HardSigmoid", "0.1, 0.4")],
)
def test_fused_conv_adds_and_activates(gx, backend, activation, parameters):
    attributes = f'activation = "{activation}", activation_params = [{parameters}]'
    text = f"y = com.microsoft.FusedConv<{attributes}>(x, w, b, z)"
    check(gx, backend, text, [{"x": (2, 3, 6), "z": (2, 4, 5)}], w=(4, 3, 2), b=(4,))


@pytest.mark.parametrize(
    ("attributes", "weights", "channels"),
    [
        ("strides = [2, 2], pads = [1, 1, 1, 1]", (4, 3, 4, 4), 3),
        ("strides = [3, 2], pads = [4, 0, 1, 2], output_padding = [2, 1]", (4, 2, 5, 3), 2),
        ("strides = [3, 1], dilations = [2, 3]", (4, 2, 3, 2), 2),
        ("strides = [4, 3]", (4, 2, 2, 1), 2),
        ('strides = [2, 2], auto_pad = "SAME_UPPER"', (4, 2, 3, 3), 2),
        ('strides = [2, 2], auto_pad = "SAME_LOWER"', (4, 2, 3, 5), 2),
        ("strides = [2, 2], group = 4", (4, 1, 3, 3), 4),
        ("strides = [2, 1], group = 2", (4, 16, 2, 2), 32),
        ("strides = [2, 3], pads = [1, 0, 1, 2]", (4, 32, 3, 4), 32),
    ],
)
def test_conv_transpose_over_changing_sizes(gx, backend, attributes, weights, channels):
    feeds = images((2, 4, 3, 4), (3, 4, 5, 2), (1, 4, 1, 1))
    text = f"y = ConvTranspose<{attributes}>(x, w, b)"
    check(gx, backend, text, feeds, w=weights, b=(channels,))


@pytest.mark.parametrize(
    ("attributes", "weights"),
    [
        ("strides = [2, 2]", (4, 3, 3, 3)),
        ("strides = [2, 2]", (4, 16, 3, 5)),
        ("strides = [2, 2], pads = [1, 1, 1, 1]", (4, 32, 3, 3)),
        ("strides = [2, 3], dilations = [2, 2]", (4, 32, 2, 3)),
        ("strides = [2, 2], group = 4", (4, 1, 3, 3)),
        ("strides = [3, 3]", (4, 2, 2, 1)),
    ],
)
def test_conv_transpose_keeps_an_infinity_within_its_reach(gx, backend, attributes, weights):
    x = normal(1, 4, 5, 6)
    x[0, 1, 2, 3] = np.inf
    check(gx, backend, f"y = ConvTranspose<{attributes}>(x, w)", [{"x": x}], w=weights)


def test_conv_transpose_to_a_given_shape(gx, backend):
    text = "y = ConvTranspose<strides = [2], output_shape = [8]>(x, w)"
    check(gx, backend, text, images((1, 2, 4), (1, 2, 5), (2, 2, 6)), w=(2, 3, 3))


def test_deformable_conv_with_groups(gx, backend):
    text = """y = DeformConv<group = 2, offset_group = 2, strides = [2, 1], pads = [1, 0, 0, 1]>
        (x, w, offsets, b, mask)"""
    feed = {"x": (2, 4, 5, 4), "offsets": normal(2, 24, 3, 3, scale=2), "mask": (2, 12, 3, 3)}
    check(gx, backend, text, [feed], opset=19, w=(6, 2, 2, 3), b=(6,))


@pytest.mark.parametrize(
    ("text", "shape", "weights", "complaint"),
    [
        ("y = MatMul(x, w)", (2, 3), (4, 5), "[2, 3] and [4, 5] cannot be multiplied"),
        ("y = MatMul(x, w)", (), (4, 5), "scalar"),
        ("y = Gemm(x, w, w)", (2, 4), (4, 5), "[4, 5]"),
        ("y = Conv(x, w)", (1, 3, 5), (2, 4, 3), "input channels is 3, but must be 4"),
        ("y = Conv(x, w)", (1, 4, 2), (2, 4, 3), "does not fit"),
        ("y = Conv<group = 0>(x, w)", (1, 4, 5), (2, 4, 3), "group is 0"),
        ("y = Conv<strides = [0]>(x, w)", (1, 4, 5), (2, 4, 3), "strides holds 0"),
        ("y = Conv<pads = [1]>(x, w)", (1, 4, 5), (2, 4, 3), "pads has 1 entries"),
        ("y = Conv<kernel_shape = [2]>(x, w)", (1, 4, 5), (2, 4, 3), "kernel_shape"),
        ("y = ConvTranspose<pads = [9, 9]>(x, w)", (1, 2, 5), (2, 4, 3), "pads removes"),
        ('y = Einsum<equation = "ij,jk->iz">(x, w)', (2, 3), (3, 4), "label"),
        ('y = Einsum<equation = "ij,j.k">(x, w)', (2, 3), (3, 4), "malformed"),
        ('y = Einsum<equation = "ij">(x, w)', (2, 3), (3, 4), "fewer terms"),
        ('y = Einsum<equation = "ij,jk,k">(x, w)', (2, 3), (3, 4), "more terms"),
    ],
)
def test_malformed_products_are_refused(gx, text, shape, weights, complaint):
    assert complaint in message(gx, "cpu_ref", text, {"x": shape}, 2, w=weights)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("ThresholdedRelu", "activation_alpha = 0.4"),
        ("Selu", "activation_alpha = 1.5, activation_gamma = 1.1"),
        ("Elu", "activation_alpha = 0.7"),
        ("Softplus", "alpha = 1.0"),
        ("Softsign", "alpha = 1.0"),
        ("ScaledTanh", "activation_alpha = 0.7, activation_beta = 1.3"),
        ("ParametricSoftplus", "activation_alpha = 0.7, activation_beta = 1.3"),
    ],
)
def test_fused_gemm_activates(gx, backend, activation, parameters):
    text = f'y = com.microsoft.FusedGemm<activation = "{activation}", {parameters}>(x, w, b)'
    check(gx, backend, text, images((5, 3)), w=(3, 4), b=(4,))


def test_integer_einsum_keeps_every_bit(gx, backend, rng):
    feed = {"a": rng.integers(-(2**30), 2**30, (3, 4)), "b": rng.integers(-(2**30), 2**30, (2, 4))}
    text = 'y = Einsum<equation = "ik,jk->ji">(a, b)'
    check(gx, backend, text, [feed], expected=lambda a, b: [b @ a.T])
