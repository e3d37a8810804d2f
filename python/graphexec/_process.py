"""ONNX Runtime's calls that concern the whole process."""

import operator

from . import _native

_seed = 0


def set_seed(seed: int) -> None:
    """Random nodes with no seed of their own draw by this one, in sessions made from now on."""
    global _seed
    _seed = operator.index(seed) % (2**64 - 1) + 1  # to the library, 0 is no seed


def current_seed() -> int:
    return _seed


def get_version_string() -> str:
    return _native.version()


def get_build_info() -> str:
    return f"graphexec {_native.version()}"


def has_collective_ops() -> bool:
    return False


def set_default_logger_severity(severity: int) -> None:
    """Has no effect: graphexec logs nothing."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect: graphexec logs nothing."""


def disable_telemetry_events() -> None:
    """Has no effect: graphexec sends nothing."""


def enable_telemetry_events() -> None:
    """Has no effect: graphexec sends nothing."""


def set_global_thread_pool_sizes(intra_op_num_threads: int, inter_op_num_threads: int) -> None:
    """Has no effect: each session has threads of its own."""


def create_and_register_allocator(memory_info: object, arena_config: object) -> None:
    """Has no effect: each session has memory of its own."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Has no effect: NVRTC is found in its wheel anyway, and cuDNN is not used."""
