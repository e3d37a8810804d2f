"""InferenceSession, beside ONNX Runtime's wherever the two should agree."""

import copy
import gc
import os
import pickle
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import ROOT, assert_close, parse_model

from models import layout

CPU = ["CPUExecutionProvider"]
AFFINE = """affine (float[batch, 3] x, float[3] bias) => (float[batch, 3] y, float[?] total)
    <float[3] bias = {1, 2, 3}, int64[1] axes = {1}>
    { y = Add(x, bias)  total = ReduceSum <keepdims = 0> (y, axes) }"""
ENDLESS = """endless (int64 turns, float[1] x) => (float[1] y) {
    y = Loop(turns, , x) <body = turn (int64 i, bool go, float[1] a) => (bool on, float[1] b)
        { on = Identity(go)  b = Sin(a) }> }"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)
Y = X + np.float32([1, 2, 3])


def turns(count):
    return {"turns": np.array(count), "x": np.ones(1, np.float32)}


@pytest.fixture
def affine(graphexec):
    return graphexec.InferenceSession(parse_model(AFFINE), providers=CPU)


def test_a_network_gives_onnx_runtimes_outputs(graphexec, backend, network):
    folder = network("bert-tiny-random-dynamo")
    session = graphexec.InferenceSession(folder / "model.onnx", providers=[backend])
    peer = onnxruntime.InferenceSession(folder / "model.onnx", providers=CPU)
    for data in sorted(folder.glob("test_data_set_*")):
        feed = layout.read_feed(data)
        for ours, theirs in zip(session.run(None, feed), peer.run(None, feed), strict=True):
            assert_close(ours, theirs)


def test_ports_and_metadata_read_as_in_onnx_runtime(graphexec):
    model = onnx.load_from_string(
        parse_model(
            """all_kinds (double[n, 2, ?] a, seq(float16[]) b, map(string, float) c,
            optional(int64[2]) d, string e, float[1] f) => (double[n, 2, ?] y)
            <float[1] f = {1}> { y = Identity(a) }""",
            opset=21,
        )
    )
    model.producer_name, model.domain, model.model_version = "a producer", "org.example", 2**40
    model.doc_string, model.graph.doc_string = "façade", "of the graph"
    onnx.helper.set_model_props(model, {"names": "{0: 'cat'}", "empty": ""})
    ours = graphexec.InferenceSession(model.SerializeToString(), providers=CPU)
    theirs = onnxruntime.InferenceSession(model.SerializeToString(), providers=CPU)
    for getter in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        ports, expected = (
            [(p.name, p.type, p.shape) for p in getattr(s, getter)()] for s in (ours, theirs)
        )
        assert ports == expected
    for name, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), name)
    assert ours.get_providers() == theirs.get_providers()


def test_outputs_come_in_the_order_asked_and_outlast_later_runs(affine):
    total, y, again = affine.run(["total", "y", "total"], {"x": X})
    affine.run(["y"], {"x": X * 2})
    assert (y.tolist(), total.tolist(), again.tolist()) == (Y.tolist(), [9, 18], [9, 18])
    assert y.flags.writeable and y.flags.owndata
    assert len(affine.run([], {"x": X})) == 2


def test_a_large_output_is_whole(graphexec, backend, rng):
    session = graphexec.InferenceSession(parse_model(AFFINE), providers=[backend])
    x = rng.standard_normal((40_000, 3), np.float32)
    assert_close(session.run(["y"], {"x": x})[0], x + np.float32([1, 2, 3]))


def test_no_input_is_remembered_from_the_last_run(graphexec, affine):
    assert_close(affine.run(["y"], {"x": X, "bias": np.zeros(3, np.float32)})[0], X)
    assert_close(affine.run(["y"], {"x": X})[0], Y)
    with pytest.raises(graphexec.InvalidArgument, match="input 'x' is not set"):
        affine.run(None, {})


@pytest.mark.parametrize(
    ("outputs", "feed", "message"),
    [
        (None, {"x": X, "z": X}, "no input 'z'; it has 'x', 'bias'"),
        (["z"], {"x": X}, "no output 'z'; it has 'y', 'total'"),
        ("y", {"x": X}, "must be a list"),
        (None, {"x": X.astype(np.float64)}, "'x' has type float64, but the model takes float32"),
        (None, {"x": X.T}, r"'x' has shape \[3, 2\]"),
        (None, {"x": object()}, "input 'x': .* is no array"),
        (None, {"x": [[1, 2, 3], [4]]}, "input 'x': "),
        (None, {"x": np.zeros((2, 3), "M8[s]")}, "input 'x': .*none of ONNX's"),
        (None, {"x": np.zeros((1,) * 20, np.float32)}, "rank 20"),
    ],
)
def test_a_wrong_call_is_named_and_harms_nothing(graphexec, affine, outputs, feed, message):
    with pytest.raises(graphexec.InvalidArgument, match=message):
        affine.run(outputs, feed)
    assert_close(affine.run(["y"], {"x": X})[0], Y)


def test_each_failure_has_its_exception(graphexec, tmp_path):
    with pytest.raises(graphexec.FileError, match=r"absent\.onnx"):
        graphexec.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(graphexec.InvalidModel):
        graphexec.InferenceSession(b"not a model")
    with pytest.raises(graphexec.Unsupported, match="Imaginary"):
        graphexec.InferenceSession(parse_model("g (float x) => (float y) { y = Imaginary(x) }"))
    gather = parse_model(
        "g (float[2, 3] x, int64[n] i) => (float[n, 3] y) { [pick] y = Gather(x, i) }"
    )
    with pytest.raises(graphexec.Fault, match="pick"):
        graphexec.InferenceSession(gather, providers=CPU).run(None, {"x": X, "i": [0, 5]})
    options = graphexec.SessionOptions(memory_limit=4 << 20)
    with pytest.raises(graphexec.OutOfMemory, match="limit"):
        session = graphexec.InferenceSession(parse_model(AFFINE), options, CPU)
        session.run(None, {"x": np.zeros((1 << 20, 3), np.float32)})


def test_a_missing_provider_is_never_dropped_silently(graphexec):
    model = parse_model(AFFINE)
    missing = ["TensorrtExecutionProvider"]
    if "CUDAExecutionProvider" not in graphexec.get_available_providers():
        missing.append("CUDAExecutionProvider")
    for name in missing:
        with pytest.raises(graphexec.Unavailable, match=f"{name} is unavailable: ."):
            graphexec.InferenceSession(model, providers=[name])
        with pytest.warns(graphexec.ProviderWarning, match=f"{name} .* Using CPU") as caught:
            session = graphexec.InferenceSession(model, providers=[(name, {"device_id": 0}), *CPU])
        assert session.get_providers() == CPU
        assert caught[0].filename == __file__
    with pytest.raises(graphexec.InvalidArgument, match="'gpu' is unknown"):
        graphexec.InferenceSession(model, providers=["gpu"])


def test_providers_are_those_that_gx_finds_and_can_be_changed(graphexec, gx, require, affine):
    listed = [(entry["name"], entry["available"]) for entry in gx.json("devices")["backends"]]
    assert [(device.backend, device.is_available) for device in graphexec.devices()] == listed
    default = graphexec.InferenceSession(parse_model(AFFINE))
    assert default.get_providers() == graphexec.get_available_providers()
    require("webgpu")
    affine.set_providers(["WebGpuExecutionProvider"])
    assert affine.get_providers() == ["WebGpuExecutionProvider", *CPU]
    assert {node.backend for node in affine.plan({"x": X}).nodes} == {"webgpu"}


def test_every_setting_of_onnx_runtime_is_taken_and_documented(graphexec):
    manual = (ROOT / "docs" / "onnxruntime.md").read_text()
    for kind in ("SessionOptions", "RunOptions"):
        theirs, ours = getattr(onnxruntime, kind)(), getattr(graphexec, kind)()
        for name in dir(theirs):
            if not name.startswith("_") and not callable(getattr(theirs, name)):
                assert hasattr(ours, name) and f"`{name}`" in manual, name


def test_options_that_cannot_be_honoured_say_so(graphexec):
    model = parse_model(AFFINE)
    with pytest.warns(RuntimeWarning, match="optimized_model_filepath is not written"):
        options = graphexec.SessionOptions(optimized_model_filepath="x.onnx")
        graphexec.InferenceSession(model, options, CPU)
    with pytest.raises(graphexec.InvalidArgument, match="must be an OrtValue"):
        options.add_initializer("bias", None)
    with pytest.raises(AttributeError):
        options.precission = "fp16"
    with pytest.raises(graphexec.InvalidArgument, match="choose from model, tf32"):
        graphexec.InferenceSession(model, graphexec.SessionOptions(precision="fp8"), CPU)


def test_fallback_can_be_forbidden_in_onnx_runtimes_way(graphexec, require):
    model = parse_model("g (double[2] x) => (double[2] y) { [sine] y = Sin(x) }")
    options = graphexec.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = graphexec.InferenceSession(model, options, [require("webgpu")])
    with pytest.raises(graphexec.Unsupported, match="sine"):
        session.run(None, {"x": np.zeros(2)})


def test_threads_share_a_session(graphexec, backend):
    session = graphexec.InferenceSession(parse_model(AFFINE), providers=[backend])

    def run(rows):
        x = np.full((rows % 5 + 2, 3), rows, np.float32)
        return np.array_equal(session.run(["y"], {"x": x})[0], x + np.float32([1, 2, 3]))

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(run, range(150)))
    session.trim()
    assert run(1)


def test_another_thread_runs_meanwhile_and_can_cancel(graphexec):
    session = graphexec.InferenceSession(parse_model(ENDLESS), providers=CPU)
    options = graphexec.RunOptions()
    # Were the GIL held, the timer could not fire, and the loop would take its full minute.
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(graphexec.Cancelled):
        session.run(None, turns(10**8), options)
    with pytest.raises(graphexec.Cancelled):
        session.run(None, turns(1), options)
    options.terminate = False
    assert_close(session.run(None, turns(1), options)[0], np.sin(np.ones(1, np.float32)))


def test_a_time_limit_cancels(graphexec):
    options = graphexec.SessionOptions(time_limit_ms=20)
    with pytest.raises(graphexec.Cancelled):
        graphexec.InferenceSession(parse_model(ENDLESS), options, CPU).run(None, turns(10**8))


def test_run_async_calls_back_with_outputs_or_the_error(affine):
    answers, done = {}, threading.Semaphore(0)

    def callback(outputs, label, error):
        answers[label] = outputs, error
        done.release()

    affine.run_async(["y"], {"x": X}, callback, "good")
    affine.run_async(["y"], {}, callback, "bad")
    assert done.acquire(timeout=60) and done.acquire(timeout=60)
    assert_close(answers["good"][0][0], Y)
    assert (answers["good"][1], answers["bad"]) == ("", ([], "input 'x' is not set"))


def test_a_pickle_carries_the_model_and_its_options(graphexec, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(parse_model(AFFINE))
    options = graphexec.SessionOptions(intra_op_num_threads=1)
    session = graphexec.InferenceSession(path, options, ["cpu_ref"])
    options.intra_op_num_threads = 2
    pickled = pickle.dumps(session)
    assert_close(copy.deepcopy(session).run(["y"], {"x": X})[0], Y)

    path.write_bytes(parse_model(ENDLESS))
    with pytest.raises(graphexec.FileError, match="has changed"):
        pickle.dumps(session)
    restored = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert_close(restored.run(["y"], {"x": X})[0], Y)
    assert restored.get_session_options().intra_op_num_threads == 1
    assert {node.backend for node in restored.plan({"x": X}).nodes} == {"cpu_ref"}


def test_a_pickle_finds_external_data_from_another_folder(graphexec, tmp_path, monkeypatch):
    model = onnx.load_from_string(parse_model(AFFINE))
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([1, 2, 3]), "bias"))
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    pickled = pickle.dumps(graphexec.InferenceSession("model.onnx", providers=CPU))
    os.remove("model.onnx")
    monkeypatch.chdir("/")
    assert_close(pickle.loads(pickled).run(["y"], {"x": X})[0], Y)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_its_parents_session(graphexec):
    model = parse_model("g (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")
    options = graphexec.SessionOptions(intra_op_num_threads=2)
    session, x = graphexec.InferenceSession(model, options, CPU), np.ones((256, 256), np.float32)
    session.run(None, {"x": x})
    child = os.fork()
    if child == 0:
        try:
            os._exit(int(not (session.run(None, {"x": x})[0] == 256).all()))
        finally:
            os._exit(2)
    for _ in range(3000):
        finished, status = os.waitpid(child, os.WNOHANG)
        if finished:
            break
        time.sleep(0.01)
    else:
        os.kill(child, 9)
    assert (finished, status) == (child, 0)


def test_runs_leak_neither_references_nor_objects(graphexec):
    session = graphexec.InferenceSession(parse_model(AFFINE), providers=CPU)
    x, strided = X.copy(), np.asfortranarray(X)

    def exercise():
        session.run(None, {"x": x})
        session.run_with_ort_values(None, {"x": strided})[0].__dlpack__()
        session.plan({"x": X.tolist()})
        with pytest.raises(graphexec.InvalidArgument):
            session.run(None, {"x": x, "bias": x})

    def blocks_after(count):
        for _ in range(count):
            exercise()
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(50)
    assert blocks_after(500) - before < 250
    watched = [weakref.ref(x), weakref.ref(strided), weakref.ref(session)]
    x = strided = session = None
    assert [reference() for reference in watched] == [None] * 3


def test_a_plug_in_adds_an_operator(graphexec, gx):
    options = graphexec.SessionOptions()
    options.register_custom_ops_library(gx.path.parent / "moving_average.so")
    model = parse_model(
        "g (float[4] x) => (float[3] y) { y = com.example.MovingAverage <window = 2> (x) }",
        "com.example",
    )
    session = pickle.loads(pickle.dumps(graphexec.InferenceSession(model, options, CPU)))
    assert session.run(None, {"x": [2, 4, 8, 16]})[0].tolist() == [3, 6, 12]
