"""From a seed to a graph and its outputs."""

import numpy as np

from . import images
from .graph import MAX_ELEMENTS, Graph, MisfitError
from .patterns import PATTERNS
from .steps import STEPS

CHOICES = STEPS | PATTERNS
LARGEST_BOUND = 12


def float_type(seed):
    return np.float16 if seed % 5 == 4 else np.float32


def first_shape(graph):
    """Mostly small. The larger ones reach the paths that only pay for much work."""
    if graph.chance(0.03):
        return [graph.size(2), 33_000 + graph.pick(0, 1, 7)][graph.pick(0, 1) :]
    if graph.chance(0.03):
        return [graph.size(66_000, 70_001)]
    if graph.chance(0.08):
        return [graph.size(2), graph.pick(3, 8, 12), graph.size(20, 23), graph.size(24)]
    shape = [graph.size() for _ in range(graph.pick(0, 1, 2, 2, 3, 3, 3, 3, 4, 4))]
    if shape and graph.chance(0.2):
        shape[graph.pick(-1, graph.random.randrange(len(shape)))] = graph.size(67, 130, 256)
    return shape


def take_step(graph, earlier, choices):
    value = earlier[-1] if graph.chance(0.8) else graph.pick(*earlier)
    step = graph.random.choices(list(choices), list(choices.values()))[0]
    result = step(graph, value, earlier)
    if result.bound > LARGEST_BOUND:
        scaled = graph.binary("Mul", result, graph.constant(max(result.bound, 1) ** -0.5))
        result = graph.node("Tanh", [scaled], bound=1)
    earlier.append(result)


def generate(seed):
    """A graph, and the names of its outputs."""
    is_image = seed % 19 == 18
    graph = Graph(seed, float_type(seed), images.MOST_ELEMENTS if is_image else MAX_ELEMENTS)
    earlier = []
    length = graph.pick(3, 4, 6, 8, 12)
    while len(earlier) < length:
        try:
            if earlier:
                take_step(graph, earlier, images.IMAGE_CHOICES if is_image else CHOICES)
            elif is_image:
                earlier.append(images.large_image(graph))
            else:
                earlier.append(graph.input(first_shape(graph)))
        except MisfitError:
            continue
    used = {name for node in graph.model([earlier[-1].name]).graph.node for name in node.input}
    others = [x.name for x in earlier[1:-1] if graph.chance(0.08 if x.name in used else 0.6)]
    return graph, [*others, earlier[-1].name]
