"""Checks and times graphexec beside its peers, and writes the manual's figures."""

import argparse
import os
import re
import signal
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from models import catalog, program, workers
from models.program import Failure, Program

from . import manual, results, tables
from .case import Case, Place
from .cases import CASES, GROUPS, PEERS
from .machine import Machine
from .runner import Runner
from .sweep import rows as sweep
from .sweep.runner import Sweep

USUAL_GROUPS = ["broad", "tuned", "float32", "held-out"]
# TorchInductor's processes for each row, which keep the largest network from ending long after
# the others.
COMPILERS = 4


def _select(pattern: str, cases: Mapping[str, Any] = CASES) -> dict[str, Any]:
    chosen = {
        key: case
        for key, case in cases.items()
        if fnmatch(key, pattern if "/" in pattern else f"{pattern}/*")
    }
    if not chosen:
        raise argparse.ArgumentTypeError(f"no group or row is named {pattern}: see `list`")
    return chosen


def _device(gx: Program, backend: str) -> str:
    detail = gx.device(backend)
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return processor[1] if processor and backend.startswith("cpu") else detail


def _chosen(options: argparse.Namespace) -> dict[str, Case]:
    return {key: case for chosen in options.rows for key, case in chosen.items()}


def _results_file(options: argparse.Namespace) -> Path:
    return Path(options.json or options.output / "results.json")


def _measure(options: argparse.Namespace) -> results.Results:
    cases = _chosen(options)
    gx = Program(options.gx, options.timeout)
    backends = {key: options.backend or case.backend for key, case in cases.items()}
    devices = {backend: _device(gx, backend) for backend in set(backends.values())}
    recorded = results.read(results.RECORDED)
    path = _results_file(options)
    path.parent.mkdir(parents=True, exist_ok=True)
    workers.share_threads(min(options.jobs, len(cases)))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(COMPILERS, workers.cores())))
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("GX_PLANS", "specialised")
    machine = Machine(["torch"] * ("cuda" in devices))
    runner = Runner(machine, options.timeout, options.keep)
    rows: results.Results = {}
    writing = threading.Lock()

    def run_row(key: str) -> None:
        output = options.output.resolve()
        place = Place(output / key, output / "shared", backends[key], gx, options.profile)
        has_peers = not options.peers_for or any(key in chosen for chosen in options.peers_for)
        row = runner.run(cases[key], place, devices[place.backend], options.peers * has_peers)
        if machine.is_closed:
            return
        results.hold_against(row, recorded.get(key))
        with writing:
            rows[key] = row
            results.write(path, rows)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    pool = ThreadPoolExecutor(options.jobs)
    try:
        list(pool.map(run_row, cases))
    except KeyboardInterrupt:
        print("stopped early", file=sys.stderr)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        machine.close()
        pool.shutdown()
    return rows


def _conclude(options: argparse.Namespace, rows: results.Results) -> int:
    cases, path = _chosen(options), _results_file(options)
    problems = [f"{key}: {problem}" for key, row in rows.items() for problem in row.problems]
    print(*problems, f"{len(rows)} of {len(cases)} rows are in {path}", sep="\n")
    return int(bool(problems) or len(rows) < len(cases))


def _run(options: argparse.Namespace) -> int:
    rows = _measure(options)
    for group in GROUPS:
        if tables.lines_of(group, rows):
            print(f"## {group}\n\n{tables.render(group, rows)}\n")
    return _conclude(options, rows)


def _sweep(options: argparse.Namespace) -> int:
    gx, path = Program(options.gx, options.timeout), _results_file(options)
    peaks = sweep.peaks(gx, options.backend)
    path.parent.mkdir(parents=True, exist_ok=True)
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
    has_gpu_peer = options.backend == "cuda" and options.has_peer
    machine = Machine(["bench.__main__", *["torch"] * has_gpu_peer])
    place = Place(options.output.resolve(), options.output.resolve(), options.backend, gx)
    runner = Sweep(machine, place, _device(gx, options.backend), options.timeout, path)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rows = runner.run(list(_chosen(options)), options.has_peer, options.jobs)
    print(sweep.table(rows, peaks))
    return _conclude(options, rows)


def _record(options: argparse.Namespace) -> int:
    recorded = results.read(results.RECORDED)
    refusals = []
    for path in options.files:
        refusals += results.merge(recorded, results.read(path), CASES)
    results.write(results.RECORDED, recorded)
    for page, text in manual.pages(results.read(results.RECORDED)).items():
        page.write_text(text)
    for refusal in refusals:
        print(f"not recorded: {refusal}", file=sys.stderr)
    return int(bool(refusals))


def _list(_: argparse.Namespace) -> int:
    for key, case in CASES.items():
        print(f"{key:40} {case.title}")
    return 0


def _add_shared_arguments(parser: argparse.ArgumentParser, folder: str) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, default=catalog.CACHE / folder, metavar="DIR")
    add("--json", type=Path, metavar="FILE", help="gets each row when it ends (DIR/results.json)")
    # A row keeps more than one core busy.
    jobs = max(1, 3 * workers.cores() // 4)
    add("-j", "--jobs", type=program.positive, default=jobs, help="rows prepared at once")
    program.add_arguments(parser)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("list", help="name every row").set_defaults(command=_list)

    run = commands.add_parser("run", help="check and time rows")
    run.set_defaults(command=_run)
    add = run.add_argument
    usual = list(map(_select, USUAL_GROUPS))
    rows = f"groups, or GROUP/ROW with * for any text, in the order to start in: {USUAL_GROUPS}"
    add("rows", nargs="*", type=_select, default=usual, metavar="ROWS", help=rows)
    add("--peers", nargs="*", default=PEERS, choices=PEERS, help="others are taken as recorded")
    add("--peers-for", nargs="+", type=_select, metavar="ROWS", help="run peers on these alone")
    add("-b", "--backend", help="in place of each row's own")
    add("--keep", action="store_true", help="reuse the models and expected outputs in DIR")
    add("--profile", action="store_true", help="put the time of each of our launches in that file")
    _add_shared_arguments(run, "bench")

    probes = commands.add_parser("sweep", help="check and time each operator alone, worst first")
    probes.set_defaults(command=_sweep)
    add = probes.add_argument
    rows = "operators, or OPERATOR/ROW with * for any text; by default all"
    select = partial(_select, cases=sweep.probes(1))
    add("rows", nargs="*", type=select, default=[sweep.probes(1)], metavar="ROWS", help=rows)
    add("-b", "--backend", default="cpu")
    add("--no-peer", dest="has_peer", action="store_false", help="do not time ONNX Runtime")
    _add_shared_arguments(probes, "sweep")

    record = commands.add_parser("record", help="merge runs into results.json, rewrite the manual")
    record.set_defaults(command=_record)
    record.add_argument("files", nargs="*", type=Path, metavar="FILE", help="that `run` wrote")
    return parser


def main() -> int:
    options = _parser().parse_args()
    try:
        return int(options.command(options))
    except (Failure, OSError) as failure:
        print(failure, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
