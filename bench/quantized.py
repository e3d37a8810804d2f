"""8-bit and 4-bit models as ONNX Runtime's quantisers write them, beside its CPU provider."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from models import layout, reference, samples
from models.layout import Array, Feed

from . import cpu, engines
from .case import OURS, Case, Place, Side

CALIBRATION_PICTURES, CHECKED_TOKENS = 4, 16

# A value on the edge of a step moves to the next code, and later layers amplify that. ONNX Runtime
# differs from itself by 0.007 on the ResNets and 0.04 on MobileNetV2 when it fuses, and by 0.23 on
# BERT when its norms' weights move by one bit. So text models also have to pass `gx check`.
RESNET_LIMIT, MOBILENET_LIMIT, TEXT_LIMIT = 0.02, 0.08, 0.35


@dataclass(frozen=True)
class Recipe:
    """Weights are signed. With no `form`, activations are quantised as the model runs."""

    form: QuantFormat | None = None
    activations: QuantType = QuantType.QUInt8
    per_channel: bool = False
    operators: Sequence[str] | None = None
    has_4_bits: bool = False  # weights alone, in blocks


DYNAMIC = Recipe()
QDQ_SIGNED = Recipe(QuantFormat.QDQ, QuantType.QInt8, per_channel=True)
QDQ_UNSIGNED = Recipe(QuantFormat.QDQ, per_channel=True)
QOPERATOR = Recipe(QuantFormat.QOperator)
# Quantising all its operators, norms and masks included, leaves an encoder with noise.
QDQ_MATMULS = Recipe(QuantFormat.QDQ, operators=["MatMul"])

ROWS = {
    "resnet18-qdq": ("ResNet-18, QDQ, int8", "resnet18", QDQ_SIGNED, RESNET_LIMIT),
    "resnet18-qoperator": ("ResNet-18, QOperator", "resnet18", QOPERATOR, RESNET_LIMIT),
    "resnet50-qdq": ("ResNet-50, QDQ, uint8", "resnet50", QDQ_UNSIGNED, RESNET_LIMIT),
    "mobilenet-v2-qdq": ("MobileNetV2, QDQ, int8", "mobilenet-v2", QDQ_SIGNED, MOBILENET_LIMIT),
    "mobilenet-v2-qoperator": (
        "MobileNetV2, QOperator",
        "mobilenet-v2",
        QOPERATOR,
        MOBILENET_LIMIT,
    ),
    "minilm-dynamic": ("MiniLM, dynamic", "minilm", DYNAMIC, TEXT_LIMIT),
    "minilm-qdq": ("MiniLM, QDQ", "minilm", QDQ_MATMULS, TEXT_LIMIT),
    "minilm-int4": (
        "MiniLM, 4-bit weights",
        "minilm",
        Recipe(has_4_bits=True),
        reference.FLOAT32_TOLERANCE,
    ),
    "bert-base-dynamic": ("BERT-base, dynamic", "bert-base", DYNAMIC, TEXT_LIMIT),
}


class _Samples(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feed: Feed) -> None:
        feeds = [feed]
        if "pixel_values" in feed:
            pictures = samples.photographs(CALIBRATION_PICTURES, *feed["pixel_values"].shape[2:])
            feeds = [{"pixel_values": picture[None]} for picture in pictures]
        self.feeds: Iterator[Feed] = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


def _quantize(recipe: Recipe, source: Path, target: Path, feed: Feed) -> None:
    if recipe.has_4_bits:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
        logging.getLogger(MatMulNBitsQuantizer.__module__).setLevel(logging.WARNING)
        quantizer.process()
        onnx.save(quantizer.model.model, target)
        return
    if recipe.form is None:
        quantization.quantize_dynamic(source, target, per_channel=recipe.per_channel)
        return
    quantization.quantize_static(
        source,
        target,
        _Samples(feed),
        quant_format=recipe.form,
        op_types_to_quantize=recipe.operators,
        per_channel=recipe.per_channel,
        activation_type=recipe.activations,
    )


def _check_each_kernel(place: Place, feed: Feed) -> None:
    arguments = []
    for name, array in feed.items():
        np.save(place.folder / f"{name}.npy", array[:, :CHECKED_TOKENS])
        arguments += ["-i", f"{name}={place.folder / name}.npy"]
    place.gx.run("check", str(place.model), *arguments, "-b", place.backend)


def write(model: str, recipe: Recipe, place: Place) -> list[Array]:
    """The expected outputs are those of the quantised graph's own nodes, with nothing fused."""
    cpu.write_real_model(model, place)
    feed, target = layout.read_feed(place.data_set), place.folder / "quantized.onnx"
    _quantize(recipe, place.model, target, feed)
    reference.write_folder(place.folder, onnx.load(target), [feed])
    if "input_ids" in feed:
        _check_each_kernel(place, feed)
    return layout.read_outputs(place.data_set)


def rows(threads: int) -> list[Case]:
    sides = [
        Side(OURS, partial(engines.graphexec_session, threads=threads)),
        Side("onnxruntime", partial(engines.onnxruntime_session, threads=threads)),
    ]
    return [
        Case(name, title, partial(write, model, recipe), sides, "cpu", limit)
        for name, (title, model, recipe, limit) in ROWS.items()
    ]
