"""What fusion looks for, spelt in many ways, and with a detail wrong now and then."""

import operator

import numpy as np

from . import steps
from .graph import ONE, Size, need, product
from .steps import with_axis

# A large epsilon keeps a row of nearly equal elements from magnifying rounding errors.
EPSILON = 0.25
BLOCK = 16


def times(graph, value, weights):
    shape = (*value.shape[:-1], weights.shape[-1])
    return graph.node("MatMul", [value, weights], shape, bound=2 * value.bound)


def times_floats(graph, value, width):
    depth = value.shape[-1]
    scale = max(*depth, 1) ** -0.5
    if graph.chance(0.2):
        weights = graph.transpose(graph.weights([width, depth], scale), [1, 0])
    else:
        weights = graph.weights([depth, width], scale)
    if graph.chance(0.1):
        weights = graph.binary("Mul", weights, graph.weights([width]))
    return times(graph, value, weights)


def fixed_depth(value):
    need(value.shape[-1].is_static and not value.is_empty)
    return value.shape[-1][0]


def times_bytes(graph, value, width):
    depth = fixed_depth(value)
    packed = graph.constant(graph.numbers.integers(-100, 100, (depth, width)), np.int8)
    scales = graph.numbers.uniform(0.005, 0.01, graph.pick(width, width, ())) / depth**0.5
    inputs = [packed, graph.constant(scales)]
    return times(graph, value, graph.node("DequantizeLinear", inputs, dtype=value.dtype, axis=1))


def times_nibbles(graph, value, width):
    depth = fixed_depth(value)
    blocks = -(-depth // BLOCK)
    tables = [
        graph.constant(graph.numbers.integers(0, 256, (width, blocks, BLOCK // 2)), np.uint8),
        graph.constant(graph.numbers.uniform(0.05, 0.1, width * blocks) / depth**0.5),
        graph.constant(graph.numbers.integers(0, 256, width * -(-blocks // 2)), np.uint8),
    ]
    return graph.node(
        "MatMulNBits",
        [value, *tables[: graph.pick(2, 3, 3, 3)]],
        (*value.shape[:-1], width),
        bound=2 * value.bound,
        domain="com.microsoft",
        K=depth,
        N=width,
        bits=4,
        block_size=BLOCK,
    )


def linear(graph, value, width, multiply=times_floats):
    need(value.rank > 0)
    result = multiply(graph, value, width)
    return graph.binary("Add", result, graph.weights([width])) if graph.chance(0.6) else result


def dense(graph, value, _):
    return linear(graph, value, graph.pick(graph.size(), graph.size(8, 16, 40, 136), *value.shape))


def quantised_dense(graph, value, _):
    return linear(graph, value, graph.pick(3, 8, 16), graph.pick(times_bytes, times_nibbles))


def matmul(graph, value, earlier):
    """Both operands are computed; the second is often the first, or what it came from."""
    need(value.rank > 1)
    other = graph.pick(*[x for x in earlier if x.shape == value.shape])
    swapped = graph.transpose(other, [*range(value.rank - 2), value.rank - 1, value.rank - 2])
    left, right = graph.pick((value, swapped), (swapped, value))
    bound = value.bound * other.bound * max(left.shape[-1])
    return graph.node("MatMul", [left, right], (*left.shape[:-1], right.shape[-1]), bound=bound)


def siblings(graph, value, _):
    """Several products of one value; a later one may depend on an earlier one."""
    width = graph.pick(8, 8, 16, 24, 6)
    multiply = graph.pick(times_floats, times_floats, times_bytes, times_nibbles)
    if graph.chance(0.4):
        value = graph.pick(layer_norm, spelt_norm)(graph, value, [])
    result = linear(graph, value, width, multiply)
    for _ in range(graph.pick(1, 1, 2, 4)):
        other = linear(graph, value, width, multiply)
        if graph.chance(0.5):
            other = steps.sliced(graph, other, other.rank - 1, 0, 1)
        result = graph.binary(graph.pick("Add", "Max"), steps.unary(graph, result, []), other)
    return dense(graph, result, []) if graph.chance(0.5) and result.bound < 8 else result


def gelu(graph, value, _):
    error = graph.node("Erf", [graph.binary("Div", value, graph.constant(2**0.5))], bound=1)
    gate = graph.binary("Mul", value, graph.binary("Add", error, graph.constant(1)))
    return graph.binary("Mul", gate, graph.constant(0.5))


def layer_norm(graph, value, _):
    axis = graph.axis(value)
    need(not value.is_empty)
    inputs = [value, graph.weights(value.shape[axis:]), graph.weights(value.shape[axis:])]
    return graph.node("LayerNormalization", inputs, bound=4, axis=axis, epsilon=EPSILON)


def spelt_norm(graph, value, _):
    axes = steps.some_axes(graph, value)
    if graph.chance(0.7):
        value = graph.binary("Sub", value, steps.reduced(graph, "ReduceMean", value, axes))
    if graph.chance(0.15):
        axes = steps.some_axes(graph, value)
    squares = graph.binary("Pow", value, graph.constant(2))
    spread = steps.reduced(graph, "ReduceMean", squares, axes)
    deviation = graph.node("Sqrt", [graph.binary("Add", spread, graph.constant(EPSILON))])
    return graph.binary("Div", value, deviation, bound=4)


def group_norm(graph, value, _):
    need(value.rank > 2 and value.shape[1].is_static and not value.is_empty)
    groups = graph.pick(*[count for count in (1, 2, 3, 4) if value.shape[1][0] % count == 0])
    rest = product(value.shape[1:]).apply(operator.floordiv, groups)
    inputs = [graph.reshape(value, [value.shape[0], groups, rest])]
    inputs += [graph.weights([groups]), graph.weights([groups])]
    normed = graph.node("InstanceNormalization", inputs, bound=4, epsilon=EPSILON)
    result = graph.reshape(normed, value.shape)
    return gelu(graph, result, []) if graph.chance(0.5) else result


def rotated(graph, value):
    last, half = value.rank - 1, value.shape[-1][0] // 2
    upper = graph.node("Neg", [steps.sliced(graph, value, last, half, 2 * half)])
    turned = graph.node(
        "Concat", [upper, steps.sliced(graph, value, last, 0, half)], value.shape, axis=last
    )
    terms = [graph.binary("Mul", x, graph.input(value.shape[-1:])) for x in (value, turned)]
    return graph.binary("Add", *terms)


def split_projection(graph, value, earlier):
    """One product cut into heads, each part with work of its own, as before attention."""
    width = graph.pick(8, 16, 6)
    counts = [graph.pick(1, 2, 4) for _ in range(3)]
    joined = linear(graph, value, width * sum(counts))
    for part, count in enumerate(counts):
        start = width * sum(counts[:part])
        heads = steps.sliced(graph, joined, joined.rank - 1, start, start + width * count)
        heads = graph.reshape(heads, [*value.shape[:-1], count, width])
        if graph.chance(0.6):
            heads = graph.pick(layer_norm, spelt_norm)(graph, heads, [])
        heads = rotated(graph, heads) if graph.chance(0.6) else steps.unary(graph, heads, [])
        earlier.append(heads)
    return earlier.pop()


# ---- Windows ----


def window(graph, value):
    """Attributes for a window over the value's spatial axes, and the sizes that it gives."""
    need(value.rank in (3, 4) and not value.is_empty)
    kernel, strides, pads, sizes = [], [], [], []
    for size in value.shape[2:]:
        kernel.append(graph.pick(1, 2, 3, 3))
        strides.append(graph.pick(1, 1, 2))
        pads.append(graph.pick(0, kernel[-1] // 2))
        slack = size.apply(operator.add, 2 * pads[-1] - kernel[-1])
        need(min(slack) >= 0)
        sizes.append(slack.apply(lambda room: room // strides[-1] + 1))
    return {"kernel_shape": kernel, "strides": strides, "pads": pads * 2}, sizes


def convolution(graph, value, _):
    attributes, sizes = window(graph, value)
    need(value.shape[1].is_static)
    channels = value.shape[1][0]
    groups = graph.pick(1, 1, 1, channels, 2 - channels % 2)
    outputs = graph.pick(channels, groups * graph.pick(2, 3, 8, 32))
    kernel = [channels // groups, *attributes["kernel_shape"]]
    inputs = [value, graph.weights([outputs, *kernel], np.prod(kernel) ** -0.5)]
    inputs += [graph.weights([outputs])] * graph.pick(0, 1)
    shape = [value.shape[0], outputs, *sizes]
    return graph.node("Conv", inputs, shape, bound=2 * value.bound + 1, group=groups, **attributes)


def convolved(graph, value, outputs, kernel=1, stride=1, groups=1):
    """A convolution that pads by half its window."""
    need(value.rank in (3, 4) and not value.is_empty and value.shape[1].is_static)
    sides = value.rank - 2
    taps = [value.shape[1][0] // groups, *[kernel] * sides]
    inputs = [value, graph.weights([outputs, *taps], np.prod(taps) ** -0.5)]
    sizes = [size.apply(lambda n: (n - kernel % 2) // stride + 1) for size in value.shape[2:]]
    return graph.node(
        "Conv",
        inputs + [graph.weights([outputs])] * graph.pick(0, 1),
        [value.shape[0], outputs, *sizes],
        bound=2 * value.bound + 1,
        group=groups,
        strides=[stride] * sides,
        pads=[kernel // 2] * 2 * sides,
    )


def narrow_groups(graph, value, _):
    groups = graph.pick(2, 3, 4, 8)
    value = convolved(graph, value, groups * graph.pick(2, 4, 8, 12, 24))
    outputs = groups * graph.pick(2, 4, 5, 8)
    return convolved(graph, value, outputs, graph.pick(1, 2, 3), graph.pick(1, 1, 2), groups)


def upsampled(graph, value, factors):
    sizes = [size.apply(operator.mul, by) for size, by in zip(value.shape, factors, strict=True)]
    scales = graph.constant(factors, np.float32)
    return graph.moved("Resize", [value, None, scales], sizes)


def upsampled_convolution(graph, value, _):
    need(value.rank in (3, 4) and not value.is_empty)
    value = upsampled(graph, value, [1, 1] + [graph.pick(1, 2, 2, 2, 3) for _ in value.shape[2:]])
    return convolved(graph, value, graph.pick(3, 8, 16), graph.pick(1, 2, 3, 3, 5))


def stem(graph, value, _):
    """A strided window over an image that is large enough to be copied into cells."""
    need(value.rank == 4 and not value.is_empty)
    value = convolved(graph, value, graph.pick(1, 3, 3, 4))
    factors = [max(1, 64 // max(size)) for size in value.shape[2:]]
    value = steps.unary(graph, upsampled(graph, value, [1, 1, *factors]), [])
    return convolved(graph, value, graph.pick(3, 8), graph.pick(2, 3, 4, 7), graph.pick(2, 2, 4))


def dense_block(graph, value, _):
    """Concatenations of convolutions that grow, nest, overlap or repeat a part."""
    parts = [convolved(graph, value, graph.pick(8, 16))]
    joined = graph.pick(parts[0], parts[0], value)
    for _ in range(graph.pick(1, 2, 4)):
        part = convolved(graph, joined, graph.pick(8, 8, 16, 3), graph.pick(1, 3))
        parts.append(graph.node("Tanh", [part], bound=1))
        some = graph.pick(
            parts, parts, parts[-2:], parts[::-1], [joined, parts[-1]], [*parts, parts[0]]
        )
        shape = with_axis(value.shape, 1, sum(part.shape[1][0] for part in some))
        joined = graph.node("Concat", some, shape, bound=max(part.bound for part in some), axis=1)
    return convolved(graph, joined, 8) if graph.chance(0.7) else joined


def split_gate(graph, value, _):
    """One product whose columns are a gate and what it gates."""
    width = graph.pick(8, 8, 24, 6)
    both = linear(graph, value, 2 * width)
    halves = graph.pick([(0, width), (width, 2 * width)], [(1, 2 * width, 2), (0, 2 * width, 2)])
    gate, other = (steps.sliced(graph, both, both.rank - 1, *bounds) for bounds in halves)
    return graph.binary("Mul", graph.node("Sigmoid", [gate], bound=1), other)


def pool(graph, value, _):
    attributes, sizes = window(graph, value)
    shape = [*value.shape[:2], *sizes]
    return graph.node(graph.pick("MaxPool", "AveragePool"), [value], shape, **attributes)


def batch_norm(graph, value, _):
    need(value.rank > 2 and value.shape[1].is_static)
    parameters = [graph.weights([value.shape[1]]) for _ in range(3)]
    variance = graph.constant(graph.numbers.uniform(1, 2, value.shape[1][0]))
    return graph.node("BatchNormalization", [value, *parameters, variance], bound=value.bound + 2)


# ---- Attention ----


def heads_of(graph, value, count, width):
    batch, length, _ = value.shape
    split = graph.reshape(linear(graph, value, count * width), [batch, length, count, width])
    return graph.transpose(split, [0, 2, 1, 3])


def repeated_heads(graph, value, group):
    batch, count, length, width = value.shape
    wide = [batch, count, Size.of(group), length, width]
    apart = graph.reshape(value, with_axis(wide, 2, ONE))
    copies = graph.moved("Expand", [apart, graph.shape_tensor(wide)], wide)
    return graph.reshape(copies, [batch, count.apply(operator.mul, group), length, width])


def maybe_scaled(graph, value):
    if graph.chance(0.6):
        return value
    op, factor = graph.pick(("Mul", 0.5), ("Div", 2), ("Mul", -0.25))
    factors = graph.constant(factor) if graph.chance(0.8) else graph.constant([[factor]])
    return graph.binary(op, value, factors, bound=value.bound)


def masked(graph, scores, hides_whole_rows):
    """The first key stays visible unless whole rows may be hidden."""

    def fill(extents, _):
        visible = graph.numbers.random(extents) < (0.4 if hides_whole_rows else 0.7)
        if has_runs:
            ends = graph.numbers.integers(0, extents[-1] + 1, (2, *extents[:-1], 1))
            place = np.arange(extents[-1])
            visible = (place >= ends[0] * hides_whole_rows) & (place < ends[1])
        visible[..., :1] |= not hides_whole_rows
        return visible

    def condition():
        shape = [graph.pick(size, ONE) for size in scores.shape[:-1]] + [scores.shape[-1]]
        return graph.input(shape, np.bool_, fill)

    has_runs = graph.chance(0.6)
    visible = graph.binary("And", condition(), condition()) if graph.chance(0.3) else condition()
    hidden = graph.constant(-np.inf if hides_whole_rows else graph.pick(-np.inf, -65504))
    if graph.chance(0.5):
        return graph.node("Where", [visible, scores, hidden], scores.shape, scores.dtype)
    bias = graph.node("Where", [visible, graph.constant(0), hidden], dtype=scores.dtype)
    return graph.binary("Add", scores, bias)


def attention_weights(graph, scores):
    scores = maybe_scaled(graph, scores)
    if graph.chance(0.2):
        scores = graph.pick(steps.unary, steps.binary, steps.softmax)(graph, scores, [scores])
    if graph.chance(0.1):
        return graph.node("Softmax", [scores], bound=1, axis=graph.pick(1, 2))
    is_guarded = graph.chance(0.4)
    if graph.chance(0.7):
        scores = masked(graph, scores, is_guarded)
    weights = graph.node("Softmax", [scores], bound=1, axis=-1)
    if is_guarded:
        is_nan = graph.node("IsNaN", [weights], dtype=np.bool_)
        filler = graph.constant(graph.pick(0, 0, 0, 0.125))
        weights = graph.node("Where", [is_nan, filler, weights], dtype=weights.dtype)
    if graph.chance(0.15):
        weights = graph.pick(steps.unary, steps.binary)(graph, weights, [weights])
    return weights


def attention(graph, value, earlier):
    need(value.rank == 3 and value.bound <= 2)
    shared, group = graph.pick(1, 2, 3), graph.pick(1, 1, 2)
    depth, width = graph.pick((8, 8), (16, 16), (32, 32), (4, 12), (5, 3), (1, 8), (8, 1))
    memory = value
    if graph.chance(0.3):
        memory = graph.input([value.shape[0], graph.size(3, 9, 70), 8])
    queries = heads_of(graph, value, shared * group, depth)
    keys, values = heads_of(graph, memory, shared, depth), heads_of(graph, memory, shared, width)
    if depth % 2 == 0 and graph.chance(0.3):
        queries, keys = rotated(graph, queries), rotated(graph, keys)
    queries = maybe_scaled(graph, queries)
    if group > 1 and (shared > 1 or graph.chance(0.5)):
        keys, values = repeated_heads(graph, keys, group), repeated_heads(graph, values, group)
    keys = maybe_scaled(graph, graph.transpose(keys, [0, 1, 3, 2]))
    scores = graph.node("MatMul", [queries, keys], (*queries.shape[:3], keys.shape[3]), bound=8)
    weights = attention_weights(graph, scores)
    need(weights.shape == scores.shape)
    if graph.chance(0.15):
        earlier.append(graph.pick(scores, weights))
    mixed = graph.node("MatMul", [weights, values], (*queries.shape[:3], width), bound=8)
    merged = graph.transpose(mixed, [0, 2, 1, 3])
    return graph.reshape(merged, [*merged.shape[:2], product(merged.shape[2:])])


def pooled_encoder(graph, value, earlier):
    """Attention under a padding mask, some work for each token, and a pool or the first token."""
    need(value.rank == 3 and value.bound <= 2 and not value.is_empty)
    batch, length, _ = value.shape

    def lengths(extents, _):
        ends = graph.numbers.integers(1, extents[1] + 1, (extents[0], 1))
        mask = (np.arange(extents[1]) < ends) & (graph.numbers.random(extents) < 0.95)
        mask[:, :1] = True
        return mask

    mask = graph.input([batch, length], np.bool_, lengths)
    keys_seen = graph.reshape(mask, [batch, ONE, ONE, length])
    hidden = graph.constant(graph.pick(-np.inf, -65504))
    for _ in range(graph.pick(1, 2)):
        queries, keys, values = (heads_of(graph, value, 2, 8) for _ in range(3))
        turned = graph.transpose(keys, [0, 1, 3, 2])
        scores = graph.node("MatMul", [queries, turned], (*queries.shape[:3], length), bound=8)
        scores = graph.node("Where", [keys_seen, scores, hidden], scores.shape, scores.dtype)
        weights = graph.node("Softmax", [scores], bound=1, axis=-1)
        mixed = graph.node("MatMul", [weights, values], queries.shape, bound=2)
        value = graph.reshape(graph.transpose(mixed, [0, 2, 1, 3]), [batch, length, 16])
        value = graph.pick(dense, layer_norm, spelt_norm, gelu, steps.unary)(graph, value, earlier)
        need(value.shape[:2] == (batch, length) and value.rank == 3 and value.bound <= 8)
    if graph.chance(0.3):
        return steps.sliced(graph, value, 1, 0, 1)
    weight = graph.cast(graph.reshape(mask, [batch, length, ONE]), value.dtype)
    kept = graph.binary("Mul", value, weight)
    shape = (batch, ONE, value.shape[2])
    return graph.node("ReduceSum", [kept, graph.integers([1])], shape, bound=8 * value.bound)


PATTERNS = {
    pooled_encoder: 3,
    dense: 8,
    quantised_dense: 1,
    matmul: 3,
    siblings: 4,
    split_projection: 2,
    gelu: 1,
    layer_norm: 2,
    group_norm: 3,
    spelt_norm: 3,
    convolution: 10,
    narrow_groups: 3,
    upsampled_convolution: 3,
    stem: 2,
    dense_block: 4,
    split_gate: 2,
    pool: 3,
    batch_norm: 1,
    attention: 14,
}
