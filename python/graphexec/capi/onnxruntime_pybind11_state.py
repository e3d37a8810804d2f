"""ONNX Runtime's extension module: our exceptions under its names, and all that we export."""

import sys
from typing import Any

from .. import _errors, _stand_in

Fail = RuntimeException = EngineError = _errors.Error
EPFail = _errors.DeviceError
InvalidArgument = _errors.InvalidArgument
InvalidGraph = InvalidProtobuf = _errors.InvalidModel
NoSuchFile = NoModel = _errors.FileError
NotImplemented = _errors.Unsupported

# ONNX Runtime's tools import these, which run no model.
_TOOLS = ("quantize_matmul_", "quantize_qdq_", "pack_", "get_all_op")


def __getattr__(name: str) -> Any:
    package = sys.modules["graphexec"]
    if name.startswith(_TOOLS) and (extension := _stand_in.installed_extension()):
        return getattr(extension, name)
    if not name.startswith("_") and name in package.__all__:
        return getattr(package, name)
    raise AttributeError(f"graphexec has no counterpart of ONNX Runtime's {name!r}")
