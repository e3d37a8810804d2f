"""Reductions, running folds and ranking."""

import numpy as np
import pytest
from harness import make_model
from onnx import helper
from sweep import counting, counting_feeds, sweep

KINDS = ["Sum", "Max", "Min", "L1", "L2", "SumSquare", "Mean", "Prod", "LogSum", "LogSumExp"]


def reductions(kinds, attributes="keepdims = 1", operands="x, axes"):
    return "\n".join(f"{kind}_out = Reduce{kind}<{attributes}>({operands})" for kind in kinds)


@pytest.mark.parametrize(("axes", "keep"), [([0, 2], 0), ([-2], 1), ([2, 1, 0], 0)])
def test_each_reduction_over_changing_sizes(gx, backend, rng, axes, keep):
    shapes = [(2, 3, 4), (5, 2, 7), (1, 6, 1), (3, 1, 2)]
    feeds = [{"x": rng.uniform(0.8, 1.3, shape).astype(np.float32)} for shape in shapes]
    sweep(gx, backend, reductions(KINDS, f"keepdims = {keep}"), feeds, axes=axes)


def test_reducing_nothing_gives_the_identity(gx, backend):
    kinds = [kind for kind in KINDS if kind != "Mean"]
    feeds = counting_feeds((2, 3), (2, 0), (0, 3), (0, 0), (3, 2))
    sweep(gx, backend, reductions(kinds), feeds, axes=[1])


def test_an_axis_may_become_empty_inside_the_graph(gx, backend):
    text = "tail = Slice(x, three, end) total = ReduceSum(tail) y = Add(total, x)"
    sweep(gx, backend, text, counting_feeds((5,), (3,), (2,), (7,)), three=[3], end=[99])


def test_no_axes_may_mean_no_reduction(gx, backend):
    text = reductions(["Sum", "L1", "SumSquare"], "noop_with_empty_axes = 1", "x")
    feeds = [{"x": counting(2, 3) - 4}]
    sweep(gx, backend, text, feeds, expected=lambda x: [x, np.abs(x), x * x])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_reductions(gx, backend, rng, dtype):
    feeds = [{"x": rng.integers(-9, 9, shape).astype(dtype)} for shape in [(4, 5), (9, 2)]]
    kinds = ["Sum", "Max", "Min", "L1", "SumSquare", "Mean", "Prod"]
    sweep(gx, backend, reductions(kinds), feeds, axes=[1])


def test_int64_sums_keep_every_bit(gx, backend):
    feeds = [{"x": np.array([2**60, 1, -(2**59), 2**32 - 1, 3])}]
    text = reductions(["Sum", "Max"], "keepdims = 0", "x")
    sweep(gx, backend, text, feeds, expected=lambda x: [x.sum(), x.max()])


def test_half_floats_are_summed_in_a_wider_type(gx, backend):
    text = "total = ReduceSum(x) mean = ReduceMean(x) running = CumSum(x, zero)"
    sweep(gx, backend, text, [{"x": np.full(5000, 0.25, np.float16)}], zero=0)


def test_log_sum_exp_of_huge_and_infinite_values(gx, backend):
    rows = [[1000, 1000], [-1000, -1001], [-np.inf, -np.inf], [np.inf, 0], [-np.inf, 2]]
    sweep(
        gx,
        backend,
        "y = ReduceLogSumExp<keepdims = 0>(x, axes)",
        [{"x": np.array(rows, np.float32)}],
        expected=lambda x: [np.logaddexp(x[:, 0], x[:, 1])],
        axes=[1],
    )


def test_nan_is_the_extreme_in_both_directions(gx, backend):
    def expected(x):
        return [pick(x, 1, keepdims=True) for pick in (np.max, np.min, np.argmax, np.argmin)]

    text = reductions(["Max", "Min"]) + " high = ArgMax<axis = 1>(x) low = ArgMin<axis = 1>(x)"
    rows = [[1, np.nan, 3, np.nan], [-np.inf] * 4, [np.inf, 0, np.inf, np.nan]]
    sweep(gx, backend, text, [{"x": np.array(rows, np.float32)}], expected=expected, axes=[1])


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_ties_go_to_the_stated_end(gx, backend, rng, dtype):
    text = """
        first = ArgMax<axis = 1, keepdims = 0>(x)
        last = ArgMin<axis = 0, select_last_index = 1>(x)
        high, high_places = TopK<axis = 1>(x, k)
        low, low_places = TopK<axis = 0, largest = 0>(x, k)
    """
    shapes = [(4, 6), (3, 700), (300, 3)]
    feeds = [{"x": rng.integers(-2, 3, shape).astype(dtype)} for shape in shapes]
    sweep(gx, backend, text, feeds, k=[3])


@pytest.mark.parametrize("axis", [0, -1])
def test_running_sums_in_each_direction(gx, backend, axis):
    text = "\n".join(
        f"y{skips}{back} = CumSum<exclusive = {skips}, reverse = {back}>(x, axis)"
        for skips in (0, 1)
        for back in (0, 1)
    )
    feeds = counting_feeds((3, 2, 4), (1, 2, 600), (5, 1, 1), dtype=np.int64)
    sweep(gx, backend, text, feeds, axis=axis)


@pytest.mark.parametrize(
    ("length", "k", "dtype"),
    [(40_003, 37, np.float32), (2049, 1, np.float32), (5000, 70, np.int32)],
)
def test_the_greatest_of_a_long_row_come_in_order(gx, backend, length, k, dtype):
    """The rows have many ties, one value only, and their greatest in the last, short block."""
    rows = np.random.default_rng(0).integers(-300, 300, (3, length)).astype(dtype)
    rows[1] = -np.inf if dtype is np.float32 else np.iinfo(dtype).min
    rows[2, -2:] = 1000
    node = helper.make_node("TopK", ["x", "k"], ["values", "places"])
    inputs = {"x": rows, "k": np.array([k])}
    values, places = gx.exec(
        make_model([node], inputs, ["values", "places"]), inputs, "-b", backend
    )
    expected = np.argsort(-rows.astype(np.float64), kind="stable")[:, :k]
    np.testing.assert_array_equal(places, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(rows, expected, 1))
