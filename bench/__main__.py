"""Checks and times gx beside its peers, on the same weights and inputs."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from itertools import product
from pathlib import Path

from models import catalog, compare, layout, program, reference, workers
from models.layout import Array
from models.program import Failure, Program
from models.request import EXPORTERS, Request

from . import report, suite, turns
from .case import Case
from .remote import Remote
from .serving import Result, Serving


class Trial:
    """A case on its way to a row. A failure is noted there, and costs only what depends on it."""

    def __init__(self, case: Case, options: argparse.Namespace) -> None:
        request = case.request
        self.case = case
        self.options = options
        self.gx = Program(options.gx, options.timeout)
        self.row = report.Row(
            case.group, request.name, request.batch or 1, request.length, case.precision
        )
        self.remotes: list[Remote] = []
        kept = options.keep and case.folder.exists()
        self.export = None if kept else self._start("bench.case:write_folder")
        has_peer = "pytorch" in options.peers and case.group != suite.SERVING.name
        self.peer = self._start("bench.pytorch_peer:steps") if has_peer else None
        self.outputs: list[Array] | None = None

    def _start(self, generator: str) -> Remote:
        self.remotes.append(Remote(generator, self.case, self.options.timeout))
        return self.remotes[-1]

    @contextmanager
    def _noting(self, who: str) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.row.problems.append(f"{who}: {failure}")

    def _gx_arguments(self) -> list[str]:
        placement = ["-b", self.options.backend, "--no-fallback"]
        precision = ["--precision", "tf32"] if self.case.precision == "tf32" else []
        return program.model_arguments(self.case.data_set) + placement + precision

    def _error_to(self, peer: str, expected: Sequence[Array]) -> float | None:
        if self.outputs is None:
            return None
        # tf32 has the fraction of fp16.
        limit = reference.FLOAT16_TOLERANCE if self.case.precision == "tf32" else None
        outcome = compare.judge(self.outputs, expected, limit)
        if outcome.complaint:
            self.row.wrong = True
            self.row.problems.append(f"gx differs from {peer}: {outcome.complaint}")
        return outcome.error

    def check(self) -> None:
        """Waits for the export and the peer's compiler, and compares outputs. Nothing is timed."""
        with self._noting("export or gx exec"):
            if self.export:
                self.export.result()
                self.export.close()
            self.outputs = self.gx.outputs(*self._gx_arguments())
            stored = layout.read_outputs(self.case.data_set)
            self.row.error_to_onnxruntime = self._error_to("ONNX Runtime", stored)
        if self.peer:
            with self._noting("PyTorch"):
                self.row.pytorch_device, outputs = self.peer.result()
                self.row.error_to_pytorch = self._error_to("PyTorch", outputs)

    def time(self) -> None:
        """Needs the machine to itself."""
        if self.peer and self.row.pytorch_device:
            with self._noting("PyTorch"):
                self.row.pytorch_ms = self.peer.next_result()
                report.check_peer_speed(self.row)
        if self.outputs is not None:
            with self._noting("gx bench"):
                profile = ["--profile"] if self.options.profile else []
                self.row.gx = self.gx.json("bench", *self._gx_arguments(), *profile)
        if "onnxruntime" in self.options.peers and self.case.folder.exists():
            with self._noting("ONNX Runtime"):
                remote = self._start("bench.onnxruntime_peer:steps")
                self.row.onnxruntime_ms = remote.result()
                remote.close()


def _run(
    cases: Sequence[Case], options: argparse.Namespace
) -> tuple[list[report.Row], Result | None]:
    """Prepares `cases` side by side, then times them one at a time."""
    turns.begin_preparing()
    workers.share_threads(len(cases))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, workers.cores() // len(cases)))
    trials = [Trial(case, options) for case in cases]
    served = next((trial for trial in trials if trial.case.group == suite.SERVING.name), None)
    serving = Serving(served.case, "pytorch" in options.peers, options.timeout) if served else None
    timed = [trial for trial in trials if trial is not served]
    try:
        with ThreadPoolExecutor(len(trials)) as pool:
            checks = {trial: pool.submit(trial.check) for trial in trials}
            if served and serving:
                checks[served].result()
                serving.check()
        for check in checks.values():
            check.result()
        turns.begin_timing()
        for trial in timed:
            trial.time()
            # Should the whole run be cut short, the rows so far have been seen.
            print(report.render([trial.row]).partition("\n")[2], file=sys.stderr, flush=True)
        if served and serving:
            serving.result.problems += served.row.problems
            serving.time()
    finally:
        remotes = [remote for each in (*trials, serving) if each for remote in each.remotes]
        with ThreadPoolExecutor(max(1, len(remotes))) as pool:
            list(pool.map(Remote.close, remotes))
    return [trial.row for trial in timed], serving.result if serving else None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    names = [name for name, entry in catalog.CATALOG.items() if entry.has_random]
    groups = [group.name for group in (*suite.GROUPS, suite.SERVING)]
    add("--groups", nargs="+", default=groups, choices=groups)
    add("--models", nargs="+", choices=names, help="in place of the groups")
    add("--batches", nargs="+", type=program.positive, default=[1], metavar="N", help="for those")
    add("--precisions", nargs="+", choices=("fp16", "fp32", "tf32"), default=["fp16"])
    add("--length", type=program.positive, default=128, metavar="N", help="an encoder's tokens")
    add("--peers", nargs="*", default=["pytorch"], choices=("pytorch", "onnxruntime"))
    add("-b", "--backend", default="cuda")
    add("--exporter", choices=EXPORTERS, default=EXPORTERS[0])
    add("--static", action="store_true", help="export with fixed sizes, not dynamic axes")
    add("-o", "--output", type=Path, default=catalog.CACHE / "bench", metavar="DIR")
    add("--keep", action="store_true", help="reuse the exports that are in DIR")
    add("--json", type=Path, metavar="FILE", help="also write the rows there")
    add("--profile", action="store_true", help="put each launch's time in that file")
    jobs = 2 * workers.cores()
    add("-j", "--jobs", type=program.positive, default=jobs, help="cases prepared at once")
    program.add_arguments(parser, timeout=240)
    return parser


def _cases(options: argparse.Namespace) -> list[Case]:
    groups = [group for group in (*suite.GROUPS, suite.SERVING) if group.name in options.groups]
    if options.models:
        groups = [suite.Group("chosen", options.models, options.batches, options.precisions)]
    cases = []
    for group in groups:
        for name, precision, batch in product(group.models, group.precisions, group.batches):
            length = options.length if name in suite.ENCODERS else None
            fp16 = precision == "fp16"
            request = Request(name, options.exporter, True, fp16, batch=batch, length=length)
            root = options.output / group.name
            cases.append(
                Case(request, options.static, root, precision, options.backend, group.name)
            )
    return list(dict.fromkeys(cases))


def main() -> int:
    options = _parser().parse_args()
    device = program.device_or_exit(options)
    cases = _cases(options)
    rows: list[report.Row] = []
    serving = None
    for start in range(0, len(cases), options.jobs):
        more, serving = _run(cases[start : start + options.jobs], options)
        rows += more
    peer_devices = sorted({row.pytorch_device for row in rows if row.pytorch_device})
    print(
        f"gx on {options.backend} ({device})",
        *(f"PyTorch on {name}" for name in peer_devices),
        sep=", ",
    )
    if rows:
        print(report.render(rows))
    if serving:
        print(report.render_serving(serving))
    if options.json:
        results = {
            "device": device,
            "rows": list(map(asdict, rows)),
            "serving": serving and asdict(serving),
        }
        options.json.write_text(json.dumps(results))
    return int(any(each.problems for each in (*rows, serving) if each))


if __name__ == "__main__":
    sys.exit(main())
