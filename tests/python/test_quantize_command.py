"""gx quantize."""

import json
import resource
import subprocess
from collections import Counter

import numpy as np
import onnx
import pytest
from four_bit import decode_q4_k
from harness import assert_close, make_model, ort_outputs
from layers import normal
from onnx import helper, numpy_helper

from models import decoders, reference

# The operator, and the relative error on normal values.
FORMATS = {
    "int4": ("MatMulNBits", 0.086),
    "int8": ("MatMulNBits", 0.0054),
    "nf4": ("MatMulBnb4", 0.092),
    "fp4": ("MatMulBnb4", 0.122),
    "q4_k": ("MatMulQ4K", 0.074),
}


def text_model(text, inputs, **constants):
    nodes = onnx.parser.parse_graph(f"test () => () {{ {text} }}").node
    return make_model(nodes, inputs, initializers=constants)


def quantize(gx, model, folder, form, *options):
    """The written model and the report."""
    path = folder / f"{form}.onnx"
    report = gx.json("quantize", *gx.stage(model), "-o", path, "--format", form, *options)
    return onnx.load(path), report


def operators(graph):
    return Counter(node.op_type for node in graph.node)


def relative_error(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("depth", "dtype"), [(256, np.float32), (301, np.float16)])
def test_the_reported_error_is_the_true_one(gx, tmp_path, form, depth, dtype):
    weights = normal(depth, 70, scale=0.02).astype(dtype)
    inputs = {"x": np.eye(depth, dtype=dtype)}
    model, report = quantize(gx, text_model("y = MatMul(x, w)", inputs, w=weights), tmp_path, form)
    operator, usual_error = FORMATS[form]
    assert operators(model.graph) == {operator: 1}
    onnx.checker.check_model(model)
    if form == "q4_k":
        decoded = decode_q4_k(numpy_helper.to_array(model.graph.initializer[0])).T[:depth]
    else:
        (decoded,) = reference.open_session(model.SerializeToString()).run(None, inputs)
    gx.matches(model, inputs, "cpu", expected=[decoded.astype(dtype)])
    (tensor,) = report["tensors"]
    assert tensor["error"] == pytest.approx(relative_error(decoded, weights), rel=0.02)
    assert tensor["error"] < 1.05 * usual_error
    assert tensor["output_bytes"] == sum(len(table.raw_data) for table in model.graph.initializer)
    assert report["output_bytes"] == (tmp_path / f"{form}.onnx").stat().st_size


@pytest.mark.parametrize(("form", "dtype"), [("int8", np.float32), ("nf4", np.float16)])
def test_convolutions_get_int8_weights(gx, backend, tmp_path, form, dtype):
    text = """
        wide = Conv<pads = [1, 1, 1, 1]>(x, first)
        same = Identity(depthwise)
        each = Conv<group = 40>(wide, same)
        up = ConvTranspose<strides = [2, 2]>(each, last)
        y = Conv(up, tiny)
    """
    shapes = {"first": (40, 20, 3, 3), "depthwise": (40, 1, 3, 3), "last": (40, 8, 2, 2)}
    weights = {name: normal(*shape, scale=0.1).astype(dtype) for name, shape in shapes.items()}
    inputs = {"x": normal(1, 20, 9, 9).astype(dtype)}
    original = text_model(text, inputs, tiny=normal(2, 8, 1, 1).astype(dtype), **weights)
    model, report = quantize(gx, original, tmp_path, form)
    onnx.checker.check_model(model)
    assert operators(model.graph) == {"Conv": 3, "ConvTranspose": 1, "Cast": 3, "Mul": 3}
    assert [kept["name"] for kept in report["kept"]] == ["tiny"]
    assert report["output_bytes"] < 1.25 * report["input_bytes"] / np.dtype(dtype).itemsize
    tables = {table.name: numpy_helper.to_array(table) for table in model.graph.initializer}
    for tensor in report["tensors"]:
        name = tensor["name"]
        decoded = tables[f"{name}_int8"] * tables[f"{name}_scales"].astype(np.float32)
        assert tensor["error"] == pytest.approx(relative_error(decoded, weights[name]), rel=0.02)
        assert tensor["error"] < 0.01
    (actual,) = gx.exec(model, inputs, "-b", backend)
    assert relative_error(actual, ort_outputs(model, inputs)[0]) < 3e-3
    assert relative_error(actual, ort_outputs(original, inputs)[0]) < 0.02


def language_model():
    text = """
        words = Gather(table, ids)
        angles = Gather(waves, position_ids)
        hidden = Add(words, angles)
        mixed = Gemm<transB = 1>(hidden, mixer, bias)
        halved = Gemm<alpha = 0.5>(mixed, scaled)
        columns = Transpose(table)
        y = MatMul(halved, columns)
    """
    inputs = {"ids": np.array([3, 99, -1]), "position_ids": np.arange(3)}
    weights = {"table": normal(100, 64), "waves": normal(16, 64), "bias": normal(64)}
    weights |= {"mixer": normal(64, 64, scale=0.1), "scaled": normal(64, 64, scale=0.1, seed=1)}
    return text_model(text, inputs, **weights), inputs


@pytest.mark.parametrize("form", ["int4", "int8"])
def test_a_tied_embedding_is_stored_once(gx, backend, tmp_path, form):
    original, inputs = language_model()
    model, report = quantize(gx, original, tmp_path, form)
    onnx.checker.check_model(model)
    assert [tensor["name"] for tensor in report["tensors"]] == ["table", "mixer"]
    assert {kept["name"]: kept["reason"] for kept in report["kept"]} == {
        "waves": "it is looked up by position",
        "scaled": "its Gemm sets transA, alpha or beta",
    }
    assert [table.dims[0] for table in model.graph.initializer].count(100) == 2
    assert "Transpose" not in operators(model.graph)
    (actual,) = gx.matches(model, inputs, backend, atol=1e-4)
    assert relative_error(actual, ort_outputs(original, inputs)[0]) < 3 * FORMATS[form][1]


@pytest.mark.parametrize("ending", ["y = Neg(e)", "y = Gemm<transB = 1>(e, table)"])
def test_an_embedding_with_a_short_last_block(gx, tmp_path, ending):
    inputs = {"ids": np.array([19, 0, 7])}
    original = text_model(f"e = Gather(table, ids) {ending}", inputs, table=normal(20, 50))
    model, _ = quantize(gx, original, tmp_path, "int4")
    assert "GatherBlockQuantized" in operators(model.graph)
    (actual,) = gx.matches(model, inputs, "cpu", atol=1e-4)
    assert relative_error(actual, ort_outputs(original, inputs)[0]) < 0.15


def test_a_format_without_look_ups_keeps_the_table_for_them(gx, tmp_path):
    original, inputs = language_model()
    model, report = quantize(gx, original, tmp_path, "nf4", "--keep", "mix")
    assert [tensor["name"] for tensor in report["tensors"]] == ["table"]
    assert operators(model.graph) == {"Gather": 2, "Add": 1, "Gemm": 2, "MatMulBnb4": 1}
    gx.matches(model, inputs, "cpu", atol=1e-4)


def test_branches_share_a_weight_and_the_rest_of_the_file_stays(gx, tmp_path):
    text = """y = If(choice) <
        then_branch = first () => (float[2, 48] a) { a = MatMul(x, w) },
        else_branch = second () => (float[2, 48] b) { n = Neg(x) b = MatMul(n, w) }>"""
    inputs = {"choice": np.array(False), "x": normal(2, 128)}
    original = text_model(text, inputs, w=normal(128, 48), w_int8=normal(1))
    original.graph.node[0].doc_string = "kept"
    original.producer_version = "1.2"
    model, _ = quantize(gx, original, tmp_path, "int8", "--block-size", "128")
    assert (model.graph.node[0].doc_string, model.producer_version) == ("kept", "1.2")
    assert sorted(table.name for table in model.graph.initializer) == [
        "w_int8",
        "w_int82",
        "w_scales",
    ]
    (actual,) = gx.matches(model, inputs, "cpu", atol=1e-4)
    assert relative_error(actual, ort_outputs(original, inputs)[0]) < 0.01


def test_an_old_file_that_lists_its_weights_as_inputs(gx, tmp_path):
    inputs = {"x": normal(2, 64)}
    weights = {"w": normal(64, 8), "b": normal(8)}
    node = helper.make_node("Gemm", ["x", "w", "b"], ["y"])
    original = make_model([node], inputs | weights, initializers=weights, opset=8)
    original.ir_version = 3
    model, _ = quantize(gx, original, tmp_path, "int4")
    onnx.checker.check_model(model)
    assert [value.name for value in model.graph.input] == ["x"]
    gx.matches(model, inputs, "cpu")


@pytest.mark.parametrize("form", ["int4", "nf4", "q4_k"])
def test_zeros_stay_zero_and_what_is_not_finite_is_kept(gx, tmp_path, form):
    inputs = {"x": normal(1, 256)}
    broken = normal(256, 4)
    broken[7, 1], broken[9, 2] = np.inf, np.nan
    text = "y = MatMul(x, zeros) z = MatMul(x, broken)"
    original = text_model(text, inputs, zeros=np.zeros((256, 4), np.float32), broken=broken)
    model, report = quantize(gx, original, tmp_path, form)
    assert [(tensor["name"], tensor["error"]) for tensor in report["tensors"]] == [("zeros", 0)]
    assert "NaN" in report["kept"][0]["reason"]
    assert not gx.exec(model, inputs, "-b", "cpu_ref")[0].any()


def with_data_file(folder):
    model, inputs = language_model()
    onnx.save(model, folder / "in.onnx", save_as_external_data=True, location="out.onnx.data")
    return folder / "in.onnx", inputs


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_external_data_is_read_and_written(gx, tmp_path):
    source, inputs = with_data_file(tmp_path)
    outputs = []
    for name, options in (("one.onnx", []), ("two.onnx", ["--external-data"])):
        path = tmp_path / "made" / name
        process = gx.run("quantize", source, "-o", path, "--format", "int4", *options)
        assert "quantising 2/2 mixer" in process.stderr
        outputs += reference.open_session(str(path)).run(None, inputs)
    assert set(contents(tmp_path / "made")) == {"one.onnx", "two.onnx", "two.onnx.data"}
    np.testing.assert_array_equal(*outputs)
    assert_close(gx.exec(path, inputs)[0], outputs[0], atol=1e-4)


@pytest.mark.parametrize("name", ["in.onnx", "link.onnx", "out.onnx", "out.onnx.data"])
def test_it_will_not_write_over_its_input(gx, tmp_path, name):
    source, _ = with_data_file(tmp_path)
    (tmp_path / "link.onnx").symlink_to(source)
    before = contents(tmp_path)
    said = gx.run("quantize", source, "-o", tmp_path / name, "--format", "nf4", status=2).stderr
    assert "part of the input" in said
    assert contents(tmp_path) == before


@pytest.mark.parametrize("options", [[], ["--external-data"]])
def test_a_failed_write_leaves_the_older_output(gx, tmp_path, options):
    source, _ = with_data_file(tmp_path)
    (tmp_path / "old.onnx").write_text("older")
    before = contents(tmp_path)
    process = subprocess.run(
        [gx, "quantize", source, "-o", tmp_path / "old.onnx", "--format", "int4", *options],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
        capture_output=True,
        text=True,
    )
    assert (process.returncode, "File too large" in process.stderr) == (1, True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("text", "options", "complaint"),
    [
        ("y = MatMul(x, w)", ["--format", "int5"], "--format int4"),
        ("y = MatMul(x, w)", [], "--format int4"),
        ("y = MatMul(x, w)", ["--format", "nf4", "--block-size", "48"], "--block-size"),
        ("y = MatMul(x, w)", ["--format", "q4_k"], "whole blocks would be no smaller"),
        ("y = Add(x, w)", ["--format", "int4"], "nothing to quantise"),
    ],
)
def test_refusals(gx, tmp_path, text, options, complaint):
    staged = gx.stage(text_model(text, {"x": normal(8, 8)}, w=normal(8, 8)))
    assert complaint in gx.run("quantize", *staged, "-o", tmp_path / "o", *options, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_a_decoder_folder_becomes_one_that_generates(gx, tmp_path):
    source = decoders.make("qwen3-tiny-fp16", tmp_path)
    arguments = ["quantize", f"{source}/", "-o", tmp_path / "small", "--format", "int8"]
    gx.run(*arguments)
    assert set(contents(tmp_path / "small")) == {
        "genai_config.json",
        "model.onnx",
        "model.onnx.data",
    }
    assert "exists" in gx.run(*arguments, status=2).stderr
    logits = []
    for folder in (source, tmp_path / "small"):
        options = ["--tokens", "5,6,7", "-n", "3", "--force", "8,9", "--ignore-eos", "-b", "cpu"]
        gx.run("generate", folder, *options, "-o", tmp_path / "logits")
        logits.append(np.load(tmp_path / "logits" / "logits.npy"))
    assert 0 < relative_error(logits[1], logits[0]) < 0.03


@pytest.mark.long
def test_past_two_gigabytes_the_weights_get_a_file_of_their_own(gx, tmp_path):
    inputs = {"x": normal(1, 64), "at": np.array([2**29 - 1])}
    model = text_model(
        "p = MatMul(x, w) e = Gather(huge, at) y = Add(p, e)", inputs, w=normal(64, 8)
    )
    huge = model.graph.initializer.add(name="huge", data_type=onnx.TensorProto.FLOAT, dims=[2**29])
    huge.data_location = onnx.TensorProto.EXTERNAL
    huge.external_data.add(key="location", value="huge.bin")
    with (tmp_path / "huge.bin").open("wb") as file:
        file.seek(2**31 - 4)
        file.write(np.float32(1000).tobytes())
    (tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    path = tmp_path / "out.onnx"
    process = gx.run("quantize", tmp_path / "in.onnx", "-o", path, "--format", "int4", "--json")
    assert json.loads(process.stdout)["files"] == [str(path), f"{path}.data"]
    (expected,) = reference.open_session(str(path)).run(None, inputs)
    assert expected.min() > 900
    assert_close(gx.exec(path, inputs, "-b", "cpu_ref")[0], expected)
