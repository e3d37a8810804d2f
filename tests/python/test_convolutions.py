"""Convolutions that fusion reshapes, and concatenations that are written in place."""

import numpy as np
import pytest
from harness import make_model, ort_outputs
from test_fusion import Sketch, kinds_of

HALF = {"rtol": 1e-2, "atol": 1e-2}
SINGLE = {"rtol": 1e-3, "atol": 1e-4}
TYPES = pytest.mark.parametrize("dtype", [np.float16, np.float32])


def conv(graph, image, inputs, outputs, kernel=3, stride=1, groups=1, pad=None, rank=2):
    shape = (outputs, inputs // groups, *[kernel] * rank)
    weights = graph.rng.uniform(-1, 1, shape) / np.sqrt(np.prod(shape[1:]))
    return graph.op(
        "Conv",
        image,
        graph.constant(weights),
        graph.weight(outputs),
        group=groups,
        strides=[stride] * rank,
        pads=[kernel // 2 if pad is None else pad] * 2 * rank,
    )


def doubled(graph, image, rank=2):
    return graph.op("Resize", image, "", graph.constant([1, 1] + [2] * rank, np.float32))


def concat(graph, *parts, axis=1):
    return graph.op("Concat", *parts, axis=axis)


def model_of(graph, outputs, is_open=False):
    """With `is_open`, the first input's batch and image sizes are symbols."""
    shape = graph.inputs["input0"].shape
    names = ["batch", shape[1], *[f"side{axis}" for axis in range(len(shape) - 2)]]
    shapes = {"input0": names} if is_open else None
    return make_model(graph.nodes, graph.inputs, outputs, graph.weights, shapes=shapes)


@pytest.fixture(params=["cpu", "webgpu", "cuda"])
def compiling(request, require):
    """Each backend that runs fused kernels."""
    return require(request.param)


@pytest.fixture
def kernels(gx, compiling):
    """kernels(sketch, outputs...) checks the numbers and returns the kind of each launch."""

    def run(graph, *outputs, is_open=False):
        model = model_of(graph, outputs, is_open)
        limits = HALF if graph.dtype == np.float16 else SINGLE
        gx.matches(model, graph.inputs, compiling, "--poison", **limits)
        return kinds_of(gx.plan(model, graph.inputs, "-b", compiling))

    return run


@pytest.fixture
def cuda_kernels(gx, nvrtc):
    def plan(graph, *outputs):
        return kinds_of(gx.plan(model_of(graph, outputs), graph.inputs, "--target", "sm_90"))

    return plan


def check_reach(gx, compiling, graph, result, reach):
    """Only the elements in `reach` may feel the infinities and NaN that the input holds."""
    model = model_of(graph, [result])
    finite = {"input0": np.nan_to_num(graph.inputs["input0"], nan=0, posinf=0, neginf=0)}
    (expected,) = ort_outputs(model, finite)
    (actual,) = gx.exec(model, graph.inputs, "-b", compiling, "--no-fallback")
    np.testing.assert_array_equal(~np.isfinite(actual), reach)
    np.testing.assert_allclose(actual[~reach], expected[~reach], **HALF)
    return actual


# ---- Groups ----


@pytest.mark.parametrize(
    ("dtype", "groups", "inputs", "outputs", "kernel", "stride"),
    [
        (np.float16, 16, 4, 4, 3, 1),
        (np.float32, 8, 8, 8, 3, 2),
        (np.float16, 3, 24, 24, 3, 1),
        (np.float16, 6, 4, 6, 3, 1),
        (np.float32, 8, 3, 2, 3, 1),
        (np.float16, 4, 8, 8, 1, 1),
    ],
)
def test_narrow_groups(kernels, dtype, groups, inputs, outputs, kernel, stride):
    graph = Sketch(dtype)
    image = conv(graph, graph.input(2, 8, 11, 9), 8, groups * inputs, 1)
    image = conv(graph, image, groups * inputs, groups * outputs, kernel, stride, groups)
    kernels(graph, graph.op("Relu", image), is_open=inputs == 4)


def test_narrow_groups_of_a_transposed_convolution(kernels):
    graph = Sketch()
    image, weights = graph.input(2, 32, 7, 6), graph.weight(32, 4, 4, 4)
    kernels(graph, graph.op("ConvTranspose", image, weights, group=8, strides=[2, 2]))


def test_narrow_groups_are_a_matmul_on_cuda(cuda_kernels):
    graph = Sketch(np.float16)
    image = conv(graph, graph.input(2, 64, 14, 14), 64, 64, groups=16)
    assert cuda_kernels(graph, graph.op("Relu", image))[-1] == "matmul"


@TYPES
def test_an_infinity_stays_in_its_group(gx, compiling, dtype):
    graph = Sketch(dtype)
    result = conv(graph, graph.input(2, 64, 12, 12), 64, 64, groups=16)
    graph.inputs["input0"][0, 5, 3, 3] = np.inf
    graph.inputs["input0"][1, 62, 11, 0] = np.nan
    reach = np.zeros((2, 64, 12, 12), bool)
    reach[0, 4:8, 2:5, 2:5] = reach[1, 60:, 10:, :2] = True
    actual = check_reach(gx, compiling, graph, result, reach)
    assert np.isinf(actual[0][reach[0]]).all()


# ---- Few channels ----


@pytest.mark.parametrize(
    ("dtype", "channels", "kernel", "stride", "pad"),
    [
        (np.float16, 3, 7, 2, 3),
        (np.float32, 3, 3, 2, 1),
        (np.float16, 3, 3, 2, 0),
        (np.float16, 3, 6, 2, 2),
        (np.float16, 3, 11, 4, 2),
        (np.float16, 3, 4, 4, 0),
        (np.float32, 1, 7, 7, 1),
    ],
)
def test_a_strided_stem(kernels, dtype, channels, kernel, stride, pad):
    graph = Sketch(dtype)
    image = conv(graph, graph.input(2, channels, 95, 102), channels, 16, kernel, stride, pad=pad)
    kernels(graph, graph.op("Relu", image), is_open=kernel in (3, 4))


@TYPES
def test_an_infinity_reaches_no_further_than_a_stems_window(gx, compiling, dtype):
    graph = Sketch(dtype)
    result = conv(graph, graph.input(1, 3, 96, 96), 3, 16, 7, 2)
    graph.inputs["input0"][0, 1, 20, 40] = -np.inf
    graph.inputs["input0"][0, 2, 61, 61] = np.nan
    reach = np.zeros((1, 16, 48, 48), bool)
    reach[..., 9:12, 19:22] = reach[..., 29:33, 29:33] = True
    check_reach(gx, compiling, graph, result, reach)


@pytest.mark.parametrize(
    ("dtype", "channels"), [(np.float16, 24), (np.float16, 37), (np.float32, 28)]
)
def test_channels_that_fill_no_whole_step(kernels, dtype, channels):
    graph = Sketch(dtype)
    image = conv(graph, graph.input(2, 8, 11, 9), 8, channels, 1)
    kernels(graph, conv(graph, image, channels, 32))


# ---- After upsampling ----


@pytest.mark.parametrize(
    ("dtype", "kernel", "pad", "shape"),
    [
        (np.float16, 3, 1, (2, 16, 9, 11)),
        (np.float32, 3, 0, (2, 16, 9, 11)),
        (np.float32, 5, 2, (2, 16, 9, 11)),
        (np.float32, 2, 1, (2, 16, 9, 11)),
        (np.float32, 3, 3, (2, 16, 70)),
    ],
)
@pytest.mark.parametrize("is_open", [False, True])
def test_a_convolution_of_doubled_pixels(kernels, dtype, kernel, pad, shape, is_open):
    graph = Sketch(dtype)
    rank = len(shape) - 2
    image = conv(graph, graph.input(*shape), 16, 16, 1, rank=rank)
    image = conv(graph, doubled(graph, image, rank), 16, 24, kernel, pad=pad, rank=rank)
    assert kernels(graph, graph.op("Relu", image), is_open=is_open).count("matmul") == 2


def test_weights_whose_sum_overflows_are_not_summed(kernels):
    graph = Sketch(np.float16)
    image = doubled(graph, graph.input(1, 16, 12, 12))
    graph.inputs["input0"] *= np.float16(2**-10)
    weights = graph.constant(np.full((16, 16, 3, 3), 30000))
    kernels(graph, graph.op("Conv", image, weights, pads=[1] * 4))


# ---- Concatenations ----


def dense_block(graph, image, is_nested):
    parts, joined = [image], image
    for index in range(3):
        parts.append(graph.op("LeakyRelu", conv(graph, joined, 32 + 16 * index, 16)))
        joined = concat(graph, joined, parts[-1]) if is_nested else concat(graph, *parts)
    return graph.op("Add", conv(graph, joined, 80, 32), image)


@pytest.mark.parametrize(("dtype", "is_open"), [(np.float16, False), (np.float32, True)])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_dense_block_copies_nothing(kernels, dtype, is_open, is_nested):
    graph = Sketch(dtype)
    image = conv(graph, graph.input(2, 16, 7, 6), 16, 32, 1)
    result = dense_block(graph, dense_block(graph, image, is_nested), is_nested)
    assert kernels(graph, result, is_open=is_open) == ["matmul"] * 9


def test_a_dense_block_copies_an_input_once(kernels):
    graph = Sketch()
    assert kernels(graph, dense_block(graph, graph.input(1, 32, 4, 4), False)).count("map") == 1


def test_a_map_reads_a_dense_block_in_one_piece(gx, compiling):
    graph = Sketch()
    image = conv(graph, graph.input(2, 16, 8, 6), 16, 32, 1)
    parts = [graph.op("AveragePool", image, kernel_shape=[2, 2], strides=[2, 2])]
    for channels in range(32, 32 + 8 * 11, 8):
        scaled = graph.op("Mul", concat(graph, *parts), graph.weight(channels, 1, 1))
        parts.append(conv(graph, graph.op("Relu", scaled), channels, 8, 1))
    model = model_of(graph, parts[-1:])
    gx.matches(model, graph.inputs, compiling, "--poison", **SINGLE)
    assert kinds_of(gx.plan(model, graph.inputs, "-b", compiling)).count("map") == 1 + 11


def test_the_halves_of_a_split_stay_where_they_are(kernels):
    graph = Sketch(np.float16)
    both = conv(graph, graph.input(2, 16, 7, 6), 16, 32, 1)
    first, second = (
        graph.op("Slice", both, *map(graph.integers, (start, start + 16, 1))) for start in (0, 16)
    )
    third = graph.op("Add", conv(graph, second, 16, 16), second)
    result = conv(graph, concat(graph, first, second, third), 48, 16, 1)
    assert kernels(graph, result) == ["matmul"] * 3


def test_a_part_of_two_concatenations_is_copied_into_one(kernels):
    graph = Sketch()
    image = graph.input(2, 16, 7, 6)
    a, b, c = (graph.op("Relu", conv(graph, image, 16, 16, size)) for size in (1, 3, 5))
    results = [conv(graph, concat(graph, *parts), 32, 16) for parts in ((a, b), (a, c), (c, c))]
    assert kernels(graph, *results).count("map") <= 3


def test_norms_and_matmuls_write_into_an_output(kernels):
    graph = Sketch()
    normed = graph.norm(graph.input(3, 5, 96))
    result = concat(graph, normed, graph.dense(normed, 96, 40), axis=2)
    assert kernels(graph, result) == ["row", "matmul"]


def test_check_sees_the_parts_of_a_concatenation(gx, compiling):
    graph = Sketch()
    result = dense_block(graph, conv(graph, graph.input(2, 16, 7, 6), 16, 32, 1), False)
    report = gx.json("check", *gx.stage(model_of(graph, [result]), graph.inputs), "-b", compiling)
    assert report["ok"]
    assert report["values_compared"] == 5 + 3  # the convolutions, and the concatenations


# ---- Gates ----


def gated(graph, rows, is_interleaved):
    both = graph.dense(graph.input(rows, 64), 64, 96)
    bounds = [(0, 96, 1, 2), (1, 96, 1, 2)] if is_interleaved else [(48, 96, 1), (0, 48, 1)]
    gate, value = (graph.op("Slice", both, *map(graph.integers, limits)) for limits in bounds)
    return graph.op("Mul", graph.op("Gelu", gate), value)


@pytest.mark.parametrize(("rows", "is_interleaved"), [(2, False), (70, False), (70, True)])
def test_a_gate_from_one_matmul(kernels, rows, is_interleaved):
    graph = Sketch(np.float16)
    kernels(graph, gated(graph, rows, is_interleaved))


def test_a_gate_from_one_matmul_is_its_epilogue_on_cuda(cuda_kernels):
    graph = Sketch(np.float16)
    assert cuda_kernels(graph, gated(graph, 70, False)) == ["matmul"]
