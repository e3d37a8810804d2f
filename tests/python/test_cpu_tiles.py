"""The cpu backend's tiles: every operator in awkward shapes, and loops on wide lanes."""

import ctypes
import itertools
import mmap

import numpy as np
import pytest
from onnx import TensorProto, helper
from sweep import assert_sweep, text_model

from bench.sweep import classical, elementwise, layers, movement, quantized
from models import compare

EXACT = ("--rtol", "0", "--atol", "0")


def fenced(array, is_at_end):
    """A copy that touches a page which cannot be read, so that a read past it is a crash."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for page in (0, pages + 1):
        address = ctypes.c_void_p(start + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    offset = (pages + 1) * mmap.PAGESIZE - array.nbytes if is_at_end else mmap.PAGESIZE
    copy = np.frombuffer(memory, array.dtype, array.size, offset).reshape(array.shape)
    copy[...] = array
    return copy


def on_threads(graphexec, model, backend, threads=1):
    options = graphexec.SessionOptions()
    options.intra_op_num_threads = threads
    return graphexec.InferenceSession(model.SerializeToString(), options, [backend])


def assert_like_oracle(graphexec, model, feed, limit=1e-4, is_rounded=False, name=""):
    """The second run computes its outputs in the arrays that it returns."""

    def comparable(outputs):
        return [x.astype(np.float32) if is_rounded else x for x in outputs]

    expected = comparable(on_threads(graphexec, model, "cpu_ref").run(None, feed))
    session = on_threads(graphexec, model, "cpu", threads=3)
    for is_at_end in (True, False):
        actual = session.run(None, {key: fenced(x, is_at_end) for key, x in feed.items()})
        assert compare.judge(comparable(actual), expected, limit).complaint == "", name


def check_probes(graphexec, probes):
    for probe in probes:
        name = f"{probe.operator}/{probe.variant}"
        assert_like_oracle(graphexec, *probe.build(), probe.limit, probe.is_rounded, name)


def test_probes_of_movement_stay_within_their_inputs(graphexec, path):
    slow = ("RoiAlign", "MaxRoiPool", "DeformConv", "GridSample", "Pack", "Unpack")
    check_probes(graphexec, (x for x in movement.probes(1) if x.operator not in slow))


def test_probes_with_pairs_of_stores_or_turned_codes(graphexec, path):
    kinds = ("RotaryEmbedding", "QLinearConv", "ConvInteger", "QuantizeLinear", "LogSoftmax")
    probes = [x for family in (elementwise, layers, quantized) for x in family.probes(1)]
    chosen = [x for x in probes if x.operator in kinds]
    assert {x.operator for x in chosen} == set(kinds)
    check_probes(graphexec, chosen)


@pytest.mark.long
@pytest.mark.parametrize("family", [elementwise, movement, layers, quantized, classical])
def test_all_probes_stay_within_their_inputs(graphexec, path, family):
    check_probes(graphexec, family.probes(1))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
def test_transposes_at_every_edge_of_a_block(graphexec, path, dtype, rng):
    sides = (2, 3, 4, 5, 8, 17, 67)
    session = None
    for shape in itertools.product(sides, sides):
        x = rng.integers(0, 250, (3, *shape)).astype(dtype)
        session = session or on_threads(
            graphexec, text_model("y = Transpose<perm = [0, 2, 1]>(x)", {"x": x}), "cpu"
        )
        np.testing.assert_array_equal(session.run(None, {"x": fenced(x, True)})[0], x.mT)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
def test_integers_at_their_limits(graphexec, path, dtype, rng):
    limits = np.iinfo(dtype)
    edges = [limits.min, limits.min + 1, limits.max - 1, limits.max, 0, 1, 2, 7]
    edges += [-1, -2, -7] * (limits.min < 0) + [2**52 - 1, 2**52, 2**53 + 1] * (limits.bits == 64)
    values = np.concatenate([np.array(edges, dtype), rng.integers(1, 100, 40, dtype)])
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    feed = {"x": x, "y": y, "d": np.where(y == 0, dtype(3), y)}
    text = """a = Add(x, y) b = Mul(x, y) c = Div(x, d) e = Mod(x, d) f = Mod<fmod = 1>(x, d)
        g = Less(x, y) h = Max(x, y) i = BitwiseNot(x) j = Abs(x) k = Cast<to = 11>(x)
        l = Cast<to = 12>(x) m = Cast<to = 5>(x) n = ReduceMax(x) o = ReduceSum(y)"""
    assert_like_oracle(graphexec, text_model(text, feed), feed, limit=0)


def test_functions_of_doubles_are_within_a_few_units_in_the_last_place(graphexec, path, rng):
    special = [0, -0.0, np.inf, -np.inf, np.nan, 709.7, 709.8, -745, -746, 5e-324, 1, 1e308]
    x = np.concatenate([*(rng.uniform(-end, end, 2000) for end in (1e-5, 1, 30, 750)), special])
    x = np.concatenate([x, np.abs(x)])
    functions = {"Exp": np.exp, "Log": np.log, "Tanh": np.tanh, "Sqrt": np.sqrt, "Ceil": np.ceil}
    model = text_model(" ".join(f"{name}_y = {name}(x)" for name in functions), {"x": x})
    results = on_threads(graphexec, model, "cpu").run(None, {"x": x})
    for (name, function), actual in zip(functions.items(), results, strict=True):
        with np.errstate(all="ignore"):
            exact = function(x)
        finite = np.isfinite(exact)
        np.testing.assert_array_equal(actual[~finite], exact[~finite], name)
        errors = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(exact[finite]))
        assert errors.max() <= 4, f"{name} of {x[finite][errors.argmax()]}"


def test_powers_and_remainders_of_floats_are_rounded_once(graphexec, path, rng):
    special = np.float32([0, -0.0, 1, -1, -2, 3, 0.5, np.inf, -np.inf, np.nan, 1e-40, 3e38])
    x, y = (
        np.concatenate([rng.uniform(0, 50, 3000), grid.ravel()], dtype=np.float32)
        for grid in np.meshgrid(special, special)
    )
    model = text_model("p = Pow(x, y) r = Mod<fmod = 1>(x, y)", {"x": x, "y": y})
    power, rest = on_threads(graphexec, model, "cpu").run(None, {"x": x, "y": y})
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(power, np.float32(np.float64(x) ** np.float64(y)), rtol=2e-7)
        np.testing.assert_array_equal(rest, np.fmod(x, y))


@pytest.mark.parametrize("width", [1, 3, 16, 40, 2100])
def test_repeated_rows_of_a_scatter_are_each_added_once(graphexec, width, rng):
    feed = {
        "x": rng.integers(0, 9, (5, width)).astype(np.float32),
        "rows": rng.integers(-5, 5, (300, 1)),
        "updates": rng.integers(0, 9, (300, width)).astype(np.float32),
    }
    text = 'y = ScatterND<reduction = "add">(x, rows, updates) z = ScatterND(x, rows, updates)'
    assert_like_oracle(graphexec, text_model(text, feed), feed, limit=0)


def test_an_output_that_was_returned_is_never_written_again(graphexec):
    x = np.ones((100, 100), np.float32)
    session = on_threads(graphexec, text_model("y = Add(x, x)", {"x": x}), "cpu")
    seen = [x]
    for _ in range(4):
        seen += session.run(None, {"x": seen[-1]})
    first, second = session.run(["y", "y"], {"x": x})
    assert [array.max() for array in seen] == [1, 2, 4, 8, 16]
    assert not np.shares_memory(first, second)
    assert session.run(None, {"x": x[:70]})[0].shape == (70, 100)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.int64])
@pytest.mark.parametrize("count", [1, 7, 30, 100])
def test_top_k_keeps_the_first_of_equals_and_ranks_nan_highest(graphexec, dtype, count, rng):
    x = rng.integers(-20, 20, (100, 100)).astype(dtype)
    if x.dtype.kind == "f":
        x[rng.random(x.shape) < 0.02], x[3], x[5, ::2] = np.nan, np.nan, -0.0
    text = "a, b = TopK(x, k) c, d = TopK<axis = 0, largest = 0>(x, k)"
    assert_like_oracle(graphexec, text_model(text, {"x": x}, k=[count]), {"x": x}, limit=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_running_folds_along_each_axis(graphexec, path, dtype, rng):
    x = rng.choice([-1, 1], (3, 5, 1030)).astype(dtype)
    forms = itertools.product(("CumSum", "CumProd"), range(3), (0, 1), (0, 1))
    text = " ".join(
        f"y{index} = {name}<reverse = {reverse}, exclusive = {exclusive}>(x, axis{axis})"
        for index, (name, axis, reverse, exclusive) in enumerate(forms)
    )
    model = text_model(text, {"x": x}, 26, axis0=0, axis1=-2, axis2=2)
    assert_like_oracle(graphexec, model, {"x": x}, limit=0)


@pytest.mark.parametrize(
    "shape", [(70001, 2), (70001, 3), (3, 66000, 4), (66001, 2, 2), (65537, 7)]
)
def test_long_folds_down_a_few_columns(graphexec, shape, rng):
    x, axis = rng.standard_normal(shape).astype(np.float32), int(np.argmax(shape))
    text = f"y0 = ArgMax<axis = {axis}>(x) y1 = Softmax<axis = {axis}>(x) y2 = ReduceL1(x, axes)"
    assert_like_oracle(graphexec, text_model(text, {"x": x}, 26, axes=[axis]), {"x": x})


@pytest.mark.parametrize("samples", [0, 1, 3])
@pytest.mark.parametrize("mode", ["half_pixel", "output_half_pixel"])
def test_boxes_that_are_empty_reversed_or_off_the_image(graphexec, samples, mode, rng):
    boxes = rng.uniform(-30, 60, (200, 4)).astype(np.float32)
    boxes[:3] = [[4, 4, 4, 4], [-1e9, -1e9, 1e9, 1e9], [0, 0, 26, 18]]
    which = rng.integers(0, 2, 200)
    feed = {"x": rng.standard_normal((2, 5, 9, 13), np.float32), "boxes": boxes, "which": which}
    feed["both"] = np.column_stack([which, boxes]).astype(np.float32)
    text = f"""
        y = RoiAlign<output_height = 2, output_width = 3, sampling_ratio = {samples},
            spatial_scale = 0.5, coordinate_transformation_mode = "{mode}">(x, boxes, which)
        z = MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, both)"""
    assert_like_oracle(graphexec, text_model(text, feed), feed, limit=1e-6)


@pytest.mark.parametrize(("batch", "hidden"), [(1, 20), (5, 70), (130, 16)])
def test_recurrent_layers_across_panels(graphexec, path, batch, hidden, rng):
    feed = {"x": rng.standard_normal((3, batch, 4), np.float32)}
    feed["n"] = rng.integers(0, 4, batch, np.int32)
    weights = {
        f"{name}{gates}": rng.uniform(-0.3, 0.3, (2, gates * hidden, depth)).astype(np.float32)
        for gates in (3, 4)
        for name, depth in (("w", 4), ("r", hidden))
    }
    both = f'hidden_size = {hidden}, direction = "bidirectional"'
    text = f'a = GRU<{both}>(x, w3, r3) b, c, d = LSTM<{both}>(x, w4, r4, "", n)'
    assert_like_oracle(graphexec, text_model(text, feed, **weights), feed, limit=1e-5)


PUT = "shape = Constant<value_ints = [1, 1]>() place = Reshape(turn, shape)"


@pytest.mark.parametrize(
    "body",
    [
        "next = Concat<axis = 0>(state, row) seen = ReduceSum(next)",
        "next = Concat<axis = 0>(row, state) seen = ReduceSum(row)",
        "last = ReduceMax<axes = [0]>(state) next = Concat<axis = 0>(state, last) seen = Neg(row)",
        f"{PUT} next = ScatterND(state, place, row) seen = ReduceSum(row)",
        f"{PUT} next = ScatterND(state, place, row) seen = Sub(next, state)",
        f"{PUT} next = ScatterND(state, place, row) seen = Identity(state)",
    ],
)
def test_a_state_that_a_loop_changes_in_place_is_not_seen_to_be(graphexec, body, rng):
    """The loop's start is an output too, so it must come through unchanged."""
    text = f"""start = Neg(x) kept = Identity(start)
        r, y, all = Loop<body = body (int64 turn, bool going, float[1, 8] old, float[n, 8] state)
            => (bool still, float[1, 8] row, float[m, 8] next, float[a, b] seen) {{
            still = Identity(going) row = Cos(old) {body} }}>(turns, "", first, start)"""
    feed = {"x": rng.standard_normal((40, 8), np.float32), "first": np.zeros((1, 8), np.float32)}
    assert_like_oracle(graphexec, text_model(text, feed, 17, turns=40), feed, limit=1e-5)


@pytest.mark.parametrize("kind", [TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2])
def test_every_8_bit_float_is_read_exactly(gx, path, kind):
    x = np.arange(256, dtype=np.uint8).view(helper.tensor_dtype_to_np_dtype(kind))
    model = text_model("y = Cast<to = 1>(x)", {"x": x})
    assert_sweep(gx, "cpu", model, [{"x": x}], lambda x: [x.astype(np.float32)], options=EXACT)


@pytest.mark.parametrize("axes", [(1, 2), (2, 3)])
def test_a_tap_of_no_weight_ignores_an_infinity(graphexec, path, axes, rng):
    x = expected = rng.standard_normal((2, 19, 37, 21), np.float32)
    x[rng.random(x.shape) < 0.02] = np.inf
    for axis in axes:
        lines = np.repeat(np.moveaxis(expected, axis, 0), 2, 0)
        expected = np.moveaxis((lines[:-1] + lines[1:]) / 2, 0, axis)
    text = """y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(
        x, "", "", sizes)"""
    model = text_model(text, {"x": x}, sizes=list(expected.shape))
    (y,) = on_threads(graphexec, model, "cpu").run(None, {"x": fenced(x, True)})
    np.testing.assert_allclose(y, expected, atol=1e-6)


@pytest.mark.parametrize("pairs", [12, 16, 31])
def test_halves_of_pairs_are_stored_between_each_other(graphexec, path, pairs, rng):
    x = rng.standard_normal((2, 3, 5, 2 * pairs), np.float32)
    turns = np.exp(1j * rng.standard_normal((2, 5, pairs))).astype(np.complex64)
    feed = {"x": x, "cos": turns.real.copy(), "sin": turns.imag.copy()}
    model = text_model("y = RotaryEmbedding<interleaved = 1>(x, cos, sin)", feed, 23)
    (y,) = on_threads(graphexec, model, "cpu").run(None, feed)
    expected = x.view(np.complex64) * turns[:, None]
    np.testing.assert_allclose(y, expected.view(np.float32), atol=1e-6)
