"""What gx shows of a run: the page, the trace, the profile and progress."""

import contextlib
import html.parser
import itertools
import json
import os
import pty
import subprocess

import numpy as np
import onnx
import pytest
from browser import Browser
from harness import make_model
from onnx import helper

HOSTILE = "<script>"
ESCAPING = "</script><!--<img src=x onerror=\"document.title='broken'\">'\\ é"


def sandwich(rng):
    """A fused matmul, a node that only the host runs, and one more launch."""
    inputs = {"x": rng.standard_normal((32, 64)).astype(np.float32)}
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"], name=ESCAPING),
        helper.make_node("Relu", ["product"], ["active"], name="activation"),
        helper.make_node("Det", ["active"], ["volume"], name=HOSTILE),
        helper.make_node("Mul", ["active", "volume"], ["y"], name="scaling"),
    ]
    weights = {"w": rng.standard_normal((64, 32)).astype(np.float32) / 16}
    return make_model(nodes, inputs, initializers=weights), inputs


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.scripts = []
        self.feed(path.read_text())
        self.plan = json.loads(self.scripts[0])

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.tags and self.tags[-1][0] == "script" and data.strip():
            self.scripts.append(data)


def draw(gx, folder, model, inputs, *arguments):
    path = folder / "plan.html"
    return path, gx.plan(model, inputs, "--html", path, *arguments)


@pytest.mark.parametrize("name", ["cpu", "webgpu", "cuda"])
def test_the_page_has_launches_flows_and_copies_and_names_stay_text(
    gx, require, name, rng, tmp_path
):
    page = Page(draw(gx, tmp_path, *sandwich(rng), "-b", require(name))[0])
    assert [tag for tag, _ in page.tags].count("script") == 2
    assert not any({"src", "href", "onerror"} & set(attributes) for _, attributes in page.tags)
    plan = page.plan
    assert [node["name"] for node in plan["nodes"]] == [ESCAPING, "activation", HOSTILE, "scaling"]
    assert [(step["backend"], step["nodes"]) for step in plan["steps"]] == [
        (name, [0, 1]),
        ("cpu_ref", [2]),
        (name, [3]),
    ]
    assert plan["fallbacks"] == [2]
    times = [step["microseconds"] for step in plan["steps"]]
    # A GPU's times are differences, which another process on it can make negative.
    assert min(times if name == "cpu" else times[1:2]) > 0
    flows = {(f.get("from"), f.get("to"), f["name"], f["bytes"], f["copy"]) for f in plan["flows"]}
    assert flows == {
        (None, 0, "x", 8192, True),
        (0, 1, "active", 4096, True),
        (0, 2, "active", 4096, False),
        (1, 2, "volume", 4, True),
        (2, None, "y", 4096, True),
    }


def test_a_model_whose_run_fails_still_gets_a_page(gx, tmp_path):
    inputs = {"index": np.array([9])}
    nodes = [helper.make_node("Gather", ["table", "index"], ["y"])]
    model = make_model(nodes, inputs, initializers={"table": np.ones(3, np.float32)})
    plan = Page(draw(gx, tmp_path, model, inputs, "-b", "cpu")[0]).plan
    assert "index 9" in plan["untimed"]
    assert len(plan["steps"]) == 1


@pytest.mark.parametrize("words", [["plan", "--html"], ["bench", "--runs", 1, "--trace"]])
def test_a_page_or_trace_goes_through_a_link_and_leaves_it(gx, rng, tmp_path, words):
    staged = [*gx.stage(*sandwich(rng)), "-b", "cpu_ref"]
    link = tmp_path / "stdout"
    link.symlink_to("/proc/self/fd/1")
    assert '"nodes": [' in gx.run(*words, link, *staged).stdout
    assert link.is_symlink()
    assert "absent" in gx.run(*words, tmp_path / "absent" / "file", *staged, status=1).stderr


def test_a_target_gets_a_page_without_times(gx, nvrtc, rng, tmp_path):
    plan = Page(draw(gx, tmp_path, *sandwich(rng), "--target", "sm_90")[0]).plan
    assert "target" in plan["untimed"]
    assert [step["backend"] for step in plan["steps"]] == ["cuda", "cpu_ref", "cuda"]


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_the_profile_counts_work_and_the_trace_has_each_launch(gx, require, name, rng, tmp_path):
    path = tmp_path / "trace.json"
    options = ["-b", require(name), "--runs", 3, "--profile", "--trace", path]
    report = gx.json("bench", *gx.stage(*sandwich(rng)), *options)
    product = report["steps"][0]
    (peaks,) = report["peaks"]
    assert product["operations"] == 2 * 32 * 64 * 32
    assert product["bytes"] >= 4 * (32 * 64 + 64 * 32 + 32 * 32)
    seconds = product["microseconds"] / 1e6
    assert product["memory_share"] == pytest.approx(
        product["bytes"] / seconds / peaks["bytes_per_s"]
    )
    if peaks["float32_per_s"] is not None:
        share = product["operations"] / seconds / peaks["float32_per_s"]
        assert product["arithmetic_share"] == pytest.approx(share)

    slices = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    assert [event["name"] for event in slices] == [
        *["load", "first run", "warming up", "run", "run", "run"],
        *["MatMul + Relu -> activation", f"Det -> {HOSTILE}", "Mul -> scaling"],
    ]
    assert all(one["ts"] + one["dur"] <= then["ts"] for one, then in itertools.pairwise(slices))
    assert slices[6]["args"] == product
    assert slices[6]["dur"] == pytest.approx(product["microseconds"], abs=0.13)


def test_the_profile_counts_only_the_rows_that_a_lookup_reads(gx):
    inputs = {"index": np.array([5, 7])}
    nodes = [helper.make_node("Gather", ["table", "index"], ["y"])]
    model = make_model(nodes, inputs, initializers={"table": np.ones((1000, 16), np.float32)})
    text = gx.run("bench", *gx.stage(model, inputs), "-b", "cpu", "--runs", 1, "--profile").stdout
    assert "slowest launches" in text and "peak of cpu" in text
    report = gx.json("bench", *gx.stage(model, inputs), "-b", "cpu", "--runs", 1, "--profile")
    assert report["steps"][0]["bytes"] == 2 * 8 + 2 * (2 * 16 * 4)


def endless_loop():
    def scalar(name, kind):
        return helper.make_tensor_value_info(name, kind, [])

    turn, go = scalar("turn", onnx.TensorProto.INT64), scalar("go", onnx.TensorProto.BOOL)
    value = scalar("value", onnx.TensorProto.FLOAT)
    body = helper.make_graph([], "body", [turn, go, value], [go, value])
    inputs = {"x": np.array(1, np.float32), "always": np.array(True)}
    loop = helper.make_node("Loop", ["", "always", "x"], ["y"], body=body)
    return make_model([loop], inputs), inputs


def test_progress_shows_on_a_terminal_alone_until_the_time_limit(gx):
    arguments = [*gx.stage(*endless_loop()), "-b", "cpu_ref", "--time-limit"]
    piped = gx.run(*arguments, 0.7, status=1).stderr
    assert "time limit of 700 ms" in piped and "\r" not in piped and "running" not in piped

    ours, theirs = pty.openpty()
    with subprocess.Popen([gx, *arguments, "1.5"], stderr=theirs):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal ends
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert b"\rcompiling and running: " in shown
    assert shown.rsplit(b"\r\033[K", 1)[1].startswith(b"gx: ")


# ---- In a browser ----


@pytest.fixture(scope="module")
def browser(chromium, tmp_path_factory):
    with contextlib.closing(Browser(chromium, tmp_path_factory.mktemp("profile"))) as opened:
        yield opened


def check_drawing(browser, path, launches):
    boxes = browser.evaluate(
        """[...document.querySelectorAll(".box")]
           .map(it => [it.offsetLeft, it.offsetTop, it.offsetWidth, it.offsetHeight])"""
    )
    assert len(browser.texts(".box:not(.port)")) == launches
    left, top, width, height = np.array(boxes).T
    across = (left[:, None] < left + width) & (left < (left + width)[:, None])
    down = (top[:, None] < top + height) & (top < (top + height)[:, None])
    assert (across & down).sum() == len(boxes), "boxes overlap"
    lengths = '[...document.querySelectorAll("path")].map(it => it.getTotalLength())'
    assert min(browser.evaluate(lengths)) > 0
    assert browser.happened("Runtime.exceptionThrown", "Log.entryAdded") == []
    asked = {event["request"]["url"] for event in browser.happened("Network.requestWillBeSent")}
    assert asked == {path.as_uri()}


@pytest.mark.long
def test_a_browser_shows_hostile_names_as_text(gx, browser, rng, tmp_path):
    path, report = draw(gx, tmp_path, *sandwich(rng), "-b", "cpu")
    browser.open(path)
    assert browser.texts(".box.fallback .name") == [HOSTILE]
    assert browser.texts(".box.fallback .reason") == [
        report["fallbacks"][0]["declined"][0]["reason"]
    ]
    colours = """[...document.querySelectorAll(".box:not(.port)")]
        .map(it => getComputedStyle(it).borderColor)"""
    first, fallen, last = browser.evaluate(colours)
    assert first == last != fallen
    assert len(browser.texts("path.copy")) == 4

    browser.click("#fallbacks button")
    assert browser.texts("#details b") == [HOSTILE]
    browser.enter("#search", "</script>")
    assert browser.texts("#details .name")[-2:] == [ESCAPING, "activation"]
    browser.click(".box.fallback")
    assert browser.texts(".box.chosen .name") == [HOSTILE]
    assert len(browser.texts("script, img")) == 2
    assert browser.evaluate("document.title").endswith("gx plan")
    check_drawing(browser, path, 3)


@pytest.mark.long
def test_a_browser_shows_a_real_model(gx, browser, network, tmp_path):
    model = network("minilm") / "model.onnx"
    path, report = draw(gx, tmp_path, model, {}, "-b", "cpu", "--dim", "sequence_length=16")
    browser.open(path)
    totals = dict(zip(browser.texts("#totals dt"), browser.texts("#totals dd"), strict=True))
    assert int(totals["nodes"]) == len(onnx.load(model).graph.node)
    assert {"input_ids", "last_hidden_state"} <= set(browser.texts(".box.port b"))
    browser.click("#slowest button")
    assert any("of peak" in text for text in browser.texts("#details .amount"))
    browser.enter("#search", "softmax")
    assert browser.texts("#matches h2") == ["6 found"]
    check_drawing(browser, path, report["launches"])


@pytest.mark.long
@pytest.mark.parametrize("is_wide", [False, True])
def test_a_browser_finds_the_last_of_5000_nodes(gx, browser, is_wide, tmp_path):
    names = ["x", *(f"node{index}" for index in range(1, 5000))]
    nodes = [
        helper.make_node("Add", ["x" if is_wide else before, "x"], [name], name=name)
        for before, name in itertools.pairwise(names)
    ]
    nodes.append(helper.make_node("Sum", names if is_wide else names[-1:], ["y"], name="end"))
    inputs = {"x": np.ones(4, np.float32)}
    path, _ = draw(gx, tmp_path, make_model(nodes, inputs), inputs, "-b", "cpu_ref")
    browser.open(path)
    browser.enter("#search", "node4999")
    in_the_middle = """new Promise(requestAnimationFrame).then(() => {
        const box = document.querySelector(".box.chosen").getBoundingClientRect();
        const found = document.elementFromPoint(box.x + box.width / 2, box.y + 9);
        return found.closest(".box").title })"""
    assert browser.evaluate(in_the_middle) == "node4999"
    check_drawing(browser, path, 5000)
