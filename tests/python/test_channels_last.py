"""Windows, norms and pools on channels-last images, at sizes that reach CUDA's kernels for them.

Images come and go through a Transpose, so they lie as they do between two convolutions.
"""

import numpy as np
import pytest
from harness import make_model
from onnx import helper


def node(op, inputs, output="out", **attributes):
    return helper.make_node(op, inputs.split(), [output], **attributes)


def channels_last(nodes, image, weights=None, is_open=False):
    """A model in which `nodes` make "out" of "image", and its inputs."""
    spatial = list(range(1, image.ndim - 1))
    nodes = [
        node("Transpose", "x", "image", perm=[0, image.ndim - 1, *spatial]),
        *nodes,
        node("Transpose", "out", "y", perm=[0, *[axis + 1 for axis in spatial], 1]),
    ]
    sizes = [f"size{axis}" for axis in range(image.ndim - 1)]
    shapes = {"x": [*sizes, image.shape[-1]]} if is_open else None
    return make_model(nodes, {"x": image}, ("y",), weights, shapes=shapes), {"x": image}


def depthwise(rng, shape, kernel, dtype=np.float16, is_open=False, multiplier=1, **attributes):
    channels = shape[-1] * multiplier
    weights = {
        "w": (rng.standard_normal((channels, 1, *kernel)) / np.sum(kernel)).astype(dtype),
        "b": rng.standard_normal(channels).astype(dtype),
    }
    dilations = attributes.get("dilations", [1] * len(kernel))
    pads = [size // 2 * step for size, step in zip(kernel, dilations, strict=True)] * 2
    nodes = [
        node("Conv", "image w b", "sums", group=shape[-1], pads=pads, **attributes),
        node("Sigmoid", "sums", "gate"),
        node("Mul", "sums gate"),
    ]
    return channels_last(nodes, rng.standard_normal(shape).astype(dtype), weights, is_open)


WINDOWS = {
    "3x3": ((4, 32, 32, 64), (3, 3), {}),
    "5x5 ragged": ((3, 19, 23, 208), (5, 5), {"dtype": np.float32}),
    "7x7": ((8, 14, 14, 192), (7, 7), {}),
    "13x13": ((2, 20, 20, 168), (13, 13), {}),
    "3x3 strided": ((4, 45, 45, 96), (3, 3), {"strides": [2, 2]}),
    "5x5 strided": ((4, 56, 56, 48), (5, 5), {"strides": [2, 2]}),
    "dilated": ((2, 33, 35, 128), (3, 3), {"dilations": [2, 3]}),
    "1-D": ((2, 301, 256), (31,), {}),
    "long 1-D": ((2, 301, 256), (75,), {}),
    "strip": ((2, 40, 40, 96), (11, 1), {}),
    "3-D": ((1, 9, 20, 20, 40), (3, 3, 3), {}),
    "odd channels": ((2, 60, 61, 21), (3, 3), {}),
    "multiplier": ((2, 40, 40, 24), (3, 3), {"multiplier": 2}),
    "open": ((3, 21, 27, 64), (5, 5), {"is_open": True}),
    "open and narrow": ((3, 21, 5, 64), (3, 3), {"is_open": True}),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_depthwise_convolution(gx, gpu, rng, name):
    shape, kernel, options = WINDOWS[name]
    gx.matches(*depthwise(rng, shape, kernel, **options), gpu)


def test_a_sum_of_windows_of_several_sizes(gx, gpu, rng):
    image = rng.standard_normal((4, 30, 30, 80), np.float32)
    weights = {
        f"w{size}": rng.standard_normal((80, 1, size, size), np.float32) / size for size in (3, 5)
    }
    nodes = [
        node("Conv", "image w3", "small", group=80, pads=[1] * 4),
        node("Conv", "image w5", "large", group=80, pads=[2] * 4),
        node("MaxPool", "image", "peaks", kernel_shape=[7, 1], pads=[3, 0, 3, 0]),
        node("Sum", "small large peaks"),
    ]
    gx.matches(*channels_last(nodes, image, weights), gpu)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(("size", "stride"), [(3, 2), (5, 1)])
def test_overlapping_pool(gx, gpu, rng, op, size, stride):
    image = rng.standard_normal((4, 45, 51, 64)).astype(np.float16) - 3
    window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
    gx.matches(*channels_last([node(op, "image", **window)], image), gpu)


def test_an_infinity_reaches_only_its_windows(gx, gpu, rng):
    model, inputs = depthwise(rng, (4, 32, 30, 72), (3, 3), np.float32)
    inputs["x"][1, 0, -1] = inputs["x"][2, 7, 8] = np.inf
    (result,) = gx.exec(model, inputs, "-b", gpu)
    assert np.count_nonzero(~np.isfinite(result)) == (4 + 9) * 72


# ---- Norms ----

EPSILON = 1e-5


def standardised(image, groups):
    wide = image.astype(np.float64).reshape(len(image), -1, groups, image.shape[-1] // groups)
    centered = wide - wide.mean(axis=(1, 3), keepdims=True)
    variance = np.mean(centered**2, axis=(1, 3), keepdims=True)
    return (centered / np.sqrt(variance + EPSILON)).reshape(image.shape)


def group_norm(rng, image, groups, spelling="instance", is_open=False):
    """A group norm and SiLU, its inputs, and its result in float64."""
    channels, dtype = image.shape[-1], image.dtype
    scale, bias = rng.uniform(0.5, 1.5, (2, channels)).astype(dtype)
    weights = {"scale": scale.reshape(-1, 1, 1), "bias": bias.reshape(-1, 1, 1)}
    weights["by_group"] = np.array([0, groups, -1])
    if spelling == "instance":
        weights |= {"ones": np.ones(groups, dtype), "zeros": np.zeros(groups, dtype)}
        middle = [node("InstanceNormalization", "rows ones zeros", "plain", epsilon=EPSILON)]
    else:
        weights |= {"last": np.array([2]), "epsilon": np.array(EPSILON, dtype)}
        middle = [
            node("ReduceMean", "rows last", "mean"),
            node("Sub", "rows mean", "centered"),
            node("Mul", "centered centered", "squares"),
            node("ReduceMean", "squares last", "variance"),
            node("Add", "variance epsilon", "padded"),
            node("Sqrt", "padded", "deviation"),
            node("Div", "centered deviation", "plain"),
        ]
    nodes = [
        node("Reshape", "image by_group", "rows"),
        *middle,
        node("Shape", "image", "shape"),
        node("Reshape", "plain shape", "unscaled"),
        node("Mul", "unscaled scale", "scaled"),
        node("Add", "scaled bias", "normed"),
    ]
    if spelling == "operator":
        weights = {"scale": scale, "bias": bias}
        nodes = [node("GroupNormalization", "image scale bias", "normed", num_groups=groups)]
    nodes += [node("Sigmoid", "normed", "gate"), node("Mul", "normed gate")]
    normed = standardised(image, groups) * scale + bias
    expected = (normed / (1 + np.exp(-normed))).astype(dtype)
    return *channels_last(nodes, image, weights, is_open), [expected]


def uneven_image(rng, shape, dtype):
    """Its mean differs by channel and drifts down the rows, so that no two partials are alike."""
    drift = np.linspace(-2, 2, shape[1]).reshape(-1, 1, 1)
    return (rng.standard_normal(shape) + rng.standard_normal(shape[-1]) + drift).astype(dtype)


NORMS = {
    "groups of 10": ((2, 32, 32, 320), 32, np.float16),
    "groups of 4, ragged": ((2, 37, 41, 128), 32, np.float32),
    "groups of 3": ((1, 67, 67, 63), 21, np.float32),
    "groups of 20 in registers": ((2, 16, 16, 640), 32, np.float16),
    "groups of 40 in registers": ((2, 16, 20, 1280), 32, np.float16),
    "long groups": ((1, 130, 130, 16), 4, np.float16),
    "one group": ((2, 45, 47, 128), 1, np.float32),
    "instances": ((2, 50, 50, 64), 64, np.float32),
    "instances in registers": ((8, 14, 14, 96), 96, np.float16),
}


@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("spelling", ["instance", "operator", "by hand"])
@pytest.mark.parametrize("name", NORMS)
def test_group_norm(gx, gpu, rng, name, spelling, is_open):
    shape, groups, dtype = NORMS[name]
    image = uneven_image(rng, shape, dtype)
    model, inputs, expected = group_norm(rng, image, groups, spelling, is_open)
    gx.matches(model, inputs, gpu, expected=expected)


def test_a_variance_survives_a_large_mean_and_an_outlier(gx, gpu, rng):
    image = (1000 + rng.standard_normal((2, 48, 48, 80))).astype(np.float32)
    image[1, 0, 0] += 100
    model, inputs, expected = group_norm(rng, image, 8)
    gx.matches(model, inputs, gpu, expected=expected, atol=5e-4)


def test_group_norm_of_a_concat(gx, gpu, rng):
    image = uneven_image(rng, (2, 32, 32, 160), np.float16)
    weights = {"scale": np.ones(320, np.float16), "bias": np.zeros(320, np.float16)}
    nodes = [
        node("Relu", "image", "positive"),
        node("Concat", "image positive", "both", axis=1),
        node("GroupNormalization", "both scale bias", num_groups=32),
    ]
    expected = standardised(np.concatenate([image, np.maximum(image, 0)], axis=-1), 32)
    gx.matches(*channels_last(nodes, image, weights), gpu, expected=[expected.astype(np.float16)])


@pytest.mark.parametrize("spelling", ["instance", "operator", "by hand"])
@pytest.mark.parametrize(
    ("shape", "groups"), [((2, 64, 64, 320), 32), ((1, 256, 256, 128), 32), ((2, 64, 64, 256), 1)]
)
def test_cuda_reads_an_image_once_for_both_statistics(gx, nvrtc, rng, shape, groups, spelling):
    model = group_norm(rng, np.zeros(shape, np.float16), groups, spelling)[0]
    plan = gx.run("plan", *gx.stage(model), "-b", "cuda", "--target", "sm_90").stdout
    assert plan.count("[column") == plan.count("team=32 lanes=8 steps=8") == 1
    assert plan.count("[row") == 1


def test_cuda_keeps_a_norm_of_embeddings_in_one_kernel(gx, nvrtc, rng):
    inputs = {"ids": rng.integers(0, 50, (8, 128))}
    weights = {"table": np.ones((50, 2048), np.float16), "scale": np.ones(2048, np.float16)}
    nodes = [node("Gather", "table ids", "rows"), node("LayerNormalization", "rows scale", "y")]
    staged = gx.stage(make_model(nodes, inputs, ("y",), weights), inputs)
    assert "1 launch " in gx.run("plan", *staged, "-b", "cuda", "--target", "sm_90").stdout


# ---- Reductions ----


@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool"])
@pytest.mark.parametrize(
    "shape",
    [(4, 56, 56, 32), (3, 43, 47, 50), (32, 14, 14, 120), (8, 28, 28, 96), (32, 36, 36, 136)],
)
def test_global_pool(gx, gpu, rng, shape, op, is_open):
    image = uneven_image(rng, shape, np.float16) - 8
    fold = np.mean if op == "GlobalAveragePool" else np.max
    expected = fold(image.astype(np.float64), axis=(1, 2), keepdims=True).astype(np.float16)
    model, inputs = channels_last([node(op, "image")], image, is_open=is_open)
    gx.matches(model, inputs, gpu, expected=[expected], rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_sums_down_long_columns(gx, gpu, rng, dtype):
    inputs = {"x": rng.integers(-9, 10, (20_011, 24)).astype(dtype)}
    model = make_model([node("ReduceSum", "x axes", "y")], inputs, ("y",), {"axes": [0]})
    gx.matches(model, inputs, gpu, expected=[inputs["x"].sum(axis=0, keepdims=True, dtype=dtype)])


@pytest.mark.parametrize("length", [5, 150, 1500])
def test_softmax_down_columns(gx, gpu, rng, length):
    inputs = {"x": 3 * rng.standard_normal((2, length, 520), np.float32)}
    gx.matches(make_model([node("Softmax", "x", "y", axis=1)], inputs), inputs, gpu, atol=1e-9)


@pytest.mark.parametrize("shape", [(12_001, 96), (3301, 320), (1100, 1000), (3, 16_384)])
def test_layer_norm_of_many_or_long_rows(gx, gpu, rng, shape):
    inputs = {"x": rng.standard_normal(shape).astype(np.float16)}
    weights = {name: rng.standard_normal(shape[1]).astype(np.float16) for name in ("scale", "bias")}
    norm = node("LayerNormalization", "x scale bias", "y")
    gx.matches(make_model([norm], inputs, ("y",), weights), inputs, gpu)
