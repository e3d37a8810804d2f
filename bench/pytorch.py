"""What PyTorch does for a network: its export, its expected outputs, and the compiled peer."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from models import layout
from models.layout import Array

from . import timing
from .case import Place, Ready

Tensors = tuple[torch.Tensor, ...]
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
VERSION = torch.__version__.partition("+")[0]


class Network(nn.Module):
    """A model with its inputs. `call` takes them both, and returns a tensor or several."""

    def __init__(
        self,
        model: nn.Module,
        *inputs: torch.Tensor,
        call: Callable[..., Any] = lambda model, *inputs: model(*inputs),
        opset: int | None = None,
    ) -> None:
        super().__init__()
        self.model, self.inputs, self.call, self.opset = model, inputs, call, opset
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> Tensors:
        result = self.call(self.model, *inputs)
        return (result,) if isinstance(result, torch.Tensor) else tuple(result)

    def move(self, device: str, dtype: torch.dtype) -> "Network":
        self.to(device, dtype)
        self.inputs = tuple(
            x.to(device, dtype if x.is_floating_point() else x.dtype) for x in self.inputs
        )
        return self


Build = Callable[[], Network]


def device_for(place: Place) -> str:
    return "cuda" if place.backend == "cuda" else "cpu"


def configure(tf32: bool = False) -> None:
    """The seed gives each of a row's processes the same weights and inputs."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32


def arrays(tensors: Sequence[torch.Tensor]) -> list[Array]:
    return [tensor.cpu().contiguous().numpy() for tensor in tensors]


def _dtype(precision: str) -> torch.dtype:
    return torch.float16 if precision == "fp16" else torch.float32


def write(build: Build, precision: str, place: Place) -> list[Array]:
    """Exports at fixed sizes. The expected outputs are of the same weights, run in float32."""
    configure()
    network = build().move("cpu", _dtype(precision))
    names = [f"input_{index}" for index in range(len(network.inputs))]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"input_names": names, "opset_version": network.opset, "verbose": False}
        torch.onnx.export(network, network.inputs, place.model, **options)
    feed = dict(zip(names, arrays(network.inputs), strict=True))
    layout.write_tensors(place.data_set, "input", feed)
    network.move("cuda" if torch.cuda.is_available() else "cpu", torch.float32)
    return arrays(network(*network.inputs))


class Replay:
    """`forward` as a CUDA graph that fills `outputs`. On the CPU it is just called."""

    def __init__(self, forward: Callable[[], Tensors], device: str) -> None:
        # A graph holds addresses only, and `forward` keeps the weights and inputs there alive.
        self.forward = forward
        self.run: Callable[[], object] = forward
        self.wait: Callable[[], object] = lambda: None
        if device == "cuda":
            self._capture()
        else:
            self.outputs = forward()

    def _capture(self) -> None:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # Compiling and cuDNN's search for algorithms must be over before the recording starts.
        with torch.cuda.stream(stream):
            for _ in range(3):
                self.forward()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            self.outputs = self.forward()
        self.run, self.wait = graph.replay, torch.cuda.synchronize
        # What is compared must come from the recording, not be left over from warming up.
        for output in self.outputs:
            output.zero_()
        self.run()
        self.wait()

    def median_ms(self, calls: int = 1) -> float:
        return timing.median_ms(self.run, self.wait, calls)


def _make_channels_last(network: Network) -> None:
    weights = [x.weight for x in network.modules() if isinstance(x, nn.modules.conv._ConvNd)]
    formats = {x.dim(): CHANNELS_LAST[x.dim()] for x in weights if x.dim() in CHANNELS_LAST}
    for tensor in (*weights, *network.inputs):
        if tensor.dim() in formats:
            tensor.data = tensor.data.to(memory_format=formats[tensor.dim()])


def compiled(build: Build, precision: str, place: Place) -> Ready:
    """The peer: torch.compile for fixed shapes, replayed as a CUDA graph."""
    configure(tf32=precision == "tf32")
    torch.backends.cudnn.benchmark = True
    device = device_for(place)
    network = build().move(device, _dtype(precision))
    _make_channels_last(network)
    # Some models install hooks on their first call, which would break the compiled graph.
    network(*network.inputs)
    forward = torch.compile(network, dynamic=False)
    replay = Replay(lambda: forward(*network.inputs), device)
    return Ready(arrays(replay.outputs), lambda: {"ms": replay.median_ms()}, VERSION)
