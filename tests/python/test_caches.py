"""gx generate --kv-cache. Under --poison the pool hands its pages out in a shuffled order."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from harness import make_model
from onnx import helper, numpy_helper
from test_generate import (
    PROMPTS,
    QWEN,
    QWEN_HALF,
    generate,
    joined,
    reference_logits,
    spelt_out_decoder,
)

from models import decoders, reference

VOCABULARY, HEADS, SHARED, WIDTH, PAIRS, CONTEXT = 40, 4, 2, 16, 8, 2100
SOFTCAP, WINDOWS = 3.0, (11, -1)
PAGE, HOT, CHUNK, STEPS = 4, 5, 7, 14
# What `windowed_decoder` writes by default. tests/c/test_kv_cache.c uses it too.
WINDOWED = QWEN.with_name("windowed")
BITS = {"tiered-int8": 8, "tiered-int4": 4, "basis": 8}


def draw_weights():
    rng, hidden = np.random.default_rng(0), HEADS * WIDTH
    weights = {"speeds": 100.0 ** (-np.arange(PAIRS) / PAIRS), "sinks": rng.normal(size=HEADS)}
    weights["words"] = rng.normal(size=(VOCABULARY, hidden))
    weights["head"] = rng.normal(size=(hidden, VOCABULARY)) / 8
    for layer in range(len(WINDOWS)):
        weights[f"in{layer}"] = rng.normal(size=(hidden, (HEADS + 2 * SHARED) * WIDTH)) / 6
        weights[f"out{layer}"] = rng.normal(size=(hidden, hidden)) / 4
    return {name: array.astype(np.float32) for name, array in weights.items()}


WEIGHTS = draw_weights()
LONG_PROMPTS = [np.random.default_rng(n).integers(VOCABULARY, size=n).tolist() for n in (33, 18, 1)]


def windowed_decoder(folder, windows=WINDOWS, bias=False, **attributes):
    """Two layers with grouped heads and softcap: one with a window, and one with sinks."""
    node = helper.make_node
    nodes = [
        node("ReduceSum", ["attention_mask", "ones"], ["counts"], keepdims=0),
        node("Sub", ["counts", "ones"], ["last64"]),
        node("Cast", ["last64"], ["last"], to=onnx.TensorProto.INT32),
        node("ReduceMax", ["counts"], ["total64"], keepdims=0),
        node("Cast", ["total64"], ["total"], to=onnx.TensorProto.INT32),
        node("Range", ["first", "context", "step"], ["positions"]),
        node("Unsqueeze", ["positions", "ones"], ["column"]),
        node("Mul", ["column", "speeds"], ["angles"]),
        node("Cos", ["angles"], ["cos"]),
        node("Sin", ["angles"], ["sin"]),
        node("Gather", ["words", "input_ids"], ["x0"]),
    ]
    inputs = dict.fromkeys(["input_ids", "attention_mask"], np.zeros((1, 1), np.int64))
    shapes = {"input_ids": ["batch", "new"], "attention_mask": ["batch", "total"]}
    outputs = ["logits"]
    settings = {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": 1, "softcap": SOFTCAP}
    for layer, window in enumerate(windows):
        past, present = (
            [f"{stem}.{layer}.{part}" for part in "kv"] for stem in ("past", "present")
        )
        inputs |= dict.fromkeys(past, np.zeros(1, np.float32))
        shapes |= {name: ["batch", SHARED, "past", WIDTH] for name in past}
        outputs += present
        extras = ["", "zero" if bias else "", "sinks" if layer else ""]
        nodes += [
            node("MatMul", [f"x{layer}", f"in{layer}"], [f"packed{layer}"]),
            node(
                "GroupQueryAttention",
                [f"packed{layer}", "", "", *past, "last", "total", "cos", "sin", *extras],
                [f"mixed{layer}", *present],
                f"attention{layer}",
                domain="com.microsoft",
                local_window_size=window,
                **settings | attributes,
            ),
            node("MatMul", [f"mixed{layer}", f"out{layer}"], [f"branch{layer}"]),
            node("Add", [f"x{layer}", f"branch{layer}"], [f"x{layer + 1}"]),
        ]
    nodes.append(node("MatMul", [f"x{len(windows)}", "head"], ["logits"]))
    constants = WEIGHTS | {"ones": [1], "zero": np.zeros((1, 1, 1, 1), np.float32)}
    constants |= {"first": np.float32(0), "context": np.float32(CONTEXT), "step": np.float32(1)}
    ports = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
    folder.mkdir(exist_ok=True)
    onnx.save(make_model(nodes, inputs, ports, constants, shapes=shapes), folder / "model.onnx")
    (folder / "config.json").write_text(f'{{"max_position_embeddings": {CONTEXT}}}')
    return folder


def rotated(rows):
    """Of [tokens, heads, channels], from position 0 on."""
    angles = np.arange(len(rows), dtype=np.float32)[:, None, None] * WEIGHTS["speeds"]
    cos, sin = np.cos(angles), np.sin(angles)
    low, high = np.split(rows, 2, axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def quantized(rows, bits):
    peak = np.abs(rows).max(-1, keepdims=True)
    scale = np.where(peak == 0, 1, peak / (2 ** (bits - 1) - 1))
    return np.rint(rows / scale) * scale.astype(np.float16)


class NumpyDecoder:
    """`windowed_decoder` with a lossy cache."""

    def __init__(self, layout):
        self.layout, self.tokens, self.rows, self.basis = layout, {}, {}, {}

    def cached(self, sequence, name, new):
        tokens = self.tokens[sequence]
        rows = np.concatenate([self.rows.get((sequence, name), new[:0]), new])
        self.rows[sequence, name] = rows
        turned = rotated if name[0] == "k" else np.copy
        if self.layout == "basis":
            pairs = zip(tokens, rows, strict=True)
            basis = np.array([self.basis.setdefault((name, token), row) for token, row in pairs])
            return turned(basis + quantized(rows - basis, 8))
        rows, cold = turned(rows), max(0, len(rows) - len(new) + 1 - HOT)
        rows[:cold] = quantized(rows[:cold], BITS[self.layout])
        return rows

    def feed(self, sequence, tokens):
        past = len(self.tokens.setdefault(sequence, []))
        self.tokens[sequence] += tokens
        ages = np.arange(past, past + len(tokens))[:, None] - np.arange(past + len(tokens))
        x = WEIGHTS["words"][tokens].astype(np.float64)
        for layer, window in enumerate(WINDOWS):
            packed = (x @ WEIGHTS[f"in{layer}"]).reshape(len(tokens), -1, WIDTH)
            queries, keys, values = np.split(packed, [HEADS, HEADS + SHARED], axis=1)
            queries = rotated(np.pad(queries, ((past, 0), (0, 0), (0, 0))))[past:]
            keys = self.cached(sequence, f"k{layer}", keys).repeat(HEADS // SHARED, 1)
            values = self.cached(sequence, f"v{layer}", values).repeat(HEADS // SHARED, 1)
            scores = np.einsum("qhc,khc->hqk", queries, keys) / np.sqrt(WIDTH)
            odds = np.exp(SOFTCAP * np.tanh(scores / SOFTCAP))
            odds *= (ages >= 0) & ((ages < window) | (window < 0))
            odds /= odds.sum(-1, keepdims=True) + layer * np.exp(WEIGHTS["sinks"])[:, None, None]
            mixed = np.einsum("hqk,khc->qhc", odds, values).reshape(len(tokens), -1)
            x = x + mixed @ WEIGHTS[f"out{layer}"]
        return x[-1] @ WEIGHTS["head"]

    def logits(self, prompts, sequences):
        for row, prompt in enumerate(prompts):
            for start in range(0, len(prompt) - 1, CHUNK):
                self.feed(row, prompt[:-1][start : start + CHUNK])
        fed = [prompt[-1:] + new[:-1] for prompt, new in zip(prompts, sequences, strict=True)]
        steps = zip(*fed, strict=True)
        logits = [[self.feed(row, [token]) for row, token in enumerate(step)] for step in steps]
        return np.array(logits, np.float32)


def decode(gx, folder, prompts, layout, backend, output, *arguments):
    settings = ["--kv-cache", layout, "--kv-page", PAGE, "--chunk", CHUNK, "-n", STEPS]
    settings += ["--kv-hot", HOT] if layout.startswith("tiered") else []
    settings += [
        "--ignore-eos",
        "--poison",
        "--threads",
        1,
        "--no-fallback",
        "-b",
        backend,
        "-o",
        output,
    ]
    report = generate(gx, folder, prompts, *settings, *arguments)
    return report, np.load(output / "logits.npy")


def exact_logits(folder, prompts, sequences):
    rows = zip(prompts, sequences, strict=True)
    return np.stack([reference_logits(folder, old + new[:-1])[-len(new) :] for old, new in rows], 1)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("builder", "paged"),
        ("spelt-out", "paged"),
        pytest.param("spelt-out", "tiered", marks=pytest.mark.long),
        pytest.param("windowed", "tiered", marks=pytest.mark.long),
        ("windowed", "contiguous"),
    ],
)
def test_exact_layouts_match_onnx_runtime(gx, backend, tmp_path, model, layout):
    folder = {"builder": QWEN, "windowed": WINDOWED}.get(model) or spelt_out_decoder(tmp_path)
    prompts = [*LONG_PROMPTS, LONG_PROMPTS[0][:12], [*LONG_PROMPTS[0][:30], 3]]
    report, logits = decode(gx, folder, prompts, layout, backend, tmp_path)
    expected = exact_logits(folder, prompts, report["sequences"])
    assert reference.relative_error(logits, expected) < 1e-4
    assert report["stages"] == 1 or backend == "cpu_ref"


@pytest.mark.parametrize("layout", BITS)
def test_lossy_layouts_match_numpy(gx, backend, tmp_path, layout):
    report, logits = decode(gx, WINDOWED, LONG_PROMPTS, layout, backend, tmp_path)
    expected = NumpyDecoder(layout).logits(LONG_PROMPTS, report["sequences"])
    loss = reference.relative_error(
        expected, exact_logits(WINDOWED, LONG_PROMPTS, report["sequences"])
    )
    assert 1e-3 < loss < (0.02 if BITS[layout] == 8 else 0.3)
    # A value that lies between two codes may get either.
    assert reference.relative_error(logits, expected) < loss / 20


@pytest.mark.parametrize(
    ("layout", "limit"),
    [pytest.param("paged", 1e-2, marks=pytest.mark.long), ("tiered-int8", 3e-2)],
)
def test_float16_with_norms_in_the_attention_node(gx, backend, tmp_path, layout, limit):
    forced = ["--force", joined(range(100, 99 + STEPS))]
    _, expected = decode(gx, QWEN_HALF, PROMPTS[:1], "contiguous", "cpu_ref", tmp_path, *forced)
    _, logits = decode(gx, QWEN_HALF, PROMPTS[:1], layout, backend, tmp_path, *forced)
    assert reference.relative_error(logits, expected) < limit


def with_a_loop(folder):
    """A graph with a loop has no state that grows in place."""
    model = onnx.load(folder / "model.onnx")
    body = "body = b (int64 i, bool go, float[B,S,V] x) => (bool on, float[B,S,V] y)"
    loop = f"logits = Loop(turns, always, early) <{body} {{ on = Identity(go) y = Neg(x) }}>"
    model.graph.node[-1].output[0] = "early"
    model.graph.node.append(onnx.parser.parse_node(loop))
    for name, value in {"turns": 1, "always": True}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array(value), name))
    onnx.save(model, folder / "model.onnx")
    return folder


@pytest.mark.parametrize("page", [1, 3, 10**9])
def test_odd_pages_interleaved_angles_and_a_loop(gx, tmp_path, page):
    folder = with_a_loop(windowed_decoder(tmp_path, rotary_interleaved=1))
    for layout, limit in {"tiered": 1e-4, "basis": 2e-2}.items():
        report, logits = decode(
            gx, folder, LONG_PROMPTS, layout, "cpu", tmp_path, "--kv-page", page
        )
        expected = exact_logits(folder, LONG_PROMPTS, report["sequences"])
        assert reference.relative_error(logits, expected) < limit


def test_one_head_of_odd_width_with_no_axis_for_heads(gx, backend, tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 17]>
        g (int64[1,S] input_ids, float[1,P,7] past_k)
        => (float[1,S,40] logits, float[1,T,7] present_k) {
            x = Gather(words, input_ids)  present_k = Concat <axis = 1> (past_k, x)
            columns = Transpose <perm = [0, 2, 1]> (present_k)  scores = MatMul(x, columns)
            odds = Softmax(scores)  mixed = MatMul(odds, present_k)  logits = MatMul(mixed, head)
        }"""
    )
    weights = {"words": WEIGHTS["words"][:, :7] / 2, "head": WEIGHTS["head"][:7]}
    model.graph.initializer.extend(map(numpy_helper.from_array, weights.values(), weights))
    onnx.save(model, tmp_path / "model.onnx")
    prompt = LONG_PROMPTS[0]
    _, logits = decode(gx, tmp_path, [prompt], "tiered-int4", backend, tmp_path, "-n", 1)
    rows = weights["words"][prompt]
    rows[:-HOT] = quantized(rows[:-HOT], 4)
    odds = np.exp(rows @ rows[-1])
    assert reference.relative_error(logits[0, 0], odds / odds.sum() @ rows @ weights["head"]) < 1e-4


TINY = replace(decoders.ARCHITECTURES["qwen3-tiny"], layers=1, context=8192)
WIDE = replace(TINY, head_size=128)
WIDEST = replace(TINY, head_size=256)
CROWDED = replace(TINY, family="llama", heads=14, cache_heads=1, head_size=32)
RAGGED = replace(TINY, heads=3, cache_heads=1, head_size=80)


@pytest.mark.parametrize(
    ("layout", "sizes", "form", "lengths", "page", "arch"),
    [
        ("contiguous", WIDE, "fp16", [2040], 64, None),
        ("contiguous", RAGGED, "fp16", [2100, 4500], 64, None),
        ("contiguous", WIDE, "fp32", [2600], 64, None),
        ("paged", WIDE, "fp16", [8100, 70, 2100], 64, None),
        ("paged", TINY, "fp16", [2100] * 70, 16, None),
        ("tiered", WIDE, "fp16", [2600], 64, None),
        ("tiered-int8", WIDE, "fp16", [8100], 64, None),
        ("tiered-int8", TINY, "fp16", [2100, 2500], 3, None),
        ("tiered-int8", CROWDED, "fp16", [4000], 64, None),
        ("tiered-int8", WIDE, "fp16", [2600], 64, "80"),
        ("tiered-int4", WIDE, "fp16", [2600], 64, None),
        ("contiguous", WIDEST, "fp16", [2040], 64, None),
        ("contiguous", WIDEST, "fp32", [2040], 64, None),
        ("paged", WIDEST, "fp16", [2100, 70], 64, "80"),
        ("tiered-int8", WIDEST, "fp16", [2600], 64, None),
    ],
)
def test_long_caches_on_cuda(gx, require, tmp_path, layout, sizes, form, lengths, page, arch):
    """Past 2,048 keys, steps have another kernel. The first case gets there while it generates."""
    require("cuda")
    folder = decoders.write_folder(tmp_path / "model", sizes, decoders.FORMS[form])
    prompts = [np.random.default_rng(n).integers(99, size=n).tolist() for n in set(lengths)]
    arguments = ["--batch", len(lengths), "--kv-cache", layout, "--kv-page", page, "-n", STEPS]
    arguments += ["--kv-hot", 37] if layout.startswith("tiered") else []
    arguments += ["--force", joined(range(STEPS - 1)), "--ignore-eos", "--poison", "-o", tmp_path]
    generate(gx, folder, prompts, *arguments, "-b", "cpu")
    expected = np.load(tmp_path / "logits.npy")
    environment = {"GX_CUDA_ARCH": arch or ""}
    generate(gx, folder, prompts, *arguments, "-b", "cuda", "--no-fallback", env=environment)
    errors = map(reference.relative_error, np.load(tmp_path / "logits.npy"), expected)
    assert max(errors) < (1e-4 if form == "fp32" else 5e-3)


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_only_cuda_keeps_exact_cold_pages_on_the_host(gx, backend, tmp_path):
    def held(layout):
        report, _ = decode(gx, QWEN, LONG_PROMPTS[:1], layout, backend, tmp_path, "-n", 1)
        return report["cache_bytes"], report["pinned_cache_bytes"]

    paged, pinned = held("paged")
    assert pinned == 0
    whole, pinned = held("tiered")
    assert whole > paged
    assert pinned == (paged if backend == "cuda" else 0)


def test_a_ring_stops_growing(gx, tmp_path):
    def held(windows, length):
        folder = windowed_decoder(tmp_path, windows)
        prompt = [token % VOCABULARY for token in range(length)]
        return decode(gx, folder, [prompt], "contiguous", "cpu", tmp_path)[0]["cache_bytes"]

    assert held((11, 11), 110) == held((11, 11), 50) < held((-1, -1), 110) / 3


def test_an_empty_pool_keeps_what_was_generated(gx):
    arguments = ["--kv-cache", "paged", "--kv-page", 4, "--kv-pool", 16, "-b", "cpu", "-n", 8]
    whole = generate(gx, QWEN, PROMPTS[:2], "-b", "cpu", "-n", 8)["sequences"]
    report = generate(gx, QWEN, PROMPTS[:2], *arguments, status=1)
    assert report["pool_empty"]
    assert report["sequences"] == [whole[0][:4], whole[1][:4]]


def test_what_cannot_take_a_layout_is_declined(gx, tmp_path):
    merged = spelt_out_decoder(tmp_path / "merged", merged=True)
    biased = windowed_decoder(tmp_path / "biased", bias=True)
    cases = {
        "outside any If": [merged, "paged"],
        "no un-rotated ones": [spelt_out_decoder(tmp_path / "plain"), "basis"],
        "'attention0' has an attention bias": [biased, "tiered"],
        "there is no cache 'ring'": [QWEN, "ring"],
        "no hot tier": [QWEN, "paged", "--kv-hot", 4],
        "no pool": [QWEN, "contiguous", "--kv-pool", 4],
    }
    for cause, (folder, *more) in cases.items():
        arguments = [folder, "--tokens", 1, "-b", "cpu_ref", "--kv-cache", *more]
        assert cause in gx.run("generate", *arguments, status=2).stderr
    assert generate(gx, biased, [[1]], "-n", 2, "-b", "cpu_ref")["tokens"]


@pytest.mark.parametrize(
    ("folder", "layout", "target"),
    [
        (QWEN_HALF, "tiered-int8", "sm_90"),
        pytest.param(WINDOWED, "tiered-int4", "sm_80", marks=pytest.mark.long),
    ],
    ids=["float16", "float32"],
)
def test_pages_compile_to_attention_that_copies_lines(gx, nvrtc, tmp_path, folder, layout, target):
    arguments = ["--kv-cache", layout, "--kv-hot", HOT, "-b", "cuda", "--target", target]
    environment = {"GX_DUMP_KERNELS": str(tmp_path)}
    report = generate(gx, folder, [[4, 5, 6]], *arguments, "--no-fallback", env=environment)
    assert [step["kind"] for step in report["step"]["steps"]].count("attention") == 2
    flags = [re.findall(r"define HAS_PAGES (.)", file.read_text()) for file in tmp_path.iterdir()]
    assert {flag for found in flags for flag in found} == {"1"}


@pytest.mark.parametrize(
    ("layout", "target", "bits"),
    [
        ("tiered-int8", "sm_80", ["8"]),
        # The first layer orders the terms of one index otherwise, and so has a kernel of its own.
        pytest.param("tiered-int4", "sm_90", ["4", "4"], marks=pytest.mark.long),
        pytest.param("paged", "sm_90", ["0"], marks=pytest.mark.long),
    ],
)
def test_a_long_step_compiles_to_a_stream_that_appends(gx, nvrtc, tmp_path, layout, target, bits):
    folder = decoders.write_folder(
        tmp_path / "model", replace(TINY, layers=2), decoders.FORMS["fp16"]
    )
    arguments = ["--kv-cache", layout, "--chunk", 1, "-b", "cuda", "--target", target]
    environment = {"GX_DUMP_KERNELS": str(tmp_path / "kernels")}
    report = generate(gx, folder, [[5] * 3000], *arguments, "--no-fallback", env=environment)
    kinds = [step["kind"] for step in report["step"]["steps"]]
    second_layer = kinds[kinds.index("attention") + 4 :][:5]
    assert second_layer == ["matmul", "attention", "matmul", "matmul", "matmul"]
    sources = "".join(file.read_text() for file in (tmp_path / "kernels").iterdir())
    assert re.findall(r"define CODE_BITS (.)", sources) == bits
