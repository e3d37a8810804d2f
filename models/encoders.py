"""BERT encoders, with published or random weights."""

from typing import Any

import torch
from transformers import BertConfig, BertModel

from . import samples
from .export import Network, fields
from .request import Request

REPOSITORIES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert-base": "google-bert/bert-base-uncased",
}

# How each differs from BertConfig's defaults, which are BERT-base's.
SIZES: dict[str, dict[str, Any]] = {
    "minilm": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    "bert-base": {},
    "bert-tiny": {
        "vocab_size": 1000,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 256,
    },
}


@torch.no_grad()
def _randomise(model: torch.nn.Module) -> None:
    """Weights under which a mistake shows: uneven attention, and no two biases or norms alike."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            # Small branches keep tokens distinct, where large ones would average them by the end.
            gain = 0.4 if name.endswith("output.dense") else 1.2
            module.weight.normal_(0, gain / module.in_features**0.5)
            module.bias.normal_(0, 0.05)
        elif isinstance(module, torch.nn.LayerNorm):
            module.weight.uniform_(0.8, 1.2)
            module.bias.normal_(0, 0.05)


def bert(request: Request) -> Network:
    model: torch.nn.Module
    if request.random:
        torch.manual_seed(0)
        config = BertConfig(**SIZES[request.name])
        model = BertModel(config)
        _randomise(model)
        feeds = samples.random_token_feeds(config.vocab_size, request)
    else:
        model = BertModel.from_pretrained(REPOSITORIES[request.name])
        feeds = samples.sentence_feeds(REPOSITORIES[request.name], request)
    dynamic = {name: {0: "batch", 1: "sequence"} for name in feeds[0]}
    outputs = ["last_hidden_state", "pooler_output"]
    return Network(model.eval(), fields(*outputs), outputs, feeds, dynamic)
