"""graphexec as an `onnx.backend`. This module needs the onnx package."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.backend import base

from graphexec import InferenceSession, InvalidArgument, InvalidModel, Unsupported, _providers


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the model's order, or one array. Outputs also go by name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            ports = self.session.get_inputs() + self.session.get_overridable_initializers()
            if len(values) > len(ports):
                raise InvalidArgument(f"the model takes {len(ports)} inputs, not {len(values)}")
            inputs = {port.name: value for port, value in zip(ports, values, strict=False)}
        names = [port.name for port in self.session.get_outputs()]
        return base.namedtupledict("Outputs", names)(*self.session.run(None, inputs))


def _provider(device: str) -> tuple[str, dict[str, str]]:
    kind, _, number = device.lower().partition(":")
    return kind, {"device_id": number or "0"}


class Backend(base.Backend):
    """Devices are "CPU", "CUDA", "CUDA:1" and "WEBGPU". It takes sess_options and providers."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind = _provider(device)[0]
        return any(found.backend == kind and found.is_available for found in _providers.devices())

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        # ONNX's test runner also passes keywords of its own, such as tolerances.
        options, providers = kwargs.get("sess_options"), kwargs.get("providers")
        contents = model.SerializeToString()
        return BackendRep(InferenceSession(contents, options, providers or [_provider(device)]))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except (InvalidModel, Unsupported):
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`inputs` is a dict, or a list in the node's order. `opset_version` is its domain's."""
        names = [name for name in node.input if name]
        feed = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [onnx.ValueInfoProto(name=name) for name in feed],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        newest = {
            "": onnx.defs.onnx_opset_version(),
            "ai.onnx.ml": onnx.defs.onnx_ml_opset_version(),
        }
        version = kwargs.get("opset_version", newest.get(node.domain, 1))
        opsets = [onnx.helper.make_opsetid(node.domain, version)]
        model = onnx.helper.make_model(graph, opset_imports=opsets)
        return cls.prepare(model, device, **kwargs).run(feed)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run = run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
