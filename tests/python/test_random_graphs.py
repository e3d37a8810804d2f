"""Random graphs agree with the oracle; `python -m tests.python.random_graphs` runs any number."""

import os

import numpy as np
import onnx
import pytest
from harness import assert_close, ort_outputs
from random_graphs.__main__ import main
from random_graphs.trial import Case, Trial

from models import layout


@pytest.mark.parametrize("count", [40, pytest.param(300, marks=pytest.mark.long)])
def test_devices_agree_with_the_oracle(gx, device, count, tmp_path):
    words = ["--gx", gx, "-b", device, "--count", count, "-o", tmp_path, "-j", os.cpu_count()]
    assert main(list(map(str, words))) == 0


def test_the_oracle_agrees_with_onnx_runtime(gx, tmp_path):
    """ONNX Runtime refuses or mishandles some empty tensors, so graphs with any are left out."""
    cases = [Case.of_seed(seed) for seed in range(60)]
    cases = [x for x in cases if not any(value.is_empty for value in x.graph.values.values())]
    cases = [x for x in cases if x.graph.dtype == np.float32]
    assert len(cases) > 30
    Trial(gx.path).write_all(cases, tmp_path)
    for case in cases:
        for data_set in layout.data_sets(tmp_path / case.name):
            expected = ort_outputs(case.model(), layout.read_feed(data_set))
            for actual, wanted in zip(layout.read_outputs(data_set), expected, strict=True):
                assert_close(actual, wanted, rtol=1e-3, atol=1e-3)


def test_a_seed_always_gives_the_same_graph():
    assert Case.of_seed(7).model() == Case.of_seed(7).model() != Case.of_seed(8).model()


class FailsOnSoftmax(Trial):
    def failures(self, cases, root, options):
        return {x.name: "wrong" for x in cases if "Softmax" in operators_of(x.model())}


def operators_of(model):
    return [node.op_type for node in model.graph.node]


def test_a_failure_shrinks_to_the_node_at_fault(gx, tmp_path):
    cases = map(Case.of_seed, range(100))
    case = next(x for x in cases if "Softmax" in operators_of(x.model()) and 8 < x.size() < 20)
    FailsOnSoftmax(gx.path).shrink(case, [], tmp_path / "small")
    assert operators_of(onnx.load(tmp_path / "small" / layout.MODEL_FILE)) == ["Softmax"]
    gx.run("test", "--oracle", tmp_path / "small")
