"""Classical models under tracing and differentiation."""

import numpy as np
import pytest

from tests.kernels.classical import ML, f32, random_trees
from tests.oracles import one_node_model, run_onnxruntime
from tests.support import assert_matches

ROWS = f32([[0.5, 1, -1], [0, 0, 0]])
SVC = {
    "classlabels_ints": [1, 2],
    "vectors_per_class": [1, 1],
    "support_vectors": [1.0, 0.0, 0.0, 0.0, 1.0, 1.0],
    "coefficients": [1.0, -1.0],
    "rho": [0.1],
    "kernel_type": "RBF",
    "kernel_params": [0.5, 0.0, 0.0],
    "prob_a": [-2.0],
    "prob_b": [0.1],
}
TREES = random_trees(np.random.default_rng(0), "class") | {"classlabels_int64s": [1, 2, 3]}


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize(
    ("op_type", "attributes"), [("SVMClassifier", SVC), ("TreeEnsembleClassifier", TREES)]
)
def test_classifiers_run_under_vmap(library, op_type, attributes):
    vmap = pytest.importorskip(library.name).vmap
    model, feeds = one_node_model(op_type, ROWS, domain=ML, opset=3, outputs=2, **attributes)
    session = library.session(model)
    results = vmap(lambda x: session.run(None, {"x0": x}))(library.array(ROWS[None]))
    assert_matches([y[0] for y in results], run_onnxruntime(model, feeds), atol=1e-5)


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize(
    ("op_type", "attributes", "at", "slope"),
    [
        ("LinearRegressor", {"coefficients": [1.0], "post_transform": "PROBIT"}, 0.5, 2.506628),
        ("Normalizer", {"norm": "L2"}, 0.0, 0.0),
    ],
)
def test_gradients_are_finite_at_awkward_points(library, op_type, attributes, at, slope):
    module = pytest.importorskip(library.name)
    grad = module.func.grad if library.name == "torch" else module.grad
    gradient = grad(lambda x: library.call(op_type, x, domain=ML, **attributes).sum())
    assert_matches(gradient(library.array(f32([[at]]))), f32([[slope]]))
