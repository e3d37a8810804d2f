"""Compiling CUDA kernels ahead of time, on a machine that needs no GPU."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from . import _native
from ._decoder import _generation
from ._errors import InvalidArgument
from ._options import Path, SessionOptions, not_negative
from ._runner import host_inputs
from ._source import Model, Source

Sizes = Mapping[str, int | range | tuple[int, int] | tuple[int, int, int]]


@dataclass(frozen=True)
class Compilation:
    plans: int
    kernels: int
    bytes: int
    depends_on_data: bool
    """Inputs with other contents may need other kernels."""


class CompileSettings(NamedTuple):
    """The file's path, and gx_compile_options."""

    path: bytes
    targets: str
    ranges: tuple[tuple[str, int, int, int], ...]
    outputs: tuple[str, ...]
    scratch: list[object]  # holds what the extension makes of them


def _range(name: str, sizes: int | range | tuple[int, ...]) -> tuple[str, int, int, int]:
    if isinstance(sizes, range):
        return name, sizes.start, sizes.stop - 1, sizes.step
    if not isinstance(sizes, tuple | list):
        return name, operator.index(sizes), operator.index(sizes), 1
    if len(sizes) not in (2, 3):
        raise InvalidArgument(f"the sizes of {name!r} must be (low, high) or (low, high, step)")
    return name, sizes[0], sizes[1], sizes[2] if len(sizes) == 3 else 1


def _settings(
    file: Path, targets: str | Sequence[str], sizes: Sizes | None, outputs: Sequence[str] = ()
) -> CompileSettings:
    if isinstance(outputs, str):
        raise InvalidArgument(f"output_names must be a list, such as [{outputs!r}]")
    return CompileSettings(
        os.fsencode(file),
        targets if isinstance(targets, str) else ",".join(targets),
        tuple(_range(name, given) for name, given in (sizes or {}).items()),
        tuple(outputs),
        [],
    )


def compile_model(
    path_or_bytes: Model,
    file: Path,
    targets: str | Sequence[str],
    sizes: Sizes | None = None,
    sess_options: SessionOptions | None = None,
    *,
    input_feed: Mapping[str, Any] | None = None,
    output_names: Sequence[str] | None = None,
) -> Compilation:
    """Writes the kernels that sessions with these options need, for `SessionOptions.kernel_file`.

    `sizes` has a number, a `range`, or (low, high[, step]) with both ends, for each open size of
    the inputs that are not in `input_feed`. The kernels of the options' own file are kept.
    """
    options = sess_options or SessionOptions()
    model = Source.of(path_or_bytes).load(options._load_settings())
    run = options._run_settings()
    inputs = host_inputs(model, run, input_feed or {})
    settings = _settings(file, targets, sizes, output_names or ())
    return Compilation(*_native.compile_model(model, run, inputs, settings))


def compile_decoder(
    path: Path,
    file: Path,
    targets: str | Sequence[str],
    sizes: Sizes | None = None,
    sess_options: SessionOptions | None = None,
    *,
    batch: int = 1,
    context: int = 0,
    chunk: int = 0,
    kv_cache: str = "contiguous",
    kv_page: int = 0,
    kv_hot: int = 0,
    kv_pool: int = 0,
    ignore_settings: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    no_repeat_ngram_size: int | None = None,
    min_length: int | None = None,
    suppress_tokens: ArrayLike | None = None,
    bias: bool = False,
    logits: bool = False,
    top_logprobs: int = 0,
) -> Compilation:
    """The same for a `Decoder` with these options, and for its `generate` with these settings.

    `bias` says whether there will be one. Only an encoder's "source" takes `sizes`.
    """
    options = sess_options or SessionOptions()
    generation, *_ = _generation(
        None,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        no_repeat_ngram_size=no_repeat_ngram_size,
        min_length=min_length,
        suppress_tokens=suppress_tokens,
        top_logprobs=top_logprobs,
    )
    decoder = (
        os.fsencode(path),
        options._load_settings(),
        options._run_settings(),
        not_negative("batch", batch),
        not_negative("context", context),
        not_negative("chunk", chunk),
        kv_cache,
        not_negative("kv_page", kv_page),
        not_negative("kv_hot", kv_hot),
        not_negative("kv_pool", kv_pool),
        ignore_settings,
    )
    settings = _settings(file, targets, sizes)
    return Compilation(*_native.compile_decoder(decoder, generation, bias, logits, settings))
