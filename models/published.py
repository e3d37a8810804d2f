"""Models whose authors publish an ONNX file."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from . import reference, samples
from .layout import Feed
from .request import Request

Published = tuple[onnx.ModelProto, list[Feed]]

MINILM = "Xenova/all-MiniLM-L6-v2"
PIPER = "rhasspy/piper-voices"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
KOKORO_FEATURES = "/decoder/decoder/decode.3/Div_4_output_0"
KOKORO_PHASES = "/decoder/decoder/generator/m_source/l_sin_gen/Transpose_3_output_0"
KOKORO_SPECTRUM = "/decoder/decoder/generator/Concat_3_output_0"


def _download(repository: str, file: str) -> onnx.ModelProto:
    return onnx.load(hf_hub_download(repository, file))


def _download_json(repository: str, file: str) -> Any:
    return json.loads(Path(hf_hub_download(repository, file)).read_bytes())


def minilm(request: Request) -> Published:
    return _download(MINILM, "onnx/model.onnx"), samples.sentence_feeds(MINILM, request)


def minilm_quantized(request: Request) -> Published:
    return _download(MINILM, "onnx/model_quantized.onnx"), samples.sentence_feeds(MINILM, request)


def _piper_feed(phonemes: str, ids_by_phoneme: dict[str, list[int]]) -> Feed:
    """Piper takes phonemes between ^ and $, with _ after each. Its noise scales are set to 0."""
    ids = [number for symbol in "_".join(f"^{phonemes}$") for number in ids_by_phoneme[symbol]]
    return {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.array([0.0, 1.0, 0.0]),
    }


def piper(_: Request) -> Published:
    ids_by_phoneme = _download_json(PIPER, f"{PIPER_VOICE}.json")["phoneme_id_map"]
    feeds = [_piper_feed(phonemes, ids_by_phoneme) for phonemes in samples.PHONEMES]
    return _download(PIPER, PIPER_VOICE), feeds


def kokoro(_: Request) -> Published:
    """With a made-up voice: any small style vector exercises the same graph."""
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    vocabulary = _download_json(KOKORO, "tokenizer.json")["model"]["vocab"]
    tokens = ([vocabulary[symbol] for symbol in f"${phonemes}$"] for phonemes in samples.PHONEMES)
    speed = np.ones(1, np.float32)
    feeds = [{"input_ids": np.array([ids]), "style": style, "speed": speed} for ids in tokens]
    return _download(KOKORO, "onnx/model.onnx"), feeds


def _part(model: onnx.ModelProto, inputs: list[str], outputs: list[str]) -> onnx.ModelProto:
    """The nodes between two sets of values. Those that are inner ones are float32 of rank 3."""
    outer = {value.name for value in (*model.graph.input, *model.graph.output)}
    whole = onnx.ModelProto()
    whole.CopyFrom(model)
    del whole.graph.value_info[:]
    whole.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * 3)
        for name in (*inputs, *outputs)
        if name not in outer
    )
    return onnx.utils.Extractor(whole).extract_model(inputs, outputs)


def kokoro_front(request: Request) -> Published:
    """Kokoro up to its source of harmonics."""
    model, feeds = kokoro(request)
    return _part(model, list(feeds[0]), [KOKORO_FEATURES, KOKORO_PHASES]), feeds


def kokoro_vocoder(request: Request) -> Published:
    """Kokoro after its source of harmonics, whose spectrum is recorded as an input."""
    model, feeds = kokoro(request)
    recorded = [KOKORO_FEATURES, KOKORO_SPECTRUM]
    before = reference.Reference(_part(model, list(feeds[0]), recorded))
    feeds = [{"style": feed["style"], **before.run(feed)} for feed in feeds]
    return _part(model, list(feeds[0]), ["waveform"]), feeds
