"""The cpu backend on each instruction-set path, and its threads."""

import math
import os
import re
import time

import numpy as np
import onnx
import pytest
from cpu_paths import PATHS, THREADS, entry_of, sweep_with_threads
from harness import make_model
from layers import check, codes, filled, layer_model, normal
from onnx import TensorProto, helper
from random_graphs.__main__ import main as run_random_graphs
from sweep import text_model
from test_conformance import run_folders

from models import layout

INT4 = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)


def test_the_path_is_the_one_named(gx, path):
    assert entry_of(gx)["detail"].startswith(f"{path},")


def test_an_unknown_path_is_refused(gx):
    assert "GX_CPU_PATH is 'sse9'" in entry_of(gx, GX_CPU_PATH="sse9")["detail"]


def test_onnx_suites(gx, path, onnx_suites):
    run_folders(gx, layout.find_folders([onnx_suites]), "-b", "cpu")


@pytest.mark.parametrize("count", [25, pytest.param(500, marks=pytest.mark.long)])
def test_random_graphs(gx, path, count, tmp_path):
    words = ["--gx", gx, "-b", "cpu", "--seed", 1000 * PATHS.index(path), "--count", count]
    assert run_random_graphs(list(map(str, [*words, "-o", tmp_path, "-j", 1]))) == 0


@pytest.mark.parametrize("name", ["bert-tiny-random-torchscript", "resnet-tiny-random-torchscript"])
def test_tiny_networks(gx, path, network, name):
    gx.run("test", network(name), "-b", "cpu", "--no-fallback", "--atol", 1e-5, *THREADS)


FUNCTIONS = {
    "Exp": (np.exp, 3),
    "Log": (np.log, 3),
    "Tanh": (np.tanh, 4),
    "Erf": (np.vectorize(math.erf), 4),
    "Sin": (np.sin, 3),
    "Cos": (np.cos, 3),
    "Expm1": (np.expm1, 3),
    "Log1p": (np.log1p, 3),
    "Atan": (np.arctan, 3),
    "Asin": (np.arcsin, 4),
    "Acos": (np.arccos, 4),
    "Acosh": (np.arccosh, 4),
    "Round": (np.round, 0),
    "Ceil": (np.ceil, 0),
}


def test_functions_are_within_a_few_units_in_the_last_place(gx, path, rng):
    any_bits = rng.integers(0, 1 << 32, 4000, np.uint32).view(np.float32)
    special = [0, -0.0, np.inf, -np.inf, np.nan, 88.72, 88.73, -103.9, -104.1, 0.5, 1.5, 1e-45]
    spans = [rng.uniform(-end, end, 4000) for end in (1e-3, 1, 5, 110, 1e6)]
    x = np.concatenate([*spans, *map(np.abs, spans), any_bits, special], dtype=np.float32)
    text = " ".join(f"{name}_y = {name}(x)" for name in FUNCTIONS)
    results = gx.exec(text_model(text, {"x": x}, 29), {"x": x}, "-b", "cpu", "--no-fallback")
    for (name, (function, units)), actual in zip(FUNCTIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            exact = function(x.astype(np.float64)).astype(np.float32)
        finite = np.isfinite(exact)
        np.testing.assert_array_equal(actual[~finite], exact[~finite], name)
        errors = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(exact[finite]))
        assert errors.max() <= units, f"{name} of {x[finite][errors.argmax()]}"


CHAINS = {
    "silu": "s = Sigmoid(a) y = Mul(a, s)",
    "gelu": "d = Div(a, c) e = Erf(d) f = Add(e, c) g = Mul(a, f) y = Mul(g, c)",
    "hard_swish": "d = Add(a, c) e = Clip(d, z, c) f = Mul(a, e) g = Div(f, c) y = Add(g, a)",
    "other_gate": "d = HardSigmoid(a) e = Mul(d, b) f = Erf(a) g = Add(f, c) y = Mul(g, e)",
    "reversed": "d = Sub(c, a) e = Abs(d) f = Add(e, c) g = Div(b, f) h = Sqrt(f) y = Sub(h, g)",
    "shared": "d = Mul(a, a) e = Tanh(d) f = Neg(d) g = Exp(f) h = Max(e, g, r) y = Min(h, d)",
    "bounds": "d = HardSwish(a) e = PRelu(d, b) f = LeakyRelu(a) y = Add(e, f)",
    "long": " ".join(f"a{i + 1} = Sum(a{i}, b{i}, r)" for i in range(30)) + " y = Tanh(a30)",
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains_alone_and_after_a_matmul(gx, path, name):
    """With terms for each row and for each column, at every edge of a block."""
    chain = CHAINS[name].replace("(a0,", "(a,")
    for columns, start in [(5, "a = Add(x, r)"), (213, "a = Add(x, r)"), (72, "a = MatMul(x, w)")]:
        feeds = [{"x": (rows, columns), "r": (rows, 1)} for rows in (13, 1, 2, 4, 5, 40)]
        tables = {f"b{i}": normal(columns, seed=i, scale=0.1) for i in range(30)}
        tables |= {"b": (columns,), "c": np.float32(1.25), "w": normal(columns, 72, scale=0.1)}
        tables["z"] = np.float32(0)
        text = f"{start} {chain}"
        used = {key: value for key, value in tables.items() if re.search(rf"\b{key}\b", text)}
        sweep_with_threads(gx, layer_model(text, feeds[0], **used), feeds)


def test_bounds_in_a_chain_keep_nan(gx, path):
    x = np.resize(np.float32([np.nan, -np.inf, np.inf, -1, 2, 9]), (7, 50))
    model = text_model(
        "d = Neg(x) e = Clip(d, low, high) y = Max(e, x)",
        {"x": x},
        low=np.float32(0),
        high=np.float32(6),
    )
    gx.matches(model, {"x": x}, "cpu", expected=[np.maximum(np.clip(-x, 0, 6), x)], rtol=0, atol=0)


def test_gates_keep_what_is_not_finite(gx, path):
    x = np.resize(np.float32([np.nan, -np.inf, np.inf, -4, -1, 0, 2, 9, 3e38]), (7, 50))
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float64)
        hard = wide * np.clip(wide / 6 + 0.5, 0, 1)
        gelu = wide * (1 + np.vectorize(math.erf)(wide / math.sqrt(2))) / 2
    model = text_model("hard = HardSwish(x) gelu = Gelu(x)", {"x": x}, 20)
    expected = [hard.astype(np.float32), gelu.astype(np.float32)]
    gx.matches(model, {"x": x}, "cpu", expected=expected, rtol=1e-6, atol=1e-6)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_halves_convert_exactly(gx, path, rng):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        ties = (halves[:-1].astype(np.float32) + halves[1:]) / 2
        floats = np.concatenate([ties, ties * np.float32(1.0000002), np.float32([65520, 1e9])])
        expected = [halves.astype(np.float32), floats.astype(np.float16)]
    feed = {"h": halves, "f": floats}
    model = text_model("wide = Cast<to = 1>(h) narrow = Cast<to = 10>(f)", feed)
    gx.matches(model, feed, "cpu", expected=expected, rtol=0, atol=0)


ROWS = [1, 2, 3, 4, 5, 7, 13, 25, 250]


@pytest.mark.parametrize(("depth", "columns"), [(37, 5), (600, 113), (4200, 24), (16, 600)])
def test_matmuls_at_every_edge_of_a_tile(gx, path, depth, columns):
    """By packed weights, and by an input that lies either way."""
    text = (
        "p = MatMul(x, w) packed = Add(p, b) plain = MatMul(x, r) turned = Gemm<transB = 1>(x, t)"
    )
    weights = normal(depth, columns, scale=depth**-0.5)
    feeds = [{"x": (rows, depth), "r": weights, "t": weights.T.copy()} for rows in ROWS]
    sweep_with_threads(gx, layer_model(text, feeds[0], w=weights, b=(columns,)), feeds)


@pytest.mark.parametrize(("depth", "columns"), [(64, 64), (24, 100)])
def test_attention_over_several_blocks_of_keys(gx, path, depth, columns):
    """The mask hides the whole first block from some queries, and later scores are greater."""

    def feed(queries, keys):
        mask = np.linspace(0, 8, keys, dtype=np.float32) * np.ones((queries, 1), np.float32)
        mask[::2, : min(keys - 1, 600)] = -np.inf
        shapes = {"q": (1, 2, queries, depth), "k": (1, 2, keys, depth), "v": (1, 2, keys, columns)}
        return filled({**shapes, "mask": mask})

    def expected(q, k, v, mask):
        scores = q.astype(np.float64) @ k.swapaxes(2, 3) / math.sqrt(depth) + mask
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return [(weights / weights.sum(-1, keepdims=True) @ v).astype(np.float32)]

    feeds = [feed(*sizes) for sizes in [(3, 1100), (55, 1030), (1, 1), (100, 17)]]
    nodes = [helper.make_node("Attention", list(feeds[0]), ["y"])]
    shapes = {"q": [1, 2, "n", depth], "k": [1, 2, "m", depth], "v": [1, 2, "m", columns]}
    model = make_model(nodes, feeds[0], opset=23, shapes={**shapes, "mask": ["n", "m"]})
    kinds = [step["kind"] for step in gx.plan(model, feeds[0], "-b", "cpu")["steps"]]
    assert kinds == ["row", "attention"]  # the mask's summary comes first
    sweep_with_threads(gx, model, feeds, expected)


@pytest.mark.parametrize(
    ("bits", "block", "depth", "has_zeros"),
    [(4, 32, 576, False), (4, 128, 4296, True), (8, 16, 48, True), (8, 64, 640, False)],
)
def test_matmuls_by_codes(gx, path, bits, block, depth, has_zeros):
    columns, blocks = 70, -(-depth // block)
    tables = {
        "codes": codes(columns, blocks, block * bits // 8),
        "scales": normal(columns, blocks, scale=2.0**-bits * depth**-0.5),
    }
    if has_zeros:
        tables["zeros"] = codes(columns, -(-blocks * bits // 8))
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    node = helper.make_node("MatMulNBits", ["x", *tables], ["y"], domain="com.microsoft", **sizes)
    feeds = [filled({"x": (rows, depth)}) for rows in ROWS[:-1]]
    result = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    model = make_model([node], feeds[0], [result], tables, shapes={"x": ["rows", depth]})
    sweep_with_threads(gx, model, feeds)


@pytest.mark.parametrize("dtype", [np.int8, INT4], ids=["int8", "int4"])
def test_matmuls_by_dequantised_weights(gx, path, dtype):
    levels = codes(96, 70, dtype=np.int8) // (16 if dtype == INT4 else 1)
    zeros, scales = np.int8(np.arange(70) % 5 - 2), normal(70, scale=0.003)
    text = "w = DequantizeLinear<axis = 1>(levels, scales, zeros) y = MatMul(x, w)"
    weights = (levels.astype(np.float64) - zeros) * scales
    tables = {"levels": levels.astype(dtype), "scales": scales, "zeros": zeros.astype(dtype)}
    feeds = [{"x": (rows, 96)} for rows in (1, 9)]
    model = layer_model(text, feeds[0], **tables)
    sweep_with_threads(gx, model, feeds, lambda x: [np.float32(x @ weights)])


def test_integer_matmuls_do_not_saturate(gx, path):
    """Two products of 255 and -128 do not fit the 16 bits in which some instructions add them."""
    weights = np.concatenate([np.full((1031, 3), -128, np.int8), codes(1031, 70, dtype=np.int8)], 1)
    text = "packed = MatMulInteger(x, w, zero, w_zero) plain = MatMulInteger(x, r, zero, w_zero)"
    feeds = [
        {"x": np.full((7, 1031), 255, np.uint8)},
        {"x": codes(1, 1031)},
        {"x": codes(30, 1031)},
    ]
    feeds = [{**feed, "r": weights} for feed in feeds]
    model = text_model(text, feeds[0], w=weights, zero=np.uint8(0), w_zero=np.int8(127))
    sweep_with_threads(gx, model, feeds, lambda x, r: [np.int32(x) @ (np.int32(r) - 127)] * 2)


def test_integer_folds_of_odd_lengths(gx):
    text = """total = ReduceSum(x, last) most = ReduceMax(x, last) at = ArgMin<axis = 1>(x)"""
    feeds = [{"x": codes(3, length, dtype=np.int16).astype(np.int32)} for length in (17, 95, 4099)]
    check(gx, "cpu", text, feeds, last=np.array([1]))


def test_results_do_not_depend_on_the_threads(gx, network):
    data_set = network("bert-tiny-random-torchscript") / "test_data_set_1"
    feed = layout.read_feed(data_set)
    one, many = (
        gx.exec(data_set.parent / "model.onnx", feed, "-b", "cpu", "--threads", threads)
        for threads in (1, 7)
    )
    for first, second in zip(one, many, strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-5, atol=1e-6)


def test_the_first_bad_index_is_reported_whatever_the_threads(gx):
    ids = np.zeros(4000, np.int64)
    ids[[900, 1100, 2100, 3999]] = [70, 71, 72, 73]
    model = text_model("y = Gather(table, ids)", {"ids": ids}, table=normal(10, 64))
    staged = gx.stage(model, {"ids": ids})
    # The threads take the tasks in another order each time.
    for _ in range(10):
        assert "index 70 " in gx.run("exec", *staged, "-b", "cpu", *THREADS, status=1).stderr


@pytest.fixture
def busy_session(graphexec, tmp_path):
    """A session whose threads have all had work, and a function that checks one more run."""
    weights, x = normal(256, 512), normal(200, 256)
    onnx.save(text_model("y = MatMul(x, w)", {"x": x}, w=weights), tmp_path / "model.onnx")
    options = graphexec.SessionOptions()
    options.intra_op_num_threads = 3
    before = set(os.listdir("/proc/self/task"))
    session = graphexec.InferenceSession(tmp_path / "model.onnx", options, providers=["cpu"])

    def runs_right():
        return np.allclose(session.run(None, {"x": x})[0], x.astype(float) @ weights, atol=1e-3)

    assert runs_right()
    return set(os.listdir("/proc/self/task")) - before, runs_right


def state_of(thread):
    with open(f"/proc/self/task/{thread}/stat") as file:
        return file.read().rpartition(")")[2].split()[0]


def test_threads_sleep_when_idle_and_wake_for_work(busy_session):
    threads, runs_right = busy_session
    assert len(threads) == 2
    for _ in range(2):
        deadline = time.monotonic() + 10
        while {state_of(thread) for thread in threads} != {"S"}:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert runs_right()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_runs_without_the_threads(busy_session):
    _, runs_right = busy_session
    child = os.fork()
    if child == 0:
        os._exit(0 if runs_right() else 1)
    assert os.waitpid(child, 0)[1] == 0
