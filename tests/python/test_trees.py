"""Tree ensembles of every shape and mode, against a walk in Python."""

import operator
from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest
from harness import make_model
from onnx import helper, numpy_helper
from sweep import assert_sweep

FEATURES = 5
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"]
COMPARISONS = [operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne]
# Thresholds and samples are drawn from these, so that they often meet.
SINGLES = np.float32([-np.inf, -3e38, -2, -1e-45, -0.0, 0, 1e-45, 0.1, 1, 2, 7, 3e38, np.inf])
DOUBLES = np.concatenate([SINGLES, [0.1, 1 + 1e-12, 1 - 1e-12, 1e-320, -1e300, 1e300, 2.0**40]])


@dataclass
class Node:
    votes: dict = field(default_factory=dict)
    mode: int = -1
    feature: int = 0
    bounds: tuple = (0.0,)
    passes_nan: bool = False
    children: tuple = ()  # if false, if true

    def passes(self, x):
        if self.mode == MODES.index("MEMBER"):
            found = np.isin(x, self.bounds)
        else:
            found = COMPARISONS[self.mode](x, self.bounds[0])
        return found | (np.isnan(x) & self.passes_nan)

    def walk(self, x, rows):
        """Yields each leaf that is reached, and the rows that reach it."""
        pending = [(self, rows)]
        while pending:
            node, rows = pending.pop()
            if not node.children:
                yield node, rows
            elif len(rows):
                passes = node.passes(x[rows, node.feature])
                pending += [(node.children[0], rows[~passes]), (node.children[1], rows[passes])]

    def all(self):
        nodes = [self]
        for node in nodes:
            nodes += node.children
        return nodes


def split(rng, node, bounds, modes):
    node.mode, node.feature = int(rng.integers(modes)), int(rng.integers(FEATURES))
    count = int(rng.integers(1, 6)) if MODES[node.mode] == "MEMBER" else 1
    node.bounds = tuple(map(float, rng.choice(bounds, count)))
    node.passes_nan, node.children = bool(rng.integers(2)), (Node(), Node())


def grow(rng, splits, bounds, targets, modes=6, votes=1):
    """A tree in which a random leaf is split each time, so that it is unbalanced."""
    leaves = [root := Node()]
    for _ in range(splits):
        split(rng, node := leaves.pop(int(rng.integers(len(leaves)))), bounds, modes)
        leaves += node.children
    for leaf in leaves:
        chosen = rng.choice(targets, votes, replace=False)
        leaf.votes = {int(target): int(rng.integers(-64, 64)) / 16 for target in chosen}
    return root


def named(trees, prefix, rng=None, dtype=np.float32):
    """The attributes of the two older operators. With `rng`, ids are sparse and in no order."""
    nodes, votes = [], []
    for tree, root in enumerate(trees):
        own = root.all()
        numbers = 3 * rng.permutation(len(own)) if rng else range(len(own))
        ids = {id(node): int(number) for node, number in zip(own, numbers, strict=True)}
        for node in own:
            false, true = [ids[id(child)] for child in node.children] or (0, 0)
            mode = f"BRANCH_{MODES[node.mode]}" if node.children else "LEAF"
            row = node.feature, node.bounds[0], int(node.passes_nan)
            nodes.append((tree, ids[id(node)], mode, true, false, *row))
            votes += [(tree, ids[id(node)], *vote) for vote in node.votes.items()]
    names = "treeids nodeids modes truenodeids falsenodeids featureids values"
    names = [f"nodes_{name}" for name in [*names.split(), "missing_value_tracks_true"]]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    attributes = dict(zip(names, map(list, columns), strict=True))
    if dtype == np.float64:
        values = np.array(attributes.pop("nodes_values"))
        attributes["nodes_values_as_tensor"] = numpy_helper.from_array(values)
    return attributes


def numbered(trees, dtype):
    """The attributes of TreeEnsemble."""
    nodes = [node for root in trees for node in root.all() if node.children]
    leaves = [node for root in trees for node in root.all() if not node.children]
    places = {id(node): place for own in (nodes, leaves) for place, node in enumerate(own)}
    members = [x for node in nodes if node.mode == 6 for x in (*node.bounds, np.nan)]
    attributes = {
        "tree_roots": [places[id(root)] for root in trees],
        "nodes_featureids": [node.feature for node in nodes],
        "nodes_missing_value_tracks_true": [int(node.passes_nan) for node in nodes],
        "leaf_targetids": [next(iter(leaf.votes)) for leaf in leaves],
        "nodes_modes": np.uint8([node.mode for node in nodes]),
        "nodes_splits": dtype([node.bounds[0] for node in nodes]),
        "leaf_weights": dtype([next(iter(leaf.votes.values())) for leaf in leaves]),
        "membership_values": dtype(members),
    }
    for side, name in enumerate(("false", "true")):
        attributes[f"nodes_{name}nodeids"] = [places[id(node.children[side])] for node in nodes]
        attributes[f"nodes_{name}leafs"] = [int(not node.children[side].children) for node in nodes]
    return {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
    }


def scores_of(trees, x, targets, aggregate="SUM"):
    fold = {"MIN": np.fmin, "MAX": np.fmax}.get(aggregate, np.add)
    scores = np.full((len(x), targets), 0.0 if fold is np.add else np.nan)
    for root in trees:
        for leaf, rows in root.walk(x.astype(np.float64), np.arange(len(x))):
            for target, weight in leaf.votes.items():
                scores[rows, target] = fold(scores[rows, target], weight)
    return np.nan_to_num(scores) / (len(trees) if aggregate == "AVERAGE" else 1)


def feeds_of(rng, values, dtype, counts=(1, 5, 70, 2500)):
    if np.issubdtype(dtype, np.floating):
        values = np.append(values, np.nan)
    with np.errstate(over="ignore"):
        return [{"x": rng.choice(values, (rows, FEATURES)).astype(dtype)} for rows in counts]


def model_of(kind, feeds, outputs=("y",), **attributes):
    node = helper.make_node(kind, ["x"], outputs, domain="ai.onnx.ml", **attributes)
    declared = [onnx.ValueInfoProto(name=name) for name in outputs]
    model = make_model([node], feeds[0], declared, shapes={"x": ["rows", FEATURES]})
    model.opset_import[0].version = 5 if kind == "TreeEnsemble" else 3
    for output in model.graph.output:
        output.ClearField("type")
    return model


def check_regressor(gx, backend, trees, feeds, targets, aggregate="SUM", options=(), **settings):
    attributes = named(trees, "target", **settings) | {"aggregate_function": aggregate}
    model = model_of("TreeEnsembleRegressor", feeds, n_targets=targets, **attributes)

    def expected(x):
        return [np.float32(scores_of(trees, x, targets, aggregate))]

    assert_sweep(gx, backend, model, feeds, expected, options=options)


def mixed(rng, bounds, targets=3, sizes=(0, 1, 3, 9, 20, 40, 300), **settings):
    return [grow(rng, splits, bounds, targets, **settings) for splits in sizes]


def test_every_mode_meets_nan_infinities_and_both_zeros(gx, backend, rng):
    trees = mixed(rng, np.append(SINGLES, np.nan), sizes=(0, 1, 3, 9, 20, 40), votes=2)
    check_regressor(gx, backend, trees, feeds_of(rng, SINGLES, np.float32, (1, 700)), 3)


@pytest.mark.parametrize("threads", [1, 3])
def test_each_path_sweeps_small_trees_and_walks_large_ones(gx, path, rng, threads):
    feeds = feeds_of(rng, SINGLES, np.float32, (1, 5, 70, 9000))
    trees = mixed(rng, SINGLES, votes=2) * 3
    check_regressor(gx, "cpu", trees, feeds, 3, options=("--threads", threads), rng=rng)


@pytest.mark.parametrize("bounds", [SINGLES, DOUBLES])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.int32])
def test_samples_meet_thresholds_of_another_type_exactly(gx, rng, bounds, dtype):
    values = DOUBLES if np.issubdtype(dtype, np.floating) else np.int64([-2, 0, 1, 2, 7, 2**40])
    feeds = feeds_of(rng, values, dtype)
    check_regressor(gx, "cpu", mixed(rng, bounds), feeds, 3, dtype=bounds.dtype)


@pytest.mark.parametrize("aggregate", ["AVERAGE", "MIN", "MAX"])
def test_aggregates_pass_over_trees_that_say_nothing(gx, backend, rng, aggregate):
    trees = mixed(rng, SINGLES, targets=9, sizes=(2, 3, 6, 9), modes=4)
    check_regressor(gx, backend, trees, feeds_of(rng, SINGLES, np.float32, [90]), 9, aggregate)


def test_a_tree_of_thousands_of_levels(gx, rng):
    root = node = Node()
    for level in range(3000):
        node.mode, node.feature, node.bounds = 0, level % 2, (float(level),)
        node.children = (rest := Node({0: -1.0}), Node({0: float(level)}))
        node, node.votes = rest, {}
    node.votes = {0: -1.0}
    feeds = feeds_of(rng, np.arange(3200), np.float32, (1, 200))
    check_regressor(gx, "cpu", [root, *mixed(rng, SINGLES, 1)], feeds, 1)


def check_membership(gx, backend, rng, dtype, bounds, sizes):
    trees = mixed(rng, bounds, sizes=sizes, modes=7)
    feeds = feeds_of(rng, bounds, dtype, (3, 300))
    model = model_of("TreeEnsemble", feeds, n_targets=3, **numbered(trees, dtype))
    assert_sweep(gx, backend, model, feeds, lambda x: [dtype(scores_of(trees, x, 3))])


def test_sets_of_floats(gx, backend, rng):
    check_membership(gx, backend, rng, np.float32, SINGLES, (1, 4, 9, 12))


def test_sets_of_doubles(gx, rng):
    check_membership(gx, "cpu", rng, np.float64, DOUBLES, (1, 4, 20, 300))


def check_classifier(gx, backend, trees, feeds, classes):
    labels = 7 * np.arange(classes)[::-1]
    attributes = named(trees, "class") | {"classlabels_int64s": labels.tolist()}
    model = model_of("TreeEnsembleClassifier", feeds, ("labels", "scores"), **attributes)

    def expected(x):
        scores = np.float32(scores_of(trees, x, classes))
        return [labels[scores.argmax(1)], scores]

    assert_sweep(gx, backend, model, feeds, expected)


@pytest.mark.parametrize("votes", [1, 20])
def test_hundreds_of_classes(gx, rng, votes):
    trees = mixed(rng, SINGLES, targets=700, votes=votes)
    check_classifier(gx, "cpu", trees, feeds_of(rng, SINGLES, np.float32, (1, 9, 400)), 700)


def test_classes_with_equally_many_votes_tie_and_the_first_wins(gx, backend, rng):
    trees = mixed(rng, SINGLES, sizes=[3] * 100, modes=4)
    for node in (node for root in trees for node in root.all()):
        node.votes = dict.fromkeys(node.votes, float(np.float32(0.01)))
    check_classifier(gx, backend, trees, feeds_of(rng, SINGLES, np.float32, [600]), 3)
