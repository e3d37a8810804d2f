"""The decoders with random weights."""

import onnx
import pytest
from harness import ROOT

from models import decoders


@pytest.mark.parametrize(("form", "built"), [("int4", "cuda"), ("int4fp32", "cpu")])
def test_a_random_decoder_has_the_builders_graph(tmp_path, form, built):
    def outline(folder):
        graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
        nodes = {
            node.name: (
                (node.domain, node.op_type, list(node.input), list(node.output)),
                {a.name: (a.i, a.f) for a in node.attribute if a.name != "accuracy_level"},
            )
            for node in graph.node
        }
        tensors = {tensor.name: (tensor.data_type, tensor.dims) for tensor in graph.initializer}
        return nodes, tensors, [(port.name, port.type) for port in (*graph.input, *graph.output)]

    ours = decoders.make(f"qwen3-tiny-{form}", tmp_path)
    assert outline(ours) == outline(ROOT / "tests" / "decoders" / f"qwen3-int4-{built}")
