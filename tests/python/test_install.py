"""The build is installed into an empty prefix, which is then moved and used from outside."""

import json
import os
import re
import shutil
import subprocess
import tarfile

import numpy as np
import onnx
import pytest
from harness import ROOT, make_model
from onnx import helper

DIGITS = ROOT / "models" / "digits" / "digits.onnx"


def call(*words, **options):
    process = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def prefix(gx, shared_folder, exclusively):
    if gx.sanitized or gx.counts_lines:
        pytest.skip("a build with sanitizers or line counts is not one to install")
    moved = shared_folder / "moved-prefix"
    with exclusively("install"):
        if not moved.exists():
            call("cmake", "--install", gx.path.parent, "--prefix", shared_folder / "prefix")
            (shared_folder / "prefix").rename(moved)
    return moved


@pytest.fixture(scope="module")
def library(prefix):
    return next(prefix.rglob("libgraphexec.so"))


@pytest.fixture
def examples(tmp_path):
    return shutil.copytree(ROOT / "examples", tmp_path / "examples")


def pkg_config(library, *words):
    path = {"PKG_CONFIG_PATH": str(library.parent / "pkgconfig")}
    return call("pkg-config", *words, "graphexec", env=os.environ | path).split()


def needed_libraries(path):
    return set(re.findall(r"NEEDED.*\[(lib[\w-]+)\.so", call("readelf", "--dynamic", path)))


def check_examples(prefix, folder, rng):
    assert call(folder / "classify", DIGITS) == "digit: 1\n"
    assert "libgraphexec" in needed_libraries(folder / "classify")
    assert call(folder / "serve", DIGITS).count("digit 1\n") == 4
    assert "libgraphexec" not in needed_libraries(folder / "serve")

    x = rng.standard_normal((2, 9)).astype(np.float32)
    nodes = [
        helper.make_node("Relu", ["x"], ["positive"]),
        helper.make_node("MovingAverage", ["positive"], ["y"], domain="com.example", window=3),
    ]
    onnx.save(make_model(nodes, {"x": x}), folder / "model.onnx")
    np.save(folder / "x.npy", x)
    arguments = ["model.onnx", "--plugin", "moving_average.so", "-i", "x=x.npy", "--json"]
    report = json.loads(call(prefix / "bin" / "gx", *arguments, "-o", ".", cwd=folder))
    assert "example" in [backend["name"] for backend in report["backends"]]
    assert report["fallbacks"] == []
    windows = np.lib.stride_tricks.sliding_window_view(np.maximum(x, 0), 3, axis=-1)
    np.testing.assert_allclose(np.load(folder / "output_0.npy"), windows.mean(-1), rtol=1e-6)
    assert json.loads(call(prefix / "bin" / "gx", "check", *arguments, cwd=folder))["ok"]


def test_the_examples_build_with_cmake(prefix, examples, tmp_path, rng):
    build = tmp_path / "build"
    call("cmake", "-S", examples, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", build)
    assert str(ROOT / "include") not in (build / "build.ninja").read_text()
    check_examples(prefix, build, rng)


def test_the_examples_build_with_pkg_config(prefix, library, examples, rng):
    def build(source, output, *words):
        call("cc", source, *pkg_config(library, "--cflags"), *words, "-o", output, cwd=examples)

    build("classify.c", "classify", *pkg_config(library, "--libs"), f"-Wl,-rpath,{library.parent}")
    static = pkg_config(library, "--libs", "--static")
    build(
        "serve.c", "serve", *[word.replace("-lgraphexec", "-l:libgraphexec.a") for word in static]
    )
    build("plugin/moving_average.c", "moving_average.so", "-shared", "-fPIC")
    check_examples(prefix, examples, rng)


@pytest.mark.parametrize("language", [("cc", "c", "-std=c99"), ("c++", "c++", "-std=c++11")])
def test_each_header_compiles_alone_and_links(prefix, library, language, tmp_path, lacking):
    compiler, name, standard = language
    if not shutil.which(compiler):
        lacking(compiler, "install g++")
    headers = sorted(path.name for path in (prefix / "include").iterdir())
    assert headers == sorted(path.name for path in (ROOT / "include").iterdir())
    strict = [standard, "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-x", name, "-"]
    for header in headers:
        source = f"#include <{header}>\nint main(void) {{ return !gx_version(); }}\n"
        flags = pkg_config(library, "--cflags", "--libs")
        call(compiler, *strict, *flags, "-o", tmp_path / "program", input=source)


def test_the_library_is_small_and_needs_little(library, tmp_path):
    call("strip", library.resolve(), "-o", tmp_path / "stripped.so")
    assert (tmp_path / "stripped.so").stat().st_size < 5_000_000
    assert needed_libraries(library) <= {"libc", "libm", "libdl", "libpthread", "libprotobuf-c"}


def test_the_static_library_defines_only_our_names(library):
    listing = call("nm", "--defined-only", "--extern-only", library.with_suffix(".a"))
    names = re.findall(r"^\w+ \w (\S+)$", listing, re.MULTILINE)
    assert "gx_executor_run" in names
    assert [name for name in names if not name.startswith("gx_")] == []


def test_the_manual_page_has_every_command_and_option(gx, prefix):
    page = (prefix / "share" / "man" / "man1" / "gx.1").read_text().replace("\\-", "-")
    terms = "\n".join(re.findall(r"^\.TP\n\.B (.*)\n[^.]", page, re.MULTILINE))
    help_text = gx.run("--help").stdout
    listed = re.findall(r"^ +(?:-\w, )?(--[\w-]+|gx \w+)", help_text, re.MULTILINE)
    assert len(listed) > 20
    assert [term for term in listed if term not in terms] == []


def test_cpack_packs_what_is_installed(gx, prefix, tmp_path, exclusively):
    with exclusively("install"):
        call("cpack", "--config", gx.path.parent / "CPackConfig.cmake", "-B", tmp_path)
    with tarfile.open(next(tmp_path.glob("graphexec-*.tar.gz"))) as archive:
        packed = {member.name.split("/", 1)[1] for member in archive if not member.isdir()}
    installed = {str(path.relative_to(prefix)) for path in prefix.rglob("*") if not path.is_dir()}
    assert packed == installed
