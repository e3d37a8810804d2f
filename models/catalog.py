"""The models by name, and how a request for one becomes a test folder."""

import math
import pkgutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from . import graphs, layout, reference
from .layout import Feed
from .request import EXPORTERS, Request

if TYPE_CHECKING:
    from .export import Network

CACHE = Path(__file__).parent / "cache"


@dataclass(frozen=True)
class Entry:
    """Makers are named as "module:function", so that only an export needs PyTorch installed."""

    published: str | None = None
    network: str | None = None
    has_random: bool = False
    has_weights: bool = True
    # Only for a model on which ONNX Runtime, with and without its rewrites, disagrees with itself.
    tolerance: float | None = None


CATALOG = {
    "minilm": Entry(published="published:minilm", network="encoders:bert", has_random=True),
    "bert-base": Entry(network="encoders:bert", has_random=True),
    "bert-tiny": Entry(network="encoders:bert", has_random=True, has_weights=False),
    "resnet18": Entry(network="resnets:resnet", has_random=True),
    "resnet50": Entry(network="resnets:resnet", has_random=True),
    "resnet-tiny": Entry(network="resnets:resnet", has_random=True, has_weights=False),
    "mobilenet-v3": Entry(network="convnets:mobilenet", has_random=True, has_weights=False),
    "mobilenet-v3-timm": Entry(network="convnets:from_timm"),
    "mobilenet-v2": Entry(network="convnets:from_timm"),
    "efficientnet-b0": Entry(network="convnets:from_timm"),
    "yolo11n": Entry(network="convnets:yolo", has_random=True, has_weights=False),
    "yolo11n-nms": Entry(network="detectors:yolo", has_random=True, has_weights=False),
    "faster-rcnn": Entry(network="detectors:faster_rcnn", has_random=True, has_weights=False),
    "crnn": Entry(network="detectors:crnn", has_random=True, has_weights=False),
    "ocr-detector": Entry(published="packaged:text_detector"),
    "ocr-recogniser": Entry(published="packaged:text_recogniser"),
    "ocr-orientation": Entry(published="packaged:text_orientation"),
    "silero-vad": Entry(published="packaged:voice_detector"),
    "magika": Entry(published="packaged:file_types"),
    "convnext-tiny": Entry(network="convnets:convnext", has_random=True, has_weights=False),
    "unet": Entry(network="convnets:unet", has_random=True, has_weights=False),
    # A difference in the last bit moves an activation to the next of its 256 levels, and so on
    # through the layers: ONNX Runtime moves by 3.6e-2 when its norms' weights change by one bit.
    "minilm-quantized": Entry(published="published:minilm_quantized", tolerance=5e-2),
    # ONNX Runtime is 6e-5 from itself here, so two correct results can be over 1e-4 apart.
    "piper": Entry(published="published:piper", tolerance=2e-4),
    # Its source takes the angle of near-empty frequency bins, which rounding turns into noise.
    # The whole is held to its shape and to finite values, and its two parts to the usual limit.
    "kokoro": Entry(published="published:kokoro", tolerance=math.inf),
    "kokoro-front": Entry(published="published:kokoro_front"),
    "kokoro-vocoder": Entry(published="published:kokoro_vocoder"),
    "whisper-tiny-encoder": Entry(network="speech:whisper_encoder", has_random=True),
    "whisper-tiny-decoder": Entry(network="speech:whisper_decoder"),
    "wav2vec2": Entry(network="speech:wav2vec2"),
    "distilgpt2": Entry(network="language:distilgpt2"),
    "t5-small": Entry(network="language:t5"),
    "vit-base": Entry(network="vision:vit", has_random=True),
    "detr": Entry(network="vision:detr"),
    "random-forest": Entry(published="forest:random_forest"),
}


def resolve(request: Request) -> Request:
    """`request` with its defaults filled in. Raises ValueError for a form that does not exist."""
    entry = CATALOG[request.name]
    if request.random and not entry.has_random:
        raise ValueError(f"{request.name} has no random form; strip and restore it instead")
    if request.exporter and not entry.network:
        raise ValueError(f"{request.name} comes only as an ONNX file; leave out --exporter")
    random = request.random or not entry.has_weights
    exported = random or not entry.published
    exporter = request.exporter or (EXPORTERS[0] if exported else None)
    convert = request.fp16 and (request.convert or not exporter)
    return replace(request, random=random, exporter=exporter, convert=convert)


def network(request: Request) -> "Network":
    made: Network = pkgutil.resolve_name(f"models.{CATALOG[request.name].network}")(request)
    return made


def _model_and_feeds(request: Request) -> tuple[onnx.ModelProto, list[Feed]]:
    if not request.exporter:
        model, feeds = pkgutil.resolve_name(f"models.{CATALOG[request.name].published}")(request)
        return model, feeds
    from .export import export

    made = network(request)
    return export(made, request.exporter, request.fp16 and not request.convert), made.feeds


def make(request: Request, root: Path) -> str:
    """Writes the resolved `request` under `root`, and returns a line that describes the folder."""
    try:
        model, feeds = _model_and_feeds(request)
    except OSError as error:
        if request.random or not CATALOG[request.name].has_random:
            raise
        cause = str(error).partition("\n")[0]
        print(f"{request.name}: using random weights, as download failed: {cause}", file=sys.stderr)
        return make(resolve(replace(request, random=True)), root)
    if request.convert:
        model = graphs.convert_to_fp16(model)
    folder = root / request.folder_name
    reference.write_folder(folder, model, feeds)
    layout.write_tolerance(folder, CATALOG[request.name].tolerance)
    return f"{folder}: {len(model.graph.node)} nodes: {' '.join(graphs.operators(model))}"
