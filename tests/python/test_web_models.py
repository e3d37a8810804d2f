"""The numbers of the package for browsers: ONNX's node tests, networks and decoders.

The provider "gpu" is WebGPU on a device that passes for a real one, and has the default limits.
SwiftShader is slow to compile its kernels, so "validator" is the same but only validates them.
"""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import ROOT, make_model
from onnx import helper, numpy_helper
from test_conformance import DRAWN_BY_NUMPY, EXCEPTIONS, LEAST_SHARE, NODE_TESTS
from test_generate import QWEN, QWEN_HALF, reference_logits, spelt_out_decoder

from models import layout, reference

pytestmark = pytest.mark.web
PROVIDERS = ["wasm", "webgpu"]
READERS = {
    "tensor_type": (onnx.TensorProto, numpy_helper.to_array),
    "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
    "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
    "map_type": (onnx.MapProto, numpy_helper.to_dict),
}


def read_values(data_set, kind, ports):
    values = {}
    for port, path in zip(ports, layout.tensor_files(data_set, kind), strict=False):
        message, convert = READERS[port.type.WhichOneof("value") or "tensor_type"]
        values[port.name] = convert(message.FromString(path.read_bytes()))
    return values


def assert_same(actual, expected):
    """With the tolerances of `gx test`."""
    if not isinstance(expected, np.ndarray):
        assert type(actual) is type(expected)
        for pair in zip(actual or [], expected or [], strict=True):
            assert_same(*pair)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float" not in expected.dtype.name and expected.dtype.kind != "c":
        assert actual.tolist() == expected.tolist()
        return
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    with np.errstate(invalid="ignore", divide="ignore"):
        got, wanted = actual.astype(wide), expected.astype(wide)
        allowed = 1e-7 + 1e-3 * abs(wanted)
        if expected.itemsize == 2:
            info = ml_dtypes.finfo(expected.dtype)
            exponent = np.maximum(np.floor(np.log2(abs(wanted))), info.minexp)
            allowed = np.maximum(allowed, 2 * 2 ** (exponent - info.nmant))
        agree = np.where(np.isfinite(wanted), abs(got - wanted) <= allowed, got == wanted)
    agree |= np.isnan(got) & np.isnan(wanted)
    assert agree.all(), f"{got[~agree][:3]} instead of {wanted[~agree][:3]}"


def run_folders(page, folders, provider):
    """Asserts that exactly the native library's exceptions fail. Gives the number that pass."""
    failures, on_provider = {}, 0
    for folder in folders:
        graph = onnx.load(folder / layout.MODEL_FILE).graph
        data_sets = layout.data_sets(folder)
        try:
            feeds = [read_values(data_set, "input", graph.input) for data_set in data_sets]
            runs, fallbacks = page.run(folder / layout.MODEL_FILE, provider, *feeds)
            for outputs, data_set in zip(runs, data_sets, strict=True):
                for name, expected in read_values(data_set, "output", graph.output).items():
                    assert_same(outputs[name], expected)
            on_provider += fallbacks == 0
        except AssertionError as error:
            failures[folder.name] = str(error).partition("\n")[0]
    passed = len(folders) - len(failures)
    print(f"{provider}: {passed} of {len(folders)} pass, {on_provider} without fallback")
    unexpected = [f"{name}: {why}" for name, why in failures.items() if name not in EXCEPTIONS]
    assert not unexpected, "\n".join(unexpected)
    lucky = {f"test_{name}" for name in DRAWN_BY_NUMPY.split()}
    assert set(failures) - lucky == EXCEPTIONS.intersection(f.name for f in folders) - lucky
    assert on_provider >= 0.8 * len(folders)
    return passed


@pytest.fixture
def node_tests(onnx_suites):
    return layout.find_folders([onnx_suites / "node"])


@pytest.mark.parametrize(("provider", "step"), [("wasm", 5), ("webgpu", 17), ("gpu", 67)])
def test_a_sample_of_the_node_tests(page, node_tests, provider, step):
    run_folders(page, node_tests[::step], provider)


@pytest.mark.long
@pytest.mark.parametrize("provider", PROVIDERS)
def test_all_node_tests(page, node_tests, provider):
    assert run_folders(page, node_tests, provider) >= LEAST_SHARE * NODE_TESTS


@pytest.mark.long
def test_the_browser_accepts_the_node_tests_kernels_for_a_gpu(page, node_tests):
    """As nothing is computed, a size that comes from data may fail a run. WebGPU must not."""
    refusals = []
    for folder in node_tests:
        ports = onnx.load(folder / layout.MODEL_FILE).graph.input
        feed = read_values(layout.data_sets(folder)[0], "input", ports)
        try:
            page.run(folder / layout.MODEL_FILE, "validator", feed)
        except AssertionError as error:
            refusals += [f"{folder.name}: {error}"] if "WebGPU" in str(error) else []
    assert not refusals, "\n".join(refusals)


def test_a_shader_that_the_browser_refuses_names_its_node(page):
    feed = {"x": np.zeros(3, np.float32)}
    model = make_model([helper.make_node("Neg", ["x"], ["y"], "flip")], feed)
    page.do("""
        const [{ device }] = await providers("validator");
        const make = device.createShaderModule.bind(device);
        device.createShaderModule = ({ code }) => make({ code: `${code} const a = nothing;` });""")
    try:
        with pytest.raises(AssertionError, match=r"'flip' \(Neg\): map kernel .*compile.*nothing"):
            page.run(model, "validator", feed)
    finally:
        page.reload()


@pytest.mark.parametrize("provider", [*PROVIDERS, "gpu"])
def test_functions_keep_their_special_values(page, provider):
    functions = {"Exp": np.exp, "Log": np.log, "Sqrt": np.sqrt, "Floor": np.floor, "Round": np.rint}
    functions |= {"Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Ceil": np.ceil, "Sign": np.sign}
    functions |= {"Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan, "Tanh": np.tanh}
    functions |= {"Sinh": np.sinh, "Cosh": np.cosh, "Asinh": np.arcsinh, "Acosh": np.arccosh}
    functions |= {"Atanh": np.arctanh, "Reciprocal": np.reciprocal}
    functions["Erf"] = np.vectorize(math.erf)
    functions["Relu"] = lambda x: np.maximum(x, 0)
    functions["Sigmoid"] = lambda x: 1 / (1 + np.exp(-x))
    functions["Softplus"] = lambda x: np.logaddexp(x, 0)
    x = np.array([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 200, -200, 3e38], np.float32)
    nodes = [helper.make_node(name, ["x"], [name]) for name in functions]
    (outputs,), _ = page.run(make_model(nodes, {"x": x}, list(functions)), provider, {"x": x})
    for name, function in functions.items():
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(outputs[name], expected, 1e-5, 1e-30, err_msg=name)


def test_a_long_chain_of_nodes_fits_the_stack(page):
    nodes = [helper.make_node("Add", [f"x{at}", "one"], [f"x{at + 1}"]) for at in range(5000)]
    feed = {"x0": np.arange(3, dtype=np.float32)}
    model = make_model(nodes, feed, ["x5000"], {"one": np.float32(1)})
    (outputs,), _ = page.run(model, "wasm", feed)
    assert outputs["x5000"].tolist() == [5000, 5001, 5002]


def assert_network_matches(page, folder, provider, tolerance):
    data_sets = layout.data_sets(folder)
    feeds = [layout.read_feed(data_set) for data_set in data_sets]
    runs, fallbacks = page.run(folder / layout.MODEL_FILE, provider, *feeds)
    assert fallbacks == 0
    for outputs, data_set in zip(runs, data_sets, strict=True):
        for actual, expected in zip(outputs.values(), layout.read_outputs(data_set), strict=True):
            assert reference.relative_error(actual, expected) <= tolerance


@pytest.mark.parametrize("provider", PROVIDERS)
def test_minilm_gives_onnx_runtimes_embeddings(page, network, provider):
    assert_network_matches(page, network("minilm"), provider, reference.FLOAT32_TOLERANCE)


@pytest.mark.long
@pytest.mark.parametrize("name", ["bert-tiny-random-dynamo-fp16", "resnet-tiny-random-dynamo-fp16"])
def test_the_kernels_for_a_gpu_match_onnx_runtime(page, network, name):
    assert_network_matches(page, network(name), "gpu", reference.FLOAT16_TOLERANCE)


GENERATE = """
    const options = { executionProviders: await providers(provider), noFallback: true };
    const decoder = await ort.Decoder.create(url, options);
    await decoder.append(prompt);
    const streamed = [];
    const settings = { maxTokens: 8, ignoreEnd: true };
    for await (const { id } of decoder.generate(settings)) streamed.push(id);
    const kept = await decoder.tokens();
    await decoder.release();
    return { streamed, kept };
"""


def assert_greedy(page, folder, provider, prompt):
    made = page.do(GENERATE, url=page.site.publish(folder), provider=provider, prompt=prompt)
    assert made["kept"] == prompt + made["streamed"]
    logits = reference_logits(folder, made["kept"][:-1])
    assert made["streamed"] == logits[len(prompt) - 1 :].argmax(-1).tolist()
    assert len(made["streamed"]) == 8


@pytest.mark.parametrize("provider", [*PROVIDERS, pytest.param("gpu", marks=pytest.mark.long)])
def test_a_decoder_gives_onnx_runtimes_tokens(page, provider):
    assert_greedy(page, QWEN, provider, list(range(3, 60, 3)))


@pytest.mark.parametrize("name", ["minilm", "resnet18-torchscript", "bert-tiny-random-dynamo-fp16"])
def test_the_browser_accepts_a_networks_kernels_for_a_gpu(page, network, name):
    feeds = map(layout.read_feed, layout.data_sets(network(name)))
    _, fallbacks = page.run(network(name) / layout.MODEL_FILE, "validator", *feeds)
    assert fallbacks == 0


@pytest.mark.parametrize("cache", ["contiguous", "paged", "tiered-int4"])
def test_the_browser_accepts_a_decoders_kernels_for_a_gpu(page, cache):
    assert (
        page.do(
            """
        const executionProviders = await providers("validator");
        const options = { executionProviders, noFallback: true, kvCache };
        const decoder = await ort.Decoder.create(url, options);
        await decoder.append(Array(40).fill(3));
        const settings = { maxTokens: 2, ignoreEnd: true, temperature: 1, topK: 5, topP: 0.9 };
        const tokens = await Array.fromAsync(decoder.generate(settings));
        await decoder.release();
        return tokens.length;""",
            url=page.site.publish(QWEN_HALF),
            kvCache=cache,
        )
        == 2
    )


def test_a_decoder_from_an_exporter_gives_onnx_runtimes_tokens(page, tmp_path):
    assert_greedy(page, spelt_out_decoder(tmp_path / "decoder", merged=True), "wasm", [1, 5, 77])


def looked_into(rng):
    """Fusion or lowering reads each constant, and each is large enough to stay in its file."""
    node = helper.make_node
    nodes = [
        node("MatMul", ["q", "k"], ["scores"]),
        node("Add", ["scores", "mask"], ["masked"]),
        node("Softmax", ["masked"], ["odds"]),
        node("MatMul", ["odds", "q"], ["attended"]),
        node("Gather", ["k", "indices"], ["gathered"], axis=2),
        node("Resize", ["image", "", "scales"], ["doubled"], mode="nearest"),
        node("Conv", ["doubled", "filters"], ["features"], pads=[1] * 4),
    ]
    shapes = {"q": (1, 160, 8), "k": (1, 8, 160), "image": (1, 32, 32, 32)}
    feed = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    constants = {
        "mask": np.triu(np.full((160, 160), -1e9, np.float32), 1),
        "indices": rng.integers(-160, 160, 9000),
        "scales": np.array([1, 1, 2, 2], np.float32),
        "filters": rng.standard_normal((64, 32, 3, 3), np.float32),
    }
    return make_model(nodes, feed, ["attended", "gathered", "features"], constants), feed


@pytest.mark.parametrize(
    "provider", ["wasm", "cpu_ref", pytest.param("gpu", marks=pytest.mark.long)]
)
def test_external_constants_that_planning_reads(page, tmp_path, rng, provider):
    model, feed = looked_into(rng)
    expected = reference.open_session(model.SerializeToString()).run(None, feed)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    (outputs,), _ = page.run(tmp_path / "model.onnx", provider, feed)
    for actual, wanted in zip(outputs.values(), expected, strict=True):
        assert reference.relative_error(actual, wanted) <= reference.FLOAT32_TOLERANCE


@pytest.mark.parametrize("provider", PROVIDERS)
def test_cases_that_other_runtimes_got_wrong(page, provider):
    run_folders(page, layout.find_folders([ROOT / "tests" / "cases"]), provider)


@pytest.mark.long
def test_external_data_larger_than_all_addresses_goes_to_the_gpu(page, tmp_path, rng):
    """The file is sparse: only the rows that are gathered were written. Chromium needs 10 GB."""
    tables, rows, width = 36, 1 << 15, 1 << 10
    size = rows * width * 4
    assert tables * size > 1 << 32
    picked = np.array([0, 12345, rows - 1])
    expected = rng.standard_normal((tables, len(picked), width), np.float32)
    names = [f"rows{table}" for table in range(tables)]
    nodes = [helper.make_node("Gather", [f"table_{name}", "picked"], [name]) for name in names]
    model = make_model(nodes, {"picked": picked}, names)
    with (tmp_path / "weights").open("wb") as file:
        for table, name in enumerate(names):
            tensor = model.graph.initializer.add(name=f"table_{name}", dims=[rows, width])
            tensor.data_type, tensor.data_location = tensor.FLOAT, tensor.EXTERNAL
            tensor.external_data.add(key="location", value="weights")
            tensor.external_data.add(key="offset", value=str(table * size))
            for row, values in zip(picked, expected[table], strict=True):
                file.seek(table * size + row * width * 4)
                file.write(values.tobytes())
    onnx.save(model, tmp_path / "model.onnx")
    page.reload()
    (outputs,), fallbacks = page.run(tmp_path / "model.onnx", "webgpu", {"picked": picked})
    assert fallbacks == 0
    np.testing.assert_array_equal(list(outputs.values()), expected)
    assert page.do("return ort.memoryUsage().wasmBytes") < 64 << 20


def test_a_large_matmul_is_spread_over_submissions(page):
    square = {"x": np.empty((4096, 4096), np.float32)}
    model = make_model([helper.make_node("MatMul", ["x", "x"], ["y"])], square)
    groups = page.do(
        """
        const executionProviders = await providers("validator");
        const options = { executionProviders, preferredOutputLocation: "gpu-buffer" };
        const session = await ort.InferenceSession.create(url, options);
        const buffer = session.device.createBuffer({ size: 4 << 24, usage: 0x84 });
        const groups = [0];
        const spy = (owner, name, note) => {
            const real = owner[name];
            owner[name] = function (...given) { note(...given); return real.apply(this, given); };
        };
        spy(GPUComputePassEncoder.prototype, "dispatchWorkgroups", (x, y) => groups[0] += x * y);
        spy(GPUQueue.prototype, "submit", () => groups.unshift(0));
        await session.run({ x: ort.Tensor.fromGpuBuffer(buffer, { dims: [4096, 4096] }) });
        return groups;""",
        url=page.site.publish(model),
    )
    page.reload()
    pieces = [count for count in groups if count > 0][:-1]  # the earliest lays out an operand
    assert max(pieces) / sum(pieces) * 4096**3 <= 2**33
