"""Probes of the operators of ai.onnx.ml that have a lowering. `n` multiplies sizes."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .probe import Probe, probe, real

FEATURES, CLASSES, TREES, DEPTH = 30, 3, 20, 5
SPLITS, LEAVES = 2**DEPTH - 1, 2**DEPTH


def _call(name: str, **attributes: Any) -> str:
    """An array becomes a list, and a text stands as it is."""
    texts = {
        key: value if isinstance(value, str) else str(np.asarray(value).tolist()).replace("'", '"')
        for key, value in attributes.items()
    }
    return f"ai.onnx.ml.{name}<{', '.join(f'{key} = {text}' for key, text in texts.items())}>"


def _numbers(count: int) -> Any:
    """Their sums are exact, so rounding cannot break a tie between classes."""
    return np.random.default_rng(count).integers(-1024, 1024, count) / 1024


def _tensor(kind: str, values: Any) -> str:
    return f"{kind}[{len(values)}] {{{', '.join(map(str, values.tolist()))}}}"


@functools.cache
def _forest(name: str, prefix: str, **attributes: str) -> str:
    """Complete trees, in which node k has the children 2 k + 1 and 2 k + 2."""
    tree, node = np.divmod(np.arange(TREES * (SPLITS + LEAVES)), SPLITS + LEAVES)
    is_leaf = node >= SPLITS
    votes = {
        f"{prefix}_treeids": tree[is_leaf],
        f"{prefix}_nodeids": node[is_leaf],
        f"{prefix}_ids": tree[is_leaf] % CLASSES,
        f"{prefix}_weights": _numbers(TREES * LEAVES),
    }
    return _call(
        name,
        nodes_treeids=tree,
        nodes_nodeids=node,
        nodes_featureids=(7 * tree + node) % FEATURES,
        nodes_values=_numbers(len(node)),
        nodes_modes=np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        nodes_truenodeids=(2 * node + 1) * ~is_leaf,
        nodes_falsenodeids=(2 * node + 2) * ~is_leaf,
        **votes,
        **attributes,
    )


@functools.cache
def _ensemble() -> str:
    """The same trees in the form of opset 5, which numbers splits and leaves apart."""
    tree, node = np.divmod(np.arange(TREES * SPLITS), SPLITS)
    ends = node >= SPLITS // 2
    left = np.where(ends, tree * LEAVES - SPLITS, tree * SPLITS) + 2 * node + 1
    return _call(
        "TreeEnsemble",
        n_targets=CLASSES,
        tree_roots=np.arange(TREES) * SPLITS,
        nodes_featureids=(7 * tree + node) % FEATURES,
        nodes_splits=_tensor("float", _numbers(len(node))),
        nodes_modes=_tensor("uint8", 0 * node),
        nodes_truenodeids=left,
        nodes_falsenodeids=left + 1,
        nodes_trueleafs=1 * ends,
        nodes_falseleafs=1 * ends,
        leaf_targetids=np.arange(TREES * LEAVES) // LEAVES % CLASSES,
        leaf_weights=_tensor("float", _numbers(TREES * LEAVES)),
    )


def probes(n: int) -> Iterator[Probe]:
    x, each = real(1000 * n, FEATURES), _numbers(FEATURES)
    yield probe(_call("Binarizer", threshold=0.5), "f32", x)
    yield probe(_call("Scaler", offset=each, scale=each), "f32", x)
    yield probe(_call("Imputer", imputed_value_floats=each, replaced_value_float=1.0), "f32", x)
    yield probe(_call("Normalizer", norm='"L2"'), "f32", x)
    yield probe(_call("FeatureVectorizer", inputdimensions=[FEATURES] * 2), "f32", x, x)
    yield probe("ai.onnx.ml.ArrayFeatureExtractor", "f32", x, [3, 1, 4, 15, 9, 26])
    lines = {"coefficients": _numbers(CLASSES * FEATURES), "intercepts": _numbers(CLASSES)}
    labels = str(list(range(CLASSES)))
    yield probe(_call("LinearRegressor", targets=CLASSES, **lines), "f32", x)
    yield probe(_call("LinearClassifier", classlabels_ints=labels, **lines), "f32", x, outputs=2)
    yield probe(_forest("TreeEnsembleRegressor", "target", n_targets=str(CLASSES)), "f32", x)
    classifier = _forest("TreeEnsembleClassifier", "class", classlabels_int64s=labels)
    yield probe(classifier, "f32", x, outputs=2)
    yield probe(_ensemble(), "f32", x, opset=5)
