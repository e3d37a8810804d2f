"""Models whose authors publish an ONNX file."""

import onnx
from huggingface_hub import hf_hub_download

from . import samples
from .layout import Feed
from .request import Request

Published = tuple[onnx.ModelProto, list[Feed]]

MINILM = "Xenova/all-MiniLM-L6-v2"


def _download(repository: str, file: str) -> onnx.ModelProto:
    return onnx.load(hf_hub_download(repository, file))


def minilm(request: Request) -> Published:
    return _download(MINILM, "onnx/model.onnx"), samples.sentence_feeds(MINILM, request)
