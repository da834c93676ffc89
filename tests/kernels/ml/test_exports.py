"""Small scikit-learn models, exported by skl2onnx, beside onnxruntime or their own results."""

from functools import cache

import numpy as np
import pytest

from tests.oracles import run_onnxruntime
from tests.support import assert_matches

pytestmark = pytest.mark.libraries

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(90, 4)).astype(np.float32)
VALUES = ROWS @ np.float32([1, -2, 0.5, 0]) + RNG.normal(size=90).astype(np.float32)
TARGETS = {
    "values": VALUES,
    "binary": np.where(VALUES > 0, 8, 3),
    "classes": np.digitize(VALUES, [-1, 1]),
    "names": np.array(["low", "mid", "high"])[np.digitize(VALUES, [-1, 1])],
}
FEW = {"n_estimators": 6, "random_state": 0}
CLASSIFIERS = {
    "RandomForestClassifier": FEW,
    "GradientBoostingClassifier": FEW,
    "DecisionTreeClassifier": {"max_depth": 4, "random_state": 0},
    "LogisticRegression": {},
    "SGDClassifier": {"loss": "log_loss", "random_state": 0},
    "SVC": {"probability": True, "random_state": 0},
    "NuSVC": {"kernel": "poly"},
}
REGRESSORS = {
    "ExtraTreesRegressor": FEW,
    "GradientBoostingRegressor": FEW,
    "Ridge": {},
    "SVR": {},
    "OneClassSVM": {},
}


def estimator(name, **options):
    from sklearn.utils import all_estimators

    return dict(all_estimators())[name](**options)


def pipeline(*steps):
    from sklearn.pipeline import make_pipeline

    return make_pipeline(*steps)


def export(model, x, y, **keywords):
    from skl2onnx import to_onnx

    return to_onnx(model.fit(x, y), x[:1], **keywords)


@cache
def exported(name, target):
    model = estimator(name, **(CLASSIFIERS | REGRESSORS)[name])
    return export(pipeline(estimator("StandardScaler"), model), ROWS, TARGETS[target])


def check_model(library, model, x):
    feeds = {model.graph.input[0].name: x}
    assert_matches(library.run_model(model, feeds), run_onnxruntime(model, feeds), 1e-4, 1e-5)


@pytest.mark.parametrize("target", ["binary", "classes", "names"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers(library, name, target):
    check_model(library, exported(name, target), ROWS)


@pytest.mark.parametrize("name", REGRESSORS)
def test_regressors(library, name):
    check_model(library, exported(name, "values"), ROWS)


@pytest.mark.parametrize(
    ("name", "y"),
    [
        ("RandomForestClassifier", TARGETS["classes"]),
        ("ExtraTreesRegressor", np.stack([VALUES, -VALUES], axis=1)),
    ],
)
def test_leaves_and_paths_are_those_of_scikit_learn(library, name, y):
    forest = estimator(name, n_estimators=2, max_depth=2, random_state=0)
    options = {"decision_leaf": True, "decision_path": True}
    options |= {"zipmap": False} if name.endswith("Classifier") else {}
    model = export(forest, ROWS, y, options=options)
    *_, paths, leaves = library.run_model(model, {"X": ROWS})
    assert leaves.tolist() == forest.apply(ROWS).tolist()
    visited = forest.decision_path(ROWS)[0].toarray()
    assert ["".join(row) for row in paths] == ["".join(map(str, row)) for row in visited]


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("threshold", [-0.5, 3])
def test_boosting_without_a_split_gives_the_likelier_class(library, threshold, raw):
    booster = estimator("HistGradientBoostingClassifier", max_iter=1, min_samples_leaf=len(ROWS))
    y = np.where(threshold < VALUES, 8, 3)
    model = export(booster, ROWS, y, options={"zipmap": False, "raw_scores": raw})
    labels, scores = library.run_model(model, {"X": ROWS})
    margins = booster.decision_function(ROWS)
    expected = np.stack([-margins, margins], axis=1) if raw else booster.predict_proba(ROWS)
    assert_matches([labels, scores], [booster.predict(ROWS), np.float32(expected)])


@pytest.mark.parametrize(
    ("name", "options"), [("Normalizer", {"norm": "max"}), ("OrdinalEncoder", {})]
)
def test_negative_values_and_zeros_are_transformed_as_in_scikit_learn(library, name, options):
    x, step = np.round(ROWS), estimator(name, **options)
    (y,) = library.run_model(export(step, x, None), {"X": x})
    assert_matches(y, np.float32(step.transform(x)))


def test_preprocessing(library):
    x = np.where(ROWS > 1.5, np.nan, ROWS)
    steps = [estimator(name) for name in ("SimpleImputer", "RobustScaler", "Normalizer")]
    model = pipeline(*steps, estimator("SelectKBest", k=2), estimator("LogisticRegression"))
    check_model(library, export(model, x, TARGETS["names"]), x)


@pytest.mark.parametrize("encoder", ["OneHotEncoder", "OrdinalEncoder"])
@pytest.mark.parametrize("dtype", [np.int64, str])
def test_categories(library, encoder, dtype):
    x = np.digitize(ROWS, [-1, 0, 1]).astype(dtype)
    model = export(pipeline(estimator(encoder), estimator("Ridge")), x, VALUES)
    check_model(library, model, x.astype(object) if dtype is str else x)


def test_text_vectorizer_after_its_tokenizer(library):
    from onnx import TensorProto, helper
    from onnx.utils import Extractor

    documents = np.array(["the cat sat down", "a dog sat on the cat", "the dog ran", "cat and dog"])
    steps = estimator("TfidfVectorizer", ngram_range=(1, 2), lowercase=False)
    model = export(pipeline(steps, estimator("LogisticRegression")), documents, [0, 1, 1, 0])
    # The tokenizer is one of onnxruntime's own operators, so the model is cut after it.
    (words,) = [node.input[0] for node in model.graph.node if node.op_type == "TfIdfVectorizer"]
    model.graph.value_info.append(helper.make_tensor_value_info(words, TensorProto.STRING, None))
    rest = Extractor(model).extract_model([words], [output.name for output in model.graph.output])
    x = np.array([["the", "cat", "sat", "#"], ["dog", "ran", "the", "dog"]], dtype=object)
    check_model(library, rest, x)
