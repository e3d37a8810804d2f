"""Checks and times `gx generate` on language models with random weights, beside PyTorch."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from models import decoders, program, reference, workers
from models.program import Failure, Program

from . import decoder_report, turns
from .decoder_case import CHECKED_STEPS, DecoderCase
from .decoder_report import Row
from .remote import Remote

USUAL_ROWS = ["qwen3-0.6b-int4", "qwen3-0.6b-fp16", "llama3.2-1b-fp16", "qwen3-0.6b-int4:8"]
TOLERANCE = 2e-2
TIMED_TOKENS = 64
# ONNX Runtime takes minutes over a long prompt of a larger model, which is checked on a short one.
MOST_CHECKED_BYTES, SHORT_PROMPT = 4 << 30, 96
PHASES = ("step", "prefill")


def _joined(tokens: Sequence[int]) -> str:
    return ",".join(map(str, tokens))


@contextmanager
def _noting(row: Row, who: str) -> Iterator[None]:
    """A failure costs only what depends on it."""
    try:
        yield
    except (Failure, OSError) as failure:
        row.problems.append(f"{who}: {failure}")


class Benchmark:
    """All is prepared and checked side by side. Then one thing at a time is timed."""

    def __init__(self, options: argparse.Namespace, pool: ThreadPoolExecutor) -> None:
        self.options = options
        self.pool = pool
        self.gx = Program(options.gx, options.timeout)
        self.remotes: list[Remote] = []
        self.rows = [Row(name, batch, options.context) for name, batch in options.rows]
        compared = [
            row
            for row in self.rows
            if row.batch == 1 and options.peers and row.architecture in options.peers_for
        ]
        peer_cases = dict.fromkeys(self._peer_case(row) for row in compared)
        cases = dict.fromkeys([*(self._case(row.model) for row in self.rows), *peer_cases])
        self.folders = {case: pool.submit(decoders.make, case.name, case.root) for case in cases}
        self.peers = {
            (case, phase): pool.submit(self._compile_peer, case, phase)
            for case in peer_cases
            for phase in options.peers
        }
        self.peer_ms: dict[Remote, float] = {}
        self.references = {case: pool.submit(self._refer, case) for case in cases}
        self.copier = None if options.bandwidth else self._start("decoder_peer:copy_bandwidth")

    def _case(self, name: str) -> DecoderCase:
        return DecoderCase(name, self.options.output, self.options.context)

    def _peer_case(self, row: Row) -> DecoderCase:
        return self._case(f"{row.architecture}-fp16")

    def _start(self, generator: str, case: DecoderCase | None = None) -> Remote:
        remote = Remote(f"bench.{generator}", case, self.options.timeout)
        self.remotes.append(remote)
        return remote

    def _refer(self, case: DecoderCase) -> DecoderCase:
        """The case that is checked in this one's place, once it has its expected logits."""
        self.folders[case].result()
        is_peers = any(case == own for own, _ in self.peers)
        if case.weight_bytes() > MOST_CHECKED_BYTES and not is_peers:
            case = replace(case, context=min(case.context, SHORT_PROMPT))
        if not case.logits_file.exists():
            remote = self._start("decoder_case:write_expected_logits", case)
            remote.result()
            remote.stop()
        return case

    def _compile_peer(self, case: DecoderCase, phase: str) -> tuple[Remote, Any]:
        self.folders[case].result()
        remote = self._start(f"decoder_peer:{phase}", case)
        return remote, remote.result()

    def _generate(self, row: Row, case: DecoderCase, count: int, *more: str | Path) -> Any:
        prompt = ["--tokens", _joined(case.tokens(case.context)), "--batch", str(row.batch)]
        length = ["-n", str(count), "--context", str(case.context + count), "--ignore-eos"]
        placement = ["-b", self.options.backend, "--no-fallback"]
        return self.gx.json("generate", case.folder, *prompt, *length, *placement, *more)

    def _compare_logits(self, row: Row) -> None:
        case = self.references[self._case(row.model)].result()
        forced = _joined(case.tokens(case.context + CHECKED_STEPS)[case.context :])
        with tempfile.TemporaryDirectory(prefix="gx-logits-") as folder:
            self._generate(row, case, CHECKED_STEPS + 1, "--force", forced, "-o", folder)
            logits = np.load(Path(folder) / "logits.npy")
        errors = [
            max(reference.relative_error(sequence, expected) for sequence in step)
            for step, expected in zip(logits, case.expected_logits(), strict=True)
        ]
        row.prefill_error, row.step_error = errors[0], max(errors[1:])
        if max(errors) > TOLERANCE:
            row.is_wrong = True
            first = next(step for step, error in enumerate(errors) if error > TOLERANCE)
            row.problems.append(f"the logits differ from ONNX Runtime's, first at step {first}")

    def _check(self, row: Row) -> None:
        with _noting(row, "checking"):
            self._compare_logits(row)
        print("checked", decoder_report.render_line(row), file=sys.stderr, flush=True)

    def _time_peer(self, row: Row, phase: str) -> float | None:
        case = self._peer_case(row)
        if row.batch > 1 or (case, phase) not in self.peers:
            return None
        with _noting(row, f"PyTorch's {phase}"):
            remote, (_, logits) = self.peers[case, phase].result()
            expected = self.references[case].result().expected_logits()[0]
            if (error := reference.relative_error(logits, expected)) > TOLERANCE:
                raise Failure(f"its logits differ from ONNX Runtime's by {error:.1e}")
            if remote not in self.peer_ms:
                self.peer_ms[remote] = remote.next_result()
            return self.peer_ms[remote]
        return None

    def _time_gx(self, row: Row, bandwidth: float | None) -> None:
        case = self._case(row.model)
        more = ["--runs", str(self.options.runs), *(["--profile"] if self.options.profile else [])]
        report = self._generate(row, case, TIMED_TOKENS, *more)
        row.tokens_per_s, row.prefill_ms = report["tokens_per_s"], report["prefill_ms"]
        row.launches, row.device_bytes = report["launches"], report["most_device_bytes"]
        longest, usual = case.context + TIMED_TOKENS, case.context + TIMED_TOKENS // 2
        needed = case.weight_bytes() + case.cache_bytes(row.batch * longest)
        row.memory_ratio = report["most_device_bytes"] / needed or None
        streamed = case.weight_bytes(streamed_only=True) + case.cache_bytes(row.batch * usual)
        if bandwidth:
            row.bandwidth_share = streamed * report["tokens_per_s"] / row.batch / bandwidth
        warm = report["warm"]
        if not 0 < warm["steps"] == warm["replays"] or warm["eager_launches"] > 0:
            row.problems.append(f"a warm step is not one graph launch: {warm}")
        if warm["device_allocations"] > 0:
            row.problems.append(f"warm steps allocate: {warm}")
        if self.options.profile:
            for plan in (report, report["prefill"]):
                print(decoder_report.render_profile(plan["steps"]), file=sys.stderr)

    def _bandwidth(self) -> float | None:
        if not self.copier:
            return float(self.options.bandwidth * 1e9)
        try:
            self.copier.result()
            return float(self.copier.next_result())
        except Failure as failure:
            print(f"copy bandwidth: {failure}", file=sys.stderr, flush=True)
            return None

    def run(self, device: str) -> float | None:
        """Fills the rows, and returns the copy bandwidth."""
        list(self.pool.map(self._check, self.rows))
        preparations: list[Future[Any]] = [*self.peers.values(), *self.references.values()]
        for preparation in preparations:
            preparation.exception()
        turns.begin_timing()
        bandwidth = self._bandwidth()
        for row in self.rows:
            with _noting(row, "timing"):
                self._time_gx(row, bandwidth)
            row.pytorch_step_ms = self._time_peer(row, "step")
            row.pytorch_prefill_ms = self._time_peer(row, "prefill")
            decoder_report.check_peer_speed(row, device)
            print("timed", decoder_report.render_line(row), file=sys.stderr, flush=True)
        return bandwidth

    def close(self) -> None:
        list(self.pool.map(Remote.close, self.remotes))


def _row(text: str) -> tuple[str, int]:
    name, _, batch = text.partition(":")
    if name not in decoders.NAMES:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(decoders.NAMES)}")
    return name, program.positive(batch or "1")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.decode", description=__doc__)
    add = parser.add_argument
    usual = [_row(text) for text in USUAL_ROWS]
    add("rows", nargs="*", type=_row, default=usual, metavar="MODEL[:BATCH]", help=str(USUAL_ROWS))
    add("--peers", nargs="*", default=PHASES, choices=PHASES, help="what PyTorch is timed on")
    add("--peers-for", nargs="+", default=["qwen3-0.6b"], choices=decoders.ARCHITECTURES)
    add("--context", type=program.positive, default=512, metavar="N", help="the prompt's tokens")
    add("--runs", type=program.positive, default=9, metavar="N", help="of the whole generation")
    add("--profile", action="store_true", help="also time each launch")
    add("--bandwidth", type=float, metavar="GB/S", help="of a copy, in place of measuring it")
    add("-b", "--backend", default="cuda")
    add("-o", "--output", type=Path, default=decoders.CACHE, metavar="DIR", help="keeps the models")
    add("--json", type=Path, metavar="FILE", help="also write the rows there")
    program.add_arguments(parser, timeout=180)
    return parser


def main() -> int:
    options = _parser().parse_args()
    device = program.device_or_exit(options)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, workers.cores() // 4))
    turns.begin_preparing()
    # Jobs wait for one another, so each needs a thread.
    with ThreadPoolExecutor(8 * len(options.rows)) as pool:
        benchmark = Benchmark(options, pool)
        try:
            bandwidth = benchmark.run(device)
        finally:
            benchmark.close()
    copy = f", copy bandwidth {bandwidth / 1e9:.0f} GB/s" if bandwidth else ""
    print(f"gx on {options.backend} ({device}), context {options.context}{copy}")
    print(decoder_report.render(benchmark.rows))
    if options.json:
        rows = list(map(asdict, benchmark.rows))
        options.json.write_text(json.dumps({"device": device, "copy": bandwidth, "rows": rows}))
    return int(any(row.problems for row in benchmark.rows))


if __name__ == "__main__":
    sys.exit(main())
