"""Standing in for ONNX Runtime under packages that import it themselves."""

import sys

from ._errors import Error


def replace_onnxruntime() -> None:
    """Makes `import onnxruntime` give graphexec in this process. Call it before that import."""
    package = sys.modules["graphexec"]
    if sys.modules.setdefault("onnxruntime", package) is not package:
        raise Error("onnxruntime is already imported: call replace_onnxruntime() before that")


def set_default_logger_severity(severity: int) -> None:
    """Has no effect: graphexec logs nothing."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect: graphexec logs nothing."""


def disable_telemetry_events() -> None:
    """Has no effect: graphexec sends nothing."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Has no effect: NVRTC is found in its wheel anyway, and cuDNN is not used."""
