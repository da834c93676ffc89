"""Small scikit-learn models, exported by skl2onnx, beside onnxruntime."""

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
