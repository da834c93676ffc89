"""The exports of skl2onnx that use onnxruntime's own operators, against scikit-learn."""

import numpy as np
import pytest

from tests.support import assert_matches

pytestmark = [pytest.mark.libraries, pytest.mark.x32]

TEXTS = np.array(["Red apple pie", "green apple, a pear", "blue sky above", "grey sky", ""], object)


def export(estimator, shape, **options):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType

    return to_onnx(estimator, initial_types=[("X", StringTensorType(shape))], **options)


@pytest.mark.parametrize("ngram_range", [(1, 1), (1, 2)])
def test_text_vectorizer(library, ngram_range):
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(ngram_range=ngram_range).fit(TEXTS)
    model = export(vectorizer, [None], options={"locale": "C", "tokenexp": r"\b\w\w+\b"})
    expected = vectorizer.transform(TEXTS).toarray().astype(np.float32)
    assert_matches(library.run_model(model, {"X": TEXTS}), [expected])


def test_feature_hasher(library):
    from sklearn.feature_extraction import FeatureHasher

    words = np.array([["a"], ["apple"], ["grey sky"]], object)
    hasher = FeatureHasher(8, input_type="string", dtype=np.float32).fit(words)
    (y,) = library.run_model(export(hasher, [None, 1]), {"X": words})
    assert_matches(y, hasher.transform(words).toarray())


def test_nearest_neighbours(library):
    from skl2onnx import to_onnx
    from sklearn.neighbors import KNeighborsRegressor

    x = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
    regressor = KNeighborsRegressor(3).fit(x[:20], x[:20, :1])
    model = to_onnx(regressor, x[:1], options={"optim": "cdist"})
    assert "CDist" in {node.op_type for node in model.graph.node}
    results = library.run_model(model, {"X": x[20:]}, fallback="error")
    assert_matches(results, [regressor.predict(x[20:])])
