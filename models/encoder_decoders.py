"""Exports encoder-decoder models with Optimum, or with onnxruntime-genai's builder."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from . import decoders, layout

WHISPER = "openai/whisper-tiny"
NAMES = ["whisper-tiny-builder", "whisper-tiny-optimum", "flan-t5-small-optimum", "t5-tiny-random"]

# Optimum imports diffusers and timm if it finds them, and they need the newer libraries.
OPTIMUM = """
import sys
sys.modules["diffusers"] = sys.modules["timm"] = None
from optimum.exporters.onnx import main_export
main_export(sys.argv[1], sys.argv[2], task=sys.argv[3], do_validation=False)
"""


def _install_optimum() -> Path:
    folder = Path(__file__).resolve().parents[1] / ".deps" / "optimum"
    if not folder.exists():
        requirements = Path(__file__).with_name("requirements-optimum.txt")
        with layout.replacing(folder) as draft:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", str(draft), "-r", str(requirements)], check=True)
    return folder


def _export_with_optimum(source: str, task: str, folder: Path) -> None:
    environment = os.environ | {"PYTHONPATH": str(_install_optimum())}
    command = [sys.executable, "-c", OPTIMUM, source, str(folder), f"{task}-with-past"]
    subprocess.run(command, check=True, env=environment, stdout=subprocess.DEVNULL)
    for half in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
        (folder / half).unlink()


def _export_with_builder(folder: Path) -> None:
    from huggingface_hub.constants import HF_HUB_CACHE

    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    options = ["-p", "fp32", "-e", "cpu", "-c", HF_HUB_CACHE, "--extra_options", "hf_token=false"]
    command = [*builder, "-m", WHISPER, "-o", str(folder), *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _save_random_t5(folder: str) -> None:
    import torch
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(**sizes, num_layers=1, decoder_start_token_id=0))
    with torch.no_grad():
        # Otherwise the model only repeats its last token.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.5)
    model.save_pretrained(folder)


def make(name: str, root: Path = decoders.CACHE) -> Path:
    """The model's folder under `root`, which is written unless it is there."""
    folder = root / name
    if folder.exists():
        return folder
    with layout.replacing(folder) as draft:
        if name == "whisper-tiny-builder":
            _export_with_builder(draft)
        elif name == "whisper-tiny-optimum":
            _export_with_optimum(WHISPER, "automatic-speech-recognition", draft)
        elif name == "flan-t5-small-optimum":
            _export_with_optimum("google/flan-t5-small", "text2text-generation", draft)
        else:
            with tempfile.TemporaryDirectory() as source:
                _save_random_t5(source)
                _export_with_optimum(source, "text2text-generation", draft)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models.encoder_decoders", description=__doc__)
    parser.add_argument("names", nargs="+", choices=NAMES)
    parser.add_argument("-o", "--output", type=Path, default=decoders.CACHE, metavar="DIR")
    options = parser.parse_args()
    for name in options.names:
        print(make(name, options.output), flush=True)


if __name__ == "__main__":
    main()
