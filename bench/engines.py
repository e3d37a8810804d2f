"""The sides that run a row's ONNX file: the gx program, our Python package and ONNX Runtime."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime

from models import layout, program, reference
from models.layout import Array
from models.program import Failure

from . import timing
from .case import IN_TURNS, Figures, Place, Ready
from .runner import expected_outputs

CUDA_PROVIDER, CPU_PROVIDER = "CUDAExecutionProvider", "CPUExecutionProvider"


def plans(kind: str) -> Any:
    """Sets GX_PLANS for what is opened within. The benchmark's own is not the default, ""."""
    return mock.patch.dict(os.environ, GX_PLANS=kind)


def write_graph(text: str, place: Place, rows: int = 1) -> list[Array]:
    """Writes a graph in ONNX's text format with random inputs, whose open sizes are `rows`.
    Inputs named w... become weights. The expected outputs are ONNX Runtime's."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    random = np.random.default_rng(0)
    feed = {}
    for port in list(model.graph.input):
        tensor = port.type.tensor_type
        values = random.standard_normal([size.dim_value or rows for size in tensor.shape.dim])
        array = values.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        if port.name.startswith("w"):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, port.name))
            model.graph.input.remove(port)
        else:
            feed[port.name] = array
    reference.write_folder(place.folder, model, [feed])
    return layout.read_outputs(place.data_set)


def gx(
    place: Place, precision: str = "model", backend: str = "", timed_sizes: Sequence[str] = ()
) -> Ready:
    """`gx bench`. With `timed_sizes`, such as n=4096, it is timed on generated inputs."""
    settings = ["-b", backend or place.backend, "--no-fallback", "--precision", precision]
    checked = program.model_arguments(place.data_set)
    sizes = [word for size in timed_sizes for word in ("--dim", size)]
    timed = [str(place.model), *sizes] if sizes else checked

    def measure() -> Figures:
        profile = ["--profile"] if place.profile else []
        report = place.gx.json("bench", *timed, *settings, "--runs", str(timing.RUNS), *profile)
        figures = {"ms": report["median_ms"], "launches": report["launches"]}
        return figures | ({"profile": report["steps"]} if profile else {})

    return Ready(place.gx.outputs(*checked, *settings), measure)


@functools.cache
def _load_cuda_provider() -> None:
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise Failure("this onnxruntime has no CUDA provider: install onnxruntime-gpu")
    # PyTorch loads its CUDA libraries, which preload_dlls() finds only in its own folder.
    importlib.import_module("torch")
    onnxruntime.preload_dlls()


def onnxruntime_on(device: str, model: Path | bytes, graph: bool = False) -> Any:
    provider, settings = CPU_PROVIDER, {}
    if device == "cuda":
        _load_cuda_provider()
        provider = CUDA_PROVIDER
        settings = {"enable_cuda_graph": "1", "prefer_nhwc": "1"} if graph else {}
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Idle threads would spin while other rows prepare.
    options.intra_op_num_threads = 1 if device == "cuda" else 0
    session = onnxruntime.InferenceSession(model, options, providers=[(provider, settings)])
    if session.get_providers()[0] != provider:
        raise Failure(f"{provider} did not load")
    return session


def onnxruntime_bound(place: Place, graph: bool = False) -> Ready:
    """ONNX Runtime with inputs and outputs bound on the device, perhaps in a CUDA graph."""
    device = "cuda" if place.backend == "cuda" else "cpu"
    return _bound(onnxruntime_on(device, place.model, graph), device, place)


def provider_bound(place: Place) -> Ready:
    """The same with our provider, which must take every node."""
    graphexec(place)
    provider = importlib.import_module("graphexec.provider")
    options = provider.session_options(backends=place.backend)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxruntime.InferenceSession(place.model, options, enable_fallback=False)
    return _bound(session, "cuda" if place.backend == "cuda" else "cpu", place)


def graphexec_bound(place: Place) -> Ready:
    """The same with our Python package."""
    device = "cuda" if place.backend == "cuda" else "cpu"
    return _bound(graphexec_without_fallback(place), device, place, graphexec(place))


def graphexec_without_fallback(place: Place) -> Any:
    package = graphexec(place)
    options = package.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return package.InferenceSession(place.model, options, providers=[place.backend])


def _bound(session: Any, device: str, place: Place, package: Any = onnxruntime) -> Ready:
    session.disable_fallback()

    def on_device(array: Array) -> Any:
        return package.OrtValue.ortvalue_from_numpy(array.copy(), device, 0)

    def type_of(port: Any) -> Any:
        name = port.type.removeprefix("tensor(").removesuffix(")")
        return np.float32 if name == "float" else np.dtype(name)

    inputs = {name: on_device(array) for name, array in layout.read_feed(place.data_set).items()}
    outputs = {
        port.name: on_device(np.zeros(expected.shape, type_of(port)))
        for port, expected in zip(session.get_outputs(), expected_outputs(place), strict=True)
    }
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for name, value in outputs.items():
        binding.bind_ortvalue_output(name, value)

    # The binding does not keep the arrays under its values alive.
    def run(_: object = (inputs, outputs)) -> None:
        session.run_with_iobinding(binding)

    # A CUDA graph is recorded within the first few runs.
    for _ in range(4):
        run()
    results = [value.numpy().copy() for value in outputs.values()]
    return Ready(results, lambda: {"ms": timing.median_ms(run)}, package.__version__)


def graphexec(place: Place) -> Any:
    """Our Python package: the one that was built with gx, or else the installed one."""
    folder = str(Path(place.gx.command[-1]).resolve().parent / "python")
    if folder not in sys.path:
        sys.path.insert(0, folder)
    return importlib.import_module("graphexec")


def session_options(package: Any, threads: int) -> Any:
    options = package.SessionOptions()
    options.intra_op_num_threads = threads
    return options


def _from_python(package: Any, provider: str, place: Place, threads: int) -> Callable[[], Any]:
    options = session_options(package, threads)
    session = package.InferenceSession(place.model, options, providers=[provider])
    return partial(session.run, None, layout.read_feed(place.data_set))


def graphexec_session(place: Place, threads: int, calls: int = 1) -> Ready:
    """InferenceSession.run, from arrays on the host to new ones, in turns with ONNX Runtime's."""
    package = graphexec(place)
    run = _from_python(package, place.backend, place, threads)

    def measure() -> Figures:
        peer = _from_python(onnxruntime, CPU_PROVIDER, place, threads)
        ours, theirs = timing.in_turns_ms([run, peer], calls)
        return {"ms": ours, IN_TURNS: {"onnxruntime": {"ms": theirs}}}

    return Ready(run(), measure, package.__version__)


def onnxruntime_session(place: Place, threads: int, calls: int = 1) -> Ready:
    """Only checked here: graphexec_session() times it."""
    run = _from_python(onnxruntime, CPU_PROVIDER, place, threads)
    return Ready(run(), dict, onnxruntime.__version__)


def _host_to_host(session: Any, place: Place, version: str) -> Ready:
    run = partial(session.run, None, layout.read_feed(place.data_set))
    return Ready(run(), lambda: {"ms": timing.median_ms(run)}, version)


def graphexec_alone(place: Place) -> Ready:
    """InferenceSession.run, from arrays on the host to new ones."""
    package = graphexec(place)
    session = package.InferenceSession(place.model, providers=[place.backend])
    return _host_to_host(session, place, package.__version__)


def onnxruntime_webgpu(place: Place) -> Ready:
    """The same with ONNX Runtime's WebGPU provider and its defaults."""
    try:
        plugin = importlib.import_module("onnxruntime_ep_webgpu")
    except ImportError as error:
        raise Failure("install onnxruntime-ep-webgpu") from error
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    devices = [
        each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.get_ep_name()
    ]
    if not devices:
        raise Failure("ONNX Runtime's WebGPU provider found no device")
    options = session_options(onnxruntime, 1)
    options.log_severity_level = 3
    options.add_provider_for_devices(devices[:1], {})
    session = onnxruntime.InferenceSession(place.model, options, enable_fallback=False)
    return _host_to_host(session, place, onnxruntime.__version__)


def graphexec_session_and_c(place: Place, threads: int, calls: int) -> Ready:
    """Also times the same run through the C API."""
    ready = graphexec_session(place, threads, calls)
    settings = ["-b", place.backend, "--threads", str(threads), "--host-io", "--runs", "5000"]

    def measure() -> Figures:
        report = place.gx.json("bench", *program.model_arguments(place.data_set), *settings)
        return ready.measure() | {"c_ms": report["median_ms"]}

    return Ready(ready.outputs, measure)
