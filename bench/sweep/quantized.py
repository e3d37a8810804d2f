"""Probes of operators on 8-bit and 4-bit codes. `n` multiplies sizes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx

from .probe import (
    F32,
    I8,
    I32,
    U8,
    Probe,
    Tensor,
    codes,
    fixed,
    flags,
    in_part,
    probe,
    real,
    weight,
    whole,
)

FP8 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN)
# Scales and zero points.
UNSIGNED, SIGNED, WIDE = (F32(0.02), U8(128)), (F32(0.002), I8(0)), (F32(0.05), U8(128))

rounded = partial(probe, is_rounded=True)


def microsoft(call: str, *rest: Any, **settings: Any) -> Probe:
    return rounded(f"com.microsoft.{call}", *rest, **settings)


def _elementwise(n: int) -> Iterator[Probe]:
    x, q, image = real(128 * n, 768), codes(128 * n, 768), codes(n, 32, 56, 56)
    for domain in ("", "com.microsoft."):
        yield rounded(f"{domain}QuantizeLinear", "u8", x, *UNSIGNED)
        yield probe(f"{domain}DequantizeLinear", "u8", q, *UNSIGNED)
    channels = fixed(real(32, low=0.01, high=0.02)), np.zeros(32, I8)
    yield rounded("QuantizeLinear", "channels", real(n, 32, 56, 56), *channels)
    yield probe("DequantizeLinear", "channels", codes(n, 32, 56, 56, kind=I8), *channels)
    yield rounded("DynamicQuantizeLinear", "u8", x, outputs=3)
    operand = q, *UNSIGNED
    for name in ("QLinearAdd", "QLinearMul"):
        yield microsoft(name, "u8", *operand, *operand, *WIDE)
    for name in ("QLinearSigmoid", "QLinearLeakyRelu"):
        yield microsoft(name, "u8", *operand, *UNSIGNED)
    yield microsoft("QLinearWhere", "u8", flags(128 * n, 768), *operand, *operand, *WIDE)
    rows = codes(6144 * n, 16), *UNSIGNED, F32(1 / 256), U8(0)
    yield microsoft("QLinearSoftmax<opset = 13>", "u8", *rows)
    yield microsoft("QLinearConcat<axis = 1>", "u8", *WIDE, *operand, *operand)
    pool = "QLinearAveragePool<kernel_shape = [2, 2], strides = [2, 2]>"
    for call in (pool, "QLinearGlobalAveragePool"):
        yield microsoft(call, "u8", image, *UNSIGNED, *UNSIGNED)


def _products(n: int) -> Iterator[Probe]:
    q, w, work = codes(64 * n, 384), fixed(codes(384, 384, kind=I8)), 2 * 64 * n * 384 * 384
    x, scaled = real(64 * n, 384), (q, *UNSIGNED, w, *SIGNED)
    yield probe("MatMulInteger", "u8", q, w, U8(128), operations=work)
    yield rounded("QLinearMatMul", "u8", *scaled, *WIDE, operations=work)
    yield microsoft("QGemm", "u8", *scaled, None, *WIDE, operations=work)
    yield microsoft("MatMulIntegerToFloat", "u8", q, w, F32(0.02), F32(0.002), operations=work)
    yield microsoft("DynamicQuantizeMatMul", "u8", x, w, *SIGNED, operations=work)
    image, filters, work = codes(n, 32, 28, 28), fixed(codes(32, 32, 3, 3, kind=I8)), n * 14450688
    unsigned = fixed(codes(32, 32, 3, 3))
    yield probe("ConvInteger<pads = [1, 1, 1, 1]>", "u8", image, unsigned, operations=work)
    call = "QLinearConv<pads = [1, 1, 1, 1]"
    yield rounded(f"{call}>", "usual", image, *UNSIGNED, filters, *SIGNED, *WIDE, operations=work)
    depthwise = codes(n, 96, 28, 28), *UNSIGNED, fixed(codes(96, 1, 3, 3, kind=I8)), *SIGNED
    yield rounded(f"{call}, group = 96>", "depthwise", *depthwise, *WIDE)
    projection = codes(n, 128, 256), fixed(codes(256, 768, kind=I8)), weight(768)
    yield microsoft("QAttention<num_heads = 4>", "u8", *projection, F32(0.004), F32(0.001))
    matrices = fixed(codes(1, 64, 512, kind=I8)), fixed(codes(1, 128, 512, kind=I8))
    scales = [np.array([0.002], F32), np.zeros(1, I8)] * 2
    layer = real(8 * n, 1, 64), *matrices, *[None] * 5, *scales
    yield microsoft("DynamicQuantizeLSTM<hidden_size = 128>", "i8", *layer)
    ids = whole(n, 128, high=1000, kind=I32), whole(n, 128, high=2, kind=I32)
    tables = [in_part(fixed(codes(*shape))) for shape in ((1000, 768), (128, 768), (2, 768))]
    tables += [fixed(codes(768))] * 2
    yield microsoft(
        "QEmbedLayerNormalization", "u8", *ids, *tables, None, *[F32(0.01)] * 5, *[U8(128)] * 5
    )


def _q4_k_blocks(random: np.random.Generator, size: tuple[int, ...]) -> Any:
    """Each block starts with two float16 units, whose high bytes keep them small."""
    blocks = random.integers(0, 256, (size[0], size[1] // 144, 144))
    blocks[..., [1, 3]] = 0x10
    return blocks.reshape(size)


def _weights(n: int) -> Iterator[Probe]:
    for way, rows, columns in (("one-row", 1, 512 * n), ("many-rows", 32 * n, 512)):
        x, work = real(rows, 512), 2 * rows * 512 * columns
        sizes = f"K = 512, N = {columns}, block_size = 32"
        for bits in (4, 8):
            blocks = fixed(codes(columns, 16, 4 * bits)), weight(columns, 16)
            call = f"MatMulNBits<{sizes}, bits = {bits}>"
            yield microsoft(call, f"{way}-of-{bits}", x, *blocks, operations=work)
        blocks = fixed(codes(columns * 256)), weight(columns * 16)
        yield microsoft(f"MatMulBnb4<{sizes}, quant_type = 1>", way, x, *blocks, operations=work)
        packed = fixed(Tensor((columns, 288), U8, _q4_k_blocks))
        yield probe("graphexec.MatMulQ4K", way, x, packed, operations=work)
        units = fixed(whole(columns, 32, low=0x20, high=0x38, kind=U8))
        blocks4 = fixed(codes(columns, 256)), units, F32(0.25)
        yield microsoft("MatMulBlockQuantizedFp4Weight", way, x, *blocks4, operations=work)
        blocks = fixed(real(columns, 512, kind=FP8)), weight(columns, 4)
        call = "MatMulBlockQuantizedFp8Weight<block_size = 128>"
        yield microsoft(call, way, x, *blocks, operations=work)
    experts = [fixed(codes(8, 512, 128)), weight(8, 512), None, fixed(codes(8, 256, 128))]
    call = (
        'QMoE<k = 2, activation_type = "swiglu", swiglu_fusion = 1, normalize_routing_weights = 1>'
    )
    yield microsoft(call, "u4", real(16 * n, 256), real(16 * n, 8), *experts, weight(8, 256))
    table = in_part(fixed(codes(1000, 384))), whole(128 * n, high=1000), weight(1000, 24)
    yield microsoft("GatherBlockQuantized<block_size = 32>", "u4", *table)


def probes(n: int) -> Iterator[Probe]:
    for family in (_elementwise, _products, _weights):
        yield from family(n)
