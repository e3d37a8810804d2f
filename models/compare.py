"""Runs test folders through gx and prints the relative L2 error against their stored outputs."""

import argparse
import itertools
import math
import sys
import tempfile
from collections import defaultdict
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

# `gx test` judges element by element; here the whole tensor's error counts.
ANY_FINITE_VALUE = ("--atol", "1e300")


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


def _wrong_kernel(gx: Program, data_set: Path, setting: Setting) -> str:
    try:
        gx.run("check", *program.model_arguments(data_set), *setting.arguments)
    except Failure as failure:
        return f"rounding does not explain the error: {failure}"
    return ""


def _judge_data_set(gx: Program, data_set: Path, written: Path, setting: Setting) -> Outcome:
    """A folder's own limit could hide a fault, so a run that needs it must pass gx check too."""
    actual, expected = layout.read_outputs(written), layout.read_outputs(data_set)
    limit = layout.read_tolerance(data_set.parent)
    if setting.precision != "model":
        return judge(actual, expected, max(limit or 0, reference.FLOAT16_TOLERANCE))
    outcome = judge(actual, expected, limit)
    if outcome.complaint or limit == math.inf or not judge(actual, expected).complaint:
        return outcome
    return Outcome(outcome.error, _wrong_kernel(gx, data_set, setting))


def _run(gx: Program, folders: Sequence[Path], setting: Setting) -> dict[Path, list[Outcome]]:
    """One process runs all the folders, since opening a GPU takes longer than most models."""
    outcomes: dict[Path, list[Outcome]] = {}
    with tempfile.TemporaryDirectory(prefix="gx-outputs-") as scratch:
        try:
            arguments = [*setting.arguments, *ANY_FINITE_VALUE, "-o", scratch]
            report = gx.json("test", *folders, *arguments, statuses=(0, 1))
        except Failure as failure:
            return {folder: [Outcome(None, str(failure))] for folder in folders}
        reasons = {Path(entry["name"]): entry["reason"] for entry in report["failures"]}
        for number, folder in enumerate(folders):
            written = Path(scratch, str(number))
            if folder in reasons:
                outcomes[folder] = [Outcome(None, reasons[folder])]
                continue
            data_sets = layout.data_sets(folder)
            outcomes[folder] = [
                _judge_data_set(gx, x, written / x.name, setting) for x in data_sets
            ]
    for folder in folders if setting.heavy_on_device else ():
        try:
            _check_placement(gx, layout.data_sets(folder)[0], setting)
        except Failure as failure:
            outcomes[folder].append(Outcome(None, str(failure)))
    return outcomes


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


def _would_repeat(folder: Path, setting: Setting) -> bool:
    """A float16 file under --precision fp16 runs just as it does without."""
    data_sets = layout.data_sets(folder)
    if not data_sets:
        raise SystemExit(f"{folder} has no data sets")
    return setting.precision == "fp16" and _is_fp16(layout.read_outputs(data_sets[0]))


def compare(gx: Program, folders: Sequence[Path], settings: Sequence[Setting], jobs: int) -> bool:
    """Prints the table, and each failure as it is found. Returns whether all runs passed."""
    outcomes: dict[tuple[Path, Setting], list[Outcome]] = defaultdict(list)

    def run(share: Sequence[Path]) -> None:
        for setting in settings:
            chosen = [folder for folder in share if not _would_repeat(folder, setting)]
            for folder, found in (_run(gx, chosen, setting) if chosen else {}).items():
                outcomes[folder, setting] = found
                for complaint in filter(None, (each.complaint for each in found)):
                    print(f"{folder} ({setting.title}): {complaint}", file=sys.stderr, flush=True)

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(run, (folders[first::jobs] for first in range(jobs))))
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
