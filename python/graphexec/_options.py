"""Options for a session and for a run, under ONNX Runtime's names where it has them."""

from __future__ import annotations

import enum
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from . import _native, _process, _tensor
from ._errors import InvalidArgument, warn
from ._ortvalue import OrtValue

Path = str | os.PathLike[str]

_MODES = ("auto", "eager", "capture")
_PRECISIONS = ("model", "tf32", "fp16", "bf16")
TF32 = _PRECISIONS.index("tf32")

_NO_FALLBACK_KEY = "session.disable_cpu_ep_fallback"
_DATA_FOLDER_KEY = "session.model_external_initializers_file_folder_path"
_TRIM_KEY = "memory.enable_memory_arena_shrinkage"


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class LoadSettings(NamedTuple):
    """gx_load_options."""

    data_folder: bytes | None
    plugins: tuple[bytes, ...]
    memory_limit: int
    seed: int
    initializers: tuple[tuple[str, _tensor.Tensor], ...]
    scratch: list[object]  # holds what the extension makes of them


class RunSettings(NamedTuple):
    """gx_options."""

    backends: str | None
    mode: int
    precision: int
    threads: int
    cache_folder: bytes | None
    no_fallback: bool
    cuda_device: int
    cuda_stream: int
    memory_limit: int
    time_limit_ms: int
    kernel_file: bytes | None
    waits_for_kernels: bool


def position_among(choices: tuple[str, ...], option: str, chosen: str) -> int:
    if chosen not in choices:
        raise InvalidArgument(f"{option} is {chosen!r}; choose from {', '.join(choices)}")
    return choices.index(chosen)


def not_negative(option: str, number: int) -> int:
    if number < 0:
        raise InvalidArgument(f"{option} cannot be {number}")
    return number


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InvalidArgument(f"there is no configuration entry {key!r}")
    return entries[key]


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """A session copies these when it is made."""

    precision: Literal["model", "tf32", "fp16", "bf16"] = "model"
    """How float32 matmuls, convolutions and attention may be computed."""
    mode: Literal["auto", "eager", "capture"] = "auto"
    no_fallback: bool = False
    """Refuse a node that would leave the first provider."""
    cache_folder: Path | None = None
    """For compiled kernels. None: the user's cache; "": no cache."""
    kernel_file: Path | None = None
    """From `compile_model` or `compile_decoder`. CUDA then needs NVRTC only for what it lacks."""
    waits_for_kernels: bool = False
    """A new size waits for the kernels that suit it, so equal inputs give equal bits."""
    use_deterministic_compute: bool = False
    """ONNX Runtime's name for the same."""
    data_folder: Path | None = None
    """Holds the model's external data. None: the model's own folder."""
    memory_limit: int = 0
    """Bytes for loading, and for each running thread on the host and each device. 0: any."""
    time_limit_ms: int = 0
    intra_op_num_threads: int = 0
    enable_profiling: bool = False
    """Write a trace at `end_profiling`, or when the session ends."""
    profile_file_prefix: str = "onnxruntime_profile_"

    # These tune ONNX Runtime's own workings, and have no effect here.
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    # This would write a file, so setting it gives a warning.
    optimized_model_filepath: str = ""

    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _plugins: tuple[bytes, ...] = field(default=(), repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries = {**self._entries, key: value}

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def register_custom_ops_library(self, path: Path) -> None:
        """Loads a plug-in that was built for graphexec, not for ONNX Runtime."""
        self._plugins = (*self._plugins, os.fsencode(os.path.abspath(path)))

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Has no effect: plans are made for the sizes that each run brings."""

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Has no effect: plans are made for the sizes that each run brings."""

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """A session copies the value in the place of the model's initializer of that name."""
        if not isinstance(value, OrtValue):
            raise InvalidArgument(f"the initializer {name!r} must be an OrtValue")
        self._initializers = {**self._initializers, name: value}

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise InvalidArgument(f"there are {len(names)} names for {len(values)} initializers")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def has_providers(self) -> bool:
        """Providers are given to the session, and never to its options."""
        return False

    def _warn_of_unwritten_files(self) -> None:
        if self.optimized_model_filepath:
            warn("optimized_model_filepath is not written: the graph is never rewritten")

    def _load_settings(self) -> LoadSettings:
        folder = self.data_folder or self._entries.get(_DATA_FOLDER_KEY)
        return LoadSettings(
            data_folder=os.fsencode(os.path.abspath(folder)) if folder else None,
            plugins=self._plugins,
            memory_limit=not_negative("memory_limit", self.memory_limit),
            seed=_process.current_seed(),
            initializers=tuple((name, held._numbers) for name, held in self._initializers.items()),
            scratch=[],
        )

    def _run_settings(self) -> RunSettings:
        return RunSettings(
            backends=None,
            mode=position_among(_MODES, "mode", self.mode),
            precision=position_among(_PRECISIONS, "precision", self.precision),
            threads=not_negative("intra_op_num_threads", self.intra_op_num_threads),
            cache_folder=None if self.cache_folder is None else os.fsencode(self.cache_folder),
            no_fallback=self.no_fallback or self._entries.get(_NO_FALLBACK_KEY) == "1",
            cuda_device=0,
            cuda_stream=0,
            memory_limit=not_negative("memory_limit", self.memory_limit),
            time_limit_ms=not_negative("time_limit_ms", self.time_limit_ms),
            kernel_file=os.fsencode(os.path.abspath(self.kernel_file))
            if self.kernel_file
            else None,
            waits_for_kernels=self.waits_for_kernels or self.use_deterministic_compute,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, ({entry.name: getattr(self, entry.name) for entry in fields(self)},)


def _restore(settings: dict[str, Any]) -> SessionOptions:
    """By name, so that a pickle outlasts the addition of an option."""
    return SessionOptions(**settings)


class RunOptions:
    """Setting `terminate` cancels the runs that were given these options, from any thread."""

    def __init__(self) -> None:
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.logid = ""
        self.only_execute_path_to_fetches = False
        self._entries: dict[str, str] = {}
        self._terminate = False
        self._running: dict[int, bytearray] = {}  # the ticket of each run, for _native.cancel

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    @property
    def _trims(self) -> bool:
        return bool(self._entries.get(_TRIM_KEY))

    @property
    def terminate(self) -> bool:
        return self._terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._terminate = value
        if value and self._running:
            threading.Thread(target=self._cancel_all, daemon=True).start()

    def _cancel_all(self) -> None:
        """A run that is still reading its inputs misses a cancellation, so it is repeated."""
        while self._terminate and self._running:
            for ticket in list(self._running.values()):
                _native.cancel(ticket)
            time.sleep(0.001)
