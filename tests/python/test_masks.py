"""Attention under masks and biases that are tensors, spelt as exporters spell them."""

import numpy as np
import onnx
import pytest
from harness import make_model
from layers import FLOAT_LIMITS, filled, normal
from sweep import assert_sweep

LOWEST = np.finfo(np.float32).min
HEADS = 4
PADDING = """is_token = Cast<to = 9>(mask)  keys_ok = Unsqueeze(is_token, middle)"""
NUMBERS = (
    """wide = Unsqueeze(mask, middle)  ones = Cast<to = 1>(wide)  inverted = Sub(unit, ones)"""
)
ADDED = "bias = Where(seen, none, hiding)  scores = Add(products, bias)"
WINDOW = """length = Shape<start = 1>(mask)  count = Squeeze(length)  key = Range(zero, count, one)
    row = Unsqueeze(key, last)  age = Sub(row, key)  far = Abs(age)  near = Less(far, window)"""
MASKS = {
    "padding": f"{PADDING} seen = Identity(keys_ok) {ADDED}",
    "window": f"{PADDING} {WINDOW} seen = And(near, keys_ok) {ADDED}",
    "multiplied": f"{NUMBERS} bias = Mul(inverted, hiding)  scores = Add(products, bias)",
    "filled": f"""{NUMBERS} cut = Cast<to = 9>(inverted)  bias = Where(cut, hiding, inverted)
        scores = Add(products, bias)""",
    "pairs": """wide = Unsqueeze(mask, middle)  tall = Transpose<perm = [0, 1, 3, 2]>(wide)
        pairs = Mul(wide, tall)  seen = Cast<to = 9>(pairs)  cut = Not(seen)
        scores = Where(cut, hiding, products)""",
}


def attention(text, feed, is_static=False, **constants):
    text = f"""turned = Transpose<perm = [0, 1, 3, 2]>(k)  sums = MatMul(q, turned)
        products = Div(sums, three)  {text}  weights = Softmax(scores)  y = MatMul(weights, v)"""
    nodes = onnx.parser.parse_graph(f"test () => () {{ {text} }}").node
    integers = {"zero": 0, "one": 1, "window": 20, "last": [1], "middle": [1, 2]}
    floats = {"none": 0, "unit": 1, "three": 3, "hiding": LOWEST}
    constants = {
        **{name: np.int64(value) for name, value in integers.items()},
        **{name: np.float32(value) for name, value in floats.items()},
        **constants,
    }
    shapes = {name: ["batch", HEADS, "length", 8] for name in "qkv"} | {"mask": ["batch", "length"]}
    return make_model(nodes, feed, initializers=constants, shapes={} if is_static else shapes)


def heads(batch, length, **others):
    return filled(dict.fromkeys("qkv", (batch, HEADS, length, 8)) | others)


def padded(length):
    """Whole, padded on the right, on the left and on both sides, with a hole, and empty."""
    place = np.arange(length)
    third = length // 3
    middle = (place >= third) & (place < 2 * third)
    rows = [place >= 0, place < third, place >= third, middle, ~middle, place < 0]
    return heads(len(rows), length, mask=np.int64(rows))


def kernels(gx, model, feed, *backend):
    lines = gx.run("plan", *gx.stage(model, feed), "-b", *backend).stdout.splitlines()
    return [line.split()[0] for line in lines if " -> " in line]


@pytest.mark.parametrize("mask", MASKS)
def test_masks_from_data_at_several_lengths(gx, mask):
    feeds = [padded(length) for length in (150, 7, 601)]
    assert_sweep(gx, "cpu", attention(MASKS[mask], feeds[0]), feeds, options=FLOAT_LIMITS)


@pytest.mark.parametrize("mask", ["window", "pairs"])
def test_masks_from_data_on_a_device(gx, device, mask):
    feed = padded(215)
    gx.matches(attention(MASKS[mask], feed), feed, device)


def test_an_infinite_mask_leaves_empty_rows_nan(gx, backend):
    feed = padded(215)
    gx.matches(attention(MASKS["window"], feed, hiding=np.float32(-np.inf)), feed, backend)


@pytest.mark.parametrize("mask", ["padding", "window", "multiplied", "filled"])
@pytest.mark.parametrize("hiding", [LOWEST, -65504])
def test_the_cpu_does_not_read_values_far_in_the_padding(gx, mask, hiding):
    feed = heads(2, 400, mask=np.int64(np.arange(400) < [[100], [60]]))
    model = attention(MASKS[mask], feed, hiding=np.float32(hiding), window=np.int64(350))
    (expected,) = gx.matches(model, feed, "cpu")
    feed["v"][:, :, 200:] = np.nan
    gx.matches(model, feed, "cpu", expected=[expected])


def test_a_mask_of_numbers_may_hold_biases_too(gx, backend):
    bias = np.where(padded(215)["mask"], np.float32(0), LOWEST)[:, None, None].repeat(215, 2)
    bias[0, 0, 100:] = normal(115, 215)
    bias[1, 0, 7, 3] = -2
    feed = heads(6, 215, bias=bias)
    gx.matches(attention("scores = Add(products, bias)", feed, True), feed, backend)


@pytest.mark.parametrize("as_numbers", [False, True])
def test_a_constant_mask_is_summarised_at_set_up(gx, backend, as_numbers):
    seen = np.tri(300, dtype=bool) & ~np.tri(300, k=-40, dtype=bool)
    seen[250, 230] = seen[290] = False
    feed = heads(3, 300)
    if as_numbers:
        bias = np.where(seen, np.float32(0), LOWEST)
        model = attention("scores = Add(products, bias)", feed, True, bias=bias)
    else:
        model = attention(ADDED, feed, True, seen=seen)
    gx.matches(model, feed, backend)
    assert kernels(gx, model, feed, "cpu") == ["attention"]


def test_a_key_that_only_a_bias_hides_does_not_pass_for_seen(gx, backend):
    """Each head's bias hides all of the first queries' keys, so those weigh the later keys too."""
    bias = np.zeros((3, HEADS, 300, 300), np.float32)
    bias[..., :50] = LOWEST
    feed = heads(3, 300, extra=bias)
    text = "biased = Add(products, extra)  scores = Where(seen, biased, hiding)"
    gx.matches(attention(text, feed, True, seen=np.tri(300, dtype=bool)), feed, backend)


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize(("length", "expected"), [(128, []), (1024, ["row"])])
def test_only_large_attention_gets_a_launch_for_its_mask(gx, length, expected):
    feed = heads(1, length, mask=np.ones((1, length), np.int64))
    model = attention(MASKS["padding"], feed)
    assert kernels(gx, model, feed, "cuda", "--target", "sm_90") == [*expected, "attention"]


GATHERED = """spread = Expand(places, sizes)  bias = GatherElements<axis = 3>(table, spread)
    scores = Add(products, bias)"""


def gathering(places, is_constant):
    feed = heads(2, 70, table=(2, HEADS, 70, 9), **({} if is_constant else {"places": places}))
    constants = {"places": places} if is_constant else {}
    return attention(GATHERED, feed, True, sizes=np.int64([2, HEADS, 70, 70]), **constants), feed


@pytest.mark.parametrize(("least", "is_constant"), [(0, True), (-9, True), (-9, False)])
def test_a_gathered_bias(gx, backend, least, is_constant):
    places = np.random.default_rng(0).integers(least, 9, (70, 70))
    gx.matches(*gathering(places, is_constant), backend)


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_bad_index_of_a_gathered_bias_is_reported(gx, backend, is_constant):
    places = np.zeros((70, 70), np.int64)
    places[41, 69] = 9
    staged = gx.stage(*gathering(places, is_constant))
    message = gx.run("exec", *staged, "-b", backend, status=1).stderr
    assert "index 9 is out of range for an axis of size 9" in message


def test_constant_biases_of_heads_and_of_windows(gx, backend):
    feed = heads(6, 49)
    text = """biased = Add(products, relative)  windows = Reshape(biased, split)
        shifted = Add(windows, shift)  scores = Reshape(shifted, joined)"""
    model = attention(
        text,
        feed,
        True,
        relative=normal(HEADS, 49, 49),
        shift=normal(3, 1, 49, 49),
        split=np.int64([2, 3, HEADS, 49, 49]),
        joined=np.int64([6, HEADS, 49, 49]),
    )
    gx.matches(model, feed, backend)


@pytest.mark.parametrize("changed", [None, (0, 1, 1), (2, 4, 0), (1, 0, 1)])
def test_constant_indices_that_count_evenly_or_nearly_so(gx, backend, changed):
    """Exports spread a padding mask by such a gather."""
    places = np.stack(np.meshgrid([2, 1, 0], np.arange(1, 10, 2), indexing="ij"), 2)
    if changed:
        places[changed] += 1
    feed = filled({"x": (4, 11)})
    node = onnx.helper.make_node("GatherND", ["x", "places"], ["y"])
    gx.matches(make_model([node], feed, initializers={"places": places}), feed, backend)
