"""Writes language models with random weights, as onnxruntime-genai's builder lays them out."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from . import layout
from .decoder_graph import Architecture, Form, Writer
from .decoder_weights import DATA_FILE, WeightFile

CACHE = Path(__file__).resolve().parent / "cache" / "decoders"
# The same weights in float32, with the norms of queries and keys as nodes of their own.
REFERENCE_FILE = "reference.onnx"

ARCHITECTURES = {
    "qwen3-0.6b": Architecture("qwen3", 28, 1024, 16, 8, 128, 3072, 151936, 40960, 1e6, 1e-6),
    "qwen3-8b": Architecture("qwen3", 36, 4096, 32, 8, 128, 12288, 151936, 40960, 1e6, 1e-6, False),
    "llama3.2-1b": Architecture("llama", 16, 2048, 32, 8, 64, 8192, 128256, 131072, 5e5, 1e-5),
    "smollm2-135m": Architecture("llama", 30, 576, 9, 3, 64, 1536, 49152, 8192, 1e5, 1e-5),
    "qwen3-tiny": Architecture("qwen3", 2, 128, 4, 2, 64, 352, 700, 1024, 1e6, 1e-6),
    "llama-tiny": Architecture("llama", 2, 192, 6, 2, 32, 416, 1024, 1024, 5e5, 1e-5, False),
}
FORMS = {
    "int4": Form(True, np.float16, np.float16),
    "fp16": Form(False, np.float16, np.float16),
    "int4fp32": Form(True, np.float32, np.float32),
    "fp32": Form(False, np.float32, np.float32),
}
NAMES = [f"{architecture}-{form}" for architecture in ARCHITECTURES for form in FORMS]


def parse_name(name: str) -> tuple[Architecture, Form]:
    architecture, form = name.rsplit("-", 1)
    return ARCHITECTURES[architecture], FORMS[form]


def _configuration(sizes: Architecture) -> dict[str, Any]:
    decoder = {
        "filename": layout.MODEL_FILE,
        "head_size": sizes.head_size,
        "hidden_size": sizes.hidden,
        "inputs": {
            "input_ids": "input_ids",
            "attention_mask": "attention_mask",
            "past_key_names": "past_key_values.%d.key",
            "past_value_names": "past_key_values.%d.value",
        },
        "outputs": {
            "logits": "logits",
            "present_key_names": "present.%d.key",
            "present_value_names": "present.%d.value",
        },
        "num_attention_heads": sizes.heads,
        "num_hidden_layers": sizes.layers,
        "num_key_value_heads": sizes.cache_heads,
    }
    model = {
        "bos_token_id": 1,
        "context_length": sizes.context,
        "decoder": decoder,
        "eos_token_id": 2,
        "pad_token_id": 2,
        "type": sizes.family,
        "vocab_size": sizes.vocabulary,
    }
    return {"model": model, "search": {"past_present_share_buffer": True}}


def write_folder(folder: Path, sizes: Architecture, form: Form) -> Path:
    forms = {layout.MODEL_FILE: form, REFERENCE_FILE: replace(form, computed=np.float32)}
    with layout.replacing(folder) as draft, open(draft / DATA_FILE, "wb") as file:
        weights = WeightFile(file)
        for name, written in forms.items():
            onnx.save(Writer(sizes, written, weights).model(), draft / name)
        (draft / "genai_config.json").write_text(json.dumps(_configuration(sizes), indent=4))
    return folder


def make(name: str, root: Path, layers: int | None = None) -> Path:
    """The model's folder under `root`, which is written unless it is there."""
    sizes, form = parse_name(name)
    folder = root / (f"{name}-{layers}-layers" if layers else name)
    if folder.exists():
        return folder
    return write_folder(folder, replace(sizes, layers=layers or sizes.layers), form)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models.decoders", description=__doc__)
    choices = f"one of {', '.join(ARCHITECTURES)}, a dash, and one of {', '.join(FORMS)}"
    parser.add_argument("names", nargs="+", choices=NAMES, metavar="NAME", help=choices)
    parser.add_argument("-o", "--output", type=Path, default=CACHE, metavar="DIR")
    parser.add_argument("--layers", type=int, metavar="N", help="in place of the usual count")
    options = parser.parse_args()
    for name in options.names:
        print(make(name, options.output, options.layers), flush=True)


if __name__ == "__main__":
    main()
