"""The plan, the check, the decoder, the 4-bit functions and onnx.backend, from Python."""

import importlib

import ml_dtypes
import numpy as np
import onnx
import onnx.backend.test
import pytest
from harness import assert_close, parse_model
from test_blockwise import RECORDED, nibbles
from test_generate import PROMPTS, QWEN, reference_logits

from models import reference

CPU = ["CPUExecutionProvider"]


def test_the_plan_is_that_of_gx(graphexec, gx, require):
    model = parse_model("""g (float[64] x) => (double[64] y)
        { [lift] a = Exp(x)  [widen] b = Cast <to = 11> (a)  [sine] y = Sin(b) }""")
    feed = {"x": np.ones(64, np.float32)}
    plan = graphexec.InferenceSession(model, providers=[require("webgpu")]).plan(feed)
    expected = gx.plan(onnx.load_from_string(model), feed, "-b", "webgpu,cpu")
    for node, entry in zip(plan.nodes, expected["nodes"], strict=True):
        assert (node.name, node.op, node.backend) == (entry["name"], entry["op"], entry["backend"])
        assert node.declined == {each["backend"]: each["reason"] for each in entry["declined"]}
    assert plan.nodes[0].backend == "webgpu" and "webgpu" in plan.nodes[2].declined
    for name, count in vars(plan).items():
        assert name == "nodes" or count == expected[name]


def test_the_check_names_the_node_that_makes_a_nan(graphexec, tmp_path):
    model = parse_model("g (float[n] x) => (float[n] y) { [root] a = Sqrt(x)  y = Neg(a) }")
    session = graphexec.InferenceSession(model, providers=CPU)
    sound = session.check({"x": [1, 4]})
    assert sound.ok and sound.values_compared > 0 and sound.output_error < 1e-6
    found = session.check({"x": [1, -4]}, tmp_path / "piece")
    assert not found.ok
    assert (found.first_divergence.name, found.first_divergence.op) == ("root", "Sqrt")
    assert found.wrote_test and (tmp_path / "piece" / "model.onnx").is_file()


def test_the_decoder_streams_onnx_runtimes_logits_and_rewinds(graphexec):
    decoder = graphexec.Decoder(QWEN, providers=CPU, batch=2)
    decoder.append(PROMPTS[0])
    decoder.append(np.int32(PROMPTS[1]), sequence=1)
    seen = []
    made = decoder.generate(6, ignore_end=True, logits=True, on_token=seen.append)
    for row in range(2):
        assert decoder.tokens(row) == PROMPTS[row] + made[row]
        logits = np.stack([token.logits for token in seen if token.sequence == row])
        expected = reference_logits(QWEN, decoder.tokens(row)[:-1])[-6:]
        assert reference.relative_error(logits, expected) < 1e-4
        assert made[row] == expected.argmax(-1).tolist()
        decoder.rewind(len(PROMPTS[row]), row)
    assert decoder.generate(6, ignore_end=True) == made


def test_a_fork_goes_on_like_its_source_until_the_pages_run_out(graphexec):
    decoder = graphexec.Decoder(QWEN, None, CPU, batch=2, kv_cache="paged", kv_page=16, kv_pool=32)
    decoder.append(PROMPTS[0])
    decoder.fork(0, 1)
    made = decoder.generate(3, ignore_end=True)
    expected = reference_logits(QWEN, decoder.tokens(1)[:-1])[-3:].argmax(-1).tolist()
    assert made == [expected, expected]
    with pytest.raises(graphexec.PoolEmpty):
        decoder.generate(40, ignore_end=True)


def test_a_listener_can_stop_raise_or_cancel_but_not_meddle(graphexec):
    decoder = graphexec.Decoder(QWEN, providers=CPU, context=24)
    decoder.append([1, 5])

    def generate(on_token):
        return decoder.generate(ignore_end=True, on_token=on_token)

    assert len(generate(lambda token: len(decoder.tokens()) < 5)[0]) == 3
    with pytest.raises(ZeroDivisionError):
        generate(lambda token: 1 / 0)
    with pytest.raises(graphexec.InvalidArgument, match="cannot change"):
        generate(lambda token: decoder.rewind())
    with pytest.raises(graphexec.Cancelled):
        generate(lambda token: decoder.cancel())
    with pytest.raises(graphexec.ContextFull):
        generate(None)
    assert len(decoder.tokens()) == 24
    with pytest.raises(graphexec.InvalidArgument, match="integers"):
        decoder.append([1.5])


@pytest.mark.parametrize("book", ["nf4", "fp4"])
@pytest.mark.parametrize(("name", "dtype"), [("f32", np.float32), ("bf16", ml_dtypes.bfloat16)])
def test_four_bit_arrays_are_those_of_bitsandbytes(graphexec, book, name, dtype):
    case = f"{name}/64/{book}"
    values = RECORDED[f"{name}/64/input"].astype(dtype)
    packed = graphexec.quantize(values, book)
    np.testing.assert_array_equal(packed.absmax, RECORDED[f"{case}/absmax"])
    ours, theirs = (
        nibbles(codes, values.size) for codes in (packed.codes, RECORDED[f"{case}/packed"])
    )
    assert np.mean((ours != theirs)[np.repeat(packed.absmax != 0, 64)[: values.size]]) < 2e-4

    recorded = graphexec.Blockwise(
        RECORDED[f"{case}/packed"], packed.absmax, values.shape, book=book
    )
    restored = graphexec.dequantize(recorded, dtype)
    assert restored.tobytes() == RECORDED[f"{case}/decoded"].astype(dtype).tobytes()


def test_nested_statistics_round_trip_and_short_arrays_are_refused(graphexec, rng):
    values = rng.standard_normal((301, 99), np.float32).T
    packed = graphexec.quantize(values, nested=True)
    assert reference.relative_error(graphexec.dequantize(packed), values) < 0.1
    fields = vars(packed)
    for name in ("codes", "absmax", "nested_absmax", "nested_offset"):
        with pytest.raises(graphexec.InvalidArgument, match=f"^{name} must hold"):
            graphexec.dequantize(graphexec.Blockwise(**fields | {name: fields[name][1:]}))
    with pytest.raises(graphexec.InvalidArgument):
        graphexec.quantize(values, block_size=48)


@pytest.fixture
def adapter(graphexec):
    return importlib.import_module("graphexec.backend")


SAMPLE = ["add", "cast_FLOAT_to_INT4", "identity_opt", "sequence_map_add_2_sequences", "if_seq"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*SAMPLE, "string_split_basic"])
def test_onnxs_own_runner_drives_the_adapter(adapter, onnx_suites, name):
    folder = onnx_suites / "node" / f"test_{name}"
    case = onnx.backend.test.case.test_case.TestCase(
        f"test_{name}", name, None, str(folder), None, None, "node", 1e-3, 1e-7
    )
    # Its constructor would list every test, the downloads among them.
    runner = object.__new__(onnx.backend.test.BackendTest)
    runner.backend, runner._test_kwargs, tests = adapter, {}, []
    runner._add_test = lambda kind, title, test, *rest, **keywords: tests.append(test)
    runner._add_model_test(case, "Node")
    (test,) = tests
    test(None, "CPU")


def test_the_adapter_runs_a_lone_node(adapter):
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    outputs = adapter.run_node(node, [np.float32([1, 5]), np.float32(2)])
    assert_close(outputs["y"], np.float32([1, 2]))
    assert adapter.supports_device("CPU") and not adapter.supports_device("TPU")
    unknown = onnx.load_from_string(parse_model("g (float x) => (float y) { y = Imaginary(x) }"))
    assert not adapter.is_compatible(unknown)
