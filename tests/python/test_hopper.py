"""Each form of Hopper's persistent GEMM and flash attention, forced on small ragged sizes."""

import numpy as np
import pytest
from harness import make_model
from onnx import helper

from models import reference


@pytest.fixture(params=["runs", "compiles"])
def run(request, gx, monkeypatch):
    """run(wish, model, inputs) gives the first output on a GPU, or None after just compiling."""
    compiles = request.param == "compiles"
    request.getfixturevalue("nvrtc") if compiles else request.getfixturevalue("require")("cuda")

    def run(wish, model, inputs, *arguments):
        monkeypatch.setenv("GX_CUDA_CONFIG", wish)
        arguments = ["-b", "cuda", "--no-fallback", *arguments]
        plan = gx.plan(model, inputs, *arguments, "--target", "sm_90")
        assert any(set(wish.split()) <= set(step["config"].split()) for step in plan["steps"])
        return None if compiles else gx.exec(model, inputs, *arguments, "--poison")[0]

    return run


def assert_near(actual, exact, limit):
    """Each element, relative to its own size and to the usual one."""
    if actual is None:
        return
    finite = np.isfinite(exact)
    usual = np.sqrt(np.mean(exact[finite].astype(np.float64) ** 2))
    np.testing.assert_allclose(actual, exact, rtol=limit, atol=limit * usual)


LIMITS = {np.float16: 2e-3, np.float32: 5e-6}


def normal(rng, dtype, *shape):
    return rng.standard_normal(shape).astype(dtype)


def open_axes(model, **axes):
    for value in model.graph.input:
        for axis in axes.get(value.name, ()):
            value.type.tensor_type.shape.dim[axis].dim_param = f"size{axis}"
    return model


@pytest.mark.parametrize(
    ("wish", "dtype", "rows", "depth", "columns"),
    [
        ("rows=128 columns=256 pingpong=0 multicast=2 left_tma=1", np.float16, 9100, 200, 800),
        ("rows=128 columns=128 pingpong=1 multicast=1 right_tma=1", np.float16, 20001, 72, 416),
        ("rows=64 columns=192 pingpong=1 multicast=2", np.float16, 15000, 400, 384),
        ("rows=256 columns=96 pingpong=0 split_k=1 right_tma=0", np.float16, 700, 64, 203),
        ("rows=192 columns=192 split_k=1", np.float16, 13000, 136, 384),
        ("rows=128 columns=160 split_k=3", np.float16, 300, 1000, 324),
        ("rows=128 columns=128 multicast=2", np.float32, 9000, 300, 384),
        ("rows=256 columns=64 split_k=2", np.float32, 500, 4100, 70),
        ("rows=128 columns=192 presplit=1 multicast=2", np.float32, 1100, 300, 400),
        ("rows=256 columns=64 defers=1 split_k=2", np.float32, 1100, 1000, 80),
        ("rows=128 columns=128 stream_k=1 multicast=2", np.float32, 1100, 1000, 400),
    ],
)
def test_persistent_gemm(run, rng, wish, dtype, rows, depth, columns):
    inputs = {"x": normal(rng, dtype, rows, depth), "r": normal(rng, dtype, rows, columns)}
    weights = {"w": normal(rng, dtype, depth, columns), "b": normal(rng, dtype, columns)}
    nodes = [
        helper.make_node("Gemm", ["x", "w", "b"], ["p"]),
        helper.make_node("Add", ["p", "r"], ["y"]),
    ]
    model = open_axes(make_model(nodes, inputs, initializers=weights), x=[0], r=[0])
    exact = inputs["x"].astype(np.float64) @ weights["w"] + weights["b"] + inputs["r"]
    assert_near(run(f"persistent_gemm {wish}", model, inputs), exact, LIMITS[dtype])


def test_stream_k_follows_whole_tiles(run, rng):
    """Of two waves and more. Small whole numbers have exact sums."""
    x, w = (np.rint(9 * normal(rng, np.float32, *shape)) for shape in ((18000, 100), (100, 192)))
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    model = open_axes(make_model([node], {"x": x}, initializers={"w": w}), x=[0])
    assert_near(run("rows=192 columns=64 stream_k=1 multicast=1", model, {"x": x}), x @ w, 0)


def test_batches_of_two_inputs(run, rng):
    inputs = {"a": normal(rng, np.float16, 70, 150, 96), "b": normal(rng, np.float16, 70, 160, 96)}
    node = helper.make_node("Einsum", ["a", "b"], ["y"], equation="bik,bjk->bij")
    model = open_axes(make_model([node], inputs), a=[0], b=[0])
    exact = inputs["a"].astype(np.float64) @ inputs["b"].swapaxes(1, 2)
    wish = "persistent_gemm columns=128 pingpong=1 left_tma=1 right_tma=1"
    assert_near(run(wish, model, inputs), exact, LIMITS[np.float16])


@pytest.mark.parametrize(
    "wish", ["persistent_gemm presplit=0", "presplit=1 defers=1", "gemm wgmma=1 split_k=2"]
)
def test_float32_keeps_its_range(run, rng, wish):
    """Rows and columns of any size, a row of mixed sizes, and values that are not finite."""
    x, w = normal(rng, np.float32, 1130, 256), normal(rng, np.float32, 256, 64)
    x[:60] *= np.logspace(-25, 25, 60, dtype=np.float32)[:, None]
    w[:, :8] *= np.logspace(-8, 8, 8, dtype=np.float32)
    x[60, :2], w[:, 8], w[1, 8] = (1e25, 1e-30), 0, 1.2345678
    x[61], x[61, 0], w[0, :8], w[0, 9:] = 0, np.finfo(np.float32).max, 0, 0.7654321
    x[62, 5], x[63, 5], x[64, 5] = np.inf, -np.inf, np.nan
    w[7, 62], w[8, 63] = np.inf, np.nan
    model = make_model(
        [helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, initializers={"w": w}
    )
    actual = run(wish, model, {"x": x})
    if actual is not None:
        with np.errstate(invalid="ignore"):
            exact = x.astype(np.float64) @ w
            size = np.abs(x).astype(np.float64) @ np.abs(w)
        finite = np.isfinite(exact)
        np.testing.assert_array_equal(actual[~finite], exact[~finite])
        assert (np.abs(actual[finite] - exact[finite]) <= 3e-6 * size[finite]).all()


@pytest.mark.parametrize(
    ("wish", "dtype", "op", "image", "kernel", "attributes"),
    [
        (
            "rows=256 tile_width=16 pingpong=0 multicast=2",
            np.float16,
            "Conv",
            (9, 128, 61, 70),
            (128, 128, 3, 3),
            {"pads": [1] * 4},
        ),
        (
            "rows=128 tile_width=8 pingpong=1",
            np.float16,
            "Conv",
            (12, 96, 50, 45),
            (40, 96, 3, 5),
            {"dilations": [2, 1]},
        ),
        (
            "rows=384 tile_width=24",
            np.float16,
            "Conv",
            (2, 48, 40, 40),
            (3, 48, 3, 3),
            {"pads": [1, 0, 2, 1]},
        ),
        (
            "rows=128 tile_width=128",
            np.float16,
            "Conv",
            (2, 32, 3000),
            (32, 32, 7),
            {"dilations": [5], "pads": [15, 15]},
        ),
        (
            "rows=128 tile_width=16 split_k=2",
            np.float16,
            "Conv",
            (1, 96, 5, 14, 18),
            (64, 96, 3, 3, 3),
            {"pads": [1] * 6},
        ),
        (
            "rows=128 tile_width=8",
            np.float16,
            "Conv",
            (3, 128, 30, 30),
            (128, 32, 3, 3),
            {"group": 4},
        ),
        (
            "rows=128 tile_width=8",
            np.float16,
            "ConvTranspose",
            (2, 64, 30, 30),
            (64, 32, 4, 4),
            {"strides": [2, 2]},
        ),
        (
            "rows=128 tile_width=0 multicast=2",
            np.float16,
            "Conv",
            (8, 72, 61, 61),
            (256, 72, 3, 3),
            {"strides": [2, 2]},
        ),
        (
            "rows=128 tile_width=16",
            np.float32,
            "Conv",
            (4, 40, 33, 47),
            (96, 40, 3, 3),
            {"pads": [1] * 4},
        ),
    ],
)
def test_convolutions(run, rng, wish, dtype, op, image, kernel, attributes):
    x, w = normal(rng, dtype, *image), normal(rng, dtype, *kernel)
    nodes = [
        helper.make_node(op, ["x", "w"], ["c"], **attributes),
        helper.make_node("Neg", ["c"], ["y"]),
    ]
    wide = {"x": x.astype(np.float32)}
    peer = make_model(nodes, wide, initializers={"w": w.astype(np.float32)})
    (exact,) = reference.open_session(peer.SerializeToString()).run(None, wide)
    model = open_axes(make_model(nodes, {"x": x}, initializers={"w": w}), x=[0, 2])
    assert_near(run(f"persistent_gemm {wish}", model, {"x": x}), exact, LIMITS[dtype])


def attend(q, k, v, bias):
    repeats = q.shape[1] // k.shape[1]
    k, v = (each.repeat(repeats, 1).astype(np.float32) for each in (k, v))
    scores = q.astype(np.float32) @ k.swapaxes(2, 3) / np.float32(q.shape[3] ** 0.5) + bias
    weights = np.exp(scores - scores.max(3, keepdims=True))
    return weights / weights.sum(3, keepdims=True) @ v


@pytest.mark.parametrize(
    ("wish", "heads", "queries", "keys", "depth", "width", "mask"),
    [
        ("queries=192 keys=128 overlaps=0 tma=1", 48, 700, 333, 64, 64, "none"),
        ("queries=128 keys=128 overlaps=1 tma=1", 40, 600, 600, 128, 128, "causal"),
        ("queries=128 keys=64 overlaps=1 tma=0", 4, 300, 300, 256, 256, "causal"),
        ("queries=192 keys=96 overlaps=1", 8, 200, 77, 40, 40, "bias"),
        ("queries=128 keys=96", 8, 520, 520, 80, 160, "window"),
        ("queries=64 keys=64", 600, 49, 49, 32, 32, "bias"),
        ("queries=128 keys=128 tma=1", 6, 400, 400, 64, 64, "holes"),
        ("queries=128 keys=128", 4, 256, 512, 72, 36, "sharp"),
    ],
)
def test_flash_attention(run, rng, wish, heads, queries, keys, depth, width, mask):
    shapes = {
        "q": (heads, queries, depth),
        "k": (heads // 2, keys, depth),
        "v": (heads // 2, keys, width),
    }
    inputs = {name: normal(rng, np.float16, 1, *shape) for name, shape in shapes.items()}
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    bias = np.where(ahead > 0, -np.inf, 0).astype(np.float32) if mask == "causal" else np.float32(0)
    if mask == "sharp":
        inputs["q"] *= np.logspace(0, 2.5, queries, dtype=np.float16)[:, None]
    elif mask == "bias":
        bias = inputs["m"] = normal(rng, np.float16, queries, keys)
    elif mask in ("window", "holes"):
        seen = abs(ahead) <= 70
        if mask == "holes":
            seen[:150] &= rng.random((150, keys)) < 0.7
        bias = inputs["m"] = np.where(seen, 0, -65504).astype(np.float16)
    node = helper.make_node("Attention", list(inputs), ["y"], is_causal=int(mask == "causal"))
    actual = run(f"flash_attention {wish}", make_model([node], inputs, opset=23), inputs)
    assert_near(actual, attend(inputs["q"], inputs["k"], inputs["v"], bias), 5e-3)


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "size"),
    [(np.float16, 7, 900, 256), (np.float16, 150, 150, 192), (np.float32, 300, 170, 256)],
)
def test_wide_heads_without_flash_attention(run, rng, dtype, queries, keys, size):
    lengths = {"q": queries, "k": keys, "v": keys}
    inputs = {name: normal(rng, dtype, 2, 8, length, size) for name, length in lengths.items()}
    model = make_model([helper.make_node("Attention", list(inputs), ["y"])], inputs, opset=23)
    limit = 5e-3 if dtype == np.float16 else 2e-5
    assert_near(run("attention", model, inputs), attend(*inputs.values(), np.float32(0)), limit)
