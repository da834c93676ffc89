"""TreeEnsemble, TreeEnsembleClassifier and TreeEnsembleRegressor."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

import onnx_aa as aa
from tests.kernels.classical import (
    ML,
    MODES,
    TRANSFORMS,
    check,
    f32,
    random_rows,
    random_trees,
    run,
    stump,
)
from tests.oracles import runtime
from tests.support import Runner, assert_matches

BOTH_SIDES = f32([[0], [1]])
IS_TRUE = [(1, 0, 1.0), (2, 0, 0.0)]


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@given(seed=st.integers(0, 999), boosted=st.booleans(), opset=st.sampled_from([1, 3]))
def test_regressor_matches_onnxruntime(backend, aggregate, seed, boosted, opset):
    # The trees keep their shape and the rows vary, which spares JAX compilations.
    trees = random_trees(np.random.default_rng(0), "target", boosted=boosted)
    rows = random_rows(np.random.default_rng(seed))
    options = {
        "n_targets": 3,
        "aggregate_function": aggregate,
        "base_values": [0.5, 0.0, -1.0],
    }
    check(backend, "TreeEnsembleRegressor", rows, opset=opset, **trees, **options)


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_ensembles_of_one_mode(library, mode, missing):
    rng = np.random.default_rng(1)
    trees = random_trees(rng, "target", [mode], missing=missing)
    check(library, "TreeEnsembleRegressor", random_rows(rng), n_targets=3, **trees)


@pytest.mark.parametrize(
    ("transform", "dtype"),
    list(zip(TRANSFORMS, [np.int32, np.int64, np.float64, np.float32, np.float32], strict=True)),
)
@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [7, -1, 3]}, {"classlabels_strings": ["x", "é", ""]}]
)
def test_classifier_matches_onnxruntime(library, transform, dtype, labels):
    rng = np.random.default_rng(0)
    trees = random_trees(rng, "class") | labels | {"post_transform": transform}
    check(library, "TreeEnsembleClassifier", random_rows(rng, dtype), outputs=2, atol=2e-4, **trees)


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
@pytest.mark.parametrize("weights", [(0.2, 0.7), (-0.2, 0.3), (0.5, 0.0)])
@pytest.mark.parametrize(("column", "base"), [(0, {}), (0, {"base_values": [0.35]}), (1, {})])
def test_binary_classifier_with_one_score(library, transform, weights, column, base):
    tree = stump("class", [(1, column, weights[0]), (2, column, weights[1])]) | base
    options = {"classlabels_int64s": [7, 9], "post_transform": transform, "outputs": 2}
    labels, scores = runtime(
        "TreeEnsembleClassifier", BOTH_SIDES, domain=ML, opset=3, **tree, **options
    )
    if transform == "LOGISTIC":  # onnxruntime's label may contradict its probabilities.
        labels = np.where(scores[:, 1] > 0.5, 9, 7)
    y = run(library, "TreeEnsembleClassifier", BOTH_SIDES, **tree, **options)
    assert_matches(y, (labels, scores))


def test_binary_classifier_with_two_scores_gives_the_top_class(library):
    tree = stump("class", [(1, 0, 0.8), (1, 1, 0.2), (2, 0, 0.3), (2, 1, 0.7)])
    y = run(library, "TreeEnsembleClassifier", BOTH_SIDES, classlabels_int64s=[7, 9], **tree)
    assert_matches(y, (np.array([7, 9]), f32([[0.8, 0.2], [0.3, 0.7]])))


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_a_target_without_a_vote_has_its_base_value(library, aggregate):
    tree = stump("target", [(1, 0, -1.0), (2, 1, 2.0)])
    options = {"n_targets": 3, "aggregate_function": aggregate, "base_values": [10.0, 20.0, 30.0]}
    y = run(library, "TreeEnsembleRegressor", BOTH_SIDES, **tree, **options)
    assert_matches(y, f32([[9, 20, 30], [10, 22, 30]]))


def test_a_single_target_is_transformed(library):
    tree = stump("target", IS_TRUE)
    y = run(library, "TreeEnsembleRegressor", BOTH_SIDES, post_transform="LOGISTIC", **tree)
    assert_matches(y, expit(f32([[1], [0]])))


@pytest.mark.parametrize("flag", [0, 1])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("threshold", [0.0, np.inf, -np.inf, np.nan])
def test_special_values_compare_as_ieee_and_nan_follows_its_flag(library, mode, threshold, flag):
    x = f32([[np.nan], [-np.inf], [-0.0], [1], [np.inf]])
    compare = [np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal]
    expected = np.where(np.isnan(x), flag, compare[MODES.index(mode)](x, threshold))
    tree = stump("target", IS_TRUE, mode, threshold)
    y = run(library, "TreeEnsembleRegressor", x, nodes_missing_value_tracks_true=[flag] * 3, **tree)
    assert_matches(y, f32(expected))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("threshold", [0.1, 0.7])  # float32 rounds one up and one down.
def test_double_thresholds_are_not_rounded(library, dtype, threshold):
    x = np.array([[threshold], [f32(threshold)]], dtype=dtype)
    tree = stump("target", IS_TRUE, "BRANCH_LT")
    del tree["nodes_values"], tree["target_weights"]
    tensors = {
        "nodes_values_as_tensor": np.array([threshold, 0, 0]),
        "target_weights_as_tensor": np.array([1.0, 0.0]),
        "base_values_as_tensor": np.array([10.0]),
        "nodes_hitrates_as_tensor": np.ones(3),
    }
    y = run(library, "TreeEnsembleRegressor", x, **tree, **tensors)
    assert_matches(y, f32(10 + (x.astype(np.float64) < threshold)))


def sets_ensemble(dtype, **changes):
    return {
        "tree_roots": [0, 2],
        "nodes_modes": np.array([6, 0, 6], np.uint8),
        "nodes_featureids": [0, 1, 1],
        "nodes_splits": np.array([0, 0.5, 0], dtype),
        "nodes_truenodeids": [1, 0, 3],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 4],
        "nodes_falseleafs": [1, 1, 1],
        "nodes_missing_value_tracks_true": [1, 0, 0],
        "membership_values": np.array([5, 1, 3, 7, 2, np.nan, 4, np.nan], dtype),
        "leaf_targetids": [0, 1, 0, 1, 0],
        "leaf_weights": np.array([0.1, 0.2, 0.3, 0.4, 0.6], dtype),
        "n_targets": 2,
        **changes,
    }


@pytest.mark.parametrize(
    ("aggregate", "transform", "dtype"),
    [(0, 0, np.float32), (1, 0, np.float64), (2, 0, np.float32), (3, 3, np.float64)],
)
def test_tree_ensemble_tests_membership(backend, aggregate, transform, dtype):
    rows = np.stack([[*range(9), np.nan], np.arange(10) % 5], axis=1).astype(dtype)
    trees = sets_ensemble(dtype, aggregate_function=aggregate, post_transform=transform)
    check(backend, "TreeEnsemble", rows, opset=5, **trees)


def test_tree_ensemble_numbers_transforms_as_the_specification_does(library):
    # onnxruntime has 1 and 2 the other way round.
    scores = f32([[0, 0.6]])
    for number, expected in [(1, softmax(scores, axis=1)), (2, expit(scores))]:
        trees = sets_ensemble(np.float32, post_transform=number)
        assert_matches(run(library, "TreeEnsemble", f32([[3, 4]]), opset=5, **trees), expected)


@pytest.mark.only("numpy", "torch", "jax")
def test_tree_ensemble_keeps_float16(library):
    y = run(library, "TreeEnsemble", np.float16([[3, 4]]), opset=5, **sets_ensemble(np.float16))
    assert_matches(y, np.float16([[0, 0.6]]), atol=1e-3)


@pytest.mark.parametrize("boosted", [False, True])
def test_no_rows_and_one_vector(library, boosted):
    trees = random_trees(np.random.default_rng(0), "class", boosted=boosted)
    trees["classlabels_int64s"] = [1, 2, 3]
    row = f32([[1, 0, 1]])
    expected = runtime("TreeEnsembleClassifier", row, domain=ML, opset=3, outputs=2, **trees)
    assert_matches(run(library, "TreeEnsembleClassifier", row[0], **trees), expected)
    y = run(library, "TreeEnsembleClassifier", np.zeros((0, 3), np.float32), **trees)
    assert_matches(y, (np.zeros(0, np.int64), np.zeros((0, 3), np.float32)))


def test_a_batch_of_several_blocks():
    rng = np.random.default_rng(0)
    with Runner("numpy") as numpy:
        trees, rows = random_trees(rng, "target"), random_rows(rng, count=600_000)
        check(numpy, "TreeEnsembleRegressor", rows, n_targets=3, **trees)


@pytest.mark.x32
@pytest.mark.only("jax")
def test_trees_without_64_bits(library):
    rng = np.random.default_rng(0)
    trees, rows = random_trees(rng, "target", boosted=True), random_rows(rng, np.int32)
    expected = runtime("TreeEnsembleRegressor", f32(rows), domain=ML, opset=3, n_targets=3, **trees)
    assert_matches(run(library, "TreeEnsembleRegressor", rows, n_targets=3, **trees), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_modes": ["BRANCH_LT", "BRANCH_LT", "LEAF"]}, "cycle"),
        ({"nodes_truenodeids": [5, 0, 0]}, "node 5 of tree 0"),
        ({"target_treeids": [0, 4]}, "node 2 of tree 4"),
        ({"nodes_nodeids": [0, 1, 1]}, "two nodes with the id 1"),
        ({"nodes_featureids": [3, 0, 0]}, "read feature 3"),
        ({"nodes_featureids": [-1, 0, 0]}, "holds -1"),
        ({"nodes_values": [1.0]}, '"nodes_values" has 1 values'),
        ({"nodes_modes": ["BRANCH_IF", "LEAF", "LEAF"]}, "BRANCH_IF"),
        ({"nodes_modes": []}, "no trees"),
        ({"target_ids": [0, 1], "n_targets": 1}, "holds 1"),
        ({"base_values": [1.0, 2.0]}, "one for each target"),
        ({"nodes_values_as_tensor": np.zeros(3)}, "both"),
        ({"aggregate_function": "MEDIAN"}, "MEDIAN"),
    ],
)
def test_malformed_trees_are_refused(changes, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        aa.ops.ml.TreeEnsembleRegressor(BOTH_SIDES, **stump("target", IS_TRUE) | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_trueleafs": [0, 0, 1]}, "cycle"),
        ({"tree_roots": [3]}, "holds 3"),
        ({"tree_roots": []}, "no trees"),
        ({"nodes_falsenodeids": [2, 1, 5]}, "5 leaves"),
        ({"membership_values": f32([1, np.nan])}, "1 sets for 2"),
        ({"nodes_modes": np.uint8([6, 7, 6])}, "is 7"),
    ],
)
def test_malformed_tree_ensembles_are_refused(changes, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        aa.ops.ml.TreeEnsemble(f32([[1, 2]]), **sets_ensemble(np.float32, **changes))


def test_too_many_targets_meet_the_limit():
    with pytest.raises(aa.LimitError):
        aa.ops.ml.TreeEnsembleRegressor(BOTH_SIDES, n_targets=2**40, **stump("target", IS_TRUE))


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_leaves_that_vote_for_few_of_many_targets(library, aggregate):
    generator, trees, targets = np.random.default_rng(0), 6, 40
    columns = generator.integers(0, 5, (trees, 2, 2)) * 8  # By tree, leaf and vote. Some repeat.
    weights = generator.integers(-3, 4, columns.shape).astype(np.float32)
    x = generator.normal(size=(7, trees)).astype(np.float32)
    y = library.run(
        "TreeEnsembleRegressor",
        x,
        domain="ai.onnx.ml",
        opset=3,
        n_targets=targets,
        aggregate_function=aggregate,
        nodes_treeids=np.arange(trees).repeat(3).tolist(),
        nodes_nodeids=[0, 1, 2] * trees,
        nodes_featureids=np.arange(trees).repeat(3).tolist(),
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"] * trees,
        nodes_values=[0.0] * 3 * trees,
        nodes_truenodeids=[1, 0, 0] * trees,
        nodes_falsenodeids=[2, 0, 0] * trees,
        target_treeids=np.arange(trees).repeat(4).tolist(),
        target_nodeids=[1, 1, 2, 2] * trees,
        target_ids=columns.ravel().tolist(),
        target_weights=weights.ravel().tolist(),
    )
    combine = {"SUM": sum, "AVERAGE": lambda v: sum(v) / trees, "MIN": min, "MAX": max}[aggregate]
    expected = np.zeros((len(x), targets), np.float32)
    for row, scores in zip(x, expected, strict=True):
        reached = np.arange(trees), (row > 0).astype(int)
        for target in np.unique(columns[reached]):
            scores[target] = combine(weights[reached][columns[reached] == target])
    assert_matches(y, expected)
