"""From a PyTorch module to an ONNX model, through either of PyTorch's exporters."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx
import torch

from .layout import Feed

# What most files from the TorchScript exporter have; the dynamo exporter keeps its own default.
TORCHSCRIPT_OPSET = 17

Call = Callable[..., tuple[torch.Tensor, ...]]


@dataclass
class Network:
    """A module, how to call it, and what to call it with."""

    module: torch.nn.Module
    # Takes the module and the inputs by name, and returns the tensors named by `outputs`.
    call: Call
    outputs: list[str]
    feeds: list[Feed]
    # By input, the names of the axes whose size may vary.
    dynamic: dict[str, dict[int, str]]


def fields(*names: str, **settings: Any) -> Call:
    """A call that passes `settings` too, and picks `names` from a transformers model's result."""

    def call(model: torch.nn.Module, **inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = model(**inputs, **settings)
        return tuple(result[name] for name in names)

    return call


class Positional(torch.nn.Module):
    """A network as the exporters and the compiler like it: tensors in, tensors out."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model = network.module
        self.call = network.call
        self.names = list(network.feeds[0])
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.call(self.model, **dict(zip(self.names, inputs, strict=True)))


def to_tensors(feed: Feed, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    tensors = (torch.tensor(array) for array in feed.values())
    return tuple(tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors)


def _example(network: Network) -> Feed:
    """The feed to trace with. The dynamo exporter takes an axis of size 1 for a constant."""
    feed = dict(network.feeds[-1])
    for name, axes in network.dynamic.items():
        for axis in axes:
            if feed[name].shape[axis] == 1:
                feed[name] = feed[name].repeat(2, axis)
    return feed


def _torchscript(network: Network, dtype: torch.dtype, **names: Any) -> onnx.ModelProto:
    if dtype == torch.float16 and hasattr(network.module, "set_attn_implementation"):
        # This exporter gives scaled_dot_product_attention a float32 mask whatever the module's
        # type, and the file that results is ill-typed.
        network.module.set_attn_implementation("eager")
    file: Any = io.BytesIO()
    torch.onnx.export(
        Positional(network),
        to_tensors(network.feeds[-1], dtype),
        file,
        dynamo=False,
        opset_version=TORCHSCRIPT_OPSET,
        dynamic_axes=network.dynamic,
        **names,
    )
    return onnx.load_from_string(file.getvalue())


def _dynamo(network: Network, dtype: torch.dtype, **names: Any) -> onnx.ModelProto:
    shapes = tuple(network.dynamic.get(name, {}) for name in network.feeds[0])
    program = torch.onnx.export(
        Positional(network),
        to_tensors(_example(network), dtype),
        dynamo=True,
        dynamic_shapes=(shapes,) if network.dynamic else None,
        verbose=False,
        **names,
    )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    return model


def export(network: Network, exporter: str, fp16: bool) -> onnx.ModelProto:
    """Exports `network`, whose module is left in the chosen precision."""
    dtype = torch.float16 if fp16 else torch.float32
    network.module.to(dtype)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        write = _dynamo if exporter == "dynamo" else _torchscript
        model = write(
            network, dtype, input_names=list(network.feeds[0]), output_names=network.outputs
        )
    # Widening for the expected outputs would hide a mix of float types that no runtime accepts.
    onnx.checker.check_model(model, full_check=True)
    return model
