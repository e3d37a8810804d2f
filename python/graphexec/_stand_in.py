"""Standing in for ONNX Runtime under packages that import it themselves."""

import importlib.machinery
import sys
import types

from . import _errors
from ._errors import Error

_EXCEPTIONS = {
    "Fail": Error,
    "RuntimeException": Error,
    "EngineError": Error,
    "EPFail": _errors.DeviceError,
    "InvalidArgument": _errors.InvalidArgument,
    "InvalidGraph": _errors.InvalidModel,
    "InvalidProtobuf": _errors.InvalidModel,
    "NoSuchFile": _errors.FileError,
    "NotImplemented": _errors.Unsupported,
}


def _add_module(name: str, contents: dict[str, object]) -> None:
    module = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
    # With nowhere to search, the parts of the real package that we lack fail to import.
    vars(module).update(contents, __path__=[], _is_graphexec=True)
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def replace_onnxruntime() -> None:
    """Makes `import onnxruntime` give graphexec in this process. Call it before that import."""
    present = sys.modules.get("onnxruntime")
    if hasattr(present, "_is_graphexec"):
        return
    if present is not None:
        raise Error("onnxruntime is already imported: call replace_onnxruntime() before that")
    package = sys.modules["graphexec"]
    public = {name: getattr(package, name) for name in package.__all__}
    _add_module("onnxruntime", public)
    _add_module("onnxruntime.capi", {})
    _add_module("onnxruntime.capi.onnxruntime_inference_collection", public)
    _add_module("onnxruntime.capi.onnxruntime_pybind11_state", public | _EXCEPTIONS)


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
