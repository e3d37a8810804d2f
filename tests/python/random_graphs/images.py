"""Channels-last images that are large enough for tiled windows and split folds."""

import operator

from . import patterns
from .graph import ONE, need
from .steps import STEPS

MOST_ELEMENTS = 500_000


def large_image(graph):
    batch = graph.pick(1, 2)
    channels = graph.pick(12, 21, 40, 64)
    side = int((330_000 / batch / channels) ** 0.5)
    sides = [graph.size(side, side + 1, side + 8) for _ in range(2)]
    return graph.transpose(graph.input([batch, *sides, channels]), [0, 3, 1, 2])


def depthwise(graph, value, _):
    need(value.rank == 4 and not value.is_empty and value.shape[1].is_static)
    size, stride, dilation = graph.pick(2, 3, 3, 5), graph.pick(1, 1, 2), graph.pick(1, 1, 2, 3)
    pad = graph.pick(0, size // 2 * dilation)
    slack = [
        side.apply(operator.add, 2 * pad - (size - 1) * dilation - 1) for side in value.shape[2:]
    ]
    need(min(map(min, slack)) >= 0)
    channels = value.shape[1][0]
    inputs = [value, graph.weights([channels, 1, size, size], 1 / size)]
    inputs += [graph.weights([channels])] * graph.pick(0, 1)
    shape = [*value.shape[:2], *[room.apply(lambda n: n // stride + 1) for room in slack]]
    window = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [pad] * 4}
    return graph.node("Conv", inputs, shape, bound=2 * value.bound + 1, group=channels, **window)


def instance_norm(graph, value, _):
    need(value.rank > 2 and not value.is_empty)
    inputs = [value, graph.weights([value.shape[1]]), graph.weights([value.shape[1]])]
    return graph.node("InstanceNormalization", inputs, bound=4, epsilon=patterns.EPSILON)


def excitation(graph, value, _):
    need(value.rank > 2 and not value.is_empty)
    shape = [*value.shape[:2], *[ONE] * (value.rank - 2)]
    pooled = graph.node(graph.pick("GlobalAveragePool", "GlobalMaxPool"), [value], shape)
    return graph.binary("Mul", value, graph.node("Sigmoid", [pooled], bound=1))


# Each is about as likely as a third of the plain steps together.
WEIGHT = sum(STEPS.values()) // 3
IMAGE_CHOICES = STEPS | dict.fromkeys(
    [depthwise, patterns.pool, patterns.group_norm, instance_norm, excitation], WEIGHT
)
