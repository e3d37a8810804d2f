"""Attention's other caches (windowed, quantised, borrowed, shared) and positions in three axes."""

import numpy as np
import pytest
from harness import ort_outputs
from layers import check, codes, layer_model, message, normal
from test_attention import ROTARY, grouped, grouped_step

WINDOW = 4
WINDOWED = f", local_window_size = {WINDOW}, sliding_window_cache = 1"


def without_stale_rows(model):
    """ONNX Runtime's outputs, with zeros in the rows of a windowed cache that it leaves open."""

    def expected(**feed):
        y, *caches = ort_outputs(model, feed)
        stride = feed["pk"].shape[2] - WINDOW + 1
        for sample, count in enumerate(feed["last"] + 1):
            for cache in caches:
                cache[sample, :, count - max(count - WINDOW, 0) // stride * stride :] = 0
        return [y, *caches]

    return expected


@pytest.mark.parametrize("capacity", [WINDOW, WINDOW + 2])
def test_a_cache_of_only_the_window(gx, quick_backend, capacity):
    text = grouped(WINDOWED + ", do_rotary = 1, softcap = 2.0", ', cos, sin, "", "", sinks')
    sizes = [(3, [3]), (9, [9]), (1, [3, 5, 7, 12]), (2, [5]), (7, [12])]
    feeds = [grouped_step(new, valid, capacity) for new, valid in sizes]
    constants = {"sinks": (4,), **ROTARY}
    expected = without_stale_rows(layer_model(text, feeds[0], **constants))
    check(gx, quick_backend, text, feeds, expected=expected, **constants)


def test_a_cache_shorter_than_its_window_is_refused(gx):
    said = message(gx, "cpu_ref", grouped(WINDOWED), grouped_step(1, [3], 2), 2)
    assert "they are 4 and 2" in said


@pytest.mark.parametrize(("bits", "kind"), [(8, "PER_CHANNEL"), (4, "PER_TENSOR")])
def test_a_quantised_cache(gx, backend, bits, kind):
    text = grouped(
        f', k_quant_type = "{kind}", v_quant_type = "{kind}", kv_cache_bit_width = {bits}',
        ', "", "", "", "", "", k_scale, v_scale',
    )
    shape = (1, 2, 1, 16) if kind == "PER_CHANNEL" else (1,)
    scales = [(1 + np.abs(normal(*shape, seed=seed))) / 2 ** (bits - 1) for seed in (0, 1)]
    feeds = [grouped_step(3, [3], 5), grouped_step(1, [4, 6], 5)]
    for feed in feeds:
        for seed, name in enumerate(("pk", "pv")):
            dtype = np.int8 if bits == 8 else np.uint8
            feed[name] = codes(*feed[name][:3], 2 * bits, dtype=dtype, seed=seed)
    check(gx, backend, text, feeds, k_scale=scales[0], v_scale=scales[1])


def test_a_cache_borrowed_from_another_layer(gx, quick_backend):
    feeds = [grouped_step(3, [3], 3), grouped_step(1, [4, 6], 7), grouped_step(2, [6], 6)]
    feeds = [feed | dict.fromkeys("kv", (feed["q"][0], 0, 32)) for feed in feeds]
    text = grouped(", do_rotary = 1, local_window_size = 4", ", cos, sin")
    check(gx, quick_backend, text, feeds, **ROTARY)


@pytest.mark.parametrize("width", [256, 512])
def test_wide_heads(gx, quick_backend, width):
    def step(new, total):
        feed = {"q": (1, new, 4 * width), "k": (1, new, 2 * width), "v": (1, new, 2 * width)}
        feed |= dict.fromkeys(("pk", "pv"), (1, 2, total - new, width))
        return grouped_step(new, [total], 0) | feed

    check(gx, quick_backend, grouped(), [step(5, 5), step(1, 6)])


@pytest.mark.parametrize(
    "attributes",
    [
        "mrope_section = [2, 3, 3], num_heads = 3, interleaved = 1, scale = 0.5",
        "mrope_section = [5, 2, 1], mrope_layout = 1, num_heads = 2, rotary_embedding_dim = 16",
    ],
)
def test_positions_in_time_height_and_width(gx, backend, attributes):
    text = f"y = com.microsoft.MRotaryEmbedding<{attributes}>(x, positions, cos, sin)"
    positions = np.random.default_rng(0).integers(0, 12, (3, 2, 5))
    check(gx, backend, text, [{"x": (2, 5, 48), "positions": positions}], **ROTARY)


@pytest.mark.parametrize(
    "call",
    [
        'MultiHeadAttention<num_heads = 2>(q, k, v, bias, "", "", pk, pv, used, beams)',
        """DecoderMaskedMultiHeadAttention<num_heads = 2, past_present_share_buffer = 1>
            (q, k, v, "", "", pk, pv, used, width, beams, bias)""",
    ],
)
def test_a_cache_shared_with_the_output_follows_its_beams(gx, quick_backend, call):
    feed = dict.fromkeys("qkv", (6, 1, 64)) | dict.fromkeys(("pk", "pv"), (6, 2, 7, 32))
    feed["beams"] = np.random.default_rng(0).integers(0, 3, (2, 3, 7), np.int32)
    feeds = [feed | {"used": np.int32([used])} for used in (1, 4, 6)]
    text = f"y, keys, values = com.microsoft.{call}"
    check(gx, quick_backend, text, feeds, bias=(192,), width=np.int32([3]))


def test_decoder_masked_cross_attention(gx, backend):
    text = "y = com.microsoft.DecoderMaskedMultiHeadAttention<num_heads = 2>(q, k, v, mask)"
    feed = {"q": (2, 1, 64), "k": (2, 2, 3, 32), "v": (2, 2, 3, 32)}
    check(gx, backend, text, [feed | {"mask": np.int32([[1, 1, 1], [1, 0, 1]])}])


def test_a_shared_cache_that_is_full_is_refused(gx):
    text = 'y = com.microsoft.MultiHeadAttention<num_heads = 1>(x, x, x, "", "", "", pk, pk, used)'
    feed = {"x": (1, 1, 8), "pk": (1, 1, 3, 8), "used": np.int32([3])}
    assert "must fit a cache of length 3" in message(gx, "cpu_ref", text, feed, 2)
