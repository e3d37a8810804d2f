"""The operators of ai.onnx.ml against ONNX Runtime."""

import itertools
import statistics

import numpy as np
import pytest
from harness import make_model
from onnx import helper
from sweep import assert_sweep

FEATURES = 4
TESTS = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def one_node(operator, inputs, outputs=("y",), **attributes):
    node = helper.make_node(operator, list(inputs), outputs, domain="ai.onnx.ml", **attributes)
    return make_model([node], inputs, outputs)


def on_the_host(gx, model, inputs, **settings):
    for backend in ("cpu_ref", "cpu"):
        gx.matches(model, inputs, backend, **settings)


def check(gx, operator, x, outputs=("y",), **attributes):
    inputs = x if isinstance(x, dict) else {"x": x}
    on_the_host(gx, one_node(operator, inputs, outputs, **attributes), inputs)


def classify(gx, operator, x, **attributes):
    check(gx, operator, x, ("labels", "scores"), **attributes)


def floats(rng, count, low=-1.0):
    return rng.uniform(low, 1, count).tolist()


@pytest.fixture
def samples(rng):
    return rng.normal(size=(40, FEATURES)).astype(np.float32)


@pytest.fixture
def gappy_samples(rng):
    """Whole numbers, which meet thresholds exactly, and missing values."""
    return rng.choice([-2, -1, 0, 1, 2, np.nan], (60, FEATURES)).astype(np.float32)


def forest(rng, prefix, targets, low=-1.0):
    """Five full trees of three levels. Each leaf votes for each of `targets`."""
    nodes = list(itertools.product(range(5), range(15)))
    votes = [(tree, node, target) for tree, node in nodes if node >= 7 for target in targets]
    return {
        "nodes_treeids": [tree for tree, _ in nodes],
        "nodes_nodeids": [node for _, node in nodes],
        "nodes_modes": [rng.choice(TESTS) if node < 7 else "LEAF" for _, node in nodes],
        "nodes_featureids": rng.integers(0, FEATURES, len(nodes)).tolist(),
        "nodes_values": rng.choice([-1.0, 0.0, 1.0], len(nodes)).tolist(),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, len(nodes)).tolist(),
        "nodes_truenodeids": [2 * node + 1 if node < 7 else 0 for _, node in nodes],
        "nodes_falsenodeids": [2 * node + 2 if node < 7 else 0 for _, node in nodes],
        f"{prefix}_treeids": [vote[0] for vote in votes],
        f"{prefix}_nodeids": [vote[1] for vote in votes],
        f"{prefix}_ids": [vote[2] for vote in votes],
        f"{prefix}_weights": [weight / 5 for weight in floats(rng, len(votes), low)],
    }


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_tree_regressor(gx, rng, gappy_samples, aggregate):
    attributes = {"n_targets": 3, "base_values": floats(rng, 3), "aggregate_function": aggregate}
    check(
        gx, "TreeEnsembleRegressor", gappy_samples, **forest(rng, "target", range(3)), **attributes
    )


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_tree_classifier(gx, rng, gappy_samples, transform):
    attributes = {"classlabels_strings": ["red", "green", "blue"], "post_transform": transform}
    trees = forest(rng, "class", range(3))
    classify(gx, "TreeEnsembleClassifier", gappy_samples, **trees, **attributes)


@pytest.mark.parametrize(
    ("low", "attributes"),
    [
        (0.0, {}),
        (-1.0, {}),
        (-1.0, {"post_transform": "LOGISTIC"}),
        (-1.0, {"post_transform": "LOGISTIC", "base_values": [0.1]}),
    ],
)
def test_two_classes_share_one_score(gx, rng, gappy_samples, low, attributes):
    trees = forest(rng, "class", [0], low) | attributes
    classify(gx, "TreeEnsembleClassifier", gappy_samples, **trees, classlabels_int64s=[7, 3])


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("nodes_featureids", FEATURES, "a feature that the input lacks"),
        ("nodes_truenodeids", 99, "a node that does not exist"),
        ("nodes_falsenodeids", 0, "a cycle"),
        ("nodes_modes", "BRANCH_SOMETIMES", "an unknown mode"),
        ("target_ids", 1, "target that does not exist"),
    ],
)
def test_a_broken_tree_is_refused(gx, rng, gappy_samples, name, value, complaint):
    trees = forest(rng, "target", [0])
    trees[name][0] = value
    inputs = {"x": gappy_samples}
    model = one_node("TreeEnsembleRegressor", inputs, **trees, n_targets=1)
    for backend in ("cpu_ref", "cpu"):
        assert complaint in gx.run("exec", *gx.stage(model, inputs), "-b", backend, status=2).stderr


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_models(gx, rng, samples, transform):
    lines = {"coefficients": floats(rng, 3 * FEATURES), "intercepts": floats(rng, 3)}
    lines["post_transform"] = transform
    check(gx, "LinearRegressor", samples, targets=3, **lines)
    classify(gx, "LinearClassifier", samples, classlabels_ints=[5, 1, 9], **lines)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_two_classes_share_one_line(gx, rng, samples, transform):
    line = {"coefficients": floats(rng, FEATURES), "intercepts": [0.2], "post_transform": transform}
    classify(gx, "LinearClassifier", samples, classlabels_strings=["no", "yes"], **line)


def machine(rng, kernel, vectors, rows, pairs):
    return {
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
        "support_vectors": floats(rng, vectors * FEATURES),
        "coefficients": floats(rng, rows * vectors),
        "rho": floats(rng, pairs),
    }


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_regression(gx, rng, samples, kernel):
    check(gx, "SVMRegressor", samples, n_supports=6, **machine(rng, kernel, 6, 1, 1))


@pytest.mark.parametrize("with_probabilities", [False, True])
@pytest.mark.parametrize("sizes", [[3, 2], [2, 1, 3, 2]])
def test_support_vector_classification(gx, rng, samples, sizes, with_probabilities):
    pairs = len(sizes) * (len(sizes) - 1) // 2
    attributes = machine(rng, "RBF", sum(sizes), len(sizes) - 1, pairs)
    if with_probabilities:
        attributes |= {"prob_a": floats(rng, pairs, -4), "prob_b": floats(rng, pairs)}
    labels = [10 * (k + 1) for k in range(len(sizes))]
    classify(
        gx, "SVMClassifier", samples, vectors_per_class=sizes, classlabels_ints=labels, **attributes
    )


def test_preparing_numbers(gx, rng, samples, gappy_samples):
    check(gx, "Scaler", samples, offset=floats(rng, FEATURES), scale=floats(rng, FEATURES))
    check(gx, "Scaler", np.arange(6).reshape(2, 3), offset=[1.5], scale=[2.0])
    check(gx, "Binarizer", samples, threshold=0.3)
    fillers = floats(rng, FEATURES)
    check(gx, "Imputer", gappy_samples, imputed_value_floats=fillers, replaced_value_float=np.nan)
    check(
        gx, "Imputer", np.arange(6).reshape(2, 3), imputed_value_int64s=[9], replaced_value_int64=4
    )
    for norm in ["MAX", "L1", "L2"]:
        check(gx, "Normalizer", np.vstack([samples, 0 * samples[0]]), norm=norm)
    check(gx, "ArrayFeatureExtractor", {"x": samples[0], "columns": np.array([[3], [0]])})
    check(gx, "FeatureVectorizer", {"a": samples, "b": samples[:, :2]}, inputdimensions=[3, 4])


def test_categories(gx):
    words = np.array([["b", "z"], ["a", "é"]], object)
    numbers = np.array([[4, -1], [2, 7]])
    pairs = {"cats_strings": ["é", "a", "b"], "cats_int64s": [7, 4, 5]}
    check(gx, "CategoryMapper", words, **pairs, default_int64=-5)
    check(gx, "CategoryMapper", numbers, **pairs, default_string="other")
    check(gx, "OneHotEncoder", words, cats_strings=["é", "a", "b"])
    check(gx, "OneHotEncoder", numbers.astype(np.float32), cats_int64s=[7, 4, -1])
    check(gx, "LabelEncoder", words, keys_strings=["a", "é"], values_floats=[0.5, 2.0])


def test_nan_can_be_a_key(gx):
    """The specification says so, though ONNX Runtime misses it before opset 4."""
    inputs = {"x": np.array([0.5, np.nan, 3], np.float32)}
    model = one_node("LabelEncoder", inputs, keys_floats=[np.nan, 0.5], values_int64s=[8, 9])
    on_the_host(gx, model, inputs, expected=[[9, 8, -1]])


def test_maps_are_made_and_read(gx, samples):
    def node(operator, source, result, **attributes):
        return helper.make_node(operator, [source], [result], domain="ai.onnx.ml", **attributes)

    nodes = [
        node("ZipMap", "x", "maps", classlabels_int64s=[5, 0, 2, 3]),
        helper.make_node("SequenceAt", ["maps", "second"], ["map"]),
        node("DictVectorizer", "map", "picked", int64_vocabulary=[2, 9, 5]),
        node("CastMap", "map", "dense"),
        node("CastMap", "map", "sparse", map_form="SPARSE", max_map=5),
    ]
    model = make_model(nodes, {"x": samples}, ["picked", "dense", "sparse"], {"second": 1})
    five, zero, two, three = samples[1]
    rows = [[two, 0, five], [zero, two, three, five], [zero, 0, two, three, 0]]
    on_the_host(
        gx, model, {"x": samples}, expected=[np.float32([row]) for row in rows], fallback=True
    )


def test_probit_is_the_inverse_of_the_normal_distribution(gx):
    """ONNX Runtime only approximates it."""
    inputs = {"x": np.float32([[0.001], [0.3], [0.5], [0.975]])}
    model = one_node("LinearRegressor", inputs, coefficients=[1.0], post_transform="PROBIT")
    expected = np.vectorize(statistics.NormalDist().inv_cdf, otypes=[np.float32])(inputs["x"])
    on_the_host(gx, model, inputs, expected=[expected])


def test_support_vector_machines_with_no_vectors_are_lines(gx, rng, samples):
    line = {"coefficients": floats(rng, FEATURES), "rho": [0.2], "kernel_params": [0.0] * 3}
    check(gx, "SVMRegressor", samples, **line)
    check(gx, "SVMRegressor", samples, **line, one_class=1)
    lines = {"coefficients": floats(rng, 3 * FEATURES), "rho": [0.2], "kernel_params": [0.0] * 3}
    classify(gx, "SVMClassifier", samples, classlabels_ints=[5, 1, 9], **lines)


@pytest.mark.parametrize("x", [np.array(["b", "z", "a"], object), np.array([1, 7, 0])])
def test_the_first_label_encoder_goes_either_way(gx, x):
    inputs = {"x": x}
    model = one_node("LabelEncoder", inputs, classes_strings=["a", "b"])
    model.opset_import[0].version = 1
    model.graph.output[0].ClearField("type")
    on_the_host(gx, model, inputs)


# ---- Many samples, and the GPUs ----


def side_by_side(*nodes):
    """Each of (operator, outputs, attributes) reads x."""
    made = [
        helper.make_node(
            operator,
            ["x"],
            [f"y{k}_{at}" for at in range(outputs)],
            domain="ai.onnx.ml",
            **settings,
        )
        for k, (operator, outputs, settings) in enumerate(nodes)
    ]
    return made, [name for node in made for name in node.output]


def linear_nodes(rng, width, counts):
    for count, transform in zip(counts, itertools.cycle(TRANSFORMS)):
        slopes = [slope / width**0.5 for slope in floats(rng, count * width)]
        lines = {"coefficients": slopes, "intercepts": floats(rng, count)}
        labels = list(range(max(count, 2), 0, -1))
        yield "LinearRegressor", 1, lines | {"targets": count}
        yield (
            "LinearClassifier",
            2,
            lines | {"classlabels_ints": labels, "post_transform": transform},
        )


@pytest.mark.parametrize("width", [1, 13, 700])
def test_linear_models_of_any_size_on_each_path(gx, path, rng, width):
    nodes, outputs = side_by_side(*linear_nodes(rng, width, [1, 2, 3, 9, 17, 33]))
    feeds = [{"x": rng.normal(size=(rows, width)).astype(np.float32)} for rows in (1, 7, 61, 900)]
    feeds[2]["x"][5:40] *= rng.random((35, width)) < 0.02  # sparse samples among dense ones
    model = make_model(nodes, feeds[0], outputs, shapes={"x": ["rows", width]})
    assert_sweep(gx, "cpu", model, feeds, options=("--threads", 2, "--atol", 1e-5))


def test_support_vector_machines_of_many_samples_on_each_path(gx, path, rng):
    sizes = [9, 30, 1, 14, 21]
    classes = {"vectors_per_class": sizes, "classlabels_strings": list("abcde")}
    odds = {"prob_a": floats(rng, 10, -4), "prob_b": floats(rng, 10)}
    nodes, outputs = side_by_side(
        ("SVMRegressor", 1, machine(rng, "SIGMOID", 37, 1, 1) | {"n_supports": 37}),
        ("SVMClassifier", 2, machine(rng, "POLY", sum(sizes), 4, 10) | classes),
        ("SVMClassifier", 2, machine(rng, "RBF", sum(sizes), 4, 10) | classes | odds),
    )
    feeds = [{"x": rng.normal(size=(rows, FEATURES)).astype(np.float32)} for rows in (1, 13, 500)]
    model = make_model(nodes, feeds[0], outputs, shapes={"x": ["rows", FEATURES]})
    assert_sweep(gx, "cpu", model, feeds, options=("--threads", 2, "--atol", 1e-4))


@pytest.mark.parametrize("width", [1, 3, 37])
def test_many_samples_are_prepared_on_each_path(gx, path, rng, width):
    per_feature = {"offset": floats(rng, width), "scale": floats(rng, width)}
    nodes, outputs = side_by_side(
        ("Scaler", 1, per_feature),
        ("Imputer", 1, {"imputed_value_floats": floats(rng, width), "replaced_value_float": 2.0}),
        *(("Normalizer", 1, {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("FeatureVectorizer", 1, {"inputdimensions": [5]}),
        ("OneHotEncoder", 1, {"cats_int64s": [3, -1, 0]}),
        ("OneHotEncoder", 1, {"cats_int64s": [2, 10**12]}),
    )
    feeds = [{"x": np.float32(rng.integers(-2, 5, (rows, width)))} for rows in (1, 4001)]
    model = make_model(nodes, feeds[0], outputs, shapes={"x": ["rows", width]})
    assert_sweep(gx, "cpu", model, feeds, options=("--threads", 2))


def test_the_first_unknown_category_is_named(gx):
    inputs = {"x": np.repeat([1, 7, 1, 8], 9000)}
    model = one_node("OneHotEncoder", inputs, cats_int64s=[1], zeros=0)
    said = gx.run("exec", *gx.stage(model, inputs), "-b", "cpu", "--threads", 2, status=1).stderr
    assert "element 9000 is of no known category" in said


def test_tables_are_held_to_the_memory_limit(gx, rng, samples):
    inputs = {"x": samples}
    model = one_node("TreeEnsembleRegressor", inputs, **forest(rng, "target", [0]), n_targets=2**30)
    staged = gx.stage(model, inputs)
    said = gx.run("exec", *staged, "-b", "cpu", "--memory-limit", "8M", status=None).stderr
    assert "(TreeEnsembleRegressor)" in said
    assert f"the memory limit of {8 << 20} bytes is too low" in said


def test_a_device_runs_linear_models_and_prepares_numbers(gx, device, rng, samples):
    per_feature = {"offset": floats(rng, FEATURES), "scale": floats(rng, FEATURES)}
    nodes, outputs = side_by_side(
        *linear_nodes(rng, FEATURES, [1, 3, 2, 5]),
        ("Scaler", 1, per_feature),
        ("Binarizer", 1, {"threshold": 0.3}),
        ("Imputer", 1, {"imputed_value_floats": [5.0], "replaced_value_float": samples[2, 1]}),
        *(("Normalizer", 1, {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("FeatureVectorizer", 1, {"inputdimensions": [6]}),
    )
    nodes.append(helper.make_node("ArrayFeatureExtractor", ["x", "i"], ["y"], domain="ai.onnx.ml"))
    model = make_model(nodes, {"x": samples}, [*outputs, "y"], {"i": [3, 0, 3]})
    gx.matches(model, {"x": samples}, device)


def test_a_device_finishes_the_scores_of_two_classes(gx, device, rng, gappy_samples):
    labels = {"classlabels_int64s": [7, 3]}
    margins = {"post_transform": "LOGISTIC", "base_values": [0.1]}
    nodes, outputs = side_by_side(
        ("TreeEnsembleClassifier", 2, forest(rng, "class", [0], 0) | labels),
        ("TreeEnsembleClassifier", 2, forest(rng, "class", [0]) | labels | margins),
    )
    gx.matches(make_model(nodes, {"x": gappy_samples}, outputs), {"x": gappy_samples}, device)


def test_strings_are_picked_by_column(gx):
    words = np.array([["a", "bc", ""], ["d", "é", "f"]], object)
    check(gx, "ArrayFeatureExtractor", {"x": words, "columns": np.array([2, 0, 1, 1])})


def test_a_vocabulary_may_repeat_a_word(gx):
    ml = {"domain": "ai.onnx.ml"}
    nodes = [
        helper.make_node("ZipMap", ["x"], ["maps"], classlabels_strings=["p", "q"], **ml),
        helper.make_node("SequenceAt", ["maps", "first"], ["map"]),
        helper.make_node("DictVectorizer", ["map"], ["y"], string_vocabulary=list("qrqp"), **ml),
    ]
    inputs = {"x": np.float32([[3, 4]])}
    model = make_model(nodes, inputs, ["y"], {"first": 0})
    on_the_host(gx, model, inputs, expected=[np.float32([[4, 0, 4, 3]])], fallback=True)
