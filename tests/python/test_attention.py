"""The attention operators and rotary embeddings."""

import numpy as np
import pytest
from harness import ort_outputs
from layers import check, codes, filled, layer_model, message, normal

ANGLES = normal(12, 8)
ROTARY = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}


def by_heads(batch, new, past, heads=4, shared=2):
    fresh, cache = (batch, shared, new, 16), (batch, shared, past, 16)
    return {"q": (batch, heads, new, 16), "k": fresh, "v": fresh, "pk": cache, "pv": cache}


def test_causal_attention_with_a_growing_cache(gx, backend):
    text = 'y, keys, values = Attention<is_causal = 1, softcap = 2.0>(q, k, v, "", pk, pv)'
    feeds = [by_heads(2, 5, 0), by_heads(2, 1, 5), by_heads(2, 1, 6), by_heads(1, 3, 7)]
    check(gx, backend, text, feeds, opset=23)


def test_a_query_that_sees_no_key_gives_zeros(gx, backend):
    mask = np.array([[True, False, True], [False] * 3])
    feed = {"q": (1, 2, 2, 8), "k": (1, 2, 3, 8), "v": (1, 2, 3, 8), "mask": mask}
    check(gx, backend, "y = Attention(q, k, v, mask)", [feed], opset=23)


def test_counts_of_keys_align_the_causal_mask(gx, backend):
    text = 'y = Attention<is_causal = 1>(q, k, v, "", "", "", counts)'
    feed = {"q": (2, 2, 2, 8), "k": (2, 2, 6, 8), "v": (2, 2, 6, 8), "counts": [3, 6]}
    check(gx, backend, text, [feed], opset=24)


MASKS = {
    "ends": np.int32([4, 2]),
    "keys": np.int32([[1, 1, 0, 1], [0, 0, 0, 0]]),
    "pairs": (codes(2, 4, 4) > 80).astype(np.int32),
}


def check_masked(gx, backend, text, feed, **constants):
    """A row of only masked keys has scores near -10000, where float32 steps by 1e-3."""
    model = layer_model(text, feed, **constants)
    gx.matches(model, filled(feed), backend, atol=2e-3)


@pytest.mark.parametrize("mask", MASKS)
def test_multi_head_attention_with_each_mask(gx, backend, mask):
    text = "y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v, bias, mask, extra)"
    feed = {"q": (2, 4, 16), "k": (2, 4, 16), "v": (2, 4, 8), "extra": (1, 2, 4, 4)}
    check_masked(gx, backend, text, feed | {"mask": MASKS[mask]}, bias=(40,))


def test_multi_head_attention_with_a_cache(gx, backend):
    text = """y, keys, values = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>
        (q, k, v, bias, "", "", pk, pv)"""
    feeds = [
        dict.fromkeys("qkv", (2, new, 16)) | dict.fromkeys(["pk", "pv"], (2, 2, past, 8))
        for new, past in [(3, 2), (1, 5), (4, 6)]
    ]
    check(gx, backend, text, feeds, bias=(48,))


def test_cross_attention_to_keys_that_come_by_heads(gx, backend):
    text = "y = com.microsoft.MultiHeadAttention<num_heads = 2, scale = 0.2>(q, k, v, bias)"
    check(gx, backend, text, [{"q": (2, 3, 16), "k": (2, 2, 5, 8), "v": (2, 2, 5, 8)}], bias=(48,))


def test_packed_queries_keys_and_values(gx, backend):
    def expected(x):
        queries, keys, values = x.transpose(3, 0, 2, 1, 4)
        weights = np.exp(queries @ keys.swapaxes(2, 3) / 2)
        mixed = weights / weights.sum(3, keepdims=True) @ values
        return [mixed.swapaxes(1, 2).reshape(2, 5, 8)]

    text = "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x)"
    check(gx, backend, text, [{"x": (2, 5, 2, 3, 4)}], expected=expected)


@pytest.mark.parametrize("mask", [*MASKS.values(), np.int32([4, 3, 1, 2])])
def test_projecting_attention_with_each_mask(gx, backend, mask):
    text = """y = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [8, 8, 12]>
        (x, w, bias, mask)"""
    feed = {"x": (2, 4, 6), "mask": mask}
    check_masked(gx, backend, text, feed, w=normal(6, 28, scale=0.3), bias=(28,))


def test_projecting_attention_with_a_stacked_cache(gx, backend):
    text = """y, present = com.microsoft.Attention<num_heads = 2, unidirectional = 1>
        (x, w, bias, "", past)"""
    feeds = [{"x": (2, 3, 8), "past": (2, 2, 2, 4, 4)}, {"x": (1, 1, 8), "past": (2, 1, 2, 7, 4)}]
    check(gx, backend, text, feeds, w=normal(8, 24, scale=0.3), bias=(24,))


def test_quantised_attention(gx, backend):
    text = "y = com.microsoft.QAttention<num_heads = 2>(x, w, bias, xs, ws, mask, xz, wz)"
    scales = {"xs": np.float32(0.01), "ws": np.abs(normal(24, scale=0.003))}
    zeros = {"xz": np.uint8(120), "wz": codes(24)}
    feed = {"x": codes(2, 4, 8), "mask": MASKS["ends"]}
    check(gx, backend, text, [feed], w=codes(8, 24), bias=(24,), **scales, **zeros)


def grouped_step(new, valid, capacity):
    batch = len(valid)
    cache = (batch, 2, capacity, 16)
    tokens = {"q": (batch, new, 64), "k": (batch, new, 32), "v": (batch, new, 32)}
    lengths = {"last": np.int32(valid) - 1, "total": np.int32(max(valid))}
    return tokens | {"pk": cache, "pv": cache} | lengths


def grouped(attributes="", extras="", operands="q, k, v"):
    return f"""y, keys, values = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2 {attributes}>({operands}, pk, pv, last, total {extras})"""


STEPS = [
    grouped_step(5, [5, 3], 0),
    grouped_step(1, [6, 4], 5),
    grouped_step(1, [7, 5], 10),
    grouped_step(3, [9], 6),
    grouped_step(4, [4], 10),
]


@pytest.mark.parametrize(
    ("attributes", "extras"),
    [
        (", do_rotary = 1", ", cos, sin"),
        (", do_rotary = 1, rotary_interleaved = 1, softcap = 1.5", ", cos, sin"),
        (", local_window_size = 3, scale = 0.5", ""),
        (", smooth_softmax = 1", ""),
        ("", ', "", "", "", "", sinks'),
    ],
)
def test_grouped_queries_from_prompt_to_steps(gx, backend, attributes, extras):
    check(gx, backend, grouped(attributes, extras), STEPS, sinks=(4,), **ROTARY)


def test_grouped_queries_packed_with_positions_and_a_bias(gx, backend):
    text = grouped(", do_rotary = 1", ", cos, sin, positions, bias", 'q, "", ""')
    step = {name: value for name, value in STEPS[3].items() if name not in ("k", "v")}
    step |= {"q": (1, 3, 128), "positions": [[2, 11, 7]], "bias": (1, 4, 3, 9)}
    check(gx, backend, text, [step], **ROTARY)


def test_norms_inside_grouped_queries_equal_those_outside(gx, backend):
    norms = """
        q4 = Reshape(q, split) qn = SimplifiedLayerNormalization<epsilon = 1e-6>(q4, qw)
        k4 = Reshape(k, split) kn = SimplifiedLayerNormalization<epsilon = 1e-6>(k4, kw)
        q3 = Reshape(qn, merge) k3 = Reshape(kn, merge)
    """
    weights = {"qw": normal(16), "kw": normal(16, seed=1), **ROTARY}
    shapes = {"split": [0, 0, -1, 16], "merge": [0, 0, -1]}
    text = norms + grouped(", do_rotary = 1", ", cos, sin", "q3, k3, v")
    outside = layer_model(text, STEPS[0], **weights, **shapes)
    inside = grouped(", do_rotary = 1", ', cos, sin, "", "", "", "", "", qw, kw')
    check(gx, backend, inside, STEPS, expected=lambda **feed: ort_outputs(outside, feed), **weights)


@pytest.mark.parametrize("last", [-1, 6, 2**31 - 1])
def test_a_length_that_does_not_fit_the_cache_is_a_fault(gx, backend, last):
    said = message(gx, backend, grouped(), STEPS[1] | {"last": np.int32([3, last])}, 1)
    assert f"seqlens_k {last} does not fit the new tokens and a cache of length 6" in said


@pytest.mark.parametrize(
    ("attributes", "shape", "positions"),
    [
        ("interleaved = 0", (2, 3, 32), [[0, 5, 11], [2, 2, 1]]),
        ("interleaved = 1", (2, 2, 3, 16), [4]),
        ("num_heads = 2, rotary_embedding_dim = 16", (2, 3, 48), [9]),
    ],
)
def test_rotary_embedding(gx, backend, attributes, shape, positions):
    text = f"y = com.microsoft.RotaryEmbedding<{attributes}>(x, positions, cos, sin)"
    check(gx, backend, text, [{"x": shape, "positions": positions}], **ROTARY)


def test_a_position_past_the_angles_is_a_fault(gx, backend):
    text = "y = com.microsoft.RotaryEmbedding(x, positions, cos, sin)"
    said = message(gx, backend, text, {"x": (1, 3, 16), "positions": [10]}, 1, **ROTARY)
    assert "index 12 is out of range for an axis of size 12" in said


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize(
    ("text", "feed"),
    [
        ('y, keys, values = Attention<is_causal = 1>(q, k, v, "", pk, pv)', by_heads(2, 5, 3)),
        (grouped(", do_rotary = 1", ", cos, sin"), STEPS[1]),
        (grouped(", smooth_softmax = 1"), STEPS[0]),
        (
            "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, bias, mask)",
            {"x": (2, 4, 32), "mask": MASKS["keys"]},
        ),
    ],
)
def test_each_form_becomes_one_attention_kernel(gx, text, feed):
    model = layer_model(text, feed, 23, bias=(96,), **ROTARY)
    plan = gx.plan(model, filled(feed), "-b", "cuda", "--target", "sm_90")
    kinds = [step["kind"] for step in plan["steps"]]
    assert (kinds.count("attention"), kinds.count("matmul")) == (1, 0)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("y = Attention(x, x, x)", "q_num_heads must be given"),
        ("y = Attention<q_num_heads = 5, kv_num_heads = 5>(x, x, x)", "do not split into 5"),
        ("y = Attention<q_num_heads = 4, kv_num_heads = 2>(x, x, x)", "head size of the keys"),
        ("y = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x, w)", "[16, 48]"),
        ("y = com.microsoft.MultiHeadAttention<num_heads = 2>(x)", "keys are missing"),
        ("y = com.microsoft.Attention<num_heads = 2, do_rotary = 1>(x, w)", "not supported"),
        ("y = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(x)", "seqlens_k"),
    ],
)
def test_malformed_nodes_are_refused(gx, text, complaint):
    assert complaint in message(gx, "cpu_ref", text, {"x": (1, 3, 16)}, 2, 23, w=(16, 48))
