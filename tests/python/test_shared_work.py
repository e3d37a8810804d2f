"""Work that CUDA shares among blocks whatever its shape: scans, sorts, folds and deep products."""

import numpy as np
import pytest
from harness import assert_close, make_model
from onnx import helper


@pytest.fixture
def run(graphexec, require):
    """Runs one node on CUDA, with its sizes fixed or all open."""
    require("cuda")

    def run_node(op, inputs, constants=None, outputs=("y",), is_open=False, **attributes):
        node = helper.make_node(op, [*inputs, *(constants or {})], outputs, **attributes)
        shapes = {name: [f"{name}{i}" for i in range(x.ndim)] for name, x in inputs.items()}
        model = make_model([node], inputs, outputs, constants, shapes=shapes if is_open else None)
        session = graphexec.InferenceSession(model.SerializeToString(), providers=["cuda"])
        assert session.plan(inputs).fallback_count == 0
        return session.run(None, inputs)

    return run_node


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
