"""Sizes on both sides of each point where a device backend changes the form of a kernel."""

import math

import numpy as np
import pytest
from harness import make_model
from onnx import helper


def node(op, inputs, outputs=("y",), **attributes):
    return helper.make_node(op, inputs, outputs, **attributes)


def open_shapes(inputs, is_open):
    """Declares every axis of every input as open, or none."""
    if not is_open:
        return None
    return {name: [f"{name}{axis}" for axis in range(array.ndim)] for name, array in inputs.items()}


open_or_fixed = pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])


@open_or_fixed
@pytest.mark.parametrize("length", [3, 24, 100, 129, 768, 1025, 2056, 8192, 20001])
def test_softmax_of_any_length(gx, device, rng, length, is_open):
    inputs = {"x": 4 * rng.standard_normal((5, length), np.float32)}
    model = make_model([node("Softmax", ["x"])], inputs, shapes=open_shapes(inputs, is_open))
    gx.matches(model, inputs, device, atol=1e-9)


@pytest.mark.parametrize("length", [8, 384, 768, 4100])
def test_half_precision_norm_with_its_statistics(gx, device, rng, length):
    inputs = {"x": rng.standard_normal((7, length)).astype(np.float16)}
    weights = {name: rng.standard_normal(length).astype(np.float16) for name in ("scale", "bias")}
    outputs = ("y", "mean", "inverse")
    norm = node("LayerNormalization", ["x", "scale", "bias"], outputs)
    gx.matches(make_model([norm], inputs, outputs, weights), inputs, device)


@open_or_fixed
@pytest.mark.parametrize("length", [5, 49, 100, 3000])
@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMax"])
def test_folds_across_rows(gx, device, rng, op, length, is_open):
    inputs = {"x": rng.random((2, length, 37), np.float32) - 2}
    shapes = open_shapes(inputs, is_open)
    model = make_model([node(op, ["x", "axes"])], inputs, ("y",), {"axes": [1]}, shapes=shapes)
    gx.matches(model, inputs, device)


@pytest.mark.parametrize("shape", [(3_000_000, 1), (300_000, 8)])
def test_a_long_sum_stays_accurate(gx, device, shape):
    inputs = {"x": np.full(shape, 0.1, np.float32)}
    model = make_model([node("ReduceSum", ["x", "axes"])], inputs, initializers={"axes": [0]})
    exact = inputs["x"].sum(axis=0, keepdims=True, dtype=np.float64).astype(np.float32)
    gx.matches(model, inputs, device, expected=[exact], rtol=1e-5)


@pytest.mark.parametrize("length", [3, 17, 130, 1025, 5000])
@pytest.mark.parametrize("reverse", [0, 1])
def test_running_sum_of_any_length(gx, device, rng, length, reverse):
    inputs = {"x": rng.integers(-9, 9, (6, length), np.int32)}
    scan = node("CumSum", ["x", "axis"], reverse=reverse, exclusive=reverse)
    gx.matches(make_model([scan], inputs, initializers={"axis": np.int32(1)}), inputs, device)


@pytest.mark.parametrize("length", [2, 255, 257, 2049, 9000])
@pytest.mark.parametrize("largest", [0, 1])
def test_sorting_is_stable_at_any_length(gx, device, rng, length, largest):
    x = rng.integers(-20, 20, (2, length)).astype(np.float32)
    x[:, ::3] *= -1  # both zeros occur, and tie
    order = np.argsort(-x if largest else x, axis=1, kind="stable")
    top = node("TopK", ["x", "k"], ("y", "order"), largest=largest)
    model = make_model([top], {"x": x}, ("y", "order"), {"k": [length]})
    gx.matches(model, {"x": x}, device, expected=[np.take_along_axis(x, order, 1), order])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.int64])
@pytest.mark.parametrize("reduction", ["add", "min"])
def test_scatter_folds_every_update(gx, device, rng, dtype, reduction):
    inputs = {
        "x": np.zeros(7, dtype),
        "at": rng.integers(0, 7, 300),
        "updates": rng.integers(-1, 2, 300).astype(dtype),
    }
    expected = inputs["x"].copy()
    (np.add if reduction == "add" else np.minimum).at(expected, inputs["at"], inputs["updates"])
    scatter = node("ScatterElements", list(inputs), reduction=reduction)
    gx.matches(make_model([scatter], inputs), inputs, device, expected=[expected], fallback=True)


@open_or_fixed
@pytest.mark.parametrize("shape", [(3, 5), (1024, 300), (1023, 301)])
def test_broadcast_over_any_count(gx, device, rng, shape, is_open):
    inputs = {
        "x": rng.standard_normal(shape, np.float32),
        "row": rng.standard_normal(shape[1], np.float32),
    }
    model = make_model([node("Add", ["x", "row"])], inputs, shapes=open_shapes(inputs, is_open))
    gx.matches(model, inputs, device, rtol=0, atol=0)


@open_or_fixed
@pytest.mark.parametrize("shape", [(1, 5, 3), (3, 128, 37), (2, 77, 100)])
def test_transposing_any_shape(gx, device, rng, shape, is_open):
    inputs = {"x": rng.standard_normal(shape).astype(np.float16)}
    transpose = node("Transpose", ["x"], perm=[0, 2, 1])
    model = make_model([transpose], inputs, shapes=open_shapes(inputs, is_open))
    gx.matches(model, inputs, device, rtol=0, atol=0)


def test_a_scaled_row_meets_its_own_maximum(gx, require):
    """A fused multiply-add would leave the product's rounding error in the exponent."""
    inputs = {"x": np.array([[3.3e30, 1e30, -2e30, 0]], np.float32)}
    nodes = [node("Mul", ["x", "scale"], ["scaled"]), node("Softmax", ["scaled"])]
    model = make_model(nodes, inputs, initializers={"scale": np.float32(0.3)})
    gx.matches(model, inputs, require("cuda"), expected=[np.array([[1, 0, 0, 0]], np.float32)])


@pytest.mark.parametrize(
    "divisor", [3, 2**0.5, 0.1, 255, np.nextafter(np.float32(2), 0, dtype="f")]
)
def test_division_by_a_constant_is_exact(gx, require, rng, divisor):
    special = [0, -0.0, np.inf, -np.inf, np.nan, 3e38, 1e-29]
    inputs = {"x": np.append(rng.standard_normal(100_000), special).astype(np.float32)}
    model = make_model([node("Div", ["x", "c"])], inputs, initializers={"c": np.float32(divisor)})
    with np.errstate(over="ignore"):
        expected = inputs["x"] / np.float32(divisor)
    (actual,) = gx.matches(model, inputs, require("cuda"), expected=[expected], rtol=0, atol=0)
    assert np.array_equal(np.signbit(actual[expected == 0]), [False, True])


def test_division_by_a_statistic_of_the_row_is_exact(gx, require, rng):
    sizes = np.array([1, -3, 1e-25, -7e25, 4e37, 0, np.inf], np.float32)[:, None]
    x = sizes * rng.uniform(1, 8, (len(sizes), 1000)).astype(np.float32)
    nodes = [node("ReduceMax", ["x", "axes"], ["most"]), node("Div", ["x", "most"])]
    model = make_model(nodes, {"x": x}, initializers={"axes": [1]})
    with np.errstate(invalid="ignore"):
        expected = x / x.max(axis=1, keepdims=True)
    gx.matches(model, {"x": x}, require("cuda"), expected=[expected], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("nodes", "formula"),
    [
        ([("Div", "x", "root"), ("Erf",), ("Add", "one")], lambda x: 1 + math.erf(x / 2**0.5)),
        ([("Tanh", "x"), ("Add", "one")], lambda x: 1 + math.tanh(x)),
        ([("Sigmoid", "x")], lambda x: (1 + math.tanh(x / 2)) / 2),
    ],
    ids=["erf", "tanh", "sigmoid"],
)
def test_short_forms_of_activations_keep_their_accuracy(gx, require, nodes, formula):
    special = [0, 50, -50, 1e4, -1e4, 3e38, -3e38, np.inf, -np.inf, np.nan]
    inputs = {"x": np.append(np.linspace(-9, 9, 100_001), special).astype(np.float32)}
    chain = [
        node(op, [f"v{index - 1}"][:index] + operands, [f"v{index}"])
        for index, (op, *operands) in enumerate(nodes)
    ]
    constants = {"root": np.float32(2**0.5), "one": np.float32(1)}
    model = make_model(chain, inputs, chain[-1].output, constants)
    expected = np.array([formula(float(x)) for x in inputs["x"]], np.float32)
    (actual,) = gx.matches(model, inputs, require("cuda"), expected=[expected], rtol=0, atol=4e-7)
    assert not actual[inputs["x"] <= -1e4].any()
