"""Probes of products, windows, recurrences, attention and transforms. `n` multiplies sizes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .probe import (
    F16,
    F32,
    F64,
    I32,
    Probe,
    Tensor,
    in_part,
    probe,
    real,
    short_name,
    weight,
    whole,
)

SAME = "pads = [1, 1, 1, 1]"


def _products(n: int) -> Iterator[Probe]:
    for way, rows, depth, columns in (
        ("usual", 64 * n, 384, 384),
        ("one-row", 1, 512, 256 * n),
        ("one-column", 256 * n, 512, 1),
        ("deep", 16, 8192 * n, 16),
        ("shallow", 256 * n, 4, 256),
        ("narrow", 4096 * n, 32, 3),
    ):
        x, work = real(rows, depth), 2 * rows * depth * columns
        yield probe("MatMul", way, x, weight(depth, columns), operations=work)
    x, work = real(32 * n, 256), 2 * 32 * n * 256 * 256
    for kind in (F32, F16, F64):
        operands = real(32 * n, 256, kind=kind), real(256, 256, kind=kind)
        yield probe("MatMul", f"{short_name(kind)}-inputs", *operands, operations=work)
    yield probe("MatMul", "f64-one-row", real(1, 256, kind=F64), weight(256, 256 * n, kind=F64))
    yield probe("MatMul", "i64", whole(8 * n, 128, high=9), whole(128, 128, high=9))
    for way, count, side in (("batched", 12, 64), ("small-matrices", 2048, 4)):
        stack = real(count * n, side, side)
        yield probe("MatMul", way, stack, stack, operations=2 * count * n * side**3)
    w, bias = weight(256, 256), weight(256)
    yield probe("Gemm<transB = 1>", "f32", x, w, bias, operations=work)
    doubles = real(32 * n, 256, kind=F64), weight(256, 256, kind=F64)
    yield probe("Gemm<transB = 1>", "f64", *doubles, operations=work)
    yield probe('com.microsoft.FusedGemm<activation = "Relu">', "f32", x, w, bias, operations=work)
    for name in ("FusedMatMul", "TransposeMatMul"):
        yield probe(f"com.microsoft.{name}<transB = 1>", "f32", x, real(256, 256), operations=work)
    experts = weight(8, 256, 256), whole(32 * n, 2, high=8)
    yield probe("GroupedMatMul", "f32", x, *experts, operations=2 * work)
    heads = real(n, 64, 12, 64)
    yield probe(
        'Einsum<equation = "bqhd,bkhd->bhqk">', "scores", heads, heads, operations=n * 6.3e6
    )
    yield probe('Einsum<equation = "ij,ij->i">', "dots", *[real(128 * n, 768)] * 2)
    yield probe('Einsum<equation = "bi,bj->bij">', "outer", *[real(24 * n, 64)] * 2)
    for side in (3, 16):
        shape = 16384 * n // side**2, side, side
        near = Tensor(shape, F32, lambda random, size: np.eye(size[-1]) + random.random(size) / 9)
        yield probe("Det", f"side-{side}", near)


def _windows(n: int) -> Iterator[Probe]:
    for way, attributes, image, filters in (
        ("usual", SAME, (32, 28, 28), (32, 32, 3, 3)),
        ("pointwise", "group = 1", (64, 28, 28), (64, 64, 1, 1)),
        ("stem", f"{SAME}, strides = [2, 2]", (3, 128, 128), (16, 3, 3, 3)),
        ("depthwise", f"{SAME}, group = 96", (96, 28, 28), (96, 1, 3, 3)),
        ("grouped", f"{SAME}, group = 16", (64, 28, 28), (64, 4, 3, 3)),
        ("sound", "dilations = [3]", (32, 1000), (32, 32, 7)),
        ("volume", "group = 1", (8, 12, 16, 16), (16, 8, 3, 3, 3)),
    ):
        work = 2.0 * n * np.prod(filters) * np.prod(image[1:]) / (4 if way == "stem" else 1)
        yield probe(f"Conv<{attributes}>", way, real(n, *image), weight(*filters), operations=work)
    x = real(n, 32, 28, 28)
    call = f'com.microsoft.FusedConv<activation = "Relu", {SAME}>'
    yield probe(call, "f32", x, weight(32, 32, 3, 3), operations=n * 1.4e7)
    call = f"ConvTranspose<strides = [2, 2], {SAME}"
    yield probe(f"{call}>", "usual", x, weight(32, 16, 4, 4), operations=n * 1.3e7)
    yield probe(f"{call}, group = 32>", "depthwise", x, weight(32, 1, 4, 4))
    sound = real(n, 64, 200), weight(64, 32, 16)
    yield probe("ConvTranspose<strides = [8]>", "sound", *sound, operations=n * 1.3e7)
    sound = real(n, 32, 1500), weight(32, 1, 12)
    yield probe("ConvTranspose<strides = [2], group = 32>", "depthwise-sound", *sound)
    yield probe("CausalConvWithState", "f32", real(n, 768, 128), weight(768, 1, 4), outputs=2)
    planes = real(n, 32, 56, 56)
    for name in ("MaxPool", "AveragePool", "LpPool"):
        yield probe(f"{name}<kernel_shape = [3, 3], strides = [2, 2], {SAME}>", "halving", planes)
        yield probe(f"Global{name}", "large-planes", planes)
    yield probe("GlobalAveragePool", "small-planes", real(n, 2048, 7, 7))
    yield probe("MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>", "wide", real(n, 64, 20, 20))
    yield probe("MaxPool<kernel_shape = [2, 2], strides = [2, 2]>", "indices", planes, outputs=2)


def _recurrences(n: int) -> Iterator[Probe]:
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        for way, batch, hidden, directions in (
            ("one", 1, 256, 1),
            ("batch", 16, 128, 2),
            ("small", 1, 32, 1),
        ):
            call = f"{name}<hidden_size = {hidden}" + ", linear_before_reset = 1" * (name == "GRU")
            call += ', direction = "bidirectional">' if directions == 2 else ">"
            steps, rows = n * (64 if way == "small" else 8), gates * hidden
            weights = [weight(directions, rows, depth) for depth in (64, hidden)]
            work = 2 * steps * batch * directions * rows * (64 + hidden)
            inputs = real(steps, batch, 64), *weights, weight(directions, 2 * rows)
            yield probe(call, way, *inputs, operations=work)
    inputs = real(8 * n, 16, 64), weight(1, 384, 64), weight(1, 384, 128)
    yield probe("GRU<hidden_size = 128>", "reset-first", *inputs, operations=n * 1.9e7)


def _attention(n: int) -> Iterator[Probe]:
    tokens, work = real(n, 128, 256), n * 4 * 128 * 128 * 256
    heads = [real(n, 4, 128, 64)] * 3
    yield probe("Attention", "f32", *heads, operations=work)
    yield probe("Attention<is_causal = 1>", "causal", *heads, operations=work / 2)
    yield probe("Attention", "one-query", real(1, 4, 1, 64), *[real(1, 4, 256 * n, 64)] * 2)
    yield probe("ai.onnx.preview.FlexAttention", "f32", *heads, operations=work)
    microsoft = "com.microsoft.MultiHeadAttention<num_heads = 4>"
    yield probe(microsoft, "f32", tokens, tokens, tokens, operations=work)
    projection = weight(256, 768), weight(768)
    yield probe(
        "com.microsoft.Attention<num_heads = 4>", "f32", tokens, *projection, operations=4 * work
    )
    shared, lengths = real(n, 128, 128), whole(n, low=127, high=128, kind=I32)
    grouped = tokens, shared, shared, None, None, lengths, I32(128)
    call = "com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>"
    yield probe(call, "prompt", *grouped, outputs=3, operations=work / 2)
    call = 'LinearAttention<q_num_heads = 4, kv_num_heads = 4, update_rule = "linear">'
    yield probe(call, "f32", *[real(1, 16 * n, 256)] * 3, outputs=2)
    x, angles, places = real(n, 12, 128, 64), weight(128, 32), whole(n, 128, high=128)
    yield probe("RotaryEmbedding", "halves", x, angles, angles, places)
    yield probe("RotaryEmbedding<interleaved = 1>", "pairs", x, angles, angles, places)
    yield probe("com.microsoft.RotaryEmbedding", "halves", x, places, angles, angles)
    ids = whole(n, 128, high=1000, kind=I32), whole(n, 128, high=2, kind=I32)
    tables = in_part(weight(1000, 768)), weight(128, 768), weight(2, 768), weight(768), weight(768)
    yield probe("com.microsoft.EmbedLayerNormalization", "f32", *ids, *tables)


def _decoders(n: int) -> Iterator[Probe]:
    def microsoft(call: str, *inputs: Any, **settings: Any) -> Probe:
        return probe(f"com.microsoft.{call}", "f32", *inputs, **settings)

    x, each, tokens = real(n, 128, 768), weight(768), real(1, 16 * n, 256)
    yield microsoft("GatedAdd", x, x, real(n, 128, 1))
    yield microsoft("GatedRMSNorm", x, weight(128), x)
    yield microsoft("LinearAttentionGate", x, each, each, x, outputs=2)
    yield microsoft("CausalConvWithState", real(n, 768, 128), weight(768, 1, 4), outputs=2)
    call = 'LinearAttention<q_num_heads = 4, kv_num_heads = 4, update_rule = "linear">'
    yield microsoft(call, tokens, tokens, tokens, outputs=2)
    heads, gates = real(1, 16 * n, 4, 64), real(1, 16 * n, 4, low=-1, high=0)
    call = 'GatedDeltaNet<qk_l2_norm = 1, beta_activation = "sigmoid">'
    yield microsoft(call, heads, heads, heads, None, gates, gates, real(1, 4, 64, 64), outputs=2)
    angles, places = weight(128, 32), whole(3, n, 128, high=128)
    call = "MRotaryEmbedding<mrope_section = [8, 12, 12], num_heads = 12>"
    yield microsoft(call, x, places, angles, angles)
    query, past = real(1, 1, 256), real(1, 4, 256 * n, 64)
    yield microsoft("DecoderMaskedMultiHeadAttention<num_heads = 4>", query, past, past)
    routed = real(16 * n, 256), real(16 * n, 8), weight(8, 256, 256), None, weight(8, 256, 256)
    yield microsoft('MoE<k = 2, activation_type = "silu">', *routed, operations=n * 8.4e6)


def _transforms(n: int) -> Iterator[Probe]:
    for way, signals, length in (
        ("short", 256 * n, 64),
        ("4096", 4 * n, 4096),
        ("long", 1, 12000 * n),
        ("prime", 2 * n, 1009),
    ):
        yield probe("DFT", way, real(signals, length, 2), needs_oracle=True)
    yield probe("DFT<onesided = 1>", "real", real(32 * n, 512, 1))
    yield probe("DFT<inverse = 1>", "columns", real(n, 128, 128, 2), None, 1)
    for length, hop, samples in (
        (20, 5, 4000),
        (400, 160, 8000),
        (512, 160, 16000),
        (4096, 1024, 16000),
    ):
        window = np.hanning(length).astype(F32)
        yield probe("STFT", f"frames-of-{length}", real(1, samples * n, 1), hop, window, length)


def probes(n: int) -> Iterator[Probe]:
    for family in (_products, _windows, _recurrences, _attention, _decoders, _transforms):
        yield from family(n)
