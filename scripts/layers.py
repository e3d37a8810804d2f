"""Checks that includes point only down the layers of docs/architecture.md, and that the includes
between folders have no cycle.

usage: python scripts/layers.py FILE...   with paths from the repository's root
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path
from posixpath import dirname

BASE = ["base/"]
IR = ["ir/", *BASE]
INTERFACE = [
    "backends/backend.h",
    "backends/kernel_file.h",
    "backends/nf4_convert.h",
    "backends/routine.h",
]
DEVICE = [*INTERFACE, *IR]
ORACLE = "backends/cpu_ref/"
BELOW_CORE = ["backends/registry.h", *DEVICE]
CORE_DEVICE = ["core/device/", *BELOW_CORE]
CORE_PLAN = ["core/plan/", ORACLE, *CORE_DEVICE]
CORE_API = ["core/compile.h", "core/options.h", "core/tools.h"]

# What a folder may include besides itself and the public headers, which need no folder in their
# names. The longest name that fits a file counts.
MAY_INCLUDE = {
    "include/": [],
    "base/": [],
    "ir/": IR,
    "ir/algebra/": BASE,
    "backends/": IR,
    # The oracle is a second opinion only while it sees no lowering. It needs the positions of the
    # cache operators' inputs, though.
    ORACLE: [
        *("ir/graph.h", "ir/list.h", "ir/op.h", "ir/plugins.h", "ir/ops/cache.h"),
        *("ir/draws.h", "ir/graph_shapes.h", "backends/nf4_convert.h"),
        *BASE,
    ],
    "backends/codegen/": IR,
    "backends/cpu/": DEVICE,
    # Choose, print, launch: each sees of the one before only the data that it hands on.
    "backends/cuda/kernels/": [],
    "backends/cuda/tuning/": ["backends/codegen/", *IR],
    "backends/cuda/codegen/": ["backends/cuda/tuning/config.h", "backends/codegen/", *IR],
    "backends/cuda/runtime/": ["backends/cuda/codegen/generate.h", *DEVICE],
    "backends/webgpu/": ["backends/codegen/", *DEVICE],
    "core/": [ORACLE, *CORE_DEVICE],
    "core/device/": BELOW_CORE,
    "core/plan/": CORE_PLAN,
    "core/run/": [*CORE_API, *CORE_PLAN],
    # These two use executors as an application would, and see none of their insides.
    "core/check/": [*CORE_API, ORACLE, *IR],
    "core/generate/": ["core/generate/kv/", *CORE_API, *IR],
    "core/generate/kv/": [*CORE_API, *IR],
    "cli/": ["core/tools.h", "core/check/tuning.h", "ir/onnx/", *BASE],
    "python/": ["base/dlpack.h"],
    "web/": ["core/tools.h", "backends/backend.h", "ir/graph.h", *BASE],
    "provider/": [],
    "examples/": [],
    "bench/": [],
}
UNCHECKED = "tests/"

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
LIBRARY = ("base/", "ir/", "backends/", "core/")
SYSTEM_FOLDER = "base/os/"
SYSTEM_HEADER = re.compile(
    r"(sys/.*|dirent|dlfcn|fcntl|glob|link|locale|pthread|sched|signal|strings|time|unistd)\.h"
)
TOP_FOLDERS = (UNCHECKED, "./", "../", *MAY_INCLUDE)


def layer_of(path: str) -> str | None:
    return max((name for name in MAY_INCLUDE if path.startswith(name)), key=len, default=None)


def is_allowed(layer: str, header: str) -> bool:
    if ".." in header.split("/"):
        return False
    is_ours = header.startswith(TOP_FOLDERS)
    return not is_ours or layer_of(header) == layer or header.startswith(tuple(MAY_INCLUDE[layer]))


def includes(path: str) -> Iterator[tuple[str, str]]:
    """Each header that the file includes, after the place where it does."""
    for number, line in enumerate(Path(path).read_text("utf-8").splitlines(), 1):
        if found := INCLUDE.match(line):
            yield f"{path}:{number}", found[1]


def layer_faults(path: str) -> Iterator[str]:
    layer = layer_of(path)
    if layer is None:
        yield f"{path}: its folder is in no layer"
        return
    for place, header in includes(path):
        if not is_allowed(layer, header):
            yield f"{place}: {layer} may not include {header}"
        is_portable = path.startswith(LIBRARY) and not path.startswith(SYSTEM_FOLDER)
        if is_portable and SYSTEM_HEADER.fullmatch(header):
            yield f"{place}: in the library, only {SYSTEM_FOLDER} may include {header}"


def cycle_faults(paths: list[str]) -> Iterator[str]:
    """The includes that close one cycle of folders, if there is any."""
    uses: dict[str, dict[str, str]] = {}
    for path in paths:
        for place, header in includes(path):
            user, used = dirname(path), dirname(header)
            if header.startswith(TOP_FOLDERS) and user != used:
                uses.setdefault(user, {}).setdefault(used, place)
    try:
        TopologicalSorter(uses).prepare()
    except CycleError as cycle:
        for used, user in pairwise(cycle.args[1]):
            yield f"{uses[user][used]}: {user}/ includes {used}/, and they are in a cycle"


def main(given: list[str]) -> int:
    paths = [path for path in given if not path.startswith(UNCHECKED)]
    found = [fault for path in paths for fault in layer_faults(path)] + list(cycle_faults(paths))
    for fault in found:
        print(fault, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
