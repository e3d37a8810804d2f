"""Language models with their published weights."""

import numpy as np
import torch
from transformers import DynamicCache, GPT2LMHeadModel, T5ForConditionalGeneration

from . import samples
from .export import Network, fields, to_tensors
from .layout import Array, Feed
from .request import Request

DISTILGPT2 = "distilbert/distilgpt2"
T5 = "google-t5/t5-small"


def _cache_names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def _step(model: torch.nn.Module, **inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    past = [
        inputs.pop(name) for name in _cache_names("past_key_values", model.config.num_hidden_layers)
    ]
    cache = DynamicCache()
    for layer in range(model.config.num_hidden_layers):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    logits = model(**inputs, past_key_values=cache, use_cache=True).logits
    return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


@torch.no_grad()
def _continuation(model: torch.nn.Module, ids: Array, cached: int) -> Feed:
    """The inputs that continue `ids` when the first `cached` tokens are in the cache."""
    config = model.config
    batch, length = ids.shape
    names = _cache_names("past_key_values", config.num_hidden_layers)
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    past = [np.zeros((batch, heads, 0, width), np.float32)]
    past *= len(names)
    if cached:
        earlier = _continuation(model, ids[:, :cached], 0)
        inputs = dict(zip(earlier, to_tensors(earlier, torch.float32), strict=True))
        past = [part.numpy() for part in _step(model, **inputs)[1:]]
    return {
        "input_ids": ids[:, cached:],
        "attention_mask": np.ones_like(ids),
        "position_ids": np.tile(np.arange(cached, length), (batch, 1)),
        **dict(zip(names, past, strict=True)),
    }


def with_cache(model: torch.nn.Module, ids: Array) -> Network:
    """A prompt on an empty cache, one further token, and several tokens in a batch."""
    feeds = [
        _continuation(model, ids[:1, :9], 0),
        _continuation(model, ids[:1, :10], 9),
        _continuation(model, ids[:, :8], 5),
    ]
    layers = model.config.num_hidden_layers
    dynamic = {
        "input_ids": {0: "batch", 1: "sequence"},
        "attention_mask": {0: "batch", 1: "total"},
        "position_ids": {0: "batch", 1: "sequence"},
        **{name: {0: "batch", 2: "past"} for name in _cache_names("past_key_values", layers)},
    }
    return Network(model, _step, ["logits", *_cache_names("present", layers)], feeds, dynamic)


def distilgpt2(_: Request) -> Network:
    ids = samples.tokenize(DISTILGPT2, list(samples.SENTENCES[:2]))["input_ids"]
    return with_cache(GPT2LMHeadModel.from_pretrained(DISTILGPT2), ids)


def t5(request: Request) -> Network:
    """Encoder and decoder in one graph. The decoder gets its start token and the source's first."""
    model = T5ForConditionalGeneration.from_pretrained(T5)
    feeds = [
        {
            "input_ids": feed["input_ids"],
            "attention_mask": feed["attention_mask"],
            "decoder_input_ids": np.pad(feed["input_ids"][:, : 3 + 2 * index], ((0, 0), (1, 0))),
        }
        for index, feed in enumerate(samples.sentence_feeds(T5, request))
    ]
    dynamic = {
        "input_ids": {0: "batch", 1: "source"},
        "attention_mask": {0: "batch", 1: "source"},
        "decoder_input_ids": {0: "batch", 1: "target"},
    }
    outputs = ["logits", "encoder_last_hidden_state"]
    return Network(model, fields(*outputs, use_cache=False), outputs, feeds, dynamic)
