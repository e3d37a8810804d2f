"""Text in and out of a decoder. It needs the extra `text`: pip install "graphexec[text]"."""

import contextlib
import functools
import os
import pathlib
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
import transformers
from numpy.typing import ArrayLike, NDArray
from tokenizers.decoders import DecodeStream

from ._decoder import Decoder, Token
from ._errors import Error, InvalidArgument, InvalidModel, Unsupported
from ._locks import Lock
from ._options import Path, SessionOptions
from ._providers import Provider
from ._scheduler import Request, Scheduler

__all__ = ["SAMPLE_RATE", "TextModel", "TextRequest", "TextScheduler"]

SAMPLE_RATE = 16000
"""Of the sound that Whisper hears."""

Listener = Callable[[str], bool | None]


def _load_tokenizer(path: Path) -> Any:
    """Hugging Face keeps models in onnx/, below their tokenizer."""
    given = pathlib.Path(os.fsdecode(path)).absolute()
    folder = given if given.is_dir() else given.parent
    for place in (folder, folder.parent) if folder.name == "onnx" else (folder,):
        if any((place / name).exists() for name in ("tokenizer.json", "tokenizer_config.json")):
            return transformers.AutoTokenizer.from_pretrained(place, local_files_only=True)
    raise InvalidModel(f"'{folder}' has no tokenizer.json")


class _Grammar:
    """Follows one answer through a JSON schema."""

    def __init__(self, vocabulary: Any, schema: Mapping[str, Any]) -> None:
        # Given free whitespace, a model may write nothing else.
        spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = llguidance.LLMatcher.grammar_from_json_schema(dict(schema), defaults=spacing)
        self.matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        self._followed = 0
        self._check()

    def _check(self) -> None:
        if self.matcher.is_error():
            raise InvalidArgument(f"the schema cannot be followed: {self.matcher.get_error()}")

    def mask(self, _sequence: int) -> NDArray[np.bool_]:
        allowed = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8) > 0
        self._check()
        return np.asarray(allowed)

    def goes_on_after(self, token: int) -> bool:
        self.matcher.consume_token(token)
        self._followed += 1
        self._check()
        return not self.matcher.is_stopped()

    def follow(self, tokens: Sequence[int]) -> None:
        for token in tokens[self._followed :]:
            if not self.matcher.is_stopped():
                self.goes_on_after(token)

    def mask_after(self, tokens: Sequence[int]) -> NDArray[np.bool_]:
        self.follow(tokens)
        return self.mask(0)

    def check_end(self, text: str) -> None:
        if not self.matcher.is_accepting():
            raise InvalidArgument(
                f"the answer ended before its JSON did; allow more tokens: {text!r}"
            )


class _Answer:
    """Turns tokens into text as they come. `before` are the tokens that the text continues."""

    def __init__(
        self, tokenizer: Any, on_text: Listener | None, before: Sequence[int] = ()
    ) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._stream = DecodeStream(list(before), skip_special_tokens=True)
        self._on_text = on_text
        self.text = ""
        self.is_stopped = False

    def add(self, token: Token) -> bool:
        piece = None if token.is_end else self._stream.step(self._tokenizer, token.id)
        self.text += piece or ""
        if piece and self._on_text:
            wish = self._on_text(piece)
            self.is_stopped = wish is not None and not wish
        return not self.is_stopped


class _Language:
    """A folder's tokenizer, and the lock under which it is used."""

    def __init__(self, path: Path) -> None:
        self.tokenizer = _load_tokenizer(path)
        self._lock = Lock()

    @functools.cached_property
    def _vocabulary(self) -> Any:
        return llguidance.hf.from_tokenizer(self.tokenizer)

    def _encode(self, prompt: str | Sequence[Mapping[str, Any]], template: Any) -> list[int]:
        if isinstance(prompt, str):
            return list(self.tokenizer.encode(prompt))
        if not self.tokenizer.chat_template:
            raise Unsupported("the folder has no chat template; give the prompt as a string")
        text = self.tokenizer.apply_chat_template(
            list(prompt), add_generation_prompt=True, tokenize=False, **template
        )
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def _steer(self, schema: Mapping[str, Any] | None, settings: dict[str, Any]) -> _Grammar | None:
        """Adds the tokenizer's end to `settings`, which the model's configuration may leave out."""
        end = self.tokenizer.eos_token_id
        if end is not None and not settings.get("ignore_end"):
            settings["stop"] = [*settings.get("stop", ()), [end]]
        if schema is not None and settings.get("bias") is not None:
            raise InvalidArgument("a schema takes the place of a bias; give only one")
        return None if schema is None else _Grammar(self._vocabulary, schema)


class TextModel(_Language):
    """A `Decoder` of one sequence, with its folder's tokenizer. Threads take turns with it.

    The arguments are those of `Decoder`.
    """

    def __init__(
        self,
        path: Path,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        **options: Any,
    ) -> None:
        self.decoder = Decoder(path, sess_options, providers, batch=1, **options)
        super().__init__(path)

    def _set_prompt(self, tokens: list[int]) -> None:
        """What the last prompt and its answer share with this one stays in the cache."""
        if self.decoder.source_shape is not None:
            self.decoder.set_source(tokens)
            return
        pairs = zip(self.decoder.tokens(), tokens, strict=False)
        agreements = [*(old == new for old, new in pairs), False]
        common = agreements.index(False)
        self.decoder.rewind(common)
        self.decoder.append(tokens[common:])

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        max_tokens: int | None = None,
        *,
        schema: Mapping[str, Any] | None = None,
        template: Mapping[str, Any] | None = None,
        on_text: Listener | None = None,
        **settings: Any,
    ) -> str:
        """Answers a list of messages, or continues a string; an encoder, if any, reads it instead.

        `template` has more variables for the chat template, such as `tools`. With a `schema`, the
        answer is JSON that follows it. `on_text` sees each piece as it is made, and returns False
        to stop. The `settings` are those of `Decoder.generate`.
        """
        with self._lock:
            tokens = self._encode(prompt, template or {})
            continues = isinstance(prompt, str) and self.decoder.source_shape is None
            answer = _Answer(self.tokenizer, on_text, tokens if continues else ())
            grammar = self._steer(schema, settings)
            if grammar:
                settings["bias"] = grammar.mask

            def on_token(token: Token) -> bool:
                return answer.add(token) and (not grammar or grammar.goes_on_after(token.id))

            self._set_prompt(tokens)
            self.decoder.generate(max_tokens, on_token=on_token, **settings)
            if grammar and not answer.is_stopped:
                grammar.check_end(answer.text)
            return answer.text

    def _special(self, name: str) -> int:
        token: int | None = self.tokenizer.backend_tokenizer.token_to_id(f"<|{name}|>")
        if token is None:
            raise InvalidArgument(f"the tokenizer has no token <|{name}|>")
        return token

    def _append_task(self, language: str | None) -> None:
        """The languages' tokens follow the start. A model for English alone is told no task."""
        multilingual_start = 50258
        start = self._special("startoftranscript")
        self.decoder.append([start])
        if start == multilingual_start:
            if language is None:
                ids = np.arange(self._special("translate"))
                self.decoder.generate(1, temperature=0, bias=lambda _: ids > start)
            else:
                self.decoder.append([self._special(language)])
            self.decoder.append([self._special("transcribe")])
        elif language not in (None, "en"):
            raise InvalidArgument(f"the model knows only English, not {language!r}")
        self.decoder.append([self._special("notimestamps")])

    def transcribe(
        self,
        samples: ArrayLike,
        *,
        language: str | None = None,
        on_text: Listener | None = None,
        **settings: Any,
    ) -> str:
        """What Whisper hears in one channel of floats at 16 kHz, taking 30 seconds at a time.

        `language` is a code such as "en"; by default the model tells it.
        """
        shape = self.decoder.source_shape
        if shape is None or len(shape) != 2:
            raise Unsupported("the model's encoder does not take a spectrogram")
        sound = np.asarray(samples)
        if sound.ndim != 1 or sound.dtype.kind != "f":
            raise InvalidArgument(
                f"samples must be one channel of floats, not {sound.dtype} of {sound.shape}"
            )
        extractor = transformers.WhisperFeatureExtractor(feature_size=shape[0])
        settings.setdefault("max_tokens", 224)  # half the context, as Whisper was trained
        answer = _Answer(self.tokenizer, on_text)
        with self._lock:
            for start in range(0, sound.size, extractor.n_samples):
                window = sound[start : start + extractor.n_samples]
                features = extractor(window, sampling_rate=SAMPLE_RATE, return_tensors="np")
                self.decoder.set_source(features.input_features)
                self._append_task(language)
                self.decoder.generate(on_token=answer.add, **settings)
                if answer.is_stopped:
                    break
        return answer.text.strip()


class TextRequest:
    """Like a `Request`, but its loop gives pieces of text."""

    def __init__(
        self,
        request: Request,
        answer: _Answer,
        grammar: _Grammar | None,
        stop_text: Sequence[str],
        prompt_tokens: int,
    ) -> None:
        self.prompt_tokens = prompt_tokens
        self.new_tokens = 0
        self.text = ""
        """All that the loop has given."""
        self.is_complete = False
        """Whether the model or a stop ended it, and not a limit."""
        self._request = request
        self._answer = answer
        self._grammar = grammar
        self._stop_text = stop_text
        self._is_cut = False
        self._error: Error | None = None

    def cancel(self) -> None:
        self._request.cancel()

    def result(self) -> str:
        """Waits for the end, and gives all the text."""
        for _ in self:
            pass
        return self.text

    def __iter__(self) -> Generator[str, None, None]:
        with self._keeping_error(), contextlib.closing(iter(self._request)) as tokens:
            while not self._is_cut and (token := next(tokens, None)):
                if piece := self._add(token):
                    yield piece
        yield from self._finish()

    async def __aiter__(self) -> AsyncGenerator[str, None]:
        with self._keeping_error():
            async with contextlib.aclosing(self._request.__aiter__()) as tokens:
                while not self._is_cut and (token := await anext(tokens, None)):
                    if piece := self._add(token):
                        yield piece
        for rest in self._finish():
            yield rest

    @contextlib.contextmanager
    def _keeping_error(self) -> Generator[None, None, None]:
        """The text that was held back comes before it."""
        try:
            yield
        except Error as error:
            self._error = error

    def _add(self, token: Token) -> str:
        """Holds back what may yet become a stop text."""
        self.new_tokens += 1
        self._answer.add(token)
        held = self._answer.text[len(self.text) :]
        stops = [held.index(stop) for stop in self._stop_text if stop in held]
        starts = (
            start
            for start in range(len(held))
            if any(stop.startswith(held[start:]) for stop in self._stop_text)
        )
        self._is_cut = bool(stops)
        self.is_complete = self._is_cut or token.is_end or token.is_stop
        piece = held[: min(stops or starts, default=len(held))]
        self.text += piece
        return piece

    def _finish(self) -> Generator[str, None, None]:
        if self._is_cut:
            return
        rest, self.text = self._answer.text[len(self.text) :], self._answer.text
        if rest:
            yield rest
        if self._error:
            raise self._error
        if self._grammar:
            self._grammar.follow(self._request.tokens)
            self._grammar.check_end(self.text)


class TextScheduler(_Language):
    """A `Scheduler` with its folder's tokenizer. The arguments are those of `Scheduler`."""

    def __init__(
        self,
        path: Path,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        **options: Any,
    ) -> None:
        self.scheduler = Scheduler(path, sess_options, providers, **options)
        super().__init__(path)

    def submit(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        max_tokens: int | None = None,
        *,
        schema: Mapping[str, Any] | None = None,
        template: Mapping[str, Any] | None = None,
        stop_text: str | Sequence[str] = (),
        **settings: Any,
    ) -> TextRequest:
        """Queues what `TextModel.generate` would do. Any thread may call it.

        The answer ends before the first `stop_text` in it. The `settings` are those of
        `Scheduler.submit`.
        """
        stops = [stop_text] if isinstance(stop_text, str) else list(stop_text)
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise InvalidArgument("each stop text must be a string that is not empty")
        with self._lock:
            tokens = self._encode(prompt, template or {})
            answer = _Answer(self.tokenizer, None, tokens if isinstance(prompt, str) else ())
            grammar = self._steer(schema, settings)
        if grammar:
            settings["bias"] = grammar.mask_after
        request = self.scheduler.submit(tokens, max_tokens, **settings)
        return TextRequest(request, answer, grammar, stops, len(tokens))
