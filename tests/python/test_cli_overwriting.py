"""No command destroys a file that it reads, or leaves another run's outputs among its own."""

import os
import shutil

import numpy as np
import onnx
import pytest
from harness import ROOT, make_model
from onnx import numpy_helper
from onnx.helper import make_node

X = np.ones((1, 32), np.float32)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(gx, folder, *arguments):
    before = contents(folder)
    process = gx.run(*arguments, "-b", "cpu_ref", status=None)
    assert process.returncode != 0
    assert "which this command reads" in process.stdout + process.stderr
    assert contents(folder) == before


def save_model(path, outputs=("y",), data="m.data"):
    nodes = [make_node("MatMul", ["x", "w"], [name]) for name in outputs]
    model = make_model(nodes, {"x": X}, outputs, {"w": np.eye(32, dtype=np.float32)})
    onnx.save(model, path, save_as_external_data=True, location=data)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "m.onnx")
    np.save("x.npy", X)
    return tmp_path


@pytest.mark.parametrize("command", [("plan", "--html"), ("bench", "--trace")])
@pytest.mark.parametrize("source", ["m.onnx", "m.data", "x.npy"])
@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_a_report_never_replaces_a_source(gx, here, command, source, link):
    if link:
        link(source, "report")
    target = "report" if link else f"../{here.name}/{source}"
    assert_refused(gx, here, command[0], "m.onnx", "-i", "x=x.npy", command[1], target)


@pytest.mark.parametrize("name", ["output_0.npy", "output_1.npy"])
def test_outputs_never_replace_or_remove_a_source(gx, here, name):
    shutil.copy("x.npy", name)
    assert_refused(gx, here, "exec", "m.onnx", "-i", f"x={name}", "-o", ".")
    os.remove(name)
    save_model(here / "other.onnx", data=name)
    assert_refused(gx, here, "exec", "other.onnx", "-o", ".")


def test_logits_never_replace_the_model(gx, here):
    folder = shutil.copytree(ROOT / "tests" / "decoders" / "qwen3-int4-cpu", here / "decoder")
    (folder / "model.onnx.data").rename(folder / "logits.npy")
    (folder / "model.onnx.data").symlink_to("logits.npy")
    assert_refused(gx, here, "generate", folder, "--tokens", "1,5", "-n", "1", "-o", folder)


def save_test(folder):
    """Its output is text, which is written as .pb."""
    (folder / "test_data_set_0").mkdir(parents=True)
    text = np.array(["given"], object)
    onnx.save(make_model([make_node("Identity", ["x"], ["y"])], {"x": text}), folder / "model.onnx")
    for name, value in (("input_0", text), ("output_0", np.array(["expected"], object))):
        onnx.save_tensor(numpy_helper.from_array(value), folder / "test_data_set_0" / f"{name}.pb")


def test_outputs_never_replace_what_a_test_expects(gx, here):
    for name in ("0", "1"):
        save_test(here / "tests" / name)
    assert_refused(gx, here, "test", "tests/0", "-o", "tests")
    assert_refused(gx, here, "test", "tests/1", "tests/0", "-o", "tests", "-j", "2")


def test_an_earlier_runs_outputs_go(gx, here):
    save_model(here / "two.onnx", ("y", "z"), "two.data")
    gx.run("exec", "two.onnx", "-o", "out", "-b", "cpu_ref")
    others = ["output_01.npy", "output_1.npy.bak", "output_best.npy"]
    for name in [*others, "output_0.pb"]:
        (here / "out" / name).touch()
    process = gx.run("exec", "m.onnx", "-o", "out", "-b", "cpu_ref")
    assert sorted(os.listdir("out")) == ["output_0.npy", *others]
    assert "removed out/output_1.npy" in process.stderr


def test_what_a_test_expects_is_no_earlier_output(gx, here):
    save_test(here / "test")
    gx.run("exec", "m.onnx", "-o", "test/test_data_set_0", "-b", "cpu_ref")
    assert (here / "test" / "test_data_set_0" / "output_0.pb").exists()
