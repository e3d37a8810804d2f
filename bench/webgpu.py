"""Checks and times WebGPU beside another backend: memory-bound kernels, and float32 networks."""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from models import catalog, compare, layout, program, reference, table
from models.layout import Array
from models.program import Failure, Program
from models.request import Request

from . import turns

COLUMNS = 4096
RUNS = 100
CHECKED_ROWS = 257
NETWORKS = (Request("minilm", random=True, batch=1, length=128), Request("resnet50", random=True))
# Each reads a matrix once and writes one of the same size.
KERNELS = {
    "relu-f32": ("Relu", np.float32),
    "bias-add-f16": ("Add", np.float16),
    "layer-norm-f32": ("LayerNormalization", np.float32),
}


@dataclass(frozen=True)
class Case:
    folder: Path
    arguments: list[str]
    large_input: Array | None = None

    @property
    def bytes_moved(self) -> int:
        return 0 if self.large_input is None else 2 * self.large_input.nbytes


def _kernel_case(name: str, root: Path, size: int) -> Case:
    """The number of rows is open, so that a small check and a large timing run one kernel."""
    operator, dtype = KERNELS[name]
    random = np.random.default_rng(0)
    row = numpy_helper.from_array(random.standard_normal(COLUMNS).astype(dtype), "row")
    weights = [] if operator == "Relu" else [row]
    node = helper.make_node(operator, ["x", *(each.name for each in weights)], ["y"])
    x, y = (helper.make_tensor_value_info(port, row.data_type, ["rows", COLUMNS]) for port in "xy")
    graph = helper.make_graph([node], name, [x], [y], weights)
    opsets = [helper.make_opsetid("", 21)]
    model: onnx.ModelProto = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    folder = root / name
    checked = random.standard_normal((CHECKED_ROWS, COLUMNS)).astype(dtype)
    reference.write_folder(folder, model, [{"x": checked}])
    large = np.broadcast_to(checked[0], (size // checked[0].nbytes, COLUMNS))
    return Case(folder, [str(folder / layout.MODEL_FILE)], large)


def _network_case(request: Request, root: Path) -> Case:
    request = catalog.resolve(request)
    folder = root / request.folder_name
    if not folder.exists():
        catalog.make(request, root)
    return Case(folder, program.model_arguments(layout.data_sets(folder)[0]))


def _print_profile(report: Any) -> None:
    for step in report["steps"]:
        nodes = " ".join(map(str, step["nodes"][-2:]))
        print(f"{step['microseconds']:8.1f} us {step['kind']} {nodes}", file=sys.stderr)


def _row(gx: Program, case: Case, options: argparse.Namespace) -> list[str]:
    command = ["bench", *case.arguments, "--no-fallback", "--runs", str(RUNS)]
    with tempfile.NamedTemporaryFile(prefix="gx-input-", suffix=".npy") as file:
        if case.large_input is not None:
            np.save(file.name, np.ascontiguousarray(case.large_input))
            command += ["-i", f"x={file.name}"]
        ours = gx.json(*command, "-b", "webgpu", *(["--profile"] if options.profile else []))
        theirs = gx.json(*command, "-b", options.beside)
    if options.profile:
        _print_profile(ours)
    cells = [case.folder.name, str(ours["launches"])]
    for milliseconds in (ours["median_ms"], theirs["median_ms"]):
        bandwidth = f", {case.bytes_moved / milliseconds / 1e6:.0f} GB/s"
        cells.append(f"{milliseconds:.3f} ms" + (bandwidth if case.bytes_moved else ""))
    ratio = ours["median_ms"] / theirs["median_ms"]
    share = f"{1 / ratio:.0%} of its bandwidth" if case.bytes_moved else f"{ratio:.2f}x its time"
    print("timed", *cells, share, sep=" | ", file=sys.stderr, flush=True)
    return [*cells, share]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.webgpu", description=__doc__)
    add = parser.add_argument
    add("--beside", default="cuda", metavar="BACKEND")
    add("--parts", nargs="+", default=["kernels", "networks"], choices=("kernels", "networks"))
    add("--mib", type=program.positive, default=1024, metavar="N", help="of a kernel's input")
    add("--profile", action="store_true", help="also print the time of each launch on WebGPU")
    add("-o", "--output", type=Path, default=catalog.CACHE / "webgpu", metavar="DIR")
    program.add_arguments(parser, timeout=240)
    options = parser.parse_args()
    gx = Program(options.gx, options.timeout)
    turns.begin_preparing()
    cases = []
    if "kernels" in options.parts:
        cases += [_kernel_case(name, options.output, options.mib << 20) for name in KERNELS]
    if "networks" in options.parts:
        cases += [_network_case(request, options.output) for request in NETWORKS]
    settings = [compare.Setting(name, no_fallback=True) for name in ("webgpu", options.beside)]
    if not compare.compare(gx, [case.folder for case in cases], settings, jobs=1):
        return 1
    turns.begin_timing()
    try:
        rows = [_row(gx, case, options) for case in reversed(cases)]
    except Failure as failure:
        print(failure, file=sys.stderr)
        return 1
    print(table.render(["case", "launches", "webgpu", options.beside, "webgpu against it"], rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
