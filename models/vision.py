"""Vision transformers."""

import torch
from transformers import DetrForObjectDetection, ViTConfig, ViTForImageClassification

from . import samples
from .export import Network, fields
from .request import Request


def vit(request: Request) -> Network:
    if request.random:
        torch.manual_seed(0)
        model = ViTForImageClassification(ViTConfig(num_labels=1000)).eval()
    else:
        model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    feeds = samples.photograph_feeds(224, request)
    return Network(model, fields("logits"), ["logits"], feeds, {"pixel_values": {0: "batch"}})


def detr(_: Request) -> Network:
    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    feeds = [
        {"pixel_values": samples.photographs(1, 224, 288)},
        {"pixel_values": samples.photographs(2, 160, 200)},
    ]
    outputs = ["logits", "pred_boxes"]
    dynamic = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    return Network(model, fields(*outputs), outputs, feeds, dynamic)
