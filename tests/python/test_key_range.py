"""Attention skips the keys that a mask of positions hides."""

import re

import numpy as np
import onnx
import pytest
from harness import make_model
from layers import filled

LOWEST = np.finfo(np.float32).min
POSITIONS = """
    queries = Shape<start = 2, end = 3>(q)
    keys = Shape<start = 2, end = 3>(k)
    query_count = Squeeze(queries)
    key_count = Squeeze(keys)
    past = Sub(key_count, query_count)
    query = Range(past, key_count, one)
    row = Unsqueeze(query, last)
    key = Range(zero, key_count, one)
    age = Sub(row, key)
    turned = Transpose<perm = [0, 1, 3, 2]>(k)
    products = MatMul(q, turned)
    causal = LessOrEqual(key, row)
    recent = Less(age, window)
    both = And(causal, recent)
"""
# How each mask makes `scores`, the ages that it leaves, and whether it has a start and an end.
MASKS = {
    "causal": ("scores = Where(causal, products, hidden)", (0, np.inf), (0, 1)),
    "nested": (
        "inner = Where(recent, products, hidden)  scores = Where(causal, inner, hidden)",
        (0, 69),
        (1, 1),
    ),
    "band": (
        "far = Abs(age)  cut = Greater(far, window)  scores = Where(cut, hidden, products)",
        (-70, 70),
        (1, 1),
    ),
    "added": (
        "bias = Where(both, none, hidden)  scores = Add(products, bias)",
        (0, 69),
        (1, 1),
    ),
    "lowest": (
        "bias = Where(both, none, lowest)  scores = Add(products, bias)",
        (0, 69),
        (1, 1),
    ),
    "either": (
        "ahead = Not(causal)  seen = Or(recent, ahead)  scores = Where(seen, products, hidden)",
        (-np.inf, 69),
        (1, 0),
    ),
}


def masked_attention(mask, feed, window=70):
    text = f"{POSITIONS} {mask} weights = Softmax(scores) y = MatMul(weights, v)"
    numbers = {"zero": np.int64(0), "one": np.int64(1), "window": np.int64(window)}
    scores = {"none": np.float32(0), "hidden": np.float32(-np.inf), "lowest": LOWEST}
    nodes = onnx.parser.parse_graph(f"test () => () {{ {text} }}").node
    shapes = {name: [1, 2, "queries" if name == "q" else "keys", 8] for name in feed}
    constants = {"last": np.int64([1]), **numbers, **scores}
    return make_model(nodes, feed, initializers=constants, shapes=shapes)


def heads(queries, keys):
    return filled({"q": (1, 2, queries, 8), "k": (1, 2, keys, 8), "v": (1, 2, keys, 8)})


def check(gx, backend, mask, queries, keys):
    text, (least, most), _ = MASKS[mask]
    feed = heads(queries, keys)
    age = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    weights = np.exp(feed["q"].astype(np.float64) @ feed["k"].swapaxes(2, 3))
    weights *= (age >= least) & (age <= most)
    expected = (weights / weights.sum(3, keepdims=True) @ feed["v"]).astype(np.float32)
    gx.matches(masked_attention(text, feed), feed, backend, expected=[expected])


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("queries", "keys"), [(2, 700), (210, 650)])
def test_each_mask_on_the_cpu(gx, mask, queries, keys):
    check(gx, "cpu", mask, queries, keys)


@pytest.mark.parametrize("mask", ["band", "lowest"])
def test_both_ends_on_a_device(gx, device, mask):
    check(gx, device, mask, 90, 300)


@pytest.mark.parametrize("mask", ["band", "lowest"])
@pytest.mark.parametrize(("queries", "keys"), [(3, 700), (210, 450)])
def test_both_ends_on_a_gpu(gx, gpu, mask, queries, keys):
    check(gx, gpu, mask, queries, keys)


def test_the_cpu_does_not_read_values_far_outside_the_window(gx):
    feed = heads(20, 700)
    model = masked_attention(MASKS["nested"][0], feed)
    (expected,) = gx.matches(model, feed, "cpu")
    feed["v"][:, :, :500] = np.nan
    gx.matches(model, feed, "cpu", expected=[expected])


@pytest.mark.parametrize("mask", ["added", "lowest"])
def test_queries_with_every_key_masked(gx, backend, mask):
    """The first 60 come before all keys. Under -inf they give NaN, and else the values' mean."""
    feed = heads(160, 100)
    gx.matches(masked_attention(MASKS[mask][0], feed), feed, backend)


def test_padding_under_the_lowest_score_leaves_some_queries_all_keys(gx, backend):
    feed = heads(150, 150)
    feed["k"][0, 0, :, 0] = np.where(np.arange(150) % 100 < 60, -1, 1)
    mask = """channel = Gather<axis = 3>(k, zero)  sign = Unsqueeze(channel, last)
        line = Transpose<perm = [0, 2, 1, 3]>(sign)  is_token = Greater(line, none)
        seen = And(causal, is_token)  scores = Where(seen, products, lowest)"""
    gx.matches(masked_attention(mask, feed), feed, backend)


def test_a_window_of_the_greatest_int64_hides_nothing(gx):
    feed = heads(60, 200)
    mask = "far = Abs(age)  cut = Greater(far, window)  scores = Where(cut, hidden, products)"
    gx.matches(masked_attention(mask, feed, np.iinfo(np.int64).max), feed, "cpu")


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize(
    "mask",
    [name if name == "lowest" else pytest.param(name, marks=pytest.mark.long) for name in MASKS],
)
def test_cuda_is_told_both_ends(gx, tmp_path, mask):
    text, _, ends = MASKS[mask]
    feed = heads(200, 300)
    staged = gx.stage(masked_attention(text, feed), feed)
    gx.run("plan", *staged, "-b", "cuda", "--target", "sm_90", env={"GX_DUMP_KERNELS": tmp_path})
    (source,) = (path.read_text() for path in tmp_path.glob("gx_attention*"))
    found = [re.search(rf"{name} = (\d);", source)[1] for name in ("HAS_KEY_START", "LIMITS_KEYS")]
    assert tuple(map(int, found)) == ends
