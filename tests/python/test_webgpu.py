"""WebGPU at its limits: large grids, many bindings, large tensors and long loops."""

import numpy as np
import pytest
from harness import ROOT, make_model
from onnx.helper import make_node

# More elements than 65,535 workgroups of 256 threads have, and more channels than one grid axis.
# The sizes are odd where they can be, so that no thread takes several elements.
MANY_ELEMENTS = (12, 1183, 1183)
MANY_CHANNELS = (65548, 3, 3)


@pytest.fixture
def webgpu(require):
    return require("webgpu")


@pytest.fixture
def plain(webgpu, monkeypatch):
    """The backend on a device with the default limits, tiled as for a GPU."""
    monkeypatch.setenv("GX_WEBGPU_LIMITS", "default")
    return webgpu


@pytest.fixture(params=["webgpu", "plain"])
def either(request):
    return request.getfixturevalue(request.param)


def whole(rng, shape, dtype):
    """Small whole numbers, whose sums are exact in any order and in float16."""
    return rng.integers(-3, 4, shape, dtype=np.int8).astype(dtype)


def relu(rng, dtype, channels, height, width):
    x = whole(rng, (1, channels + 1, height, width), dtype)
    return [make_node("Relu", ["x"], ["y"])], x, {}


def bias_add(rng, dtype, channels, height, width):
    x = whole(rng, (height * width, channels + 1), dtype)
    return [make_node("Add", ["x", "b"], ["y"])], x, {"b": whole(rng, channels + 1, dtype)}


def pixel_shuffle(rng, dtype, channels, height, width):
    x = whole(rng, (1, channels * 9, -(-height // 3), -(-width // 3)), dtype)
    return [make_node("DepthToSpace", ["x"], ["y"], blocksize=3, mode="DCR")], x, {}


def channel_repeat(rng, dtype, channels, height, width):
    nodes = [
        make_node("Unsqueeze", ["x", "axis"], ["raised"]),
        make_node("Expand", ["raised", "repeats"], ["repeated"]),
        make_node("Reshape", ["repeated", "shape"], ["y"]),
    ]
    sizes = {"axis": [2], "repeats": [1, 1, 2, 1, 1], "shape": [1, channels, height, width]}
    return nodes, whole(rng, (1, channels // 2, height, width), dtype), sizes


def dense_convolution(rng, dtype, channels, height, width):
    node = make_node("Conv", ["x", "w", "b"], ["y"], pads=[1, 1, 1, 1])
    weights = {"w": whole(rng, (channels, 2, 3, 3), dtype), "b": whole(rng, channels, dtype)}
    return [node], whole(rng, (1, 2, height, width), dtype), weights


def depthwise_convolution(rng, dtype, channels, height, width):
    node = make_node("Conv", ["x", "w"], ["y"], pads=[1, 1, 1, 1], group=channels)
    weights = {"w": whole(rng, (channels, 1, 3, 3), dtype)}
    return [node], whole(rng, (1, channels, height, width), dtype), weights


def grouped_pointwise_convolution(rng, dtype, channels, height, width):
    node = make_node("Conv", ["x", "w"], ["y"], group=2)
    weights = {"w": whole(rng, (channels, 3, 1, 1), dtype)}
    return [node], whole(rng, (1, 6, height, width), dtype), weights


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("size", [MANY_ELEMENTS, MANY_CHANNELS], ids=["elements", "channels"])
@pytest.mark.parametrize(
    "build",
    [
        relu,
        bias_add,
        pixel_shuffle,
        channel_repeat,
        dense_convolution,
        depthwise_convolution,
        grouped_pointwise_convolution,
    ],
)
def test_large_tensors_are_finished_to_the_last_element(gx, webgpu, rng, build, size, dtype):
    if gx.sanitized and dtype == np.float16:
        pytest.skip("slow under the sanitizers, and float32 runs the same host code")
    nodes, x, constants = build(rng, dtype, *size)
    model = make_model(nodes, {"x": x}, initializers=constants)
    (y,) = gx.matches(model, {"x": x}, webgpu, rtol=0, atol=0)
    assert y.size > 65535 * 256 or y.shape[1] > 65535


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_matmul_may_have_more_columns_than_a_grid_axis(gx, either, rng, dtype):
    x, w = whole(rng, (5, 24), dtype), whole(rng, (24, 70001), dtype)
    model = make_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, initializers={"w": w})
    gx.matches(model, {"x": x}, either, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_concat_of_100_inputs_fits_eight_bindings(gx, plain, rng, dtype):
    inputs = {f"x{k}": whole(rng, (3, 1 + k % 4), dtype) for k in range(100)}
    model = make_model([make_node("Concat", list(inputs), ["y"], axis=1)], inputs)
    gx.matches(model, inputs, plain, rtol=0, atol=0)


@pytest.mark.parametrize("operator", ["Sum", "Max", "Einsum"])
def test_an_operator_on_12_inputs_fits_eight_bindings(gx, plain, rng, operator):
    inputs = {f"x{k}": rng.integers(1, 3, (3, 5)).astype(np.float32) for k in range(12)}
    equation = {"equation": ",".join(["ij"] * 12) + "->ij"} if operator == "Einsum" else {}
    model = make_model([make_node(operator, list(inputs), ["y"], **equation)], inputs)
    gx.matches(model, inputs, plain, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_sum_of_20_million_elements_outlasts_the_loop_limit(gx, either, dtype):
    x = np.zeros(20_000_001, dtype)
    x[::10_000] = 1
    model = make_model([make_node("ReduceSum", ["x"], ["y"])], {"x": x})
    gx.matches(model, {"x": x}, either, expected=[np.array([2001], dtype)], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_200_mib_weight_spans_two_bindings(gx, plain, rng, dtype):
    width = 2048 // np.dtype(dtype).itemsize
    table = whole(rng, (102400, width), dtype)
    rows = np.array([0, 65535, 65536, 102399])
    nodes = [
        make_node("Gather", ["table", "rows"], ["picked"]),
        make_node("Gemm", ["picked", "table"], ["y"], transB=1),
    ]
    model = make_model(nodes, {"rows": rows}, initializers={"table": table})
    expected = table[rows].astype(np.float32) @ table.astype(np.float32).T
    gx.matches(model, {"rows": rows}, plain, expected=[expected.astype(dtype)], rtol=0, atol=0)


def test_a_tensor_larger_than_any_buffer_is_declined_with_the_reason(gx, plain):
    x = np.ones(1, np.float32)
    node = make_node("Expand", ["x", "shape"], ["y"])
    model = make_model([node], {"x": x}, initializers={"shape": [70_000_000]})
    (placed,) = gx.plan(model, {"x": x}, "-b", plain)["nodes"]
    assert placed["backend"] == "cpu_ref"
    assert "268435456" in placed["declined"][0]["reason"]


def test_float64_is_declined_with_the_reason(gx, webgpu):
    x = np.array([1.0, 2.0])
    model = make_model([make_node("Sqrt", ["x"], ["y"])], {"x": x})
    (placed,) = gx.plan(model, {"x": x}, "-b", webgpu)["nodes"]
    assert placed["declined"] == [{"backend": "webgpu", "reason": "WGSL has no 64-bit floats"}]
    gx.matches(model, {"x": x}, webgpu, fallback=True)


def test_drivers_do_not_simplify_float_arithmetic(gx, either, rng):
    x = rng.uniform(-100, 100, 999).astype(np.float32)
    x[:4] = [np.inf, -np.inf, np.nan, 1e30]
    zero, large, small = np.float32([0, 12582912, 1e-20])
    nodes = [
        make_node("Mul", ["x", "zero"], ["times_zero"]),
        make_node("Sub", ["x", "x"], ["less_itself"]),
        make_node("Add", ["x", "large"], ["raised"]),
        make_node("Sub", ["raised", "large"], ["rounded"]),
        make_node("Div", ["x", "small"], ["overflowed"]),
        make_node("Mul", ["overflowed", "small"], ["restored"]),
        make_node("Sqrt", ["x"], ["root"]),
        make_node("Mul", ["root", "root"], ["square"]),
    ]
    outputs = ["times_zero", "less_itself", "rounded", "restored", "square"]
    model = make_model(nodes, {"x": x}, outputs, {"zero": zero, "large": large, "small": small})
    with np.errstate(all="ignore"):
        expected = [x * zero, x - x, x + large - large, x / small * small, np.sqrt(x) ** 2]
    gx.matches(model, {"x": x}, either, expected=expected, rtol=1e-6, atol=0)


def test_exact_quotients_are_exact(gx, either):
    divisors = np.arange(1, 200, dtype=np.float32)
    inputs = {"x": np.outer(divisors, divisors), "divisors": divisors}
    nodes = [make_node("Div", ["x", "divisors"], ["y"]), make_node("Div", ["x", "by"], ["z"])]
    model = make_model(nodes, inputs, ["y", "z"], {"by": np.float32(41)})
    y, z = gx.matches(model, inputs, either)
    assert (y == divisors[:, None]).all()
    assert (z[40] == divisors).all()


def test_every_quotient_is_correctly_rounded(gx, either, rng):
    inputs = {name: rng.integers(0, 2**32, 200_000, np.uint32).view(np.float32) for name in "xz"}
    special = np.float32([0, -0.0, 1, 3, 2e-38, 3e38, -np.inf, np.nan])
    inputs["x"][:64], inputs["z"][:64] = np.repeat(special, 8), np.tile(special, 8)
    with np.errstate(all="ignore"):
        tiny = np.finfo(np.float32).tiny
        for values in inputs.values():
            values[(values != 0) & (np.abs(values) < tiny)] = 7
        expected = inputs["x"] / inputs["z"]
    (y,) = gx.exec(make_model([make_node("Div", ["x", "z"], ["y"])], inputs), inputs, "-b", either)
    is_subnormal = np.abs(expected) <= tiny
    np.testing.assert_array_equal(y[~is_subnormal], expected[~is_subnormal])
    assert (np.abs(y[is_subnormal]) <= tiny).all()


def test_float16_is_rounded_to_nearest_even_at_every_boundary(gx, webgpu):
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + np.minimum(halves[1:], 65536)) / 2
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    inputs = {"x": np.concatenate([x, -x, np.float32([np.nan, 3e38])])}
    model = make_model([make_node("Cast", ["x"], ["y"], to=10)], inputs)
    with np.errstate(over="ignore"):
        expected = [inputs["x"].astype(np.float16)]
    gx.matches(model, inputs, webgpu, expected=expected, rtol=0, atol=0)


def attention_model(inputs, zeroes_empty_rows):
    nodes = [
        make_node("MatMul", ["q", "k"], ["products"]),
        make_node("Add", ["products", "mask"], ["scores"]),
        make_node("Softmax", ["scores"], ["weights"]),
    ]
    if zeroes_empty_rows:
        nodes.append(make_node("IsNaN", ["weights"], ["is_nan"]))
        nodes.append(make_node("Where", ["is_nan", "zero", "weights"], ["kept"]))
    nodes.append(make_node("MatMul", [nodes[-1].output[0], "v"], ["y"]))
    return make_model(nodes, inputs, initializers={"zero": np.float32(0)})


@pytest.mark.parametrize("zeroes_empty_rows", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width"), [(1, 300, 64, 64), (7, 129, 10, 7), (18, 5, 32, 200)]
)
def test_attention_handles_masked_rows_and_ragged_edges(
    gx, either, rng, queries, keys, depth, width, zeroes_empty_rows
):
    shapes = {"q": (3, queries, depth), "k": (3, depth, keys), "v": (3, keys, width)}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    inputs["mask"] = np.zeros((3, queries, keys), np.float32)
    inputs["mask"][0, :, : keys - 2] = -np.inf
    inputs["mask"][1, 0] = -np.inf
    inputs["mask"][2, 0] = np.finfo(np.float32).min
    gx.matches(attention_model(inputs, zeroes_empty_rows), inputs, either)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(3, 1100, 37), (45, 150, 70)])
def test_matmuls_for_a_gpu_are_right_up_to_their_edges(gx, plain, rng, rows, depth, columns):
    x, w = whole(rng, (rows, depth), np.float32), whole(rng, (depth, columns), np.float32)
    model = make_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, initializers={"w": w})
    gx.matches(model, {"x": x}, plain, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["bert-tiny-random-torchscript", "resnet-tiny-random-dynamo"])
def test_networks_match_on_a_device_with_default_limits(gx, plain, network, name):
    limits = ["--no-fallback", "--atol", "1e-5"]
    assert gx.json("test", network(name), "-b", plain, *limits)["passed"] == 1


def test_a_4_bit_decoder_matches_the_oracle_on_a_device_with_default_limits(gx, plain):
    command = ["generate", ROOT / "tests/decoders/qwen3-int4-cpu", "--tokens", "1,5,77", "-n", 6]
    expected = gx.json(*command, "-b", "cpu_ref")["tokens"]
    assert gx.json(*command, "-b", plain, "--no-fallback")["tokens"] == expected


def test_a_bad_setting_is_explained(gx, webgpu):
    for name, words in [("GX_WGPU_LIBRARY", "cannot be opened"), ("GX_WEBGPU_LIMITS", "'default'")]:
        backends = gx.json("devices", env={name: "/no/such/thing"})["backends"]
        (entry,) = [entry for entry in backends if entry["name"] == webgpu]
        assert not entry["available"]
        assert name in entry["detail"]
        assert words in entry["detail"]


def test_opening_a_device_prints_nothing(gx, webgpu, monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    monkeypatch.delenv("NODEVICE_SELECT", raising=False)
    assert gx.run("devices").stderr == ""


@pytest.mark.parametrize("mode", ["eager", "capture"])
@pytest.mark.parametrize("most", [1, 300_000])
def test_work_that_is_split_into_submissions_is_done_once(gx, webgpu, monkeypatch, rng, mode, most):
    """A workgroup that ran twice would add its updates twice."""
    monkeypatch.setenv("GX_WEBGPU_SUBMISSION", str(most))
    nodes = [
        make_node("MatMul", ["x", "w"], ["product"]),
        make_node("ReduceMax", ["product", "last"], ["peaks"]),
        make_node("Sub", ["product", "peaks"], ["updates"]),
        make_node("ScatterElements", ["product", "rows", "updates"], ["y"], reduction="add"),
    ]
    inputs = {"x": whole(rng, (301, 24), np.float32), "rows": rng.integers(0, 301, (301, 50))}
    model = make_model(nodes, inputs, ["y"], {"w": whole(rng, (24, 50), np.float32), "last": [1]})
    gx.matches(model, inputs, webgpu, "--mode", mode)
