"""Checks that includes point only down the layers of docs/architecture.md.

usage: python scripts/layers.py FILE...   with paths from the repository's root
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

BASE = ["base/"]
IR = ["ir/", *BASE]
INTERFACE = ["backends/backend.h", "backends/nf4_convert.h"]
DEVICE = [*INTERFACE, *IR]
ORACLE = "backends/cpu_ref/"
CORE = ["core/", "backends/registry.h", ORACLE, *DEVICE]

# What a folder may include besides itself and the public headers, which need no folder in their
# names. The longest name that fits a file counts.
MAY_INCLUDE = {
    "include/": [],
    "base/": [],
    "ir/": BASE,
    "backends/": IR,
    # The oracle is a second opinion only while it sees no lowering. It needs the positions of the
    # cache operators' inputs, though.
    ORACLE: [
        *("ir/graph.h", "ir/list.h", "ir/op.h", "ir/plugins.h", "ir/ops/cache.h"),
        "backends/nf4_convert.h",
        *BASE,
    ],
    "backends/codegen/": IR,
    "backends/cpu/": DEVICE,
    "backends/cuda/": ["backends/codegen/", *DEVICE],
    "backends/webgpu/": ["backends/codegen/", *DEVICE],
    "core/": CORE,
    # An application's tensors outlive every executor, so no open device can hold them.
    "core/dlpack.c": ["backends/cuda/runtime/loose_memory.h", *CORE],
    "cli/": ["core/tools.h", "ir/onnx/", *BASE],
    "python/": ["base/dlpack.h"],
    "examples/": [],
    "bench/": [],
}
UNCHECKED = "tests/"

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
TOP_FOLDERS = (UNCHECKED, "./", "../", *MAY_INCLUDE)


def layer_of(path: str) -> str | None:
    return max((name for name in MAY_INCLUDE if path.startswith(name)), key=len, default=None)


def is_allowed(layer: str, header: str) -> bool:
    if ".." in header.split("/"):
        return False
    is_ours = header.startswith(TOP_FOLDERS)
    return not is_ours or layer_of(header) == layer or header.startswith(tuple(MAY_INCLUDE[layer]))


def faults(path: str, text: str) -> Iterator[str]:
    if path.startswith(UNCHECKED):
        return
    layer = layer_of(path)
    if layer is None:
        yield f"{path}: its folder is in no layer"
        return
    for number, line in enumerate(text.splitlines(), 1):
        found = INCLUDE.match(line)
        if found and not is_allowed(layer, found[1]):
            yield f"{path}:{number}: {layer} may not include {found[1]}"


def main(paths: list[str]) -> int:
    found = [fault for path in paths for fault in faults(path, Path(path).read_text("utf-8"))]
    for fault in found:
        print(fault, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
