"""Finding NVRTC in each place that the manual names."""

import re
import shutil
from pathlib import Path

import pytest
from harness import DIGITS, Gx

pytestmark = pytest.mark.usefixtures("nvrtc")

WHEEL = "lib/python3.12/site-packages/nvidia/cu13/lib"


def plan(gx, environment, status=0, target="sm_80"):
    """Compiles with no cache, so that the library must work as well as load."""
    arguments = ["plan", DIGITS, "-b", "cuda", "--target", target, "--cache", ""]
    return gx.run(*arguments, status=status, env={**environment, "LD_DEBUG": "libs"})


def loaded(process):
    return Path(re.findall(r"calling init: (.*/libnvrtc\.so[.\d]*)$", process.stderr, re.M)[-1])


@pytest.fixture
def nowhere(gx, tmp_path):
    """An environment in which there is no NVRTC but those that the test installs."""
    return {
        "GX_NVRTC": "",
        "LD_AUDIT": str(gx.path.with_name("hide_nvrtc.so")),
        "GX_TEST_VISIBLE": str(tmp_path),
        # With an auditor, the loader otherwise leaves jemalloc too little thread-local storage.
        "GLIBC_TUNABLES": "glibc.rtld.optional_static_tls=16384",
    }


@pytest.fixture
def install(gx):
    """Links NVRTC into a folder, and returns that folder."""
    source = loaded(plan(gx, {})).parent

    def link(folder):
        folder.mkdir(parents=True)
        for library in source.glob("libnvrtc*"):
            (folder / library.name).symlink_to(library)
        return folder

    return link


@pytest.mark.parametrize(
    ("variable", "value", "folder"),
    [
        ("LD_LIBRARY_PATH", "{}/libraries", "libraries"),
        ("CUDA_HOME", "{}", "lib64"),
        ("CUDA_PATH", "{}/", "lib64"),
        ("CONDA_PREFIX", "{}", "lib"),
        ("VIRTUAL_ENV", "{}", WHEEL),
    ],
)
def test_nvrtc_is_found(gx, nowhere, install, tmp_path, variable, value, folder):
    root = tmp_path / "café [13] *"
    expected = install(root / folder)
    assert loaded(plan(gx, nowhere | {variable: value.format(root)})).parent == expected


def test_the_home_folder_and_the_path_are_not_searched(gx, nowhere, install, tmp_path):
    for folder in (f".local/{WHEEL}", WHEEL, "lib64"):
        install(tmp_path / folder)
    environment = nowhere | {"HOME": str(tmp_path), "PATH": str(tmp_path / "bin")}
    assert "was not found" in plan(gx, environment, status=2).stderr


def test_a_broken_nvrtc_is_passed_over(gx, nowhere, install, tmp_path):
    broken = tmp_path / "toolkit" / "lib64" / "libnvrtc.so.13"
    broken.parent.mkdir(parents=True)
    broken.write_text("not a library")
    environment = nowhere | {"CUDA_HOME": str(tmp_path / "toolkit")}
    assert "pip install nvidia-cuda-nvrtc" in plan(gx, environment, status=2).stderr

    expected = install(tmp_path / "conda" / "lib")
    process = plan(gx, environment | {"CONDA_PREFIX": str(tmp_path / "conda")})
    assert loaded(process).parent == expected


def test_release_12_0_serves_only_gpus_before_sm_90(gx, nowhere, install, tmp_path):
    old = tmp_path / "toolkit" / "lib64" / "libnvrtc.so.12"
    old.parent.mkdir(parents=True)
    shutil.copy(gx.path.with_name("old_nvrtc.so"), old)
    environment = nowhere | {"CUDA_HOME": str(tmp_path / "toolkit")}
    assert "the stand-in was chosen" in plan(gx, environment, status=1).stderr
    for cure, named in (("--upgrade", ""), ("set GX_NVRTC", str(old))):
        refusal = plan(gx, environment | {"GX_NVRTC": named}, 2, "sm_90").stderr
        assert "takes 12.1 or newer" in refusal and cure in refusal

    expected = install(tmp_path / "conda" / "lib")
    process = plan(gx, environment | {"CONDA_PREFIX": str(tmp_path / "conda")}, target="sm_90")
    assert loaded(process).parent == expected


def test_the_working_folder_is_not_searched(gx, nowhere, install, tmp_path, monkeypatch):
    install(tmp_path / "near" / "lib")
    monkeypatch.chdir(tmp_path)
    environment = nowhere | {"CUDA_HOME": "near", "VIRTUAL_ENV": "near"}
    assert "was not found" in plan(gx, environment, status=2).stderr


def test_the_wheel_beside_the_program_comes_first(gx, nowhere, install, tmp_path):
    root = tmp_path / "environment [3.12]"
    expected = install(root / WHEEL)
    install(tmp_path / "toolkit" / "lib64")
    (root / "bin").mkdir()
    installed = Gx(shutil.copy(gx.path, root / "bin"), tmp_path)
    process = plan(installed, nowhere | {"CUDA_HOME": str(tmp_path / "toolkit")})
    assert loaded(process).parent.resolve() == expected
