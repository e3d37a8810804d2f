"""Inputs and outputs that are chosen before a run, and may stay on the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _tensor, _types
from ._errors import InvalidArgument
from ._ortvalue import OrtValue
from ._tensor import Tensor

if TYPE_CHECKING:
    from ._runner import Runner
    from ._session import InferenceSession


def _at_address(
    device_type: str, device_id: int, element_type: Any, shape: Sequence[int], address: int
) -> Tensor:
    memory = _tensor.memory_named(device_type)
    device = device_id if memory == _tensor.CUDA else 0
    return Tensor(
        _types.type_number(element_type), _tensor.shape_of(shape), address, memory, device
    )


class IOBinding:
    """ONNX Runtime's IOBinding. It serves one thread at a time."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._feed: dict[str, Any] = {}
        # For each output, the tensor to fill or the kind of memory for a new one.
        self._targets: dict[int, Tensor | int] = {}
        self._results: list[OrtValue] = []
        # Set by a run whose inputs and outputs were all tensors, until one is bound anew.
        self._settled: tuple[Runner, dict[str, Tensor], dict[int, Tensor]] | None = None

    def _settle(self, runner: Runner) -> None:
        held = {name: x._held if isinstance(x, OrtValue) else x for name, x in self._feed.items()}
        targets = {index: x for index, x in self._targets.items() if isinstance(x, Tensor)}
        if len(targets) == len(self._targets) and all(isinstance(x, Tensor) for x in held.values()):
            self._settled = runner, held, targets

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Takes all that `run` takes, and reads it anew in each run."""
        self._session._input_index(name)
        self._feed[name] = arr_on_cpu
        self._settled = None

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Dense memory of the caller's, which must last through the runs."""
        tensor = _at_address(device_type, device_id, element_type, shape, buffer_ptr)
        self.bind_cpu_input(name, tensor)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run gives a new value on that device."""
        if buffer_ptr is None:
            self._bind_target(name, _tensor.memory_named(device_type), device_id)
            return
        if element_type is None or shape is None:
            raise InvalidArgument(f"output {name!r}: buffer_ptr needs element_type and shape")
        tensor = _at_address(device_type, device_id, element_type, shape, buffer_ptr)
        self._bind_target(name, tensor, device_id)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        tensor = ortvalue._writable(f"output {name!r}")
        self._bind_target(name, tensor, tensor.device)

    def _bind_target(self, name: str, target: Tensor | int, device: int) -> None:
        (index,) = self._session._output_indices([name])
        if (target.memory if isinstance(target, Tensor) else target) == _tensor.CUDA:
            self._session._accept_gpu_memory(f"output {name!r}", device)
        self._targets[index] = target
        self._settled = None

    def clear_binding_inputs(self) -> None:
        self._feed.clear()
        self._settled = None

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._settled = None
        self._results = []

    def synchronize_inputs(self) -> None:
        """Has nothing to do: a run is queued behind the work on its stream."""

    def synchronize_outputs(self) -> None:
        """Has nothing to do: a run waits for its outputs."""

    def get_outputs(self) -> list[OrtValue]:
        """The last run's, in the order in which they were first bound."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [np.array(value) if value.is_tensor() else value._held for value in self._results]


SessionIOBinding = IOBinding
