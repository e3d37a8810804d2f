"""Runs test folders through gx and prints the relative L2 error against their stored outputs."""

import argparse
import itertools
import math
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import layout, program, reference, table
from .layout import Array
from .program import Failure, Program

# With --heavy-on-device, an operator whose name holds one of these may not run on the host.
HEAVY_OPERATORS = ("MatMul", "Gemm", "Conv", "Attention", "Einsum")


@dataclass(frozen=True)
class Setting:
    backend: str
    mode: str = "auto"
    precision: str = "model"
    no_fallback: bool = False
    heavy_on_device: bool = False

    @property
    def title(self) -> str:
        words = (self.backend, self.mode, self.precision)
        return " ".join(word for word in words if word not in ("auto", "model"))

    @property
    def arguments(self) -> list[str]:
        chosen = ["-b", self.backend, "--mode", self.mode, "--precision", self.precision]
        return chosen + (["--no-fallback"] if self.no_fallback else [])


@dataclass(frozen=True)
class Outcome:
    # None when there were no outputs to measure.
    error: float | None
    complaint: str = ""


def _is_fp16(outputs: Sequence[Array]) -> bool:
    return any(output.dtype == np.float16 for output in outputs)


def judge(
    actual: Sequence[Array], expected: Sequence[Array], limit: float | None = None
) -> Outcome:
    """The worst output's error, held to `limit` or else to that of the outputs' type."""
    if not expected or len(actual) != len(expected):
        return Outcome(None, f"{len(actual)} outputs where {len(expected)} are stored")
    if limit is None:
        limit = reference.FLOAT16_TOLERANCE if _is_fp16(expected) else reference.FLOAT32_TOLERANCE
    errors = list(map(reference.relative_error, actual, expected))
    error = max(errors)
    if math.isfinite(error) and error <= limit:
        return Outcome(error)
    index = errors.index(error)
    if math.isfinite(error):
        return Outcome(error, f"output {index}: error {error:.1e} is past {limit:.0e}")
    got, wanted = actual[index], expected[index]
    forms = f"{got.dtype}{list(got.shape)}, stored {wanted.dtype}{list(wanted.shape)}"
    return Outcome(error, f"output {index} differs in form, an integer or a NaN: {forms}")


def _check_placement(gx: Program, data_set: Path, setting: Setting) -> None:
    plan = gx.json("plan", *program.model_arguments(data_set), *setting.arguments)
    allowed = (setting.backend.split(",")[0], "folded")
    strays = [
        f"{node['op']} {node['name']}"
        for node in plan["nodes"]
        if node["backend"] not in allowed and any(word in node["op"] for word in HEAVY_OPERATORS)
    ]
    if strays:
        raise Failure(f"{len(strays)} heavy nodes left the device: {', '.join(strays[:3])}")


def _run(gx: Program, data_set: Path, setting: Setting) -> Outcome:
    try:
        actual = gx.outputs(*program.model_arguments(data_set), *setting.arguments)
        if setting.heavy_on_device:
            _check_placement(gx, data_set, setting)
    except Failure as failure:
        return Outcome(None, str(failure))
    limit = layout.read_tolerance(data_set.parent)
    if setting.precision != "model":
        limit = max(limit or 0, reference.FLOAT16_TOLERANCE)
    return judge(actual, layout.read_outputs(data_set), limit)


def _title(folder: Path) -> str:
    limit = layout.read_tolerance(folder)
    if limit is None:
        return folder.name
    return f"{folder.name} ({'shape only' if math.isinf(limit) else f'limit {limit:.0e}'})"


def _cell(outcomes: Sequence[Outcome]) -> str:
    errors = [outcome.error for outcome in outcomes if outcome.error is not None]
    if len(errors) < len(outcomes):
        return "FAILED"
    if not errors:
        return "-"
    return f"{max(errors):.1e}" + (" FAILED" if any(each.complaint for each in outcomes) else "")


def _data_sets(folder: Path, setting: Setting) -> list[Path]:
    """None for a float16 file under --precision fp16, which would repeat the plain run."""
    data_sets = layout.data_sets(folder)
    if not data_sets:
        raise SystemExit(f"{folder} has no data sets")
    repeats = setting.precision == "fp16" and _is_fp16(layout.read_outputs(data_sets[0]))
    return [] if repeats else data_sets


def compare(gx: Program, folders: Sequence[Path], settings: Sequence[Setting], jobs: int) -> bool:
    """Prints the table, and each failure as it is found. Returns whether all runs passed."""

    def run(data_set: Path, setting: Setting) -> Outcome:
        outcome = _run(gx, data_set, setting)
        if outcome.complaint:
            print(f"{data_set} ({setting.title}): {outcome.complaint}", file=sys.stderr, flush=True)
        return outcome

    with ThreadPoolExecutor(jobs) as pool:
        # Setting by setting, so that later ones find a folder's kernels in the cache.
        runs = {
            (folder, setting): [
                pool.submit(run, each, setting) for each in _data_sets(folder, setting)
            ]
            for setting in settings
            for folder in folders
        }
    outcomes = {key: [job.result() for job in started] for key, started in runs.items()}
    rows = [
        [_title(folder), *(_cell(outcomes[folder, setting]) for setting in settings)]
        for folder in folders
    ]
    print(table.render(["model", *(setting.title for setting in settings)], rows))
    failures = [bool(each.complaint) for cell in outcomes.values() for each in cell]
    print(f"{failures.count(False)} passed, {failures.count(True)} failed", flush=True)
    return bool(failures) and not any(failures)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m models.compare", description=__doc__)
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="searched recursively")
    add("-b", "--backends", nargs="+", default=["cpu_ref"], metavar="BACKEND")
    add("--modes", nargs="+", default=["auto"], choices=("auto", "eager", "capture"))
    add("--precisions", nargs="+", default=["model"], choices=("model", "tf32", "fp16"))
    add("--no-fallback", action="store_true", help="every node must run on the backend")
    add("--heavy-on-device", action="store_true", help="matmul, convolution and attention must")
    add("-j", "--jobs", type=program.positive, default=1, metavar="N", help="runs at once")
    program.add_arguments(parser)
    options = parser.parse_args()
    choices = itertools.product(options.backends, options.modes, options.precisions)
    settings = [Setting(*each, options.no_fallback, options.heavy_on_device) for each in choices]
    gx = Program(options.gx, options.timeout)
    return 0 if compare(gx, layout.find_folders(options.folders), settings, options.jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
