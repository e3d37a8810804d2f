"""The PyTorch peer for decoding: a plain module with a static cache and merged projections,
compiled for fixed shapes and replayed as a CUDA graph."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from models import compare
from models.decoder_weights import DATA_FILE
from models.program import Failure

from . import decoding, pytorch
from .case import Figures, Place, Ready
from .decoding import LIMIT, TIMED_TOKENS, Decoding
from .pytorch import Tensors
from .runner import expected_outputs

Read = Callable[[str], torch.Tensor]


def _reader(folder: Path, device: str) -> Read:
    """Reads the file's float16 weights, with matrices turned the way PyTorch keeps them."""
    weights = decoding.weights(folder)

    def read(name: str) -> torch.Tensor:
        place = {entry.key: entry.value for entry in weights[name].external_data}
        count, offset = int(place["length"]) // 2, int(place["offset"])
        array = np.fromfile(folder / DATA_FILE, np.float16, count, offset=offset)
        tensor = torch.from_numpy(array).to(device).view(*weights[name].dims)
        return tensor.T.contiguous() if "MatMul" in name else tensor

    return read


def _norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype) * weight


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Layer(torch.nn.Module):
    def __init__(self, case: Decoding, read: Read) -> None:
        super().__init__()
        self.sizes = sizes = case.sizes
        gate_up = [read(f"mlp.{part}_proj.MatMul.weight") for part in ("gate", "up")]
        buffers = {
            "attention_norm": read("input_layernorm.weight"),
            "qkv": read("attn.qkv_proj.MatMul.weight"),
            "out": read("attn.o_proj.MatMul.weight"),
            "perceptron_norm": read("post_attention_layernorm.weight"),
            "gate_up": torch.cat(gate_up),
            "down": read("mlp.down_proj.MatMul.weight"),
        }
        if sizes.family == "qwen3":
            buffers |= {f"{part}_norm": read(f"attn.{part}_norm.layernorm.weight") for part in "qk"}
        shape = (1, sizes.cache_heads, case.prompt, sizes.head_size)
        buffers |= {name: buffers["qkv"].new_zeros(shape) for name in ("keys", "values")}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(
        self, x: torch.Tensor, positions: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> torch.Tensor:
        sizes = self.sizes
        packed = functional.linear(_norm(x, self.attention_norm, sizes.epsilon), self.qkv)
        q, k, v = (
            part.unflatten(-1, (-1, sizes.head_size)).transpose(1, 2)
            for part in packed.split(sizes.widths, -1)
        )
        if sizes.family == "qwen3":
            q, k = _norm(q, self.q_norm, sizes.epsilon), _norm(k, self.k_norm, sizes.epsilon)
        self.keys.index_copy_(2, positions, _rotate(k, cos, sin))
        self.values.index_copy_(2, positions, v)
        # The cache is exactly full, so the peer needs no mask and gets its fastest kernel.
        mixed = functional.scaled_dot_product_attention(
            _rotate(q, cos, sin), self.keys, self.values, is_causal=x.shape[1] > 1, enable_gqa=True
        )
        x = x + functional.linear(mixed.transpose(1, 2).flatten(2), self.out)
        normed = _norm(x, self.perceptron_norm, sizes.epsilon)
        gate, up = functional.linear(normed, self.gate_up).chunk(2, -1)
        return x + functional.linear(functional.silu(gate) * up, self.down)


class Decoder(torch.nn.Module):
    def __init__(self, case: Decoding, read: Read) -> None:
        super().__init__()
        self.sizes = sizes = case.sizes

        def read_layer(index: int) -> Read:
            return lambda name: read(f"model.layers.{index}.{name}")

        self.layers = torch.nn.ModuleList(Layer(case, read_layer(i)) for i in range(sizes.layers))
        head = read("lm_head.MatMul.weight")
        self.register_buffer("head", head)
        self.register_buffer("words", head if sizes.is_tied else read("model.embed_tokens.weight"))
        self.register_buffer("norm", read_layer(sizes.layers)("final_norm_layernorm.weight"))
        self.register_buffer("cos", read("cos_cache"))
        self.register_buffer("sin", read("sin_cache"))

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> Tensors:
        """The last token's logits, and the likeliest next token."""
        x, cos, sin = self.words[tokens], self.cos[positions], self.sin[positions]
        for layer in self.layers:
            x = layer(x, positions, cos, sin)
        logits = functional.linear(_norm(x[:, -1], self.norm, self.sizes.epsilon), self.head)
        return logits, logits.argmax(-1)


def peer(case: Decoding, place: Place) -> Ready:
    pytorch.configure()
    device = pytorch.device_for(place)
    tokens = torch.tensor([case.tokens(case.prompt)], device=device)
    positions = torch.arange(case.prompt, device=device)
    module = Decoder(case, _reader(case.folder(place), device))
    compiled = torch.compile(module, dynamic=False, fullgraph=True)

    def replay(first: int) -> pytorch.Replay:
        inputs = tokens[:, first:].clone(), positions[first:].clone()
        return pytorch.Replay(lambda: compiled(*inputs), device)

    # The step takes the prompt's last token again, so both give the first of the expected logits.
    prompt, step = replay(0), replay(case.prompt - 1)
    outputs = pytorch.arrays([prompt.outputs[0][0], step.outputs[0][0]])
    outcome = compare.judge(
        [x.astype(np.float32) for x in outputs], expected_outputs(place)[:1] * 2, LIMIT
    )
    if outcome.complaint:
        raise Failure(f"wrong: {outcome.complaint}")

    def measure() -> Figures:
        # Like ours, a step starts without waiting for the host to see the one before.
        return {"ms": step.median_ms(calls=TIMED_TOKENS), "prompt_ms": prompt.median_ms()}

    return Ready(None, measure, pytorch.VERSION)


def attention(case: Decoding, place: Place) -> Ready:
    """One layer's attention of a step, on random keys and values."""
    sizes, device = case.sizes, pytorch.device_for(place)
    queries = torch.randn(1, sizes.heads, 1, sizes.head_size, device=device).half()
    # Each layer has a cache of its own, or it would stay in L2.
    shape = (4, 2, 1, sizes.cache_heads, case.prompt + TIMED_TOKENS, sizes.head_size)
    layers = [layer.unbind() for layer in torch.randn(shape, device=device).half()] * 4

    def forward() -> Tensors:
        attend = functional.scaled_dot_product_attention
        return tuple(attend(queries, keys, values, enable_gqa=True) for keys, values in layers)

    replay = pytorch.Replay(forward, device)
    return Ready(None, lambda: {"ms": replay.median_ms() / len(layers)}, pytorch.VERSION)
