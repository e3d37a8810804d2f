"""Runs ONNX models on CUDA, WebGPU or the CPU, with the interface of ONNX Runtime."""

import os
import threading

import numpy

from . import _errors, _native, _types, _values, capi
from ._binding import IOBinding, SessionIOBinding
from ._blockwise import Blockwise, dequantize, quantize
from ._compile import Compilation, compile_decoder, compile_model
from ._decoder import Decoder, Token
from ._devices import OrtAllocatorType, OrtDevice, OrtMemoryInfo, OrtMemType
from ._errors import (
    Cancelled,
    ContextFull,
    DeviceError,
    Error,
    Fault,
    FileError,
    InvalidArgument,
    InvalidModel,
    OutOfMemory,
    PoolEmpty,
    ProviderWarning,
    Unavailable,
    Unsupported,
)
from ._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from ._ortvalue import OrtValue, copy_tensors
from ._process import (
    create_and_register_allocator,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from ._providers import Device, devices, get_all_providers, get_available_providers, get_device
from ._queue import QueuedRun
from ._reports import Check, Finding, ModelMetadata, NodeArg, Placement, Plan
from ._scheduler import Request, Scheduler
from ._session import InferenceSession
from ._stand_in import replace_onnxruntime

__all__ = [
    "Blockwise",
    "Cancelled",
    "Check",
    "Compilation",
    "ContextFull",
    "Decoder",
    "Device",
    "DeviceError",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "Fault",
    "FileError",
    "Finding",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidModel",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "OutOfMemory",
    "Placement",
    "Plan",
    "PoolEmpty",
    "ProviderWarning",
    "QueuedRun",
    "Request",
    "RunOptions",
    "Scheduler",
    "SessionIOBinding",
    "SessionOptions",
    "Token",
    "Unavailable",
    "Unsupported",
    "__version__",
    "capi",
    "compile_decoder",
    "compile_model",
    "copy_tensors",
    "create_and_register_allocator",
    "dequantize",
    "devices",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "preload_dlls",
    "quantize",
    "replace_onnxruntime",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

__version__: str = _native.version()

_native.connect(
    _errors.from_status,
    numpy.empty,
    _types.NUMPY_TYPES,
    _values.build,
    threading.main_thread().ident,
)

# Mesa's layer for choosing a desktop's GPU prints an error where there is no desktop.
if not {"XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"} & os.environ.keys():
    os.environ.setdefault("NODEVICE_SELECT", "1")
