"""General plans, which serve any size while the specialised ones compile."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest
from harness import ROOT, assert_close, ort_outputs, parse_model
from recording_driver import Card

QWEN = ROOT / "tests" / "decoders" / "qwen3-int4-cpu"

ENCODER = """g (float[b, n, 32] x, float[b, 1, n] mask) => (float[b, n, 32] y) {
    q = MatMul(x, w0)  k = MatMul(x, w1)  turned = Transpose <perm = [0, 2, 1]> (k)
    scores = MatMul(q, turned)  masked = Add(scores, mask)  odds = Softmax(masked)
    mixed = MatMul(odds, x)  sum = Add(mixed, x)  y = LayerNormalization(sum, w2) }"""
RESIZE = """g (float[1, 2, h, w] x) => (float[1, 2, 6, 5] y) <int64[4] sizes = {1, 2, 6, 5}> {
    y = Resize <mode = "cubic", antialias = 1> (x, , , sizes) }"""


def with_weights(graph, rng, shapes):
    model = onnx.load_from_string(parse_model(graph, opset=21))
    for index, shape in enumerate(shapes):
        weight = rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape) ** 0.25)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{index}"))
    return model


def encoder(rng):
    feeds = [
        {"x": rng.random((b, n, 32), np.float32), "mask": rng.random((b, 1, n), np.float32)}
        for b, n in ((1, 1), (3, 150), (1, 9), (70, 2))
    ]
    return with_weights(ENCODER, rng, [(32, 32), (32, 32), (32,)]), feeds


def convolutions(rng):
    """So many shapes that their kernels take their sizes at launch."""
    widths = [8 + 4 * index for index in range(15)]
    nodes = " ".join(
        f"c{i} = Conv <pads = [1, 1, 1, 1]> (v{i}, w{i})  v{i + 1} = Tanh(c{i})" for i in range(14)
    )
    pool = "y = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (v14)"
    graph = f"g (float[b, 8, h, w] v0) => (float[b, 64, h, w] y) {{ {nodes} {pool} }}"
    shapes = [(widths[index + 1], widths[index], 3, 3) for index in range(14)]
    sizes = (1, 1, 1), (2, 17, 9), (1, 40, 33)
    feeds = [{"v0": rng.random((b, 8, h, w), np.float32)} for b, h, w in sizes]
    return with_weights(graph, rng, shapes), feeds


def resize(rng):
    feeds = [{"x": rng.random((1, 2, *size), np.float32)} for size in ((23, 9), (7, 40), (4, 3))]
    return with_weights(RESIZE, rng, []), feeds


@pytest.mark.parametrize("make", [encoder, resize, convolutions])
def test_one_general_plan_is_right_for_every_size(graphexec, gpu, rng, monkeypatch, tmp_path, make):
    monkeypatch.setenv("GX_PLANS", "general")
    monkeypatch.setenv("GX_DUMP_KERNELS", str(tmp_path / "first"))
    model, feeds = make(rng)
    options = graphexec.SessionOptions(no_fallback=True)
    session = graphexec.InferenceSession(model.SerializeToString(), options, providers=[gpu])
    for feed in feeds:
        assert_close(session.run(None, feed)[0], ort_outputs(model, feed)[0], atol=2e-4)
        monkeypatch.setenv("GX_DUMP_KERNELS", str(tmp_path / "later"))
    assert not (tmp_path / "later").exists()


def test_antialiasing_is_right_for_open_sizes(graphexec, rng):
    model, feeds = resize(rng)
    session = graphexec.InferenceSession(model.SerializeToString(), providers=["cpu"])
    for feed in feeds:
        assert_close(session.run(None, feed)[0], ort_outputs(model, feed)[0])


@pytest.mark.parametrize("plans", ["general", ""])
def test_a_decoder_gives_the_same_tokens(graphexec, gpu, monkeypatch, plans):
    monkeypatch.setenv("GX_PLANS", plans)
    decoder = graphexec.Decoder(QWEN, providers=[gpu], context=24, chunk=3)
    for prompt in ([1, 5], [1, 5, 77, 300, 9]):
        decoder.rewind(0)
        decoder.append(prompt)
        tokens = decoder.generate(6, temperature=0)
    assert tokens == [[114, 74, 32, 341, 59, 324]]  # ONNX Runtime's


def test_a_bad_kind_of_plan_is_refused(gx):
    process = gx.run("exec", ROOT / "models/digits/digits.onnx", env={"GX_PLANS": "x"}, status=2)
    assert "GX_PLANS" in process.stderr


# ---- On the stand-in for a card ----


@pytest.fixture
def on_a_card(gx, graphexec):
    def run(code, *arguments, **variables):
        start = "import os, sys, threading, numpy as np, graphexec\n"
        command = [sys.executable, "-c", start + textwrap.dedent(code), *map(str, arguments)]
        variables |= {"GX_PLANS": "", "GX_CACHE_DIR": ""}
        environment = os.environ | Card(gx, 90, 132).environment | variables
        process = subprocess.run(command, env=environment, capture_output=True, timeout=120)
        assert process.returncode == 0, process.stderr

    return run


def test_no_later_prompt_waits_for_the_compiler(gx, on_a_card):
    code = """
        options = graphexec.SessionOptions(intra_op_num_threads=1)  # so a caller compiles alone
        decoder = graphexec.Decoder(sys.argv[1], options, ["cuda"], context=128, chunk=16)
        for length in (7, 100, 17, 33, 2):
            decoder.rewind(0)
            decoder.append([1] * length)
            decoder.generate(4, temperature=0, ignore_end=True)
            os.environ["GX_TEST_BARRED_THREAD"] = str(threading.get_native_id())
    """
    instant = str(gx.path.with_name("instant_nvrtc.so"))
    on_a_card(code, QWEN, GX_NVRTC=instant)


def test_a_process_may_exit_while_kernels_compile(on_a_card, nvrtc, tmp_path):
    graph = "g (float[n, 64] x, float[64, 64] w) => (float[n, 64] y) { y = MatMul(x, w) }"
    (tmp_path / "model.onnx").write_bytes(parse_model(graph, opset=21))
    code = """
        import ctypes
        session = graphexec.InferenceSession(sys.argv[1], providers=["cuda"])
        for rows in (1, 100, 5000, 50000):
            session.run(None, {"x": np.ones((rows, 64), "f"), "w": np.ones((64, 64), "f")})
        ctypes.CDLL(None).exit(0)  # with the session open
    """
    on_a_card(code, tmp_path / "model.onnx")
