"""The decoders with random weights, and their benchmark."""

import json
import subprocess
import sys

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


def test_the_benchmark_checks_and_times_each_row(gx, device, tmp_path):
    rows = ["qwen3-tiny-int4:2", "llama-tiny-fp16"]
    settings = ["--context", "20", "--runs", "3", "--bandwidth", "10", "--peers"]
    places = ["-b", device, "--gx", gx.path, "-o", tmp_path, "--json", tmp_path / "rows.json"]
    subprocess.run(
        [sys.executable, "-m", "bench.decode", *rows, *settings, *places], cwd=ROOT, check=True
    )
    for row in json.loads((tmp_path / "rows.json").read_text())["rows"]:
        assert 0 < max(row["prefill_error"], row["step_error"]) < 5e-3
        assert min(row["tokens_per_s"], row["prefill_ms"], row["bandwidth_share"]) > 0
