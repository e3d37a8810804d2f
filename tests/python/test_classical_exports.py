"""Files that skl2onnx and onnxmltools write with their defaults, against ONNX Runtime."""

import importlib
import warnings

import numpy as np
import pytest

from models import reference

pytestmark = pytest.mark.long

CLASSIFIERS = """
    ensemble.RandomForestClassifier ensemble.ExtraTreesClassifier ensemble.AdaBoostClassifier
    ensemble.GradientBoostingClassifier ensemble.BaggingClassifier tree.DecisionTreeClassifier
    linear_model.LogisticRegression linear_model.RidgeClassifier linear_model.SGDClassifier
    svm.SVC svm.LinearSVC naive_bayes.GaussianNB naive_bayes.BernoulliNB
    neural_network.MLPClassifier neighbors.KNeighborsClassifier calibration.CalibratedClassifierCV
    discriminant_analysis.LinearDiscriminantAnalysis
"""
OTHERS = """
    ensemble.RandomForestRegressor ensemble.GradientBoostingRegressor ensemble.AdaBoostRegressor
    ensemble.IsolationForest linear_model.LinearRegression linear_model.PoissonRegressor svm.SVR
    svm.OneClassSVM neighbors.KNeighborsRegressor neighbors.LocalOutlierFactor
    neural_network.MLPRegressor cluster.KMeans mixture.GaussianMixture decomposition.PCA
    decomposition.TruncatedSVD preprocessing.RobustScaler preprocessing.MinMaxScaler
    preprocessing.PolynomialFeatures preprocessing.PowerTransformer preprocessing.Normalizer
    preprocessing.KBinsDiscretizer impute.SimpleImputer feature_selection.VarianceThreshold
"""
SETTINGS = {
    "IsolationForest": {"n_estimators": 10},
    "AdaBoostClassifier": {"n_estimators": 10},
    "AdaBoostRegressor": {"n_estimators": 10},
    "LocalOutlierFactor": {"novelty": True},
    "KBinsDiscretizer": {"encode": "onehot-dense"},
}


def sklearn(name, **settings):
    module, kind = name.split(".")
    estimator = getattr(importlib.import_module(f"sklearn.{module}"), kind)
    made = estimator(**SETTINGS.get(kind, {}), **settings)
    return made.set_params(random_state=0) if "random_state" in made.get_params() else made


def exported(estimator, x, y):
    from skl2onnx import to_onnx

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return to_onnx(estimator.fit(x, y), x[:1], target_opset={"": 18, "ai.onnx.ml": 3})


@pytest.fixture
def table(rng):
    x = rng.standard_normal((150, 6), np.float32)
    return x, x[:, 0] + x[:, 1] * x[:, 2]


def classes_of(target, names):
    edges = np.quantile(target, np.linspace(0, 1, len(names) + 1)[1:-1])
    return np.array(names)[np.digitize(target, edges)]


def assert_same(actual, expected):
    if isinstance(expected, list):
        assert [list(row) for row in actual] == [list(row) for row in expected]
        actual, expected = (np.array([[*row.values()] for row in x]) for x in (actual, expected))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.fixture
def check(graphexec):
    def compare(model, x):
        data = model.SerializeToString()
        peer = reference.open_session(data, threads=1)
        for backend in ("cpu_ref", "cpu"):
            session = graphexec.InferenceSession(data, providers=[backend])
            for rows in (x[:1], x[:40]):
                feed = {model.graph.input[0].name: rows}
                for pair in zip(session.run(None, feed), peer.run(None, feed), strict=True):
                    assert_same(*pair)

    return compare


@pytest.mark.parametrize("names", [[3, 7], ["low", "middle", "high"]], ids=["two", "three"])
@pytest.mark.parametrize("name", CLASSIFIERS.split())
def test_scikit_learn_classifier(check, table, name, names):
    x, target = table
    check(exported(sklearn(name), x, classes_of(target, names)), x * 0.9)


@pytest.mark.parametrize("name", OTHERS.split())
def test_scikit_learn_estimator(check, table, name):
    x, target = table
    check(exported(sklearn(name), x, np.abs(target)), x * 0.9)


def test_a_pipeline_that_reads_text(check):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline

    texts = np.array(["Good, good film", "a bad film!", "not good at all", "Très bien. I x"] * 10)
    pipeline = make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2)), sklearn("linear_model.LogisticRegression")
    )
    model = exported(pipeline, texts, [1, 0, 0, 1] * 10)
    for node in model.graph.node:
        if node.op_type == "StringNormalizer":
            node.attribute.add(name="locale", type=3, s=b"C.UTF-8")
    check(model, texts.astype(object))


def test_a_pipeline_that_reads_categories(check, rng):
    from sklearn.pipeline import make_pipeline

    words = rng.choice(["red", "green", "blue"], (60, 2))
    encoder = sklearn("preprocessing.OneHotEncoder", handle_unknown="ignore")
    pipeline = make_pipeline(encoder, sklearn("linear_model.LogisticRegression"))
    model = exported(pipeline, words, (words[:, 0] == "red").astype(int))
    words[3, 1] = "grey"
    check(model, words.astype(object))


@pytest.mark.parametrize("classes", [0, 2, 4])
@pytest.mark.parametrize(("package", "prefix"), [("xgboost", "XGB"), ("lightgbm", "LGBM")])
def test_boosted_trees_with_missing_values(check, table, rng, package, prefix, classes):
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    x, target = table
    x[rng.random(x.shape) < 0.1] = np.nan
    kind = prefix + ("Classifier" if classes else "Regressor")
    booster = getattr(importlib.import_module(package), kind)(n_estimators=20, n_jobs=1)
    booster.fit(x, classes_of(target, range(classes)) if classes else target)
    convert = getattr(onnxmltools, f"convert_{package}")
    check(convert(booster, initial_types=[("x", FloatTensorType([None, 6]))]), x)


@pytest.mark.parametrize(
    "name", ["neighbors.KNeighborsRegressor", "gaussian_process.GaussianProcessRegressor"]
)
def test_distances_as_one_operator(check, table, name):
    from skl2onnx import to_onnx

    x, y = table
    x = x.astype(np.float64 if "Gaussian" in name else np.float32)
    model = to_onnx(sklearn(name).fit(x[50:], y[50:]), x[:1], options={"optim": "cdist"})
    assert "CDist" in {node.op_type for node in model.graph.node}
    check(model, x)


def test_hashed_features(check, rng):
    from skl2onnx import to_onnx

    words = rng.choice(["a", "naïve", "words of a sentence", "дом"], (40, 1))
    hasher = sklearn("feature_extraction.FeatureHasher", n_features=8, input_type="string")
    model = to_onnx(hasher.set_params(dtype=np.float32).fit(words), words[:1])
    assert "MurmurHash3" in {node.op_type for node in model.graph.node}
    check(model, words.astype(object))
