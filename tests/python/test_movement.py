"""Operators that move elements, each on sizes that change under one executor."""

import itertools

import numpy as np
import pytest
from sweep import counting, counting_feeds, failure, sweep, text_model

LOWEST, HIGHEST = -(2**63), 2**63 - 1
LENGTHS = [(6, 2), (9, 2), (3, 2), (2, 2), (1, 2), (0, 2), (4, 3)]


@pytest.mark.parametrize("step", [1, 2, -1, -3, HIGHEST, LOWEST])
def test_slice_clamps_any_bounds(gx, backend, step):
    starts = [LOWEST, -4, -1, 0, 3, HIGHEST]
    ends = [LOWEST, LOWEST + 1, -4, 0, 3, 2**31 - 2, HIGHEST - 1]
    lines, constants = [], {"axes": [0], "step": [step]}
    for k, (start, end) in enumerate(itertools.product(starts, ends)):
        constants |= {f"start{k}": [start], f"end{k}": [end]}
        lines.append(f"part{k} = Slice(x, start{k}, end{k}, axes, step)")
    parts = ", ".join(f"part{k}" for k in range(len(lines)))
    lines.append(f"y = Concat<axis = 0>({parts})")
    sweep(gx, backend, "\n".join(lines), counting_feeds(*LENGTHS), **constants)


def test_slice_between_computed_sizes(gx, backend):
    text = """
        length = Shape<end = 1>(x)
        start = Sub(length, four)
        half = Div(length, two)
        tail = Slice(x, start, length)
        head = Slice(table, zero, half)
    """
    constants = {"zero": [0], "two": [2], "four": [4], "table": counting(3, 2)}
    sweep(gx, backend, text, counting_feeds(*LENGTHS), **constants)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("pads", [[0, 2, 1, 1], [-1, 2, 0, -1], [2, -2, -1, 1], [1, 9, 7, 0]])
def test_pad_cuts_before_it_adds(gx, backend, mode, pads):
    """NumPy is the reference: ONNX Runtime refuses to reflect more than once."""

    def expected(x):
        ends = list(zip(pads[:2], pads[2:], strict=True))
        kept = x[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in ends)]
        return [np.pad(kept, np.maximum(ends, 0), mode)]

    feeds = counting_feeds((4, 5), (2, 3), (12, 11), (3, 4))
    sweep(gx, backend, f'y = Pad<mode = "{mode}">(x, pads)', feeds, expected=expected, pads=pads)


def test_negative_pads_match_onnx_runtime(gx, backend):
    text = 'filled = Pad(x, pads, nine) edged = Pad<mode = "edge">(x, pads) cut = Pad(x, cuts)'
    constants = {"pads": [-1, 2, 1, -2], "cuts": [-1, 0, -1, -1], "nine": np.float32(9)}
    sweep(gx, backend, text, counting_feeds((3, 4), (5, 3), (2, 6)), **constants)


def test_pad_to_a_computed_multiple(gx, backend):
    text = """
        length = Shape<end = 1>(x)
        negated = Neg(length)
        missing = Mod(negated, four)
        pads = Concat<axis = 0>(zero, missing)
        y = Pad(x, pads, "", zero)
    """
    sweep(gx, backend, text, counting_feeds(*LENGTHS), zero=[0], four=[4])


def test_center_crop_pad_grows_and_shrinks(gx, backend):
    feeds = counting_feeds((7, 2), (2, 8), (4, 5), (5, 4))
    sweep(gx, backend, "y = CenterCropPad(x, size)", feeds, size=[4, 5])


def test_reshapes_and_transposes_compose(gx, backend):
    text = """
        heads = Reshape(x, split)
        moved = Transpose<perm = [0, 2, 1, 3]>(heads)
        rows = Flatten<axis = 2>(moved)
        flipped = Transpose(rows)
        y = Reshape(flipped, pairs)
    """
    feeds = counting_feeds((2, 5, 6), (3, 7, 12), (1, 1, 6), (4, 2, 18))
    sweep(gx, backend, text, feeds, split=[0, 0, -1, 3], pairs=[-1, 2])


def test_squeeze_without_axes_follows_the_sizes(gx, backend):
    feeds = counting_feeds((2, 3), (1, 3), (1, 1), (4, 1), (0, 1))
    sweep(gx, backend, "narrow = Squeeze(x) y = Neg(narrow)", feeds)


def test_split_leaves_the_last_part_short(gx, backend):
    feeds = counting_feeds((2, 7), (2, 9), (3, 5), (1, 3))
    sweep(gx, backend, "a, b, c = Split<axis = -1, num_outputs = 3>(x)", feeds)


def test_concat_of_many_parts_some_empty(gx, backend):
    def feed(first):
        return {f"x{k}": counting(2, (first + k) % 4) + 100 * k for k in range(19)}

    sweep(gx, backend, f"y = Concat<axis = 1>({', '.join(feed(0))})", [feed(0), feed(2)])


def test_an_empty_part_need_not_fit_the_others(gx, backend):
    feeds = [{"past": counting(*shape), "x": counting(2, 3)} for shape in [(1, 0), (2, 4), (2, 0)]]
    sweep(gx, backend, "y = Concat<axis = 1>(past, x)", feeds)


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.int64, bool])
def test_repeating_and_shuffling_other_types(gx, backend, dtype):
    text = """
        tiled = Tile(x, repeats)
        grown = Expand(tiled, shape)
        wide = DepthToSpace<blocksize = 2, mode = "CRD">(grown)
    """

    def expected(x):
        grown = np.broadcast_to(np.tile(x, (8, 1, 2)), (2, 8, x.shape[1], 2 * x.shape[2]))
        _, _, height, width = grown.shape
        blocks = grown.reshape(2, 2, 2, 2, height, width).transpose(0, 1, 4, 2, 5, 3)
        return [blocks.reshape(2, 2, 2 * height, 2 * width)]

    feeds = [{"x": (counting(1, *shape) % 5).astype(dtype)} for shape in [(2, 3), (3, 1), (5, 4)]]
    sweep(gx, backend, text, feeds, expected=expected, repeats=[8, 1, 2], shape=[2, 1, 1, 1])


def test_masks_made_from_sizes(gx, backend):
    text = """
        shape = Shape(x)
        rows = Gather(shape, zero)
        columns = Gather(shape, minus_one)
        lead = Sub(columns, rows)
        ones = ConstantOfShape<value = float[1] {1}>(shape)
        causal = Trilu<upper = 0>(ones, lead)
        far = Trilu(x, lowest)
        eye = EyeLike<k = 1>(x)
        up = Range(rows, columns, two)
        down = Range(columns, zero, minus_one)
        hot = OneHot(down, rows, values)
    """
    constants = {"zero": 0, "minus_one": -1, "two": 2, "lowest": -(2**40), "values": counting(2)}
    sweep(gx, backend, text, counting_feeds((2, 5), (3, 9), (6, 2), (1, 1), (4, 4)), **constants)


def test_arithmetic_on_sizes_keeps_signs_and_widths(gx, backend):
    text = """
        shape = Shape(x)
        signed = Sub(shape, five)
        quotient = Div(signed, divisors)
        floored = Mod(signed, divisors)
        cut = Mod<fmod = 1>(signed, divisors)
        magnitude = Abs(signed)
        is_small = Less(shape, five)
        chosen = Where(is_small, shape, divisors)
        least = Min(shape, five)
        count = ReduceProd(shape)
        scaled = Mul(shape, large)
        wrapped = Cast<to = 5>(scaled)
        reversed = Slice(shape, last, lowest, last, last)
    """
    constants = {"five": 5, "divisors": [2, -3], "large": 2**13, "last": [-1], "lowest": [LOWEST]}
    sweep(gx, backend, text, counting_feeds((2, 3), (3, 9), (8, 4), (0, 1), (12, 5)), **constants)


def test_arithmetic_on_sizes_launches_nothing(gx):
    text = "shape = Shape(x) count = ReduceProd(shape) half = Div(count, two) y = Expand(two, half)"
    feed = {"x": counting(3, 4)}
    plan = gx.plan(text_model(text, feed, two=2), feed, "-b", "cpu_ref")
    assert [node["backend"] for node in plan["nodes"][:3]] == ["folded"] * 3


def test_reverse_sequence(gx, backend):
    feeds = [
        {"x": counting(len(lengths), steps, 2), "lengths": np.array(lengths)}
        for steps, lengths in [(4, [4, 1, 3]), (6, [2, 6]), (1, [1])]
    ]
    sweep(gx, backend, "y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, lengths)", feeds)


MALFORMED = [
    ("y = Reshape(x, c)", [4, -1], "the shape [2, 3] cannot become"),
    ("y = Reshape(x, c)", [-1, -1], "one -1"),
    ("y = Reshape(x, c)", [0, 0, 0], "copies axis 2"),
    ("y = Squeeze(x, c)", [1], "axis 1 has size 3"),
    ("y = Unsqueeze(x, c)", [1, -3], "an axis is named twice"),
    ("y = Expand(x, c)", [4], "do not broadcast"),
    ("y = Expand(x, c)", [2**62, 1, 1], "too large"),
    ("y = Tile(x, c)", [2], "1 repeats for 2 axes"),
    ("y = Tile(x, c)", [HIGHEST, 1], "overflow"),
    ("y = ConstantOfShape(c)", [2, -1], "negative size"),
    ("y = Slice(x, c, c, c, c)", [0], "the step along axis 0 is 0"),
    ("y, z = Split(x, c)", [1, 2], "the sum of the parts is 3, but must be 2"),
    ("y = Pad(x, c)", [0, -4, 0, 0], "negative size"),
    ('y = Pad<mode = "edge">(x, c)', [0, -3, 0, 1], "keeps no element"),
    ("y = Concat<axis = 0>(x, c)", counting(1, 2), "has the shape [1, 2], but must have [1, 3]"),
    ("y = Concat<axis = 2>(x, x)", 0, "axis 2 is out of range for rank 2"),
    ("y = Transpose<perm = [0]>(x)", 0, "'perm' has 1 axes"),
    ("y = Add(x, c)", [1], "has the type int64"),
    ("y, z = Relu(x)", 0, "names output 1"),
    ("y = Range(c, c, c)", 0, "the step is 0"),
    ("y, z = TopK(x, c)", [4], "k is 4, but must be from 0 to 3"),
    ("y = GatherND(x, c)", [[0, 0, 0]], "too long"),
]


@pytest.mark.parametrize(("text", "constant", "complaint"), MALFORMED)
def test_a_malformed_node_is_refused_with_the_reason(gx, text, constant, complaint):
    message = failure(gx, "cpu_ref", text, {"x": counting(2, 3)}, 2, c=constant)
    assert complaint in message
    assert "node '" in message


def test_sizes_may_be_tiled_and_transposed(gx, backend):
    """As PyTorch's exporter puts the pads of Pad in order."""
    text = """
        shape = Shape(x)  twice = Tile(shape, two)  pairs = Reshape(twice, square)
        turned = Transpose(pairs)  pads = Reshape(turned, flat)  y = Pad(x, pads)
    """
    constants = {"two": [2], "square": [2, 2], "flat": [-1]}
    sweep(gx, backend, text, counting_feeds((2, 3), (4, 2), (5, 7)), **constants)


def test_one_executor_outlasts_its_cache_of_layouts(gx, backend):
    """Each size up to 8 has its own bucket, so these 144 shapes are more than a stage keeps."""
    sizes = [*range(2, 9), 9, 11, 13, 15, 17]
    shapes = [*itertools.product(sizes, sizes), (2, 2), (2, 3)]
    text = "turned = Transpose(x)  y = MatMul(turned, x)"
    sweep(gx, backend, text, counting_feeds(*shapes), expected=lambda x: [x.T @ x])
