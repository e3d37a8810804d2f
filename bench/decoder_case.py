"""A language model in the benchmark: its tokens, its expected logits and its sizes."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from models import decoders, layout, reference
from models.decoder_graph import Architecture
from models.layout import Array

CHECKED_STEPS = 32


@dataclass(frozen=True)
class DecoderCase:
    name: str
    root: Path
    context: int

    @property
    def folder(self) -> Path:
        return self.root / self.name

    @property
    def sizes(self) -> Architecture:
        return decoders.parse_name(self.name)[0]

    def tokens(self, count: int) -> list[int]:
        """The start of one endless random text."""
        random = np.random.default_rng(0)
        return [int(random.integers(self.sizes.vocabulary)) for _ in range(count)]

    def expected_logits(self) -> Array:
        """After the first `context` tokens, and after each of the next CHECKED_STEPS."""
        logits: Array = np.load(self.logits_file)
        return logits

    @property
    def logits_file(self) -> Path:
        return self.folder / f"expected-logits-{self.context}.npy"

    def weights(self) -> dict[str, onnx.TensorProto]:
        model = onnx.load(self.folder / layout.MODEL_FILE, load_external_data=False)
        return {tensor.name: tensor for tensor in model.graph.initializer}

    def weight_bytes(self, streamed_only: bool = False) -> int:
        """A step streams all weights but the tables of which it looks up one row."""
        tables = ("cos_cache", "sin_cache", "model.embed_tokens.weight") if streamed_only else ()
        return sum(
            math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            for name, tensor in self.weights().items()
            if name not in tables
        )

    def cache_bytes(self, tokens: int) -> int:
        sizes, form = decoders.parse_name(self.name)
        return tokens * sizes.layers * sum(sizes.widths[1:]) * np.dtype(form.computed).itemsize


def whole_sequence_logits(path: Path, sizes: Architecture, tokens: list[int]) -> Array:
    """ONNX Runtime's logits after each token, from one run with no past."""
    session = reference.open_session(path)
    empty = np.zeros((1, sizes.cache_heads, 0, sizes.head_size), np.float32)
    feed = {port.name: empty for port in session.get_inputs()}
    feed["input_ids"] = np.array([tokens])
    feed["attention_mask"] = np.ones((1, len(tokens)), np.int64)
    logits: Array = session.run(["logits"], feed)[0][0]
    return logits


def write_expected_logits(case: DecoderCase) -> Iterator[None]:
    """The one step of a Remote."""
    tokens = case.tokens(case.context + CHECKED_STEPS)
    logits = whole_sequence_logits(case.folder / decoders.REFERENCE_FILE, case.sizes, tokens)
    draft = case.folder / "draft.npy"
    np.save(draft, logits[case.context - 1 :])
    os.replace(draft, case.logits_file)
    yield
