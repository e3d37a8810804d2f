"""Operators that are defined by others, and the few of com.microsoft that stay on the host.

Each is compared with ONNX Runtime. Where that has no kernel for the CPU, it runs a spelling in
standard operators, or PyTorch's or NumPy's own definition is used.
"""

import numpy as np
import onnxruntime
import pytest
from harness import make_model, ort_outputs
from onnx import helper
from sweep import assert_sweep, failure, text_model

OLD_OPSET = 8
TOLERANCE = ["--rtol", "1e-4", "--atol", "2e-5"]


def model_of(text, feed, opset=21, **constants):
    return text_model(text.replace("ms.", "com.microsoft."), feed, opset, **constants)


def compare(gx, backend, text, feeds, spelt=None, opset=21, fallback=False, **constants):
    """`spelt` is a text with the same outputs, or a function that gives them."""
    expected = spelt
    if isinstance(spelt, str):
        plain = model_of(spelt, feeds[0], opset, **constants)
        expected = lambda **feed: ort_outputs(plain, feed)  # noqa: E731
    model = model_of(text, feeds[0], opset, **constants)
    assert_sweep(gx, backend, model, feeds, expected, fallback, TOLERANCE)


@pytest.fixture
def normal(rng):
    return lambda *shape: rng.standard_normal(shape).astype(np.float32)


@pytest.fixture
def codes(rng):
    def draw(dtype, *shape):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    return draw


def test_the_experimental_operators_of_old_files(gx, backend, normal):
    text = """
        a = Affine <alpha = 0.3, beta = -2.0> (x)
        b = Crop <border = [1, 2, 0, 1]> (x)
        c = Crop <border = [2, 1, 0, 0], scale = [3, 2]> (x)
        d = DynamicSlice (x, starts, ends)
        e = ImageScaler <scale = 0.25, bias = [1.0, -2.0, 3.0]> (x)
        f = ParametricSoftplus <alpha = 2.0, beta = 0.5> (x)
        g = Scale <scale = 1.5> (x)
        h = ScaledTanh <alpha = 1.7, beta = 0.6> (x)
        i = ThresholdedRelu <alpha = 0.2> (x)
        j = MeanVarianceNormalization (x)
        k = MeanVarianceNormalization <across_channels = 1> (x)
        l = MeanVarianceNormalization <normalize_variance = 0> (x)
        there = MemcpyFromHost (x)
        m = MemcpyToHost (there)
    """
    feeds = [{"x": normal(2, 3, 5, 6)}, {"x": normal(3, 3, 7, 4)}]
    compare(gx, backend, text, feeds, opset=OLD_OPSET, starts=[1, -2], ends=[9, 3])


def test_twins_of_standard_operators(gx, backend, normal):
    text = """
        a = ms.GridSample (x, grid)
        b = ms.GridSample <mode = "bicubic", padding_mode = "reflection", align_corners = 1> (
            x, grid)
        c = ms.Pad (x, pads, half)
        d = ms.Pad <mode = "reflect"> (x, pads)
        e = ms.Trilu <upper = 0> (x, one)
        f = ms.ExpandDims (x, axis)
        g = ms.GatherND (x, places)
        h = ms.Range (half, five)
        i = ms.Range (five, half, down)
        j = ms.ConvTransposeWithDynamicPads <strides = [2, 3], output_padding = [1, 0]> (
            x, w, cuts, bias)
        k = ms.UnfoldTensor <size = 3> (x)
        l = ms.UnfoldTensor <size = 2, step = 2, dim = 2> (x)
        m = ms.UnfoldTensor <size = 1, dim = -3> (x)
    """
    feeds = [{"x": normal(2, 2, rows, 6), "grid": normal(2, 3, 2, 2)} for rows in (5, 4)]
    constants = {
        "pads": [0, 0, 1, 2, 0, 0, 2, 0],
        "cuts": [1, 0, 2, 1],
        "one": 1,
        "axis": np.int32(-2),
        "places": np.int32([[1, 0], [0, 1]]),
        "half": np.float32([0.5]),
        "five": np.float32([5]),
        "down": np.float32([-1.25]),
    }
    compare(gx, backend, text, feeds, w=normal(2, 3, 3, 3), bias=normal(3), **constants)


def test_fourier_transforms_and_complex_products(gx, backend, normal):
    def paired(z):
        return np.stack([z.real, z.imag], -1).astype(np.float32)

    def expected(x, z):
        plain = z[..., 0] + 1j * z[..., 1]
        products = paired(np.fft.rfft(x) * plain), paired(np.fft.rfft(x) * plain.conj())
        inverses = np.fft.irfft(plain), np.fft.irfft2(plain)
        return *products, paired(np.fft.rfft2(x)), *map(np.float32, inverses)

    text = """
        spectrum = ms.Rfft (x)
        a = ms.ComplexMul (spectrum, z)
        b = ms.ComplexMulConj (spectrum, z)
        c = ms.Rfft <signal_ndim = 2> (x)
        d = ms.Irfft <signal_ndim = 1> (z)
        e = ms.Irfft <signal_ndim = 2> (z)
    """
    compare(gx, backend, text, [{"x": normal(2, 3, 8), "z": normal(2, 3, 5, 2)}], expected)


def test_the_operators_of_diffusion_models(gx, backend, normal):
    text = """
        a = ms.GroupNorm <groups = 2, activation = 1, epsilon = 0.01> (x, gamma, beta)
        first = Transpose <perm = [0, 3, 1, 2]> (x)
        b = ms.GroupNorm <groups = 3, activation = 0, channels_last = 0> (first, gamma, beta)
        c, d = ms.SkipGroupNorm <groups = 2, activation = 0> (x, gamma, beta, skip, beta)
        e = ms.SkipGroupNorm <groups = 2, activation = 0> (x, gamma, beta, x)
        f = ms.NhwcConv <pads = [1, 0, 1, 1], strides = [2, 1], group = 2> (x, w, gamma)
        g = ms.NhwcFusedConv <activation = "Relu"> (x, point, gamma, x)
        h = ms.BiasSplitGelu (x, gamma)
        i = ms.BiasAdd (x, gamma, x)
    """
    spelt = """
        first = Transpose <perm = [0, 3, 1, 2]> (x)
        a1 = GroupNormalization <num_groups = 2, epsilon = 0.01> (first, gamma, beta)
        a2 = ms.QuickGelu <alpha = 1.0> (a1)
        a = Transpose <perm = [0, 2, 3, 1]> (a2)
        b = GroupNormalization <num_groups = 3> (first, gamma, beta)
        wide = Unsqueeze (skip, pixel_axes)
        sum = Sum (x, wide, beta)
        c1 = Transpose <perm = [0, 3, 1, 2]> (sum)
        c2 = GroupNormalization <num_groups = 2> (c1, gamma, beta)
        c = Transpose <perm = [0, 2, 3, 1]> (c2)
        d = Identity (sum)
        twice = Add (first, first)
        e1 = GroupNormalization <num_groups = 2> (twice, gamma, beta)
        e = Transpose <perm = [0, 2, 3, 1]> (e1)
        kernel = Transpose <perm = [0, 3, 1, 2]> (w)
        f1 = Conv <pads = [1, 0, 1, 1], strides = [2, 1], group = 2> (first, kernel, gamma)
        f = Transpose <perm = [0, 2, 3, 1]> (f1)
        g1 = ms.FusedConv <activation = "Relu"> (first, point, gamma, first)
        g = Transpose <perm = [0, 2, 3, 1]> (g1)
        biased = Add (x, gamma)
        left, right = Split <axis = 3, num_outputs = 2> (biased)
        gate = Gelu (right)
        h = Mul (left, gate)
        i = Add (biased, x)
    """
    feeds = [{"x": normal(batch, 5, 4, 6), "skip": normal(batch, 6)} for batch in (2, 3)]
    weights = {"w": normal(6, 3, 2, 3), "point": normal(6, 6, 1, 1)}
    compare(
        gx,
        backend,
        text,
        feeds,
        spelt,
        gamma=normal(6),
        beta=normal(6),
        pixel_axes=[1, 2],
        **weights,
    )


def test_biases_and_activations_that_were_fused(gx, backend, normal):
    text = """
        a = ms.BiasSoftmax <axis = 3, is_inner_broadcast = 1> (x, inner)
        b = ms.BiasSoftmax <axis = 2, is_inner_broadcast = 0> (x, outer)
        c = ms.BiasDropout (x, bias, x)
        d = ms.GemmFastGelu (x, w, bias)
        e = ms.FusedMatMulActivation <activation = "Softmax", activation_axis = 2,
                                      alpha = 0.5, transB = 1> (x, w)
        f = ms.SwiGLU (x)
        g = ms.SwiGLU <limit = 0.5, activation_alpha = 1.7, activation_beta = 1.0> (x, x)
        h = ms.TorchEmbedding (w, ids)
        i = ms.ScaledSiLU <alpha = 0.3> (x)
        j = ms.ScaledSiLU <alpha = 0.3> (x, half)
    """
    spelt = """
        a1 = Add (x, inner)
        a = Softmax (a1)
        b1 = Add (x, outer)
        b2 = Flatten <axis = 2> (b1)
        b3 = Softmax (b2)
        shape = Shape (x)
        b = Reshape (b3, shape)
        c = Sum (x, bias, x)
        d1 = MatMul (x, w)
        d = ms.FastGelu (d1, bias)
        e1 = ms.FusedMatMul <alpha = 0.5, transB = 1> (x, w)
        e = Softmax <axis = 2> (e1)
        gate, up = Split <axis = 3, num_outputs = 2> (x)
        f1 = ms.QuickGelu <alpha = 1.0> (gate)
        f = Mul (f1, up)
        g1 = Min (x, half)
        g2 = ms.QuickGelu <alpha = 1.7> (g1)
        low = Neg (half)
        g3 = Clip (x, low, half)
        g4 = Sum (g3, half, half)
        g = Mul (g2, g4)
        h = Gather (w, ids)
        i = ms.ScaledSiLU <alpha = 0.3> (x)
        j = ms.ScaledSiLU <alpha = 0.3> (x, half)
    """
    feeds = [{"x": normal(2, 3, 5, 4), "inner": normal(2, 1, 1, 4), "outer": normal(3, 5, 4)}]
    constants = {"w": normal(4, 4), "bias": normal(4), "half": np.float32(0.5), "ids": [[3, 0]]}
    compare(gx, backend, text, feeds, spelt, **constants)


def test_distances_and_inverses(gx, backend, normal):
    text = """
        a = ms.CDist <metric = "euclidean"> (x, known)
        b = ms.CDist <metric = "sqeuclidean"> (x, known)
        c = ms.Inverse (square)
    """
    # Zeros on the diagonal need pivoting.
    squares = [normal(2, 3, 3, 3) * 0.1 + np.eye(3)[::-1], np.roll(np.eye(7), 1, 0) + normal(7) / 9]
    feeds = [
        {"x": normal(4, 3), "square": np.float32(square).reshape(-1, *square.shape[-2:])}
        for square in squares
    ]
    compare(gx, backend, text, feeds, known=normal(5, 3))


def test_a_half_precision_inverse_is_rounded_once(gx, backend, normal):
    feed = {"x": np.float16(normal(6, 6))}
    expected = np.float16(np.linalg.inv(np.float64(feed["x"])))
    gx.matches(model_of("y = ms.Inverse (x)", feed), feed, backend, expected=[expected], rtol=2e-3)


def test_crops_with_boxes_on_and_over_the_edges(gx, backend, normal):
    text = """
        a = ms.CropAndResize <extrapolation_value = 7.0> (x, boxes, samples, size)
        b = ms.CropAndResize <mode = "nearest"> (x, boxes, samples, size)
    """
    boxes = np.float32(
        [[0, 0, 1, 1], [0.1, 0.9, 0.8, 0.2], [-0.2, 0.3, 1.1, 1.4], [np.nan, 0, 1, 1]]
    )
    feed = {"x": normal(2, 3, 6, 7), "boxes": boxes, "samples": np.int32([1, 0, 1, 0])}
    compare(gx, backend, text, [feed | {"size": np.int32(size)} for size in ([3, 5], [1, 4])])


def test_convolutions_and_pools_of_codes_with_channels_last(gx, backend, codes):
    text = """
        a = ms.QLinearConv <channels_last = 1, pads = [1, 1, 0, 1]> (
            x, small, zero, w, small, none, scale, zero, bias)
        b = ms.QLinearConv (x, small, zero, w, small, none, scale, zero)
        c = ms.NhwcMaxPool <kernel_shape = [2, 3], strides = [2, 1], pads = [0, 1, 0, 1],
                            ceil_mode = 1> (x)
        d = ms.NhwcMaxPool <kernel_shape = [2]> (line)
        e = ms.MatMulInteger16 (long, long)
    """
    feed = {"x": codes(np.uint8, 2, 3, 5, 3), "line": codes(np.int8, 2, 5, 3)}
    scales = {"small": np.float32(0.0131), "scale": np.float32(0.0717)}
    zeros = {"zero": np.uint8(120), "none": np.int8(0)}
    feed["long"] = codes(np.int16, 3, 3) // 4
    weights = {"w": codes(np.int8, 4, 3, 2, 2), "bias": np.int32([5, -900, 0, 77])}
    compare(gx, backend, text, [feed], **scales, **zeros, **weights)


def test_arithmetic_on_codes(gx, backend, codes):
    def expected(x, y):
        means = np.rint((np.float32(x) - 3).mean(1) * 0.7 / 0.9) + 3
        sums = x.sum(0, np.uint32, keepdims=True), y.sum(1, np.int32)
        return (np.int32(x) - 3) * x, *sums, np.uint8(means)

    text = """
        a = ms.MulInteger (x, zero, x)
        b = ms.ReduceSumInteger <axes = [0], keepdims = 1> (x)
        c = ms.ReduceSumInteger <axes = [1], keepdims = 0> (y)
        d = ms.QLinearReduceMean <axes = [1], keepdims = 0> (x, before, zero, after, zero)
    """
    feeds = [{"x": codes(np.uint8, 4, 5), "y": codes(np.int8, 4, 5)}]
    scales = {"before": np.float32(0.7), "after": np.float32(0.9)}
    compare(gx, backend, text, feeds, expected, zero=np.uint8(3), **scales)


def test_block_quantised_layers_that_were_fused(gx, backend, codes, normal):
    sizes = "K = 32, block_size = 32"
    text = f"""
        a = ms.MatMulNBitsMlp <{sizes}, N = 8, activation = "silu"> (x, "", "", w, s, bias, u, s)
        b, c, d, e = ms.MatMulNBitsQkv <{sizes}, Nq = 8, Nkv = 8, epsilon = 0.5> (
            x, x, gamma, w, s, "", u, s, bias, u, s)
    """
    spelt = f"""
        gate = ms.MatMulNBits <{sizes}, N = 8> (x, w, s, "", "", bias)
        up = ms.MatMulNBits <{sizes}, N = 8> (x, u, s)
        active = ms.QuickGelu <alpha = 1.0> (gate)
        a = Mul (active, up)
        normed, "", "", sum = ms.SkipSimplifiedLayerNormalization <epsilon = 0.5> (x, x, gamma)
        b = ms.MatMulNBits <{sizes}, N = 8> (normed, w, s)
        c = ms.MatMulNBits <{sizes}, N = 8> (normed, u, s, "", "", bias)
        d = ms.MatMulNBits <{sizes}, N = 8> (normed, u, s)
        e = Identity (sum)
    """
    weights = {name: codes(np.uint8, 8, 1, 16) for name in "wu"}
    floats = {"s": normal(8) / 20, "bias": normal(8), "gamma": normal(32)}
    compare(gx, backend, text, [{"x": normal(1, 3, 32)}], spelt, **weights, **floats)


def test_ordered_operators_give_what_their_quantised_graph_did(gx, backend, codes, normal):
    orders = "order_input = 1, order_weight = 0, order_output = 1"
    text = f"""
        a = ms.QOrderedGelu (x, s, t)
        b = ms.QOrderedLayerNormalization <epsilon = 0.1> (x, s, bias, bias, t)
        c = ms.QOrderedMatMul <order_A = 1, order_B = 0, order_Y = 1> (
            x, s, by_columns, ws, t, bias, x, t)
        d = ms.QOrderedAttention <num_heads = 2, {orders}> (
            x, s, t, s, t, by_columns, by_columns, by_columns, ws, ws, ws,
            bias, bias, bias, t, fine, t, mask)
    """

    def rounded(name, source, scale):
        return f"""{name}_codes = QuantizeLinear ({source}, {scale}, zero)
                   {name} = DequantizeLinear ({name}_codes, {scale})"""

    spelt = f"""
        real = DequantizeLinear (x, s)
        a1 = Gelu (real)
        a = QuantizeLinear (a1, t, zero)
        b1 = LayerNormalization <epsilon = 0.1> (real, bias, bias)
        b = QuantizeLinear (b1, t, zero)
        weights = DequantizeLinear (w, ws)
        product = MatMul (real, weights)
        biased = Add (product, bias)
        residual = DequantizeLinear (x, t)
        c1 = Add (biased, residual)
        c = QuantizeLinear (c1, t, zero)
        {rounded("q", "biased", "t")}
        {rounded("k", "biased", "s")}
        q4 = Reshape (q, split)
        k4 = Reshape (k, split)
        raw = Einsum <equation = "bqhc,bkhc->bhqk"> (q4, k4)
        {rounded("scores", "raw", "t")}
        scaled = Div (scores, two)
        masked = Add (scaled, penalties)
        soft = Softmax (masked)
        {rounded("shares", "soft", "fine")}
        mixed = Einsum <equation = "bhqk,bkhc->bqhc"> (shares, q4)
        shape = Shape (x)
        d1 = Reshape (mixed, shape)
        d = QuantizeLinear (d1, t, zero)
    """
    w, mask = codes(np.int8, 8, 8), np.int32([[1, 1, 1], [1, 1, 0]])
    constants = {"w": w, "by_columns": w.T.copy(), "ws": np.abs(normal(8)) / 500, "bias": normal(8)}
    constants |= {"mask": mask, "penalties": np.float32(mask - 1)[:, None, None] * 1e4}
    constants |= {"s": np.float32(0.0213), "t": np.float32(0.0577), "fine": np.float32(0.0079)}
    constants |= {"zero": np.int8(0), "two": np.float32(2), "split": [0, 0, 2, 4]}
    compare(gx, backend, text, [{"x": codes(np.int8, 2, 3, 8)}], spelt, **constants)


def test_packed_attention_is_attention_without_the_padding(gx, backend, normal):
    text = """
        tokens, offsets, ends, longest = ms.RemovePadding (x, lengths)
        a1 = ms.PackedAttention <num_heads = 2, scale = 0.4> (tokens, w, bias, offsets, ends, extra)
        a = ms.RestorePadding (a1, offsets)
        b1 = ms.PackedMultiHeadAttention <num_heads = 2> (tokens, a1, tokens, bias, offsets, ends)
        b = ms.RestorePadding (b1, offsets)
        all = MatMul (tokens, w)
        stacked = Reshape (all, packed_shape)
        c1 = ms.PackedMultiHeadAttention <num_heads = 2> (stacked, "", "", "", offsets, ends)
        c = ms.RestorePadding (c1, offsets)
        d = Identity (offsets)
        e = Identity (ends)
    """
    spelt = """
        a = ms.Attention <num_heads = 2, scale = 0.4> (x, w, bias, lengths, "", extra)
        b = ms.MultiHeadAttention <num_heads = 2> (x, a, x, bias, lengths)
        all = MatMul (x, w)
        stacked = Reshape (all, padded_shape)
        q5, k5, v5 = Split <axis = 3, num_outputs = 3> (stacked)
        shape = Shape (x)
        q = Reshape (q5, shape)
        k = Reshape (k5, shape)
        v = Reshape (v5, shape)
        c = ms.MultiHeadAttention <num_heads = 2> (q, k, v, "", lengths)
        same = Identity (a)
    """
    constants = {"w": normal(8, 24) / 3, "bias": normal(24), "extra": normal(1, 2, 4, 4)}
    constants |= {"packed_shape": [-1, 2, 3, 4], "padded_shape": [0, 0, 2, 3, 4]}

    def expected(x, lengths):
        feed = {"x": x, "lengths": lengths}
        b, c, a = ort_outputs(model_of(spelt, feed, **constants), feed)
        is_token = np.arange(4) < lengths[:, None]
        offsets = np.argsort(~is_token.ravel(), stable=True).reshape(-1, 4)
        padded = [each * is_token[..., None] for each in (a, b, c)]
        return (
            np.int32([lengths.max()]),
            *padded,
            np.int32(offsets),
            np.int32([0, *lengths.cumsum()]),
        )

    feeds = [{"x": normal(3, 4, 8), "lengths": np.int32(each)} for each in ([1, 4, 2], [3, 2, 3])]
    compare(gx, backend, text, feeds, expected, **constants)


def t5_buckets(length, is_bidirectional, count=32, farthest=128):
    offsets = np.arange(length) - np.arange(length)[:, None]
    count //= 1 + is_bidirectional
    distances = np.abs(offsets) if is_bidirectional else np.maximum(-offsets, 0)
    exact = count // 2
    shares = np.log2(np.maximum(distances, 1) / exact) / np.log2(farthest / exact)
    far = np.minimum(exact + np.int64(shares * (count - exact)), count - 1)
    return np.where(distances < exact, distances, far) + count * (offsets > 0) * is_bidirectional


def test_biases_and_rotations_by_position(gx, backend, normal):
    table, w, bias, eco = normal(3, 32), normal(4, 6), normal(6), normal(1, 3, 1, 1)

    def expected(length, x, angles):
        both, past = (table[None, :, t5_buckets(length, way)] for way in (True, False))
        heads = (x + 1).reshape(2, length, 3, 4).transpose(0, 2, 1, 3)
        gates = 1 / (1 + np.exp(-(heads @ w + bias).reshape(2, 3, length, 2, 3).sum(-1)))
        gated = (gates[..., :1] * (gates[..., 1:] * eco - 1) + 2) * both
        cos, sin = np.cos(angles[:, None]), np.sin(angles[:, None])
        return past, gated, both * cos + gated * sin, gated * cos + both * sin

    text = """
        both = ms.RelativePositionBias <max_distance = 128, is_bidirectional = 1> (
            table, length, length)
        a = ms.RelativePositionBias <max_distance = 128> (table, length, length)
        gated = ms.GatedRelativePositionBias <num_heads = 3> (x, ones, both, w, bias, eco)
        b = Identity (gated)
        c, d = ms.GemmaRotaryEmbedding (angles, both, gated, gated, both)
    """
    feeds = [
        {"length": np.array(n), "x": normal(2, n, 12), "angles": normal(2, n, n)} for n in (140, 5)
    ]
    constants = {"w": w, "bias": bias, "eco": eco, "ones": np.ones(12, np.float32)}
    compare(gx, backend, text, feeds, expected, table=table.reshape(32, 3), **constants)


def test_tokens_that_would_repeat_an_n_gram_are_blocked(gx, backend, rng, normal):
    text = " ".join(f"y{n} = ms.NGramRepeatBlock <ngram_size = {n}> (ids, x)" for n in (1, 2, 3))
    feeds = [{"ids": rng.integers(0, 3, (4, length)), "x": normal(4, 5)} for length in (9, 3, 2)]
    compare(gx, backend, text, feeds)


def test_hashes_unique_values_and_time_warping(gx, rng, normal, codes):
    text = """
        a = ms.MurmurHash3 <seed = 7> (words)
        b = ms.MurmurHash3 <positive = 0> (numbers)
        c = ms.MurmurHash3 <seed = 4000000000> (x)
        d, e, f = ms.Unique (few)
        g = ms.DynamicTimeWarping (x)
        h = ms.DynamicTimeWarping (ties)
    """
    words = np.array(["", "a", "ab", "abc", "abcd", "naïve café"], object)
    feed = {"words": words, "numbers": codes(np.int64, 2, 3), "x": normal(7, 12)}
    feed |= {"few": np.rint(normal(9)), "ties": np.rint(normal(1, 9, 6))}
    compare(gx, "cpu_ref", text, [feed])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y = ms.BiasAdd (x, x)", "input 2 cannot be left out"),
        ("y, z = ms.Inverse (x)", "it has 2 outputs, but takes at most 1"),
        ("y = ms.Inverse (x)", "must be square"),
        ('y = ms.CDist <metric = "cosine"> (x, x)', "metric 'cosine'"),
        ("y = ms.GroupNorm <groups = 1, activation = 2> (x, x, x)", "'activation'"),
        ("y = ms.GroupNorm <groups = 3, activation = 0> (x, x, x)", "'groups' does not divide"),
        ('y = ms.FusedMatMulActivation <activation = "Elu"> (x, x)', "activation 'Elu'"),
        ("y = ms.QOrderedGelu <order_X = 2> (x, x, x)", "'order_X'"),
        ("y = ms.Rfft <normalized = 1> (x)", "'normalized'"),
        ("y = ms.UnfoldTensor <size = 9> (x)", "'size' is longer"),
        ("y = Crop <border = [2, 0, 3, 0]> (x)", "do not fit the image"),
        ("y = ImageScaler <bias = [1.0]> (x)", "a value for each channel"),
        ("y = ms.EPContext (x)", "load the original model"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(gx, normal, text, message):
    text = text.replace("ms.", "com.microsoft.")
    assert message in failure(gx, "cpu", text, {"x": normal(1, 2, 3, 4)}, 2, OLD_OPSET)


def saved_by_onnx_runtime(path, level):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(path)
    feed = {"x": np.ones((1, 32, 4, 4), np.float32)}
    conv = helper.make_node("Conv", ["x", "w"], ["y"])
    model = make_model([conv], feed, initializers={"w": np.ones((32, 32, 3, 3), np.float32)})
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return path


def test_a_file_for_onnx_runtime_alone_is_refused_with_the_cure(gx, tmp_path):
    own_format = saved_by_onnx_runtime(tmp_path / "model.ort", "ORT_ENABLE_BASIC")
    assert "load the .onnx file" in gx.refusal("exec", own_format)
    gx.run("exec", saved_by_onnx_runtime(tmp_path / "cured.onnx", "ORT_ENABLE_EXTENDED"))
    blocked = saved_by_onnx_runtime(tmp_path / "blocked.onnx", "ORT_ENABLE_ALL")
    if b"ReorderOutput" not in blocked.read_bytes():
        pytest.skip("ONNX Runtime has no blocked layout for this processor")
    assert "save it again with ORT_ENABLE_EXTENDED" in gx.refusal("exec", blocked)
