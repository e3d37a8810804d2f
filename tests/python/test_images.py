"""Pools, resizing, and sampling at points and in boxes."""

import numpy as np
import pytest
from layers import check, codes, images, message, normal

SIZES = images((2, 3, 7, 8), (3, 2, 10, 5), (1, 1, 6, 9), (2, 3, 9, 6))
WINDOWS = [
    "kernel_shape = [3, 2], strides = [2, 3], pads = [1, 0, 2, 1]",
    "kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1], ceil_mode = 1",
    "kernel_shape = [2, 3], dilations = [2, 1], pads = [1, 1, 0, 2], strides = [1, 2]",
    'kernel_shape = [3, 4], strides = [2, 3], auto_pad = "SAME_UPPER"',
    'kernel_shape = [2, 3], strides = [1, 2], auto_pad = "SAME_LOWER"',
]


@pytest.mark.parametrize("window", WINDOWS)
def test_pools_over_changing_sizes(gx, backend, window):
    text = f"""
        peaks, places = MaxPool<{window}>(x)
        again, by_columns = MaxPool<{window}, storage_order = 1>(x)
        mean = AveragePool<{window}>(x)
        padded_mean = AveragePool<{window}, count_include_pad = 1>(x)
        norm = LpPool<{window}, p = 3>(x)
    """
    check(gx, backend, text, SIZES)


def test_max_pool_takes_the_first_of_equal_codes(gx, backend):
    text = "y, places = MaxPool<kernel_shape = [3], pads = [1, 1]>(x)"
    check(gx, backend, text, [{"x": codes(2, 3, 9, dtype=np.int8) // 100}])


def test_global_pools(gx, backend):
    text = "peak = GlobalMaxPool(x) mean = GlobalAveragePool(x) norm = GlobalLpPool<p = 1>(x)"
    check(gx, backend, text, SIZES)


def test_unpooling_restores_the_peaks_and_checks_their_places(gx, backend):
    window = "kernel_shape = [2, 2], strides = [2, 2]"
    text = f"peaks, places = MaxPool<{window}>(x) y = MaxUnpool<{window}>(peaks, places)"
    check(gx, backend, text, images((2, 3, 4, 6), (1, 2, 8, 2)))
    feed = {"x": (1, 1, 1, 2), "places": [[[[0, 8]]]]}
    said = message(gx, backend, f"y = MaxUnpool<{window}>(x, places)", feed, 1)
    assert "index 8 is out of range for an axis of size 8" in said


def test_col2im_sums_overlapping_blocks(gx, backend):
    text = "y = Col2Im<strides = [2, 1], dilations = [1, 2], pads = [1, 0, 1, 1]>(x, image, block)"
    check(gx, backend, text, images((2, 12, 12), (1, 6, 12)), image=[5, 5], block=[3, 2])


TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
FILTERS = [
    'mode = "nearest"',
    'mode = "nearest", nearest_mode = "floor"',
    'mode = "nearest", nearest_mode = "ceil"',
    'mode = "nearest", nearest_mode = "round_prefer_ceil"',
    'mode = "linear"',
    'mode = "cubic", exclude_outside = 1, cubic_coeff_a = -0.5',
]


def resizes(transform, operands):
    return "\n".join(
        f'y{index} = Resize<coordinate_transformation_mode = "{transform}", {mode}>({operands})'
        for index, mode in enumerate(FILTERS)
    )


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_resize_to_changing_sizes(gx, backend, transform):
    pairs = [((5, 4), (10, 12)), ((5, 4), (7, 3)), ((9, 6), (4, 11)), ((6, 3), (1, 9))]
    feeds = [{"x": (1, 2, *old), "like": (1, 2, *new)} for old, new in pairs]
    check(gx, backend, "sizes = Shape(like) " + resizes(transform, 'x, "", "", sizes'), feeds)


@pytest.mark.parametrize("scales", [[2, 3], [0.5, 1.5], [0.7, 1.3]])
def test_resize_by_scales(gx, backend, scales):
    text = resizes("half_pixel", 'x, "", scales')
    check(gx, backend, text, SIZES[:3], scales=np.float32([1, 1, *scales]))


@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_early_resizing_is_asymmetric(gx, backend, operator, opset):
    text = f'near = {operator}(x, scales) smooth = {operator}<mode = "linear">(x, scales)'
    scales = np.float32([1, 1, 1.5, 2 if opset == 9 else 0.75])
    check(gx, backend, text, SIZES[:2], opset=opset, scales=scales)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [0, 1])
def test_grid_sample_inside_and_far_outside(gx, backend, padding, corners):
    attributes = f'padding_mode = "{padding}", align_corners = {corners}'
    text = "\n".join(
        f'{mode} = GridSample<mode = "{mode}", {attributes}>(x, grid)'
        for mode in ("nearest", "linear", "cubic")
    )
    feeds = [{"x": (2, 3, 4, 5), "grid": (2, 6, 7, 2)}, {"x": (1, 2, 3, 2), "grid": (1, 5, 1, 2)}]
    check(gx, backend, text, feeds)


BOXES = np.float32([[0, 0, 15, 13], [3.3, 2.1, 9.4, 12], [-9, -7, 30, 6], [5, 5, 5.2, 5.1]])


@pytest.mark.parametrize("samples", [0, 3])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(gx, backend, samples, opset):
    text = f"""y = RoiAlign<output_height = 2, output_width = 3, sampling_ratio = {samples},
        spatial_scale = 0.5>(x, boxes, samples)"""
    feed = {"x": (2, 3, 7, 8), "boxes": BOXES, "samples": [1, 0, 1, 0]}
    check(gx, backend, text, [feed], opset=opset)
    said = message(gx, backend, text, feed | {"samples": [1, 0, 2, 0]}, 1, opset=opset)
    assert "index 2 is out of range for an axis of size 2" in said


def test_max_roi_pool(gx, backend):
    boxes = np.column_stack([np.float32([1, 0, 1, 0]), BOXES])
    text = "y = MaxRoiPool<pooled_shape = [3, 2], spatial_scale = 0.5>(x, boxes)"
    check(gx, backend, text, [{"x": (2, 3, 7, 8), "boxes": boxes}])


@pytest.mark.parametrize("centers", [0, 1])
def test_suppression_of_many_boxes(gx, centers):
    text = f"y = NonMaxSuppression<center_point_box = {centers}>(x, scores, most, overlap, least)"
    feed = {"x": np.abs(normal(2, 60, 4)), "scores": (2, 3, 60)}
    limits = {"most": [9], "overlap": np.float32([0.2]), "least": np.float32([0.1])}
    check(gx, "cpu_ref", text, [feed], **limits)


@pytest.mark.parametrize(
    ("text", "argument", "complaint"),
    [
        ("y = MaxPool(x)", [0], "'kernel_shape' must be given"),
        ("y = AveragePool<kernel_shape = [2]>(x)", [0], "kernel_shape has 1 entries"),
        ("y = AveragePool<kernel_shape = [9, 9]>(x)", [0], "does not fit"),
        ('y = Resize(x, "", a)', np.float32([1, 1, 2]), "scales has 3 entries"),
        ('y = Resize(x, "", a)', np.float32([1, 1, 0, 2]), "must be positive"),
        ('y = Resize(x, "", "", a)', [1, 2, -3, 4], "negative"),
        ('y = Resize<mode = "area">(x, "", "", a)', [1, 2, 3, 4], "area"),
        ("y = GridSample(x, a)", (1, 2, 2, 3), "[1, 2, 2, 2]"),
    ],
)
def test_malformed_nodes_are_refused(gx, text, argument, complaint):
    assert complaint in message(gx, "cpu_ref", text, {"x": (1, 2, 4, 4)}, 2, a=argument)


@pytest.mark.parametrize("counts_pads", [0, 1])
def test_an_average_never_counts_what_overhangs_the_padding(gx, backend, counts_pads):
    window = "kernel_shape = [3, 3], strides = [2, 3], pads = [1, 0, 1, 1], ceil_mode = 1"
    text = f"y = AveragePool<{window}, count_include_pad = {counts_pads}>(x)"
    check(gx, backend, text, images((1, 2, 6, 7), (2, 2, 4, 4)))


def test_zeros_padded_before_a_max_pool_beat_negative_values(gx, backend):
    text = "padded = Pad(x, pads) y = MaxPool<kernel_shape = [2, 3]>(padded)"
    x = -1 - np.abs(normal(1, 2, 4, 5))
    check(gx, backend, text, [{"x": x}], pads=[0, 0, 1, 0, 0, 0, 0, 2])


def test_resizing_bytes_rounds_and_saturates(gx, backend):
    text = 'y = Resize<mode = "cubic">(x, "", scales)'
    x = np.uint8([[[[0, 255, 255, 0, 17, 200]]]])
    check(gx, backend, text, [{"x": x}], expected="reference", scales=np.float32([1, 1, 1, 2]))


def test_upsample_of_opset_7_has_its_scales_as_an_attribute(gx, backend):
    text = "y = Upsample<scales = [1.0, 1.0, 2.0, 3.0]>(x)"
    check(gx, backend, text, images((1, 2, 3, 2)), opset=7)


def test_a_pool_over_too_short_an_input_is_empty(gx, backend):
    window = "kernel_shape = [4], strides = [2]"
    text = f"""peaks, places = MaxPool<{window}>(x)
        mean = AveragePool<{window}>(x)
        norm = LpPool<{window}>(x)"""

    def expected(x):
        count = max((x.shape[2] - 4) // 2 + 1, 0)
        places = np.arange(count).reshape(1, 1, count) * 2
        return [np.float32(x[..., :count]), places, x[..., :count], 2 * x[..., :count]]

    feeds = [{"x": np.ones((1, 1, length), np.float32)} for length in (6, 3, 2, 1, 4, 7)]
    check(gx, backend, text, feeds, expected=expected)


def test_unpooling_counts_places_in_the_shape_that_is_given(gx, backend):
    window = "kernel_shape = [2, 2], strides = [2, 2]"
    text = f"""peaks, places = MaxPool<{window}>(x)
        shape = Shape(x)
        y = MaxUnpool<{window}>(peaks, places, shape)"""
    check(gx, backend, text, images((2, 3, 5, 7), (1, 2, 4, 3), (1, 2, 4, 4)))


@pytest.mark.parametrize(
    ("old", "new", "rounding"),
    [(26, 7, "round_prefer_ceil"), (20, 6, "round_prefer_ceil"), (14, 9, "round_prefer_floor")],
)
def test_the_nearest_pixel_at_a_tie_is_the_preferred_one(gx, backend, old, new, rounding):
    twice = (2 * np.arange(new) + 1) * old  # of the coordinate plus a half, times `new`
    pixels = (twice - (rounding == "round_prefer_floor")) // (2 * new)
    text = f'y = Resize<nearest_mode = "{rounding}">(x, "", "", sizes)'
    check(gx, backend, text, images((old,)), expected=lambda x: [x[pixels]], sizes=[new])


def test_a_crop_to_the_same_size_still_crops(gx, backend):
    text = """y = Resize<mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize">
        (x, roi, "", sizes)"""
    roi = np.float32([0.25, 0, 0.75, 0.5])
    check(gx, backend, text, images((5, 4)), expected="reference", roi=roi, sizes=[5, 4])


def test_resizing_keeps_an_infinity_from_pixels_that_give_it_no_weight(gx, backend):
    text = """y = Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">
        (x, "", scales)"""
    feed = {"x": np.float32([1, 3, np.inf, 5])}
    y = np.float32([1, 2, 3, np.inf, np.inf, np.inf, 5, 5])
    check(gx, backend, text, [feed], expected=lambda x: [y], scales=np.float32([2]))


def test_a_box_off_the_image_reads_none_of_it(gx, backend):
    text = "y = RoiAlign<sampling_ratio = 2>(x, boxes, samples)"
    feed = {"x": np.full((1, 1, 4, 4), np.inf, np.float32), "boxes": np.float32([[-9, 0, -5, 3]])}
    zero = np.zeros((1, 1, 1, 1), np.float32)
    check(gx, backend, text, [feed], expected=lambda **_: [zero], samples=[0])
