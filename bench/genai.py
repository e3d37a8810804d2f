"""onnxruntime-genai on CUDA, as the peer and the reference of families.py."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from models import skeletons
from models.layout import Array
from models.program import Failure

from . import families
from .case import Place, Ready


class _Generator:
    """It decodes with a CUDA graph, except where there is an encoder."""

    def __init__(self, name: str, folder: Path) -> None:
        try:
            import onnxruntime_genai
        except ImportError as error:
            raise Failure("this row needs onnxruntime-genai-cuda") from error
        onnxruntime.preload_dlls()
        self.package = onnxruntime_genai
        self.source = families.sound() if families.is_speech(name) else None
        self.context = families.context(name)
        config = self.package.Config(str(folder))
        config.set_provider_option("cuda", "enable_cuda_graph", str(int(self.source is None)))
        self.model = self.package.Model(config)

    def begin(self) -> Any:
        settings = self.package.GeneratorParams(self.model)
        settings.set_search_options(max_length=self.context, min_length=self.context)
        return self.package.Generator(self.model, settings)

    def read_prompt(self, generator: Any, ids: Array) -> None:
        if self.source is None:
            generator.append_tokens(ids.astype(np.int32))
            return
        inputs = self.package.NamedTensors()
        inputs["audio_features"] = self.package.Tensor(self.source[None])
        inputs["input_ids"] = self.package.Tensor(ids[None].astype(np.int32))
        generator.set_inputs(inputs)

    def generate(self, prompt: int, count: int) -> tuple[float, float]:
        generator, ids, times = self.begin(), families.tokens(prompt), []
        start = time.perf_counter()
        self.read_prompt(generator, ids)
        for _ in range(count):
            generator.generate_next_token()
            generator.get_next_tokens()
            times.append(time.perf_counter())
        return 1000 * (times[0] - start), 1000 * (times[-1] - times[0])


def logits(name: str, place: Place) -> list[Array]:
    """Of the model with few layers, after the prompt and after each of a few more tokens. Each is
    from a prompt of its own, since its logits for a token that is appended alone can be off."""
    engine = _Generator(name, families.folder(name + skeletons.SHORT, place))
    first = families.checked_prompt(name)
    ids = families.tokens(first + families.CHECKED_STEPS)
    rows = []
    for end in range(first, len(ids) + 1):
        generator = engine.begin()
        engine.read_prompt(generator, ids[:end])
        rows.append(generator.get_logits().ravel().copy())
    return rows


def peer(name: str, place: Place) -> Ready:
    engine = _Generator(name, families.folder(name, place))
    return Ready(None, families.timer(name, engine), engine.package.__version__)
