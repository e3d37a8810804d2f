"""MoE and QMoE, and matmuls by FP4 and FP8 blocks.

ONNX Runtime's CPU kernels take only some of the forms. The rest are held against NumPy.
"""

import ml_dtypes
import numpy as np
import pytest
from built_models import in_cutlass_order, pack
from layers import check, codes, cuda_forms, filled, layer_model, message, normal
from sweep import assert_sweep

EXPERTS, HIDDEN, INNER = 4, 128, 64
FP4, FP8 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn
SHAPES = {"1": (EXPERTS, 2 * INNER, HIDDEN), "2": (EXPERTS, HIDDEN, INNER)}
SWIGLU = 'activation_type = "swiglu", swiglu_fusion = 1, k = 2, normalize_routing_weights = 1'


def tokens(*counts):
    return [{"x": (1, count, HIDDEN), "router": (count, EXPERTS)} for count in counts]


def weights(*shape, seed=0):
    return normal(*shape, seed=seed, scale=0.1)


def silu(x):
    return x / (1 + np.exp(-x))


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def top_two(router):
    return softmax(np.where(router >= np.sort(router)[:, -2:-1], router, -np.inf))


def dense_experts(first, second, activate=lambda s: silu(s[..., ::2]) * s[..., 1::2], mix=top_two):
    """The layer in float64, with every expert computed for every token."""

    def expected(x, router):
        sums = np.einsum("td,end->ten", x[0].astype(np.float64), first)
        rows = np.einsum("ten,edn->ted", activate(sums), second)
        return [np.einsum("ted,te->td", rows, mix(router.astype(np.float64)))[None].astype(x.dtype)]

    return expected


def test_from_one_token_to_groups_of_every_size(gx, quick_backend):
    text = f"""y = com.microsoft.MoE<{SWIGLU}, activation_alpha = 1.702, activation_beta = 1.0,
        swiglu_limit = 0.8>(x, router, w1, b1, w2, b2)"""
    feeds = tokens(1, 2, 3, 32, 33, 513)
    lopsided = normal(100, EXPERTS) + np.float32([0, 9, -9, 0])
    feeds.append({"x": (2, 50, HIDDEN), "router": lopsided})
    constants = {f"w{name}": weights(*shape) for name, shape in SHAPES.items()}
    check(
        gx, quick_backend, text, feeds, b1=(EXPERTS, 2 * INNER), b2=(EXPERTS, HIDDEN), **constants
    )


@pytest.mark.parametrize("name", ["relu", "gelu", "silu", "identity"])
def test_activations_without_a_gate(gx, quick_backend, name):
    text = f'y = com.microsoft.MoE<activation_type = "{name}">(x, router, w1, "", w2)'
    check(
        gx,
        quick_backend,
        text,
        tokens(3),
        w1=weights(EXPERTS, INNER, HIDDEN),
        w2=weights(*SHAPES["2"]),
    )


def late_limit(sums):
    return np.minimum(silu(sums[..., ::2]), 0.3) * np.clip(sums[..., 1::2], -0.3, 0.3)


@pytest.mark.parametrize(
    ("attributes", "is_split", "activate"),
    [
        ('"geglu", swiglu_fusion = 2', False, lambda s: gelu(s[..., :INNER]) * s[..., INNER:]),
        ('"relu2"', True, lambda s: np.maximum(s[..., :INNER], 0) ** 2 * s[..., INNER:]),
        ('"swiglu", swiglu_limit = 0.3, swiglu_limit_after_activation = 1', False, late_limit),
    ],
)
def test_gated_activations(gx, quick_backend, attributes, is_split, activate):
    first, second = (weights(*shape) for shape in SHAPES.values())
    constants = {"w1": first[:, :INNER], "w3": first[:, INNER:]} if is_split else {"w1": first}
    third = ', "", w3' if is_split else ""
    text = f"""y = com.microsoft.MoE<k = 2, normalize_routing_weights = 1,
        activation_type = {attributes}>(x, router, w1, "", w2{third})"""
    expected = dense_experts(first, second, activate)
    check(gx, quick_backend, text, tokens(5), expected=expected, w2=second, **constants)


def test_the_sparse_mixer_weighs_an_expert_only_against_close_rivals(gx, quick_backend):
    router = np.float32([[2, 1.99, 0, 1.98], [0, 3, 1, -1]])
    mix = [[1 / np.exp([0, -0.01, -0.02]).sum(), 1 / np.exp([0, -0.01]).sum(), 0, 0], [0, 1, 1, 0]]
    first, second = (weights(*shape) for shape in SHAPES.values())
    text = f'y = com.microsoft.MoE<{SWIGLU}, use_sparse_mixer = 1>(x, router, w1, "", w2)'
    expected = dense_experts(first, second, mix=lambda _: np.array(mix))
    feed = {"x": (1, 2, HIDDEN), "router": router}
    check(gx, quick_backend, text, [feed], expected=expected, w1=first, w2=second)


def quantised(attributes, extras=""):
    return f"""y = com.microsoft.QMoE<{SWIGLU}, {attributes}>
        (x, router, w1, s1, "", w2, s2, "", "", "", ""{extras})"""


def integer_experts(bits, block, has_zeros=False, dtype=np.float32):
    """The constants of a QMoE, its codes, and the two stacks of weights that they stand for."""
    constants, all_levels, stacks = {}, {}, []
    for name, shape in SHAPES.items():
        blocks = (*shape[:2], shape[2] // block) if block else shape[:2]
        levels = all_levels[name] = codes(*shape) >> (8 - bits)
        zeros = codes(*blocks) >> (8 - bits) if has_zeros else np.full(blocks, 2 ** (bits - 1))
        scales = normal(*blocks, scale=0.3 / 2**bits).astype(dtype)
        constants |= {f"w{name}": pack(levels, bits), f"s{name}": scales}
        if has_zeros:
            constants[f"z{name}"] = pack(zeros, bits)
        zeros, scales = (
            np.repeat(np.float64(table).reshape(*shape[:2], -1), block or shape[2], -1)
            for table in (zeros, scales)
        )
        stacks.append((levels - zeros) * scales)
    return constants, all_levels, stacks


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"), [(4, 32, False), (4, 16, True), (8, 0, True)]
)
def test_integer_weights(gx, quick_backend, bits, block, has_zeros):
    attributes = f"expert_weight_bits = {bits}" + (f", block_size = {block}" if block else "")
    text = quantised(attributes, ", z1, z2" if has_zeros else "")
    check(gx, quick_backend, text, tokens(1, 21), **integer_experts(bits, block, has_zeros)[0])


@pytest.mark.parametrize("bits", [2, 3])
def test_weights_of_fewer_bits(gx, quick_backend, bits):
    constants, _, stacks = integer_experts(bits, 32)
    text = quantised(f"expert_weight_bits = {bits}, block_size = 32, weights_prepacked = 0")
    check(gx, quick_backend, text, tokens(2), expected=dense_experts(*stacks), **constants)


def test_weights_for_mixing_may_differ_from_those_for_choosing(gx, quick_backend):
    feed = tokens(3)[0] | {"given": np.abs(normal(3, EXPERTS, seed=5))}
    text = quantised("block_size = 32", ', "", "", "", given')
    check(gx, quick_backend, text, [feed], **integer_experts(4, 32)[0])


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_prepacked_for_cuda(gx, backend, bits):
    constants, levels, stacks = integer_experts(bits, 32, dtype=np.float16)
    constants |= {f"w{name}": pack(in_cutlass_order(levels[name], bits), bits) for name in SHAPES}
    feeds = [{k: np.float16(v) for k, v in filled(feed).items()} for feed in tokens(1, 9)]
    text = quantised(f"expert_weight_bits = {bits}, block_size = 32")
    model = layer_model(text, feeds[0], **constants)
    limits = ("--rtol", "1e-2", "--atol", "2e-3")
    assert_sweep(gx, backend, model, feeds, dense_experts(*stacks), options=limits)


@pytest.mark.parametrize("form", ["4 bits, interleaved", "16 bits, in halves"])
def test_a_float16_layer_with_its_norm_and_its_residual(gx, quick_backend, form):
    """On CUDA the first two sizes are GEMVs that also normalise, and the rest are grouped."""
    if "halves" in form:
        stacks = [np.float16(weights(*shape)) for shape in SHAPES.values()]
        constants = dict(zip(("w1", "w2"), stacks, strict=True))
        text = f"y = com.microsoft.MoE<{SWIGLU.replace('fusion = 1', 'fusion = 2')}>"
        text += '(x, router, w1, "", w2)'
        layer = dense_experts(*stacks, lambda s: silu(s[..., :INNER]) * s[..., INNER:])
    else:
        constants, _, stacks = integer_experts(4, 32, dtype=np.float16)
        text, layer = quantised("block_size = 32, weights_prepacked = 0"), dense_experts(*stacks)
    text = f"n = RMSNormalization(x, scale) {text.replace('(x,', '(n,')} z = Add(x, y)"

    def expected(x, router):
        squares = np.square(np.float32(x)).mean(-1, keepdims=True)
        return [x + layer(np.float16(x / np.sqrt(squares + 1e-5)), router)[0]]

    feeds = [{k: np.float16(v) for k, v in filled(feed).items()} for feed in tokens(1, 2, 30, 150)]
    model = layer_model(text, feeds[0], 23, scale=np.ones(HIDDEN, np.float16), **constants)
    limits = ("--rtol", "1e-2", "--atol", "4e-3")
    assert_sweep(gx, quick_backend, model, feeds, expected, options=limits)


def test_a_step_is_a_choice_two_gemvs_and_a_sum_on_cuda(gx, nvrtc):
    feed = {name: np.float16(array) for name, array in filled(tokens(1)[0]).items()}
    text = quantised("block_size = 32, weights_prepacked = 0")
    forms = cuda_forms(gx, text, feed, **integer_experts(4, 32, dtype=np.float16)[0])
    assert forms[1:] == ["gemv", "gemv", "map"]


@pytest.mark.parametrize("kind", ["fp4", "nvfp4", "nvfp4 along the depth"])
def test_fp4_weights(gx, quick_backend, kind):
    block, scale_type = (32, ml_dtypes.float8_e8m0fnu) if kind == "fp4" else (16, FP8)
    constants, stacks = {}, []
    for name, shape in SHAPES.items():
        levels = codes(*shape) >> 4
        scales = (0.5 + np.abs(normal(*shape[:2], shape[2] // block))).astype(scale_type)
        overall = np.abs(normal(EXPERTS, scale=0.03))
        stored = levels if "depth" in kind else levels.transpose(0, 2, 1)
        stored = pack(stored, 4).reshape(EXPERTS, shape[2], -1)
        constants |= {f"w{name}": stored, f"s{name}": scales, f"g{name}": overall}
        factors = np.repeat(np.float64(scales), block, -1) * overall[:, None, None]
        stacks.append(np.float64(levels.view(FP4)) * factors)
    attributes = f'quant_type = "{kind.split()[0]}", weights_prepacked = {int("depth" in kind)}'
    text = quantised(attributes, ', "", "", "", "", g1, g2')
    check(gx, quick_backend, text, tokens(1, 9), expected=dense_experts(*stacks), **constants)


@pytest.mark.parametrize("block", [0, 48])
def test_fp8_weights(gx, quick_backend, block):
    constants, stacks = {}, []
    for name, shape in SHAPES.items():
        tiles = [-(-size // block) for size in shape[1:]] if block else []
        values, scales = normal(*shape).astype(FP8), weights(EXPERTS, *tiles)
        constants |= {f"w{name}": values, f"s{name}": scales}
        factors = scales.repeat(block, 1).repeat(block, 2) if block else scales[:, None, None]
        stacks.append(np.float64(values) * factors[:, : shape[1], : shape[2]])
    extras = "" if block else ', "", "", "", "", s1, s2'
    text = quantised(f'quant_type = "fp8", block_size = {block}', extras)
    check(gx, quick_backend, text, tokens(3), expected=dense_experts(*stacks), **constants)


def test_a_matmul_by_blocks_of_fp4(gx, backend):
    levels, scales, bias = codes(24, 64) >> 4, np.abs(normal(24, 4)).astype(FP8), normal(24)
    matrix = np.float64(levels.view(FP4)) * np.float64(scales).repeat(16, 1) * 0.25
    constants = {"w": pack(levels, 4), "s": scales.view(np.uint8), "g": np.float32(0.25), "b": bias}
    text = 'y = com.microsoft.MatMulBlockQuantizedFp4Weight(x, w, s, g, "", b)'
    feeds = [{"x": (1, 64)}, {"x": (9, 64)}]
    check(
        gx, backend, text, feeds, expected=lambda x: [np.float32(x @ matrix.T + bias)], **constants
    )


def test_a_matmul_by_blocks_of_fp8_rounds_its_activations(gx, quick_backend):
    values, scales, unit = normal(24, 40).astype(FP8), weights(24, 3), np.float32(2**-8)
    matrix = np.float64(values) * scales.repeat(16, 1)[:, :40]

    def expected(x):
        return [np.float32(np.float64(np.clip(x / unit, -448, 448).astype(FP8)) * unit @ matrix.T)]

    text = "y = com.microsoft.MatMulBlockQuantizedFp8Weight<block_size = 16>(x, w, s, unit)"
    check(
        gx,
        quick_backend,
        text,
        [{"x": (2, 3, 40)}],
        expected=expected,
        w=values,
        s=scales,
        unit=unit,
    )


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ("block_size = 64", "must have [4, 128, 2]"),
        ("expert_weight_bits = 5", "must have 2, 3, 4 or 8"),
        ('quant_type = "wfp4afp8"', "wfp4afp8"),
    ],
)
def test_weights_that_do_not_fit_their_format_are_refused(gx, attributes, complaint):
    constants = integer_experts(4, 32)[0]
    assert complaint in message(gx, "cpu_ref", quantised(attributes), tokens(1)[0], 2, **constants)
