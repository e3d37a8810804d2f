"""Operators whose result has a size that depends on the data: the CPU's routines, and their forms
on devices."""

import numpy as np
import pytest
from sweep import failure, sweep

TYPES = [np.float32, np.float64, np.float16, np.int64, np.int32, np.int8, np.uint8, np.uint64]
# Numbers of boxes, and the most that a class may keep.
KEPT_AMONG = [(700, 2**63 - 1), (500, 45), (300, 0)]


@pytest.mark.parametrize("dtype", [*TYPES, np.bool_])
def test_non_zero_lists_the_places_in_order(gx, rng, dtype):
    shapes_and_shares = [((3, 5, 67), 0.5), ((2, 1, 300), 0.02), ((4, 3, 8), 0), ((2, 0, 3), 1)]
    feeds = [
        {"x": ((rng.random(shape) < share) * rng.integers(-128, 128, shape)).astype(dtype)}
        for shape, share in shapes_and_shares
    ]
    sweep(gx, "cpu", "y = NonZero(x)", feeds, expected=lambda x: [np.array(np.nonzero(x))])


def test_non_zero_counts_nan_but_not_minus_zero(gx):
    feeds = [{"x": np.float32([-0.0, np.nan, 0, 1e-45, -np.inf])}]
    sweep(gx, "cpu", "y = NonZero(x)", feeds, expected=lambda x: [np.array([[1, 3, 4]])])


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64, str])
def test_compress_keeps_the_slices_that_are_flagged(gx, rng, axis, dtype):
    x = rng.integers(0, 99, (19, 21, 20)).astype(dtype)
    x = x.astype(object) if dtype is str else x
    feeds = [{"x": x, "keep": rng.random(count) < 0.4} for count in (19, 3, 0)]
    text = "y = Compress(x, keep)" if axis is None else f"y = Compress<axis = {axis}>(x, keep)"
    sweep(gx, "cpu", text, feeds, expected=lambda x, keep: [np.compress(keep, x, axis)])


def test_compress_refuses_a_flag_past_the_end(gx):
    feed = {"x": np.float32([1, 2]), "keep": np.array([True, False, False, True, True])}
    assert "index 3 is out of range" in failure(gx, "cpu", "y = Compress(x, keep)", feed, 1)


def numpy_unique(x, axis, is_sorted):
    values, firsts, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(firsts)) if is_sorted else np.argsort(firsts)
    inverse = np.argsort(order)[inverse.ravel()]
    return [values.take(order, axis or 0), firsts[order], inverse, counts[order]]


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_unique_agrees_with_numpy(gx, rng, axis, is_sorted):
    settings = f"sorted = {is_sorted}" + ("" if axis is None else f", axis = {axis}")
    for dtype in TYPES:
        feeds = [
            {"x": (rng.integers(-bound, bound, shape) * 3).astype(dtype)}
            for shape, bound in [((300, 3), 2), ((3, 300), 2), ((40, 50), 9000), ((1, 1), 5)]
        ]
        text = f"y, firsts, inverse, counts = Unique<{settings}>(x)"
        sweep(gx, "cpu", text, feeds, expected=lambda x: numpy_unique(x, axis, is_sorted))


def test_unique_tells_long_strings_apart(gx, rng):
    words = ["", "a", "é", "prefix7", "prefix78", "prefix7prefix7", "prefix7prefix7a", "z" * 40]
    feeds = [{"x": rng.choice(np.array(words, object), 200)}]
    text = "y, firsts, inverse, counts = Unique(x)"
    sweep(gx, "cpu", text, feeds, expected=lambda x: numpy_unique(x, None, True))


def detections(rng, count, classes=3):
    corners = rng.uniform(0, 20, (2, count, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(-6, 6, corners.shape)], 2)
    return {"boxes": np.float32(boxes), "scores": rng.random((2, classes, count), np.float32)}


@pytest.mark.parametrize("centers", [0, 1])
@pytest.mark.parametrize("limits", ["most", "most, overlap", "most, overlap, least"])
def test_suppression_agrees_with_onnx_runtime(gx, rng, centers, limits):
    feeds = [detections(rng, count) for count in (1, 30, 700, 9000)]
    for feed in feeds if centers else []:
        feed["boxes"] = np.abs(feed["boxes"])
    for feed in feeds:
        feed["scores"][..., ::3] = 0.875  # equal scores go by position
    text = f"y = NonMaxSuppression<center_point_box = {centers}>(boxes, scores, {limits})"
    given = {"most": [70], "overlap": np.float32([0.3]), "least": np.float32([0.75])}
    sweep(gx, "cpu", text, feeds, **{name: given[name] for name in limits.split(", ")})


# ---- On devices, where only a count comes back ----


def test_a_device_finds_and_compresses(gx, rng, device):
    text = """
        a = NonZero(x)
        same = NonZero(x)
        b = Compress<axis = -2>(x, keep)
        c = Compress(x, keep)
    """

    def expected(x, keep):
        return [np.array(np.nonzero(x))] * 2 + [np.compress(keep, x, -2), np.compress(keep, x)]

    feeds = [
        {"x": np.float32(rng.random(shape) < share) * 7, "keep": rng.random(shape[1]) < share}
        for shape, share in [((3, 50, 67), 0.5), ((2, 9, 31), 1), ((4, 3, 8), 0), ((2, 0, 3), 1)]
    ]
    feeds[0]["x"][0, 0, :3] = [-0.0, np.nan, -np.inf]
    sweep(gx, device, text, feeds, expected=expected)


def test_a_device_refuses_a_flag_past_the_end(gx, device):
    feed = {"x": np.float32([1, 2]), "keep": np.array([True, False, False, True])}
    assert "index 3 is out of range" in failure(gx, device, "y = Compress(x, keep)", feed, 1)


@pytest.mark.parametrize(("axis", "is_sorted", "dtype"), [(None, 1, np.float32), (1, 0, np.int64)])
def test_a_device_finds_what_is_unique(gx, rng, device, axis, is_sorted, dtype):
    settings = f"sorted = {is_sorted}" + ("" if axis is None else f", axis = {axis}")
    feeds = [{"x": rng.integers(-2, 2, shape).astype(dtype)} for shape in [(3, 300), (3, 40)]]
    if dtype is np.float32:
        feeds[1]["x"][0, :4] = [np.nan, 0, -0.0, np.nan]
    text = f"y, firsts, inverse, counts = Unique<{settings}>(x)"
    sweep(gx, device, text, feeds, expected=lambda x: numpy_unique(x, axis, is_sorted))


@pytest.mark.parametrize(("centers", "limits"), [(0, "most, overlap"), (1, "most, overlap, least")])
def test_a_device_suppresses_as_onnx_runtime_does(gx, rng, device, centers, limits):
    feeds = [detections(rng, count) | {"most": np.array([most])} for count, most in KEPT_AMONG]
    for feed in feeds:
        feed["boxes"] = np.abs(feed["boxes"])
        feed["scores"][..., ::3] = 0.875
    # Each of these overlaps only its neighbours, so whether it stays hangs on all before it.
    feeds[0]["boxes"][0, :64] = np.float32(
        np.arange(64)[:, None] * [0, 1, 0, 1 - centers] + [0, 0, 2, 3]
    )
    feeds[0]["scores"][0, 0, :64] = np.linspace(2, 1, 64)
    text = f"y = NonMaxSuppression<center_point_box = {centers}>(boxes, scores, {limits})"
    given = {"overlap": np.float32([0.3]), "least": np.float32([0.75])}
    sweep(gx, device, text, feeds, **{name: given[name] for name in limits.split(", ")[1:]})
