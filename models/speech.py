"""Speech recognisers."""

import numpy as np
import torch
from transformers import (
    Wav2Vec2ForCTC,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from . import samples
from .export import Network, fields
from .layout import Array
from .request import Request

WHISPER = "openai/whisper-tiny"
# Start of transcript, English, transcribe, no timestamps.
WHISPER_PROMPT = (50258, 50259, 50359, 50363)


def _spectrograms(*seconds: float) -> Array:
    sounds = [samples.vowels(length) for length in seconds]
    features = WhisperFeatureExtractor()(sounds, sampling_rate=16000, return_tensors="np")
    spectrograms: Array = features.input_features
    return spectrograms


def whisper_encoder(request: Request) -> Network:
    if request.random:
        torch.manual_seed(0)
        # The configuration's defaults are Whisper-tiny's sizes.
        encoder = WhisperEncoder(WhisperConfig()).eval()
    else:
        encoder = WhisperForConditionalGeneration.from_pretrained(WHISPER).model.encoder
    batches = [(3,) * request.batch] if request.batch else [(3,), (2, 9)]
    feeds = [{"input_features": _spectrograms(*seconds)} for seconds in batches]
    outputs = ["last_hidden_state"]
    return Network(encoder, fields(*outputs), outputs, feeds, {"input_features": {0: "batch"}})


def _decode(model: torch.nn.Module, **inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    # Without a mask the decoder looks for packed sequences, which TorchScript cannot export.
    mask = torch.ones_like(inputs["input_ids"])
    decoded = model.model.decoder(**inputs, attention_mask=mask, use_cache=False)
    return (model.proj_out(decoded.last_hidden_state),)


def whisper_decoder(_: Request) -> Network:
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    with torch.no_grad():
        heard = model.model.encoder(torch.tensor(_spectrograms(2, 9))).last_hidden_state.numpy()
    words = np.random.default_rng(0).integers(200, 5000, (2, 5))
    ids = np.hstack([[WHISPER_PROMPT] * 2, words])
    feeds = [
        {"input_ids": ids[:1, : len(WHISPER_PROMPT)], "encoder_hidden_states": heard[:1]},
        {"input_ids": ids, "encoder_hidden_states": heard},
    ]
    dynamic = {"input_ids": {0: "batch", 1: "sequence"}, "encoder_hidden_states": {0: "batch"}}
    return Network(model, _decode, ["logits"], feeds, dynamic)


def wav2vec2(_: Request) -> Network:
    model = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    sound = samples.vowels(1.4)
    sound = (sound - sound.mean()) / sound.std()
    feeds = [{"input_values": sound[None, :16000]}, {"input_values": sound.reshape(2, -1)}]
    dynamic = {"input_values": {0: "batch", 1: "samples"}}
    return Network(model, fields("logits"), ["logits"], feeds, dynamic)
