"""Normalisations, softmaxes, losses, and the fused operators of optimised transformers."""

import numpy as np
import pytest
from layers import check, codes, cuda_forms, images, message, normal

SIZES = images((2, 6, 3, 4), (3, 6, 5, 2), (1, 6, 1, 7))
TOKENS = images((2, 5, 8), (1, 3, 8))


def test_norms_of_channels(gx, backend):
    text = """
        batch = BatchNormalization(x, scale, bias, mean, variance)
        instance = InstanceNormalization(x, scale, bias)
        group = GroupNormalization<num_groups = 3>(x, scale, bias)
        local = LRN<size = 3, alpha = 0.5>(x)
        unit = LpNormalization<axis = 1, p = 1>(x)
        standard = MeanVarianceNormalization<axes = [1, 3]>(x)
    """
    check(gx, backend, text, SIZES, scale=(6,), bias=(6,), mean=(6,), variance=normal(6) ** 2)


def test_a_large_mean_does_not_swamp_the_variance(gx, backend):
    feed = {"x": np.float32([[4095, 4097] * 16])}
    scale = np.ones(32, np.float32)
    text = "y = LayerNormalization<epsilon = 0.0>(x, scale)"
    check(gx, backend, text, [feed], expected=lambda x: [x - 4096], scale=scale)


def test_half_floats_may_have_squares_that_overflow_them(gx, backend):
    feed = {"x": np.float16([[-512, 512] * 8])}
    text = "rms = RMSNormalization(x, scale) layer = LayerNormalization(x, scale)"
    scale = np.ones(16, np.float16)
    check(gx, backend, text, [feed], 23, expected=lambda x: [x / 512] * 2, scale=scale)


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("axis", ["", "<axis = 0>", "<axis = -2>"])
def test_the_rows_of_softmaxes_changed_with_opset_13(gx, backend, opset, axis):
    text = f"soft = Softmax{axis}(x) log = LogSoftmax{axis}(x) hard = Hardmax{axis}(x)"
    check(gx, backend, text, SIZES, opset)


def test_a_label_out_of_range_is_a_fault_unless_it_is_ignored(gx, backend):
    feed = {"x": (3, 4), "labels": [1, -100, 3]}
    check(gx, backend, "y = SoftmaxCrossEntropyLoss<ignore_index = -100>(x, labels)", [feed])
    said = message(gx, backend, "y = NegativeLogLikelihoodLoss(x, labels)", feed, 1)
    assert "index -100 is out of range for an axis of size 4" in said


def test_fused_norms_and_activations(gx, backend):
    text = """
        skip, "", "", total = com.microsoft.SkipLayerNormalization(x, x, scale, shift, bias)
        rms, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization(x, x, scale, bias)
        simple = SimplifiedLayerNormalization(x, scale)
        early = LayerNormalization(x, scale, shift)
        gelu = com.microsoft.Gelu(x)
        biased = com.microsoft.BiasGelu(x, bias)
        fast = com.microsoft.FastGelu(x, bias)
        quick = com.microsoft.QuickGelu(x)
    """
    check(gx, backend, text, TOKENS, opset=14, scale=(8,), shift=(8,), bias=(8,))


def test_one_skip_may_serve_the_whole_batch(gx, backend):
    text = "y = com.microsoft.SkipLayerNormalization<epsilon = 0.1>(x, skip, scale)"
    check(gx, backend, text, [{"x": (3, 4, 8), "skip": (4, 8)}], scale=(8,))


TABLES = {"words": (9, 8), "places": (4, 8), "kinds": (2, 8), "scale": (8,), "bias": (8,)}
IDS = np.int32([[1, 8, 0], [3, 3, 2]])


def test_embedding_with_a_norm(gx, backend):
    text = """
        all, counts, sum = com.microsoft.EmbedLayerNormalization
            (ids, segments, words, places, kinds, scale, bias, mask, positions)
        few, zeros = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", scale, bias)
    """
    mask = np.int32([[1, 1, 1], [1, 0, 0]])
    feed = {"ids": IDS, "segments": IDS % 2, "mask": mask, "positions": IDS[:1] % 4}
    check(gx, backend, text, [feed], **TABLES)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_quantised_embedding_with_a_norm(gx, backend, dtype):
    tables = {name: codes(*shape, dtype=dtype, seed=len(name)) for name, shape in TABLES.items()}
    scales = {f"{name}_scale": np.float32(0.01 + k / 300) for k, name in enumerate(TABLES)}
    zeros = {f"{name}_zero": dtype(20 * k) for k, name in enumerate(TABLES)}
    operands = ", ".join(["ids", "segments", *tables, "mask", *scales, *zeros])
    text = f"y, counts = com.microsoft.QEmbedLayerNormalization({operands})"
    feed = {"ids": IDS, "segments": IDS % 2, "mask": np.int32([[1, 1, 1], [1, 0, 0]])}
    check(gx, backend, text, [feed], **tables, **scales, **zeros)


@pytest.mark.parametrize(
    ("ids", "complaint"),
    [(IDS + 1, "index 9 is out of range"), (np.ones((1, 5), np.int32), "index 4 is out of range")],
)
def test_a_word_or_position_past_its_table_is_a_fault(gx, backend, ids, complaint):
    text = 'y = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", scale, bias)'
    assert complaint in message(gx, backend, text, {"ids": ids}, 1, **TABLES)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("y = LayerNormalization(x, w)", "[5]"),
        ("y = BatchNormalization(x, w, w, w, w)", "[5]"),
        ("y = GroupNormalization<num_groups = 4>(x, w, w)", "num_groups is 4"),
        ("y = Softmax<axis = 4>(x)", "axis"),
        ("y = LRN(x)", "size"),
    ],
)
def test_malformed_nodes_are_refused(gx, text, complaint):
    assert complaint in message(gx, "cpu_ref", text, SIZES[0], 2, w=(5,))


def test_a_batch_norm_after_a_gemm_keeps_its_factors(gx, backend):
    text = """
        product = Gemm<alpha = 0.5, beta = -2.0, transB = 1>(x, w, c)
        y = BatchNormalization(product, scale, bias, mean, variance)
    """
    vectors = dict.fromkeys(["c", "scale", "bias", "mean"], (6,))
    variance = np.linspace(0.5, 2, 6, dtype=np.float32)
    check(gx, backend, text, images((3, 5), (1, 5)), w=(6, 5), variance=variance, **vectors)


SANDWICH = """
    inner = RMSNormalization(y, first)
    sum = Add(x, inner)
    outer = LayerNormalization(sum, second)
    kept = Identity(sum)
"""


def test_a_norm_of_a_sum_that_has_a_norm_in_it(gx, quick_backend):
    feeds = [{"x": (*rows, 320), "y": (*rows, 320)} for rows in ((1, 1), (3, 1), (2, 19))]
    check(gx, quick_backend, SANDWICH, feeds, opset=23, first=(320,), second=(320,))


@pytest.mark.parametrize("batch", [1, 3])
def test_both_norms_are_one_launch_on_cuda(gx, nvrtc, batch):
    text = SANDWICH.replace("kept = Identity(sum)", "z = MatMul(outer, w) kept = Add(z, sum)")
    feed = {"x": (batch, 1, 320), "y": (batch, 1, 320)}
    constants = {"first": (320,), "second": (320,), "w": (320, 320)}
    forms = cuda_forms(gx, text, feed, opset=23, **constants)
    assert len(forms) == 2
    assert forms[0] == "row"
