"""gx tune. tests/c/test_tuning.c has the choosing and recording, which need no GPU."""

import numpy as np
from harness import DIGITS, make_model
from onnx import helper


def test_a_backend_with_no_choices_says_so(gx):
    assert "nothing to tune" in gx.run("tune", DIGITS, "-b", "cpu").stdout
    report = gx.json("tune", DIGITS, "-b", "cpu")
    assert (report["tunable"], report["recorded"], report["before_ms"]) == (0, 0, None)


def test_later_plans_have_what_was_recorded(gx, require, rng, tmp_path):
    inputs = {"x": rng.standard_normal((200, 1024)).astype(np.float16)}
    weights = {"w": rng.standard_normal((1024, 384)).astype(np.float16)}
    model = make_model([helper.make_node("MatMul", ["x", "w"], ["y"])], inputs, ["y"], weights)
    staged = [*gx.stage(model, inputs), "-b", require("cuda")]
    case = [*staged, "--cache", tmp_path]
    (default,) = gx.json("plan", *case)["steps"]
    report = gx.json("tune", *case, "--runs", 200)
    assert (report["tunable"], report["dropped"]) == (1, [])
    assert report["before_ms"] > 0
    expected = report["winners"][0]["after"] if report["recorded"] else default["config"]
    plan = gx.json("plan", *case)
    assert (plan["steps"][0]["config"], plan["kernels_compiled"]) == (expected, 0)
    assert "needs a kernel cache" in gx.refusal("tune", *staged, "--cache", "")
