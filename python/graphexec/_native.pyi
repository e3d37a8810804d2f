from collections.abc import Callable
from typing import Any, NewType, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._compile import CompileSettings
from ._options import LoadSettings, RunSettings
from ._tensor import Tensor

Model = NewType("Model", object)
Session = NewType("Session", object)
Decoder = NewType("Decoder", object)
Scheduler = NewType("Scheduler", object)
Quantizer = NewType("Quantizer", object)

_Port: TypeAlias = tuple[str, str, list[int | str | None], int, bool]
_Describe: TypeAlias = Callable[[Any, int], Tensor | None] | None
_Place: TypeAlias = Callable[[int, int, tuple[int, ...]], Tensor | None] | dict[int, Tensor]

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
def load(
    path: bytes, contents: bytes | None, settings: LoadSettings, run: RunSettings = ..., /
) -> Model: ...
def data_files(model: Model, /) -> list[str]: ...
def ports(model: Model, /) -> tuple[list[_Port], list[_Port]]: ...
def metadata(model: Model, /) -> tuple[str, str, str, str, str, int, list[tuple[str, str]]]: ...
def check(
    model: Model, settings: RunSettings, inputs: tuple[Tensor | None, ...], folder: bytes | None, /
) -> tuple[Any, ...]: ...
def compile_model(
    model: Model,
    settings: RunSettings,
    inputs: tuple[Tensor | None, ...],
    asked: CompileSettings,
    /,
) -> tuple[int, int, int, bool]: ...
def compile_decoder(
    opening: tuple[Any, ...],
    settings: dict[str, float | bytes | None],
    has_bias: bool,
    wants_logits: bool,
    asked: CompileSettings,
    /,
) -> tuple[int, int, int, bool]: ...
def open_session(model: Model, settings: RunSettings, /) -> Session: ...
def run(
    session: Session,
    feed: dict[str, Any],
    describe: _Describe,
    outputs: tuple[int, ...],
    place: _Place | None,
    ticket: bytearray = ...,
    trims: bool = ...,
    /,
) -> list[Any]: ...
def plan(
    session: Session,
    feed: dict[str, Any],
    describe: _Describe,
    outputs: tuple[int, ...],
    place: _Place | None,
    ticket: bytearray = ...,
    trims: bool = ...,
    /,
) -> tuple[Any, ...]: ...
def time_launches(
    session: Session,
    feed: dict[str, Any],
    describe: _Describe,
    outputs: tuple[int, ...],
    place: _Place | None,
    ticket: bytearray = ...,
    trims: bool = ...,
    /,
) -> list[tuple[str, list[tuple[int, str, str]], float]]: ...
def backends(session: Session, /) -> list[str]: ...
def start(
    session: Session,
    feed: dict[str, Any],
    describe: _Describe,
    outputs: tuple[int, ...],
    place: _Place | None,
    /,
) -> tuple[list[Any], object]: ...
def is_done(started: object, /) -> bool: ...
def finish(started: object, /) -> None: ...
def cancel(ticket: bytearray, /) -> None: ...
def trim(session: Session, /) -> None: ...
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
    asked: tuple[Any, ...],
    /,
) -> None: ...
def open_scheduler(*opening: Any) -> Scheduler: ...
def serve(scheduler: Scheduler, on_flush: Callable[[], None], /) -> None: ...
def submit(
    scheduler: Scheduler,
    prompt: bytes,
    on_token: Callable[..., None],
    on_bias: Callable[[int, int], bytes | bool | None] | None,
    on_end: Callable[[int, str], None],
    asked: tuple[Any, ...],
    /,
) -> int: ...
def cancel_request(scheduler: Scheduler, id: int, /) -> None: ...
def stop_scheduler(scheduler: Scheduler, /) -> None: ...
def scheduler_counts(scheduler: Scheduler, /) -> dict[str, int]: ...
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
