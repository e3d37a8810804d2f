"""Fixtures for tests that drive gx. The helpers behind them are in harness.py."""

import contextlib
import fcntl
import importlib
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

pytest.register_assert_rewrite("harness")

from cpu_paths import BYTE_PATHS, PATHS, entry_of  # noqa: E402
from harness import DIGITS, ROOT, TEST_MODELS, Gx  # noqa: E402

import web  # noqa: E402
from models import carry, onnx_tests  # noqa: E402

# No test is to depend on how far a compiler in the background has got, unless it unsets this.
os.environ.setdefault("GX_PLANS", "specialised")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")
    parser.addoption("--web", action="store_true", help="run only the tests marked web")


def pytest_collection_modifyitems(config, items):
    is_long, is_web = config.getoption("--long"), config.getoption("--web")

    def is_chosen(item):
        if item.get_closest_marker("web"):
            return is_long or (is_web and "long" not in item.keywords)
        return not is_web and (is_long or "long" not in item.keywords)

    config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
    items[:] = filter(is_chosen, items)


@pytest.fixture(scope="session")
def gx_path():
    path = Path(os.environ.get("GX", ROOT / "build" / "gx")).resolve()
    if not path.is_file():
        pytest.exit(f"{path} does not exist: build it, or set GX", returncode=2)
    return path


@pytest.fixture(scope="session")
def gx(gx_path, tmp_path_factory):
    return Gx(gx_path, tmp_path_factory.mktemp("gx"))


@pytest.fixture(scope="session")
def graphexec(gx, lacking):
    """The Python package that was built with gx. Child processes find it too."""
    if gx.sanitized and "asan" not in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("Python loads a sanitized library only with ASan in LD_PRELOAD")
    folder = str(gx.path.parent / "python")
    if not any(Path(folder).glob("graphexec/_native*.so")):
        lacking("python", "this build has no Python package, as one for another processor has not")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
        yield importlib.import_module("graphexec")


@pytest.fixture(scope="session")
def lacking():
    """lacking(name, why) skips the test, or fails it if GX_REQUIRE lists that name."""
    required = re.split(r"[,\s]+", os.environ.get("GX_REQUIRE", ""))

    def stop(name, why):
        (pytest.fail if name in required else pytest.skip)(f"{name} is not available: {why}")

    return stop


@pytest.fixture(scope="session")
def require(gx, lacking):
    """require(name) returns the backend's name if this machine has it; see `lacking`."""
    backends = {entry["name"]: entry for entry in gx.json("devices")["backends"]}

    def check(name):
        entry = backends.get(name, {})
        if not entry.get("available"):
            lacking(name, entry.get("detail", "see gx devices"))
        return name

    return check


@pytest.fixture(params=["cpu_ref", "cpu", "webgpu", "cuda"])
def backend(request, require):
    return require(request.param)


@pytest.fixture(params=["cpu_ref", "cpu", pytest.param("webgpu", marks=pytest.mark.long), "cuda"])
def quick_backend(request, require):
    """Like `backend`, for variants of what another test already compiles for WebGPU."""
    return require(request.param)


@pytest.fixture(params=["webgpu", "cuda"])
def device(request, require):
    """Like `backend`, for the backends with memory of their own."""
    return require(request.param)


@pytest.fixture
def webgpu_as_on_a_gpu(require, monkeypatch):
    """A software adapter would otherwise get kernels of its own."""
    monkeypatch.setenv("GX_WEBGPU_LIMITS", "adapter")
    return require("webgpu")


@pytest.fixture(params=["cuda", pytest.param("webgpu", marks=pytest.mark.long)])
def gpu(request, require):
    """Each backend with its kernels for a GPU, which a software adapter is slow to compile."""
    if request.param == "webgpu":
        return request.getfixturevalue("webgpu_as_on_a_gpu")
    return require(request.param)


@pytest.fixture(scope="session")
def nvrtc(gx, lacking):
    """For tests that compile CUDA kernels with `gx plan --target`, which needs no GPU."""
    process = gx.run("plan", DIGITS, "-b", "cuda", "--target", "sm_80", status=None)
    if process.returncode == 2 and "nvrtc" in process.stderr.lower():
        lacking("nvrtc", process.stderr.strip())


@pytest.fixture(scope="session")
def onnxruntime_headers(gx):
    """The folder that the provider was built with, or None if it was left out."""
    cache = gx.path.with_name("CMakeCache.txt")
    text = cache.read_text() if cache.exists() else ""
    found = re.search("^GX_ONNXRUNTIME_HEADERS:PATH=(/.*)", text, re.MULTILINE)
    return found and found[1]


@pytest.fixture(scope="session")
def provider(gx, lacking):
    """The execution provider's library."""
    path = gx.path.with_name("libgraphexec_provider.so")
    if not path.exists():
        lacking("provider", "the build found no headers of ONNX Runtime: see docs/provider.md")
    return path


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A temporary folder that is the same for all of pytest-xdist's processes."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def exclusively(shared_folder):
    """`with exclusively(name)` admits one test process at a time."""

    @contextlib.contextmanager
    def lock(name):
        with (shared_folder / f"{name}.lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    return lock


@pytest.fixture(scope="session")
def network(shared_folder, exclusively):
    """network("minilm") is that folder of tests/models, refilled, with ONNX Runtime's outputs."""

    def restore(name):
        with exclusively(name):
            if not (shared_folder / name).exists():
                carry.restore(TEST_MODELS / name, shared_folder / name)
        return shared_folder / name

    return restore


@pytest.fixture(scope="session")
def onnx_suites(gx_path, exclusively):
    """The folder of ONNX's own tests: GX_ONNX_TESTS, or one that is written once beside gx."""
    if "GX_ONNX_TESTS" in os.environ:
        return Path(os.environ["GX_ONNX_TESTS"])
    with exclusively("onnx_suites"):
        return onnx_tests.cached(gx_path.parent)


@pytest.fixture(scope="session")
def chromium(lacking):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    return program or lacking("chromium", "install it")


@pytest.fixture(scope="session")
def site(lacking, tmp_path_factory):
    if not (web.BUILD / "package" / "graphexec.wasm").exists():
        lacking("web", "run scripts/build-web")
    with contextlib.closing(web.Site(tmp_path_factory.mktemp("site"))) as served:
        yield served


@pytest.fixture(scope="session")
def page(chromium, site, tmp_path_factory):
    """A page in Chromium that has imported the package for browsers."""
    with contextlib.closing(web.Page(chromium, tmp_path_factory.mktemp("profile"), site)) as opened:
        yield opened


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def usable_paths(gx):
    return [name for name in PATHS + BYTE_PATHS if entry_of(gx, GX_CPU_PATH=name)["available"]]


@pytest.fixture(params=PATHS)
def path(request, usable_paths, lacking, monkeypatch):
    if request.param not in usable_paths:
        lacking(request.param, "this processor lacks its instructions")
    monkeypatch.setenv("GX_CPU_PATH", request.param)
    return request.param
