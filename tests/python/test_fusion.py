"""What is fused, and that what only nearly fits a pattern stays right."""

import numpy as np
import pytest
from harness import make_model
from onnx import helper

from models import layout


class Sketch:
    """Collects nodes, inputs and weights; each call of `op` returns the name of its result."""

    def __init__(self, dtype=np.float32):
        self.rng = np.random.default_rng(0)
        self.dtype = dtype
        self.nodes, self.inputs, self.weights = [], {}, {}

    def input(self, *shape):
        name = f"input{len(self.inputs)}"
        self.inputs[name] = self.rng.uniform(-1, 1, shape).astype(self.dtype)
        return name

    def constant(self, values, dtype=None):
        name = f"weight{len(self.weights)}"
        self.weights[name] = np.asarray(values, dtype or self.dtype)
        return name

    def integers(self, *values):
        return self.constant(values, np.int64)

    def weight(self, *shape):
        return self.constant(self.rng.uniform(-0.3, 0.3, shape))

    def op(self, kind, *inputs, **attributes):
        name = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def dense(self, value, depth, width):
        product = self.op("MatMul", value, self.weight(depth, width))
        return self.op("Add", product, self.weight(width))

    def norm(self, value):
        last = self.integers(-1)
        centred = self.op("Sub", value, self.op("ReduceMean", value, last))
        variance = self.op("ReduceMean", self.op("Pow", centred, self.constant(2)), last)
        return self.op(
            "Div", centred, self.op("Sqrt", self.op("Add", variance, self.constant(1e-5)))
        )

    def model(self, *outputs):
        return make_model(self.nodes, self.inputs, outputs, self.weights)


def kinds_of(plan):
    return [step["kind"] for step in plan["steps"]]


@pytest.fixture
def kernels(gx, device):
    """kernels(sketch, outputs...) checks the numbers and returns the kind of each launch."""

    def run(sketch, *outputs, **limits):
        model = sketch.model(*outputs)
        gx.matches(model, sketch.inputs, device, **{"rtol": 1e-3, "atol": 1e-4, **limits})
        return kinds_of(gx.plan(model, sketch.inputs, "-b", device))

    return run


@pytest.fixture
def cuda_kernels(gx, nvrtc):
    def plan(sketch, *outputs):
        return kinds_of(gx.plan(sketch.model(*outputs), sketch.inputs, "--target", "sm_80"))

    return plan


# ---- Whole networks ----

LAYER = ["matmul", "attention", "matmul", "row", "matmul", "matmul", "row"]


@pytest.mark.parametrize(
    ("name", "layers"),
    [("minilm", 6), ("bert-tiny-random-torchscript", 2), ("bert-tiny-random-dynamo", 2)],
)
def test_an_encoder_takes_seven_kernels_a_layer(gx, device, network, name, layers):
    folder = network(name)
    inputs = layout.input_arguments(layout.data_sets(folder)[-1])
    kinds = kinds_of(gx.json("plan", folder / "model.onnx", *inputs, "-b", device))
    first = kinds.index("matmul")
    assert kinds[first : first + 7 * layers] == LAYER * layers
    assert len(kinds) <= 7 * layers + 3


def test_a_resnet_takes_one_kernel_a_convolution(gx, device, network):
    kinds = kinds_of(gx.json("plan", network("resnet18-torchscript") / "model.onnx", "-b", device))
    assert kinds.count("matmul") == 20 + 1
    assert len(kinds) <= 20 + 4


# ---- Maps and folds ----


def test_a_norm_spelt_out_is_one_kernel(kernels):
    graph = Sketch()
    total = graph.op("Add", graph.input(3, 5, 96), graph.input(5, 96))
    assert kernels(graph, graph.norm(total)) == ["row"]


def test_a_group_norm_between_convolutions_is_one_kernel(kernels):
    graph = Sketch()
    image = graph.op("Conv", graph.input(2, 8, 12, 10), graph.weight(16, 8, 1, 1))
    groups = graph.op("Reshape", image, graph.integers(2, 4, -1))
    normed = graph.op("InstanceNormalization", groups, graph.weight(4), graph.weight(4))
    image = graph.op(
        "Mul", graph.op("Reshape", normed, graph.op("Shape", image)), graph.weight(16, 1, 1)
    )
    image = graph.op("Mul", image, graph.op("Sigmoid", image))
    result = graph.op("Conv", image, graph.weight(8, 16, 1, 1))
    assert kernels(graph, result) == ["matmul", "row", "matmul"]


def test_statistics_along_two_axes_are_not_recomputed_for_each_element(kernels):
    graph = Sketch()
    value = graph.input(70, 80)
    means = [graph.op("ReduceMean", value, graph.integers(axis)) for axis in (0, 1)]
    assert (
        kernels(graph, graph.op("Sub", graph.op("Sub", value, means[0]), means[1])) == ["row"] * 2
    )


def test_a_very_long_fold_is_shared_out(kernels):
    graph = Sketch()
    assert kernels(graph, graph.op("ReduceMean", graph.input(300_001))) == ["row"] * 2


def test_a_fold_inside_a_concat_reads_only_its_own_rows(kernels):
    graph = Sketch()
    sums = graph.op("ReduceSum", graph.input(3, 100), graph.integers(1))
    assert len(kernels(graph, graph.op("Concat", graph.input(500, 1), sums, axis=0))) == 2


def test_a_minimum_and_a_maximum_share_a_launch(kernels):
    graph = Sketch()
    value, last = graph.input(6, 200), graph.integers(1)
    assert kernels(
        graph, graph.op("ReduceMin", value, last), graph.op("ReduceMax", value, last)
    ) == ["row"]


def test_reshapes_and_transposes_cost_nothing(kernels):
    graph = Sketch()
    value = graph.input(4, 6, 10)
    for shape in [(24, 10), (5, 48), (2, 120), (15, 16)] * 3:
        value = graph.op("Transpose", graph.op("Reshape", value, graph.integers(*shape)))
    assert kernels(graph, value) == ["map"]


def test_a_long_chain_of_shuffles_is_cut_before_its_indices_explode(gx):
    graph = Sketch()
    value = graph.input(7, 16)
    for _ in range(100):
        value = graph.op("Reshape", graph.op("Transpose", value), graph.integers(7, 16))
    gx.matches(graph.model(value), graph.inputs, "cpu")
    assert 1 < gx.plan(graph.model(value), graph.inputs, "-b", "cpu")["launches"] < 20


def test_thousands_of_temporaries_take_turns_in_little_memory(gx):
    graph = Sketch()
    first = value = graph.input(3, 8)
    weights = {size: graph.weight(size, 32 - size) for size in (8, 24)}
    for _ in range(2100):
        hidden = graph.op("MatMul", value, weights[8])
        value = graph.op("Add", graph.op("MatMul", hidden, weights[24]), first)
    model = graph.model(value)
    expected = graph.inputs[first]
    for _ in range(2100):
        expected = expected @ graph.weights[weights[8]] @ graph.weights[weights[24]]
        expected += graph.inputs[first]
    gx.matches(model, graph.inputs, "cpu", expected=[expected])
    plan = gx.plan(model, graph.inputs, "-b", "cpu")
    assert plan["launches"] == 4200
    assert plan["working_bytes"] < 2000


def test_a_long_chain_of_diamonds_is_cut_into_few_kernels(kernels):
    graph = Sketch()
    value, half = graph.input(64), graph.constant(0.5)
    for _ in range(1000):
        value = graph.op("Mul", graph.op("Add", value, graph.op("Abs", value)), half)
    assert 1 < len(kernels(graph, value)) < 20


def test_stencils_that_double_their_reads_do_not_explode(kernels):
    graph = Sketch()
    value = graph.input(200)
    for _ in range(40):
        sides = [
            graph.op("Slice", value, graph.integers(start), graph.integers(end))
            for start, end in ((0, -1), (1, 1000))
        ]
        value = graph.op("Max", *sides)
    assert len(kernels(graph, value)) <= 20


def test_more_inputs_than_a_kernel_can_take(kernels):
    graph = Sketch()
    parts = [graph.input(2, 1 + part % 3) for part in range(300)]
    assert 1 < len(kernels(graph, graph.op("Concat", *parts, axis=1))) < 100


# ---- Matmuls ----


def test_an_epilogue_goes_through_a_diamond_and_a_transpose(kernels):
    graph = Sketch()
    value = graph.dense(graph.input(2, 9, 16), 16, 24)
    heads = graph.op(
        "Reshape", graph.op("Mul", value, graph.op("Erf", value)), graph.integers(2, 9, 3, 8)
    )
    turned = graph.op("Transpose", heads, perm=[0, 2, 1, 3])
    assert kernels(graph, graph.op("Add", turned, graph.input(2, 3, 9, 8))) == ["matmul"]


def test_an_epilogue_does_not_take_a_map_that_reads_another_element(kernels):
    graph = Sketch()
    value = graph.dense(graph.input(16, 16), 16, 16)
    assert kernels(graph, graph.op("Add", value, graph.op("Transpose", value))) == ["matmul", "map"]


def test_matmuls_of_one_input_are_merged(kernels):
    graph = Sketch()
    value = graph.input(12, 16)
    assert kernels(graph, *[graph.dense(value, 16, width) for width in (8, 24, 16)]) == ["matmul"]


def test_a_matmul_is_not_merged_with_one_that_it_needs(kernels):
    graph = Sketch()
    value = graph.input(12, 16)
    first = graph.op("Softmax", graph.dense(value, 16, 8))
    second = graph.op("Add", graph.dense(value, 16, 8), first)
    # The last addition may instead go to the softmax, and then neither needs the other.
    assert kernels(graph, second) in (["matmul", "row", "matmul"], ["matmul", "row"])


def nibbles(graph, value, depth, width):
    codes = graph.constant(graph.rng.integers(0, 256, (width, depth // 32, 16)), np.uint8)
    scales = graph.constant(graph.rng.uniform(0.01, 0.02, width * depth // 32))
    sizes = {"K": depth, "N": width, "bits": 4, "block_size": 32}
    return graph.op("MatMulNBits", value, codes, scales, domain="com.microsoft", **sizes)


def test_quantised_matmuls_of_one_input_are_merged(kernels):
    graph = Sketch()
    value = graph.input(12, 64)
    outputs = [graph.op("Cast", nibbles(graph, value, 64, width), to=1) for width in (8, 24)]
    assert kernels(graph, *outputs) == ["matmul"]


@pytest.mark.parametrize("channels", [1, 3, 10])
def test_a_convolution_of_few_channels_is_widened(kernels, channels):
    graph = Sketch()
    image, weights = graph.input(1, channels, 45, 50), graph.weight(64, channels, 7, 7)
    result = graph.op("Conv", image, weights, pads=[3, 2, 3, 3], strides=[2, 2])
    assert kernels(graph, result) == ["map", "matmul"]


def test_widening_keeps_an_infinity_inside_its_windows(gx, device):
    graph = Sketch()
    image = graph.input(1, 3, 40, 40)
    graph.inputs[image][0, 1, 20, 20] = np.inf
    model = graph.model(graph.op("Conv", image, graph.weight(64, 3, 7, 7), pads=[3] * 4))
    (result,) = gx.exec(model, graph.inputs, "-b", device, "--no-fallback")
    assert np.count_nonzero(~np.isfinite(result)) == 64 * 7 * 7


@pytest.mark.parametrize(("rows", "launches"), [(1, 2), (64, 3)])
def test_a_gated_layer_of_few_rows_is_two_kernels(cuda_kernels, rows, launches):
    graph = Sketch(np.float16)
    value = graph.input(rows, 64)
    normed = graph.norm(value)
    gate, up = graph.dense(normed, 64, 128), graph.dense(normed, 64, 128)
    gated = graph.op("Mul", graph.op("Mul", gate, graph.op("Sigmoid", gate)), up)
    assert len(cuda_kernels(graph, graph.op("Add", graph.dense(gated, 128, 64), value))) == launches


# ---- Attention ----


def attention(graph, axis=-1, filler=0, after=None):
    """Returns the weights and the result. One query may see no key at all."""
    queries, keys, values = (graph.input(2, 3, 9, 16) for _ in range(3))
    scale = graph.constant(0.5)
    turned = graph.op("Mul", graph.op("Transpose", keys, perm=[0, 1, 3, 2]), scale)
    mask = graph.input(2, 1, 9, 9)
    graph.inputs[mask][0, 0, 4] = -np.inf
    scores = graph.op("Add", graph.op("MatMul", graph.op("Mul", queries, scale), turned), mask)
    weights = graph.op("Softmax", scores, axis=axis)
    weights = graph.op("Where", graph.op("IsNaN", weights), graph.constant(filler), weights)
    weights = graph.op(after, weights) if after else weights
    return weights, graph.op("Transpose", graph.op("MatMul", weights, values), perm=[0, 2, 1, 3])


def test_attention_is_one_kernel(kernels):
    graph = Sketch()
    assert kernels(graph, attention(graph)[1]) == ["attention"]


@pytest.mark.parametrize("change", [{"axis": 2}, {"filler": 0.25}, {"after": "Sqrt"}], ids=str)
def test_what_is_nearly_attention_is_not_fused(kernels, change):
    graph = Sketch()
    assert "attention" not in kernels(graph, attention(graph, **change)[1])


def test_attention_whose_weights_are_wanted_is_not_fused(kernels):
    graph = Sketch()
    assert "attention" not in kernels(graph, *attention(graph))


def test_heads_that_share_keys_read_them_where_they_are(kernels):
    graph = Sketch()

    def repeated(heads):
        apart = graph.op("Unsqueeze", heads, graph.integers(2))
        copies = graph.op("Expand", apart, graph.integers(1, 2, 3, 20, 16))
        return graph.op("Reshape", copies, graph.integers(1, 6, 20, 16))

    keys, values = (repeated(graph.input(1, 2, 20, 16)) for _ in range(2))
    scores = graph.op(
        "MatMul", graph.input(1, 6, 5, 16), graph.op("Transpose", keys, perm=[0, 1, 3, 2])
    )
    assert kernels(graph, graph.op("MatMul", graph.op("Softmax", scores), values)) == ["attention"]
