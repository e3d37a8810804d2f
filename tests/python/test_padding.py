"""A batch's padding is not computed where no output depends on it, and no output can tell."""

import numpy as np
import onnx
import pytest
from harness import make_model
from layers import FLOAT_LIMITS, normal
from sweep import assert_sweep

WIDTH, WORDS, LONGEST = 32, 50, 300
START = """words = Gather(table, ids)  length = Shape<start = 1>(ids)
    places = Slice(positions, first, length)  x0 = Add(words, places)
    is_token = Cast<to = 9>(mask)  keys_ok = Unsqueeze(is_token, middle)"""
PADDING = "bias = Where(keys_ok, none, lowest)"
WINDOW = """count = Squeeze(length)  key = Range(zero, count, one)  row = Unsqueeze(key, last)
    age = Sub(row, key)  far = Abs(age)  near = Less(far, window)  seen = And(near, keys_ok)
    bias = Where(seen, none, lowest)"""
BIASED = """size = Concat<axis = 0>(length, length)  near = Slice(relative, origin, size, middle)
    hidden = Where(keys_ok, none, lowest)  bias = Add(near, hidden)"""
HEADS = """@%a = MatMul($, w%)  @%b = Add(@%a, b)  @%c = Reshape(@%b, heads)"""
LAYER = """@q = Transpose<perm = [0, 2, 1, 3]>(@qc)  @k = Transpose<perm = [0, 2, 3, 1]>(@kc)
    @v = Transpose<perm = [0, 2, 1, 3]>(@vc)  @p = MatMul(@q, @k)  @s = Add(@p, bias)
    @w = Softmax(@s)  @m = MatMul(@w, @v)  @t = Transpose<perm = [0, 2, 1, 3]>(@m)
    @j = Reshape(@t, joined)  @o = MatMul(@j, wo)  @r = Add(@o, $)
    @n = LayerNormalization(@r, scale)  @u = MatMul(@n, wq)  @e = Relu(@u)  @ = Add(@e, @n)"""
MEAN = """wide = Unsqueeze({}, last)  weight = Cast<to = 1>(wide)  kept = Mul(x2, weight)
    sums = ReduceSum<keepdims = 0>(kept, along)  counts = ReduceSum<keepdims = 0>(weight, along)
    some = Max(counts, tiny)  y = Div(sums, some)"""
POOLS = {"mean": MEAN.format("mask"), "first": "y = Gather<axis = 1>(x2, zero)"}


def layer(number):
    source = f"x{number - 1}"
    text = " ".join(HEADS.replace("%", name) for name in "qkv") + " " + LAYER
    return text.replace("$", source).replace("@", f"x{number}")


def encoder(feed, pool, bias=PADDING, outputs=("y",), is_static=False):
    text = f"{START} {bias} {layer(1)} {layer(2)} {pool}"
    integers = {
        "zero": 0,
        "one": 1,
        "window": 9,
        "first": [0],
        "origin": [0, 0],
        "along": [1],
        "last": [-1],
    }
    shapes = {"middle": [1, 2], "heads": [0, 0, 2, WIDTH // 2], "joined": [0, 0, WIDTH]}
    floats = {"none": 0, "tiny": 1e-9, "lowest": np.finfo(np.float32).min}
    constants = {
        **{name: np.int64(value) for name, value in (integers | shapes).items()},
        **{name: np.float32(value) for name, value in floats.items()},
        **{f"w{name}": normal(WIDTH, WIDTH, seed=ord(name), scale=0.15) for name in "qkvo"},
        "b": normal(WIDTH, scale=0.1),
        "scale": normal(WIDTH, seed=1),
        "relative": normal(2, LONGEST, LONGEST),
        "table": normal(WORDS, WIDTH),
        "positions": normal(LONGEST, WIDTH),
    }
    nodes = onnx.parser.parse_graph(f"test () => () {{ {text} }}").node
    declared = {} if is_static else {name: ["batch", "length"] for name in feed}
    return make_model(nodes, feed, outputs, constants, shapes=declared)


def batch(length, copies=1):
    """Whole, short, one token, padded on the left and on both sides, with a hole, and empty."""
    place = np.arange(length)
    third = length // 3
    middle = (place >= third) & (place < 2 * third)
    rows = [place >= 0, place < third, place < 1, place >= third, middle, ~middle, place < 0]
    mask = np.int64(rows * copies)
    return {"ids": np.random.default_rng(length).integers(0, WORDS, mask.shape), "mask": mask}


def is_packed(gx, model, feed, *backend):
    return "scatter" in gx.run("plan", *gx.stage(model, feed), "-b", *backend).stdout


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("bias", [PADDING, WINDOW, BIASED], ids=["padding", "window", "biased"])
def test_any_mask_at_several_sizes(gx, pool, bias):
    feeds = [batch(100), batch(6), batch(61, 3), batch(100)]
    feeds[-1]["mask"][:] = np.arange(100) < 17
    model = encoder(feeds[0], POOLS[pool], bias)
    assert is_packed(gx, model, feeds[0], "cpu")
    assert_sweep(gx, "cpu", model, feeds, options=(*FLOAT_LIMITS, "--poison"))


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("is_static", [False, True])
def test_a_large_batch_on_cuda(gx, require, pool, is_static):
    feed = batch(LONGEST, 3)
    model = encoder(feed, POOLS[pool], is_static=is_static)
    assert_sweep(gx, require("cuda"), model, [feed], options=(*FLOAT_LIMITS, "--poison"))


def test_a_pool_with_a_mask_of_its_own(gx):
    """It is shorter than attention's in some sequences, and longer in others."""
    feed = batch(90)
    feed["pooled"] = np.int64(np.arange(90) < [[10], [60], [1], [90], [5], [0], [33]])
    model = encoder(feed, MEAN.format("pooled"), is_static=True)
    assert is_packed(gx, model, feed, "cpu")
    assert_sweep(gx, "cpu", model, [feed], options=(*FLOAT_LIMITS, "--poison"))


def test_a_nan_stays_in_its_sequence(gx):
    feed = batch(90)
    feed["ids"] = feed["ids"].clip(1)
    feed["ids"][2, 0] = 0
    model = encoder(feed, POOLS["mean"])
    (table,) = (tensor for tensor in model.graph.initializer if tensor.name == "table")
    table.raw_data = np.float32([np.nan] * WIDTH).tobytes() + table.raw_data[4 * WIDTH :]
    (pooled,) = gx.matches(model, feed, "cpu")
    assert np.isnan(pooled).any(1).tolist() == [False, False, True, False, False, False, False]


@pytest.mark.parametrize(("shown", "packs"), [("x2", False), ("x1", True)])
def test_tokens_that_are_an_output_are_all_computed(gx, shown, packs):
    feed = batch(90)
    model = encoder(feed, POOLS["mean"], outputs=("y", shown))
    assert is_packed(gx, model, feed, "cpu") == packs
    assert_sweep(gx, "cpu", model, [feed], options=(*FLOAT_LIMITS, "--poison"))


def test_a_scalar_of_all_tokens_needs_them_all(gx):
    """T5 clips its activations in fp16 by a limit that it finds so."""
    feed = batch(90)
    pool = """top = ReduceMax<keepdims = 0>(x1)  least = Neg(top)  kept = Clip(x2, least, top)
        mixed = MatMul(kept, wo)  y = Clip(mixed, least, top)"""
    model = encoder(feed, pool)
    assert not is_packed(gx, model, feed, "cpu")
    assert_sweep(gx, "cpu", model, [feed], options=(*FLOAT_LIMITS, "--poison"))


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.long
@pytest.mark.parametrize(("length", "packs"), [(100, False), (LONGEST, True)])
def test_cuda_packs_only_large_batches(gx, length, packs):
    feed = batch(length, 3)
    assert is_packed(gx, encoder(feed, POOLS["mean"]), feed, "cuda", "--target", "sm_90") == packs
