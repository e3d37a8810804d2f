"""graphexec as an execution provider inside ONNX Runtime itself, from 1.23 on."""

import importlib
import threading
from pathlib import Path
from typing import Any

from ._errors import Error, InvalidArgument, Unavailable

_NAME, _HOST_NAME = "GraphexecExecutionProvider", "GraphexecHostExecutionProvider"
_registering = threading.Lock()


def get_library_path() -> str:
    """For `onnxruntime.register_execution_provider_library`, or its like in another language."""
    path = Path(__file__).with_name("libgraphexec_provider.so")
    if not path.is_file():
        raise Unavailable(
            "graphexec was built without ONNX Runtime's headers, and so has no provider. Get them "
            "(conda-forge's onnxruntime-cpp has them), set GX_ONNXRUNTIME_ROOT to that folder, "
            "and run pip install again with --force-reinstall --no-cache-dir"
        )
    return str(path)


def get_ep_name() -> str:
    return _NAME


def get_ep_names() -> list[str]:
    """The provider on the best device here, and the one that keeps its tensors on the host."""
    return [_NAME, _HOST_NAME]


def _onnxruntime() -> Any:
    try:
        package = importlib.import_module("onnxruntime")
    except ImportError as error:
        raise Unavailable(f"{error}: pip install 'onnxruntime>=1.23'") from error
    if package.InferenceSession.__module__.startswith("graphexec."):
        raise Error("onnxruntime has been replaced, so its sessions run on graphexec already")
    if tuple(map(int, package.__version__.split(".")[:2])) < (1, 23):
        raise Unavailable(f"the provider needs onnxruntime 1.23, not {package.__version__}")
    return package


def devices(name: str = _NAME) -> list[Any]:
    """That provider's `OrtEpDevice`s. The first call registers the library."""
    package = _onnxruntime()
    with _registering:
        if not any(device.ep_name == _NAME for device in package.get_ep_devices()):
            package.register_execution_provider_library("graphexec", get_library_path())
    return [device for device in package.get_ep_devices() if device.ep_name == name]


def session_options(options: Any = None, /, *, device_id: int = 0, **settings: object) -> Any:
    """Adds the provider to ONNX Runtime's `SessionOptions`, or to new ones, and gives those.

    The settings are its provider options. Give the session no `providers`, which would replace it.
    """
    options = _onnxruntime().SessionOptions() if options is None else options
    is_cuda = "cuda" in str(settings.get("backends", "cuda"))
    found = devices(_NAME if is_cuda else _HOST_NAME)
    if not 0 <= device_id < len(found):
        raise InvalidArgument(
            f"device_id is {device_id}, but the devices are 0 to {len(found) - 1}"
        )
    waits = int(options.use_deterministic_compute)
    settings = {"threads": options.intra_op_num_threads, "waits_for_kernels": waits} | settings
    options.add_provider_for_devices([found[device_id]], {k: str(v) for k, v in settings.items()})
    return options
