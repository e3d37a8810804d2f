"""gx test, on folders in ONNX's test layout."""

import shutil

import numpy as np
import onnx
import pytest
from harness import identity

from models import layout

HOST = ["-b", "cpu_ref"]


def write_test(folder, given, expected):
    layout.write_tensors(folder / "test_data_set_0", "input", {"x": given})
    layout.write_tensors(folder / "test_data_set_0", "output", {"y": expected})
    onnx.save(identity(given), folder / "model.onnx")


@pytest.mark.parametrize("jobs", [1, 3])
def test_test_applies_the_contract(gx, tmp_path, jobs):
    def single(*values):
        return np.array(values, np.float32)

    def half(value):
        return np.array([value], np.float16)

    cases = {
        "pass/near": (single(1.0009, 5e-8), single(1, 0)),
        "pass/not-finite": (single(np.nan, -np.inf), single(np.nan, -np.inf)),
        "pass/deep/two-places": (half(1 + 2 / 1024), half(1)),
        "fail/imaginary": (np.complex64([1 + 1j]), np.complex64([1 + 2j])),
        "fail/far": (single(1.0011), single(1)),
        "fail/far-from-zero": (single(2e-7), single(0)),
        "fail/nan": (single(np.nan), single(1)),
        "fail/infinite": (single(3e38), single(np.inf)),
        "fail/three-places": (half(1 + 3 / 1024), half(1)),
        "fail/integer": (np.array([2**60 + 1]), np.array([2**60])),
        "fail/shape": (single(1), single(1).reshape(1, 1)),
        "fail/type": (single(1), np.ones(1)),
        "fail/text": (np.array(["a"], object), np.array(["ab"], object)),
    }
    spoilt = ["fail/no-model", "fail/no-data", "fail/no-output", "fail/second-set"]
    cases |= dict.fromkeys(spoilt, (single(1), single(1)))
    for name, (given, expected) in cases.items():
        write_test(tmp_path / name, given, expected)
    (tmp_path / "fail/no-model/model.onnx").unlink()
    shutil.rmtree(tmp_path / "fail/no-data/test_data_set_0")
    (tmp_path / "fail/no-output/test_data_set_0/output_0.pb").unlink()
    shutil.copytree(
        tmp_path / "fail/far/test_data_set_0", tmp_path / "fail/second-set/test_data_set_1"
    )
    (tmp_path / "pass" / "loop").symlink_to(tmp_path)

    report = gx.json("test", tmp_path, *HOST, "--jobs", jobs, status=1)
    failing = {str(tmp_path / name) for name in cases if name.startswith("fail")}
    assert {failure["name"] for failure in report["failures"]} == failing
    assert all(failure["reason"] for failure in report["failures"])
    assert (report["passed"], report["passed_without_fallback"]) == (3, 3)
    assert report["failed"] == len(failing)
    assert gx.json("test", tmp_path / "fail/far", *HOST, "--rtol", "2e-3")["passed"] == 1


def test_a_hanging_folder_fails_alone(gx, tmp_path):
    one = np.ones(1, np.float32)
    write_test(tmp_path / "a", one, one)
    write_test(tmp_path / "b", one, one)
    body = "b (int64 i, bool c, float[1] v) => (bool c, float[1] w) { w = Neg(v) }"
    forever = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[1] x) => (float[1] y) '
        f"<int64 n = {{{2**62}}}, bool yes = {{1}}> {{ y = Loop <body = {body}> (n, yes, x) }}"
    )
    onnx.save(forever, tmp_path / "a" / "model.onnx")
    report = gx.json("test", tmp_path, *HOST, "--timeout", 3, status=1)
    assert report["passed"] == 1
    assert report["failures"] == [
        {"name": str(tmp_path / "a"), "reason": "it ran for more than 3 s"}
    ]
