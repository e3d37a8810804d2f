"""Layers that carry a state of fixed size, and their gates, against ONNX Runtime."""

import numpy as np
import pytest
from layers import check, cuda_forms, message, normal

WIDTH = 8


def unit_keys(*shape):
    keys = normal(*shape, WIDTH, seed=7)
    return keys / np.linalg.norm(keys, axis=-1, keepdims=True)


def linear_step(batch, tokens, heads, rule, decay_width=1):
    """`heads` are those of the queries, the keys and the values."""
    feed = {
        "q": (batch, tokens, heads[0] * WIDTH),
        "k": unit_keys(batch, tokens, heads[1]).reshape(batch, tokens, -1),
        "v": (batch, tokens, heads[2] * 6),
        "state": (batch, heads[2], WIDTH, 6),
    }
    if "gated" in rule:
        feed["decay"] = -np.abs(normal(batch, tokens, heads[2] * decay_width, scale=0.1))
    if "delta" in rule:
        feed["beta"] = 1 / (1 + np.exp(normal(batch, tokens, heads[2], seed=1)))
    return feed


def linear(heads, rule):
    decay = "decay" if "gated" in rule else '""'
    beta = ", beta" if "delta" in rule else ""
    return f"""y, next = com.microsoft.LinearAttention
        <q_num_heads = {heads[0]}, kv_num_heads = {heads[2]}, update_rule = "{rule}">
        (q, k, v, state, {decay}{beta})"""


@pytest.mark.parametrize(
    ("heads", "rule"),
    [((2, 2, 4), "gated_delta"), ((4, 1, 2), "delta"), ((2, 2, 2), "gated"), ((1, 1, 1), "linear")],
)
def test_linear_attention_in_steps_and_in_chunks(gx, quick_backend, heads, rule):
    sizes = [(2, 1), (2, 5), (2, 64), (2, 150)] if rule == "gated_delta" else [(1, 1), (1, 70)]
    check(
        gx, quick_backend, linear(heads, rule), [linear_step(*size, heads, rule) for size in sizes]
    )


def test_each_channel_may_decay_at_its_own_rate(gx, quick_backend):
    feeds = [linear_step(1, tokens, (2, 2, 2), "gated_delta", WIDTH) for tokens in (1, 20)]
    check(gx, quick_backend, linear((2, 2, 2), "gated_delta"), feeds)


def test_a_steep_decay_costs_the_tokens_after_it_no_digits(gx, backend):
    feed = linear_step(1, 70, (1, 1, 1), "gated_delta")
    feed["decay"][0, [3, 40], 0] = -1e5, -np.inf
    check(gx, backend, linear((1, 1, 1), "gated_delta"), [feed])


def test_a_state_wider_than_the_cpu_takes_at_once(gx, quick_backend):
    feed = linear_step(1, 3, (1, 1, 1), "gated_delta") | {
        "v": (1, 3, 70),
        "state": (1, 1, WIDTH, 70),
    }
    check(gx, quick_backend, linear((1, 1, 1), "gated_delta"), [feed])


@pytest.mark.parametrize("width", [13, 128])
def test_keys_of_other_widths(gx, quick_backend, width):
    keys = normal(2, 41, width, seed=7)
    feed = linear_step(2, 41, (1, 1, 2), "gated_delta") | {
        "q": normal(2, 41, width, scale=0.3),
        "k": keys / np.linalg.norm(keys, axis=-1, keepdims=True),
        "state": (2, 2, width, 6),
    }
    check(gx, quick_backend, linear((1, 1, 2), "gated_delta"), [feed])


@pytest.mark.parametrize(("tokens", "target"), [(1, "sm_75"), (70, "sm_90")])
def test_the_outputs_and_the_state_are_one_launch_on_cuda(gx, nvrtc, tokens, target):
    form = (2, 2, 4), "gated_delta"
    forms = cuda_forms(gx, linear(*form), linear_step(2, tokens, *form), target)
    assert forms == ["delta_rule"]


DELTA_NET = """y, next = com.microsoft.GatedDeltaNet
    <qk_l2_norm = 1, gate_activation = "{}", beta_activation = "sigmoid">
    ({}, "", decay, beta, state, a_log, dt_bias)"""


def test_gated_delta_net(gx, quick_backend):
    def step(*tokens):
        feed = {"q": (*tokens, 2, 8), "k": (*tokens, 2, 8), "v": (*tokens, 4, 6)}
        return feed | {"decay": (*tokens, 4), "beta": (*tokens, 4), "state": (2, 4, 6, 8)}

    text = DELTA_NET.format("softplus", "q, k, v")
    check(gx, quick_backend, text, [step(2, 1), step(2, 70)], a_log=(4,), dt_bias=(4,))


def test_gated_delta_net_packed_with_a_decay_for_each_channel(gx, quick_backend):
    feed = {"q": (10, 56), "decay": (10, 4, 8), "beta": (10, 4), "state": (2, 4, 6, 8)}
    text = DELTA_NET.format("kda", 'q, "", ""')
    check(gx, quick_backend, text, [feed], a_log=(4,), dt_bias=(4, 8))


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ('activation = "silu"', lambda time: (2, 6, time)),
        ("channels_last = 1", lambda time: (2, time, 2, 3)),
    ],
)
def test_causal_convolution(gx, backend, attributes, shape):
    text = f"y, next = com.microsoft.CausalConvWithState<{attributes}>(x, w, bias, state)"
    feeds = [{"x": shape(time), "state": shape(3)} for time in (1, 2, 9)]
    check(gx, backend, text, feeds, w=(6, 1, 4), bias=(6,))


def test_gates(gx, backend):
    text = """
        decay, beta = com.microsoft.LinearAttentionGate(x, bias, steepness, z)
        silu = com.microsoft.GatedRMSNorm(x, scale, z)
        sigmoid = com.microsoft.GatedRMSNorm<activation = "sigmoid", epsilon = 0.5>(x, scale, z)
        sum = com.microsoft.GatedAdd(x, z, gate)
    """
    feed = {"x": (2, 3, 12), "z": (2, 3, 12), "gate": (2, 3, 1)}
    check(gx, backend, text, [feed], bias=(12,), steepness=(12,), scale=(4,))


@pytest.mark.parametrize("attribute", ["state_window = 2", "ndim = 2", "input_channels = 4"])
def test_other_forms_of_the_convolution_are_refused_by_name(gx, attribute):
    text = f"y = com.microsoft.CausalConvWithState<{attribute}>(x, w)"
    assert attribute.split()[0] in message(gx, "cpu_ref", text, {"x": (1, 6, 2)}, 2, w=(6, 1, 4))
