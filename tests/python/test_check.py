"""gx check. tests/c/test_check.c plants wrong kernels."""

import numpy as np
import onnx
import pytest
from harness import TEST_MODELS, make_model
from onnx import TensorProto, helper

from models import layout, reference


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs.split(), [output], name=f"make_{output}", **attributes)


def check(gx, nodes, inputs, backend, *arguments, initializers=None, status=0):
    model = make_model(nodes, inputs, initializers=initializers)
    report = gx.json("check", *gx.stage(model, inputs), "-b", backend, *arguments, status=status)
    assert report["ok"] == (status == 0) == (report["first_divergence"] is None)
    return report


@pytest.mark.parametrize("last", ["Add", "Div"])
def test_an_fp16_overflow_is_named_where_it_starts(gx, backend, tmp_path, last):
    """After Div a fused kernel is finite again, and the model as written is not."""
    inputs = {"x": np.linspace(-300, 300, 64).astype(np.float16)}
    nodes = [node("Abs", "x", "a"), node("Mul", "a a", "square"), node(last, "square k", "y")]
    constants = {"k": np.float16(1000)}
    report = check(gx, nodes, inputs, backend, "-o", tmp_path, initializers=constants, status=1)
    found = report["first_divergence"]
    assert (found["name"], found["op"]) == ("make_square", "Mul")
    assert "float16" in found["reason"]
    assert onnx.load(tmp_path / "model.onnx").graph.node[-1].name == "make_square"
    assert gx.json("test", tmp_path, "--oracle")["passed"] == 1


def test_the_reproducer_is_a_test_that_onnx_runtime_passes(gx, backend, tmp_path, rng):
    inputs = {"x": rng.standard_normal((4, 6), np.float32)}
    nodes = [
        node("Shape", "x", "shape"),
        node("Transpose", "x", "turned", perm=[1, 0]),
        node("Reshape", "turned shape", "folded"),
        node("LeakyRelu", "folded", "leaky", alpha=0.5),
        node("Sqrt", "leaky", "root"),
        node("Neg", "root", "y"),
    ]
    report = check(gx, nodes, inputs, backend, "-o", tmp_path, status=1)
    assert report["first_divergence"]["name"] == "make_root"
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    data_set = tmp_path / "test_data_set_0"
    session = reference.open_session((tmp_path / "model.onnx").read_bytes())
    (result,) = session.run(None, layout.read_feed(data_set))
    np.testing.assert_allclose(result, layout.read_outputs(data_set)[0], rtol=1e-6)
    assert gx.json("test", tmp_path, "-b", backend)["passed"] == 1


def test_a_mask_that_overflows_harmlessly_is_only_noted(gx, backend, rng):
    inputs = {"x": rng.standard_normal((3, 8)).astype(np.float16)}
    inputs["mask"] = np.array([0] * 6 + [-3e38] * 2, np.float32)
    nodes = [
        node("Cast", "mask", "half", to=TensorProto.FLOAT16),
        node("Add", "x half", "masked"),
        node("Softmax", "masked", "y"),
    ]
    assert check(gx, nodes, inputs, backend)["first_non_finite"]["name"] == "make_half"


def test_a_nan_that_was_given_is_nobodys_fault(gx, backend):
    inputs = {"x": np.array([np.nan, -np.inf, 1], np.float32)}
    assert check(gx, [node("Neg", "x", "y")], inputs, backend)["first_non_finite"] is None


def test_a_nan_inside_a_branch_names_both_nodes(gx, backend):
    def branch(op):
        result = onnx.ValueInfoProto(name=op)
        return helper.make_graph([node(op, "x", op)], op, [], [result])

    inputs = {"x": -np.ones(4, np.float32), "c": np.array(True)}
    nodes = [node("If", "c", "y", then_branch=branch("Sqrt"), else_branch=branch("Neg"))]
    found = check(gx, nodes, inputs, backend, status=1)["first_divergence"]
    assert found["name"] == "make_y"
    assert "make_Sqrt" in found["reason"]


def test_rounding_that_a_model_amplifies_is_no_alarm(gx, device, rng):
    """The oracle rounds the sum to float16, and the fused kernel does not."""
    inputs = {"x": rng.standard_normal(4096).astype(np.float16)}
    nodes = [node("Add", "x k", "sum"), node("Sub", "sum k", "y")]
    report = check(gx, nodes, inputs, device, initializers={"k": np.float16(1000.5)})
    assert report["values_compared"] == 1
    assert report["worst_error"] > 0.05


@pytest.mark.parametrize("edge", ["Floor", "QuantizeLinear"])
def test_a_long_sum_beside_an_edge_is_no_alarm(gx, backend, rng, edge):
    """The first column's sums are six rounding errors from the edge, and the rest far from it."""
    weights = rng.random((8192, 128), np.float32)
    weights[:, 1:] /= 2
    rows = rng.random((16, 8192))
    sums = 1 + np.resize([6, -6], (16, 1)) * float(np.finfo(np.float32).eps)
    inputs = {"x": np.float32(rows * sums / (rows @ weights[:, :1]))}
    nodes = [node("MatMul", "x w", "sum"), node(edge, "sum" if edge == "Floor" else "sum s", "y")]
    check(gx, nodes, inputs, backend, initializers={"w": weights, "s": np.float32(2)})


def test_a_tie_inside_a_quantised_operator_is_no_alarm(gx, backend, rng):
    """The mean of four codes ends in a half one time in four."""
    pool = node("QLinearAveragePool", "x s z s z", "y", domain="com.microsoft", kernel_shape=[2, 2])
    inputs = {"x": rng.integers(0, 256, (1, 4, 16, 16), np.uint8)}
    constants = {"s": np.float32(0.0213), "z": np.uint8(120)}
    check(gx, [pool], inputs, backend, initializers=constants)


def test_a_float16_bucket_on_its_edge_is_no_alarm(gx, backend):
    """As in T5's relative positions: log(2) / log(16) * 8 is 2, or just under it."""
    nodes = [
        node("Log", "x", "log"),
        node("Div", "log base", "share"),
        node("Mul", "share buckets", "bucket"),
        node("Cast", "bucket", "y", to=TensorProto.INT64),
    ]
    constants = {"base": np.float16(np.log(16)), "buckets": np.float16(8)}
    check(gx, nodes, {"x": np.float16([2])}, backend, initializers=constants)


def test_random_values_are_not_compared(gx, backend):
    inputs = {"x": np.zeros(64, np.float32)}
    nodes = [node("RandomNormalLike", "x", "noise"), node("Add", "x noise", "y")]
    assert check(gx, nodes, inputs, backend)["values_random"] > 0


@pytest.mark.parametrize("name", sorted(path.name for path in TEST_MODELS.glob("*-tiny-*")))
def test_real_architectures_raise_no_alarm(gx, network, device, name):
    folder = network(name)
    inputs = layout.input_arguments(layout.data_sets(folder)[-1])
    report = gx.json("check", folder / "model.onnx", *inputs, "-b", device)
    assert report["values_compared"] > 10
    assert report["output_error"] < (1e-2 if name.endswith("fp16") else 1e-4)


def test_a_loop_is_written_whole_with_what_it_captures(gx, backend, tmp_path):
    body = (
        "b (int64 i, bool c, float[2] v) => (bool d, float[2] w) { d = Identity(c) w = Mul(v, a) }"
    )
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (float[2] y) '
        "<int64 n = {9}, bool yes = {1}>"
        f"{{ a = Abs(x)  [grow] y = Loop <body = {body}> (n, yes, x) }}"
    )
    inputs = {"x": np.array([2, 1e10], np.float32)}
    report = gx.json("check", *gx.stage(model, inputs), "-b", backend, "-o", tmp_path, status=1)
    assert report["first_divergence"]["name"] == "grow"
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert layout.read_outputs(tmp_path / "test_data_set_0")[0].tolist() == [1024, np.inf]
    assert gx.json("test", tmp_path, "-b", backend)["passed"] == 1


def test_the_reproducer_keeps_attributes_of_every_kind(gx, tmp_path):
    body = """b (int64 i, bool c, float[1, 1, 2, 2] v) => (bool d, float[1, 1, 2, 2] w) {
        d = Identity(c)  shape = Shape<start = 0>(v)
        large = ConstantOfShape<value = float[1] {1e30}>(shape)
        moved = Transpose<perm = [0, 1, 3, 2]>(v)  same = Einsum<equation = "abcd->abcd">(moved)
        scaled = ai.onnx.ml.Scaler<offset = [1.0, 2.0], scale = [3.0, 4.0]>(row)
        labels = ai.onnx.ml.LabelEncoder<keys_floats = [0.0], values_strings = ["a"]>(row)
        nothing = Optional<type = float>()
        leaky = LeakyRelu<alpha = 0.5>(same)  grown = Mul(leaky, large)  w = Add(grown, scaled)
    }"""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> '
        "g (float[1, 1, 2, 2] x, float[1, 2] row) => (float[1, 1, 2, 2] y) "
        f"<int64 n = {{2}}, bool yes = {{1}}> {{ y = Loop <body = {body}> (n, yes, x) }}"
    )
    inputs = {"x": np.float32([[[[1e-30, -2e-30], [0, 1]]]]), "row": np.float32([[1, 2]])}
    shown = gx.run("check", *gx.stage(model, inputs), "-b", "cpu", "-o", tmp_path, status=1).stdout
    assert "FAILED: node 'Loop_0' (Loop)" in shown and f"a test in {tmp_path}" in shown
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    data_set = tmp_path / "test_data_set_0"
    piece = reference.open_session((tmp_path / "model.onnx").read_bytes())
    (whole,) = reference.open_session(model.SerializeToString()).run(None, inputs)
    np.testing.assert_array_equal(piece.run(None, layout.read_feed(data_set))[0], whole)
    np.testing.assert_allclose(layout.read_outputs(data_set)[0], whole, rtol=1e-6)
