"""The check of includes that scripts/lint runs."""

import subprocess
import sys

import pytest
from harness import ROOT


def check_all(folder, includes):
    for path, include in includes.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f"#include <stdio.h>\n#include {include}\n")
    command = [sys.executable, ROOT / "scripts" / "layers.py", *includes]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def check(folder, path, include):
    return check_all(folder, {path: include})


@pytest.mark.parametrize(
    ("path", "include"),
    [
        ("base/a.c", '"ir/graph.h"'),
        ("base/a.c", "<ir/graph.h>"),
        ("ir/ops/a.c", '"../../core/plan/plan.h"'),
        ("backends/a.c", '"backends/cuda/runtime/device.h"'),
        ("backends/cuda/codegen/a.c", '"backends/webgpu/wgsl/shader.h"'),
        ("backends/cuda/tuning/a.c", '"backends/cuda/codegen/source.h"'),
        ("backends/cuda/codegen/a.c", '"backends/cuda/runtime/device.h"'),
        ("backends/cuda/runtime/a.c", '"backends/cuda/codegen/source.h"'),
        ("backends/cpu/a.c", '"backends/cpu_ref/cpu_ref.h"'),
        ("backends/cpu_ref/a.c", '"ir/ops/lower.h"'),
        ("core/a.c", '"backends/cuda/runtime/device.h"'),
        ("core/dlpack.c", '"backends/cuda/runtime/loose_memory.h"'),
        ("core/device/a.c", '"core/plan/plan.h"'),
        ("core/plan/a.c", '"core/run/executor.h"'),
        ("core/plan/a.c", '"core/tools.h"'),
        ("core/run/a.c", '"core/generate/decoder.h"'),
        ("core/generate/a.c", '"core/run/executor.h"'),
        ("core/check/a.c", '"core/generate/decoder.h"'),
        ("ir/algebra/a.c", '"ir/prim.h"'),
        ("cli/a.c", '"core/plan/plan.h"'),
        ("examples/a.c", '"base/memory.h"'),
        ("core/run/a.c", "<pthread.h>"),
        ("base/a.c", "<sys/mman.h>"),
    ],
)
def test_an_include_that_points_up_or_sideways_is_named(tmp_path, path, include):
    process = check(tmp_path, path, include)
    assert process.returncode == 1
    assert process.stderr.startswith(f"{path}:2: ")


def test_an_include_that_points_down_passes(tmp_path):
    assert (
        check(tmp_path, "backends/cuda/codegen/a.c", '"backends/codegen/printer.h"').returncode == 0
    )


@pytest.mark.parametrize("folders", [["ir", "ir/ops"], ["ir/ops", "ir/onnx", "ir/fusion"]])
def test_each_include_in_a_cycle_of_folders_is_named(tmp_path, folders):
    following = folders[1:] + folders[:1]
    includes = {
        f"{user}/a.c": f'"{used}/a.h"' for user, used in zip(folders, following, strict=True)
    }
    process = check_all(tmp_path, includes)
    assert process.returncode == 1
    assert {line.split(":2: ")[0] for line in process.stderr.splitlines()} == set(includes)
    includes.popitem()
    assert check_all(tmp_path, includes).returncode == 0


def test_a_new_folder_needs_a_layer(tmp_path):
    assert "no layer" in check(tmp_path, "extras/a.c", "<math.h>").stderr
