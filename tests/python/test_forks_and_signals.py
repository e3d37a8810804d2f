"""What a fork or a signal does to calls of the Python package."""

import contextlib
import os
import signal
import threading
import time

import numpy as np
import pytest
from harness import ROOT, make_model, parse_model
from onnx.helper import make_node

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

QWEN = ROOT / "tests" / "decoders" / "qwen3-int4-cpu"
NEGATE = "g (float[2] x) => (float[2] y) { y = Neg(x) }"
PAIR = {"x": np.float32([1, 2])}
ENDLESS = """endless (int64 turns, float[1] x) => (float[1] y) {
    y = Loop(turns, , x) <body = turn (int64 i, bool go, float[1] a) => (bool on, float[1] b)
        { on = Identity(go)  b = Neg(a) }> }"""
FOR_EVER = {"turns": np.array(2**62), "x": np.float32([1])}


def in_a_child(work):
    """The name of the exception that `work` raises in a forked child, or what it returns."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            try:
                answer = str(work())
            except BaseException as error:
                answer = f"{type(error).__name__}: {error}"
            os.write(writing, answer.encode())
        finally:
            os._exit(0)
    os.close(writing)
    assert os.waitpid(child, 0)[1] == 0, "the child hung or crashed"
    with os.fdopen(reading) as pipe:
        return pipe.read()


@contextlib.contextmanager
def on_another_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield thread
    finally:
        thread.join()


def test_a_child_forked_during_a_first_run_runs(graphexec):
    size, depth = 512, 12
    feed = {"h0": np.arange(size, dtype=np.float32)[None]}
    weights = {f"w{index}": np.eye(size, dtype=np.float32) for index in range(depth)}
    nodes = [make_node("MatMul", [f"h{i}", f"w{i}"], [f"h{i + 1}"]) for i in range(depth)]
    model = make_model(nodes, feed, [f"h{depth}"], weights).SerializeToString()
    for delay in (0, 0.001, 0.002, 0.004, 0.008):
        session = graphexec.InferenceSession(model, providers=["cpu"])

        def runs_right(session=session):
            return (session.run(None, feed)[0] == feed["h0"]).all()

        with on_another_thread(runs_right):
            time.sleep(delay)
            assert in_a_child(runs_right) == "True"


def test_a_child_is_refused_its_parents_device(graphexec, device):
    session = graphexec.InferenceSession(parse_model(NEGATE), providers=[device])
    session.run(None, PAIR)
    decoder = graphexec.Decoder(QWEN, providers=[device])
    decoder.append([1, 5])

    def run_anew(*providers):
        return graphexec.InferenceSession(parse_model(NEGATE), None, providers).run(None, PAIR)[0]

    for work in (
        lambda: session.run(None, PAIR),
        lambda: decoder.generate(1),
        lambda: run_anew(device),
    ):
        answer = in_a_child(work)
        assert answer.startswith("Unavailable") and "does not survive a fork" in answer
    assert in_a_child(lambda: run_anew("cpu")) == "[-1. -2.]"
    assert session.run(None, PAIR)[0].tolist() == [-1, -2]


def test_a_child_is_refused_a_decoder_that_was_busy(graphexec):
    decoder = graphexec.Decoder(QWEN, providers=["cpu"])
    decoder.append([1, 5])
    has_begun, may_end = threading.Event(), threading.Event()

    def wait(token):
        has_begun.set()
        may_end.wait()

    with on_another_thread(lambda: decoder.generate(1, on_token=wait)):
        has_begun.wait()
        try:
            assert "forked while it was busy" in in_a_child(lambda: decoder.generate(1))
        finally:
            may_end.set()


@contextlib.contextmanager
def signal_soon(number, handler):
    before = signal.signal(number, handler)
    timer = threading.Timer(0.1, os.kill, (os.getpid(), number))
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(number, before)


def endless_session(graphexec, backend, time_limit_ms=60_000):
    options = graphexec.SessionOptions(time_limit_ms=time_limit_ms)
    return graphexec.InferenceSession(parse_model(ENDLESS), options, [backend])


@pytest.mark.parametrize("call", ["run", "check"])
def test_ctrl_c_stops_a_call(graphexec, backend, call):
    session = endless_session(graphexec, backend)
    arguments = (None, FOR_EVER) if call == "run" else (FOR_EVER,)
    with (
        signal_soon(signal.SIGINT, signal.default_int_handler),
        pytest.raises(KeyboardInterrupt) as caught,
    ):
        getattr(session, call)(*arguments)
    assert caught.value.__context__ is None, "it went on until its time limit"
    assert session.run(None, FOR_EVER | {"turns": np.array(3)})[0] == -1


def test_ctrl_c_stops_one_long_node(graphexec):
    model = parse_model("""g (float[n, 1] x, float[1, n] t) => (float y)
        { s = Mul(x, t)  w = Sin(s)  y = ReduceMax <keepdims = 0> (w) }""")
    options = graphexec.SessionOptions(time_limit_ms=60_000, intra_op_num_threads=2)
    session = graphexec.InferenceSession(model, options, ["cpu"])
    x = np.ones((2**20, 1), np.float32)
    with (
        signal_soon(signal.SIGINT, signal.default_int_handler),
        pytest.raises(KeyboardInterrupt) as caught,
    ):
        session.run(None, {"x": x, "t": x.T})
    assert caught.value.__context__ is None, "it went on until its time limit"


def test_a_handler_that_raises_nothing_leaves_the_run_alone(graphexec):
    seen = []
    session = endless_session(graphexec, "cpu", time_limit_ms=500)
    with (
        signal_soon(signal.SIGINT, lambda *_: seen.append(True)),
        pytest.raises(graphexec.Cancelled, match="time limit"),
    ):
        session.run(None, FOR_EVER)
    assert seen
