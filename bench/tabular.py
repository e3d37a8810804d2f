"""Classical models beside ONNX Runtime, as their own exporters write them. Each is trained from
fixed seeds on generated data, and both sides run it through their Python packages."""

import fcntl
import importlib
import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from models import layout, reference
from models.layout import Array
from models.reference import FLOAT32_TOLERANCE

from . import cpu, engines
from .case import OURS, Case, Place, Ready, Side

FEATURES, TRAINING_ROWS, MANY_ROWS = 30, 5000, 100_000
WORDS, TOPICS, TRAINING_TEXTS, MANY_TEXTS = 20_000, 4, 1500, 1000
OPSETS = {"": 15, "ai.onnx.ml": 3}


def _table(rows: int, classes: int) -> tuple[Array, Array]:
    """The first `rows` of a table whose start is always the same."""
    from sklearn.datasets import make_classification

    x, y = make_classification(
        TRAINING_ROWS + MANY_ROWS, FEATURES, n_informative=12, n_classes=classes, random_state=0
    )
    return x[:rows].astype(np.float32), y[:rows]


def _texts(count: int) -> tuple[Array, Array]:
    """Texts of 60 words, whose frequencies follow Zipf's law and shift with the topic."""
    random = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(random.choice(letters, 3 + k % 7)) for k in range(WORDS)])
    topics = np.arange(count) % TOPICS
    ranks = [(random.zipf(1.2, 60) + 7 * topic) % WORDS for topic in topics]
    return np.array([" ".join(words[own]).capitalize() + "." for own in ranks], object), topics


def _from_sklearn(estimator: Any, x: Array, y: Array, options: Any = None) -> onnx.ModelProto:
    from skl2onnx import to_onnx

    model: onnx.ModelProto = to_onnx(
        estimator.fit(x, y), x[:1], options=options, target_opset=OPSETS
    )
    return model


def _boosted(package: str, estimator: Any, classes: int) -> onnx.ModelProto:
    tools = importlib.import_module("onnxmltools")
    port = tools.convert.common.data_types.FloatTensorType([None, FEATURES])
    fitted = estimator.fit(*_table(TRAINING_ROWS, classes))
    convert = getattr(tools, f"convert_{package}")
    model: onnx.ModelProto = convert(fitted, initial_types=[("X", port)], target_opset=15)
    return model


def xgboost() -> onnx.ModelProto:
    from xgboost import XGBClassifier

    return _boosted("xgboost", XGBClassifier(n_jobs=1, random_state=0), 2)


def lightgbm() -> onnx.ModelProto:
    from lightgbm import LGBMClassifier

    return _boosted("lightgbm", LGBMClassifier(n_jobs=1, random_state=0, verbose=-1), 3)


def forest() -> onnx.ModelProto:
    from sklearn.ensemble import RandomForestClassifier

    return _from_sklearn(RandomForestClassifier(random_state=0), *_table(TRAINING_ROWS, 3))


def logistic() -> onnx.ModelProto:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    return _from_sklearn(pipeline, *_table(TRAINING_ROWS, 3))


def ridge() -> onnx.ModelProto:
    from sklearn.linear_model import Ridge

    return _from_sklearn(Ridge(), *_table(TRAINING_ROWS, 3))


def svm() -> onnx.ModelProto:
    from sklearn.svm import SVR

    return _from_sklearn(SVR(), *_table(TRAINING_ROWS // 10, 3))


def tf_idf() -> onnx.ModelProto:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression())
    # ONNX Runtime would otherwise need the locale en_US.UTF-8.
    options = {TfidfVectorizer: {"locale": "C.UTF-8"}}
    return _from_sklearn(pipeline, *_texts(TRAINING_TEXTS), options)


MODELS: dict[str, tuple[str, Callable[[], onnx.ModelProto]]] = {
    "xgboost": ("XGBoost, 100 trees", xgboost),
    "lightgbm": ("LightGBM, 300 trees", lightgbm),
    "forest": ("a random forest, 100 trees", forest),
    "logistic": ("scaling and logistic regression", logistic),
    "ridge": ("ridge regression", ridge),
    "svm": ("support vector regression", svm),
    "tf-idf": ("TF-IDF and logistic regression", tf_idf),
}
# Their exporters end them with a ZipMap, so that they give a dict for each row.
WITH_MAPS = ("lightgbm", "forest", "logistic", "tf-idf")


def _drop_zip_map(model: onnx.ModelProto) -> None:
    for node in model.graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
            scores = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, None])
            model.graph.output[-1].type.CopyFrom(scores)


def _checked(outputs: list[Any]) -> list[Array]:
    """The scores, and the score of each label, since rounding decides between classes that tie."""
    scores = outputs[-1]
    if isinstance(scores, list):
        scores = np.array([list(row.values()) for row in scores], np.float32)
    return [scores, *(np.take_along_axis(scores, labels[:, None], 1) for labels in outputs[:-1])]


def _write(name: str, rows: int, has_maps: bool, place: Place) -> list[Any]:
    source = place.shared / f"tabular-{name}.onnx"
    place.shared.mkdir(parents=True, exist_ok=True)
    with open(place.shared / f".tabular-{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not source.exists():
            onnx.save(MODELS[name][1](), source.with_suffix(".draft"))
            shutil.move(source.with_suffix(".draft"), source)
    model = onnx.load(source)
    if not has_maps:
        _drop_zip_map(model)
    # ONNX Runtime would warn in every run of the one label that LightGBM's exporter declares.
    model.graph.output[0].type.tensor_type.shape.dim[0].Clear()
    onnx.save(model, place.model)
    if name == "tf-idf":
        x = _texts(TRAINING_TEXTS + rows)[0][TRAINING_TEXTS:]
    else:
        x = _table(TRAINING_ROWS + rows, 2 if name == "xgboost" else 3)[0][TRAINING_ROWS:]
    layout.write_tensors(place.data_set, "input", {"X": x})
    outputs: list[Any] = reference.open_session(place.model, threads=1).run(None, {"X": x})
    return outputs


def _prepare(name: str, rows: int, has_maps: bool, place: Place) -> list[Array]:
    return _checked(_write(name, rows, has_maps, place))


def _side(is_ours: bool, threads: int, calls: int, place: Place) -> Ready:
    open_side = engines.graphexec_session if is_ours else engines.onnxruntime_session
    ready = open_side(place, threads, calls)
    return Ready(_checked(list(ready.outputs or [])), ready.measure, ready.version)


def _case(name: str, rows: int, has_maps: bool, threads: int) -> Case:
    calls = 1000 if rows == 1 else 1
    sides = [
        Side(side, partial(_side, side == OURS, threads, calls)) for side in (OURS, "onnxruntime")
    ]
    title = f"{MODELS[name][0]}{', as dicts' * has_maps}, {rows:,} row{'s' * (rows > 1)}"
    prepare = partial(_prepare, name, rows, has_maps)
    return Case(
        f"{name}{'-maps' * has_maps}-{rows}", title, prepare, sides, "cpu", FLOAT32_TOLERANCE
    )


def cases(threads: int) -> list[Case]:
    """Each model on one row as it is exported, and on many, with and without its ZipMap."""
    single = [_case(name, 1, name in WITH_MAPS, threads) for name in MODELS]
    many = [
        _case(name, MANY_TEXTS if name == "tf-idf" else MANY_ROWS, has_maps, threads)
        for name in MODELS
        for has_maps in (False, True)[: 1 + (name in WITH_MAPS)]
    ]
    return single + many


def first_results() -> list[Case]:
    """The time to a first result and the peak memory, on ten rows and one thread."""
    sides = [
        Side(OURS, partial(cpu.our_start, threads=1)),
        Side("onnxruntime", partial(cpu.their_start, threads=1)),
    ]
    return [
        Case(
            name, MODELS[name][0], partial(_write, name, 10, False), sides, "cpu", FLOAT32_TOLERANCE
        )
        for name in ("xgboost", "forest", "tf-idf")
    ]
