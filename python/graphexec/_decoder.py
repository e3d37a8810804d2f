"""Generating tokens with a language model."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native, _providers, _tensor
from ._errors import InvalidArgument
from ._locks import Lock
from ._options import Path, SessionOptions, not_negative
from ._providers import Provider


@dataclass(frozen=True)
class Token:
    sequence: int
    id: int
    is_end: bool
    logits: NDArray[np.float32] | None
    """The model's, before any penalty, if they were asked for."""
    is_stop: bool = False
    """Whether it completes a stop sequence."""
    logprob: float | None = None
    """The model's, if `top_logprobs` were asked for; NaN for a token that the folder forces."""
    top_logprobs: dict[int, float] | None = None
    """By token id, the likeliest first."""


def _ids(name: str, tokens: ArrayLike) -> NDArray[np.int64]:
    ids = np.asarray(tokens)
    if ids.ndim != 1 or (ids.size > 0 and ids.dtype.kind not in "iu"):
        raise InvalidArgument(f"{name} must be a flat list of integers")
    return ids.astype(np.int64)


def _count(name: str, value: int | None) -> int | None:
    return None if value is None else not_negative(name, operator.index(value))


def _dense_bias(given: ArrayLike | None, count: int) -> bytes | None:
    """A tokenizer's size may differ from the model's `count`. A mask bans what it leaves out."""
    if given is None:
        return None
    array = np.asarray(given)
    is_mask = array.dtype == bool
    if array.ndim != 1 or not (is_mask or array.dtype.kind == "f"):
        raise InvalidArgument(
            f"a bias must be a list of floats or booleans, not {array.dtype} of {array.shape}"
        )
    array = array[:count]
    bias = np.full(count, -np.inf if is_mask else 0, np.float32)
    if is_mask:
        bias[: array.size][array] = 0
    else:
        bias[: array.size] = array
    return bias.tobytes()


def _token(
    sequence: int,
    id: int,
    is_end: bool,
    row: NDArray[np.float32] | None,
    is_stop: bool,
    logprob: float,
    top_ids: NDArray[np.int64] | None,
    top: NDArray[np.float32],
) -> Token:
    if top_ids is None:
        return Token(sequence, id, is_end, row, is_stop)
    ranked = dict(zip(top_ids.tolist(), top.tolist(), strict=True))
    return Token(sequence, id, is_end, row, is_stop, logprob, ranked)


def _opening(
    path: Path,
    sess_options: SessionOptions | None,
    providers: Sequence[Provider] | None,
    *,
    batch: int,
    kv_cache: str,
    context: int = 0,
    chunk: int = 0,
    kv_page: int = 0,
    kv_hot: int = 0,
    kv_pool: int = 0,
    ignore_settings: bool = False,
) -> tuple[Any, ...]:
    """The arguments with which the library opens a decoder or a scheduler."""
    options = sess_options or SessionOptions()
    return (
        os.fsencode(path),
        options._load_settings(),
        _providers.apply(options._run_settings(), _providers.normalize(providers, None)),
        not_negative("batch", batch),
        not_negative("context", context),
        not_negative("chunk", chunk),
        kv_cache,
        not_negative("kv_page", kv_page),
        not_negative("kv_hot", kv_hot),
        not_negative("kv_pool", kv_pool),
        ignore_settings,
    )


def _generation(
    max_tokens: int | None,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    seed: int | None = None,
    repetition_penalty: float | None = None,
    no_repeat_ngram_size: int | None = None,
    min_length: int | None = None,
    suppress_tokens: ArrayLike | None = None,
    bias: object = None,
    stop: Iterable[ArrayLike] = (),
    ignore_end: bool = False,
    logits: bool = False,
    top_logprobs: int = 0,
) -> tuple[Any, ...]:
    """What the library reads a gx_generation from."""
    settings: dict[str, float | bytes | None] = {
        "max_tokens": _count("max_tokens", max_tokens),
        "temperature": temperature,
        "top_k": _count("top_k", top_k),
        "top_p": top_p,
        "min_p": min_p,
        "seed": None if seed is None else operator.index(seed),
        "repetition_penalty": repetition_penalty,
        "no_repeat_ngram_size": _count("no_repeat_ngram_size", no_repeat_ngram_size),
        "min_length": _count("min_length", min_length),
        "top_logprobs": not_negative("top_logprobs", top_logprobs),
    }
    if suppress_tokens is not None:
        settings["suppress_tokens"] = _ids("suppress_tokens", suppress_tokens).tobytes()
    if not (bias is None or callable(bias) or isinstance(bias, Mapping)):
        raise InvalidArgument("bias must be a dict by token id, or a function")
    stops = [_ids("each stop sequence", ids).tobytes() for ids in stop]
    biases = list(bias.items()) if isinstance(bias, Mapping) else []
    return settings, stops, biases, ignore_end, logits


class Decoder:
    """A model, its cache, and `batch` sequences of token ids. Threads take turns with it.

    `path` is an ONNX file with past keys and values, or a folder as onnxruntime-genai or Hugging
    Face lays it out. `context` is the most tokens in a sequence, and `chunk` the most prompt
    tokens in one run; 0 leaves the choice to the model and the library.

    `kv_cache` is "contiguous", "paged", "tiered", "tiered-int8", "tiered-int4" or "basis".
    `kv_page` is the tokens in a page, `kv_hot` the latest that a tiered cache keeps exact, and
    `kv_pool` the most that all pages hold.

    `ignore_settings` keeps `generate` from taking anything from the folder.
    """

    def __init__(
        self,
        path: Path,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        *,
        batch: int = 1,
        context: int = 0,
        chunk: int = 0,
        kv_cache: str = "contiguous",
        kv_page: int = 0,
        kv_hot: int = 0,
        kv_pool: int = 0,
        ignore_settings: bool = False,
    ) -> None:
        self._batch = not_negative("batch", batch) or 1
        opening = _opening(
            path,
            sess_options,
            providers,
            batch=self._batch,
            context=context,
            chunk=chunk,
            kv_cache=kv_cache,
            kv_page=kv_page,
            kv_hot=kv_hot,
            kv_pool=kv_pool,
            ignore_settings=ignore_settings,
        )
        self._handle = _native.open_decoder(*opening)
        self._lock = Lock()
        self._is_busy = False

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            if self._is_busy:
                raise InvalidArgument(
                    "on_token cannot change the decoder, nor can a child that was forked while it "
                    "was busy; return False to stop it"
                )
            self._is_busy = True
            try:
                yield
            finally:
                self._is_busy = False

    def _checked(self, sequence: int) -> int:
        if not 0 <= sequence < self._batch:
            raise InvalidArgument(f"there is no sequence {sequence}: the batch has {self._batch}")
        return operator.index(sequence)

    def append(self, tokens: ArrayLike, sequence: int = 0) -> None:
        ids = _ids("tokens", tokens)
        with self._changing():
            _native.append_tokens(self._handle, self._checked(sequence), ids)

    def append_embeddings(
        self,
        embeddings: ArrayLike,
        sequence: int = 0,
        *,
        tokens: ArrayLike | None = None,
        positions: ArrayLike | None = None,
    ) -> None:
        """Adds tokens that the model reads as these rows, such as an image's features.

        `tokens` are the ids that stand for them, or else zeros. For M-RoPE, `positions` is
        [axes, count], from 0 for the first of these; later tokens go on from the greatest.
        """
        rows = np.asarray(embeddings)
        ids = None if tokens is None else _ids("tokens", tokens)
        if ids is not None and ids.shape != rows.shape[-2:-1]:
            raise InvalidArgument(f"{ids.size} tokens do not fit embeddings of shape {rows.shape}")
        with self._changing():
            _native.append_embeddings(
                self._handle,
                self._checked(sequence),
                None if ids is None else _tensor.from_array(ids),
                _tensor.from_array(rows),
                None if positions is None else _tensor.from_array(np.asarray(positions)),
            )

    @property
    def source_shape(self) -> tuple[int, ...] | None:
        """What the encoder reads for a sequence, with -1 for an open size; None without one."""
        return _native.source_shape(self._handle)

    def set_source(self, source: ArrayLike, sequence: int = 0) -> None:
        """Empties a sequence, and gives it what the encoder is to read: token ids, or features."""
        tensor = _tensor.from_array(np.asarray(source))
        with self._changing():
            _native.set_source(self._handle, self._checked(sequence), tensor)

    def rewind(self, length: int = 0, sequence: int = 0) -> None:
        """Keeps only the first `length` tokens, and what is cached of them."""
        with self._changing():
            _native.rewind(
                self._handle,
                self._checked(sequence),
                not_negative("length", operator.index(length)),
            )

    def fork(self, source: int, target: int) -> None:
        """Makes one sequence a copy of another. In a paged cache they share their common start."""
        with self._changing():
            _native.fork(self._handle, self._checked(source), self._checked(target))

    def tokens(self, sequence: int = 0) -> list[int]:
        """All of a sequence so far."""
        with self._lock:
            return _native.tokens(self._handle, self._checked(sequence))

    def generate(
        self,
        max_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float | None = None,
        no_repeat_ngram_size: int | None = None,
        min_length: int | None = None,
        suppress_tokens: ArrayLike | None = None,
        bias: Mapping[int, float] | Callable[[int], ArrayLike | None] | None = None,
        stop: Iterable[ArrayLike] = (),
        ignore_end: bool = False,
        logits: bool = False,
        top_logprobs: int = 0,
        on_token: Callable[[Token], bool | None] | None = None,
    ) -> list[list[int]]:
        """Continues every sequence until it ends or has `max_tokens` more, and gives the new ids.

        A setting that is None comes from the model's folder. A `temperature` of 0 is greedy; any
        other samples, as do `top_k`, `top_p` and `min_p`. Only a `seed` makes a draw repeat.

        `bias` is added to the logits, by token id. A function is asked before each token of a
        sequence, whose number it gets, for floats to add, a boolean mask of what is allowed, or
        None. A sequence stops once its new tokens end with one of the lists in `stop`.

        `on_token` sees each as it is made, and returns False to stop. After an exception the
        sequences hold the tokens delivered so far.
        """
        made: list[list[int]] = [[] for _ in range(self._batch)]
        if max_tokens == 0:
            return made

        def deliver(sequence: int, id: int, *members: Any) -> bool:
            made[sequence].append(id)
            answer = on_token(_token(sequence, id, *members)) if on_token else None
            return answer is None or bool(answer)

        on_bias = None
        if callable(bias):

            def on_bias(sequence: int, count: int) -> bytes | None:
                return _dense_bias(bias(sequence), count)

        asked = _generation(
            max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seed=seed,
            repetition_penalty=repetition_penalty,
            no_repeat_ngram_size=no_repeat_ngram_size,
            min_length=min_length,
            suppress_tokens=suppress_tokens,
            bias=bias,
            stop=stop,
            ignore_end=ignore_end,
            logits=logits,
            top_logprobs=top_logprobs,
        )
        with self._changing():
            _native.generate(self._handle, deliver, on_bias, asked)
        return made

    def cancel(self) -> None:
        """Makes a running `generate` raise Cancelled. Any thread may call it."""
        _native.cancel_decoder(self._handle)
