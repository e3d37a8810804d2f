"""Single operators. Each step takes the graph, a float value and the earlier ones."""

import operator

import numpy as np

from .graph import ONE, Size, need, product


def with_axis(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcasts_to(small, large):
    tail = large.shape[large.rank - small.rank :]
    return small.rank <= large.rank and all(
        size in (ONE, other) for size, other in zip(small.shape, tail, strict=True)
    )


def partner(graph, value, earlier):
    """Something that broadcasts with `value`: often an earlier value, which makes a diamond."""
    fitting = [other for other in earlier if broadcasts_to(other, value)]
    if fitting and graph.chance(0.6):
        return graph.pick(*fitting)
    shape = [graph.pick(size, size, ONE) for size in value.shape]
    shape = shape[graph.pick(0, graph.random.randint(0, value.rank)) :]
    if graph.chance(0.1):
        shape = [graph.size(2, 3) if size == ONE else size for size in value.shape]
    return graph.pick(graph.input, graph.weights)(shape)


# ---- Elementwise ----


def unary(graph, value, _):
    op = graph.pick("Relu", "Neg", "Abs", "Identity", "Tanh", "Sigmoid", "Erf", "Sin", "Gelu")
    if op in ("Relu", "Neg", "Abs", "Identity"):
        return graph.moved(op, [value], value.shape)
    return graph.node(op, [value], bound=value.bound if op == "Gelu" else 1)


def binary(graph, value, earlier):
    operands = [value, partner(graph, value, earlier)]
    graph.random.shuffle(operands)
    op = graph.pick("Add", "Add", "Sub", "Mul", "Max", "Min")
    return graph.binary(op, *operands, is_exact=op != "Mul" and all(x.is_exact for x in operands))


def many_addends(graph, value, earlier):
    others = [graph.input(value.shape) for _ in range(graph.pick(2, 9, 20))]
    return graph.node("Mean", [value, *others, *[x for x in earlier if x.shape == value.shape]])


def where(graph, value, earlier):
    tested = partner(graph, value, [other for other in earlier if other.is_exact])
    need(broadcasts_to(tested, value))
    condition = graph.binary("Less", tested, graph.constant(0.25), dtype=np.bool_)
    other = partner(graph, value, earlier)
    need(broadcasts_to(other, value))
    bound = max(value.bound, other.bound)
    return graph.node("Where", [condition, value, other], value.shape, value.dtype, bound)


def cast_and_back(graph, value, _):
    need(value.is_exact)
    narrow = graph.cast(value, graph.pick(np.float16, np.float32, np.int32, np.int64, np.bool_))
    return graph.cast(narrow, value.dtype)


# ---- Movement ----


def transpose(graph, value, _):
    need(value.rank > 1)
    return graph.transpose(value, graph.random.sample(range(value.rank), value.rank))


def reshape(graph, value, _):
    shape = value.shape
    for _ in range(graph.pick(1, 1, 2, 3)):
        axis = graph.random.randint(0, len(shape))
        factor = graph.pick(1, 2, 2, 3, 4, 8)
        if axis + 1 < len(shape) and graph.chance(0.5):
            shape = (*shape[:axis], product(shape[axis : axis + 2]), *shape[axis + 2 :])
        elif axis < len(shape) and all(extent % factor == 0 for extent in shape[axis]):
            parts = [shape[axis].apply(operator.floordiv, factor), Size.of(factor)]
            shape = with_axis(shape, axis, *graph.random.sample(parts, 2))
    return graph.reshape(value, shape)


def sliced(graph, value, axis, start, end, step=1):
    length = value.shape[axis].apply(lambda extent: len(range(extent)[start:end:step]))
    bounds = [graph.integers([number]) for number in (start, end, axis, step)]
    return graph.moved("Slice", [value, *bounds], with_axis(value.shape, axis, length))


def slice_(graph, value, _):
    most = np.iinfo(np.int64).max
    bounds = graph.pick((1, most), (0, -1), (0, 2), (-3, most), (0, most, 2), (-1, -most - 1, -1))
    return sliced(graph, value, graph.axis(value), *bounds)


def concat(graph, value, earlier):
    axis = graph.axis(value)
    rest = with_axis(value.shape, axis, None)
    fitting = [
        x for x in earlier if x.rank == value.rank and with_axis(x.shape, axis, None) == rest
    ]
    parts = [value]
    for _ in range(graph.pick(1, 1, 2, 11)):
        fresh = with_axis(value.shape, axis, graph.size(2, 3, 8))
        parts.append(graph.pick(*fitting) if graph.chance(0.5) else graph.input(fresh))
    graph.random.shuffle(parts)
    length = ONE.apply(lambda _, *extents: sum(extents), *(part.shape[axis] for part in parts))
    return graph.node(
        "Concat",
        parts,
        with_axis(value.shape, axis, length),
        bound=max(part.bound for part in parts),
        is_exact=all(part.is_exact for part in parts),
        axis=axis,
    )


def pad(graph, value, _):
    axis = graph.axis(value)
    mode = graph.pick("constant", "constant", "edge", "reflect", "wrap")
    before, after = graph.pick(0, 1, 2), graph.pick(0, 1, 2)
    need(mode == "constant" or min(value.shape[axis]) > 2)
    inputs = [value, graph.integers([before, after]), graph.constant(graph.pick(0, 0.5))]
    shape = with_axis(value.shape, axis, value.shape[axis].apply(operator.add, before + after))
    return graph.moved("Pad", [*inputs, graph.integers([axis])], shape, mode=mode)


def expand(graph, value, _):
    shape = [graph.size(2, 3, 4) if size == ONE else size for size in (ONE, *value.shape)]
    return graph.moved("Expand", [value, graph.shape_tensor(shape)], shape)


def tile(graph, value, _):
    repeats = [graph.pick(1, 1, 2, 3) for _ in value.shape]
    shape = [size.apply(operator.mul, n) for size, n in zip(value.shape, repeats, strict=True)]
    return graph.moved("Tile", [value, graph.integers(repeats)], shape)


def indices_into(graph, size, shape):
    need(min(size) > 0)

    def fill(extents, data_set):
        return graph.numbers.integers(-size[data_set], size[data_set], extents)

    return graph.input(shape, np.int64, fill)


def gather(graph, value, _):
    axis = graph.axis(value)
    shape = [graph.size(2, 3, 5) for _ in range(graph.pick(0, 1, 1, 2))]
    indices = indices_into(graph, value.shape[axis], shape)
    return graph.moved("Gather", [value, indices], with_axis(value.shape, axis, *shape), axis=axis)


def scatter(graph, value, _):
    axis = graph.axis(value)
    shape = with_axis(value.shape, axis, 1)
    inputs = [value, indices_into(graph, value.shape[axis], shape), graph.input(shape)]
    return graph.node("ScatterElements", inputs, axis=axis, reduction=graph.pick("none", "add"))


# ---- Folds ----


def reduced(graph, op, value, axes, keep=True):
    lengths = product(value.shape[axis] for axis in axes)
    need(min(lengths) > 0 or op == "ReduceSum")
    shape = [ONE if axis in axes else size for axis, size in enumerate(value.shape)]
    shape = [size for axis, size in enumerate(shape) if keep or axis not in axes]
    return graph.node(
        op,
        [value, graph.integers(axes)],
        shape,
        bound=value.bound * (max(lengths) if op == "ReduceSum" else 1),
        is_exact=value.is_exact and op in ("ReduceMax", "ReduceMin"),
        keepdims=int(keep),
    )


def some_axes(graph, value):
    return sorted({graph.axis(value) for _ in range(graph.pick(1, 1, 2, 3))})


def reduce(graph, value, _):
    op = graph.pick("ReduceSum", "ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin")
    return reduced(graph, op, value, some_axes(graph, value), graph.chance(0.6))


def softmax(graph, value, _):
    if graph.chance(0.8):
        return graph.node("Softmax", [value], bound=1, axis=graph.axis(value))
    return graph.node("LogSoftmax", [value], bound=2 * value.bound + 4, axis=graph.axis(value))


def cumulative_sum(graph, value, _):
    axis = graph.axis(value)
    flags = {"exclusive": graph.pick(0, 1), "reverse": graph.pick(0, 1)}
    bound = value.bound * max(value.shape[axis])
    return graph.node("CumSum", [value, graph.integers(axis)], bound=bound, **flags)


def top(graph, value, _):
    axis = graph.axis(value)
    need(min(value.shape[axis]) >= 2)
    shape = with_axis(value.shape, axis, 2)
    result = graph.moved("TopK", [value, graph.integers([2])], shape, axis=axis)
    graph.nodes[-1].output.append(f"{result.name}_positions")
    return result


def arg_max(graph, value, _):
    axis = graph.axis(value)
    need(value.is_exact and min(value.shape[axis]) > 0)
    position = graph.node("ArgMax", [value], with_axis(value.shape, axis, 1), np.int64, axis=axis)
    return graph.node(
        "GatherElements", [graph.input(value.shape), position], position.shape, axis=axis
    )


STEPS = {
    unary: 6,
    binary: 12,
    many_addends: 0.5,
    where: 2,
    cast_and_back: 1,
    transpose: 6,
    reshape: 6,
    slice_: 3,
    concat: 3,
    pad: 2,
    expand: 1,
    tile: 1,
    gather: 2,
    scatter: 1,
    reduce: 4,
    softmax: 2,
    cumulative_sum: 1,
    top: 0.5,
    arg_max: 1,
}
