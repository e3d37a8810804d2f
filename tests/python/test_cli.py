"""The command line's contract: arguments, exit statuses, files and JSON keys."""

import gzip
import json
import subprocess

import numpy as np
import onnx
import pytest
from harness import DIGITS, ROOT, make_model
from onnx import helper

SAMPLE = f"image={DIGITS.with_name('sample.npy')}"
HOST = ["-b", "cpu_ref"]


@pytest.mark.parametrize("command", ["exec", "plan", "check", "bench"])
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (DIGITS.read_bytes()[:5000], "truncated"),
        (b"hello, world\n", "text"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"\n<!DOCTYPE html>\n<html></html>\n", "HTML"),
        (onnx.printer.to_text(onnx.load(DIGITS)).encode(), "ONNX's text formats"),
        (str(onnx.load(DIGITS)).encode(), "ONNX's text formats"),
        (gzip.compress(b"model"), "gzip"),
        (b"PK\x03\x04\x00\x00\x08\x08", "PyTorch"),
        (b'\x08\0\0\0\0\0\0\0{"a": 1}', "safetensors"),
        (bytes(range(255, 0, -1)), "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(gx, tmp_path, command, contents, cause):
    path = tmp_path / "model.onnx"
    if contents is not None:
        path.write_bytes(contents)
    message = gx.refusal(command, path)
    assert str(path) in message
    assert cause in message.replace(str(path), "")


def test_an_unknown_operator_is_named(gx):
    node = helper.make_node("Frobnicate", ["x"], ["y"], name="odd\none", domain="com.example")
    message = gx.refusal(*gx.stage(make_model([node], {"x": np.zeros(1, np.float32)})))
    assert all(word in message for word in ("Frobnicate", "com.example", "odd one", "model.onnx"))


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ([], "--help"),
        (["exce"], "exce"),
        (["exec"], "model"),
        ([DIGITS, DIGITS], "does not expect"),
        ([DIGITS, "--fast"], "--fast"),
        ([DIGITS, "--mode", "quick"], "quick"),
        ([DIGITS, "--threads", "0"], "--threads"),
        ([DIGITS, "--seed", "-1"], "--seed"),
        ([DIGITS, "--device", 2**31], "--device"),
        ([DIGITS, "--device", 99], "cuda"),
        ([DIGITS, "--oracle", "-b", "cpu"], "--oracle"),
        ([DIGITS, "-i"], "NAME=FILE"),
        ([DIGITS, "-i", SAMPLE, "-i", SAMPLE], "twice"),
        ([DIGITS, "-i", "image=absent.npy"], "absent.npy"),
        ([DIGITS, "--dim", "bacth=2"], "'batch'"),
        ([DIGITS, "--dim", "batch=two"], "two"),
        ([DIGITS, "--dim", f"batch={2**62}"], "too large"),
        ([DIGITS, "--target", "sm_90"], "--target"),
        ([DIGITS, "-b", "abacus"], "abacus"),
        ([DIGITS, *HOST, "--mode", "capture"], "capture"),
        (["test", ROOT / "docs"], "no test"),
        (["test", ROOT / "absent"], "absent"),
        (["test", ROOT / "tests" / "models", "-b", "abacus"], "abacus"),
    ],
)
def test_bad_usage_is_refused(gx, arguments, word):
    assert word in gx.refusal(*arguments)


def test_a_failure_under_json_is_one_object(gx):
    report = gx.json("exec", "absent.onnx", status=2)
    assert report["ok"] is False
    assert "absent.onnx" in report["error"]


def test_help_and_version(gx):
    assert "--no-fallback" in gx.run("--help").stdout
    assert gx.run("--version").stdout == f"gx {gx.json('--version')['version']}\n"


def test_exec_has_three_spellings(gx):
    for command in ([gx, "exec"], [gx], [gx.path.with_name("exec")]):
        text = subprocess.check_output([*command, DIGITS, "-i", SAMPLE, *HOST], text=True)
        assert "largest at index 2" in text
        assert "backend: cpu_ref" in text
        assert "generated" not in text


def test_the_oracle_alone_gives_the_same_outputs(gx):
    alone = gx.json(DIGITS, "--oracle")["outputs"]
    assert alone == gx.json(DIGITS, *HOST)["outputs"]
    assert alone[1]["shape"] == [1, 10]


def test_a_fault_exits_with_one(gx):
    inputs = {"x": np.zeros(3, np.float32), "i": np.array([7])}
    model = make_model([helper.make_node("Gather", ["x", "i"], ["y"], name="pick")], inputs)
    assert "pick" in gx.run(*gx.stage(model, inputs), *HOST, status=1).stderr


def test_a_folder_that_cannot_be_written_exits_with_one(gx):
    assert str(DIGITS) in gx.run(DIGITS, *HOST, "-o", DIGITS / "out", status=1).stderr


def test_json_is_valid_for_any_name_and_value(gx, tmp_path):
    inputs = {"x": np.array([-1, -2], np.float32)}
    model = make_model([helper.make_node("Sqrt", ["x"], ["y"], name="PLACEHOLDER")], inputs)
    path = tmp_path / "model.onnx"
    path.write_bytes(
        model.SerializeToString().replace(b"PLACEHOLDER", b'"\\\n\xff\xed\xa0\x80\xc3\xa9%s')
    )
    for command, status in (("exec", 0), ("check", 1), ("plan", 0)):
        arguments = [gx, command, *gx.stage(path, inputs), *HOST, "--json"]
        process = subprocess.run(arguments, capture_output=True)
        assert process.returncode == status
        report = json.loads(process.stdout.decode(), parse_constant=pytest.fail)
    assert report["nodes"][0]["name"] == '"\\\n' + "\ufffd" * 4 + "é%s"


def test_plan_lists_every_node_of_the_file(gx, backend):
    nodes = [
        helper.make_node("Constant", [], ["two"], name="two", value_float=2.0),
        helper.make_node("Mul", ["x", "two"], ["y"], name="double"),
    ]
    model = make_model(nodes, {"x": np.zeros(100, np.float32)})
    plan = gx.plan(model, {}, "-b", backend)
    assert plan["nodes"] == [
        {"name": "two", "op": "Constant", "backend": "folded", "declined": []},
        {"name": "double", "op": "Mul", "backend": backend, "declined": []},
    ]
    assert (plan["launches"], plan["stages"]) == (1, 1)
    assert "double" in gx.run("plan", *gx.stage(model), "-b", backend).stdout


def test_exec_says_why_a_node_fell_back(gx, device):
    inputs = {"x": np.array(["a"], object)}
    model = make_model([helper.make_node("StringConcat", ["x", "x"], ["y"], name="join")], inputs)
    arguments = [*gx.stage(model, inputs), "-b", device]
    assert f"join (StringConcat) runs on cpu_ref; {device}: " in gx.run(*arguments).stdout
    assert "join" in gx.refusal(*arguments, "--no-fallback")


@pytest.mark.parametrize("extra", [[], ["--host-io"]])
def test_bench_reports_its_keys(gx, backend, extra):
    report = gx.json("bench", DIGITS, "-b", backend, "--runs", 7, "--cache", "", *extra)
    assert report["runs"] == 7
    assert 0 < report["p10_ms"] <= report["median_ms"] <= report["p90_ms"]
    assert min(report["load_ms"], report["first_ms"]) > 0
    assert (report["kernels_compiled"] == 0) == backend.startswith("cpu")


def test_devices_explains_each_backend(gx):
    backends = {entry["name"]: entry for entry in gx.json("devices")["backends"]}
    assert {"cuda", "webgpu", "cpu", "cpu_ref"} <= set(backends)
    assert backends["cpu_ref"]["available"]
    for name, entry in backends.items():
        assert entry["detail"]
        if not entry["available"]:
            assert name in gx.refusal(DIGITS, "-b", name)


@pytest.mark.parametrize(("size", "stays"), [(4, False), (64, True)])
def test_a_tiny_node_between_two_on_the_host_joins_them(gx, size, stays):
    """Unless the user names the backends."""
    inputs = {"x": np.ones((size, size), np.float32)}
    nodes = [
        helper.make_node("RandomUniformLike", ["x"], ["noise"]),
        helper.make_node("Abs", ["noise"], ["odds"]),
        helper.make_node("Bernoulli", ["odds"], ["y"]),
    ]
    model = make_model(nodes, inputs)
    first, middle, _ = gx.plan(model, inputs)["nodes"]
    assert first["backend"] == "cpu"
    gpus = [declined["backend"] for declined in first["declined"]]
    assert middle["backend"] == (gpus[0] if gpus and stays else "cpu")
    assert all("tiny" in declined["reason"] for declined in middle["declined"])
    assert gx.plan(model, inputs, "-b", "cpu")["nodes"][1]["backend"] == "cpu"


def test_a_plug_in_sees_attributes_of_every_kind(gx):
    inputs = {"x": np.zeros(1, np.float32)}
    plugin = ["--plugin", gx.path.with_name("plugin_quirks.so"), *HOST]

    def echo(value):
        node = helper.make_node("Echo", ["x"], ["y"], domain="quirks", value=value)
        return make_model([node], inputs)

    matrix = [[1, 2], [3, 4]]
    tensor = onnx.numpy_helper.from_array(np.float32(matrix))
    for value, expected in [(1.5, 1.5), ([1.5], [1.5]), (tensor, matrix)]:
        assert gx.exec(echo(value), inputs, *plugin)[0].tolist() == expected
    assert "a word" in gx.run(*gx.stage(echo("a word"), inputs), *plugin, status=1).stderr
