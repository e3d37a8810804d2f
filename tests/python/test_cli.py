"""The command line's contract: arguments, exit statuses, files and JSON keys."""

import gzip
import json
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from harness import ROOT, make_model
from onnx import TensorProto, helper, numpy_helper

from models import layout

DIGITS = ROOT / "models" / "digits" / "digits.onnx"
SAMPLE = f"image={DIGITS.with_name('sample.npy')}"
HOST = ["-b", "cpu_ref"]


def refusal(gx, *arguments):
    process = gx.run(*arguments, status=2)
    assert process.stdout == ""
    assert len(process.stderr.splitlines()) == 1
    return process.stderr


def identity(array, shape=None):
    shapes = None if shape is None else {"x": shape}
    return make_model([helper.make_node("Identity", ["x"], ["y"])], {"x": array}, shapes=shapes)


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
    message = refusal(gx, command, path)
    assert str(path) in message
    assert cause in message.replace(str(path), "")


def test_an_unknown_operator_is_named(gx):
    node = helper.make_node("Frobnicate", ["x"], ["y"], name="odd\none", domain="com.example")
    message = refusal(gx, *gx.stage(make_model([node], {"x": np.zeros(1, np.float32)})))
    assert all(word in message for word in ("Frobnicate", "com.example", "odd one", "model.onnx"))


@pytest.mark.parametrize(
    ("name", "array", "words"),
    [
        ("picture", np.zeros((1, 8, 8), np.float32), ["'picture'", "'image'"]),
        ("image", np.zeros((1, 8, 8), np.float64), ["'image'", "float64", "float32"]),
        ("image", np.zeros((1, 8, 9), np.float32), ["'image'", "[1, 8, 9]", "[?, 8, 8]"]),
        ("image", np.zeros((8, 8), np.float32), ["'image'", "[8, 8]"]),
        ("image", np.zeros(1, "datetime64[s]"), ["'image'", "M8"]),
    ],
)
def test_a_wrong_input_is_named(gx, tmp_path, name, array, words):
    np.save(tmp_path / "x.npy", array)
    message = refusal(gx, DIGITS, "-i", f"{name}={tmp_path / 'x.npy'}")
    assert all(word in message for word in words)


@pytest.mark.parametrize("size", [0, 7, 40, 200])
def test_a_truncated_input_is_refused(gx, tmp_path, size):
    path = tmp_path / "x.npy"
    path.write_bytes(DIGITS.with_name("sample.npy").read_bytes()[:size])
    assert str(path) in refusal(gx, DIGITS, "-i", f"image={path}")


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
    assert word in refusal(gx, *arguments)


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


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("code", "version"),
    [("<f4", 1), (">f4", 2), (">f2", 3), (">i8", 1), ("u1", 1), ("?", 1), (">c8", 1), ("<f8", 1)],
)
def test_npy_files_of_any_layout_are_read(gx, tmp_path, rng, code, version, order):
    values = rng.integers(0, 3, (2, 3, 4)) * (1 + 2j if "c" in code else 1)
    array = np.asarray(values.astype(code), order=order)
    with (tmp_path / "x.npy").open("wb") as file:
        np.lib.format.write_array(file, array, (version, 0))
    native = array.astype(array.dtype.newbyteorder("="))
    (result,) = gx.exec(identity(native), {}, "-i", f"x={tmp_path / 'x.npy'}", *HOST)
    np.testing.assert_array_equal(result, native, strict=True)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0, 5)])
def test_npy_files_of_any_rank_are_written(gx, tmp_path, shape):
    array = np.ones(shape, np.int32)
    np.save(tmp_path / "x.npy", array)
    (result,) = gx.exec(identity(array), {}, "-i", f"x={tmp_path / 'x.npy'}", *HOST)
    np.testing.assert_array_equal(result, array, strict=True)


def test_text_comes_from_npy_and_goes_to_pb(gx, tmp_path):
    words = np.array(["", "naïve", "日本", "🙂"])
    np.save(tmp_path / "x.npy", words)
    (result,) = gx.exec(identity(words.astype(object)), {}, "-i", f"x={tmp_path / 'x.npy'}", *HOST)
    assert list(result) == list(words)


def embedding_model():
    inputs = {"ids": np.zeros((1, 1), np.int32), "keep": np.zeros((1, 1), np.int64)}
    nodes = [
        helper.make_node("Cast", ["ids"], ["wide"], to=TensorProto.INT64),
        helper.make_node("Gather", ["table", "wide"], ["y"]),
        helper.make_node("Identity", ["keep"], ["kept"]),
    ]
    shapes = {"ids": ["batch", "length"], "keep": ["batch", "length + 1"]}
    return make_model(nodes, inputs, ["y", "kept"], {"table": np.arange(7)}, shapes=shapes)


def test_generated_inputs_suit_their_use(gx):
    rows, mask = gx.exec(embedding_model(), {}, "--dim", "length=200", *HOST)
    assert set(rows.flat) == set(range(7))
    np.testing.assert_array_equal(mask, np.ones((1, 201)))


def test_generated_inputs_take_their_sizes_from_given_ones(gx):
    given = {"ids": np.zeros((3, 5), np.int32)}
    report = gx.json(*gx.stage(embedding_model(), given), *HOST)
    assert report["generated_inputs"] == ["keep"]
    assert report["outputs"][1]["shape"] == [3, 6]


def test_generated_inputs_follow_the_seed_and_are_announced(gx):
    model = identity(np.zeros(1, np.float32), [None])
    first, again, other = (
        gx.exec(model, {}, "--dim", "x:0=9", "--seed", seed, *HOST)[0] for seed in (1, 1, 2)
    )
    assert first.shape == (9,)
    assert (first == again).all()
    assert (first != other).all()
    assert "generated from seed 0: x float32 [1]" in gx.run(*gx.stage(model), *HOST).stdout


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
    assert "join" in refusal(gx, *arguments, "--no-fallback")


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
            assert name in refusal(gx, DIGITS, "-b", name)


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


def test_sequences_and_optionals_go_in_and_out_as_pb(gx, tmp_path):
    members = [np.arange(3, dtype=np.float32), np.zeros(0, np.float32)]
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]>'
        "g (seq(float[N]) s, optional(float[N]) o) => (seq(float[N]) t, optional(float[N]) p)"
        "{ t = Identity(s)  p = Identity(o) }"
    )
    (tmp_path / "s.pb").write_bytes(numpy_helper.from_list(members).SerializeToString())
    gx.run(*gx.stage(model), "-i", f"s={tmp_path / 's.pb'}", "-o", tmp_path, *HOST)
    sequence = onnx.SequenceProto.FromString((tmp_path / "output_0.pb").read_bytes())
    optional = onnx.OptionalProto.FromString((tmp_path / "output_1.pb").read_bytes())
    assert [list(member) for member in numpy_helper.to_list(sequence)] == [[0, 1, 2], []]
    assert numpy_helper.to_optional(optional) is None
    assert "give it with -i" in refusal(gx, *gx.stage(model))
