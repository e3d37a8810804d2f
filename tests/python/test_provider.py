"""The execution provider, inside the stock ONNX Runtime. Expected values are that one's alone.

The last tests run this file again: on older releases, and on a simulated GPU.
"""

import contextlib
import ctypes
import importlib
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from harness import DIGITS, ROOT, assert_close, make_model, parse_model, side_packages
from onnx import helper, numpy_helper
from onnx.backend.test.runner import Runner
from test_install import call

from models import layout, reference

BEST, HOST = "GraphexecExecutionProvider", "GraphexecHostExecutionProvider"
SIMULATED = "libprovider_on_simulated_gpu.so"
LIBRARY = os.environ.get("GX_PROVIDER_LIBRARY", "libgraphexec_provider.so")
RELEASE = tuple(map(int, ort.__version__.split(".")[:3]))


@pytest.fixture(scope="module")
def library(provider):
    return provider.with_name(LIBRARY)


@pytest.fixture(scope="module")
def devices(graphexec, library):
    ort.register_execution_provider_library("graphexec", str(library))
    return {device.ep_name: device for device in reversed(ort.get_ep_devices())}


@pytest.fixture
def gpu(devices, lacking):
    if "cuda" not in devices[BEST].ep_metadata["backends"]:
        lacking("cuda", "see gx devices")
    return devices[BEST]


@pytest.fixture
def open_on(devices):
    def open_session(model, options=None, device=BEST, whole=True, **settings):
        options = options or ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(whole)))
        options.add_provider_for_devices([devices[device]], settings)
        return ort.InferenceSession(model, options, enable_fallback=False)

    return open_session


def alone(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def text(graph, domain=None):
    return parse_model(graph, domain, opset=21)


@pytest.fixture
def placed(open_on, tmp_path):
    """Compares with ONNX Runtime alone. Gives the operators that it kept, and our parts' count."""

    def run(model, feed):
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
        session = open_on(model, options, whole=False)
        for ours, theirs in zip(session.run(None, feed), alone(model).run(None, feed), strict=True):
            assert_close(ours, theirs)
        events = json.loads(Path(session.end_profiling()).read_text())
        ops = {event["args"]["op_name"] for event in events if event["cat"] == "Node"}
        parts = {op for op in ops if op.startswith(BEST)}
        return {op for op in ops - parts if not op.startswith("Memcpy")}, len(parts)

    return run


@pytest.mark.parametrize("name", ["bert-tiny-random-torchscript", "resnet-tiny-random-dynamo"])
@pytest.mark.parametrize("backends", ["cpu", "webgpu", "cuda"])
def test_a_network_is_one_part(open_on, network, require, backends, name):
    folder = network(name)
    device = BEST if require(backends) == "cuda" else HOST
    session = open_on(folder / "model.onnx", device=device, backends=backends)
    for data_set in layout.data_sets(folder):
        outputs = session.run(None, layout.read_feed(data_set))
        for ours, theirs in zip(outputs, layout.read_outputs(data_set), strict=True):
            assert reference.relative_error(ours, theirs) < 1e-4


def test_a_declined_node_splits_the_graph_once_for_all_its_branches(placed, rng):
    model = text("""g (float[n, 4] x) => (float[n, 4] y, float[n, 4] a) <float w = {3}> {
        a = Mul(x, w)  b = Sin(x)  side = Cos(a)
        p = Cast <to = 8> (a)  q = Cast <to = 1> (p)
        r = Cast <to = 8> (b)  s = Cast <to = 1> (r)
        t = Sum(q, s, side)  y = Mul(t, w) }""")
    assert placed(model, {"x": rng.standard_normal((5, 4), np.float32)}) == ({"Cast"}, 2)


def test_sequences_stay_with_onnx_runtime(placed, rng):
    model = text("""g (float[3, 2] x) => (float[1, 6] y) {
        a = Exp(x)  list = SplitToSequence(a)  b = ConcatFromSequence <axis = 1> (list)
        y = Neg(b) }""")
    kept, parts = placed(model, {"x": rng.standard_normal((3, 2), np.float32)})
    assert (kept, parts) == ({"SplitToSequence", "ConcatFromSequence"}, 2)


def test_a_form_that_only_the_shape_rule_refuses_is_declined_with_its_reason(
    placed, open_on, rng, capfd
):
    model = text(
        """g (float[2, 16] x, uint8[128] w, float[16] most) => (float[2, 16] y) {
        [back] a = com.microsoft.MatMulBnb4
            <K = 16, N = 16, block_size = 16, quant_type = 1, transB = 0> (x, w, most)
        y = Relu(a) }""",
        "com.microsoft",
    )
    feed = {"x": rng.standard_normal((2, 16), np.float32), "most": rng.random(16, np.float32)}
    assert placed(model, feed | {"w": rng.integers(0, 256, 128, np.uint8)}) == ({"MatMulBnb4"}, 1)
    options = ort.SessionOptions()
    options.log_severity_level = 1
    open_on(model, options, whole=False)
    assert re.search(f"{BEST} declines MatMulBnb4 'back': .*transB", capfd.readouterr().err)


@pytest.mark.parametrize("turns", [0, 3])
def test_the_bodies_of_control_flow_are_ours_and_see_outer_values(placed, rng, turns):
    model = text("""g (float[4] x, int64 turns, bool flag) => (float[4] y)
        <float[4] w = {1, 2, 3, 4}, bool go = {1}> {
        a = Tanh(x)
        b = Loop(turns, go, x) <body = body (int64 i, bool c, float[4] v) => (bool d, float[4] u)
            { d = Identity(c)  t = Mul(v, w)  u = Add(t, a) }>
        z = If(flag) <then_branch = yes () => (float[4] p) { p = Sub(b, w) },
                      else_branch = no () => (float[4] q) { q = Neg(a) }>
        y = Add(z, a) }""")
    feed = {"x": rng.standard_normal(4, np.float32), "turns": np.array(turns)}
    kept, parts = placed(model, feed | {"flag": np.array(turns > 0)})
    assert (kept == {"Loop", "If"} and parts >= 3) or (RELEASE < (1, 24, 4) and parts == 2)


def test_every_kind_of_attribute_arrives(placed, rng):
    half = numpy_helper.from_array(np.float16([2.5]))
    nodes = [
        helper.make_node("ConstantOfShape", ["shape"], ["filled"], value=half),
        helper.make_node("Pad", ["x", "pads"], ["padded"], mode="reflect"),
        helper.make_node("Transpose", ["padded"], ["turned"], perm=[1, 0, 2]),
        helper.make_node("LeakyRelu", ["turned"], ["leaked"], alpha=0.25),
        helper.make_node("Softmax", ["leaked"], ["soft"], axis=-2),
        helper.make_node(
            "RNN",
            ["soft", "w", "r"],
            ["", "last"],
            hidden_size=2,
            direction="bidirectional",
            activations=["LeakyRelu", "Elu"],
            activation_alpha=[0.5, 0.125],
        ),
    ]
    feed = {"x": rng.standard_normal((3, 4, 2), np.float32), "shape": np.int64([2, 3])}
    weights = {name: rng.standard_normal((2, 2, 2), np.float32) for name in "wr"}
    weights["pads"] = np.int64([1, 0, 0, 1, 0, 0])
    model = make_model(nodes, feed, ["filled", "last"], weights)
    assert placed(model.SerializeToString(), feed) == (set(), 1)


def test_weights_may_be_external_and_defaults_may_be_overridden(open_on, tmp_path, rng):
    x, w, bias = (rng.standard_normal(shape, np.float32) for shape in [(2, 64), (64, 64), 64])
    nodes = [helper.make_node("MatMul", ["x", "w"], ["p"]), helper.make_node("Add", "pb", ["y"])]
    model = make_model(nodes, {"x": x, "b": bias}, initializers={"w": w, "b": bias})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    session = open_on(tmp_path / "model.onnx")
    assert_close(session.run(None, {"x": x})[0], x @ w + bias)
    assert_close(session.run(None, {"x": x, "b": -bias})[0], x @ w - bias)


def test_threads_share_a_session_and_a_fault_spoils_only_its_run(open_on):
    session = open_on(
        text("g (float[n] x, int64[k] i) => (float[k] y) { [pick] y = Gather(x, i) }")
    )

    def gather(size):
        x, indices = np.arange(size, dtype=np.float32), np.arange(size)[::-1].copy()
        return session.run(None, {"x": x, "i": indices})[0].tolist() == indices.tolist()

    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument, match=r"'pick'.* 7"):
        session.run(None, {"x": np.float32([1, 2]), "i": np.int64([7])})
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(gather, range(64)))


def test_precision_is_honoured(open_on, require, rng):
    model = text("g (float[32, 64] x, float[64, 32] w) => (float[32, 32] y) { y = MatMul(x, w) }")
    x, w = rng.standard_normal((32, 64), np.float32), rng.standard_normal((64, 32), np.float32)
    session = open_on(model, device=HOST, backends=require("cuda"), precision="fp16")
    assert 1e-5 < reference.relative_error(session.run(None, {"x": x, "w": w})[0], x @ w) < 1e-2


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("precission", "fp16", "no provider option 'precission'"),
        ("precision", "fp8", "choose from model, tf32"),
        ("threads", "-1", "threads cannot be '-1'"),
        ("backends", "tpu", "tpu"),
    ],
)
def test_a_bad_option_is_refused_by_name(open_on, key, value, complaint):
    with pytest.raises(Exception, match=complaint):
        open_on(DIGITS, device=HOST, **{key: value})


def test_bound_tensors_stay_on_the_gpu_and_its_blocks_are_reused(open_on, gpu, library):
    if RELEASE < (1, 32):
        pytest.skip("an older Python package cannot name a plug-in's memory")
    session = open_on(text("g (float[n] x) => (float[n] y) { y = Add(x, x) }"))
    value = ort.OrtValue.ortvalue_from_numpy(np.float32([1, 2, 3]), "cuda", 0)
    counts = []
    for _ in range(8):
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("y", "cuda")
        session.run_with_iobinding(binding)
        (value,) = binding.get_outputs()
        if LIBRARY == SIMULATED:
            counts.append(list((ctypes.c_int * 2).in_dll(ctypes.CDLL(library), "simulated_counts")))
    assert value.device_name() != "cpu" and value.numpy().tolist() == [256, 512, 768]
    assert all(count == counts[2] for count in counts[2:])


def test_a_cpp_program_loads_it(gx, library, onnxruntime_headers, tmp_path):
    (runtime,) = Path(ort.__file__).parent.glob("capi/libonnxruntime.so.1*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    for bridge in runtime.parent.glob("libonnxruntime_providers_shared.so"):
        (tmp_path / bridge.name).symlink_to(bridge)
    flags = [
        "-std=c++17",
        "-isystem",
        onnxruntime_headers,
        *["-fsanitize=address,undefined"] * gx.sanitized,
    ]
    source, program = ROOT / "examples" / "onnxruntime_provider.cpp", tmp_path / "program"
    call("c++", *flags, source, runtime, f"-Wl,-rpath,{tmp_path}", "-o", program)
    assert call(program, library, DIGITS) == "digit: 1\n"


def read_value(path, declared):
    kind = declared.type.WhichOneof("value")
    message, convert = {
        "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
        "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
    }.get(kind, (onnx.TensorProto, numpy_helper.to_array))
    return convert(message.FromString(path.read_bytes()))


def run_node_test(folder, open_session):
    graph = onnx.load(folder / layout.MODEL_FILE).graph
    session = open_session(folder / layout.MODEL_FILE)
    for data_set in layout.data_sets(folder):
        inputs, outputs = (
            {
                port.name: read_value(path, port)
                for path, port in zip(layout.tensor_files(data_set, kind), ports, strict=False)
            }
            for kind, ports in (("input", graph.input), ("output", graph.output))
        )
        Runner.assert_similar_outputs(list(outputs.values()), session.run(None, inputs), 1e-3, 1e-7)


@pytest.mark.parametrize("step", [41, pytest.param(1, marks=pytest.mark.long)])
def test_the_node_tests_that_onnx_runtime_passes_still_pass(open_on, onnx_suites, step):
    ort.set_default_logger_severity(4)
    passed, whole, failures = 0, [], {}

    def open_counting(model):
        with contextlib.suppress(ort.capi.onnxruntime_pybind11_state.Fail):
            session = open_on(model)
            whole.append(model)
            return session
        return open_on(model, whole=False)

    for folder in layout.find_folders([onnx_suites / "node"])[::step]:
        try:
            run_node_test(folder, alone)
        except Exception:
            continue
        if RELEASE < (1, 24) and re.match("test_sequence_map_(?!.*_expanded)", folder.name):
            continue  # it hides that a graph is a body, and then cannot inline our part of it
        passed += 1
        try:
            run_node_test(folder, open_counting)
        except Exception as error:
            failures[folder.name] = str(error)[:400]
    ort.set_default_logger_severity(2)
    print(f"{passed} pass alone, and {len(whole)} of them are all ours")
    assert not failures, json.dumps(failures, indent=1)
    assert len(whole) > 0.8 * passed > 0


# ---- Other hosts ----

again = pytest.mark.skipif("GX_PROVIDER_LIBRARY" in os.environ, reason="this is such a run")


def run_again(library, *arguments, **variables):
    variables = os.environ | {"GX_PROVIDER_LIBRARY": library} | variables
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, *arguments]
    return call(*command, env=variables, cwd=ROOT)


@again
def test_device_memory_copies_and_streams_on_a_simulated_gpu(graphexec, library):
    chosen = "not (network or cpp or node_tests or option or precision)"
    run_again(SIMULATED, "-k", chosen, GX_REQUIRE="cuda")


@again
@pytest.mark.long
@pytest.mark.parametrize("release", ["1.23", "1.24"])
def test_older_releases_load_it_too(graphexec, library, lacking, release):
    path = f"{side_packages(f'onnxruntime-{release}', lacking)}:{os.environ['PYTHONPATH']}"
    run_again(LIBRARY, "--long", "-k", "not (webgpu or 41)", PYTHONPATH=path)


@again
def test_python_finds_and_registers_the_packaged_library(graphexec, library):
    program = """
import sys, numpy, onnxruntime, graphexec.provider as provider
for settings in ({}, {"backends": "cpu", "mode": "eager"}):
    options = provider.session_options(**settings)
    session = onnxruntime.InferenceSession(sys.argv[1], options)
    image = numpy.load(sys.argv[1].replace("digits.onnx", "sample.npy"))
    print(session.get_providers()[0], *session.run(["digit"], {"image": image})[0])
"""
    assert call(sys.executable, "-c", program, DIGITS) == f"{BEST} 2\n{HOST} 2\n"
    assert importlib.import_module("graphexec.provider").get_ep_names() == [BEST, HOST]
