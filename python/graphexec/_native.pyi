from collections.abc import Callable
from typing import Any, NewType, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._options import LoadSettings, RunSettings
from ._tensor import Tensor

Model = NewType("Model", object)
Executor = NewType("Executor", object)
Decoder = NewType("Decoder", object)
Quantizer = NewType("Quantizer", object)

_Port: TypeAlias = tuple[str, str, list[int | str | None], int, bool]
_Describe: TypeAlias = Callable[[Any, int], Tensor | None]
_Place: TypeAlias = Callable[[int, int, tuple[int, ...]], Tensor | None]

def connect(
    make_error: Callable[[int, str], Exception],
    empty: Callable[..., Any],
    numpy_types: tuple[np.dtype[Any] | None, ...],
    build: Callable[[int, tuple[int, ...], Any], Any],
    main_thread: int | None,
    /,
) -> None: ...
def version() -> str: ...
def probe(index: int, /) -> tuple[str, bool, bool, str] | None: ...
def load(path: bytes, contents: bytes | None, settings: LoadSettings, /) -> Model: ...
def data_files(model: Model, /) -> list[str]: ...
def ports(model: Model, /) -> tuple[list[_Port], list[_Port]]: ...
def metadata(model: Model, /) -> tuple[str, str, str, str, str, int, list[tuple[str, str]]]: ...
def check(
    model: Model, settings: RunSettings, inputs: tuple[Tensor | None, ...], folder: bytes | None, /
) -> tuple[Any, ...]: ...
def open_executor(model: Model, settings: RunSettings, /) -> Executor: ...
def run(
    executor: Executor,
    feed: dict[str, Any],
    describe: _Describe,
    outputs: tuple[int, ...],
    place: _Place | None,
    /,
) -> list[Any]: ...
def plan(
    executor: Executor,
    feed: dict[str, Any],
    describe: _Describe,
    outputs: tuple[int, ...],
    place: _Place | None,
    /,
) -> tuple[Any, ...]: ...
def time_launches(
    executor: Executor,
    feed: dict[str, Any],
    describe: _Describe,
    outputs: tuple[int, ...],
    place: _Place | None,
    /,
) -> list[tuple[str, list[tuple[int, str, str]], float]]: ...
def backends(executor: Executor, /) -> list[str]: ...
def cancel(executor: Executor, /) -> None: ...
def trim(executor: Executor, /) -> None: ...
def view_capsule(
    capsule: object, /
) -> tuple[int, tuple[int, ...], int, int, int, object, bool]: ...
def new_capsule(like: Tensor, device: int, /) -> object: ...
def lend_capsule(
    tensor: Tensor, device: int, is_versioned: bool, is_read_only: bool, is_copy: bool, /
) -> object: ...
def copy(target: Tensor, source: Tensor, device: int, /) -> None: ...
def open_decoder(
    path: bytes,
    load: LoadSettings,
    run: RunSettings,
    batch: int,
    context: int,
    chunk: int,
    kv_cache: str,
    kv_page: int,
    kv_hot: int,
    kv_pool: int,
    ignores_settings: bool,
    /,
) -> Decoder: ...
def append_tokens(decoder: Decoder, sequence: int, ids: NDArray[np.int64], /) -> None: ...
def append_embeddings(
    decoder: Decoder,
    sequence: int,
    ids: Tensor | None,
    embeddings: Tensor,
    positions: Tensor | None,
    /,
) -> None: ...
def set_source(decoder: Decoder, sequence: int, source: Tensor, /) -> None: ...
def source_shape(decoder: Decoder, /) -> tuple[int, ...] | None: ...
def rewind(decoder: Decoder, sequence: int, length: int, /) -> None: ...
def fork(decoder: Decoder, source: int, target: int, /) -> None: ...
def tokens(decoder: Decoder, sequence: int, /) -> list[int]: ...
def generate(
    decoder: Decoder,
    on_token: Callable[..., bool],
    on_bias: Callable[[int, int], bytes | None] | None,
    settings: dict[str, float | bytes | None],
    stops: list[bytes],
    biases: list[tuple[int, float]],
    ignores_end: bool,
    wants_logits: bool,
    /,
) -> None: ...
def cancel_decoder(decoder: Decoder, /) -> None: ...
def open_quantizer(memory: int, device: int, /) -> Quantizer: ...
def convert_blocks(
    quantizer: Quantizer,
    packs: bool,
    packed: tuple[int, ...],
    element_type: int,
    values: int,
    stream: int,
    /,
) -> None: ...
