"""An exception for each of the library's statuses."""

import inspect
import warnings


class Error(RuntimeError):
    """Any failure of graphexec. The message names the cause, and the file, node or input."""


class InvalidArgument(Error, ValueError):
    """An input or option is missing, or its name, type or shape does not fit."""


class InvalidModel(Error):
    """Not an ONNX model, or one that breaks the specification."""


class Unsupported(Error, NotImplementedError):
    """Valid, but the chosen providers or options cannot run it."""


class Unavailable(Error):
    """A provider has no device or driver here."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class OutOfMemory(Error, MemoryError):
    """On the host or a device, or above the memory limit."""


class Fault(InvalidArgument):
    """A node met a bad value, such as an index out of range."""


class DeviceError(Error):
    """The driver reported a failure, or the device was lost."""


class ContextFull(Error):
    """A decoder's sequence has no room for another token."""


class PoolEmpty(Error):
    """A decoder's sequence stopped for want of a cache page; the others went on."""


class Cancelled(Error):
    """By another thread, or by the time limit."""


class ProviderWarning(RuntimeWarning):
    """A provider that was asked for is not used."""


_BY_STATUS: dict[int, type[Error]] = {
    1: InvalidArgument,
    2: InvalidModel,
    3: InvalidArgument,
    4: Unsupported,
    5: Unavailable,
    6: FileError,
    7: OutOfMemory,
    8: Fault,
    9: DeviceError,
    11: DeviceError,
    12: ContextFull,
    13: Cancelled,
    14: PoolEmpty,
}


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Blames the first caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def from_status(status: int, message: str) -> Error:
    return _BY_STATUS.get(status, Error)(message)
