"""The PyTorch peer: torch.compile for fixed shapes, replayed as a CUDA graph."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.optimization import fuse

from models import workers
from models.export import Positional, to_tensors

from . import timing
from .case import Case

Tensors = tuple[torch.Tensor, ...]


def _prepare(case: Case, device: str) -> tuple[torch.nn.Module, Tensors]:
    network = case.network()
    dtype = torch.float16 if case.request.fp16 else torch.float32
    inputs = tuple(tensor.to(device) for tensor in to_tensors(network.feeds[0], dtype))
    if any(isinstance(module, torch.nn.BatchNorm2d) for module in network.module.modules()):
        network.module = fuse(network.module).to(memory_format=torch.channels_last)
        inputs = tuple(tensor.contiguous(memory_format=torch.channels_last) for tensor in inputs)
    return Positional(network).to(device, dtype), inputs


def _capture(forward: Callable[[], Tensors]) -> tuple[Callable[[], object], Tensors]:
    """A function that replays `forward` and waits, and the tensors that it fills."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    # Compiling and cuDNN's search for algorithms must be over before the recording starts.
    with torch.cuda.stream(stream):
        for _ in range(3):
            forward()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        outputs = forward()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    # What is compared must come from the recording, not be left over from warming up.
    for output in outputs:
        output.zero_()
    replay()
    return replay, outputs


def steps(case: Case) -> Iterator[Any]:
    """Yields the device's name with the outputs, then the median time."""
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    # gx gives a float32 model float32 accuracy, so the peer must too. fp16 is not affected.
    torch.backends.cudnn.allow_tf32 = case.request.fp16
    on_gpu = torch.cuda.is_available()
    module, inputs = _prepare(case, "cuda" if on_gpu else "cpu")
    # A process compiles one case, so nothing is left of another's shapes. A break in the graph
    # would slow the peer unseen: fullgraph makes it an error.
    compiled = torch.compile(module, dynamic=False, fullgraph=True)

    def forward() -> Tensors:
        results: Tensors = compiled(*inputs)
        return results

    run, outputs = _capture(forward) if on_gpu else (forward, forward())
    device = torch.cuda.get_device_name() if on_gpu else "CPU"
    yield device, [output.cpu().numpy() for output in outputs]
    if not on_gpu:
        torch.set_num_threads(workers.cores())
    yield timing.median_ms(run)
