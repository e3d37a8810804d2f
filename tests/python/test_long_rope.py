"""Models that switch their tables of angles at a length. The reference reads each prefix whole."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from test_generate import generate, whole_sequence_feed

from models import reference

SWITCH, CONTEXT, VOCABULARY, STEPS = 12, 40, 30, 8
RNG = np.random.default_rng(0)
# One stays short, one crosses the switch, and one starts long with the same tokens.
LONG = RNG.integers(VOCABULARY, size=19).tolist()
PROMPTS = [LONG[:2], LONG[:9], LONG]

ATTENTION = {
    "grouped": """mixed{n}, present_k{n}, present_v{n} = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 2, do_rotary = 1>
        (q{n}, k{n}, v{n}, past_k{n}, past_v{n}, last, total32, cos, sin)""",
    "apart": """rq{n} = com.microsoft.RotaryEmbedding(q{n}, position_ids, cos, sin)
        rk{n} = com.microsoft.RotaryEmbedding(k{n}, position_ids, cos, sin)
        mixed{n}, present_k{n}, present_v{n} = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 2>
        (rq{n}, rk{n}, v{n}, past_k{n}, past_v{n}, last, total32)""",
    # No paged cache takes this one.
    "multi-head": """rq{n} = com.microsoft.RotaryEmbedding(q{n}, position_ids, cos, sin)
        rk{n} = com.microsoft.RotaryEmbedding(k{n}, position_ids, cos, sin)
        mixed{n}, present_k{n}, present_v{n} = com.microsoft.MultiHeadAttention
        <num_heads = 2, unidirectional = 1> (rq{n}, rk{n}, v{n}, , , , past_k{n}, past_v{n})""",
}
LAYER = """q{n} = MatMul(x{n}, wq{n})  k{n} = MatMul(x{n}, wk{n})  v{n} = MatMul(x{n}, wv{n})
    {attention}  x{next} = Add(x{n}, mixed{n})"""
CHOICE = """cos, sin = If (is_long) <
    then_branch = t () => (float[40,8] long_cos, float[40,8] long_sin) {},
    else_branch = e () => (float[12,8] short_cos, float[12,8] short_sin) {}>"""


def tables(rows, slowing):
    angles = np.arange(rows)[:, None] * 10.0 ** (-np.arange(8) / 8) / slowing
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def long_rope_decoder(folder, form="grouped", test="Greater(total, switch)", joined=False):
    """By default it writes tests/decoders/long-rope, which tests/c/test_decoder.c uses."""
    layers = " ".join(
        LAYER.format(n=n, next=n + 1, attention=ATTENTION[form].format(n=n)) for n in range(2)
    )
    caches = [f"_{part}{n}" for n in range(2) for part in "kv"]
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 17, "com.microsoft": 1]> g (
        int64[B,S] input_ids, int64[B,T] attention_mask, int64[B,S] position_ids,
        {", ".join(f"float[B,2,P,16] past{name}" for name in caches)}) => (
        float[B,S,{VOCABULARY}] logits,
        {", ".join(f"float[B,2,T,16] present{name}" for name in caches)}) {{
        shape = Shape(attention_mask)  total = Gather(shape, one)  total32 = Cast<to = 6>(total)
        counts = ReduceSum<keepdims = 0>(attention_mask, ones)  last64 = Sub(counts, one)
        last = Cast<to = 6>(last64)  is_long = {test}  {"" if joined else CHOICE}
        x0 = Gather(words, input_ids)  {layers}  logits = MatMul(x2, head) }}"""
    )
    rng = np.random.default_rng(1)
    shapes = {f"w{part}{n}": (32, 32) for part in "qkv" for n in range(2)}
    constants = {name: rng.standard_normal(shape, np.float32) / 5 for name, shape in shapes.items()}
    constants["words"] = rng.standard_normal((VOCABULARY, 32), np.float32)
    constants["head"] = rng.standard_normal((32, VOCABULARY), np.float32)
    constants |= {"one": np.array(1), "ones": np.array([1]), "switch": np.array(SWITCH)}
    short, long = tables(SWITCH, 1), tables(CONTEXT, 3)
    config = {"context_length": CONTEXT}
    if joined:
        constants |= zip(("cos", "sin"), np.concatenate([short, long], axis=1), strict=True)
        provider = {"webgpu": {"multiRotaryCacheConcatOffset": str(SWITCH)}}
        config["decoder"] = {"session_options": {"provider_options": [provider]}}
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    for node in model.graph.node:
        for branch in node.attribute if node.op_type == "If" else ():
            arrays = long if branch.name == "then_branch" else short
            for port, array in zip(branch.g.output, arrays, strict=True):
                value = numpy_helper.from_array(array)
                branch.g.node.append(
                    onnx.helper.make_node("Constant", [], [port.name], value=value)
                )
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    (folder / "genai_config.json").write_text(json.dumps({"model": config}))
    return folder


def next_logits(folder):
    model = onnx.load(folder / "model.onnx")
    session = reference.open_session(model.SerializeToString())
    return lambda tokens: session.run(["logits"], whole_sequence_feed(model, tokens))[0][0, -1]


def check(gx, folder, expected, prompts, *arguments, tolerance=1e-4):
    report = generate(gx, folder, prompts, "-n", STEPS, "-o", folder, *arguments)
    logits = np.load(folder / "logits.npy")
    for row, (prompt, tokens) in enumerate(zip(prompts, report["sequences"], strict=True)):
        for step in range(STEPS):
            wanted = expected(prompt + tokens[:step])
            assert reference.relative_error(logits[step, row], wanted) < tolerance, (row, step)
    # With no logits to wait for, a GPU runs ahead of the host.
    assert (
        generate(gx, folder, prompts, "-n", STEPS, *arguments)["sequences"] == report["sequences"]
    )


@pytest.mark.parametrize("prompts", [PROMPTS[1:2], PROMPTS[2:], PROMPTS], ids=len)
@pytest.mark.parametrize("form", ATTENTION)
def test_chunks_and_neighbours_change_nothing(gx, backend, tmp_path, form, prompts):
    expected = next_logits(long_rope_decoder(tmp_path, form))
    check(gx, tmp_path, expected, prompts, "--chunk", 5, "-b", backend, "--no-fallback")


@pytest.mark.parametrize("layout", ["paged", "tiered", "tiered-int8", "tiered-int4", "basis"])
def test_every_layout_follows_the_switch(gx, tmp_path, layout):
    """Every token is hot here, so only `basis` rounds."""
    expected = next_logits(long_rope_decoder(tmp_path))
    arguments = ["--chunk", 5, "--kv-cache", layout, "--kv-page", 2, "-b", "cpu"]
    tolerance = 2e-2 if layout == "basis" else 1e-4
    check(gx, tmp_path, expected, PROMPTS, *arguments, tolerance=tolerance)
    check(gx, tmp_path, expected, PROMPTS[::-1], *arguments, tolerance=tolerance)


def test_tables_that_the_builder_has_joined_switch_too(gx, tmp_path):
    expected = next_logits(long_rope_decoder(tmp_path / "chosen"))
    folder = long_rope_decoder(tmp_path / "joined", joined=True)
    check(gx, folder, expected, PROMPTS, "-b", "cpu_ref")


@pytest.mark.parametrize("layout", ["contiguous", "paged"])
def test_rewinding_goes_back_to_the_short_table(graphexec, tmp_path, layout):
    expected = next_logits(long_rope_decoder(tmp_path))
    decoder, heard = graphexec.Decoder(tmp_path, providers=["cpu"], kv_cache=layout), []
    decoder.append(LONG)
    decoder.generate(1)
    decoder.rewind(SWITCH)
    decoder.generate(1, logits=True, on_token=heard.append)
    assert reference.relative_error(heard[0].logits, expected(LONG[:SWITCH])) < 1e-4


def test_a_switch_of_another_form_is_refused(gx, tmp_path):
    long_rope_decoder(tmp_path, test="Less(switch, total)")
    assert "Long RoPE" in gx.run("generate", tmp_path, "--tokens", 1, status=2).stderr
