"""The PyTorch peer: torch.compile for fixed shapes, replayed as a CUDA graph."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.optimization import fuse

from models import workers
from models.export import Positional, to_tensors
from models.layout import Array

from . import serving, timing
from .case import Case

Tensors = tuple[torch.Tensor, ...]


def _prepare(case: Case, device: str) -> tuple[torch.nn.Module, Tensors]:
    network = case.network()
    dtype = torch.float16 if case.request.fp16 else torch.float32
    inputs = tuple(tensor.to(device) for tensor in to_tensors(network.feeds[0], dtype))
    if any(isinstance(module, torch.nn.BatchNorm2d) for module in network.module.modules()):
        network.module = fuse(network.module)
    if inputs[0].dim() == 4:
        network.module.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
        inputs = tuple(tensor.contiguous(memory_format=torch.channels_last) for tensor in inputs)
    return Positional(network).to(device, dtype), inputs


def capture(forward: Callable[[], Tensors]) -> tuple[Callable[[], object], Tensors]:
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


def _compile(case: Case, module: torch.nn.Module) -> Callable[..., Tensors]:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = case.precision != "fp32"
    torch.backends.cuda.matmul.allow_tf32 = case.precision == "tf32"
    # A process compiles one case, so nothing is left of another's shapes. A break in the graph
    # would slow the peer unseen: fullgraph makes it an error.
    compiled: Callable[..., Tensors] = torch.compile(module, dynamic=False, fullgraph=True)
    return compiled


def steps(case: Case) -> Iterator[Any]:
    """Yields the device's name with the outputs, then the median time."""
    on_gpu = torch.cuda.is_available()
    module, inputs = _prepare(case, "cuda" if on_gpu else "cpu")
    compiled = _compile(case, module)

    def forward() -> Tensors:
        return compiled(*inputs)

    run, outputs = capture(forward) if on_gpu else (forward, forward())
    device = torch.cuda.get_device_name() if on_gpu else "CPU"
    yield device, [output.cpu().numpy() for output in outputs]
    if not on_gpu:
        torch.set_num_threads(workers.cores())
    yield timing.median_ms(run)


def serving_steps(case: Case) -> Iterator[Any]:
    """Yields the output for its bucket's first request, then the time of each of its requests."""
    longest = case.request.length
    assert longest
    encoder = case.network().module.to("cuda", torch.float16).eval()
    compiled = _compile(case, encoder)
    # The ids and the mask travel together, and the copies are part of the graph.
    sent = torch.ones(2, longest, dtype=torch.int64, pin_memory=True)
    shape = (1, longest, encoder.config.hidden_size)
    received = torch.empty(shape, dtype=torch.float16, pin_memory=True)

    def forward() -> Tensors:
        ids, mask = sent.to("cuda", non_blocking=True).split(1)
        hidden = compiled(input_ids=ids, attention_mask=mask)[0]
        return (received.copy_(hidden, non_blocking=True),)

    replay, _ = capture(forward)
    padded, result = sent.numpy(), received.numpy()

    def serve(ids: Array) -> Array:
        padded[:] = 0
        padded[0, : ids.size] = ids[0]
        padded[1, : ids.size] = 1
        replay()
        own: Array = result[:, : ids.size].copy()
        return own

    all_ids = serving.requests(longest)
    yield serve(all_ids[0])
    yield serving.time_each(serve, all_ids)
