"""Linear models and support vector machines."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtri

import onnx_aa as aa
from tests.kernels.classical import ML, TRANSFORMS, check, f32, run
from tests.oracles import one_node_model, run_onnxruntime
from tests.support import assert_matches

KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]
ROWS = f32(np.random.default_rng(0).normal(size=(6, 2)))


def numbers(rng, count, low=-1.0, high=1.0):
    return rng.uniform(low, high, count).tolist()


def svc(classes, kernel_type="RBF", probabilities=False, seed=0):
    rng, pairs = np.random.default_rng(seed), classes * (classes - 1) // 2
    counts = [2, 1, 3, 1][:classes]
    attributes = {
        "classlabels_ints": [9, 7, 5, 3][:classes],
        "vectors_per_class": counts,
        "support_vectors": numbers(rng, 2 * sum(counts)),
        "coefficients": numbers(rng, (classes - 1) * sum(counts)),
        "rho": numbers(rng, pairs, -0.1, 0.1),
        "kernel_type": kernel_type,
        "kernel_params": [0.7, -0.3, 3.0],
    }
    if probabilities:
        attributes |= {"prob_a": numbers(rng, pairs, -4, -1), "prob_b": numbers(rng, pairs)}
    return attributes


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("scores", "classes"), [(1, 2), (2, 2), (3, 3)])
def test_linear_classifier(library, transform, scores, classes):
    rng = np.random.default_rng(0)
    weights = {"coefficients": numbers(rng, 2 * scores), "intercepts": numbers(rng, scores)}
    options = {"classlabels_ints": [9, 7, 5][:classes], "post_transform": transform}
    if (scores, transform) == (1, "PROBIT"):  # onnxruntime leaves half of the output unwritten.
        rows, weights = f32([[0.2], [0.9]]), {"coefficients": [1.0], "intercepts": [0.0]}
        _, z = run(library, "LinearClassifier", rows, **weights, **options)
        assert_matches(z, ndtri(f32([[0.8, 0.2], [0.1, 0.9]])), rtol=2e-3)
    else:
        check(library, "LinearClassifier", ROWS, outputs=2, atol=2e-4, **weights, **options)


@given(
    dtype=st.sampled_from([np.float32, np.float64, np.int32, np.int64]),
    shape=st.sampled_from([(2,), (0, 2), (6, 2)]),
    labels=st.sampled_from([{"classlabels_ints": [4, 2]}, {"classlabels_strings": ["n", "y"]}]),
)
def test_linear_classifier_types_and_shapes(backend, dtype, shape, labels):
    x = np.resize(3 * ROWS, shape).astype(dtype)
    weights = {"coefficients": [0.5, -1.0, 0.25, 2.0], "intercepts": [0.1, -0.2]}
    check(backend, "LinearClassifier", x, outputs=2, **weights, **labels)


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
@pytest.mark.parametrize("intercepts", [{}, {"intercepts": [0.0, 1.0, 2.0]}])
def test_linear_regressor(library, transform, intercepts):
    options = {"coefficients": [0.0, 0.0, 1.0, 2.0, -1.0, 0.5], "post_transform": transform}
    check(library, "LinearRegressor", ROWS, targets=3, **options, **intercepts)


def test_probit_over_its_whole_range(library):
    p = f32([[-0.1], [0], [1e-4], [0.03], [0.3], [0.5], [0.8], [0.999], [1], [1.5]])
    check(library, "LinearRegressor", p, coefficients=[1.0], post_transform="PROBIT")


@pytest.mark.parametrize("kernel_type", KERNELS)
@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("classes", [2, 4])
def test_svm_classifier(backend, kernel_type, probabilities, classes):
    check(backend, "SVMClassifier", ROWS, outputs=2, **svc(classes, kernel_type, probabilities))


@pytest.mark.parametrize("transform", TRANSFORMS[1:4])
@pytest.mark.parametrize(("classes", "probabilities"), [(2, False), (2, True), (4, False)])
def test_svm_classifier_transforms(library, transform, classes, probabilities):
    model = svc(classes, probabilities=probabilities)
    check(library, "SVMClassifier", ROWS, outputs=2, post_transform=transform, **model)


def test_svm_probabilities_are_the_same_without_reading_values(library):
    model, feeds = one_node_model(
        "SVMClassifier", ROWS, domain=ML, opset=3, outputs=2, **svc(4, probabilities=True)
    )
    y = library.run_model(model, feeds, limits=aa.Limits(check_indices=False))
    assert_matches(y, run_onnxruntime(model, feeds), atol=1e-5)


@pytest.mark.parametrize("low", [-1, 0])
@pytest.mark.parametrize("classes", [2, 3])
def test_svm_classifier_without_support_vectors(library, classes, low):
    model = {
        "coefficients": numbers(np.random.default_rng(0), 2 * classes, low),
        "classlabels_strings": ["a", "b", "c"][:classes],
        "kernel_params": [0.0, 0.0, 0.0],
    }
    check(library, "SVMClassifier", ROWS, outputs=2, rho=[0.1], **model)


@pytest.mark.parametrize("one_class", [0, 1])
@pytest.mark.parametrize("kernel_type", [*KERNELS, None])
def test_svm_regressor(library, kernel_type, one_class):
    model = {"coefficients": [0.5, -2.0], "rho": [0.1], "kernel_params": [0.5, 1.0, 2.0]}
    if kernel_type:
        model |= {"kernel_type": kernel_type, "n_supports": 2}
        model["support_vectors"] = [1.0, 0.0, -1.0, 0.5]
    check(library, "SVMRegressor", ROWS, one_class=one_class, **model)


@pytest.mark.x32
def test_rbf_keeps_its_digits_far_from_the_origin(library):
    model = {"coefficients": [1.0, -1.0], "rho": [0.0], "kernel_params": [0.5, 0.0, 0.0]}
    model |= {"kernel_type": "RBF", "n_supports": 2, "support_vectors": [9001.0, 9002.5]}
    check(library, "SVMRegressor", f32([[9000.25], [9002]]), **model)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("LinearRegressor", {"coefficients": [1.0]}, "for the 2 features"),
        ("LinearRegressor", {"coefficients": [1.0, 1.0], "intercepts": [1.0, 1.0]}, "intercepts"),
        ("LinearRegressor", {"coefficients": [1.0, 1.0], "post_transform": "TANH"}, "TANH"),
        ("LinearClassifier", {"coefficients": [1.0, 1.0]}, "exactly one"),
        ("SVMClassifier", svc(3) | {"rho": [1.0]}, "each pair"),
        ("SVMClassifier", svc(3) | {"prob_a": [1.0, 1.0, 1.0]}, "prob_b"),
        ("SVMClassifier", svc(3) | {"support_vectors": [1.0]}, "6 vectors"),
        ("SVMClassifier", svc(3) | {"vectors_per_class": [8, -1, -1]}, "none negative"),
        ("SVMClassifier", svc(3, "CUBIC"), "CUBIC"),
    ],
)
def test_refusals(op_type, attributes, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        aa.dispatch(op_type, ROWS, domain=ML, **attributes)
