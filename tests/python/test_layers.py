"""The check of includes that scripts/lint runs."""

import subprocess
import sys

import pytest
from harness import ROOT


def check(folder, path, include):
    (folder / path).parent.mkdir(parents=True)
    (folder / path).write_text(f"#include <stdio.h>\n#include {include}\n")
    command = [sys.executable, ROOT / "scripts" / "layers.py", path]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("path", "include"),
    [
        ("base/a.c", '"ir/graph.h"'),
        ("base/a.c", "<ir/graph.h>"),
        ("ir/ops/a.c", '"../../core/plan/plan.h"'),
        ("backends/a.c", '"backends/cuda/runtime/device.h"'),
        ("backends/cuda/a.c", '"backends/webgpu/wgsl/shader.h"'),
        ("backends/cpu/a.c", '"backends/cpu_ref/cpu_ref.h"'),
        ("backends/cpu_ref/a.c", '"ir/ops/lower.h"'),
        ("core/a.c", '"backends/cuda/runtime/device.h"'),
        ("cli/a.c", '"core/plan/plan.h"'),
        ("examples/a.c", '"base/memory.h"'),
    ],
)
def test_an_include_that_points_up_or_sideways_is_named(tmp_path, path, include):
    process = check(tmp_path, path, include)
    assert process.returncode == 1
    assert process.stderr.startswith(f"{path}:2: ")


def test_an_include_that_points_down_passes(tmp_path):
    assert check(tmp_path, "backends/cuda/a.c", '"backends/codegen/printer.h"').returncode == 0


def test_a_new_folder_needs_a_layer(tmp_path):
    assert "no layer" in check(tmp_path, "extras/a.c", "<math.h>").stderr
