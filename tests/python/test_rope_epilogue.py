"""RoPE in the epilogue of the matmul that makes attention's queries and keys."""

import numpy as np
import onnx
import pytest
from harness import make_model
from layers import filled, normal

WIDTH, HEADS, CHANNELS = 32, 2, 16
FUSED = """sums = MatMul(x, w)  joined = Add(sums, b)
    q0, k0, v0 = Split<axis = 2, num_outputs = 3>(joined)"""
APART = "q0 = MatMul(x, wq)  k0 = MatMul(x, wk)  v0 = MatMul(x, wv)"
HALVES = """@a, @b = Split<axis = 3, num_outputs = 2>(@2)  @n = Neg(@b)
    @r = Concat<axis = 3>(@n, @a)  @c = Mul(@2, cos)  @s = Mul(@r, sin)  @ = Add(@c, @s)"""
OPERATOR = "@ = RotaryEmbedding(@2, half_cos, half_sin)"
NEIGHBOURS = "@ = RotaryEmbedding<interleaved = 1>(@2, half_cos, half_sin)"
CASES = {
    "fused": (FUSED, HALVES, HALVES),
    "apart": (APART, OPERATOR, OPERATOR),
    "neighbours": (FUSED, NEIGHBOURS, NEIGHBOURS),
    "unlike": (FUSED, HALVES, NEIGHBOURS),
}


def layer(case, length=40, outputs=("y",)):
    projections, queries, keys = CASES[case]
    split = "@1 = Reshape(@0, heads)  @2 = Transpose<perm = [0, 2, 1, 3]>(@1)"
    text = f"""{projections} {" ".join(split.replace("@", name) for name in "qkv")}
        {queries.replace("@", "q")} {keys.replace("@", "k")}
        turned = Transpose<perm = [0, 1, 3, 2]>(k)  scores = MatMul(q, turned)
        weights = Softmax(scores)  y = MatMul(weights, v2)"""
    constants = {
        **{f"w{name}": normal(WIDTH, WIDTH, seed=ord(name), scale=0.1) for name in "qkv"},
        **filled(dict.fromkeys(("cos", "sin"), (length, CHANNELS))),
        **filled(dict.fromkeys(("half_cos", "half_sin"), (2, length, CHANNELS // 2))),
        "w": normal(WIDTH, 3 * WIDTH, scale=0.1),
        "b": normal(3 * WIDTH, scale=0.1),
        "heads": np.int64([0, 0, HEADS, CHANNELS]),
    }
    feed = filled({"x": (2, length, WIDTH)})
    nodes = onnx.parser.parse_graph(f"test () => () {{ {text} }}").node
    return make_model(nodes, feed, list(outputs), initializers=constants, opset=23), feed


@pytest.mark.parametrize("case", CASES)
def test_each_spelling_on_a_gpu(gx, gpu, case):
    gx.matches(*layer(case), gpu)


def test_keys_that_are_an_output_keep_their_order(gx, gpu):
    gx.matches(*layer("fused", outputs=("y", "k")), gpu)


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("case", ["fused", "apart", "neighbours"])
def test_the_rotation_takes_no_launch(gx, case):
    plan = gx.run("plan", *gx.stage(*layer(case)), "-b", "cuda", "--target", "sm_90").stdout
    assert "plan: 2 launches" in plan
