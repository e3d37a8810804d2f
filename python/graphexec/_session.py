"""A loaded model, with the interface of ONNX Runtime's InferenceSession."""

import contextlib
import copy
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from . import _native, _profile, _providers, _reports, _tensor, _types
from ._binding import IOBinding
from ._errors import InvalidArgument
from ._options import Path, RunOptions, SessionOptions
from ._ortvalue import OrtValue, writable_view
from ._providers import Provider
from ._queue import Queue, QueuedRun
from ._reports import Check, ModelMetadata, NodeArg, Plan
from ._runner import Runner, host_inputs, unknown_port
from ._source import DataFile, Model, Source
from ._tensor import Tensor

Feed = Mapping[str, Any]


class InferenceSession:
    """Runs an ONNX model. Threads may share a session, and it can be pickled.

    With no `providers` it takes the best that the machine has. Planning and compiling wait for
    the first run, when the sizes are known. Other keywords of ONNX Runtime's have no effect.
    """

    def __init__(
        self,
        path_or_bytes: Model,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        disabled_optimizers: object = None,
        enable_fallback: object = None,
        read_config_from_model: object = None,
    ) -> None:
        options = SessionOptions() if sess_options is None else copy.copy(sess_options)
        if not isinstance(options, SessionOptions):
            raise TypeError("sess_options must be a graphexec.SessionOptions")
        options._warn_of_unwritten_files()
        requested = _providers.normalize(providers, provider_options)
        self._open(Source.of(path_or_bytes), options, requested)

    def _open(
        self, source: Source, options: SessionOptions, requested: _providers.Requested
    ) -> None:
        intended = _providers.intend(options._run_settings(), requested)
        own_prefix = options.profile_file_prefix if options.enable_profiling else None
        prefix = os.environ.get(_profile.VARIABLE) or own_prefix
        profile = None if prefix is None else _profile.Profile(prefix)
        span: Callable[[str], Any] = profile.span if profile else contextlib.nullcontext
        with span("model_loading_uri" if source.contents is None else "model_loading_array"):
            self._model = source.load(options._load_settings(), intended)
        with span("session_initialization"):
            settings = _providers.apply(options._run_settings(), requested)
            self._runner = Runner(self._model, settings)
        self._start_profiling(profile)
        self._queue = Queue()
        self._source = source
        self._data_files = list(map(DataFile, _native.data_files(self._model)))
        self._requested = requested
        self._inputs, self._outputs = _native.ports(self._model)
        self._all_outputs = tuple(range(len(self._outputs)))
        self._input_places = {port[0]: index for index, port in enumerate(self._inputs)}
        self._output_places = {port[0]: index for index, port in enumerate(self._outputs)}
        # Libraries that wrap ONNX Runtime read these.
        self._model_path = None if source.contents is not None else str(source.path)
        self._model_bytes = source.contents
        self._sess_options = options

    def _start_profiling(self, profile: _profile.Profile | None) -> None:
        self._run: Callable[..., list[Any]] = _native.run
        self._write_profile: Callable[[], str | None] = str
        self._profiling_start_ns = 0
        if profile:
            profile.create_file()
            self._run = profile.run
            self._write_profile = weakref.finalize(self, profile.write)
            self._profiling_start_ns = profile.start_ns

    # ---- Describing ----

    def _declared_inputs(self, have_defaults: bool) -> list[NodeArg]:
        return [
            NodeArg(name, declared, list(shape))
            for name, declared, shape, _, is_required in self._inputs
            if have_defaults == (not is_required and not declared.startswith("optional"))
        ]

    def get_inputs(self) -> list[NodeArg]:
        return self._declared_inputs(have_defaults=False)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return self._declared_inputs(have_defaults=True)

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(name, declared, list(shape)) for name, declared, shape, *_ in self._outputs]

    def get_modelmeta(self) -> ModelMetadata:
        said = _native.metadata(self._model)
        return ModelMetadata(*said[:-1], dict(said[-1]))

    def get_session_options(self) -> SessionOptions:
        return copy.copy(self._sess_options)

    def get_providers(self) -> list[str]:
        """Those in use, by preference. `plan` tells which of them runs each node."""
        return _providers.provider_names(self._runner.backends)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        options: dict[str, dict[str, str]] = {name: {} for name in self.get_providers()}
        if "cuda" in self._runner.backends:
            device = {"device_id": str(self._runner.settings.cuda_device)}
            options["CUDAExecutionProvider"] = self._requested.get("cuda", {}) | device
        return options

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        requested = _providers.normalize(providers, provider_options)
        self._runner = Runner(
            self._model, _providers.apply(self._sess_options._run_settings(), requested)
        )
        self._requested = requested

    def disable_fallback(self) -> None:
        """Has no effect: a run that fails is never tried again on another provider."""

    def enable_fallback(self) -> None:
        """Has no effect: a run that fails is never tried again on another provider."""

    def end_profiling(self) -> str:
        """Writes the trace and gives its file's name, or "" if there is none to write."""
        self._run = _native.run
        return self._write_profile() or ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_ns

    # ---- Running ----

    def _input_index(self, name: str) -> int:
        if name not in self._input_places:
            raise unknown_port("input", name, self._input_places)
        return self._input_places[name]

    def _output_indices(self, names: Sequence[str] | None) -> tuple[int, ...]:
        if not names:
            return self._all_outputs
        if isinstance(names, str):
            raise InvalidArgument(f"output_names must be a list, such as [{names!r}]")
        try:
            return tuple(map(self._output_places.__getitem__, names))
        except KeyError as error:
            raise unknown_port("output", error.args[0], self._output_places) from None

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Gives the named outputs, or all, as new arrays, lists and dicts.

        An input is a NumPy array of any strides, a tensor that speaks DLPack, an OrtValue, a list
        or a dict. Dense arrays and tensors are read where they are. The GIL is released.
        """
        feed = input_feed if isinstance(input_feed, dict) else dict(input_feed)
        outputs = self._output_indices(output_names)
        return self._runner.call(self._run, feed, outputs, None, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on a new thread, which calls back with the outputs and "", or with the error."""
        feed = dict(input_feed)

        def run_and_report() -> None:
            try:
                outputs = self.run(output_names, feed, run_options)
            except Exception as error:
                callback([], user_data, str(error))
            else:
                callback(outputs, user_data, "")

        threading.Thread(target=run_and_report).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Feed,
        run_options: RunOptions | None = None,
        *,
        device: Literal["cpu", "cuda"] = "cpu",
    ) -> list[OrtValue]:
        """Like `run`, but gives OrtValues, which are on the GPU if `device` says so."""
        memory = _tensor.memory_named(device)
        if memory == _tensor.CUDA:
            self._accept_gpu_memory("an output", self._runner.settings.cuda_device)
        outputs = self._output_indices(output_names)
        targets: dict[int, Tensor | int] = dict.fromkeys(outputs, memory)
        return self._run_into(dict(input_dict_ort_values), outputs, targets, run_options)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if iobinding._session is not self:
            raise InvalidArgument("the binding belongs to another session")
        if not iobinding._targets:
            raise InvalidArgument("no output is bound")
        results, iobinding._results = iobinding._results, []
        settled, iobinding._settled = iobinding._settled, None
        if settled and settled[0] is self._runner and run_options is None:
            self._runner.repeat(self._run, settled[1], settled[2])
            iobinding._results, iobinding._settled = results, settled
            return
        del results  # their memory may serve this run
        targets = iobinding._targets
        iobinding._results = self._run_into(iobinding._feed, tuple(targets), targets, run_options)
        iobinding._settle(self._runner)

    def _accept_gpu_memory(self, what: str, device: int) -> None:
        if "cuda" not in self._runner.backends or device != self._runner.settings.cuda_device:
            raise InvalidArgument(f"{what} cannot be on GPU {device}: the session does not use it")
        self._runner.use_default_stream()

    def _run_into(
        self,
        feed: dict[str, Any],
        outputs: tuple[int, ...],
        targets: dict[int, Tensor | int],
        run_options: RunOptions | None,
    ) -> list[OrtValue]:
        device = self._runner.settings.cuda_device

        def place(index: int, element_type: int, shape: tuple[int, ...]) -> Tensor | None:
            target = targets[index]
            if isinstance(target, Tensor):
                return target
            if element_type not in _types.ELEMENT_TYPES:
                return None
            return _tensor.allocate(element_type, shape, target, device)

        bound = {index: x for index, x in targets.items() if isinstance(x, Tensor)}
        where = bound if len(bound) == len(targets) else place
        return list(map(OrtValue, self._runner.call(self._run, feed, outputs, where, run_options)))

    # ---- Beyond ONNX Runtime ----

    def submit(
        self, output_names: Sequence[str] | None, input_feed: Feed, into: Feed | None = None
    ) -> QueuedRun:
        """Queues a run, so that its copies overlap with the runs before and after it.

        Inputs on the host have been read when it returns. `into` has arrays or tensors of the
        caller's for some outputs, by name. Those on the GPU are written in the order of the stream.
        """
        outputs = self._output_indices(output_names)
        given = {self._output_indices([name])[0]: value for name, value in (into or {}).items()}
        targets = {index: self._target(index, value, outputs) for index, value in given.items()}

        def place(index: int, element_type: int, shape: tuple[int, ...]) -> Tensor | None:
            return targets.get(index)

        self._queue.make_room()
        made, started = self._runner.call(_native.start, dict(input_feed), outputs, place)
        results = [given.get(index, value) for index, value in zip(outputs, made, strict=True)]
        return self._queue.add(QueuedRun(results, started))

    def _target(self, index: int, value: Any, wanted: tuple[int, ...]) -> Tensor:
        what = f"output {self._outputs[index][0]!r}"
        if index not in wanted:
            raise InvalidArgument(f"{what} is in `into`, but is not asked for")
        tensor = writable_view(value, what, self._runner.settings.cuda_stream)
        if tensor.memory == _tensor.CUDA:
            self._accept_gpu_memory(what, tensor.device)
        return tensor

    def plan(self, input_feed: Feed) -> Plan:
        """Plans and compiles for these inputs, and tells where each node runs and why."""
        return _reports.plan_from(
            self._runner.call(_native.plan, dict(input_feed), self._all_outputs)
        )

    def check(self, input_feed: Feed, folder: Path | None = None) -> Check:
        """Compares each kernel with plain loops. A faulty one is written to `folder` as a test."""
        tensors = host_inputs(self._model, self._runner.settings, input_feed)
        path = None if folder is None else os.fsencode(folder)
        found = _native.check(self._model, self._runner.settings, tensors, path)
        return _reports.check_from(found)

    def trim(self) -> None:
        """Gives back working memory, but for that of runs in progress."""
        self._runner.trim()

    # ---- Pickling ----

    def __getstate__(self) -> dict[str, Any]:
        """The model's bytes and the options. The providers are chosen anew where it is loaded."""
        requested = {
            backend: {key: text for key, text in options.items() if key != "user_compute_stream"}
            for backend, options in self._requested.items()
        }
        return {
            "source": self._source.packed(),
            "options": self._sess_options,
            "providers": requested,
            "data": [file.fingerprint() for file in self._data_files],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._open(Source.unpacked(*state["source"]), state["options"], state["providers"])
        for file, fingerprint in zip(self._data_files, state.get("data", []), strict=False):
            file.expect(*fingerprint)
