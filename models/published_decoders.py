"""Exports language models from Hugging Face with their caches, in float32 or in 4 bits."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from . import decoders, layout

REPOSITORIES = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
NAMES = [f"{name}-{form}" for name in REPOSITORIES for form in ("fp32", "int4")]


def _export(repository: str, folder: Path) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from . import export, language

    model = AutoModelForCausalLM.from_pretrained(repository)
    model.config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(repository).save_pretrained(folder)
    network = language.with_cache(model.float(), np.arange(20).reshape(2, 10))
    onnx.save(export.export(network, "torchscript", fp16=False), folder / layout.MODEL_FILE)


def _spell_out_gemms(graph: onnx.GraphProto) -> None:
    """ONNX Runtime's quantiser passes over a Gemm, which GPT-2 has for every projection."""
    nodes = []
    for node in graph.node:
        if node.op_type != "Gemm":
            nodes.append(node)
            continue
        product = f"{node.name}/product"
        nodes.append(helper.make_node("MatMul", node.input[:2], [product], product))
        nodes.append(helper.make_node("Add", [product, node.input[2]], node.output, node.name))
    del graph.node[:]
    graph.node.extend(nodes)


def _quantize(source: Path, folder: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    for path in source.glob("*.json"):
        shutil.copy(path, folder)
    model = onnx.load(source / layout.MODEL_FILE)
    _spell_out_gemms(model.graph)
    quantizer = MatMulNBitsQuantizer(model, block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, folder / layout.MODEL_FILE)


def make(name: str, root: Path = decoders.CACHE) -> Path:
    """The model's folder under `root`, which is written unless it is there."""
    model, form = name.rsplit("-", 1)
    folder = root / name
    if not folder.exists():
        with layout.replacing(folder) as draft:
            if form == "int4":
                _quantize(make(f"{model}-fp32", root), draft)
            else:
                _export(REPOSITORIES[model], draft)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m models.published_decoders", description=__doc__
    )
    parser.add_argument("names", nargs="+", choices=NAMES)
    parser.add_argument("-o", "--output", type=Path, default=decoders.CACHE, metavar="DIR")
    options = parser.parse_args()
    for name in options.names:
        print(make(name, options.output), flush=True)


if __name__ == "__main__":
    main()
