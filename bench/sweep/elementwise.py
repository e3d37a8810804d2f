"""Probes of operators that work element by element, or along an axis. `n` multiplies sizes."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from .probe import (
    F16,
    F32,
    F64,
    I32,
    I64,
    U8,
    Probe,
    Tensor,
    fixed,
    flags,
    probe,
    real,
    short_name,
    weight,
    whole,
)

ANY_REAL = """
    Abs Neg Floor Ceil Round Exp Expm1 Erf Sin Cos Atan Sinh Cosh Tanh Asinh Relu LeakyRelu
    ThresholdedRelu Elu Selu Celu Sigmoid HardSigmoid HardSwish Swish Softplus Softsign Mish Gelu
    Shrink Sign Identity Dropout com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.QuickGelu
"""
FRACTIONS = "Sqrt Log Log1p Reciprocal Tan Asin Acos Atanh"
REDUCTIONS = "Sum Mean Max Min Prod L1 L2 SumSquare LogSum LogSumExp"


def _numbers(kind: DTypeLike, *shape: int) -> Tensor:
    """Positive ones."""
    if np.dtype(kind).kind == "f":
        return real(*shape, low=0.5, kind=kind)
    return whole(*shape, low=1, high=100, kind=kind)


def _spoilt(value: float, *shape: int) -> Tensor:
    return Tensor(shape, F32, lambda random, size: random.choice([1, value], size))


def _unary(n: int) -> Iterator[Probe]:
    shape = 128 * n, 768
    for name in ANY_REAL.split():
        yield probe(name, "f32", real(*shape))
    for name in FRACTIONS.split():
        yield probe(name, "f32", real(*shape, low=0.1, high=0.9))
    yield probe("Acosh", "f32", real(*shape, low=1, high=9))
    yield probe('Gelu<approximate = "tanh">', "tanh", real(*shape))
    for name in ("Relu", "Sigmoid", "Tanh", "Sqrt"):
        for kind in (F16, F64):
            yield probe(name, short_name(kind), _numbers(kind, *shape))
    for name, integers in (("Abs", I32), ("Neg", I64), ("Sign", I64), ("BitwiseNot", I32)):
        yield probe(name, short_name(integers), whole(*shape, low=-9, high=9, kind=integers))
    yield probe("Not", "bool", flags(*shape))
    yield probe("IsNaN", "f32", _spoilt(np.nan, *shape))
    yield probe("IsInf", "f32", _spoilt(np.inf, *shape))
    yield probe("Clip", "f32", real(*shape), F32(0), F32(1))
    yield probe("Clip", "i64", _numbers(I64, *shape), 10, 50)
    casts = {(F32, F16): 10, (F16, F32): 1, (U8, F32): 1, (F32, I64): 7, (I64, F32): 1}
    for (source, to), number in (
        casts | {(I64, I32): 6, (F64, F32): 1, (I64, np.bool_): 9}
    ).items():
        variant = f"{short_name(source)}-{short_name(to)}"
        yield probe(f"Cast<to = {number}>", variant, _numbers(source, *shape))
    yield probe("CastLike", "f32-f64", real(*shape), F64(0))
    yield probe("BitCast<to = 6>", "f32-i32", real(*shape))


def _binary(n: int) -> Iterator[Probe]:
    shape = 128 * n, 768
    kinds: dict[str, list[DTypeLike]] = {
        "Add": [F32, F16, F64, I64, U8],
        "Div": [F32, I32, I64],
        "Mod": [I32, I64],
        "Mod<fmod = 1>": [F32],
        "Mul": [F32, I64],
        "Equal": [I32, I64],
        "Max": [F32, F64],
        **{
            name: [F32]
            for name in ["Sub", "Pow", "Min", "Sum", "Mean", "SwiGLU", "GeGLU", "Less", "Greater"]
        },
        **{name: [I32] for name in ["LessOrEqual", "GreaterOrEqual", "BitwiseOr", "BitwiseXor"]},
        "BitwiseAnd": [U8],
    }
    for call, types in kinds.items():
        for kind in types:
            yield probe(call, short_name(kind), *[_numbers(kind, *shape)] * 2)
    for name in ("And", "Or", "Xor"):
        yield probe(name, "bool", flags(*shape), flags(*shape))
    shifted = whole(*shape, high=16, kind=np.uint32)
    yield probe('BitShift<direction = "LEFT">', "u32", shifted, shifted)
    yield probe("Pow", "square", real(*shape), F32(2))
    yield probe("Pow", "constant", _numbers(F32, *shape), F32(0.3))
    yield probe("Add", "bias", real(*shape), weight(768))
    yield probe("Add", "short-rows", real(32768 * n, 3), weight(3))
    yield probe("Mul", "column", real(24576 * n, 4), real(24576 * n, 1))
    yield probe("Mul", "channels", real(n, 2048, 7, 7), real(n, 2048, 1, 1))
    yield probe("Sub", "outer", real(200 * n, 1, 2), real(1, 256, 2))
    yield probe("PRelu", "channels", real(n, 32, 56, 56), weight(32, 1, 1))
    yield probe("Where", "f32", flags(*shape), real(*shape), real(*shape))
    yield probe("Where", "i64", flags(*shape), _numbers(I64, *shape), 0)
    yield probe("com.microsoft.BiasGelu", "f32", real(*shape), weight(768))


def _ways(n: int) -> dict[str, tuple[tuple[int, ...], int]]:
    """Shapes, each with the axis to work along."""
    return {
        "rows": ((128 * n, 768), 1),
        "short-rows": ((24576 * n, 4), 1),
        "long-rows": ((2, 49152 * n), 1),
        "columns": ((128 * n, 768), 0),
        "few-columns": ((24576 * n, 4), 0),
        "channels": ((n, 21, 68, 68), 1),
    }


def _along_an_axis(n: int) -> Iterator[Probe]:
    for way, (shape, axis) in _ways(n).items():
        x, near_one = real(*shape), real(*shape, low=0.999, high=1.001)
        is_usual = way in ("rows", "columns")
        for name in REDUCTIONS.split() if is_usual else ("Sum", "Max"):
            yield probe(f"Reduce{name}", way, near_one, [axis])
        for name in ["ArgMax", "Softmax"] + ["ArgMin", "LogSoftmax", "Hardmax"] * is_usual:
            yield probe(f"{name}<axis = {axis}>", way, x)
        yield probe("CumSum", way, near_one, axis)
        yield probe(f"TopK<axis = {axis}>", way, x, [2], outputs=2)
        if is_usual:
            yield probe("CumProd", way, near_one, axis)
            yield probe(f"LogCumSumExp<axis = {axis}>", way, x)
            yield probe(f"LpNormalization<axis = {axis}>", way, x)
    shape = 128 * n, 768
    for kind in (F16, F64, I64):
        yield probe("ReduceSum", short_name(kind), _numbers(kind, 1536 * n, 64), [1])
    yield probe("ReduceSum", "all", _numbers(F32, *shape))
    yield probe("ReduceMean", "pixels", real(n, 2048, 7, 7), [2, 3])
    yield probe("ReduceMean", "but-channels", _numbers(F32, 8 * n, 64, 14, 14), [0, 2, 3])
    yield probe("Softmax", "f16", real(*shape, kind=F16))
    yield probe("Softmax", "f64", real(*shape, kind=F64))
    yield probe("CumSum", "i64", _numbers(I64, *shape), 1)
    yield probe("CumSum<reverse = 1, exclusive = 1>", "backward", _numbers(F32, *shape), 1)
    yield probe("TopK", "one", real(*shape), [1], outputs=2)
    yield probe("TopK", "all", real(16 * n, 768), [768], outputs=2)
    yield probe("TopK", "whole-row", real(1, 3000 * n), [3000 * n], outputs=2)
    yield probe("TopK", "detections", real(1, 24000 * n), [300], outputs=2)
    yield probe("TopK<largest = 0>", "nearest", real(20 * n, 5000), [10], outputs=2)
    yield probe("TopK", "i64", whole(*shape, high=2**40), [10], outputs=2)
    labels = whole(100 * n, high=1000)
    yield probe("NegativeLogLikelihoodLoss", "f32", real(100 * n, 1000, low=0), labels)
    yield probe("SoftmaxCrossEntropyLoss", "f32", real(100 * n, 1000), labels)


def _norms(n: int) -> Iterator[Probe]:
    for way, rows, width, kind in (
        ("f32", 128, 768, F32),
        ("f16", 128, 768, F16),
        ("short-rows", 3072, 32, F32),
    ):
        x, scale = real(n, rows, width, kind=kind), weight(width, kind=kind)
        yield probe("LayerNormalization", way, x, scale, scale)
        yield probe("RMSNormalization", way, x, scale)
    x, scale = real(n, 128, 768), weight(768)
    yield probe("SimplifiedLayerNormalization<axis = -1, epsilon = 1e-5>", "f32", x, scale)
    yield probe("com.microsoft.SkipLayerNormalization", "f32", x, x, scale, scale)
    yield probe("com.microsoft.SkipSimplifiedLayerNormalization", "f32", x, x, scale)
    for way, channels, side in (("large-planes", 32, 56), ("small-planes", 2048, 7)):
        x, scale = real(n, channels, side, side), fixed(real(channels, low=0.5))
        yield probe("BatchNormalization", way, x, scale, scale, scale, scale)
        yield probe("InstanceNormalization", way, x, scale, scale)
        yield probe("GroupNormalization<num_groups = 8>", way, x, scale, scale)
    yield probe("MeanVarianceNormalization", "f32", real(n, 32, 56, 56))
    yield probe("LRN<size = 5>", "f32", real(n, 96, 27, 27))


def probes(n: int) -> Iterator[Probe]:
    for family in (_unary, _binary, _along_an_axis, _norms):
        yield from family(n)
