"""Work that CUDA shares among blocks whatever its shape: scans, sorts, folds and deep products.
Also the forms that only large maps take."""

import numpy as np
import pytest
from harness import assert_close, make_model, ort_outputs, parse_model
from onnx import helper


@pytest.fixture
def run(graphexec, require):
    """Runs one node on CUDA, with its sizes fixed or all open."""
    require("cuda")

    def run_node(op, inputs, constants=None, outputs=("y",), is_open=False, **attributes):
        node = helper.make_node(op, [*inputs, *(constants or {})], outputs, **attributes)
        shapes = {name: [f"{name}{i}" for i in range(x.ndim)] for name, x in inputs.items()}
        constants = {name: x for name, x in (constants or {}).items() if name}
        model = make_model([node], inputs, outputs, constants, shapes=shapes if is_open else None)
        session = graphexec.InferenceSession(model.SerializeToString(), providers=["cuda"])
        assert session.plan(inputs).fallback_count == 0
        run_node.model = model
        return session.run(None, inputs)

    return run_node


@pytest.fixture
def matches(run):
    """The same, held to ONNX Runtime's output."""

    def check(op, inputs, *rest, **attributes):
        (y,) = run(op, inputs, *rest, **attributes)
        assert_close(y, ort_outputs(run.model, inputs)[0], atol=1e-4)

    return check


@pytest.mark.parametrize(
    ("shape", "axis", "kind", "is_backward", "is_open"),
    [
        ((70, 12), 1, np.int32, False, False),
        ((5, 770), 1, np.float32, True, False),
        ((3, 5000), 1, np.int64, False, True),
        ((2, 20480), 1, np.float32, False, False),
        ((2, 20001), 1, np.int64, True, True),
        ((3, 21, 4200), 1, np.int32, True, False),
        ((1001, 268), 0, np.float32, False, True),
        ((70000, 4), 0, np.int32, True, False),
    ],
)
def test_scans_along_any_axis(run, rng, shape, axis, kind, is_backward, is_open):
    x = rng.integers(-9, 9, shape).astype(kind)
    settings = {"reverse": is_backward, "exclusive": is_backward, "is_open": is_open}
    (y,) = run("CumSum", {"x": x}, {"axis": np.int64(axis)}, **settings)
    backward = np.flip(np.flip(x, axis).cumsum(axis, kind), axis) - x
    np.testing.assert_array_equal(y, backward if is_backward else x.cumsum(axis, kind))


@pytest.mark.parametrize(
    ("shape", "axis", "count", "kind", "is_largest", "is_open"),
    [
        ((3000, 4), 1, 3, np.float32, True, False),
        ((2100, 37), 1, 16, np.int8, False, False),
        ((3, 100), 1, 8, np.float16, True, True),
        ((2, 70001), 1, 16, np.float32, False, False),
        ((1001, 268), 0, 2, np.float32, True, False),
        ((3, 768), 1, 768, np.float32, True, False),
        ((2, 3000), 1, 17, np.int64, False, True),
        ((1, 41000), 1, 2000, np.float32, True, False),
        ((2, 2049), 1, 2049, np.float64, False, False),
        ((1, 11000), 1, 9000, np.float32, True, True),
    ],
)
def test_top_k_is_stable_and_has_nan_greatest(
    run, rng, shape, axis, count, kind, is_largest, is_open
):
    """Small numbers stand for the values, so that NumPy can order them in either direction."""
    ranks = rng.integers(-100, 100, shape)
    ranks[..., : shape[-1] // 2] = -100 if is_largest else 99
    x = ranks.astype(kind)
    if x.dtype.kind == "f":
        x[ranks == 99], x[ranks == -100] = np.nan, -np.inf
    settings = {"axis": axis, "largest": is_largest, "is_open": is_open}
    values, places = run("TopK", {"x": x}, {"k": [count]}, ("values", "places"), **settings)
    order = np.argsort(-ranks if is_largest else ranks, axis, "stable").take(range(count), axis)
    np.testing.assert_array_equal(places, order)
    np.testing.assert_array_equal(values, np.take_along_axis(x, order, axis))


@pytest.mark.parametrize(
    ("rows", "depth", "kind", "has_weights", "is_open"),
    [(64, 16384, np.float16, False, False), (3, 9001, np.float32, True, True)],
)
def test_a_deep_product_of_few_tiles(run, rng, rows, depth, kind, has_weights, is_open):
    a, b = (rng.integers(-2, 3, shape).astype(kind) for shape in ((rows, depth), (depth, 70)))
    operands = ({"a": a}, {"b": b}) if has_weights else ({"a": a, "b": b},)
    (y,) = run("MatMul", *operands, is_open=is_open)
    assert_close(y, (a.astype(np.float32) @ b.astype(np.float32)).astype(kind))


@pytest.mark.parametrize(
    ("shape", "order", "kind"),
    [((3, 404, 228), (0, 2, 1), np.float32), ((72, 20, 200), (2, 1, 0), np.uint8)],
)
def test_a_large_transpose(run, rng, shape, order, kind):
    x = rng.integers(0, 256, shape).astype(kind)
    np.testing.assert_array_equal(run("Transpose", {"x": x}, perm=order)[0], x.transpose(order))


def test_softmax_down_long_columns_with_infinities(run, rng):
    x = 30 * rng.standard_normal((1001, 268), np.float32) - 1000
    x[:600, 0], x[:, 1], x[700, 2], x[3, 3] = -np.inf, -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        powers = np.exp(x.astype(np.float64) - x.max(0))
    assert_close(run("Softmax", {"x": x}, axis=0)[0], np.float32(powers / powers.sum(0)))


@pytest.mark.parametrize("op", ["ArgMax", "LogSoftmax"])
def test_folds_that_need_each_other_down_long_columns(matches, rng, op):
    matches(op, {"x": rng.integers(-999, 999, (4200, 132)).astype(np.float32) / 99}, axis=0)


@pytest.mark.parametrize(("mode", "is_open"), [("linear", True), ("cubic", False)])
def test_channels_share_the_places_that_they_read(matches, rng, mode, is_open):
    """No tile divides 19 channels."""
    x = rng.standard_normal((2, 19, 70, 111), np.float32)
    matches("Resize", {"x": x}, {"": None, "scales": np.float32([1, 1, 1.5, 0.75])}, mode=mode)
    grid = rng.uniform(-1.1, 1.1, (2, 85, 85, 2)).astype(np.float32)
    matches("GridSample", {"x": x, "grid": grid}, mode=mode, is_open=is_open)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "kind"),
    [(1030, 100, 260, np.float64), (3000, 24, 3, np.float32), (1100, 3, 256, np.float32)],
)
def test_a_product_that_tensor_cores_do_not_suit(matches, rng, rows, depth, columns, kind):
    a, b = (rng.standard_normal(shape).astype(kind) for shape in ((rows, depth), (columns, depth)))
    matches("Gemm", {"a": a}, {"b": b}, transB=1)


@pytest.mark.parametrize(("name", "fold"), [("add", np.add), ("max", np.maximum)])
def test_many_rows_are_scattered_into_few(run, rng, name, fold):
    x, updates = (rng.integers(-9999, 9999, (rows, 8)).astype(np.float32) for rows in (50, 33000))
    places = rng.integers(-50, 50, (33000, 1))
    (y,) = run("ScatterND", {"x": x, "places": places, "updates": updates}, reduction=name)
    fold.at(x, places[:, 0], updates)
    np.testing.assert_array_equal(y, x)


def test_a_bound_output_is_right_in_each_run_even_where_it_is_an_input(graphexec, require):
    require("cuda")
    text = """g (float[64, 64] x) => (float[64, 64] y, float[64, 64] z) {
        y = Transpose(x)  z = Identity(x) }"""
    session = graphexec.InferenceSession(parse_model(text), providers=["cuda"])
    start = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    x, y, z = (graphexec.OrtValue.ortvalue_from_numpy(start, "cuda") for _ in range(3))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("z", z)
    for target in (y, x):
        binding.bind_ortvalue_output("y", target)
        for turn in range(4):
            x.update_inplace(start + turn)
            session.run_with_iobinding(binding)
            np.testing.assert_array_equal(target.numpy(), start.T + turn)
            np.testing.assert_array_equal(z.numpy(), start + turn)
