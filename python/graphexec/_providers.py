"""ONNX Runtime's execution providers as our backends."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _native
from ._errors import InvalidArgument, ProviderWarning, Unavailable, warn
from ._options import TF32, RunSettings, not_negative
from ._tensor import DEFAULT_STREAM

Provider = str | tuple[str, Mapping[str, Any]]
Requested = dict[str, dict[str, str]]

_PROVIDERS = {
    "cuda": "CUDAExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
    "cpu": "CPUExecutionProvider",
}
_BACKENDS = {provider: backend for backend, provider in _PROVIDERS.items()}
_ORACLE = "cpu_ref"


@dataclass(frozen=True)
class Device:
    backend: str
    is_available: bool
    is_default: bool
    """False for a WebGPU adapter that is only software: it is used when named."""
    detail: str
    """What the device is, or why it is missing and the cure."""


@functools.cache
def _device(index: int) -> Device | None:
    found = _native.probe(index)
    return Device(*found) if found else None


def _each_device() -> Iterator[Device]:
    for index in itertools.count():
        device = _device(index)
        if device is None:
            return
        yield device


def devices() -> list[Device]:
    """What `gx devices` lists, as this process first found it."""
    return list(_each_device())


def get_all_providers() -> list[str]:
    return list(_BACKENDS)


def get_available_providers() -> list[str]:
    """Those with a real device on this machine, the best first."""
    return provider_names([device.backend for device in devices() if device.is_default])


def get_device() -> str:
    return "CPU" if get_available_providers() == [_PROVIDERS["cpu"]] else "GPU"


def provider_names(backends: Sequence[str]) -> list[str]:
    """The plain loops are a part of the CPU's provider."""
    merged = dict.fromkeys("cpu" if backend == _ORACLE else backend for backend in backends)
    return [_PROVIDERS.get(backend, backend) for backend in merged]


def _as_text(setting: Any) -> str:
    return str(int(setting) if isinstance(setting, bool) else setting)


def normalize(
    providers: Sequence[Provider] | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> Requested:
    """Each backend that is asked for, in order, with its options."""
    if isinstance(providers, str):
        raise InvalidArgument(f"providers must be a list, such as [{providers!r}]")
    providers = providers or []
    if provider_options and len(provider_options) != len(providers):
        raise InvalidArgument("providers and provider_options must have the same length")
    requested: Requested = {}
    for index, provider in enumerate(providers):
        apart = provider_options[index] if provider_options else {}
        name, options = (provider, apart) if isinstance(provider, str) else provider
        settings = {str(key): _as_text(setting) for key, setting in {**apart, **options}.items()}
        requested.setdefault(_BACKENDS.get(name, name), settings)
    return requested


def _why_missing(backend: str, has_kernels: bool) -> str | None:
    if backend.endswith("ExecutionProvider"):
        return f"graphexec has only {', '.join(_BACKENDS)}"
    if backend in ("cpu", _ORACLE) or backend not in _PROVIDERS:
        return None
    # The search ends at this backend, so that no other driver is started.
    device = next(device for device in _each_device() if device.backend == backend)
    lacks_only_compiler = backend == "cuda" and "NVRTC" in device.detail  # it is sought last
    return None if device.is_available or (has_kernels and lacks_only_compiler) else device.detail


def usable(requested: Requested, has_kernels: bool) -> list[str]:
    """Leaves out each missing provider with a warning, and fails if that leaves none."""
    reasons = {backend: _why_missing(backend, has_kernels) for backend in requested}
    kept = [backend for backend, reason in reasons.items() if reason is None]
    complaints = [
        f"{_PROVIDERS.get(backend, backend)} is unavailable: {reason}"
        for backend, reason in reasons.items()
        if reason is not None
    ]
    if complaints and not kept:
        raise Unavailable("; ".join(complaints))
    for complaint in complaints:
        warn(f"{complaint}. Using {provider_names(kept)[0]}.", ProviderWarning)
    return kept


def _number(options: dict[str, str], name: str) -> int:
    try:
        return not_negative(name, int(options.get(name, "0")))
    except ValueError:
        raise InvalidArgument(f"the CUDA option {name} cannot be {options[name]!r}") from None


def intend(settings: RunSettings, requested: Requested) -> RunSettings:
    """Names the GPU that is asked for, before any driver has been started to see if it is there."""
    if not requested:
        return settings
    if "cuda" not in requested:
        return settings._replace(backends="cpu")
    return settings._replace(backends="cuda", cuda_device=_number(requested["cuda"], "device_id"))


def apply(settings: RunSettings, requested: Requested) -> RunSettings:
    """Adds the providers and their options. As in ONNX Runtime, the CPU is always the last."""
    if not requested:
        return settings
    backends = usable(requested, settings.kernel_file is not None)
    has_host = "cpu" in backends or _ORACLE in backends
    settings = settings._replace(backends=",".join(backends if has_host else [*backends, "cpu"]))
    if "cuda" not in backends:
        return settings
    cuda = requested["cuda"]
    stream = _number(cuda, "user_compute_stream")
    return settings._replace(
        cuda_device=_number(cuda, "device_id"),
        cuda_stream=(stream or DEFAULT_STREAM) if "user_compute_stream" in cuda else 0,
        memory_limit=settings.memory_limit or _number(cuda, "gpu_mem_limit"),
        precision=settings.precision or (TF32 if _number(cuda, "use_tf32") else 0),
    )
