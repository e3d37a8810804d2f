"""timm's ResNets, with published or random weights."""

from collections.abc import Iterable

import timm
import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet

from . import samples
from .export import Network
from .request import Request

TINY = "resnet-tiny"


def _tiny() -> torch.nn.Module:
    """ResNet's stem and both kinds of block, with and without a projection, at small widths."""
    model: torch.nn.Module = ResNet(
        (BasicBlock, BasicBlock, Bottleneck, Bottleneck),  # type: ignore[arg-type, unused-ignore]
        layers=(1, 1, 2, 1),
        channels=(64, 32, 16, 24),
        num_classes=10,
    )
    return model


@torch.no_grad()
def calibrate(model: torch.nn.Module, branch_ends: Iterable[torch.nn.BatchNorm2d]) -> None:
    """Gives each batch norm its own scale and bias, and the statistics of real pictures."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.uniform_(0.6, 1.4)
            module.bias.normal_(0.2, 0.2)
            module.momentum = 1.0
    # As in a trained network, a block adds little: large branches would amplify rounding.
    for last in branch_ends:
        last.weight.mul_(0.25)
        last.bias.mul_(0.25)
    model.train()(torch.from_numpy(samples.photographs(4, 128, 128)))


def classify(model: torch.nn.Module, pixel_values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return (model(pixel_values),)


def resnet(request: Request) -> Network:
    torch.manual_seed(0)
    if request.name == TINY:
        model = _tiny()
    else:
        model = timm.create_model(f"{request.name}.a1_in1k", pretrained=not request.random)
    if request.random:
        blocks = [each for each in model.modules() if isinstance(each, BasicBlock | Bottleneck)]
        calibrate(model, [x.bn3 if isinstance(x, Bottleneck) else x.bn2 for x in blocks])
    feeds = samples.photograph_feeds(64 if request.name == TINY else 224, request)
    return Network(model.eval(), classify, ["logits"], feeds, {"pixel_values": {0: "batch"}})
