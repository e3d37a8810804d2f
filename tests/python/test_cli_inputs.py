"""The inputs that gx reads or generates, and the outputs that it writes."""

import numpy as np
import onnx
import pytest
from harness import DIGITS, identity, make_model, parse_model
from onnx import TensorProto, helper, numpy_helper

from models import layout

HOST = ["-b", "cpu_ref"]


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
    message = gx.refusal(DIGITS, "-i", f"{name}={tmp_path / 'x.npy'}")
    assert all(word in message for word in words)


@pytest.mark.parametrize("size", [0, 7, 40, 200])
def test_a_truncated_input_is_refused(gx, tmp_path, size):
    path = tmp_path / "x.npy"
    path.write_bytes(DIGITS.with_name("sample.npy").read_bytes()[:size])
    assert str(path) in gx.refusal(DIGITS, "-i", f"image={path}")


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
    assert "give it with -i" in gx.refusal(*gx.stage(model))


@pytest.mark.parametrize(
    ("key_type", "keys", "vocabulary"),
    [
        ("string", [b"b", b"a"], 'string_vocabulary = ["a", "z", "b"]'),
        ("int64", [7, 2], "int64_vocabulary = [2, 9, 7]"),
    ],
)
def test_a_map_goes_in_as_pb(gx, tmp_path, key_type, keys, vocabulary):
    graph = (
        f"g (map({key_type}, float) m) => (y) {{ y = ai.onnx.ml.DictVectorizer<{vocabulary}>(m) }}"
    )
    (tmp_path / "model.onnx").write_bytes(parse_model(graph, "ai.onnx.ml"))
    values = numpy_helper.from_list([np.array(0.5, np.float32), np.array(4, np.float32)])
    pairs = helper.make_map("m", getattr(TensorProto, key_type.upper()), keys, values)
    (tmp_path / "m.pb").write_bytes(pairs.SerializeToString())
    (y,) = gx.exec(tmp_path / "model.onnx", {}, "-i", f"m={tmp_path / 'm.pb'}", *HOST)
    assert y.tolist() == [[4, 0, 0.5]]


@pytest.mark.parametrize(("kind", "labels"), [("strings", ["no", "yes"]), ("int64s", [7, 3])])
def test_maps_go_out_as_pb_and_are_compared(gx, tmp_path, kind, labels):
    inputs = {"x": np.float32([[0.25, 0.75], [1, 0]])}
    attributes = {f"classlabels_{kind}": labels, "domain": "ai.onnx.ml"}
    model = make_model([helper.make_node("ZipMap", ["x"], ["y"], **attributes)], inputs)
    data_set = tmp_path / "test_data_set_0"
    gx.run(*gx.stage(model, inputs), "-o", data_set, *HOST)
    written = onnx.SequenceProto.FromString((data_set / "output_0.pb").read_bytes())
    keys = [label.encode() for label in labels] if kind == "strings" else labels
    assert numpy_helper.to_list(written) == [
        dict(zip(keys, row, strict=True)) for row in inputs["x"]
    ]

    onnx.save(model, tmp_path / "model.onnx")
    for scale, status in ((1, 0), (2, 1)):
        layout.write_tensors(data_set, "input", {"x": scale * inputs["x"]})
        shown = gx.run("test", tmp_path, *HOST, status=status).stdout
    assert "member 0: member 1: 2 of 2 elements differ" in shown


def test_an_optional_may_be_given_as_its_tensor(gx, tmp_path):
    graph = "g (optional(float[N]) o) => (y) { y = OptionalGetElement(o) }"
    (tmp_path / "model.onnx").write_bytes(parse_model(graph))
    assert gx.exec(tmp_path / "model.onnx", {"o": np.float32([3, 4])}, *HOST)[0].tolist() == [3, 4]


def test_text_may_come_as_bytes(gx, tmp_path):
    np.save(tmp_path / "x.npy", np.array([b"", "né".encode()]))
    model = identity(np.array(["", ""], object))
    assert gx.exec(model, {}, "-i", f"x={tmp_path / 'x.npy'}", *HOST)[0].tolist() == ["", "né"]


def test_generated_inputs_of_other_types_vary(gx):
    def generated(dtype):
        return gx.exec(identity(np.zeros(4000, dtype)), {}, *HOST)[0]

    assert set(generated(np.int8).tolist()) == set(range(-128, 128))
    assert len(set(generated(object).tolist())) > 1
    parts = generated(np.complex64).view(np.float32).reshape(-1, 2)
    np.testing.assert_allclose(parts.mean(axis=0), 0.5, atol=0.02)
