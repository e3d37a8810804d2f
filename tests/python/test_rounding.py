"""Operators that round a size or a coordinate agree with ONNX Runtime over everyday values.

Each sweep lists all its cases. A default run takes a sample of them. `--long` takes the whole
on the host, and a larger sample on a GPU.
"""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest
from harness import assert_close
from layers import normal
from sweep import text_model

from models import reference

LENGTHS = [*range(1, 34), 37, 49, 56, 64, 75, 100, 224]
SCALES = [0.1, 0.25, 0.3, 1 / 3, 0.5, 0.6, 2 / 3, 0.7, 0.75, 0.9, 1.1, 1.2, 1.5, 1.7, 2, 2.5, 3]
TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
NEAREST = [
    f'nearest_mode = "{rounding}"'
    for rounding in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
]
SMOOTH = ['mode = "linear"', 'mode = "cubic"']
ANTIALIASED = [f"{mode}, antialias = 1" for mode in SMOOTH]
# ONNX Runtime's symmetric coordinates mix two precisions, and miss whole pixels such as 27 to 9's.
RESIZES = [
    *itertools.product(TRANSFORMS, NEAREST + SMOOTH + ANTIALIASED),
    *itertools.product(["half_pixel_symmetric"], SMOOTH + ANTIALIASED),
]
PADDING_RULES = [f'auto_pad = "{rule}"' for rule in ("VALID", "SAME_UPPER", "SAME_LOWER")]


@dataclass
class Case:
    text: str
    feed: dict
    opset: int = 21

    def signature(self):
        """Cases with one signature share a model, so a plan that outlives its sizes shows."""
        return self.text, [x.dtype.name for x in self.feed.values()]

    def model(self):
        """ONNX Runtime's shape inference needs the lengths of the lists that describe a Resize."""
        model = text_model(self.text, self.feed, self.opset)
        for port in model.graph.input:
            if port.name in ("sizes", "scales", "roi", "n") and self.feed[port.name].ndim == 1:
                port.type.tensor_type.shape.dim[0].dim_value = self.feed[port.name].size
        return model

    def __str__(self):
        values = {name: x.tolist() if x.size < 9 else x.shape for name, x in self.feed.items()}
        return f"{self.text} on {values}"


def row(length):
    return np.sin(np.arange(length, dtype=np.float32) + 1).reshape(1, 1, 1, length)


def resize(transform, mode, operands):
    return f'y = Resize<coordinate_transformation_mode = "{transform}", {mode}>({operands})'


def resize_to_sizes():
    for transform, mode in RESIZES:
        for old, new in itertools.product(LENGTHS, LENGTHS):
            feed = {"x": row(old), "sizes": np.int64([1, 1, 1, new])}
            yield Case(resize(transform, mode, 'x, "", "", sizes'), feed)


def resize_by_scales():
    for transform, mode in RESIZES:
        for old, scale in itertools.product(LENGTHS, SCALES):
            feed = {"x": row(old), "scales": np.float32([1, 1, 1, scale])}
            yield Case(resize(transform, mode, 'x, "", scales'), feed)


def resize_keeping_the_aspect_ratio():
    for policy, mode in itertools.product(["not_larger", "not_smaller"], [NEAREST[0], SMOOTH[0]]):
        attributes = f'{mode}, axes = [2, 3], keep_aspect_ratio_policy = "{policy}"'
        for height, width, size in itertools.product(LENGTHS[4::3], LENGTHS[5::3], [7, 16, 24]):
            feed = {"x": normal(1, 1, height, width), "sizes": np.int64([size, size])}
            yield Case(resize("half_pixel", attributes, 'x, "", "", sizes'), feed)


def crop_and_resize():
    """ONNX Runtime forgets to crop where no size changes."""
    regions = [(0, 1), (0.1, 0.9), (0.25, 0.75), (0.4, 0.6), (0.3, 1), (-0.2, 1.3), (0.8, 0.2)]
    for mode, (start, end), old in itertools.product(NEAREST + SMOOTH, regions, LENGTHS[1::3]):
        attributes = f"{mode}, extrapolation_value = 9.0"
        feed = {"x": row(old), "roi": np.float32([0, 0, 0, start, 1, 1, 1, end])}
        for new in LENGTHS[::4]:
            text = resize("tf_crop_and_resize", attributes, 'x, roi, "", sizes')
            if new != old:
                yield Case(text, feed | {"sizes": np.int64([1, 1, 1, new])})
        for scale in SCALES[::2]:
            text = resize("tf_crop_and_resize", attributes, "x, roi, scales")
            if int(old * scale) != old:
                yield Case(text, feed | {"scales": np.float32([1, 1, 1, scale])})


def early_resizing():
    for (operator, opset), mode in itertools.product(
        [("Upsample", 9), ("Resize", 10)], ["nearest", "linear"]
    ):
        for old, scale in itertools.product(LENGTHS, SCALES):
            if operator == "Resize" or scale >= 1:
                feed = {"x": row(old), "scales": np.float32([1, 1, 1, scale])}
                yield Case(f'y = {operator}<mode = "{mode}">(x, scales)', feed, opset)


def ranges():
    tenths = np.arange(-5, 21) / 10
    steps = [0.01, 0.05, 0.1, 0.2, 0.25, 0.3, 1 / 3, 0.7, 1, -0.1, -0.3]
    for dtype in (np.float32, np.float64):
        for bounds in itertools.product(tenths, tenths, steps):
            feed = {name: np.array(x, dtype) for name, x in zip("abc", bounds, strict=True)}
            yield Case("y = Range(a, b, c)", feed)


def pools():
    """ONNX Runtime's SAME overlooks dilation and cuts the input where a kernel is below its stride.
    It also gives one place to an input that is short by part of a stride."""
    operators = ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1, ", "LpPool<"]
    for operator, kernel, stride, dilation, ceil in itertools.product(
        operators, [1, 2, 3, 5], [1, 2, 3], [1, 2], [0, 1]
    ):
        paddings = [f"pads = [{a}, {b}]" for a, b in [(0, 0), (1, 1), (0, 1), (2, 2)] if b < kernel]
        paddings += PADDING_RULES if dilation == 1 and kernel >= stride else []
        span = (kernel - 1) * dilation + 1
        for padding, length in itertools.product(paddings, range(span, span + 10)):
            window = f"kernel_shape = [{kernel}], strides = [{stride}], dilations = [{dilation}]"
            text = f"y = {operator}{window}, {padding}, ceil_mode = {ceil}>(x)"
            yield Case(text, {"x": row(length)[0]}, 22)


def convolutions():
    """ONNX Runtime's SAME falls short of length * stride where a kernel is below its stride."""
    for operator, kernel, stride, dilation in itertools.product(
        ["Conv", "ConvTranspose"], [1, 2, 3, 4], [1, 2, 3], [1, 2]
    ):
        paddings = ["pads = [0, 0]", "pads = [1, 1]", "pads = [0, 1]"]
        paddings += PADDING_RULES if operator == "Conv" or kernel >= stride else []
        for padding, length in itertools.product(paddings, range(1, 10)):
            text = (
                f"y = {operator}<strides = [{stride}], dilations = [{dilation}], {padding}>(x, w)"
            )
            yield Case(text, {"x": row(length)[0], "w": normal(1, 1, kernel)})


def grid_samples():
    for mode, padding, corners in itertools.product(
        ["nearest", "linear", "cubic"], ["zeros", "border", "reflection"], [0, 1]
    ):
        attributes = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}'
        for length, count in itertools.product(LENGTHS, [7, 13, 25, 31, 61]):
            points = np.linspace(-1.5, 1.5, count, dtype=np.float32)
            grid = np.stack([points, np.zeros_like(points)], -1)[None, None]
            x = row(length) + np.float32([[0], [1], [2]])
            yield Case(f"y = GridSample<{attributes}>(x, grid)", {"x": x, "grid": grid})


def boxes(seed, size):
    corners = np.random.default_rng(seed).integers(-2, size + 3, (6, 2, 2))
    return np.sort(corners, 1).reshape(6, 4).astype(np.float32)


def regions_of_interest():
    for scale, bins, seed in itertools.product([1, 0.5, 0.25, 0.0625, 0.1], [2, 3, 7], range(10)):
        feed = {"x": normal(1, 1, 14, 14), "boxes": boxes(seed, int(14 / scale))}
        for transform, samples in itertools.product(["half_pixel", "output_half_pixel"], [0, 1, 2]):
            text = f"""y = RoiAlign<output_height = {bins}, output_width = {bins},
                coordinate_transformation_mode = "{transform}", sampling_ratio = {samples},
                spatial_scale = {float(scale)}>(x, boxes, samples)"""
            yield Case(text, feed | {"samples": np.zeros(6, np.int64)})
        text = f"""y = MaxRoiPool<pooled_shape = [{bins}, {bins}],
            spatial_scale = {float(scale)}>(x, boxes)"""
        yield Case(text, feed | {"boxes": np.pad(feed["boxes"], [(0, 0), (1, 0)])})


def windows_and_frames():
    for name, periodic in itertools.product(["Hann", "Hamming", "Blackman"], [0, 1]):
        for length in LENGTHS[1:]:
            yield Case(f"y = {name}Window<periodic = {periodic}>(n)", {"n": np.array(length)})
    for sides, length, frame, step in itertools.product(
        [0, 1], range(16, 34), [5, 8, 16], [1, 3, 8]
    ):
        feed = {"x": normal(1, length, 1), "step": np.array(step), "window": normal(frame)}
        yield Case(f"y = STFT<onesided = {sides}>(x, step, window)", feed)


def mel_matrices():
    for bands, length, rate, low, high in itertools.product(
        [8, 40, 64, 80, 128],
        [256, 400, 512, 1024],
        [8000, 16000, 22050, 44100],
        [0, 20],
        [0.4, 0.5],
    ):
        sizes = {"bands": np.array(bands), "length": np.array(length), "rate": np.array(rate)}
        edges = {"low": np.array(low, np.float32), "high": np.array(high * rate, np.float32)}
        yield Case("y = MelWeightMatrix(bands, length, rate, low, high)", sizes | edges)


def crops_and_splits():
    for old, new in itertools.product(LENGTHS, LENGTHS):
        yield Case("y = CenterCropPad<axes = [3]>(x, n)", {"x": row(old), "n": np.int64([new])})
    for parts, length in itertools.product([2, 3, 4], LENGTHS):
        names = ", ".join(f"y{part}" for part in range(parts))
        yield Case(f"{names} = Split<axis = 3, num_outputs = {parts}>(x)", {"x": row(length)})


SWEEPS = [
    resize_to_sizes,
    resize_by_scales,
    resize_keeping_the_aspect_ratio,
    crop_and_resize,
    early_resizing,
    ranges,
    pools,
    convolutions,
    grid_samples,
    regions_of_interest,
    windows_and_frames,
    mel_matrices,
    crops_and_splits,
]


def disagreements(graphexec, backend, cases):
    """Yields each case that ONNX Runtime runs, with what is wrong, or None."""
    for _, group in itertools.groupby(sorted(cases, key=Case.signature), Case.signature):
        group = list(group)
        model = group[0].model().SerializeToString()
        theirs = reference.open_session(model)
        ours = graphexec.InferenceSession(model, providers=[backend])
        for case in group:
            try:
                expected = theirs.run(None, case.feed)
            except Exception:  # ONNX Runtime's errors share no narrower base
                continue
            try:
                for actual, wanted in zip(ours.run(None, case.feed), expected, strict=True):
                    assert_close(actual, wanted, rtol=1e-4, atol=1e-4)
                yield case, None
            except (AssertionError, graphexec.Error) as error:
                yield case, error


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("sweep", SWEEPS, ids=lambda sweep: sweep.__name__)
def test_sizes_and_coordinates_round_as_in_onnx_runtime(graphexec, backend, sweep, whole):
    cases = list(sweep())
    compiles = backend in ("cuda", "webgpu")  # a kernel for most cases
    quick, most = (4, 150) if compiles else (300, len(cases))
    count = most if whole else quick
    sample = random.Random(0).sample(cases, min(count, len(cases)))
    results = list(disagreements(graphexec, backend, sample))
    assert len(results) >= len(sample) // 2
    wrong = [f"{case}: {error}" for case, error in results if error]
    assert not wrong, f"{len(wrong)} of {len(results)} differ, such as {wrong[0]}"
