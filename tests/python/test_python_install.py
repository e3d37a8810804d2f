"""pip installs the package into fresh environments: from an sdist's wheel, and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from harness import ROOT
from test_install import DIGITS, call, needed_libraries

PROGRAM = """
import importlib.metadata, json, sys
import numpy, graphexec
session = graphexec.InferenceSession(sys.argv[1], providers=[sys.argv[3]])
(digit,) = session.run(["digit"], {"image": numpy.load(sys.argv[2])})
assert graphexec.__version__ == importlib.metadata.version("graphexec")
libraries = [line.split()[-1] for line in open("/proc/self/maps")]
print(json.dumps({"digit": digit.tolist(), "libraries": libraries}))
"""
FOR_ONNXRUNTIME = """
import sys, numpy, onnxruntime
options = None
if sys.argv[3:]:
    import graphexec.provider
    options = graphexec.provider.session_options()
session = onnxruntime.InferenceSession(sys.argv[1], options)
(digit,) = session.run(["digit"], {"image": numpy.load(sys.argv[2])})
print(type(session).__module__.split(".")[0], "Graphexec" in session.get_providers()[0], *digit)
"""
SAMPLE = DIGITS.with_name("sample.npy")
URL = ROOT.as_uri().replace("://", "://localhost", 1)  # beside a name, pip wants a host


@pytest.fixture
def clean(gx, onnxruntime_headers, tmp_path):
    """How to call a program with none of the checkout's settings."""
    if gx.sanitized:
        pytest.skip("pip makes a build of its own, which has no sanitizers")
    dropped = ("GX_", "PYTHONPATH", "VIRTUAL_ENV", "CMAKE_")
    variables = {key: value for key, value in os.environ.items() if not key.startswith(dropped)}
    variables |= {
        "GX_CACHE_DIR": str(tmp_path / "kernels"),
        "GX_ONNXRUNTIME_ROOT": onnxruntime_headers or "",
        "PKG_CONFIG": "/bin/false",
        "PIP_NO_COMPILE": "0",  # which, to pip, turns compiling off
        # With the main build's compiler, flags and depth, ccache has most objects already.
        "CC": os.environ.get("CC", "cc"),
        "SKBUILD_BUILD_DIR": "build",
        "SKBUILD_CMAKE_DEFINE": "GX_BUILD_TESTS=OFF;GX_WERROR=ON",
    }
    return {"env": variables, "cwd": tmp_path}


def install(requirement, clean):
    folder = clean["cwd"] / "environment"
    call(sys.executable, "-m", "venv", "--without-pip", folder, **clean)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    call(*pip, "install", requirement, **clean)
    return folder.resolve()


def classify(folder, backend, clean):
    """Runs a model from Python and with gx, and gives the libraries that Python loaded."""
    report = json.loads(
        call(folder / "bin" / "python", "-c", PROGRAM, DIGITS, SAMPLE, backend, **clean)
    )
    assert report["digit"] == [2]
    command = [folder / "bin" / "gx", DIGITS, "-i", f"image={SAMPLE}", "-b", backend, "--json"]
    assert json.loads(call(*command, **clean))["outputs"][0]["max"] == 2
    return report["libraries"]


def serve_a_program_for_onnxruntime(folder, clean):
    python, program = folder / "bin" / "python", ["-c", FOR_ONNXRUNTIME, DIGITS, SAMPLE]
    assert call(python, "-m", "graphexec", *program, **clean) == "graphexec False 2\n"
    if clean["env"]["GX_ONNXRUNTIME_ROOT"]:
        assert call(python, *program, "as a provider", **clean) == "onnxruntime True 2\n"


def test_the_wheel_of_the_sdist_runs_with_its_extras(clean, require, tmp_path):
    # Given no format, `build` makes the sdist, and the wheel from that alone.
    call(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, **clean)
    (wheel,) = tmp_path.glob("*.whl")
    assert "-abi3-" in wheel.name or sys.version_info < (3, 11)
    with zipfile.ZipFile(wheel) as archive:
        assert {"graphexec/py.typed", "graphexec/_native.pyi"} <= set(archive.namelist())

    folder = install(f"{wheel}[cuda,webgpu,onnxruntime]", clean)
    for file in (folder / "bin" / "gx", next(folder.rglob("libgraphexec-python.so"))):
        assert needed_libraries(file) <= {"libc", "libm", "libdl", "libpthread"}
    classify(folder, "cpu", clean)
    serve_a_program_for_onnxruntime(folder, clean)

    traced = clean | {"env": clean["env"] | {"LD_DEBUG": "files"}}
    command = [folder / "bin" / "gx", "plan", DIGITS, "-b", "cuda", "--target", "sm_90"]
    trace = subprocess.run(command, capture_output=True, text=True, check=True, **traced).stderr
    started = [line for line in trace.splitlines() if "calling init" in line and "nvrtc" in line]
    assert started and all(str(folder) in line for line in started)

    libraries = classify(folder, require("webgpu"), clean)
    assert any(path.startswith(str(folder)) and "libwgpu_native" in path for path in libraries)


def test_the_git_url_runs(clean, lacking):
    if not (ROOT / ".git").exists():
        lacking("git", "this tree is no clone")
    folder = install(f"graphexec[onnxruntime] @ git+{URL}", clean)
    classify(folder, "cpu", clean)
    serve_a_program_for_onnxruntime(folder, clean)


@pytest.mark.long
def test_a_free_threaded_python_builds_and_runs_it(clean, lacking, tmp_path):
    if not shutil.which("micromamba") or not (ROOT / ".git").exists():
        lacking("micromamba", "it fetches that Python, which then builds a clone of this tree")
    folder, source = tmp_path / "threaded", ["--override-channels", "--channel", "conda-forge"]
    call("micromamba", "create", "--yes", "--prefix", folder, *source, "python=3.14=*t", "pip")
    call(folder / "bin" / "python", "-m", "pip", "install", f"git+{URL}", **clean)
    assert "cp314t" in next(folder.rglob("graphexec-*.dist-info/WHEEL")).read_text()
    classify(folder, "cpu", clean)


def test_a_build_without_protobuf_c_says_what_to_install(clean, tmp_path):
    hidden = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
    command = ["cmake", "-S", ROOT, "-B", "build", "-G", "Ninja", "-DSKBUILD=2", *hidden]
    process = subprocess.run(command, capture_output=True, text=True, **clean)
    assert process.returncode != 0
    assert "apt-get install libprotobuf-c-dev protobuf-c-compiler" in process.stderr
