"""Convolutional networks other than ResNets."""

import timm
import torch
import torchvision
from torch import nn

from . import samples
from .export import Network
from .request import Request
from .resnets import calibrate, classify

UNET_WIDTHS = (32, 64, 128, 256, 512)
TIMM_NAMES = {
    "efficientnet-b0": "efficientnet_b0.ra_in1k",
    "mobilenet-v2": "mobilenetv2_100.ra_in1k",
    "mobilenet-v3-timm": "mobilenetv3_large_100.ra_in1k",
}


def _network(model: nn.Module, side: int, request: Request) -> Network:
    feeds = samples.photograph_feeds(side, request)
    return Network(model.eval(), classify, ["logits"], feeds, {"pixel_values": {0: "batch"}})


def from_timm(request: Request) -> Network:
    return _network(timm.create_model(TIMM_NAMES[request.name], pretrained=True), 224, request)


def _boxes(model: nn.Module, pixel_values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return (model(pixel_values)[0],)


@torch.no_grad()
def yolo(request: Request) -> Network:
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    model = DetectionModel("yolo11n.yaml", verbose=False)
    calibrate(model, [])
    feeds = samples.photograph_feeds(640, request)[:1]
    return Network(model.eval().fuse(verbose=False), _boxes, ["boxes"], feeds, {})


@torch.no_grad()
def mobilenet(request: Request) -> Network:
    torch.manual_seed(0)
    model = torchvision.models.mobilenet_v3_large()
    blocks = [block for block in model.features if getattr(block, "use_res_connect", False)]
    calibrate(model, [block.block[-1][1] for block in blocks])
    return _network(model, 224, request)


@torch.no_grad()
def convnext(request: Request) -> Network:
    torch.manual_seed(0)
    # The stock layer scale of 1e-6 would hide any mistake within a block.
    return _network(torchvision.models.convnext_tiny(layer_scale=0.5), 224, request)


def _two_convolutions(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (inputs, outputs):
        layers += [nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """One level, with all the coarser ones inside it."""

    def __init__(self, inputs: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        own, coarser = widths[:2]
        self.before = _two_convolutions(inputs, own)
        inner = UNet(own, widths[1:]) if len(widths) > 2 else _two_convolutions(own, coarser)
        self.detour = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(coarser, own, 2, 2))
        self.after = _two_convolutions(2 * own, own)

    def forward(self, picture: torch.Tensor) -> torch.Tensor:
        fine = self.before(picture)
        merged: torch.Tensor = self.after(torch.cat([fine, self.detour(fine)], 1))
        return merged


def unet(request: Request) -> Network:
    torch.manual_seed(0)
    model = nn.Sequential(UNet(3, UNET_WIDTHS), nn.Conv2d(UNET_WIDTHS[0], 2, 1))
    calibrate(model, [])
    return _network(model, 256, request)
