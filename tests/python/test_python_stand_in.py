"""Standing in for ONNX Runtime: its modules, `python -m graphexec`, traces, seeds and weights."""

import gc
import itertools
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import DIGITS, assert_close, make_model, parse_model
from onnx import helper
from test_install import call

CPU = ["CPUExecutionProvider"]
STAND_IN = "import graphexec; graphexec.replace_onnxruntime()\n"
IMAGE = {"image": np.load(DIGITS.with_name("sample.npy"))}


def test_clients_find_the_modules_and_the_version_that_they_check(graphexec, tmp_path):
    """With no site-packages but NumPy, so that ONNX Runtime is not installed."""
    for entry in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / entry.name).symlink_to(entry)
    program = """
import importlib.metadata, importlib.util, numpy
graphexec.replace_onnxruntime()
import onnxruntime as ort, onnxruntime.capi._pybind_state as C
from onnxruntime.capi._pybind_state import OrtDevice, SessionIOBinding
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert ort.InferenceSession is C.InferenceSession is graphexec.InferenceSession
assert ort.capi.onnxruntime_pybind11_state.InvalidProtobuf is graphexec.InvalidModel
assert InvalidArgument is graphexec.InvalidArgument and SessionIOBinding is ort.IOBinding
assert OrtDevice(OrtDevice.cuda(), OrtDevice.default_memory(), 1) == ort.OrtDevice.make("cuda", 1)
info = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
assert info.name == "Cpu" and graphexec.__version__ in ort.get_build_info()
assert TypeHelper.ort_type_to_numpy_type("tensor(float)") is numpy.float32
assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.tools")
assert not hasattr(C, "quantize_matmul_4bits")
assert "onnxruntime" not in [each.name for each in importlib.metadata.distributions()]
print(ort.__version__, importlib.metadata.version("onnxruntime"))
"""
    versions = call(sys.executable, "-S", "-c", STAND_IN + program, cwd=tmp_path).split()
    assert versions[0] == versions[1] and int(versions[0].split(".")[1]) >= 23


def test_it_stands_in_only_before_onnx_runtime_is_imported(graphexec):
    assert sys.modules["onnxruntime"] is onnxruntime
    with pytest.raises(graphexec.Error, match="already imported"):
        graphexec.replace_onnxruntime()


def test_the_installed_tools_calibrate_on_us(graphexec, tmp_path):
    program = """
import sys, numpy, onnxruntime
from onnxruntime.quantization import CalibrationDataReader, quantize_static
class Images(CalibrationDataReader):
    feeds = [{"image": numpy.load(sys.argv[1].replace("digits.onnx", "sample.npy"))}]
    def get_next(self):
        return self.feeds.pop() if self.feeds else None
feed = Images.feeds[0]
quantize_static(sys.argv[1], "small.onnx", Images())
assert onnxruntime.InferenceSession("small.onnx").run(["digit"], feed) == [2]
assert "onnxruntime/capi" not in open("/proc/self/maps").read()
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
assert callable(quantize_matmul_4bits)
"""
    call(sys.executable, "-c", STAND_IN + program, DIGITS, cwd=tmp_path)


SCRIPT = """
import multiprocessing, sys, numpy, onnxruntime, neighbour

def classify(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    image = numpy.load(path.replace("digits.onnx", "sample.npy"))
    return type(session).__module__, int(session.run(["digit"], {"image": image})[0][0])

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(classify(sys.argv[1]) == pool.apply(classify, sys.argv[1:2]), *classify(sys.argv[1]))
    print(sys.argv[2:], sys.flags.dont_write_bytecode, sys.was_customised)
    sys.exit(7)
"""


def test_an_unchanged_program_and_its_children_run_on_us(graphexec, tmp_path):
    for name, source in {
        "program/main.py": SCRIPT,
        "program/neighbour.py": "",
        "site/sitecustomize.py": "import sys; sys.was_customised = True",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    variables = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{tmp_path / 'site'}"}
    command = [sys.executable, "-Bm", "graphexec", "--profile", "trace", "program/main.py"]
    process = subprocess.run(
        [*command, DIGITS, "-m", "graphexec"], cwd=tmp_path, env=variables, capture_output=True
    )
    assert process.stdout.decode() == "True graphexec._session 2\n['-m', 'graphexec'] 1 True\n"
    assert process.returncode == 7
    assert len([json.loads(path.read_text()) for path in tmp_path.glob("trace_*.json")]) == 3


@pytest.mark.parametrize("words", [["-m", "graphexec"], ["-m", "graphexec", "--profile"]])
def test_no_program_gets_the_usage(graphexec, words):
    process = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert process.returncode == 2 and process.stderr.startswith("usage:")


def profiled(graphexec, model, prefix, providers=CPU):
    options = graphexec.SessionOptions(enable_profiling=True, profile_file_prefix=str(prefix))
    return graphexec.InferenceSession(model, options, providers)


def test_onnx_runtimes_own_tool_reads_the_trace(graphexec, backend, tmp_path):
    from onnxruntime.transformers import profile_result_processor as tool

    session = profiled(graphexec, DIGITS, tmp_path / "trace", [backend])
    for _ in range(3):
        assert session.run(["digit"], IMAGE) == [2]
    path = session.end_profiling()
    session.run(None, IMAGE)
    assert session.end_profiling() == "" and path.startswith(f"{tmp_path}/trace_20")
    events = tool.load_profile_json(path)
    assert [event["name"] for event in events].count("model_run") == 3
    launches = [event for event in events if event["cat"] == "Node"]
    timed = {name for event in launches for name in event["args"]["nodes"]}
    assert {"scale", "choose"} <= timed <= {node.name for node in onnx.load(DIGITS).graph.node}
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(launches))
    assert "ArgMax" in "".join(tool.group_node_results(events))
    # That function knows only the providers of the CPU, CUDA and DirectML.
    assert backend == "webgpu" or "choose" in "".join(tool.parse_node_results(events))


def test_the_trace_tells_the_slow_launch_and_is_written_when_the_session_ends(graphexec, tmp_path):
    model = parse_model("""g (float[n, n] x, float[2] v) => (float[n, n] y, float[2] z)
        { [slow] y = MatMul(x, x)  [quick] z = Neg(v) }""")
    session = profiled(graphexec, model, tmp_path / "trace")
    session.run(None, {"x": np.ones((300, 300), np.float32), "v": [1, 2]})
    del session
    gc.collect()
    (path,) = tmp_path.iterdir()
    times = {event["name"]: event["dur"] for event in json.loads(path.read_text())}
    assert times["slow_kernel_time"] > times["quick_kernel_time"]
    with pytest.raises(graphexec.FileError, match="profile cannot be written"):
        profiled(graphexec, model, tmp_path / "absent" / "trace")


def test_a_seed_repeats_the_draws_of_later_sessions_profiled_or_not(
    graphexec, tmp_path, monkeypatch
):
    monkeypatch.setattr(graphexec._process, "_seed", 0)  # which is put back afterwards
    model = parse_model("g () => (float[8] y) { y = RandomNormal <shape = [8]> () }")

    def draws(session=None):
        session = session or graphexec.InferenceSession(model, providers=CPU)
        return [session.run(None, {})[0].tolist() for _ in range(2)]

    assert draws() != draws()
    graphexec.set_seed(0)
    first = draws()
    assert first == draws() == draws(profiled(graphexec, model, tmp_path / "trace"))
    assert first[0] != first[1]
    graphexec.set_seed(1)
    assert draws() != first


def test_given_initializers_take_the_place_of_the_files(graphexec, tmp_path, rng):
    x, old, new = (rng.standard_normal((32, 32), np.float32) for _ in range(3))
    model = make_model([helper.make_node("MatMul", "xw", "y")], {"x": x}, initializers={"w": old})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="data")
    (tmp_path / "data").unlink()

    def open_with(name, array):
        options = graphexec.SessionOptions()
        options.add_external_initializers([name], [graphexec.OrtValue.ortvalue_from_numpy(array)])
        return graphexec.InferenceSession(tmp_path / "model.onnx", options, CPU)

    session = pickle.loads(pickle.dumps(open_with("w", new)))
    assert_close(session.run(None, {"x": x})[0], x @ new)
    with pytest.raises(graphexec.InvalidArgument, match="'v': the model has none of that name"):
        open_with("v", new)
    with pytest.raises(graphexec.InvalidArgument, match=r"\[2, 32\], but the model's is .*32, 32"):
        open_with("w", new[:2])
