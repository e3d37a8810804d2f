"""What the ONNX format can say, and how it can be broken."""

import numpy as np
import onnx
import pytest
from harness import make_model
from onnx import TensorProto, helper, numpy_helper

HOST = ["-b", "cpu_ref"]
X = {"x": np.array([1, 2], np.float32)}


def parse(text, ir_version=10):
    imports = '["": 21, "local": 1]'
    return onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: {imports}> {text}")


def function(text, opset=21, overload=""):
    imports = f'["": {opset}, "local": 1]'
    return f'<domain: "local", overload: "{overload}", opset_import: {imports}> {text}'


def results(gx, model, inputs=X):
    return [output.tolist() for output in gx.exec(model, inputs, *HOST)]


def refusal(gx, model):
    return gx.run(*gx.stage(model), *HOST, status=2).stderr


def returning(*tensors):
    """A model whose outputs are its initializers."""
    outputs = [onnx.ValueInfoProto(name=tensor.name) for tensor in tensors]
    return helper.make_model(helper.make_graph([], "g", [], outputs, tensors))


@pytest.mark.parametrize("raw", [False, True])
def test_every_type_loads_from_each_field(gx, raw):
    types = [number for number in TensorProto.DataType.values() if number != TensorProto.UNDEFINED]
    tensors = []
    for number in types:
        dtype = helper.tensor_dtype_to_np_dtype(number)
        values = np.array(["a", "", "c"] if dtype.kind == "O" else [1, -2, 4]).astype(dtype)
        name = f"t{number}"
        tensors.append(
            numpy_helper.from_array(values, name)
            if raw
            else helper.make_tensor(name, number, [3], values)
        )
    outputs = gx.exec(returning(*tensors), {}, *HOST)
    for output, tensor in zip(outputs, tensors, strict=True):
        expected = numpy_helper.to_array(tensor)
        assert (output.dtype, repr(output.tolist())) == (expected.dtype, repr(expected.tolist()))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [3], "float_data": [1, 2]}, "3 values"),
        ({"dims": [3], "raw_data": bytes(11)}, "12 bytes"),
        ({"dims": [-1]}, "negative"),
        ({"dims": [2**40, 2**40]}, "too large"),
        ({"dims": [1] * 40, "float_data": [1]}, "rank 40"),
        ({"data_type": 77}, "77"),
    ],
)
def test_a_broken_initializer_is_named(gx, fields, cause):
    message = refusal(gx, returning(TensorProto(name="w", **{"data_type": 1, **fields})))
    assert "'w'" in message
    assert cause in message


def sparse_tensor(indices):
    values = numpy_helper.from_array(np.array([5, 7], np.float32), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 2])


def sparse_model(indices):
    model = make_model([helper.make_node("Add", ["x", "w"], ["y"])], X)
    model.graph.sparse_initializer.append(sparse_tensor(indices))
    return model


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initializers(gx, indices):
    assert results(gx, sparse_model(indices)) == [[[1, 7], [8, 2]]]


@pytest.mark.parametrize("indices", [[1, 4], [-1, 0], [[0, 2], [1, 0]], [1]])
def test_sparse_indices_are_checked(gx, indices):
    assert "sparse ind" in refusal(gx, sparse_model(indices))


def test_constant_nodes_of_every_form(gx):
    forms = {
        "value": (numpy_helper.from_array(np.array([[1]], np.int8)), [[1]]),
        "sparse_value": (sparse_tensor([0, 3]), [[5, 0], [0, 7]]),
        "value_float": (1.5, 1.5),
        "value_floats": ([1.5], [1.5]),
        "value_int": (3, 3),
        "value_ints": ([3, 4], [3, 4]),
        "value_string": ("a", "a"),
        "value_strings": (["a", "b"], ["a", "b"]),
    }
    nodes = [helper.make_node("Constant", [], [key], **{key: forms[key][0]}) for key in forms]
    assert results(gx, make_model(nodes, {}, forms), {}) == [form[1] for form in forms.values()]


def external_model(folder, location, **entries):
    tensor = TensorProto(name="w", data_type=1, dims=[2], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(returning(tensor).SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("offset", [0, 3, 4096])
def test_external_data_at_any_offset(gx, tmp_path, offset):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "w..bin").write_bytes(bytes(offset) + X["x"].tobytes())
    path = external_model(tmp_path, "data/w..bin", offset=offset, length=8)
    assert results(gx, path, {}) == [[1, 2]]


def test_external_data_in_a_download_cache(gx, tmp_path):
    external_model(tmp_path / "blobs", "w.bin").rename(tmp_path / "blobs" / "1")
    (tmp_path / "blobs" / "2").write_bytes(X["x"].tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "model.onnx").symlink_to("../blobs/1")
    (tmp_path / "snapshot" / "w.bin").symlink_to("../blobs/2")
    assert results(gx, tmp_path / "snapshot" / "model.onnx", {}) == [[1, 2]]


@pytest.mark.parametrize(
    ("location", "entries", "cause"),
    [
        ("../model-other.bin", {}, "outside"),
        ("{root}/model-other.bin", {}, "outside"),
        ("link.bin", {}, "outside"),
        ("absent.bin", {}, "absent.bin"),
        ("w.bin", {"offset": 1}, "truncated"),
        ("w.bin", {"offset": 2**64 - 4}, "truncated"),
        ("w.bin", {"offset": -4}, "no size"),
        ("w.bin", {"length": 4}, "has 4"),
    ],
)
def test_external_data_is_checked(gx, tmp_path, location, entries, cause):
    path = external_model(tmp_path / "model", location.format(root=tmp_path), **entries)
    path.with_name("w.bin").write_bytes(bytes(8))
    (tmp_path / "model-other.bin").write_bytes(bytes(8))
    path.with_name("link.bin").symlink_to("../model-other.bin")
    assert cause in refusal(gx, path)


def test_external_data_that_git_lfs_has_not_fetched_is_named(gx, tmp_path):
    path = external_model(tmp_path, "w.bin", offset=4096)
    (tmp_path / "w.bin").write_text("version https://git-lfs.github.com/spec/v1\nsize 4104\n")
    assert "'w.bin' is truncated or a Git LFS pointer" in refusal(gx, path)


def test_functions_nest_and_pass_attributes_and_defaults(gx):
    model = parse(
        "g (float[2] x) => (a, b) { a = local.outer <by = 3.0> (x)  b = local.outer (x) }"
        + function("outer <by> (v) => (w) { w = local.inner <factor: float = @by> (v) }")
        + function(
            "inner <factor: float = 10.0> (v) => (w)"
            "{ k = Constant <value_float: float = @factor> ()  w = Mul(v, k) }"
        )
    )
    assert results(gx, model) == [[3, 6], [10, 20]]


def test_functions_have_overloads_and_opsets_of_their_own(gx):
    model = parse(
        "g (float[2] x) => (a, b) { a = local.f:old (x)  b = local.f (x) }"
        + function("f (v) => (w) { w = Unsqueeze <axes = [0]> (v) }", opset=11, overload="old")
        + function("f (v) => (w) { w = Neg(v) }")
    )
    assert results(gx, model) == [[[1, 2]], [-1, -2]]


def test_functions_may_lack_arguments_and_return_them(gx):
    model = parse(
        "g (float[2] x) => (a, b, c) <float top = {1.5}> { a, b, c = local.f (x, , top) }"
        + function("f (v, low, high) => (w, v, w) { w = Clip(v, low, high) }")
    )
    assert results(gx, model) == [[1, 1.5], [1, 2], [1, 1.5]]


def test_a_branch_in_a_function_sees_its_names_and_attributes(gx):
    model = parse(
        "g (float[2] x, bool c) => (y) { y = local.f <slope = 2.0> (x, c) }"
        + function(
            "f <slope> (v, c) => (w) { x = Neg(v)  w = If (c) <"
            "then_branch = t () => (r) { r = LeakyRelu <alpha: float = @slope> (x) },"
            "else_branch = e () => (v) {} > }"
        )
    )
    assert results(gx, model, {**X, "c": np.array(True)}) == [[-2, -4]]
    assert results(gx, model, {**X, "c": np.array(False)}) == [[1, 2]]


def test_a_node_waits_for_what_its_inner_branches_read(gx):
    inner = "If (c) <then_branch = t () => (late) {}, else_branch = e () => (x) {}>"
    model = parse(
        "g (float[2] x, bool c) => (y) { y = If (c) <"
        f"then_branch = t () => (r) {{ r = {inner} }}, else_branch = e () => (x) {{}}>"
        "late = Neg(x) }"
    )
    assert results(gx, model, {**X, "c": np.array(True)}) == [[-1, -2]]


def test_a_long_chain_in_reverse_order_is_sorted(gx):
    names = ["x", *(f"v{index}" for index in range(50_000)), "y"]
    model = parse("g (float[2] x) => (y) {}")
    for index in reversed(range(len(names) - 1)):
        model.graph.node.add(op_type="Neg", input=[names[index]], output=[names[index + 1]])
    assert gx.exec(model, X, "--oracle")[0].tolist() == [-1, -2]


def doubling_functions(levels):
    call = "f{0} (v) => (w) {{ h = local.f{1} (v)  w = local.f{1} (h) }}"
    chain = "".join(function(call.format(level, level + 1)) for level in range(levels))
    return chain + function(f"f{levels} (v) => (v) {{}}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{ a = Add(x, y)  y = Neg(a) }", "cycle"),
        ("{ y = Add(x, ghost) }", "'ghost'"),
        ("{ z = Neg(x) }", "'y'"),
        ("{ y = Neg(x)  y = Abs(x) }", "twice"),
        ("{ y = Neg(x, x) }", "Neg"),
        ("{ y = Constant() }", "one value"),
        ("{ y = local.f (x) }" + function("f (v) => (w) { w = local.f (v) }"), "recursive"),
        ("{ y = local.f (x) }" + function("f (v) => (w) { w = Neg(x) }"), "'x'"),
        ("{ y = local.f (x) }" + function("f (v) => (w) { u = Neg(v) }"), "'w'"),
        ("{ y = local.f0 (x) }" + doubling_functions(100), "nest more than"),
        ("{ y = local.f0 (x) }" + doubling_functions(40), "expand to more than"),
    ],
    ids=lambda text: text[:24],
)
def test_a_broken_graph_is_refused(gx, text, cause):
    assert cause in refusal(gx, parse(f"g (float[2] x) => (y) {text}"))


@pytest.mark.parametrize("ir_version", [3, 10])
def test_an_initializer_is_its_inputs_default(gx, ir_version):
    model = parse("g (float[2] w = {10, 20}, float[2] x) => (y) { y = Add(x, w) }", ir_version)
    assert results(gx, model) == [[11, 22]]
    assert results(gx, model, {**X, "w": X["x"]}) == [[2, 4]]


def test_the_long_domain_name_and_negative_sizes(gx):
    model = parse("g (float[2] x) => (y) { y = Neg(x) }")
    model.graph.node[0].domain = model.opset_import[0].domain = "ai.onnx"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    assert results(gx, model) == [[-1, -2]]


@pytest.mark.parametrize(
    "counts", [[1 << 20], [1 << 16, 1 << 11], [13_200], [8_200], [4_000]], ids=str
)
@pytest.mark.parametrize("form", ["raw", "typed", "nodes"])
def test_loading_takes_little_more_memory_than_the_weights(gx, form, counts):
    if gx.sanitized:
        pytest.skip("the sanitizers' build leaves a gap after each allocation")
    tensors = [
        numpy_helper.from_array(np.ones(count, np.float32), f"w{index}")
        for index, count in enumerate(counts * ((1 << 20) // sum(counts)))
    ]
    size = sum(len(tensor.raw_data) for tensor in tensors)
    for tensor in tensors if form == "typed" else []:
        tensor.float_data.extend([1.0] * tensor.dims[0])
        tensor.ClearField("raw_data")
    model = make_model([helper.make_node("Neg", ["x"], ["y"])], X)
    if form == "nodes":
        model.graph.node.extend(
            helper.make_node("Constant", [], [t.name], value=t) for t in tensors
        )
    else:
        model.graph.initializer.extend(tensors)
    staged = [*gx.stage(model), *HOST, "--memory-limit"]
    gx.run(*staged, size * 5 // 4)
    assert "memory limit" in gx.run(*staged, size, status=1).stderr


@pytest.mark.parametrize("count", [15, 16, 17, 20_000])
def test_long_lists_in_attributes_keep_every_number(gx, rng, count):
    """Runs of unpacked numbers are packed before they are parsed."""
    integers = rng.integers(-(2**63), 2**63, count) >> rng.integers(0, 64, count)
    reals = rng.standard_normal(count, np.float32)
    nodes = [
        helper.make_node("Constant", [], ["integers"], value_ints=integers.tolist()),
        helper.make_node("Constant", [], ["reals"], value_floats=reals.tolist()),
    ]
    model = make_model(nodes, {}, ["integers", "reals"])
    assert results(gx, model, {}) == [integers.tolist(), reals.tolist()]
