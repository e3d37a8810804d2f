"""Models from strangers, and files as users have them."""

import codecs
import io
import json
import lzma
import pickle
import re
import shutil
import tarfile

import numpy as np
import onnx
import pytest
from harness import ROOT, make_model, parse_model
from onnx import TensorProto, helper, numpy_helper

HOST = ["-b", "cpu_ref"]
X = {"x": np.array([[1, -2, 3]], np.float32)}


def negation(**options):
    return make_model([helper.make_node("Neg", ["x"], ["y"])], X, **options)


def field(number, payload):
    """A protobuf field that holds bytes or a message."""
    size, header = len(payload), [number << 3 | 2]
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size]) + payload


def refusal_of(gx, tmp_path, contents):
    (tmp_path / "model.onnx").write_bytes(contents)
    return gx.run(tmp_path / "model.onnx", *HOST, status=2).stderr


# ---- Limits ----


def test_too_many_nodes_are_refused_before_they_are_parsed(gx, tmp_path):
    graph = field(7, field(1, b"") * (2**21 + 1))
    assert "2097153 nodes are above the limit of 2097152" in refusal_of(gx, tmp_path, graph)


def test_too_many_messages_are_refused_before_they_are_parsed(gx, tmp_path):
    graph = field(7, field(11, b"") * 2**25)
    assert "messages are above the limit of 33554432" in refusal_of(gx, tmp_path, graph)


def test_deep_nesting_is_refused(gx, tmp_path):
    graph = b""
    for _ in range(1000):
        graph = field(1, field(5, field(6, graph)))
    assert "nest too deeply" in refusal_of(gx, tmp_path, field(7, graph))


def test_a_high_rank_is_refused(gx):
    nodes = [helper.make_node("Reshape", ["x", "shape"], ["y"])]
    model = make_model(nodes, X, initializers={"shape": np.array([1] * 16 + [3])})
    assert "16" in gx.run(*gx.stage(model, X), *HOST, status=2).stderr.split("(Reshape)")[1]


@pytest.mark.parametrize("name", ["cpu_ref", "cpu"])
def test_the_memory_limit_stops_a_huge_result(gx, name):
    nodes = [helper.make_node("Expand", ["x", "shape"], ["y"])]
    model = make_model(nodes, X, initializers={"shape": np.array([2**32, 3])})
    process = gx.run(*gx.stage(model, X), "-b", name, "--memory-limit", "1.5G", status=1)
    assert "memory limit of 1610612736 bytes" in process.stderr


# No machine has this many bytes, and no limit of graphexec's own is lower.
TERABYTES = {
    "result": "y = Expand(x, shape)",
    "temporary": "big = Expand(x, shape) sums = CumSum(big, axis) y = ReduceMax(sums)",
}


@pytest.mark.parametrize("words", [["-b", "cpu_ref"], ["-b", "cpu"], ["--oracle"]])
@pytest.mark.parametrize("case", TERABYTES)
def test_with_no_limit_set_what_the_machine_lacks_is_refused(gx, tmp_path, case, words):
    constants = f"<int64[1] shape = {{{2**42}}}, int64 axis = {{0}}>"
    path = tmp_path / "model.onnx"
    path.write_bytes(parse_model(f"g (float x) => (y) {constants} {{ {TERABYTES[case]} }}"))
    message = gx.run(path, *words, status=1).stderr
    assert "the machine can give" in message
    assert re.search(r"node '.+' \((Expand|CumSum)\)", message)
    assert int(re.search(r"(\d+) more bytes", message)[1]) >= 4 * 2**42


def test_the_memory_limit_binds_the_oracle_alone(gx):
    nodes = [helper.make_node("Expand", ["x", "shape"], ["y"])]
    model = make_model(nodes, X, initializers={"shape": np.array([2**24, 3])})
    process = gx.run(*gx.stage(model, X), "--oracle", "--memory-limit", "64M", status=1)
    assert "memory limit of 67108864 bytes" in process.stderr
    assert "(Expand)" in process.stderr


@pytest.mark.parametrize("words", [["-b", "cpu_ref"], ["-b", "cpu"], ["--oracle"]])
def test_a_negative_size_is_the_fault_of_whatever_gave_it(gx, words):
    nodes = [
        helper.make_node("Neg", ["given"], ["shape"]),
        helper.make_node("ConstantOfShape", ["shape"], ["y"]),
    ]
    given = {"given": np.array([-2, 3])}
    message = gx.run(*gx.stage(make_model(nodes, given), given), *words, status=2).stderr
    assert "input 'given'" in message
    assert "(ConstantOfShape)" in message
    message = gx.run(
        *gx.stage(make_model(nodes, X, initializers=given), X), *words, status=2
    ).stderr
    assert "input '" not in message
    assert "(ConstantOfShape)" in message


def tiny_file_that_loads_as_a_huge_one(size=2**34):
    values, places = np.ones(1, np.float32), np.zeros(1, np.int64)
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(values, "w"), numpy_helper.from_array(places), [size]
    )
    model = negation()
    model.graph.sparse_initializer.append(sparse)
    return model


def test_the_memory_limit_bounds_loading_from_python(graphexec):
    contents = tiny_file_that_loads_as_a_huge_one().SerializeToString()
    with pytest.raises(graphexec.OutOfMemory, match="memory limit of 67108864 bytes"):
        graphexec.InferenceSession(contents, graphexec.SessionOptions(memory_limit=64 << 20))


def test_the_memory_limit_bounds_loading(gx):
    model = tiny_file_that_loads_as_a_huge_one()
    process = gx.run(*gx.stage(model, X), *HOST, "--memory-limit", "64M", status=1)
    assert "model.onnx: the memory limit of 67108864 bytes" in process.stderr


def test_with_no_limit_set_loading_is_bounded_by_the_machine(gx):
    model = tiny_file_that_loads_as_a_huge_one(2**42)
    message = gx.run(*gx.stage(model, X), *HOST, status=1).stderr
    assert "the machine can give" in message
    assert "initializer 'w'" in message


def spread(name, *shape):
    """Nodes that make a float tensor of that shape from the scalar input."""
    return f"{name}_shape = Constant<value_ints = {list(shape)}>() {name} = Expand(x, {name}_shape)"


WINDOW = "kernel_shape = [40001, 40001], pads = [20000, 20000, 20000, 20000]"
ENDLESS = {
    "fused sum": ("cpu", f"{spread('a', 2**46)} y = ReduceSum(a)"),
    "fused product": ("cpu", f"{spread('a', 64, 2**40)} y = Gemm<transB = 1>(a, a)"),
    "fused pool": ("cpu", f"{spread('a', 1, 1, 512, 512)} y = MaxPool<{WINDOW}>(a)"),
    "pool": ("cpu_ref", f"{spread('a', 1, 1, 512, 512)} y = AveragePool<{WINDOW}>(a)"),
    "convolution": (
        "cpu_ref",
        f"{spread('a', 1, 1, 2**20)} y = Conv<pads = [{2**19}, {2**19}]>(a, a)",
    ),
    "einsum": (
        "cpu_ref",
        f'{spread("a", 9999)} y = Einsum<equation = "i,j,k,l->">(a, a, a, a)',
    ),
    "transform": ("cpu_ref", f"{spread('a', 1, 999983, 1)} y = DFT(a)"),
    "attention": ("cpu_ref", f"{spread('a', 1, 1, 2**20, 1)} y = Attention(a, a, a)"),
    "neighbours": ("cpu_ref", f"{spread('a', 1, 2**20, 1, 1)} y = LRN<size = {2**20 + 1}>(a)"),
    "samples": (
        "cpu_ref",
        f"""{spread("a", 1, 9999, 2, 2)} {spread("box", 1, 4)} which = Constant<value_ints = [0]>()
            y = RoiAlign<sampling_ratio = 32767>(a, box, which)""",
    ),
}


@pytest.mark.parametrize("case", ENDLESS)
def test_the_time_limit_interrupts_a_node_that_would_take_hours(gx, tmp_path, case):
    name, nodes = ENDLESS[case]
    path = tmp_path / "model.onnx"
    path.write_bytes(parse_model(f"g (float x) => (y) {{ {nodes} }}"))
    process = gx.run(path, "-b", name, "--no-fallback", "--time-limit", 0.3, status=1)
    assert "time limit of 300 ms" in process.stderr


LONG_LOOPS = {
    "Unique": "y = Unique(x)",
    "Cast": "y = Cast<to = 8>(x)",
    "TopK": f"k = Constant<value_ints = [{2**23}]>() y, places = TopK(x, k)",
    "Sum": f"y = Sum({', '.join(['x'] * 500)})",
}


@pytest.mark.parametrize("words", [HOST, ["--oracle"]])
@pytest.mark.parametrize("operator", LONG_LOOPS)
def test_the_time_limit_interrupts_a_loop_over_elements(gx, tmp_path, operator, words):
    path = tmp_path / "model.onnx"
    path.write_bytes(parse_model(f"g (float[{2**23}] x) => (y) {{ {LONG_LOOPS[operator]} }}"))
    message = gx.run(path, *words, "--time-limit", 0.4, status=1).stderr
    assert f"({operator}): the run passed its time limit of 400 ms" in message


@pytest.mark.parametrize("words", [["--memory-limit", "3X"], ["--time-limit", "0"]])
def test_a_limit_that_is_no_amount_is_refused(gx, words):
    assert words[0] in gx.run(*gx.stage(negation()), *words, status=2).stderr


def test_only_an_opset_from_the_future_is_refused(gx):
    newest = onnx.defs.onnx_opset_version()
    assert gx.exec(negation(opset=newest), X, *HOST)[0].tolist() == [[-1, 2, -3]]
    message = gx.run(*gx.stage(negation(opset=newest + 1)), *HOST, status=2).stderr
    assert f"opset {newest + 1} of ai.onnx is newer than the {newest}" in message


# ---- Files ----


def tar_of(contents):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        member = tarfile.TarInfo("model.onnx")
        member.size = len(contents)
        archive.addfile(member, io.BytesIO(contents))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (tar_of, "tar archive"),
        (lambda _: pickle.dumps({"w": 1}), "pickle"),
        (lzma.compress, "xz archive"),
        (lambda _: codecs.BOM_UTF8 + b"<html>404</html>", "HTML"),
    ],
)
def test_a_wrapped_model_is_recognised(gx, tmp_path, wrap, cause):
    assert cause in refusal_of(gx, tmp_path, wrap(negation().SerializeToString()))


def test_paths_may_have_spaces_and_any_letters(gx, tmp_path):
    folder = tmp_path / "mes modèles 模型 100%s [1]"
    folder.mkdir()
    nodes = [helper.make_node("Add", ["x", "w"], ["y"])]
    model = make_model(nodes, X, initializers={"w": np.ones(3, np.float32)})
    external = {"location": "poids é.bin", "size_threshold": 0}
    onnx.save(model, folder / "ü.onnx", save_as_external_data=True, **external)
    np.save(folder / "a=b c.npy", X["x"])
    gx.run(folder / "ü.onnx", "-i", f"x={folder / 'a=b c.npy'}", "-o", folder / "sortie é", *HOST)
    assert np.load(folder / "sortie é" / "output_0.npy").tolist() == [[2, -1, 4]]


@pytest.mark.parametrize("stale", [[1, 99], [-1, -1], [7]])
def test_stale_shapes_of_values_and_outputs_are_ignored(gx, stale):
    nodes = [helper.make_node("Neg", ["x"], ["t"]), helper.make_node("Relu", ["t"], ["y"])]
    model = make_model(nodes, X)
    for value in (model.graph.value_info[0], model.graph.output[0]):
        value.CopyFrom(helper.make_tensor_value_info(value.name, TensorProto.FLOAT, stale))
    assert gx.exec(model, X, "-b", "cpu")[0].tolist() == [[0, 2, 0]]


def test_a_config_may_come_from_windows(gx, tmp_path):
    clean = ROOT / "tests" / "decoders" / "qwen3-int4-cpu"
    folder = shutil.copytree(clean, tmp_path / "decoder")
    config = folder / "genai_config.json"
    text = json.dumps(json.loads(config.read_text()), indent="\t").replace("\n", "\r\n")
    config.write_bytes(codecs.BOM_UTF8 + text.encode())
    words = ["--tokens", "1,5,7", "-n", 3, *HOST]
    tokens = gx.json("generate", folder, *words)["tokens"]
    assert tokens == gx.json("generate", clean, *words)["tokens"]


def test_a_config_may_escape_its_letters(gx, tmp_path):
    clean = ROOT / "tests" / "decoders" / "qwen3-int4-cpu"
    folder = shutil.copytree(clean, tmp_path / "decoder")
    config = json.loads((folder / "genai_config.json").read_text())
    name = config["model"]["decoder"]["filename"] = 'modèle\t"模型" 🙂.onnx'
    (folder / "model.onnx").rename(folder / name)
    (folder / "genai_config.json").write_text(json.dumps(config, ensure_ascii=True))
    words = ["--tokens", "1,5,7", "-n", 3, *HOST]
    tokens = gx.json("generate", folder, *words)["tokens"]
    assert tokens == gx.json("generate", clean, *words)["tokens"]


def test_a_config_cannot_name_a_model_outside_its_folder(gx, tmp_path):
    named = {"model": {"decoder": {"filename": "../model.onnx"}}}
    (tmp_path / "genai_config.json").write_text(json.dumps(named))
    assert "outside its folder" in gx.run("generate", tmp_path, "--tokens", 1, status=2).stderr


def test_a_config_may_list_a_million_end_tokens(gx, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "decoders" / "windowed", tmp_path / "decoder")
    ends = {"eos_token_id": list(reversed(range(10**6)))}
    (folder / "generation_config.json").write_text(json.dumps(ends))
    assert len(gx.json("generate", folder, "--tokens", 1, "-n", 3, *HOST)["tokens"]) == 1


# ---- Names ----

HOSTILE = '../../{}*/ "\\\n#error %s%n\n}}; fn main() {{ \x1b[2J\x9b2J</script>'


def layer(name):
    """A matmul, a lookup that can fault, and a row kernel, with every name chosen by `name`."""
    x, index, w, product, picked, y = map(name, ["x", "index", "w", "product", "picked", "y"])
    inputs = {x: np.arange(8, dtype=np.float32).reshape(2, 4) / 8, index: np.array([1, 0, 1])}
    nodes = [
        helper.make_node("MatMul", [x, w], [product], name=name("first")),
        helper.make_node("Gather", [product, index], [picked], name=name("second")),
        helper.make_node("Softmax", [picked], [y], name=name("third")),
    ]
    weights = {w: np.eye(4, dtype=np.float32)}
    return make_model(nodes, inputs, [y], weights, shapes={x: [name("rows"), 4]}), inputs


def test_names_change_no_cuda_kernel(gx, nvrtc, tmp_path):
    options = ["--target", "sm_80", "--cache", tmp_path]
    assert gx.plan(*layer(str), *options)["kernels_compiled"] > 0
    assert gx.plan(*layer(HOSTILE.format), *options)["kernels_compiled"] == 0


def test_names_change_no_shader(gx, require, tmp_path):
    shaders = []
    for folder, name in [(tmp_path / "plain", str), (tmp_path / "hostile", HOSTILE.format)]:
        folder.mkdir()
        staged = gx.stage(*layer(name))
        gx.run(*staged, "-b", require("webgpu"), env={"GX_DUMP_KERNELS": str(folder)})
        shaders.append({path.name: path.read_text() for path in folder.iterdir()})
    assert shaders[0] and shaders[0] == shaders[1]


def test_names_stay_text_in_reports_and_traces_and_name_no_file(gx, tmp_path):
    staged = [*gx.stage(*layer(HOSTILE.format)), "-b", "cpu"]
    names = [HOSTILE.format(word) for word in ("first", "second", "third")]
    assert [node["name"] for node in gx.json("plan", *staged)["nodes"]] == names
    folder = tmp_path / "a" / "b"
    shown = gx.run(*staged, "-o", folder).stdout + gx.run("plan", *staged).stdout
    shown += gx.run("bench", *staged, "--runs", 1, "--profile", "--trace", folder / "trace").stdout
    assert not any(control in shown for control in ("\x1b", "\x9b", "\n#error"))
    events = json.loads((folder / "trace").read_text())["traceEvents"]
    assert {name for event in events for name in event.get("args", {}).get("nodes", [])} == {*names}
    files = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {folder / "output_0.npy", folder / "trace"}


def test_names_stay_text_in_a_finding_and_name_no_file_of_its_test(gx, tmp_path):
    name = HOSTILE.format("root")
    model = make_model(
        [helper.make_node("Sqrt", [name], [f"{name}!"], name=name)], {name: X["x"]}, [f"{name}!"]
    )
    staged = [*gx.stage(model, {name: X["x"]}), "-b", "cpu"]
    assert gx.json("check", *staged, status=1)["first_divergence"]["name"] == name
    assert "\x1b" not in gx.run("check", *staged, "-o", tmp_path / "a" / "b", status=1).stdout
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    pieces = ["model.onnx", "test_data_set_0/input_0.pb", "test_data_set_0/output_0.pb"]
    assert files == {f"a/b/{piece}" for piece in pieces}


def test_names_stay_text_when_quantising_and_name_no_file(gx, tmp_path):
    name = HOSTILE.format("w")
    inputs = {"x": np.ones((1, 64), np.float32)}
    nodes = [helper.make_node("MatMul", ["x", name], ["y"], name=name)]
    model = make_model(nodes, inputs, initializers={name: np.ones((64, 64), np.float32)})
    output = tmp_path / "a" / "b" / "small.onnx"
    words = ["quantize", *gx.stage(model), "-o", output, "--format", "int4", "--external-data"]
    process = gx.run(*words)
    assert "\x1b" not in process.stdout + process.stderr
    assert [tensor["name"] for tensor in gx.json(*words)["tensors"]] == [name]
    files = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {output, output.with_name("small.onnx.data")}
