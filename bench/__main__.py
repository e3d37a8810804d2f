"""Checks and times gx beside its peers, on the same weights and inputs."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from models import catalog, compare, layout, program, workers
from models.layout import Array
from models.program import Failure, Program
from models.request import EXPORTERS, Request

from . import report
from .case import Case
from .remote import Remote


class Trial:
    """A case on its way to a row. A failure is noted there, and costs only what depends on it."""

    def __init__(self, case: Case, options: argparse.Namespace) -> None:
        request = case.request
        self.case = case
        self.options = options
        self.gx = Program(options.gx, options.timeout)
        self.row = report.Row(request.name, request.batch or 1, request.length, request.fp16)
        self.remotes: list[Remote] = []
        kept = options.keep and case.folder.exists()
        self.export = None if kept else self._start("bench.case:write_folder")
        self.peer = self._start("bench.pytorch_peer:steps") if "pytorch" in options.peers else None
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
        return program.model_arguments(self.case.data_set) + placement

    def _error_to(self, peer: str, expected: Sequence[Array]) -> float | None:
        if self.outputs is None:
            return None
        outcome = compare.judge(self.outputs, expected)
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
                self.row.gx = self.gx.json("bench", *self._gx_arguments())
        if "onnxruntime" in self.options.peers and self.case.folder.exists():
            with self._noting("ONNX Runtime"):
                remote = self._start("bench.onnxruntime_peer:steps")
                self.row.onnxruntime_ms = remote.result()
                remote.close()


def _run_together(cases: Sequence[Case], options: argparse.Namespace) -> list[report.Row]:
    """Prepares `cases` side by side, then times them one at a time."""
    workers.share_threads(2 * len(cases))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, workers.cores() // len(cases)))
    trials = [Trial(case, options) for case in cases]
    try:
        with ThreadPoolExecutor(len(trials)) as pool:
            list(pool.map(Trial.check, trials))
        for trial in trials:
            trial.time()
            # Should the whole run be cut short, the rows so far have been seen.
            print(json.dumps(asdict(trial.row)), file=sys.stderr, flush=True)
    finally:
        remotes = [remote for trial in trials for remote in trial.remotes]
        with ThreadPoolExecutor(max(1, len(remotes))) as pool:
            list(pool.map(Remote.close, remotes))
    return [trial.row for trial in trials]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    names = [name for name, entry in catalog.CATALOG.items() if entry.has_random]
    add("--models", nargs="+", default=["minilm", "bert-base", "resnet50"], choices=names)
    add("--batches", nargs="+", type=program.positive, default=[1], metavar="N")
    add("--length", type=program.positive, default=128, metavar="N", help="an encoder's tokens")
    add("--precision", choices=("fp16", "fp32"), default="fp16")
    add("--peers", nargs="*", default=["pytorch"], choices=("pytorch", "onnxruntime"))
    add("-b", "--backend", default="cuda")
    add("--exporter", choices=EXPORTERS, default=EXPORTERS[0])
    add("--static", action="store_true", help="export with fixed sizes, not dynamic axes")
    add("-o", "--output", type=Path, default=catalog.CACHE / "bench", metavar="DIR")
    add("--keep", action="store_true", help="reuse the exports that are in DIR")
    add("--json", type=Path, metavar="FILE", help="also write the rows there")
    jobs = max(1, workers.cores() // 2)
    add("-j", "--jobs", type=program.positive, default=jobs, help="cases prepared at once")
    program.add_arguments(parser, timeout=240)
    return parser


def _cases(options: argparse.Namespace) -> list[Case]:
    requests = (
        Request(
            name,
            options.exporter,
            random=True,
            fp16=options.precision == "fp16",
            batch=batch,
            length=None if name.startswith("resnet") else options.length,
        )
        for name in options.models
        for batch in options.batches
    )
    return [Case(request, options.static, options.output) for request in dict.fromkeys(requests)]


def main() -> int:
    options = _parser().parse_args()
    try:
        device = Program(options.gx, options.timeout).device(options.backend)
    except Failure as failure:
        print(failure, file=sys.stderr)
        return 2
    cases = _cases(options)
    rows = []
    for start in range(0, len(cases), options.jobs):
        rows += _run_together(cases[start : start + options.jobs], options)
    peer_devices = sorted({row.pytorch_device for row in rows if row.pytorch_device})
    print(
        f"gx on {options.backend} ({device})",
        *(f"PyTorch on {name}" for name in peer_devices),
        options.precision,
        sep=", ",
    )
    print(report.render(rows))
    if options.json:
        options.json.write_text(json.dumps({"device": device, "rows": list(map(asdict, rows))}))
    return int(any(row.problems for row in rows))


if __name__ == "__main__":
    sys.exit(main())
