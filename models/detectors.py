"""Detectors with their post-processing, and a text recogniser with recurrent layers.

Their weights are random. Each head is scaled on a photograph, so that as many boxes pass its
threshold as would with trained weights.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torchvision
from torch import nn

from . import convnets, samples
from .export import Network
from .request import Request
from .resnets import calibrate, classify

YOLO_CONFIDENCE, YOLO_CANDIDATES = 0.25, 200
RCNN_CONFIDENCE, RCNN_CANDIDATES = 0.05, 200
CRNN_WIDTHS = (64, 128, 256, 256, 512, 512, 512)
CRNN_POOLS = {0: (2, 2), 1: (2, 2), 3: (2, 1), 5: (2, 1)}
CRNN_HIDDEN, CRNN_CLASSES, CRNN_HEIGHT, CRNN_WIDTH = 256, 97, 32, 256


def _standardise(layer: Any, outputs: torch.Tensor, deviation: float) -> torch.Tensor:
    """Gives each channel of `outputs`, which `layer` made, a mean of 0 and this deviation."""
    channels = outputs.transpose(0, 1).flatten(1)
    mean, scale = channels.mean(1), deviation / channels.std(1)
    layer.weight.mul_(scale.view(-1, *[1] * (layer.weight.dim() - 1)))
    layer.bias.sub_(mean).mul_(scale)
    return (channels - mean[:, None]) * scale[:, None]


def _outputs_of(layers: list[Any], model: nn.Module, *inputs: Any) -> list[torch.Tensor]:
    outputs: dict[nn.Module, torch.Tensor] = {}
    hooks = [
        layer.register_forward_hook(lambda own, _, result: outputs.update({own: result}))
        for layer in layers
    ]
    model(*inputs)
    for hook in hooks:
        hook.remove()
    return [outputs[layer] for layer in layers]


def _cut(values: torch.Tensor, count: int) -> float:
    """The level that `count` of the values pass."""
    return float(values.flatten().topk(count + 1).values[-2:].mean())


@torch.no_grad()
def yolo(request: Request) -> Network:
    """As Ultralytics exports it with nms=True: up to 300 rows of box, score and class."""
    from ultralytics.engine.exporter import NMSModel

    plain = convnets.yolo(request)
    model: Any = plain.module
    head = model.model[-1]
    layers = [branch[-1] for branch in head.cv3]
    outputs = _outputs_of(layers, model, torch.from_numpy(plain.feeds[0]["pixel_values"]))
    logits = torch.cat([_standardise(x, y, 1) for x, y in zip(layers, outputs, strict=True)], 1)
    shift = float(torch.logit(torch.tensor(YOLO_CONFIDENCE))) - _cut(
        logits.amax(0), YOLO_CANDIDATES
    )
    for layer in layers:
        layer.bias.add_(shift)
    head.export, head.format, model.task = True, "onnx", "detect"
    settings = SimpleNamespace(
        format="onnx", dynamic=False, agnostic_nms=False, conf=YOLO_CONFIDENCE, iou=0.7, max_det=300
    )
    return Network(NMSModel(model, settings).eval(), classify, ["detections"], plain.feeds, {})


def _detections(model: nn.Module, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
    (found,) = model([image])
    return found["boxes"], found["labels"], found["scores"]


@torch.no_grad()
def faster_rcnn(_: Request) -> Network:
    """torchvision's, on ResNet-50. It enlarges a picture of 480 x 640 to 800 x 1,066."""
    torch.manual_seed(0)
    model = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None)
    body = model.backbone.body
    calibrate(body, [block.bn3 for block in body.modules() if hasattr(block, "bn3")])
    mean, deviation = (
        np.reshape(x, (3, 1, 1)) for x in (samples.IMAGENET_MEAN, samples.IMAGENET_DEVIATION)
    )
    image = (samples.photographs(1, 480, 640)[0] * deviation + mean).astype(np.float32)
    predictor = model.roi_heads.box_predictor
    layers = [predictor.cls_score, predictor.bbox_pred]
    scores, moves = _outputs_of(layers, model.eval(), [torch.from_numpy(image)])
    _standardise(predictor.bbox_pred, moves, 0.5)
    logits = _standardise(predictor.cls_score, scores, 2)[1:]
    # Beside a likely background, a class's probability is about exp(logit - background).
    predictor.cls_score.weight[0] = 0
    predictor.cls_score.bias[0] = _cut(logits, RCNN_CANDIDATES) - np.log(RCNN_CONFIDENCE)
    return Network(model, _detections, ["boxes", "labels", "scores"], [{"image": image}], {})


class Crnn(nn.Module):
    """Convolutions turn a line of text into columns, which two LSTMs read in both directions."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for index, (inputs, width) in enumerate(zip((3, *CRNN_WIDTHS), CRNN_WIDTHS, strict=False)):
            side, padding = (2, 0) if index == len(CRNN_WIDTHS) - 1 else (3, 1)
            self.features.append(nn.Conv2d(inputs, width, side, padding=padding))
            self.features.append(nn.BatchNorm2d(width)).append(nn.ReLU())
            if index in CRNN_POOLS:
                self.features.append(nn.MaxPool2d(CRNN_POOLS[index]))
        self.readers = nn.LSTM(CRNN_WIDTHS[-1], CRNN_HIDDEN, 2, bidirectional=True)
        self.classes = nn.Linear(2 * CRNN_HIDDEN, CRNN_CLASSES)

    def forward(self, line: torch.Tensor) -> torch.Tensor:
        columns = self.features(line)[:, :, 0].permute(2, 0, 1)
        logits: torch.Tensor = self.classes(self.readers(columns)[0])
        return logits


@torch.no_grad()
def crnn(request: Request) -> Network:
    torch.manual_seed(0)
    model = Crnn()
    calibrate(model.features, [])
    feeds = [{"pixel_values": samples.photographs(request.batch or 1, CRNN_HEIGHT, CRNN_WIDTH)}]
    dynamic = {"pixel_values": {0: "batch", 3: "width"}}
    return Network(model.eval(), classify, ["logits"], feeds, dynamic)
