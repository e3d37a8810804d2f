"""The benchmark's runner, its record of results, and the figures that it writes into the manual."""

import fnmatch
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import onnxruntime
import pytest
from harness import ROOT

from bench import cases, engines, manual, results, tables
from bench.case import OURS, Case, Place, Ready, Side
from bench.decoding import Decoding
from bench.machine import Machine
from bench.results import Row
from bench.runner import Runner
from bench.sweep import rows as sweep
from bench.sweep.runner import Sweep
from bench.traffic import Traffic
from models.program import Program


def ones(_):
    return [np.ones(4, np.float32)]


def zeros(_):
    return [np.zeros(4, np.float32)]


def takes(ms, place, outputs=ones):
    return Ready(outputs(place), lambda: {"ms": ms})


def dies(_):
    os._exit(1)


def hangs(_):
    time.sleep(600)


def ticks(place):
    """Prepares, by adding to a file, until the other row has been timed."""
    with open(place.shared / "ticks", "ab", buffering=0) as file:
        while not (place.shared / "timed").exists():
            file.write(b".")
            time.sleep(0.001)
    return ones(place)


def counts_ticks(place):
    def measure():
        time.sleep(0.1)
        before = (place.shared / "ticks").stat().st_size
        time.sleep(0.2)
        count = (place.shared / "ticks").stat().st_size - before
        (place.shared / "timed").touch()
        return {"ticks": count}

    while not (place.shared / "ticks").exists():
        time.sleep(0.01)
    return Ready(None, measure)


@pytest.fixture
def run(gx, tmp_path):
    machine = Machine(["bench.cases"])

    def run_case(case, backend="cpu", timeout=300):
        place = Place(tmp_path / case.name, tmp_path, backend, Program([str(gx.path)], timeout))
        return Runner(machine, timeout, keep=True).run(case, place, "a device", cases.PEERS)

    yield run_case
    machine.close()


def test_a_network_file_is_checked_and_timed_on_each_side(run):
    sides = [side for side in cases.CASES["tuned/bert-b1"].sides if side.needs_files]
    row = run(Case("tiny", "", partial(engines.write_graph, cases.TEN_NODES), sides, limit=1e-4))
    assert row.problems == []
    assert all(own["ms"] > 0 and own["error"] < 1e-5 for own in row.sides.values())
    assert row.ratio() == row.sides["onnxruntime"]["ms"] / row.ours["ms"]


def test_the_provider_is_timed_beside_gx(run, graphexec, provider):
    sides = cases.CASES["provider/bert-b1"].sides
    row = run(Case("tiny", "", partial(engines.write_graph, cases.TEN_NODES), sides, limit=1e-4))
    assert row.problems == []
    assert row.ratio() == row.sides["gx"]["ms"] / row.ours["ms"]


@pytest.mark.long
def test_pytorch_exports_a_network_and_is_its_peer(run):
    row = run(cases.network("tiny", "", "from_catalog", "resnet-tiny"))
    assert row.problems == []
    assert set(row.sides) == {OURS, "pytorch", "onnxruntime"}
    assert all(0 < own["error"] < 5e-3 for own in row.sides.values())


def test_a_decoder_is_checked_and_timed(run, device):
    row = run(cases.decoder("tiny", "", Decoding("qwen3-tiny-int4", batch=2, prompt=20)), device)
    assert row.problems == []
    assert 0 < row.ours["error"] < 5e-3
    assert min(row.ours[name] for name in ("ms", "prompt_ms", "gb_per_s", "memory")) > 0


def test_batches_and_long_prompts_are_checked_and_timed(run, graphexec):
    model = "qwen3-tiny-int4fp32"
    steps = run(replace(cases.batch(model, 3, checked_prompt=9), backend="cpu"))
    prompt = run(replace(cases.long_prompt(model, "paged", 150), backend="cpu"))
    assert steps.problems == prompt.problems == []
    assert 0 < steps.ours["error"] < 2e-2
    assert min(steps.ours["ms"], steps.ours["sampled_ms"], prompt.ours["ms"]) > 0


def test_random_requests_are_checked_and_timed(run, graphexec):
    traffic = Traffic("qwen3-tiny-int4fp32", 44000, 6000, 12, (4, 40), (3, 3), batch=4, threads=1)
    row = run(cases.requests("tiny", "", traffic, "cpu"))
    assert row.problems == []
    assert 0 < row.ours["error"] < 2e-2
    assert row.ours["step_tokens"] == 36 == round(row.ours["tokens_per_s"] * row.ours["ms"] / 1000)
    assert 0 < row.ours["first_ms"] <= row.ours["first_p99_ms"] < row.ours["ms"]
    assert 0 < row.ours["between_ms"] <= row.ours["between_p99_ms"]


def test_a_failing_peer_costs_only_itself_and_the_fastest_configuration_counts(run):
    peers = [dies, partial(takes, 8), partial(takes, 6), partial(takes, 1, outputs=zeros)]
    sides = [Side(OURS, partial(takes, 2)), Side("pytorch", dies, needs_files=False)]
    row = run(Case("row", "", ones, sides + [Side("onnxruntime", peer) for peer in peers]))
    assert row.problems == ["pytorch: its process died"]
    assert row.ratio() == 3


def test_a_hang_is_cut_short(run):
    row = run(Case("row", "", hangs, [Side(OURS, partial(takes, 2))]), timeout=0.2)
    assert (row.sides, row.problems) == ({}, ["preparing: no answer in 0.2 s"])


def test_wrong_outputs_get_no_ratio_and_are_not_recorded(run):
    sides = [Side(OURS, partial(takes, 1, outputs=zeros)), Side("pytorch", partial(takes, 2))]
    rows, recorded = {"python/one-node": run(Case("row", "", ones, sides))}, {}
    assert rows["python/one-node"].ratio() is None
    assert "WRONG" in tables.render("python", rows)
    assert results.merge(recorded, rows, cases.CASES) == ["python/one-node failed or was wrong"]
    assert recorded == {}


def test_a_check_that_cannot_fail_is_refused(run):
    case = Case("row", "", zeros, [Side(OURS, partial(takes, 1, outputs=zeros))])
    assert "all zeros" in run(case).problems[0]
    with pytest.raises(ValueError, match="would pass wrong outputs"):
        replace(case, limit=1.0)


def test_other_rows_are_paused_while_one_is_timed(run):
    busy = Case("busy", "", ticks, [Side(OURS, partial(takes, 1))])
    timed = Case("timed", "", ones, [Side(OURS, counts_ticks)])
    with ThreadPoolExecutor() as pool:
        assert [row.ours for row in pool.map(run, [busy, timed])] == [
            {"error": 0, "ms": 1},
            {"ticks": 0},
        ]


@pytest.mark.parametrize(
    ("device", "ms", "ratio", "is_earlier", "problems"),
    [
        ("card", 11, 11, False, 0),
        ("card", 12, 10, True, 1),
        ("card", None, 10, True, 0),
        ("another card", 12, 12, False, 0),
    ],
)
def test_a_recorded_peer_stands_in_for_a_slow_or_missing_one(
    device, ms, ratio, is_earlier, problems
):
    row = Row("cuda", device, {OURS: {"ms": 1}} | ({"pytorch": {"ms": ms}} if ms else {}))
    results.hold_against(row, Row("cuda", "card", {OURS: {"ms": 2}, "pytorch": {"ms": 10}}))
    assert (row.ratio(), len(row.problems)) == (ratio, problems)
    assert ("earlier run" in tables.render("tuned", {"tuned/bert-b1": row})) == is_earlier


def test_a_run_of_one_row_changes_that_row_of_the_manual(graphexec, gx, tmp_path):
    command = [
        sys.executable,
        "-m",
        "bench",
        "run",
        "python/one-*",
        "--gx",
        gx.path,
        "-o",
        tmp_path,
    ]
    printed = subprocess.run(command, cwd=ROOT, text=True, stdout=subprocess.PIPE).stdout
    assert "| 1 input, 1 output |" in printed
    measured = results.read(tmp_path / "results.json")
    assert min(measured["python/one-node"].ours[name] for name in ("ms", "c_ms")) > 0
    measured["python/one-node"].ours["ms"] = 0.777
    recorded = results.read(results.RECORDED)
    assert results.merge(recorded, measured, cases.CASES) == []
    changed = [text for page, text in manual.pages(recorded).items() if text != page.read_text()]
    assert len(changed) == 1
    assert "| 777 |" in changed[0]
    assert "| 3 inputs, 2 outputs |" in changed[0]


def test_the_manual_holds_the_recorded_results():
    recorded = results.read(results.RECORDED)
    assert set(recorded) <= set(cases.CASES)
    pages = manual.pages(recorded)
    for page, text in pages.items():
        assert page.read_text() == text, f"{page.name} is stale: run `python -m bench record`"
    shown = [found[2] for text in pages.values() for found in manual.MARKED.finditer(text)]
    names = ["summary", *cases.GROUPS]
    assert sorted(name for mark in shown for name in fnmatch.filter(names, mark)) == sorted(names)


def test_the_sweep_has_a_probe_for_each_operator_with_a_lowering():
    """test_operators keeps that page true. A composite is covered by its parts."""
    lowered = set()
    for section in (ROOT / "docs" / "operators.md").read_text().split("\n## ")[1:]:
        domain = f"{section.split()[0]}.".removesuffix("ai.onnx.")
        names = re.findall(r"^\| (\w+)[.\w]* \| \d+ \| [^|]+ \| yes \|$", section, re.M)
        lowered |= {domain + name for name in names}
    assert len(lowered) > 200
    assert lowered - {probe.operator for probe in sweep.probes(1).values()} == set()


def test_the_sweep_checks_and_times_rows_and_outlives_one(graphexec, gx, tmp_path, device):
    """ONNX Runtime has no Log1p, and a row that does not exist ends its process."""
    keys = ["Log1p/f32-x1", "Gather/short-rows-x1"]
    place = Place(tmp_path, tmp_path, device, Program([str(gx.path)], 300))
    runner = Sweep(Machine(["bench.cases"]), place, "a device", 300, tmp_path / "rows.json")
    has_peer = device != "cuda" or engines.CUDA_PROVIDER in onnxruntime.get_available_providers()
    rows = runner.run([keys[0], "None/such", keys[1]], has_peer, jobs=1)
    assert rows.pop("None/such").problems == ["graphexec: KeyError: 'None/such'"]
    assert ("onnxruntime" in rows[keys[1]].sides) == has_peer
    rows[keys[1]].sides["onnxruntime"] = {"ms": 1}
    assert [(row.problems, bool(row.ratio())) for row in rows.values()] == [([], False), ([], True)]
    rows[keys[1]].sides[OURS] = {"ms": 100, "bytes": 724_000, "operations": 0}
    lines = sweep.table(rows, {"bytes_per_s": 1e9}).splitlines()
    assert re.match(r"\| Gather/short-rows-x1 \| 100,000 \| .* CLIFF \| 724 \| 1% \|", lines[2])
    assert lines[-1] == "1 of 2 rows are cliffs."
